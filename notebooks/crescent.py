# /// script
# requires-python = ">=3.11"
#
# [tool.marimo.display]
# theme = "system"
#
# [tool.marimo.opengraph]
# title = "3. Which flow keeps both crescents?"
# description = "Six flow families fitted to a double crescent over several seeds, then a flow that you build layer by layer."
# ///

import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium", app_title="Which flow keeps both crescents?")


@app.cell(hide_code=True)
def _():
    import marimo as mo

    return (mo,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    # Which flow keeps both crescents?

    **Does a bigger flow fit better, or is it only better at ignoring a mode?**

    A **flow** is an invertible map $x = \Phi(z)$ from a standard normal $z$. Here we fit flows to a density alone, with no draws of it, by minimising the reverse divergence $\mathrm{KL}(q \,\Vert\, p)$ of the flow $q$ from the target $p$. That loss is an average over the flow's own draws, so a mode that the flow has left never calls it back. This is **mode collapse**.

    The target is the double crescent of Rezende and Mohamed (2015, arXiv:1505.05770): a ring of radius 2, weighted toward its left and right.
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

    from flowlib import cache, flows, plots, scores, targets
    from flowlib.cache import cached
    from flowlib.fitting.sweep import sweep
    from flowlib.widgets import GradientViewer, choices, films

    cache.keep_compilations()
    plots.NOTEBOOK_STYLE
    return (
        GradientViewer,
        cached,
        choices,
        films,
        flows,
        jax,
        np,
        plots,
        scores,
        sweep,
        targets,
    )


@app.cell(hide_code=True)
def _(mo, np, plots, targets):
    crescent = targets.crescent()
    log_z = float(crescent.log_normalizer)
    mo.vstack(
        [
            plots.density(crescent, "The double crescent", extent=3.5, large=True),
            mo.md(
                f"Its normaliser is known, log Z = {log_z:.4f}, so adding that to the loss gives the KL divergence itself, and not only a bound. "
                f"A perfect fit scores 0. A perfect fit to just one crescent scores log 2 = {np.log(2):.2f}."
            ),
        ]
    )
    return crescent, log_z


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Six families

    Each is a stack of $K$ simple layers whose Jacobian determinants are cheap.

    - **Planar**, $z + u \tanh(w^\top z + b)$, stretches or squeezes space across one line.
    - **Radial**, $z + \beta (z - z_0) / (\alpha + \lVert z - z_0 \rVert)$, pushes space away from one point, or pulls it in.
    - **Additive coupling** slides one coordinate by a function of the other, then swaps them. It never changes a volume, so here a last layer scales the axes (Dinh et al. 2014, arXiv:1410.8516).
    - **IAF** shifts *and scales* one coordinate by a neural network of the other (Kingma et al. 2016, arXiv:1606.04934).
    - **Spline** bends one coordinate along a rising curve that the other chooses (Durkan et al. 2019, arXiv:1906.04032).
    - **BNAF** is a neural network that rises in each coordinate (De Cao et al. 2019, arXiv:1904.04676).
    """)


@app.cell(hide_code=True)
def _(flows, mo):
    def build(key, setting):
        family, depth = setting
        if family == "BNAF":
            return flows.bnaf(key, 2, num_layers=depth, hidden=(8, 8))
        if family == "IAF":
            return flows.iaf(key, 2, num_layers=depth, hidden=(16, 16))
        if family == "planar":
            return flows.planar(key, 2, num_layers=depth)
        if family == "radial":
            return flows.radial(key, 2, num_layers=depth)
        if family == "spline":
            return flows.spline(key, 2, num_layers=depth, hidden=(16, 16), num_bins=8)
        model = flows.FlowModel(2, [flows.AdditiveCoupling(flows.Planar)] * depth, key=key)
        return flows.Chain([model.compile(key=key), flows.Affine([0.0, 0.0], 1.0)])

    mo.show_code()
    return (build,)


@app.cell(hide_code=True)
def _():
    DEPTHS = {
        "BNAF": [1, 2, 4],
        "IAF": [2, 4, 8],
        "planar": [8, 32],
        "radial": [16],
        "coupling": [4],
        "spline": [2],
    }
    return (DEPTHS,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## One fit

    Pick a family and a depth, and try a few seeds. The first row of controls also sets the comparison in the next section, where seed 1 is the first picture of a strip.
    """)


