"""What `nuts`, `neutra` and `importance_sample` say of a run that cannot be trusted."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import flowlib
from flowlib import flows
from flowlib.sampling import findings
from tests.running import KEY, codes

QUIET = {"progress_bar": False}
NORMAL = flowlib.Target(lambda x: -jnp.sum(x**2) / 2, 1)
BOX = flows.Bounds([-1.0], [1.0], 0.05)


def test_bounds_that_cut_the_target_are_a_problem():
    assert "cut_off" in codes(flowlib.neutra(KEY, NORMAL, BOX, **QUIET))
    assert "cut_off" in codes(flowlib.importance_sample(KEY, NORMAL, BOX, 2000))


def test_bounds_that_are_the_targets_own_are_none():
    boxed = flowlib.Target(lambda x: jnp.where(jnp.abs(x[0]) < 1, -2 * x[0] ** 2, -jnp.inf), 1)
    assert "cut_off" not in codes(flowlib.importance_sample(KEY, boxed, BOX, 2000))


def test_a_proposal_with_light_tails_is_a_problem():
    assert "heavy_weights" in codes(
        flowlib.importance_sample(KEY, NORMAL, flows.Affine(0.0, 0.2), 5000)
    )


def test_few_draws_and_a_chain_that_never_moves_are_problems():
    result = flowlib.nuts(KEY, NORMAL, num_samples=50, **QUIET)
    assert "low_ess" in codes(result)
    x = result.unconstrained.copy()
    x[0] = 0.3
    assert "stuck" in codes(dataclasses.replace(result, unconstrained=x))


@pytest.mark.parametrize(("memory", "expected"), [(0.5, []), (0.97, ["low_bfmi"])])
def test_energy_that_changes_slowly_is_a_problem(memory, expected):
    noise = np.random.default_rng(0).normal(size=(4, 2000))
    energy = np.array([np.convolve(row, memory ** np.arange(200), "valid") for row in noise])
    assert [problem.code for problem in findings.slow_energy({"energy": energy})] == expected


def test_a_continuous_flow_that_folds_space_is_refused():
    class Rippled(flows.Part):
        """A field so steep that one step carries neighbouring points past each other."""

        dim = 1

        def __call__(self, t, x):
            return -3 * jnp.sin(4 * x)

    folded = flows.ContinuousFlow(Rippled(), np.array([0, 1], np.float32))
    with pytest.raises(ValueError, match="not a bijection"):
        flowlib.neutra(KEY, NORMAL, folded, **QUIET)
    with pytest.raises(ValueError, match="not a bijection"):
        flowlib.importance_sample(KEY, NORMAL, folded, 2000)
