import jax
import numpy as np
import pytest
from scipy import special, stats

import flowlib
from flowlib.simulation import tasks, training

pytestmark = pytest.mark.slow

KEYS, QUIET = jax.random.split(jax.random.key(0), 4), {"progress_bar": False}


@pytest.fixture(scope="module")
def epidemic():
    simulations = tasks.epidemic.simulations(KEYS[0], 300)
    return flowlib.fit_posterior(KEYS[1], *simulations, bounds=(-1, 1), **QUIET).flow


@pytest.mark.filterwarnings("ignore::flowlib.simulation.UnfamiliarObservation")
def test_with_300_simulations_a_90_percent_region_holds_the_truth(epidemic):
    theta, x = tasks.epidemic.simulations(KEYS[2], 200)
    report = flowlib.calibrate(KEYS[3], epidemic, theta, x, num_samples=19, **QUIET)
    assert report.coverage(0.9) >= 0.85


@pytest.mark.xfail(
    jax.__version_info__ >= (0, 11),
    reason="The gain is 1.96 ± 0.1 nats there, and 2.07 ± 0.1 under JAX 0.10, on the same rows.",
)
@pytest.mark.filterwarnings("ignore::flowlib.simulation.UnfamiliarObservation")
def test_with_300_simulations_the_posterior_gains_two_nats_on_the_prior(epidemic):
    theta, x = tasks.epidemic.simulations(KEYS[2], 200)
    assert np.mean(epidemic.log_prob(theta, x, tolerance=1e-3, **QUIET)) > np.log(1 / 8) + 2


def test_a_committee_is_saved_whole(epidemic, tmp_path):
    x = tasks.epidemic.simulate(KEYS[2], np.zeros(3))
    flowlib.save(tmp_path / "flow", epidemic)
    first, second = (f.sample(KEYS[3], 5, x) for f in (epidemic, flowlib.load(tmp_path / "flow")))
    np.testing.assert_array_equal(first, second)


def test_no_member_trains_on_its_own_fold(monkeypatch):
    def share_of_own_rows(member, key, draws, features):
        return np.float32(1) * ((draws[:, 0] % 5 == member) | (draws[:, 0] >= 23)).mean()

    monkeypatch.setattr(training.Model, "loss", share_of_own_rows)
    rows = training.Rows.of((np.arange(23.0)[:, None], np.zeros((23, 1))))
    rows = jax.device_put(rows._replace(arrays=(np.arange(64.0)[:, None], np.zeros((64, 1)))))
    assert training.CrossMatching(2000, 5)(np.arange(5), rows, KEYS[0]) == 0


def test_counts_from_zero_to_millions_give_the_exact_posterior():
    rng = np.random.default_rng(0)
    theta = rng.normal(2, 5, 10_000)
    counts = rng.poisson(np.exp(theta)[:, None], (10_000, 5)).astype(float)
    flow = flowlib.fit_posterior(KEYS[0], theta, counts, num_steps=1500, **QUIET).flow
    grid = np.linspace(-20, 20, 40_001)
    p = special.softmax(stats.norm.logpdf(grid, 2, 5) + 13 * grid - 5 * np.exp(grid))
    draws = np.asarray(flow.sample(KEYS[1], 2000, np.array([2.0, 4, 3, 1, 3])))
    assert draws.mean() == pytest.approx(p @ grid, abs=0.14)
    assert draws.std() == pytest.approx(np.sqrt(p @ (grid - p @ grid) ** 2), abs=0.1)
