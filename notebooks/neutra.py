# /// script
# requires-python = ">=3.11"
#
# [tool.marimo.display]
# theme = "system"
#
# [tool.marimo.opengraph]
# title = "3. NeuTra: HMC through a flow"
# description = "Turn an ODE into a NumPyro transform, run NUTS on its pullback, and avoid the mistake that looks like success."
# ///

import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium", app_title="NeuTra: HMC through a flow")


@app.cell(hide_code=True)
def _():
    import marimo as mo

    return (mo,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    # NeuTra: HMC through a flow

    **Can a flow level the ground for HMC, and leave its answer exact?**

    A **flow** is an invertible map $x = \Phi(z)$ from a standard normal $z$; [the first lesson](?file=checkerboard.py) trains one. **NeuTra** (Hoffman et al. 2019, arXiv:1903.03704) runs HMC in $z$ and pushes the draws through $\Phi$. They follow the target through any flow, and a good flow makes them cheap. We build it by hand in NumPyro, on a board whose answers are known exactly, and then ask what was gained.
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

    page.cover("neutra", "The checkerboard as NeuTra sees it, and the draws that it makes.")
    return (page,)


@app.cell(hide_code=True)
def _(page):
    from flowlib.widgets import choices

    page.start(show_code=True)
    return (choices,)


@app.cell
def _():
    import jax
    import jax.numpy as jnp
    import numpy as np
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS

    import flowlib
    from flowlib import flows, lessons, scores, targets

    return (
        MCMC,
        NUTS,
        dist,
        flowlib,
        flows,
        jax,
        jnp,
        lessons,
        np,
        numpyro,
        scores,
        targets,
    )


@app.cell(hide_code=True)
def _():
    from flowlib import plots
    from flowlib.widgets import GradientViewer, films

    return GradientViewer, films, plots


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Why hard edges defeat HMC

    On a board with hard edges the log density is flat on a cell and $-\infty$ off it. The gradient is zero wherever it exists, so nothing turns a trajectory back, and every one that leaves the cells is rejected. Adding logistic noise of scale $1/s$ turns each cliff into a slope of steepness $s$. A sharper board needs shorter leapfrog steps.
    """)


@app.cell(hide_code=True)
def _(choices):
    sharpness = choices.slider("sharpness", [5, 10, 20, 40], 20, "Sharpness s")
    seed = choices.menu("seed", range(10), 0, "Seed")
    choices.row(sharpness, seed)
    return seed, sharpness


@app.cell
def _(jax, seed, sharpness, targets):
    key = jax.random.key(seed.value)
    board = targets.checkerboard(sharpness.value)
    return board, key


@app.cell(hide_code=True)
def _(board, mo, np, plots, scores, seed, sharpness, targets):
    setting = f"s = {sharpness.value}, seed {seed.value}"
    _masses = scores.cell_masses(sharpness.value)[targets.examples.FILLED]
    exact = float(_masses.sum())
    _line = np.stack([np.linspace(-2.6, 2.6, 400), np.full(400, 0.5)], axis=1)
    _is_filled = (np.abs(_line[:, 0]) < 2) & (np.floor(_line[:, 0]) % 2 == 0)
    _cuts = {
        f"s = {sharpness.value}": ("NUTS", _line[:, 0], board.log_density(_line)),
        "hard": ("truth", _line[:, 0], np.where(_is_filled, -np.log(8), np.nan)),
    }
    _heights = np.asarray(board.log_density(np.resize([[0.5, 0.5], [0.0, 0.0]], _line.shape)))
    corner_drop = float(_heights[0] - _heights[1])
    mo.vstack(
        [
            plots.row(
                [
                    plots.density(board, "The soft board", extent=3.0, large=True),
                    plots.curves(
                        _cuts,
                        "A cut along x₂ = 0.5",
                        "Off its two grey bars, the hard board is at −∞.",
                        labels=("x₁", "log density"),
                    ),
                ]
            ),
            mo.md(
                f"At s = {sharpness.value}, exactly **{exact:.1%}** of the mass is on the filled cells, from {_masses.min():.2%} to {_masses.max():.2%} on each. A sampler that reports more is as wrong as one that reports less."
            ),
        ]
    )
    return corner_drop, exact, setting


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## A flow for it

    We fit a continuous flow to exact draws of this board. A real posterior offers no such draws; [the next lesson](?file=variational.py) does without them.
    """)


@app.cell(hide_code=True)
def _(choices):
    steps = choices.slider("steps", [250, 1000, 2000, 5000, 10_000, 15_000], 2000, "Steps")
    steps
    return (steps,)


