import numpy as np
import pytest


@pytest.fixture(scope="module")
def default(run_notebook):
    return run_notebook("neutra")


def test_at_the_defaults_every_sampler_in_the_table_passes_its_checks(default):
    runs = default.plain, default.right, default.through_iaf, default.inferred
    assert [run.problems for run in runs] == [[]] * 4
    assert "Plain NUTS does well" in default.page


def test_runs_that_fail_are_not_praised_and_no_iaf_depth_keeps_the_table(default, run_notebook):
    short = {
        "jumps": False, "chains": 4, "warmup": 100, "length": 200, "tree_depth": 2,
        "acceptance": 0.8, "iaf_depths": [], "iaf_steps": 3000, "iaf_rate": 0.01,
    }  # fmt: skip
    page = run_notebook("neutra", short).page
    assert "failed: " in page and "times as fast" not in page
    assert "NeuTra, best IAF" in page


def test_the_transform_makes_a_round_trip(default):
    assert default.round_trip_error < 1e-3


def test_the_neutra_model_has_the_exact_mass_and_the_mistake_has_too_much(default):
    right, wrong = default.right_score, default.wrong_score
    assert default.exact == pytest.approx(0.869, abs=5e-4)
    assert abs(right.mass - 0.869) < 4 * right.mass_error < 0.08
    assert wrong.mass - 0.869 > 4 * wrong.mass_error
    assert f"{wrong.mass:.1%}" in default.page


def test_annealing_passes_through_the_softer_boards_and_keeps_every_cell(default):
    assert default.stages == [2, 5, 10]
    assert len(default.best_bnaf.fit.stages) == 4
    assert default.marks["Annealed BNAF"].cells_found == 8


def test_the_best_iaf_is_the_one_of_lowest_loss(default):
    losses = {depth: min(run.loss for run in runs) for depth, runs in default.iafs.items()}
    assert default.best_iaf.loss == losses[default.best_depth] == min(losses.values())


def test_the_table_holds_all_eight_methods(default):
    assert len(default.marks) == 8
    for name, mark in default.marks.items():
        assert name in default.page
        assert f"{mark.total_variation:.3f}" in default.page


def test_neutra_wins_on_the_funnel(default):
    run = default.funnels["NeuTra"][0]
    assert default.funnel_gain > 10
    assert np.std(run.x[..., 0]) == pytest.approx(3, rel=0.1)


def test_neutra_misses_a_distant_mode_though_its_chains_agree(default):
    missed = [run for run in default.distant if run.x[..., 0].max() < 5]
    assert missed and all(run.r_hat < 1.01 for run in missed)
    assert f"<strong>{len(missed)} of 3</strong> runs missed" in default.page
