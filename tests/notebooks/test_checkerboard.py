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
    assert np.corrcoef(default.paths[:, 0, 0], default.base[:, 0])[0, 1] > 0.9999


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
    # Few steps keep it quick. Each fit is asked for by two visitors.
    seeds, seen, patient = (1, 2, 1, 2), [], {"timeout": 300_000}
    monkeypatch.setenv("FLOWLIB_CACHE_DIR", str(notebook_cache))
    before = set(notebook_cache.glob("results/*"))
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(serve("marimo", "run", NOTEBOOK))
        browser = stack.enter_context(chromium())
        pages = [browser.new_page() for _ in seeds]
        for page in pages:
            page.goto(address, **patient)
        scores = [page.locator("span.paragraph", has_text="The flow puts") for page in pages]

        def change(act):
            old = [score.inner_text(**patient) for score in scores]
            for page, seed in zip(pages, seeds, strict=True):
                act(page, seed)
            for score, text in zip(scores, old, strict=True):
                expect(score).not_to_have_text(text, use_inner_text=True, **patient)

        change(lambda page, _: page.get_by_role("slider").first.press("Home", **patient))
        change(lambda page, seed: page.get_by_label("Seed").select_option(str(seed), **patient))
        seen = [re.findall(r"\d+\.\d+%?", score.inner_text()) for score in scores]

    for entry in set(notebook_cache.glob("results/*")) - before:
        entry.unlink()  # so that the expected values are not the server's own
    controls = {"steps": 250, "depth": 3, "width": 64, "batch": 512, "rate": 0.02}
    alone = {s: run_notebook("checkerboard", controls | {"seed": s}).score for s in set(seeds)}
    for seed, (mass, _, variation, _) in zip(seeds, seen, strict=True):
        assert (mass, variation) == (
            f"{alone[seed].mass:.1%}",
            f"{alone[seed].total_variation:.3f}",
        )
