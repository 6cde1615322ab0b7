import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import flowlib
from flowlib import ModelError, Target
from tests import examples

Y = np.array([0.3, 1.2, -0.4, 2.0])


def pointwise(target, x):
    return target.posterior.at(("pointwise",), np.array(x))["pointwise"]


def prior_and_total(model, x):
    found = Target.from_numpyro(model).posterior.at(("prior", "total"), np.array(x))
    return found["prior"], found["total"]


def conjugate_density(mu, y):
    return stats.norm(0, 2).logpdf(mu) + stats.norm(mu, 1).logpdf(y).sum()


@pytest.mark.parametrize(
    "form", [np.array, list, pd.Series, jnp.asarray, lambda y: pd.Series(y, [9, 3, 5, 1])]
)
def test_data_in_any_form_gives_the_same_density(form):
    target = Target.from_numpyro(examples.conjugate, (form(Y),))
    assert target.log_density([0.7]) == pytest.approx(conjugate_density(0.7, Y), rel=1e-5)


def test_a_model_may_call_numpy_and_pandas_on_its_data():
    def model(table, labels):
        mu = numpyro.sample("mu", dist.Normal().expand([len(np.unique(labels))]))
        numpyro.sample("y", dist.Normal(mu[labels.values], 1), obs=table["y"].to_numpy())

    target = Target.from_numpyro(model, (pd.DataFrame({"y": Y}), pd.Series([0, 1, 1, 0])))
    assert target.coordinate_names == ["mu[0]", "mu[1]"]
    assert target.log_density([0, 0]) == pytest.approx(
        stats.norm.logpdf([0, 0, *Y]).sum(), rel=1e-5
    )


def test_new_data_reuses_the_compilation_and_changes_the_answer(compilations):
    Target.from_numpyro(examples.conjugate, (Y,)).log_density([0.7])
    compilations.clear()
    value = Target.from_numpyro(examples.conjugate, (Y + 1,)).log_density([0.7])
    assert compilations == []
    assert value == pytest.approx(conjugate_density(0.7, Y + 1), rel=1e-5)


def test_data_hidden_inside_a_jitted_helper_is_never_stale():
    def value(data):
        def model():
            mu = numpyro.sample("mu", dist.Normal(0, 2))
            numpyro.factor("y", jax.jit(lambda mu: dist.Normal(mu, 1).log_prob(data).sum())(mu))

        return Target.from_numpyro(model).log_density([0.7])

    for data in (Y, Y + 1):
        assert value(data) == pytest.approx(conjugate_density(0.7, data), rel=1e-5)


def test_editing_data_afterwards_leaves_the_target_alone():
    y = Y.copy()
    target = Target.from_numpyro(examples.conjugate, (y,))
    y += 100
    assert target.log_density([0.7]) == pytest.approx(conjugate_density(0.7, Y), rel=1e-5)


def test_the_prior_part_includes_the_jacobian_of_its_constraint():
    def model():
        numpyro.sample("y", dist.Normal(0, numpyro.sample("s", dist.LogNormal())), obs=1.0)

    prior, total = prior_and_total(model, [0.5])
    assert prior == pytest.approx(stats.norm.logpdf(0.5), rel=1e-5)
    assert total - prior == pytest.approx(stats.norm(0, np.exp(0.5)).logpdf(1), rel=1e-5)


def test_unconstrain_undoes_constrain():
    target = Target.from_numpyro(examples.constrained)
    x = np.random.default_rng(0).normal(size=(2, 3, target.dim))
    sites = target.constrain(x)
    assert list(sites) == ["p", "chol", "cuts", "top", "below", "double"]
    assert (sites["below"] < sites["top"]).all()
    np.testing.assert_allclose(target.unconstrain(sites), x, atol=1e-4)


def test_scan_and_enumeration_match_closed_forms():
    level = np.array([0.1, 0.5, -0.2, 1.0])
    expected = (
        stats.norm.logpdf(np.diff(level, prepend=0)).sum() + stats.norm.logpdf(Y - level).sum()
    )
    assert Target.from_numpyro(examples.walk, (Y,)).log_density(level) == pytest.approx(
        expected, rel=1e-5
    )

    target = Target.from_numpyro(examples.enumerated, (Y,))
    each = np.log(0.3 * stats.norm(0.7, 1).pdf(Y) + 0.7 * stats.norm(-0.7, 1).pdf(Y))
    assert target.log_density([0.7]) == pytest.approx(
        each.sum() + stats.norm(0, 3).logpdf(0.7), rel=1e-5
    )
    np.testing.assert_allclose(pointwise(target, [0.7])["y"], each, rtol=1e-5)


def test_threads_that_build_targets_at_once_get_their_own():
    def build(shift):
        return float(Target.from_numpyro(examples.conjugate, (Y + shift,)).log_density([0.7]))

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(build, range(12)))
    np.testing.assert_allclose(found, [conjugate_density(0.7, Y + s) for s in range(12)], rtol=1e-5)


