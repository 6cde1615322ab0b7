import copy
import functools
import pickle

import jax
import numpy as np
import pytest
from scipy import stats

import flowlib
from flowlib import flows, targets

PLANE = {
    "hard": (targets.checkerboard(None), 4),
    "soft": (targets.checkerboard(5.0), 5),
    "crescent": (targets.crescent(), 5),
    "mixture": (targets.gaussian_mixture([[-2, 0], [1, 1]], [0.5, 1.0], [1, 3]), 8),
}


@pytest.mark.parametrize("name", PLANE)
def test_normaliser_and_draws_agree_with_quadrature(name, key):
    target, reach = PLANE[name]
    axis = (np.arange(400) + 0.5) * reach / 200 - reach
    grid = np.stack(np.meshgrid(axis, axis, indexing="ij"), -1)
    mass = np.exp(np.asarray(target.log_density(grid)) - target.log_normalizer) * (reach / 200) ** 2
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    counts = np.histogram2d(*np.asarray(target.sample(key, 50_000)).T, 16, [[-reach, reach]] * 2)[0]
    assert np.abs(counts / 50_000 - mass.reshape(16, 25, 16, 25).sum((1, 3))).sum() / 2 < 0.02


@pytest.mark.parametrize(("sharpness", "filled"), [(20.0, 0.869), (40.0, 0.933), (None, 1.0)])
def test_mass_on_filled_cells(sharpness, filled, key):
    x = targets.checkerboard(sharpness).sample(key, 100_000)
    assert np.isfinite(targets.checkerboard(None).log_density(x)).mean() == pytest.approx(
        filled, abs=0.004
    )


def test_the_crescent_has_its_known_normaliser():
    assert targets.crescent().log_normalizer == pytest.approx(1.8775, abs=1e-4)


def test_the_soft_board_has_a_finite_slope_far_outside():
    slope = jax.grad(targets.checkerboard(40.0).log_density)(np.array([500.0, -300.0]))
    np.testing.assert_allclose(slope, [-40, 40], rtol=1e-3)


def test_the_funnel_is_its_definition(key):
    x = np.asarray(targets.funnel(4).sample(key, 4000))
    expected = stats.norm(0, 3).logpdf(x[:, 0]) + stats.norm(0, np.exp(x[:, :1] / 2)).logpdf(
        x[:, 1:]
    ).sum(1)
    np.testing.assert_allclose(targets.funnel(4).log_density(x), expected, atol=1e-3)
    assert stats.kstest(np.append(x[:, 0] / 3, x[:, 1] / np.exp(x[:, 0] / 2)), "norm").pvalue > 1e-3


def test_the_pullback_through_a_perfect_flow_is_a_standard_normal(key):
    target = targets.gaussian_mixture([[1.0, -2.0]], [[0.5, 3.0]])
    pulled = flowlib.pullback(target, flows.Affine([1.0, -2.0], [0.5, 3.0]))
    z = np.asarray(pulled.sample(key, 2000))
    np.testing.assert_allclose(pulled.log_density(z), stats.norm.logpdf(z).sum(1), atol=1e-4)
    assert stats.kstest(z.ravel(), "norm").pvalue > 1e-3


def test_a_target_keeps_the_data_that_it_was_made_with(key):
    class Problem:
        def log_density(self, x):
            return -0.5 * ((x - self.centre) ** 2).sum()

        def draw(self, key):
            return self.centre + jax.random.normal(key, (1,))

    problem, made = Problem(), []
    for centre in (0.0, 5.0, np.array([9.0]), np.array([-3.0])):
        problem.centre = centre
        made.append(flowlib.Target(problem.log_density, 1, sampler=problem.draw))
        made[-1].log_density([0.0])  # which compiles it
    problem.centre[0] = 100.0
    with pytest.raises(ValueError, match="has changed since it was made"):
        pickle.dumps(made[0])
    for target, centre in zip(made, (0, 5, 9, -3), strict=True):
        assert target.log_density(np.full((3, 1), centre + 1.0)) == pytest.approx(-0.5)
        assert target.sample(key, 4000).mean() == pytest.approx(centre, abs=0.06)


def test_a_target_made_again_from_a_jitted_function_sees_its_new_data():
    centre = [0.0]
    log_density = jax.jit(lambda x: -((x - centre[0]) ** 2).sum())
    for centre[0] in (0.0, 5.0):
        assert flowlib.Target(log_density, 1).log_density([0.0]) == -(centre[0] ** 2)


def test_exact_draws_take_a_key_of_any_generator():
    draws = targets.funnel(2).sample(jax.random.key(0, impl="rbg"), 4000)
    assert draws[:, 0].std() == pytest.approx(3, abs=0.12)


