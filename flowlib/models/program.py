"""A function traced once, with its data lifted out as arguments.

Programs that differ only in their data compare equal, so they are compiled once.
"""

import contextlib
import hashlib
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from flowlib.models import guards, jaxprs
from flowlib.runtime import operations, precision

LIBRARIES = re.compile(r"[/\\](jax|numpyro|equinox|diffrax|lineax|optimistix)[/\\]")
ADDRESSES = re.compile(r"0x[0-9a-f]+")  # in memory, as Python prints a function with them


class Code:
    """A jaxpr and the shapes of its results, compared by content."""

    def __init__(self, jaxpr: Any, results: Any, derivative: Callable[[], bytes | None]) -> None:
        self.jaxpr, self.results = jaxpr, results
        self.primitives = operations.primitives(jaxpr)
        self.opaque = guards.calls_outside_code(jaxpr)
        """Whether it calls Python as it runs, so that nothing can tell what it computes."""
        text = f"{jax.tree.structure(results)}{jaxpr}"
        # The equations alone: in newer JAX a jaxpr also carries the data that was lifted out.
        numbers = _values([*_operands(jaxpr), jaxpr.outvars])
        self.fingerprint = hashlib.sha256(ADDRESSES.sub("", text).encode() + numbers).hexdigest()
        """The same in every process. It differs if the equations do, but not only if a custom
        derivative does, or the Python code that they call."""
        # The text shows a custom derivative by name alone, so an edit to one would go unseen.
        unseen = derivative() if _has_own_derivative(jaxpr) else b""
        self.opaque |= unseen is None
        unique = secrets.token_bytes() if self.opaque else b""
        self.digest = hashlib.sha256(text.encode() + numbers + (unseen or b"") + unique).hexdigest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and other.digest == self.digest

    def __repr__(self) -> str:
        return f"Code({self.digest})"


class Program(eqx.Module):
    """A function that returns a dict, in the precision that was in force when it was traced.

    If the dict has a "total", that is the result whose gradient will be taken.
    """

    code: Code = eqx.field(static=True)
    constants: tuple[Any, ...]

    def __init__(self, function: Callable[..., dict[str, Any]], *examples: Any) -> None:
        """`examples` are pytrees of arrays, or of their shapes, like the arguments."""
        closed, results = jax.make_jaxpr(function, return_shape=True)(*examples)
        self.constants = tuple(map(_owned, closed.consts))
        self.code = Code(closed.jaxpr, results, lambda: _derivative(closed, results))

    def __call__(self, wanted: str | tuple[str, ...], *args: Any) -> Any:
        """The result of this name, or a dict of several. Nothing else is computed."""
        names = (wanted,) if isinstance(wanted, str) else wanted
        found = _run(self.code.jaxpr, self.code.results, self.constants, names, args)
        return found[wanted] if isinstance(wanted, str) else found

    def fingerprint(self) -> str:
        """A digest of the equations and the data, which is the same in every process."""
        parts = [self.code.fingerprint, *map(numbers_of, self.constants)]
        return hashlib.sha256("".join(parts).encode()).hexdigest()

    def dependent(self, wanted: str, flags: Any) -> Any:
        """For each array of a result, whether it depends on any argument that `flags` marks.

        `flags` is a tuple like the arguments, with a bool for each array.
        """
        marked = zip(self.code.jaxpr.invars, jax.tree.leaves(flags), strict=True)
        return self._reached(wanted, {variable for variable, flag in marked if flag})

    def downstream(self, wanted: str, primitives: frozenset[str]) -> Any:
        """For each array of a result, whether it is computed with any of these primitives."""
        sources = set()
        for equation in self.code.jaxpr.eqns:
            nested = map(operations.primitives, operations.inner(equation))
            if {equation.primitive.name}.union(*nested) & primitives:
                sources.update(equation.outvars)
        return self._reached(wanted, sources)

    def _reached(self, wanted: str, reached: set[Any]) -> Any:
        jaxpr = self.code.jaxpr
        for equation in jaxpr.eqns:
            if operations.variables(equation.invars) & reached:
                reached.update(equation.outvars)
        depends = [bool(operations.variables([atom]) & reached) for atom in jaxpr.outvars]
        return jax.tree.unflatten(jax.tree.structure(self.code.results), depends)[wanted]


