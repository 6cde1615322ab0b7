import marimo

app = marimo.App()


@app.cell(hide_code=True)
def _():
    import marimo as mo

    from flowlib import lessons
    from flowlib.widgets import choices

    lessons.start(show_code=True)
    return choices, lessons, mo


@app.cell(hide_code=True)
def _(choices):
    length = choices.menu("length", [1, 2, 9000, 9001, -1], 1, "Length")
    other = choices.slider("other", [0.5, 1.0, 2.0], 0.5, "Other")
    choices.row(length, other)
    return length, other


@app.cell
def _():
    import os
    import time
    from pathlib import Path

    import numpy as np

    from flowlib import flows, targets
    from flowlib.widgets import GradientViewer

    return GradientViewer, Path, flows, np, os, targets, time


@app.cell
def _(Path, length, lessons, np, os, time):
    # A stand-in for a fit, which leaves a mark on disk at each step.
    done = np.zeros(length.value).size
    _name = f"{length.value}-{time.time_ns()}"
    for _step in range(length.value):
        Path(os.environ["MARKS"], _name).write_text(str(time.time()))
        lessons.watch(_step, np.random.default_rng(_step).normal(size=(50, 2)))
        time.sleep(0.05)
    return (done,)


@app.cell(hide_code=True)
def _(done, mo, other):
    mo.md(f"Took {done} steps at {other.value}.")
    return


@app.cell(hide_code=True)
def _(mo, other):
    mo.md(f"The other is {other.value}.")
    return


@app.cell(hide_code=True)
def _(GradientViewer, done, flows, targets):
    GradientViewer(targets.crescent(), flows.Affine([0.0, 0.0], 1.0 + done), remember="own")
    return


if __name__ == "__main__":
    app.run()
