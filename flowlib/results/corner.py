"""The corner plot: each entry's histogram on the diagonal, and each pair of entries below it."""

import itertools
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb, to_rgba
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

from flowlib.results import scales
from flowlib.results.scales import Scale
from flowlib.results.statistics import is_constant, thinned
from flowlib.results.summary import with_error_digits
from flowlib.runtime import robust

CONTOURS = 0.95, 0.68  # the share of a group's draws inside each
CONTOUR_TINTS = 0.25, 0.6  # the strength of the colour that fills each
LEAST_FOR_CONTOURS = 60  # draws; a smaller group is shown as dots alone
MAX_DOTS = 4000  # of one group in one panel
JITTER = 0.3  # by which the dots of a discrete entry are spread to each side

GRID = 96  # cells along each side, on which a pair's density is smoothed
SMOOTHING = 1.25  # the bandwidth over that of Scott's rule, which leaves a 95% contour ragged
RIDGE_CORRELATION = 0.9  # above which the grid is sheared to follow the draws

INTERVAL = 0.16, 0.5, 0.84  # the quantiles in a title
MOST_TITLED = 3  # groups that get a line in each title
LONG_TITLE = 32  # characters, past which a title is shrunk
LONG_LABEL = 16  # characters, past which an axis's label is wrapped

POINTS_PER_INCH = 72
FONT_SIZE = 9  # points
TITLE_LINE = 16  # points from one line of a title to the next
DIGIT_WIDTH = 0.07  # inches across one digit of a tick's label


class Group(NamedTuple):
    """Draws that share a colour, such as those of one mode."""

    draws: np.ndarray
    """Shaped (draw, entry)."""
    colour: str
    """Any colour that Matplotlib knows."""
    is_one_mode: bool = True
    """Whether the group gets contours and quantiles. Over several modes those would mislead."""


class Column(NamedTuple):
    """How one entry is shown."""

    label: str
    """The name beside its axis."""
    scale: Scale
    """The range and the kind of that axis."""
    truth: float | None = None
    """A value to mark with a dashed line."""
    is_formula: bool = False
    """Whether $…$ in the label is mathematics. In a site's own name it is not."""


class Smoothed(NamedTuple):
    """A density in the plane, on a grid."""

    x: np.ndarray
    """The first coordinate of each point of the grid."""
    y: np.ndarray
    """The second coordinate of each."""
    density: np.ndarray
    """The density there, not normalised."""
    levels: np.ndarray
    """The density on each of `CONTOURS`."""


def draw(
    figure: Figure,
    groups: Sequence[Group],
    columns: Sequence[Column],
    ink: str = "black",
    legend_width: float = 0,
) -> None:
    """Fill an empty figure with a corner plot.

    Args:
        figure: Where to draw.
        groups: The draws. The first group is drawn last, and so lies on top.
        columns: How to show each column of the draws.
        ink: The colour of text and lines.
        legend_width: The inches to leave empty on the right.
    """
    size = len(columns)
    grid = figure.add_gridspec(size, size, wspace=0.08, hspace=0.08)
    for across, down in itertools.combinations_with_replacement(range(size), 2):
        axes = figure.add_subplot(grid[down, across], facecolor="none")
        x, y = columns[across], columns[down]
        is_diagonal = across == down

        if is_diagonal:
            marginals = [group._replace(draws=group.draws[:, across]) for group in groups]
            _diagonal_panel(axes, marginals, x.scale, ink)
        else:
            for group in reversed(groups):
                _pair(axes, group.draws[:, [across, down]], x.scale, y.scale, group)
            y.scale.apply(axes, "y", ink)
        x.scale.apply(axes, "x", ink)
        _mark_truth(axes, x.truth, None if is_diagonal else y.truth, ink)

        # Only the panels along the bottom and the left edge are labelled.
        below = x if down == size - 1 else None
        left = y if across == 0 and not is_diagonal else None
        _label(axes, below, left, ink)

    _make_room(figure, len(_titled(groups)), legend_width)
    figure.align_labels()


def _make_room(figure: Figure, title_lines: int, legend_width: float) -> None:
    """Move the edges of the grid, to leave room for the labels and for the top panel's title.

    A layout engine would also make room for the other titles, which have empty space above them.
    """
    label_lines = 1 + max(axes.get_xlabel().count("\n") for axes in figure.axes)
    for_label = 0.3 + label_lines * 1.3 * (FONT_SIZE + 1) / POINTS_PER_INCH
    for_y_ticks = max(_longest_tick_label(axes.yaxis) for axes in figure.axes)
    for_x_ticks = max(_longest_tick_label(axes.xaxis) for axes in figure.axes)
    for_title = 0.1 + title_lines * TITLE_LINE / POINTS_PER_INCH

    width, height = figure.get_size_inches()
    figure.subplots_adjust(
        left=(for_label + for_y_ticks) / width,
        right=1 - (0.15 + legend_width) / width,
        bottom=(for_label + for_x_ticks) / height,
        top=1 - for_title / height,
    )


