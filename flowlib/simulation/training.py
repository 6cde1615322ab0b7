"""The losses that the training loop minimises, for one network or for a committee."""

import dataclasses
import functools
import math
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

# The batches in one validation, and the rows in each. A fixed shape needs only one compilation.
VALIDATION_SHAPE = (20, 256)
MAX_HELD_OUT = math.prod(VALIDATION_SHAPE)


class Model(NamedTuple):
    """A network and its objective. A committee's weights are stacked along a first axis."""

    encoder: Encoder
    trunk: Trunk
    path: ProbabilityPath
    """How draws are mixed with noise, and what the network is to predict from the mixture."""
    layout: Layout
    """How a row of features is divided into the arrays that the encoder takes."""

    def encode(self, features: Array) -> Array:
        """The encoding of one observation's features."""
        return self.encoder(self.layout.split(features))

    def loss(self, key: Array, draws: Array, features: Array) -> Array:
        """The path's squared error on a batch of θ, in standard coordinates, and of their x."""

        def estimate(encoded: Array, t: Array, theta: Array) -> Array:
            return self.path.estimate(functools.partial(self.trunk, encoded), t, theta)

        encoded = jax.vmap(self.encode)(features)
        return self.path.loss(estimate, key, draws, encoded)


class Fold(NamedTuple):
    """Simulations that one network is not trained on."""

    draws: np.ndarray
    """θ, in the frame's standard coordinates."""
    features: np.ndarray
    """x, standardised and flattened."""


@dataclasses.dataclass(frozen=True)
class Matching:
    """The flow or score matching loss of one network, on a random minibatch."""

    batch_size: int
    """The terms of the loss. A row gives two, since it is mixed with a noise and its negative."""

    def __call__(self, model: Model, rows: Rows, key: Array) -> Array:
        batch_key, loss_key = jax.random.split(key)
        draws, features = rows.batch(batch_key, math.ceil(self.batch_size / 2))
        return model.loss(loss_key, draws, features)


@dataclasses.dataclass(frozen=True)
class CrossMatching:
    """The mean loss of a committee. Row i is in fold i mod K, and member k never sees fold k."""

    batch_size: int
    """The terms of each member's loss, two for each row."""
    num_members: int
    """K."""

    def __call__(self, model: Model, rows: Rows, key: Array) -> Array:
        fold_key, position_key, loss_key = jax.random.split(key, 3)
        num_folds = self.num_members
        num_rows = rows.size.astype(np.int32)
        shape = (self.num_members, math.ceil(self.batch_size / 2))

        # Each row of a member's batch is from one of the other folds, at any position within it.
        member = jnp.arange(self.num_members)[:, None]
        offset = jax.random.randint(fold_key, shape, 1, num_folds)
        fold = (member + offset) % num_folds
        fold_size = -((fold - num_rows) // num_folds)  # (num_rows − fold) / K, rounded up
        position = jax.random.randint(position_key, shape, 0, fold_size)
        indices = position * num_folds + fold

        draws, features = devices.shard([array[indices] for array in rows.arrays], axis=1)
        keys = jax.random.split(loss_key, self.num_members)
        losses = jax.lax.map(lambda inputs: Model.loss(*inputs), (model, keys, draws, features))
        return losses.mean()


def validator(rng: np.random.Generator, held_out: Fold) -> Callable[[Model], float]:
    """The held-out loss. It uses the same times and noise at every call, so that calls compare."""
    repeated = np.arange(MAX_HELD_OUT) % len(held_out.draws)
    indices = rng.permutation(repeated).reshape(VALIDATION_SHAPE).astype(np.int32)
    fixed = jax.device_put((Rows.of(held_out), indices, checks.new_key(rng)))
    return lambda model: float(_held_out_loss(model, *fixed))


@compiled
def _held_out_loss(model: Model, rows: Rows, indices: Array, key: Array) -> Array:
    draws, features = rows.arrays

    def batch_loss(batch: tuple[Array, Array]) -> Array:
        batch_key, chosen = batch
        return model.loss(batch_key, draws[chosen], features[chosen])

    keys = jax.random.split(key, len(indices))
    return jax.lax.map(batch_loss, (keys, indices)).mean()
