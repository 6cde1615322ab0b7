import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@pytest.fixture(scope="package")
def notebook_cache(tmp_path_factory):
    """One cache for these tests. A notebook turns JAX's on, which must not outlast them."""
    folder = tmp_path_factory.mktemp("cache")
    names = ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs")
    before = {name: getattr(jax.config, name) for name in names}
    yield folder
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.fixture(scope="package")
def run_notebook(notebook_cache):
    """`run(name, controls, **defs)` gives a notebook's variables, and its text as `page`.

    `controls` sets values of controls, and `defs` any other variables. Setting one variable
    skips its cell, so the cell's others must be set too.
    """

    def run(name, controls=(), **defs):
        defs |= {name: SimpleNamespace(value=value) for name, value in dict(controls).items()}
        app = runpy.run_path(str(NOTEBOOKS / f"{name}.py"))["app"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FLOWLIB_CACHE_DIR", str(notebook_cache))
            outputs, variables = app.run(defs=defs)
        shown = (getattr(out, "markup", None) or getattr(out, "text", "") for out in outputs)
        return SimpleNamespace(**{**variables, "page": "".join(shown)})

    return run
