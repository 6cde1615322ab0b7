# /// script
# [tool.marimo.opengraph]
# title = "Viewers <img src=x onerror=alert(1)>"
# description = "For the browser tests."
# ///
import marimo

app = marimo.App(width="medium")


@app.cell
def _():
    import marimo as mo

    from flowlib import targets
    from flowlib.widgets import GradientViewer
    from tests.widgets import cases

    return GradientViewer, cases, mo, targets


@app.cell
def _(mo):
    sharpness = mo.ui.dropdown(["2", "5", "10", "20"], value="20", label="sharpness")
    mo.vstack([mo.md(r"$\nabla_z \log p$, and [this page](?file=viewers.py)"), sharpness])
    return (sharpness,)


@app.cell
def _(GradientViewer, cases, mo, sharpness, targets):
    board = mo.ui.anywidget(
        GradientViewer(targets.checkerboard(float(sharpness.value)), cases.TORN)
    )
    mo.output.replace(board)
    return (board,)


@app.cell
def _(board, mo):
    def _move(_):
        board.point = [-1.0, 0.5]

    move = mo.ui.button(label="Move the point", on_click=_move)
    mo.vstack([mo.md(f"Python has {board.point[0]:.4f} {board.point[1]:.4f}"), move])
    return


@app.cell
def _(GradientViewer, cases, mo):
    mo.stop("brief" in mo.query_params())
    _target = cases.model()
    _viewers = [
        GradientViewer(_target, cases.SHUFFLED, result=cases.result(_target)),
        GradientViewer(cases.half_line(), cases.OneWay(0.0, 1.0)),
    ]
    mo.vstack(_viewers)
    return


@app.cell
def _(GradientViewer, cases, mo, targets):
    mo.stop("brief" in mo.query_params())
    GradientViewer(targets.checkerboard(20.0), cases.TURNING)
    return
