import json
import os
import re
import subprocess
import sys
import urllib.request

import pytest

from benchmarks.browser import serve
from flowlib.app import cli
from flowlib.export import gallery

ORDER = [
    "checkerboard.py",
    "picture.py",
    "neutra.py",
    "variational.py",
    "crescent.py",
    "your_model.py",
    "simulation.py",
]

# Runs a notebook where neither the package nor its metadata can be found.
WITHOUT_FLOWLIB = """
import importlib.metadata, runpy, sys

class Missing:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] == "flowlib":
            sys.exit("flowlib was imported")

installed = importlib.metadata.distributions
importlib.metadata.distributions = lambda **k: [] if "flowlib" in str(k) else installed(**k)
sys.meta_path.insert(0, Missing())
try:
    runpy.run_path(sys.argv[1], run_name="__main__")
except ImportError as error:  # from a cell that shows its imports
    assert not isinstance(error, ModuleNotFoundError), "marimo would offer to install it"
print("placeholder" if "flowlib" in sys.modules else "")
"""


def test_the_notebooks_have_numbered_titles_and_descriptions_in_reading_order():
    assert [path.name for path in gallery.notebooks()] == ORDER
    for number, path in enumerate(gallery.notebooks(), 1):
        title, description, _ = gallery.card(path)
        assert title.startswith(f"{number}. ") and description


def test_run_serves_the_gallery_and_passes_its_options_to_marimo():
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with serve("flowlib", "run", "--no-skew-protection") as address:
        request = urllib.request.Request(f"{address}/api/home/workspace_files", b"{}")
        files = json.load(direct.open(request))["files"]
    titles = {file["name"]: file["opengraph"]["title"] for file in files}
    assert titles == {path.name: gallery.card(path).title for path in gallery.notebooks()}


def test_run_opens_on_flowlibs_own_page_with_a_picture_for_each_notebook_in_order():
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with serve("flowlib", "run") as address:
        page = direct.open(address).read().decode()
    assert "<title>flowlib</title>" in page
    assert re.findall(r'<li><a href="\?file=([\w.]+)"><img', page) == ORDER


def test_copy_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "neutra.py").write_text("mine")
    os.symlink(tmp_path / "elsewhere", tmp_path / "crescent.py")
    assert cli.main(["copy", str(tmp_path)]) == 0
    assert (tmp_path / "neutra.py").read_text() == "mine"
    assert not (tmp_path / "elsewhere").exists()
    assert (tmp_path / ORDER[0]).read_bytes() == gallery.notebooks()[0].read_bytes()
    assert capsys.readouterr().out.count("already there") == 2


def test_copy_onto_a_file_is_a_one_line_error(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert cli.main(["copy", str(tmp_path / "file")]) == 1
    assert re.fullmatch(r"flowlib copy: .*file.*\n", capsys.readouterr().err)


@pytest.mark.parametrize("name", ORDER)
@pytest.mark.slow
def test_without_flowlib_a_copied_notebook_says_how_to_install_it(name, tmp_path):
    gallery.copy(tmp_path)
    command = [sys.executable, "-c", WITHOUT_FLOWLIB, name]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "`pip install .` in a checkout" in done.stderr
    assert "placeholder" in done.stdout  # which keeps marimo from offering to fetch the name
    assert not re.search(r"(?m)^#\s*dependencies", (tmp_path / name).read_text())
