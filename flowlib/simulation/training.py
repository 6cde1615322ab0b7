"""What the training loop needs of one conditional network, or of a committee of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.fitting.batches import Rows
from flowlib.fitting.paths import ProbabilityPath
from flowlib.runtime import checks, devices
from flowlib.runtime.compiling import compiled
from flowlib.simulation.context import Layout
from flowlib.simulation.network import Encoder, Trunk

VALIDATION_SHAPE = (20, 256)  # batches and rows in one check
MOST_HELD_OUT = VALIDATION_SHAPE[0] * VALIDATION_SHAPE[1]


class Model(NamedTuple):
    """A network and its objective. A committee's weights are stacked along a first axis."""

    encoder: Encoder
    trunk: Trunk
    path: ProbabilityPath
    layout: Layout

    def loss(self, key: Array, draws: Array, features: Array) -> Array:
        def estimate(encoded: Array, t: Array, theta: Array) -> Array:
            return self.path.estimate(functools.partial(self.trunk, encoded), t, theta)

        encoded = jax.vmap(lambda row: self.encoder(self.layout.split(row)))(features)
        return self.path.loss(estimate, key, draws, encoded)


@dataclasses.dataclass(frozen=True)
class Matching:
    """The loss of one network on a batch. Each row meets two noises, so it counts twice."""

    batch_size: int

    def __call__(self, model: Model, rows: Rows, key: Array) -> Array:
        first, second = jax.random.split(key)
        return model.loss(second, *rows.batch(first, -(-self.batch_size // 2)))


@dataclasses.dataclass(frozen=True)
class CrossMatching:
    """The loss of a committee, whose member k never sees the rows i with i % members == k."""

    batch_size: int
    members: int

    def __call__(self, model: Model, rows: Rows, key: Array) -> Array:
        first, second, third = jax.random.split(key, 3)
        shape, size = (self.members, -(-self.batch_size // 2)), rows.size.astype(np.int32)
        member = jnp.arange(self.members)[:, None]
        fold = (member + jax.random.randint(first, shape, 1, self.members)) % self.members
        place = jax.random.randint(second, shape, 0, -((fold - size) // self.members))
        batches = [array[place * self.members + fold] for array in rows.arrays]
        each = model, jax.random.split(third, self.members), *devices.shard(batches, axis=1)
        return jax.lax.map(lambda own: Model.loss(*own), each).mean()


def validator(
    rng: np.random.Generator, draws: np.ndarray, features: np.ndarray
) -> Callable[[Model], float]:
    """The held-out loss, with the same times and noise at every check so that checks compare."""
    cycled = np.arange(MOST_HELD_OUT) % len(draws)
    indices = rng.permutation(cycled).reshape(VALIDATION_SHAPE).astype(np.int32)
    fixed = jax.device_put((Rows.of((draws, features)), indices, checks.new_key(rng)))
    return lambda model: float(_held_out_loss(model, *fixed))


@compiled
def _held_out_loss(model: Model, rows: Rows, indices: Array, key: Array) -> Array:
    def loss(batch: tuple[Array, Array]) -> Array:
        return model.loss(batch[0], *(array[batch[1]] for array in rows.arrays))

    return jax.lax.map(loss, (jax.random.split(key, len(indices)), indices)).mean()
