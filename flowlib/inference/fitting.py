"""The second stage of `infer`: a flow for what exploration found."""

from typing import Any

import numpy as np
from jax import Array
from scipy.special import softmax

from flowlib.fitting.regression import moments
from flowlib.fitting.regression.draws import Draws
from flowlib.fitting.regression.proposal import Proposal
from flowlib.flows.parts import Part
from flowlib.flows.triangular import Triangular
from flowlib.inference import low_rank, maxima, selection, splitting, windows
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.exploration import Exploration
from flowlib.inference.maxima import Maximum
from flowlib.inference.settings import Settings
from flowlib.runtime import checks
from flowlib.sampling.weights import systematic
from flowlib.targets.base import Target

HELD_OUT = 5  # one in this many draws
STRETCHES = 20  # of the crowd. Resampling keeps relatives side by side, so stretches are held out.
FEW = 0.25  # of the particles that a maximum's mass calls for, below which tempering starved it
UNCOVERED = 2.0  # nats by which the weights at a maximum exceed the usual ones, if a flow lacks it
LEAST_COVERED = np.log(5e-4)  # a share of the mass
BATCHES = 16  # whose means tell how many independent draws a crowd is worth
PROBE_ROUNDS, PROBES = 5, 8


class Start(Part):
    """A flow, and the points that adaptation starts from."""

    proposal: Proposal
    x: Any
    log_evidence: float


class Fitted(Part):
    """The record of this stage."""

    gradients: int
    components: int
    misfit: float
    """The spread of log p − log q on held-out draws, or NaN where that is not measured."""
    starved: int
    """How many maxima had too few particles, and were given more."""
    out_of_budget: bool = False


def fit(key: Array, target: Target, found: Exploration, settings: Settings) -> tuple[Start, Fitted]:
    """A first flow: by regression on a crowd and on the maxima, or a linear one for chains."""
    evaluator, before = found.evaluator(target, settings.meter), settings.meter.spent
    with settings.meter.stage("fitting a flow", np.inf):
        first = _for_chains if found.particles is None else _for_crowd
        start, misfit, starved = settings.once(checks.generator(key), first, evaluator, found)
    components = len(start.proposal.weights)
    return start, Fitted(settings.meter.spent - before, components, misfit, starved)


def refit(
    evaluator: Evaluator, history: np.ndarray, found: list[Maximum], log_evidence: float, order: Any
) -> tuple[Proposal, float]:
    """A flow for a crowd's last moves, shaped (particle, move, dim), and its misfit."""
    x = np.concatenate(history)
    draws = Draws(x, np.full(len(x), 1 / len(x)), *evaluator.gradients(x), _independent(history))
    return _chosen(draws, _held_out(history), found, log_evidence, order)


