import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads
from numpyro import handlers
from scipy import stats

import flowlib
from flowlib import flows
from tests.families import FAMILIES, shaken

CASES = [
    pytest.param(name, dim, marks=() if dim == 2 else pytest.mark.slow)
    for name in FAMILIES
    for dim in (1, 2, 5, 50)
    if dim > 1 or not name.endswith("coupling")
]


@functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
def examine(flow, z):
    """Everything in one program, since compiling is nearly all of this test's time."""

    def point(z):
        def both(z):
            x, log_det = flow.forward_and_log_det(z)
            return jnp.append(x, log_det), (x, log_det)

        def back(x):
            z, log_det = flow.inverse_and_log_det(x)
            return jnp.sum(z) + log_det, (z, log_det)

        slopes, (x, log_det) = jax.jacfwd(both, has_aux=True)(z)
        gradient, (again, inverse_log_det) = jax.grad(back, has_aux=True)(x)
        return x, slopes[:-1], slopes[-1], log_det, again, inverse_log_det, gradient

    return jax.vmap(point)(z)


@pytest.mark.parametrize(("name", "dim"), CASES)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**31))
def test_every_family_is_a_bijection_with_the_log_det_of_its_jacobian(
    name, dim, seed, tmp_path, x64
):
    flow = shaken(FAMILIES[name](jax.random.key(0), dim), seed)
    flowlib.save(tmp_path / "flow", flow)
    loaded = flowlib.load(tmp_path / "flow")
    assert jax.tree.all(jax.tree.map(np.array_equal, flow, loaded))

    z = np.random.default_rng(seed).normal(0, 1.5, (3 if dim < 50 else 1, dim))
    found = map(np.asarray, examine(loaded, z))
    x, jacobian, slope, log_det, again, inverse_log_det, gradient = found
    np.testing.assert_allclose(log_det, np.linalg.slogdet(jacobian)[1], atol=1e-6)
    # A shaken flow can be so flat that rounding x to float64 moves z further than is allowed.
    assume((np.abs(np.linalg.inv(jacobian)) @ np.abs(x)[..., None]).max() * 2**-53 < 1e-7)
    np.testing.assert_allclose(again, z, atol=1e-6)
    np.testing.assert_allclose(inverse_log_det, -log_det, atol=1e-5)
    # The chain rule ties the inverse's gradient to the forward map's.
    np.testing.assert_allclose(
        np.einsum("nij,ni->nj", jacobian, gradient), 1 - slope, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow
def test_density_integrates_to_one_and_serves_in_a_plate(name, key):
    flow = shaken(FAMILIES[name](key, 2), 1, 0.4)

    def model():
        with numpyro.plate("outer", 32, dim=-2), numpyro.plate("inner", 32):
            numpyro.sample("x", flow.to_distribution())

    site = handlers.trace(handlers.seed(model, 0)).get_trace()["x"]
    draws = np.asarray(site["value"]).reshape(-1, 2)
    assert site["value"].shape == (32, 32, 2)
    log_prob = np.asarray(flow.log_prob(draws))
    stored = site["fn"].log_prob(site["value"], site["intermediates"])
    np.testing.assert_allclose(np.ravel(stored), log_prob, atol=5e-3)

    axes = [
        c + s * np.sinh(np.linspace(-3.2, 3.2, 160))
        for c, s in zip(draws.mean(0), draws.std(0), strict=True)
    ]
    density = np.exp(flow.log_prob(np.stack(np.meshgrid(*axes, indexing="ij"), -1)))
    assert np.trapezoid(np.trapezoid(density, axes[1]), axes[0]) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("name", ["spline", "mixture"])
@pytest.mark.slow
def test_draws_map_back_to_a_standard_normal(name, key, x64):
    flow = shaken(FAMILIES[name](key, 2), 2)
    x, log_prob = flow.sample_and_log_prob(key, 2048)
    np.testing.assert_allclose(log_prob, flow.log_prob(x), atol=1e-6)
    assert all(
        stats.kstest(column, "norm").pvalue > 1e-3 for column in np.asarray(flow.inverse(x)).T
    )


@pytest.mark.parametrize("name", ["spline", "bnaf", "mixture"])
@pytest.mark.slow
def test_tails_are_not_cut_off(name, key, x64):
    flow = shaken(FAMILIES[name](key, 2), 3, 0.3)
    z = np.array([[25.0, -3.0], [-9.0, 9.0]])
    np.testing.assert_allclose(flow.inverse(flow.forward(z)), z, rtol=1e-5)


def test_jacobians_come_singly_and_in_batches_and_invert_each_other(key):
    flow = shaken(FAMILIES["composite"](key, 3), 0)
    z = np.random.default_rng(0).normal(size=(2, 4, 3))
    x, jacobian = flow.forward_and_jacobian(z)
    np.testing.assert_allclose(
        jacobian @ flow.inverse_jacobian(x), np.tile(np.eye(3), (2, 4, 1, 1)), atol=1e-4
    )
    np.testing.assert_allclose(flow.jacobian(z[1, 2]), jax.jacrev(flow.forward)(z[1, 2]), atol=1e-5)
    np.testing.assert_allclose(flow.inverse_and_jacobian(x)[0], z, atol=1e-4)


def test_gradients_are_finite_at_a_radial_centre():
    radial = flows.Radial([1.0, 2.0], 0.5, 1.0)
    centre = jnp.array([1.0, 2.0])
    np.testing.assert_allclose(radial.jacobian(centre), 3 * np.eye(2))
    gradients = jax.grad(lambda f, x: f.forward_and_log_det(x)[1] + f.log_prob(x), (0, 1))(
        radial, centre
    )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


def test_affine_keeps_float64_units_whatever_the_mode():
    flow = flows.Affine(1e6 + 0.001, 1e-3)
    with jax.enable_x64(True):
        assert float(flow.forward([1.0])[0]) == pytest.approx(1e6 + 0.002, abs=1e-9)
    assert float(flow.forward([1.0])[0]) == pytest.approx(1e6 + 0.002, abs=1e-9)


def test_another_seed_or_number_of_draws_compiles_nothing(key, compilations):
    other = jax.random.key(1)
    flows.planar(key, 7).sample(key, 500)
    assert compilations
    compilations.clear()
    assert flows.planar(other, 7).sample(other, 3001).shape == (3001, 7)
    assert compilations == []


def test_the_same_key_gives_the_same_draws_inside_and_outside_jit(key):
    flow = flows.Affine([1.0, 2.0], 3.0)
    np.testing.assert_allclose(
        jax.jit(lambda: flow.sample(key, 5))(), flow.sample(jax.random.PRNGKey(0), 5), rtol=1e-5
    )


def test_trajectories_run_from_the_base_to_the_flow(key):
    flow = flows.Chain([shaken(FAMILIES["continuous"](key, 2), 0), flows.Affine([5.0, 5.0], 2.0)])
    z = np.array([[0.3, -1.0], [2.0, 0.5]])
    paths = flows.trajectories(flow, z)
    np.testing.assert_allclose(paths[:, 0], 5 + 2 * z, atol=1e-5)
    np.testing.assert_allclose(paths[:, -1], flow.forward(z), atol=1e-4)


def test_methods_of_flows_and_targets_can_be_jitted_as_they_are():
    flow, target = flows.Affine([1.0, 2.0], 3.0), flowlib.targets.gaussian_mixture([[0.0, 0.0]], 1)
    np.testing.assert_allclose(jax.jit(flow.forward)(jnp.ones(2)), [4, 5])
    assert jax.jit(target.log_density)(jnp.zeros(2)) == pytest.approx(-np.log(2 * np.pi))


@pytest.mark.parametrize(
    ("name", "dim"),
    # Only a continuous flow has other code for the line and the plane.
    [*((name, 3) for name in FAMILIES), ("continuous", 1), ("continuous", 2), ("spline", 1)],
)
@pytest.mark.slow
def test_every_method_works_when_called_from_plain_python(name, dim, key, x64):
    """Outside `jit` flowlib compiles a method in its own way, which the tests above do not meet."""
    flow = shaken(FAMILIES[name](key, dim), 0, 0.3)
    x, log_prob = flow.sample_and_log_prob(key, 7)
    z, inverse_log_det = flow.inverse_and_log_det(x)
    again, log_det = flow.forward_and_log_det(z)
    jacobian = np.asarray(flow.jacobian(z), float)
    pairs = [
        (flow.sample(key, 7), x),
        (again, x),
        (flow.forward(z), x),
        (flow.forward_and_jacobian(z)[0], x),
        (flow.inverse(x), z),
        (flow.inverse_and_jacobian(x)[0], z),
        (log_det, np.linalg.slogdet(jacobian)[1]),
        (inverse_log_det, -np.asarray(log_det)),
        (flow.inverse_jacobian(x), np.linalg.inv(jacobian)),
        (log_prob, stats.norm.logpdf(z).sum(-1) - np.asarray(log_det)),
        (flow.log_prob(x), log_prob),
        (flow.to_distribution().log_prob(x), log_prob),
        (flow.to_transform().inv(x), z),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, atol=1e-6, rtol=1e-6)


def test_a_continuous_flow_is_inverted_in_three_dimensions_in_float32(key):
    flow, z = flows.continuous(key, 3), np.random.default_rng(0).normal(size=(7, 3))
    np.testing.assert_allclose(flow.inverse(flow.forward(z)), z, atol=1e-4)


@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.slow
def test_a_continuous_flow_in_the_plane_has_the_derivatives_that_differences_give(key, x64, dim):
    flow = jax.tree.map(lambda leaf: np.asarray(leaf, float), flows.continuous(key, dim))

    def outputs(flow, z):
        x, log_det = flow.forward_and_log_det(z)
        return jnp.append(x, log_det)

    z = np.array([0.3, -0.8])[:dim]
    check_grads(jax.jit(lambda z: outputs(flow, z)), (z,), order=2, modes=["rev"], eps=1e-6)
    check_grads(jax.jit(outputs), (flow, z), order=1, eps=1e-7)


@pytest.mark.parametrize("times", [[0.0], np.linspace(0, 1, 300), np.zeros((2, 2))])
def test_a_grid_of_times_that_no_file_could_hold_is_refused_at_once(times, key):
    with pytest.raises(ValueError, match="times must list 2 to 257"):
        flows.ContinuousFlow(flows.continuous(key, 2).field, times)