@app.cell
def _(board, flowlib, jax, key, lessons, steps):
    truth = board.sample(jax.random.key(100), 100_000)
    flow = flowlib.fit_flow_matching(
        key, truth, hidden=[32] * 3, num_steps=steps.value, callback=lessons.watch
    ).flow
    return (flow,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The ODE and its log-determinant

    The flow follows a velocity field $v$. The logarithm of the volume that it gains on the way follows a second ODE, in which $J = \partial x / \partial z$:

    $$\frac{dx}{dt} = v(t, x), \quad \frac{d}{dt} \log \lvert\det J\rvert = \operatorname{tr} \frac{\partial v}{\partial x}.$$

    A numerical solver obeys the two only approximately, and MCMC would inherit the error. The cure is to take a fixed grid of steps *as* the flow, and use the determinant of those very steps. Here are both, with 16 midpoint steps.
    """)


@app.cell
def _(flow, jax, jnp, np):
    ode, units = flow.layers  # a field on standardised draws, and the scaling back

    @jax.jit
    def solve(z):
        def step(x, span):
            t, h = span[0], span[1] - span[0]

            def moved(x):
                middle = x + h / 2 * ode.field(t, x)
                after = x + h * ode.field(t + h / 2, middle)
                return after, (after, middle)

            ((a, b), (c, d)), (after, middle) = jax.jacfwd(moved, has_aux=True)(x)
            trace = jnp.trace(jax.jacfwd(ode.field, argnums=1)(t + h / 2, middle))
            return after, (jnp.log(a * d - b * c), h * trace)

        times = np.linspace(0, 1, 17, dtype=np.float32)
        spans = np.column_stack([times[:-1], times[1:]])
        x, (of_steps, of_ode) = jax.lax.scan(step, z, spans)
        x, of_units = units.forward_and_log_det(x)
        return x, of_steps.sum() + of_units, of_ode.sum() + of_units

    return ode, solve


@app.cell
def _(jax, np, solve):
    base = np.random.default_rng(0).standard_normal((1000, 2), np.float32)
    _, log_det, integrated = jax.vmap(solve)(base)
    return integrated, log_det


@app.cell(hide_code=True)
def _(integrated, log_det, mo, np):
    gaps = np.abs(np.asarray(log_det) - np.asarray(integrated))
    _folded = (
        f" At {np.isnan(gaps).sum()} of them a step folds the plane over, and NUTS will refuse such points."
        if np.isnan(gaps).any()
        else ""
    )
    mo.md(
        f"Over {len(gaps):,} base points, the integral of the trace misses the steps' own log-determinant by {np.nanmedian(gaps):.3f} nats at the median, and by up to **{np.nanmax(gaps):.2f}**. A sampler that trusted it would weight those points wrongly by as much.{_folded}"
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## A NumPyro transform, and the right model

    Seen from $z$, a target with density $\tilde p$ becomes its **pullback**:

    $$\log \tilde p_z(z) = \log \tilde p(\Phi(z)) + \log \lvert\det J\rvert.$$

    So the model gives $z$ a *flat* prior, and adds the pullback as a factor. A NumPyro `Transform` is a map with its log-determinant.
    """)


@app.cell
def _(board, dist, numpyro, solve):
    class Push(dist.transforms.Transform):
        domain = codomain = dist.constraints.real_vector

        def __call__(self, z):
            return solve(z)[0]

        def call_with_intermediates(self, z):
            return solve(z)[:2]  # one solve gives both

        def log_abs_det_jacobian(self, z, x, intermediates=None):
            return solve(z)[1] if intermediates is None else intermediates

        def tree_flatten(self):
            return (), ((), {})

    def neutra_model(transform):
        z = numpyro.sample("z", dist.ImproperUniform(transform.domain, (), (2,)))
        x, intermediates = transform.call_with_intermediates(z)
        log_det = transform.log_abs_det_jacobian(z, x, intermediates)
        numpyro.deterministic("x", x)
        numpyro.factor("pullback", board.log_density(x) + log_det)

    return Push, neutra_model


