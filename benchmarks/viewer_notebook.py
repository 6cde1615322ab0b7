"""The page that `benchmarks.viewer` drives: a viewer, and a widget that only echoes."""

import marimo

app = marimo.App(width="medium")


@app.cell
def _():
    import os
    from pathlib import Path

    import flowlib
    from benchmarks.viewer import ROWS, Echo
    from flowlib.widgets import GradientViewer

    _saved = Path(os.environ["FLOWLIB_BENCHMARK_FLOW"])
    GradientViewer(ROWS[_saved.stem][0](), flowlib.load(_saved))
    return (Echo,)


@app.cell
def _(Echo):
    Echo()
    return
