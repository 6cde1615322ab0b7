import jax
import numpy as np
import pytest

import flowlib
from flowlib import flows, scores, targets

KEY = jax.random.key(0)
CENTRES = np.array([[i - 1.5, j - 1.5] for i in range(4) for j in range(4) if (i + j) % 2 == 0])


@pytest.mark.parametrize(("sharpness", "mass"), [(None, 1.0), (20, 0.869), (40, 0.933)])
def test_the_exact_mass_is_the_published_one(sharpness, mass):
    assert scores.board(CENTRES, sharpness).exact_mass == pytest.approx(mass, abs=5e-4)


def test_cell_masses_agree_with_quadrature_of_the_density():
    axis = np.arange(-2, 2, 0.02) + 0.01
    grid = np.stack(np.meshgrid(axis, axis, indexing="ij"), -1)
    density = np.exp(np.asarray(targets.checkerboard(5.0).log_density(grid)))
    masses = density.reshape(8, 25, 8, 25).sum((1, 3)) * 0.02**2
    np.testing.assert_allclose(scores.cell_masses(5.0, bins=8), masses, atol=1e-5)


def test_one_draw_in_each_filled_cell_is_a_perfect_score():
    assert scores.board(CENTRES, None) == (1.0, 0.0, 1.0, 8, 0.0)


@pytest.mark.parametrize("miss", [[np.nan, 0.5], [np.inf, 0.5], [2.5, 2.5], [-1.5, -0.5]])
def test_a_draw_that_is_not_finite_outside_or_on_an_empty_cell_is_a_miss(miss):
    score = scores.board([*CENTRES[:4], *[miss] * 4], None)
    assert (score.mass, score.cells_found, score.total_variation) == (0.5, 4, 0.5)


def test_a_cell_needs_a_quarter_of_its_share_to_be_found():
    found = [scores.board(CENTRES[[0] * (1000 - n) + [1] * n], None).cells_found for n in (31, 32)]
    assert found == [1, 2]


def test_the_error_of_chains_allows_for_repeats():
    x = np.random.default_rng(0).uniform(-2, 2, (4, 500, 2))
    sticky = scores.board(np.repeat(x, 10, axis=1), None)
    assert sticky.mass_error == pytest.approx(0.5 / np.sqrt(2000), rel=0.2)


def test_both_modes_need_a_quarter_of_all_the_draws_each():
    left, right = [-2.0, 0.0], [2.0, 0.0]
    assert scores.keeps_both_modes([left, right, right, right])
    assert not scores.keeps_both_modes([left, right, right, right, right])
    assert not scores.keeps_both_modes([[-np.inf, 0.0], [-2.0, np.nan], right, right])


def test_mode_shares_count_the_nearest_mean_and_leave_out_nan():
    shares = scores.mode_shares([[0.1, 0], [4.9, 0], [5.1, 3], [np.nan, 0]], [[0, 0], [10, 0]])
    assert shares.tolist() == [0.5, 0.25]


def test_the_chance_of_a_gap_is_the_hypergeometric_one():
    assert scores.chance_of_gap([True] * 4, [False] * 4) == pytest.approx(2 / 70)


def test_the_kl_divergence_of_two_normals_is_the_closed_form():
    target = flowlib.Target(lambda x: 3 - (x**2).sum() / 2, 2, log_normalizer=3 + np.log(2 * np.pi))
    found = scores.kl_divergence(KEY, target, flows.Affine([1.0, 0.0], [1.0, 2.0]))
    assert abs(found.value - (0.5 + 1.5 - np.log(2))) < 4 * found.error < 0.15


def test_the_kl_divergence_is_infinite_where_the_target_is_zero():
    found = scores.kl_divergence(KEY, targets.checkerboard(None), flows.Affine([0.0, 0.0], 1.0))
    assert found.value == np.inf


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="x must hold draws"):
        scores.board(np.zeros((5, 3)), None)
    with pytest.raises(ValueError, match="no log_normalizer"):
        scores.kl_divergence(KEY, flowlib.Target(lambda x: x.sum(), 1), flows.Affine(0.0, 1.0))
