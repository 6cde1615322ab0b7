# /// script
# requires-python = ">=3.11"
#
# [tool.marimo.display]
# theme = "system"
#
# [tool.marimo.opengraph]
# title = "1. Flow matching on a checkerboard"
# description = "Write a velocity field, its loss and its solver by hand, carry a normal distribution onto a checkerboard, and see what that does to HMC's gradient."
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

    HMC is at its best on a standard normal. A **flow** is an invertible map $x = \Phi(z)$ that carries a standard normal $z$, the **base**, onto a harder distribution, the **target**. With one in hand you can draw from the target by drawing $z$, or run HMC in $z$, where the ground is level. Here we build a flow by hand, in about forty lines, and then fit one with a single call.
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

    from flowlib import lessons as page

    page.cover("checkerboard", "Draws of the base, and where a flow takes them.")
    return (page,)


@app.cell(hide_code=True)
def _(page):
    from flowlib.widgets import choices

    page.start(show_code=True)
    return (choices,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    The code that you see is the code that runs. In the app it holds the values that you choose, so you can paste it into a script as it stands. A button at the end downloads it all.
    """)


@app.cell
def _():
    import diffrax
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax
    from flax import linen as nn

    import flowlib
    from flowlib import flows, lessons, scores, targets
    from flowlib.widgets import GradientViewer

    return (
        GradientViewer,
        diffrax,
        flowlib,
        flows,
        jax,
        jnp,
        lessons,
        nn,
        np,
        optax,
        scores,
        targets,
    )


@app.cell(hide_code=True)
def _():
    from flowlib import plots
    from flowlib.widgets import films

    return films, plots


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The target

    Eight of the sixteen unit cells on $[-2, 2]^2$ are filled. The hard board has cliffs for edges. The soft board of sharpness $s$ adds logistic noise of scale $1/s$ to each coordinate. Both can be drawn from exactly, so every fit can be marked against the truth.
    """)


@app.cell(hide_code=True)
def _(choices):
    _boards = {"hard edges": None} | {f"s = {_s}": float(_s) for _s in (40, 20, 10, 5, 2)}
    sharpness = choices.menu("sharpness", _boards, None, "Sharpness")
    seed = choices.menu("seed", range(10), 0, "Seed")
    choices.row(sharpness, seed)
    return seed, sharpness


@app.cell
def _(jax, sharpness, targets):
    board = targets.checkerboard(sharpness.value)
    truth = board.sample(jax.random.key(100), 100_000)
    base = jax.random.normal(jax.random.key(101), (3000, 2))
    return base, truth


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## A velocity field

    A **continuous flow** moves each point along a velocity field $v_\theta$, from time 0 to time 1:

    $$\frac{dx_t}{dt} = v_\theta(t, x_t), \quad x_0 = z, \quad \Phi(z) = x_1.$$

    The field is a small neural network. Sines and cosines of $x$ among its inputs help it to draw sharp edges.
    """)


@app.cell
def _(jnp, nn):
    class Velocity(nn.Module):
        @nn.compact
        def __call__(self, t, x):
            angles = t * jnp.concatenate([3 * x, 6 * x])
            hidden = jnp.concatenate([jnp.append(x, t), jnp.sin(angles), jnp.cos(angles)])
            for _ in range(3):
                hidden = nn.silu(nn.Dense(48)(hidden))
            return nn.Dense(2)(hidden)

    velocity = Velocity()
    return (velocity,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The loss

    **Flow matching** (Lipman et al. 2023, arXiv:2210.02747) trains the field without solving its equation. Pair a draw of noise $x_0$ with a draw of the target $x_1$ at random, and join them by a straight line, $x_t = t\,x_1 + (1 - t)\,x_0$. That line has the velocity $x_1 - x_0$, and the loss is a plain regression on it:

    $$L(\theta) = \mathbb{E}_{t,\,x_0,\,x_1} \big\lVert v_\theta(t, x_t) - (x_1 - x_0) \big\rVert^2.$$
    """)


