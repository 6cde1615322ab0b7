"""A log density as compiled code takes it: a function and its data, and nothing else."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.models import guards
from flowlib.models.arguments import is_number_list
from flowlib.models.errors import explain
from flowlib.runtime import checks, precision


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Fixed:
    """An argument that is no array, such as a size or a name."""

    value: Any


class Density(eqx.Module):
    """A function of one point. Two with the same function and shapes share every compilation."""

    function: Callable[..., Any] = eqx.field(static=True)
    args: tuple[Any, ...]
    narrow: bool = eqx.field(static=True, default=False)
    """Whether the function works in float32 only, as one that closes over float32 arrays may."""
    max_turns: Any = None
    """The most turns of any while loop in the function, or None if it is flowlib's own."""

    @staticmethod
    def of(function: Callable[..., Any], dim: int, args: Sequence[Any]) -> "Density":
        """A user's function, once it is seen to give a scalar: in float64 if it can."""
        leaves = jax.tree.map(_as_leaf, _keeping_order(tuple(args)), is_leaf=is_number_list)
        plain = Density(function, leaves)
        precision.keep_conversions_apart()
        for wide in (True, False):
            with jax.enable_x64(wide):
                try:
                    point = jax.ShapeDtypeStruct((dim,), jnp.result_type(float))
                    out = jax.eval_shape(functools.partial(Density.unguarded), plain, point)
                    break
                except Exception as error:
                    if not wide:
                        where = f"on a point of shape ({dim},)"
                        raise ValueError(explain("log_density", error, where)) from error
        if getattr(out, "shape", None) != ():
            got = f"shape {out.shape}" if hasattr(out, "shape") else type(out).__name__
            raise ValueError(
                f"log_density must return a scalar for one point; got {got}. Sum its terms."
            )
        if not jnp.issubdtype(out.dtype, jnp.floating):
            raise ValueError(f"log_density must return a real float; got {out.dtype}.")
        narrow = not wide or out.dtype != np.float64
        return Density(function, leaves, narrow, np.int32(guards.MAX_TURNS))

    def __call__(self, x: Array) -> Array:
        if self.max_turns is None:
            return self.unguarded(x)
        return guards.differentiable(lambda x: self.unguarded(x), x, self.max_turns)

    def unguarded(self, x: Array) -> Array:
        """The function's value, with none of `guards`."""
        if not self.narrow or not precision.is_wide():
            return self.function(x, *self.arguments())
        point, plain = jax.tree.map(_narrowed, (x, Density(self.function, self.args)))
        with jax.enable_x64(False):
            value = plain.unguarded(point)
        return value.astype(float)

    def arguments(self) -> tuple[Any, ...]:
        """The arguments that follow the point."""
        return jax.tree.map(
            lambda a: a.value if isinstance(a, _Fixed) else jnp.asarray(a),
            self.args,
            is_leaf=lambda a: isinstance(a, _Fixed),
        )


def _keeping_order(tree: Any) -> Any:
    """JAX sorts the keys of a plain dict, but not those of an ordered one."""

    def ordered(node: Any) -> Any:
        if type(node) is not dict:
            return node
        return collections.OrderedDict((key, _keeping_order(value)) for key, value in node.items())

    def stop(node: Any) -> bool:
        return type(node) is dict or isinstance(node, eqx.Module) or is_number_list(node)

    return jax.tree.map(ordered, tree, is_leaf=stop)


def _as_leaf(value: Any) -> Any:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, float | list) or hasattr(value, "__array__"):
        return checks.to_numpy(value).copy()
    return _Fixed(value)


def _narrowed(leaf: Any) -> Array:
    leaf = jnp.asarray(leaf)
    return leaf.astype({"float64": "float32", "int64": "int32"}.get(leaf.dtype.name, leaf.dtype))
