import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

from flowlib.simulation import tasks

KEY = jax.random.key(0)


def log_joint(task, x, theta):
    return np.asarray(jax.jit(lambda theta: task.target(x).log_density(theta))(theta), np.float64)


def test_slcp_has_the_stated_moments_and_likelihood():
    theta = np.array([1.0, -2.0, 1.2, -0.8, 0.5])
    sd = theta[2:4] ** 2
    covariance = np.outer(sd, sd) * np.where(np.eye(2), 1, np.tanh(0.5))
    x = tasks.slcp.simulate(KEY, np.tile(theta, (20_000, 1)))
    np.testing.assert_allclose(x.mean(0), np.tile(theta[:2], 4), atol=0.04)
    np.testing.assert_allclose(np.cov(x.T), np.kron(np.eye(4), covariance), atol=0.07)
    expected = stats.multivariate_normal(theta[:2], covariance).logpdf(x[0].reshape(4, 2)).sum()
    found = tasks.slcp.target(x[0]).log_density(theta)
    assert found == pytest.approx(expected - 5 * np.log(6), abs=1e-4)


@pytest.mark.parametrize("name", ["two_moons", "gaussian_mixture", "slcp"])
def test_reference_draws_have_the_moments_of_prior_times_likelihood(name):
    task = tasks.ALL[name]
    x = task.simulate(KEY, np.full(task.dim, 0.6 * task.bounds[1]))
    prior = np.random.default_rng(0).uniform(*task.bounds, (1_000_000, task.dim))
    weights = softmax(log_joint(task, x, prior))
    sizes = np.abs(task.reference(KEY, x, 10_000))
    error = sizes.std(0) * np.sqrt((weights**2).sum() + 1e-3)
    assert (np.abs(sizes.mean(0) - weights @ np.abs(prior)) < 4 * error).all()


def test_the_two_moons_evidence_is_the_density_of_simulated_data():
    x, (theta, simulated) = np.array([-0.2, 0.1]), tasks.two_moons.simulations(KEY, 1_000_000)
    counted = (np.abs(simulated - x) < 0.05).all(1).mean() / 0.01
    integral = 4 * np.exp(log_joint(tasks.two_moons, x, theta)).mean()
    assert integral == pytest.approx(counted, rel=0.08)
