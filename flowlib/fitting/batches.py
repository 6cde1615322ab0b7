"""Reading a user's draws, and drawing minibatches of them in compiled code."""

from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.flows.base import Flow, check_flow
from flowlib.runtime import checks, devices, tables

Arrays = TypeVar("Arrays")
"""An array, or a tuple of arrays of one length, such as draws and their weights."""


class Rows(NamedTuple, Generic[Arrays]):
    """Training rows, padded with zeros so that data sets of similar size share a compilation."""

    arrays: Arrays
    """In float32. The first axis runs over the rows, and then over the padding."""
    size: np.uint32
    """The number of rows before the padding."""

    @staticmethod
    def of(arrays: Arrays) -> "Rows[Arrays]":
        """The rows of these NumPy arrays."""
        leaves = jax.tree.leaves(arrays)
        size = len(leaves[0])
        numbers_per_row = sum(leaf.size for leaf in leaves) // size

        # All small data sets get one length: 2¹⁵ rows, or fewer if that would pass 2²² numbers.
        min_length = min(2**15, 2**22 // 2 ** numbers_per_row.bit_length())
        next_power_of_two = 2 ** (size - 1).bit_length()
        num_padding_rows = max(next_power_of_two, min_length) - size

        def pad(array: np.ndarray) -> np.ndarray:
            other_axes = [(0, 0)] * (array.ndim - 1)
            return np.pad(array.astype(np.float32), [(0, num_padding_rows), *other_axes])

        return Rows(jax.tree.map(pad, arrays), np.uint32(size))

    def batch(self, key: Array, batch_size: int) -> Arrays:
        """Rows drawn with replacement, spread over the devices."""
        indices = jax.random.bits(key, (batch_size,), np.uint32) % self.size
        return devices.shard(jax.tree.map(lambda array: array[indices], self.arrays))


def read_draws(samples: ArrayLike, flow: Flow | None) -> tuple[np.ndarray, tuple[str, ...]]:
    """A user's draws as a matrix, and the names of its columns if they have any.

    If the `flow` to start from was itself fitted to a table, the columns are put in its order.
    """
    flow_names = None if flow is None else check_flow(flow).columns
    table_names = tables.columns_of_draws(samples)
    if table_names:
        samples = tables.in_order("samples", samples, flow_names)
    return checks.samples("samples", samples), flow_names or table_names
