"""Telling the modes of one quantity apart, from its draws."""

import numpy as np
from numpy.typing import ArrayLike

from flowlib import checks

DEPTH = 16.0  # a valley is this many times less dense than the densest spot on each side


def valleys(draws: ArrayLike) -> np.ndarray:
    """The values that separate the modes of one quantity, in rising order.

    Density is read from the spacing of the sorted draws, so modes of any width are told apart.
    """
    values = np.unique(checks.finite("draws", draws))
    return np.array(_cuts(values, max(10, len(values) // 150)))


def mode_weights(draws: ArrayLike, cuts: ArrayLike) -> np.ndarray:
    """The share of the draws below, between and above the cuts."""
    regions = np.searchsorted(np.asarray(cuts), np.ravel(draws))
    return np.bincount(regions, minlength=np.size(cuts) + 1) / regions.size


def _cuts(values: np.ndarray, window: int) -> list[float]:
    if len(values) < 3 * window:
        return []
    spans = values[window:] - values[:-window]
    left, right = np.minimum.accumulate(spans), np.minimum.accumulate(spans[::-1])[::-1]
    depths = spans / np.maximum(left, right)
    start = int(depths.argmax())
    if depths[start] < DEPTH:
        return []
    gap = start + int(np.diff(values[start : start + window + 1]).argmax()) + 1
    cut = float(values[gap - 1 : gap + 1].mean())
    return [*_cuts(values[:gap], window), cut, *_cuts(values[gap:], window)]
