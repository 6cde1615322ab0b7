"""Draws each notebook's cover from a real run. Run it as `python scripts/covers.py`."""

from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import flowlib
from flowlib import flows, targets
from flowlib.plots import INK, colour, shades
from flowlib.simulation import tasks
from flowlib.widgets import sketches

FOLDER = Path(__file__).parent.parent / "flowlib" / "export" / "pictures"


def checkerboard(axes: Axes, key: jax.Array) -> None:
    """The base on the left, and its image on the right."""
    flow = flowlib.fit_flow_matching(key, targets.checkerboard(None).sample(key, 100_000)).flow
    z = np.asarray(jax.random.normal(key, (6000, 2)))
    _dots(axes, 0.7 * z - [2.3, 0], INK)
    _dots(axes, 0.9 * np.asarray(flow.forward(z)) + [2.3, 0], colour("flow matching"))
    axes.set(xlim=(-4.8, 4.8), ylim=(-3, 3))


def picture(axes: Axes, key: jax.Array) -> None:
    """A flow's draws of one of the drawings."""
    rng, ink = np.random.default_rng(0), sketches.preset("face")
    rows, columns = np.divmod(rng.choice(ink.size, 50_000, p=ink.ravel() / ink.sum()), len(ink))
    draws = np.column_stack([columns, -rows]) + rng.uniform(size=(len(rows), 2))
    flow = flowlib.fit_flow_matching(key, draws).flow
    _dots(axes, flow.sample(key, 6000), colour("flow matching"))
    axes.set(xlim=(-32, 160), ylim=(-123, -3))


def neutra(axes: Axes, key: jax.Array) -> None:
    """The board's pullback on the left, and NeuTra's draws on the right."""
    board = targets.checkerboard()
    flow = flowlib.fit_flow_matching(key, board.sample(key, 100_000), num_steps=2000).flow
    line = np.linspace(-3.2, 3.2, 300, dtype=np.float32)
    heights = flowlib.pullback(board, flow).log_density(np.stack(np.meshgrid(line, line), -1))
    shade = np.exp(np.asarray(heights) / 2)
    top, box = np.quantile(shade, 0.995), (-4.8, 0.0, -2.4, 2.4)
    axes.imshow(shade, shades("flow matching"), vmin=0, vmax=top, origin="lower", extent=box)
    draws = flowlib.neutra(key, board, flow, num_samples=1500).samples["x"]
    _dots(axes, 0.9 * draws + [2.4, 0], colour("NeuTra"))
    axes.set(xlim=(-4.8, 4.8), ylim=(-3, 3))


def variational(axes: Axes, key: jax.Array) -> None:
    """The funnel, with the part that plain NUTS reaches on top."""
    funnel = targets.funnel(10)
    through = flowlib.neutra(key, funnel, flowlib.fit_variational(key, funnel).flow)
    for method, result in ("NeuTra", through), ("NUTS", flowlib.nuts(key, funnel, num_samples=300)):
        _dots(axes, result.samples["x"][..., :2], colour(method))
    axes.set(xlim=(-9, 7), ylim=(-12, 12))


def crescent(axes: Axes, key: jax.Array) -> None:
    flow = flowlib.fit_variational(key, targets.crescent(), flows.bnaf(key, 2)).flow
    _dots(axes, flow.sample(key, 7000), colour("BNAF"))
    axes.set(xlim=(-4.4, 4.4), ylim=(-2.75, 2.75))


def your_model(axes: Axes, key: jax.Array) -> None:
    """Modes of unequal weights and widths."""
    rng = np.random.default_rng(1)
    means, scales = rng.uniform(-1, 1, (12, 2)) * [14, 8], rng.uniform(0.3, 0.9, 12)
    result = flowlib.infer(key, targets.gaussian_mixture(means, scales, scales / scales.sum()))
    _dots(axes, result.samples["x"], colour("infer"))
    axes.set(xlim=(-16, 16), ylim=(-10, 10))


def simulation(axes: Axes, key: jax.Array) -> None:
    """Where a sequential fit simulated, and its posterior."""
    task = tasks.two_moons
    fit = flowlib.fit_sequential(key, task.simulate, task.prior, np.zeros(2))
    _dots(axes, fit.theta, colour("mistake"))
    _dots(axes, fit.draws[-1][:1500], colour("flow matching"))
    axes.set(xlim=(-0.96, 0.96), ylim=(-0.6, 0.6))


def _dots(axes: Axes, points: jax.Array | np.ndarray, hue: str) -> None:
    axes.plot(*np.reshape(points, (-1, 2)).T, ".", color=hue, markersize=2.4, mew=0, alpha=0.75)


def main() -> None:
    draw: Callable[[Axes, jax.Array], None]
    for draw in checkerboard, picture, neutra, variational, crescent, your_model, simulation:
        figure = Figure(figsize=(3.2, 2))
        draw(figure.add_axes((0, 0, 1, 1), frame_on=False, xticks=[], yticks=[]), jax.random.key(0))
        figure.savefig(FOLDER / f"{draw.__name__}.png", dpi=160, transparent=True)


if __name__ == "__main__":
    main()
