"""`jax.jit` with a bounded number of compiled programs.

A compiled program holds megabytes and dozens of memory maps, of which a Linux process may have
65,000. `jax.jit` keeps one for every shape of data that it has seen, so a server or a simulation
study that fits many data sets would grow until it crashed. Here only the latest programs are kept.
docs/benchmarks.md has the measurement, under "What the core's machinery saves".
"""

import collections
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import jax
import numpy as np

from flowlib.runtime import precision, stopping, xla

Output = TypeVar("Output")

MAX_PROGRAMS = 96


class _Program(Generic[Output]):
    """One function for one signature. Threads that need it at once wait for one compilation."""

    def __init__(self, function: Callable[..., Output]) -> None:
        self.function = function
        self.is_compiled = False
        self.lock = threading.Lock()

    def __call__(self, leaves: Sequence[object]) -> Output:
        with self.lock:
            if not self.is_compiled:
                self.function = xla.compile_for(self.function, leaves)
                self.is_compiled = True
        return self.function(*leaves)


_programs: collections.OrderedDict[Hashable, _Program] = collections.OrderedDict()  # oldest first
_programs_lock = threading.Lock()


def compiled(function: Callable[..., Output], *, num_static: int = 0) -> Callable[..., Output]:
    """`jax.jit` for a function that is only ever called from Python, never while tracing.

    Each call first checks that its work is still wanted: see `stopping`.

    Args:
        function: Its arguments are positional, and are pytrees of arrays.
        num_static: How many of the first arguments are not arrays. They must be hashable, and each
            value of them has its own program.
    """

    def call(*args: object) -> Output:
        stopping.check()
        static = args[:num_static]
        leaves, structure = jax.tree.flatten(args[num_static:])
        key = function, static, structure, precision.is_float64(), *map(_signature, leaves)
        with _programs_lock:
            if key not in _programs:
                _programs[key] = _Program(
                    functools.partial(_of_leaves, function, static, structure)
                )
            _programs.move_to_end(key)
            program = _programs[key]
            if len(_programs) > MAX_PROGRAMS:
                _programs.popitem(last=False)
        return program(leaves)

    return call


def _signature(leaf: object) -> Hashable:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return leaf.shape, leaf.dtype
    return type(leaf).__name__


def _of_leaves(
    function: Callable[..., Output],
    static: tuple[object, ...],
    structure: jax.tree_util.PyTreeDef,
    *leaves: jax.Array,
) -> Output:
    # An accelerator's default rounds the factors of a matrix product to about ten bits, which
    # breaks a flow's round trip and a density's gradient.
    with jax.default_matmul_precision("highest"):
        return function(*static, *structure.unflatten(leaves))