@app.cell
def _(jax, jnp, velocity):
    def loss(params, key, x1):
        noise_key, time_key = jax.random.split(key)
        x0 = jax.random.normal(noise_key, x1.shape)
        t = jax.random.uniform(time_key, (len(x1), 1))
        xt = t * x1 + (1 - t) * x0
        v = jax.vmap(velocity.apply, (None, 0, 0))(params, t[:, 0], xt)
        return jnp.mean(jnp.sum((v - (x1 - x0)) ** 2, axis=1))

    return (loss,)


@app.cell(hide_code=True)
def _(base, mo, np, plots, truth):
    _t = np.linspace(0, 1, 41)[:, None]
    _straight = (1 - _t) * np.asarray(base)[:30, None] + _t * np.asarray(truth)[:30, None]
    mo.vstack(
        [
            plots.row(
                [
                    plots.draws(truth, "truth", "Exact draws", board=True, large=True, extent=3.0),
                    plots.paths(
                        _straight,
                        "flow matching",
                        "What the network is shown",
                        "Straight lines from noise (rings) to draws (dots).",
                        extent=3.0,
                    ),
                ]
            ),
            mo.md(
                "The lines cross, so no field can follow them all. Least squares finds their *average* velocity at each place and time, and that average moves the whole distribution just as the lines do."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The solve

    To draw from the flow, draw $z$ and follow the field. Diffrax does that here with 16 midpoint steps.
    """)


@app.cell
def _(diffrax, jax, velocity):
    def solve(params, z):
        term = diffrax.ODETerm(lambda t, x, params: velocity.apply(params, t, x))
        solution = diffrax.diffeqsolve(term, diffrax.Midpoint(), 0, 1, 1 / 16, z, params)
        return solution.ys[-1]

    push = jax.jit(jax.vmap(solve, (None, 0)))  # for many points at once
    return (push,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Training

    One step takes a batch of draws, the gradient of the loss, and an update from Optax. `lax.scan` compiles a hundred steps into one call. `lessons.watch` shows the draws on this page as they improve, and does nothing in a script.
    """)


@app.cell(hide_code=True)
def _(choices):
    own_steps = choices.slider("own_steps", [200, 500, 1000, 2000, 4000, 8000], 1000, "Steps")
    own_steps
    return (own_steps,)


@app.cell
def _(base, jax, jnp, lessons, loss, np, optax, own_steps, push, velocity):
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, own_steps.value))

    @jax.jit
    def start(key):
        params = velocity.init(key, 0.0, jnp.zeros(2))
        return params, optimizer.init(params)

    @jax.jit
    def hundred_steps(carry, key, draws):
        def step(carry, key):
            params, state = carry
            batch_key, loss_key = jax.random.split(key)
            batch = jax.random.choice(batch_key, draws, (512,))
            value, gradient = jax.value_and_grad(loss)(params, loss_key, batch)
            updates, state = optimizer.update(gradient, state)
            return (optax.apply_updates(params, updates), state), value

        return jax.lax.scan(step, carry, jax.random.split(key, 100))

    def train(key, draws):
        carry, losses = start(key), []
        for done in range(100, own_steps.value + 1, 100):
            carry, values = hundred_steps(carry, jax.random.fold_in(key, done), draws)
            losses.extend(values.tolist())
            lessons.watch(done, push(carry[0], base))
        return carry[0], np.array(losses)

    return (train,)


@app.cell
def _(base, jax, push, seed, train, truth):
    params, own_losses = train(jax.random.key(seed.value), truth)
    own_draws = push(params, base)
    return own_draws, own_losses


