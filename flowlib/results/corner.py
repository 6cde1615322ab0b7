"""The corner plot: each entry's histogram on the diagonal, and each pair of entries below it."""

import itertools
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb, to_rgba
from matplotlib.figure import Figure
from matplotlib.text import Text
from scipy.ndimage import gaussian_filter

from flowlib.results import scales
from flowlib.results.scales import Scale
from flowlib.results.statistics import is_constant
from flowlib.results.summary import with_error_digits
from flowlib.runtime import robust

CONTOURS = 0.95, 0.68  # the share of a group's draws inside each
INTERVAL = 0.16, 0.5, 0.84  # the quantiles in a title
LEAST_FOR_CONTOURS = 60  # draws
MOST_TITLED = 3  # groups
MAX_DOTS = 4000
GRID = 96  # cells along each side, on which a pair's density is smoothed
FONT_SIZE, TITLE_LINE = 9, 16  # points
LONG_TITLE, LONG_LABEL = 32, 16  # characters, past which one is shrunk or takes two lines
CHARACTER = 0.07  # inches across a digit of a tick's label
SMOOTHING = 1.25  # times Scott's rule, which leaves a 95% contour ragged


class Group(NamedTuple):
    """Draws that share a colour, such as those of one mode."""

    draws: np.ndarray
    """Shaped (draw, entry)."""
    colour: str
    is_one_mode: bool = True
    """Whether the group gets contours and quantiles. Over several modes those would mislead."""


class Column(NamedTuple):
    """How one entry is shown."""

    label: str
    scale: Scale
    truth: float | None = None
    is_formula: bool = False
    """Whether $…$ in the label is mathematics. In a site's own name it is not."""


def draw(
    figure: Figure,
    groups: Sequence[Group],
    columns: Sequence[Column],
    ink: str = "black",
    beside: float = 0,
) -> None:
    """Fill an empty figure with the corner plot of these groups.

    `ink` is the colour of text and lines, and `beside` the inches to leave empty on the right.
    """
    count = len(columns)
    grid = figure.add_gridspec(count, count, wspace=0.08, hspace=0.08)
    for across, down in itertools.combinations_with_replacement(range(count), 2):
        axes = figure.add_subplot(grid[down, across], facecolor="none")
        x, y = columns[across], columns[down]
        # The first group is drawn last, and so on top.
        for group in reversed(groups):
            if across == down:
                _histogram(axes, group.draws[:, across], x.scale, group, len(groups))
            else:
                _pair(axes, group.draws[:, [across, down]], (x.scale, y.scale), group)
        if across == down:
            _title(axes, [(group.draws[:, across], group) for group in groups], x.scale, ink)
            axes.set(ylim=(0, 1.08), yticks=[])
            axes.spines["left"].set_visible(False)
        else:
            y.scale.apply(axes, "y", ink)
        x.scale.apply(axes, "x", ink)
        _mark_truth(axes, x.truth, None if across == down else y.truth, ink)
        _label(axes, x if down == count - 1 else None, y if across == 0 < down else None, ink)
    title_lines = sum(group.is_one_mode for group in groups[:MOST_TITLED])
    figure.subplots_adjust(**_margins(figure, title_lines, beside))
    figure.align_labels()


def _margins(figure: Figure, title_lines: int, beside: float) -> dict[str, float]:
    """The edges of the grid, with room for the labels and for the top panel's title.

    A layout engine would also make room for the other titles, which have empty space above them.
    """

    def longest(labels: Iterable[Text]) -> float:
        return CHARACTER * max((_length(label.get_text()) for label in labels), default=0)

    left = longest(label for axes in figure.axes for label in axes.get_yticklabels())
    below = longest(label for axes in figure.axes for label in axes.get_xticklabels())
    label_lines = 1 + max(axes.get_xlabel().count("\n") for axes in figure.axes)
    label = 0.3 + label_lines * 1.3 * (FONT_SIZE + 1) / 72
    width, height = figure.get_size_inches()
    return {
        "left": (label + left) / width,
        "right": 1 - (0.15 + beside) / width,
        "bottom": (label + below) / height,
        "top": 1 - (0.1 + title_lines * TITLE_LINE / 72) / height,
    }


