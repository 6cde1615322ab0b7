"""The shape of the code: which way imports point, and what importing costs."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
# A module may import from its own layer and from those above it in this list.
CORE = [
    ["runtime"],
    ["flows"],
    ["storage"],
    ["targets"],
    ["results"],
    ["sampling", "scores"],
    ["fitting"],
]
LAYERS = [
    *CORE,
    ["models"],
    ["inference", "simulation", "trials"],
    ["saving", "cache", "plots", "widgets"],
    ["export", "lessons"],
    ["app", "__main__", "__init__"],
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
SOURCES = sorted([*ROOT.glob("flowlib/**/*.py"), *ROOT.glob("widgets/*.py")])


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way_but_for_the_door_to_models():
    wrong = []
    for path in SOURCES:
        parts = path.relative_to(ROOT).with_suffix("").parts
        own = LEVEL[parts[parts[0] == "flowlib"]]
        ours = [name for name in imported(path) if name.startswith("flowlib.")]
        wrong += [(parts, name) for name in ours if LEVEL[name.split(".")[1]] > own]
    doors = {(parts, name.rpartition(".")[0]) for parts, name in wrong}
    assert doors == {(("flowlib", "targets", "base"), "flowlib.models.interface")}


def test_the_core_runs_with_none_of_the_layers_above_it(tmp_path):
    script = """
import sys, jax, numpy as np, flowlib
from jax.scipy.stats import multivariate_normal

key, quiet, covariance = jax.random.key(0), {"progress_bar": False}, np.eye(2) + 1
target = flowlib.Target(lambda x: multivariate_normal.logpdf(x, np.ones(2), covariance), 2)
flow = flowlib.fit_variational(key, target, num_steps=10, **quiet).flow
result = flowlib.neutra(key, target, flow, num_warmup=20, num_samples=20, **quiet)
str(result)
flowlib.save("result", result)
flowlib.save("flow", flow)
above = ("flowlib.models", "flowlib.inference", "flowlib.simulation")
print(*(name for name in sys.modules if name.startswith(above)))
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path)
    assert loaded.split() == []


def test_no_modules_import_each_other_in_a_circle():
    def name(path):
        parts = path.relative_to(ROOT).with_suffix("").parts
        return ".".join(parts if parts[0] == "flowlib" else ("flowlib", *parts))

    modules = {name(path): path for path in SOURCES}

    def module_of(used):
        owner = used.rpartition(".")[0]
        return next(filter(modules.get, [used, owner, f"{owner}.__init__"]), None)

    graph = {
        own: set(map(module_of, imported(path))) - {None, own} for own, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)


def test_only_the_lessons_scheduler_imports_private_names():
    private = [
        (path.name, name)
        for path in SOURCES
        for name in imported(path)
        if any(part.startswith("_") and not part.endswith("__") for part in name.split("."))
    ]
    assert {(file, name.partition(".")[0]) for file, name in private} <= {("kernel.py", "marimo")}


def test_a_lesson_can_start_before_jax_has_loaded():
    script = (
        "import sys, flowlib.lessons.kernel; from flowlib.widgets import Sketch, choices; "
        "print(*sorted({'jax', 'matplotlib'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_importing_flowlib_loads_nothing_heavy():
    heavy = "marimo", "matplotlib", "arviz", "diffrax", "blackjax"
    script = f"import sys; from flowlib import *; print(*sorted(set({heavy}) & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
