"""A log density as compiled code takes it: a function of one point, and its data."""

import abc
import collections
import dataclasses
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from flowlib.runtime import batching, checks
from flowlib.runtime.arrays import AnyArray, with_new_views

Arguments = tuple[object, ...]
"""What follows the point in a call: pytrees of arrays, in which anything else is `Static`."""


class Density(eqx.Module):
    """A function of one point. It is a pytree whose leaves are the function's data.

    So it is passed to compiled code as an argument, and other data of the same shapes need no new
    compilation. A target's exact sampler is held in the same way, as a function of a random key.
    """

    @abc.abstractmethod
    def __call__(self, x: Array) -> Array:
        """The value at one point, inside compiled code."""

    @property
    @abc.abstractmethod
    def arguments(self) -> Arguments:
        """What the function is given after the point."""

    @property
    def is_float32(self) -> bool:
        """Whether the function fixes float32 somewhere, and so runs in that even in a sampler."""
        return False

    def at(self, points: AnyArray) -> Array:
        """The values at points shaped (..., dim)."""
        return batching.map_points(value_at, self, points)

    def for_a_loop(self, dim: int) -> Callable[[Array], Array]:
        """The same function, for a compiled loop that will call it many times.

        A model uses this to do its work on the data alone once, before the loop.
        """
        return self

    def with_max_iterations(self, limit: int) -> "Density":
        """The density with NaN wherever a `while_loop` in it would run for longer than this."""
        return self


class Formula(Density):
    """`function(x, *args)`, for a function of flowlib's own, which reads nothing else."""

    function: Callable[..., Array] = eqx.field(static=True)
    args: Arguments

    def __call__(self, x: Array) -> Array:
        return self.function(x, *self.arguments)

    @property
    def arguments(self) -> Arguments:
        return from_leaves(self.args)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """An argument that is not data, such as a size or a name. Each value is compiled apart."""

    value: object


def value_at(density: Density, x: Array) -> Array:
    """The log density at one point, which is −inf if that point is at infinity."""
    return jnp.where(jnp.isinf(x).any(), -jnp.inf, density(x.astype(float)))


def to_leaves(args: Sequence[object]) -> Arguments:
    """A user's arguments with their numbers as arrays, copied so that later edits do not count."""

    def as_leaf(value: object) -> object:
        if isinstance(value, jax.Array):
            return value
        if isinstance(value, float | list) or hasattr(value, "__array__"):
            return checks.to_numpy(value).copy()
        return Static(value)

    return jax.tree.map(as_leaf, _keeping_order(tuple(args)), is_leaf=checks.is_number_list)


def from_leaves(args: Arguments) -> Arguments:
    """The arguments as a function gets them. A density among them is left as it is."""

    def as_given(node: object) -> object:
        if isinstance(node, Static):
            return node.value
        return node if isinstance(node, Density) else jnp.asarray(node)

    args = with_new_views(args)
    return jax.tree.map(as_given, args, is_leaf=lambda node: isinstance(node, Static | Density))


def _keeping_order(tree: object) -> object:
    """JAX sorts the keys of a plain dict, but not those of an ordered one."""

    def as_ordered(node: object) -> object:
        if type(node) is not dict:
            return node
        return collections.OrderedDict((key, _keeping_order(value)) for key, value in node.items())

    def is_leaf(node: object) -> bool:
        return type(node) is dict or isinstance(node, eqx.Module) or checks.is_number_list(node)

    return jax.tree.map(as_ordered, tree, is_leaf=is_leaf)
