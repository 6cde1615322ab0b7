"""Rank-normalised R-hat and effective sample sizes (Vehtari et al. 2021, arXiv:1903.08008).

They agree with ArviZ's, which a test holds them to. They are put together here from NumPyro's
estimators, since importing ArviZ takes as long as a small run, and BlackJAX's compile anew for
every shape of draws.
"""

import math
from typing import NamedTuple

import numpy as np
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri

from flowlib.runtime import threads

LEAST_DRAWS = 8  # in a chain, for any diagnostic
TAIL_QUANTILES = (0.05, 0.95)  # the tail ESS is the lesser of the ESS for these two
NUMBERS_AT_ONCE = 250_000  # that one thread ranks, which bounds the memory used

# An entry is constant if its range is at most this share of its magnitude.
FLOAT64_ROUNDING = 1e-13
FLOAT32_ROUNDING = 5e-7
# An entry is a zero with rounding errors if it is this small, and mostly has this few bits.
CANCELLED_MAGNITUDE = 1e-5
CANCELLED_BITS = 12
DRAWS_FOR_BITS = 64  # the first draws, whose binary digits are inspected


class Convergence(NamedTuple):
    """One number for each entry of a site. All three are NaN for a constant entry."""

    r_hat: np.ndarray
    """Split R-hat: the larger of that of the ranks and that of the distances from the median."""
    ess_bulk: np.ndarray
    """The effective sample size of the rank-normalised draws."""
    ess_tail: np.ndarray
    """The lesser of the effective sample sizes for the 5% and the 95% quantile."""


def is_constant(draws: np.ndarray) -> np.ndarray:
    """Which entries of draws shaped (draw, ...) differ by no more than rounding errors.

    The diagonal of a correlation matrix L Lᵀ is such an entry, and so is a sum that is constrained
    to zero. R-hat of their rounding errors would raise false alarms.
    """
    low = draws.min(0).astype(float)
    high = draws.max(0).astype(float)
    first_draws = draws[:DRAWS_FOR_BITS]

    with np.errstate(all="ignore"):
        magnitude = np.maximum(np.abs(low), np.abs(high))
        # Whole numbers fit in float32 too, but they are exact, and differ by at least 1.
        fits_float32 = (first_draws == first_draws.astype(np.float32)).all(0)
        is_float32 = fits_float32 & (high - low < 1)
        tolerance = np.where(is_float32, FLOAT32_ROUNDING, FLOAT64_ROUNDING)
        is_within_rounding = high - low <= tolerance * magnitude
        is_cancelled = (magnitude < CANCELLED_MAGNITUDE) & _has_few_bits(first_draws)

    return (low == high) | ((is_within_rounding | is_cancelled) & np.isfinite(magnitude))


def _has_few_bits(draws: np.ndarray) -> np.ndarray:
    """For each entry, whether most of its nonzero draws have only a few significant bits.

    This tells a sum that should be zero from a quantity in tiny units. What is left when numbers
    cancel has only a few significant bits, where a real quantity has all of them.
    """
    mantissas, _ = np.frexp(draws.astype(float))
    shifted = mantissas * 2**CANCELLED_BITS
    is_nonzero = shifted != 0
    is_short = (shifted == shifted.round()) & is_nonzero
    return 2 * is_short.sum(0) > is_nonzero.sum(0)


def constant_value(draws: np.ndarray) -> float:
    """The value of one entry that `is_constant`, without its rounding errors."""
    low, high = float(draws.min()), float(draws.max())
    if low == high:
        return low

    is_cancelled = high - low > FLOAT32_ROUNDING * max(abs(low), abs(high))
    if is_cancelled:
        return 0.0

    exact_places = -int(np.ceil(np.log10(2 * (high - low))))
    return round((low + high) / 2, exact_places)


def thinned(rows: np.ndarray, most: int) -> np.ndarray:
    """At most so many of the rows, evenly spaced."""
    stride = max(1, math.ceil(len(rows) / most))
    return rows[::stride]


