"""A linear flow for many dimensions: a scale for each coordinate, and a few oblique directions."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from flowlib.flows.base import Flow
from flowlib.flows.parts import frozen
from flowlib.runtime.arrays import namespace, times

BLOCK = 8  # directions that a padded flow applies at once


class LowRank(Flow):
    """x = centre + spread · (z + Uᵀ((stretch − 1) · Uz)), where U's rows are orthonormal.

    Its cost is the dimension times the rank. Like a triangular map, it also takes NumPy arrays of
    any number of points.
    """

    centre: Any
    spread: Any = frozen()
    directions: Any = frozen()  # U, shaped (rank, dim)
    stretch: Any = frozen()

    @property
    def dim(self) -> int:
        return self.centre.shape[-1]

    def forward_point(self, z: Any) -> tuple[Any, Any]:
        return self.centre + self.spread * self._stretched(z, self.stretch), self._log_det()

    def inverse_point(self, x: Any) -> tuple[Any, Any]:
        return self._stretched((x - self.centre) / self.spread, 1 / self.stretch), -self._log_det()

    def pull_gradients(self, gradients: Any) -> Any:
        """Gradients in x as gradients in z."""
        return self._stretched(self.spread * gradients, self.stretch)

    def _stretched(self, z: Array, factors: Array) -> Array:
        return z + times(self.directions.T, (factors - 1) * times(self.directions, z))

    def _log_det(self) -> Array:
        xp = namespace(self)
        return xp.log(self.spread).sum() + xp.log(self.stretch).sum()


class PaddedLowRank(LowRank):
    """The same map with room for more directions, so that every rank shares one compilation.

    Only the blocks that are in use are read. It takes one point, and has a gradient in that alone.
    """

    blocks: Any = frozen()

    @staticmethod
    def of(flow: LowRank, room: int) -> "PaddedLowRank":
        rank, room = len(flow.stretch), BLOCK * math.ceil(room / BLOCK)
        directions, stretch = np.zeros((room, flow.dim)), np.ones(room)
        directions[:rank], stretch[:rank] = flow.directions, flow.stretch
        blocks = np.int32(math.ceil(rank / BLOCK))
        return PaddedLowRank(flow.centre, flow.spread, directions, stretch, blocks)

    def _stretched(self, z: Array, factors: Array) -> Array:
        return _stretched_in_blocks(z, self.directions, factors - 1, self.blocks)


@jax.custom_vjp
def _stretched_in_blocks(z: Array, directions: Array, gains: Array, blocks: Array) -> Array:
    def add(index: Array, total: Array) -> Array:
        own, gain = (
            jax.lax.dynamic_slice_in_dim(a, index * BLOCK, BLOCK) for a in (directions, gains)
        )
        return total + (gain * (own @ z)) @ own

    return jax.lax.fori_loop(0, blocks, add, z)


# JAX cannot run a loop of unknown length backwards. The symmetric map is its own transpose.
_stretched_in_blocks.defvjp(
    lambda z, *rest: (_stretched_in_blocks(z, *rest), rest),
    lambda rest, slope: (_stretched_in_blocks(slope, *rest), None, None, None),
)
