import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flowlib
from flowlib import flows
from flowlib.fitting.sweep import sweep

KEY = jax.random.key(0)
OPTIONS = {"num_steps": 600, "learning_rate": 0.05, "progress_bar": False}


def normal(x, mean):
    return jnp.where(x[0] > -100, -0.5 * jnp.sum((x - mean) ** 2), jnp.nan)


TARGET = flowlib.Target(normal, 1, (2.0,))


def start_at(key, shift):
    return flows.Affine(shift, 1.0)


def test_every_seed_finds_the_target_and_its_loss_is_minus_log_z():
    runs = sweep(KEY, TARGET, start_at, [0.0, 1.0], num_seeds=3, **OPTIONS)
    assert list(runs) == [0.0, 1.0]
    for run in [*runs[0.0], *runs[1.0]]:
        assert run.loss == pytest.approx(-0.5 * np.log(2 * np.pi), abs=0.01)
        assert run.draws.mean() == pytest.approx(2, abs=0.1)
    assert len({run.fit.losses[0] for run in runs[0.0]}) == 3


def test_a_run_does_not_depend_on_the_rest_of_the_sweep():
    many = sweep(KEY, TARGET, start_at, [0.0, 1.0], num_seeds=3, **OPTIONS)
    one = sweep(KEY, TARGET, start_at, [1.0], num_seeds=1, **OPTIONS)
    np.testing.assert_array_equal(one[1.0][0].draws, many[1.0][0].draws)


def test_a_diverged_run_ranks_last_and_spares_the_others():
    runs = sweep(KEY, TARGET, start_at, [-500.0, 0.0], num_seeds=1, **OPTIONS)
    (lost,), (kept,) = runs.values()
    assert lost.fit is None and lost.loss == np.inf and np.isnan(lost.draws).all()
    assert kept.loss < 0
