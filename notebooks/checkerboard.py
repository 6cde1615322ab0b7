# /// script
# requires-python = ">=3.11"
#
# [tool.marimo.display]
# theme = "system"
#
# [tool.marimo.opengraph]
# title = "1. Flow matching on a checkerboard"
# description = "Train a velocity field that carries a normal distribution onto a checkerboard, and see what it does to HMC's gradient."
# ///

import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium", app_title="Flow matching on a checkerboard")


@app.cell(hide_code=True)
def _():
    import marimo as mo

    return (mo,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    # Flow matching on a checkerboard

    **Can a smooth map turn a normal distribution into a checkerboard?**

    HMC is at its best on a standard normal. A **flow** is an invertible map $x = \Phi(z)$ that carries a standard normal $z$, the **base**, onto a harder distribution, the **target**. With one in hand you can draw from the target by drawing $z$, or run HMC in $z$, where the ground is level. This notebook trains a flow from draws of the target. [The next](?file=neutra.py) samples with it.

    ## The target

    Eight of the sixteen unit cells on $[-2, 2]^2$ hold equal mass. The hard board has cliffs for edges. The soft board of sharpness $s$ adds logistic noise of scale $1/s$ to each coordinate. Both can be drawn from exactly, so every fit can be marked against the truth.
    """)


@app.cell(hide_code=True)
def _(mo):
    import importlib.metadata
    import sys
    import types

    if not any(importlib.metadata.distributions(name="flowlib-jax")):
        # The placeholder stops marimo from offering to install an unrelated namesake.
        sys.modules.setdefault("flowlib", types.ModuleType("flowlib"))
        _advice = "This notebook needs flowlib. Run `pip install .` in a checkout of it (the distribution is flowlib-jax; PyPI's `flowlib` is unrelated), then restart marimo."
        print(_advice, file=sys.stderr)
        mo.stop(True, mo.callout(mo.md(_advice), kind="danger"))

    import jax
    import numpy as np

    import flowlib
    from flowlib import cache, flows, plots, scores, targets
    from flowlib.cache import cached
    from flowlib.widgets import GradientViewer, choices, films

    cache.keep_compilations()
    plots.NOTEBOOK_STYLE
    return (
        GradientViewer,
        cache,
        cached,
        choices,
        films,
        flowlib,
        flows,
        jax,
        np,
        plots,
        scores,
        targets,
    )


@app.cell(hide_code=True)
def _(choices):
    _boards = {"hard edges": None} | {f"s = {_s}": float(_s) for _s in (40, 20, 10, 5, 2)}
    sharpness = choices.menu("sharpness", _boards, None, "Sharpness")
    sharpness
    return (sharpness,)


@app.cell(hide_code=True)
def _(jax, mo, np, sharpness, targets):
    board = targets.checkerboard(sharpness.value)
    truth = np.asarray(board.sample(jax.random.key(1), 100_000))
    mo.show_code()
    return board, truth


@app.cell(hide_code=True)
def _(board, plots, truth):
    plots.row(
        [
            plots.density(board, "The target's density", large=True, extent=3.0),
            plots.draws(truth, "truth", "Exact draws", board=True, large=True, extent=3.0),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## A velocity field, and how to train it

    A **continuous flow** moves each point along a velocity field $v_\theta$, a small neural network, from time 0 to time 1:

    $$\frac{dx_t}{dt} = v_\theta(t, x_t), \quad x_0 = z, \quad \Phi(z) = x_1.$$

    Paths of a smooth field never cross, so the map can be run backwards. **Flow matching** (Lipman et al. 2023, arXiv:2210.02747) trains the field without solving this equation. Pair a draw of noise $x_0$ with a draw of the target $x_1$ at random, and join them by a straight line:

    $$x_t = t\,x_1 + \big(1 - (1 - \sigma)\,t\big)\,x_0,$$

    where $\sigma = 10^{-4}$ leaves a trace of noise at the end. The line has velocity $u = x_1 - (1 - \sigma)\,x_0$, and the loss is a plain regression on it:

    $$L(\theta) = \mathbb{E}_{t,\,x_0,\,x_1} \big\lVert v_\theta(t, x_t) - u \big\rVert^2.$$

    The lines do cross, so no field can follow them all. Least squares finds their *average* velocity at each place and time, and that average moves the whole distribution just as the lines do.
    """)


