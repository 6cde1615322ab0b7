"""The network: an encoder that runs once for an observation, and a trunk that runs at each step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.fitting.paths import ProbabilityPath
from flowlib.flows.network import Network
from flowlib.flows.parts import Part, frozen
from flowlib.simulation.embedding import Embedding

ENCODER_DEPTH = 2
TIME_FEATURES = 6


class GatedBlock(Part):
    """A residual block with a product of two projections (Shazeer 2020, arXiv:2002.05202).

    Products give spreads and correlations cheaply, and let the context steer θ's features.
    """

    into: Network
    out: Network

    def __init__(self, rng: np.random.Generator, width: int) -> None:
        self.into = Network(rng, (width, 2 * width), gain=1.0)
        self.out = Network(rng, (width, width), gain=0.5)

    def __call__(self, h: Array) -> Array:
        gate, value = jnp.split(self.into(_normalised(h)), 2, axis=-1)
        return h + self.out(jax.nn.silu(gate) * value)


class Encoder(Part):
    """From one standardised observation to the vector that the trunk is given."""

    embedding: Embedding | None
    first: Network
    blocks: tuple[GatedBlock, ...]

    def __init__(
        self, rng: np.random.Generator, embedding: Embedding | None, inputs: int, width: int
    ) -> None:
        self.embedding = embedding
        # Biases keep the size of the input visible through the first normalisation.
        self.first = Network(rng, (inputs, width), gain=1.0)
        self.first.layers[0]["bias"] += 0.3 * rng.standard_normal(width, np.float32)
        self.blocks = tuple(GatedBlock(rng, width) for _ in range(ENCODER_DEPTH))

    def __call__(self, arrays: tuple[Array, ...]) -> Array:
        if self.embedding is not None:
            return self.encode(self.embedding(arrays))
        return self.encode(jnp.concatenate([array.ravel() for array in arrays]))

    def encode(self, features: Array) -> Array:
        h = self.first(features)
        for block in self.blocks:
            h = block(h)
        return h


class Trunk(Part):
    """A path's denoiser. It starts at zero, and is bounded, so no solve escapes to infinity."""

    first: Network
    blocks: tuple[GatedBlock, ...]
    last: Network

    def __init__(self, rng: np.random.Generator, dim: int, width: int, depth: int) -> None:
        self.first = Network(rng, (dim + TIME_FEATURES, width), gain=1.0)
        self.blocks = tuple(GatedBlock(rng, width) for _ in range(depth))
        self.last = Network(rng, (width, dim), gain=0.0)

    @property
    def dim(self) -> int:
        return self.last.layers[-1]["bias"].shape[-1]

    def __call__(self, encoded: Array, signal: Array, noise: Array, theta: Array) -> Array:
        level = jnp.log(noise + 0.003)
        waves = jnp.sin(level), jnp.cos(level), jnp.sin(2 * level)
        time = jnp.stack([2 * signal - 1, 2 * noise - 1, level / 2 + 1, *waves])
        h = self.first(jnp.concatenate([theta, time])) + encoded
        for block in self.blocks:
            h = block(h)
        return self.last(_normalised(h))


class ConditionedField(Part):
    """v(t, θ) for one observation, which is already encoded."""

    path: ProbabilityPath
    trunk: Trunk
    encoded: Any = frozen()

    @property
    def dim(self) -> int:
        return self.trunk.dim

    def denoise(self, signal: Array, noise: Array, theta: Array) -> Array:
        return self.trunk(self.encoded, signal, noise, theta)

    def __call__(self, t: Array, theta: Array) -> Array:
        return self.path.velocity(self.denoise, t, theta)


def _normalised(h: Array) -> Array:
    return h * jax.lax.rsqrt(jnp.mean(h**2, axis=-1, keepdims=True) + 0.01)
