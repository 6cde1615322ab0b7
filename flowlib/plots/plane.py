"""Pictures of the plane: densities, draws, paths and the grids that a flow deforms."""

import io
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from flowlib import scores
from flowlib.flows.base import Flow, check_flow
from flowlib.inference.driver import infer
from flowlib.plots import page
from flowlib.plots.page import Html
from flowlib.plots.palette import INK, colour, shades
from flowlib.results import scales
from flowlib.results.statistics import thinned
from flowlib.runtime import checks, precision, tables
from flowlib.targets.base import Target, check_target, pullback
from flowlib.targets.examples import FILLED

Extent = float | tuple[float, float, float, float]
"""What a picture shows: (left, right, bottom, top), or half the side of a square about (0, 0)."""

X_LABELS = ("x₁", "x₂")  # of the target's space
Z_LABELS = ("z₁", "z₂")  # of a flow's base space

SIDE = 2.3  # inches: two such figures fit across a phone
LARGE_SIDE = 3.3  # inches: one does
BASE_EXTENT = 3.0  # holds a standard normal, and the checkerboard
PIXELS = 128  # along each side of a density's image
FRAMING_DRAWS = 2000  # by which the extent of a density is chosen
MAX_DOTS = 5000  # draws in one picture
TRAILS = 30  # paths that are drawn as lines
NO_POINTS = np.zeros((0, 2))


class Box(NamedTuple):
    """The edges of a picture, in the order that Matplotlib's `extent` takes."""

    left: float
    right: float
    bottom: float
    top: float

    @property
    def shorter_side(self) -> float:
        return min(self.right - self.left, self.top - self.bottom)

    @property
    def magnitude(self) -> float:
        """The largest absolute value of any coordinate in it."""
        return max(map(abs, self))


def density(
    target: Target | Flow,
    title: str,
    note: str = "",
    *,
    method: str = "truth",
    through: Flow | None = None,
    extent: Extent | None = None,
    large: bool = False,
) -> Html:
    """A density in two dimensions, as an image.

    Args:
        target: A target or a flow.
        title: The text above the figure.
        note: The text below it.
        method: Any name. It sets the colour.
        through: A flow. If given, the target's pullback through it is drawn, in its base space.
        extent: (left, right, bottom, top), or half the side of a square about the origin. By
            default the picture frames the mass. For a target that has no exact draws, finding that
            takes a short run of `infer`.
        large: Whether the figure fills the width of a phone, and not half of it.
    """
    if not isinstance(target, Flow):
        check_target(target)
    if target.dim != 2:
        raise ValueError(f"target must have 2 dimensions to be drawn; got {target.dim}.")

    labels: Sequence[str]
    if isinstance(target, Flow):
        if through is not None:
            raise TypeError("through goes with a Target. A flow's own pullback is a normal.")
        log_density = target.log_prob
        labels = target.columns or X_LABELS
    elif through is not None:
        log_density = pullback(target, through).log_density
        labels = Z_LABELS
    else:
        log_density = target.log_density
        labels = X_LABELS if target.posterior is None else target.coordinate_names

    if extent is not None:
        box = _box(extent)
    elif through is not None:
        box = _box(BASE_EXTENT)
    else:
        box = _around(_framing_draws(target))

    image = _density_image(log_density, box)
    figure, axes = _square(box, labels, large=large)
    axes.imshow(image, shades(method), vmin=0, vmax=1, origin="lower", extent=box, aspect="auto")
    return page.show(figure, title, note)


def _density_image(log_density: Callable[[np.ndarray], ArrayLike], box: Box) -> np.ndarray:
    """The density at the centre of each pixel, scaled to lie between 0 and 1."""
    centres = (np.arange(PIXELS) + 0.5) / PIXELS
    x = box.left + (box.right - box.left) * centres
    y = box.bottom + (box.top - box.bottom) * centres
    grid = np.stack(np.meshgrid(x, y), axis=-1)

    # float32 is quicker, but cannot tell neighbouring pixels apart in a box far from the origin.
    needs_float64 = box.magnitude > 1e3 * box.shorter_side
    if not needs_float64:
        grid = grid.astype(np.float32)
    with jax.enable_x64(needs_float64 or precision.is_float64()):
        values = np.asarray(log_density(grid))

    # The highest 0.1% of pixels are clipped, so that one spike does not leave all the rest blank.
    is_finite = np.isfinite(values)
    peak = np.quantile(values[is_finite], 0.999) if is_finite.any() else 0.0
    return np.exp(np.where(is_finite, np.minimum(values - peak, 0), -np.inf))