def convergence(draws: np.ndarray) -> Convergence:
    """Diagnostics of draws shaped (chain, draw, ...). They use ranks, so draws may be infinite."""
    num_chains, num_draws, *site_shape = draws.shape
    columns = draws.reshape(num_chains, num_draws, -1)
    num_entries = columns.shape[2]

    has_nan = np.isnan(columns.min((0, 1)))
    is_varying = ~is_constant(columns.reshape(-1, num_entries))
    checked = np.flatnonzero(is_varying & ~has_nan)

    values = np.full((len(Convergence._fields), num_entries), np.nan)
    if num_draws >= LEAST_DRAWS and len(checked):
        size = max(1, NUMBERS_AT_ONCE // (num_chains * num_draws))
        batches = [checked[start : start + size] for start in range(0, len(checked), size)]
        by_batch = threads.parallel(lambda batch: _diagnose(columns[..., batch]), batches)
        values[:, checked] = np.concatenate(by_batch, axis=1)
    return Convergence(*values.reshape(len(values), *site_shape))


def mean_ess(draws: np.ndarray) -> np.ndarray:
    """The effective sample size for the mean of draws shaped (chain, draw, ...)."""
    with np.errstate(all="ignore"):
        ess = effective_sample_size(draws.astype(float))

    # Antithetic chains can drive the estimate past any bound, or below zero. Stan has this cap too.
    total = draws.shape[0] * draws.shape[1]
    cap = total * np.log10(total)
    return np.where(ess > 0, np.minimum(ess, cap), cap)


def _diagnose(draws: np.ndarray) -> np.ndarray:
    """The three rows of a `Convergence`, for draws shaped (chain, draw, entry)."""
    # Each chain is split in two, so that a trend within it shows as a disagreement.
    half = draws.shape[1] // 2
    split = np.concatenate([draws[:, :half], draws[:, -half:]]).astype(float)
    num_chains, num_draws, num_entries = split.shape

    # One contiguous row for each entry, which is the quickest to sort.
    rows = np.ascontiguousarray(split.reshape(-1, num_entries).T)
    scores, ordered = _normal_scores(rows)

    def quantile(level: float) -> np.ndarray:
        return ordered[:, int(level * rows.shape[1]), None]

    def as_chains(values: np.ndarray) -> np.ndarray:
        return np.moveaxis(values.reshape(num_entries, num_chains, num_draws), 0, -1)

    # The distances from the median show chains that agree in location but differ in scale.
    with np.errstate(all="ignore"):
        distances = np.nan_to_num(np.abs(rows - quantile(0.5)))
        distance_scores, _ = _normal_scores(distances)
        r_hat = np.fmax(gelman_rubin(as_chains(scores)), gelman_rubin(as_chains(distance_scores)))

    ess_bulk = mean_ess(as_chains(scores))
    lower, upper = (mean_ess(as_chains(rows <= quantile(level))) for level in TAIL_QUANTILES)
    return np.stack([r_hat, ess_bulk, np.minimum(lower, upper)])


def _normal_scores(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normal quantile of each value's rank in its row, and the sorted rows.

    Ties share their mean rank.
    """
    size = rows.shape[1]
    order = np.argsort(rows, axis=1)
    ordered = np.take_along_axis(rows, order, axis=1)

    # Find the runs of equal values. Each row starts a new one.
    starts_run = np.ones(rows.shape, bool)
    starts_run[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    run_starts = np.flatnonzero(starts_run)
    run_lengths = np.diff(run_starts, append=rows.size)

    # A mean rank is a multiple of ½, so one table of quantiles serves every row. The offsets of ⅜
    # and ¼ are Blom's.
    ranks = np.arange(2 * size) / 2 + 1
    table = ndtri((ranks - 3 / 8) / (size + 1 / 4))
    run_scores = table[2 * (run_starts % size) + run_lengths - 1]

    ordered_scores = np.repeat(run_scores, run_lengths).reshape(rows.shape)
    scores = np.empty(rows.shape)
    np.put_along_axis(scores, order, ordered_scores, axis=1)
    return scores, ordered
