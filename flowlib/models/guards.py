"""Running a user's function at points that its author never thought of.

A search goes far from where a model is sensible. There an adaptive solver can run for ever, and
outside code can raise. Under these guards either gives NaN, at a bounded cost.

The guards are rules for `jaxprs`: each while loop gets a limit on its iterations, each callback to
Python catches its own errors, and each factorisation goes through `linalg`.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from flowlib.models import jaxprs, linalg
from flowlib.models.errors import NoGradient
from flowlib.runtime import checks, operations

Output = TypeVar("Output")
Limit: TypeAlias = int | np.integer | Array
"""The most iterations of any one while loop. It may be traced, so that it can change freely."""

MAX_ITERATIONS = 2**20  # the limit, until a sampler has measured how many are needed


def with_guards(
    function: Callable[..., Output], max_iterations: Limit = MAX_ITERATIONS
) -> Callable[..., Output]:
    """`function`, where a loop that reaches the limit or a callback that raises gives NaN."""
    return jaxprs.rewritten(function, _rules(max_iterations))


def differentiable(function: Callable[[Array], Array], x: Array, max_iterations: Limit) -> Array:
    """The scalar `function(x)`, with its value and its gradient both under the guards.

    Differentiating `with_guards(function)` would not do. A solver's gradient has loops of its own,
    which appear only once it is differentiated, and so the guards must be applied after that.
    """
    factorisations = linalg.rules().keys()
    traced = jax.make_jaxpr(function)(x)
    if operations.primitives(traced) & factorisations:
        # The factorisation of a known covariance must stay outside the guard, where a sampler can
        # take it out of its loop.
        traced = jax.make_jaxpr(jaxprs.hoisted(function, x, linalg.rules()))(x)

    # A custom derivative sees only its arguments, so whatever the function closes over becomes one.
    inputs = [*traced.consts, x]
    variables = [*traced.jaxpr.constvars, *traced.jaxpr.invars]

    def unguarded(*values: Array) -> Array:
        known = dict(zip(variables, values, strict=True))
        return jaxprs.evaluate(traced.eqns, known, traced.jaxpr.outvars, {})[0]

    if not operations.primitives(traced) & (operations.HAZARDS | factorisations):
        return unguarded(*inputs)

    @jax.custom_jvp
    def guarded(limit: Limit, *values: Array) -> Array:
        return with_guards(unguarded, limit)(*values)

    @functools.partial(guarded.defjvp, symbolic_zeros=True)
    def derivative(primals: Sequence[Array], all_tangents: Sequence[Array]) -> tuple[Array, Array]:
        limit, *values = primals
        _, *tangents = all_tangents
        # JAX gives a symbolic zero for each input that is held fixed, as the data usually are.
        argnums = tuple(
            index for index, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)
        )
        value, gradients = _value_and_gradient(unguarded, argnums, values, limit)
        changes = [
            jnp.sum(gradient * tangents[index])
            for index, gradient in zip(argnums, gradients, strict=True)
        ]
        return value, sum(changes, jnp.zeros_like(value))

    return guarded(max_iterations, *inputs)


def guarded_operations(function: Callable[[Array], object], x: np.ndarray) -> set[str]:
    """The operations that a function runs under the guards, with those inside any solver.

    So it has a "while" if it has a loop to bound, and a "pure_callback" if it calls outside code.
    """
    return operations.primitives(jax.make_jaxpr(with_guards(function))(x))


def _value_and_gradient(
    function: Callable[..., Array], argnums: tuple[int, ...], values: Sequence[Array], limit: Limit
) -> tuple[Array, tuple[Array, ...]]:
    """`jax.value_and_grad` under the guards, by whichever mode of differentiation works.

    A plain while loop has no reverse mode, and a `custom_vjp` has no forward mode.
    """

    def with_value_as_aux(*values: Array) -> tuple[Array, Array]:
        value = function(*values)
        return value, value

    def forward_mode(*values: Array) -> tuple[Array, tuple[Array, ...]]:
        gradients, value = jax.jacfwd(with_value_as_aux, argnums, has_aux=True)(*values)
        return value, gradients

    reverse_mode = jax.value_and_grad(function, argnums)
    errors = []
    for mode in (reverse_mode, forward_mode):
        try:
            return with_guards(mode, limit)(*values)
        except (ValueError, TypeError, NotImplementedError) as error:
            errors.append(error)

    cause = checks.first_line(errors[0])
    raise NoGradient(
        f"The log density has no gradient: {cause} Give that step one with jax.custom_vjp."
    ) from errors[0]


def _rules(limit: Limit) -> jaxprs.Rules:
    def bounded_loop(equation: JaxprEqn, *inputs: Array) -> list[Array]:
        loop = jaxprs.loop_parts(equation, inputs, rules)

        def goes_on(carry: tuple[Array, list[Array]]) -> Array:
            iterations, state = carry
            return loop.condition(state) & (iterations < limit)

        def step(carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            iterations, state = carry
            return iterations + 1, loop.body(state)

        iterations, state = jax.lax.while_loop(goes_on, step, (jnp.int32(0), loop.start))
        return [_nan_if(iterations >= limit, value) for value in state]

    def expanded(method: str, equation: JaxprEqn, *inputs: Array) -> list[Array]:
        definition = functools.partial(getattr(equation.primitive, method), **equation.params)
        return jaxprs.rewritten(definition, rules)(*inputs)

    rules: jaxprs.Rules = {
        "while": bounded_loop,
        "pure_callback": _callback,
        # These two hide their loops and callbacks, so each is replaced by its own definition. The
        # first is Lineax's solver, and the second holds `custom_root` and more in newer JAX.
        "linear_solve": functools.partial(expanded, "impl"),
        "call_hi_primitive": functools.partial(expanded, "to_lojax"),
        # Lineax's definition has this marker, which forbids `vmap` and otherwise does nothing.
        "nontraceable": lambda equation, *inputs: inputs,
        **linalg.rules(),
    }
    return rules


def _nan_if(has_failed: Array | bool, value: Array) -> Array:
    if not jnp.issubdtype(value.dtype, jnp.inexact):  # integers and booleans have no NaN
        return value
    return jnp.where(has_failed, jnp.nan, value)


def _only_raises(equation: JaxprEqn) -> bool:
    """Whether a callback is the one by which Equinox, and so Diffrax, reports an error."""
    function = getattr(equation.params["callback"], "callback_func", None)
    return getattr(function, "__module__", None) == eqx.error_if.__module__


def _callback(equation: JaxprEqn, *inputs: Array) -> list[Array]:
    """A callback that may be batched, that gives NaN if it raises, and that keeps its precision.

    XLA may run it on a thread of its own, where 64-bit mode is off and JAX would round the
    arguments to 32 bits. So the arrays travel to and from Python as their bytes.
    """
    input_types = jaxprs.array_types(equation.invars)
    output_types = jaxprs.array_types(equation.outvars)
    if _only_raises(equation):
        return [_nan_if(True, jnp.zeros(aval.shape, aval.dtype)) for aval in output_types]
    is_64_bit = any(aval.dtype.itemsize == 8 for aval in [*input_types, *output_types])

    def in_python(*input_bytes: Array) -> list[np.ndarray]:
        with jax.enable_x64(is_64_bit):
            arguments = [
                jax.device_put(np.asarray(data).view(aval.dtype).reshape(aval.shape))
                for data, aval in zip(input_bytes, input_types, strict=True)
            ]
            try:
                outputs = equation.params["callback"](*arguments)
            except Exception as error:
                message = f"A callback raised {type(error).__name__}, which counts as NaN."
                warnings.warn(message, stacklevel=1)
                outputs = [_failed_output(aval) for aval in output_types]
        return [
            np.array(output, aval.dtype).ravel().view(np.uint8)
            for output, aval in zip(outputs, output_types, strict=True)
        ]

    byte_shapes = [
        jax.ShapeDtypeStruct((aval.size * aval.dtype.itemsize,), np.uint8) for aval in output_types
    ]
    input_bytes = [jnp.ravel(value).view(np.uint8) for value in inputs]
    output_bytes = jax.pure_callback(in_python, byte_shapes, *input_bytes, vmap_method="sequential")
    return [
        data.view(aval.dtype).reshape(aval.shape)
        for data, aval in zip(output_bytes, output_types, strict=True)
    ]


def _failed_output(aval: ShapedArray) -> np.ndarray:
    has_nan = aval.dtype.kind in "fc"  # real or complex
    return np.full(aval.shape, np.nan if has_nan else 0)
