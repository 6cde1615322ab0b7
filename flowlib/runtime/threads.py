"""Filling a CPU's cores. JAX treats the whole CPU as one device, so this is done with threads."""

import contextlib
import contextvars
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
from threadpoolctl import threadpool_limits

from flowlib.runtime import devices, precision, stopping

Item = TypeVar("Item")
Output = TypeVar("Output")

_blas_lock = threading.Lock()


def parallel(
    function: Callable[[Item], Output],
    items: Iterable[Item],
    *,
    done: Callable[[], None] = lambda: None,
) -> list[Output]:
    """`[function(item) for item in items]`, on every core, in the caller's precision.

    With several devices the items run one after another: each is already spread over the devices,
    and all processes must launch their programs in the same order.

    Args:
        function: What to compute for one item.
        items: Its arguments.
        done: Called in the caller's thread as each result arrives.
    """
    items = list(items)

    def collect(arriving: Iterable[Output]) -> list[Output]:
        results = []
        for result in arriving:
            results.append(result)
            done()
        return results

    if len(items) < 2 or not devices.is_one_cpu():
        return collect(map(function, items))

    is_float64 = precision.is_float64()
    abandoned = threading.Event()
    # Each job runs in the caller's context, so whatever stops the caller stops the jobs.
    context = contextvars.copy_context()

    def call(item: Item) -> Output:
        with stopping.when(abandoned.is_set), jax.enable_x64(is_float64):
            stopping.check()
            return jax.block_until_ready(function(item))

    pool = ThreadPoolExecutor(min(len(items), num_cores()))
    try:
        return collect(pool.map(lambda item: context.copy().run(call, item), items))
    finally:  # after Ctrl-C, neither the queue nor a long job under way is waited for
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)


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


def num_cores() -> int:
    """The cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
