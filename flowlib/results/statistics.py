"""Rank-normalised R-hat and effective sample sizes (Vehtari et al. 2021, arXiv:1903.08008).

They agree with ArviZ's, which a test holds them to. They are put together here from NumPyro's
estimators, since importing ArviZ takes as long as a small run, and BlackJAX's compile anew for
every shape of draws.
"""

from typing import NamedTuple

import numpy as np
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri

from flowlib.runtime import threads

LEAST_DRAWS = 8  # in a chain, for any diagnostic
# An entry that varies by less than this share of itself is constant: in float64, and in float32.
ROUNDING, NARROW_ROUNDING = 1e-13, 5e-7
CANCELLED, CANCELLED_BITS = 1e-5, 12  # see `is_constant`
QUANTILES = (0.05, 0.5, 0.95)
NUMBERS_AT_ONCE = 250_000


class Convergence(NamedTuple):
    """One number for each entry of a site. All three are NaN for a constant entry."""

    r_hat: np.ndarray
    ess_bulk: np.ndarray
    ess_tail: np.ndarray


def is_constant(draws: np.ndarray) -> np.ndarray:
    """Which entries of draws shaped (draw, ...) differ by no more than rounding errors.

    The diagonal of L Lᵀ is such an entry, and so is a sum that is constrained to zero. That sum is
    told from a quantity in tiny units by its digits. What is left when numbers cancel has only a
    few significant bits, where a real quantity has all of them.
    """
    low, high, some = draws.min(0).astype(float), draws.max(0).astype(float), draws[:64]
    with np.errstate(all="ignore"):
        size = np.maximum(np.abs(low), np.abs(high))
        is_narrow = (some == some.astype(np.float32)).all(0) & (high - low < 1)
        is_level = high - low <= np.where(is_narrow, NARROW_ROUNDING, ROUNDING) * size
        digits = np.frexp(some.astype(float))[0] * 2**CANCELLED_BITS
        has_few_bits = (digits == digits.round()) & (digits != 0)
        is_cancelled = (size < CANCELLED) & (2 * has_few_bits.sum(0) > (digits != 0).sum(0))
    return (low == high) | ((is_level | is_cancelled) & np.isfinite(size))


def constant_value(draws: np.ndarray) -> float:
    """The value of one entry that `is_constant`, without its rounding errors."""
    low, high = float(draws.min()), float(draws.max())
    if low == high:
        return low
    if high - low > NARROW_ROUNDING * max(abs(low), abs(high)):
        return 0.0
    return round((low + high) / 2, -int(np.ceil(np.log10(2 * (high - low)))))


def convergence(draws: np.ndarray) -> Convergence:
    """Diagnostics of draws shaped (chain, draw, ...). They use ranks, so draws may be infinite."""
    columns = draws.reshape(*draws.shape[:2], -1)
    out = np.full((3, columns.shape[2]), np.nan)
    is_nan = np.isnan(columns.min((0, 1)))
    varying = np.flatnonzero(~is_constant(columns.reshape(-1, columns.shape[2])) & ~is_nan)
    if draws.shape[1] >= LEAST_DRAWS and len(varying):
        width = max(1, NUMBERS_AT_ONCE // (draws.shape[0] * draws.shape[1]))
        groups = [varying[start : start + width] for start in range(0, len(varying), width)]
        found = threads.parallel(lambda group: _diagnose(columns[..., group]), groups)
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
    split = np.concatenate([draws[:, :half], draws[:, -half:]]).astype(float)
    rows = np.ascontiguousarray(split.reshape(-1, split.shape[2]).T)
    bulk, ordered = _normal_scores(rows)
    low, middle, high = (ordered[:, int(level * rows.shape[1]), None] for level in QUANTILES)

    def chains(values: np.ndarray) -> np.ndarray:
        return np.moveaxis(values.reshape(len(rows), *split.shape[:2]), 0, -1)

    with np.errstate(all="ignore"):
        folded, _ = _normal_scores(np.nan_to_num(np.abs(rows - middle)))
        r_hat = np.fmax(gelman_rubin(chains(bulk)), gelman_rubin(chains(folded)))
    tail = np.minimum(mean_ess(chains(rows <= low)), mean_ess(chains(rows <= high)))
    return np.stack([r_hat, mean_ess(chains(bulk)), tail])


def _normal_scores(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normal quantile of each value's rank in its row, and the sorted rows.

    Ties share their mean rank.
    """
    size, order = rows.shape[1], np.argsort(rows, axis=1)
    ordered = np.take_along_axis(rows, order, axis=1)
    begins = np.ones(rows.shape, bool)
    begins[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    firsts = np.flatnonzero(begins)
    lengths = np.diff(firsts, append=rows.size)
    by_twice_the_rank = ndtri((np.arange(2 * size) / 2 + 1 - 3 / 8) / (size + 1 / 4))
    of_ties = by_twice_the_rank[2 * (firsts % size) + lengths - 1]
    scores = np.empty(rows.shape)
    np.put_along_axis(scores, order, np.repeat(of_ties, lengths).reshape(rows.shape), axis=1)
    return scores, ordered
