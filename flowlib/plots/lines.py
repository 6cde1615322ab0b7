"""Curves: losses, and any other quantity along an axis."""

from collections.abc import Iterable, Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from flowlib.fitting.loop import CHUNK, Fit
from flowlib.plots import page
from flowlib.plots.page import Html
from flowlib.plots.palette import INK, colour

Line = tuple[str, ArrayLike, ArrayLike]
"""The method whose colour a line takes, its x and its y."""

# Lines that are all of one method would have one colour. They get these colours and dashes instead.
LINE_STYLES = (("#0072b2", "-"), ("#d55e00", "--"), ("#009e73", "-."), ("#cc79a7", ":"))
NUM_WINDOWS = 80  # of steps, over each of which a loss is averaged


def curves(
    lines: Mapping[str, Line],
    title: str,
    note: str = "",
    *,
    labels: tuple[str, str],
) -> Html:
    """Some lines on one pair of axes.

    Args:
        lines: {label: (method, x, y)}. The method sets the colour. A y with several rows draws a
            line for each.
        title: The text above the figure.
        note: The text below it.
        labels: The names of the x and the y axis.
    """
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
    """Loss curves, averaged over windows of steps.

    Args:
        runs: {label: (method, losses)}. The method sets the colour. The losses may have a row for
            each of several seeds.
        title: The text above the figure.
        note: The text below it.
        ylabel: The name of the y axis.
        top: If given, the y axis runs from 0 to here, so that panels can be compared.
        stages: {step: name}, to mark steps such as those at which annealing moved on.
    """
    lines = {}
    for label, (method, values) in runs.items():
        if np.size(values):
            steps, means = _smoothed(values)
            lines[label] = method, steps, means

    figure, axes = page.panel("step", ylabel, width=3.05)
    _plot(axes, lines)
    if top is None:
        _fit_to_settled_losses(axes, [means for _, _, means in lines.values()])
    else:
        axes.set_ylim(-0.03 * top, top)

    above_panel = axes.get_xaxis_transform()  # x is in steps, and y in heights of the panel
    for step, name in (stages or {}).items():
        axes.axvline(step, color=INK, linewidth=0.5, linestyle=":")
        axes.text(step, 1.01, name, color=INK, fontsize=page.FONT_SIZE, transform=above_panel)
    return page.show(figure, title, note)


def training(fit: Fit, method: str, title: str, note: str = "") -> Html:
    """A fit's loss on the training rows, and on the held-out rows if it had any.

    Args:
        fit: What a fitting function returns.
        method: Any name. It sets the colour.
        title: The text above the figure.
        note: The text below it.
    """
    steps, means = _smoothed(fit.losses)
    lines: dict[str, Line] = {"training": (method, steps, means)}

    held_out = fit.validation_losses
    if held_out is not None:
        # The held-out loss is computed after each chunk of steps, of which the last may be short.
        chunk_ends = np.minimum(CHUNK * np.arange(1, len(held_out) + 1), len(fit.losses))
        lines["held out"] = method, chunk_ends, held_out
    return curves(lines, title, note, labels=("step", "loss"))


def _plot(axes: Axes, lines: Mapping[str, Line]) -> None:
    methods = {method for method, _, _ in lines.values()}
    share_a_method = len(lines) > 1 and len(methods) == 1

    for index, (label, (method, x, y)) in enumerate(lines.items()):
        if share_a_method:
            line_colour, dashes = LINE_STYLES[index % len(LINE_STYLES)]
        else:
            line_colour = colour(method)
            dashes = "-"
        rows = np.atleast_2d(y)
        width = 1.6 if len(rows) == 1 else 0.9
        drawn = axes.plot(x, rows.T, dashes, color=line_colour, linewidth=width)
        drawn[0].set_label(label)  # one line in the legend stands for all the rows

    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if len(lines) > 1:
        page.legend(
            axes, loc="upper center", bbox_to_anchor=(0.45, -0.25), ncols=3, columnspacing=1
        )


def _fit_to_settled_losses(axes: Axes, runs: Iterable[np.ndarray]) -> None:
    """Set the y axis by all but the first sixteenth of each run, and all but the highest 2%.

    The first steps, or one spike, can be a hundred times the rest, and would flatten it.
    """
    settled: list[float] = []
    for means in runs:
        later = means[:, means.shape[1] // 16 :]
        settled.extend(later[np.isfinite(later)])
    if not settled:
        return

    low = min(settled)
    high = float(np.quantile(settled, 0.98))
    if high > low:
        axes.set_ylim(low - 0.05 * (high - low), high + 0.5 * (high - low))


def _smoothed(values: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The middle step and the mean loss of each window. Skipped steps, which are NaN, drop out."""
    rows = np.atleast_2d(np.asarray(values, float))
    num_steps = rows.shape[1]
    edges = np.linspace(0, num_steps, min(NUM_WINDOWS, num_steps) + 1).astype(int)
    starts, ends = edges[:-1], edges[1:]

    is_finite = np.isfinite(rows)
    totals = np.add.reduceat(np.where(is_finite, rows, 0), starts, axis=1)
    counts = np.add.reduceat(is_finite.astype(int), starts, axis=1)
    means = np.where(counts > 0, totals / counts.clip(1), np.nan)
    return (starts + ends) / 2, means
