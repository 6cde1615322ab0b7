"""Importance weights: how even they are, and resampling by them."""

import numpy as np
from scipy.special import logsumexp, softmax

MAX_PARETO_K = 0.7
EVEN, USABLE = (
    0.4,
    0.02,
)  # efficiencies: at the first any tail will do, and at the second a light one
NEGLECTED = 10  # a weight over the mean
STICKY, MAX_STICKY = 1000, 0.01  # a chain's weight over the mean, and the share of draws past that


def efficiency(log_weights: np.ndarray) -> float:
    """The effective share of weighted draws."""
    if not np.isfinite(log_weights.max(initial=-np.inf)):
        return 0.0
    weights = np.exp(log_weights - log_weights.max())
    return float(weights.sum() ** 2 / (weights**2).sum() / weights.size)


def covers_target(proposed: np.ndarray, visited: np.ndarray) -> bool:
    """Whether jumps reach all of the target: the log weights are even, at their proposals and at
    the chains' draws. A region that NUTS cannot enter is then sampled all the same."""
    proposed = np.nan_to_num(proposed, nan=-np.inf, neginf=-np.inf)
    share = efficiency(proposed)
    if not (share > EVEN or (share > USABLE and pareto_k(proposed) < MAX_PARETO_K)):
        return False
    log_mean = logsumexp(proposed) - np.log(proposed.size)
    return bool(np.mean(visited > log_mean + np.log(STICKY)) < MAX_STICKY)


def neglected_share(proposed: np.ndarray) -> float:
    """The share of the target's mass that lies where a flow has under a tenth of its density."""
    weights = softmax(np.nan_to_num(proposed.ravel(), nan=-np.inf, neginf=-np.inf))
    return float(weights[weights > NEGLECTED / weights.size].sum())


def systematic(rng: np.random.Generator, weights: np.ndarray, n: int) -> np.ndarray:
    """n indices in proportion to the weights, with the least noise in their counts."""
    totals = np.cumsum(weights)
    return np.searchsorted(totals / totals[-1], (rng.random() + np.arange(n)) / n, side="right")


def pareto_k(log_weights: np.ndarray) -> float:
    """The shape of the weights' upper tail: above 0.7, their mean cannot be trusted.

    Zhang and Stephens's (2009) estimate, as in Vehtari et al. 2024, arXiv:1507.02646.
    """
    size = int(min(log_weights.size / 5, 3 * np.sqrt(log_weights.size)))
    if size < 5 or not np.isfinite(log_weights.max()):
        return np.inf
    top = np.exp(np.sort(log_weights.ravel())[-size - 1 :] - log_weights.max())
    excess = top[1:] - top[0]
    if excess[size // 4] <= 1e-9 * excess[-1] or excess[-1] < 1e-9:
        return 0.0 if top[0] > 0.5 else np.inf
    grid = np.arange(1, 31 + int(np.sqrt(size)))
    rates = 1 / excess[-1] + (1 - np.sqrt(len(grid) / (grid - 0.5))) / (3 * excess[size // 4])
    shapes = np.log1p(-rates[:, None] * excess).mean(1)
    rate = softmax(size * (np.log(-rates / shapes) - shapes - 1)) @ rates
    return float((size * np.log1p(-rate * excess).mean() + 5) / (size + 10))
