# /// script
# requires-python = ">=3.11"
#
# [tool.marimo.display]
# theme = "system"
#
# [tool.marimo.opengraph]
# title = "7. Posteriors from simulations"
# description = "No likelihood? Spend a thousand runs of your simulator where they matter, and check that the posterior can be trusted."
# ///

import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium", app_title="Posteriors from simulations")


@app.cell(hide_code=True)
def _():
    import marimo as mo

    return (mo,)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    # Posteriors from simulations

    **You can run your model, but cannot write down its likelihood. What is the posterior?**

    Draw parameters $\theta$ from the prior and simulate data $x$ from each. Among the pairs whose $x$ is your observation, $\theta$ follows the posterior. Almost none are, so a network learns how the distribution of $\theta$ changes with $x$.

    Put your own simulator in the marked cell, or choose an example. The examples do have likelihoods. Training never sees them, and they let us mark the answers. Four are from Lueckmann et al. (2021, arXiv:2101.04653).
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

    lessons.cover("simulation", "Runs, in orange, close in on a posterior of two moons.")
    return (lessons,)


@app.cell(hide_code=True)
def _(lessons):
    from flowlib.widgets import choices

    lessons.start()
    return (choices,)


@app.cell(hide_code=True)
def _():
    import functools

    import jax
    import numpy as np
    import numpyro.distributions as dist

    import flowlib
    from flowlib import plots
    from flowlib.lessons import trying
    from flowlib.plots import calibration, pairs
    from flowlib.simulation import tasks
    from flowlib.simulation.truncation import Prior
    from flowlib.widgets import downloads, exporting, films

    return (
        Prior,
        calibration,
        dist,
        downloads,
        exporting,
        films,
        flowlib,
        functools,
        jax,
        np,
        pairs,
        plots,
        tasks,
        trying,
    )


@app.cell
def _(dist, jax, np):
    # ----------------------------- YOUR SIMULATOR -----------------------------
    # Replace the prior, the simulator and the observation, then press the yellow ▶ at the bottom right.
    # Do not import jax, np or dist: another cell has done so, and marimo allows only one.
    my_prior = dist.Uniform(np.array([0.1, 50.0]), np.array([1.0, 400.0]))

    def my_simulator(key, theta):
        """A population of 10 breeds at the rate θ₁, up to the capacity θ₂, and is counted 12 times."""
        rng = np.random.default_rng(jax.random.key_data(key).tolist())
        rate, capacity = theta.T  # theta has a row for each run
        counts = [np.full(len(theta), 10)]
        for _ in range(12):
            counts.append(rng.poisson(counts[-1] * np.exp(rate * (1 - counts[-1] / capacity))))
        return np.column_stack(counts[1:])

    my_observed = np.array([15, 27, 41, 58, 96, 121, 160, 171, 203, 188, 214, 197])
    return my_observed, my_prior, my_simulator


@app.cell(hide_code=True)
def _(my_observed, my_prior, my_simulator, trying):
    trying.simulator(my_simulator, my_prior, my_observed)


@app.cell(hide_code=True)
def _():
    versions = []  # of your simulator, in this session
    return (versions,)


@app.cell(hide_code=True)
def _(choices, my_observed, my_prior, my_simulator, tasks, versions):
    versions.append((my_prior, my_simulator, my_observed))
    if len(versions) > 1:  # it has been edited, so it is the one to show
        choices.remember("task", "Your simulator")
    del versions[:-1]
    _names = ["Your simulator", *(_task.name for _task in tasks.ALL.values())]
    choice = choices.menu("task", _names, "Your simulator", "Simulator")
    _budgets = {f"{_n:,}": _n for _n in (300, 1000, 3000, 10_000)}
    budget = choices.menu("budget", _budgets, 1000, "num_simulations")
    choices.row(choice, budget)
    return budget, choice


@app.cell(hide_code=True)
def _(
    budget,
    choice,
    exporting,
    jax,
    mo,
    my_observed,
    my_prior,
    my_simulator,
    plots,
    tasks,
    trying,
):
    task = next((_task for _task in tasks.ALL.values() if _task.name == choice.value), None)
    if task is None:
        prior, simulator, observed = my_prior, trying.one_at_a_time(my_simulator), my_observed
        _story = "This is the cell marked YOUR SIMULATOR. "
        if mo.app_meta().mode != "edit" or exporting():
            _story += "To put your own there, run `flowlib copy work`, then `marimo edit work/simulation.py`."
        _shown = mo.vstack([mo.md(_story), plots.source(simulator)])
    else:
        prior, simulator = task.prior, task.simulate
        observed = task.simulations(jax.random.key(0), 1)[1][0]
        _shown = mo.md(f"{task.summary} The observation is one simulation from the prior.")
    setting = f"{task.name if task else 'your simulator'}, {budget.value:,} runs"
    _shown
    return observed, prior, setting, simulator, task


