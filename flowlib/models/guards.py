"""Running a user's function at points that its author never thought of.

A search goes far from where a model is sensible. There an adaptive solver can run for ever, and
outside code can raise. Under these guards either gives NaN, at a bounded cost.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from flowlib.models import jaxprs, linalg
from flowlib.models.errors import NoGradient
from flowlib.runtime import operations

MAX_ITERATIONS = 2**20  # of any one while loop, unless a sampler has measured how many are needed
HAZARDS = frozenset({"while", "pure_callback", "custom_vjp_call"})


def contained(function: Callable[..., Any], max_turns: Any = MAX_ITERATIONS) -> Callable[..., Any]:
    """`function`, where a loop past `max_turns` or a callback that raises gives NaN."""
    return jaxprs.rewritten(function, _rules(max_turns))


def differentiable(function: Callable[[Array], Array], x: Array, max_turns: Any) -> Array:
    """The scalar `function(x)`, with its value and its gradient both contained.

    A solver's gradient has loops of its own, which appear only once it is differentiated.
    """
    closed = jax.make_jaxpr(function)(x)
    if operations.primitives(closed) & linalg.rules().keys():
        # The factorisation of a known covariance must stay outside the guard, where a sampler can
        # take it out of its loop.
        closed = jax.make_jaxpr(jaxprs.hoisted(function, x, linalg.rules()))(x)
    inputs = [*closed.consts, x]
    variables = [*closed.jaxpr.constvars, *closed.jaxpr.invars]

    def plain(*values: Any) -> Array:
        known = dict(zip(variables, values, strict=True))
        return jaxprs.evaluate(closed.eqns, known, closed.jaxpr.outvars, {})[0]

    if not operations.primitives(closed) & (HAZARDS | linalg.rules().keys()):
        return plain(*inputs)

    @jax.custom_jvp
    def guarded(turns: Any, *values: Any) -> Array:
        return contained(plain, turns)(*values)

    @functools.partial(guarded.defjvp, symbolic_zeros=True)
    def derivative(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Array, Array]:
        (turns, *values), moves = primals, tangents[1:]
        moved = tuple(i for i, move in enumerate(moves) if not isinstance(move, SymbolicZero))
        value, slopes = _value_and_gradient(plain, moved, values, turns)
        changes = [jnp.sum(slope * moves[i]) for i, slope in zip(moved, slopes, strict=True)]
        return value, sum(changes, jnp.zeros_like(value))

    return guarded(max_turns, *inputs)


def calls_outside_code(jaxpr: Any) -> bool:
    """Whether a function's results come from Python code that runs with it."""
    return any(
        equation.primitive.name in ("pure_callback", "io_callback") and not _only_raises(equation)
        for equation in operations.equations(jaxpr)
    )


def _value_and_gradient(
    function: Callable[..., Array], moved: tuple[int, ...], values: Sequence[Any], turns: Any
) -> tuple[Array, Any]:
    def forward_mode(*values: Any) -> tuple[Array, Any]:
        return jax.jacfwd(lambda *v: (function(*v),) * 2, moved, has_aux=True)(*values)[::-1]

    errors = []
    # A plain while loop cannot be run backwards, and a custom_vjp cannot be run forwards.
    for method in (jax.value_and_grad(function, moved), forward_mode):
        try:
            return contained(method, turns)(*values)
        except (ValueError, TypeError, NotImplementedError) as error:
            errors.append(error)
    cause = str(errors[0]).strip().partition("\n")[0]
    raise NoGradient(
        f"The log density has no gradient: {cause} Give that step one with jax.custom_vjp."
    ) from errors[0]


def _rules(max_turns: Any) -> jaxprs.Rules:
    def bounded_loop(equation: Any, *inputs: Any) -> list[Any]:
        test, body, start = jaxprs.loop_parts(equation, inputs, rules)
        turns, state = jax.lax.while_loop(
            lambda both: test(both[1]) & (both[0] < max_turns),
            lambda both: (both[0] + 1, body(both[1])),
            (jnp.int32(0), start),
        )
        return [_spoiled(value, turns >= max_turns) for value in state]

    rules = {"while": bounded_loop, "pure_callback": _callback, **linalg.rules()}
    return rules


def _spoiled(value: Array, failed: Any) -> Array:
    return jnp.where(failed, jnp.nan, value) if jnp.issubdtype(value.dtype, jnp.inexact) else value


def _only_raises(equation: Any) -> bool:
    """Whether a callback is the one by which Equinox, and so Diffrax, reports an error."""
    function = getattr(equation.params["callback"], "callback_func", None)
    return str(getattr(function, "__module__", "")).startswith("equinox.")


def _callback(equation: Any, *inputs: Array) -> list[Array]:
    """A callback that may be batched, that gives NaN if it raises, and that keeps its precision.

    XLA may run it on a thread of its own, where 64-bit mode is off and JAX would narrow the
    arguments. So the arrays cross as their bytes.
    """
    results = [variable.aval for variable in equation.outvars]
    if _only_raises(equation):
        return [_spoiled(jnp.zeros(aval.shape, aval.dtype), True) for aval in results]
    given = [variable.aval for variable in equation.invars]
    wide = any(aval.dtype.itemsize == 8 for aval in [*given, *results])

    def on_host(*raw: Any) -> list[np.ndarray]:
        with jax.enable_x64(wide):
            arrays = [
                jax.device_put(np.asarray(data).view(aval.dtype).reshape(aval.shape))
                for data, aval in zip(raw, given, strict=True)
            ]
            try:
                found = equation.params["callback"](*arrays)
            except Exception as error:
                message = f"A callback raised {type(error).__name__}, which counts as NaN."
                warnings.warn(message, stacklevel=1)
                found = [np.full(a.shape, np.nan if a.dtype.kind in "fc" else 0) for a in results]
        pairs = zip(found, results, strict=True)
        return [np.array(value, aval.dtype).ravel().view(np.uint8) for value, aval in pairs]

    shapes = [jax.ShapeDtypeStruct((a.size * a.dtype.itemsize,), np.uint8) for a in results]
    raw = [jnp.ravel(value).view(np.uint8) for value in inputs]
    found = jax.pure_callback(on_host, shapes, *raw, vmap_method="sequential")
    return [data.view(a.dtype).reshape(a.shape) for data, a in zip(found, results, strict=True)]
