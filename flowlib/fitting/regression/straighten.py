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
from flowlib.flows.triangular import Triangular
from flowlib.runtime import threads

MAX_DIM = 256
MAX_ROWS = 10_000  # that the map is chosen from, and that it is applied to at once
MIN_RESIDUAL = 1e-6  # a residual this small beside its column's spread is rounding error
# The nats by which the map must beat independent coordinates. For less, its main effect would be to
# curve any edges of the support that lie along the axes, which makes them harder to learn.
MIN_GAIN = 0.5


class Straightened(NamedTuple):
    """Draws under the inverse of a triangular map."""

    noise: np.ndarray
    """Each coordinate's standardised residual, given those before it. It is shaped like x."""
    flow: Chain
    """The map from the noise back to the draws x."""
    log_det: np.ndarray
    """log |det ∂noise/∂x| at each draw."""


class _Candidate(NamedTuple):
    """A triangular map, and the order of the columns that it was fitted in."""

    triangular: Triangular
    order: np.ndarray

    def proposal(self) -> Proposal:
        """Its density, with the columns in their original order."""
        return Proposal.of([self.triangular], order=self.order)


def straighten(rng: np.random.Generator, x: np.ndarray, weights: np.ndarray) -> Straightened | None:
    """The draws under a triangular map, or None if there is no map that is worth having.

    Args:
        rng: Chooses the rows to fit to and to hold out.
        x: The draws, shaped (n, dim).
        weights: One for each draw. They need not sum to 1.
    """
    num_draws, dim = x.shape
    if not 1 < dim <= MAX_DIM or num_draws < max(200, 10 * dim):
        return None

    with np.errstate(all="ignore"), threads.one_blas_thread():
        # A few rows can show that the columns are independent. To show otherwise takes them all.
        if _linear_residuals(x[:: 1 + num_draws // MAX_ROWS]).min() < MIN_RESIDUAL:
            _check_has_density(_linear_residuals(x), np.arange(dim))
        best = _choose_map(rng, x, weights)
        if best is None:
            return None
        _check_has_density(np.exp(best.triangular.log_scale), best.order)

        # The splines are dropped, because the network will learn each residual's shape.
        best = best._replace(triangular=dataclasses.replace(best.triangular, knots=None))
        blocks = np.array_split(x[:, best.order], 1 + num_draws // MAX_ROWS)
        noise_blocks, log_det_blocks = zip(*map(best.triangular.inverse_point, blocks), strict=True)

    noise = np.concatenate(noise_blocks)
    if not np.isfinite(noise).all():
        return None
    return Straightened(noise, best.proposal().flow, np.concatenate(log_det_blocks))


def _choose_map(rng: np.random.Generator, x: np.ndarray, weights: np.ndarray) -> _Candidate | None:
    """The map that scores best on held-out rows, if it clearly beats independent coordinates."""
    rows = rng.permutation(len(x))[:MAX_ROWS]
    held_out, training = np.split(rows, [len(rows) // 5])
    training_weights = weights[training] / weights[training].sum()
    ess = 1 / np.sum(training_weights**2)

    centre, spread = moments.centre_and_spread(x[training], training_weights)
    u = (x[training] - centre) / spread
    held_out_u = (x[held_out] - centre) / spread

    def held_out_mean(log_probs: np.ndarray) -> float:
        return np.average(log_probs, weights=weights[held_out])

    def score(candidate: _Candidate) -> float:
        return held_out_mean(candidate.proposal().log_prob(x[held_out]))

    candidates = [
        _Candidate(fit_triangular(x[training][:, order], training_weights, ess), order)
        for order in orders(u, u, ess)
    ]
    best = max(candidates, key=score)

    # The score to beat is that of each column fitted alone.
    baseline = 0.0
    for column, held_out_column in zip(u.T, held_out_u.T, strict=True):
        marginal = fit_marginal(column, training_weights, ess)
        if marginal is None:
            baseline += held_out_mean(normal_log_prob(held_out_column[:, None]))
        else:
            baseline += held_out_mean(marginal.log_prob(held_out_column))
    baseline -= np.log(spread).sum()  # from the units of u to those of x

    return best if score(best) > baseline + MIN_GAIN else None


def _linear_residuals(x: np.ndarray) -> np.ndarray:
    """Each column's residual standard deviation given those to its left, over its spread."""
    centre, spread = moments.centre_and_spread(x)
    design = np.column_stack([np.ones(len(x)), (x - centre) / spread])
    return np.abs(np.diag(np.linalg.qr(design, mode="r")))[1:] / np.sqrt(len(x))


def _check_has_density(residuals: np.ndarray, columns: np.ndarray) -> None:
    """Refuse draws in which one of these columns is a function of the others."""
    is_determined = residuals < MIN_RESIDUAL
    if is_determined.any():
        column = columns[is_determined.argmax()]
        raise ValueError(
            f"Column {column} of samples follows from the others, as in a simplex, so the draws "
            "have no density. Drop that column."
        )
