import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI, Predictive, Trace_ELBO
from scipy import stats

import flowlib
from flowlib import flows, targets
from tests import examples

QUIET = {"progress_bar": False}


@pytest.mark.slow
def test_flow_matching_fills_the_hard_board_in_any_units(key):
    shift, scale = np.array([1000.0, 0.0]), np.array([1.0, 0.001])
    draws = shift + scale * np.asarray(targets.checkerboard(None).sample(key, 50_000), float)
    flow = flowlib.fit_flow_matching(key, draws, **QUIET).flow
    x = (np.asarray(flow.sample(key, 50_000)) - shift) / scale
    shares = np.histogram2d(*x.T, 16, [[-2, 2]] * 2)[0] / len(x)
    truth = np.kron(targets.examples.FILLED, np.ones((4, 4))) / 128
    assert shares[truth > 0].sum() > 0.95
    assert (np.abs(shares - truth).sum() + 1 - shares.sum()) / 2 < 0.08

    unshifted = flow.layers[0]
    z = np.random.default_rng(0).uniform(-2.1, 2.1, (1024, 2))
    assert np.abs(unshifted.inverse(unshifted.forward(z)) - z).max() < 1e-3
    assert np.isfinite(flow.forward(1e3 * z)).all()


@pytest.mark.slow
def test_max_likelihood_nears_the_true_density_of_the_board(key):
    board = targets.checkerboard(20.0)
    draws, fresh = np.split(np.asarray(board.sample(key, 40_000)), 2)
    flow = flowlib.fit_max_likelihood(key, draws, **QUIET).flow
    assert np.mean(board.log_density(fresh) - flow.log_prob(fresh)) < 0.05


def test_weights_and_units_are_honoured_and_training_stops_early(key):
    draws = np.random.default_rng(0).normal(0, 2, 4000)
    weights = stats.norm(1, 0.5).pdf(draws) / stats.norm(0, 2).pdf(draws)
    fit = flowlib.fit_max_likelihood(
        key, 1e4 * draws, flows.Affine(0.0, 1.0), weights=weights, num_steps=100_000, **QUIET
    )
    x = np.asarray(fit.flow.sample(key, 20_000))
    assert (x.mean(), x.std()) == pytest.approx((1e4, 5e3), rel=0.06)
    assert len(fit.losses) < 20_000
    assert fit.validation_losses.min() == pytest.approx(stats.norm(0, 5e3).entropy(), abs=0.15)


def test_a_variational_fit_reaches_the_known_evidence_and_seeds_share_its_compilation(
    key, compilations
):
    def fit(seed, sharpness, steps):
        target = targets.gaussian_mixture([[1.0, -1.0]], [[sharpness, 2.0]])
        easier = [targets.gaussian_mixture([[0.0, 0.0]], [[2.0, 2.0]])]
        return flowlib.fit_variational(seed, target, anneal=easier, num_steps=steps, **QUIET)

    other = jax.random.key(1)
    first = fit(key, 0.5, 1000)
    assert first.stages == (0, 500)
    assert first.losses[-100:].mean() == pytest.approx(0, abs=0.03)
    compilations.clear()
    assert fit(other, 0.3, 1234).losses[-100:].mean() == pytest.approx(0, abs=0.03)
    assert compilations == []
    np.testing.assert_array_equal(fit(key, 0.5, 1000).losses, first.losses)


def test_a_lone_planar_function_stays_invertible_under_training(key):
    narrow = targets.gaussian_mixture([[0.0]], 0.01)
    fit = flowlib.fit_variational(
        key, narrow, flows.Planar(0.1, 1.0, 0.0), learning_rate=0.1, **QUIET
    )
    assert -1 < float(fit.flow.u[0] * fit.flow.w[0]) < -0.9


def test_training_that_diverges_says_so(key):
    with pytest.raises(flowlib.TrainingDiverged, match="diverged"):
        flowlib.fit_variational(key, targets.checkerboard(None), flows.Affine([0, 0], 1), **QUIET)


