"""The notebooks' films: a flow in time, a flow layer by layer, and runs of inference."""

from collections.abc import Mapping, Sequence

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

TRAILS = 12  # paths that are drawn as lines
GRID_LINES, LINE_POINTS, CLOUD = 9, 150, 3000
GRID_COLOURS = "#0072b2", "#e69f00"  # two, so that a swap of the coordinates shows
MOST_ENTRIES = 48  # that a film of `infer` offers as axes
DRAWS_SHOWN, JUMPS_SHOWN = 250, 3  # of each chain
LAUNCH_SIDE = 61
PLANE = "x₁", "x₂"
BOARD = list(np.argwhere(FILLED)[:, None] + np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) - 2)
RUN_FRAMES = 10  # in which a round's simulations appear


def launch_sites() -> np.ndarray:
    """An even grid of base points, so that one is near wherever a reader clicks."""
    line = np.linspace(-3, 3, LAUNCH_SIDE, dtype=np.float32)
    return np.stack(np.meshgrid(line, line), axis=-1).reshape(-1, 2)


def from_base(starts: np.ndarray, paths: ArrayLike) -> np.ndarray:
    """A fitted flow's paths, shaped (point, time, 2), so that they begin at their base points.

    Such a flow ends by scaling to the units of its data. Here that is spread over the time.
    """
    paths = np.asarray(paths)
    left = np.linspace(1, 0, paths.shape[1], dtype=np.float32)[:, None]
    return paths + left * (starts - paths[:, 0])[:, None]


def through_time(
    paths: np.ndarray, method: str, captions: Sequence[str], launchable: np.ndarray | None = None
) -> Film:
    """Paths shaped (point, time, 2), over the checkerboard. A click shows a `launchable` one."""
    shot = Shot("", _paths(method, paths, launchable), captions, _square(3), seconds=6)
    return Film([shot], PLANE, outline=BOARD)


def side_by_side(panels: Mapping[str, tuple[str, np.ndarray, np.ndarray | None]]) -> Film:
    """The paths of several flows, given as {title: (method, paths, launchable paths)}."""
    layers = [
        layer._replace(panel=panel)
        for panel, shown in enumerate(panels.values())
        for layer in _paths(*shown)
    ]
    captions = [f"t = {time:.2f}" for time in np.linspace(0, 1, 101)]
    return Film([Shot("", layers, captions, _square(3), seconds=5)], PLANE, panels=list(panels))


def training(snapshots: np.ndarray, truth: np.ndarray) -> Film:
    """A flow's draws after each 100 steps, shaped (snapshot, point, 2), beside the target's."""
    layers = [
        Layer(snapshots, colour("flow matching")),
        Layer(truth[None, : snapshots.shape[1]], colour("truth"), panel=1),
    ]
    captions = [f"After {CHUNK * count:,} steps." for count in range(1, len(snapshots) + 1)]
    shot = Shot("", layers, captions, _square(2.7), seconds=6)
    # A reader who has just watched the training wants its outcome. An export plays it back.
    panels = ["The flow's draws", "Exact draws"]
    return Film([shot], PLANE, panels=panels, at_end=not exporting())