@app.cell(hide_code=True)
def _(Prior, np, prior, task, tasks):
    prior_draws = Prior(prior).sample(np.random.default_rng(1), 4000)
    names = [
        f"θ{_n}".translate(str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉"))
        for _n in range(1, 1 + prior_draws.shape[1])
    ]
    # The parameters that are drawn first. SLCP's four modes lie in its third and fourth.
    pair = [2, 3] if task is tasks.slcp else [0, 1][: len(names)]
    return names, pair, prior_draws


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Rounds that close in

    Most of the prior gives data nothing like the observation, and runs there teach little. So the budget is spent in rounds. Each trains a posterior, and the next draws from the prior only where that posterior leaves room (Deistler et al. 2022, arXiv:2210.04815).
    """)


@app.cell(hide_code=True)
def _(
    budget,
    flowlib,
    functools,
    jax,
    lessons,
    mo,
    observed,
    prior,
    simulator,
):
    fit = flowlib.fit_sequential(
        jax.random.key(2),
        simulator,
        prior,
        observed,
        num_simulations=budget.value,
        callback=functools.partial(lessons.watch, observed=observed),
    )
    mo.show_code()
    return (fit,)


@app.cell(hide_code=True)
def _(fit, mo, plots, setting):
    _failed = f" {fit.num_failed:,} runs failed, and were left out." * bool(fit.num_failed)
    if fit.problems:
        _lines = [plots.text(str(_problem)) for _problem in fit.problems]
        _options = "`num_simulations` has a menu above. Any other option that is named here is an argument of the call, which you can edit in your own copy."
        _verdict = mo.vstack(
            [
                mo.md(f"**Do not trust this posterior** ({setting}).{_failed}"),
                *_lines,
                mo.md(_options),
            ]
        )
    else:
        _verdict = mo.md(f"**No check failed** ({setting}).{_failed}")
    mo.callout(_verdict, kind="warn" if fit.problems else "success")


@app.cell(hide_code=True)
def _(films, fit, names, pair):
    films.rounds(fit, names, pair)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## The posterior
    """)


@app.cell(hide_code=True)
def _(np, task):
    def inside(draws, x, reference):
        """The share of draws in the region that holds the densest 90% of the exact posterior."""
        log_density = task.target(x).log_density
        return float(
            np.mean(np.asarray(log_density(draws)) > np.quantile(log_density(reference), 0.1))
        )

    return (inside,)


@app.cell(hide_code=True)
def _(
    fit,
    inside,
    jax,
    mo,
    names,
    np,
    observed,
    pairs,
    prior_draws,
    setting,
    task,
):
    learned = fit.draws[-1]
    exact = task and task.reference(jax.random.key(3), observed, len(learned))
    _shown = {"Learned posterior": ("flow matching", learned)}
    _words = ""
    if task:
        _shown["Exact posterior"] = "truth", np.asarray(exact)
        _share = inside(learned, observed, exact)
        _words = f"**{_share:.0%}** of the learned draws lie in the region that holds the densest 90% of the exact posterior. A lower share means a blurred or misplaced posterior, which more runs sharpen."
        if _share < 0.5 and not fit.problems:
            _words += " **This one is far from the exact posterior, though no check failed**: the checks ask whether it is honest, and not whether it is sharp. What a blurred posterior spills past a bound of the prior is heaped just inside it."
    mo.vstack(
        [
            pairs.of_draws(_shown, names),
            pairs.table(learned, names, prior_draws, setting),
            mo.md(_words),
        ]
    )


@app.cell(hide_code=True)
def _(downloads, fit, names):
    downloads.posterior(fit, names)


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Check it, with no likelihood

    Some runs are kept out of the last training. Where does each true $\theta$ fall among draws of its own posterior? If the posterior is right, the truth is just one more draw: its rank in each parameter is uniform, and a 90% credible region holds it 90% of the time.
    """)


@app.cell(hide_code=True)
def _(calibration, mo, plots, setting):
    def checked(report):
        pictures = [
            calibration.ranks(report, note="One line for each parameter"),
            calibration.coverage(report, note="Below the band is overconfidence"),
        ]
        words = f"90% regions hold the truth in {report.coverage(0.9):.0%} of {len(report.ranks)} simulations ({setting}). "
        words += " ".join(map(str, report.problems)) or "No curve leaves the grey band."
        return mo.vstack([plots.row(pictures), mo.md(words)])

    return (checked,)


@app.cell(hide_code=True)
def _(checked, fit, mo):
    _limits = "An exact posterior stays inside the bands in 99 runs of 100. Passing shows that a posterior is honest, not that it is sharp: the prior passes too."
    mo.vstack([checked(fit.calibration), mo.md(_limits)])


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Or train once, for any observation

    With many observations, or a cheap simulator, train on the whole prior instead. This section spends the same number of runs again, and 200 more on its check.

    As on [the checkerboard](?file=checkerboard.py), a velocity field carries noise $\theta_0$ to a draw $\theta_1$, but now the field $v(t, \theta, x)$ also sees that draw's data. Training mixes the two, $\theta_t = c_1(t)\,\theta_1 + c_0(t)\,\theta_0$, and is a plain regression (Wildberger et al. 2023, arXiv:2305.17161).

    - **Flow matching** mixes along a straight line, and regresses the line's velocity.
    - **Score matching** mixes as a diffusion does, with $c_1^2 + c_0^2 = 1$. It regresses $\theta_0 / c_0$, whose average is minus the score of $\theta_t$, and the velocity follows from that.
    """)


