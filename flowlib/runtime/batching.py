"""Applying a function of one point to many points."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax import Array

from flowlib.runtime import checks, operations, threads
from flowlib.runtime.arrays import AnyArray, with_new_views
from flowlib.runtime.compiling import compiled

Rows = TypeVar("Rows")
Output = TypeVar("Output")

BLOCK, SMALL_BLOCK = 1024, 32  # points in one compiled call
MAX_NUMBERS = 2**27  # in all the copies that a block's points may make of an array that they share


def map_points(
    function: Callable[..., Output],
    shared: object,
    points: AnyArray,
    *,
    block: int = BLOCK,
    always_full: bool = False,
) -> Output:
    """`function(shared, point)` at points shaped (..., dim), as JAX arrays.

    Points go through in blocks, and the last block is padded. So memory is bounded, and any number
    of points needs at most three compilations: for one point, a small block and a full one. Inside
    the caller's `jit`, this is simply `vmap`.

    Args:
        function: It is the key of its compilation, so pass the same object each time.
        shared: A pytree of arrays, such as a flow. Other values need no new compilation.
        points: Their leading axes become those of each output.
        block: The most points in one call.
        always_full: Whether to use full blocks even for a few points, and so compile only once.
    """
    batch_shape = points.shape[:-1]
    num_points = math.prod(batch_shape)
    if is_tracing((shared, points)):
        traced_rows = points.reshape(num_points, points.shape[-1])
        found = _traced_block(function, with_new_views(shared), traced_rows)
        return jax.tree.map(lambda array: array.reshape(batch_shape + array.shape[1:]), found)

    # Slicing and joining are done in NumPy, because JAX would compile a program for each shape.
    rows = np.asarray(points).reshape(num_points, points.shape[-1])
    if not always_full and num_points <= 3 * SMALL_BLOCK:
        block = 1 if num_points == 1 else min(block, SMALL_BLOCK)
    block = block_size(shared, block)

    def evaluate(start: int) -> Output:
        indices = np.arange(start, start + block).clip(max=num_points - 1)
        return _compiled_block(function, shared, rows[indices] if num_points else rows)

    def join(*parts: Array) -> Array:
        whole = np.concatenate(parts)[:num_points]
        return jax.device_put(whole.reshape(batch_shape + whole.shape[1:]))

    first = evaluate(0)  # alone, since it compiles
    others = threads.parallel(evaluate, range(block, num_points, block))
    return jax.tree.map(join, first, *others)


def vmap(function: Callable[[Rows], Output], rows: Rows) -> Output:
    """`jax.vmap(function)(rows)`, for a function that may hold a user's linear algebra.

    On a CPU, JAX 0.10 splits a batch of matrix factorisations over XLA's threads, and waits for the
    parts on one of those same threads. With as many batches under way as there are cores, it
    deadlocks. So if vectorising would make such a batch, the rows go one at a time. They also do if
    there is a custom reverse-mode derivative, whose operations cannot be seen yet.
    """
    one_row = jax.jit(lambda row: function(row))  # traced only once, and need not be hashable
    vectorised = jax.jit(jax.vmap(one_row))
    if jax.default_backend() == "cpu":
        jaxpr = vectorised.trace(rows).jaxpr
        if operations.factorises_a_batch(jaxpr) or "custom_vjp_call" in operations.primitives(
            jaxpr
        ):
            return jax.lax.map(one_row, rows)
    return vectorised(rows)


def is_tracing(tree: object) -> bool:
    """Whether a JAX call on these arguments would be traced, and so give no value."""
    # Inside the caller's jit even a constant is traced, whatever the arguments are.
    return checks.is_traced((tree, jax.device_put(np.int32(0))))


def block_size(shared: object, most: int) -> int:
    """Points to take at once. Each may make a copy of the largest array that they share."""
    largest = max((np.size(leaf) for leaf in jax.tree.leaves(shared)), default=0)
    return max(1, min(most, MAX_NUMBERS >> largest.bit_length()))


def _block(function: Callable[..., Output], shared: object, rows: Array) -> Output:
    return vmap(lambda row: function(shared, row), rows)


_traced_block = jax.jit(_block, static_argnames="function")
_compiled_block = compiled(_block, num_static=1)
