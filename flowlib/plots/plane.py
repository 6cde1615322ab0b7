"""Pictures of the plane: densities, draws, paths and bent grids."""

import io
from collections.abc import Sequence
from typing import Any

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
from flowlib.runtime import checks, precision, tables
from flowlib.targets.base import Target, check_target, pullback
from flowlib.targets.examples import FILLED

Box = tuple[float, float, float, float]  # left, right, bottom, top
Extent = float | Box  # a number is half the side of a square about the origin
X, Z = ("x₁", "x₂"), ("z₁", "z₂")

TRAILS = 30  # paths that are drawn as lines
SIDE, LARGE_SIDE = 2.3, 3.3  # inches: two of the first fit across a phone, and one of the second
MAX_DOTS = 5000
PIXELS = 128
BASE_EXTENT = 3.0  # holds a standard normal, and the checkerboard
FRAMING_DRAWS = 2000
NO_POINTS = np.zeros((0, 2))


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
    """The density of a 2-D target or flow, or of a target's pullback `through` a flow.

    With no `extent` the picture frames the mass. For a target that has no exact draws, finding it
    takes a short run of `infer`.
    """
    if not isinstance(target, Flow):
        check_target(target)
    if target.dim != 2:
        raise ValueError(f"target must have 2 dimensions to be drawn; got {target.dim}.")
    if isinstance(target, Flow):
        if through is not None:
            raise TypeError("through goes with a Target. A flow's own pullback is a normal.")
        log_density, labels = target.log_prob, target.columns or X
    elif through is not None:
        log_density, labels = pullback(target, through).log_density, Z
    else:
        log_density = target.log_density
        labels = X if target.posterior is None else tuple(target.coordinate_names)
    if extent is None:
        box = _box(BASE_EXTENT) if through is not None else _around(_some_draws(target))
    else:
        box = _box(extent)

    left, right, bottom, top = box
    centres = (np.arange(PIXELS) + 0.5) / PIXELS
    grid = np.stack(
        np.meshgrid(left + (right - left) * centres, bottom + (top - bottom) * centres), -1
    )
    # float32 is quicker, but cannot tell neighbouring pixels apart in a box far from the origin.
    is_far = max(map(abs, box)) > 1e3 * min(right - left, top - bottom)
    with jax.enable_x64(is_far or precision.is_float64()):
        values = np.asarray(log_density(grid if is_far else grid.astype(np.float32)))
    finite = np.isfinite(values)
    peak = np.quantile(values[finite], 0.999) if finite.any() else 0.0
    heights = np.exp(np.where(finite, np.minimum(values - peak, 0), -np.inf))
    figure, axes = _square(box, labels, large=large)
    axes.imshow(heights, shades(method), vmin=0, vmax=1, origin="lower", extent=box, aspect="auto")
    return page.show(figure, title, note)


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
    """Draws shaped (..., 2), over the outline of the `board` or crosses at `marks`.

    With no `extent` the picture frames all but the rarest 0.2% on each side. `labels` name the
    axes, as a table's columns do. `method` is any name, and sets the colour. The title and the
    note are on the page around the figure, and not in it.
    """
    points, crosses = _rows(x), np.zeros((0, 2)) if marks is None else _rows(marks)
    if extent is None:
        corners = BASE_EXTENT * np.array([[-1, -1], [1, 1]]) if board else crosses
        box = _around(points, np.concatenate([crosses, corners]))
    else:
        box = _box(extent)
    points = points[:: -(-len(points) // MAX_DOTS)]
    labels = (tables.columns_of_draws(x) or X) if labels is None else labels
    figure, axes = _square(box, labels, board=board, large=large)
    size = 2.2 if len(points) > 1000 else 4.5
    axes.plot(*points.T, ".", color=colour(method), markersize=size, markeredgewidth=0, alpha=0.7)
    if marks is not None:
        axes.plot(*crosses.T, "+", color=INK, markersize=10)
    return page.show(figure, title, note)


def thumbnail(
    x: ArrayLike, method: str, note: str = "", *, extent: Extent | None = None, bins: int = 48
) -> Html:
    """A small histogram of draws with no axes. In a grid of many fits, give all one `extent`."""
    points = _rows(x)
    left, right, bottom, top = _around(points) if extent is None else _box(extent)
    points = points[np.isfinite(points).all(1)]
    counts = np.histogramdd(
        points, checks.count("bins", bins, most=512), ((left, right), (bottom, top))
    )[0]
    full = np.quantile(counts[counts > 0], 0.9) if counts.any() else 1
    file, image = io.BytesIO(), np.kron(counts.T, np.ones((3, 3)))
    imsave(file, image, 0, full, shades(method), origin="lower")  # far quicker than a figure's own
    figure = Figure()
    figure.figimage(image, cmap=shades(method), vmin=0, vmax=full, origin="lower", resize=True)
    return Html(page.picture(file.getvalue(), 5 * bins // 2, "", note).markup, (figure,))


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
    """Paths shaped (n, times, 2) on even times from 0 to 1: trails, and dots at time `until`."""
    every, now = _moment(points, until)
    box = _around(_rows(every)) if extent is None else _box(extent)
    figure, axes = _square(box, X, board=board, large=True)
    trails = LineCollection(list(every[:TRAILS, : now + 1]), colors=colour(method), linewidths=0.8)
    axes.add_collection(trails, autolim=False)
    axes.plot(*every[:, now].T, ".", color=colour(method), markersize=2, mew=0, alpha=0.5)
    axes.plot(*every[:TRAILS, 0].T, "o", color=INK, markersize=4.5, fillstyle="none", mew=0.9)
    axes.plot(*every[:TRAILS, now].T, "o", color=colour(method), markersize=3)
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
    """The velocity at time `at` of paths shaped (n, times, 2), as the move in a tenth of a unit."""
    every, now = _moment(points, at)
    speeds = np.gradient(every, 1 / (every.shape[1] - 1), axis=1)[:, now]
    box = _around(_rows(every)) if extent is None else _box(extent)
    figure, axes = _square(box, X, board=True, large=True)
    axes.quiver(
        *every[:, now].T, *speeds.T,
        color=colour(method), angles="xy", scale_units="xy", scale=10, width=0.005,
    )  # fmt: skip
    return page.show(figure, title, note)


def warps(layers: Sequence[Flow], titles: Sequence[str], *, extent: Extent = 4.0) -> Html:
    """A square grid and normal draws, then the same after each layer in turn."""
    across, along = np.meshgrid(np.linspace(-2, 2, 9), np.linspace(-2, 2, 200), indexing="ij")
    grid = np.stack([np.stack([across, along], -1), np.stack([along, across], -1)])
    cloud = np.random.default_rng(0).standard_normal((1500, 2))
    states = [np.concatenate([grid.reshape(-1, 2), cloud]).astype(np.float32)]
    for layer in layers:
        states.append(np.asarray(check_flow(layer, 2, of="the grid").forward(states[-1])))
    panels = []
    for state, title in zip(states, ["The base", *titles], strict=True):
        figure, axes = _square(_box(extent), Z if state is states[0] else X)
        axes.plot(*state[-len(cloud) :].T, ".", color=INK, markersize=2, markeredgewidth=0)
        # Two hues, so that a swap of the coordinates shows.
        bent = state[: -len(cloud)].reshape(grid.shape)
        for curves, hue in zip(bent, ("#0072b2", "#e69f00"), strict=True):
            axes.add_collection(LineCollection(list(curves), colors=hue, linewidths=0.9), False)
        panels.append(page.show(figure, title))
    return page.row(panels, least=140)


def cells(x: ArrayLike, method: str, title: str, note: str = "") -> Html:
    """The percentage of the draws in each filled cell of the checkerboard."""
    shares = scores.cell_shares(x)
    figure, axes = _square(_box(2.1), X, board=True)
    axes.imshow(shares.T, shades(method), vmin=0, vmax=0.4, origin="lower", extent=_box(2.0))
    for i, j in np.argwhere(FILLED):
        label: dict[str, Any] = {"color": "black", "size": 10, "ha": "center", "va": "center"}
        plate = {"facecolor": "white", "edgecolor": "none", "boxstyle": "round,pad=0.15"}
        axes.text(i - 1.5, j - 1.5, f"{shares[i, j]:.0%}", bbox=plate, **label)
    return page.show(figure, title, note)


def _square(
    box: Box,
    labels: Sequence[str],
    *,
    board: bool = False,
    large: bool = False,
) -> tuple[Figure, Axes]:
    side = LARGE_SIDE if large else SIDE
    if max(map(abs, box)) < 100 and min(box[1] - box[0], box[3] - box[2]) >= 3:
        # The ticks are short, so the axes are placed by hand. A layout engine would draw each of
        # a notebook's many panels twice.
        figure, margin = Figure(figsize=(side, side)), 0.5 / side
        axes = page.style(figure.add_axes((margin, margin, 0.97 - margin, 0.97 - margin)))
    else:
        figure, axes = page.panel(width=side, height=side)
        axes.xaxis.offsetText.set_fontsize(page.FONT_SIZE - 1)
        axes.yaxis.offsetText.set_fontsize(page.FONT_SIZE - 1)
        axes.ticklabel_format(scilimits=(-2, 4))
    axes.set(xlim=box[:2], ylim=box[2:])
    for axis, label in zip((axes.xaxis, axes.yaxis), labels, strict=True):
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True))
        axis.label.set(text=label, parse_math=False)
        axis.labelpad = 0
    if board:
        outline = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) - 2
        squares = [corner + outline for corner in np.argwhere(FILLED)]
        axes.add_collection(LineCollection(squares, colors=INK, linewidths=0.5), autolim=False)
    return figure, axes


def _some_draws(of: Target | Flow) -> np.ndarray:
    key = jax.random.key(0)
    if isinstance(of, Flow) or of.sampler is not None:
        with jax.enable_x64(True):
            return np.asarray(of.sample(key, FRAMING_DRAWS))
    result = infer(key, of, num_samples=FRAMING_DRAWS // 4, progress_bar=False)
    return np.concatenate(result.points_of(of))


def _around(points: np.ndarray, marks: np.ndarray = NO_POINTS) -> Box:
    """A box that holds all but the rarest of these points, and every one of the marks."""
    sides = []
    for values, marked in zip(points.T, marks.T, strict=True):
        low, high = scales.limits(values)
        sides += [min([low, *marked]), max([high, *marked])]
    left, right, bottom, top = map(float, sides)
    return left, right, bottom, top


def _box(extent: Extent) -> Box:
    if np.shape(extent) == (4,):
        left, right, low, high = map(float, checks.finite("extent", extent))
        return left, right, low, high
    half = checks.number("extent", extent)
    return -half, half, -half, half


def _rows(x: ArrayLike) -> np.ndarray:
    points = np.asarray(checks.floats("x", x))
    if points.shape[-1:] != (2,) or not points.size:
        raise ValueError(f"x must hold points shaped (..., 2); got {points.shape}.")
    return points.reshape(-1, 2)


def _moment(points: ArrayLike, time: float) -> tuple[np.ndarray, int]:
    every = np.asarray(checks.floats("points", points))
    if every.ndim != 3 or every.shape[1] < 2 or every.shape[2] != 2:
        raise ValueError(f"points must be paths shaped (n, times, 2); got {every.shape}.")
    if not 0 <= time <= 1:
        raise ValueError(f"The time must lie between 0 and 1; got {time}.")
    return every, round(time * (every.shape[1] - 1))
