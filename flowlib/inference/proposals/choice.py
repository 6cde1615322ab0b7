"""Choosing a proposal for particles: ever richer families, until one is good enough."""

from collections.abc import Sequence

import numpy as np

from flowlib.fitting.regression import moments
from flowlib.fitting.regression.draws import Draws
from flowlib.fitting.regression.gaussians import Gaussian
from flowlib.fitting.regression.proposal import Proposal
from flowlib.flows.triangular import Triangular
from flowlib.inference.config import Config
from flowlib.inference.proposals import families, splitting
from flowlib.inference.proposals.families import Material, Scored
from flowlib.inference.search.maxima import Maximum, total_log_mass


def choose(
    config: Config,
    draws: Draws,
    is_held_out: np.ndarray,
    maxima: Sequence[Maximum],
    log_evidence: float,
    order: np.ndarray | None = None,
) -> Proposal:
    """The simplest proposal that fits, or else the best, with a component for any mode it lacks.

    Args:
        config: The thresholds.
        draws: Of the target.
        is_held_out: Which of them are for scoring, and not for fitting.
        maxima: Those that the search found.
        log_evidence: An estimate, against which their masses are judged.
        order: If it is given, triangular maps try no other order of the coordinates.
    """
    is_usable = np.isfinite(draws.log_p)
    training = draws.reweighted(1.0 * (is_usable & ~is_held_out))
    held_out = draws.reweighted(1.0 * (is_usable & is_held_out))

    log_evidence = max([log_evidence, *(maximum.log_mass for maximum in maxima)])
    least = log_evidence + np.log(config.search.negligible)
    maxima = [maximum for maximum in maxima if maximum.log_mass > least]
    starts = []
    if total_log_mass(maxima) > log_evidence - 1:
        starts = [Gaussian(1 / len(maxima), maximum.x, maximum.factor) for maximum in maxima]

    best = _best(Material(training, starts, order, [], config), held_out)
    return _covering(config, best, maxima, log_evidence)


def _best(material: Material, held_out: Draws) -> Proposal:
    """Score each family's proposals in turn. A later one must win by a margin."""
    best = None
    for family in families.FAMILIES:
        for proposal in family(material):
            scored = _scored(material.config, proposal, family.__name__, held_out)
            material.tried.append(scored)
            if best is None or scored.score > best.score + material.config.fitting.margin:
                best = scored
            # Against a wall, the first fit can match the target's slope from far beyond it. So it
            # is never taken before it has been compared with a second.
            if best.misfit < splitting.GOOD_FIT and len(material.tried) > 1:
                return best.proposal
    assert best is not None
    return best.proposal


def _scored(config: Config, proposal: Proposal, family: str, held_out: Draws) -> Scored:
    """The score is the mean log density, less half of the misfit, less a toll on components.

    The misfit uses the target itself, so it exposes a fit to the accidents of these draws. The toll
    is because many Gaussians can tile the draws of a funnel, but stop where the draws stop.
    """
    excess = held_out.log_p - proposal.log_prob(held_out.x)
    excess = np.minimum(excess - np.median(excess), config.fitting.worst_miss) + np.median(excess)
    mean, variance = moments.covariance(excess[:, None], held_out.weights)
    misfit = float(np.sqrt(variance.item()))
    toll = config.fitting.margin * np.log2(len(proposal.weights))
    score = np.nan_to_num(-mean.item() - misfit / 2 - toll, nan=-np.inf)
    return Scored(proposal, family, float(score), misfit)


def _covering(
    config: Config, proposal: Proposal, maxima: Sequence[Maximum], log_evidence: float
) -> Proposal:
    """The proposal, with a Gaussian for each maximum around which it has far too little mass."""
    parts = list(proposal.components)
    shares = []
    for maximum in maxima:
        share = np.exp(maximum.log_mass - log_evidence)
        if share < config.fitting.least_covered or len(parts) == splitting.MAX_COMPONENTS:
            continue
        x = maximum.draws[:: len(maximum.draws) // 16]
        log_volume = np.log(np.sqrt(2 * np.pi) * np.diag(maximum.factor)).sum()
        due = np.log(share) - log_volume - maximum.distances(x) / 2
        if np.median(due - proposal.log_prob(x)) > config.fitting.uncovered:
            # The Gaussian's mean and axes, as the mixture sees them through the outer flow.
            mean, _ = proposal.to_mixture(maximum.x)
            axes = proposal.to_mixture(maximum.x + maximum.factor.T)[0] - mean
            parts.append(Triangular.gaussian(mean, moments.cholesky(axes.T @ axes)))
            shares.append(share)

    if not shares:
        return proposal
    weights = np.append(proposal.weights * max(1 - sum(shares), 0.1), shares)
    return Proposal.of(parts, weights, outer=proposal.outer)
