import jax
import numpy as np
import pytest

pytestmark = pytest.mark.slow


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
    base = default.base[: len(default.paths)]
    np.testing.assert_allclose(default.paths[:, -1], default.flow.forward(base), atol=1e-3)
    np.testing.assert_allclose(default.paths[:, 0], base, atol=1e-5)


def test_the_loss_by_hand_of_a_field_at_rest_is_the_mean_squared_length_of_a_line(default):
    # E‖x₀‖² is 2, and each coordinate of the board is uniform on (−2, 2).
    at_rest = jax.tree.map(np.zeros_like, default.params)
    found = default.loss(at_rest, jax.random.key(0), default.truth)
    assert found == pytest.approx(2 + 2 * 16 / 12, rel=0.02)


def test_the_flow_by_hand_learns_the_board(default):
    assert default.own_score.cells_found == 8
    assert default.own_score.mass > 0.7  # the base has 0.46
    assert f"{default.own_score.mass:.1%}" in default.page


def test_the_forces_by_hand_are_the_viewers(default):
    for name, force in default.by_hand.items():
        np.testing.assert_allclose(force, default.read_out[name], rtol=0.01, atol=0.01)


def test_the_visible_code_is_a_script_with_the_same_results(default):
    script = default.as_script()
    np.testing.assert_array_equal(script.own_draws, default.own_draws)
    np.testing.assert_array_equal(script.drawn, default.drawn)
