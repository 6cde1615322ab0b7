"""A linear flow for many dimensions: a scale for each coordinate, and a few oblique directions.

As a preconditioner for HMC, it is a mass matrix that is diagonal plus low rank.
"""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from flowlib.flows.base import Flow, Values
from flowlib.flows.parts import frozen
from flowlib.runtime.arrays import AnyArray, namespace, times

BLOCK = 8  # directions that a padded flow applies at once


class LowRank(Flow):
    """x = centre + spread · (z + Uᵀ((stretch − 1) · Uz)), where U's rows are orthonormal.

    So z is scaled by `stretch` along each row of U, and left alone in every other direction. The
    cost is the dimension times the rank. Like a triangular map, it also takes NumPy arrays of any
    number of points.
    """

    centre: np.ndarray
    """The mean of x."""
    spread: np.ndarray = frozen()
    """The scale of each coordinate."""
    directions: np.ndarray = frozen()
    """U, shaped (rank, dim)."""
    stretch: np.ndarray = frozen()
    """The standard deviation of x / spread along each direction."""

    @property
    def dim(self) -> int:
        return self.centre.shape[-1]

    def forward_point(self, z: Values) -> tuple[Values, Values]:
        stretched = self._stretched(z, self.stretch)
        return self.centre + self.spread * stretched, self._log_det()

    def inverse_point(self, x: Values) -> tuple[Values, Values]:
        standardised = (x - self.centre) / self.spread
        return self._stretched(standardised, 1 / self.stretch), -self._log_det()

    def pull_gradients(self, gradients: Values) -> Values:
        """Gradients in x as gradients in z: the transpose of the Jacobian, times each."""
        return self._stretched(self.spread * gradients, self.stretch)

    def _stretched(self, z: Values, factors: np.ndarray) -> Values:
        """z, scaled by one factor along each direction."""
        changes = (factors - 1) * times(self.directions, z)
        return z + times(self.directions.T, changes)

    def _log_det(self) -> Any:
        """log det ∂x/∂z, which is constant. It is NumPy's or JAX's, as the fields are."""
        xp = namespace(self)
        return xp.log(self.spread).sum() + xp.log(self.stretch).sum()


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