def chains(
    z: np.ndarray,
    x: np.ndarray,
    plain: np.ndarray,
    names: Sequence[str],
    *,
    board: bool = False,
    truth: np.ndarray | None = None,
) -> Film:
    """NeuTra's chains in z and in x, beside those of plain NUTS. Each is (chain, draw, dim).

    The first two coordinates are shown, and `names` are theirs in x. Any exact draws in `truth`,
    shaped (n, dim), lie faintly behind the chains, so that a region that they miss can be seen.
    """
    count = min(DRAWS_SHOWN, z.shape[1], plain.shape[1])
    shown = [own[:, :count, :2].swapaxes(0, 1) for own in (z, x, plain)]
    # Each point is given its two coordinates twice, since the panel of z reads the second pair.
    heaps = [
        Layer(np.tile(points, 2), colour(method), "heap", panel=panel)
        for panel, (points, method) in enumerate(
            zip(shown, ["NeuTra", "NeuTra", "NUTS"], strict=True)
        )
    ]
    trails = [heap._replace(colour=INK, style="trails", length=JUMPS_SHOWN) for heap in heaps]
    exact = np.zeros((0, 2)) if truth is None else truth[:CLOUD, :2]
    behind = [Layer(np.tile(exact, 2)[None], "#88888850", panel=k) for k in (1, 2) if len(exact)]
    in_x = _window(np.concatenate([*x[:, :count, :2], *plain[:, :count, :2], exact]), 0.01)
    captions = [f"Draw {number} of each chain." for number in range(1, count + 1)]
    shot = Shot("", behind + heaps + trails, captions, np.hstack([in_x, _square(3.5)]), count / 10)
    return Film(
        [shot],
        [*names, "z₁", "z₂"],
        panels=["NeuTra, in z", "NeuTra, in x", "Plain NUTS"],
        axes=[(2, 3), (0, 1), (0, 1)],
        outline=BOARD if board else (),
    )


def layer_by_layer(
    layers: Sequence[Flow], titles: Sequence[str], behind: Target | None = None
) -> Film:
    """A square grid and normal draws, as each layer in turn moves them, over a target's outline.

    It opens on the outcome of the last layer.
    """
    lines = np.meshgrid(np.linspace(-2, 2, GRID_LINES), np.linspace(-2, 2, LINE_POINTS))
    upright = np.stack([own.T.ravel() for own in lines], -1)
    cloud = np.random.default_rng(0).standard_normal((CLOUD, 2))
    after, shots = np.concatenate([upright, upright[:, ::-1], cloud]).astype(np.float32), []
    for layer, title in zip([None, *layers], ["The base", *titles], strict=True):
        before = after
        if layer is not None:
            after = np.asarray(check_flow(layer, 2, of="the grid").forward(before))
        # Each move is followed by a rest, in which to see what it did.
        *grids, dots = np.split(np.stack([before, after, after]), [len(upright), -CLOUD], axis=1)
        drawn = [
            Layer(g, c, "lines", LINE_POINTS) for g, c in zip(grids, GRID_COLOURS, strict=True)
        ]
        seconds = 0.6 if layer is None else 2.0
        shots.append(Shot(title, [Layer(dots, INK), *drawn], [title], _square(4), seconds))
    return Film(shots, PLANE, outline=() if behind is None else _contours(behind), at_end=True)


def inference(result: Result, beside: Result, first: Sequence[str] = ()) -> Film:
    """What `infer` did, stage by stage and in the model's own units, beside the chains of `nuts`.

    The entries that are named `first` start as the axes.
    """
    names = list(dict.fromkeys([*first, *pairs.entry_names(result)]))[:MOST_ENTRIES]
    names, ours = names * (2 if len(names) == 1 else 1), colour("infer")
    chains, others = (pairs.columns(own.samples, names, result) for own in (result, beside))
    last = _window(np.concatenate([*chains, *others]), 0.002)
    behind = Layer(others[:, :DRAWS_SHOWN].swapaxes(0, 1), colour("NUTS"), "heap", panel=1)

    def shot(title: str, x: np.ndarray, captions: list[str], is_path: bool) -> Shot:
        points = pairs.columns(_sites(result, x), names, result)
        ends = np.concatenate([last, _window(np.concatenate(points), 0.05)])
        layer = Layer(points, ours, "trails" if is_path else "dots", len(points))
        return Shot(title, [layer], captions, np.array([ends.min(0), ends.max(0)]), 4, is_path)

    searched, cooled = result.stages["explore"]["searched"], result.stages["explore"]["cooled"]
    rounds, shots = result.stages["adapt"]["rounds"], []
    if (paths := searched["paths"]).size:
        caption = f"{paths.shape[1]} of {searched['climbs']:,} climbs set out to find maxima."
        shots.append(shot("Climbing", paths, [caption], True))
    if cooled is not None and cooled["particles"].size:
        betas, particles = cooled["betas"], cooled["particles"]
        captions = [f"Particles cool from the prior to the posterior: β = {b:.2g}." for b in betas]
        shots.append(shot("Cooling", _scattered(result, particles), captions, False))
    if rounds:
        captions = [
            f"Draws of fit {number}, a flow whose jumps pass {own['jump_rate']:.0%} of the time."
            for number, own in enumerate(rounds, 1)
        ]
        draws = _scattered(result, np.array([own["flow_draws"] for own in rounds]))
        shots.append(shot("Fitting", draws, captions, False))
    heaps = [Layer(chains[:, :DRAWS_SHOWN].swapaxes(0, 1), ours, "heap"), behind]
    trails = [heap._replace(style="trails", length=JUMPS_SHOWN) for heap in heaps]
    caption = f"The first {len(heaps[0].points)} draws of each chain, and of those of NUTS."
    shots.append(Shot("Sampling", heaps + trails, [caption], last, 14))
    return Film(shots, names, panels=["infer", "NUTS, which only samples"])


