"""The real notebooks in Chromium, with settings in the address that make them quick."""

import contextlib
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

from benchmarks.browser import IS_FINISHED, serve
from flowlib.export import gallery
from tests.browser.driving import Viewer, menu, opacity, run_all, visit

pytestmark = pytest.mark.browser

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
        expect(page.get_by_text("did not fit").first).to_be_visible()
        expect(page.get_by_text("Your flow is").last).to_be_visible()
        yield page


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
    assert opacity(sentence) < 0.5
    menu(crescent, "Layer 4").select_option("swap")
    menu(crescent, "Layer 5").select_option("coupling")
    expect(crescent.get_by_text("spline, K = 2, seed 1")).to_be_visible()
    chapters = crescent.locator(".ff-chapters button")
    expect(chapters).to_contain_text(["Layer 3: scale", "Layer 4: swap", "Layer 5: coupling"])
    assert opacity(sentence) == 1
    assert Viewer(crescent, 0).wait().rows()["z"] == pytest.approx(point)


def test_the_builder_dims_its_picture_and_not_its_controls_before_python_answers(crescent):
    crescent.wait_for_function(IS_FINISHED)
    held = []
    with crescent.route("**/api/**", lambda route: held.append(route)):
        menu(crescent, "Layer 2").select_option("radial")
        assert opacity(crescent.get_by_text("Your flow is").last) < 0.5
        assert opacity(crescent.locator("marimo-dropdown", has_text="Layer 2")) == 1
        crescent.wait_for_timeout(500)
        for route in held:
            route.continue_()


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


def test_the_downloaded_script_runs_at_the_pages_settings(crescent, tmp_path):
    with crescent.expect_download() as download:
        crescent.get_by_text("as a script").last.click()
    code = download.value.path().read_text() + "print(len(fit.losses), list(runs))"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.strip() == "100 [('radial', 16)]", done.stderr[-2000:]


def test_four_visitors_who_move_controls_at_once_each_get_their_own_result(browser, address):
    def scores(pages):
        for page in pages:
            expect(page.get_by_text("Our flow scores")).to_have_count(1)
            page.wait_for_function(IS_FINISHED)
        return [page.get_by_text("Our flow scores").inner_text() for page in pages]

    with contextlib.ExitStack() as stack:
        pages = [stack.enter_context(visit(browser, address + CRESCENT)) for _ in range(4)]
        old = scores(pages)
        for page, layers in zip(pages, "1212", strict=True):
            menu(page, "Layers").select_option(layers)
        for page, text in zip(pages, old, strict=True):
            expect(page.get_by_text("Our flow scores")).not_to_have_text(text, use_inner_text=True)
        one, two, *others = scores(pages)
    assert one != two and others == [one, two]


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


def edit_and_run(page, marker, code):
    expect(page.locator("#App")).to_have_attribute("data-connection-state", "OPEN")
    page.locator(".cm-content", has_text=marker).first.click()
    page.keyboard.press("Control+a")
    page.keyboard.insert_text(code)
    run_all(page)


def test_a_simulator_pasted_before_the_first_run_is_the_one_that_runs(browser, ordinary_folder):
    gallery.copy(ordinary_folder)
    code = "my_prior, my_simulator, my_observed = dist.Normal(), lambda key, theta: theta, [1, 2]"
    notebook = ordinary_folder / "simulation.py"
    with serve("marimo", "edit", notebook) as running, visit(browser, running) as page:
        edit_and_run(page, "YOUR SIMULATOR", code)
        expect(page.get_by_text("Your simulator cannot be used").first).to_be_visible()
        expect(page.get_by_text("must return 40 rows").first).to_be_visible()
        expect(page.locator("strong", has_text="No check failed")).to_have_count(0)


def test_a_copy_is_edited_run_in_one_step_saved_and_reopened(browser, ordinary_folder):
    gallery.copy(ordinary_folder)
    notebook = ordinary_folder / "your_model.py"
    with serve("marimo", "edit", notebook) as running, visit(browser, running) as page:
        edit_and_run(page, "YOUR MODEL", MINE)
        expect(page.get_by_text("infer: no check failed").first).to_be_visible()
        expect(page.locator("table", has_text="my_mean").first).to_be_visible()
        page.keyboard.press("Control+s")
        page.wait_for_timeout(2000)
        page.wait_for_function(IS_FINISHED)
        page.reload()
        expect(page.locator(".fv-plot").first).to_have_css("position", "relative")
    assert "my_mean" in notebook.read_text()
    with serve("marimo", "run", notebook) as running, visit(browser, running) as page:
        expect(page.locator("pre", has_text="my_mean")).to_be_visible()
        expect(page.get_by_text("(Your model, seed 0)").last).to_be_visible()
        with page.expect_download() as download:
            page.get_by_text("netCDF").last.click()
        assert download.value.path().read_bytes()[1:4] == b"HDF"


def test_the_editor_shows_what_a_threaded_cell_prints_and_warns_of(browser, ordinary_folder):
    notebook = Path(shutil.copy(Path(__file__).with_name("lesson.py"), ordinary_folder))
    code = """import pprint, warnings
done = flows.Affine([0.0], 1.0).dim
time.sleep(1)
print("own" + " words")
pprint.pprint("a library's" + " words")
warnings.warn("a warning's" + " words")"""
    with serve("marimo", "edit", notebook) as running, visit(browser, running) as page:
        edit_and_run(page, "A stand-in", code)
        expect(page.get_by_text("Took 1 steps")).to_be_visible()
        cell = page.locator(".marimo-cell", has_text="import pprint")
        for words in ("own words", "a library's words", "a warning's words"):
            expect(cell.get_by_test_id("console-output-area")).to_contain_text(words)


def test_a_lesson_runs_to_its_end_in_the_editor_though_run_is_pressed_again(
    browser, ordinary_folder
):
    gallery.copy(ordinary_folder)
    settings = "?steps=5000&own_steps=200&depth=2&width=32&batch=256"
    with (
        serve("marimo", "edit", ordinary_folder / "checkerboard.py") as running,
        visit(browser, running + settings) as page,
    ):
        run_all(page)
        expect(page.get_by_text("Flow matching: ").first).to_be_visible()
        with page.expect_request("**/runs"):
            page.get_by_test_id("run-button").last.click(force=True)
        last = page.locator(".paragraph", has_text="They differ by at most")
        expect(last).to_be_visible()
        page.wait_for_function(IS_FINISHED)
        assert opacity(last) == 1
