"""`jax.jit` as flowlib needs it: quick to compile, safe on a CPU, and bounded in memory."""

import collections
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from flowlib.runtime import jaxprs, linalg, precision, stopping

# A compiled program holds megabytes and scores of memory maps, of which a process may have only
# 65,000. JAX would keep one for every shape of data that it has ever seen.
MAX_PROGRAMS = 96

# Later versions of XLA fuse small loops themselves, and lack one of the options below.
OLDER_XLA = jax.__version_info__ <= (0, 10, 2)
LARGE_OPERATION = 2**17  # numbers; past this, XLA's threads and library calls pay for themselves
LARGE_SCATTER = 8000  # updates; past this, XLA's newer code generator is twice as fast
UNFUSABLE = jaxprs.FACTORISATIONS | {
    "approx_top_k", "conv_general_dilated", "debug_callback", "debug_print", "ffi_call", "fft",
    "io_callback", "pure_callback", "rng_bit_generator", "sort", "top_k",
}  # fmt: skip


class _Program:
    """One function for one signature. Threads that need it at once wait for one compilation."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.lock, self.ready = function, threading.Lock(), False

    def __call__(self, leaves: Sequence[Any]) -> Any:
        if not self.ready:
            with self.lock:
                if not self.ready:
                    self.function, self.ready = _compile(self.function, leaves), True
        return self.function(*leaves)


_programs: collections.OrderedDict[Hashable, _Program] = collections.OrderedDict()
_registry = threading.Lock()


def compiled(function: Callable[..., Any], *, static: int = 0) -> Callable[..., Any]:
    """`jax.jit` for a function that is only ever called from the host, never while tracing.

    The first `static` arguments are not arrays, and are part of the compilation's key.
    """

    def call(*args: Any) -> Any:
        stopping.check()
        fixed = args[:static]
        leaves, structure = jax.tree.flatten(args[static:])
        key = function, fixed, structure, precision.is_wide(), *map(_signature, leaves)
        with _registry:
            program = _programs.pop(key, None) or _Program(
                functools.partial(_from_leaves, function, fixed, structure)
            )
            _programs[key] = program
            if len(_programs) > MAX_PROGRAMS:
                _programs.popitem(last=False)
        return program(leaves)

    return call


def one_cpu() -> bool:
    """Whether JAX has a single CPU device, whose cores are best filled by threads."""
    return jax.device_count() == 1 and jax.default_backend() == "cpu"


def _signature(leaf: Any) -> Hashable:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return leaf.shape, leaf.dtype
    kind: Any = type(leaf)
    return kind


def _from_leaves(function: Callable[..., Any], fixed: Any, structure: Any, *leaves: Any) -> Any:
    # An accelerator's default rounds the factors of a matrix product to about ten bits, which
    # breaks a flow's round trip and a density's gradient.
    with jax.default_matmul_precision("highest"):
        return function(*fixed, *structure.unflatten(leaves))


def _compile(function: Callable[..., Any], leaves: Sequence[Any]) -> Callable[..., Any]:
    traced = jax.jit(function)
    if jax.default_backend() != "cpu":
        return _ready(traced, leaves)
    jaxpr = traced.trace(*leaves).jaxpr
    if jaxprs.primitives(jaxpr) & linalg.RULES.keys():
        traced = jax.jit(jaxprs.rewritten(traced, linalg.RULES))
        jaxpr = traced.trace(*leaves).jaxpr
    # XLA hands reductions to its YNN library, which ran the gradients of ordinary likelihoods
    # about three times slower than XLA's own loops.
    options: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": ""}
    if OLDER_XLA and not _has_large_scatter(jaxpr):
        # These halve the time to compile, which is most of a small run.
        options |= {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1}
        if _suits_fusing(jaxpr):
            fused = _ready(jax.jit(_fused(traced), compiler_options=options), leaves)
            return lambda *leaves: fused(*leaves)[1]
    return _ready(jax.jit(traced, compiler_options=options), leaves)


def _ready(jitted: Any, leaves: Sequence[Any]) -> Callable[..., Any]:
    lowered = jitted.lower(*leaves)
    stopping.check()  # XLA cannot be interrupted once it has begun
    lowered.compile()  # which the first call then finds
    return jitted


def _has_large_scatter(jaxpr: Any) -> bool:
    return any(
        equation.primitive.name.startswith("scatter") and jaxprs.size(equation) > LARGE_SCATTER
        for equation in jaxprs.equations(jaxpr)
    )


def _suits_fusing(jaxpr: Any) -> bool:
    """Whether a program is a loop of small operations, all of which XLA can generate code for."""
    names = jaxprs.primitives(jaxpr)
    if not one_cpu() or names & UNFUSABLE or not names & {"while", "scan"}:
        return False
    plain = (equation for equation in jaxprs.equations(jaxpr) if not jaxprs.inner(equation))
    return all(jaxprs.size(equation) <= LARGE_OPERATION for equation in plain)


def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a call as XLA marks its own small loops, so that it becomes one machine function.

    Otherwise each operation is dispatched alone, which for a small model is most of the time.
    XLA aborts if such a call has a parameter that nothing reads. So empty arrays are not passed,
    and one number from each other array is returned, which no optimisation can remove.
    """

    def call(*leaves: Any) -> tuple[Any, Any]:
        def reading_all(*passed: Any) -> tuple[Any, Any]:
            own = iter(passed)
            whole = [
                next(own) if leaf.size else np.zeros(leaf.shape, leaf.dtype) for leaf in leaves
            ]
            firsts = [_words(leaf).ravel()[0].astype(np.float32) for leaf in passed]
            return jnp.stack(firsts), function(*whole)

        firsts, results = jax.jit(reading_all)(*(leaf for leaf in leaves if leaf.size))
        return set_xla_metadata(firsts, xla_cpu_small_call="true", inlineable="false"), results

    return call


def _words(leaf: Any) -> Any:
    return (
        jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf.real
    )
