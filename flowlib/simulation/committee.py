"""Several networks that answer as one, for a posterior that is widened until it is honest.

With few simulations a network is surer than it has any right to be. So each member of a committee
leaves out some rows, and those rows show by how much. The mean of the members' fields is also a
better field than any one of them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from flowlib.flows.parts import Part, frozen
from flowlib.simulation.network import Encoder, Trunk

TINY = 1e-30


class Encoders(Part):
    """Encoders whose weights are stacked along a first axis. Their encodings lie end to end."""

    members: Encoder

    @property
    def embedding(self) -> None:
        return None

    def __call__(self, arrays: tuple[Array, ...]) -> Array:
        return jax.vmap(lambda member: member(arrays))(self.members).ravel()

    def encode(self, features: Array) -> Array:
        return jax.vmap(lambda member: member.encode(features))(self.members).ravel()


class Committee(Part):
    """The mean of some stacked trunks' denoisers, for a flow that starts from wider noise."""

    members: Trunk
    spread: Any = frozen()
    """The deviation of that noise. It is the unit of θ here, so that the base is still standard."""
    blur: Any = frozen()
    """The deviation of normal noise that is added to the draws."""

    @property
    def dim(self) -> int:
        return self.members.dim

    def __call__(self, encoded: Array, signal: Array, noise: Array, theta: Array) -> Array:
        # A blurred draw with this much noise is a sharp one with more, so that is what to ask for.
        more = jnp.sqrt(noise**2 + (signal * self.blur) ** 2 + TINY)
        size = jnp.sqrt(signal**2 + more**2)

        def ask(member: Trunk, own: Array) -> Array:
            return member(own, signal / size, more / size, self.spread * theta / size)

        count = len(jax.tree.leaves(self.members)[0])
        out = jax.vmap(ask)(self.members, encoded.reshape(count, -1)).mean(0) / self.spread
        return noise * (out / more - signal * self.blur**2 * theta / size) / size
