"""Adaptive tempered sequential Monte Carlo (Del Moral, Doucet and Jasra 2006).

Particles pass through the densities base^(1 − β) · target^β as β rises from 0 to 1. At each β they
are reweighted, resampled and moved. That finds mass that has no maximum, as in a funnel, and mass
that a higher maximum hides, as of a slab under a spike.
"""

import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp, softmax
from scipy.stats import rankdata

from flowlib.fitting.regression import gaussians, moments
from flowlib.fitting.regression.proposal import Proposal
from flowlib.flows.parts import Part
from flowlib.inference import moving
from flowlib.inference.config import Config
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.kernel import Moves
from flowlib.inference.proposals.score_covariance import score_covariance
from flowlib.inference.run import Run
from flowlib.inference.starts import Reference
from flowlib.inference.symmetry import Symmetry
from flowlib.sampling.weights import efficiency, systematic

MOVES = Moves(jumps=1, max_leapfrogs=8, short_share=0.2, target_accept=0.7, adapt=True)
FIRST_STEP_SIZE = 0.5


class Tempering(Part):
    """What tempering did."""

    betas: np.ndarray
    particles: np.ndarray
    """Some of them at each β, to be shown. They are shaped (β, particle, dim)."""
    log_evidence: float
    """A rough estimate, or −inf if tempering did not arrive."""


def temper(
    rng: np.random.Generator,
    evaluator: Evaluator,
    reference: Reference,
    symmetry: Symmetry,
    count: int,
    run: Run,
) -> tuple[np.ndarray | None, float, Tempering]:
    """Particles over their last moves, shaped (particle, move, dim); their step size; a record.

    There are none if the budget runs out, or if no draw of the base has a finite density.
    """
    config = evaluator.config
    shown = slice(None, None, 1 + (count - 1) // 128)
    x, ratio, log_evidence = _start(rng, evaluator, reference, symmetry, count)
    step_size = FIRST_STEP_SIZE
    betas = [0.0]
    pictures = [x[shown]]

    def can_go_on() -> bool:
        return len(x) > 0 and moving.fits_budget(
            evaluator, MOVES, count * config.tempering.settling_moves
        )

    while betas[-1] < 1 and can_go_on():
        beta = _next_beta(config, ratio, betas)
        log_weights = (beta - betas[-1]) * ratio
        log_evidence += logsumexp(log_weights) - np.log(count)
        rows = systematic(rng, softmax(log_weights), count)
        x, ratio, step_size = run.once(
            rng, _mix, evaluator, symmetry, beta, x[rows], ratio[rows], step_size
        )
        betas.append(beta)
        pictures.append(x[shown])

    if not can_go_on():
        return None, FIRST_STEP_SIZE, Tempering(np.array(betas), np.array(pictures), -np.inf)
    proposal = _gaussian(evaluator, x)
    steps = config.tempering.settling_moves
    moved = moving.move(rng, evaluator, symmetry, proposal, MOVES, step_size, x, steps)
    record = Tempering(np.array(betas), np.array(pictures), float(log_evidence))
    return moved.x, moved.step_size, record


def _start(
    rng: np.random.Generator, evaluator: Evaluator, reference: Reference, symmetry: Symmetry, n: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """n draws of the base where the target is finite, their log ratios, and their log share."""
    target = evaluator.target
    x = np.zeros((0, target.dim))
    ratio = np.zeros(0)
    num_tried = 0
    for size in [n] + 32 * [max(n, 512)]:
        if len(x) >= n / 2 or not evaluator.allows_values(2 * size):
            break
        drawn = reference.draw(rng, target, size)
        drawn = symmetry.fold(target, drawn[np.isfinite(drawn).all(1)])
        ratios = evaluator.log_ratio(drawn)
        x = np.concatenate([x, drawn[np.isfinite(ratios)]])
        ratio = np.concatenate([ratio, ratios[np.isfinite(ratios)]])
        num_tried += size

    if not len(x):
        return x, ratio, -np.inf
    rows = np.arange(n) % len(x)
    return x[rows], ratio[rows], np.log(len(x) / num_tried)


def _next_beta(config: Config, ratio: np.ndarray, betas: list[float]) -> float:
    """The β at which the importance weights leave the wanted share of the particles effective."""
    beta = betas[-1]
    least_log_rise = np.log(np.finfo(float).tiny)
    most_log_rise = np.log1p(-beta)

    def surplus(log_rise: float) -> float:
        return efficiency(np.exp(log_rise) * ratio) - config.tempering.effective

    if surplus(most_log_rise) >= 0:
        return 1.0
    log_rise = least_log_rise
    if surplus(least_log_rise) > 0:
        log_rise = brentq(surplus, least_log_rise, most_log_rise, xtol=0.01)
    least = next(factor for stages, factor in config.tempering.least_rises if len(betas) < stages)
    return float(min(max(beta + np.exp(log_rise), beta * least), 1))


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
    config = evaluator.config.tempering
    tempered = evaluator.at(beta)
    proposal = _gaussian(tempered, x)
    ranks_before = rankdata(ratio)
    for _ in range(config.most_moves):
        moved = moving.move(rng, tempered, symmetry, proposal, MOVES, step_size, x, 1)
        x = moved.x[:, -1]
        step_size = moved.step_size
        ratio = evaluator.log_ratio(x)
        # Where the likelihood is flat, all ranks are tied and there is nothing to forget.
        if not np.corrcoef(ranks_before, rankdata(ratio))[0, 1] >= config.mixed:
            break
    return x, ratio, step_size


def _gaussian(evaluator: Evaluator, x: np.ndarray) -> Proposal:
    """A normal for the particles, from their places and their gradients."""
    points = moments.winsorised(x)
    slopes = moments.winsorised(evaluator.gradients(x)[1])
    if len(x) < 4 * x.shape[1]:  # too few distinct particles to trust with correlations
        _, spread = moments.centre_and_spread(points)
        _, steepness = moments.centre_and_spread(slopes)
        factor = np.diag(np.minimum(np.sqrt(spread / steepness), 3 * spread))
    else:
        factor = moments.cholesky(score_covariance(points, slopes, np.full(len(x), 1 / len(x))))
    return gaussians.to_proposal([gaussians.Gaussian(1.0, points.mean(0), factor)])
