"""Rank-normalised R-hat and effective sample sizes (Vehtari et al. 2021, arXiv:1903.08008).

They agree with ArviZ's, which a test holds them to. Importing ArviZ takes as long as a small
run, so they are put together here from NumPyro's estimators.
"""

from typing import NamedTuple

import numpy as np
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri

from flowlib import compute


class Convergence(NamedTuple):
    """One number for each entry of a site. All three are NaN for a constant entry."""

    r_hat: np.ndarray
    ess_bulk: np.ndarray
    ess_tail: np.ndarray


def convergence(draws: np.ndarray) -> Convergence:
    """Diagnostics of draws shaped (chain, draw, ...)."""
    columns = draws.reshape(*draws.shape[:2], -1).astype(float)
    out = np.full((3, columns.shape[2]), np.nan)
    with np.errstate(invalid="ignore"):
        varying = np.flatnonzero(np.ptp(columns, (0, 1)) > 1e-13 * np.abs(columns).max((0, 1)))
    if draws.shape[1] >= 8 and len(varying):
        width = max(1, 500_000 // (draws.shape[0] * draws.shape[1]))
        groups = [varying[start : start + width] for start in range(0, len(varying), width)]
        found = compute.parallel(lambda group: _diagnose(columns[..., group]), groups)
        out[:, varying] = np.concatenate(found, axis=1)
    return Convergence(*out.reshape(3, *draws.shape[2:]))


def mean_ess(draws: np.ndarray) -> np.ndarray:
    """The effective sample size for the mean of draws shaped (chain, draw, ...)."""
    size = draws.shape[0] * draws.shape[1]
    with np.errstate(all="ignore"):
        ess = effective_sample_size(draws.astype(float))
    # Antithetic chains can drive the estimate past any bound, or below zero.
    return np.where(ess > 0, np.minimum(ess, size * np.log10(size)), size * np.log10(size))


def _diagnose(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[1] // 2
    split = np.concatenate([draws[:, :half], draws[:, -half:]])
    low, middle, high = np.quantile(split, [0.05, 0.5, 0.95], axis=(0, 1))
    bulk, folded = _normal_scores(split), _normal_scores(np.abs(split - middle))
    with np.errstate(all="ignore"):
        r_hat = np.fmax(gelman_rubin(bulk), gelman_rubin(folded))
    return np.stack(
        [r_hat, mean_ess(bulk), np.minimum(mean_ess(split <= low), mean_ess(split <= high))]
    )


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    """The normal quantile of each value's rank within its column. Ties share their mean rank."""
    size = draws.shape[0] * draws.shape[1]
    scores = np.empty((draws.shape[2], size))
    for row, column in zip(scores, draws.reshape(size, -1).T, strict=True):
        _, where, counts = np.unique(column, return_inverse=True, return_counts=True)
        row[:] = ndtri((np.cumsum(counts) - (counts - 1) / 2 - 0.375) / (size + 0.25))[where]
    return scores.T.reshape(draws.shape)
