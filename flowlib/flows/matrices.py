"""The inverse and the determinant of a flow's Jacobian, in a form that is safe under `vmap`.

A batch of factorisations can deadlock a CPU: see `runtime.batching.vmap`. So there the matrices go
to LAPACK one at a time, while the rest of the flow stays vectorised. JAX cannot differentiate such
a call in reverse mode, so the derivatives are written out.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def solve(matrix: Array, vector: Array) -> Array:
    """matrix⁻¹ vector. In two dimensions a formula is far quicker than a call to LAPACK."""
    if matrix.shape != (2, 2):
        return _inverse(matrix) @ vector
    (a, b), (c, d) = matrix
    adjugate_times_vector = jnp.stack(
        [d * vector[0] - b * vector[1], a * vector[1] - c * vector[0]]
    )
    return adjugate_times_vector / (a * d - b * c)


def log_det(matrix: Array) -> Array:
    """The logarithm of the determinant, which is NaN if the determinant is negative."""
    if matrix.shape == (1, 1):
        return jnp.log(matrix[0, 0])
    if matrix.shape == (2, 2):
        return jnp.log(matrix[0, 0] * matrix[1, 1] - matrix[0, 1] * matrix[1, 0])
    return _log_det(matrix)


@jax.custom_jvp
def _inverse(matrix: Array) -> Array:
    return _one_at_a_time(jnp.linalg.inv)(matrix)


@_inverse.defjvp
def _derivative_of_inverse(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """d A⁻¹ = −A⁻¹ (dA) A⁻¹."""
    inverse = _inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse


@jax.custom_jvp
def _log_det(matrix: Array) -> Array:
    sign, log_size = _one_at_a_time(jnp.linalg.slogdet)(matrix)
    return jnp.where(sign > 0, log_size, jnp.nan)


@_log_det.defjvp
def _derivative_of_log_det(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Jacobi's formula: d log det A = trace(A⁻¹ dA)."""
    return _log_det(*primals), jnp.sum(_inverse(*primals).T * tangents[0])


def _one_at_a_time(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    if jax.default_backend() != "cpu":
        return function
    return jax.custom_batching.sequential_vmap(function)
