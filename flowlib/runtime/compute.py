"""How work is spread over cores and devices."""

import contextlib
import contextvars
import functools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from threadpoolctl import threadpool_limits

from flowlib.runtime import checks, jaxprs, linalg, precision, stopping
from flowlib.runtime.compiling import compiled, one_cpu

T = TypeVar("T")
R = TypeVar("R")

BLOCK = 1024
NUMBERS_PER_CALL = 2**16  # in and out of a call whose rows take turns
WORTH_A_THREAD = 3e6  # multiplications; for less, starting the threads takes longer

_blas_lock = threading.Lock()


def parallel(
    function: Callable[[T], R], items: Iterable[T], *, done: Callable[[], None] = lambda: None
) -> list[R]:
    """`[function(item) for item in items]`, on every core, in the caller's precision.

    `done` is called in the caller's thread as each result arrives. With several devices the
    items run in turn: each is already spread over the devices, and all processes must launch
    their programs in one order.
    """
    items = list(items)

    def collect(arriving: Iterable[R]) -> list[R]:
        results = []
        for result in arriving:
            results.append(result)
            done()
        return results

    if len(items) < 2 or not one_cpu():
        return collect(map(function, items))
    x64, abandoned, context = precision.is_wide(), threading.Event(), contextvars.copy_context()

    def call(item: T) -> R:
        with stopping.when(abandoned.is_set), jax.enable_x64(x64):
            stopping.check()
            return jax.block_until_ready(function(item))

    pool = ThreadPoolExecutor(min(len(items), _cores()))
    try:
        # Each job runs in the caller's context, so whatever stops the caller stops the jobs.
        return collect(pool.map(lambda item: context.copy().run(call, item), items))
    finally:  # after Ctrl-C, neither the queue nor a long job under way is waited for
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)


def in_background(function: Callable[[], Any]) -> None:
    """Start a call that is made only for the compilation that it leaves.

    If it fails, so will the real call, which reports the error.
    """
    x64 = precision.is_wide()

    def call() -> None:
        with jax.enable_x64(x64), contextlib.suppress(Exception):
            function()

    if one_cpu() and _cores() > 1:
        threading.Thread(target=call).start()


