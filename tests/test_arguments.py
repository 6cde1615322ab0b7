"""Every public call gives the right result for odd input, or an error that names the argument."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import flowlib
from flowlib import Target, flows, targets
from tests import examples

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
        (pd.DataFrame({"a": [1, 2], "zip": ["02139", "10001"]}), "no text or dates"),
        (pd.Series(pd.to_datetime(["2020-01-01", None, "2020-01-03"])), "no text or dates"),
        (np.ma.masked_invalid(HOLED), "first: row 17"),
        (np.ma.masked_equal([1.0, -999, 2], -999), "first: row 1"),
        (pd.DataFrame(HOLED).astype("Float64"), "first: row 17"),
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
                KEY, Target.from_numpyro(examples.triangle), flows.Bounds([0, 0], [1, 1], 0.1)
            ),
            "flow has bounds",
        ),
        (lambda: flowlib.neutra(KEY, TARGET, None), "flow must be a Flow"),
        (lambda: flowlib.nuts(KEY, examples.conjugate), "from_numpyro"),
        (lambda: flowlib.infer(KEY, examples.conjugate, DRAWS[:, 0]), r"model_args=\(y,\)"),
        (lambda: flowlib.infer(KEY, TARGET, max_gradients=10), "max_gradients must be at least"),
        (lambda: flowlib.infer(KEY, TARGET, checkpoint=True), "checkpoint must be"),
        (lambda: flowlib.infer(KEY, TARGET, init=[0, 1]), "init must be a dict"),
        (lambda: flowlib.infer(KEY, TARGET, init={"y": [0, 1]}), "init names 'y'"),
        (lambda: flowlib.infer(KEY, TARGET, init={"x": [0, 1, 2]}), r"must have shape \(2,\)"),
        (lambda: flowlib.nuts(KEY, Target(lambda x: jnp.nan * x[0], 1)), "not finite at any point"),
        (lambda: flowlib.fit_max_likelihood(KEY, DRAWS, weights=-np.ones(50)), "weights"),
        (lambda: flowlib.save(FLOW, "flow"), "path first"),
        (lambda: flowlib.save("flow", flows.Permutation()), "no indices"),
        (lambda: flowlib.save("flow", jax.tree.map(lambda a: a * np.nan, FLOW)), "holds NaN"),
        (
            lambda: flowlib.fit_max_likelihood(
                KEY, np.random.default_rng(0).dirichlet([2] * 3, 500)
            ),
            "follows from the others",
        ),
        (lambda: FLOW.forward([0, np.inf]), "z holds NaN or inf"),
        (lambda: Target(jnp.sum, 2, log_normalizer=np.nan), "log_normalizer"),
        (lambda: Target(jnp.sum, 2, sampler=lambda _: jnp.zeros(3)).sample(KEY, 1), "sampler"),
        (lambda: flowlib.fit_flow_matching(KEY, np.eye(65)), "samples has 65 columns"),
        (lambda: flowlib.fit_flow_matching(KEY, DRAWS, sigma_min=-1), "at least 0 and below 1"),
        (lambda: flowlib.AutoFlow(examples.walk, FLOW).sample_posterior(KEY, {}), "params"),
        (
            lambda: flowlib.fit_max_likelihood(
                KEY, DRAWS, flows.Chain([FLOW, flows.Bounds([0, 0], [1, 1], 0.1)])
            ),
            "outside the flow's Bounds",
        ),
        (
            lambda: Target.from_numpyro(examples.conjugate, (np.ma.masked_equal([1, 9], 9),)),
            "'y' observes a masked array",
        ),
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
        assert x.dtype == np.float64
        np.testing.assert_array_equal(x, [[3, 6], [7, 10]])
        assert FLOW.log_prob(np.zeros((0, 2))).shape == (0,)
        assert FLOW.log_prob([np.inf, 0]) == -np.inf


def test_the_type_of_a_result_depends_on_dtypes_and_not_on_values():
    for flow in (flows.Affine(0.0, 1.0), flows.Affine(1e9, 1e-3), flows.Invert(FLOW)):
        x = flow.sample(KEY, 3)
        assert (type(x), x.dtype) == (np.ndarray, np.float64)
    x = flows.planar(KEY, 2).sample(KEY, 3)
    assert isinstance(x, jax.Array) and x.dtype == np.float32


@pytest.mark.slow
def test_fits_work_in_64_bit_mode_on_one_pandas_column(x64):
    column = pd.Series(np.random.default_rng(0).normal(1e6, 1e-3, 2000))
    small = {"num_steps": 200, "progress_bar": False}
    fits = [
        flowlib.fit_flow_matching(jax.random.PRNGKey(0), column, hidden=[8], **small),
        flowlib.fit_max_likelihood(KEY, column, flows.spline(KEY, 1, num_layers=1), **small),
    ]
    for fit in fits:
        x = np.asarray(fit.flow.sample(KEY, 2000))
        assert (x.mean() - 1e6, x.std()) == approx((0, 1e-3), abs=2e-4)


@pytest.mark.parametrize("kind", ["Float64", "Int64", object])
def test_nullable_and_object_columns_are_read_as_numbers(kind):
    column = pd.Series([1, 2, 4]).astype(kind)
    expected = stats.norm(0, 2).logpdf(0.5) + stats.norm(0.5).logpdf([1, 2, 4]).sum()
    assert Target.from_numpyro(examples.conjugate, (column,)).log_density([0.5]) == approx(expected)
    assert Target(lambda x, y: x[0] * y.sum(), 1, (column.to_frame(),)).log_density([2]) == 14


def test_integers_past_32_bits_do_not_wrap():
    target = Target(lambda x, y: x[0] + y[0], 1, (np.array([3_000_000_000]),))
    assert target.log_density([0.0]) == approx(3e9)


def test_a_density_is_zero_at_infinity():
    assert targets.funnel(2).log_density([-np.inf, 0]) == -np.inf


@pytest.mark.parametrize(("shift", "scale"), [(1e9, 1.0), (1e6, 1e-3), (0, 1e-50)])
def test_a_flow_that_float32_cannot_hold_is_right_without_64_bit_mode(shift, scale):
    flow, truth = flows.Chain([flows.Affine(shift, scale)]), stats.norm(shift, scale)
    x = flow.sample(KEY, 1024)
    assert stats.kstest(x[:, 0], truth.cdf).pvalue > 1e-3
    np.testing.assert_allclose(flow.log_prob(x), truth.logpdf(x[:, 0]), atol=1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's data")
def test_sizes_past_their_limits_are_refused_under_a_cap_on_memory(tmp_path):
    script = Path(__file__).with_name("oversized.py")
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, timeout=300)
    assert (done.returncode, done.stdout.decode()) == (0, ""), done.stderr.decode()
