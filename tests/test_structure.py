"""The shape of the code: which way imports point, and what importing costs."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
# A module may import from its own layer and from those above it in this list.
LAYERS = [
    ["runtime"],
    ["flows"],
    ["models", "storage"],
    ["targets"],
    ["results"],
    ["sampling", "scores"],
    ["fitting"],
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


def test_imports_point_one_way():
    wrong = []
    for path in SOURCES:
        parts = path.relative_to(ROOT).with_suffix("").parts
        own = LEVEL[parts[parts[0] == "flowlib"]]
        ours = [name for name in imported(path) if name.startswith("flowlib.")]
        wrong += [(path.name, name) for name in ours if LEVEL[name.split(".")[1]] > own]
    assert wrong == []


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
