import jax
import numpy as np
import pytest
from scipy import stats
from scipy.integrate import quad, solve_ivp

from flowlib.fitting import paths

OBJECTIVES = list(paths.DEFAULTS)


def test_flow_matching_regresses_the_velocity_of_a_straight_path():
    path = paths.choose("flow_matching", 1e-3, sigma_min=0.1)
    np.testing.assert_allclose(path.scales(0.4), (0.4, 1 - 0.9 * 0.4))
    assert path.regressand(0.4, 2.0, 3.0) == pytest.approx(2 - 0.9 * 3)


@pytest.mark.parametrize("weighting", paths.WEIGHTINGS)
def test_score_matching_follows_the_variance_preserving_schedule(weighting):
    path = paths.choose("score_matching", 1e-3, beta_min=0.2, beta_max=12, weighting=weighting)
    signal = np.exp(-quad(lambda s: 0.2 + 11.8 * s, 0, 0.3)[0] / 2)
    noise = np.sqrt(1 - signal**2)
    np.testing.assert_allclose(path.scales(0.7), (signal, noise), rtol=1e-5)
    assert path.regressand(0.7, 2.0, 3.0) == pytest.approx(3 / noise, rel=1e-5)
    expected = noise**2 if weighting == "variance" else 0.2 + 11.8 * 0.3
    assert path.weight(0.7) == pytest.approx(expected, rel=1e-5)
    assert np.isfinite(path.regressand(np.float32(1), 2.0, 3.0))


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_exact_denoiser_of_a_normal_carries_noise_to_that_normal(objective):
    path, mean, sd = paths.choose(objective, 1e-4), 1.5, 0.4

    def denoiser(signal, noise, theta):
        surprise = (theta - signal * mean) / (signal**2 * sd**2 + noise**2)
        return signal * noise * surprise - noise * (mean + signal * sd**2 * surprise)

    velocity, z = jax.jit(lambda t, y: path.velocity(denoiser, t, y)), np.array([-2.0, 0.0, 1.0])
    ends = solve_ivp(velocity, (0, 1 - 1e-4), z, rtol=1e-5).y[:, -1]
    np.testing.assert_allclose(ends, mean + sd * z, atol=0.01)


@pytest.mark.parametrize("exponent", [-0.5, 0.0, 3.0])
def test_times_follow_the_power_law(exponent):
    path = paths.choose("flow_matching", 0.1, time_prior_exponent=exponent)
    u = np.linspace(0.01, 1, 9)
    np.testing.assert_allclose(stats.powerlaw.cdf(path.time(u), 1 + exponent), 0.9 * u)
