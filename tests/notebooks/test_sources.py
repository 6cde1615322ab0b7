"""What must hold of every notebook's text."""

import ast
import re
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = sorted(path for path in FOLDER.glob("*.py") if path.stem != "__init__")
each = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@each
def test_a_test_runs_it(path):
    call = re.compile(rf'run_notebook\(\s*"{path.stem}"')
    assert any(call.search(test.read_text()) for test in Path(__file__).parent.glob("test_*.py"))


@each
def test_it_uses_no_process_wide_figure_and_no_other_notebook(path):
    assert not re.search(r"pyplot|(from|import) (flowlib\.)?notebooks", path.read_text())


@pytest.mark.parametrize("name", ["checkerboard", "neutra", "crescent"])
def test_every_control_is_a_choice_from_a_list(name):
    # The server looks a choice up, but takes the number of a start-to-stop slider on trust.
    calls = [
        node
        for node in ast.walk(ast.parse((FOLDER / f"{name}.py").read_text()))
        if isinstance(node, ast.Call) and re.fullmatch(r"mo\.ui\.\w+", ast.unparse(node.func))
    ]
    assert calls
    for call in calls:
        listed = call.func.attr == "slider" and "steps" in {word.arg for word in call.keywords}
        assert listed or call.func.attr in ("dropdown", "multiselect", "array", "dictionary")
