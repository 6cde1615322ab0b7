"""Whatever NumPyro's NUTS samples, `infer` samples."""

import subprocess
import sys

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import cond
from numpyro.infer.reparam import CircularReparam
from pytest import approx
from scipy import special, stats

import flowlib
from tests.running import KEY, codes, grid_mean, infer, mean

pytestmark = pytest.mark.slow

TIMES = np.linspace(0, 5, 12)


def test_a_gaussian_process():
    x = np.linspace(0, 5, 30)
    y = np.sin(2 * x) + np.random.default_rng(0).normal(0, 0.2, 30)

    def covariance(length, xp):
        return xp.exp(-((x - x[:, None]) ** 2) / (2 * length**2)) + 0.04 * xp.eye(30)

    def model(y):
        length = sample("length", dist.LogNormal())
        sample("y", dist.MultivariateNormal(jnp.zeros(30), covariance(length, jnp)), obs=y)

    grid = np.linspace(-3, 2, 500)
    each = [stats.multivariate_normal.logpdf(y, cov=covariance(np.exp(g), np)) for g in grid]
    result = infer(model, y)
    assert np.log(result.samples["length"]).mean() == approx(
        grid_mean(grid, each - grid**2 / 2), abs=0.03
    )
    assert not codes(result)


def test_odeint_with_its_defaults():
    def model(y):
        rate, capacity = sample("rate", dist.LogNormal()), sample("capacity", dist.LogNormal(2, 1))
        size = odeint(lambda n, t, r, k: r * n * (1 - n / k), 1.0, TIMES, rate, capacity)
        sample("y", dist.Normal(numpyro.deterministic("size", size), 0.1).to_event(1), obs=y)

    result = infer(model, 10 / (1 + 9 * np.exp(-1.2 * TIMES)))
    assert result.samples["rate"].mean() == approx(1.2, abs=0.02)
    assert not codes(result)


def test_diffrax_with_its_defaults():
    def model(y):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, n, r: -r * n), diffrax.Tsit5(), 0.0, 5.0, 0.1, 1.0,
            args=sample("rate", dist.LogNormal()), saveat=diffrax.SaveAt(ts=TIMES),
            stepsize_controller=diffrax.PIDController(1e-5, 1e-5),
        )  # fmt: skip
        sample("y", dist.Normal(solution.ys, 0.01).to_event(1), obs=y)

    result = infer(model, np.exp(-0.7 * TIMES))
    assert result.samples["rate"].mean() == approx(0.7, abs=0.01)
    assert not codes(result)


def outside(function, size):
    return lambda v: jax.pure_callback(
        lambda v: np.asarray(function(np.asarray(v)), v.dtype),
        jax.ShapeDtypeStruct((size,), v.dtype),
        v,
    )


@pytest.mark.filterwarnings("ignore:A callback raised")
def test_outside_code_that_has_no_vmap_method_and_raises_far_out():
    design, y = np.array([[1, 0.5], [0, 2], [1, -1]]), np.array([1.0, 2, 0])

    def solve(v):
        if np.abs(v).max() > 8:
            raise RuntimeError("did not converge")
        return design @ v

    forward = jax.custom_vjp(outside(solve, 3))
    forward.defvjp(lambda z: (forward(z), None), lambda _, g: (outside(design.T.dot, 2)(g),))

    def model(y):
        z = sample("z", dist.Normal().expand([2]).to_event(1))
        sample("y", dist.Normal(forward(z), 0.5).to_event(1), obs=y)

    exact = np.linalg.solve(np.eye(2) / 4 + design.T @ design, design.T @ y)
    assert mean(infer(model, y).samples["z"]) == approx(exact, abs=0.04)


def test_a_callbacks_captured_data_are_never_stale():
    def value(shift):
        def model():
            x = sample("x", dist.Normal().expand([1]))
            numpyro.factor("f", outside(lambda v: v + shift, 1)(x).sum())

        return flowlib.Target.from_numpyro(model).log_density([0.0]) - stats.norm.logpdf(0)

    assert (value(1.0), value(2.0)) == approx((1, 2))


def test_outside_code_with_no_gradient_is_refused_with_a_remedy():
    def model():
        numpyro.factor("f", outside(np.sin, 1)(sample("x", dist.Normal().expand([1]))).sum())

    with pytest.raises(flowlib.ModelError, match=r"'f'.*no gradient.*custom_vjp"):
        infer(model)


def test_a_while_loop():
    def model():
        a = sample("a", dist.LogNormal())
        root = jax.lax.while_loop(
            lambda v: jnp.abs(v * v - a) > 1e-5 * a, lambda v: (v + a / v) / 2, 1 + a
        )
        sample("y", dist.Normal(root, 0.2), obs=1.5)

    grid = np.linspace(-4, 3, 2000)
    exact = grid_mean(np.exp(grid), stats.norm(np.exp(grid / 2), 0.2).logpdf(1.5) - grid**2 / 2)
    assert infer(model).samples["a"].mean() == approx(exact, abs=0.06)


