"""What `flowlib export` refuses. tests/browser/test_exported.py opens what it writes."""

import pytest

from flowlib.app import cli
from flowlib.export import gallery, pages

FAILING = """
import marimo
app = marimo.App()

@app.cell
def _():
    raise ValueError("the cause")
"""


def export(capsys, *arguments):
    assert cli.main(["export", *map(str, arguments)]) == 1
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "cause"), [(FAILING, "the cause"), ("print(1)", "not a marimo")]
)
def test_a_failed_notebook_fails_the_export_and_spares_the_last_one(
    source, cause, tmp_path, capsys
):
    site, notebook = tmp_path / "site", tmp_path / "mine.py"
    site.mkdir()
    notebook.write_text(source)
    (site / "mine.html").write_text(pages.MARK)
    assert cause in export(capsys, site, notebook)
    assert {path.name: path.read_text() for path in site.iterdir()} == {"mine.html": pages.MARK}


def test_a_page_that_is_not_from_an_export_is_never_replaced(tmp_path, capsys):
    (tmp_path / "index.html").write_text("my home page")
    assert "Choose another folder" in export(capsys, tmp_path)
    assert (tmp_path / "index.html").read_text() == "my home page"


def test_missing_and_clashing_notebooks_are_refused_before_any_runs(tmp_path, capsys):
    assert "one of: checkerboard, picture, neutra" in export(capsys, tmp_path, "neutra", "nutra")
    (tmp_path / "Neutra.py").write_text(FAILING)
    assert "Rename one" in export(capsys, tmp_path, "neutra", tmp_path / "Neutra.py")


def test_a_notebook_with_no_header_is_named_after_its_file_as_text(tmp_path):
    notebook = tmp_path / "my_<b>.py"
    notebook.write_text(FAILING)
    index = pages.index({"my_%3Cb%3E.html": gallery.card(notebook)})
    assert '<a href="my_%3Cb%3E.html"><b>My &lt;b&gt;</b>' in index


def test_a_header_saved_on_windows_gives_the_same_card(tmp_path):
    original = gallery.notebooks()[0]
    lines = original.read_text(encoding="utf-8").splitlines()
    (tmp_path / original.name).write_bytes("  \r\n".join(lines).encode("utf-8-sig"))
    assert gallery.card(tmp_path / original.name) == gallery.card(original)


def test_a_link_keeps_its_anchor_and_leads_to_a_page_that_a_later_export_adds():
    page = r"<a href=\"?file=mine.py\u0026amp;seed=2#the-end\">x</a><a href=\"?file=mine.py\">y</a>"
    before = pages.linked(page, {})
    assert " href=" not in before and before.count("flowlib-absent") == 2
    assert pages.linked(before, {}) == before
    after = pages.linked(before, {"mine.py": "mine.html"})
    assert after == r"<a href=\"mine.html#the-end\">x</a><a href=\"mine.html\">y</a>"
