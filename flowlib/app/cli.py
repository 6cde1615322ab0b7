"""The `flowlib` command."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from flowlib.export import export_site, gallery


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] == ["run"]:  # its options are marimo's to read, --help among them
        return _run(arguments[1:])
    options = _parser().parse_args(arguments)
    try:
        if options.command == "copy":
            _copy(options.folder)
        else:
            index = export_site(options.folder, options.notebooks)
            print(f"Open {index}, or send the whole folder to a reader.")
    except (OSError, ValueError) as error:
        print(f"flowlib {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="flowlib", description="Run, copy or export the flowlib notebooks."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help="serve them as an app; further arguments go to `marimo run`")
    copy = commands.add_parser("copy", help="copy them out for `marimo edit`; overwrites nothing")
    export = commands.add_parser("export", help="write a site that needs no network or kernel")
    for command in (copy, export):
        command.add_argument("folder", metavar="DIR", type=Path)
    export.add_argument(
        "notebooks",
        metavar="NOTEBOOK",
        type=Path,
        nargs="*",
        default=[],
        help="a marimo notebook's file, or the name of a packaged one (default: all of those)",
    )
    return parser


def _run(arguments: list[str]) -> int:
    from flowlib.app import server  # slow to import

    server.serve(arguments)
    return 0


def _copy(folder: Path) -> None:
    written, kept = gallery.copy(folder)
    for path in written:
        print(f"Copied {path}")
    for path in kept:
        print(f"Kept {path}, which was already there")
    print(f"Edit them with: marimo edit {shlex.quote(str(folder))}")
