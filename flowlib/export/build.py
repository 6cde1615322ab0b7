"""Running notebooks, and putting their pages in place only once every one has run."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from flowlib.export import assets, gallery, pages
from flowlib.storage.files import write_atomically

# marimo's warnings, and its lines on the cells that merely followed a failed one.
_NOISE = re.compile(r"^\[W |Export was successful|[Aa]n ancestor raised")


class ExportError(ValueError):
    """A site could not be written. Whatever was in its folder is unchanged."""


def export_site(folder: Path, notebooks: Sequence[Path] = ()) -> Path:
    """Export these notebooks, by default the packaged ones, and return the index page.

    Only pages of an earlier export are ever replaced. Its others stay, and stay in the index.
    """
    sources = [_find(notebook) for notebook in notebooks] or gallery.notebooks()
    names = _page_names(sources)
    cards = {name: gallery.card(source) for name, source in zip(names, sources, strict=True)}
    for path in (folder / name for name in [*names, "index.html"]):
        if path.exists() and not (path.is_file() and pages.MARK.encode() in path.read_bytes()):
            raise ExportError(f"{path} exists and is not from an export. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    cards = pages.exported(folder) | cards
    links = {f"{card.stem}.py": name for name, card in cards.items()}
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
        site = {
            name: pages.notebook(_run(source, Path(scratch)), cards[name])
            for name, source in zip(names, sources, strict=True)
        }
        staged = Path(scratch, assets.folder_name())
        assets.write(staged)
        shutil.copytree(staged, folder / staged.name, dirs_exist_ok=True)
    (folder / ".nojekyll").touch()  # or GitHub Pages drops marimo's files that begin with _
    earlier = {name: (folder / name).read_text("utf-8") for name in cards if name not in site}
    site = {name: pages.linked(page, links) for name, page in (earlier | site).items()}
    site["index.html"] = pages.index({quote(name): card for name, card in cards.items()})
    for name, page in site.items():
        write_atomically(folder / name, page.encode())
    return folder / "index.html"


def _find(notebook: Path) -> Path:
    packaged = {path.stem: path for path in gallery.notebooks()}
    if notebook.is_file():
        if notebook.suffix not in (".py", ".md") or b"marimo" not in notebook.read_bytes():
            raise ExportError(f"{notebook} is not a marimo notebook. Make one with `marimo edit`.")
        return notebook
    if str(notebook) in packaged:
        return packaged[str(notebook)]
    raise ExportError(
        f"{notebook} is not a file. Give a marimo notebook, or one of: {', '.join(packaged)}."
    )


def _page_names(sources: Sequence[Path]) -> list[str]:
    stems = ["index-notebook" if s.stem.lower() == "index" else s.stem for s in sources]
    folded = [stem.lower() for stem in stems]  # as some file systems compare them
    if twice := [stem for stem in stems if folded.count(stem.lower()) > 1]:
        raise ExportError(f"Two notebooks would both become {twice[0]}.html. Rename one.")
    return [f"{stem}.html" for stem in stems]


def _run(source: Path, scratch: Path) -> str:
    """The page that marimo exports for a notebook."""
    print(f"Running {source.name}", file=sys.stderr)
    if source in gallery.notebooks():  # marimo writes beside a notebook, and a package is not ours
        source = Path(shutil.copy(source, scratch))
    page = scratch / "page.html"
    command = [sys.executable, "-m", "marimo", "export", "html", "--no-sandbox", "--force"]
    command += ["--no-include-code"]  # as in the app: a hidden cell may hold a password
    command += ["--output", str(page.absolute()), str(source.absolute())]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode != 0:
        log = (done.stdout + done.stderr).decode(errors="replace").strip().splitlines()
        causes = [line for line in log if not _NOISE.search(line)]
        raise ExportError(
            f"{source.name} failed, so nothing was exported. Repair it with `marimo edit`.\n"
            + "\n".join(causes[-20:])
        )
    return page.read_text(encoding="utf-8")
