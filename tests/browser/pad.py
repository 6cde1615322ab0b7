import marimo

app = marimo.App()


@app.cell
def _():
    import marimo as mo

    from flowlib.widgets import Sketch

    pad = mo.ui.anywidget(Sketch())
    mo.output.replace(pad)
    return mo, pad


@app.cell
def _(mo, pad):
    _blocks = pad.ink.reshape(4, 32, 4, 32).mean((1, 3)).round(3)
    mo.Html(f"<output>{_blocks.tolist()}</output>")
    return