@pytest.mark.parametrize("passed", [copy.deepcopy, lambda own: pickle.loads(pickle.dumps(own))])
def test_a_plain_target_can_go_to_another_process(passed, key):
    for target in (
        targets.funnel(2),
        flowlib.pullback(PLANE["mixture"][0], flows.Affine([1, 2], 3)),
    ):
        assert passed(target).log_density([1.0, 2.0]) == target.log_density([1.0, 2.0])
        np.testing.assert_array_equal(passed(target).sample(key, 2), target.sample(key, 2))


def test_the_pullback_of_a_target_that_has_a_size_among_its_arguments(key):
    funnel, flow = targets.funnel(3), flows.Affine([1.0, 0.0, 0.0], 2.0)
    pulled, z = flowlib.pullback(funnel, flow), np.full(3, 0.5)
    assert pulled.log_density(z) == pytest.approx(funnel.log_density([2, 1, 1]) + 3 * np.log(2))
    assert pulled.sample(key, 4000)[:, 0].mean() == pytest.approx(-0.5, abs=0.1)


def test_other_data_need_no_compilation_but_another_derivative_gets_one(compilations):
    slope = [1.0]

    @jax.custom_jvp
    def identity(x):
        return x

    identity.defjvp(lambda x, moved: (x[0], slope[0] * moved[0]))

    def log_density(x, scale):
        return scale * identity(x).sum()

    gradient = jax.jit(lambda density: jax.grad(density)(np.ones(1)))
    assert gradient(flowlib.Target(log_density, 1, (2.0,)).density) == 2
    compilations.clear()
    assert np.asarray(gradient(flowlib.Target(log_density, 1, (3.0,)).density)) == 3
    assert compilations == []
    slope[0] = 5.0
    assert gradient(flowlib.Target(log_density, 1, (3.0,)).density) == 15


def test_a_plain_target_with_a_loop_has_a_gradient_and_a_limit():
    def log_density(x):
        return -jax.lax.while_loop(lambda y: y > 1, lambda y: y - 1, x[0])

    target = flowlib.Target(log_density, 1)
    assert jax.grad(target.log_density)(np.array([3.5])) == -1
    assert np.isnan(target.log_density([1e30]))
    assert jax.tree.structure(target) == jax.tree.structure(flowlib.Target(log_density, 1))


def test_a_loop_in_a_custom_derivative_has_a_limit_too():
    @jax.custom_vjp
    def total(x):
        return x.sum()

    def backward(x, slope):
        return (jax.lax.while_loop(lambda y: y[0] > 1, lambda y: y - 1, x),)

    total.defvjp(lambda x: (x.sum(), x), backward)
    assert np.isnan(jax.grad(flowlib.Target(total, 1).log_density)(np.array([1e30])))


@pytest.mark.parametrize("is_pulled_back", [False, True])
def test_a_large_fixed_covariance_is_factorised_outside_a_samplers_loop(is_pulled_back):
    def log_density(x, covariance):
        return jax.scipy.stats.multivariate_normal.logpdf(x, np.zeros(100), covariance)

    def in_a_loop(density):
        each = density.for_a_loop(100)
        return jax.lax.map(jax.grad(each), np.ones((3, 100)))

    target = flowlib.Target(log_density, 100, (2 * np.eye(100),))
    if is_pulled_back:
        target = flowlib.pullback(target, flowlib.flows.Affine(np.zeros(100), 1.0))
    density = target.density
    (loop,) = (e for e in jax.make_jaxpr(in_a_loop)(density).eqns if e.primitive.name == "scan")
    assert "cholesky" not in str(loop.params["jaxpr"])
    np.testing.assert_allclose(jax.jit(in_a_loop)(density), -0.5, rtol=1e-5)


@pytest.mark.parametrize(("real", "integer"), [(float, int), (np.float32, np.int32)])
def test_making_an_ordinary_target_leaves_jaxs_caches_alone(monkeypatch, real, integer):
    centre, rows = np.arange(3, dtype=real), np.array([2, 0], integer)

    def log_density(x):
        quadratic = jax.scipy.stats.multivariate_normal.logpdf(x, centre, np.eye(3))
        return quadratic + x[rows].sum() + x[0] * x[1:].sum() + x.at[1].set(0)[::2].prod()

    monkeypatch.delattr(jax, "clear_caches")
    assert flowlib.Target(log_density, 3).log_density(centre) == pytest.approx(-0.756816)


def test_a_jitted_method_is_a_density():
    class Normal:
        scale = 2.0

        @functools.partial(jax.jit, static_argnums=0)
        def log_density(self, x):
            return -((x / self.scale) ** 2).sum() / 2

    assert flowlib.Target(Normal().log_density, 2).log_density([2.0, 4.0]) == -2.5


def test_float32_points_are_evaluated_in_the_callers_precision(x64):
    assert flowlib.targets.funnel(3).log_density(np.ones(3, np.float32)).dtype == np.float64
