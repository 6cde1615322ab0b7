"""A function traced once, with its data lifted out as arguments.

JAX decides whether to compile a function again by the function's identity. A model bound to its
data is a new function each time, and would always be compiled afresh. A `Program` is compared by
its equations, so programs that differ only in their data are compiled once.
"""

import contextlib
import hashlib
import re
import secrets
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

# Source paths of libraries whose custom derivatives are not edited between two calls.
LIBRARIES = re.compile(r"[/\\](jax|numpyro|equinox|diffrax|lineax|optimistix)[/\\]")
# Addresses in memory, which Python prints with a function and which differ between processes.
ADDRESSES = re.compile(r"0x[0-9a-f]+")


class Code:
    """The equations of a traced function without its data, compared by content."""

    jaxpr: Jaxpr
    """The equations. The data are the values of its `constvars`."""
    results: Mapping[str, object]
    """The shapes of what it returns, which give its flat outputs their structure."""
    primitives: set[str]
    """The names of all its operations."""
    opaque: bool
    """Whether it calls Python as it runs, so that nothing can tell what it computes."""
    fingerprint: str
    """A digest of the equations that is the same in every process. It misses a change to a custom
    derivative, or to the Python code that they call."""
    digest: str
    """A stricter one, which decides equality. If the code is opaque, no other has its digest."""

    def __init__(self, traced: ClosedJaxpr, results: Mapping[str, object]) -> None:
        self.jaxpr = jaxpr = traced.jaxpr
        self.results = results
        self.primitives = operations.primitives(jaxpr)

        text = f"{jax.tree.structure(results)}{jaxpr}"
        # Of the equations alone: in newer JAX a jaxpr also carries the data that was lifted out.
        numbers = _embedded_numbers([*_operands(jaxpr), jaxpr.outvars])
        self.fingerprint = hashlib.sha256(ADDRESSES.sub("", text).encode() + numbers).hexdigest()

        # The text shows a custom derivative by name alone, so an edit to one would go unseen.
        gradient = _gradient_code(traced, results) if _has_users_derivative(jaxpr) else b""
        self.opaque = gradient is None or guards.calls_outside_code(jaxpr)

        digest = hashlib.sha256(text.encode() + numbers + (gradient or b""))
        if self.opaque:
            digest.update(secrets.token_bytes())
        self.digest = digest.hexdigest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and other.digest == self.digest

    def __repr__(self) -> str:
        return f"Code({self.digest})"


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
                reached.update(equation.outvars)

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


def _has_users_derivative(jaxpr: Jaxpr) -> bool:
    """Whether it has a custom derivative that is not one of the `LIBRARIES`'."""
    for equation in operations.equations(jaxpr):
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            source = str(operations.inner(equation)[0].debug_info.func_src_info)
            if not LIBRARIES.search(source):
                return True
    return False


def _gradient_code(traced: ClosedJaxpr, results: Mapping[str, object]) -> bytes | None:
    """The text and numbers of the gradient of "total", or None if that calls outside code."""

    def total(constants: Sequence[AnyArray], *args: object) -> jax.Array:
        return _run(traced.jaxpr, results, constants, ["total"], args)["total"]

    with contextlib.suppress(Exception):  # if it has no gradient, there is none to go out of date
        avals = jaxprs.array_types(traced.jaxpr.invars)
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        gradient = jax.make_jaxpr(jax.grad(total, argnums=1))(list(traced.consts), *shapes)
        if guards.calls_outside_code(gradient):
            return None
        return str(gradient).encode() + _embedded_numbers(gradient)
    return b""


def _embedded_numbers(node: object) -> bytes:
    """The numbers inside a jaxpr, or a list of its operands, that its text rounds or leaves out."""
    if isinstance(node, tuple | list):
        return b"".join(map(_embedded_numbers, node))
    if isinstance(node, Literal):
        return _bytes(node.val)
    if isinstance(node, Jaxpr | ClosedJaxpr):
        constants = b"".join(map(_bytes, getattr(node, "consts", ())))
        return constants + _embedded_numbers(_operands(node))
    return b""


def _operands(jaxpr: Jaxpr | ClosedJaxpr) -> list[list[object]]:
    """The inputs and the parameters of each equation. A parameter may be a further jaxpr."""
    return [[*equation.invars, *equation.params.values()] for equation in jaxpr.eqns]


def _bytes(value: object) -> bytes:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():  # or, during tracing, the key's data would be traced
            value = jax.random.key_data(value)
    return np.asarray(value).tobytes()
