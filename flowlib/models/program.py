"""A function traced once, with its data lifted out as arguments.

JAX decides whether to compile a function again by the function's identity. A model bound to its
data is a new function each time, and would always be compiled afresh. A `Program` is compared by
its equations, so programs that differ only in their data are compiled once.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var
from jax.typing import DTypeLike

from flowlib.models import guards, jaxprs
from flowlib.runtime import operations, precision
from flowlib.runtime.arrays import AnyArray

# The operations whose derivative is Python code that JAX runs anew each time, edits and all.
LATE_DERIVATIVES = frozenset({"custom_vjp_call", "call_hi_primitive"})


class Code:
    """The equations of a traced function without its data, compared by content.

    Two are equal only if XLA would be given the same text for both. A printed jaxpr would not do:
    it rounds numbers, shows a custom derivative by name alone, and leaves out whatever a primitive
    keeps to itself. That text takes a while to make, so it is made only for code that looks alike.
    """

    jaxpr: Jaxpr
    """The equations. The data are the values of its `constvars`."""
    results: Mapping[str, object]
    """The shapes of what it returns, which give its flat outputs their structure."""
    primitives: set[str]
    """The names of all its operations."""

    def __init__(self, traced: ClosedJaxpr, results: Mapping[str, object]) -> None:
        self.jaxpr = jaxpr = traced.jaxpr
        self.results = results
        self.primitives = operations.primitives(jaxpr)
        self._is_float64 = precision.is_float64()

        # The arrays inside jitted helpers are read now, since their owner may edit them later.
        inner_arrays = [
            digest_of(array)
            for equation in operations.equations(jaxpr)
            for called in operations.inner(equation)
            for array in getattr(called, "consts", ())
            if isinstance(array, np.ndarray)
        ]
        names = [equation.primitive.name for equation in jaxpr.eqns]
        types = jaxprs.array_types([*jaxpr.constvars, *jaxpr.invars])
        self._outline = f"{jax.tree.structure(results)} {names} {types} {inner_arrays}"

    @property
    def fingerprint(self) -> str:
        """A digest of what it computes, the same in every process. It misses a change to a custom
        derivative, or to any Python code that it calls as it runs."""
        return hashlib.sha256((self._outline + self._value_text).encode()).hexdigest()

    @functools.cached_property
    def digest(self) -> str | None:
        """A digest of what it computes, gradient and all. None if it calls Python as it runs."""
        text = self._outline + self._value_text
        if "total" in self.results:
            with contextlib.suppress(Exception):  # with no gradient, there is none to go stale
                text += self._lowered(self._gradient)
        return None if "callback" in text else hashlib.sha256(text.encode()).hexdigest()

    @functools.cached_property
    def _value_text(self) -> str:
        def every_result(constants: list[jax.Array], *args: jax.Array) -> dict[str, Any]:
            return _run(self.jaxpr, self.results, constants, list(self.results), args)

        return self._lowered(guards.with_guards(every_result))

    def _gradient(self, constants: list[jax.Array], x: jax.Array, *args: jax.Array) -> jax.Array:
        def total(x: jax.Array) -> jax.Array:
            return _run(self.jaxpr, self.results, constants, ["total"], [x, *args])["total"]

        return jax.grad(lambda x: guards.differentiable(total, x, guards.MAX_ITERATIONS))(x)

    def _lowered(self, function: Callable[..., object]) -> str:
        """The text that XLA would be given for `function(constants, *arguments)`."""

        def shapes(variables: Sequence[Var]) -> list[jax.ShapeDtypeStruct]:
            types = jaxprs.array_types(variables)
            return [jax.ShapeDtypeStruct(own.shape, own.dtype) for own in types]

        with jax.enable_x64(self._is_float64):
            jitted = jax.jit(function, keep_unused=True)
            return jitted.lower(shapes(self.jaxpr.constvars), *shapes(self.jaxpr.invars)).as_text()

    def __hash__(self) -> int:
        return hash(self._outline)

    def __eq__(self, other: object) -> bool:
        if other is self:
            return True
        if not isinstance(other, Code) or other._outline != self._outline:
            return False
        return self.digest is not None and other.digest == self.digest


class Program(eqx.Module):
    """A traced function, in the precision that was in force when it was traced.

    Args:
        function: It returns a dict of pytrees. If the dict has a "total", that is the result whose
            gradient will be taken, with respect to the first argument.
        *examples: Pytrees of arrays, or of their shapes, like the function's arguments.
    """

    code: Code = eqx.field(static=True)
    """What it computes. Only a change to this needs a new compilation."""
    constants: tuple[AnyArray, ...]
    """The arrays that the function closed over, such as a model's data."""

    def __init__(self, function: Callable[..., Mapping[str, object]], *examples: object) -> None:
        traced, results = jax.make_jaxpr(function, return_shape=True)(*examples)
        self.constants = tuple(map(_snapshot, traced.consts))
        self.code = Code(traced, results)

    def __call__(self, wanted: str | tuple[str, ...], *args: object) -> Any:
        """The result of this name, or a dict of several. Nothing else is computed."""
        names = (wanted,) if isinstance(wanted, str) else wanted
        if "total" in names and self.code.primitives & LATE_DERIVATIVES:
            _ = self.code.digest  # now, while it is that of the gradient that will be compiled
        results = _run(self.code.jaxpr, self.code.results, self.constants, names, args)
        return results[wanted] if isinstance(wanted, str) else results

    def fingerprint(self) -> str:
        """A digest of the equations and the data, which is the same in every process."""
        parts = [self.code.fingerprint, *map(digest_of, self.constants)]
        return hashlib.sha256("".join(parts).encode()).hexdigest()

    def dependent(self, wanted: str, flags: object) -> Any:
        """For each array of a result, whether it depends on any argument that `flags` marks.

        `flags` is a pytree like the arguments, with a bool for each array.
        """
        pairs = zip(self.code.jaxpr.invars, jax.tree.leaves(flags), strict=True)
        marked = {variable for variable, is_marked in pairs if is_marked}
        return self._depends_on(marked)[wanted]

    def downstream(self, wanted: str, primitives: frozenset[str]) -> Any:
        """For each array of a result, whether it is computed with any of these primitives."""
        sources: set[Var] = set()
        for equation in self.code.jaxpr.eqns:
            used = {equation.primitive.name}
            for called in operations.inner(equation):
                used |= operations.primitives(called)
            if used & primitives:
                sources.update(equation.outvars)
        return self._depends_on(sources)[wanted]

    def _depends_on(self, sources: set[Var]) -> dict[str, object]:
        """For each array of every result, whether it depends on any of these variables."""
        jaxpr = self.code.jaxpr
        reached = set(sources)
        for equation in jaxpr.eqns:
            if operations.variables(equation.invars) & reached:
                reached |= jaxprs.changed_by(equation)

        flags = [not isinstance(atom, Literal) and atom in reached for atom in jaxpr.outvars]
        return jax.tree.unflatten(jax.tree.structure(self.code.results), flags)


