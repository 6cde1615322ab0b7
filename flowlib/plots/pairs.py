"""Samplers side by side on one model: pair plots, mode weights and costs."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from flowlib.plots import page
from flowlib.plots.page import Html
from flowlib.plots.palette import colour
from flowlib.results.result import Result

MAX_DOTS = 4000
MAX_NAMES = 4

Results = Mapping[str, Result]  # by method, as the palette names them


def points(results: Results) -> dict[str, np.ndarray]:
    """Each method's draws as rows, all in the coordinates of the first one's target."""
    target = next(iter(results.values())).target
    return {method: np.concatenate(r.points_of(target)) for method, r in results.items()}


def pairs(results: Results, names: Sequence[str]) -> Html:
    """A corner plot of some unconstrained coordinates for each method, on shared axes."""
    if not 1 <= len(names) <= MAX_NAMES:
        raise ValueError(f"names must list 1 to {MAX_NAMES} coordinates; got {len(names)}.")
    known = next(iter(results.values())).target.coordinate_names
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"names holds {unknown[0]!r}, which is not in target.coordinate_names.")
    chosen = [known.index(name) for name in names]
    columns = {m: x[:: -(-len(x) // MAX_DOTS), chosen] for m, x in points(results).items()}
    low, high = np.quantile(np.concatenate(list(columns.values())), [0.001, 0.999], axis=0)
    limits = np.stack([low - 0.06 * (high - low), high + 0.06 * (high - low)], axis=1)
    return page.row(_corner(x, names, limits, method) for method, x in columns.items())


def modes(results: Results) -> Html | None:
    """Each method's share of draws in each mode of the last one, if that has several."""
    found = [*results.values()][-1].modes
    if len(found) < 2:
        return None
    return page.table([{"mode": str(k), "weight": mode.share} for k, mode in enumerate(found)])


def costs(results: Results, seconds: Mapping[str, float]) -> Html:
    """What each method delivered and what it spent, one column a method."""

    def facts(result: Result, time: float) -> dict[str, str]:
        r_hat = np.fmax.reduce(np.concatenate([value.ravel() for value in result.r_hat.values()]))
        evidence = "none"
        if result.log_evidence is not None:
            evidence = f"{result.log_evidence:.3f} ± {result.log_evidence_error:.3f}"
        return {
            "least effective draws": f"{result.min_ess:,.0f}",
            "largest R-hat": f"{r_hat:.3f}",
            "log evidence": evidence,
            "gradients": f"{result.num_gradients:,}",
            "seconds, with compiling": f"{time:.1f}",
            "effective draws a second": f"{result.min_ess / time:,.1f}",
        }

    found = {method: facts(result, seconds[method]) for method, result in results.items()}
    labels = next(iter(found.values()))
    return page.table([{"": label} | {m: f[label] for m, f in found.items()} for label in labels])


def _corner(x: np.ndarray, names: Sequence[str], limits: np.ndarray, method: str) -> Html:
    figure, whole = page.panel(width=3.5, height=3.3 if len(names) > 1 else 2.2)
    whole.remove()
    grid = figure.add_gridspec(len(names), len(names))
    for column, row in itertools.combinations_with_replacement(range(len(names)), 2):
        axes = page.style(figure.add_subplot(grid[row, column], xlim=limits[column]))
        axes.locator_params(nbins=2 if len(names) > 2 else 3, min_n_ticks=1)
        if row == column:
            axes.hist(x[:, row], 70, range=limits[row], histtype="stepfilled", color=colour(method))
            axes.set_yticks([])
            axes.spines["left"].set_visible(False)
        else:
            axes.plot(x[:, column], x[:, row], ".", color=colour(method), ms=2, mew=0, alpha=0.5)
            axes.set_ylim(limits[row])
            axes.set_ylabel("" if column else _short(names[row]), parse_math=False)
        axes.set_xlabel(_short(names[column]) if row == len(names) - 1 else "", parse_math=False)
        axes.tick_params(labelbottom=row == len(names) - 1, labelleft=column == 0)
    return page.show(figure, method)


def _short(name: str) -> str:
    """A label that fits under one panel, and keeps the index at its end."""
    return name if len(name) <= 14 else f"{name[:8]}…{name[-5:]}"
