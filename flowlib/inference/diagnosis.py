"""The verdict of `infer`: the checks that chain diagnostics cannot make.

Every problem that is particular to `infer` is made here, from the draws and the stages' records.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from flowlib.inference import rounding
from flowlib.inference.adaptation.state import Tuned
from flowlib.inference.config import Config
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.exploration import Exploration, Explored
from flowlib.inference.preparation import Undefined
from flowlib.inference.sampling import Drawn
from flowlib.inference.search.maxima import Maximum, total_log_mass
from flowlib.models.targets import posterior_of
from flowlib.results.problems import Problem
from flowlib.results.result import Result
from flowlib.results.statistics import LEAST_DRAWS, mean_ess
from flowlib.sampling import findings
from flowlib.targets.base import Target

# The problems that `of_draws` finds. More draws can cure them, so `extend` looks for them again.
OF_DRAWS = "missed_mode", "lost_mass", "unsettled", "noisy_density", "divergences"


class Landmarks(NamedTuple):
    """What the stages before sampling saw of the posterior, to compare the draws with."""

    maxima: tuple[Maximum, ...]
    log_evidence: float
    """The highest of the rough estimates from the search, tempering and the warm-up, or −inf."""
    particles: np.ndarray | None
    """Where the particles of the warm-up ended, if it had any."""
    noisy_log_mass: float
    """Roughly the most mass, less its noise, at any point that was set aside as rounding error."""


def of_search(
    config: Config,
    found: Exploration,
    explored: Explored,
    tuned: Tuned,
    result: Result,
    log_evidence: float,
) -> list[Problem]:
    """The reasons to doubt the search and the density itself, which no more draws would remove."""
    proposed = result.chains["proposal_log_weights"]
    return [
        *_budget(config, result),
        *_undefined(config, found.target, explored.undefined, proposed),
        *_incomplete_search(config, found, explored, tuned, result, log_evidence),
    ]


def of_draws(
    evaluator: Evaluator,
    landmarks: Landmarks,
    drawn: Drawn,
    proposed: np.ndarray,
    evidence: tuple[float, float],
) -> list[Problem]:
    """`evidence` is the log evidence and its error, whether or not the prior is proper."""
    config = evaluator.config
    target = evaluator.target
    x = drawn.x[:, :: 1 + (drawn.x.shape[1] - 1) // 1000]
    return [
        *_missed_modes(config, landmarks.maxima, np.concatenate(x), evidence[0]),
        *_lost_mass(config, landmarks, *evidence),
        *_unsettled(config, target, landmarks.particles, x),
        *_noisy_density(evaluator, landmarks, drawn, evidence[0]),
        *findings.divergences(drawn.stats, proposed, _remedy_for_divergences(target, drawn, x)),
    ]


def of_symmetry(config: Config, is_symmetric: np.ndarray) -> list[Problem]:
    """`is_symmetric` says of each draw whether its image has the same density."""
    share = 1 - is_symmetric.mean()
    if share <= config.diagnosis.most_asymmetric:
        return []
    message = (
        f"The model seemed to have a symmetry, but that fails at {share:.0%} of the draws, so the "
        "copies of its modes have the wrong weights. Raise any max_gradients, and run again."
    )
    return [Problem("inexact_symmetry", message)]


def _budget(config: Config, result: Result) -> Iterator[Problem]:
    if config.search_size < config.diagnosis.least_particles:
        message = (
            f"A search of size {config.search_size} is too small to be sure of every mode. "
            "Raise num_particles, and any max_gradients."
        )
        yield Problem("little_exploration", message)

    cut_short = [name for name, record in result.stages.items() if record["out_of_budget"]]
    if cut_short:
        message = f"max_gradients ran out in these stages: {', '.join(cut_short)}. Raise it."
        yield Problem("out_of_budget", message)


def _undefined(
    config: Config, target: Target, prior: Undefined, proposed: np.ndarray
) -> Iterator[Problem]:
    """Where the density is NaN, the draws treat it as zero, although it is only unknown."""
    is_much = prior.share > config.diagnosis.most_undefined
    failed = np.isnan(proposed).mean()
    if is_much and prior.cause == "domain":
        message = (
            f"The log density of site {prior.site!r} is NaN for {prior.share:.0%} of the prior, "
            "which is cut out of the posterior. Look for a negative scale, or a logarithm or root "
            "of a negative number, and give that quantity a prior that keeps it in range."
        )
    elif is_much and prior.cause == "callback":
        message = (
            f"A callback raised an error or gave NaN for {prior.share:.0%} of the prior, which is "
            "cut out of the posterior. Mend the callback, or keep the prior to where it works."
        )
    elif failed > config.diagnosis.most_failed and posterior_of(target) is not None:
        message = (
            f"The log density is NaN at {failed:.0%} of the points proposed around the draws, so "
            "part of the posterior is cut off. Look for a solver or a factorisation that fails."
        )
    else:
        return
    yield Problem("undefined_density", message)


def _incomplete_search(
    config: Config,
    found: Exploration,
    explored: Explored,
    tuned: Tuned,
    result: Result,
    log_evidence: float,
) -> Iterator[Problem]:
    """Whether there are likely to be modes that the search has not met.

    It counts the modes of the draws, and not the maxima, of which one ridge or wall can have many.
    """
    search = explored.search
    if not search.has_several and not search.overflowed:
        return
    times, log_masses = _by_mode(found, explored, result)
    weights = np.array([mode.weight for mode in result.modes])
    # By Good and Turing's argument, this estimates the mass in modes that were not reached at all.
    # Where there are thousands, a cluster of draws can hold many besides those of its maxima.
    unseen = np.minimum(weights, np.exp(log_masses - log_evidence)) @ (times == 1)

    # Tempering that accounts for the evidence has met the heaviest mode too.
    least = log_evidence - config.diagnosis.lost
    confirmations = times[0] + (found.log_evidence > least)
    is_unconfirmed = search.stopped_short and confirmations < config.search.confirmations

    # With more maxima than were measured, only a flow that fits shows that none is missing.
    if search.overflowed and len(weights) > 2 and tuned.jump_rate < config.adaptation.poor_rate:
        reason = "There are more separate modes than the flow can hold"
    elif unseen > config.diagnosis.most_unseen:
        reason = f"Modes with {unseen:.0%} of the mass were found only once"
    elif is_unconfirmed and log_masses[0] > least:
        reason = f"The search reached its limit with the heaviest mode found {confirmations} times"
    else:
        return
    message = (
        f"{reason}, so others are probably still missing. Raise num_particles, narrow the priors, "
        "or pass guesses as init."
    )
    yield Problem("incomplete_search", message)


def _by_mode(
    found: Exploration, explored: Explored, result: Result
) -> tuple[np.ndarray, np.ndarray]:
    """How often each of a result's modes was found, and the log mass of its maxima.

    A maximum belongs to the mode of the nearest draw. Tempering counts as finding a mode once.
    """
    rows = np.concatenate((result.folded or result).unconstrained)
    every = slice(None, None, 1 + len(rows) // 8000)
    labels = np.argmax([mode.members.ravel()[every] for mode in result.modes], axis=0)

    by_optimiser = np.zeros(len(result.modes), int)
    by_tempering = np.zeros(len(result.modes), bool)
    log_masses = np.full(len(result.modes), -np.inf)
    for maximum, times in zip(found.maxima, explored.search.times_reached, strict=True):
        label = labels[maximum.distances(rows[every]).argmin()]
        by_optimiser[label] += times
        log_masses[label] = np.logaddexp(log_masses[label], maximum.log_mass)
        if found.particles is not None and np.isfinite(found.log_evidence):
            by_tempering[label] |= maximum.holds(found.particles[:, -1]).any()
    return by_optimiser + by_tempering, log_masses


def _missed_modes(
    config: Config, maxima: Sequence[Maximum], rows: np.ndarray, log_evidence: float
) -> Iterator[Problem]:
    """Whether the draws keep away from a maximum whose mass calls for many of them."""
    own = config.diagnosis
    total = np.fmax(log_evidence, total_log_mass(maxima))
    shares = np.exp([maximum.log_mass - total for maximum in maxima])
    seen = np.array([maximum.holds(rows).mean() for maximum in maxima])

    # A share of the draws says little until a mode should have a good many.
    is_lacking = (seen < own.lacking * shares) & (shares * len(rows) > 1 / own.lacking)
    missed = shares[is_lacking].sum()
    if missed > own.most_missed:
        message = (
            f"The search found about {missed:.0%} of the mass in places that the draws do not "
            "reach. Raise max_rounds and num_particles."
        )
        yield Problem("missed_mode", message)


def _lost_mass(
    config: Config, landmarks: Landmarks, log_evidence: float, error: float
) -> Iterator[Problem]:
    surplus = landmarks.log_evidence - log_evidence - 3 * error
    if surplus > config.diagnosis.lost:
        message = (
            f"An earlier stage found e^{surplus:.0f} times more mass than the draws account for, "
            "so a mode was lost. Raise max_rounds and num_particles."
        )
        yield Problem("lost_mass", message)


def _unsettled(
    config: Config, target: Target, particles: np.ndarray | None, x: np.ndarray
) -> Iterator[Problem]:
    """Whether the chains and the particles have different distribution functions."""
    if particles is None or x.shape[1] < LEAST_DRAWS:
        return

    scores = []
    for cut in np.quantile(particles, [0.03, 0.2, 0.5, 0.8, 0.97], axis=0):
        is_below = x <= cut
        of_chains = is_below.mean((0, 1))
        of_particles = np.mean(particles <= cut, axis=0)
        effective = np.minimum(mean_ess(is_below), is_below[..., 0].size)
        # The floor is for the outer levels, where a count is too small to be normal.
        pooled = (of_chains + of_particles) / 2
        variance = np.maximum(pooled * (1 - pooled), 0.04) * (1 / len(particles) + 1 / effective)
        scores.append(np.abs(of_chains - of_particles) / np.sqrt(variance))

    worst = np.max(scores, axis=0)
    if worst.max() > -ndtri(config.diagnosis.false_alarms / (2 * np.size(scores))):
        message = (
            "The chains and the warm-up's particles disagree on "
            f"{target.coordinate_names[worst.argmax()]}, so one of them has not reached the "
            "target. Raise max_rounds and num_particles."
        )
        yield Problem("unsettled", message)


def _noisy_density(
    evaluator: Evaluator, landmarks: Landmarks, drawn: Drawn, log_evidence: float
) -> Iterator[Problem]:
    """Whether rounding error spoils the furthest draws, or hides more mass than they have."""
    rows = np.concatenate(drawn.x[:, :: 1 + drawn.x.size // 10**7])
    median = np.median(rows, axis=0)
    distances = np.abs((rows - median) / rows.std(0)).max(1)
    furthest = rows[np.argsort(-distances)[:8]]

    if rounding.noise(evaluator, furthest, median).max() > 1:
        where = "Some draws lie"
    elif landmarks.noisy_log_mass > log_evidence:
        where = (
            "The search set aside a point that may have more mass than the draws, because it lies"
        )
    else:
        return
    message = (
        f"{where} in or beyond a region where the log density is mostly rounding error. Look for "
        "huge terms that cancel, such as gamma functions of a large concentration, and use a prior "
        "that keeps away from there."
    )
    yield Problem("noisy_density", message)


def _remedy_for_divergences(target: Target, drawn: Drawn, x: np.ndarray) -> str:
    """Name the coordinate in which divergent trees differ most from the draws x, and the side."""
    diverging = drawn.stats["diverging"]
    if not diverging.any():
        return ""
    shift = (drawn.x[diverging].mean(0) - x.mean((0, 1))) / x.std((0, 1))
    axis = int(np.nan_to_num(np.abs(shift)).argmax())
    side = "high" if shift[axis] > 0 else "low"
    return (
        f"They lie mostly where {target.coordinate_names[axis]} is {side}. Raise "
        "target_accept_prob. If it is a scale, give it a prior that keeps it from there."
    )
