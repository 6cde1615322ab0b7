"""Every public call gives the right result for odd input, or an error that names the argument."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import flowlib
from flowlib import Target, flows, targets
from tests import models

KEY = jax.random.key(0)
FLOW = flows.Affine([1.0, 2.0], 2.0)
TARGET = targets.crescent()
DRAWS = np.random.default_rng(0).normal(size=(50, 2))
HOLED = np.where(np.arange(50)[:, None] == 17, np.nan, DRAWS)

KEYED = [
    lambda key: flows.iaf(key, 2),
    lambda key: flows.bnaf(key, 2),
    lambda key: flows.planar(key, 2),
    lambda key: flows.radial(key, 2),
    lambda key: flows.spline(key, 2),
    lambda key: FLOW.sample(key, 2),
    lambda key: TARGET.sample(key, 2),
    lambda key: flowlib.fit_flow_matching(key, DRAWS),
    lambda key: flowlib.fit_max_likelihood(key, DRAWS),
    lambda key: flowlib.fit_variational(key, TARGET),
    lambda key: flowlib.nuts(key, TARGET),
    lambda key: flowlib.neutra(key, TARGET, FLOW),
    lambda key: flowlib.infer(key, TARGET),
    lambda key: flowlib.importance_sample(key, TARGET, FLOW, 5),
]
COUNTED = [
    ("dim", lambda n: flows.spline(KEY, n)),
    ("dim", lambda n: flows.continuous(KEY, n)),
    ("dim", lambda n: Target(jnp.sum, n)),
    ("dim", lambda n: targets.funnel(n)),
    ("num_layers", lambda n: flows.iaf(KEY, 2, num_layers=n)),
    ("hidden", lambda n: flows.bnaf(KEY, 2, hidden=[n])),
    ("n", lambda n: FLOW.sample(KEY, n)),
    ("n", lambda n: TARGET.sample(KEY, n)),
    ("n", lambda n: flowlib.importance_sample(KEY, TARGET, FLOW, n)),
    ("num_steps", lambda n: flowlib.fit_variational(KEY, TARGET, num_steps=n)),
    ("batch_size", lambda n: flowlib.fit_flow_matching(KEY, DRAWS, batch_size=n)),
    ("num_samples", lambda n: flowlib.nuts(KEY, TARGET, num_samples=n)),
    ("num_chains", lambda n: flowlib.neutra(KEY, TARGET, FLOW, num_chains=n)),
    ("num_samples", lambda n: flowlib.infer(KEY, TARGET, num_samples=n)),
    ("num_particles", lambda n: flowlib.infer(KEY, TARGET, num_particles=n)),
]


@pytest.mark.parametrize("call", KEYED)
def test_an_integer_where_a_key_belongs(call):
    with pytest.raises(TypeError, match=r"key must be .* jax.random.key\(0\)"):
        call(42)


@pytest.mark.parametrize("bad", [0, -3, 2.5, 10**12])
@pytest.mark.parametrize(("name", "call"), COUNTED)
def test_a_count_that_is_not_positive_or_is_past_its_limit(name, call, bad):
    with pytest.raises((ValueError, TypeError), match=f"^{name} "):
        call(bad)


@pytest.mark.parametrize("fit", [flowlib.fit_flow_matching, flowlib.fit_max_likelihood])
@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (HOLED, r"1 rows with NaN or inf \(first: row 17\)"),
        (DRAWS.reshape(5, 10, 2), r"shape \(draws, dim\)"),
        (DRAWS[:1], "samples has 1 rows"),
        ([], "samples has 0 rows"),
        ([[1, 2], [3]], "rectangular"),
        (pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}), "real numbers"),
        (np.c_[DRAWS[:, 0], np.full(50, 0.1)], "Column 1 of samples is constant"),
    ],
)
def test_bad_draws(fit, samples, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(KEY, samples)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Target(lambda x: x**2, 2), r"scalar .* shape \(2,\)"),
        (lambda: Target(lambda x: np.linalg.norm(x), 2), "Use jax.numpy"),
        (lambda: Target(lambda x, y: x @ y, 2, DRAWS), "args must be a tuple"),
        (lambda: FLOW.forward([1, 2, 3]), r"z must have shape \(..., 2\)"),
        (lambda: FLOW.log_prob(HOLED), "x holds NaN"),
        (lambda: TARGET.log_density(DRAWS.T), "x must have shape"),
        (lambda: flows.Affine([0, 0], [1, 0]), "scale holds a zero"),
        (lambda: flows.iaf(KEY, 10_000), "past the limit"),
        (lambda: targets.checkerboard(-1), "sharpness"),
        (lambda: flowlib.pullback(targets.funnel(3), FLOW), "dimension 2 but the target has 3"),
        (
            lambda: flowlib.neutra(
                KEY, Target.from_numpyro(models.triangle), flows.Bounds([0, 0], [1, 1], 0.1)
            ),
            "flow has bounds",
        ),
        (lambda: flowlib.neutra(KEY, TARGET, None), "flow must be a Flow"),
        (lambda: flowlib.nuts(KEY, models.conjugate), "from_numpyro"),
        (lambda: flowlib.infer(KEY, models.conjugate, DRAWS[:, 0]), r"model_args=\(y,\)"),
        (lambda: flowlib.infer(KEY, targets.funnel(1001)), "limit of 1,000"),
        (lambda: flowlib.nuts(KEY, Target(lambda x: jnp.nan * x[0], 1)), "not finite at any point"),
        (lambda: flowlib.fit_max_likelihood(KEY, DRAWS, weights=-np.ones(50)), "weights"),
        (lambda: flowlib.save(FLOW, "flow"), "path first"),
    ],
)
def test_other_mistakes(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("form", [list, np.array, np.float64, jnp.array, pd.DataFrame])
def test_points_in_any_form_and_either_precision(form, wide):
    with jax.enable_x64(wide):
        x = FLOW.forward(form([[1, 2], [3, 4]]))
        assert x.dtype == (np.float64 if wide else np.float32)
        np.testing.assert_array_equal(x, [[3, 6], [7, 10]])
        assert FLOW.log_prob(np.zeros((0, 2))).shape == (0,)
        assert FLOW.log_prob([np.inf, 0]) == -np.inf


def test_fits_work_in_64_bit_mode_on_one_pandas_column(x64):
    column = pd.Series(np.random.default_rng(0).normal(1e6, 1e-3, 2000))
    small = {"num_steps": 200, "progress_bar": False}
    fits = [
        flowlib.fit_flow_matching(jax.random.PRNGKey(0), column, hidden=[8], **small),
        flowlib.fit_max_likelihood(KEY, column, flows.spline(KEY, 1, num_layers=1), **small),
    ]
    for fit in fits:
        x = np.asarray(fit.flow.sample(KEY, 2000))
        assert (x.mean() - 1e6, x.std()) == pytest.approx((0, 1e-3), abs=2e-4)