Programs: TypeAlias = tuple[Program | None, Program | None]
"""One function traced in float32 and in float64. Either is None if it cannot be traced so."""


def in_use(programs: Programs) -> Program:
    """The program in the caller's precision, or else the only one that there is."""
    float32, float64 = programs
    chosen = (float64 or float32) if precision.is_float64() else (float32 or float64)
    assert chosen is not None
    return chosen


def run(programs: Programs, wanted: str | tuple[str, ...], *args: object) -> Any:
    """Results in the caller's precision, whichever precision the function itself runs in."""
    _, float64 = programs
    program = in_use(programs)
    with jax.enable_x64(program is float64):
        results = program(wanted, *args)
    return jax.tree.map(lambda a: a.astype(float) if eqx.is_inexact_array(a) else a, results)


def shape_of(shape: Sequence[int], kind: DTypeLike = float) -> jax.ShapeDtypeStruct:
    """An example argument, in the precision that is in force."""
    dtype = jax.dtypes.canonicalize_dtype(kind, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(tuple(shape), dtype)


def digest_of(value: object) -> str:
    """A digest of an array's contents."""
    return hashlib.sha256(_bytes(value)).hexdigest()


def _run(
    jaxpr: Jaxpr,
    results: Mapping[str, object],
    constants: Sequence[AnyArray],
    names: Sequence[str],
    args: Sequence[object],
) -> dict[str, Any]:
    """The results with these names, from only the equations that lead to them."""
    outputs_by_name = jax.tree.unflatten(jax.tree.structure(results), jaxpr.outvars)
    outputs, structure = jax.tree.flatten({name: outputs_by_name[name] for name in names})
    equations, live = jaxprs.needed(jaxpr, outputs)

    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = jax.tree.leaves((constants, args))
    known = {
        variable: jnp.asarray(value, aval.dtype)
        for variable, aval, value in zip(
            variables, jaxprs.array_types(variables), values, strict=True
        )
        if variable in live
    }
    computed = jaxprs.evaluate(equations, known, outputs, {})
    return jax.tree.unflatten(structure, map(jnp.asarray, computed))


def _snapshot(constant: AnyArray) -> AnyArray:
    """A copy of a NumPy array, which its owner could otherwise edit later."""
    return constant if isinstance(constant, jax.Array) else np.array(constant)


def _bytes(value: object) -> bytes:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():  # or, during tracing, the key's data would be traced
            value = jax.random.key_data(value)
    return np.asarray(value).tobytes()