@app.cell(hide_code=True)
def _(board, flow, plots):
    plots.row(
        [
            plots.density(board, "The target, in x", large=True, extent=3.0),
            plots.density(
                board,
                "Its pullback, in z",
                "A perfect flow would leave a standard normal.",
                through=flow,
                method="flow matching",
                large=True,
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    Now NumPyro's own NUTS samples that model. Every gradient solves an ODE, so we keep the run short.
    """)


@app.cell(hide_code=True)
def _(choices):
    own_length = choices.menu("own_length", [100, 200, 1000, 5000], 200, "Draws")
    own_length
    return (own_length,)


@app.cell
def _(MCMC, NUTS, Push, jax, lessons, neutra_model, np):
    @jax.jit  # so that NumPyro's set-up is one program, and not sixty
    def fifty_draws(key, z):
        kernel = NUTS(
            neutra_model,
            step_size=0.1,
            max_tree_depth=4,
            forward_mode_differentiation=True,  # quicker to compile, in two dimensions
        )
        mcmc = MCMC(kernel, num_warmup=0, num_samples=50, progress_bar=False)
        mcmc.run(key, Push(), init_params={"z": z})
        return mcmc.get_samples()

    def run_nuts(key, num_samples):
        z, x = np.float32([[0.9, 0.6]]), np.zeros((0, 2), np.float32)
        for block_key in jax.random.split(key, num_samples // 50):
            more = fifty_draws(block_key, z[-1])
            z, x = np.concatenate([z, more["z"]]), np.concatenate([x, more["x"]])
            lessons.watch(len(x), x)  # shows them on this page
        return z[1:], x

    return (run_nuts,)


@app.cell
def _(key, own_length, run_nuts):
    own_z, own_x = run_nuts(key, num_samples=own_length.value)
    return own_x, own_z


@app.cell(hide_code=True)
def _(mo, np, own_x, own_z, plots, scores, setting, sharpness):
    own_score = scores.board(np.asarray(own_x)[None], sharpness.value)
    _seams = (
        " The gaps between the cells have become seams in z, which a trajectory seldom crosses. The chain is exact in the long run, and this is not the long run."
        if own_score.cells_found < 8 or own_score.total_variation > 0.15
        else ""
    )
    mo.vstack(
        [
            plots.row(
                [
                    plots.draws(
                        own_z,
                        "by hand",
                        "Our chain, in z",
                        labels=("z₁", "z₂"),
                        large=True,
                        extent=3.0,
                    ),
                    plots.draws(
                        own_x, "by hand", "Pushed to x", board=True, large=True, extent=3.0
                    ),
                ]
            ),
            mo.md(
                f"Its {len(own_x):,} draws found **{own_score.cells_found} of the 8** cells, and {own_score.total_variation:.0%} of their mass is in the wrong cell ({setting}).{_seams}"
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The same in one call

    `flowlib.neutra` does the same with the flow's own Runge–Kutta steps. It runs several chains, tunes their step size, and checks their draws. It also adds **jumps**: before each trajectory it proposes a fresh draw of the base, with a Metropolis test. A jump crosses the seams. Turn them off to see NeuTra as published.
    """)


@app.cell(hide_code=True)
def _(choices):
    jumps = choices.menu("jumps", {"on": True, "off, as published": False}, True, "Jumps")
    chains = choices.menu("chains", [1, 2, 4], 4, "Chains")
    warmup = choices.menu("warmup", [100, 200, 500], 100, "Warm-up")
    length = choices.menu("length", [200, 500, 1000, 2000, 5000], 500, "Draws a chain")
    tree_depth = choices.menu("tree", [2, 4, 6, 8], 2, "Tree depth")
    acceptance = choices.menu("acceptance", [0.6, 0.8, 0.95], 0.8, "Target acceptance")
    choices.row(jumps, chains, warmup, length, tree_depth, acceptance)
    return acceptance, chains, jumps, length, tree_depth, warmup


@app.cell
def _(acceptance, chains, jumps, length, tree_depth, warmup):
    options = {
        "jumps": jumps.value,
        "num_chains": chains.value,
        "num_warmup": warmup.value,
        "num_samples": length.value,
        "max_tree_depth": tree_depth.value,
        "target_accept_prob": acceptance.value,
    }
    return (options,)


@app.cell
def _(board, flow, flowlib, key, options):
    right = flowlib.neutra(key, board, flow, **options)
    return (right,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    Beside it goes plain NUTS, at its default settings. Its gradients cost next to nothing, so it gets long chains.
    """)


@app.cell
def _(board, flowlib, key):
    plain = flowlib.nuts(key, board, num_samples=15_000)
    return (plain,)


@app.cell(hide_code=True)
def _(films, flow, np, right):
    right_z = np.asarray(flow.inverse(right.samples["x"][:, : films.DRAWS_SHOWN]))
    return (right_z,)


@app.cell(hide_code=True)
def _(films, plain, right, right_z):
    films.chains(right_z, right.samples["x"], plain.samples["x"], ["x₁", "x₂"], board=True)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The mistake that looks like success

    It is tempting to draw $x$ from the flow, whose density is $q$, and add the target $p$ as a factor. That samples the product $q \cdot p$, which is about $p^2$. Giving $z$ a wide normal "dummy" prior is a milder form of the same mistake.
    """)


@app.cell
def _(board, dist, flow, flowlib, jnp, numpyro):
    def mistaken_model():
        z = numpyro.sample("z", dist.Normal(jnp.zeros(2), 1).to_event(1))  # wrong: q is now a prior
        x = numpyro.deterministic("x", flow.forward(z))
        numpyro.factor("target", board.log_density(x))

    mistaken = flowlib.Target.from_numpyro(mistaken_model)
    return (mistaken,)


@app.cell
def _(flowlib, flows, key, mistaken, options):
    # This model is in z already, so its jumps go through the identity.
    wrong = flowlib.neutra(key, mistaken, flows.Affine([0.0, 0.0], 1.0), **options)
    return (wrong,)


@app.cell(hide_code=True)
def _(
    exact,
    jumps,
    lessons,
    mo,
    plots,
    right,
    scores,
    setting,
    sharpness,
    wrong,
):
    right_score, wrong_score = (
        scores.board(_run.samples["x"], sharpness.value) for _run in (right, wrong)
    )
    _pictures = [
        plots.draws(
            _run.samples["x"],
            _method,
            _title,
            f"{_score.mass:.1%} on filled cells; checks {plots.verdict(_run.problems)}",
            board=True,
            large=True,
            extent=3.0,
        )
        for _run, _score, _method, _title in [
            (right, right_score, "NeuTra", "NeuTra"),
            (wrong, wrong_score, "mistake", "The q·p mistake"),
        ]
    ]
    _words = [
        f"The exact share is {exact:.1%} ({setting}). NeuTra gives **{right_score.mass:.1%}** ± {right_score.mass_error:.1%}, and the mistake **{wrong_score.mass:.1%}** ± {wrong_score.mass_error:.1%} (standard errors)."
    ]
    if wrong_score.mass - exact > 3 * wrong_score.mass_error:
        _words.append(
            "Squaring a density sharpens it, so the mistake *looks* like the better sampler unless you know the answer."
        )
    if not wrong.problems:
        _words.append(
            "It passes every check: R-hat and its kin test that the chains sample the model, not that the model is the right one."
        )
    if right.problems:
        _words.append(
            "NeuTra's own run failed a check. "
            + lessons.advice(right.problems, jumps=jumps.value, flow="*Steps* for the flow")
        )
    mo.vstack([plots.row(_pictures), mo.md(" ".join(_words))])


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## What was gained?

    Total variation is the share of the mass that is in the wrong cell, with the outside as one more cell. Effective draws are those of the worse coordinate, and their cost leaves out the fit and the warm-up.
    """)


@app.cell(hide_code=True)
def _(
    corner_drop,
    exact,
    lessons,
    mo,
    ode,
    plain,
    plots,
    right,
    scores,
    setting,
    sharpness,
):
    _runs = {"plain NUTS": plain, "NeuTra": right}
    marks = {
        _name: scores.board(_run.samples["x"], sharpness.value) for _name, _run in _runs.items()
    }
    rates = {_name: scores.draws_per_gradient(_run) for _name, _run in _runs.items()}
    _rows = [
        {
            "method": _name,
            "checks": plots.verdict(_run.problems),
            f"on filled cells (exact: {exact:.1%})": f"{marks[_name].mass:.1%}\u00a0±\u00a0{marks[_name].mass_error:.1%}",
            "cells found": marks[_name].cells_found,
            "total variation": f"{marks[_name].total_variation:.3f}",
            "effective draws a gradient": f"{rates[_name]:.2g}",
            "draws": f"{_run.samples['x'].size // 2:,}",
        }
        for _name, _run in _runs.items()
    ]
    _race = (
        f"For each gradient, {lessons.comparison(rates)}. "
        f"But each of NeuTra's gradients goes through {4 * (len(ode.times) - 1)} calls of a neural network, and its flow needed exact draws."
    )
    if plain.problems or right.problems:
        _race = "A run that fails its checks has no speed to compare."
    mo.vstack(
        [
            plots.table(_rows, setting),
            mo.md(
                f"The filled cells touch at their corners, where the log density drops by only {corner_drop:.2f}, so a chain can walk from each to the next. Plain NUTS found **{marks['plain NUTS'].cells_found} of the 8** cells. {_race} "
                "[The next lesson](?file=variational.py) has targets that are harder for plain NUTS."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Launch your own trajectories

    Drag the point in either panel, and press **Launch HMC** to send one trajectory through the flow and one without it, from the same point and momentum. Try a larger step size: which of them fails first? In $z$ the arrows are the score, pulled back; the pull toward where the flow expands volume; and their sum, which NeuTra follows.
    """)


@app.cell(hide_code=True)
def _(GradientViewer, board, flow):
    GradientViewer(board, flow, remember="neutra")


@app.cell(hide_code=True)
def _(lessons, mo):
    mo.vstack(
        [
            lessons.script_button("neutra_script.py"),
            mo.md("Next: [fit a flow with no draws at all](?file=variational.py)."),
        ]
    )


if __name__ == "__main__":
    app.run()
