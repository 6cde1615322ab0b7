"""Splitting a batch over several devices or hosts, with JAX's own sharding.

With one device, every function here leaves its argument as it is.
"""

import math

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from flowlib.runtime.arrays import Tree


def is_one_cpu() -> bool:
    """Whether JAX has a single CPU device, whose cores are best filled by threads."""
    return jax.device_count() == 1 and jax.default_backend() == "cpu"


def shard(tree: Tree, axis: int = 0) -> Tree:
    """Inside `jit`, split an axis of every array over as many devices as divide its length."""
    if jax.device_count() == 1:
        return tree
    along_axis = PartitionSpec(*[None] * axis, "batch")

    def place(array: Array) -> Array:
        sharding = NamedSharding(mesh_for(array.shape[axis]), along_axis)
        return jax.lax.with_sharding_constraint(array, sharding)

    return jax.tree.map(place, tree)


def gather(tree: Tree) -> Tree:
    """Inside `jit`, give every device and process the whole of every array."""
    if jax.device_count() == 1:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh_for(1), PartitionSpec()))


def mesh_for(batch_size: int) -> Mesh:
    """The devices as a grid. Its axis "batch" divides the batch, and the other repeats the work."""
    num_shards = math.gcd(batch_size, jax.device_count())
    return Mesh(np.array(jax.devices()).reshape(num_shards, -1), ("batch", "copies"))
