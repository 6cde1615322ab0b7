"""Buttons by which a reader takes a result away from a marimo notebook."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import marimo as mo

from flowlib.results.result import Result
from flowlib.saving import save
from flowlib.widgets import choices
from flowlib.widgets.host import exporting


def buttons(result: Result) -> mo.Html:
    """One for `flowlib.load`, and one for ArviZ. A live page makes its file when it is asked."""
    writers = {
        ("the result, for flowlib.load", "result.safetensors"): lambda path: save(path, result),
        ("netCDF, for ArviZ", "result.nc"): lambda path: result.to_arviz().to_netcdf(str(path)),
    }
    made = []
    for (label, name), write in writers.items():
        content: Any = functools.partial(_written, write, name)
        made.append(mo.download(content() if exporting() else content, name, label=label))
    return choices.row(*made)


def _written(write: Callable[[Path], Any], name: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, name))
        return Path(folder, name).read_bytes()
