"""Choosing a density: ever richer families, compared on held-out draws, until one is good enough.

All are fitted by regression or by expectation–maximisation, so choosing compiles nothing.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import softmax

from flowlib.fitting.regression import gaussians, moments
from flowlib.fitting.regression.draws import Draws
from flowlib.fitting.regression.gaussians import Gaussian
from flowlib.fitting.regression.proposal import Proposal
from flowlib.fitting.regression.triangular import fit_triangular, orders
from flowlib.flows.triangular import Triangular
from flowlib.inference import splitting
from flowlib.inference.score_covariance import score_covariance

MARGIN = 0.03  # nats by which a richer family must win
WORST_MISS = 50  # nats that one draw can count for, so that a single stray cannot decide
# Each doubling of a mixture gains less than the last, so one this many nats behind cannot catch up.
HOPELESS_PAIR, HOPELESS_MIXTURE = 20, 3
BROAD_SHARE = 0.1  # of a mixture that starts from maxima, for whatever lies between them
MAX_CURVED = 4  # components of a mixture of triangular maps
DRAWS_TO_CURVE = 20  # for each of up to ten dimensions, that each such component needs


class _Judge:
    """Scores densities on held-out draws, and keeps the best."""

    def __init__(self, held: Draws) -> None:
        self.held, self.top, self.misfit = held, -np.inf, np.inf
        self.best: Proposal

    def consider(self, proposal: Proposal) -> float:
        """The mean log density, less half of the misfit, which is the spread of log p − log q.

        The misfit uses the target itself, so it exposes a fit to the accidents of these draws.
        """
        excess = self.held.log_p - proposal.log_prob(self.held.x)
        excess = np.minimum(excess, np.median(excess) + WORST_MISS)
        mean, variance = moments.covariance(excess[:, None], self.held.weights)
        misfit = np.sqrt(variance.item())
        # Many Gaussians can tile the draws of a funnel, but they stop where the draws stop.
        toll = MARGIN * np.log2(len(proposal.weights))
        score = float(np.nan_to_num(-mean.item() - misfit / 2 - toll, nan=-np.inf))
        if score > self.top + MARGIN or self.top == -np.inf:
            self.best, self.top, self.misfit = proposal, score, misfit
        return score


def choose(
    train: Draws, held: Draws, maxima: list[Gaussian], order: Any = None
) -> tuple[Proposal, float]:
    """The simplest density that fits, or else the one that fits best; and its misfit.

    `maxima` are Gaussians at the target's local maxima, from which mixtures start. With an
    `order` of the coordinates, triangular maps try no other.
    """
    judge = _Judge(held)
    for _ in _try_families(train, maxima, order, judge):
        if judge.misfit < splitting.GOOD_FIT:
            break
    return judge.best, judge.misfit


def _try_families(
    draws: Draws, maxima: list[Gaussian], known_order: Any, judge: _Judge
) -> Iterator[None]:
    """Show the judge one family after another, pausing wherever the best so far might do."""
    mean, covariance = moments.covariance(draws.x, draws.weights)
    whole = Gaussian(1.0, mean, moments.cholesky(covariance))
    # Against a wall, a fit to gradients can match the target's slope from far beyond it. So it is
    # never taken before it has been compared with a fit to the draws alone.
    judge.consider(gaussians.to_proposal([_from_gradients(draws, mean)]))
    judge.consider(gaussians.to_proposal([whole]))
    yield

    mixtures = []
    if len(maxima) > 1:
        mixtures.append(next(splitting.grow(draws, maxima)))
        judge.consider(mixtures[0])
        yield

    best_order, top = np.arange(len(mean)), -np.inf
    every = orders(draws.x, draws.gradient, draws.ess)
    for order in every if known_order is None else [known_order]:
        score = judge.consider(Proposal.of([_triangular(draws, order)], order=order))
        if score > top + MARGIN:
            best_order, top = order, score
        yield

    for start in _starts(maxima, whole):
        for mixture in _grown(draws, start, judge):
            mixtures.append(mixture)
            yield

    few = next((own for own in mixtures if 1 < len(own.weights) <= MAX_CURVED), None)
    if few is not None:
        shares = softmax(few.log_terms(draws.x), axis=0)
        if (shares.sum(1) > DRAWS_TO_CURVE * min(len(mean), 10)).all():
            maps = [_triangular(draws.reweighted(share), best_order) for share in shares]
            judge.consider(Proposal.of(maps, few.weights, order=best_order))


def _from_gradients(draws: Draws, mean: np.ndarray) -> Gaussian:
    covariance = score_covariance(draws.x, draws.gradient, draws.weights, flat=1e-13)
    centre = mean + covariance @ (draws.weights @ draws.gradient)
    return Gaussian(1.0, centre, moments.cholesky(covariance))


def _starts(maxima: list[Gaussian], whole: Gaussian) -> list[list[Gaussian]]:
    """A lone maximum may be a spike on a slab, or the tip of a shape best split evenly."""
    if not 0 < len(maxima) < splitting.MAX_COMPONENTS:
        return [[whole]]
    beside = [*maxima, whole._replace(weight=BROAD_SHARE)]
    return [beside] if len(maxima) > 1 else [beside, [whole]]


def _grown(draws: Draws, start: list[Gaussian], judge: _Judge) -> Iterator[Proposal]:
    """Ever larger mixtures, until two in a row gain nothing or one is hopelessly behind."""
    top, stale = -np.inf, 0
    for mixture in splitting.grow(draws, start):
        score, size = judge.consider(mixture), len(mixture.weights)
        yield mixture
        top, stale = max(top, score), 0 if score > top + MARGIN else stale + 1
        hopeless = judge.top - score > (HOPELESS_MIXTURE if size >= 4 else HOPELESS_PAIR)
        if stale == 2 or (hopeless and size > 1):
            return


def _triangular(draws: Draws, order: np.ndarray) -> Triangular:
    x, gradient = draws.x[:, order], draws.gradient[:, order]
    return fit_triangular(x, draws.weights, draws.ess, gradient)
