"""Mixtures of Gaussians, grown by splitting the components that fit badly."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from flowlib.fitting.regression import moments
from flowlib.fitting.regression.draws import Draws
from flowlib.fitting.regression.proposal import Proposal
from flowlib.flows.triangular import Triangular

MAX_COMPONENTS = 128
GOOD_FIT = 0.3  # the standard deviation of log p − log q, at which 5 jumps in 6 are accepted
MAX_ITERATIONS = 15  # of expectation–maximisation
CONVERGED = 4e-3  # nats gained in one iteration
DRAWS_TO_KEEP = 2  # for each dimension, below which a component has no covariance to speak of
DRAWS_TO_SPLIT = 6  # independent ones for each dimension, so that each half can be fitted
AXES_TRIED = 32  # as directions to split across


class Gaussian(NamedTuple):
    """A component."""

    weight: float
    mean: np.ndarray
    factor: np.ndarray  # Cholesky's, of the covariance


def to_proposal(parts: list[Gaussian]) -> Proposal:
    components = [Triangular.gaussian(part.mean, part.factor) for part in parts]
    return Proposal.of(components, np.array([part.weight for part in parts]))


def grow(draws: Draws, start: list[Gaussian]) -> Iterator[Proposal]:
    """Mixtures of ever more components, for as long as the draws can pay for them."""
    parts, shares, log_q = _converge(draws, start)
    while True:
        yield to_proposal(parts)
        chosen = _worth_splitting(draws, parts, shares, log_q)
        halves = [half for k in chosen for half in _split(draws.reweighted(shares[k]), parts[k])]
        if not halves:
            return
        count, whole = len(parts), [part for k, part in enumerate(parts) if k not in chosen]
        parts, shares, log_q = _converge(draws, whole + halves)
        if len(parts) <= count:
            return


def from_labels(draws: Draws, labels: np.ndarray) -> list[Gaussian]:
    """The mixture that expectation–maximisation reaches from a first division of the draws."""
    return _converge(draws, _maximise(draws, 1.0 * (labels == np.unique(labels)[:, None])))[0]


def _worth_splitting(
    draws: Draws, parts: list[Gaussian], shares: np.ndarray, log_q: np.ndarray
) -> list[int]:
    """The components that fit badly and have draws enough, the worst first."""
    error = (draws.log_p - log_q)[:, None]
    misfits = np.sqrt(
        [moments.covariance(error, own / own.sum())[1].item() for own in shares * draws.weights]
    )
    enough = draws.independent * shares.mean(1) > DRAWS_TO_SPLIT * (draws.x.shape[1] + 1)
    ranked = np.argsort(-misfits * [part.weight for part in parts])
    return [k for k in ranked if misfits[k] > GOOD_FIT and enough[k]][: MAX_COMPONENTS - len(parts)]


def _split(draws: Draws, part: Gaussian) -> list[Gaussian]:
    """The best of a cut across each of three directions."""
    best, halves = -np.inf, [part._replace(weight=1.0)]
    for side in (_directions_to_cut(draws, part) > 0).T:
        pair = _maximise(draws, np.array([side, ~side], float))
        if len(pair) == 2:
            pair = _maximise(draws, _expect(draws.x, pair)[0])
        if len(pair) == 2 and (score := draws.weights @ _expect(draws.x, pair)[1]) > best:
            best, halves = score, pair
    return [half._replace(weight=part.weight * half.weight) for half in halves]


def _directions_to_cut(draws: Draws, part: Gaussian) -> np.ndarray:
    """Each draw's position along three directions in which a Gaussian may be hiding a gap.

    In whitened coordinates a Gaussian's gradient has unit variance, and across a gap it has more:
    that gives the first. The second is the longest axis. The third is the coordinate whose kurtosis
    is lowest for its skew, as it is for two lumps.
    """
    factor = part.factor
    white = solve_triangular(factor, (draws.x - part.mean).T, lower=True, check_finite=False).T
    force = moments.covariance(moments.tamed(draws.gradient @ factor), draws.weights)[1]
    steepest = np.linalg.eigh(force)[1][:, -1]
    longest = np.linalg.svd(factor / draws.x.std(0).clip(moments.TINY)[:, None])[2][0]
    axes = factor[:AXES_TRIED]
    along = white @ (axes / np.linalg.norm(axes, axis=1, keepdims=True)).T
    lumpiest = np.argmin(draws.weights @ along**4 - (draws.weights @ along**3) ** 2)
    return np.column_stack([white @ steepest, white @ longest, along[:, lumpiest]])


def _converge(draws: Draws, parts: list[Gaussian]) -> tuple[list[Gaussian], np.ndarray, np.ndarray]:
    """Expectation–maximisation: the components, each one's share of each draw, and log q."""
    shares, log_q = _expect(draws.x, parts)
    for _ in range(MAX_ITERATIONS):
        parts = _maximise(draws, shares) or parts
        before = draws.weights @ log_q
        shares, log_q = _expect(draws.x, parts)
        if abs(draws.weights @ log_q - before) < CONVERGED:
            break
    return parts, shares, log_q


def _expect(x: np.ndarray, parts: list[Gaussian]) -> tuple[np.ndarray, np.ndarray]:
    """Each component's share of each draw, and the mixture's log density up to a constant."""
    terms, columns = np.empty((len(parts), len(x))), np.ascontiguousarray(x.T)
    for row, (weight, mean, factor) in zip(terms, parts, strict=True):
        white = np.linalg.inv(factor) @ (columns - mean[:, None])
        height = np.log(weight) - np.log(np.diag(factor)).sum()
        row[:] = height - np.einsum("dn,dn->n", white, white) / 2
    top = terms.max(0)
    shares = np.exp(np.maximum(terms - top, -50))  # denormal numbers are very slow
    total = shares.sum(0)
    return shares / total, top + np.log(total)


def _maximise(draws: Draws, shares: np.ndarray) -> list[Gaussian]:
    parts, dim = [], draws.x.shape[1]
    for share in shares:
        if share.sum() < DRAWS_TO_KEEP * (dim + 3):
            continue
        rows = np.flatnonzero(share > 1e-4)
        weights = draws.weights[rows] * share[rows]
        mean, covariance = moments.covariance(draws.x[rows], weights / weights.sum())
        # A covariance from few draws is too narrow in some direction, so widen it.
        slack = 1 + (dim + 2) / max(draws.independent * share.mean(), dim + 2)
        parts.append(Gaussian(weights.sum(), mean, moments.cholesky(slack * covariance)))
    return parts
