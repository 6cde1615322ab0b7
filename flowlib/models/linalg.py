"""Keeping batched linear algebra from deadlocking a CPU.

JAX 0.10 splits a batch of factorisations over XLA's thread pool, and waits for the parts on a
thread of that same pool. Once as many batches are under way as there are cores, no thread is left
to do the parts. So no batch is passed to LAPACK: its matrices go one at a time, and tiny ones are
written out as arithmetic, which is quicker than any call.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from flowlib.models import jaxprs
from flowlib.runtime import operations

TINY = 4  # the most rows of a matrix that is written out as arithmetic


def rules() -> jaxprs.Rules:
    """What to run in the place of each factorisation. An accelerator needs nothing."""
    if jax.default_backend() != "cpu":
        return {}
    return {
        **dict.fromkeys(operations.FACTORISATIONS, _one_at_a_time),
        "cholesky": _cholesky,
        "triangular_solve": _triangular_solve,
    }


def _one_at_a_time(equation: JaxprEqn, *inputs: Array) -> list[Array]:
    # Each of these operations has a matrix among its inputs, and no input with more axes.
    matrix_shape = max((value.shape for value in inputs), key=len)
    batch_shape = matrix_shape[:-2]
    batch_size = math.prod(batch_shape)
    if batch_size < 2:
        return jaxprs.apply(equation, *inputs)

    flattened = [value.reshape(batch_size, *value.shape[len(batch_shape) :]) for value in inputs]
    results = jax.lax.map(lambda operands: jaxprs.apply(equation, *operands), flattened)
    return [value.reshape(*batch_shape, *value.shape[1:]) for value in results]


def _is_tiny(matrix: Array) -> bool:
    return 0 < matrix.shape[-1] <= TINY and not jnp.iscomplexobj(matrix)


def _cholesky(equation: JaxprEqn, matrix: Array) -> list[Array]:
    """The lower factor L of A = L Lᵀ, a column at a time."""
    if not _is_tiny(matrix):
        return _one_at_a_time(equation, matrix)

    size = matrix.shape[-1]
    columns: list[Array] = []
    for j in range(size):
        # Column j of A, less what the earlier columns of L account for, is Lⱼⱼ times column j of L.
        residual = matrix[..., j] - sum(column * column[..., j, None] for column in columns)
        column = residual / jnp.sqrt(residual[..., j, None])
        columns.append(jnp.where(jnp.arange(size) >= j, column, 0))
    return [jnp.stack(columns, axis=-1)]


def _triangular_solve(equation: JaxprEqn, matrix: Array, right: Array) -> list[Array]:
    """The solution x of A x = b or of x A = b, by substitution. A may also be transposed."""
    if not _is_tiny(matrix):
        return _one_at_a_time(equation, matrix, right)

    # x A = b is Aᵀ xᵀ = bᵀ, so every case becomes one with the matrix on the left.
    params = equation.params
    is_on_left = params["left_side"]
    is_transposed = params["transpose_a"] == is_on_left
    if is_transposed:
        matrix = matrix.mT
    if not is_on_left:
        right = right.mT

    rows = range(matrix.shape[-1])
    is_lower = params["lower"] != is_transposed
    solved: dict[int, Array] = {}
    for i in rows if is_lower else reversed(rows):
        residual = right[..., i, :] - sum(matrix[..., i, j, None] * x for j, x in solved.items())
        solved[i] = residual if params["unit_diagonal"] else residual / matrix[..., i, i, None]
    return [jnp.stack([solved[i] for i in rows], axis=-2 if is_on_left else -1)]
