# /// script
# requires-python = ">=3.11"
#
# [tool.marimo.display]
# theme = "system"
#
# [tool.marimo.opengraph]
# title = "2. Your own picture"
# description = "Draw a distribution and watch a flow learn it. Then straighten its paths, take it in one step, and turn it into a diffusion sampler."
# ///

import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium", app_title="Your own picture")


@app.cell(hide_code=True)
def _():
    import marimo as mo

    return (mo,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    # Your own picture

    **Can a flow learn anything that you draw?**

    Draw with a mouse, a pen or a finger, pick a preset, or open a picture. Ink is probability. When you lift the pen, a **flow** starts to learn it, just below: a map that carries normal noise onto your drawing.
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

    from flowlib import lessons as _lessons
    from flowlib.widgets import Sketch, choices, sketches

    _lessons.start(show_code=True)
    return Sketch, choices, sketches


@app.cell(hide_code=True)
def _(choices, sketches):
    preset = choices.menu("preset", list(sketches.PRESETS), "face", "Preset")
    steps = choices.slider("steps", [500, 1000, 2000, 4000, 8000], 2000, "Steps")
    seed = choices.menu("seed", range(10), 0, "Seed")
    choices.row(preset, steps, seed)
    return preset, seed, steps


@app.cell(hide_code=True)
def _(Sketch, mo, preset, sketches):
    sketch = mo.ui.anywidget(Sketch(sketches.preset(preset.value)))
    sketch
    return (sketch,)


@app.cell(hide_code=True)
def _(mo, sketch):
    mo.stop(
        not sketch.ink.any(),
        mo.md("**The page is blank.** Draw something, press Undo, or pick another preset."),
    )
    ink = sketch.ink
    return (ink,)


@app.cell
def _(draws_of, ink, learn, steps):
    draws = draws_of(ink, 100_000)
    independent, snapshots = learn(draws, num_steps=steps.value)
    return draws, independent, snapshots


@app.cell(hide_code=True)
def _(draws, films, independent, misplaced, mo, noise, snapshots):
    error, chance = misplaced(independent.forward(noise)), misplaced(draws[-len(noise) :])
    mo.vstack(
        [
            films.training(snapshots, draws),
            mo.md(
                f"That is a replay of the training. At its end **{error:.0%}** of the flow's mass is in the wrong square of a 24 × 24 grid. As many exact draws score {chance:.0%}, by chance alone."
            ),
        ]
    )
    return (chance,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## From ink to a flow

    The fit above called two functions of our own. `ink` is your picture, as a square array. A draw of it is a pixel, chosen in proportion to its ink, and a place within that pixel. `learn` fits a flow to such draws, by [flow matching](?file=checkerboard.py). Its callback keeps a snapshot every 100 steps, which `lessons.watch` shows on this page.
    """)


@app.cell
def _():
    import jax
    import jax.numpy as jnp
    import numpy as np
    from scipy.optimize import linear_sum_assignment

    import flowlib
    from flowlib import flows, lessons

    return flowlib, flows, jax, jnp, lessons, linear_sum_assignment, np


@app.cell(hide_code=True)
def _():
    from flowlib import plots
    from flowlib.widgets import downloads, films

    return downloads, films, plots


@app.cell
def _(flowlib, jax, lessons, np, seed):
    def draws_of(ink, n):
        rng, side = np.random.default_rng(0), len(ink)
        pixels = rng.choice(ink.size, n, p=ink.ravel() / ink.sum())
        rows, columns = np.divmod(pixels, side)
        places = np.column_stack([columns, side - 1 - rows]) + rng.uniform(size=(n, 2))
        return (5 * places / side - 2.5).astype(np.float32)  # the picture covers [−2.5, 2.5]²

    noise = np.random.default_rng(1).standard_normal((8192, 2), np.float32)

    def learn(draws, **options):
        key, snapshots = jax.random.key(seed.value), []

        def keep(step, flow):
            snapshots.append(flow.forward(noise[:2048]))
            lessons.watch(step, snapshots[-1])

        fit = flowlib.fit_flow_matching(key, draws, callback=keep, **options)
        return fit.flow, np.array(snapshots)

    return draws_of, learn, noise


@app.cell(hide_code=True)
def _(draws, np):
    def misplaced(x):
        """The total variation between some draws and the picture, on a grid."""
        edges = [np.linspace(-2.5, 2.5, 25)] * 2
        found, exact = (np.histogramdd(np.asarray(own), edges)[0] / len(own) for own in (x, draws))
        return float(np.maximum(exact - found, 0).sum())

    return (misplaced,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Three ways to pair noise with draws

    Flow matching regresses on straight lines from noise to draws. Any pairing of the two teaches the same distribution. But where the lines cross, the field learns their average, and its own paths bend.

    - **Independent** pairs, as above, are made at random.
    - **Optimal transport** pairs each batch so that the lines are as short as they can be, which leaves few crossings (Tong et al. 2024, arXiv:2302.00482).
    - **Reflow** trains a second flow on the first one's own pairs, $z$ and $\Phi(z)$ (Liu et al. 2023, arXiv:2209.03003).

    Optimal transport within a batch is an assignment problem:
    """)


@app.cell
def _(linear_sum_assignment, np):
    def paired_optimally(x0, x1):
        costs = np.sum((x0[:, None] - x1[None]) ** 2, axis=-1)
        _, partners = linear_sum_assignment(costs)
        return x1[partners]

    return (paired_optimally,)


@app.cell(hide_code=True)
def _(draws, noise, np, paired_optimally, plots):
    _x0, _x1 = noise[:30], draws[:30]
    _ends = {"Independent pairs": _x1, "Optimal pairs": paired_optimally(_x0, _x1)}
    _t = np.linspace(0, 1, 2)[:, None]
    plots.row(
        plots.paths(
            (1 - _t) * _x0[:, None] + _t * _end[:, None],
            _method,
            _title,
            f"Mean length {np.linalg.norm(_end - _x0, axis=1).mean():.2f}",
            extent=3.0,
            board=False,
        )
        for (_title, _end), _method in zip(_ends.items(), ["flow matching", "optimal"], strict=True)
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    `fit_flow_matching` does that for every batch if you ask it to, or takes pairs of your own.
    """)


@app.cell
def _(draws, learn, steps):
    optimal, _ = learn(draws, coupling="optimal", num_steps=steps.value)
    return (optimal,)


@app.cell
def _(independent, learn, np, steps):
    z = np.random.default_rng(2).standard_normal((30_000, 2), np.float32)
    reflowed, _ = learn(independent.forward(z), noise=z, num_steps=steps.value)
    return (reflowed,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Following the paths

    The simplest solver is Euler's: step along the velocity, and look again. A fitted flow is a velocity field on standardised draws, followed by layers that restore their units.
    """)


@app.cell
def _(flows, jax, jnp, np):
    @jax.jit
    def velocity(field, t, x):
        return jax.vmap(field, (None, 0))(jnp.float32(t), x)

    def euler(flow, z, num_steps):
        """The path of each row of z, shaped (point, time, coordinate)."""
        ode, *units = flow.layers
        path = [z]
        for t in np.arange(num_steps) / num_steps:
            path.append(path[-1] + np.asarray(velocity(ode.field, t, path[-1])) / num_steps)
        return np.asarray(flows.Chain(units).forward(np.stack(path, axis=1)))

    def detour(paths):
        """How much longer the paths are than straight lines between their ends."""
        travelled = np.linalg.norm(np.diff(paths, axis=1), axis=2).sum()
        return float(travelled / np.linalg.norm(paths[:, -1] - paths[:, 0], axis=1).sum() - 1)

    return detour, euler, velocity


@app.cell
def _(detour, euler, independent, noise, optimal, reflowed):
    fitted = {"independent": independent, "optimal": optimal, "reflow": reflowed}
    detours = {name: detour(euler(flow, noise, 32)) for name, flow in fitted.items()}
    return detours, fitted


@app.cell(hide_code=True)
def _():
    METHODS = {"independent": "flow matching", "optimal": "optimal", "reflow": "reflow"}
    return (METHODS,)


@app.cell(hide_code=True)
def _(euler, films, fitted, noise, np):
    # The film's points, and then the places from which a click can launch one.
    _starts = np.concatenate([noise[:1500], films.launch_sites()])
    _padded = np.resize(_starts, noise.shape)
    filmed = {
        _name: films.from_base(_starts, euler(_flow, _padded, 48)[: len(_starts), ::2])
        for _name, _flow in fitted.items()
    }
    return (filmed,)


@app.cell(hide_code=True)
def _(METHODS, detours, filmed, films, mo, seed):
    _panels = {
        _name.capitalize(): (METHODS[_name], _own[:1500], _own[1500:])
        for _name, _own in filmed.items()
    }
    mo.vstack(
        [
            mo.md(
                "Play or scrub, and **click to launch a path** from that place in all three flows."
            ),
            films.side_by_side(_panels),
            mo.md(
                f"The paths of independent pairs are **{detours['independent']:.1%}** longer than straight lines. Those of optimal pairs are **{detours['optimal']:.1%}** longer, and those of reflow **{detours['reflow']:.1%}** (seed {seed.value})."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Fewer steps

    Along a straight path the velocity never changes, so one Euler step is exact. Under each picture is the share of its mass that is in the wrong place.
    """)


@app.cell
def _(euler, fitted, noise):
    ends = {
        name: {n: euler(flow, noise, n)[:, -1] for n in (1, 2, 4, 16)}
        for name, flow in fitted.items()
    }
    return (ends,)


@app.cell(hide_code=True)
def _(METHODS, chance, ends, misplaced, mo, plots):
    errors = {_name: {_n: misplaced(_x) for _n, _x in _own.items()} for _name, _own in ends.items()}
    mo.vstack(
        [
            *(
                plots.strip(
                    _name,
                    [
                        plots.thumbnail(
                            _x,
                            METHODS[_name],
                            f"{_n} step{'s' if _n > 1 else ''}: {errors[_name][_n]:.0%}",
                            extent=2.7,
                            bins=72,
                        )
                        for _n, _x in _own.items()
                    ],
                    width=720,
                )
                for _name, _own in ends.items()
            ),
            mo.md(
                f"In one step, independent pairs misplace **{errors['independent'][1]:.0%}** of the mass, optimal pairs **{errors['optimal'][1]:.0%}** and reflow **{errors['reflow'][1]:.0%}**. Exact draws score {chance:.0%}. "
                "With independent pairs the noise says nothing about its draw, so at $t = 0$ every point heads for the picture's mean, and one step leaves it there."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The velocity gives the score, and so a diffusion sampler

    The field works on standardised draws, so here $x_1$ is one of those. With independent pairs, $x_t = t\,x_1 + (1 - t)\,x_0$ is the picture blurred by normal noise. The velocity is the mean of $x_1 - x_0$ given $x_t$, and the **score** of the blurred picture is the mean of $-x_0 / (1 - t)$. So each gives the other:

    $$\nabla \log p_t(x) = \frac{t\,v(t, x) - x}{1 - t}.$$

    Now shake the points with noise, and pull them back up the score by just as much. For any $g$, the distribution at each time stays the same:

    $$dx = \big(v + \tfrac12 g^2\,\nabla \log p_t\big)\,dt + g\,dW.$$

    This is how a diffusion model samples (Song et al. 2021, arXiv:2011.13456). We take $g^2 = 2c\,(1 - t)$, where $c$ is the shaking that you choose. It needs no more training.
    """)


@app.cell(hide_code=True)
def _(choices):
    shaking = choices.slider("shaking", [0, 0.25, 0.5, 1, 2, 4], 1, "Shaking c")
    shaking
    return (shaking,)


@app.cell
def _(flows, np, velocity):
    def diffuse(flow, z, c, num_steps=128):
        ode, *units = flow.layers
        rng, dt, path = np.random.default_rng(3), 1 / num_steps, [z]
        for t in np.arange(num_steps) * dt:
            x = path[-1]
            v = np.asarray(velocity(ode.field, t, x))
            score = (t * v - x) / (1 - t)
            g_squared = 2 * c * (1 - t)
            shake = np.sqrt(g_squared * dt) * rng.standard_normal(x.shape)
            path.append(np.float32(x + (v + g_squared / 2 * score) * dt + shake))
        return np.asarray(flows.Chain(units).forward(np.stack(path[::2], axis=1)))

    return (diffuse,)


@app.cell
def _(diffuse, independent, noise, shaking):
    shaken = diffuse(independent, noise, c=shaking.value)
    return (shaken,)


@app.cell(hide_code=True)
def _(euler, independent, noise):
    smooth = euler(independent, noise, 32)
    return (smooth,)


@app.cell(hide_code=True)
def _(films, misplaced, mo, noise, np, shaken, shaking, smooth):
    _panels = {
        "The flow": ("flow matching", films.from_base(noise, smooth)[:1500], None),
        f"Diffusion, c = {shaking.value:g}": (
            "score matching",
            films.from_base(noise, shaken)[:1500],
            None,
        ),
    }
    _moved = np.linalg.norm(shaken[:, -1] - smooth[:, -1], axis=1).mean()
    mo.vstack(
        [
            films.side_by_side(_panels),
            mo.md(
                f"The flow misplaces **{misplaced(smooth[:, -1]):.0%}** of the mass, and the diffusion **{misplaced(shaken[:, -1]):.0%}**. From the same start, their points end {_moved:.2f} apart on average. "
                + (
                    "Only the flow is a map, with a density that a sampler can use."
                    if shaking.value
                    else "With no shaking the two are one map, and differ only in the size of their steps."
                )
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Take it with you

    Open a flow with `flowlib.load(path)`. It has `sample`, `log_prob`, `forward` and `inverse`.
    """)


@app.cell(hide_code=True)
def _(downloads, fitted):
    downloads.flows(fitted)


@app.cell(hide_code=True)
def _(lessons, mo):
    mo.vstack(
        [
            lessons.script_button("picture_script.py"),
            mo.md("Next: [NeuTra](?file=neutra.py) uses a flow to make HMC's work easy."),
        ]
    )


if __name__ == "__main__":
    app.run()
