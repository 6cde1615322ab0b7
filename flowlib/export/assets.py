"""A site's own copy of marimo's front end, which an export would otherwise fetch from a CDN."""

import base64
import gzip
import importlib.metadata
import json
import re
import shutil
from pathlib import Path

_HERE = Path(__file__).parent
# Such as `from"./cell.js"` or `import("./cell.js")`. Its groups are the keyword, the quote mark and
# the file's name.
_RELATIVE_IMPORT = re.compile(r"""(\bfrom|\bimport\(?)(["`])\./([\w.-]+\.js)\2""")


def folder_name() -> str:
    """Named by version, so that pages left by an earlier export keep the front end they need."""
    return f"marimo-{importlib.metadata.version('marimo')}"


def write(folder: Path) -> None:
    """Write the front end twice: as files for a web server, and packed for opening from disk.

    A browser will not import JavaScript modules from disk, though it will run a plain script. So
    `from_disk.js` is one such script, with all of the modules inside it.
    """
    marimo = importlib.metadata.distribution("marimo")
    source = Path(str(marimo.locate_file("marimo/_static")))
    # Not copytree, which would carry over the permissions of a read-only installation.
    for path in source.rglob("*"):
        if path.is_file() and path.suffix not in (".html", ".md"):
            destination = folder / path.relative_to(source)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, destination)
    shutil.copyfile(_HERE / "page.css", folder / "assets" / "flowlib.css")

    loader = (_HERE / "from_disk.js").read_text(encoding="utf-8")
    packed = _pack(folder / "assets")
    script = f'{loader}\nloadFromDisk("{packed}");\n'
    (folder / "from_disk.js").write_text(script, encoding="utf-8")


def _pack(folder: Path) -> str:
    """Every script and style sheet, with imports named so that an import map can supply them."""
    files = {path.name: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.css"))}
    for path in sorted(folder.glob("*.js")):
        code = _RELATIVE_IMPORT.sub(r"\1\2marimo/\3\2", path.read_text(encoding="utf-8"))
        # Nothing needs preloading, and the attempt would be refused.
        code = re.sub(r"__vite__mapDeps\(\[[\d,]*\]\)", "[]", code)
        files[path.name] = code.replace("import.meta.url", "globalThis.marimoAssetsUrl")

    # With no timestamp, the same files always pack to the same bytes.
    compressed = gzip.compress(json.dumps(files).encode(), compresslevel=3, mtime=0)
    return base64.b64encode(compressed).decode()
