"""A user's own function, as it was when its target was made.

`jax.jit` traces a function at its first call and never looks again, so a global that changes later
is seen by some compilations and not by others. To keep a target one distribution, its function is
traced when the target is made, once in each precision, and every compilation calls that trace.
"""

import contextlib
import dataclasses
import gc
import hashlib
import numbers
import secrets
import types
import weakref
from collections.abc import Callable, Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

from flowlib.runtime import operations, precision
from flowlib.runtime.arrays import AnyArray, with_new_views
from flowlib.targets.density import Arguments, Density, from_leaves

NUMBERS_32 = frozenset({"float32", "int32", "uint32", "complex64"})
NUMBERS_64 = frozenset({"float64", "int64", "uint64", "complex128"})


@dataclasses.dataclass(frozen=True)
class Code:
    """A trace, as a function of its data and then the point. Equal ones share compilations."""

    jaxpr: ClosedJaxpr = dataclasses.field(compare=False, repr=False)
    digest: str
    """Of the text that XLA would be given for the value and its gradient."""
    unique: str
    """Usually empty. It is a random mark, so that no other target shares the compilation, where
    the text does not settle what is computed, as when the function calls back to Python."""


class Trace(eqx.Module):
    """A function's code in one precision, and the arrays that it read from outside."""

    code: Code = eqx.field(static=True)
    constants: tuple[AnyArray, ...]


class Traced(Density):
    """`function(x, *args)`, where x is a point or, if `dim` is None, a random key."""

    function: Callable[..., Array] = eqx.field(static=True)
    dim: int | None = eqx.field(static=True)
    args: Arguments
    float32: Trace | None
    float64: Trace | None

    @staticmethod
    def of(function: Callable[..., Array], dim: int | None, args: Arguments) -> "Traced":
        """Trace the function in each precision that it allows, or raise what it raises."""
        traces: dict[bool, Trace] = {}
        # The caller's precision comes last, so that JAX's caches are left fit for it: see `_trace`.
        for is_float64 in (not precision.is_float64(), precision.is_float64()):
            try:
                with jax.enable_x64(is_float64):
                    traces[is_float64] = _trace(function, dim, args)
            except Exception:
                if is_float64 == precision.is_float64() and not traces:
                    raise
        if len(traces) == 2 and traces[True].code.jaxpr.out_avals[0].dtype == np.float32:
            del traces[True]  # the function fixes float32 somewhere
        return Traced(function, dim, args, traces.get(False), traces.get(True))

    @property
    def trace(self) -> Trace:
        """The trace in the caller's precision, or else the only one that there is."""
        preferred = self.float64 if precision.is_float64() else self.float32
        chosen = preferred or self.float64 or self.float32
        assert chosen is not None
        return chosen

    @property
    def arguments(self) -> Arguments:
        return from_leaves(self.args)

    @property
    def is_float32(self) -> bool:
        return self.float64 is None

    def __call__(self, x: Array) -> Array:
        trace = self.trace
        given = with_new_views([*trace.constants, *jax.tree.leaves(self.args), x])
        with jax.enable_x64(trace is self.float64):
            expected = trace.code.jaxpr.in_avals
            inputs = [jnp.asarray(a, like.dtype) for a, like in zip(given, expected, strict=True)]
            (output,) = jaxpr_as_fun(trace.code.jaxpr)(*inputs)
        return jnp.asarray(output, float if eqx.is_inexact_array(output) else None)

    def __reduce__(self) -> tuple[object, ...]:
        """A trace cannot be pickled, so the process that receives the function traces it again."""
        then = self.trace
        now = Traced.of(self.function, self.dim, self.args).trace
        if then.code.digest != now.code.digest or not all(
            np.array_equal(old, new, equal_nan=True)
            for old, new in zip(then.constants, now.constants, strict=True)
        ):
            raise ValueError(
                "This target cannot be pickled, because something that its function reads has "
                "changed since it was made. Make it again, or pass its data in args."
            )
        return Traced.of, (self.function, self.dim, self.args)

    def __deepcopy__(self, memo: object) -> "Traced":
        return self