def draws(
    x: ArrayLike,
    method: str,
    title: str,
    note: str = "",
    *,
    extent: Extent | None = None,
    labels: Sequence[str] | None = None,
    board: bool = False,
    marks: ArrayLike | None = None,
    large: bool = False,
) -> Html:
    """A scatter plot of draws.

    Args:
        x: The draws, shaped (..., 2). Of more than 5,000, an even subset is shown.
        method: Any name. It sets the colour.
        title: The text above the figure. It is on the page, and not in the Matplotlib figure.
        note: The text below it, likewise.
        extent: (left, right, bottom, top), or half the side of a square about the origin. By
            default the picture frames all but the rarest 0.2% on each side.
        labels: The names of the two axes. By default, those of x's columns if it is a table.
        board: Whether to outline the filled cells of the checkerboard target.
        marks: Points to mark with crosses, shaped (..., 2).
        large: Whether the figure fills the width of a phone, and not half of it.
    """
    points = _rows(x)
    crosses = NO_POINTS if marks is None else _rows(marks)
    if labels is None:
        labels = tables.columns_of_draws(x) or X_LABELS

    if extent is not None:
        box = _box(extent)
    elif board:
        board_corners = BASE_EXTENT * np.array([[-1, -1], [1, 1]])
        box = _around(points, np.concatenate([crosses, board_corners]))
    else:
        box = _around(points, crosses)

    figure, axes = _square(box, labels, board=board, large=large)
    dots = thinned(points, MAX_DOTS)
    size = 2.2 if len(dots) > 1000 else 4.5
    axes.plot(*dots.T, ".", color=colour(method), markersize=size, markeredgewidth=0, alpha=0.7)
    if marks is not None:
        axes.plot(*crosses.T, "+", color=INK, markersize=10)
    return page.show(figure, title, note)


def thumbnail(
    x: ArrayLike, method: str, note: str = "", *, extent: Extent | None = None, bins: int = 48
) -> Html:
    """A small two-dimensional histogram with no axes, for a `strip` of many fits.

    Args:
        x: The draws, shaped (..., 2).
        method: Any name. It sets the colour.
        note: The text below the picture.
        extent: As for `draws`. Give the same one to all the pictures that are to be compared.
        bins: The number along each side.
    """
    points = _rows(x)
    box = _around(points) if extent is None else _box(extent)
    num_bins = checks.count("bins", bins, most=512)

    finite = points[np.isfinite(points).all(1)]
    counts, _ = np.histogramdd(finite, num_bins, [(box.left, box.right), (box.bottom, box.top)])
    saturation = np.quantile(counts[counts > 0], 0.9) if counts.any() else 1
    image = np.kron(counts.T, np.ones((3, 3)))  # 3 × 3 pixels for each bin

    # Writing the array is far quicker than rendering a figure, which is made only for `.figure`.
    file = io.BytesIO()
    imsave(file, image, vmin=0, vmax=saturation, cmap=shades(method), origin="lower")
    figure = Figure()
    figure.figimage(
        image, cmap=shades(method), vmin=0, vmax=saturation, origin="lower", resize=True
    )

    width = 5 * bins // 2
    return Html(page.image_markup(file.getvalue(), width, "", note), (figure,))


