"""The real notebooks in Chromium, with settings in the address that make them quick."""

import re
import tempfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

from benchmarks.browser import serve
from flowlib.export import gallery
from tests.browser.driving import Viewer, visit

CRESCENT = "/?file=crescent.py&steps=100&family=planar&families=radial"
MINE = """def my_model(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("my_mean", dist.Normal()), 1), obs=y)
my_args = (2.0,)"""


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLOWLIB_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def address(browser):
    with serve("flowlib", "run") as running:
        yield running


@pytest.fixture(scope="module")
def crescent(browser, address):
    with visit(browser, address + CRESCENT) as page:
        expect(page.get_by_text("Your flow is").last).to_be_visible()
        yield page


def menu(page, label):
    return page.locator("marimo-dropdown").filter(has_text=label).first.locator("select")


def opacity(locator):
    return locator.evaluate(
        """(element) => {
            let total = 1;
            for (let e = element; e; e = e.parentElement) total *= getComputedStyle(e).opacity;
            return total;
        }"""
    )


def test_the_front_door_leads_to_a_notebook_and_follows_the_dark_setting(browser, address):
    with visit(browser, address, color_scheme="dark") as page:
        assert page.evaluate("getComputedStyle(document.body).color") == "rgb(255, 255, 255)"
        page.get_by_role("link", name="the checkerboard").click()
        expect(page.get_by_role("heading", name="Flow matching on a checkerboard")).to_be_visible()
        expect(page.locator("body")).to_have_class(re.compile("dark"))


def test_during_a_fit_old_output_is_dimmed_and_no_input_is_lost(crescent):
    sentence = crescent.get_by_text("parameters, this flow is").last
    Viewer(crescent, 0).wait().drag("z", 0.3, -0.2)
    point = Viewer(crescent, 0).wait().rows()["z"]
    menu(crescent, "Family").select_option("spline")
    crescent.wait_for_timeout(1200)
    assert opacity(sentence) < 0.5
    menu(crescent, "Layer 4").select_option("swap")
    menu(crescent, "Layer 5").select_option("coupling")
    expect(crescent.get_by_text("spline, K = 2, seed 1")).to_be_visible()
    chapters = crescent.locator(".ff-chapters button")
    expect(chapters).to_contain_text(["Layer 3: scale", "Layer 4: swap", "Layer 5: coupling"])
    assert opacity(sentence) == 1
    assert Viewer(crescent, 0).wait().rows()["z"] == pytest.approx(point)


def test_a_reload_keeps_the_choices(crescent):
    menu(crescent, "Layer 1").select_option("swap")
    expect(crescent).to_have_url(re.compile("layer1=swap"))
    crescent.reload()
    expect(crescent.locator(".ff-chapters button").nth(1)).to_have_text("Layer 1: swap")


def test_a_film_plays_and_scrubs_with_no_round_trip(crescent):
    film, requests = crescent.locator(".flowlib-film"), []
    canvas, scrubber = film.locator("canvas"), film.get_by_label("Time")
    scrubber.fill("0")
    first = canvas.evaluate("canvas => canvas.toDataURL()")
    crescent.on("request", lambda request: requests.append(request.url))
    scrubber.fill("900")
    assert canvas.evaluate("canvas => canvas.toDataURL()") != first
    film.get_by_role("button", name="Play").click()
    expect(film.get_by_role("button", name="Replay")).to_be_visible()
    assert not [url for url in requests if "/api/kernel" in url]


def test_on_a_phone_no_column_of_a_table_is_out_of_sight(crescent):
    crescent.set_viewport_size({"width": 360, "height": 740})
    cells = crescent.locator("table.flowlib-wide td")
    expect(cells.last).to_be_visible()
    assert max(cells.evaluate_all("all => all.map((e) => e.getBoundingClientRect().right)")) <= 360


@pytest.fixture
def ordinary_folder():
    """marimo takes a notebook in the system's temporary folder for an unsaved one."""
    with tempfile.TemporaryDirectory(prefix="flowlib-test-", dir=Path.home()) as folder:
        yield Path(folder)


def test_a_copy_is_edited_run_in_one_step_saved_and_reopened(browser, ordinary_folder):
    gallery.copy(ordinary_folder)
    notebook = ordinary_folder / "your_model.py"
    with serve("marimo", "edit", notebook) as running, visit(browser, running) as page:
        expect(page.locator("#App")).to_have_attribute("data-connection-state", "OPEN")
        editor = page.locator(".cm-content", has_text="YOUR MODEL").first
        editor.click()
        page.keyboard.press("Control+a")
        page.keyboard.insert_text(MINE)
        runs = []
        page.on("request", lambda request: "/runs" in request.url and runs.append(request))
        for _ in range(30):  # marimo ignores the button until its kernel is up
            if not runs:
                page.get_by_test_id("run-button").last.click()
                page.wait_for_timeout(2000)
        expect(page.get_by_text("infer: no check failed").first).to_be_visible()
        expect(page.locator("table", has_text="my_mean").first).to_be_visible()
        page.keyboard.press("Control+s")
        page.wait_for_timeout(2000)
    assert "my_mean" in notebook.read_text()
    with serve("marimo", "run", notebook) as running, visit(browser, running) as page:
        expect(page.locator("pre", has_text="my_mean")).to_be_visible()
        expect(page.get_by_text("(Your model, seed 0)").last).to_be_visible()
        with page.expect_download() as download:
            page.get_by_text("netCDF").last.click()
        assert download.value.path().read_bytes()[1:4] == b"HDF"
