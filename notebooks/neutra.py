# /// script
# requires-python = ">=3.11"
#
# [tool.marimo.display]
# theme = "system"
#
# [tool.marimo.opengraph]
# title = "2. NeuTra: HMC through a flow"
# description = "Run NUTS on a flow's pullback, avoid the mistake that looks like success, and see when a flow helps and when it cannot."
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

    **When does a flow make HMC better, and when does it only seem to?**

    A **flow** is an invertible map $x = \Phi(z)$ from a standard normal $z$; [the first notebook](?file=checkerboard.py) trains one. **NeuTra** (Hoffman et al. 2019, arXiv:1903.03704) runs HMC in $z$ and pushes the draws through $\Phi$. They follow the target through any flow, and a good flow makes them cheap. We try three kinds of flow on a checkerboard whose answers are known exactly, and then ask what was gained.

    ## Why hard edges defeat HMC

    On a board with hard edges the log density is flat on a cell and $-\infty$ off it. The gradient is zero wherever it exists, so nothing turns a trajectory back, and every one that leaves the cells is rejected. Adding logistic noise of scale $1/s$ turns each cliff into a slope of steepness $s$. A sharper board needs shorter leapfrog steps. Everything below is at the sharpness that you choose here.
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
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer.reparam import TransformReparam

    import flowlib
    from flowlib import cache, flows, plots, scores, targets
    from flowlib.cache import cached
    from flowlib.fitting.sweep import sweep
    from flowlib.trials import Trial, trial
    from flowlib.widgets import GradientViewer, choices

    cache.keep_compilations()
    plots.NOTEBOOK_STYLE
    return (
        GradientViewer,
        TransformReparam,
        Trial,
        cache,
        cached,
        choices,
        dist,
        flowlib,
        flows,
        jax,
        np,
        numpyro,
        plots,
        scores,
        sweep,
        targets,
        trial,
    )


@app.cell(hide_code=True)
def _(choices):
    sharpness = choices.slider("sharpness", [5, 10, 20, 40], 20, "Sharpness s")
    seed = choices.menu("seed", range(10), 0, "Seed")
    choices.row(sharpness, seed)
    return seed, sharpness


@app.cell(hide_code=True)
def _(jax, seed):
    key = jax.random.key(seed.value)
    return (key,)


@app.cell(hide_code=True)
def _(seed, sharpness):
    setting = f"s = {sharpness.value}, seed {seed.value}"
    return (setting,)


@app.cell(hide_code=True)
def _(jax, np, scores, sharpness, targets):
    board = targets.checkerboard(sharpness.value)
    truth = np.asarray(board.sample(jax.random.key(100), 100_000))
    exact = scores.board(truth, sharpness.value).exact_mass
    return board, exact, truth


