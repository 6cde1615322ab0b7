"""Weighted and robust moments of the rows of a matrix shaped (n, dim)."""

import numpy as np

from flowlib.runtime import robust

TINY = 1e-200  # stands in for a variance of zero
OUTLIER_DISTANCE = 4  # robust standard deviations from the median


def centre_and_spread(
    x: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median, and a positive standard deviation that heavy tails cannot inflate."""
    # With weights each quantile is one of the values. Between two infinite ones it would be NaN.
    weights = np.ones(len(x)) if weights is None else weights
    median, spread = robust.centre_and_spread(x, weights, tail=0.1)
    spread = np.where(spread > 0, spread, x.std(0))  # for a column that is mostly one value
    spread_if_constant = np.maximum(1e-6 * np.abs(median), 1e-6)
    return median, np.where(spread > 0, spread, spread_if_constant)


def covariance(x: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of rows whose weights sum to 1."""
    mean = weights @ x
    scaled = (x - mean) * np.sqrt(weights)[:, None]
    return mean, scaled.T @ scaled


def cholesky(matrix: np.ndarray) -> np.ndarray:
    """A covariance's Cholesky factor, with just enough added to the diagonal for one to exist."""
    # The jitter is added to the correlation matrix, so that the units of a column do not matter.
    scale = np.sqrt(np.maximum(np.diag(matrix), TINY))
    correlation = matrix / scale / scale[:, None]
    for jitter in 1e-13, 1e-9, 1e-5, 1e-1:
        try:
            factor = np.linalg.cholesky(correlation + jitter * np.eye(len(matrix)))
        except np.linalg.LinAlgError:
            continue
        return scale[:, None] * factor
    return np.diag(scale)


def winsorised(x: np.ndarray) -> np.ndarray:
    """The rows, with each outlier moved straight toward the median until it no longer is one.

    This is winsorising, but of whole rows, so that an outlier keeps its direction.
    """
    centre, spread = centre_and_spread(x)
    distance = np.abs((x - centre) / spread).max(1, keepdims=True)
    shrinkage = np.maximum(distance / OUTLIER_DISTANCE, 1)
    return centre + (x - centre) / shrinkage
