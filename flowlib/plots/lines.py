"""Curves: losses, and any other quantity along an axis."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from flowlib.fitting.loop import CHUNK, Fit
from flowlib.plots import page
from flowlib.plots.page import Html
from flowlib.plots.palette import INK, colour

# For the settings of one method, in place of its colour: Okabe and Ito's, with dashes too.
SETTINGS = (("#0072b2", "-"), ("#d55e00", "--"), ("#009e73", "-."), ("#cc79a7", ":"))
POINTS = 80


def curves(
    lines: Mapping[str, tuple[str, ArrayLike, ArrayLike]],
    title: str,
    note: str = "",
    *,
    labels: tuple[str, str],
) -> Html:
    """Lines given as {label: (method, x, y)}. A y with several rows draws a line for each."""
    figure, axes = page.panel(*labels)
    _plot(axes, lines)
    return page.show(figure, title, note)


def losses(
    runs: Mapping[str, tuple[str, ArrayLike]],
    title: str,
    note: str = "",
    *,
    ylabel: str = "loss",
    top: float | None = None,
    stages: Mapping[int, str] | None = None,
) -> Html:
    """Loss curves given as {label: (method, losses)}, one row a seed, averaged over windows.

    With `top` the axis runs from 0 to there, so that panels can be compared. `stages` names the
    steps at which annealing moved on.
    """
    lines = {
        label: (method, *_smoothed(values))
        for label, (method, values) in runs.items()
        if np.size(values)
    }
    figure, axes = page.panel("step", ylabel, width=3.05)
    _plot(axes, lines)
    # The first steps, or one spike, can be a hundred times the rest, and would flatten it.
    settled = np.concatenate([[], *(y[:, y.shape[1] // 16 :].ravel() for *_, y in lines.values())])
    if top is not None:
        axes.set_ylim(-0.03 * top, top)
    elif len(settled := settled[np.isfinite(settled)]):
        low, high = settled.min(), np.quantile(settled, 0.98)
        if high > low:
            axes.set_ylim(low - 0.05 * (high - low), high + 0.5 * (high - low))
    for step, name in (stages or {}).items():
        axes.axvline(step, color=INK, linewidth=0.5, linestyle=":")
        place = axes.get_xaxis_transform()
        axes.text(step, 1.01, name, color=INK, fontsize=page.FONT_SIZE, transform=place)
    return page.show(figure, title, note)


def training(fit: Fit, method: str, title: str, note: str = "") -> Html:
    """A fit's loss on the training rows and on the held-out ones."""
    lines: dict[str, Any] = {"training": (method, *_smoothed(fit.losses))}
    if (held := fit.validation_losses) is not None:
        steps = np.minimum(CHUNK * np.arange(1, len(held) + 1), len(fit.losses))
        lines["held out"] = method, steps, held
    return curves(lines, title, note, labels=("step", "loss"))


def _plot(axes: Axes, lines: Mapping[str, tuple[str, ArrayLike, ArrayLike]]) -> None:
    is_one_method = len(lines) > 1 and len({method for method, *_ in lines.values()}) == 1
    for index, (label, (method, x, y)) in enumerate(lines.items()):
        hue, dashes = SETTINGS[index % len(SETTINGS)] if is_one_method else (colour(method), "-")
        rows = np.atleast_2d(y)
        width = 1.6 if len(rows) == 1 else 0.9
        axes.plot(x, rows.T, dashes, color=hue, linewidth=width)[0].set_label(label)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if len(lines) > 1:
        page.legend(
            axes, loc="upper center", bbox_to_anchor=(0.45, -0.25), ncols=3, columnspacing=1
        )


def _smoothed(values: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The middle step and the mean loss of each window. Skipped steps, which are NaN, drop out."""
    rows = np.atleast_2d(np.asarray(values, float))
    edges = np.linspace(0, rows.shape[1], min(POINTS, rows.shape[1]) + 1).astype(int)
    kept = np.isfinite(rows)
    totals, counts = (
        np.add.reduceat(a, edges[:-1], 1) for a in (np.where(kept, rows, 0), kept * 1)
    )
    return (edges[:-1] + edges[1:]) / 2, np.where(counts > 0, totals / counts.clip(1), np.nan)
