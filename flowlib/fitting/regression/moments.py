"""Weighted and robust moments of rows."""

import numpy as np

from flowlib.runtime import robust

TINY = 1e-200  # stands in for a variance of zero
FLAT = 1e-3  # for a normal, the variances of a coordinate and of its gradient multiply to 1
WILD = 4  # robust standard deviations


def centre_and_spread(
    x: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median, and a standard deviation that heavy tails cannot inflate."""
    middle, spread = robust.centre_and_spread(x, weights, tail=0.1)
    spread = np.where(spread > 0, spread, x.std(0))
    return middle, np.where(spread > 0, spread, np.maximum(1e-6 * np.abs(middle), 1e-6))


def covariance(x: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of rows whose weights sum to 1."""
    mean = weights @ x
    scaled = (x - mean) * np.sqrt(weights)[:, None]
    return mean, scaled.T @ scaled


def cholesky(matrix: np.ndarray) -> np.ndarray:
    """A Cholesky factor, with just enough on the diagonal for one to exist."""
    scale = np.sqrt(np.maximum(np.diag(matrix), TINY))
    unit = matrix / scale / scale[:, None]
    for ridge in 1e-13, 1e-9, 1e-5, 1e-1:
        try:
            return scale[:, None] * np.linalg.cholesky(unit + ridge * np.eye(len(unit)))
        except np.linalg.LinAlgError:
            continue
    return np.diag(scale)


def tamed(x: np.ndarray) -> np.ndarray:
    """Rows shrunk toward the median wherever one is a wild outlier, keeping its direction."""
    centre, spread = centre_and_spread(x)
    worst = np.abs((x - centre) / spread).max(1, keepdims=True)
    return centre + (x - centre) / np.maximum(worst / WILD, 1)


def score_covariance(
    x: np.ndarray, gradient: np.ndarray, weights: np.ndarray, *, flat: float = FLAT
) -> np.ndarray:
    """The geometric mean of Cov(x) and Cov(∇ log p)⁻¹.

    It minimises the Fisher divergence among Gaussians, and for a Gaussian target it is exact
    from any dim + 1 points, however they are spread (Seyboldt et al. 2026, the metric
    of nutpie). With too few points it keeps to the diagonal.
    """
    spread, force = covariance(x, weights)[1], covariance(gradient, weights)[1]
    variance = np.maximum(np.diag(spread), TINY)
    # Where gradient variance times variance is under `flat`, the spread alone decides.
    floor = flat / variance
    if len(x) < 2 * x.shape[1]:
        return np.diag(np.sqrt(variance / np.maximum(np.diag(force), floor)))
    factor = cholesky(spread)
    values, vectors = np.linalg.eigh(factor.T @ force @ factor)
    root = factor @ vectors * np.where(values > flat, values, 1) ** -0.25
    return root @ root.T
