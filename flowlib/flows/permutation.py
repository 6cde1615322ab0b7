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
    """y = x[indices].

    `Permutation()` leaves the order for a `FlowModel` to draw. `move_first=False` then lets the
    first coordinate stay where it is.

        flows.Permutation([1, 2, 0]).forward([10, 20, 30])  # 20, 30, 10
    """

    indices: Any
    move_first: bool = eqx.field(static=True)

    def __init__(self, indices: ArrayLike | None = None, *, move_first: bool = True) -> None:
        self.indices = None if indices is None else check_indices(indices)
        self.move_first = bool(move_first) or indices is not None
        if indices is not None:
            checks.dimension(self.dim)

    @classmethod
    def random(cls, key: Array, dim: int, *, move_first: bool = True) -> "Permutation":
        """A random order. Unless told otherwise it moves the first coordinate.

        An additive coupling leaves its first coordinate unchanged, so the next one must see
        another in that place.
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
        """The matrix P with y = Px: ones at (k, indices[k])."""
        return jnp.eye(self.dim)[self.indices]

    def inverted(self) -> "Permutation":
        """The permutation that undoes this one."""
        return Permutation(np.argsort(self.indices))

    def __matmul__(self, other: "Permutation") -> "Permutation":
        """`p @ q` applies q and then p, as their matrices do."""
        checks.instance("the right operand", other, Permutation, "Use .forward for points.")
        check_flow(other, self.dim, of="the left operand")
        return Permutation(np.asarray(other.indices)[np.asarray(self.indices)])

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        return z[self.indices], jnp.zeros((), z.dtype)

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        return jnp.zeros_like(x).at[self.indices].set(x, unique_indices=True), jnp.zeros(
            (), x.dtype
        )

    def check_loaded(self) -> None:
        check_indices(self.indices)


def check_indices(indices: ArrayLike) -> np.ndarray:
    """The numbers 0 to n − 1, each once."""
    array = np.asarray(checks.floats("indices", indices))
    if array.ndim != 1 or not array.size or (np.sort(array) != np.arange(array.size)).any():
        raise ValueError(
            f"indices are not a permutation: they must hold each of 0 to {max(array.size - 1, 0)} "
            f"once; got {np.array2string(np.asarray(indices), threshold=12)}."
        )
    return array.astype(np.int32)
