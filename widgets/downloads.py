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

Writer = Callable[[Path], object]


def buttons(result: Result) -> mo.Html:
    """One for `flowlib.load`, and one for ArviZ."""
    return choices.row(
        _button(
            "the result, for flowlib.load", "result.safetensors", lambda path: save(path, result)
        ),
        _button(
            "netCDF, for ArviZ", "result.nc", lambda path: result.to_arviz().to_netcdf(str(path))
        ),
    )


def flows(by_name: Mapping[str, Flow]) -> mo.Html:
    """One for each flow, in a file for `flowlib.load`."""
    return choices.row(
        *(
            _button(f"the {name} flow", f"{name}.safetensors", functools.partial(save, flow=flow))
            for name, flow in by_name.items()
        )
    )


def posterior(fit: SequentialFit, names: Sequence[str]) -> mo.Html:
    """One for the posterior's draws as a table, and one for the whole fit with its simulations."""

    def write_draws(path: Path) -> None:
        header = ",".join(names)
        np.savetxt(path, fit.draws[-1], "%.9g", ",", header=header, comments="", encoding="utf-8")

    return choices.row(
        _button("the draws, as CSV", "posterior.csv", write_draws),
        _button("the fit, for flowlib.load", "fit.safetensors", lambda path: save(path, fit)),
    )


def _button(label: str, name: str, write: Writer) -> mo.Html:
    """A live page makes its file when it is asked. An export has nobody to ask later."""

    def content() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder, name))
            return Path(folder, name).read_bytes()

    return mo.download(content() if exporting() else content, name, label=label)