def paths(
    points: ArrayLike,
    method: str,
    title: str,
    note: str = "",
    *,
    until: float = 1.0,
    extent: Extent | None = None,
    board: bool = True,
) -> Html:
    """Where some paths are at one time, as dots. The first 30 also show their starts and trails.

    Args:
        points: The paths, shaped (n, times, 2), at evenly spaced times from 0 to 1.
        method: Any name. It sets the colour.
        title: The text above the figure.
        note: The text below it.
        until: The time at which the dots are drawn and the trails end.
        extent: As for `draws`. By default the picture frames the paths at all times.
        board: Whether to outline the filled cells of the checkerboard target.
    """
    positions = _checked_paths(points)
    now = _time_index(positions, until)
    box = _around(_rows(positions)) if extent is None else _box(extent)
    figure, axes = _square(box, X_LABELS, board=board, large=True)

    trails = positions[:TRAILS, : now + 1]
    lines = LineCollection(list(trails), colors=colour(method), linewidths=0.8)
    axes.add_collection(lines, autolim=False)
    axes.plot(*positions[:, now].T, ".", color=colour(method), markersize=2, mew=0, alpha=0.5)
    axes.plot(*trails[:, 0].T, "o", color=INK, markersize=4.5, fillstyle="none", mew=0.9)
    axes.plot(*trails[:, -1].T, "o", color=colour(method), markersize=3)
    return page.show(figure, title, note)


def velocities(
    points: ArrayLike,
    method: str,
    title: str,
    note: str = "",
    *,
    at: float,
    extent: Extent | None = None,
) -> Html:
    """The velocities of some paths, over the checkerboard. An arrow is the move in a time of 0.1.

    Args:
        points: The paths, shaped (n, times, 2), at evenly spaced times from 0 to 1.
        method: Any name. It sets the colour.
        title: The text above the figure.
        note: The text below it.
        at: The time at which to draw them.
        extent: As for `draws`. By default the picture frames the paths at all times.
    """
    positions = _checked_paths(points)
    now = _time_index(positions, at)
    time_step = 1 / (positions.shape[1] - 1)
    velocity = np.gradient(positions, time_step, axis=1)[:, now]

    box = _around(_rows(positions)) if extent is None else _box(extent)
    figure, axes = _square(box, X_LABELS, board=True, large=True)
    axes.quiver(
        *positions[:, now].T,
        *velocity.T,
        color=colour(method),
        angles="xy",
        scale_units="xy",
        scale=10,
        width=0.005,
    )
    return page.show(figure, title, note)


def warps(layers: Sequence[Flow], titles: Sequence[str], *, extent: Extent = 4.0) -> Html:
    """A square grid and standard normal draws, and then the same after each layer in turn.

    Args:
        layers: Flows in two dimensions, in the order in which they are applied.
        titles: One for each layer's panel.
        extent: What every panel shows, as for `draws`.
    """
    across, along = np.meshgrid(np.linspace(-2, 2, 9), np.linspace(-2, 2, 200), indexing="ij")
    vertical_lines = np.stack([across, along], axis=-1)
    horizontal_lines = np.stack([along, across], axis=-1)
    grid = np.stack([vertical_lines, horizontal_lines])
    grid_points = grid.reshape(-1, 2)
    normal_draws = np.random.default_rng(0).standard_normal((1500, 2))

    # The grid and the draws go through each layer as one array.
    points = np.concatenate([grid_points, normal_draws]).astype(np.float32)
    stages = [points]
    for layer in layers:
        points = np.asarray(check_flow(layer, 2, of="the grid").forward(points))
        stages.append(points)

    panels = []
    for index, (stage, title) in enumerate(zip(stages, ["The base", *titles], strict=True)):
        figure, axes = _square(_box(extent), Z_LABELS if index == 0 else X_LABELS)
        moved_grid, moved_draws = np.split(stage, [len(grid_points)])
        axes.plot(*moved_draws.T, ".", color=INK, markersize=2, markeredgewidth=0)

        # The two families of lines differ in colour, so that a swap of the coordinates shows.
        families = moved_grid.reshape(grid.shape)
        for family, line_colour in zip(families, ("#0072b2", "#e69f00"), strict=True):
            lines = LineCollection(list(family), colors=line_colour, linewidths=0.9)
            axes.add_collection(lines, autolim=False)
        panels.append(page.show(figure, title))
    return page.row(panels, least=140)


