"""Buttons by which a reader takes a result away from a marimo notebook."""

import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import marimo as mo
import numpy as np

from flowlib.flows import Flow
from flowlib.results.result import Result
from flowlib.saving import save
from flowlib.simulation import SequentialFit
from flowlib.widgets import choices
from flowlib.widgets.host import exporting


def buttons(result: Result) -> mo.Html:
    """Two buttons: one file for `flowlib.load`, and one for ArviZ.

    Args:
        result: What a sampler returned.
    """

    def write_netcdf(path: Path) -> None:
        result.to_arviz().to_netcdf(str(path))

    write_result = functools.partial(save, flow=result)
    return choices.row(
        _button("the result, for flowlib.load", "result.safetensors", write_result),
        _button("netCDF, for ArviZ", "result.nc", write_netcdf),
    )


def flows(by_name: Mapping[str, Flow]) -> mo.Html:
    """A button for each flow, with a file for `flowlib.load`.

    Args:
        by_name: The flows, by the names of their buttons and files.
    """
    controls = [
        _button(f"the {name} flow", f"{name}.safetensors", functools.partial(save, flow=flow))
        for name, flow in by_name.items()
    ]
    return choices.row(*controls)


def posterior(fit: SequentialFit, names: Sequence[str]) -> mo.Html:
    """Two buttons: the posterior's draws as a table, and the whole fit with its simulations.

    Args:
        fit: What `fit_sequential` returned.
        names: The name of each parameter, for the table's header.
    """

    def write_draws(path: Path) -> None:
        header = ",".join(names)
        np.savetxt(path, fit.draws[-1], "%.9g", ",", header=header, comments="", encoding="utf-8")

    return choices.row(
        _button("the draws, as CSV", "posterior.csv", write_draws),
        _button("the fit, for flowlib.load", "fit.safetensors", lambda path: save(path, fit)),
    )


def _button(label: str, name: str, write: Callable[[Path], object]) -> mo.Html:
    """A live page makes its file when it is asked. An export must hold it from the start."""

    def content() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, name)
            write(path)
            return path.read_bytes()

    return mo.download(content() if exporting() else content, name, label=label)