@app.cell(hide_code=True)
def _(board, exact, mo, np, plots, sharpness, targets):
    _line = np.stack([np.linspace(-2.6, 2.6, 400), np.full(400, 0.5)], axis=1)
    _cuts = {
        "hard": ("truth", _line[:, 0], targets.checkerboard(None).log_density(_line)),
        f"s = {sharpness.value}": ("NUTS", _line[:, 0], board.log_density(_line)),
    }
    mo.vstack(
        [
            plots.row(
                [
                    plots.density(board, "The soft board", extent=3.0),
                    plots.curves(
                        dict(reversed(_cuts.items())),
                        "A cut along x₂ = 0.5",
                        "Off its two grey bars, the hard board is at −∞.",
                        labels=("x₁", "log density"),
                    ),
                ]
            ),
            mo.md(
                f"At s = {sharpness.value}, exactly **{exact:.1%}** of the mass is on the filled cells, {exact / 8:.2%} on each. A sampler that reports more is as wrong as one that reports less."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## A flow as a NumPyro transform

    First, a continuous flow, fitted by flow matching to exact draws of this board. It follows a velocity field $v$, and the logarithm of the volume it gains follows a second ODE, in which $J = \partial x / \partial z$:

    $$\frac{dx}{dt} = v(t, x), \quad \frac{d}{dt} \log \lvert\det J\rvert = \operatorname{tr} \frac{\partial v}{\partial x}.$$

    A numerical solver obeys the two only approximately, and MCMC would inherit the error. So flowlib takes a fixed grid of Runge–Kutta steps *as* the flow, and uses the determinant of those very steps.
    """)


@app.cell(hide_code=True)
def _(choices):
    _steps = [250, 1000, 2500, 5000, 10_000, 15_000]
    matching_steps = choices.slider("matching", _steps, 2500, "Flow-matching steps")
    matching_steps
    return (matching_steps,)


@app.cell(hide_code=True)
def _(cached, flowlib, key, matching_steps, mo, np, truth):
    matched = cached(flowlib.fit_flow_matching)(key, truth, num_steps=matching_steps.value).flow
    base = np.random.default_rng(0).standard_normal((4000, 2), np.float32)
    pushed = cached(matched.forward)(base)  # matched.to_transform() is this map for NumPyro
    returned = cached(matched.inverse)(pushed[:256])
    mo.show_code()
    return base, matched, pushed, returned


@app.cell(hide_code=True)
def _(base, mo, np, returned):
    round_trip_error = float(np.abs(returned - base[: len(returned)]).max())
    mo.md(
        f"Over {len(returned):,} draws, going to $x$ and back moves $z$ by at most **{round_trip_error:.1e}**."
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The pullback

    Seen from $z$, a target with density $\tilde p$ becomes its **pullback**:

    $$\log \tilde p_z(z) = \log \tilde p(\Phi(z)) + \log \lvert\det J\rvert.$$

    It is a standard normal exactly when the flow fits. What is left of the board in it is the flow's error, which HMC corrects.
    """)


@app.cell(hide_code=True)
def _(board, matched, plots):
    plots.row(
        [
            plots.density(board, "The target, in x", large=True, extent=3.0),
            plots.density(
                board, "Its pullback, in z", through=matched, method="flow matching", large=True
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## NeuTra as a NumPyro model, and the mistake

    The right model gives $z$ a flat prior and adds the pullback. The tempting one draws $x$ from the flow, whose density is $q$, and adds the target $p$ as a factor. That samples the product $q \cdot p$, which is about $p^2$. Giving $z$ a wide normal "dummy" prior is a milder form of the same mistake.
    """)


@app.cell(hide_code=True)
def _(TransformReparam, dist, mo, numpyro):
    def neutra_model(flow, target):
        z = numpyro.sample("z", dist.ImproperUniform(dist.constraints.real_vector, (), (2,)))
        x, log_det = flow.forward_and_log_det(z)
        numpyro.deterministic("x", x)
        numpyro.factor("pullback", target.log_density(x) + log_det)

    def mistaken_model(flow, target):
        with numpyro.handlers.reparam(config={"x": TransformReparam()}):
            x = numpyro.sample("x", flow.to_distribution())  # wrong: q is now a prior
        numpyro.factor("target", target.log_density(x))

    mo.show_code()
    return mistaken_model, neutra_model


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    `flowlib.neutra(key, target, flow)` is the first model in one call. Between NUTS trajectories it also proposes **jumps**, fresh draws of the base that pass a Metropolis test. Turn them off to see NeuTra as published: the gaps between cells become thin seams in $z$, which trajectories seldom cross, so the chains must be far longer. Below, `trial` runs a sampler and records what its draws cost. These controls set every run through a flow on the board.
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


@app.cell(hide_code=True)
def _(acceptance, chains, jumps, length, tree_depth, warmup):
    sampling = {
        "jumps": jumps.value,
        "num_chains": chains.value,
        "num_warmup": warmup.value,
        "num_samples": length.value,
        "max_tree_depth": tree_depth.value,
        "target_accept_prob": acceptance.value,
    }
    return (sampling,)


@app.cell(hide_code=True)
def _(
    board,
    cached,
    key,
    matched,
    mistaken_model,
    mo,
    neutra_model,
    sampling,
    trial,
):
    right = cached(trial)(key, neutra_model, model_args=(matched, board), **sampling)
    wrong = cached(trial)(key, mistaken_model, model_args=(matched, board), **sampling)
    mo.show_code()
    return right, wrong


@app.cell(hide_code=True)
def _(exact, mo, plots, right, scores, setting, sharpness, wrong):
    right_score, wrong_score = (scores.board(_run.x, sharpness.value) for _run in (right, wrong))
    _pictures = [
        plots.draws(
            _run.x,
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
    if right.problems or abs(right_score.mass - exact) > 3 * right_score.mass_error:
        _words.append("NeuTra's own chains are too short here: raise the draws, or turn jumps on.")
    mo.vstack([plots.row(_pictures), mo.md(" ".join(_words))])


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Fitting a flow without draws

    Flow matching needed draws of the target, and for a real posterior those are the very thing we lack. All we have is the density. **Variational inference** needs no more: it draws from the flow $q$, and minimises the reverse KL divergence,

    $$\mathbb{E}_{x \sim q} \log \frac{q(x)}{\tilde p(x)} = \mathrm{KL}(q \,\Vert\, p) - \log Z,$$

    where $Z$ is the constant that normalises $\tilde p$. The average is over the flow's own draws. Mass where the target has none is punished hard, but a cell that the flow never visits sends it no gradient, and costs only $\log(8/7)$. So reverse KL **drops modes**. **Annealing** starts on a blurred board, which is one hill, and sharpens it in stages.

    The guide here is a BNAF, a flow built from monotone neural networks (De Cao et al. 2019, arXiv:1904.04676).
    """)


@app.cell(hide_code=True)
def _(choices):
    seeds = choices.menu("seeds", [1, 2, 3, 5], 3, "Seeds, here and below")
    seeds
    return (seeds,)


@app.cell(hide_code=True)
def _(choices):
    _steps = [250, 1000, 2500, 5000, 10_000, 15_000]
    bnaf_steps = choices.slider("bnaf_steps", _steps, 2500, "BNAF steps")
    bnaf_depth = choices.menu("bnaf_depth", [1, 2, 4], 2, "Layers")
    bnaf_width = choices.menu("bnaf_width", [8, 16, 32, 64], 16, "Width")
    bnaf_particles = choices.menu("bnaf_particles", [32, 64], 64, "Draws a step")
    bnaf_rate = choices.menu("bnaf_rate", [0.002, 0.01, 0.025], 0.025, "Learning rate")
    choices.row(bnaf_steps, bnaf_depth, bnaf_width, bnaf_particles, bnaf_rate)
    return bnaf_depth, bnaf_particles, bnaf_rate, bnaf_steps, bnaf_width


@app.cell(hide_code=True)
def _(
    bnaf_depth,
    bnaf_particles,
    bnaf_rate,
    bnaf_steps,
    bnaf_width,
    board,
    cached,
    flows,
    key,
    mo,
    seeds,
    sharpness,
    sweep,
    targets,
):
    def bnaf(key, size):
        return flows.bnaf(key, 2, num_layers=size[0], hidden=(size[1], size[1]))

    stages = [s for s in (2, 5, 10, 20) if s < sharpness.value]
    _size = (bnaf_depth.value, bnaf_width.value)
    direct, annealed = (
        # sweep calls flowlib.fit_variational(key, board, flow, anneal=...) for each seed.
        cached(sweep)(
            key,
            board,
            bnaf,
            [_size],
            anneal=_easier,
            num_seeds=seeds.value,
            num_steps=bnaf_steps.value,
            num_particles=bnaf_particles.value,
            learning_rate=bnaf_rate.value,
        )[_size]
        for _easier in ([], [targets.checkerboard(s) for s in stages])
    )
    mo.show_code()
    return annealed, direct, stages


@app.cell(hide_code=True)
def _(plots, scores, sharpness):
    def found(runs):
        return [scores.board(run.draws, sharpness.value).cells_found for run in runs]

    def gallery(title, method, runs):
        notes = [
            f"{n} cells" if run.fit else "diverged"
            for n, run in zip(found(runs), runs, strict=True)
        ]
        return plots.strip(
            title,
            [
                plots.thumbnail(run.draws, method, note, extent=3.0)
                for run, note in zip(runs, notes, strict=True)
            ],
        )

    return found, gallery


@app.cell(hide_code=True)
def _(
    annealed,
    direct,
    found,
    gallery,
    mo,
    plots,
    scores,
    setting,
    sharpness,
    stages,
):
    best_bnaf = min(annealed, key=lambda run: run.loss)
    _stages = best_bnaf.fit.stages if best_bnaf.fit else ()
    _names = dict(zip(_stages, [f"s={s}" for s in [*stages, sharpness.value]], strict=False))
    _direct, _annealed = (
        [scores.board(run.draws, sharpness.value).total_variation for run in runs]
        for runs in (direct, annealed)
    )
    if len(direct) < 3:
        _lesson = "So few seeds cannot show whether annealing helps."
    elif max(_annealed) < min(_direct):
        _lesson = "**Every annealed fit is better than every direct one.**"
    elif min(_annealed) > max(_direct):
        _lesson = "**Here annealing does harm**: it leaves too few steps for the real board."
    else:
        _lesson = "The two ranges overlap, so **these runs show no sure gain from annealing**."
    _curves = [
        plots.losses(
            {title: ("BNAF", [run.fit.losses for run in runs if run.fit])},
            title,
            ylabel="KL, in nats",
            top=1.5,
            stages=marks,
        )
        for title, runs, marks in [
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
                "A cell counts as found when it has a quarter of its exact share. "
                f"From {min(_direct):.0%} to {max(_direct):.0%} of the mass is in the wrong cell without annealing, and from {min(_annealed):.0%} to {max(_annealed):.0%} with it. {_lesson} "
                "The annealed loss is measured from each stage's own board, and jumps when that sharpens."
            ),
        ]
    )
    return (best_bnaf,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## IAF, and NeuTra through the best

    The NeuTra paper uses an inverse autoregressive flow, or IAF (Kingma et al. 2016, arXiv:1606.04934). Each layer shifts and scales one coordinate by a function of the other. We fit it with no annealing, over several depths and seeds. Then we pick the fit with the lowest loss on fresh draws, a choice that needs no knowledge of the truth.
    """)


@app.cell(hide_code=True)
def _(choices):
    iaf_depths = choices.several("iaf_depths", [2, 4, 8, 16], [4, 8], "IAF depths")
    iaf_steps = choices.slider("iaf_steps", [250, 1000, 3000, 8000], 3000, "Steps")
    iaf_rate = choices.menu("iaf_rate", [0.002, 0.005, 0.01], 0.01, "Learning rate")
    choices.row(iaf_depths, iaf_steps, iaf_rate)
    return iaf_depths, iaf_rate, iaf_steps


@app.cell(hide_code=True)
def _(iaf_depths, mo):
    depths = sorted(set(iaf_depths.value)) or [4]
    mo.md("" if iaf_depths.value else f"No depth is chosen, so this is with {depths[0]} layers.")
    return (depths,)


@app.cell(hide_code=True)
def _(
    board,
    cached,
    depths,
    flows,
    iaf_rate,
    iaf_steps,
    key,
    mo,
    seeds,
    sweep,
):
    def iaf(key, depth):
        return flows.iaf(key, 2, num_layers=depth, hidden=(16, 16))

    iafs = cached(sweep)(
        key,
        board,
        iaf,
        depths,
        num_seeds=seeds.value,
        num_steps=iaf_steps.value,
        learning_rate=iaf_rate.value,
    )
    best_depth, best_iaf = min(
        ((depth, run) for depth, runs in iafs.items() for run in runs),
        key=lambda pair: pair[1].loss,
    )
    mo.show_code()
    return best_depth, best_iaf, iafs


@app.cell(hide_code=True)
def _(best_depth, best_iaf, found, gallery, iafs, mo, plots, setting):
    _found = [n for runs in iafs.values() for n in found(runs)]
    mo.vstack(
        [
            plots.row(
                [gallery(f"{depth} layers, by seed", "IAF", runs) for depth, runs in iafs.items()]
            ),
            mo.md(
                f"The {len(_found)} fits found from {min(_found)} to {max(_found)} cells ({setting}). The lowest loss, {best_iaf.loss:.2f}, belongs to one with **{best_depth} layers**, which found {found([best_iaf])[0]}."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(best_iaf, board, cached, flows, key, mo, sampling, trial):
    iaf_flow = (
        best_iaf.fit.flow if best_iaf.fit else flows.iaf(key, 2)
    )  # untrained, if all diverged
    # An IAF's gradients are cheap, so its chains are longer. trial calls flowlib.neutra.
    _longer = {"num_samples": 10 * sampling["num_samples"], "num_warmup": 500}
    through_iaf = cached(trial)(key, board, iaf_flow, **sampling | _longer)
    mo.show_code()
    return iaf_flow, through_iaf


@app.cell(hide_code=True)
def _(
    best_iaf,
    exact,
    found,
    mo,
    plots,
    scores,
    setting,
    sharpness,
    through_iaf,
):
    _each = [scores.board(chain, sharpness.value).cells_found for chain in through_iaf.x]
    _problems = "".join(f"\n- {problem}" for problem in through_iaf.problems)
    mo.vstack(
        [
            plots.row(
                [
                    plots.cells(chain, "NeuTra", f"Chain {index + 1}", f"{_each[index]} cells")
                    for index, chain in enumerate(through_iaf.x)
                ],
                least=140,
            ),
            mo.md(
                f"Each filled cell should hold {exact / 8:.0%} of every chain. Together the chains found **{scores.board(through_iaf.x, sharpness.value).cells_found} of 8** cells ({setting}). "
                + "NeuTra is exact in the long run, but a cell that the flow dropped is squeezed into a sliver or a far tail of $z$, which a chain seldom enters and seldom leaves. "
                * (found([best_iaf])[0] < 8)
                + (
                    f"The run's `problems` say:\n{_problems}"
                    if _problems
                    else "No check on this run failed."
                )
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The forces, through any of these flows

    Drag the point in either panel. In $x$ the arrow is the **score** $\nabla_x \log \tilde p$, which plain HMC follows. In $z$ there are three:

    - $J^\top \nabla_x \log \tilde p$ is the score, **pulled back** through the flow.
    - $\nabla_z \log \lvert\det J\rvert$ points toward where the flow **expands volume**.
    - Their **sum** is the force that NeuTra follows. With a perfect flow it is $-z$.
    """)


@app.cell(hide_code=True)
def _(choices):
    shown = choices.menu("flow", ["best IAF", "annealed BNAF", "flow matching"], "best IAF", "Flow")
    shown
    return (shown,)


@app.cell(hide_code=True)
def _(
    GradientViewer,
    best_bnaf,
    best_iaf,
    board,
    iaf_flow,
    matched,
    mo,
    pushed,
    scores,
    sharpness,
    shown,
):
    _flow, _draws = {
        "best IAF": (iaf_flow, best_iaf.draws),
        "annealed BNAF": (best_bnaf.fit and best_bnaf.fit.flow, best_bnaf.draws),
        "flow matching": (matched, pushed),
    }[shown.value]
    mo.stop(_flow is None, mo.callout("That fit diverged. Lower its learning rate.", kind="warn"))
    viewer = GradientViewer(board, _flow, remember="neutra")
    _dropped = 8 - scores.board(_draws, sharpness.value).cells_found
    _where = f"a cell that this flow dropped ({_dropped} of the 8)" if _dropped else "an empty cell"
    mo.vstack(
        [mo.md(f"Drag $x$ into {_where}, and see how far from $-z$ the sum is there."), viewer]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Every method, side by side

    Total variation is the share of the mass that is in the wrong cell, with the outside as one more cell. Effective draws are those of the worse coordinate, and their cost leaves out fitting, compiling and warm-up. A flow's own draws are independent but biased, so they have no such figure. Plain NUTS keeps its default settings and, since its gradients cost next to nothing, gets chains forty times as long. `flowlib.infer` is given only the density, and fits its own flow.
    """)


@app.cell(hide_code=True)
def _(board, cache, cached, flowlib, key, length, mo, trial):
    plain = cached(trial)(key, board, num_samples=40 * length.value)  # calls flowlib.nuts
    inferred, infer_seconds = cache.timed(flowlib.infer)(key, board)
    mo.show_code()
    return infer_seconds, inferred, plain


@app.cell(hide_code=True)
def _(
    Trial,
    base,
    best_bnaf,
    best_iaf,
    exact,
    infer_seconds,
    inferred,
    mo,
    plain,
    plots,
    pushed,
    right,
    scores,
    setting,
    sharpness,
    through_iaf,
    truth,
):
    _ess = inferred.min_ess
    _infer = Trial(
        inferred.samples["x"], _ess, inferred.r_hat["x"].max(), inferred.num_divergences, inferred.problems,
        per_gradient=_ess / inferred.num_gradients, per_second=_ess / infer_seconds,
    )  # fmt: skip
    _methods = {
        "True draws": ("truth", truth[: len(base)], None),
        "Plain NUTS": ("NUTS", plain.x, plain),
        "Flow matching": ("flow matching", pushed, None),
        "NeuTra, flow matching": ("NeuTra", right.x, right),
        "Annealed BNAF": ("BNAF", best_bnaf.draws[: len(base)], None),
        "Best IAF": ("IAF", best_iaf.draws[: len(base)], None),
        "NeuTra, best IAF": ("NeuTra", through_iaf.x, through_iaf),
        "infer, all costs counted": ("infer", _infer.x, _infer),
    }
    marks = {name: scores.board(x, sharpness.value) for name, (_, x, _) in _methods.items()}
    _rows = [
        {
            "method": name,
            "checks": plots.verdict(run.problems) if run else "–",
            f"on filled cells (exact: {exact:.1%})": f"{marks[name].mass:.1%}\u00a0±\u00a0{marks[name].mass_error:.1%}",
            "cells found": marks[name].cells_found,
            "total variation": f"{marks[name].total_variation:.3f}",
            "effective draws a gradient": f"{run.per_gradient:.2g}" if run else "–",
            "effective draws a second": f"{run.per_second:,.0f}" if run else "–",
            "draws": f"{x.size // 2:,}",
        }
        for name, (_, x, run) in _methods.items()
    ]
    _pictures = [
        plots.draws(x, method, name, board=True, extent=3.0)
        for name, (method, x, _) in _methods.items()
    ]
    mo.vstack([plots.row(_pictures, least=140), plots.table(_rows, setting)])
    return (marks,)


@app.cell(hide_code=True)
def _(marks, mo, plain, right, setting):
    _speed = plain.per_second / right.per_second
    _heading = "Plain NUTS needs longer chains" if plain.problems else "Plain NUTS does well"
    _race = f"NeuTra through the flow-matching flow made {right.per_gradient / plain.per_gradient:.3g} times as many effective draws a gradient, but each of its gradients solves an ODE. By the second, **{'plain NUTS' if _speed > 1 else 'NeuTra'} was {max(_speed, 1 / _speed):,.1f} times as fast**, before counting the fit, or the exact draws that the fit needed."
    if plain.problems or right.problems:
        _race = "A run that fails its checks has no speed to compare. Raise the draws a chain."
    mo.md(rf"""
    ## The honest lesson

    ### {_heading} on this board

    The filled cells touch at their corners, where the log density drops by only $\log 2$, so a chain can walk from each to the next. In this run ({setting}) plain NUTS found **{marks["Plain NUTS"].cells_found} of 8** cells. {_race}
    """)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ### A funnel is what NeuTra is for

    In Neal's funnel, $v \sim N(0, 3^2)$ sets the scale $e^{v/2}$ of nine other coordinates. No one step size suits both its neck and its mouth. But it has one mode, and an IAF can straighten it.
    """)


@app.cell(hide_code=True)
def _(cached, flowlib, jax, key, mo, seeds, targets, trial):
    _funnel, funnels = targets.funnel(10), {"NUTS": [], "NeuTra": []}
    for _key in jax.random.split(key, seeds.value):
        _flow = cached(flowlib.fit_variational)(_key, _funnel, num_steps=2000).flow
        funnels["NUTS"].append(cached(trial)(_key, _funnel, num_warmup=300, num_samples=500))
        funnels["NeuTra"].append(cached(trial)(_key, _funnel, _flow, jumps=True))
    mo.show_code()
    return (funnels,)


@app.cell(hide_code=True)
def _(funnels, mo, np, plots, seed):
    funnel_gain = float(
        np.median(
            [
                a.per_gradient / b.per_gradient
                for a, b in zip(funnels["NeuTra"], funnels["NUTS"], strict=True)
            ]
        )
    )
    mo.vstack(
        [
            plots.row(
                [
                    plots.draws(
                        runs[0].x[..., [1, 0]],
                        name,
                        f"{name}, first run",
                        extent=(-10, 10, -10, 10),
                        labels=("x₁", "v"),
                    )
                    for name, runs in funnels.items()
                ],
                least=140,
            ),
            plots.table(
                [
                    {
                        "method": f"{name},\u00a0run\u00a0{index + 1}",
                        "checks": plots.verdict(run.problems),
                        "in the neck (exact: 15.9%)": f"{(run.x[..., 0] < -3).mean():.1%}",
                        "effective draws a gradient": f"{run.per_gradient:.4f}",
                        "R-hat": f"{run.r_hat:.2f}",
                        "divergences": run.divergences,
                    }
                    for name, runs in funnels.items()
                    for index, run in enumerate(runs)
                ],
                f"The funnel in ten dimensions, from seed {seed.value}",
            ),
            mo.md(
                f"The neck is where v < −3, one standard deviation down. NeuTra passed its checks in **{sum(not run.problems for run in funnels['NeuTra'])} of {len(funnels['NeuTra'])}** runs, and plain NUTS in **{sum(not run.problems for run in funnels['NUTS'])}**. Even if the effective draws of a failed run are taken on trust, NeuTra made {funnel_gain:,.0f} times as many a gradient, in the median run."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ### NeuTra cannot find what its flow has missed

    Two equal normal modes lie far apart, one of them near where the flow starts. Reverse KL tends to settle on that one, and the chains start from the flow.
    """)


@app.cell(hide_code=True)
def _(cached, flowlib, jax, key, mo, np, seeds, targets, trial):
    means = np.array([[-3.0, 0.0], [13.0, 0.0]])
    _target, distant = targets.gaussian_mixture(means, 1.0), []
    for _key in jax.random.split(key, seeds.value):
        _flow = cached(flowlib.fit_variational)(_key, _target, num_steps=1000).flow
        distant.append(cached(trial)(_key, _target, _flow))
    mo.show_code()
    return distant, means


@app.cell(hide_code=True)
def _(distant, means, mo, plots, scores):
    far_shares = [float(scores.mode_shares(run.x, means)[1]) for run in distant]
    _missed = [
        run for run, share in zip(distant, far_shares, strict=True) if share < scores.FOUND / 2
    ]
    _silent = (
        f" Their R-hat was at most **{max(run.r_hat for run in _missed):.2f}**, and {sum(not run.problems for run in _missed)} of them passed every check."
        if _missed
        else ""
    )
    mo.vstack(
        [
            plots.row(
                [
                    plots.draws(
                        run.x,
                        "NeuTra",
                        f"Run {index + 1}: R-hat {run.r_hat:.2f}",
                        f"{far_shares[index]:.0%} in the far mode; checks {plots.verdict(run.problems)}",
                        extent=(-8, 18, -13, 13),
                        marks=means,
                    )
                    for index, run in enumerate(distant)
                ],
                least=140,
            ),
            mo.md(
                f"Each cross should have half of the draws. **{len(_missed)} of {len(distant)}** runs missed the far mode.{_silent} "
                "R-hat compares chains with each other, and chains that share a flow share its blind spot.\n\n"
                "A flow repairs *geometry*. Finding modes takes a *search*, which `flowlib.infer` adds: try it on [your own model](?file=your_model.py). "
                "Or go on to [the crescent](?file=crescent.py), to see which flows keep their modes."
            ),
        ]
    )


if __name__ == "__main__":
    app.run()
