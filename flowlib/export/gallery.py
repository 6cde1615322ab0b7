"""The packaged notebooks, and what any notebook's header says about it."""

import importlib.resources
import re
import tomllib
from pathlib import Path
from typing import NamedTuple

# The script header of PEP 723.
_HEADER = re.compile(r"^# /// script$\s((?:^#(?: .*)?$\s)+?)^# ///$", re.MULTILINE)


class Card(NamedTuple):
    """A notebook's title and description, from `[tool.marimo.opengraph]` in its header."""

    title: str
    description: str
    stem: str
    """The name of its file, without the ending."""


def card(notebook: Path) -> Card:
    """The notebook's card. One with no header is named after its file."""
    lines = notebook.read_text(encoding="utf-8-sig").splitlines()
    header = _HEADER.search("\n".join(line.rstrip() for line in lines))
    try:
        found = tomllib.loads(re.sub(r"(?m)^# ?", "", header[1])) if header else {}
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"The script header of {notebook} is not valid TOML: {error}.") from None
    given = found.get("tool", {}).get("marimo", {}).get("opengraph", {})
    title = given.get("title", notebook.stem.replace("_", " ").capitalize())
    return Card(str(title), str(given.get("description", "")), notebook.stem)


def notebooks() -> list[Path]:
    """The packaged notebooks in reading order, which is that of their numbered titles."""
    entries = importlib.resources.files("flowlib.notebooks").iterdir()
    paths = [Path(str(entry)) for entry in entries if re.fullmatch(r"[a-z]\w*\.py", entry.name)]
    return sorted(paths, key=card)


def copy(folder: Path) -> tuple[list[Path], list[Path]]:
    """Copy the notebooks into a folder. Returns the files written, and those already there."""
    folder.mkdir(parents=True, exist_ok=True)
    written, kept = [], []
    for notebook in notebooks():
        destination, source = folder / notebook.name, notebook.read_bytes()
        try:
            with destination.open("xb") as file:
                file.write(source)
            written.append(destination)
        except FileExistsError:
            kept.append(destination)
    return written, kept
