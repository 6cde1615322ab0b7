import contextlib
import os
import re
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from benchmarks.browser import chromium, find_chromium, serve
from flowlib.fitting import loop

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "checkerboard.py"


@pytest.fixture(scope="module")
def default(run_notebook):
    return run_notebook("checkerboard")


def test_the_default_flow_fills_the_hard_board_and_the_page_says_how_well(default):
    x = default.drawn
    mass = np.mean((np.abs(x) < 2).all(1) & (np.floor(x).sum(1) % 2 == 0))
    assert mass > 0.95
    assert default.score.total_variation < 0.08
    assert f"{mass:.1%}" in default.page


def test_the_paths_run_from_the_base_to_the_flow(default):
    np.testing.assert_allclose(default.paths[:, -1], default.flow.forward(default.base), atol=1e-3)
    np.testing.assert_allclose(default.paths[:, 0], default.base, atol=1e-5)


def test_a_warm_run_trains_nothing_and_shows_the_same_page(default, run_notebook, monkeypatch):
    monkeypatch.setattr(loop, "train", lambda *args, **options: pytest.fail("It trained again."))
    warm = run_notebook("checkerboard")
    np.testing.assert_array_equal(warm.drawn, default.drawn)
    assert warm.seconds == default.seconds
    assert f"{default.score.mass:.1%}" in warm.page


def test_four_visitors_who_move_controls_at_once_each_get_their_own_result(
    default, run_notebook, notebook_cache, monkeypatch
):
    if find_chromium() is None:
        refuse = pytest.fail if os.environ.get("FLOWLIB_REQUIRE_BROWSER") else pytest.skip
        refuse("Chromium is not on PATH. Install it to run the browser tests.")
    # These keys move the slider of steps. Each fit is asked for by two visitors.
    moves, patient = [("Home", 250), ("ArrowLeft", 2500)] * 2, {"timeout": 300_000}
    monkeypatch.setenv("FLOWLIB_CACHE_DIR", str(notebook_cache))
    before = set(notebook_cache.glob("results/*"))
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(serve("marimo", "run", NOTEBOOK))
        browser = stack.enter_context(chromium())
        pages = [browser.new_page() for _ in moves]
        for page in pages:
            page.goto(address, **patient)
        scores = [page.locator("span.paragraph", has_text="The flow puts") for page in pages]
        old = [score.inner_text(**patient) for score in scores]
        for page, (press, _) in zip(pages, moves, strict=True):
            page.get_by_role("slider").first.press(press, **patient)
        for score, text in zip(scores, old, strict=True):
            expect(score).not_to_have_text(text, use_inner_text=True, **patient)
        seen = [re.findall(r"\d+\.\d+%?", score.inner_text()) for score in scores]

    for entry in set(notebook_cache.glob("results/*")) - before:
        entry.unlink()  # so that the expected values are not the server's own
    controls = {"depth": 4, "width": 48, "batch": 512, "rate": 0.03, "seed": 0}
    alone = {n: run_notebook("checkerboard", controls | {"steps": n}).score for n in (250, 2500)}
    for (_, steps), (mass, _, variation, _) in zip(moves, seen, strict=True):
        assert mass == f"{alone[steps].mass:.1%}"
        assert variation == f"{alone[steps].total_variation:.3f}"
