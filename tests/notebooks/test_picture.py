import numpy as np
import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def default(run_notebook):
    return run_notebook("picture")


def test_draws_lie_on_the_ink_with_the_top_row_at_the_top(default):
    ink = np.zeros((128, 128))
    ink[0, 127], ink[127, 0] = 0.75, 0.25
    draws = default.draws_of(ink, 20_000)
    top_right = (draws > 2.46).all(1)
    assert (top_right | (draws < -2.46).all(1)).all()
    assert top_right.mean() == pytest.approx(0.75, abs=0.015)


def test_the_flow_learns_the_picture_nearly_as_well_as_chance_allows(default):
    assert default.error < 1.5 * default.chance
    assert f"<strong>{default.error:.0%}</strong>" in default.page


def test_on_a_line_optimal_pairs_keep_their_order(default):
    x0, x1 = np.random.default_rng(0).normal(size=(2, 20, 1))
    paired = default.paired_optimally(x0, x1)
    np.testing.assert_array_equal(paired[x0[:, 0].argsort(), 0], np.sort(x1[:, 0]))


def test_straighter_paths_need_fewer_steps(default):
    detours, errors = default.detours, default.errors
    assert max(detours["optimal"], detours["reflow"]) < 0.1 * detours["independent"]
    assert max(errors["optimal"][1], errors["reflow"][1]) < 0.5 * errors["independent"][1]
    assert all(own[16] < 0.2 for own in errors.values())


def test_the_diffusion_keeps_the_distribution_and_not_the_points(default):
    assert default.misplaced(default.shaken[:, -1]) < 1.5 * default.chance
    assert np.linalg.norm(default.shaken[:, -1] - default.smooth[:, -1], axis=1).mean() > 0.5


def test_the_visible_code_is_a_script_with_the_same_results(default):
    script = default.as_script()
    assert script.detours == default.detours
    np.testing.assert_array_equal(script.shaken, default.shaken)