@app.cell(hide_code=True)
def _(choices):
    steps = choices.slider("steps", [100, 500, 1000, 2000, 4000, 8000], 2000, "Steps")
    particles = choices.menu("particles", [16, 32, 64], 32, "Draws a step")
    rate = choices.menu("rate", [0.002, 0.005, 0.01], 0.01, "Learning rate")
    choices.row(steps, particles, rate)
    return particles, rate, steps


@app.cell(hide_code=True)
def _(DEPTHS, choices):
    family = choices.menu("family", list(DEPTHS), "BNAF", "Family")
    depth = choices.menu("depth", [1, 2, 4, 8, 16, 32], 2, "Depth K")
    seed = choices.menu("seed", range(1, 11), 1, "Seed")
    choices.row(family, depth, seed)
    return depth, family, seed


@app.cell(hide_code=True)
def _(particles, rate, steps):
    training = {
        "num_steps": steps.value,
        "num_particles": particles.value,
        "learning_rate": rate.value,
    }
    return (training,)


@app.cell(hide_code=True)
def _(build, cached, crescent, depth, family, jax, mo, seed, sweep, training):
    # sweep calls flowlib.fit_variational(key, crescent, build(key, setting), **training).
    _setting = (family.value, depth.value)
    (one,) = cached(sweep)(
        jax.random.key(0),
        crescent,
        build,
        [_setting],
        first_seed=seed.value - 1,
        num_seeds=1,
        **training,
    )[_setting]
    mo.show_code()
    return (one,)


@app.cell(hide_code=True)
def _(depth, family, log_z, mo, one, plots, scores, seed):
    mo.stop(one.fit is None, mo.callout("This fit diverged. Lower the learning rate.", kind="warn"))
    fit, kl = one.fit, one.loss + log_z
    _name = f"{family.value}, K = {depth.value}, seed {seed.value}"
    mo.vstack(
        [
            plots.row(
                [
                    plots.draws(one.draws, family.value, _name, extent=3.5, large=True),
                    plots.losses(
                        {"fit": (family.value, fit.losses + log_z)},
                        "Training",
                        ylabel="KL, in nats",
                    ),
                ]
            ),
            mo.md(
                f"After {len(fit.losses):,} steps with {one.num_params:,} parameters, this flow is **{kl:.2f}** nats from the target. "
                f"It has {(one.draws[:, 0] < 0).mean():.0%} of its draws on the left, so it **{'keeps both modes' if scores.keeps_both_modes(one.draws) else 'has lost a mode'}**: "
                "we ask for at least a quarter on each side."
            ),
        ]
    )
    return (fit,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    Drag the point to see this flow as HMC would. In $x$ the arrow is the target's **score**, $\nabla_x \log \tilde p$. In $z$, with $J = \partial x / \partial z$, the arrows are that score **pulled back**, $J^\top \nabla_x \log \tilde p$; the pull toward where the flow **expands volume**, $\nabla_z \log \lvert\det J\rvert$; and their **sum**, which is $-z$ wherever the fit is perfect. Drag $x$ across the gap between the crescents, and watch $z$.
    """)


@app.cell(hide_code=True)
def _(GradientViewer, crescent, fit):
    viewer = GradientViewer(crescent, fit.flow, remember="crescent")
    viewer


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Every family, over several seeds

    One seed is an anecdote. Each strip below is one architecture, with a picture for each seed and its KL divergence underneath. A cross marks a lost mode.
    """)


@app.cell(hide_code=True)
def _(DEPTHS, choices):
    families = choices.several("families", list(DEPTHS), list(DEPTHS), "Families")
    seeds = choices.menu("seeds", [5, 10, 20], 5, "Seeds")
    choices.row(families, seeds)
    return families, seeds


@app.cell(hide_code=True)
def _(DEPTHS, families, mo):
    mo.stop(not families.value, mo.callout("Choose at least one family.", kind="warn"))
    settings = [(name, k) for name in DEPTHS if name in families.value for k in DEPTHS[name]]
    return (settings,)


