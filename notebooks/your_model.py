# /// script
# requires-python = ">=3.11"
#
# [tool.marimo.display]
# theme = "system"
#
# [tool.marimo.opengraph]
# title = "6. Sample your own model"
# description = "Plain NUTS beside flowlib.infer, on models with several modes or a funnel, or on a model that you write."
# ///

import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium", app_title="Sample your own model")


@app.cell(hide_code=True)
def _():
    import marimo as mo

    return (mo,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    # Sample your own model

    **NUTS has returned its draws. Are they the whole posterior?**

    NUTS explores from wherever its chains begin. It cannot cross the empty space between two modes, and it cannot enter the neck of a funnel. `flowlib.infer` gets the same model and no hints. It searches for modes, fits a flow to what it finds, and uses that flow to jump between them. It also estimates the evidence, and tells you when it should not be trusted.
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

    from flowlib import lessons

    lessons.cover("your_model", "Twelve modes of unequal weights, as infer draws them.")
    return (lessons,)


@app.cell(hide_code=True)
def _(lessons):
    from flowlib.widgets import choices

    lessons.start()
    return (choices,)


@app.cell(hide_code=True)
def _():
    import jax
    import jax.numpy as jnp
    import numpy as np
    import numpyro
    import numpyro.distributions as dist

    import flowlib
    from flowlib import plots
    from flowlib.lessons import trying
    from flowlib.plots import pairs
    from flowlib.targets.models import EXAMPLES
    from flowlib.widgets import GradientViewer, downloads, exporting, films

    return (
        EXAMPLES,
        GradientViewer,
        dist,
        downloads,
        exporting,
        films,
        flowlib,
        jax,
        jnp,
        np,
        numpyro,
        pairs,
        plots,
        trying,
    )


@app.cell
def _(dist, jnp, np, numpyro):
    # ------------------------------- YOUR MODEL -------------------------------
    # Replace the model and its arguments, then press the yellow ▶ at the bottom right of the page.
    # Do not import jax, jnp, np, numpyro or dist: another cell has done so, and marimo allows only one.
    def my_model(day, y):
        """A star is measured at nearly the same hour each night, so its frequency has aliases."""
        frequency = numpyro.sample("frequency", dist.Uniform(0, 2.5))
        phase = numpyro.sample("phase", dist.Uniform(-jnp.pi, jnp.pi))
        noise = numpyro.sample("noise", dist.HalfNormal(1))
        wave = jnp.sin(2 * jnp.pi * frequency * day + phase)
        with numpyro.plate("night", len(day)):
            numpyro.sample("brightness", dist.Normal(wave, noise), obs=y)

    _rng = np.random.default_rng(0)
    _day = np.arange(24) + _rng.normal(0, 0.015, 24)
    my_args = (_day, np.sin(2 * np.pi * 0.2 * _day + 0.5) + _rng.normal(0, 0.4, 24))
    return my_args, my_model


@app.cell(hide_code=True)
def _(my_args, my_model, trying):
    trying.model(my_model, my_args)


@app.cell(hide_code=True)
def _():
    versions = []  # of your model, in this session
    return (versions,)


@app.cell(hide_code=True)
def _(EXAMPLES, choices, my_args, my_model, versions):
    versions.append((my_model, my_args))
    if len(versions) > 1:  # it has been edited, so it is the one to show
        choices.remember("model", "Your model")
    del versions[:-1]
    choice = choices.menu("model", ["Your model", *EXAMPLES], "Your model", "Model")
    seed = choices.menu("seed", range(10), 0, "Seed")
    choices.row(choice, seed)
    return choice, seed


@app.cell(hide_code=True)
def _(EXAMPLES, choice, exporting, mo, my_args, my_model, plots, seed):
    _story = "This is the cell marked YOUR MODEL. "
    if mo.app_meta().mode != "edit" or exporting():
        _story += (
            "To put your own there, run `flowlib copy work`, then `marimo edit work/your_model.py`."
        )
    model, model_args, _story = EXAMPLES.get(choice.value, (my_model, my_args, _story))
    setting = f"{choice.value}, seed {seed.value}"
    mo.vstack([mo.md(_story), plots.source(model)])
    return model, model_args, setting


@app.cell(hide_code=True)
def _(flowlib, mo, model, model_args):
    target = flowlib.Target.from_numpyro(model, model_args)
    mo.show_code()
    return (target,)


@app.cell(hide_code=True)
def _(pairs, target):
    pairs.data(target)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Two samplers

    Each runs four chains. In a script the second call can take the model itself, as in `flowlib.infer(key, model, model_args)`.
    """)


@app.cell(hide_code=True)
def _(choices):
    length = choices.menu("length", [1000, 4000, 16_000], 1000, "num_samples")
    acceptance = choices.menu("acceptance", [0.8, 0.95, 0.99], 0.8, "target_accept_prob")
    choices.row(length, acceptance)
    return acceptance, length


@app.cell(hide_code=True)
def _(acceptance, flowlib, jax, length, mo, seed, target):
    plain = flowlib.nuts(
        jax.random.key(seed.value),
        target,
        num_samples=length.value,
        target_accept_prob=acceptance.value,
    )
    mo.show_code()
    return (plain,)


@app.cell(hide_code=True)
def _(acceptance, flowlib, jax, length, mo, seed, target):
    result = flowlib.infer(
        jax.random.key(seed.value),
        target,
        num_samples=length.value,
        target_accept_prob=acceptance.value,
    )
    mo.show_code()
    return (result,)


@app.cell(hide_code=True)
def _(mo, plain, plots, result, setting):
    results = {"NUTS": plain, "infer": result}

    def _verdict(method, found, praise):
        if not found.problems:
            return mo.callout(
                mo.md(f"**{method}: no check failed** ({setting}). {praise}"),
                kind="success" if method == "infer" else "neutral",
            )
        _lines = [plots.text(str(_problem)) for _problem in found.problems]
        _heading = mo.md(f"**{method}: do not trust these draws** ({setting}).")
        return mo.callout(mo.vstack([_heading, *_lines]), kind="warn")

    mo.vstack(
        [
            _verdict(
                "NUTS",
                plain,
                "But it did not search for modes, and its checks cannot see one that no chain met.",
            ),
            _verdict(
                "infer", result, "Its chains agree with each other, and with its search for modes."
            ),
            mo.md(
                "`num_samples` and `target_accept_prob` have menus above. Any other option that is named here is an argument of the call, which you can edit in your own copy."
                if plain.problems or result.problems
                else ""
            ),
        ]
    )
    return (results,)


@app.cell(hide_code=True)
def _(choices, mo, pairs, result):
    _names = pairs.entry_names(result)
    shown = choices.several("entries", _names, _names[:3], "Entries", most=4)
    mo.vstack(
        [mo.md("## The draws\n\nBoth plots are in the model's own units, on the same axes."), shown]
    )
    return (shown,)


@app.cell(hide_code=True)
def _(mo, pairs, results, shown):
    mo.stop(not shown.value, mo.md("Choose one to four entries."))
    pairs.pairs(results, shown.value[:4])


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Watch `infer` work

    This is the run above, from `result.stages`. An optimiser looks for modes, and tempering moves particles from the prior to the posterior. A flow is fitted to what they found, and the chains then jump by its proposals. A Metropolis test on each jump keeps the draws exact.
    """)


