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
    from flowlib.trials import trial
    from flowlib.widgets import GradientViewer

    cache.keep_compilations()
    plots.NOTEBOOK_STYLE
    return (
        GradientViewer,
        TransformReparam,
        cached,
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
def _(mo):
    sharpness = mo.ui.slider(
        steps=[5, 10, 20, 40], value=20, label="Sharpness s", show_value=True, debounce=True
    )
    seed = mo.ui.dropdown(list(range(10)), value=0, label="Seed")
    mo.hstack([sharpness, seed], justify="start", wrap=True, gap=1)
    return seed, sharpness


@app.cell(hide_code=True)
def _(jax, seed):
    key = jax.random.key(seed.value)
    return (key,)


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
                    plots.density(board, "The soft board"),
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
def _(mo):
    matching_steps = mo.ui.slider(
        steps=[250, 1000, 2500, 5000, 10_000, 15_000],
        value=2500,
        label="Flow-matching steps",
        show_value=True,
        debounce=True,
    )
    matching_steps
    return (matching_steps,)


@app.cell(hide_code=True)
def _(cached, flowlib, key, matching_steps, mo, np, truth):
    matched = cached(flowlib.fit_flow_matching)(key, truth, num_steps=matching_steps.value).flow

    def round_trip(flow, z):
        transform = flow.to_transform()  # a NumPyro Transform
        x = transform(z)
        return x, transform.inv(x)

    base = np.random.default_rng(0).standard_normal((4000, 2), np.float32)
    pushed, returned = cached(round_trip)(matched, base)
    mo.show_code()
    return base, matched, pushed, returned


@app.cell(hide_code=True)
def _(base, mo, np, returned):
    round_trip_error = float(np.abs(returned - base).max())
    mo.md(
        f"Over {len(base):,} draws, going to $x$ and back moves $z$ by at most **{round_trip_error:.1e}**."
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
def _(board, cached, matched, plots):
    plots.row(
        [
            plots.density(board, "The target, in x"),
            cached(plots.density)(
                board, "Its pullback, in z", through=matched, method="flow matching"
            ),
        ],
        least=140,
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
    `flowlib.neutra(key, target, flow, jumps=False)` is the first model in one call. (By default it also proposes fresh draws of the base, which mixes much faster. This notebook studies the method as published.) Below, `trial` runs NUTS on a model or a target, and records what the draws cost. These controls set every run through a flow on the board. The gaps between cells become thin seams in $z$, which need short steps. A lower target acceptance is quicker, but its long steps seldom enter the seams, and a short run then puts too much on the filled cells.
    """)


@app.cell(hide_code=True)
def _(mo):
    chains = mo.ui.dropdown([1, 2, 4], value=4, label="Chains")
    warmup = mo.ui.dropdown([100, 200, 500], value=200, label="Warm-up")
    length = mo.ui.dropdown([200, 500, 1000, 2000], value=500, label="Draws a chain")
    tree_depth = mo.ui.dropdown([4, 6, 8], value=4, label="Tree depth")
    acceptance = mo.ui.dropdown([0.6, 0.8, 0.95], value=0.8, label="Target acceptance")
    mo.hstack([chains, warmup, length, tree_depth, acceptance], justify="start", wrap=True, gap=1)
    return acceptance, chains, length, tree_depth, warmup


@app.cell(hide_code=True)
def _(acceptance, chains, length, tree_depth, warmup):
    sampling = {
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
def _(exact, mo, plots, right, scores, sharpness, wrong):
    right_score, wrong_score = (scores.board(_run.x, sharpness.value) for _run in (right, wrong))
    mo.vstack(
        [
            plots.row(
                [
                    plots.draws(
                        right.x,
                        "NeuTra",
                        "NeuTra",
                        f"{right_score.mass:.1%} on filled cells",
                        board=True,
                    ),
                    plots.draws(
                        wrong.x,
                        "mistake",
                        "The q·p mistake",
                        f"{wrong_score.mass:.1%} on filled cells",
                        board=True,
                    ),
                ],
                least=140,
            ),
            mo.md(
                f"The exact share is {exact:.1%}. NeuTra gives **{right_score.mass:.1%}** ± {right_score.mass_error:.1%}, and the mistake **{wrong_score.mass:.1%}** ± {wrong_score.mass_error:.1%} (standard errors). "
                "Squaring a density sharpens it, so the mistake *looks* like the better sampler unless you know the answer. "
                "More draws would not help: R-hat and its kin check that the chains sample the model, not that the model is the right one."
                + (
                    " NeuTra is also over three standard errors out, so these chains are too short: raise the draws or the target acceptance."
                    if abs(right_score.mass - exact) > 3 * right_score.mass_error
                    else ""
                )
            ),
        ]
    )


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
def _(mo):
    seeds = mo.ui.dropdown([1, 2, 3, 5], value=3, label="Seeds, here and below")
    seeds
    return (seeds,)


@app.cell(hide_code=True)
def _(mo):
    bnaf_steps = mo.ui.slider(
        steps=[250, 1000, 2500, 5000, 10_000, 15_000],
        value=5000,
        label="BNAF steps",
        show_value=True,
        debounce=True,
    )
    bnaf_depth = mo.ui.dropdown([1, 2, 4], value=2, label="Layers")
    bnaf_width = mo.ui.dropdown([8, 16, 32, 64], value=16, label="Width")
    bnaf_particles = mo.ui.dropdown([32, 64], value=64, label="Draws a step")
    bnaf_rate = mo.ui.dropdown([0.002, 0.01, 0.025], value=0.025, label="Learning rate")
    mo.hstack(
        [bnaf_steps, bnaf_depth, bnaf_width, bnaf_particles, bnaf_rate],
        justify="start",
        wrap=True,
        gap=1,
    )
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
                plots.thumbnail(run.draws, method, note)
                for run, note in zip(runs, notes, strict=True)
            ],
        )

    return found, gallery


@app.cell(hide_code=True)
def _(annealed, direct, found, gallery, mo, plots, scores, sharpness, stages):
    best_bnaf = min(annealed, key=lambda run: run.loss)
    mo.stop(
        best_bnaf.fit is None,
        mo.callout("Every annealed fit diverged. Lower the learning rate.", kind="warn"),
    )
    _names = dict(
        zip(best_bnaf.fit.stages, [f"s={s}" for s in [*stages, sharpness.value]], strict=True)
    )
    _worst = [
        max(scores.board(run.draws, sharpness.value).total_variation for run in runs)
        for runs in (direct, annealed)
    ]
    _direct, _annealed = (
        [run.fit.losses for run in runs if run.fit] for runs in (direct, annealed)
    )
    mo.vstack(
        [
            plots.row(
                [
                    gallery("Without annealing, by seed", "BNAF", direct),
                    gallery("With annealing, by seed", "BNAF", annealed),
                ]
            ),
            plots.row(
                [
                    plots.losses(
                        {"direct": ("BNAF", _direct)},
                        "Without annealing",
                        ylabel="KL, in nats",
                        top=1.5,
                    ),
                    plots.losses(
                        {"annealed": ("BNAF", _annealed)},
                        "With annealing",
                        ylabel="KL, in nats",
                        top=1.5,
                        stages=_names,
                    ),
                ]
            ),
            mo.md(
                f"All 8 cells were found by **{found(direct).count(8)} of {len(direct)}** seeds without annealing, and **{found(annealed).count(8)} of {len(annealed)}** with it. "
                "A cell counts as found when it has over 0.5% of the draws. "
                f"In the worst seed, {_worst[0]:.0%} of the mass was in the wrong cell without annealing, and {_worst[1]:.0%} with it. "
                "The annealed loss is measured from each stage's own board, and jumps when that sharpens."
                + (
                    " No seed dropped a cell here: try a sharper board, or more seeds."
                    if min(found(direct)) == 8
                    else ""
                )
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
def _(mo):
    iaf_depths = mo.ui.multiselect([2, 4, 8, 16], value=[4, 8, 16], label="IAF depths")
    iaf_steps = mo.ui.slider(
        steps=[250, 1000, 3000, 8000], value=3000, label="Steps", show_value=True, debounce=True
    )
    iaf_rate = mo.ui.dropdown([0.002, 0.005, 0.01], value=0.01, label="Learning rate")
    mo.hstack([iaf_depths, iaf_steps, iaf_rate], justify="start", wrap=True, gap=1)
    return iaf_depths, iaf_rate, iaf_steps


@app.cell(hide_code=True)
def _(iaf_depths, mo):
    mo.stop(not iaf_depths.value, mo.callout("Choose at least one depth.", kind="warn"))
    depths = sorted(set(iaf_depths.value))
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
def _(best_depth, best_iaf, found, gallery, iafs, mo, plots):
    _found = [n for runs in iafs.values() for n in found(runs)]
    mo.vstack(
        [
            plots.row(
                [gallery(f"{depth} layers, by seed", "IAF", runs) for depth, runs in iafs.items()]
            ),
            mo.md(
                f"The {len(_found)} fits found from {min(_found)} to {max(_found)} cells. The lowest loss, {best_iaf.loss:.2f}, belongs to one with **{best_depth} layers**, which found {found([best_iaf])[0]}."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(best_iaf, mo):
    mo.stop(
        best_iaf.fit is None,
        mo.callout("Every IAF diverged. Lower the learning rate.", kind="warn"),
    )
    iaf_flow = best_iaf.fit.flow
    return (iaf_flow,)


@app.cell(hide_code=True)
def _(board, cached, iaf_flow, key, mo, sampling, trial):
    through_iaf = cached(trial)(key, board, iaf_flow, **sampling)  # calls flowlib.neutra
    mo.show_code()
    return (through_iaf,)


@app.cell(hide_code=True)
def _(exact, mo, plots, scores, sharpness, through_iaf):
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
                f"Each filled cell should hold {exact / 8:.0%} of every chain. Together the chains found **{scores.board(through_iaf.x, sharpness.value).cells_found} of 8** cells. "
                "NeuTra is exact in the long run, but a cell that the flow dropped is squeezed into a sliver or a far tail of $z$, which a short chain seldom enters and seldom leaves. "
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

    Drag $x$ into a cell that the IAF dropped, and see how far from $-z$ the sum is there.
    """)


@app.cell(hide_code=True)
def _(mo):
    shown = mo.ui.dropdown(
        ["best IAF", "annealed BNAF", "flow matching"], value="best IAF", label="Flow"
    )
    shown
    return (shown,)


@app.cell(hide_code=True)
def _(GradientViewer, best_bnaf, board, iaf_flow, matched, shown):
    _flows = {"best IAF": iaf_flow, "annealed BNAF": best_bnaf.fit.flow, "flow matching": matched}
    viewer = GradientViewer(board, _flows[shown.value])
    viewer


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Every method, side by side

    Total variation is the share of the mass that is in the wrong cell, with the outside as one more cell. Effective draws are those of the worse coordinate, and their cost leaves out fitting, compiling and warm-up. A flow's own draws are independent but biased, so they have no such figure. Plain NUTS keeps its default settings and, since its gradients cost next to nothing, gets chains ten times as long.
    """)


@app.cell(hide_code=True)
def _(board, cached, key, length, mo, trial):
    plain = cached(trial)(key, board, num_samples=10 * length.value)  # calls flowlib.nuts
    mo.show_code()
    return (plain,)


@app.cell(hide_code=True)
def _(
    base,
    best_bnaf,
    best_iaf,
    exact,
    mo,
    plain,
    plots,
    pushed,
    right,
    scores,
    sharpness,
    through_iaf,
    truth,
):
    _methods = {
        "True draws": ("truth", truth[: len(base)], None),
        "Plain NUTS": ("NUTS", plain.x, plain),
        "Flow matching": ("flow matching", pushed, None),
        "NeuTra, flow matching": ("NeuTra", right.x, right),
        "Annealed BNAF": ("BNAF", best_bnaf.draws[: len(base)], None),
        "Best IAF": ("IAF", best_iaf.draws[: len(base)], None),
        "NeuTra, best IAF": ("NeuTra", through_iaf.x, through_iaf),
    }
    marks = {name: scores.board(x, sharpness.value) for name, (_, x, _) in _methods.items()}
    mo.vstack(
        [
            plots.row(
                [
                    plots.draws(x, method, name, board=True)
                    for name, (method, x, _) in _methods.items()
                ],
                least=140,
            ),
            plots.table(
                [
                    {
                        "method": name,
                        f"on filled cells (exact: {exact:.1%})": f"{marks[name].mass:.1%}\u00a0±\u00a0{marks[name].mass_error:.1%}",
                        "cells found": marks[name].cells_found,
                        "total variation": f"{marks[name].total_variation:.3f}",
                        "effective draws a gradient": f"{run.per_gradient:.2g}" if run else "–",
                        "effective draws a second": f"{run.per_second:,.1f}" if run else "–",
                        "divergences": run.divergences if run else "–",
                        "draws": f"{x.size // 2:,}",
                    }
                    for name, (_, x, run) in _methods.items()
                ]
            ),
        ]
    )
    return (marks,)


@app.cell(hide_code=True)
def _(marks, mo, plain, right):
    _speed = plain.per_second / right.per_second
    mo.md(rf"""
    ## The honest lesson

    ### Plain NUTS does well on this board

    The filled cells touch at their corners, where the log density drops by only $\log 2$, so a chain can walk from each to the next. In this run plain NUTS found **{marks["Plain NUTS"].cells_found} of 8** cells. NeuTra through the flow-matching flow made {right.per_gradient / plain.per_gradient:.1f} times as many effective draws a gradient, but each of its gradients solves an ODE. By the second, **{"plain NUTS" if _speed > 1 else "NeuTra"} was {max(_speed, 1 / _speed):,.1f} times as fast**, before counting the fit, or the exact draws that the fit needed.

    ### A funnel is what NeuTra is for

    In Neal's funnel, $v \sim N(0, 3^2)$ sets the scale $e^{{v/2}}$ of nine other coordinates. No one step size suits both its neck and its mouth. But it has one mode, and an IAF can straighten it.
    """)


@app.cell(hide_code=True)
def _(cached, flowlib, jax, key, mo, seeds, targets, trial):
    def funnel_runs(key, num_seeds):
        funnel, runs = targets.funnel(10), {"NUTS": [], "NeuTra": []}
        for own in jax.random.split(key, num_seeds):
            flow = flowlib.fit_variational(own, funnel, num_steps=2000).flow
            runs["NUTS"].append(trial(own, funnel, num_warmup=300, num_samples=500))
            runs["NeuTra"].append(trial(own, funnel, flow, num_samples=500))
        return runs

    funnels = cached(funnel_runs)(key, seeds.value)
    mo.show_code()
    return (funnels,)


@app.cell(hide_code=True)
def _(funnels, mo, np, plots):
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
                        f"{name}, first seed",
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
                        "method": f"{name},\u00a0seed\u00a0{index + 1}",
                        "in the neck (exact: 15.9%)": f"{(run.x[..., 0] < -3).mean():.1%}",
                        "effective draws a gradient": f"{run.per_gradient:.4f}",
                        "R-hat": f"{run.r_hat:.2f}",
                        "divergences": run.divergences,
                    }
                    for name, runs in funnels.items()
                    for index, run in enumerate(runs)
                ]
            ),
            mo.md(
                f"The neck is where v < −3, one standard deviation down. In the median seed, NeuTra made **{funnel_gain:,.0f} times** as many effective draws a gradient as plain NUTS."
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
    def distant_runs(key, means, num_seeds):
        target, runs = targets.gaussian_mixture(means, 1.0), []
        for own in jax.random.split(key, num_seeds):
            flow = flowlib.fit_variational(own, target, num_steps=1000).flow
            runs.append(trial(own, target, flow))
        return runs

    means = np.array([[-3.0, 0.0], [13.0, 0.0]])
    distant = cached(distant_runs)(key, means, seeds.value)
    mo.show_code()
    return distant, means


@app.cell(hide_code=True)
def _(distant, means, mo, plots, scores):
    far_shares = [float(scores.mode_shares(run.x, means)[1]) for run in distant]
    _missed = [run for run, share in zip(distant, far_shares, strict=True) if share <= scores.FOUND]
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
                        f"Seed {index + 1}: R-hat {run.r_hat:.2f}",
                        f"{far_shares[index]:.0%} in the far mode",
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
