"""The notebooks' films: a flow in time, a flow layer by layer, and runs of inference."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import contourpy
import jax
import numpy as np
from numpy.typing import ArrayLike

from flowlib.fitting.loop import CHUNK
from flowlib.flows.base import Flow, check_flow
from flowlib.inference.continuation import symmetry_of
from flowlib.plots import pairs
from flowlib.plots.palette import INK, colour
from flowlib.results.result import Result
from flowlib.simulation.sequential import SequentialFit
from flowlib.targets.base import Target
from flowlib.targets.examples import FILLED
from flowlib.widgets.film import Film, Layer, Shot
from flowlib.widgets.host import exporting

Axis = TypeVar("Axis")

TRAILS = 12  # paths that are drawn as lines
CLOUD = 3000  # the most points in a cloud of draws
DRAWS_SHOWN = 250  # of each chain
TRAIL_LENGTH = 3  # the latest draws of a chain, which are joined by a line
MOST_ENTRIES = 48  # that a film of `infer` offers as axes
RUN_FRAMES = 10  # over which a round's simulations appear
LAUNCH_SIDE = 61  # points along each side of `launch_sites`

GRID_LINES = 9  # in each direction
LINE_POINTS = 150
GRID_COLOURS = "#0072b2", "#e69f00"  # one for each direction, so that a swap of coordinates shows

PLANE = "x₁", "x₂"
UNIT_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])
BOARD = [corner + UNIT_SQUARE for corner in np.argwhere(FILLED) - 2]  # the filled cells' outlines


def launch_sites() -> np.ndarray:
    """An even grid of base points, so that one is near wherever a reader clicks."""
    line = np.linspace(-3, 3, LAUNCH_SIDE, dtype=np.float32)
    return np.stack(np.meshgrid(line, line), axis=-1).reshape(-1, 2)


def from_base(starts: np.ndarray, paths: ArrayLike) -> np.ndarray:
    """A fitted flow's paths, moved so that they begin at their base points.

    Such a flow ends by scaling to the units of its data. Here that is spread over the time.

    Args:
        starts: The base points, shaped (point, 2).
        paths: Their paths, shaped (point, time, 2).
    """
    paths = np.asarray(paths)
    time_left = np.linspace(1, 0, paths.shape[1], dtype=np.float32)[:, None]
    offsets = starts - paths[:, 0]
    return paths + time_left * offsets[:, None]


def through_time(
    paths: np.ndarray, method: str, captions: Sequence[str], launchable: np.ndarray | None = None
) -> Film:
    """A continuous flow's paths, over the checkerboard.

    Args:
        paths: Shaped (point, time, 2).
        method: The name by which the palette colours them.
        captions: Shown in turn, over equal shares of the time.
        launchable: More paths, each of which is shown once the reader clicks near its start.
    """
    shot = Shot("", _path_layers(method, paths, launchable), captions, _square(3), seconds=6)
    return Film([shot], PLANE, outline=BOARD)


def side_by_side(panels: Mapping[str, tuple[str, np.ndarray, np.ndarray | None]]) -> Film:
    """The paths of several flows, each in a panel.

    Args:
        panels: For each title, a `method`, `paths` and `launchable`, as in `through_time`.
    """
    layers = []
    for panel, (method, paths, launchable) in enumerate(panels.values()):
        layers += [layer._replace(panel=panel) for layer in _path_layers(method, paths, launchable)]
    captions = [f"t = {time:.2f}" for time in np.linspace(0, 1, 101)]
    shot = Shot("", layers, captions, _square(3), seconds=5)
    return Film([shot], PLANE, panels=list(panels))


def training(snapshots: np.ndarray, truth: np.ndarray) -> Film:
    """A flow's draws as it is trained, beside the target's.

    Args:
        snapshots: The flow's draws after each 100 steps, shaped (snapshot, point, 2).
        truth: Exact draws, shaped (point, 2).
    """
    num_snapshots, num_points, _ = snapshots.shape
    layers = [
        Layer(snapshots, colour("flow matching")),
        Layer(truth[None, :num_points], colour("truth"), panel=1),
    ]
    captions = [f"After {CHUNK * count:,} steps." for count in range(1, num_snapshots + 1)]
    shot = Shot("", layers, captions, _square(2.7), seconds=6)
    # A reader who has just watched the training wants its outcome. An export plays it back.
    return Film([shot], PLANE, panels=["The flow's draws", "Exact draws"], at_end=not exporting())


def chains(
    z: np.ndarray,
    x: np.ndarray,
    plain: np.ndarray,
    names: Sequence[str],
    *,
    board: bool = False,
    truth: np.ndarray | None = None,
) -> Film:
    """The first two coordinates of NeuTra's chains in z and in x, beside those of plain NUTS.

    Args:
        z: NeuTra's draws in the base space, shaped (chain, draw, dim).
        x: The same draws in the target's space.
        plain: The draws of NUTS.
        names: Those of the two coordinates in x.
        board: Whether to outline the checkerboard.
        truth: Exact draws, shaped (n, dim). They lie faintly behind the chains, so that a region
            that the chains miss can be seen.
    """
    count = min(DRAWS_SHOWN, z.shape[1], plain.shape[1])
    z, x, plain = (draws[:, :count, :2] for draws in (z, x, plain))
    exact = np.zeros((0, 2)) if truth is None else truth[:CLOUD, :2]

    # The film's coordinates are (x₁, x₂, z₁, z₂), so that x and z each have their own window. A
    # panel reads only one of those pairs, so each point simply has its two numbers twice.
    heaps = [
        Layer(np.tile(draws.swapaxes(0, 1), 2), colour(method), "heap", panel=panel)
        for panel, (draws, method) in enumerate([(z, "NeuTra"), (x, "NeuTra"), (plain, "NUTS")])
    ]
    trails = [heap._replace(colour=INK, style="trails", length=TRAIL_LENGTH) for heap in heaps]
    behind = []
    if len(exact):
        behind = [Layer(np.tile(exact, 2)[None], "#88888850", panel=panel) for panel in (1, 2)]

    x_window = _window(np.concatenate([*x, *plain, exact]), tail=0.01)
    window = np.hstack([x_window, _square(3.5)])
    captions = [f"Draw {number} of each chain." for number in range(1, count + 1)]
    return Film(
        [Shot("", behind + heaps + trails, captions, window, seconds=count / 10)],
        [*names, "z₁", "z₂"],
        panels=["NeuTra, in z", "NeuTra, in x", "Plain NUTS"],
        axes=[(2, 3), (0, 1), (0, 1)],
        outline=BOARD if board else (),
    )


def layer_by_layer(
    layers: Sequence[Flow], titles: Sequence[str], behind: Target | None = None
) -> Film:
    """A square grid and normal draws, as each layer in turn moves them. It opens on the outcome.

    Args:
        layers: Flows in two dimensions, in the order that they are applied.
        titles: One for each layer.
        behind: A target whose contours are drawn behind.
    """
    across, along = np.meshgrid(np.linspace(-2, 2, GRID_LINES), np.linspace(-2, 2, LINE_POINTS))
    vertical = np.stack([across.T.ravel(), along.T.ravel()], -1)
    horizontal = vertical[:, ::-1]
    cloud = np.random.default_rng(0).standard_normal((CLOUD, 2))

    def move(title: str, before: np.ndarray, after: np.ndarray, seconds: float) -> Shot:
        frames = np.stack([before, after, after])  # a move, and a rest in which to see what it did
        *grids, dots = np.split(frames, [len(vertical), -CLOUD], axis=1)
        lines = [
            Layer(grid, grid_colour, "lines", LINE_POINTS)
            for grid, grid_colour in zip(grids, GRID_COLOURS, strict=True)
        ]
        return Shot(title, [Layer(dots, INK), *lines], [title], _square(4), seconds)

    points = np.concatenate([vertical, horizontal, cloud]).astype(np.float32)
    shots = [move("The base", points, points, seconds=0.6)]
    for layer, title in zip(layers, titles, strict=True):
        moved = np.asarray(check_flow(layer, 2, of="the grid").forward(points))
        shots.append(move(title, points, moved, seconds=2.0))
        points = moved
    return Film(shots, PLANE, outline=() if behind is None else _contours(behind), at_end=True)


def inference(result: Result, beside: Result, first: Sequence[str] = ()) -> Film:
    """What `infer` did, stage by stage and in the model's own units.

    Args:
        result: What `infer` returned.
        beside: What `nuts` returned for the same model. Its chains get the second panel.
        first: The names of the entries that start as the axes.
    """
    names = _axes_on_offer(first, pairs.entry_names(result))[:MOST_ENTRIES]
    infer_chains = pairs.columns(result.samples, names, result)
    nuts_chains = pairs.columns(beside.samples, names, result)
    final_window = _window(np.concatenate([*infer_chains, *nuts_chains]), tail=0.002)

    def stage(title: str, x: np.ndarray, captions: list[str], is_path: bool) -> Shot:
        points = pairs.columns(_sites(result, x), names, result)
        layer = Layer(points, colour("infer"), "trails" if is_path else "dots", len(points))
        # The window holds this stage's points, and also where the chains will end up.
        ends = np.concatenate([final_window, _window(np.concatenate(points), tail=0.05)])
        window = np.array([ends.min(0), ends.max(0)])
        return Shot(title, [layer], captions, window, seconds=4, glide=is_path)

    shots = []
    # A result that an earlier version saved has other records, which are not shown.
    search = result.stages["explore"].get("search")
    if search is not None and search["paths"].size:
        paths = search["paths"]
        caption = f"{paths.shape[1]} of {search['num_starts']:,} optimiser runs look for modes."
        shots.append(stage("Searching", paths, [caption], is_path=True))

    tempering = result.stages["explore"].get("tempering")
    if tempering is not None and tempering["particles"].size:
        captions = [
            f"Particles move from the prior to the posterior: β = {beta:.2g}."
            for beta in tempering["betas"]
        ]
        particles = _scattered(result, tempering["particles"])
        shots.append(stage("Tempering", particles, captions, is_path=False))

    fits = result.stages["adapt"]["rounds"]
    if fits:
        captions = [
            f"Draws of fit {number}, a flow whose jumps pass {fit['jump_rate']:.0%} of the time."
            for number, fit in enumerate(fits, 1)
        ]
        draws = _scattered(result, np.array([fit["flow_draws"] for fit in fits]))
        shots.append(stage("Fitting", draws, captions, is_path=False))

    infer_frames = infer_chains[:, :DRAWS_SHOWN].swapaxes(0, 1)
    nuts_frames = nuts_chains[:, :DRAWS_SHOWN].swapaxes(0, 1)
    heaps = [
        Layer(infer_frames, colour("infer"), "heap"),
        Layer(nuts_frames, colour("NUTS"), "heap", panel=1),
    ]
    trails = [heap._replace(style="trails", length=TRAIL_LENGTH) for heap in heaps]
    caption = f"The first {len(infer_frames)} draws of each chain, and of those of NUTS."
    shots.append(Shot("Sampling", heaps + trails, [caption], final_window, seconds=14))
    return Film(shots, names, panels=["infer", "NUTS, which only samples"])


def rounds(fit: SequentialFit, names: Sequence[str], first: Sequence[int] = ()) -> Film:
    """Where each round of `fit_sequential` simulated, beside the posterior that it then had.

    Args:
        fit: What `fit_sequential` returned.
        names: The name of each parameter.
        first: The indices of the parameters that start as the axes.
    """
    order = _axes_on_offer(first, range(len(names)))
    window = _window(fit.theta[:, order], tail=0.001)

    shots = []
    for index, draws in enumerate(fit.draws):
        theta = fit.theta[fit.rounds == index][:, order]
        per_frame = len(theta) // RUN_FRAMES
        frames = theta[: per_frame * RUN_FRAMES].reshape(RUN_FRAMES, -1, len(order))
        layers = [
            Layer(frames, colour("mistake"), "heap"),
            Layer(draws[None, :CLOUD, order], colour("flow matching"), panel=1),
        ]

        title = f"Round {index + 1}"
        total = np.sum(fit.rounds <= index)
        caption = f"{title}: {len(theta):,} runs, which makes {total:,} so far."
        shots.append(Shot(title, layers, [caption], window, seconds=3, glide=False))
    return Film(shots, [names[k] for k in order], panels=["Simulated here", "The posterior"])


def _axes_on_offer(first: Sequence[Axis], every: Sequence[Axis]) -> list[Axis]:
    """`first`, and then the rest. A film needs two axes, so a lone one is drawn against itself."""
    axes = list(dict.fromkeys([*first, *every]))
    return 2 * axes if len(axes) == 1 else axes


def _path_layers(method: str, paths: np.ndarray, launchable: np.ndarray | None) -> list[Layer]:
    frames = np.asarray(paths).swapaxes(0, 1)
    layers = [Layer(frames, colour(method)), Layer(frames[:, :TRAILS], INK, "trails", len(frames))]
    if launchable is not None:
        layers.append(Layer(launchable.swapaxes(0, 1), INK, "launched"))
    return layers


def _contours(target: Target) -> list[np.ndarray]:
    """Where a 2-D target's density is a twentieth, and a half, of its peak."""
    line = np.linspace(-4, 4, 128, dtype=np.float32)
    grid = np.stack(np.meshgrid(line, line), axis=-1)
    log_density = np.asarray(target.log_density(grid))
    contours = contourpy.contour_generator(line, line, np.exp(log_density - log_density.max()))
    return [np.asarray(curve) for curve in [*contours.lines(0.05), *contours.lines(0.5)]]


def _sites(result: Result, x: np.ndarray) -> dict[str, np.ndarray]:
    """Points of the sampler's unconstrained space, as the values of the model's sites."""
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, result.require_target("A film").constrain(x))


def _scattered(result: Result, x: np.ndarray) -> np.ndarray:
    """Points of one symmetric copy of the posterior, spread over all of them as the draws are."""
    symmetry = symmetry_of(result)
    if symmetry.order == 1:
        return x
    with jax.enable_x64(True):
        rows = symmetry.scatter(np.random.default_rng(0), result.target, np.concatenate(x))
    return rows.reshape(x.shape)


def _window(rows: np.ndarray, tail: float) -> np.ndarray:
    """A window on the rows, with a margin, that may leave out this share of them at each end."""
    finite = np.where(np.isfinite(rows), rows, np.nan)
    low, high = np.nanquantile(finite, [tail, 1 - tail], axis=0)
    margin = np.where(high > low, 0.08 * (high - low), 0.5)
    return np.array([low - margin, high + margin])


def _square(half: float) -> np.ndarray:
    return np.array([[-half, -half], [half, half]], float)
