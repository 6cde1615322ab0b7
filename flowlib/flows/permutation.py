"""Reordering coordinates."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.flows.base import Flow, check_flow
from flowlib.runtime import checks


class Permutation(Flow):
    """x = z[indices].

        flows.Permutation([1, 2, 0]).forward([10, 20, 30])  # 20, 30, 10

    Args:
        indices: Each of 0 to dim − 1, once. Leave them out for a `FlowModel` to draw them.
        move_first: Whether indices that are drawn must move the first coordinate. An additive
            coupling leaves that one unchanged, so the next coupling should see another there.
    """

    indices: np.ndarray | Any
    """They are None only while a permutation waits to be drawn, and is not yet a flow."""
    move_first: bool = eqx.field(static=True)

    def __init__(self, indices: ArrayLike | None = None, *, move_first: bool = True) -> None:
        if indices is None:
            self.indices = None
            self.move_first = bool(move_first)
        else:
            self.indices = check_indices(indices)
            # The option is now unused. One value for it lets permutations share compilations.
            self.move_first = True
            checks.dimension(self.dim)

    @classmethod
    def random(cls, key: Array, dim: int, *, move_first: bool = True) -> "Permutation":
        """A random order.

        Args:
            key: A JAX random key.
            dim: The number of coordinates.
            move_first: Whether the first coordinate must move.
        """
        return cls(move_first=move_first).drawn(checks.generator(key), checks.dimension(dim))

    def drawn(self, rng: np.random.Generator, dim: int) -> "Permutation":
        """A permutation drawn uniformly from those that `move_first` allows."""
        if self.move_first and dim == 1:
            raise ValueError("With dim=1 the first coordinate cannot move. Pass move_first=False.")

        indices = rng.permutation(dim)
        while self.move_first and indices[0] == 0:
            indices = rng.permutation(dim)
        return Permutation(indices)

    @property
    def dim(self) -> int:
        if self.indices is None:
            raise ValueError(
                "This Permutation has no indices yet. Give indices, use Permutation.random, "
                "or put it in a FlowModel."
            )
        return self.indices.shape[-1]

    @property
    def matrix(self) -> Array:
        """The matrix P with x = Pz: ones at (k, indices[k])."""
        return jnp.eye(self.dim)[self.indices]

    def inverted(self) -> "Permutation":
        """The permutation that undoes this one."""
        return Permutation(np.argsort(self.indices))

    def __matmul__(self, other: "Permutation") -> "Permutation":
        """`p @ q` applies q and then p, as their matrices do."""
        checks.instance("the right operand", other, Permutation, "Use .forward for points.")
        check_flow(other, self.dim, of="the left operand")
        first = np.asarray(other.indices)
        second = np.asarray(self.indices)
        return Permutation(first[second])

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        return z[self.indices], jnp.zeros((), z.dtype)

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        z = jnp.zeros_like(x).at[self.indices].set(x, unique_indices=True)
        return z, jnp.zeros((), x.dtype)

    def check_loaded(self) -> None:
        check_indices(self.indices)


def check_indices(indices: object) -> np.ndarray:
    """The numbers 0 to n − 1, each once."""
    array = np.asarray(checks.floats("indices", indices))
    is_vector = array.ndim == 1 and array.size > 0
    if not is_vector or (np.sort(array) != np.arange(array.size)).any():
        largest = max(array.size - 1, 0)
        shown = np.array2string(np.asarray(indices), threshold=12)
        raise ValueError(
            f"indices are not a permutation: they must hold each of 0 to {largest} once; "
            f"got {shown}."
        )
    return array.astype(np.int32)
