"""Adaptive tempered sequential Monte Carlo, from the base to the target.

Del Moral, Doucet and Jasra 2006. It finds mass that has no maximum, as in a funnel, and mass that a
higher maximum hides, as of a slab under a spike.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp, softmax

from flowlib.fitting.regression import gaussians, moments
from flowlib.fitting.regression.proposal import Proposal
from flowlib.flows.parts import Part
from flowlib.inference import moving
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.kernel import Moves
from flowlib.inference.meter import OutOfBudget
from flowlib.inference.reference import Reference
from flowlib.inference.score_covariance import score_covariance
from flowlib.inference.settings import Settings
from flowlib.inference.symmetry import Symmetry
from flowlib.sampling.weights import efficiency, systematic

EFFECTIVE = 0.5  # the share of the particles that each rise in β leaves effective
# The least factor by which β rises. It grows with the stages, as precision gives way to arriving.
LEAST_RISES = ((100, 1.02), (200, 1.3), (np.inf, 100))
MOST_MOVES = 5  # at one temperature
MIXED = 0.5  # the rank correlation of the likelihood with its value before those moves
SETTLING_MOVES = 6
ATTEMPTS = 32  # batches of the base in which points of finite density are looked for
PICTURED = 128
MOVES = Moves(jumps=1, max_leapfrogs=8, short_share=0.2, target_accept=0.7, adapt=True)


class Cooled(Part):
    """What tempering did."""

    betas: Any
    particles: Any
    """Some of them at each β, shaped (β, particle, dim)."""
    log_evidence: float
    """A rough estimate, or −inf if tempering did not arrive."""
    ran_out: bool


class Particles(NamedTuple):
    """The particles over their last moves, shaped (particle, move, dim), and their step size."""

    history: np.ndarray
    step_size: float


def temper(
    rng: np.random.Generator,
    evaluator: Evaluator,
    reference: Reference,
    symmetry: Symmetry,
    count: int,
    settings: Settings,
) -> tuple[Particles | None, Cooled]:
    """Cool `count` particles. There are none if the base has no point of finite density."""
    betas, pictures = [0.0], []
    try:
        x, log_evidence = _start(rng, evaluator, reference, symmetry, count)
        if not len(x):
            return None, Cooled(np.zeros(0), np.zeros((0, 0, x.shape[1])), -np.inf, False)
        step_size, ratio = 0.5, _log_ratio(evaluator, x)
        pictures.append(x[:: -(-count // PICTURED)])
        while betas[-1] < 1:
            beta = _next_beta(ratio, betas)
            log_weights = (beta - betas[-1]) * ratio
            log_evidence += logsumexp(log_weights) - np.log(count)
            rows = systematic(rng, softmax(log_weights), count)
            x, ratio, step_size = settings.part(
                rng, _mix, evaluator, symmetry, beta, x[rows], ratio[rows], step_size
            )
            betas.append(beta)
            pictures.append(x[:: -(-count // PICTURED)])
        proposal = _gaussian(evaluator, x)
        moved = moving.move(rng, evaluator, symmetry, proposal, MOVES, step_size, x, SETTLING_MOVES)
    except OutOfBudget:
        return None, Cooled(np.array(betas[: len(pictures)]), np.array(pictures), -np.inf, True)
    record = Cooled(np.array(betas), np.array(pictures), float(log_evidence), False)
    return Particles(moved.x, moved.step_size), record


def _start(
    rng: np.random.Generator, evaluator: Evaluator, reference: Reference, symmetry: Symmetry, n: int
) -> tuple[np.ndarray, float]:
    """n draws of the base where the target is finite, and the log of the share that are."""
    usable, tried = np.zeros((0, evaluator.target.dim)), 0
    while len(usable) < n / 2 and tried < ATTEMPTS * max(n, 512):
        x = reference.draw(rng, evaluator.target, n if not tried else max(n, 512))
        tried += len(x)
        x = symmetry.fold(evaluator.target, x[np.isfinite(x).all(1)])
        usable = np.concatenate([usable, x[np.isfinite(_log_ratio(evaluator, x))]])
    if not len(usable):
        return usable, -np.inf
    return usable[np.arange(n) % len(usable)], np.log(len(usable) / tried)


def _log_ratio(evaluator: Evaluator, x: np.ndarray) -> np.ndarray:
    """log target − log base."""
    ratio = evaluator.values(x) - evaluator.at(0).values(x)
    return np.where(np.isfinite(ratio), ratio, -np.inf)


def _next_beta(ratio: np.ndarray, betas: list[float]) -> float:
    beta, smallest = betas[-1], np.log(np.finfo(float).tiny)

    def surplus(log_rise: float) -> float:
        return efficiency(np.exp(log_rise) * ratio) - EFFECTIVE

    if surplus(np.log1p(-beta)) >= 0:
        return 1.0
    is_bracketed = surplus(smallest) > 0
    rise = np.exp(
        brentq(surplus, smallest, np.log1p(-beta), xtol=0.01) if is_bracketed else smallest
    )
    least = next(factor for stages, factor in LEAST_RISES if len(betas) < stages)
    return float(min(max(beta + rise, beta * least), 1))


def _mix(
    rng: np.random.Generator,
    evaluator: Evaluator,
    symmetry: Symmetry,
    beta: float,
    x: np.ndarray,
    ratio: np.ndarray,
    step_size: float,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Move resampled particles until they have half forgotten their likelihoods."""
    tempered, before = evaluator.at(beta), _ranks(ratio)
    proposal = _gaussian(tempered, x)
    for _ in range(MOST_MOVES):
        moved = moving.move(rng, tempered, symmetry, proposal, MOVES, step_size, x, 1)
        x, step_size = moved.x[:, -1], moved.step_size
        ratio = _log_ratio(evaluator, x)
        if np.corrcoef(before, _ranks(ratio))[0, 1] < MIXED:
            break
    return x, ratio, step_size


def _gaussian(evaluator: Evaluator, x: np.ndarray) -> Proposal:
    """A normal for the particles, from their places and their gradients."""
    points, slopes = moments.winsorised(x), moments.winsorised(evaluator.gradients(x)[1])
    if len(x) < 4 * x.shape[1]:  # too few distinct particles to trust with correlations
        spread, force = (moments.centre_and_spread(values)[1] for values in (points, slopes))
        factor = np.diag(np.minimum(np.sqrt(spread / force), 3 * spread))
    else:
        factor = moments.cholesky(score_covariance(points, slopes, np.full(len(x), 1 / len(x))))
    return gaussians.to_proposal([gaussians.Gaussian(1.0, points.mean(0), factor)])


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(values))