@app.cell(hide_code=True)
def _(choices, exporting):
    _objectives = {
        "not yet": None,
        "flow matching": "flow_matching",
        "score matching": "score_matching",
    }
    objective = choices.menu(
        "objective", _objectives, "flow_matching" if exporting() else None, "Train by"
    )
    objective
    return (objective,)


@app.cell(hide_code=True)
def _(Prior, budget, jax, mo, np, objective, prior, simulator):
    mo.stop(objective.value is None, mo.md("Choose a way to train, and this section will run."))

    def _simulations(seed, n):
        theta = Prior(prior).sample(np.random.default_rng(seed), n)
        return theta, simulator(jax.random.key(seed), theta.copy())

    theta, x = _simulations(4, budget.value)
    fresh = _simulations(5, 200)
    bounds = Prior(prior).bounds
    return bounds, fresh, theta, x


@app.cell(hide_code=True)
def _(
    bounds,
    flowlib,
    fresh,
    functools,
    jax,
    lessons,
    mo,
    objective,
    observed,
    theta,
    x,
):
    amortised = flowlib.fit_posterior(
        jax.random.key(6),
        theta,
        x,
        objective=objective.value,
        bounds=bounds,
        callback=functools.partial(lessons.watch, observed=observed),
    ).flow
    report = flowlib.calibrate(jax.random.key(7), amortised, *fresh, num_samples=30)
    mo.show_code()
    return amortised, report


@app.cell(hide_code=True)
def _(checked, report):
    checked(report)


@app.cell(hide_code=True)
def _(choices, mo, objective):
    which = choices.slider("observation", range(1, 21), 1, "Observation")
    zoom = choices.menu("view", ["the whole prior", "close up"], "the whole prior", "View")
    _words = (
        "Step through some fresh simulations. A cross marks the true θ. Nothing is trained again."
    )
    objective.value and mo.vstack([mo.md(_words), choices.row(which, zoom)])
    return which, zoom


@app.cell(hide_code=True)
def _(amortised, fresh, jax, mo, np, which):
    other = jax.tree.map(lambda rows: rows[which.value - 1], fresh[1])
    drawn = np.asarray(amortised.sample(jax.random.key(8), 2000, other, tolerance=1e-3))
    mo.show_code()
    return drawn, other


@app.cell(hide_code=True)
def _(
    amortised,
    drawn,
    flowlib,
    fresh,
    inside,
    jax,
    mo,
    names,
    np,
    objective,
    other,
    pair,
    plots,
    prior_draws,
    setting,
    task,
    which,
    zoom,
):
    def _picture(draws, method, title):
        """Draws of the first pair of parameters, in the window that was chosen."""
        shown, around = (
            np.asarray(draws)[:, pair],
            drawn if zoom.value == "close up" else prior_draws,
        )
        low, high = np.quantile(around[:, pair], [0.001, 0.999], axis=0)
        window = np.column_stack([low - (high - low) / 20, high + (high - low) / 20]).ravel()
        truth = fresh[0][which.value - 1][pair]
        if len(pair) == 1:
            heights, edges = np.histogram(shown, 60, window, density=True)
            curve = {title: (method, (edges[1:] + edges[:-1]) / 2, heights)}
            return plots.curves(
                curve, title, f"The truth is {truth[0]:.3g}.", labels=(names[0], "density")
            )
        labels = [names[k] for k in pair]
        return plots.draws(
            shown, method, title, extent=tuple(window), labels=labels, marks=truth, large=True
        )

    _method = objective.value.replace("_", " ")
    _pictures, _words, weighted = [_picture(drawn, _method, _method.capitalize())], "", None
    if task:
        _exact = task.reference(jax.random.key(3), other, len(drawn))
        weighted = flowlib.importance_sample(
            jax.random.key(9), task.target(other), amortised.given(other), len(drawn)
        )
        _corrected = weighted.resample(jax.random.key(10), len(drawn))
        _pictures += [
            _picture(_corrected, _method, "Corrected"),
            _picture(_exact, "truth", "Exact posterior"),
        ]
        _words = (
            f"{inside(drawn, other, _exact):.0%} of the draws lie in the exact 90% region ({setting}, observation {which.value}). "
            "Where there is a likelihood, `flowlib.importance_sample` weights the draws of `amortised.given(x)` to take out the network's error. "
            f"Here {weighted.efficiency:.0%} of them still count, and their mean weight gives a log evidence of {weighted.log_evidence:.2f} ± {weighted.log_evidence_error:.2f}. "
            + "A few draws have much of the weight, so that figure may be off. Raise *num_simulations*."
            * bool(weighted.problems)
        )
    mo.vstack([plots.row(_pictures), mo.md(_words)])


if __name__ == "__main__":
    app.run()
