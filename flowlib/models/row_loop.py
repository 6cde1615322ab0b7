"""Evaluating a user's model at many points, one after another in a compiled loop.

`vmap` would hold a copy of the model's intermediate arrays for every point, and make each point
wait for the slowest one's solver. In a loop, memory is that of one point however large the data,
and any number of points needs one compilation. docs/benchmarks.md has the measurement, under "What
the core's machinery saves". On an accelerator the points do go side by side.
"""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.models import jaxprs
from flowlib.runtime import batching, devices, threads
from flowlib.runtime.arrays import AnyArray
from flowlib.runtime.compiling import compiled

Shared = TypeVar("Shared")
Output = TypeVar("Output")

MAX_BLOCK = 512  # rows in one compiled call
NUMBERS_PER_CALL = 2**16  # in its inputs and outputs
WORTH_A_THREAD = 3e6  # multiplications; for less, starting the threads takes longer


def map_rows(
    function: Callable[..., Output],
    shared: object,
    rows: object,
    *,
    width: int = 1,
    cost: float = math.inf,
) -> Any:
    """`function(shared, row)` for each row, as NumPy arrays.

    Args:
        function: It is the key of its compilation, so pass the same object each time.
        shared: A pytree of arrays.
        rows: A pytree of NumPy arrays, with the rows along their first axes.
        width: About how many numbers the function gives for one row.
        cost: About how many multiplications that takes.
    """
    count = len(jax.tree.leaves(rows)[0])
    width += sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(rows))
    block = max(1, min(MAX_BLOCK, NUMBERS_PER_CALL // width))
    if not devices.is_one_cpu():
        block = batching.block_size(shared, block)
    is_threaded = count > 1 and count * cost > WORTH_A_THREAD
    stride = min(block, math.ceil(count / threads.num_cores())) if is_threaded else block

    # Blocks are written straight into the output, so that a large one is never held twice. Its
    # shapes are known once any block has been computed.
    output: list[Output] = []
    allocating = threading.Lock()

    def evaluate(start: int) -> None:
        size = min(stride, count - start)
        padded = jax.tree.map(lambda leaf: _padded(leaf[start : start + size], block), rows)
        found = jax.device_get(_compiled_block(function, shared, padded, np.int32(size)))
        with allocating:
            if not output:
                output.append(
                    jax.tree.map(lambda a: np.empty((count, *a.shape[1:]), a.dtype), found)
                )
        for whole, part in zip(jax.tree.leaves(output[0]), jax.tree.leaves(found), strict=True):
            whole[start : start + size] = part[:size]

    starts = range(0, max(count, 1), stride)
    if is_threaded:
        threads.parallel(evaluate, starts)
    else:
        for start in starts:
            evaluate(start)
    return output[0]


def map_points(
    function: Callable[[Shared, Array], Output], shared: Shared, points: AnyArray, *, width: int = 1
) -> Output:
    """`map_rows` at points shaped (..., dim), which may be those of the caller's `jit`."""
    if batching.is_tracing((shared, points)):
        return batching.map_points(function, shared, points)
    rows = np.asarray(points, jnp.result_type(float)).reshape(-1, points.shape[-1])
    found = map_rows(function, shared, rows, width=width)
    return jax.tree.map(lambda leaf: leaf.reshape(points.shape[:-1] + leaf.shape[1:]), found)


def _padded(rows: np.ndarray, length: int) -> np.ndarray:
    padded = np.zeros((length, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows
    return padded


def _block(function: Callable[..., Output], shared: object, rows: object, count: Array) -> Output:
    """The function at the first `count` rows of a block, and zeros for the others."""
    of_row = functools.partial(function, shared)
    if not devices.is_one_cpu():
        return devices.gather(batching.vmap(of_row, devices.shard(rows)))

    def row(index: Array | int) -> object:
        return jax.tree.map(lambda leaf: leaf[index], rows)

    hoisted = jaxprs.hoisted(of_row, row(0))

    def step(index: Array, found: Output) -> Output:
        return jax.tree.map(lambda every, one: every.at[index].set(one), found, hoisted(row(index)))

    length = len(jax.tree.leaves(rows)[0])
    shapes = jax.eval_shape(hoisted, row(0))
    empty = jax.tree.map(lambda shape: jnp.zeros((length, *shape.shape), shape.dtype), shapes)
    return jax.lax.fori_loop(0, count, step, empty)


_compiled_block = compiled(_block, num_static=1)
