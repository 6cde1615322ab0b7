"""The viewer in Chromium, against a real `marimo run`."""

import contextlib
import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from benchmarks.browser import serve
from flowlib import targets
from tests.browser.driving import NOTEBOOK, ROOT, Viewer, visit
from tests.widgets import cases

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def address(browser):
    with contextlib.chdir(ROOT), serve("marimo", "run", NOTEBOOK) as running:
        yield running


@pytest.fixture(scope="module")
def page(browser, address):
    with visit(browser, address) as opened:
        for index in range(4):
            Viewer(opened, index).wait()
        yield opened


def assert_matches_autodiff(viewer, sharpness=20.0):
    rows = viewer.wait().rows()
    expected = cases.autodiff(targets.checkerboard(sharpness), cases.TORN, rows["z"])
    for name, vector in expected.items():
        np.testing.assert_allclose(rows[name], vector, rtol=1e-7, atol=1e-9, err_msg=name)
    return rows


def test_a_drag_reads_as_autodiff_does_and_reaches_python_when_it_ends(page):
    board, other = Viewer(page, 0), Viewer(page, 3)
    python = page.get_by_text("Python has").last
    before, untouched = python.inner_text(), other.rows()["z"]
    board.drag("z", -0.06, 0.05, release=False)
    z = assert_matches_autodiff(board)["z"]
    np.testing.assert_allclose(z, [-0.21, 0.175], atol=0.02)
    assert python.inner_text() == before
    page.mouse.up()
    expect(python).to_have_text(f"Python has {z[0]:.4f} {z[1]:.4f}")
    np.testing.assert_array_equal(other.rows()["z"], untouched)
    shown = board.find("[data-row=sum] [role=cell]").first.inner_text().replace("−", "-")
    assert float(shown) == pytest.approx(board.rows()["sum"][0], rel=1e-2)


def test_dragging_x_inverts_the_flow(page):
    board = Viewer(page, 0)
    board.drag("x", -0.4, 0.3)
    low, high = board.window("x")
    x = assert_matches_autodiff(board)["x"]
    assert (x[0] - low) / (high - low) == pytest.approx(0.3, abs=0.005)


def test_python_moves_the_handle(page):
    page.get_by_role("button", name="Move the point").click()
    board = Viewer(page, 0)
    expect(board.find("[data-row=z]")).to_have_attribute("data-value", "-1 0.5")
    assert_matches_autodiff(board)


def test_the_keyboard_moves_a_labelled_handle(page):
    board = Viewer(page, 0)
    board.drag("z", 0.2, 0.2)
    start = board.wait().rows()["z"]
    handle = board.root.get_by_role("slider", name="Point z")
    for key in ("ArrowRight", "ArrowRight", "Shift+ArrowDown"):
        handle.press(key)
    z = assert_matches_autodiff(board)["z"]
    np.testing.assert_allclose(z - start, [0.1, -0.5])
    expect(handle).to_have_attribute("aria-valuetext", f"z[0] = {z[0]:.2f}, z[1] = {z[1]:.2f}")


def test_a_busy_kernel_builds_no_backlog_and_the_last_position_is_answered(page):
    board, held = Viewer(page, 0), []
    with page.route("**/set_model_value", lambda route: held.append(route)):
        board.drag("z", 0.6, -0.4, steps=30)
        np.testing.assert_allclose(board.wait("stored").rows()["z"], [2.1, -1.4], atol=0.07)
        expect(board.find(".fv-note")).to_contain_text("busy")
        assert len({json.dumps(route.request.post_data_json) for route in held}) == 1
    np.testing.assert_allclose(assert_matches_autodiff(board)["z"], [2.1, -1.4], atol=0.02)


def test_arrows_point_along_their_gradients_and_stay_readable(page):
    sliced, lengths = Viewer(page, 1), []
    for u in (0.03, 0.3, 0.95):
        sliced.drag("z", u, 0)
        sliced.wait()
        arrow, handle = (
            sliced.find(part, "z").bounding_box() for part in ("[data-arrow=sum]", ".fv-handle")
        )
        lengths.append(handle["x"] + handle["width"] / 2 - arrow["x"])  # the force is −z
    assert 20 < lengths[0] < lengths[1] < lengths[2] < 150
    expect(sliced.find(".fv-label.fv-sum")).to_be_visible()


def test_hmc_is_drawn_in_both_panels_and_follows_its_controls(page):
    sliced = Viewer(page, 1)
    sliced.root.get_by_role("button", name="Launch HMC").click()
    expect(sliced.find("[data-trajectory]")).to_have_count(4)
    for name in ("neutra", "plain"):
        assert (
            0 < abs(float(sliced.find(f"[data-outcome={name}]").get_attribute("data-value"))) < 0.1
        )
    sliced.root.get_by_label("Steps", exact=True).fill("3")
    track = sliced.find("[data-trajectory=neutra] .fv-track", "x")
    expect(track).to_have_attribute("d", re.compile(r"^M[^L]+(L[^L]+){3}$"))
    sliced.root.get_by_role("button", name="Clear").click()
    expect(sliced.find("[data-trajectory]")).to_have_count(0)


