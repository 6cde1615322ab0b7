"""Keeping batched linear algebra from deadlocking a CPU.

JAX 0.10 splits a batch of factorisations over XLA's thread pool, and waits for the parts on a
thread of that same pool. Once as many batches are under way as there are cores, no thread is left
to do the parts. So no batch is passed to LAPACK: its matrices go one at a time, and tiny ones are
written out as arithmetic, which is quicker than any call.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from flowlib.models import jaxprs
from flowlib.runtime import operations

TINY = 4  # rows of a matrix


def _one_at_a_time(equation: Any, *inputs: Array) -> list[Array]:
    # Each of these operations has a matrix among its inputs, and no input with more axes.
    batch = max((value.shape for value in inputs), key=len)[:-2]
    if math.prod(batch) < 2:
        return jaxprs.apply(equation, *inputs)
    rows = [value.reshape(math.prod(batch), *value.shape[len(batch) :]) for value in inputs]
    results = jax.lax.map(lambda row: jaxprs.apply(equation, *row), rows)
    return [value.reshape(*batch, *value.shape[1:]) for value in results]


def _is_tiny(matrix: Array) -> bool:
    return 0 < matrix.shape[-1] <= TINY and not jnp.iscomplexobj(matrix)


def _cholesky(equation: Any, matrix: Array) -> list[Array]:
    if not _is_tiny(matrix):
        return _one_at_a_time(equation, matrix)
    size, columns = matrix.shape[-1], []  # type: ignore[var-annotated]
    for index in range(size):
        rest = matrix[..., index] - sum(column * column[..., index, None] for column in columns)
        column = rest / jnp.sqrt(rest[..., index, None])
        columns.append(jnp.where(jnp.arange(size) >= index, column, 0))
    return [jnp.stack(columns, axis=-1)]


def _triangular_solve(equation: Any, matrix: Array, right: Array) -> list[Array]:
    if not _is_tiny(matrix):
        return _one_at_a_time(equation, matrix, right)
    given = equation.params
    # x A = b is Aᵀ xᵀ = bᵀ, so every case becomes a substitution from the left.
    transposed = given["transpose_a"] == given["left_side"]
    matrix = matrix.mT if transposed else matrix
    right = right if given["left_side"] else right.mT
    order = range(matrix.shape[-1])
    solved: dict[int, Array] = {}
    for row in order if given["lower"] != transposed else reversed(order):
        rest = right[..., row, :] - sum(matrix[..., row, k, None] * x for k, x in solved.items())
        solved[row] = rest if given["unit_diagonal"] else rest / matrix[..., row, row, None]
    return [jnp.stack([solved[row] for row in order], axis=-2 if given["left_side"] else -1)]


def rules() -> jaxprs.Rules:
    """What to run in the place of each factorisation. An accelerator needs nothing."""
    if jax.default_backend() != "cpu":
        return {}
    return {
        **dict.fromkeys(operations.FACTORISATIONS, _one_at_a_time),
        "cholesky": _cholesky,
        "triangular_solve": _triangular_solve,
    }
