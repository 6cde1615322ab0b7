"""Fitting a diagonal plus low-rank flow to draws and their gradients.

For a normal target the variance of the draws along any direction is the inverse of the variance of
the gradients. Their geometric mean minimises the Fisher divergence, and needs far fewer draws than
a covariance (Seyboldt et al. 2026, arXiv:2603.18845). No dim × dim matrix is formed.
"""

import numpy as np

from flowlib.fitting.regression import moments
from flowlib.flows.low_rank import LowRank
from flowlib.inference.proposals.score_covariance import FLAT

MAX_RANK = 256
# A direction is kept if its scale is off by more than this factor: the first with draws enough to
# span the space, when jumps may come to be accepted, and the second with fewer.
LEAST_STRETCH = 1.1, 1.4
HELD_OUT = 0.25  # of the draws
MOST_DRAWS = 600  # from which directions are found, at a cost that grows with their square
RIDGE = 1e-5  # on both scatter matrices, as in nutpie
DIRECTION_COST = 2.0  # multiplications that a direction adds to a leapfrog step, per dimension


def fit_low_rank(x: np.ndarray, gradient: np.ndarray, cost: float) -> LowRank:
    """The flow for rows of draws, of which the last are nearly independent of the first.

    `cost` is the arithmetic of one gradient, against which each direction's benefit is weighed.
    """
    first = _fit_directions(x, gradient, _scales(x, gradient), cost)
    if not len(first.stretch):
        return first
    # A direction that is far too wide or narrow also distorts the scale of each coordinate that it
    # leans on. So the scales are measured again without the directions, and those are found anew.
    points, slopes = x / first.spread, gradient * first.spread
    rest = (rows - rows @ first.directions.T @ first.directions for rows in (points, slopes))
    second = _fit_directions(x, gradient, first.spread * _scales(*rest), cost)
    return min(first, second, key=lambda flow: fisher_divergence(flow, x, gradient))


def _fit_directions(
    x: np.ndarray, gradient: np.ndarray, spread: np.ndarray, cost: float
) -> LowRank:
    centre, force = x.mean(0), gradient.mean(0)
    points, slopes = (x - centre) / spread, (gradient - force) * spread
    split = int((1 - HELD_OUT) * len(x))
    rows = np.linspace(0, split - 1, min(split, MOST_DRAWS)).astype(int)
    directions = _directions(points[rows], slopes[rows])
    # With more dimensions than draws, chance alone makes some directions look stretched. So each
    # is measured on draws that had no part in finding it.
    stretch = _scales(points[split:] @ directions.T, slopes[split:] @ directions.T)
    kept = _worth_keeping(stretch, LEAST_STRETCH[len(rows) < x.shape[1]], cost / x.shape[1])
    return LowRank(centre, spread, directions[kept], stretch[kept])


def fisher_divergence(flow: LowRank, x: np.ndarray, gradient: np.ndarray) -> float:
    """How far the gradient in the flow's base is from a standard normal's, on held-out draws."""
    held = slice(int((1 - HELD_OUT) * len(x)), None)
    errors = flow.inverse_point(x[held])[0] + flow.pull_gradients(gradient[held])
    return float(np.sum(errors.var(0)))


def recentred(flow: LowRank, x: np.ndarray, gradient: np.ndarray) -> LowRank:
    """The flow moved to the mean of the draws, for which their gradients are a control variate."""
    z = flow.inverse_point(x)[0]
    corrected = z + flow.pull_gradients(gradient)
    mean = np.where(corrected.var(0) < z.var(0), corrected.mean(0), z.mean(0))
    return LowRank(flow.forward_point(mean)[0], flow.spread, flow.directions, flow.stretch)


def fit_diagonal(x: np.ndarray, gradient: np.ndarray) -> LowRank:
    """The scales alone."""
    return diagonal(x.mean(0), _scales(x, gradient))


def diagonal(centre: np.ndarray, spread: np.ndarray) -> LowRank:
    """A flow with no oblique direction."""
    return LowRank(centre, spread, np.zeros((0, len(centre))), np.ones(0))


def _scales(x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Each column's scale. Where the density is flat between walls, the draws alone decide."""
    width, force = x.std(0), gradient.std(0)
    scales = np.where(force * width > FLAT, np.sqrt(width / force), width)
    return np.where(scales > 0, scales, 1.0)


def _directions(points: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """The eigenvectors of the geometric mean of Cov(points) and Cov(slopes)⁻¹."""
    # Along any direction that is already standard normal, a point and its slope cancel. So their
    # sums show where to look, in a space small enough for these draws to give its covariances.
    size, dim = points.shape
    span = np.linalg.svd(points + slopes, full_matrices=False)[2][
        : dim if size > dim else size // 2
    ].T
    ridge = RIDGE * np.eye(span.shape[1])
    scatter, force = ((rows @ span).T @ (rows @ span) + ridge for rows in (points, slopes))
    factor = moments.cholesky(scatter)
    values, vectors = np.linalg.eigh(factor.T @ force @ factor)
    root = factor @ vectors * values.clip(RIDGE**2) ** -0.25
    return (span @ np.linalg.eigh(root @ root.T)[1]).T


def _worth_keeping(stretch: np.ndarray, least: float, cost_per_dimension: float) -> np.ndarray:
    """The directions with which an effective draw takes the least arithmetic.

    A trajectory's steps are about as many as the ratio of the widest scale to the narrowest.
    """
    size = np.abs(np.log(stretch))
    order = np.argsort(-size)[: np.sum(size > np.log(least))]

    def work(rank: int) -> float:
        left = np.append(stretch[order[rank:]], [least, 1 / least])
        return left.max() / left.min() * (cost_per_dimension + DIRECTION_COST * rank)

    return order[: min(range(min(len(order), MAX_RANK) + 1), key=work)]