Programs = tuple[Program | None, Program | None]  # in float32 and in float64, where possible


def in_use(programs: Programs) -> Program:
    """The program in the caller's precision, or else the only one that there is."""
    narrow, wide = programs
    chosen = (wide or narrow) if precision.is_float64() else (narrow or wide)
    assert chosen is not None
    return chosen


def run(programs: Programs, wanted: str | tuple[str, ...], *args: Any) -> Any:
    """Results in the caller's precision, whichever precision the function itself runs in."""
    program = in_use(programs)
    with jax.enable_x64(program is programs[1]):
        found = program(wanted, *args)
    return jax.tree.map(lambda a: a.astype(float) if eqx.is_inexact_array(a) else a, found)


def shape_of(shape: Sequence[int], kind: Any = float) -> jax.ShapeDtypeStruct:
    """An example argument, in the precision that is in force."""
    return jax.ShapeDtypeStruct(
        tuple(shape), jax.dtypes.canonicalize_dtype(kind, allow_extended_dtype=True)
    )


def _run(jaxpr: Any, results: Any, constants: Any, names: Sequence[str], args: Any) -> Any:
    every = jax.tree.unflatten(jax.tree.structure(results), jaxpr.outvars)
    outputs, structure = jax.tree.flatten({name: every[name] for name in names})
    steps, live = jaxprs.needed(jaxpr, outputs)
    given = zip([*jaxpr.constvars, *jaxpr.invars], jax.tree.leaves((constants, args)), strict=True)
    known = {var: jnp.asarray(value, var.aval.dtype) for var, value in given if var in live}
    return jax.tree.unflatten(
        structure, map(jnp.asarray, jaxprs.evaluate(steps, known, outputs, {}))
    )


def _owned(constant: Any) -> Any:
    """A copy of a NumPy array, which its owner could otherwise edit later."""
    return constant if isinstance(constant, jax.Array) else np.array(constant)


def _has_own_derivative(jaxpr: Any) -> bool:
    """Whether it has a custom derivative that is not a library's."""
    for equation in operations.equations(jaxpr):
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            source = str(operations.inner(equation)[0].debug_info.func_src_info)
            if not LIBRARIES.search(source):
                return True
    return False


def _derivative(closed: Any, results: Any) -> bytes | None:
    """The text and numbers of the gradient of "total", or None if that calls outside code."""

    def total(constants: Any, first: Any, *rest: Any) -> Any:
        return _run(closed.jaxpr, results, constants, ["total"], (first, *rest))["total"]

    with contextlib.suppress(Exception):  # with no gradient, there is none to go stale
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in closed.in_avals]
        slope = jax.make_jaxpr(jax.grad(total, 1))(list(closed.consts), *shapes)
        return None if guards.calls_outside_code(slope) else str(slope).encode() + _values(slope)
    return b""


def _values(node: Any) -> bytes:
    """The numbers inside a jaxpr that its text rounds or leaves out."""
    if isinstance(node, tuple | list):
        return b"".join(map(_values, node))
    if isinstance(node, core.Literal):
        return _bytes(node.val)
    if not hasattr(node, "eqns"):
        return b""
    return b"".join(map(_bytes, getattr(node, "consts", ()))) + _values(_operands(node))


def _operands(jaxpr: Any) -> list[list[Any]]:
    return [[*equation.invars, *equation.params.values()] for equation in jaxpr.eqns]


def numbers_of(value: Any) -> str:
    """A digest of an array's contents."""
    return hashlib.sha256(_bytes(value)).hexdigest()


def _bytes(value: Any) -> bytes:
    if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    return np.asarray(value).tobytes()
