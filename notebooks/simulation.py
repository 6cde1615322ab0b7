# /// script
# requires-python = ">=3.11"
#
# [tool.marimo.display]
# theme = "system"
#
# [tool.marimo.opengraph]
# title = "5. Posteriors from simulations"
# description = "No likelihood? Train once on simulations, get the posterior of any observation, and check that it can be trusted."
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

    Draw parameters $\theta$ from the prior and simulate data $x$ from each. Among the pairs whose $x$ is your observation, $\theta$ follows the posterior. Almost none are, so a network learns how the distribution of $\theta$ changes with $x$. After one training it answers for any observation.

    These four tasks (Lueckmann et al. 2021, arXiv:2101.04653) do have likelihoods. Training never sees them, and they let us mark the answers.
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

    import flowlib
    from flowlib import cache, plots
    from flowlib.cache import cached
    from flowlib.plots import calibration
    from flowlib.simulation import tasks

    cache.keep_compilations()
    plots.NOTEBOOK_STYLE
    return cache, cached, calibration, flowlib, jax, np, plots, tasks


@app.cell(hide_code=True)
def _():
    sizes = {"training": {}, "draws": 2000, "weighted": 4000, "checks": 200, "ranked": 50}
    return (sizes,)


@app.cell(hide_code=True)
def _(mo, tasks):
    opening = {"task": "two_moons", "budget": 3000}  # until the reader trains another
    _choices = mo.ui.batch(
        mo.md("{task} &nbsp; {budget}"),
        {
            "task": mo.ui.dropdown(
                {task.name: name for name, task in tasks.ALL.items()},
                value=tasks.ALL[opening["task"]].name,
                allow_select_none=False,
                label="Task",
            ),
            "budget": mo.ui.dropdown(
                {f"{n:,}": n for n in (300, 1000, 3000, 10_000, 30_000, 100_000)},
                value=f"{opening['budget']:,}",
                allow_select_none=False,
                label="Simulations",
            ),
        },
    )
    form = _choices.form(submit_button_label="Train")
    form
    return form, opening


@app.cell(hide_code=True)
def _(form, opening, tasks):
    task = tasks.ALL[(form.value or opening)["task"]]
    budget = (form.value or opening)["budget"]
    # The two parameters that are drawn and moved. SLCP's four modes lie in its third and fourth.
    pair = [2, 3] if task is tasks.slcp else [0, 1]
    labels = tuple(f"θ{'₁₂₃₄'[index]}" for index in pair)
    reach = task.bounds[1] if task.bounds else 1.0
    return budget, labels, pair, reach, task


@app.cell(hide_code=True)
def _(budget, jax, mo, task):
    theta, x = task.simulations(jax.random.key(0), budget)
    mo.show_code()
    return theta, x