def uncovered(proposal: Proposal, found: Any, log_evidence: float) -> list[Maximum]:
    """The maxima that matter, and around which the flow has far too little mass."""
    lacking = []
    for maximum in found:
        if maximum.log_mass > log_evidence + LEAST_COVERED:
            x = maximum.draws[:: len(maximum.draws) // 16]
            own = maximum.log_mass + gaussian_log_prob(maximum, x)
            if np.median(own - proposal.log_prob(x)) > log_evidence + UNCOVERED:
                lacking.append(maximum)
    return lacking


def gaussian_log_prob(maximum: Maximum, x: np.ndarray) -> np.ndarray:
    volume = np.log(np.diag(maximum.factor) * np.sqrt(2 * np.pi)).sum()
    return -maximum.distances(x) / 2 - volume


def _for_crowd(
    rng: np.random.Generator, evaluator: Evaluator, found: Exploration
) -> tuple[Start, float, int]:
    """The particles, with draws of any maximum that they lack, each in proportion to its mass."""
    history, last = found.particles, found.particles[:, -1]
    log_evidence = max(found.log_evidence, maxima.total_log_mass(found.maxima))
    starved = [
        maximum
        for maximum in found.maxima
        if maximum.holds(last).mean() < FEW * np.exp(maximum.log_mass - log_evidence)
    ]
    fed = maxima.total_log_mass(m for m in found.maxima if not any(m is s for s in starved))
    log_masses = [max(found.log_evidence, fed), *(maximum.log_mass for maximum in starved)]
    groups = [np.concatenate(history), *(maximum.draws for maximum in starved)]
    shares = softmax(np.nan_to_num(log_masses))
    x = np.concatenate(groups)
    weights = np.concatenate(
        [np.full(len(g), s / len(g)) for g, s in zip(groups, shares, strict=True)]
    )
    held = np.append(_held_out(history), rng.random(len(x) - len(groups[0])) < 1 / HELD_OUT)
    worth = _independent(history) * len(x) / len(groups[0])
    draws = Draws(x, weights, *evaluator.gradients(x), worth)
    kept = weights > 1e-3 * weights.max()
    proposal, misfit = _chosen(
        draws.reweighted(1.0 * kept), held[kept], list(found.maxima), log_evidence
    )
    walkers = x[systematic(rng, weights, len(last))] if starved else last
    return Start(proposal, walkers, float(log_evidence)), misfit, len(starved)


def _chosen(
    draws: Draws, held: np.ndarray, found: list[Maximum], log_evidence: float, order: Any = None
) -> tuple[Proposal, float]:
    """The best density for the draws, with a Gaussian added for any maximum that it lacks."""
    found = maxima.weighty(found, log_evidence)
    usable = np.isfinite(draws.log_p)
    train, test = (draws.reweighted(1.0 * (usable & side)) for side in (~held, held))
    # Maxima are a good start for a mixture only if they hold most of the mass.
    telling = found if maxima.total_log_mass(found) > log_evidence - 1 else []
    proposal, misfit = selection.choose(train, test, maxima.as_gaussians(telling), order)
    room = splitting.MAX_COMPONENTS - len(proposal.weights)
    lacking = uncovered(proposal, found, log_evidence)[:room]
    if not lacking:
        return proposal, misfit
    order = np.argsort(proposal.outer.indices)
    added = [
        Triangular.gaussian(
            m.x[order], moments.cholesky((m.factor @ m.factor.T)[np.ix_(order, order)])
        )
        for m in lacking
    ]
    shares = np.exp([maximum.log_mass - log_evidence for maximum in lacking])
    weights = np.append(proposal.weights * max(1 - shares.sum(), 0.1), shares)
    return Proposal.of([*proposal.components, *added], weights, outer=proposal.outer), misfit


def _for_chains(
    rng: np.random.Generator, evaluator: Evaluator, found: Exploration
) -> tuple[Start, float, int]:
    """A linear flow: from the heaviest maximum if it has one, or else from the starts."""
    x, dim = found.starts, evaluator.target.dim
    if found.maxima and found.maxima[0].efficiency > windows.TELLING_EFFICIENCY:
        top = found.maxima[0]
        draws = top.x + rng.standard_normal((2 * dim + 32, dim)) @ top.factor.T
        slopes = evaluator.gradients(draws)[1]
        flow = low_rank.recentred(
            low_rank.fit_low_rank(draws, slopes, evaluator.cost), draws, slopes
        )
        x = top.draws[rng.choice(len(top.draws), len(x))]
    else:
        flow = low_rank.diagonal(x[0], _conditional_widths(rng, evaluator, x[0]))
        x = np.concatenate([x, *(maximum.draws[:1] for maximum in found.maxima[:1])])
    return Start(windows.standard(flow), x, -np.inf), np.nan, 0


def _conditional_widths(
    rng: np.random.Generator, evaluator: Evaluator, x: np.ndarray
) -> np.ndarray:
    """Scales at which random steps change each coordinate's gradient as for a standard normal."""
    widths = np.full(len(x), 0.01)
    for _ in range(PROBE_ROUNDS):
        force = evaluator.gradients(x + widths * rng.standard_normal((PROBES, len(x))))[1].std(0)
        widths = np.sqrt(widths / force.clip(moments.TINY)).clip(widths / 100, 3 * widths)
    return widths


def _held_out(history: np.ndarray) -> np.ndarray:
    stretch = np.arange(len(history)) * min(STRETCHES, len(history)) // len(history)
    return np.repeat(stretch % HELD_OUT == 0, history.shape[1])


def _independent(history: np.ndarray) -> float:
    """Roughly how many independent draws a crowd's moves are worth, from the means of batches."""
    centre, spread = moments.centre_and_spread(history[:, -1])
    u = ((history - centre) / spread).clip(-3, 3)
    means = np.array([batch.mean((0, 1)) for batch in np.array_split(u, BATCHES)])
    worth = BATCHES / np.mean(means.var(0, ddof=1) / (u.var((0, 1)) + 1e-12) + 1e-12)
    return float(np.clip(worth, len(history) / 4, 0.8 * u[..., 0].size))
