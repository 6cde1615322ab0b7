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
    """It comes first, so that cards sort by their titles."""
    description: str
    """What the index says under the title. It may be empty."""
    stem: str
    """The name of its file, without the ending."""


def card(notebook: Path) -> Card:
    """The notebook's card. One with no header is named after its file."""
    lines = notebook.read_text(encoding="utf-8-sig").splitlines()
    header = _HEADER.search("\n".join(line.rstrip() for line in lines))
    toml = re.sub(r"(?m)^# ?", "", header[1]) if header else ""
    try:
        settings = tomllib.loads(toml)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"The script header of {notebook} is not valid TOML: {error}.") from None

    opengraph = settings.get("tool", {}).get("marimo", {}).get("opengraph", {})
    title = opengraph.get("title", notebook.stem.replace("_", " ").capitalize())
    description = opengraph.get("description", "")
    return Card(str(title), str(description), notebook.stem)


def notebooks() -> list[Path]:
    """The packaged notebooks in reading order, which is that of their numbered titles."""
    entries = importlib.resources.files("flowlib.notebooks").iterdir()
    paths = [Path(str(entry)) for entry in entries if re.fullmatch(r"[a-z]\w*\.py", entry.name)]
    return sorted(paths, key=card)


def copy(folder: Path) -> tuple[list[Path], list[Path]]:
    """Copy the notebooks into a folder. Returns the files written, and those already there."""
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    kept = []
    for notebook in notebooks():
        destination = folder / notebook.name
        source = notebook.read_bytes()
        try:
            with destination.open("xb") as file:  # which never replaces a user's edited copy
                file.write(source)
            written.append(destination)
        except FileExistsError:
            kept.append(destination)
    return written, kept
