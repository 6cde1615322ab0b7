import jax
import numpy as np
import numpyro.distributions as dist
import pytest

from flowlib.simulation import tasks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def default(run_notebook):
    return run_notebook(
        "simulation", {"choice": tasks.two_moons.name, "budget": 1000, "objective": "flow_matching"}
    )


def test_an_example_passes_the_notebooks_own_checks(default):
    assert default.fit.problems == default.report.problems == []
    assert "No check failed" in default.page


def test_the_corrected_posterior_has_the_exact_evidence(default):
    axis = np.arange(-1, 1, 0.002) + 0.001
    heights = default.task.target(default.other).log_density(np.stack(np.meshgrid(axis, axis), -1))
    exact, draws = np.log(np.exp(heights).sum() * 0.002**2), default.weighted
    assert draws.log_evidence == pytest.approx(exact, abs=4 * draws.log_evidence_error)


def test_the_prose_quotes_this_runs_figures(default):
    share = default.inside(default.learned, default.observed, default.exact)
    assert f"<strong>{share:.0%}</strong> of the learned draws" in default.page
    assert f"in {default.report.coverage(0.9):.0%} of 200 simulations" in default.page


def test_everything_follows_a_readers_own_simulator_with_no_likelihood(run_notebook):
    def simulator(key, theta):
        return np.random.default_rng(jax.random.key_data(key).tolist()).normal(
            theta, 0.2, (len(theta), 4)
        )

    own = {"my_prior": dist.Normal(0, 3), "my_simulator": simulator, "my_observed": np.ones(4)}
    run = run_notebook("simulation", {"choice": "Your simulator", "budget": 300}, **own)
    assert (run.learned.mean(), run.learned.std()) == pytest.approx((1, 0.1), abs=0.05)
    assert "your simulator, 300 runs" in run.page and "Exact posterior" not in run.page