def test_a_slice_is_chosen_by_site_name_and_markup_stays_text(page):
    sliced = Viewer(page, 1)
    expect(sliced.find(".fv-title")).to_have_text(cases.MARKUP)
    expect(sliced.find(".fv-name", "x")).to_have_text(["far", cases.MARKUP])
    expect(sliced.find(".fv-layers")).to_contain_text("2,000 draws, ✕ 3 divergent")
    sliced.root.get_by_label("Vertical coordinate").select_option("wide")
    expect(sliced.find(".fv-name", "x")).to_have_text(["far", "wide"])
    sliced.drag("x", 0.2, -0.3)
    rows = sliced.wait().rows()
    np.testing.assert_allclose(rows["x"] - [1e6, 1], [2, 3] * rows["z"], atol=1e-6)
    np.testing.assert_allclose(rows["sum"], -rows["z"], atol=1e-6)
    assert sliced.find("img").count() == 0


def test_errors_and_non_finite_values_show_and_pass(page):
    line = Viewer(page, 2)
    problem = line.root.get_by_role("alert")
    line.drag("x", 0.2, 0)
    expect(problem).to_have_text(f"Python raised RuntimeError: no way back {cases.MARKUP}")
    line.drag("z", -0.6, 0)
    expect(problem).to_contain_text("not finite")
    line.drag("z", 0.4, 0)
    assert line.wait().rows()["sum"][0] == -1
    expect(line.find(".fv-problem")).to_be_empty()


def test_four_visitors_each_get_their_own_results_and_a_phone_works(browser, address, page):
    phone = {"viewport": {"width": 360, "height": 740}, "device_scale_factor": 2, "has_touch": True}
    with contextlib.ExitStack() as stack:
        brief = f"{address}/?brief=1"
        visitors = [stack.enter_context(visit(browser, brief, **o)) for o in ({}, {}, phone)]
        chosen = dict(zip([page, *visitors], ["2", "5", "10", "2"], strict=True))
        for visitor in chosen:
            Viewer(visitor, 0).root.evaluate("root => root.classList.add('old')")
        for visitor, sharpness in chosen.items():
            visitor.get_by_test_id("marimo-plugin-dropdown").select_option(sharpness)
        for k, visitor in enumerate(chosen):
            expect(visitor.locator(".old")).to_have_count(0)
            expect(visitor.locator(".flowlib-viewer")).to_have_count(4 if visitor is page else 1)
            Viewer(visitor, 0).drag("z", 0.1 * k, -0.2)
        for k, (visitor, sharpness) in enumerate(chosen.items()):
            z = assert_matches_autodiff(Viewer(visitor, 0), float(sharpness))["z"]
            np.testing.assert_allclose(z, [0.35 * k, -0.7], atol=0.03)

        small = Viewer(visitors[-1], 0)
        finger = small.page.context.new_cdp_session(small.page)
        for kind, places in [
            ("Start", [(0, 0.5)]),
            ("Move", [(0, 0)]),
            ("Move", [(-0.4, -0.6)]),
            ("End", []),
        ]:
            points = [dict(zip("xy", small.pixel("z", *at), strict=True)) for at in places]
            finger.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
        expect(small.page.get_by_text("Python has").last).to_contain_text("has -1.")
        np.testing.assert_allclose(
            assert_matches_autodiff(small, 2.0)["z"], [-1.4, -2.1], atol=0.03
        )
        assert small.root.evaluate("root => root.getBoundingClientRect().right") <= 360
        assert small.find("canvas", "z").evaluate("c => c.width / c.clientWidth") == 2


def test_the_viewer_follows_the_page_into_a_dark_theme(page):
    root = Viewer(page, 0).root
    expect(root).to_have_attribute("data-theme", "light")
    page.evaluate("document.body.classList.replace('light', 'dark')")
    expect(root).to_have_attribute("data-theme", "dark")


def test_a_quick_second_choice_of_coordinates_keeps_the_first(page):
    sliced = Viewer(page, 1)
    sliced.root.get_by_label("Horizontal coordinate").select_option(cases.MARKUP)
    sliced.root.get_by_label("Vertical coordinate").select_option("far")
    expect(sliced.find(".fv-name", "x")).to_have_text([cases.MARKUP, "far"])


def test_stepping_through_one_coordinate_menu_leaves_the_other(page):
    sliced = Viewer(page, 1)
    across, up = (
        sliced.root.get_by_label(f"{way} coordinate") for way in ("Horizontal", "Vertical")
    )
    before, seen = up.input_value(), set()
    for key in ["ArrowUp"] * 2 + ["ArrowDown"] * 2:
        across.press(key)
        seen.add(across.input_value())
        assert up.input_value() == before
    assert len(seen) == 2


def test_the_viewer_says_when_the_server_has_gone(browser):
    with browser.new_context() as context:
        with contextlib.chdir(ROOT), serve("marimo", "run", NOTEBOOK) as running:
            (own := context.new_page()).goto(f"{running}/?brief=1")
            board = Viewer(own, 0).wait()
        board.root.get_by_role("slider", name="Point z").press("ArrowRight")
        expect(board.find(".fv-note")).to_contain_text("server")
