"""What `nuts`, `neutra` and `importance_sample` say of a run that cannot be trusted."""

import dataclasses
import pickle

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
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
    assert [problem.code for problem in findings.low_bfmi({"energy": energy})] == expected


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


def pressures(x, y):
    mean, noise = (
        numpyro.sample("mean", dist.Normal(0, 5)),
        numpyro.sample("noise", dist.HalfNormal(2)),
    )
    with numpyro.plate("row", len(y)):
        numpyro.sample("pressure", dist.LogNormal(mean * x, noise), obs=y)


WIDE = flows.Affine([0.0, 0.0], 1.0)
SAMPLERS = {
    "infer": lambda target: flowlib.infer(KEY, target, **QUIET),
    "nuts": lambda target: flowlib.nuts(KEY, target, **QUIET),
    "neutra": lambda target: flowlib.neutra(KEY, target, WIDE, **QUIET),
    "importance_sample": lambda target: flowlib.importance_sample(KEY, target, WIDE, 100),
    "fit_variational": lambda target: flowlib.fit_variational(KEY, target, WIDE, **QUIET),
}


@pytest.mark.filterwarnings("ignore:Out-of-support")
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    ("x", "y", "words"),
    [
        ([1, 1, 1], [1, np.nan, 2], r"'pressure' observes a missing value \(NaN\) in row 1 "),
        ([1, 1, np.nan], [1, 1, 2], "'pressure' has no finite density in row 2 "),
        ([1, 1, 1], [-1, 1, -2], "'pressure' has no finite density in row 0 .*1 more"),
    ],
)
def test_every_sampler_names_the_site_and_the_row_that_spoil_the_density(sampler, x, y, words):
    target = flowlib.Target.from_numpyro(pressures, (np.array(x, float), np.array(y, float)))
    with pytest.raises((ValueError, flowlib.TrainingDiverged), match=words):
        SAMPLERS[sampler](target)


def test_weighted_draws_are_in_the_models_own_units():
    def model():
        numpyro.deterministic("double", 2 * numpyro.sample("rate", dist.Gamma(3, 1)))

    target = flowlib.Target.from_numpyro(model)
    draws = flowlib.importance_sample(KEY, target, flows.Affine(1.0, 1.0), 20_000)
    for own in (draws, pickle.loads(pickle.dumps(draws))):
        np.testing.assert_allclose(own.samples["rate"], np.exp(own.unconstrained[:, 0]))
        assert own.weights @ own.samples["rate"] == pytest.approx(3, abs=0.05)
        assert own.resample(KEY, 5000)["double"].mean() == pytest.approx(6, abs=0.15)
