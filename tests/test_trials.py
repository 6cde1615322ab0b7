import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from flowlib.trials import trial

KEY = jax.random.key(0)


def model(mean):
    numpyro.sample("x", dist.Normal(mean).to_event(1))


def test_a_trial_samples_a_model_and_counts_its_cost_after_warm_up():
    found = trial(
        KEY, model, model_args=(np.array([5.0, -5.0]),), max_tree_depth=1, progress_bar=False
    )
    assert found.x.shape == (4, 1000, 2)
    np.testing.assert_allclose(found.x.mean((0, 1)), [5, -5], atol=4 / np.sqrt(found.ess))
    # A tree of depth 1 is one gradient, and a chain takes a few more as it sets out.
    assert found.per_gradient == pytest.approx(found.ess / 4000, rel=0.01)


def test_a_trial_needs_draws_to_time():
    with pytest.raises(ValueError, match="num_samples must be at least 101"):
        trial(KEY, model, model_args=(np.zeros(2),), num_samples=100)
