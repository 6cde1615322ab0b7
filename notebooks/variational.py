# /// script
# requires-python = ">=3.11"
#
# [tool.marimo.display]
# theme = "system"
#
# [tool.marimo.opengraph]
# title = "4. A flow with no draws to learn from"
# description = "Write a flow as a NumPyro guide, watch it drop modes, and see where NeuTra wins and where it cannot."
# ///

import marimo

__generated_with = "0.26.1"
app = marimo.App(
    width="medium",
    app_title="A flow with no draws to learn from",
)


@app.cell(hide_code=True)
def _():
    import marimo as mo

    return (mo,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    # A flow with no draws to learn from

    **Given only a density, can a flow find its shape, and when does that help HMC?**

    A **flow** is an invertible map $x = \Phi(z)$ from a standard normal $z$. [NeuTra](?file=neutra.py) runs HMC in $z$. So far our flows have learned from draws of the target, and for a real posterior those are the very thing we lack.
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

    page.cover(
        "variational", "A funnel. NeuTra's draws, in green, reach the neck that NUTS's miss."
    )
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
    import optax
    from numpyro.infer import SVI, Trace_ELBO

    import flowlib
    from flowlib import flows, lessons, scores, targets
    from flowlib.fitting.sweep import sweep

    return (
        SVI,
        Trace_ELBO,
        dist,
        flowlib,
        flows,
        jax,
        jnp,
        lessons,
        np,
        numpyro,
        optax,
        scores,
        sweep,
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
    ## A flow as a guide

    **Variational inference** needs only the density $\tilde p$. It draws from the flow $q$, and minimises the reverse KL divergence,

    $$\mathbb{E}_{x \sim q} \log \frac{q(x)}{\tilde p(x)} = \mathrm{KL}(q \,\Vert\, p) - \log Z,$$

    where $Z$ is the constant that normalises $\tilde p$. Our first target is the soft checkerboard of sharpness $s$, for which $Z = 1$.
    """)


@app.cell(hide_code=True)
def _(choices):
    sharpness = choices.slider("sharpness", [5, 10, 20, 40], 20, "Sharpness s")
    seed = choices.menu("seed", range(10), 0, "Seed")
    choices.row(sharpness, seed)
    return seed, sharpness


@app.cell
def _(dist, jax, numpyro, seed, sharpness, targets):
    key = jax.random.key(seed.value)
    board = targets.checkerboard(sharpness.value)

    def model():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real_vector, (), (2,)))
        numpyro.factor("board", board.log_density(x))

    return board, key, model


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    NumPyro calls $q$ a **guide**. Ours is an inverse autoregressive flow, or IAF (Kingma et al. 2016, arXiv:1606.04934). Each layer shifts and scales one coordinate by a small network of the other, and then swaps the two. Its Jacobian is triangular, so its log-determinant is just the log of the scale.
    """)


@app.cell
def _(
    SVI,
    Trace_ELBO,
    dist,
    jax,
    jnp,
    lessons,
    model,
    np,
    numpyro,
    optax,
    seed,
):
    def push(layers, z):
        def layer(x, weights):
            hidden = jnp.tanh(x[0] * weights["w"] + weights["b"])
            shift, log_scale = hidden @ weights["out"]
            return jnp.stack([x[1] * jnp.exp(log_scale) + shift, x[0]]), log_scale

        x, log_scales = jax.lax.scan(layer, z, layers)
        return x, log_scales.sum()

    def guide():
        w, b = np.random.default_rng(seed.value).standard_normal((2, 6, 16), np.float32)  # 6 layers
        layers = numpyro.param("layers", {"w": 2 * w, "b": b, "out": np.zeros((6, 16, 2), "f4")})
        z = numpyro.sample("z", dist.Normal().expand([2]).to_event(1), infer={"is_auxiliary": True})
        x, log_det = push(layers, z)
        numpyro.sample("x", dist.Delta(x, log_density=-log_det, event_dim=1))

    def train(key, num_steps):
        optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, num_steps))
        svi = SVI(model, guide, optimizer, Trace_ELBO(num_particles=32))
        z = np.random.default_rng(1).standard_normal((4000, 2), np.float32)

        @jax.jit
        def hundred_steps(state):
            state, losses = jax.lax.scan(lambda state, _: svi.update(state), state, length=100)
            draws, _ = jax.vmap(push, (None, 0))(svi.get_params(state)["layers"], z)
            return state, losses, draws

        state, losses = jax.jit(svi.init)(key), []
        for done in range(100, num_steps + 1, 100):
            state, values, draws = hundred_steps(state)
            losses.extend(values.tolist())
            lessons.watch(done, draws)  # shows them on this page
        return draws, np.array(losses)

    return (train,)


