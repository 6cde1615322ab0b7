"""Importance weights w = p / q: how even they are, and resampling by them.

Here p is the target's density, which need not be normalised, and q is a flow's.
"""

import numpy as np
from scipy.special import logsumexp, softmax

MAX_PARETO_K = 0.7  # past this tail shape, the mean of the weights converges too slowly to trust
HIGH_EFFICIENCY = 0.4  # above this, the weights are even enough whatever the shape of their tail
MIN_EFFICIENCY = 0.02  # above this, they are even enough if their tail is light

NEGLECTED_WEIGHT = 10  # times the mean weight: there the flow has a tenth of the target's density
# Where w is 1,000 times its mean, about one jump in 1,000 is accepted, so jumps hardly move a chain
# into or out of that region.
EXTREME_WEIGHT = 1000
MAX_EXTREME_SHARE = 0.01  # of the chains' draws that may have such a weight

MIN_TAIL_SIZE = 5  # weights to which a Pareto distribution can be fitted
PRIOR_SHAPE = 0.5  # toward which the estimate of Pareto k is shrunk,
PRIOR_SIZE = 10  # with the weight of this many observations


def efficiency(log_weights: np.ndarray) -> float:
    """The effective sample size (Σw)² / Σw², as a share of the number of draws."""
    largest = log_weights.max(initial=-np.inf)
    if not np.isfinite(largest):
        return 0.0
    weights = np.exp(log_weights - largest)
    effective_size = weights.sum() ** 2 / (weights**2).sum()
    return float(effective_size / weights.size)


def covers_target(proposed: np.ndarray, visited: np.ndarray) -> bool:
    """Whether jumps reach all of the target, so that they sample any region that NUTS cannot enter.

    The weights must be even at the flow's proposals. That alone says nothing of a region where the
    flow proposes nothing, so the weights at the chains' draws must be moderate too.

    Args:
        proposed: log w at the jumps' proposals.
        visited: log w at the chains' draws.
    """
    proposed = _nan_as_zero_weight(proposed)
    share = efficiency(proposed)
    is_even = share > HIGH_EFFICIENCY or (
        share > MIN_EFFICIENCY and pareto_k(proposed) < MAX_PARETO_K
    )
    if not is_even:
        return False

    log_mean = logsumexp(proposed) - np.log(proposed.size)
    is_extreme = visited > log_mean + np.log(EXTREME_WEIGHT)
    return bool(np.mean(is_extreme) < MAX_EXTREME_SHARE)


def neglected_share(proposed: np.ndarray) -> float:
    """The share of the target's mass that lies where a flow has under a tenth of its density.

    Args:
        proposed: log w at draws of the flow.
    """
    weights = softmax(_nan_as_zero_weight(proposed.ravel()))
    is_neglected = weights > NEGLECTED_WEIGHT / weights.size
    return float(weights[is_neglected].sum())


def systematic(rng: np.random.Generator, weights: np.ndarray, n: int) -> np.ndarray:
    """Systematic resampling: n sorted indices, in proportion to the weights.

    One uniform draw places an even grid on the weights' distribution function, so each index's
    count is within 1 of its expectation.
    """
    totals = np.cumsum(weights)
    grid = (rng.random() + np.arange(n)) / n
    return np.searchsorted(totals / totals[-1], grid, side="right")


def pareto_k(log_weights: np.ndarray) -> float:
    """The shape of the weights' upper tail: above 0.7, their mean cannot be trusted.

    This is the diagnostic of Pareto-smoothed importance sampling (Vehtari et al. 2024,
    arXiv:1507.02646). It is infinite if there are too few weights to tell.
    """
    tail_size = int(min(log_weights.size / 5, 3 * np.sqrt(log_weights.size)))
    if tail_size < MIN_TAIL_SIZE or not np.isfinite(log_weights.max()):
        return np.inf

    # The largest weights, as shares of the very largest. The least of them is the threshold.
    largest = np.sort(log_weights.ravel())[-tail_size - 1 :]
    tail = np.exp(largest - log_weights.max())
    threshold = tail[0]
    excess = tail[1:] - threshold

    # Nothing can be fitted if much of the tail is tied. Either the weights are nearly equal, which
    # is the best case, or a few of them dwarf all the others, which is the worst.
    has_ties = excess[tail_size // 4] <= 1e-9 * excess[-1] or excess[-1] < 1e-9
    if has_ties:
        return 0.0 if threshold > 0.5 else np.inf

    shape = _pareto_shape(excess)
    return float((tail_size * shape + PRIOR_SIZE * PRIOR_SHAPE) / (tail_size + PRIOR_SIZE))


def _pareto_shape(excess: np.ndarray) -> float:
    """Zhang and Stephens's (2009) estimate of a generalised Pareto shape k, from sorted values.

    Given θ = −k / σ, the likeliest k is the mean of log(1 − θx). So θ is estimated first, as its
    mean over a grid that is weighted by the profile likelihood.
    """
    size = len(excess)
    first_quartile = excess[size // 4]
    grid_size = 30 + int(np.sqrt(size))
    offsets = 1 - np.sqrt(grid_size / (np.arange(1, grid_size + 1) - 0.5))
    thetas = 1 / excess[-1] + offsets / (3 * first_quartile)

    shapes = np.log1p(-thetas[:, None] * excess).mean(1)
    log_likelihoods = size * (np.log(-thetas / shapes) - shapes - 1)
    theta = softmax(log_likelihoods) @ thetas
    return np.log1p(-theta * excess).mean()


def _nan_as_zero_weight(log_weights: np.ndarray) -> np.ndarray:
    return np.nan_to_num(log_weights, nan=-np.inf, neginf=-np.inf)