@app.cell(hide_code=True)
def _(mo, np, own_draws, own_losses, plots, scores, sharpness):
    own_score = scores.board(own_draws, sharpness.value)
    mo.stop(
        not np.isfinite(own_losses[-1]),
        mo.callout("Training diverged: the loss is no longer a finite number.", kind="warn"),
    )
    mo.vstack(
        [
            plots.row(
                [
                    plots.draws(
                        own_draws, "by hand", "Our flow", board=True, large=True, extent=3.0
                    ),
                    plots.losses({"loss": ("by hand", own_losses)}, "Its loss"),
                ]
            ),
            mo.md(
                f"After {len(own_losses):,} steps, **{own_score.mass:.1%}** of the draws are on filled cells, where the target has {own_score.exact_mass:.1%}. "
                f"The loss went from {own_losses[:10].mean():.2f} to {own_losses[-100:].mean():.2f}. It cannot reach zero: what remains is mostly the spread of the crossing lines about their average. So judge a fit by its draws, and not by its loss."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The same in one call

    `fit_flow_matching` minimises the same loss. It adds what we left out:

    - It works in the units of any data, and spends more of its batches late in time, where the fine detail is.
    - It picks solver steps fine enough that each can be undone. So the flow has an inverse and an exact density, which samplers need.
    - Its field stays tame far from the data, and its optimiser, Muon, needs fewer steps than Adam.

    To keep our own network, replace the line `hidden=…` with `flow=flows.continuous(jax.random.key(0), 2, field=Velocity()),`.
    """)


@app.cell(hide_code=True)
def _(choices):
    steps = choices.slider("steps", [250, 1000, 2500, 5000, 10_000, 15_000], 2500, "Steps")
    depth = choices.menu("depth", [2, 3, 4], 4, "Hidden layers")
    width = choices.menu("width", [32, 48, 64, 128], 48, "Width")
    batch = choices.menu("batch", [256, 512, 1024], 512, "Batch")
    rate = choices.menu("rate", [0.001, 0.005, 0.03], 0.03, "Learning rate")
    choices.row(steps, depth, width, batch, rate)
    return batch, depth, rate, steps, width


@app.cell
def _(
    batch,
    depth,
    flowlib,
    jax,
    lessons,
    rate,
    scores,
    seed,
    sharpness,
    steps,
    truth,
    width,
):
    fit = flowlib.fit_flow_matching(
        jax.random.key(seed.value),
        truth,
        hidden=[width.value] * depth.value,
        num_steps=steps.value,
        batch_size=batch.value,
        learning_rate=rate.value,
        callback=lessons.watch,
    )
    flow = fit.flow
    drawn = flow.forward(jax.random.normal(jax.random.key(102), (40_000, 2)))
    score = scores.board(drawn, sharpness.value, bins=16)
    return drawn, fit, flow, score


@app.cell(hide_code=True)
def _(base, drawn, fit, mo, np, plots, score, scores, seed, sharpness, truth):
    _floor = scores.board(np.asarray(truth)[: len(drawn)], sharpness.value, bins=16)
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
                f"The flow puts **{score.mass:.1%}** of its draws on the filled cells, where the target has {score.exact_mass:.1%}, and finds {score.cells_found} of the 8 ({len(fit.losses):,} steps, seed {seed.value}). "
                f"Its total variation, the share of the mass that is in the wrong square of a 16 × 16 grid, is **{score.total_variation:.3f}**. As many exact draws score {_floor.total_variation:.3f}, by chance alone. "
                + (
                    ""
                    if sharpness.value
                    else "A continuous map cannot tear the plane, so some mass always lies between the cells."
                )
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The paths through time

    Play or scrub to follow the points from the base to the board, and click anywhere to launch a path from there. Unlike the training lines, two paths are never at one place at one time.
    """)


@app.cell(hide_code=True)
def _(base, films, flow, flows, np):
    _starts = np.concatenate([base, films.launch_sites()])
    _paths = films.from_base(_starts, flows.trajectories(flow, _starts, np.linspace(0, 1, 33)))
    paths, launchable = _paths[:3000], _paths[3000:]
    return launchable, paths


@app.cell(hide_code=True)
def _(films, launchable, mo, np, paths, scores):
    filled = [scores.board(_points, None).mass for _points in paths.swapaxes(0, 1)]
    _captions = [
        f"At t = {_time:.2f}, {_share:.0%} of the {len(paths):,} points are on filled cells."
        for _time, _share in zip(np.linspace(0, 1, len(filled)), filled, strict=True)
    ]
    mo.vstack(
        [
            films.through_time(paths, "flow matching", _captions, launchable),
            mo.md(
                f"The share on filled cells is {filled[0]:.0%} in the base, {filled[len(filled) // 2]:.0%} half-way and **{filled[-1]:.0%}** at the end."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## What the flow does to a gradient

    HMC run in $z$ samples the target's **pullback**, where $\tilde p$ is the target's density up to a constant and $J = \partial x / \partial z$ is the flow's Jacobian:

    $$\log \tilde p_z(z) = \log \tilde p(\Phi(z)) + \log \lvert\det J\rvert.$$

    The gradients of its terms are the forces that HMC feels. A hard board has no gradient, so here the target is a soft one.
    """)


@app.cell(hide_code=True)
def _(choices, sharpness):
    viewed = choices.menu(
        "viewed", [2, 5, 10, 20, 40], sharpness.value or 20, "Sharpness of this target"
    )
    viewed
    return (viewed,)


@app.cell
def _(jax, targets, viewed):
    soft = targets.checkerboard(viewed.value)

    @jax.jit
    def forces(flow, z):
        def log_density(z):
            return soft.log_density(flow.forward(z))

        def log_det(z):
            return flow.forward_and_log_det(z)[1]

        return {
            "score": jax.grad(soft.log_density)(flow.forward(z)),  # what plain HMC feels, in x
            "pulled": jax.grad(log_density)(z),  # the score, pulled back to z
            "volume": jax.grad(log_det)(z),  # toward where the flow expands
        }

    return forces, soft


@app.cell
def _(flow, forces, np):
    _ = forces(flow, np.array([0.9, 0.6], np.float32))  # the first call compiles it


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    Drag the point in either panel. The **score** is near zero inside a cell, and about $s$ in size just off an edge. **Pulled back** to $z$, it grows where the flow stretches space. The **volume** force points toward where a patch of $z$ covers more of $x$. With a perfect flow their sum is $-z$, a gentle pull to the origin.

    Look for the thin seams in $z$ that the flow stretches over the empty cells: there the two forces are large and nearly opposed.
    """)


@app.cell
def _(GradientViewer, flow, soft):
    viewer = GradientViewer(soft, flow, remember="board")
    return (viewer,)


@app.cell(hide_code=True)
def _(mo, viewer):
    dragged = mo.ui.anywidget(viewer)
    dragged
    return (dragged,)


@app.cell(hide_code=True)
def _(dragged, np):
    point = np.array(dragged.point, np.float32)
    return (point,)


@app.cell(hide_code=True)
def _(flow, forces, mo, np, plots, point, viewer):
    by_hand = {_name: np.asarray(_force) for _name, _force in forces(flow, point).items()}
    read_out = viewer.forces
    _gap = max(
        np.linalg.norm(by_hand[_name] - read_out[_name]) / (1 + np.linalg.norm(read_out[_name]))
        for _name in by_hand
    )
    mo.vstack(
        [
            plots.table(
                [
                    {
                        "force": _name,
                        "from forces(flow, z)": "{:.3f}, {:.3f}".format(*by_hand[_name]),
                        "in the viewer": "{:.3f}, {:.3f}".format(*read_out[_name]),
                    }
                    for _name in by_hand
                ],
                "At z = ({:.2f}, {:.2f}), where the last drag ended".format(*point),
            ),
            mo.md(
                f"They differ by at most {_gap:.0e} of their size. Our function works in float32, and the viewer in float64."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(lessons, mo):
    mo.vstack(
        [
            lessons.script_button("checkerboard_script.py"),
            mo.md(
                "Next: teach a flow [your own picture](?file=picture.py), or run HMC on this pullback with [NeuTra](?file=neutra.py)."
            ),
        ]
    )


if __name__ == "__main__":
    app.run()