def counts():
    numpyro.sample("n", dist.Poisson(numpyro.sample("rate", dist.Exponential())))


def subsampled():
    mu = numpyro.sample("mu", dist.Normal())
    with numpyro.plate("rows", 4, subsample_size=2) as rows:
        numpyro.sample("y", dist.Normal(mu), obs=jnp.asarray(Y)[rows])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (counts, "Site 'n' is a discrete latent"),
        (subsampled, "Plate 'rows' is subsampled"),
        (lambda: numpyro.sample("y", dist.Normal(), obs=1.0), "no continuous latent"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (examples.conjugate, "missing 1 required positional argument: 'y'"),
        (lambda: bool(numpyro.sample("a", dist.Normal()) > 0), "jnp.where"),
    ],
)
def test_a_model_that_cannot_be_sampled_says_why(model, message):
    with pytest.raises(ModelError, match=message):
        Target.from_numpyro(model)


def test_noncentred_coordinates_hold_the_same_posterior(x64):
    def model():
        tau = numpyro.sample("tau", dist.LogNormal())
        with numpyro.plate("group", 3):
            a = numpyro.sample("a", dist.Normal(1, tau))
            tilt = tau * jnp.array([[1, 0], [0.5, 2]])
            b = numpyro.sample("b", dist.MultivariateNormal(a[:, None], scale_tril=tilt))
            numpyro.sample("y", dist.Normal(b.sum(-1)), obs=Y[:3])

    centred = Target.from_numpyro(model)
    other = centred.noncentred()
    raw = np.random.default_rng(0).normal(size=10)
    sites = other.constrain(raw)
    likelihood = stats.norm(np.sum(sites["b"], -1)).logpdf(Y[:3]).sum()
    assert other.log_density(raw) == pytest.approx(stats.norm.logpdf(raw).sum() + likelihood)
    np.testing.assert_allclose(sites["a"], 1 + np.exp(raw[0]) * raw[1:4])
    np.testing.assert_allclose(other.unconstrain(sites), raw)


def test_numpy_data_may_have_a_support_that_depends_on_a_latent():
    def model(y):
        numpyro.sample("y", dist.Uniform(0, numpyro.sample("top", dist.LogNormal())), obs=y)

    target = Target.from_numpyro(model, (np.array([1.0, 2.0]),))
    np.testing.assert_allclose(
        target.log_density([[0.0], [1.0]]), [-np.inf, stats.norm.logpdf(1) - 2], rtol=1e-6
    )


def test_a_scope_does_not_hide_the_jacobian_of_a_constraint():
    def model():
        with numpyro.handlers.scope(prefix="a"):
            numpyro.sample("scale", dist.Exponential())

    prior, total = prior_and_total(model, [0.7])
    assert (prior, total) == pytest.approx((0.7 - np.exp(0.7),) * 2, abs=1e-5)


def test_an_edited_custom_derivative_is_never_stale():
    def slope(factor):
        @jax.custom_jvp
        def bonus(x):
            return 3 * x

        bonus.defjvps(lambda dx, *_: factor * dx)

        def model():
            numpyro.factor("bonus", bonus(numpyro.sample("x", dist.Normal())))

        return jax.grad(Target.from_numpyro(model).log_density)(jnp.zeros(1))[0]

    assert (slope(2.0), slope(3.0)) == (2, 3)


def test_sites_inside_a_scan_are_known_to_depend_on_each_other():
    def hidden_chain(y):
        def step(state, observed):
            state = numpyro.sample("state", dist.Categorical(jnp.array([[0.9, 0.1]] * 2)[state]))
            numpyro.sample("y", dist.Normal(gap * state), obs=observed)
            return state, None

        gap = numpyro.sample("gap", dist.Normal())
        scan(step, 0, y)

    def drifting(y):
        numpyro.sample("first", dist.Normal())
        examples.walk(y)

    assert Target.from_numpyro(drifting, (Y,)).noncentred() is None
    assert pointwise(Target.from_numpyro(hidden_chain, (Y,)), [0.5]) == {}


def test_a_thread_that_holds_the_model_lock_is_not_blocked_by_one_that_waits_for_it():
    def model():
        numpyro.sample("x", dist.Normal())

    untraced = flowlib.Target.from_numpyro(model).posterior.model.read_again()
    waiting = threading.Thread(target=lambda: untraced.reference, daemon=True)

    def hold_and_build():
        with flowlib.model_lock:
            waiting.start()
            waiting.join(0.5)
            flowlib.Target.from_numpyro(model)

    holding = threading.Thread(target=hold_and_build, daemon=True)
    holding.start()
    holding.join(60)
    assert not holding.is_alive()
