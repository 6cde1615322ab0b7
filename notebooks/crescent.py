# /// script
# requires-python = ">=3.11"
#
# [tool.marimo.display]
# theme = "system"
#
# [tool.marimo.opengraph]
# title = "5. Which flow keeps both crescents?"
# description = "Write a planar flow and its ELBO by hand, build a flow layer by layer, and compare six families over several seeds."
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

    from flowlib import lessons as page

    page.cover("crescent", "Draws of a flow that has kept both crescents.")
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
    import optax

    import flowlib
    from flowlib import flows, lessons, scores, targets
    from flowlib.fitting.sweep import sweep

    return flowlib, flows, jax, jnp, lessons, np, optax, scores, sweep, targets


@app.cell(hide_code=True)
def _():
    from flowlib import plots
    from flowlib.widgets import GradientViewer, films

    return GradientViewer, films, plots


@app.cell
def _(targets):
    crescent = targets.crescent()
    log_z = float(crescent.log_normalizer)
    return crescent, log_z


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## A planar layer

    The first flow to be used in this way was a stack of **planar** layers, each of which stretches or squeezes space across one line:

    $$f(z) = z + u \tanh(w^\top z + b).$$

    With $a$ for the value of that tanh, the determinant of its Jacobian is

    $$\det \frac{\partial f}{\partial z} = 1 + w^\top u \,(1 - a^2).$$

    The layer can be undone only if $w^\top u > -1$, so we move $u$ along $w$ until that holds.
    """)


@app.cell
def _(jax, jnp):
    def planar(z, layer):
        u, w, b = layer["u"], layer["w"], layer["b"]
        safe_slope = jax.nn.softplus(w @ u + 0.54) - 1  # above −1, and about 0 where wᵀu is
        u = u + (safe_slope - w @ u) * w / (w @ w)
        activation = jnp.tanh(w @ z + b)
        log_det = jnp.log1p(safe_slope * (1 - activation**2))
        return z + u * activation, log_det

    def push(layers, z):
        x, log_dets = jax.lax.scan(planar, z, layers)
        return x, log_dets.sum()

    return (push,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The ELBO

    A draw $x = \Phi(z)$ has the density $\log q(x) = \log N(z) - \log \lvert\det J\rvert$. So we can estimate the **evidence lower bound** from draws of the base, and climb its gradient:

    $$\begin{aligned} \text{ELBO} &= \mathbb{E}_{z} \big[\log \tilde p(x) - \log q(x)\big] \\ &= \log Z - \mathrm{KL}(q \,\Vert\, p). \end{aligned}$$

    Here $\tilde p$ is the density that we can evaluate, and $Z$ is the constant that normalises it.
    """)


@app.cell
def _(crescent, jax, jnp, lessons, np, optax, push):
    def elbo(layers, z):
        x, log_det = jax.vmap(push, (None, 0))(layers, z)
        log_q = jax.scipy.stats.norm.logpdf(z).sum(axis=1) - log_det
        return jnp.mean(crescent.log_density(x) - log_q)

    def train(seed, depth, num_steps):
        rng = np.random.default_rng(seed)
        shapes = {"u": (depth, 2), "w": (depth, 2), "b": (depth,)}
        layers = {name: rng.normal(0, 0.5, shape).astype("f4") for name, shape in shapes.items()}
        optimizer = optax.adam(optax.cosine_decay_schedule(2e-2, num_steps))
        base = rng.standard_normal((4000, 2), np.float32)

        def step(carry, z):
            layers, state = carry
            value, gradient = jax.value_and_grad(lambda layers: -elbo(layers, z))(layers)
            updates, state = optimizer.update(gradient, state)
            return (optax.apply_updates(layers, updates), state), -value

        @jax.jit
        def many_steps(carry, batches):
            carry, values = jax.lax.scan(step, carry, batches)
            return carry, values, jax.vmap(push, (None, 0))(carry[0], base)[0]

        carry, elbos = (layers, jax.jit(optimizer.init)(layers)), []
        for done in range(100, num_steps + 1, 100):
            carry, values, draws = many_steps(carry, rng.standard_normal((100, 64, 2), np.float32))
            elbos.extend(values.tolist())
            lessons.watch(done, draws)  # shows them on this page
        return draws, np.array(elbos)

    return (train,)


@app.cell(hide_code=True)
def _(choices):
    own_depth = choices.menu("own_depth", [1, 2, 4, 8, 16, 32], 16, "Layers")
    own_steps = choices.slider("own_steps", [100, 500, 1000, 2000, 4000, 8000], 2000, "Steps")
    own_seed = choices.menu("own_seed", range(1, 11), 1, "Seed")
    choices.row(own_depth, own_steps, own_seed)
    return own_depth, own_seed, own_steps


