"""Wild rows, codes for missing values and many decades must not spoil a fit."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI, Predictive, Trace_ELBO
from scipy import stats

import flowlib
from flowlib.flows import Chain
from flowlib.flows.units import standardise

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("fit", "rows", "wild", "value"),
    [(flowlib.fit_max_likelihood, 800, 1, 1e6), (flowlib.fit_flow_matching, 5000, 50, -9999)],
)
def test_wild_rows_leave_the_bulk_as_it_is(fit, rows, wild, value, key):
    x = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], rows)
    x[:wild, 1] = value
    draws = np.asarray(fit(key, x, num_steps=1000, progress_bar=False).flow.sample(key, 4000))
    assert stats.iqr(draws[:, 1]) == pytest.approx(1.349, abs=0.2)
    assert stats.spearmanr(draws)[0] == pytest.approx(0.786, abs=0.08)


def test_standardising_is_undone_exactly_and_tames_every_column(x64):
    normal = np.random.default_rng(0).normal(size=(2000, 3))
    x = np.column_stack([1e6 + normal[:, 0], np.exp(4 * normal[:, 1]), normal[:, 2]])
    x[0, 2] = 1e9
    standard, layers, _ = standardise(x)
    np.testing.assert_allclose(Chain(layers).forward(standard), x, rtol=1e-6, atol=1e-9)
    assert np.abs(standard).max() < 30 and (stats.iqr(standard, axis=0) > 0.5).all()


def test_a_fresh_guide_takes_trained_parameters(key):
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal()), 1), obs=y)

    trained = flowlib.AutoFlow(model)
    svi = SVI(model, trained, numpyro.optim.Adam(0.02), Trace_ELBO(8))
    params = svi.run(key, 300, 2.0, progress_bar=False).params
    with pytest.raises(ValueError, match="needs the model's arguments"):
        flowlib.AutoFlow(model).sample_posterior(key, params)
    with pytest.raises(ValueError, match="another flow"):
        flowlib.AutoFlow(model, flowlib.flows.planar(key, 1)).get_flow(params)
    for draws in (
        flowlib.AutoFlow(model).sample_posterior(key, params, 2.0, sample_shape=(2000,))["mean"],
        Predictive(flowlib.AutoFlow(model), params=params, num_samples=2000)(key, 2.0)["mean"],
        flowlib.AutoFlow(model).get_flow(params).sample(key, 2000),
    ):
        assert (draws.mean(), draws.std()) == pytest.approx((1, 0.5**0.5), abs=0.2)
