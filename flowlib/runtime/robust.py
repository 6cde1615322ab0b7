"""A centre and a spread that heavy tails and outliers do not move."""

import numpy as np
from scipy.special import ndtri


def centre_and_spread(
    rows: np.ndarray, weights: np.ndarray | None = None, *, tail: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median, and the standard deviation of a normal with the same central range.

    The spread is zero where that range holds only one value.

    Args:
        rows: Shaped (n, ...).
        weights: One for each row, if they are not equal.
        tail: The share of the rows that is left out on each side. With 0.25 the central range is
            the interquartile range.
    """
    method = "linear" if weights is None else "inverted_cdf"  # the one that takes weights
    levels = [tail, 0.5, 1 - tail]
    low, median, high = np.quantile(rows, levels, axis=0, method=method, weights=weights)  # type: ignore[call-overload]
    return median, (high - low) / (2 * ndtri(1 - tail))
