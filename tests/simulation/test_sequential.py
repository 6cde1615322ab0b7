import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import flowlib
from flowlib.simulation import sequential, truncation

KEY = jax.random.key(0)
PRIOR, OBSERVED = dist.Uniform(np.full(2, -10.0), 10.0), np.array([3.0, -4.0])


class Simulator:
    """x ~ N(θ, 0.3²) in plain NumPy. It fails in part of the prior, and counts its runs."""

    def __init__(self, dies_after=np.inf):
        self.runs, self.dies_after = 0, dies_after

    def __call__(self, key, theta):
        if self.runs >= self.dies_after:
            raise KeyboardInterrupt
        self.runs += len(theta)
        x = np.random.default_rng(jax.random.key_data(key).tolist()).normal(theta, 0.3)
        return np.where(theta[:, :1] < -8, np.nan, x)


def run(simulator, observed=OBSERVED, prior=PRIOR, **options):
    options = {"num_simulations": 401, "num_rounds": 2, "progress_bar": False} | options
    return flowlib.fit_sequential(KEY, simulator, prior, observed, **options)


@pytest.fixture(scope="module")
def unbroken():
    return run(simulator := Simulator()), simulator


def test_the_posterior_is_the_exact_one(unbroken):
    fit, _ = unbroken
    draws = np.asarray(fit.flow.sample(KEY, 1000))
    np.testing.assert_allclose(draws.mean(0), OBSERVED, atol=0.12)
    np.testing.assert_allclose(draws.std(0), 0.3, rtol=0.25)
    assert not fit.problems and "No check failed" in repr(fit)


def test_the_budget_is_kept_spent_near_the_observation_and_failures_are_counted(unbroken):
    fit, simulator = unbroken
    assert simulator.runs == len(fit.theta) == len(fit.x) == 401
    assert fit.num_failed == np.sum(fit.theta[:, 0] < -8) > 0
    assert np.abs(fit.theta[fit.rounds == 1] - OBSERVED).max() < 3


def test_a_kill_loses_no_finished_batch(unbroken, tmp_path):
    first, second = Simulator(dies_after=280), Simulator()
    with pytest.raises(KeyboardInterrupt):
        run(first, checkpoint=tmp_path / "run")
    resumed = run(second, checkpoint=tmp_path / "run")
    assert first.runs + second.runs == 401
    np.testing.assert_array_equal(resumed.x, unbroken[0].x)
    np.testing.assert_array_equal(resumed.draws, unbroken[0].draws)
    with pytest.raises(ValueError, match="was not written by a run"):
        run(second, OBSERVED + 1, checkpoint=tmp_path / "run")


def test_an_observation_that_the_simulator_cannot_make_is_a_problem():
    fit = run(Simulator(), np.array([40.0, 0.0]), num_simulations=100, num_rounds=1)
    assert "unfamiliar_observation" in [problem.code for problem in fit.problems]


def test_a_round_that_cuts_off_the_posterior_is_a_problem(monkeypatch):
    def misled(study, rng):
        return rng.normal(OBSERVED + 0.9, 0.2, (sequential.REGION_DRAWS, 2)), 1.0

    monkeypatch.setattr(sequential._Study, "guess", misled)
    codes = {problem.code for problem in run(Simulator()).problems}
    assert codes & {"cut_too_soon", "unfamiliar_observation"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"simulator": lambda key, theta: theta[0]}, "must return 41 rows"),
        ({"simulator": lambda key, theta: theta[:, :1]}, "shaped as observed"),
        ({"simulator": lambda key, theta: theta * np.nan}, "gave NaN or inf"),
        ({"simulator": 3}, "must be a function"),
        ({"prior": dist.Dirichlet(np.ones(3))}, "inside the simulator"),
        ({"prior": dist.Poisson(3.0)}, "continuous"),
        ({"prior": (0, 1)}, "dist.Uniform"),
        ({"observed": [np.nan, 1]}, "observed"),
        ({"num_simulations": 10}, "num_simulations"),
    ],
)
def test_bad_input_names_its_cause(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        run(**{"simulator": Simulator()} | arguments)


def test_a_cut_prior_keeps_its_shape_within_the_region():
    rng, prior = np.random.default_rng(0), truncation.Prior(dist.Exponential(1.0))
    region = truncation.Region.around(rng, rng.uniform(1, 3, (4000, 1)))
    drawn = truncation.draw(rng, prior, [region], 2000)[:, 0]
    assert 0.7 < drawn.min() < 1.02 and 2.95 < drawn.max() < 3.3
    exact = stats.truncexpon(2, loc=1)
    assert stats.kstest(drawn[(drawn > 1) & (drawn < 3)], exact.cdf).pvalue > 1e-3
