"""An exported site in Chromium, with no kernel and with every other host blocked."""

import contextlib
import functools
import http.server
import threading

import jax
import numpy as np
import pytest
from playwright.sync_api import expect

from benchmarks.viewer import SWEEP
from flowlib import targets
from flowlib.app import cli
from tests.browser.driving import NOTEBOOK, ROOT, Viewer, visit
from tests.widgets import cases

pytestmark = pytest.mark.browser

SECOND = """
import marimo
app = marimo.App()

@app.cell
def _():
    import marimo as mo
    slider = mo.ui.slider(0, 9, value=3)
    mo.vstack([mo.md("[there](?file=viewers.py) and [absent](?file=other.py)"), slider])
"""


@pytest.fixture(scope="module")
def site(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("a site")
    with contextlib.chdir(ROOT):
        assert cli.main(["export", str(folder), str(NOTEBOOK)]) == 0
    return folder


@pytest.fixture(scope="module")
def page(browser, site):
    """The notebook's page, opened from disk by way of the index."""
    with visit(browser, (site / "index.html").as_uri(), offline=True) as opened:
        opened.get_by_role("link", name=f"Viewers {cases.MARKUP}").click()
        Viewer(opened, 3).wait("stored")
        yield opened


def test_x_is_exact_even_across_a_tear(page):
    board, rng = Viewer(page, 0), np.random.default_rng(0)
    along, across = rng.uniform(-2.6, 2.6, 300), rng.uniform(-0.03, 0.03, 300)
    tear = np.column_stack([across - (13 + 40 * along) / 90, along])
    wanted = np.concatenate([tear, rng.uniform(-2.1, 2.1, (200, 2))])
    board.drag("z", 0, 0, release=False)
    z, x = np.array(board.root.evaluate(SWEEP, (wanted / 3.5).tolist())).transpose(1, 0, 2)
    page.mouse.up()
    np.testing.assert_allclose(z, wanted, atol=0.02)  # half a step of the grid, which is 1.2 pixels
    with jax.enable_x64(True):
        gaps = np.linalg.norm(x - np.asarray(cases.TORN.forward(z)), axis=1)
    assert gaps.max() < 1e-4


@pytest.mark.parametrize("space", ["x", "z"])
def test_500_points_each_show_the_exact_forces_of_a_point_within_two_pixels(page, space):
    board = Viewer(page, 0)
    rows, gaps = board.sweep(space, np.random.default_rng(0).uniform(-0.9, 0.9, (500, 2)))
    assert gaps.max() < 2
    for index in range(0, 500, 20):
        expected = cases.autodiff(targets.checkerboard(), cases.TORN, rows["z"][index])
        for name in ("x", "score", "pulled", "sum"):
            np.testing.assert_allclose(rows[name][index], expected[name], rtol=0.01, atol=0.01)
    assert all(np.isfinite(own).all() for own in rows.values())


@pytest.mark.parametrize("index", [0, 1], ids=["a plane", "a slice"])
@pytest.mark.parametrize("space", ["x", "z"])
def test_arrow_keys_never_stick(page, space, index):
    viewer = Viewer(page, index)
    viewer.drag(space, -0.3, 0.1)
    low, high = viewer.window(space)
    start = viewer.rows()[space][0]
    for _ in range(35):
        viewer.find(".fv-handle", space).press("ArrowRight")
    assert (viewer.rows()[space][0] - start) / (high - low) == pytest.approx(0.25, abs=0.01)


def test_the_checkerboard_lesson_exports_with_its_code_and_forces_everywhere(browser, tmp_path):
    assert cli.main(["export", str(tmp_path), "checkerboard"]) == 0
    address = (tmp_path / "checkerboard.html").as_uri() + "#the-paths-through-time"
    with visit(browser, address, offline=True) as opened:
        board = Viewer(opened, 0).wait("stored")
        expect(opened.get_by_role("heading", name="The paths through time")).to_be_in_viewport()
        expect(opened.locator(".flowlib-code", has_text="num_steps=2500")).to_be_visible()
        for space in "zx":
            rows, gaps = board.sweep(space, np.random.default_rng(1).uniform(-0.8, 0.8, (500, 2)))
            assert gaps.max() < 2
            assert all(np.isfinite(own).all() for own in rows.values())
        film = opened.locator(".flowlib-film")
        film.locator("canvas").click()
        expect(film).to_have_attribute("data-launched", "1")


def test_the_exported_picture_lesson_plays_back_its_training(browser, tmp_path):
    assert cli.main(["export", str(tmp_path), "picture"]) == 0
    with visit(browser, (tmp_path / "picture.html").as_uri(), offline=True) as opened:
        expect(opened.get_by_text("Below is a recorded run")).to_be_visible()
        film = opened.locator(".flowlib-film").first
        film.get_by_label("Time").fill("0")
        expect(film).to_contain_text("After 100 steps")
        film.get_by_role("button", name="Play").click()
        expect(film).to_contain_text("After 2,000 steps")


def test_a_second_export_keeps_the_first_and_no_link_leads_nowhere(browser, site, tmp_path):
    notebook = tmp_path / "second.py"
    notebook.write_text(SECOND)
    assert cli.main(["export", str(site), str(notebook)]) == 0
    with visit(browser, (site / "index.html").as_uri(), offline=True) as opened:
        expect(opened.locator("li a")).to_have_count(2)
        opened.get_by_role("link", name="Second").click()
        expect(opened.get_by_role("link", name="there")).to_have_attribute("href", "viewers.html")
        expect(opened.get_by_role("link", name="absent")).to_have_count(0)
        slider = opened.locator("marimo-slider [role=slider]")
        slider.evaluate("element => element.focus()")
        opened.keyboard.press("ArrowRight")
        expect(slider).to_have_attribute("aria-valuenow", "3")


def test_the_path_through_time_is_interpolated_too(page):
    turning = Viewer(page, 3)
    turning.drag("z", 0.4, 0.1)
    steps = turning.find(".fv-time", "x").get_attribute("d")[1:].split("L")
    pixels = np.array([step.split(",") for step in steps], float) @ [1, -1j]
    turns = np.diff(np.unwrap(np.angle(np.diff(pixels))))
    np.testing.assert_allclose(turns, np.pi / 2 / (len(pixels) - 1), atol=1e-3)


def test_the_page_says_what_needs_a_kernel_and_keeps_markup_as_text(page):
    sliced = Viewer(page, 1)
    expect(sliced.find(".fv-note")).to_contain_text("exact values were saved")
    expect(sliced.root.get_by_role("button", name="Launch HMC")).to_be_disabled()
    expect(sliced.root.get_by_label("Vertical coordinate")).to_be_disabled()
    expect(sliced.find(".fv-outcome")).to_contain_text("running kernel")
    expect(sliced.find(".fv-title")).to_have_text(cases.MARKUP)
    control = page.locator("marimo-ui-element:has(> marimo-dropdown)")
    assert "running kernel" in control.evaluate("e => getComputedStyle(e, '::after').content")
    assert page.get_by_role("link", name="this page").get_attribute("href") == "viewers.html"


def test_the_notebook_source_is_not_published(site):
    assert "SHUFFLED" in NOTEBOOK.read_text()
    assert "SHUFFLED" not in (site / "viewers.html").read_text()


def test_the_site_also_works_from_a_folder_of_a_web_server(browser, site):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/{site.name}/viewers.html"
        with visit(browser, address) as page:
            Viewer(page, 3).wait("stored").drag("z", 0.4, 0)
            np.testing.assert_allclose(Viewer(page, 3).rows()["x"], [0, 1.4], atol=0.02)
            expect(page.locator(".katex").first).to_be_visible()
        server.shutdown()