def cells(x: ArrayLike, method: str, title: str, note: str = "") -> Html:
    """The percentage of the draws in each filled cell of the checkerboard target.

    Args:
        x: The draws, shaped (..., 2).
        method: Any name. It sets the colour.
        title: The text above the figure.
        note: The text below it.
    """
    shares = scores.cell_shares(x)
    figure, axes = _square(_box(2.1), X_LABELS, board=True)
    axes.imshow(shares.T, shades(method), vmin=0, vmax=0.4, origin="lower", extent=_box(2.0))

    # Black on a white patch can be read over any shade, and in either theme.
    patch = {"facecolor": "white", "edgecolor": "none", "boxstyle": "round,pad=0.15"}
    for i, j in np.argwhere(FILLED):
        text = f"{shares[i, j]:.0%}"
        axes.text(
            i - 1.5, j - 1.5, text, bbox=patch, color="black", size=10, ha="center", va="center"
        )
    return page.show(figure, title, note)


def _square(
    box: Box, labels: Sequence[str], *, board: bool = False, large: bool = False
) -> tuple[Figure, Axes]:
    """An empty square figure that shows this box."""
    side = LARGE_SIDE if large else SIDE
    has_short_tick_labels = box.magnitude < 100 and box.shorter_side >= 3
    if has_short_tick_labels:
        # A fixed margin will do. A layout engine would draw each of a notebook's panels twice.
        figure = Figure(figsize=(side, side))
        margin = 0.5 / side
        axes = page.style(figure.add_axes((margin, margin, 0.97 - margin, 0.97 - margin)))
    else:
        figure, axes = page.panel(width=side, height=side)
        axes.xaxis.offsetText.set_fontsize(page.FONT_SIZE - 1)
        axes.yaxis.offsetText.set_fontsize(page.FONT_SIZE - 1)
        axes.ticklabel_format(scilimits=(-2, 4))

    axes.set(xlim=(box.left, box.right), ylim=(box.bottom, box.top))
    for axis, label in zip((axes.xaxis, axes.yaxis), labels, strict=True):
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True))
        axis.label.set(text=label, parse_math=False)
        axis.labelpad = 0

    if board:
        first_cell = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) - 2
        outlines = [offset + first_cell for offset in np.argwhere(FILLED)]
        axes.add_collection(LineCollection(outlines, colors=INK, linewidths=0.5), autolim=False)
    return figure, axes


def _framing_draws(target: Target | Flow) -> np.ndarray:
    """Draws that show where the mass is: exact ones if there are any, and otherwise `infer`'s."""
    key = jax.random.key(0)
    if isinstance(target, Flow) or target.sampler is not None:
        with jax.enable_x64(True):
            return np.asarray(target.sample(key, FRAMING_DRAWS))
    draws_per_chain = FRAMING_DRAWS // 4
    result = infer(key, target, num_samples=draws_per_chain, progress_bar=False)
    return np.concatenate(result.points_of(target))


def _around(points: np.ndarray, marks: np.ndarray = NO_POINTS) -> Box:
    """A box that holds all but the rarest of these points, and every one of the marks."""
    edges = []
    for values, marked in zip(points.T, marks.T, strict=True):
        low, high = scales.limits(values)
        edges.append(float(min([low, *marked])))
        edges.append(float(max([high, *marked])))
    return Box(*edges)


def _box(extent: Extent) -> Box:
    """A user's `extent`, checked."""
    if np.shape(extent) == (4,):
        return Box(*map(float, checks.finite("extent", extent)))
    half_side = checks.number("extent", extent)
    return Box(-half_side, half_side, -half_side, half_side)


def _rows(x: ArrayLike) -> np.ndarray:
    """A user's points, checked and shaped (n, 2)."""
    points = np.asarray(checks.floats("x", x))
    if points.shape[-1:] != (2,) or not points.size:
        raise ValueError(f"x must hold points shaped (..., 2); got {points.shape}.")
    return points.reshape(-1, 2)


def _checked_paths(points: ArrayLike) -> np.ndarray:
    positions = np.asarray(checks.floats("points", points))
    if positions.ndim != 3 or positions.shape[1] < 2 or positions.shape[2] != 2:
        raise ValueError(f"points must be paths shaped (n, times, 2); got {positions.shape}.")
    return positions


def _time_index(positions: np.ndarray, time: float) -> int:
    """Which of the paths' evenly spaced times is nearest to this one."""
    if not 0 <= time <= 1:
        raise ValueError(f"The time must lie between 0 and 1; got {time}.")
    return round(time * (positions.shape[1] - 1))