@app.cell(hide_code=True)
def _(np, plots, truth):
    base = np.random.default_rng(0).standard_normal((4000, 2), np.float32)
    _t = np.linspace(0, 1, 41)[:, None]
    _straight = (1 - _t) * base[:30, None] + _t * truth[:30, None]
    plots.paths(
        _straight,
        "flow matching",
        "What the network is shown",
        "Straight lines from noise (rings) to draws (dots).",
        extent=3.0,
    )
    return (base,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Training

    Changing a control trains again, unless that fit is already in the cache on disk.
    """)


@app.cell(hide_code=True)
def _(choices):
    steps = choices.slider("steps", [250, 1000, 2500, 5000, 10_000, 15_000], 5000, "Steps")
    depth = choices.menu("depth", [2, 3, 4], 4, "Hidden layers")
    width = choices.menu("width", [32, 48, 64, 128], 48, "Width")
    batch = choices.menu("batch", [256, 512, 1024], 512, "Batch")
    rate = choices.menu("rate", [0.001, 0.005, 0.03], 0.03, "Learning rate")
    seed = choices.menu("seed", range(10), 0, "Seed")
    choices.row(steps, depth, width, batch, rate, seed)
    return batch, depth, rate, seed, steps, width


@app.cell(hide_code=True)
def _(seed, sharpness, steps):
    _board = (
        "the hard board" if sharpness.value is None else f"the board at s = {sharpness.value:g}"
    )
    setting = f"{_board}, {steps.value:,} steps, seed {seed.value}"
    return (setting,)


@app.cell(hide_code=True)
def _(batch, cache, depth, flowlib, jax, mo, rate, seed, steps, truth, width):
    fit, seconds = cache.timed(flowlib.fit_flow_matching)(
        jax.random.key(seed.value),
        truth,
        hidden=(width.value,) * depth.value,
        num_steps=steps.value,
        batch_size=batch.value,
        learning_rate=rate.value,
    )
    flow = fit.flow
    mo.show_code()
    return fit, flow, seconds


@app.cell(hide_code=True)
def _(fit, flow, mo, np, plots, seconds):
    mo.vstack(
        [
            plots.losses({"loss": ("flow matching", fit.losses)}, "The flow-matching loss"),
            mo.md(
                f"Training {flow.num_params:,} weights took {seconds:.0f} s, and the loss went from {np.nanmean(fit.losses[:10]):.2f} to {np.nanmean(fit.losses[-100:]):.2f}. "
                "It cannot reach zero: what remains is mostly the spread of the crossing lines about their average. So judge a fit by its draws, and not by its loss."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Base, flow and truth

    A draw of the flow is a draw of the base, pushed through $\Phi$.
    """)


@app.cell(hide_code=True)
def _(cached, flow, jax, mo, scores, sharpness):
    drawn = cached(flow.sample)(jax.random.key(2), 40_000)
    score = scores.board(drawn, sharpness.value, bins=16)
    mo.show_code()
    return drawn, score


@app.cell(hide_code=True)
def _(base, drawn, mo, plots, score, scores, setting, sharpness, truth):
    _floor = scores.board(truth[: len(drawn)], sharpness.value, bins=16)
    mo.vstack(
        [
            plots.row(
                [
                    plots.draws(base, "truth", "Base", labels=("z₁", "z₂"), large=True, extent=3.0),
                    plots.draws(drawn, "flow matching", "Flow", board=True, large=True, extent=3.0),
                    plots.draws(truth, "truth", "Truth", board=True, large=True, extent=3.0),
                ]
            ),
            mo.md(
                f"The flow puts **{score.mass:.1%}** of its draws on the filled cells, where the target has {score.exact_mass:.1%}, and finds {score.cells_found} of the 8 ({setting}). "
                f"Its total variation, the share of the mass that is in the wrong square of a 16 × 16 grid, is **{score.total_variation:.3f}**. As many exact draws score {_floor.total_variation:.3f}, by chance alone. "
                "A continuous map cannot tear the plane, so some mass always lies between the cells."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The paths through time

    Play or scrub to follow the points from the base to the board. Unlike the training lines, two paths are never at one place at one time.
    """)


@app.cell(hide_code=True)
def _(base, cached, flow, flows, mo, np):
    _times = np.linspace(0, 1, 41)
    paths = cached(flows.trajectories)(flow, base, _times)  # shaped (point, time, coordinate)
    # The flow ends by scaling to the units of its data. Here that too is spread over the time.
    paths = paths + (1 - _times[:, None]) * (base - paths[:, 0])[:, None]
    mo.show_code()
    return (paths,)


@app.cell(hide_code=True)
def _(films, mo, np, paths, scores, setting):
    filled = [scores.board(_points, None).mass for _points in paths.swapaxes(0, 1)]
    _captions = [
        f"At t = {_time:.2f}, {_share:.0%} of the {len(paths):,} points are on filled cells."
        for _time, _share in zip(np.linspace(0, 1, len(filled)), filled, strict=True)
    ]
    mo.vstack(
        [
            films.through_time(paths, "flow matching", _captions),
            mo.md(
                f"The share on filled cells is {filled[0]:.0%} in the base, {filled[len(filled) // 2]:.0%} half-way and **{filled[-1]:.0%}** at the end ({setting})."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## What the flow does to a gradient

    HMC run in $z$ samples the target's **pullback**, where $\tilde p$ is the target's density up to a constant and $J = \partial x / \partial z$ is the flow's Jacobian:

    $$\log \tilde p_z(z) = \log \tilde p(\Phi(z)) + \log \lvert\det J\rvert.$$

    Drag the point in either panel. The arrows are the parts of the force on it:

    - $\nabla_x \log \tilde p$, in the $x$ panel, is the **score**: what plain HMC feels. It is near zero inside a cell, and about $s$ in size just off an edge.
    - $J^\top \nabla_x \log \tilde p$ is that same force, **pulled back** to $z$. It grows where the flow stretches space.
    - $\nabla_z \log \lvert\det J\rvert$ points toward where the flow **expands volume**, since there a patch of $z$ covers more of $x$.
    - Their **sum** is what HMC feels in $z$. With a perfect flow it is $-z$, a gentle pull to the origin.

    Look for the thin seams in $z$ that the flow stretches over the empty cells: there the two forces are large and nearly opposed.
    """)


@app.cell(hide_code=True)
def _(GradientViewer, flow, mo, sharpness, targets):
    _hard = "A hard board has no gradient to show, so this is the board at s = 20."
    viewer = GradientViewer(targets.checkerboard(sharpness.value or 20.0), flow, remember="board")
    mo.vstack([viewer, mo.md(_hard if sharpness.value is None else "")])


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    Next: [NeuTra](?file=neutra.py) runs HMC on this pullback, and asks when that is worth it.
    """)


if __name__ == "__main__":
    app.run()
