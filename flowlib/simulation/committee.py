"""Cross-fitting: several networks that each leave out some rows, and what those rows then say.

With few simulations a network is surer than it has any right to be. Rows that it never saw show by
how much, and the posterior is widened to match. The mean of the networks' fields is also a better
field than any one of them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from flowlib.flows.parts import Part, frozen
from flowlib.simulation.network import Encoder, Trunk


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
    """The mean of some stacked trunks' denoisers, for a widened posterior."""

    members: Trunk
    blur: Any = frozen()
    """The deviation of normal noise that is added to the posterior."""
    spread: Any = frozen()
    """That of the noise that the networks' flow starts from. It is the unit of θ here."""

    @property
    def dim(self) -> int:
        return self.members.dim

    def __call__(self, encoded: Array, signal: Array, noise: Array, theta: Array) -> Array:
        # A blurred draw with this much noise is a sharp one with more, so that is what to ask for.
        more = jnp.sqrt(noise**2 + (signal * self.blur) ** 2)
        size = jnp.sqrt(signal**2 + more**2)

        def ask(member: Trunk, own: Array) -> Array:
            return member(own, signal / size, more / size, self.spread * theta / size)

        count = len(jax.tree.leaves(self.members)[0])
        out = jax.vmap(ask)(self.members, encoded.reshape(count, -1)).mean(0) / self.spread
        return noise * (out / more - signal * self.blur**2 * theta / size) / size
