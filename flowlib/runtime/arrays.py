"""Writing a formula once, for both NumPy and JAX."""

from types import ModuleType
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

AnyArray: TypeAlias = jax.Array | np.ndarray
"""An array of either library. A fitted flow holds NumPy's, which become JAX's in compiled code."""

Tree = TypeVar("Tree")
"""A pytree of arrays, in a function that returns one of the same structure."""


def namespace(*trees: object) -> ModuleType:
    """`jax.numpy` if there is a JAX array among these pytrees, and otherwise NumPy.

    NumPy keeps float64 whatever JAX's precision is, and compiles nothing.
    """
    has_jax_array = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees))
    return jnp if has_jax_array else np


def times(matrix: AnyArray, vectors: AnyArray) -> jax.Array:
    """The matrix times each vector along a last axis, in full precision on any device."""
    if (library := namespace(matrix, vectors)) is np:
        return library.matmul(vectors, matrix.T)
    return jnp.dot(vectors, matrix.T, precision="highest")


def select(condition: jax.Array | bool, if_true: Tree, if_false: Tree) -> Tree:
    """`jnp.where` for two pytrees of the same structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def with_new_views(tree: Tree) -> Tree:
    """The pytree with each NumPy array as a new view of the same memory.

    While a trace holds a NumPy array, JAX reuses that conversion of it, whatever the precision. So
    if a caller's float32 `jit` captured a flow's or a target's own arrays, a sampler would later
    get them in float32. JAX goes by an array's identity, so the trace is given views instead.
    """
    return jax.tree.map(lambda leaf: leaf.view() if type(leaf) is np.ndarray else leaf, tree)