def test_autoflow_learns_a_posterior_in_plates_with_its_constraints(key):
    def model(y):
        with numpyro.plate("group", 3):
            rate = numpyro.sample("rate", dist.Gamma(20, 2))
            numpyro.sample("y", dist.Poisson(rate), obs=y)

    y = np.array([0, 10, 40])
    guide = flowlib.AutoFlow(model, flows.Affine([2.0] * 3, 1.0))
    run = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO(16)).run(key, 1500, y, **QUIET)
    draws = Predictive(guide, params=run.params, num_samples=4000)(key, y)["rate"]
    np.testing.assert_allclose(draws.mean(0), (20 + y) / 3, rtol=0.04)
    evidence = stats.nbinom(20, 2 / 3).logpmf(y).sum()
    assert -run.losses[-300:].mean() == pytest.approx(evidence, abs=0.06)
    same = guide.get_flow(run.params).sample(key, 4000)
    np.testing.assert_allclose(np.exp(same).mean(0), draws.mean(0), rtol=0.03)


@pytest.mark.parametrize(
    "build", [lambda key: None, lambda key: flows.continuous(key, 1, hidden=(8,))]
)
@pytest.mark.slow
def test_autoflow_trains_its_default_and_a_continuous_flow(build, key):
    y = np.array([2.0, 3.0, 2.5])
    guide = flowlib.AutoFlow(examples.conjugate, build(key))
    svi = SVI(examples.conjugate, guide, numpyro.optim.Adam(0.01), Trace_ELBO(8))
    draws = guide.sample_posterior(key, svi.run(key, 600, y, **QUIET).params, sample_shape=(2000,))
    assert draws["mu"].mean() == pytest.approx(y.sum() / 3.25, abs=0.2)


def test_a_transform_reparameterises_a_site_without_changing_its_density():
    flow = flows.Affine([1.0, 2.0], [3.0, 0.5])
    base = dist.Normal(jnp.zeros(2), 1).to_event(1)
    x = np.array([[0.0, 1.0], [4.0, 2.5]])
    expected = stats.norm([1, 2], [3, 0.5]).logpdf(x).sum(1)
    log_prob = jax.jit(lambda t: dist.TransformedDistribution(base, t).log_prob(x))
    np.testing.assert_allclose(log_prob(flow.to_transform()), expected, rtol=1e-5)
    np.testing.assert_allclose(
        jax.jit(lambda d: d.log_prob(x))(flow.to_distribution()), expected, rtol=1e-5
    )


def test_the_default_variational_flow_finds_a_target_in_other_units(key):
    target = targets.gaussian_mixture([[5000.0, -1.0]], [[300.0, 0.002]])
    fit = flowlib.fit_variational(key, target, num_steps=1000, **QUIET)
    assert fit.losses[-100:].mean() == pytest.approx(0, abs=0.03)


@pytest.mark.slow
def test_max_likelihood_follows_a_funnel_down_its_neck_and_can_be_resumed(key, tmp_path):
    funnel = targets.funnel(4)
    draws, fresh = np.split(np.asarray(funnel.sample(key, 20_000)), 2)
    truth = float(np.mean(funnel.log_density(fresh)))
    fit = flowlib.fit_max_likelihood(key, draws, num_steps=200, **QUIET)
    assert fit.losses[-50:].mean() == pytest.approx(-truth, abs=0.3)
    again = flowlib.fit_max_likelihood(key, draws, fit.flow, num_steps=100, **QUIET)
    flowlib.save(tmp_path / "flow", again.flow)
    for flow in (fit.flow, flowlib.load(tmp_path / "flow")):
        assert abs(truth - np.mean(flow.log_prob(fresh))) < 0.06


@pytest.mark.slow
def test_max_likelihood_keeps_a_flow_s_bounds_where_they_were(key):
    draws = np.random.default_rng(0).uniform(100, 110, 4000)
    start = flows.Chain([flows.spline(key, 1, num_layers=1), flows.Bounds(100, 110, 1.0)])
    fit = flowlib.fit_max_likelihood(key, draws, start, num_steps=500, **QUIET)
    x = np.asarray(fit.flow.sample(key, 1024))
    assert 100 < x.min() < x.max() < 110
    assert fit.validation_losses.min() == pytest.approx(np.log(10), abs=0.15)
