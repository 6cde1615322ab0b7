"""A lesson's page while its work is under way. The work here would go on for minutes."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from benchmarks.browser import IS_FINISHED, serve
from tests.browser.driving import Viewer, menu, opacity, run_all, visit

pytestmark = pytest.mark.browser

NOTEBOOK = Path(__file__).with_name("lesson.py")


@pytest.fixture(scope="module")
def marks(tmp_path_factory):
    return tmp_path_factory.mktemp("marks")


@pytest.fixture(scope="module")
def address(browser, marks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MARKS", str(marks))
        with serve("marimo", "run", NOTEBOOK) as running:
            yield running


@pytest.fixture
def page(browser, address):
    with visit(browser, "data:text/html,the page before") as opened:
        opened.goto(address)
        expect(opened.get_by_text("Took 1 steps")).to_be_visible()
        Viewer(opened, 0).wait()
        yield opened


def start(page, length):
    menu(page, "Length").select_option(length)
    expect(page.get_by_text(re.compile(r"Draws after \d\d steps"))).to_be_visible()


def newest(marks, length):
    """The mark of the last run of this length. One of an earlier test's page may still be live."""
    return max(marks.glob(f"{length}-*"))


def assert_stops(page, mark):
    """The work leaves its mark twenty times a second, so a second with none means it has ended."""
    for _ in range(30):
        before = mark.read_text()
        page.wait_for_timeout(1000)
        if mark.read_text() == before:
            return
    pytest.fail("The work went on.")


def test_a_second_change_during_a_fit_stops_it_and_the_old_output_stays_dimmed(page, marks):
    old = page.get_by_text("Took 1 steps")
    start(page, "9000")
    assert opacity(old) < 0.5 and opacity(page.get_by_text("The other is")) == 1
    menu(page, "Length").select_option("9001")
    expect(page.locator(".flowlib-code", has_text="range(9001)")).to_be_visible()
    assert_stops(page, newest(marks, 9000))
    assert opacity(old) < 0.5
    menu(page, "Length").select_option("2")
    expect(page.get_by_text("Took 2 steps")).to_be_visible()
    assert_stops(page, newest(marks, 9001))
    assert opacity(page.get_by_text("Took 2 steps")) == 1


def test_another_control_answers_during_a_fit_and_does_not_restart_it(page):
    start(page, "9000")
    page.locator(".flowlib-monitor").evaluate("monitor => monitor.classList.add('first')")
    page.get_by_role("slider").first.press("ArrowRight")
    expect(page.get_by_text("The other is 1.0")).to_be_visible()
    expect(page.locator(".flowlib-monitor.first")).to_be_visible()
    assert opacity(page.get_by_text("Took 1 steps at 0.5")) < 0.5


def test_a_change_dims_and_reaches_the_address_before_python_hears_of_it(page):
    with page.route("**/api/**", lambda route: None):
        menu(page, "Length").select_option("2")
        assert opacity(page.get_by_text("Took 1 steps")) < 0.5
        assert page.evaluate("location.search") == "?length=2"


def test_back_leaves_the_page_and_forward_then_reload_keeps_the_choices(page):
    menu(page, "Length").select_option("2")
    page.get_by_role("slider").first.press("ArrowRight")
    expect(page.get_by_text("Took 2 steps at 1.0")).to_be_visible()
    page.go_back()
    expect(page.get_by_text("the page before")).to_be_visible()
    page.go_forward()
    page.reload()
    expect(page.get_by_text("Took 2 steps at 1.0")).to_be_visible()


@pytest.mark.parametrize("way", ["link", "closing"])
def test_leaving_the_page_stops_its_work(page, marks, way):
    start(page, "9000")
    another = page.context.new_page()
    page.close() if way == "closing" else page.goto("about:blank")
    assert_stops(another, newest(marks, 9000))


def test_work_goes_on_while_the_page_answers_and_starts_again_after_a_silence(page, marks):
    start(page, "9000")
    first = newest(marks, 9000)
    expect(page.get_by_text(re.compile(r"Draws after [2-9]\d\d steps"))).to_be_visible()
    assert newest(marks, 9000) == first
    with page.route("**/api/**", lambda route: route.fulfill(json={"success": True})):
        assert_stops(page, first)
    expect(page.get_by_text(re.compile(r"Draws after \d\d steps"))).to_be_visible()
    assert newest(marks, 9000) != first


def test_a_reload_in_mid_run_shows_progress(page):
    start(page, "9000")
    page.reload()
    expect(page.get_by_text("Draws after")).to_be_visible()


def test_the_reader_can_stop_the_work_and_run_it_again(page, marks):
    start(page, "9000")
    page.get_by_role("button", name="Stop").click()
    assert_stops(page, newest(marks, 9000))
    stopped_at = newest(marks, 9000).read_text()
    page.get_by_role("button", name="Run again").click()
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    assert newest(marks, 9000).read_text() != stopped_at


def test_after_an_error_no_old_output_stands_and_the_next_choice_runs(page):
    menu(page, "Length").select_option("-1")
    expect(page.get_by_text("Took 1 steps")).to_have_count(0)
    expect(page.locator("body")).to_have_attribute("data-flowlib", "done")
    menu(page, "Length").select_option("2")
    expect(page.get_by_text("Took 2 steps")).to_be_visible()


@pytest.mark.parametrize("space", ["z", "x"])
def test_a_drag_during_a_redraw_is_kept(page, space):
    start(page, "9000")
    old = Viewer(page, 0)
    old.root.evaluate("root => root.classList.add('old')")
    old.drag(space, -0.4, 0.2)
    dragged = old.wait("stored").rows()[space]
    menu(page, "Length").select_option("2")
    expect(page.locator(".old")).to_have_count(0)
    np.testing.assert_allclose(Viewer(page, 0).wait().rows()[space], dragged, atol=0.1)


def run_with_a_late_reply(page, index):
    """marimo's page shows a cell as queued until it has seen both its run and the reply."""

    def reply_late(route):
        reply = route.fetch()
        page.wait_for_timeout(250)
        route.fulfill(response=reply)

    cell = page.locator(".marimo-cell").nth(index)
    cell.hover()
    with page.route("**/runs", reply_late), page.expect_response("**/runs"):
        cell.get_by_test_id("run-button").first.click()


def test_a_cell_that_is_run_in_the_editor_is_never_left_queued(
    browser, marks, monkeypatch, tmp_path
):
    monkeypatch.setenv("MARKS", str(marks))
    with (
        serve("marimo", "edit", shutil.copy(NOTEBOOK, tmp_path)) as running,
        visit(browser, running + "?length=9000") as page,
    ):

        def assert_finishes(length):
            menu(page, "Length").select_option(length)
            expect(page.get_by_text(f"Took {length} steps")).to_be_visible()
            page.wait_for_function(IS_FINISHED)
            expect(page.locator("[data-status=queued]")).to_have_count(0)

        run_all(page)
        expect(page.get_by_text("Draws after")).to_be_visible()
        run_with_a_late_reply(page, 4)  # which waits for the fit, and has no output yet
        assert_finishes("2")
        start(page, "9000")
        run_with_a_late_reply(page, 4)  # and now has an old one
        assert_finishes("1")
        run_with_a_late_reply(page, 3)  # a threaded cell that ends before the reply
        assert_finishes("2")
