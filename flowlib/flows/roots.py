"""Root-finding for the layers whose inverse has no closed form.

JAX cannot differentiate these loops in reverse, and need not: wrap a call in `implicit`.

    root = implicit(residual, like=x, find=lambda: bracketed(residual, low, high))
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from flowlib.flows import matrices
from flowlib.runtime.arrays import Tree

Function: TypeAlias = Callable[[Array], Array]

MAX_BRACKETED_STEPS = 200
MAX_NEWTON_STEPS = 40


class _Bracket(NamedTuple):
    """The state of `bracketed`."""

    x: Array
    """The current estimate."""
    low: Array
    """The function is negative here."""
    high: Array
    """The function is positive here."""
    last_step: Array
    """How far the estimate last moved."""
    num_steps: Array


def bracketed(function: Function, low: Array, high: Array) -> Array:
    """The root of a scalar function, to rounding error.

    This is Newton's method, with a bisection whenever a step would leave the bracket or is not
    under half of the one before.

    Args:
        function: An increasing function of one number.
        low: A number below the root.
        high: A number above the root.
    """
    epsilon = jnp.finfo(low.dtype).eps

    def is_unfinished(state: _Bracket) -> Array:
        # The small constant lets a root at zero finish, where no relative tolerance could be met.
        tolerance = 2 * epsilon * (jnp.abs(state.x) + 1e-3)
        return (state.last_step > tolerance) & (state.num_steps < MAX_BRACKETED_STEPS)

    def refine(state: _Bracket) -> _Bracket:
        x = state.x
        value, slope = jax.jvp(function, (x,), (jnp.ones_like(x),))
        low = jnp.where(value < 0, x, state.low)
        high = jnp.where(value > 0, x, state.high)

        by_newton = x - value / slope
        is_inside = (by_newton >= low) & (by_newton <= high)
        is_converging = jnp.abs(by_newton - x) < 0.5 * state.last_step
        is_safe = is_inside & is_converging

        is_root = value == 0
        estimate = jnp.where(is_safe, by_newton, 0.5 * (low + high))
        estimate = jnp.where(is_root, x, estimate)
        return _Bracket(estimate, low, high, jnp.abs(estimate - x), state.num_steps + 1)

    middle = 0.5 * (low + high)
    start = _Bracket(middle, low, high, last_step=2 * (high - low), num_steps=jnp.int32(0))
    return jax.lax.while_loop(is_unfinished, refine, start).x


class _Newton(NamedTuple):
    """The state of `newton`."""

    x: Array
    """The best point so far."""
    error: Array
    """The squared length of the function's value there."""
    step: Array
    """What the next trial subtracts from x."""
    num_steps: Array


def newton(function: Function, guess: Array) -> Array:
    """A root of a vector function by Newton's method, halving any step that does not help.

    Args:
        function: From vectors to vectors of the same length.
        guess: A point near the root.
    """
    epsilon = jnp.finfo(guess.dtype).eps

    def is_unfinished(state: _Newton) -> Array:
        step_length = jnp.abs(state.step).max()
        tolerance = 8 * epsilon * (1 + jnp.abs(state.x).max())
        return (step_length > tolerance) & (state.num_steps < MAX_NEWTON_STEPS)

    def refine(state: _Newton) -> _Newton:
        # The first trial is the guess itself. Trying it in the loop compiles the function once.
        trial = jnp.where(state.num_steps == 0, state.x, state.x - state.step)
        value, jacobian = value_and_jacobian(function, trial)
        error = jnp.sum(value**2)

        is_better = error < state.error
        step = jnp.where(is_better, matrices.solve(jacobian, value), 0.5 * state.step)
        return _Newton(
            x=jnp.where(is_better, trial, state.x),
            error=jnp.where(is_better, error, state.error),
            step=step,
            num_steps=state.num_steps + 1,
        )

    infinite = jnp.full_like(guess, jnp.inf)
    start = _Newton(guess, error=infinite[0], step=infinite, num_steps=jnp.int32(0))
    end = jax.lax.while_loop(is_unfinished, refine, start)
    return jnp.where(jnp.isfinite(end.step), end.x - end.step, end.x)


def implicit(function: Function, like: Array, find: Callable[[], Array]) -> Array:
    """A root, with derivatives from the implicit function theorem.

    If f(x, θ) = 0 then ∂x/∂θ = −(∂f/∂x)⁻¹ ∂f/∂θ, however x was found.

    Args:
        function: f as a function of x. θ is whatever arrays it closes over.
        like: Any array of the root's shape and dtype.
        find: Returns the root. It is never differentiated.
    """

    def solve_linear(linear: Function, y: Array) -> Array:
        """The x with linear(x) = y."""
        if y.ndim == 0:
            return y / linear(jnp.ones_like(y))
        matrix = jax.jacfwd(linear)(jnp.zeros(y.shape, y.dtype))
        return matrices.solve(matrix, y)

    return jax.lax.custom_root(function, like, lambda *_: find(), solve_linear)


def value_and_jacobian(function: Callable[[Array], Tree], x: Array) -> tuple[Tree, Tree]:
    """A function's value and its Jacobian at x, from one forward pass."""

    def twice(x: Array) -> tuple[Tree, Tree]:
        value = function(x)
        return value, value  # JAX differentiates the first, and hands back the second

    jacobian, value = jax.jacfwd(twice, has_aux=True)(x)
    return value, jacobian