def _longest_tick_label(axis: Axis) -> float:
    """Its length in inches, roughly. A formula is a power of ten, about four digits wide."""
    texts = [label.get_text() for label in axis.get_ticklabels()]
    digits = [4 if text.startswith("$") else len(text) for text in texts]
    return DIGIT_WIDTH * max(digits, default=0)


def _diagonal_panel(axes: Axes, marginals: Sequence[Group], scale: Scale, ink: str) -> None:
    """A histogram of one entry for each group, whose draws are those of that entry alone."""
    opacity = 0.45 if len(marginals) == 1 else 0.25
    for group in reversed(marginals):
        _histogram(axes, group, scale, opacity)
    _title(axes, marginals, scale, ink)
    axes.set(ylim=(0, 1.08), yticks=[])
    axes.spines["left"].set_visible(False)


def _histogram(axes: Axes, group: Group, scale: Scale, opacity: float) -> None:
    """Each group has its own bins and reaches the same height, so a minor one's shape shows too.

    The bins end where the draws do, so none straddles a bound.
    """
    values = scale.transform(group.draws[np.isfinite(group.draws)])
    if not len(values):
        return

    if scale.is_discrete:
        edges = np.arange(values.min() - 0.5, values.max() + 1)
    elif is_constant(values):
        axes.axvline(group.draws[0], color=group.colour)
        return
    else:
        # Rice's rule for one mode, and finer bins where several have to be told apart.
        num_bins = np.clip(round(2 * len(values) ** (1 / 3)), 6, 40) if group.is_one_mode else 70
        edges = np.linspace(*scales.span(values), num_bins + 1)

    counts, _ = np.histogram(values, edges)
    heights = counts / max(counts.max(), 1)
    outline_x = np.repeat(scale.inverse_transform(edges), 2)
    outline_y = np.concatenate([[0], np.repeat(heights, 2), [0]])
    fill = to_rgba(group.colour, opacity)
    axes.fill(outline_x, outline_y, facecolor=fill, edgecolor=group.colour, linewidth=1)


def _pair(axes: Axes, points: np.ndarray, x_scale: Scale, y_scale: Scale, group: Group) -> None:
    """Dots, under filled contours where there are draws enough to place those."""
    points = points[np.isfinite(points).all(1)]
    is_discrete = np.array([x_scale.is_discrete, y_scale.is_discrete])
    has_contours = (
        group.is_one_mode
        and len(points) >= LEAST_FOR_CONTOURS
        and not is_discrete.any()
        and not is_constant(points).any()
    )

    dots = thinned(points, MAX_DOTS)
    jitter = np.random.default_rng(0).uniform(-JITTER, JITTER, dots.shape) * is_discrete
    if has_contours:
        dot_size = 1.6
    elif len(dots) > LEAST_FOR_CONTOURS:
        dot_size = 2.4
    else:
        dot_size = 4
    axes.plot(
        *(dots + jitter).T,
        ".",
        color=group.colour,
        markersize=dot_size,
        markeredgewidth=0,
        alpha=0.6,
        rasterized=True,
        zorder=1 if has_contours else 3,
    )
    if has_contours:
        _contours(axes, points, x_scale, y_scale, group.colour)


def _contours(axes: Axes, points: np.ndarray, x_scale: Scale, y_scale: Scale, colour: str) -> None:
    x, y = points.T
    transformed = np.column_stack([x_scale.transform(x), y_scale.transform(y)])
    x, y, density, levels = smoothed(transformed)
    if len(set(levels)) < len(levels):  # Matplotlib needs levels that rise strictly
        return

    x = x_scale.inverse_transform(x)
    y = y_scale.inverse_transform(y)
    tints = [1 - strength * (1 - np.array(to_rgb(colour))) for strength in CONTOUR_TINTS]
    axes.contourf(x, y, density, [*levels, np.inf], colors=tints, alpha=0.85, zorder=2)
    axes.contour(x, y, density, levels, colors=colour, linewidths=0.8, zorder=3)


def smoothed(points: np.ndarray) -> Smoothed:
    """A kernel estimate of the density of points shaped (n, 2), and the levels of its contours.

    A level is a quantile of the density at the points themselves, so its contour holds that share
    of them however much the estimate is smoothed. The grid ends where the points do, and the
    kernel is reflected there, so a density that is highest at a bound stays so.
    """
    # A round kernel would blur a thin ridge, so the grid is sheared to run along any ridge. A weak
    # correlation is left alone, because shearing also slants the bounds.
    x, y = points.T
    correlation = np.corrcoef(x, y)[0, 1]
    slope = correlation * y.std() / x.std() if abs(correlation) > RIDGE_CORRELATION else 0.0
    sheared = np.column_stack([x, y - slope * (x - x.mean())])

    spans = [scales.span(values) for values in sheared.T]
    counts, (x_edges, y_edges) = np.histogramdd(sheared, GRID, spans)
    origin = np.array([x_edges[0], y_edges[0]])
    cell_size = np.array([x_edges[1], y_edges[1]]) - origin

    # The bandwidth goes by a spread that a heavy tail does not inflate.
    _, robust_spread = robust.centre_and_spread(sheared, tail=0.25)
    spread = np.minimum(sheared.std(0), robust_spread)
    bandwidth = SMOOTHING * spread * len(points) ** (-1 / 6)
    density = gaussian_filter(counts, np.maximum(bandwidth / cell_size, 1), mode="reflect")

    cells = np.floor((sheared - origin) / cell_size).astype(int)
    is_on_grid = ((cells >= 0) & (cells <= GRID)).all(1)
    x_cells, y_cells = cells.clip(0, GRID - 1).T
    density_at_points = density[x_cells, y_cells] * is_on_grid
    levels = np.quantile(density_at_points, 1 - np.array(CONTOURS))

    # The outermost values are repeated on the edges themselves, so that contours reach a bound.
    grid_x, grid_y = np.meshgrid(
        _centres_and_ends(x_edges), _centres_and_ends(y_edges), indexing="ij"
    )
    unsheared_y = grid_y + slope * (grid_x - x.mean())
    return Smoothed(grid_x, unsheared_y, np.pad(density, 1, mode="edge"), levels)