@app.cell
def _(own_depth, own_seed, own_steps, train):
    own_draws, own_elbos = train(own_seed.value, depth=own_depth.value, num_steps=own_steps.value)
    return own_draws, own_elbos


@app.cell(hide_code=True)
def _(scores):
    FAR = 2.0  # nats; a perfect fit to one crescent is 0.69 from the target

    def fate(draws, kl):
        """A fit that is far from both crescents has neither kept a mode nor lost one."""
        if not kl < FAR:
            return "has not fitted the target"
        return (
            "keeps both modes"
            if scores.keeps_both_modes(draws)
            else "has lost half of a mode or more"
        )

    return FAR, fate


@app.cell(hide_code=True)
def _(FAR, crescent, fate, log_z, mo, np, own_draws, own_elbos, plots):
    own_kl = float(log_z - own_elbos[-len(own_elbos) // 10 :].mean())
    mo.vstack(
        [
            plots.row(
                [
                    plots.density(crescent, "The double crescent", extent=3.5, large=True),
                    plots.draws(own_draws, "by hand", "Our flow", extent=3.5, large=True),
                    plots.losses(
                        {"fit": ("by hand", log_z - own_elbos)}, "Training", ylabel="KL, in nats"
                    ),
                ]
            ),
            mo.md(
                f"This target's normaliser is known, log Z = {log_z:.4f}, so the ELBO gives the KL divergence itself. A perfect fit scores 0, and a perfect fit to just one crescent scores log 2 = {np.log(2):.2f}. "
                f"Our flow scores **{own_kl:.2f}** over the last tenth of its training, and **{fate(own_draws, own_kl)}**. To keep both, a flow must be within {FAR:g} nats and have a quarter of its draws on each side."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Build a flow, layer by layer

    Now set the parameters yourself. Each row is one layer, and the film shows what each does to a square grid and to normal draws, over the crescent's outline. Where the grid opens up, the density falls. `swap` exchanges the coordinates, so that a coupling can act on the other.

    The first three layers are a start: a radial layer blows a hole in the middle, a planar layer pulls left from right, and the third shrinks it all. How low can you bring the KL divergence?
    """)


@app.cell(hide_code=True)
def _(choices, mo):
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
def _(crescent, films, layers, recipe):
    films.layer_by_layer(
        layers,
        [
            f"Layer {_n}: {_row['kind']}"
            for _n, _row in enumerate(recipe, 1)
            if _row["kind"] != "nothing"
        ],
        behind=crescent,
    )


@app.cell(hide_code=True)
def _(crescent, layers, log_z, mo, np, scores):
    # Layer by layer, so that a new recipe has nothing new to compile.
    _z = np.random.default_rng(0).standard_normal((8192, 2), np.float32)
    _x, _log_q = _z, -0.5 * (_z**2).sum(1) - np.log(2 * np.pi)
    for _layer in layers:
        _x, _log_det = map(np.asarray, _layer.forward_and_log_det(_x))
        _log_q = _log_q - _log_det
    _gaps = _log_q - np.asarray(crescent.log_density(_x)) + log_z
    built_kl = scores.Estimate(float(_gaps.mean()), float(_gaps.std() / np.sqrt(len(_gaps))))
    mo.md(
        f"Your flow is **{built_kl.value:.2f}** ± {built_kl.error:.2f} nats from the crescent. "
        "`flows.Chain(layers)` is a flow like any other, which `flowlib.fit_variational` can train from here. Below, `recipe` holds your rows."
    )


@app.cell
def _(flows, np, recipe):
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

    layers = [layer(**row) for row in recipe if row["kind"] != "nothing"]
    return (layers,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Six families, each in one call

    Each is a stack of $K$ simple layers whose Jacobian determinants are cheap.

    - **Planar** is the flow above.
    - **Radial**, $z + \beta (z - z_0) / (\alpha + \lVert z - z_0 \rVert)$, pushes space away from one point, or pulls it in.
    - **Additive coupling** slides one coordinate by a function of the other, then swaps them. It never changes a volume, so here a last layer scales the axes (Dinh et al. 2014, arXiv:1410.8516).
    - **IAF** shifts *and scales* one coordinate by a neural network of the other (Kingma et al. 2016, arXiv:1606.04934).
    - **Spline** bends one coordinate along a rising curve that the other chooses (Durkan et al. 2019, arXiv:1906.04032).
    - **BNAF** is a neural network that rises in each coordinate (De Cao et al. 2019, arXiv:1904.04676).
    """)


@app.cell
def _(flows):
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

    return (build,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    `flowlib.fit_variational` climbs the same ELBO for any of them. It clips wild gradients, skips a batch that is not finite, and returns a flow that you can invert, save and sample through. The first row of controls also sets the comparison in the next section.
    """)


@app.cell(hide_code=True)
def _(choices):
    steps = choices.slider("steps", [100, 500, 1000, 2000, 4000, 8000], 2000, "Steps")
    particles = choices.menu("particles", [16, 32, 64], 32, "Draws a step")
    rate = choices.menu("rate", [0.002, 0.005, 0.01], 0.01, "Learning rate")
    choices.row(steps, particles, rate)
    return particles, rate, steps


@app.cell(hide_code=True)
def _():
    FAMILIES = ["BNAF", "IAF", "planar", "radial", "coupling", "spline"]
    return (FAMILIES,)


@app.cell(hide_code=True)
def _(FAMILIES, choices):
    family = choices.menu("family", FAMILIES, "BNAF", "Family")
    depth = choices.menu("depth", [1, 2, 4, 8, 16, 32], 2, "Depth K")
    seed = choices.menu("seed", range(1, 11), 1, "Seed")
    choices.row(family, depth, seed)
    return depth, family, seed


@app.cell
def _(lessons, particles, rate, steps):
    training = {
        "num_steps": steps.value,
        "num_particles": particles.value,
        "learning_rate": rate.value,
        "callback": lessons.watch,
    }
    return (training,)


@app.cell
def _(build, crescent, depth, family, flowlib, jax, seed, training):
    key = jax.random.key(seed.value)
    try:
        fit = flowlib.fit_variational(
            key, crescent, build(key, (family.value, depth.value)), **training
        )
    except flowlib.TrainingDiverged:
        fit = None
    return (fit,)


@app.cell(hide_code=True)
def _(crescent, depth, family, fate, fit, jax, log_z, mo, plots, scores, seed):
    mo.stop(fit is None, mo.callout("This fit diverged. Lower the learning rate.", kind="warn"))
    _loss, drawn = scores.negative_elbo(jax.random.key(100), crescent, fit.flow)
    kl = _loss.value + log_z
    _name = f"{family.value}, K = {depth.value}, seed {seed.value}"
    mo.vstack(
        [
            plots.row(
                [
                    plots.draws(drawn, family.value, _name, extent=3.5, large=True),
                    plots.losses(
                        {"fit": (family.value, fit.losses + log_z)},
                        "Training",
                        ylabel="KL, in nats",
                    ),
                ]
            ),
            mo.md(
                f"After {len(fit.losses):,} steps with {fit.flow.num_params:,} parameters, this flow is **{kl:.2f}** nats from the target, with {(drawn[:, 0] < 0).mean():.0%} of its draws on the left. It **{fate(drawn, kl)}**."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    Drag the point to see this flow as HMC would. In $x$ the arrow is the target's **score**, $\nabla_x \log \tilde p$. In $z$, with $J = \partial x / \partial z$, the arrows are that score **pulled back**, $J^\top \nabla_x \log \tilde p$; the pull toward where the flow **expands volume**, $\nabla_z \log \lvert\det J\rvert$; and their **sum**, which is $-z$ wherever the fit is perfect. Drag $x$ across the gap between the crescents, and watch $z$.
    """)


@app.cell(hide_code=True)
def _(GradientViewer, crescent, fit):
    fit and GradientViewer(crescent, fit.flow, remember="crescent")


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Every family, over several seeds

    One seed is an anecdote. `sweep` calls `fit_variational` for each setting and seed, on every core. Each strip below is one architecture, with a picture for each seed and its KL divergence underneath. A cross marks a collapse, in which half of a mode or more is lost, and a question mark a flow that has not fitted.
    """)


@app.cell(hide_code=True)
def _(FAMILIES, choices):
    families = choices.several("families", FAMILIES, FAMILIES, "Families")
    seeds = choices.menu("seeds", [5, 10, 20], 5, "Seeds")
    choices.row(families, seeds)
    return families, seeds


@app.cell
def _(build, crescent, families, jax, seeds, sweep, training):
    depths = {
        "BNAF": [1, 2, 4],
        "IAF": [2, 4, 8],
        "planar": [8, 32],
        "radial": [16],
        "coupling": [4],
        "spline": [2],
    }
    chosen = families.value
    settings = [(name, k) for name in depths if name in chosen for k in depths[name]]
    runs = sweep(jax.random.key(0), crescent, build, settings, num_seeds=seeds.value, **training)
    return (runs,)


@app.cell(hide_code=True)
def _(fate, log_z, mo, np, runs):
    mo.stop(not runs, mo.callout("Choose at least one family.", kind="warn"))
    kls = {_s: np.array([_run.loss + log_z for _run in _own]) for _s, _own in runs.items()}
    fates = {
        _s: [fate(_run.draws, _run.loss + log_z) for _run in _own] for _s, _own in runs.items()
    }
    lost = {_s: np.array(_own) == "has lost half of a mode or more" for _s, _own in fates.items()}
    kept = {_s: np.array(_own) == "keeps both modes" for _s, _own in fates.items()}
    names = {_s: f"{_s[0]}, K = {_s[1]}" for _s in runs}
    by_family = {_name: [_s for _s in runs if _s[0] == _name] for _name, _ in runs}
    return by_family, kept, kls, lost, names


@app.cell(hide_code=True)
def _(kept, kls, lost, names, plots, runs):
    plots.row(
        plots.strip(
            names[_s],
            [
                plots.thumbnail(
                    _run.draws,
                    _s[0],
                    f"{_kl:.2f}{'' if _kept else ' ✗' if _lost else ' ?'}"
                    if _run.fit
                    else "diverged",
                    extent=3.5,
                )
                for _run, _kl, _kept, _lost in zip(_own, kls[_s], kept[_s], lost[_s], strict=True)
            ],
            width=380,
        )
        for _s, _own in runs.items()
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
                f"K = {_s[1]}": (_name, [_run.fit.losses + log_z for _run in runs[_s] if _run.fit])
                for _s in _own
            },
            _name if len(_own) > 1 else names[_own[0]],
            ylabel="KL, in nats",
        )
        for _name, _own in by_family.items()
    )


@app.cell(hide_code=True)
def _(kept, kls, lost, mo, names, np, particles, plots, rate, runs, steps):
    _ranked = sorted(runs, key=lambda setting: np.median(kls[setting]))
    _total, _lost, _kept = (
        sum(map(len, kls.values())),
        *(sum(map(sum, _own.values())) for _own in (lost, kept)),
    )
    _ranking = (
        f"By median KL the best is **{names[_ranked[0]]}**, at {np.median(kls[_ranked[0]]):.3f}, and the worst is {names[_ranked[-1]]}, at {np.median(kls[_ranked[-1]]):.3f}. "
        if len(runs) > 1
        else ""
    )
    mo.vstack(
        [
            plots.table(
                [
                    {
                        "flow": names[_s].replace(" ", "\u00a0"),
                        "parameters": f"{runs[_s][0].num_params:,}",
                        "median KL": f"{np.median(kls[_s]):.3f}",
                        "keeps both modes": f"{kept[_s].sum()} of {len(kept[_s])}",
                        "best KL": f"{kls[_s].min():.3f}",
                        "worst KL": f"{kls[_s].max():.3f}",
                    }
                    for _s in runs
                ],
                f"{steps.value:,} steps of {particles.value} draws, at a rate of {rate.value}",
            ),
            mo.md(
                f"{_ranking}In all, {_lost} of {_total} fits collapsed, and {_total - _lost - _kept} did not fit."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(by_family, kept, kls, lost, mo, np, scores):
    _pairs = [(_own[0], _own[-1]) for _own in by_family.values() if len(_own) > 1]
    mo.stop(not _pairs, mo.md("Choose BNAF, IAF or planar to compare depths within a family."))
    _lines = "\n".join(
        f"- **{_small[0]}**: {lost[_small].sum()} of {len(lost[_small])} fits collapsed at K = {_small[1]}, and {lost[_large].sum()} at K = {_large[1]}. "
        f"The median KL went from {np.median(kls[_small]):.2f} to {np.median(kls[_large]):.2f}."
        for _small, _large in _pairs
    )
    _shallow, _deep = (
        np.concatenate([lost[_s][lost[_s] | kept[_s]] for _s in _side])
        for _side in zip(*_pairs, strict=True)
    )
    mo.stop(
        not (len(_shallow) and len(_deep)), mo.md("Too few flows fitted to compare. Raise *Steps*.")
    )
    collapse_p = scores.chance_of_gap(_shallow, _deep)
    if collapse_p > 0.05:
        _verdict = "**These runs do not show that depth changes the risk of collapse.** More seeds would detect a smaller effect."
    else:
        _verdict = f"**In these runs, depth made collapse {'likelier' if _deep.mean() > _shallow.mean() else 'rarer'}.**"
    mo.md(
        f"### Does more capacity make collapse likelier?\n\n{_lines}\n\n"
        f"Pooled, and leaving out any that did not fit, {_shallow.sum()} of the {len(_shallow)} shallowest collapsed, and {_deep.sum()} of the {len(_deep)} deepest. If depth made no difference, a gap this large would arise with probability {collapse_p:.2f} (Fisher's exact test). {_verdict}"
    )


@app.cell(hide_code=True)
def _(lessons, mo):
    mo.vstack(
        [
            lessons.script_button("crescent_script.py"),
            mo.md(
                "Next: sample [your own model](?file=your_model.py), with a search for its modes."
            ),
        ]
    )


if __name__ == "__main__":
    app.run()
