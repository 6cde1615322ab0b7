"""The docs' examples run, and the docs name everything that is public."""

import importlib
import re
from pathlib import Path

import pytest

import flowlib

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), flags=re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for code in examples(page):
        exec(compile(code, page.name, "exec"), namespace)
    for value in namespace.values():
        if isinstance(value, flowlib.Result) and value.method == "infer":
            assert value.problems == []


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^):#?]+)[)#]", page.read_text())
    ]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_reference_names_everything_public():
    reference = "".join((ROOT / "docs" / page).read_text() for page in ("api.md", "notebooks.md"))
    packages = [
        "",
        ".export",
        ".flows",
        ".lessons",
        ".plots",
        ".simulation",
        ".targets",
        ".widgets",
    ]
    names = [name for own in packages for name in importlib.import_module(f"flowlib{own}").__all__]
    assert [name for name in names if not re.search(rf"\b{name}\b", reference)] == []


def test_every_test_that_the_docs_name_exists():
    named = set(re.findall(r"`(test_\w+)`", "".join(page.read_text() for page in PAGES)))
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    assert named
    assert named <= set(re.findall(r"def (test_\w+)", source))


def test_every_problem_code_is_explained():
    source = "".join(path.read_text() for path in ROOT.glob("flowlib/**/*.py"))
    codes = set(re.findall(r'Problem\(\s*"(\w+)"', source))
    assert codes | {"overconfident", "underconfident"} == set(
        re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / "problems.md").read_text(), re.M)
    )