@app.cell(hide_code=True)
def _(choices):
    own_steps = choices.slider("own_steps", [200, 500, 1000, 2000, 4000, 8000], 2000, "Steps")
    own_steps
    return (own_steps,)


@app.cell
def _(key, own_steps, train):
    own_draws, own_losses = train(key, num_steps=own_steps.value)
    return own_draws, own_losses


@app.cell(hide_code=True)
def _(seed, sharpness):
    setting = f"s = {sharpness.value}, seed {seed.value}"
    return (setting,)


@app.cell(hide_code=True)
def _(mo, np, own_draws, own_losses, plots, scores, setting, sharpness):
    own_score = scores.board(own_draws, sharpness.value)
    mo.vstack(
        [
            plots.row(
                [
                    plots.draws(
                        own_draws, "by hand", "Our guide", board=True, large=True, extent=3.0
                    ),
                    plots.losses(
                        {"loss": ("by hand", own_losses)}, "Its loss", ylabel="KL, in nats"
                    ),
                ]
            ),
            mo.md(
                f"Over the last tenth of its training our guide is {np.mean(own_losses[-len(own_losses) // 10 :]):.2f} nats from the board. It has found **{own_score.cells_found} of the 8** cells ({setting}). A cell counts as found when it has a quarter of its exact share. "
                "The loss is an average over the flow's own draws. Mass where the target has none is punished hard, but a cell that the flow never visits sends it no gradient, and costs only about $\\log(8/7)$. So reverse KL tends to **drop modes**."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The same in one call, with annealing

    `flowlib.fit_variational` minimises the same loss, for any flow, and skips a batch that is not finite. (For NumPyro's own `SVI`, `flowlib.AutoFlow` is a ready guide.) It can also **anneal**: start on a blurred board, which is one hill, and sharpen it in stages. The flow here is a BNAF, which is built from monotone neural networks (De Cao et al. 2019, arXiv:1904.04676).
    """)


@app.cell(hide_code=True)
def _(choices):
    _steps = [250, 1000, 2000, 5000, 10_000, 15_000]
    bnaf_steps = choices.slider("bnaf_steps", _steps, 2000, "Steps")
    bnaf_depth = choices.menu("bnaf_depth", [1, 2, 4], 2, "Layers")
    bnaf_width = choices.menu("bnaf_width", [8, 16, 32, 64], 16, "Width")
    bnaf_particles = choices.menu("bnaf_particles", [32, 64], 64, "Draws a step")
    bnaf_rate = choices.menu("bnaf_rate", [0.002, 0.01, 0.025], 0.025, "Learning rate")
    seeds = choices.menu("seeds", [1, 2, 3, 5], 3, "Seeds, here and below")
    choices.row(bnaf_steps, bnaf_depth, bnaf_width, bnaf_particles, bnaf_rate, seeds)
    return bnaf_depth, bnaf_particles, bnaf_rate, bnaf_steps, bnaf_width, seeds


@app.cell
def _(
    bnaf_particles,
    bnaf_rate,
    bnaf_steps,
    bnaf_width,
    flows,
    lessons,
    sharpness,
    targets,
):
    def bnaf(key, depth):
        return flows.bnaf(key, 2, num_layers=depth, hidden=[bnaf_width.value] * 2)

    stages = [s for s in (2, 5, 10, 20) if s < sharpness.value]
    easier = [targets.checkerboard(s) for s in stages]
    training = {
        "num_steps": bnaf_steps.value,
        "num_particles": bnaf_particles.value,
        "learning_rate": bnaf_rate.value,
        "callback": lessons.watch,
    }
    return bnaf, easier, stages, training


@app.cell
def _(bnaf, bnaf_depth, board, easier, flowlib, key, training):
    try:
        fit = flowlib.fit_variational(
            key, board, bnaf(key, bnaf_depth.value), anneal=easier, **training
        )
    except flowlib.TrainingDiverged:
        fit = None
    return (fit,)


@app.cell(hide_code=True)
def _(board, fit, jax, mo, plots, scores, sharpness):
    mo.stop(fit is None, mo.callout("This fit diverged. Lower its *Learning rate*.", kind="warn"))
    _loss, _drawn = scores.negative_elbo(jax.random.key(100), board, fit.flow)
    _note = f"{_loss.value:.2f} nats from the board, with {scores.board(_drawn, sharpness.value).cells_found} of the 8 cells"
    plots.draws(_drawn, "BNAF", "The annealed BNAF", _note, board=True, large=True, extent=3.0)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    One seed is an anecdote. `sweep` makes that call for several seeds, on every core. We do so with annealing and without.
    """)


@app.cell
def _(bnaf, bnaf_depth, board, easier, key, seeds, sweep, training):
    (direct,) = sweep(
        key, board, bnaf, [bnaf_depth.value], num_seeds=seeds.value, **training
    ).values()
    (annealed,) = sweep(
        key, board, bnaf, [bnaf_depth.value], num_seeds=seeds.value, anneal=easier, **training
    ).values()
    return annealed, direct


@app.cell(hide_code=True)
def _(plots, scores, sharpness):
    def found(runs):
        return [scores.board(run.draws, sharpness.value).cells_found for run in runs]

    def gallery(title, method, runs):
        notes = [
            f"{n} cells" if run.fit else "diverged"
            for n, run in zip(found(runs), runs, strict=True)
        ]
        pictures = [
            plots.thumbnail(run.draws, method, note, extent=3.0)
            for run, note in zip(runs, notes, strict=True)
        ]
        return plots.strip(title, pictures, width=360)

    return found, gallery


@app.cell(hide_code=True)
def _(
    annealed,
    direct,
    found,
    gallery,
    lessons,
    mo,
    plots,
    scores,
    setting,
    sharpness,
    stages,
):
    _stages = next((_run.fit.stages for _run in annealed if _run.fit), ())
    _names = dict(zip(_stages, [f"s={_s}" for _s in [*stages, sharpness.value]], strict=False))
    _direct, _annealed = (
        [scores.board(_run.draws, sharpness.value).total_variation for _run in _runs]
        for _runs in (direct, annealed)
    )
    if len(direct) < 3:
        _lesson = "So few seeds cannot show whether annealing helps."
    elif max(_annealed) < min(_direct):
        _lesson = "**Every annealed fit is better than every direct one.**"
    elif min(_annealed) > max(_direct):
        _lesson = "**Here annealing does harm.** Raise *Steps*, to leave more for the real board."
    else:
        _lesson = "The two ranges overlap, so **these runs show no sure gain from annealing**."
    _curves = [
        plots.losses(
            {_title: ("BNAF", [_run.fit.losses for _run in _runs if _run.fit])},
            _title,
            ylabel="KL, in nats",
            stages=_marks,
        )
        for _title, _runs, _marks in [
            ("Without annealing", direct, {}),
            ("With annealing", annealed, _names),
        ]
    ]
    mo.vstack(
        [
            plots.row(
                [
                    gallery("Without annealing, by seed", "BNAF", direct),
                    gallery("With annealing, by seed", "BNAF", annealed),
                ]
            ),
            plots.row(_curves),
            mo.md(
                f"All 8 cells were found by **{found(direct).count(8)} of {len(direct)}** seeds without annealing, and **{found(annealed).count(8)} of {len(annealed)}** with it ({setting}). "
                f"The mass in the wrong cell is {lessons.span(_direct, '.0%')} without annealing, and {lessons.span(_annealed, '.0%')} with it. {_lesson} "
                "The annealed loss is measured from each stage's own board, and jumps when that sharpens."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## NeuTra through the best IAF

    The NeuTra paper fits an IAF with no annealing. We do that over several seeds, and any depths that you choose, and pick the fit with the lowest loss on fresh draws, a choice that needs no knowledge of the truth.
    """)


@app.cell(hide_code=True)
def _(choices):
    _depths = {"4": [4], "4 and 8": [4, 8], "4, 8 and 16": [4, 8, 16]}
    iaf_depths = choices.menu("iaf_depths", _depths, [4], "Layers")
    iaf_steps = choices.slider("iaf_steps", [250, 1000, 3000, 8000], 3000, "Steps")
    iaf_rate = choices.menu("iaf_rate", [0.002, 0.005, 0.01], 0.01, "Learning rate")
    choices.row(iaf_depths, iaf_steps, iaf_rate)
    return iaf_depths, iaf_rate, iaf_steps


@app.cell
def _(
    board,
    flows,
    iaf_depths,
    iaf_rate,
    iaf_steps,
    key,
    lessons,
    seeds,
    sweep,
):
    iafs = sweep(
        key,
        board,
        lambda key, depth: flows.iaf(key, 2, num_layers=depth, hidden=(16, 16)),
        iaf_depths.value,
        num_seeds=seeds.value,
        num_steps=iaf_steps.value,
        learning_rate=iaf_rate.value,
        callback=lessons.watch,
    )
    best = min((run for runs in iafs.values() for run in runs), key=lambda run: run.loss)
    return best, iafs


@app.cell(hide_code=True)
def _(best, found, gallery, iafs, mo, plots, setting):
    _found = [_n for _runs in iafs.values() for _n in found(_runs)]
    mo.vstack(
        [
            plots.row(
                gallery(f"{_depth} layers, by seed", "IAF", _runs) for _depth, _runs in iafs.items()
            ),
            mo.md(
                f"These fits found {', '.join(map(str, _found))} cells ({setting}). The fit with the lowest loss, {best.loss:.2f}, found **{found([best])[0]}**."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(choices):
    jumps = choices.menu("jumps", {"on": True, "off, as published": False}, True, "Jumps")
    length = choices.menu("length", [500, 2000, 5000, 20_000], 5000, "Draws a chain")
    tree_depth = choices.menu("tree", [2, 4, 6, 8], 6, "Tree depth")
    acceptance = choices.menu("acceptance", [0.6, 0.8, 0.95], 0.8, "Target acceptance")
    choices.row(jumps, length, tree_depth, acceptance)
    return acceptance, jumps, length, tree_depth


@app.cell
def _(acceptance, best, board, flowlib, flows, jumps, key, length, tree_depth):
    iaf = best.fit.flow if best.fit else flows.iaf(key, 2)  # untrained, if every fit diverged
    through_iaf = flowlib.neutra(
        key,
        board,
        iaf,
        jumps=jumps.value,
        num_samples=length.value,
        max_tree_depth=tree_depth.value,
        target_accept_prob=acceptance.value,
    )
    return (through_iaf,)


@app.cell(hide_code=True)
def _(
    best,
    found,
    jumps,
    lessons,
    mo,
    plots,
    scores,
    setting,
    sharpness,
    targets,
    through_iaf,
):
    _x = through_iaf.samples["x"]
    iaf_score = scores.board(_x, sharpness.value)
    _masses = scores.cell_masses(sharpness.value)[targets.examples.FILLED]
    _words = [
        f"Each filled cell should hold {lessons.span(_masses, '.1%')} of every chain. Together the chains found **{iaf_score.cells_found} of the 8** cells ({setting})."
    ]
    if found([best])[0] < 8:
        _words.append(
            "NeuTra is exact in the long run, but a cell that the flow dropped is squeezed into a sliver or a far tail of $z$, which a chain seldom enters and seldom leaves."
        )
    if through_iaf.problems:
        _advice = lessons.advice(
            through_iaf.problems, jumps=jumps.value, flow="*Steps* for the IAF"
        )
        _words.append(f"The run's checks {plots.verdict(through_iaf.problems)}. {_advice}")
    elif iaf_score.cells_found < 8:
        _words.append(
            "**Yet no check failed**: the chains agree with each other, since all of them miss the same cells."
        )
    else:
        _words.append("No check on this run failed.")
    mo.vstack(
        [
            plots.row(
                [plots.cells(_chain, "NeuTra", f"Chain {_n}") for _n, _chain in enumerate(_x, 1)],
                least=140,
            ),
            mo.md(" ".join(_words)),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    Drag $x$ into an empty cell, or one that the flow has dropped. The sum of the forces in $z$ would be $-z$ for a perfect flow; see how far from that it is.
    """)


@app.cell(hide_code=True)
def _(choices):
    shown = choices.menu("flow", ["best IAF", "annealed BNAF"], "best IAF", "Flow")
    shown
    return (shown,)


@app.cell(hide_code=True)
def _(GradientViewer, best, board, fit, mo, shown):
    _fit = best.fit if shown.value == "best IAF" else fit
    mo.stop(_fit is None, mo.callout("That fit diverged. Lower its *Learning rate*.", kind="warn"))
    GradientViewer(board, _fit.flow, remember="variational")


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Where NeuTra wins, and where it cannot

    Choose a target, and watch the chains run over its exact draws, in grey.

    - In the **funnel**, $x_1 \sim N(0, 3^2)$ sets the scale $e^{x_1/2}$ of nine other coordinates. No one step size suits both its neck and its mouth. But it has one mode, and an IAF can straighten it.
    - The **distant modes** are two equal normals, one of them near where the flow starts. Reverse KL tends to settle on that one, and the chains start from the flow.
    - The **crescent** has two modes with a low saddle between them.
    """)


@app.cell(hide_code=True)
def _(choices):
    name = choices.menu("target", ["funnel", "distant modes", "crescent"], "funnel", "Target")
    name
    return (name,)


@app.cell
def _(flowlib, jax, key, lessons, name, seeds, targets):
    examples = {
        "funnel": targets.funnel(10),
        "distant modes": targets.gaussian_mixture([[-3.0, 0.0], [13.0, 0.0]], 1.0),
        "crescent": targets.crescent(),
    }
    target = examples[name.value]
    keys = jax.random.split(key, seeds.value)

    def fit_and_sample(key, target):
        fit = flowlib.fit_variational(key, target, num_steps=1000, callback=lessons.watch)
        return flowlib.neutra(key, target, fit.flow, num_samples=500)

    return fit_and_sample, keys, target


@app.cell
def _(flowlib, keys, target):
    by_nuts = [flowlib.nuts(key, target, num_warmup=300, num_samples=500) for key in keys]
    return (by_nuts,)


@app.cell
def _(fit_and_sample, keys, target):
    by_neutra = [fit_and_sample(key, target) for key in keys]
    return (by_neutra,)


@app.cell(hide_code=True)
def _(by_neutra, films, jax, np, target):
    _x = by_neutra[0].samples["x"][:, : films.DRAWS_SHOWN]
    chains_z = np.asarray(by_neutra[0].flow.inverse(_x))
    exact_draws = np.asarray(target.sample(jax.random.key(100), 100_000))
    return chains_z, exact_draws


@app.cell(hide_code=True)
def _(by_neutra, by_nuts, chains_z, exact_draws, films):
    films.chains(
        chains_z,
        by_neutra[0].samples["x"],
        by_nuts[0].samples["x"],
        ["x₁", "x₂"],
        truth=exact_draws,
    )


@app.cell(hide_code=True)
def _(
    by_neutra,
    by_nuts,
    exact_draws,
    lessons,
    mo,
    name,
    np,
    plots,
    scores,
    seed,
):
    _low, _high = np.quantile(exact_draws[:, 0], [0.15, 0.85])
    runs = {"NUTS": by_nuts, "NeuTra": by_neutra}

    def _tails(run):
        first = run.samples["x"][..., 0]
        return float(np.mean(first < _low)), float(np.mean(first > _high))

    tails = {_method: [_tails(_run) for _run in _own] for _method, _own in runs.items()}
    rates = {
        _method: float(np.median([scores.draws_per_gradient(_run) for _run in _own]))
        for _method, _own in runs.items()
    }
    _rows = [
        {
            "method": f"{_method},\u00a0run\u00a0{_n}",
            "checks": plots.verdict(_run.problems),
            f"x₁ below {_low:.1f} (exact: 15%)": f"{_shares[0]:.1%}",
            f"x₁ above {_high:.1f} (exact: 15%)": f"{_shares[1]:.1%}",
            "effective draws a gradient": f"{scores.draws_per_gradient(_run):.2g}",
            "R-hat": f"{_run.r_hat['x'].max():.2f}",
        }
        for _method, _own in runs.items()
        for _n, (_run, _shares) in enumerate(zip(_own, tails[_method], strict=True), 1)
    ]
    _passed = {_method: sum(not _run.problems for _run in _own) for _method, _own in runs.items()}
    _words = [
        f"NeuTra passed its checks in **{_passed['NeuTra']} of {len(by_neutra)}** runs, and plain NUTS in **{_passed['NUTS']}**."
    ]
    silent_misses = sum(
        min(_shares) < 0.15 * scores.FOUND and not _run.problems
        for _run, _shares in zip(by_neutra, tails["NeuTra"], strict=True)
    )
    if silent_misses:
        _words.append(
            f"But **{silent_misses} of NeuTra's runs passed while missing a whole tail**. R-hat compares chains with each other, and chains that share a flow share its blind spot."
        )
    else:
        _words.append(
            f"In the median run, taking the effective draws of any failed run on trust, {lessons.comparison(rates)} for each gradient."
        )
    mo.vstack(
        [plots.table(_rows, f"The {name.value}, from seed {seed.value}"), mo.md(" ".join(_words))]
    )


@app.cell(hide_code=True)
def _(lessons, mo):
    mo.vstack(
        [
            lessons.script_button("variational_script.py"),
            mo.md(
                "A flow repairs *geometry*. Finding modes takes a *search*, which `flowlib.infer` adds: try it on [your own model](?file=your_model.py). Or go on to [the crescent](?file=crescent.py), to see which flows keep their modes."
            ),
        ]
    )


if __name__ == "__main__":
    app.run()
