"""A density that runs under `guards`, one point at a time."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.models import guards, jaxprs, row_loop
from flowlib.runtime.arrays import AnyArray
from flowlib.targets.density import Arguments, Density, value_at


class Guarded(Density):
    """A user's density, where a loop that runs too long or a callback that raises gives NaN."""

    unguarded: Density
    max_iterations: np.int32 = np.int32(guards.MAX_ITERATIONS)
    """Of any one `while_loop`. It is data, so another limit needs no compilation."""
    fixes_float32: bool = eqx.field(static=True, default=False)

    def __call__(self, x: Array) -> Array:
        return guards.differentiable(lambda x: self.unguarded(x), x, self.max_iterations)

    @property
    def arguments(self) -> Arguments:
        return self.unguarded.arguments

    @property
    def is_float32(self) -> bool:
        return self.fixes_float32 or self.unguarded.is_float32

    def at(self, points: AnyArray) -> Array:
        return jnp.asarray(row_loop.map_points(value_at, self, points))

    def for_a_loop(self, dim: int) -> Callable[[Array], Array]:
        return jaxprs.hoisted(lambda x: self(x), jnp.zeros(dim))

    def with_max_iterations(self, limit: int) -> "Guarded":
        return dataclasses.replace(self, max_iterations=np.int32(limit))


def max_iterations(density: Density) -> int:
    """The limit on the loops of any density."""
    return int(density.max_iterations) if isinstance(density, Guarded) else guards.MAX_ITERATIONS
