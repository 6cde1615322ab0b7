"""Taking funnels, ridges and correlations out of draws, before a network is trained on them.

A network must get a mean right to within the local scale, which down the neck of a funnel is
beyond gradient descent. Weighted least squares does it in one step.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from flowlib.fitting.regression import moments
from flowlib.fitting.regression.marginals import fit_marginal
from flowlib.fitting.regression.proposal import Proposal
from flowlib.fitting.regression.triangular import fit_triangular, orders
from flowlib.flows import Chain
from flowlib.flows.base import normal_log_prob
from flowlib.runtime import threads

MAX_DIM = 256
MOST_ROWS = 10_000
TIED = 1e-6  # a residual this small beside its column's spread is rounding error
LEAST_GAIN = 0.5  # nats. For less, the map would only bend edges that lie along the axes.


class Straightened(NamedTuple):
    """Draws as `noise`, the flow that restores them, and log |det ∂noise/∂x| for each."""

    noise: np.ndarray
    flow: Chain
    log_det: np.ndarray


def straighten(rng: np.random.Generator, x: np.ndarray, weights: np.ndarray) -> Straightened | None:
    """The draws under a triangular map, if on held-out rows it beats independent coordinates."""
    size, dim = x.shape
    if not 1 < dim <= MAX_DIM or size < max(200, 10 * dim):
        return None
    rows = rng.permutation(size)[:MOST_ROWS]
    held, kept = np.split(rows, [len(rows) // 5])
    shares = weights[kept] / weights[kept].sum()
    independent = 1 / np.sum(shares**2)

    def score(fit: Proposal) -> float:
        return np.average(fit.log_prob(x[held]), weights=weights[held])

    with np.errstate(all="ignore"), threads.one_blas_thread():
        centre, spread = moments.centre_and_spread(x[kept], shares)
        u = (x[kept] - centre) / spread
        maps = [
            (fit_triangular(x[kept][:, order], shares, independent), order)
            for order in orders(u, u, independent)
        ]
        best, order = max(maps, key=lambda found: score(Proposal.of([found[0]], order=found[1])))
        apart = _independent_score(u, (x[held] - centre) / spread, shares, weights[held])
        if not score(Proposal.of([best], order=order)) > apart - np.log(spread).sum() + LEAST_GAIN:
            return None
        if (tied := best.log_scale < np.log(TIED)).any():
            raise ValueError(
                f"Column {order[tied.argmax()]} of samples follows from the others, as in a "
                "simplex, so the draws have no density. Drop that column."
            )
        best = dataclasses.replace(best, knots=None)  # each residual's shape is left to the network
        blocks = np.array_split(x[:, order], 1 + size // MOST_ROWS)
        noise, log_det = zip(*map(best.inverse_point, blocks), strict=True)
    if not all(np.isfinite(block).all() for block in noise):
        return None
    flow = Proposal.of([best], order=order).flow
    return Straightened(np.concatenate(noise), flow, np.concatenate(log_det))


def _independent_score(
    kept: np.ndarray, held: np.ndarray, shares: np.ndarray, weights: np.ndarray
) -> float:
    """The mean log density of held-out rows, if each standardised column is fitted alone."""
    total = 0.0
    for fitted, unseen in zip(kept.T, held.T, strict=True):
        shape = fit_marginal(fitted, shares, 1 / np.sum(shares**2))
        log_prob = normal_log_prob(unseen[:, None]) if shape is None else shape.log_prob(unseen)
        total += np.average(log_prob, weights=weights)
    return total