def _length(text: str) -> int:
    """About how many digits wide a tick's label is. A formula there is a power of ten."""
    return 4 if text.startswith("$") else len(text)


def _histogram(axes: Axes, values: np.ndarray, scale: Scale, group: Group, groups: int) -> None:
    """Each group has its own bins and reaches the same height, so a minor one's shape shows too.

    The bins end where the draws do, so none straddles a bound.
    """
    straight = scale.straight(values[np.isfinite(values)])
    if not len(straight):
        return
    if scale.is_discrete:
        edges = np.arange(straight.min() - 0.5, straight.max() + 1)
    elif is_constant(straight):
        axes.axvline(values[0], color=group.colour)
        return
    else:
        bins = np.clip(round(2 * len(straight) ** (1 / 3)), 6, 40) if group.is_one_mode else 70
        edges = np.linspace(*scales.span(straight), bins + 1)
    counts, _ = np.histogram(straight, edges)
    heights = np.repeat(counts / max(counts.max(), 1), 2)
    axes.fill(
        np.repeat(scale.unstraight(edges), 2),
        np.concatenate([[0], heights, [0]]),
        facecolor=to_rgba(group.colour, 0.45 if groups == 1 else 0.25),
        edgecolor=group.colour,
        linewidth=1,
    )


def _pair(axes: Axes, points: np.ndarray, pair: tuple[Scale, Scale], group: Group) -> None:
    """Dots, under filled contours where there are draws enough to place those."""
    points = points[np.isfinite(points).all(1)]
    is_discrete = np.array([scale.is_discrete for scale in pair])
    has_contours = (
        group.is_one_mode
        and len(points) >= LEAST_FOR_CONTOURS
        and not (is_discrete.any() or is_constant(points).any())
    )
    dots = points[:: max(1, -(-len(points) // MAX_DOTS))]
    jitter = np.random.default_rng(0).uniform(-0.3, 0.3, dots.shape) * is_discrete
    axes.plot(
        *(dots + jitter).T,
        ".",
        color=group.colour,
        markersize=1.6 if has_contours else 2.4 if len(dots) > LEAST_FOR_CONTOURS else 4,
        markeredgewidth=0,
        alpha=0.6,
        rasterized=True,
        zorder=1 if has_contours else 3,
    )
    if not has_contours:
        return
    straight = np.column_stack([s.straight(own) for s, own in zip(pair, points.T, strict=True)])
    x, y, density, levels = smoothed(straight)
    x, y = pair[0].unstraight(x), pair[1].unstraight(y)
    if len(set(levels)) == len(levels):
        tints = [1 - strength * (1 - np.array(to_rgb(group.colour))) for strength in (0.25, 0.6)]
        axes.contourf(x, y, density, [*levels, np.inf], colors=tints, alpha=0.85, zorder=2)
        axes.contour(x, y, density, levels, colors=group.colour, linewidths=0.8, zorder=3)


def smoothed(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """A kernel estimate of the density of some points in the plane, and its contours' levels.

    Returns the x and the y of a grid's points, the density there, and the level of each of
    `CONTOURS`. A level is a quantile of the density at the points themselves, so its contour holds
    that share of them however much the estimate is smoothed. The grid ends where the points do,
    and the kernel is reflected there, so a density that is highest at a bound stays so.
    """
    across, up = points.T
    # A round kernel would blur a thin ridge, so the grid is sheared to run along any ridge. A weak
    # correlation is left alone, because shearing also tilts the bounds.
    correlation = np.corrcoef(across, up)[0, 1]
    slope = correlation * up.std() / across.std() if abs(correlation) > 0.9 else 0.0
    sheared = np.column_stack([across, up - slope * (across - across.mean())])
    spans = [scales.span(own) for own in sheared.T]
    counts, edges = np.histogramdd(sheared, GRID, spans)
    cell = np.array([own[1] - own[0] for own in edges])

    # The kernel's width goes by a spread that a heavy tail does not inflate.
    spread = np.minimum(sheared.std(0), robust.centre_and_spread(sheared, tail=0.25)[1])
    widths = np.maximum(SMOOTHING * spread * len(points) ** (-1 / 6) / cell, 1)
    density = gaussian_filter(counts, widths, mode="reflect")

    cells = np.floor((sheared - [own[0] for own in edges]) / cell).astype(int)
    at_points = density[tuple(cells.clip(0, GRID - 1).T)] * ((cells >= 0) & (cells <= GRID)).all(1)
    levels = np.quantile(at_points, 1 - np.array(CONTOURS))

    # The grid is of the cells' centres, with the outermost repeated on the edges themselves.
    centres = [np.concatenate([own[:1], (own[1:] + own[:-1]) / 2, own[-1:]]) for own in edges]
    x, y = np.meshgrid(*centres, indexing="ij")
    return x, y + slope * (x - across.mean()), np.pad(density, 1, mode="edge"), levels


def _title(axes: Axes, groups: Sequence[tuple[np.ndarray, Group]], scale: Scale, ink: str) -> None:
    """The median and the central 68% interval: one line for each of the first few groups."""
    titled = [(values, group) for values, group in groups[:MOST_TITLED] if group.is_one_mode]
    for line, (values, group) in enumerate(reversed(titled)):
        text = _likeliest(values) if scale.is_discrete else _interval(values)
        colour = group.colour if len(groups) > 1 else ink
        size = FONT_SIZE * min(1, LONG_TITLE / len(text)) ** 1.3
        height = 6 + TITLE_LINE * line  # in points above the panel
        if group is groups[0][1]:
            axes.set_title(text, color=colour, fontsize=size, pad=height, y=1)
        else:
            added = axes.annotate(text, (0.5, 1), (0, height), "axes fraction", "offset points")
            added.set(color=colour, fontsize=size, horizontalalignment="center")


def _likeliest(values: np.ndarray) -> str:
    """A discrete entry's commonest value, and its probability."""
    distinct, counts = np.unique(values, return_counts=True)
    return f"{distinct[counts.argmax()]:.0f} ({counts.max() / len(values):.0%})"


def _interval(values: np.ndarray) -> str:
    """A formula such as 1.23 +0.04 −0.05, with two digits of the smaller error."""
    with np.errstate(invalid="ignore"):
        low, median, high = np.quantile(values, INTERVAL, method="inverted_cdf")
        errors = [error for error in (high - median, median - low) if 0 < error < np.inf]
    if is_constant(values) or not errors:
        return f"{median:.6g}"
    size = max(abs(median), min(errors))
    power = int(np.floor(np.log10(size))) if size < 1e-3 or min(errors) >= 1e4 else 0
    numbers = np.array([median, high - median, median - low]) / 10.0**power
    centre, above, below = (with_error_digits(n, min(errors) / 10.0**power, 2) for n in numbers)
    times_power = rf"\times 10^{{{power}}}" if power else ""
    return f"${centre}^{{+{above}}}_{{-{below}}}{times_power}$"


def _mark_truth(axes: Axes, x: float | None, y: float | None, ink: str) -> None:
    if x is not None:
        axes.axvline(x, color=ink, linewidth=0.8, linestyle="--", zorder=3)
    if y is not None:
        axes.axhline(y, color=ink, linewidth=0.8, linestyle="--", zorder=3)
    if x is not None and y is not None:
        axes.plot(x, y, "s", color=ink, markersize=3, zorder=3)


def _label(axes: Axes, below: Column | None, left: Column | None, ink: str) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color(ink)
    axes.tick_params(which="both", colors=ink, labelsize=FONT_SIZE - 1)
    axes.tick_params(labelbottom=below is not None, labelleft=left is not None)
    if below is not None and len(below.scale.pieces) > 1:  # whose many ticks lie close together
        axes.tick_params(axis="x", labelrotation=90)
    elif below is not None:
        for tick_label in axes.get_xticklabels():
            tick_label.set(rotation=45, horizontalalignment="right", rotation_mode="anchor")
    for axis, column in ((axes.xaxis, below), (axes.yaxis, left)):
        if column is not None:
            label = column.label
            if len(label) > LONG_LABEL and "$" not in label:
                label = textwrap.fill(label.replace("[", " [", 1), LONG_LABEL + 2)
            axis.set_label_text(
                label, color=ink, fontsize=FONT_SIZE + 1, parse_math=column.is_formula
            )
