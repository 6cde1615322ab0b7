import numpy as np
import pytest
from scipy import stats

from flowlib.results.clusters import cut_at_gaps, label_modes


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def shares(x, groups=None):
    labels = label_modes(x.reshape(len(x), -1), np.zeros(len(x)) if groups is None else groups)
    return np.bincount(labels) / len(labels)


def test_modes_of_any_width_are_told_apart_and_weighed(rng):
    parts = rng.normal(0, 1e-3, 400), rng.normal(5, 0.5, 2400), rng.normal(90, 5, 1200)
    np.testing.assert_allclose(shares(np.concatenate(parts)), [0.6, 0.3, 0.1])


@pytest.mark.parametrize(
    "kind", ["standard_normal", "standard_cauchy", "standard_exponential", "random"]
)
def test_one_mode_stays_whole_however_it_was_first_divided(kind, rng):
    x = getattr(rng, kind)((8000, 3))
    tiles = np.digitize(x[:, 0], np.quantile(x[:, 0], [0.02, 0.3, 0.5, 0.9]))
    assert list(shares(x)) == list(shares(x, tiles)) == [1]


def test_a_mode_in_the_last_of_many_coordinates_is_found(rng):
    x = rng.normal(size=(4000, 300))
    x[:1000, -1] += 12
    np.testing.assert_allclose(shares(x), [0.75, 0.25])


def test_modes_that_no_single_coordinate_separates_are_found_jointly(rng):
    side = rng.random(4000) < 0.3
    x = np.c_[rng.normal(0, 10, 4000), rng.normal(side, 0.05)] @ stats.ortho_group.rvs(
        2, random_state=1
    )
    np.testing.assert_allclose(shares(x, side), [1 - side.mean(), side.mean()])


def test_a_seam_does_not_split_a_mode(rng):
    x = rng.normal(0, 0.2, (2000, 1)) % (2 * np.pi)
    assert len(shares(x)) == 2
    assert len(shares(cut_at_gaps(x, np.array([2 * np.pi])))) == 1


def test_a_few_draws_of_one_mode_in_the_group_of_another_are_moved():
    x = np.random.default_rng(0).normal(np.repeat([-2.0, 2.0], 1000), 0.05)[:, None]
    groups = np.repeat([0, 1], [1004, 996])
    labels = label_modes(x, groups)
    assert len(set(labels[:1000])) == len(set(labels[1000:])) == 1 and labels[0] != labels[-1]


def test_a_peak_beside_a_bound_is_a_mode_but_a_density_that_soars_at_its_bounds_is_one():
    rng = np.random.default_rng(0)
    beside_bound = 1 - np.abs(rng.normal(0, 0.03, 400))
    peaks = rng.permutation([*rng.normal(0.7, 0.013, 3200), *beside_bound, *rng.random(350)])
    for values, count in (peaks, 2), (rng.beta(0.5, 0.5, 4000), 1):
        x = np.log(values / (1 - values))[:, None]
        labels = label_modes(x, np.zeros(len(x), int), values[:, None])
        assert labels.max() + 1 == count