@app.cell(hide_code=True)
def _(labels, mo, np, pair, plots, reach, task, theta, x):
    _low, _high = np.quantile(x[:, :2], [0.005, 0.995], axis=0) * 1.15
    mo.vstack(
        [
            plots.row(
                [
                    plots.draws(
                        theta[:, pair], "truth", "θ from the prior", extent=reach, labels=labels
                    ),
                    plots.draws(
                        x[:, :2],
                        "truth",
                        "x from the simulator",
                        extent=(_low[0], _high[0], _low[1], _high[1]),
                    ),
                ],
                least=140,
            ),
            mo.md(
                f"{task.summary} Training sees only these {len(x):,} pairs, "
                f"with {task.dim} numbers in each θ and {task.data_dim} in each x."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Train, by two objectives

    As on [the checkerboard](?file=checkerboard.py), a velocity field carries noise $\theta_0$ to a draw $\theta_1$, but now the field $v(t, \theta, x)$ also sees that draw's data. Training mixes the two, $\theta_t = c_1(t)\,\theta_1 + c_0(t)\,\theta_0$, and is a plain regression (Wildberger et al. 2023, arXiv:2305.17161).

    - **Flow matching** mixes along a straight line, and regresses the line's velocity.
    - **Score matching** mixes as a diffusion does, with $c_1^2 + c_0^2 = 1$. It regresses $\theta_0 / c_0$, whose average is minus the score of $\theta_t$, and the velocity follows from that.
    """)


@app.cell(hide_code=True)
def _(cache, flowlib, jax, mo, sizes, task, theta, x):
    fits, seconds = {}, {}
    for _name in ("flow matching", "score matching"):
        fits[_name], seconds[_name] = cache.timed(flowlib.fit_posterior)(
            jax.random.key(1),
            theta,
            x,
            objective=_name.replace(" ", "_"),
            bounds=task.bounds,
            **sizes["training"],
        )
    mo.show_code()
    return fits, seconds


@app.cell(hide_code=True)
def _(fits, mo, plots, seconds):
    mo.vstack(
        [
            plots.row(
                plots.training(
                    fit,
                    name,
                    name.capitalize(),
                    f"{len(fit.losses):,} steps in {seconds[name]:.0f} s",
                )
                for name, fit in fits.items()
            ),
            mo.md(
                "The two losses have different scales, and neither can reach zero. A held-out loss "
                "that turns upward means that the network has begun to memorise, so the weights "
                "that scored best there are kept."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Move the observation

    The sliders set the true parameters, marked by a cross, and one observation is simulated from them. Nothing is trained again.
    """)


@app.cell(hide_code=True)
def _(labels, mo, reach):
    _steps = [round(step * reach / 20, 3) for step in range(-18, 19)]
    sliders = mo.ui.array(
        [
            mo.ui.slider(
                steps=_steps, value=start, label=f"True {label}", show_value=True, debounce=True
            )
            for label, start in zip(labels, (_steps[28], _steps[23]), strict=True)
        ]
    )
    zoom = mo.ui.switch(label="Zoom in")
    mo.hstack([*sliders, zoom], justify="start", wrap=True, gap=1.5)
    return sliders, zoom


@app.cell(hide_code=True)
def _(jax, np, pair, reach, sizes, sliders, task):
    truth = np.full(task.dim, 0.2 * reach)
    truth[pair] = sliders.value
    observed = task.simulate(jax.random.key(2), truth)
    target = task.target(observed)
    exact = task.reference(jax.random.key(3), observed, sizes["draws"])
    return exact, observed, target, truth


@app.cell(hide_code=True)
def _(fits, jax, mo, observed, sizes):
    learned = {
        name: fit.flow.sample(jax.random.key(4), sizes["draws"], observed)
        for name, fit in fits.items()
    }
    mo.show_code()
    return (learned,)


@app.cell(hide_code=True)
def _(exact, labels, np, pair, plots, reach, target, truth, zoom):
    _low, _high = exact[:, pair].min(0), exact[:, pair].max(0)
    _middle, _half = (_low + _high) / 2, 0.6 * (_high - _low).max()
    _window = tuple(centre + side * _half for centre in _middle for side in (-1, 1))
    _level = np.quantile(target.log_density(exact), 0.1)

    def inside(draws):
        """The share of draws in the region that holds the densest 90% of the exact posterior."""
        return np.mean(np.asarray(target.log_density(draws)) > _level)

    def picture(draws, method, title):
        return plots.draws(
            np.asarray(draws)[:, pair], method, title, f"{inside(draws):.0%} in the exact 90% region",
            extent=_window if zoom.value else reach, labels=labels, marks=truth[pair],
        )  # fmt: skip

    return inside, picture


@app.cell(hide_code=True)
def _(exact, inside, learned, mo, picture, plots):
    mo.vstack(
        [
            plots.row(
                [
                    picture(exact, "truth", "Exact posterior"),
                    *(picture(draws, name, name.capitalize()) for name, draws in learned.items()),
                ],
                least=140,
            ),
            mo.md(
                f"Flow matching puts {inside(learned['flow matching']):.0%} of its draws in the region that "
                f"holds the densest 90% of the exact posterior, and score matching {inside(learned['score matching']):.0%}. "
                "A lower share means a blurred or misplaced posterior, which more simulations sharpen."
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Correct it, where there is a likelihood

    `given(x)` is an ordinary flow with an exact density $q$. Weighting its draws by prior × likelihood / $q$ takes out the network's error, and the mean weight estimates the evidence $p(x)$. The **efficiency** is the share of the draws that still count. It is 100% for a perfect fit.
    """)


@app.cell(hide_code=True)
def _(fits, flowlib, jax, mo, observed, sizes, target):
    weighted = {
        name: flowlib.importance_sample(
            jax.random.key(seed), target, fit.flow.given(observed), sizes["weighted"]
        )
        for seed, (name, fit) in enumerate(fits.items(), start=10)
    }
    mo.show_code()
    return (weighted,)


@app.cell(hide_code=True)
def _(exact, jax, mo, picture, plots, weighted):
    _pictures = [
        picture(
            draws.resample(jax.random.key(6), len(exact)), name, f"{name.capitalize()}, corrected"
        )
        for name, draws in weighted.items()
    ]
    _rows = [
        {
            "objective": name,
            "efficiency": f"{draws.efficiency:.0%}",
            "log evidence": f"{draws.log_evidence:.3f} ± {draws.log_evidence_error:.3f}",
        }
        for name, draws in weighted.items()
    ]
    _first, _second = weighted.values()
    _error = (_first.log_evidence_error**2 + _second.log_evidence_error**2) ** 0.5
    _gap = abs(_first.log_evidence - _second.log_evidence) / _error
    _doubts = [
        f"**{name.capitalize()}:** {problem}"
        for name, draws in weighted.items()
        for problem in draws.problems
    ]
    mo.vstack(
        [
            plots.row([picture(exact, "truth", "Exact posterior"), *_pictures], least=140),
            plots.table(_rows),
            mo.md(
                "\n\n".join(
                    [
                        f"Both estimate one evidence, and they differ by {_gap:.1f} standard errors.",
                        *_doubts,
                    ]
                )
            ),
        ]
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md(r"""
    ## Check it, where there is none

    Simulate fresh pairs, and see where each true $\theta$ falls among draws of its own posterior. If the posterior is right, the truth is just one more draw: its rank in each parameter is uniform, and a 90% credible region holds it 90% of the time.
    """)


@app.cell(hide_code=True)
def _(cached, fits, flowlib, jax, mo, sizes, task):
    _theta, _x = task.simulations(jax.random.key(7), sizes["checks"])
    reports = {
        name: cached(flowlib.calibrate)(
            jax.random.key(8), fit.flow, _theta, _x, num_samples=sizes["ranked"]
        )
        for name, fit in fits.items()
    }
    mo.show_code()
    return (reports,)


@app.cell(hide_code=True)
def _(calibration, mo, plots, reports):
    _verdicts = [
        f"- **{name.capitalize()}:** 90% regions hold the truth in {report.coverage(0.9):.0%} of "
        f"{len(report.ranks)} simulations. {' '.join(map(str, report.problems)) or 'No curve leaves the band.'}"
        for name, report in reports.items()
    ]
    mo.vstack(
        [
            plots.row(
                [
                    calibration.ranks(reports, note="One line for each parameter"),
                    calibration.coverage(reports, note="Below the band is overconfidence"),
                ]
            ),
            mo.md("An exact posterior stays inside the grey bands in 99 runs of 100."),
            mo.md("\n".join(_verdicts)),
            mo.md(
                "Passing shows that a posterior is honest, not that it is sharp: the prior passes "
                "too. The checks also speak only for data like the simulations. An observation far "
                "from those raises the warning `UnfamiliarObservation`."
            ),
        ]
    )


if __name__ == "__main__":
    app.run()