@app.cell(hide_code=True)
def _(build, cached, crescent, jax, mo, seeds, settings, sweep, training):
    # sweep calls flowlib.fit_variational for each setting and seed, on every core.
    runs = cached(sweep)(
        jax.random.key(0), crescent, build, settings, num_seeds=seeds.value, **training
    )
    mo.show_code()
    return (runs,)


@app.cell(hide_code=True)
def _(log_z, np, runs, scores):
    kls = {setting: np.array([run.loss + log_z for run in own]) for setting, own in runs.items()}
    kept = {
        setting: np.array([scores.keeps_both_modes(run.draws) for run in own])
        for setting, own in runs.items()
    }
    sizes = {setting: own[0].num_params for setting, own in runs.items()}
    names = {setting: f"{setting[0]}, K = {setting[1]}" for setting in runs}
    by_family = {
        name: [s for s in runs if s[0] == name] for name in dict.fromkeys(s[0] for s in runs)
    }
    return by_family, kept, kls, names, sizes


@app.cell(hide_code=True)
def _(kept, kls, names, plots, runs):
    plots.row(
        plots.strip(
            names[setting],
            [
                plots.thumbnail(
                    run.draws,
                    setting[0],
                    f"{value:.2f}{'' if both else ' ✗'}" if run.fit else "diverged",
                    extent=3.5,
                )
                for run, value, both in zip(own, kls[setting], kept[setting], strict=True)
            ],
        )
        for setting, own in runs.items()
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    The loss curves have one line a seed. A line that levels off near log 2 has often settled on one crescent.
    """)


@app.cell(hide_code=True)
def _(by_family, log_z, names, plots, runs):
    plots.row(
        plots.losses(
            {
                f"K = {s[1]}": (name, [run.fit.losses + log_z for run in runs[s] if run.fit])
                for s in own
            },
            name if len(own) > 1 else names[own[0]],
            ylabel="KL, in nats",
            top=1.5,
        )
        for name, own in by_family.items()
    )


@app.cell(hide_code=True)
def _(kept, kls, mo, names, np, plots, runs, sizes, training):
    _ranked = sorted(runs, key=lambda setting: np.median(kls[setting]))
    mo.vstack(
        [
            plots.table(
                [
                    {
                        "flow": names[setting].replace(" ", "\u00a0"),
                        "parameters": f"{sizes[setting]:,}",
                        "median KL": f"{np.median(kls[setting]):.3f}",
                        "keeps both modes": f"{kept[setting].sum()} of {len(kept[setting])}",
                        "best KL": f"{kls[setting].min():.3f}",
                        "worst KL": f"{kls[setting].max():.3f}",
                    }
                    for setting in runs
                ],
                "{num_steps:,} steps of {num_particles} draws, at a rate of {learning_rate}".format(
                    **training
                ),
            ),
            mo.md(
                f"By median KL the best is **{names[_ranked[0]]}**, at {np.median(kls[_ranked[0]]):.3f}, and the worst is {names[_ranked[-1]]}, at {np.median(kls[_ranked[-1]]):.3f}. "
                f"In all, {sum((~both).sum() for both in kept.values())} of {sum(map(len, kept.values()))} fits lost a mode."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(by_family, kept, kls, mo, np, scores):
    _pairs = [(own[0], own[-1]) for own in by_family.values() if len(own) > 1]
    mo.stop(not _pairs, mo.md("Choose BNAF, IAF or planar to compare depths within a family."))
    _lines = "\n".join(
        f"- **{small[0]}**: {(~kept[small]).sum()} of {len(kept[small])} fits lost a mode at K = {small[1]}, and {(~kept[large]).sum()} at K = {large[1]}. "
        f"The median KL went from {np.median(kls[small]):.2f} to {np.median(kls[large]):.2f}."
        for small, large in _pairs
    )
    _shallow, _deep = (
        np.concatenate([~kept[s] for s in side]) for side in zip(*_pairs, strict=True)
    )
    collapse_p = scores.chance_of_gap(_shallow, _deep)
    if collapse_p > 0.05:
        _verdict = "**These runs do not show that depth changes the risk of collapse.** More seeds would detect a smaller effect."
    else:
        _verdict = f"**In these runs, depth made collapse {'likelier' if _deep.mean() > _shallow.mean() else 'rarer'}.**"
    mo.md(f"""
    ### Does more capacity make collapse likelier?

    {_lines}

    Pooled, {_shallow.sum()} of the {len(_shallow)} shallowest fits collapsed, and {_deep.sum()} of the {len(_deep)} deepest. If depth made no difference, a gap this large would arise with probability {collapse_p:.2f} (Fisher's exact test). {_verdict}
    """)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Build a flow, layer by layer

    Now set the parameters yourself. Each row below is one layer, and the film shows what each in turn does to a square grid and to normal draws. Where the grid opens up, the density falls. `swap` exchanges the coordinates, so that a coupling can act on the other.

    The first two layers are a start on the crescent: a radial layer blows a hole in the middle, and a planar layer pulls left from right. How low can you bring the KL divergence?
    """)


@app.cell(hide_code=True)
def _(choices, mo):
    # Each control stands alone. Of changes to one mo.ui.array that wait behind a long fit, marimo
    # keeps only the last.
    changes, _count = mo.state(0)

    def _changed(_):
        _count(lambda count: count + 1)

    _kinds = ["nothing", "planar", "radial", "coupling", "swap", "scale"]
    _start = [("radial", 1.0), ("planar", 0.8), ("scale", 0.7), ("nothing", 1.0), ("nothing", 1.0)]
    rows = [
        {
            "kind": choices.menu(f"layer{_n}", _kinds, _kind, f"Layer {_n}", _changed),
            "strength": choices.slider(
                f"strength{_n}", [_k / 10 for _k in range(1, 21)], _strength, "strength", _changed
            ),
            "angle": choices.slider(f"angle{_n}", range(0, 180, 15), 0, "angle", _changed),
        }
        for _n, (_kind, _strength) in enumerate(_start, 1)
    ]
    return changes, rows


@app.cell(hide_code=True)
def _(changes, choices, mo, rows):
    changes()
    recipe = [{_name: _control.value for _name, _control in _row.items()} for _row in rows]
    _used = {"nothing": 1, "swap": 1, "planar": 3}  # how many of a row's controls each kind reads
    mo.vstack(
        [choices.row(*[*_row.values()][: _used.get(_row["kind"].value, 2)]) for _row in rows], gap=1
    )
    return (recipe,)


@app.cell(hide_code=True)
def _(built, chosen, crescent, films, jax, layers, mo, scores):
    built_kl = scores.kl_divergence(jax.random.key(100), crescent, built)
    mo.vstack(
        [
            films.layer_by_layer(
                layers, [f"Layer {n}: {row['kind']}" for n, row in chosen.items()]
            ),
            mo.md(
                f"Your flow is **{built_kl.value:.2f}** ± {built_kl.error:.2f} nats from the crescent. "
                "It is a flow like any other: `flowlib.fit_variational(key, crescent, built)` trains it from here, and `flowlib.save(path, built)` keeps it."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(flows, mo, np, recipe):
    def layer(kind, strength, angle):
        direction = np.array([np.cos(np.radians(angle)), np.sin(np.radians(angle))])
        if kind == "planar":  # the only kind that uses the angle
            return flows.Planar(u=strength * direction, w=3 * direction, b=0.0)
        if kind == "radial":
            return flows.Radial(z0=[0.0, 0.0], alpha=0.2, beta=strength)
        if kind == "coupling":  # x₂ moves by strength × tanh(2 x₁)
            model = flows.FlowModel(2, [flows.AdditiveCoupling(flows.Planar, permute=False)])
            # A planar coupling also adds x₁ itself, which a second one takes off again.
            flip = flows.Affine([0.0, 0.0], [-1.0, 1.0])
            shift, shear = (model.compile(params=[u, 2.0, 0.0]) for u in (strength, 0.0))
            return flows.Chain([shift, flip, shear, flip])
        if kind == "swap":
            return flows.Permutation([1, 0])
        return flows.Affine([0.0, 0.0], strength)

    chosen = {n: row for n, row in enumerate(recipe, 1) if row["kind"] != "nothing"}
    layers = [layer(**row) for row in chosen.values()]
    built = flows.Chain(layers or [flows.Affine([0.0, 0.0], 1.0)])
    mo.show_code()
    return built, chosen, layers


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    Next: sample [your own model](?file=your_model.py), with a search for its modes.
    """)


if __name__ == "__main__":
    app.run()