class Pace:
    """Splits a run of steps into calls of about a second, between which Ctrl-C is seen.

    The caller must give the same result however its steps are split.
    """

    def __init__(self, most: int) -> None:
        self.most = most
        # Several processes must launch the same calls, so they cannot go by their own clocks.
        self.timed = jax.process_count() == 1
        self.stride = 1 if self.timed else most

    def split(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """The start and the length of each call. Wait for a call's result before the next."""
        while first < last:
            size, start = min(self.stride, last - first), perf_counter()
            yield first, size
            if self.timed:
                affordable = size / max(perf_counter() - start, 1e-6)
                self.stride = max(1, int(min(affordable, 10 * self.stride, self.most)))
            first += size


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep NumPy's BLAS to one thread: on small matrices the others only spin on XLA's cores.

    The setting is the whole process's. So of callers that overlap, only the first changes it and
    restores it: a later one would restore the value that the first had set.
    """
    if not _blas_lock.acquire(blocking=False):
        yield
        return
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        _blas_lock.release()


def spread(tree: T, axis: int = 0) -> T:
    """Inside `jit`, split an axis of every leaf over as many devices as divide it."""

    def place(leaf: Any) -> Any:
        used = math.gcd(leaf.shape[axis], jax.device_count())
        return _constrain(leaf, used, PartitionSpec(*[None] * axis, "batch"))

    return tree if jax.device_count() == 1 else jax.tree.map(place, tree)


def side_by_side(function: Callable[[Any, Any], T], shared: Any, each: Any) -> T:
    """Inside `jit`, `function(shared, row)` for each row, with the rows split over the devices.

    Each device runs its own loops, so none waits for another until the end.
    """
    mesh = _mesh(math.gcd(len(jax.tree.leaves(each)[0]), jax.device_count()))
    rows = PartitionSpec("batch")
    batched = jax.vmap(function, (None, 0))
    if jax.default_backend() == "cpu":  # `compiled` cannot reach inside a device's own program
        batched = jaxprs.rewritten(batched, linalg.RULES)
    return jax.shard_map(
        batched, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows, check_vma=False
    )(shared, each)


def gather(tree: T) -> T:
    """Inside `jit`, give every device and process the whole of every leaf."""
    if jax.device_count() == 1:
        return tree
    return jax.tree.map(lambda leaf: _constrain(leaf, 1, PartitionSpec()), tree)


def to_host(tree: Any) -> Any:
    """Every leaf as a NumPy array."""
    return jax.tree.map(np.asarray, tree)


def is_tracing(tree: Any) -> bool:
    """Whether a JAX call on these arguments would be traced, and so give no value."""
    # Inside the caller's jit even a constant is traced, whatever the arguments are.
    return checks.is_traced((tree, jax.device_put(np.int32(0))))


def block_size(shared: Any, most: int) -> int:
    """Rows to take at once. Each may make a copy of the largest array that they share."""
    largest = max((np.size(leaf) for leaf in jax.tree.leaves(shared)), default=0)
    return max(1, min(most, 2**27 >> largest.bit_length()))


def map_rows(
    function: Callable[..., Any], shared: Any, rows: Any, *, block: int = BLOCK, whole: bool = False
) -> Any:
    """`function(shared, row)` for each row, as JAX arrays.

    Concrete rows go through in padded blocks of 1, 32 or `block`, or if `whole` only the last. So
    memory is bounded, and any number of rows needs at most three compilations. `function` is the
    compilation's key: pass the same object each time.
    """
    size = len(rows)
    if is_tracing((shared, rows)):
        return _traced_rows(function, shared, rows)
    block = block_size(shared, block if whole or size > 96 else min(block, 32))
    if size in (0, block) or (size == 1 and not whole):
        return _concrete_rows(function, shared, rows)
    rows = np.asarray(rows)

    def run(start: int) -> Any:
        padded = rows[np.arange(start, start + block).clip(max=size - 1)]
        return _concrete_rows(function, shared, padded)

    blocks = [run(0), *parallel(run, range(block, size, block))]  # the first one compiles
    return jax.tree.map(lambda *parts: jax.device_put(np.concatenate(parts)[:size]), *blocks)


def map_points(function: Callable[..., Any], shared: Any, points: Any, **options: Any) -> Any:
    """`map_rows` over all the leading axes of points shaped (..., dim)."""
    batch = points.shape[:-1]
    if len(batch) == 1:
        return map_rows(function, shared, points, **options)
    rows = _reshape(points, (math.prod(batch), points.shape[-1]))
    out = map_rows(function, shared, rows, **options)
    return jax.tree.map(lambda leaf: jax.device_put(_reshape(leaf, batch + leaf.shape[1:])), out)


def map_keys(function: Callable[..., Any], shared: Any, key: jax.Array, n: int) -> Any:
    """`function(shared, key)` for n keys folded from the row number."""
    return map_rows(_keyed(function), (shared, key), np.arange(n, dtype=np.uint32))


@functools.cache
def _keyed(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda both, row: function(both[0], jax.random.fold_in(both[1], row))


def map_in_turn(
    function: Callable[..., Any], shared: Any, rows: Any, *, width: int = 1, cost: float = math.inf
) -> Any:
    """`function(shared, row)` for each row of a pytree of NumPy arrays, as NumPy arrays.

    This is for users' models. On a CPU the rows take turns, so memory is that of one row however
    large the data, no row waits for another's solver, and any number needs one compilation.
    `width` is about how many numbers a row gives, and `cost` how much arithmetic it takes.
    """
    count = len(jax.tree.leaves(rows)[0])
    width += sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(rows))
    block = max(1, min(BLOCK // 2, NUMBERS_PER_CALL // width))
    block = block if one_cpu() else block_size(shared, block)
    threaded = count > 1 and count * cost > WORTH_A_THREAD
    stride = min(block, math.ceil(count / _cores())) if threaded else block

    # Blocks are written straight into the output, so that a large one is never held twice. Its
    # shapes are known once any block has been computed.
    output: list[Any] = []
    allocating = threading.Lock()

    def run(start: int) -> None:
        size = min(stride, count - start)
        padded = jax.tree.map(lambda leaf: _padded(leaf[start : start + size], block), rows)
        found = to_host(_rows_in_turn(function, shared, padded, np.int32(size)))
        with allocating:
            if not output:
                output.append(
                    jax.tree.map(lambda a: np.empty((count, *a.shape[1:]), a.dtype), found)
                )
        for whole, part in zip(jax.tree.leaves(output[0]), jax.tree.leaves(found), strict=True):
            whole[start : start + size] = part[:size]

    starts = range(0, max(count, 1), stride)
    if threaded:
        parallel(run, starts)
    else:
        for start in starts:
            run(start)
    return output[0]


def map_model(function: Callable[..., Any], shared: Any, points: Any, *, width: int = 1) -> Any:
    """`map_in_turn` over the leading axes of points shaped (..., dim), which may be traced."""
    if is_tracing((shared, points)):
        return map_points(function, shared, points)
    rows = np.asarray(points, jnp.result_type(float)).reshape(-1, points.shape[-1])
    found = map_in_turn(function, shared, rows, width=width)
    return jax.tree.map(lambda leaf: leaf.reshape(points.shape[:-1] + leaf.shape[1:]), found)


def _padded(rows: np.ndarray, length: int) -> np.ndarray:
    padded = np.zeros((length, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows
    return padded


def _in_turn(function: Callable[..., Any], shared: Any, rows: Any, count: Any) -> Any:
    if not one_cpu():
        return gather(_rows(function, shared, spread(rows)))

    def row(index: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[index], rows)

    one = jaxprs.hoisted(functools.partial(function, shared), row(0))

    def step(index: Any, found: Any) -> Any:
        return jax.tree.map(lambda every, own: every.at[index].set(own), found, one(row(index)))

    length = len(jax.tree.leaves(rows)[0])
    shapes = jax.eval_shape(one, row(0))
    empty = jax.tree.map(lambda shape: jnp.zeros((length, *shape.shape), shape.dtype), shapes)
    return jax.lax.fori_loop(0, count, step, empty)


def _rows(function: Callable[..., Any], shared: Any, rows: Any) -> Any:
    return jax.vmap(lambda row: function(shared, row))(rows)


_traced_rows = jax.jit(_rows, static_argnames="function")
_concrete_rows = compiled(_rows, static=1)
_rows_in_turn = compiled(_in_turn, static=1)


def _reshape(array: Any, shape: tuple[int, ...]) -> Any:
    # JAX would compile a program for each new shape.
    return (array if checks.is_traced(array) else np.asarray(array)).reshape(shape)


def _constrain(leaf: Any, used: int, spec: PartitionSpec) -> Any:
    return jax.lax.with_sharding_constraint(leaf, NamedSharding(_mesh(used), spec))


def _mesh(used: int) -> Mesh:
    return Mesh(np.array(jax.devices()).reshape(used, -1), ("batch", "copies"))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
