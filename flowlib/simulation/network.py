"""The network: an encoder that runs once for an observation, and a trunk that runs at each step."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.fitting.paths import ProbabilityPath
from flowlib.flows.network import Network
from flowlib.flows.parts import Part, frozen
from flowlib.runtime.arrays import AnyArray
from flowlib.simulation.embedding import Embedding

ENCODER_DEPTH = 2
NUM_TIME_FEATURES = 6  # see `_time_features`


class GatedBlock(Part):
    """A residual block with a product of two projections (Shazeer 2020, arXiv:2002.05202).

    Products represent variances and correlations cheaply, and let x modulate θ's features.
    """

    into: Network
    """The two projections, side by side."""
    out: Network
    """From their product to what the block adds."""

    def __init__(self, rng: np.random.Generator, width: int) -> None:
        self.into = Network(rng, (width, 2 * width), gain=1.0)
        self.out = Network(rng, (width, width), gain=0.5)

    def __call__(self, hidden: Array) -> Array:
        gate, value = jnp.split(self.into(_normalised(hidden)), 2, axis=-1)
        return hidden + self.out(jax.nn.silu(gate) * value)


class Encoder(Part):
    """From one standardised observation to its *encoding*, the vector that the trunk is given."""

    embedding: Embedding | None
    """The user's own summary of the observation, which runs first."""
    first: Network
    """A linear map to the width of the blocks."""
    blocks: tuple[GatedBlock, ...]

    def __init__(
        self, rng: np.random.Generator, embedding: Embedding | None, num_inputs: int, width: int
    ) -> None:
        self.embedding = embedding
        self.first = Network(rng, (num_inputs, width), gain=1.0)
        # With no biases, the first normalisation would hide the size of the input.
        self.first.layers[0]["bias"] += 0.3 * rng.standard_normal(width, np.float32)
        self.blocks = tuple(GatedBlock(rng, width) for _ in range(ENCODER_DEPTH))

    @property
    def num_inputs(self) -> int:
        """The length of the vector that `encode` takes."""
        return self.first.layers[0]["kernel"].shape[-2]

    def __call__(self, arrays: tuple[Array, ...]) -> Array:
        if self.embedding is not None:
            return self.encode(self.embedding(arrays))
        return self.encode(jnp.concatenate([array.ravel() for array in arrays]))

    def encode(self, features: Array) -> Array:
        """The encoding of an observation that is already flattened or embedded."""
        hidden = self.first(features)
        for block in self.blocks:
            hidden = block(hidden)
        return hidden


class Trunk(Part):
    """The denoiser of a probability path, given an observation's encoding.

    It starts at zero, which is exact for a standard normal posterior. Its output is bounded, so no
    solution of the ODE escapes to infinity.
    """

    first: Network
    """A linear map from θ and the time's features to the width of the blocks."""
    blocks: tuple[GatedBlock, ...]
    last: Network
    """A linear map back to θ's dimension."""

    def __init__(self, rng: np.random.Generator, dim: int, width: int, depth: int) -> None:
        self.first = Network(rng, (dim + NUM_TIME_FEATURES, width), gain=1.0)
        self.blocks = tuple(GatedBlock(rng, width) for _ in range(depth))
        self.last = Network(rng, (width, dim), gain=0.0)

    @property
    def dim(self) -> int:
        return self.last.layers[-1]["bias"].shape[-1]

    def __call__(self, encoded: AnyArray, signal: Array, noise: Array, theta: Array) -> Array:
        """At theta = signal · θ₁ + noise · θ₀, an estimate of signal · θ₀ − noise · θ₁.

        θ₁ is a draw of the posterior, θ₀ is standard normal, and signal² + noise² = 1.
        """
        inputs = jnp.concatenate([theta, _time_features(signal, noise)])
        hidden = self.first(inputs) + encoded
        for block in self.blocks:
            hidden = block(hidden)
        return self.last(_normalised(hidden))


class ConditionalDenoiser(Protocol):
    """A `Trunk`, or a `Committee` of them."""

    @property
    def dim(self) -> int: ...

    def __call__(self, encoded: AnyArray, signal: Array, noise: Array, theta: Array) -> Array: ...


class ConditionedField(Part):
    """The ODE's velocity v(t, θ) for one observation."""

    path: ProbabilityPath
    """Turns the trunk's output into a velocity."""
    trunk: ConditionalDenoiser
    encoded: AnyArray = frozen()
    """The observation's encoding."""

    @property
    def dim(self) -> int:
        return self.trunk.dim

    def denoise(self, signal: Array, noise: Array, theta: Array) -> Array:
        return self.trunk(self.encoded, signal, noise, theta)

    def __call__(self, t: Array, theta: Array) -> Array:
        return self.path.velocity(self.denoise, t, theta)


def _time_features(signal: Array, noise: Array) -> Array:
    """The time along the path, as numbers of about unit size.

    Detail forms late, as the noise falls through decades, so most of them are of its logarithm.
    """
    log_noise = jnp.log(noise + 0.003)
    linear = [2 * signal - 1, 2 * noise - 1, log_noise / 2 + 1]
    periodic = [jnp.sin(log_noise), jnp.cos(log_noise), jnp.sin(2 * log_noise)]
    return jnp.stack(linear + periodic)


def _normalised(hidden: Array) -> Array:
    """The vector over its root mean square, with a floor that keeps this smooth near zero."""
    mean_square = jnp.mean(hidden**2, axis=-1, keepdims=True)
    return hidden * jax.lax.rsqrt(mean_square + 0.01)
