"""Minibatches of rows."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.flows.base import Flow, check_flow
from flowlib.runtime import checks, devices, tables


class Rows(NamedTuple):
    """Training rows, padded to a power of two so that data of like size share a compilation."""

    arrays: Any
    size: Any

    @staticmethod
    def of(arrays: Any) -> "Rows":
        """Rows from a pytree of arrays of one length, in float32."""
        size = len(jax.tree.leaves(arrays)[0])
        width = sum(array.size for array in jax.tree.leaves(arrays)) // size
        least = min(1 << 15, (1 << 22) >> width.bit_length())  # wide rows get less padding
        padding = max(1 << (size - 1).bit_length(), least) - size

        def pad(array: np.ndarray) -> np.ndarray:
            return np.pad(array.astype(np.float32), [(0, padding)] + [(0, 0)] * (array.ndim - 1))

        return Rows(jax.tree.map(pad, arrays), np.uint32(size))

    def batch(self, key: Array, batch_size: int) -> Any:
        """Rows drawn with replacement, spread over the devices."""
        indices = jax.random.bits(key, (batch_size,), np.uint32) % self.size
        return devices.shard(jax.tree.map(lambda array: array[indices], self.arrays))


def read_draws(samples: ArrayLike, flow: Flow | None) -> tuple[np.ndarray, tuple[str, ...]]:
    """A user's draws as a matrix, and the names of its columns if they have any.

    If the `flow` to start from was itself fitted to a table, the columns are put in its order.
    """
    known = None if flow is None else check_flow(flow).columns
    if names := tables.columns_of_draws(samples):
        samples = tables.in_order("samples", samples, known)
    return checks.samples("samples", samples), known or names
