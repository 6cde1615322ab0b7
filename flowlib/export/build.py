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
    """Export notebooks as a static site, and return its index page.

    Args:
        folder: Where to write it. Only pages of an earlier export are ever replaced. That export's
            other pages stay, and stay in the index.
        notebooks: Files of marimo notebooks, or names of packaged ones. By default, all of those.
    """
    paths = [_find(notebook) for notebook in notebooks] or gallery.notebooks()
    sources = dict(zip(_page_names(paths), paths, strict=True))
    new_cards = {name: gallery.card(source) for name, source in sources.items()}
    for name in [*sources, "index.html"]:
        _check_replaceable(folder / name)

    folder.mkdir(parents=True, exist_ok=True)
    cards = pages.exported(folder) | new_cards
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
        new_pages = {
            name: pages.notebook(_run(source, Path(scratch)), cards[name])
            for name, source in sources.items()
        }
        staged = Path(scratch, assets.folder_name())
        assets.write(staged)
        shutil.copytree(staged, folder / staged.name, dirs_exist_ok=True)
    (folder / ".nojekyll").touch()  # or GitHub Pages drops marimo's files that begin with _

    # Earlier pages are linked again too, since they may refer to a notebook that is new here.
    earlier = {name: (folder / name).read_text("utf-8") for name in cards if name not in new_pages}
    links = {f"{card.stem}.py": name for name, card in cards.items()}
    site = {name: pages.linked(page, links) for name, page in (earlier | new_pages).items()}
    site["index.html"] = pages.index({quote(name): card for name, card in cards.items()})

    for name, page in site.items():
        write_atomically(folder / name, page.encode())
    return folder / "index.html"


def _find(notebook: Path) -> Path:
    """The file of a notebook that is given by its path, or by the name of a packaged one."""
    if notebook.is_file():
        if notebook.suffix not in (".py", ".md") or b"marimo" not in notebook.read_bytes():
            raise ExportError(f"{notebook} is not a marimo notebook. Make one with `marimo edit`.")
        return notebook

    packaged = {path.stem: path for path in gallery.notebooks()}
    if str(notebook) in packaged:
        return packaged[str(notebook)]
    raise ExportError(
        f"{notebook} is not a file. Give a marimo notebook, or one of: {', '.join(packaged)}."
    )


def _page_names(sources: Sequence[Path]) -> list[str]:
    # index.html is the site's own front page.
    stems = ["index-notebook" if path.stem.lower() == "index" else path.stem for path in sources]
    lowered = [stem.lower() for stem in stems]  # some file systems ignore case
    for stem in stems:
        if lowered.count(stem.lower()) > 1:
            raise ExportError(f"Two notebooks would both become {stem}.html. Rename one.")
    return [f"{stem}.html" for stem in stems]


def _check_replaceable(path: Path) -> None:
    is_from_export = path.is_file() and pages.MARK.encode() in path.read_bytes()
    if path.exists() and not is_from_export:
        raise ExportError(f"{path} exists and is not from an export. Choose another folder.")


def _run(source: Path, scratch: Path) -> str:
    """The page that marimo exports for a notebook."""
    print(f"Running {source.name}", file=sys.stderr)
    # marimo writes beside the notebook that it runs, and an installed package must stay as it is.
    if source in gallery.notebooks():
        source = Path(shutil.copy(source, scratch))

    page = scratch / "page.html"
    command = [sys.executable, "-m", "marimo", "export", "html", "--no-sandbox", "--force"]
    command += ["--no-include-code"]  # as in the app: a hidden cell may hold a password
    command += ["--output", str(page.absolute()), str(source.absolute())]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)

    if process.returncode != 0:
        log = (process.stdout + process.stderr).decode(errors="replace").strip().splitlines()
        causes = [line for line in log if not _NOISE.search(line)]
        raise ExportError(
            f"{source.name} failed, so nothing was exported. Repair it with `marimo edit`.\n"
            + "\n".join(causes[-20:])
        )
    return page.read_text(encoding="utf-8")
