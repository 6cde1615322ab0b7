"""A low-rank flow whose rank can change with no new compilation."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from flowlib.flows.base import Values
from flowlib.flows.low_rank import LowRank
from flowlib.flows.parts import frozen
from flowlib.runtime.arrays import AnyArray

BLOCK = 8  # directions that are applied at once


class PaddedLowRank(LowRank):
    """The same map with room for more directions, so that every rank shares one compilation.

    Only the blocks that are in use are read. It takes one point, and has a gradient in that alone.
    """

    blocks: np.int32 = frozen()
    """How many blocks of `BLOCK` directions are in use."""

    @staticmethod
    def of(flow: LowRank, room: int) -> "PaddedLowRank":
        """The flow, padded with zero directions to a rank of at least `room`."""
        rank = len(flow.stretch)
        padded_rank = BLOCK * math.ceil(room / BLOCK)

        directions = np.zeros((padded_rank, flow.dim))
        directions[:rank] = flow.directions
        stretch = np.ones(padded_rank)
        stretch[:rank] = flow.stretch

        blocks = np.int32(math.ceil(rank / BLOCK))
        return PaddedLowRank(flow.centre, flow.spread, directions, stretch, blocks)

    def _stretched(self, z: Values, factors: np.ndarray) -> Values:
        return _stretched_in_blocks(z, self.directions, factors - 1, self.blocks)


@jax.custom_vjp
def _stretched_in_blocks(z: AnyArray, directions: AnyArray, gains: AnyArray, blocks: Array) -> Any:
    """z + Uᵀ(gains · Uz), over the first `blocks` blocks of U's rows."""

    def add_block(index: Array, total: Array) -> Array:
        rows = jax.lax.dynamic_slice_in_dim(directions, index * BLOCK, BLOCK)
        row_gains = jax.lax.dynamic_slice_in_dim(gains, index * BLOCK, BLOCK)
        return total + (row_gains * (rows @ z)) @ rows

    return jax.lax.fori_loop(0, blocks, add_block, z)


# JAX cannot run a loop of unknown length backwards, so the gradient is written out.


def _forward_pass(z: Array, *parameters: Array) -> tuple[Array, tuple[Array, ...]]:
    return _stretched_in_blocks(z, *parameters), parameters


def _backward_pass(
    parameters: tuple[Array, ...], gradient: Array
) -> tuple[Array, None, None, None]:
    """The map is linear and symmetric, so it is its own transpose."""
    return _stretched_in_blocks(gradient, *parameters), None, None, None


_stretched_in_blocks.defvjp(_forward_pass, _backward_pass)
