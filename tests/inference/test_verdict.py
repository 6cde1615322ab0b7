"""Posteriors on which a sampler can be wrong and see nothing amiss."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from pytest import approx
from scipy import stats

import flowlib
from tests.running import codes, grid_mean, infer

pytestmark = pytest.mark.slow


def test_a_mode_with_a_flat_top():
    def log_density(x):
        box = jnp.where(jnp.all((x > 3) & (x < 7)), -jnp.log(16.0), -jnp.inf)
        return jnp.logaddexp(dist.Normal(0, 0.1).log_prob(x).sum(), box)

    result = infer(flowlib.Target(log_density, 2))
    assert (result.samples["x"][..., 0] > 2).mean() == approx(0.5, abs=0.06)
    assert result.log_evidence == approx(np.log(2), abs=0.1)


def test_a_narrow_mode_beside_a_centred_hierarchy():
    def fit(slope):
        return jnp.logaddexp(
            dist.Normal().log_prob(slope), dist.Normal(4.5, 0.02).log_prob(slope) + 10
        )

    def model():
        numpyro.factor("fit", fit(sample("slope", dist.Normal())))
        tau = sample("tau", dist.HalfNormal(1))
        with plate("group", 8):
            sample("seen", dist.Normal(sample("effect", dist.Normal(0, tau)), 2), obs=np.zeros(8))

    grid = np.linspace(-6, 6, 120_001)
    exact = grid_mean(grid > 4, stats.norm.logpdf(grid) + np.asarray(fit(grid)))
    result = infer(model)
    assert (result.samples["slope"] > 4).mean() == approx(exact, abs=0.06)
    assert sorted(mode.weight for mode in result.modes) == approx(
        sorted([exact, 1 - exact]), abs=0.06
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_run_that_rounding_error_misleads_says_so(seed):
    """Near a concentration of e³⁵, the gamma functions cancel into noise that can trap a chain.

    Beyond that they cancel exactly, which makes a false mode. Whether a chain gets there depends on
    the key and on how the machine rounds.
    """
    rng = np.random.default_rng(1)
    y = rng.binomial(40, rng.beta(6, 9, 12))

    def model():
        mean, size = sample("mean", dist.Uniform()), jnp.exp(sample("log_size", dist.Normal(0, 5)))
        with plate("group", 12):
            sample("y", dist.BetaBinomial(mean * size, (1 - mean) * size, 40), obs=y)

    mean, log_size = (
        a.ravel() for a in np.meshgrid(np.linspace(0.1, 0.8, 80), np.linspace(-2, 20, 300))
    )
    rows = stats.betabinom(40, mean * np.exp(log_size), (1 - mean) * np.exp(log_size))
    exact = grid_mean(log_size, rows.logpmf(y[:, None]).sum(0) + stats.norm(0, 5).logpdf(log_size))
    # A trapped chain would spend the whole usual budget, which takes minutes.
    result = flowlib.infer(jax.random.key(seed), model, max_gradients=1_500_000, progress_bar=False)
    assert result.problems or result.samples["log_size"].mean() == approx(exact, abs=0.15)


def test_a_second_mode_in_one_parameter_of_a_large_hierarchy():
    y = np.random.default_rng(0).normal(0, 1.5, 1000)

    def model():
        root = sample("root", dist.Normal(0.3, 1))
        sample("square", dist.Normal(root**2, 0.2), obs=3.0)
        tau = sample("tau", dist.HalfNormal(1))
        with plate("group", len(y)):
            sample("y", dist.Normal(sample("effect", dist.Normal(0, tau)), 1), obs=y)

    result, grid = infer(model), np.linspace(-3, 3, 6001)
    exact = grid_mean(grid > 0, stats.norm(0.3).logpdf(grid) + stats.norm(grid**2, 0.2).logpdf(3))
    assert (result.samples["root"] > 0).mean() == approx(exact, abs=0.05)
    tau = np.linspace(0.5, 2, 1501)
    marginal = stats.norm(0, np.hypot(tau, 1)).logpdf(y[:, None]).sum(0) - tau**2 / 2
    assert result.samples["tau"].mean() == approx(grid_mean(tau, marginal), abs=0.01)
    assert len(result.modes) == 2
    assert not codes(result)
