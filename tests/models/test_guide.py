"""`AutoFlow` among NumPyro's own tools."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.reparam import NeuTraReparam
from pytest import approx
from scipy import stats

import flowlib
from flowlib import flows
from tests import examples
from tests.families import shaken
from tests.running import KEY

pytestmark = pytest.mark.slow


def untrained(model, flow=None, *args):
    guide = flowlib.AutoFlow(model, flow)
    svi = SVI(model, guide, numpyro.optim.Adam(0.0), Trace_ELBO())
    return guide, svi.get_params(svi.init(KEY, *args))


def model():
    scale = sample("scale", dist.Gamma(3, 1))
    with plate("group", 2):
        numpyro.deterministic("twice", 2 * sample("effect", dist.Uniform(0, scale)))


def test_medians_and_quantiles_are_those_of_the_sites():
    guide, params = untrained(model, flows.Affine([1.0, 0.0, 0.0], 0.5))
    levels = [0.1, 0.9]
    assert guide.median(params)["scale"] == approx(np.e, rel=0.02)
    found = guide.quantiles(params, levels)
    assert np.asarray(found["scale"]) == approx(np.exp(stats.norm(1, 0.5).ppf(levels)), rel=0.03)
    assert found["effect"].shape == (2, 2)


def test_numpyros_neutra_samples_the_model_through_a_poor_flow():
    guide, params = untrained(model, shaken(flows.iaf(KEY, 3), 0, 0.4))
    neutra = NeuTraReparam(guide, params)
    mcmc = MCMC(NUTS(neutra.reparam(model)), num_warmup=500, num_samples=8000, progress_bar=False)
    mcmc.run(KEY)
    draws = mcmc.get_samples()
    assert draws["scale"].mean() == approx(3, abs=0.12)
    assert np.asarray(draws["effect"]).mean(0) == approx(1.5, abs=0.1)
    pushed = neutra.transform_sample(draws["auto_shared_latent"][:5])
    np.testing.assert_allclose(pushed["twice"], draws["twice"][:5], rtol=1e-4)


def with_a_param():
    sample("x", dist.Normal(numpyro.param("centre", 0.0)))


@pytest.mark.parametrize(
    ("unsuited", "args", "reason"),
    [
        (examples.nested, (), "once for each of the 3 entries"),
        (lambda: sample("x", dist.Normal().expand([4])), (), "once for each of the 4 entries"),
        (with_a_param, (), "param site 'centre'"),
        (handlers.scale(lambda: sample("x", dist.Gamma(2.0)), 2.0), (), "scale or mask"),
    ],
)
def test_a_model_that_numpyros_neutra_would_get_wrong_is_refused(unsuited, args, reason):
    neutra = NeuTraReparam(*untrained(unsuited, None, *args))
    with pytest.raises(flowlib.ModelError, match=f"{reason}.*flowlib.neutra"):
        jax.eval_shape(handlers.seed(neutra.reparam(unsuited), 0), *args)