def rounds(fit: SequentialFit, names: Sequence[str], first: Sequence[int] = ()) -> Film:
    """Where each round of `fit_sequential` simulated, beside the posterior that it then had.

    The parameters with the indices `first` start as the axes.
    """
    order = list(dict.fromkeys([*first, *range(len(names))])) * (2 if len(names) == 1 else 1)
    window, shots = _window(fit.theta[:, order], 0.001), []
    for number, draws in enumerate(fit.draws):
        theta, spent = fit.theta[fit.rounds == number][:, order], np.sum(fit.rounds <= number)
        runs = theta[: len(theta) // RUN_FRAMES * RUN_FRAMES].reshape(RUN_FRAMES, -1, len(order))
        posterior = Layer(draws[None, :CLOUD, order], colour("flow matching"), panel=1)
        layers = [Layer(runs, colour("mistake"), "heap"), posterior]
        caption = f"Round {number + 1}: {len(theta):,} runs, which makes {spent:,} so far."
        shots.append(Shot(f"Round {number + 1}", layers, [caption], window, 3, glide=False))
    return Film(shots, [names[k] for k in order], panels=["Simulated here", "The posterior"])


def _paths(method: str, paths: np.ndarray, launchable: np.ndarray | None) -> list[Layer]:
    frames = np.asarray(paths).swapaxes(0, 1)
    layers = [Layer(frames, colour(method)), Layer(frames[:, :TRAILS], INK, "trails", len(frames))]
    if launchable is not None:
        layers.append(Layer(launchable.swapaxes(0, 1), INK, "launched"))
    return layers


def _contours(target: Target) -> list[np.ndarray]:
    """Where a 2-D target's density is a half, and a twentieth, of its peak."""
    line = np.linspace(-4, 4, 128, dtype=np.float32)
    heights = np.asarray(target.log_density(np.stack(np.meshgrid(line, line), axis=-1)))
    contours = contourpy.contour_generator(line, line, np.exp(heights - heights.max()))
    return [np.asarray(own) for level in (0.05, 0.5) for own in contours.lines(level)]


def _sites(result: Result, x: np.ndarray) -> dict[str, np.ndarray]:
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, result.require_target("A film").constrain(x))


def _scattered(result: Result, x: np.ndarray) -> np.ndarray:
    """Points of one symmetric copy, spread over all of them as the draws are."""
    symmetry = symmetry_of(result)
    if symmetry.order == 1:
        return x
    with jax.enable_x64(True):
        rows = symmetry.scatter(np.random.default_rng(0), result.target, np.concatenate(x))
    return rows.reshape(x.shape)


def _window(rows: np.ndarray, tail: float) -> np.ndarray:
    low, high = np.nanquantile(np.where(np.isfinite(rows), rows, np.nan), [tail, 1 - tail], axis=0)
    margin = np.where(high > low, 0.08 * (high - low), 0.5)
    return np.array([low - margin, high + margin])


def _square(half: float) -> np.ndarray:
    return np.array([[-half, -half], [half, half]], float)
