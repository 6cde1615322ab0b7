"""Writing a formula once, for both NumPy and JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def namespace(*trees: Any) -> Any:
    """NumPy if there is no JAX array among these, which keeps float64 and compiles nothing."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def times(matrix: Any, vectors: Any) -> Any:
    """The matrix times each vector along a last axis, in full precision on any device."""
    if namespace(matrix, vectors) is np:
        return vectors @ matrix.T
    return jnp.dot(vectors, matrix.T, precision="highest")