def test_a_model_that_works_in_float64_alone(x64):
    y = jnp.asarray(np.random.default_rng(0).normal(size=30))
    first = y[0]

    def model():
        rho = sample("rho", dist.Normal())
        means = jax.lax.scan(lambda last, now: (now, rho * last), first, y[1:])[1]
        level = jax.lax.scan(lambda level, _: (rho * level, None), first, None, length=3)[0]
        numpyro.deterministic("state", {"level": level, "pair": (rho, 2 * rho)})
        sample("y", dist.Normal(means, 1).to_event(1), obs=y[1:])

    draws = infer(model).samples
    assert draws["rho"].mean() == approx(float(y[1:] @ y[:-1] / (y[:-1] @ y[:-1] + 1)), abs=0.03)
    np.testing.assert_allclose(draws["state.pair.1"], 2 * draws["rho"])


def test_missing_rows_by_obs_mask():
    def model(y, seen):
        m = sample("m", dist.Normal(0, 100))
        with plate("row", 6):
            sample("y", dist.Normal(m, 1), obs=y, obs_mask=seen)

    y, seen = np.array([1.0, 2, 0, 3, 0, 2]), np.array([1, 1, 0, 1, 0, 1], bool)
    result = infer(model, y, seen)
    assert not codes(result)
    assert (result.samples["m"].mean(), result.samples["m"].std()) == approx((2, 0.5), abs=0.06)
    assert result.samples["y"].std((0, 1)) == approx(~seen * np.sqrt(1.25), abs=0.08)
    exact = stats.multivariate_normal(cov=np.eye(4) + 1e4).logpdf(y[seen])
    assert result.log_evidence == approx(exact, abs=0.05)
    assert result.predict(KEY)["y"].std((0, 1)) == approx(np.full(6, np.sqrt(1.25)), abs=0.08)


@pytest.mark.parametrize("config", [{}, {"angle": CircularReparam()}])
def test_an_angle_that_lies_across_its_seam(config):
    result = infer(handlers.reparam(lambda: sample("angle", dist.VonMises(3.0, 4.0)), config))
    assert not codes(result) and len(result.modes) == 1
    assert np.cos(result.samples["angle"] - 3).mean() == approx(
        special.i1(4) / special.i0(4), abs=0.02
    )
    row = next(line for line in result.summary().splitlines() if line.startswith("angle "))
    assert list(map(float, row.split()[1:3])) == approx([3, 0.546], abs=0.05)


def test_a_direction_on_a_sphere_is_refused_with_its_remedy():
    with pytest.raises(flowlib.ModelError, match=r"'heading'.*ProjectedNormalReparam"):
        infer(lambda: sample("heading", dist.ProjectedNormal(jnp.array([3.0, 0.0]))))


def test_a_prior_with_a_density_and_no_sampler(monkeypatch):
    def missing(*args):
        raise ImportError("needs another package")

    monkeypatch.setattr(dist.StudentT, "icdf", missing)
    result = infer(lambda: sample("s", dist.TruncatedDistribution(dist.StudentT(3, 0, 1), low=0.0)))
    assert np.median(result.samples["s"]) == approx(stats.t.ppf(0.75, 3), abs=0.08)
    assert result.log_evidence == approx(0, abs=0.03)


def test_a_latent_inside_cond():
    y = np.random.default_rng(0).normal(0, 4, 8)

    def branch(scale):
        return sample("theta", dist.Normal(0, scale).expand([8]).to_event(1))

    def model(y):
        tau = sample("tau", dist.HalfCauchy(5))
        sample("y", dist.Normal(cond(tau > 0, branch, branch, tau), 6).to_event(1), obs=y)

    tau = np.linspace(1e-4, 200, 200_000)
    fit = stats.norm.logpdf(y[:, None], 0, np.hypot(tau, 6)).sum(0)
    exact = grid_mean(tau, stats.halfcauchy.logpdf(tau, scale=5) + fit)
    assert infer(model, y).samples["tau"].mean() == approx(exact, abs=0.25)


def test_just_under_a_thousand_dimensions():
    result = infer(lambda: sample("x", dist.Normal().expand([990]).to_event(1)))
    assert result.samples["x"].std() == approx(1, abs=0.02)
    assert not codes(result)
    assert "observes nothing" in result.summary()


def test_rbg_keys_as_the_default():
    script = """
import jax, numpyro, numpyro.distributions as dist, flowlib
jax.config.update("jax_default_prng_impl", "rbg")
def model():
    numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal())), obs=2.0)
result = flowlib.infer(jax.random.key(0), model, progress_bar=False)
print(result.predict(jax.random.PRNGKey(1))["y"].mean())
"""
    assert float(subprocess.check_output([sys.executable, "-c", script])) == approx(1, abs=0.1)
