import runpy
from pathlib import Path
from types import SimpleNamespace

import marimo as mo
import pytest
from marimo._ast.app import InternalApp

from flowlib.lessons.kernel import script_of

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@pytest.fixture(scope="package")
def run_notebook():
    """`run(name, controls, **defs)` gives a notebook's variables, and its text as `page`.

    `controls` sets values of controls, and `defs` any other variables. Setting one variable
    skips its cell, so the cell's others must be set too. `as_script()` runs the visible cells
    again, as the plain script that a reader can download, and gives that script's variables.
    """

    def run(name, controls=(), **defs):
        defs |= {name: SimpleNamespace(value=value) for name, value in dict(controls).items()}
        app = runpy.run_path(str(NOTEBOOKS / f"{name}.py"))["app"]
        outputs, variables = app.run(defs=defs)
        shown = (getattr(out, "markup", None) or getattr(out, "text", "") for out in outputs)

        def as_script():
            kinds = mo.ui.dropdown, mo.ui.slider, mo.ui.multiselect, SimpleNamespace
            values = {name: own.value for name, own in variables.items() if isinstance(own, kinds)}
            code, names = script_of(InternalApp(app).graph, variables, values), {}
            assert "mo." not in code and ".value" not in code.replace(".values(", "").replace(
                ".value_", ""
            )
            exec(compile(code, f"{name}_script.py", "exec"), names)
            return SimpleNamespace(**names)

        return SimpleNamespace(**{**variables, "page": "".join(shown), "as_script": as_script})

    return run
