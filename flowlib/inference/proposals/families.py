"""The families of proposals that are fitted to particles, from the simplest to the richest.

A family is a generator. It is given the `Material` to fit to, and yields one `Proposal` after
another. Each is scored as it comes, and nothing more is asked for once one fits well enough.

To add a family, write such a function and list it in `FAMILIES`. Its proposals can have any `Flow`
as their outer part, if that flow's two point methods also take rows of NumPy points.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from flowlib.fitting.regression import gaussians, moments
from flowlib.fitting.regression.draws import Draws
from flowlib.fitting.regression.gaussians import Gaussian
from flowlib.fitting.regression.proposal import Proposal
from flowlib.fitting.regression.triangular import fit_triangular, orders
from flowlib.flows.triangular import Triangular
from flowlib.inference.config import Config
from flowlib.inference.proposals import splitting
from flowlib.inference.proposals.score_covariance import score_covariance


class Scored(NamedTuple):
    """A proposal, and how it did on held-out draws."""

    proposal: Proposal
    family: str
    """The name of the function that made it."""
    score: float
    """In nats for each draw. Higher is better."""
    misfit: float
    """The standard deviation of log p − log q, which is 0 for a perfect fit."""


class Material(NamedTuple):
    """What a family has to go on."""

    draws: Draws
    maxima: list[Gaussian]
    """One at each of the target's maxima, if those hold most of its mass."""
    order: np.ndarray | None
    """An order of the coordinates that has served triangular maps well, if there is one."""
    tried: list[Scored]
    """Every proposal so far. When a family resumes, its own latest is at the end."""
    config: Config


def one_gaussian(material: Material) -> Iterator[Proposal]:
    """A normal fitted to the draws and their gradients, and one fitted to the draws alone."""
    draws = material.draws
    whole = _whole(draws)
    covariance = score_covariance(draws.x, draws.gradient, draws.weights, flat=1e-13)
    centre = whole.mean + covariance @ (draws.weights @ draws.gradient)
    yield gaussians.to_proposal([Gaussian(1.0, centre, moments.cholesky(covariance))])
    yield gaussians.to_proposal([whole])


def gaussians_at_maxima(material: Material) -> Iterator[Proposal]:
    """A mixture with a component for each maximum."""
    if len(material.maxima) > 1:
        yield next(splitting.grow(material.draws, material.maxima))


def triangular_maps(material: Material) -> Iterator[Proposal]:
    """One nonlinear map, in each order of the coordinates that seems worth trying."""
    draws = material.draws
    candidates = [material.order]
    if material.order is None:
        candidates = list(orders(draws.x, draws.gradient, draws.ess))
    for order in candidates[: None if material.config.use.orders else 1]:
        yield Proposal.of([_triangular(draws, order)], order=order)


def growing_mixtures(material: Material) -> Iterator[Proposal]:
    """Ever larger mixtures of Gaussians, until two in a row gain nothing or one is far behind."""
    margin = material.config.fitting.margin
    for start in _starts(material.maxima, _whole(material.draws)):
        best = -np.inf
        num_failures = 0
        for mixture in splitting.grow(material.draws, start):
            yield mixture
            score = material.tried[-1].score
            num_failures = 0 if score > best + margin else num_failures + 1
            best = max(best, score)

            # Each doubling gains less than the last, so one this many nats behind cannot catch up.
            size = len(mixture.weights)
            behind = max(own.score for own in material.tried) - score
            if num_failures == 2 or (size > 1 and behind > (3 if size >= 4 else 20)):
                break


def mixtures_of_maps(material: Material) -> Iterator[Proposal]:
    """The first small mixture of Gaussians, with a triangular map in the place of each."""
    draws = material.draws
    small = [own.proposal for own in material.tried if 1 < len(own.proposal.weights) <= 4]
    if not small:
        return
    responsibilities = softmax(small[0].log_terms(draws.x), axis=0)
    if responsibilities.sum(1).min() <= 20 * min(draws.x.shape[1], 10):
        return  # too few draws for some component's regressions

    maps = [own for own in material.tried if own.family == triangular_maps.__name__]
    order = np.argsort(max(maps, key=lambda own: own.score).proposal.outer.indices)
    parts = [_triangular(draws.reweighted(shares), order) for shares in responsibilities]
    yield Proposal.of(parts, small[0].weights, order=order)


FAMILIES: tuple[Callable[[Material], Iterator[Proposal]], ...] = (
    one_gaussian,
    gaussians_at_maxima,
    triangular_maps,
    growing_mixtures,
    mixtures_of_maps,
)


def _whole(draws: Draws) -> Gaussian:
    mean, covariance = moments.covariance(draws.x, draws.weights)
    return Gaussian(1.0, mean, moments.cholesky(covariance))


def _starts(maxima: list[Gaussian], whole: Gaussian) -> list[list[Gaussian]]:
    """What mixtures grow from. Beside the maxima goes a broad component, for all between them.

    A lone maximum may be a spike on a slab, or the tip of a shape that is best split evenly.
    """
    if not 0 < len(maxima) < splitting.MAX_COMPONENTS:
        return [[whole]]
    beside = [*maxima, whole._replace(weight=0.1)]
    return [beside] if len(maxima) > 1 else [beside, [whole]]


def _triangular(draws: Draws, order: np.ndarray | None) -> Triangular:
    return fit_triangular(draws.x[:, order], draws.weights, draws.ess, draws.gradient[:, order])
