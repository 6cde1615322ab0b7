"""A committee: an ensemble of networks that act as one, widened to its nominal coverage.

With few simulations a network is overconfident. So each member of a committee leaves out some rows,
and those rows show by how much (see `widening`). The mean of the members' velocities is also more
accurate than any one of them. A single network is held as a committee of one.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.flows.compose import stack
from flowlib.flows.parts import Part, frozen
from flowlib.runtime.arrays import AnyArray
from flowlib.simulation.network import Encoder, Trunk

TINY = 1e-30  # keeps a square root, and a division by it, away from zero


class Encoders(Part):
    """The members' encoders. Their encodings of an observation are concatenated."""

    members: Encoder
    """With the weights stacked along a first axis."""

    @property
    def embedding(self) -> None:
        """A user's embedding is only ever trained with a single network."""
        return None

    @property
    def num_inputs(self) -> int:
        return self.members.num_inputs

    def __call__(self, arrays: tuple[Array, ...]) -> Array:
        return jax.vmap(lambda member: member(arrays))(self.members).ravel()

    def encode(self, features: Array) -> Array:
        return jax.vmap(lambda member: member.encode(features))(self.members).ravel()


class Committee(Part):
    """The mean of some trunks, called as one `Trunk` is, for a flow that has been widened."""

    members: Trunk
    """With the weights stacked along a first axis."""
    spread: AnyArray | np.float32 = frozen()
    """The standard deviation of the noise that the members' flow starts from, which is at least 1.

    The ODE runs in units of `spread`, so that its base is still a standard normal. The first of
    `Frame.layers` multiplies by it again.
    """
    blur: AnyArray | np.float32 = frozen()
    """The standard deviation of normal noise that is added to the draws."""

    @staticmethod
    def of(trunks: Sequence[Trunk], spread: float, blur: float) -> "Committee":
        return Committee(stack(trunks), np.float32(spread), np.float32(blur))

    @property
    def dim(self) -> int:
        return self.members.dim

    def __call__(self, encoded: AnyArray, signal: Array, noise: Array, theta: Array) -> Array:
        # signal · (draw + blur · ε) + noise · ε′ is distributed as an unblurred draw with more
        # noise, so the members can denoise it as they are. They expect signal² + noise² = 1.
        total_noise = jnp.sqrt(noise**2 + (signal * self.blur) ** 2 + TINY)
        norm = jnp.sqrt(signal**2 + total_noise**2)

        def denoise(member: Trunk, encoding: AnyArray) -> Array:
            return member(encoding, signal / norm, total_noise / norm, self.spread * theta / norm)

        num_members = len(jax.tree.leaves(self.members)[0])
        outputs = jax.vmap(denoise)(self.members, encoded.reshape(num_members, -1))
        mean = outputs.mean(0) / self.spread

        # The members count the blur as noise, and the caller counts it as part of the draw.
        return noise * (mean / total_noise - signal * self.blur**2 * theta / norm) / norm

    def check_loaded(self) -> None:
        if np.shape(self.spread):
            raise ValueError("its arrays do not fit together")
