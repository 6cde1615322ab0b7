"""Asking XLA, JAX's compiler, for a program that is quick to compile and to run on a CPU.

Compiling is most of a small run, and XLA's defaults suit large networks. Nothing here changes what
a program computes. docs/benchmarks.md has the gains, under "What the core's machinery saves".
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import ClosedJaxpr

from flowlib.runtime import devices, operations, stopping

Output = TypeVar("Output")
Options = dict[str, str | bool | int]

# XLA hands reductions to its YNN library, which runs the gradients of ordinary likelihoods about
# three times slower than XLA's own loops do.
OWN_REDUCTIONS: Options = {"xla_cpu_experimental_ynn_fusion_type": ""}
# Fewer optimisations, and the older code generator where XLA still has it, halve the time to
# compile, and the programs run as fast.
QUICK_COMPILATION: Options = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_backend_optimization_level": 1,
}
# Later versions of XLA fuse small loops themselves.
NEEDS_FUSING = jax.__version_info__ <= (0, 10, 2)
LARGE_SCATTER = 8000  # updates; past this, the newer code generator is twice as fast
LARGE_OPERATION = 2**17  # numbers; past this, XLA's threads and library calls pay for themselves
UNFUSABLE = operations.FACTORISATIONS | {
    "approx_top_k", "conv_general_dilated", "debug_callback", "debug_print", "ffi_call", "fft",
    "io_callback", "pure_callback", "rng_bit_generator", "sort", "top_k",
}  # fmt: skip

_factorising = threading.Lock()


def compile_for(function: Callable[..., Output], arrays: Sequence[object]) -> Callable[..., Output]:
    """`function`, compiled for arguments of the same shapes and types as these."""
    jitted = jax.jit(function)
    if jax.default_backend() != "cpu":
        return _compile(jitted, arrays, {})
    jaxpr = jitted.trace(*arrays).jaxpr
    if operations.factorises_a_batch(jaxpr):
        return _one_call_at_a_time(_compile(jitted, arrays, OWN_REDUCTIONS))
    if _has_large_scatter(jaxpr):
        return _compile(jitted, arrays, OWN_REDUCTIONS)
    options = OWN_REDUCTIONS | QUICK_COMPILATION
    if not NEEDS_FUSING or not _is_small_loop(jaxpr):
        return _compile(jitted, arrays, options)
    fused = _compile(_fused(jitted), arrays, options)
    return lambda *arrays: fused(*arrays)[1]


def _compile(
    function: Callable[..., Output], arrays: Sequence[object], options: Options
) -> Callable[..., Output]:
    accepted = {name: value for name, value in options.items() if _is_accepted(name, value)}
    jitted = jax.jit(function, compiler_options=accepted or None)
    lowered = jitted.lower(*arrays)
    stopping.check()  # XLA cannot be interrupted once it has begun
    lowered.compile()  # which the first call then finds
    return jitted


def _one_call_at_a_time(program: Callable[..., Output]) -> Callable[..., Output]:
    """Batches of factorisations in several threads at once can deadlock: see `batching.vmap`."""

    def call(*arrays: object) -> Output:
        with _factorising:
            return jax.block_until_ready(program(*arrays))

    return call


@functools.cache
def _is_accepted(name: str, value: str | bool | int) -> bool:
    """Whether this version of XLA has an option. They are experimental, and come and go."""
    try:
        jax.jit(lambda: (), compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _has_large_scatter(jaxpr: ClosedJaxpr) -> bool:
    return any(
        equation.primitive.name.startswith("scatter") and operations.size(equation) > LARGE_SCATTER
        for equation in operations.equations(jaxpr)
    )


def _is_small_loop(jaxpr: ClosedJaxpr) -> bool:
    """Whether a program is a loop of small operations, all of which XLA can generate code for."""
    names = operations.primitives(jaxpr)
    if not devices.is_one_cpu() or names & UNFUSABLE or not names & {"while", "scan"}:
        return False
    return all(
        operations.size(equation) <= LARGE_OPERATION
        for equation in operations.equations(jaxpr)
        if not operations.inner(equation)
    )


def _fused(function: Callable[..., Output]) -> Callable[..., tuple[Array, Output]]:
    """Mark a call as XLA marks its own small loops, so that it becomes one machine function.

    Otherwise each operation is dispatched alone, which for a small model is most of the time.
    XLA aborts if such a call has a parameter that nothing reads. So empty arrays are not passed,
    and one number from each other array is returned, which no optimisation can remove.
    """

    def call(*arrays: Array) -> tuple[Array, Output]:
        def reading_all(*passed: Array) -> tuple[Array, Output]:
            remaining = iter(passed)
            arguments = [
                next(remaining) if array.size else np.zeros(array.shape, array.dtype)
                for array in arrays
            ]
            return jnp.stack([_first_number(array) for array in passed]), function(*arguments)

        numbers, output = jax.jit(reading_all)(*(array for array in arrays if array.size))
        return set_xla_metadata(numbers, xla_cpu_small_call="true", inlineable="false"), output

    return call


def _first_number(array: Array) -> Array:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return array.real.ravel()[0].astype(np.float32)