def _trace(function: Callable[..., Array], dim: int | None, args: Arguments) -> Trace:
    """The function's trace in the precision that is in force.

    JAX remembers its conversion of a NumPy array for as long as any trace holds it, whatever the
    precision. A function that reads a global array, and has been traced in the other precision,
    therefore gets the wrong conversion. The only remedy that leaves JAX as it is, is to clear its
    caches. `tests/runtime/test_precision.py` shows when JAX no longer needs it.
    """
    of_other_precision = NUMBERS_32 if precision.is_float64() else NUMBERS_64
    # A wrong conversion shows as a constant of the other precision, or as a clash of types.
    with contextlib.suppress(TypeError, ValueError):
        closed = _to_jaxpr(function, dim, args)
        suspects = [
            weakref.ref(array)
            for array in _numpy_constants(closed)
            if array.dtype.name in of_other_precision
        ]
        if not suspects:
            return _lifting_constants(closed)

        # The data may simply be float32. If a conversion goes with this trace, no other held it.
        del closed
        gc.collect()
        if all(suspect() is None for suspect in suspects):
            return _lifting_constants(_to_jaxpr(function, dim, args))
    jax.clear_caches()
    gc.collect()
    return _lifting_constants(_to_jaxpr(function, dim, args))


def _to_jaxpr(function: Callable[..., Array], dim: int | None, args: Arguments) -> ClosedJaxpr:
    function = _without_jit(function)

    def call(args: Arguments, x: Array) -> object:
        output = function(x, *from_leaves(args))
        if not isinstance(output, Array | np.ndarray | numbers.Number):
            raise TypeError(f"It must return an array or a number; got {type(output).__name__}.")
        return output

    point = jax.eval_shape(jax.random.key, 0) if dim is None else _like(np.empty(dim))
    return jax.make_jaxpr(call)(jax.tree.map(_like, args), point)


def _without_jit(function: Callable[..., Array]) -> Callable[..., Array]:
    """The function that `jax.jit` wraps, if it does. The wrapper may hold an older trace."""
    if isinstance(function, types.MethodType):
        return types.MethodType(_without_jit(function.__func__), function.__self__)
    if isinstance(function, jax.stages.Wrapped):
        return getattr(function, "__wrapped__", function)
    return function


def _lifting_constants(closed: ClosedJaxpr) -> Trace:
    """A trace that takes its constants as its first arguments, so that its code holds no data."""
    closed = _copying_constants(closed)

    def call(constants: list[Array], *inputs: Array) -> list[Array]:
        return jax.core.eval_jaxpr(closed.jaxpr, constants, *inputs)

    constants = [_like(constant) for constant in closed.consts]
    inputs = [_like(aval) for aval in closed.in_avals]
    jaxpr = jax.make_jaxpr(call)(constants, *inputs)
    return Trace(_code_of(jaxpr), tuple(closed.consts))


def _code_of(jaxpr: ClosedJaxpr) -> Code:
    """The trace, with what decides whether another target can share its compilations."""

    def value(*inputs: Array) -> Array:
        return jaxpr_as_fun(jaxpr)(*inputs)[0]

    def text_of(function: Callable[..., object]) -> str:
        return jax.jit(function, keep_unused=True).lower(*map(_like, jaxpr.in_avals)).as_text()

    # A density's gradient shows any custom derivative, which its value does not.
    text = text_of(value)
    is_complete = jaxpr.out_avals[0].shape != ()
    for differentiate in (jax.grad, jax.jacfwd):  # a `while_loop` allows only the second
        if not is_complete:
            with contextlib.suppress(Exception):
                text += text_of(differentiate(value, argnums=len(jaxpr.in_avals) - 1))
                is_complete = True

    digest = hashlib.sha256(text.encode()).hexdigest()
    is_known = is_complete and "callback" not in text
    return Code(jaxpr, digest, unique="" if is_known else secrets.token_hex())


def _numpy_constants(closed: Jaxpr | ClosedJaxpr) -> Iterator[np.ndarray]:
    """The NumPy arrays that a function reads, itself or in the jitted functions that it calls."""
    called = (body for step in operations.equations(closed) for body in operations.inner(step))
    for body in (closed, *called):
        yield from (array for array in getattr(body, "consts", ()) if not isinstance(array, Array))


def _copying_constants(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The same equations, with their own copies of any NumPy arrays, which could be edited."""

    def copied(value: object) -> object:
        return _copying_constants(value) if isinstance(value, ClosedJaxpr) else value

    def with_copies(equation: JaxprEqn) -> JaxprEqn:
        if all(next(_numpy_constants(body), None) is None for body in operations.inner(equation)):
            return equation
        return equation.replace(params=jax.tree.map(copied, equation.params))

    jaxpr = closed.jaxpr.replace(eqns=[with_copies(equation) for equation in closed.eqns])
    constants = [array if isinstance(array, Array) else np.array(array) for array in closed.consts]
    return closed.replace(jaxpr=jaxpr, consts=constants)


def _like(array: AnyArray) -> jax.ShapeDtypeStruct:
    """An array's shape and type, in the precision that is in force."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype)
