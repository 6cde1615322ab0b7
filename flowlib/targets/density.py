"""A log density as compiled code takes it: a function and its data, and nothing else."""

import collections
import dataclasses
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
from flowlib.models.program import Program, Programs, in_use, run, shape_of
from flowlib.runtime import checks, precision


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Fixed:
    """An argument that is no array, such as a size or a name."""

    value: Any


class Density(eqx.Module):
    """A function of one point, and its other arguments.

    A user's function may read more than its arguments: a global, or an attribute of its object.
    So it is traced when its target is made, and that trace is what runs from then on. Two densities
    share their compilations if they have the same function, the same trace and the same shapes.
    """

    function: Callable[..., Any] = eqx.field(static=True)
    args: tuple[Any, ...]
    programs: Programs | None = None
    """The traces of a user's function, with the data that it read. None if it is flowlib's own."""
    max_turns: Any = None
    """The most turns of any while loop in the function, or None if they need no limit."""

    @staticmethod
    def of(function: Callable[..., Any], dim: int, args: Sequence[Any]) -> "Density":
        """A user's log density, once it is seen to give a scalar."""
        leaves = jax.tree.map(_as_leaf, _keeping_order(tuple(args)), is_leaf=is_number_list)
        try:
            programs = _trace(function, dim, leaves)
        except Exception as error:
            where = f"on a point of shape ({dim},)"
            raise ValueError(explain("log_density", error, where)) from error
        out = in_use(programs).code.results["total"]
        if getattr(out, "shape", None) != ():
            got = f"shape {out.shape}" if hasattr(out, "shape") else type(out).__name__
            raise ValueError(
                f"log_density must return a scalar for one point; got {got}. Sum its terms."
            )
        if not jnp.issubdtype(out.dtype, jnp.floating):
            raise ValueError(f"log_density must return a real float; got {out.dtype}.")
        return Density(function, leaves, programs, np.int32(guards.MAX_TURNS))

    def with_sampler(self, sampler: Callable[..., Array], dim: int) -> "Density":
        """A user's `sampler(key, *args)` on this density's arguments, as a function of a key."""
        try:
            programs = _trace(sampler, None, self.args)
        except Exception as error:
            raise ValueError(explain("sampler", error, "on a key")) from error
        if (shape := getattr(in_use(programs).code.results["total"], "shape", None)) != (dim,):
            raise ValueError(f"sampler must return shape ({dim},); got {shape}.")
        return Density(sampler, self.args, programs)

    @property
    def narrow(self) -> bool:
        """Whether the function works in float32 only, as one that closes over float32 may."""
        return self.programs is not None and self.programs[1] is None

    def __call__(self, x: Array) -> Array:
        if self.max_turns is None:
            return self.unguarded(x)
        return guards.differentiable(lambda x: self.unguarded(x), x, self.max_turns)

    def unguarded(self, x: Array) -> Array:
        """The function's value, with none of `guards`."""
        if self.programs is None:
            return self.function(x, *self.arguments())
        return run(self.programs, "total", x, self.args)

    def __reduce__(self) -> tuple[Any, ...]:
        """A trace cannot be pickled, so the process that receives the function traces it again."""
        if self.programs is None:
            return Density, (self.function, self.args, None, self.max_turns)
        traced = in_use(self.programs)
        shape = traced.code.jaxpr.invars[0].aval.shape
        dim = shape[0] if shape else None
        if in_use(_trace(self.function, dim, self.args)).fingerprint() != traced.fingerprint():
            raise ValueError(
                "This target cannot be pickled, because something that its function reads has "
                "changed since it was made. Make it again, or pass its data in args."
            )
        return _traced_again, (self.function, dim, self.args, self.max_turns)

    def __deepcopy__(self, memo: object) -> "Density":
        return self

    def arguments(self) -> tuple[Any, ...]:
        """The arguments that follow the point. A density among them is left as it is."""

        def unwrapped(node: Any) -> Any:
            if isinstance(node, _Fixed):
                return node.value
            return node if isinstance(node, Density) else jnp.asarray(node)

        return jax.tree.map(
            unwrapped, self.args, is_leaf=lambda node: isinstance(node, _Fixed | Density)
        )


def _traced_again(
    function: Callable[..., Any], dim: int | None, args: tuple[Any, ...], max_turns: Any
) -> Density:
    return Density(function, args, _trace(function, dim, args), max_turns)


def _trace(function: Callable[..., Any], dim: int | None, args: tuple[Any, ...]) -> Programs:
    """The function in each precision in which it can be traced: at least one.

    Its first argument is a point of this dimension, or with no dimension a key.
    """

    def call(first: Array, args: tuple[Any, ...]) -> dict[str, Any]:
        return {"total": Density(function, args).unguarded(first)}

    precision.keep_conversions_apart()
    programs: dict[bool, Program] = {}
    for wide in (True, False):
        with jax.enable_x64(wide):
            shapes = jax.tree.map(lambda leaf: shape_of(leaf.shape, leaf.dtype), args)
            first = jax.eval_shape(jax.random.key, 0) if dim is None else shape_of([dim])
            try:
                programs[wide] = Program(call, first, shapes)
            except Exception:
                if not wide and not programs:
                    raise
    if (
        len(programs) == 2
        and getattr(programs[True].code.results["total"], "dtype", 0) == "float32"
    ):
        del programs[True]  # the function fixes float32 somewhere
    return programs.get(False), programs.get(True)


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
