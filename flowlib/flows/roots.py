"""Root-finding for the layers whose inverse has no closed form."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from flowlib.flows import matrices

Function = Callable[[Array], Array]
State = Any  # a tuple of arrays


def bracketed(function: Function, low: Array, high: Array) -> Array:
    """The root of an increasing scalar function that changes sign between low and high.

    Newton's method, with a bisection whenever a step would leave the bracket or fails to halve
    the one before. Not differentiable: see `implicit`.
    """
    epsilon = jnp.finfo(low.dtype).eps

    def unfinished(state: State) -> Array:
        x, _, _, last, count = state
        return (last > 2 * epsilon * (jnp.abs(x) + 1e-3)) & (count < 200)

    def refine(state: State) -> State:
        x, low, high, last, count = state
        value, slope = jax.jvp(function, (x,), (jnp.ones_like(x),))
        low, high = jnp.where(value < 0, x, low), jnp.where(value > 0, x, high)
        newton = x - value / slope
        trusted = (newton >= low) & (newton <= high) & (jnp.abs(newton - x) < 0.5 * last)
        new = jnp.where(value == 0, x, jnp.where(trusted, newton, 0.5 * (low + high)))
        return new, low, high, jnp.abs(new - x), count + 1

    start = (0.5 * (low + high), low, high, 2 * (high - low), jnp.int32(0))
    return jax.lax.while_loop(unfinished, refine, start)[0]


def newton(function: Function, guess: Array) -> Array:
    """A root of a vector function near a guess, halving any step that does not help."""
    epsilon = jnp.finfo(guess.dtype).eps

    def unfinished(state: State) -> Array:
        x, _, step, count = state
        return (jnp.abs(step).max() > 8 * epsilon * (1 + jnp.abs(x).max())) & (count < 40)

    def refine(state: State) -> State:
        x, error, step, count = state
        trial = jnp.where(count == 0, x, x - step)
        value, jacobian = value_and_jacobian(function, trial)
        size = jnp.sum(value**2)
        better = size < error
        step = jnp.where(better, matrices.solve(jacobian, value), 0.5 * step)
        return jnp.where(better, trial, x), jnp.where(better, size, error), step, count + 1

    infinite = jnp.full_like(guess, jnp.inf)
    x, _, step, _ = jax.lax.while_loop(
        unfinished, refine, (guess, infinite[0], infinite, jnp.int32(0))
    )
    return jnp.where(jnp.isfinite(step), x - step, x)


def implicit(function: Function, like: Array, find: Callable[[], Array]) -> Array:
    """The root that `find()` returns, with derivatives from the implicit function rule."""

    def tangent(linear: Function, y: Array) -> Array:
        if y.ndim == 0:
            return y / linear(jnp.ones_like(y))
        return matrices.solve(jax.jacfwd(linear)(jnp.zeros(y.shape, y.dtype)), y)

    return jax.lax.custom_root(function, like, lambda *_: find(), tangent)


def value_and_jacobian(function: Function, x: Array) -> tuple[Array, Array]:
    """Both from one forward pass."""
    jacobian, value = jax.jacfwd(lambda x: (function(x),) * 2, has_aux=True)(x)
    return value, jacobian
