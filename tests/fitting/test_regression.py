import numpy as np
import pytest
from scipy import stats

from flowlib.fitting.regression import moments
from flowlib.fitting.regression.marginals import fit_marginal
from flowlib.fitting.regression.proposal import Proposal, Sizes, padded
from flowlib.fitting.regression.straighten import straighten
from flowlib.fitting.regression.triangular import fit_triangular
from flowlib.inference.proposals import low_rank
from tests.families import proposal


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_regression_learns_a_funnel_far_beyond_its_draws(rng):
    def funnel(v):
        return np.c_[v, np.exp(v / 2)[:, None] * rng.normal(size=(len(v), 4))]

    x = funnel(rng.normal(0, 1, 8000))
    piece = fit_triangular(x, np.full(8000, 1 / 8000), 8000)
    deep = funnel(np.full(500, -5.0))
    exact = stats.norm.logpdf(-5) + stats.norm(0, np.exp(-2.5)).logpdf(deep[:, 1:]).sum(1)
    assert np.mean(exact - Proposal.of([piece]).log_prob(deep)) == pytest.approx(0, abs=0.8)


@pytest.mark.parametrize("truth", [stats.cauchy(), stats.gamma(2), stats.dweibull(4)])
def test_a_marginal_comes_close_to_a_known_density(truth, rng):
    x, fresh = truth.rvs((2, 6000), random_state=rng)
    fit = fit_marginal(x, np.full(6000, 1 / 6000), 6000)
    assert np.mean(truth.logpdf(fresh) - fit.log_prob(fresh)) < 0.03


@pytest.mark.parametrize("sizes", [Sizes(2, 2, True), Sizes(32, 5, True)])
def test_a_proposal_has_one_density_in_numpy_and_in_jax_however_padded(sizes, rng, x64):
    own = proposal(3)
    parts = [padded(part, sizes) for part in own.components]
    roomy, x = Proposal.of(parts, own.weights, outer=own.outer), own.sample(rng, 2000)
    np.testing.assert_allclose(roomy.flow.log_prob(x), own.log_prob(x), atol=1e-9)
    assert stats.kstest(np.asarray(own.flow.inverse(x)).ravel(), "norm").pvalue > 1e-3


@pytest.mark.parametrize("draws", [120, 2000])
def test_a_low_rank_fit_finds_a_few_stiff_and_loose_directions(draws, rng):
    directions = np.linalg.qr(rng.normal(size=(400, 2)))[0]
    root = np.eye(400) + directions * [9, -0.8] @ directions.T
    z = rng.normal(size=(draws, 400))
    x, gradient = z @ root, -z @ np.linalg.inv(root)
    fits = low_rank.fit_low_rank(x, gradient, 1e5), low_rank.fit_diagonal(x, gradient)
    oblique, diagonal = (np.linalg.cond(f.inverse_point(root + f.centre)[0]) for f in fits)
    assert oblique < 4 < 30 < diagonal
    assert len(fits[0].stretch) < 20


def test_straightening_finds_a_scale_in_any_column_and_leaves_independent_draws_alone(rng, x64):
    z, even = rng.normal(size=(4000, 5)), np.ones(4000)
    x = np.where(np.arange(5) == 2, 3 * z, z * np.exp(1.5 * z[:, 2:3]))
    found = straighten(rng, x, even)
    np.testing.assert_allclose(found.flow.forward(found.noise), x, rtol=1e-6, atol=1e-9)
    fitted = stats.norm.logpdf(found.noise).sum(1) + found.log_det
    exact = stats.norm.logpdf(z).sum(1) - np.log(3) - 6 * z[:, 2]
    assert np.mean(exact - fitted) == pytest.approx(0, abs=0.05)
    assert straighten(rng, rng.standard_t(3, (4000, 5)), even) is None


def test_gradients_pin_down_the_mean_in_a_neck_that_no_draw_reached(rng):
    v, noise = rng.normal(0, 1, 2000), rng.normal(size=(2000, 4))
    x = np.c_[v, 5 + np.exp(v / 2)[:, None] * noise]
    gradient = np.c_[(noise**2 - 1).sum(1) / 2 - v, -noise * np.exp(-v / 2)[:, None]]
    pieces = [fit_triangular(x, np.full(2000, 1 / 2000), 2000, g) for g in (gradient, None)]
    sharp, plain = (
        np.abs(p.inverse_point(np.array([[-9.0, 5, 5, 5, 5]]))[0][0, 1:]).max() for p in pieces
    )
    assert sharp < 0.5 < plain


def test_a_column_that_is_constant_in_alternate_rows_is_not_taken_for_a_dependent_one(rng):
    x, even = rng.normal(size=(12_000, 2)), np.ones(12_000)
    x[::2, 1] = 0
    straighten(rng, x, even)
    x[:, 1] = 1 - x[:, 0]
    with pytest.raises(ValueError, match="Column 1 of samples follows from the others"):
        straighten(rng, x, even)


def test_a_spread_is_infinite_if_a_fifth_of_the_values_are():
    column = np.append(np.arange(8.0), [np.inf, np.inf])[:, None]
    with np.errstate(invalid="ignore"):
        assert moments.centre_and_spread(column)[1] == np.inf
