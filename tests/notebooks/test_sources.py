"""What must hold of every notebook's text."""

import hashlib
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


@each
def test_every_control_is_a_choice_from_a_list_that_the_address_keeps(path):
    # The server looks a choice up, but takes the number of a start-to-stop slider on trust.
    assert "choices.menu(" in path.read_text()
    assert not re.search(r"mo\.ui\.(?!anywidget)", path.read_text())


@each
def test_its_digest_is_listed_so_that_its_cells_are_cached(path):
    line = f"{hashlib.sha256(path.read_text('utf-8').encode()).hexdigest()}  {path.name}"
    remedy = "In notebooks/, run: sha256sum [a-z]*.py > SHA256SUMS"
    assert line in (FOLDER / "SHA256SUMS").read_text(), remedy