@app.cell(hide_code=True)
def _(films, plain, result, shown):
    films.inference(result, plain, shown.value)


@app.cell(hide_code=True)
def _(mo, np, pairs, plain, plots, result, results, setting):
    mode_table = pairs.modes(results, setting)
    _copies = (
        f" Swapping labels or signs gives each mode {result.copies:,} equal copies, which count as one here."
        * (result.copies > 1)
    )
    if mode_table is None:
        _names = pairs.entry_names(result)
        _theirs, _ours = (
            np.concatenate(pairs.columns(_own.samples, _names, result)) for _own in (plain, result)
        )
        _low = np.quantile(_ours, 0.05, axis=0)
        _shares = (_theirs < _low).mean(0)
        _worst = int(np.abs(_shares - 0.05).argmax())
        _shown = [
            plots.text(
                f"infer found one mode.{_copies} In the lower tails, the samplers differ most on {_names[_worst]}: "
                f"5% of infer's draws lie below {_low[_worst]:.3g}, and {_shares[_worst]:.1%} of NUTS's do."
            )
        ]
    else:
        _shown = [
            mo.md(
                f"`infer` found **{len(result.modes)} modes**.{_copies} Its share of draws in each estimates that mode's posterior probability. For NUTS the share mostly counts where its four chains happened to settle."
            ),
            mode_table,
            mo.accordion(
                {
                    f"Mode {_n}: {_mode.share}": mo.Html(_mode.summary().markup)
                    for _n, _mode in enumerate(result.modes[:8])
                }
            ),
        ]
    mo.vstack([mo.md("## The modes"), *_shown])


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Evidence and cost

    The evidence is the probability of the data under the model, for comparing it with another. It needs a proper prior. The gradients include each sampler's warm-up, and `infer`'s search.
    """)


@app.cell(hide_code=True)
def _(pairs, results, setting):
    pairs.costs(results, setting)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The result

    `result.samples` holds each site's draws. From here, `result.to_arviz()` opens ArviZ's plots and model comparison, `result.predict(key, new_args)` simulates new data, and `result.extend(key, 5000)` adds draws with no new fit. `result.plot()` is a corner plot for a paper.
    """)


@app.cell(hide_code=True)
def _(choices):
    most = choices.menu("rows", {"12": 12, "100": 100, "all": None}, 12, "Entries of each site")
    most
    return (most,)


@app.cell(hide_code=True)
def _(most, result):
    result.summary(max_entries=most.value)


@app.cell(hide_code=True)
def _(downloads, result):
    downloads.buttons(result)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## What the flow does

    The flow maps a standard normal $z$ to the posterior $x$. Here $x$ is in the coordinates that `infer` works in, where a positive site is a logarithm and a bounded one a logit. Drag the point in either panel, and pick any two coordinates. The orange arrow is the pull of the posterior, the purple one is the pull of the flow's change of volume, and the third is their sum. Where the flow fits, that sum points at the origin of $z$, however awkward the posterior is there.
    """)


@app.cell(hide_code=True)
def _(GradientViewer, result):
    GradientViewer(result.target, result.flow, result=result, remember="posterior")


if __name__ == "__main__":
    app.run()
