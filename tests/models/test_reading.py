"""A user's program means under flowlib what it means under JAX."""

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import numpyro.distributions as dist
import optimistix
import pytest
from numpyro import factor, sample
from pytest import approx

import flowlib
from tests.running import KEY


def target_of(function):
    """The model whose log density is `function(m)`."""

    def model():
        factor("term", function(sample("m", dist.ImproperUniform(dist.constraints.real, (), ()))))

    return flowlib.Target.from_numpyro(model)


def value_and_slope(target, m):
    value, slope = jax.jit(jax.value_and_grad(target.log_density))(jnp.array([m]))
    return float(value), float(slope[0])


def test_data_inside_a_root_solver_are_never_stale():
    def root_with(data):
        solve = jax.jit(lambda m: jnp.mean(m + data))
        return lambda m: jax.lax.custom_root(
            lambda x: x - solve(m), m, lambda f, x: solve(m), lambda g, y: y / g(1.0)
        )

    for level in 0.0, 5.0:
        assert target_of(root_with(np.full(5, level))).log_density([1.0]) == approx(1 + level)


def test_a_loop_inside_a_root_solver_is_bounded():
    def density(x):
        def solve(f, guess):
            def step(state):
                return state[0] + 1, state[1] - 0.5 * f(state[1])

            return jax.lax.while_loop(lambda state: state[0] < 2**21, step, (0, guess))[1]

        return jax.lax.custom_root(lambda r: r - x[0], x[0], solve, lambda g, y: y / g(1.0))

    assert np.isnan(flowlib.Target(density, 1).log_density(np.ones(1)))


def test_writes_to_a_mutable_array_are_kept():
    def square(m):
        total = jax.new_ref(jnp.ones(()))
        total[...] += m**2
        return total[...]

    target = target_of(square)
    assert target.log_density(np.array([[1.0], [2.0], [3.0]])) == approx([2, 5, 10])
    assert value_and_slope(target, 3.0) == approx((10, 6))


def test_a_callback_of_equinox_is_called():
    def density(x):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return eqx.filter_pure_callback(np.square, x, result_shape_dtypes=like).sum()

    assert flowlib.Target(density, 2).log_density(np.array([1.0, 2.0])) == approx(5)


def test_a_linear_solve_that_fails_gives_nan_and_no_error():
    def first_entry(m):
        operator = lineax.MatrixLinearOperator(jnp.array([[m, 1.0], [0.0, 2.0]]))
        return lineax.linear_solve(operator, jnp.ones(2)).value[0]

    target = target_of(first_entry)
    assert value_and_slope(target, 2.0) == approx((0.25, -0.125))
    assert not np.isfinite(target.log_density([0.0]))


@pytest.mark.slow
def test_a_root_of_optimistix_has_its_implicit_derivative_and_gives_nan_if_there_is_none():
    def root(m):
        solver = optimistix.Newton(1e-6, 1e-6)
        return optimistix.root_find(lambda x, m: x**2 - m, solver, jnp.ones(()), m).value

    target = target_of(root)
    assert value_and_slope(target, 4.0) == approx((2, 0.25), rel=1e-4)
    assert not np.isfinite(target.log_density([-4.0]))


@pytest.mark.parametrize("sampler", [flowlib.infer, flowlib.nuts])
def test_an_option_that_stops_at_nan_is_named(sampler):
    target = flowlib.Target(lambda x: -x @ x, 1)
    with jax.debug_nans(True), pytest.raises(ValueError, match="jax_debug_nans"):
        sampler(KEY, target)


def test_an_edit_to_what_a_custom_derivative_reads_is_seen():
    factor_now = [1.0]

    @jax.custom_vjp
    def same(m):
        return m

    same.defvjp(lambda m: (m, None), lambda _, slope: (factor_now[0] * slope,))
    before = target_of(same)
    assert value_and_slope(before, 1.0) == (1, 1)
    factor_now[0] = 2.0
    after = target_of(same)
    assert value_and_slope(after, 1.0) == (1, 2)
