"""A covariance that is estimated from draws and their gradients together."""

import numpy as np

from flowlib.fitting.regression.moments import TINY, cholesky, covariance

# For a normal, the variances of a coordinate and of its gradient multiply to 1. Where the product
# is under this, the density is nearly flat, as a uniform is, and its gradient tells no scale.
FLAT = 1e-3


def score_covariance(
    x: np.ndarray, gradient: np.ndarray, weights: np.ndarray, *, flat: float = FLAT
) -> np.ndarray:
    """The geometric mean of Cov(x) and Cov(∇ log p)⁻¹.

    It minimises the Fisher divergence among Gaussians, and for a Gaussian target it is exact
    from any dim + 1 points, however they are spread (Seyboldt et al. 2026, the metric
    of nutpie). With fewer than 2 dim points, only the diagonal is estimated.

    Args:
        x: The draws.
        gradient: ∇ log p at each draw.
        weights: One for each draw. They sum to 1.
        flat: In a direction where the variances of x and of the gradient multiply to less than
            this, the variance of x alone decides.
    """
    num_draws, dim = x.shape
    _, x_covariance = covariance(x, weights)
    _, gradient_covariance = covariance(gradient, weights)

    if num_draws < 2 * dim:
        variance = np.maximum(np.diag(x_covariance), TINY)
        gradient_variance = np.maximum(np.diag(gradient_covariance), flat / variance)
        return np.diag(np.sqrt(variance / gradient_variance))

    # With Cov(x) = L Lᵀ and Cov(∇ log p) = G, the geometric mean is L (Lᵀ G L)^(−1/2) Lᵀ.
    factor = cholesky(x_covariance)
    eigenvalues, eigenvectors = np.linalg.eigh(factor.T @ gradient_covariance @ factor)
    eigenvalues = np.where(eigenvalues > flat, eigenvalues, 1)
    root = (factor @ eigenvectors) * eigenvalues**-0.25
    return root @ root.T