def _centres_and_ends(edges: np.ndarray) -> np.ndarray:
    centres = (edges[1:] + edges[:-1]) / 2
    return np.concatenate([edges[:1], centres, edges[-1:]])


def _titled(groups: Sequence[Group]) -> list[Group]:
    """The groups that get a line in each title."""
    return [group for group in groups[:MOST_TITLED] if group.is_one_mode]


def _title(axes: Axes, marginals: Sequence[Group], scale: Scale, ink: str) -> None:
    """The median and the central 68% interval: one line for each of the first few groups."""
    for line, group in enumerate(reversed(_titled(marginals))):
        text = _commonest(group.draws) if scale.is_discrete else _interval(group.draws)
        colour = group.colour if len(marginals) > 1 else ink
        size = FONT_SIZE * min(1, LONG_TITLE / len(text)) ** 1.3
        height = 6 + TITLE_LINE * line  # in points above the panel

        # Matplotlib's title has one colour, so the other lines are annotations.
        if group is marginals[0]:
            axes.set_title(text, color=colour, fontsize=size, pad=height, y=1)
        else:
            added = axes.annotate(text, (0.5, 1), (0, height), "axes fraction", "offset points")
            added.set(color=colour, fontsize=size, horizontalalignment="center")


def _commonest(values: np.ndarray) -> str:
    """A discrete entry's commonest value, and its probability."""
    distinct, counts = np.unique(values, return_counts=True)
    return f"{distinct[counts.argmax()]:.0f} ({counts.max() / len(values):.0%})"


def _interval(values: np.ndarray) -> str:
    """A formula such as 1.23 +0.04 −0.05, with two digits of the smaller error."""
    with np.errstate(invalid="ignore"):
        low, median, high = np.quantile(values, INTERVAL, method="inverted_cdf")
        above, below = high - median, median - low
    errors = [error for error in (above, below) if 0 < error < np.inf]
    if is_constant(values) or not errors:
        return f"{median:.6g}"

    # A power of ten is taken out of numbers that would otherwise have many zeros.
    error = min(errors)
    magnitude = max(abs(median), error)
    needs_power = magnitude < 1e-3 or error >= 1e4
    power = int(np.floor(np.log10(magnitude))) if needs_power else 0
    factor = rf"\times 10^{{{power}}}" if power else ""

    def written(value: float) -> str:
        return with_error_digits(value / 10.0**power, error / 10.0**power, digits=2)

    return f"${written(median)}^{{+{written(above)}}}_{{-{written(below)}}}{factor}$"


def _mark_truth(axes: Axes, x: float | None, y: float | None, ink: str) -> None:
    if x is not None:
        axes.axvline(x, color=ink, linewidth=0.8, linestyle="--", zorder=3)
    if y is not None:
        axes.axhline(y, color=ink, linewidth=0.8, linestyle="--", zorder=3)
    if x is not None and y is not None:
        axes.plot(x, y, "s", color=ink, markersize=3, zorder=3)


def _label(axes: Axes, below: Column | None, left: Column | None, ink: str) -> None:
    """Style a panel's frame, and label the axes for which a column is given."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color(ink)
    axes.tick_params(which="both", colors=ink, labelsize=FONT_SIZE - 1)
    axes.tick_params(labelbottom=below is not None, labelleft=left is not None)

    if below is not None:
        if len(below.scale.pieces) > 1:  # the many ticks of a broken axis lie close together
            axes.tick_params(axis="x", labelrotation=90)
        else:
            for tick_label in axes.get_xticklabels():
                tick_label.set(rotation=45, horizontalalignment="right", rotation_mode="anchor")
        _name_axis(axes.xaxis, below, ink)
    if left is not None:
        _name_axis(axes.yaxis, left, ink)


def _name_axis(axis: Axis, column: Column, ink: str) -> None:
    label = column.label
    if len(label) > LONG_LABEL and "$" not in label:
        # The space lets the line break between a site's name and its index.
        label = textwrap.fill(label.replace("[", " [", 1), LONG_LABEL + 2)
    axis.set_label_text(label, color=ink, fontsize=FONT_SIZE + 1, parse_math=column.is_formula)
