"""The verdict of `infer`: the checks that chain diagnostics cannot make.

Every problem that is particular to `infer` is made here, from the draws and the stages' records.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from flowlib.inference import maxima
from flowlib.inference.adaptation import Tuned
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.exploration import Exploration
from flowlib.inference.maxima import Maximum
from flowlib.inference.meter import Meter
from flowlib.inference.sampling import Drawn
from flowlib.inference.search import CONFIRMED
from flowlib.models.targets import posterior_of
from flowlib.results.problems import Problem
from flowlib.results.statistics import LEAST_DRAWS, mean_ess
from flowlib.sampling import findings
from flowlib.targets.base import Target

LEAST_PARTICLES = 128  # `num_particles`; with fewer, an empty list of problems would mean little
MOST_UNSEEN = 0.03  # the share of the mass in modes that were met only once
MOST_MISSED = 0.01  # the share of the mass in modes that were found, and that the draws lack
MISSED = 0.1  # of the draws that a mode's mass calls for, below which they lack it
SWAMPED_JUMPS = (
    0.15  # with more maxima than were measured, only a flow that fits can vouch for them
)
LOST = 5.0  # nats. An unbiased estimate exceeds e⁵ times its mean less than once in 148 runs.
LEVELS = (0.03, 0.2, 0.5, 0.8, 0.97)  # the quantiles at which chains and the crowd are compared
FALSE_ALARMS = 1e-4  # the chance that right chains fail any of those comparisons
COMPARED_DRAWS = 1000  # of each chain
MOST_UNDEFINED = 0.02  # the share of the prior in which the density may be NaN by mistake
# The share of the flow's proposals at which it may be NaN for any reason. Some have heavy tails,
# and land where a right model's solver fails.
MOST_FAILED = 0.05
# Rounding noise is looked for on the way to the furthest draws, by a step of this many deviations
# to either side. A smooth density is straight over such a step.
FURTHEST, ON_THE_WAY, TINY_STEP = 8, (0.8, 0.9, 1.0), 1e-7
MOST_NOISE, NOISE_SHARE = 1.0, 0.1  # in nats, and as a share of the drop from the other draws
# The problems that `of_draws` finds. More draws can cure them, so `extend` looks for them again.
OF_DRAWS = "missed_mode", "lost_mass", "unsettled", "noisy_density", "divergences"


class Landmarks(NamedTuple):
    """What the stages before sampling saw of the posterior, to compare the draws with."""

    maxima: tuple[Maximum, ...]
    log_evidence: float
    """Tempering's rough estimate, or −inf."""
    particles: np.ndarray | None
    """Where the particles of the warm-up ended, if it had any."""


def of_search(
    target: Target,
    found: Exploration,
    tuned: Tuned,
    stages: Mapping[str, Any],
    proposed: np.ndarray,
    log_evidence: float,
) -> list[Problem]:
    """The reasons to doubt the search and the density itself, which no more draws would remove.

    `proposed` holds the log weights of the flow's proposals.
    """
    return [
        *_budget(stages),
        *_undefined(target, stages["explore"].undefined, proposed),
        *_search(found, stages["explore"], tuned, log_evidence),
    ]


def of_draws(
    target: Target,
    landmarks: Landmarks,
    drawn: Drawn,
    proposed: np.ndarray,
    evidence: tuple[float, float],
) -> list[Problem]:
    """`evidence` is the log evidence and its error, whether or not the prior is proper."""
    return [
        *_missed_modes(landmarks, drawn.x, *evidence),
        *_lost_mass(landmarks, *evidence),
        *_unsettled(target, landmarks.particles, drawn.x),
        *_noisy_density(target, drawn),
        *findings.divergences(drawn.stats, proposed, _remedy_for_divergences(target, drawn)),
    ]


def unseen_share(found: Exploration, times_found: np.ndarray, log_evidence: float) -> float:
    """The share of the mass in modes that one search met, and tempering did not.

    By Good and Turing's argument it estimates the share in modes like them that none met.
    """
    tempered = found.particles[:, -1] if np.isfinite(found.log_evidence) else found.starts[:0]
    lucky = [
        maximum
        for maximum, times in zip(found.maxima, times_found, strict=False)
        if times == 1 and not maximum.holds(tempered).any()
    ]
    return float(min(1, np.exp(maxima.total_log_mass(lucky) - log_evidence)))


def _budget(stages: Mapping[str, Any]) -> Iterator[Problem]:
    explored = stages["explore"]
    if explored.num_particles < LEAST_PARTICLES:
        message = (
            f"A search of size {explored.num_particles} is too small to vouch for every mode. "
            "Raise num_particles, and any max_gradients."
        )
        yield Problem("little_exploration", message)
    if cut_short := [name for name, record in stages.items() if record.out_of_budget]:
        message = f"max_gradients ran out in these stages: {', '.join(cut_short)}. Raise it."
        yield Problem("out_of_budget", message)


def _noisy_density(target: Target, drawn: Drawn) -> Iterator[Problem]:
    """Whether some draws lie in, or beyond, a region where the density is mostly rounding error."""
    rows = np.concatenate(drawn.x[:, :: 1 + drawn.x.size // 10**7])
    median, spread = np.median(rows, axis=0), rows.std(0)
    distances = np.abs((rows - median) / spread).max(1)
    furthest = rows[np.argsort(-distances)[:FURTHEST]]
    points = np.concatenate([median + share * (furthest - median) for share in ON_THE_WAY])

    step = TINY_STEP * spread
    heights = Evaluator.of(target, Meter()).values(
        np.vstack([points - step, points, points + step])
    )
    below, here, above = np.split(heights, 3)
    with np.errstate(invalid="ignore"):  # outside a support the heights are −inf
        noise = np.abs(below - 2 * here + above)
    drop = np.abs(here - np.median(drawn.stats["lp"]))
    if np.any(np.isfinite(noise) & (noise > np.maximum(MOST_NOISE, NOISE_SHARE * drop))):
        message = (
            "Some draws lie in or beyond a region where the log density is mostly rounding error. "
            "Look for huge terms that cancel, such as gamma functions of a large concentration, "
            "and use a prior that keeps away from there."
        )
        yield Problem("noisy_density", message)


def _undefined(target: Target, prior: tuple[str, float], proposed: np.ndarray) -> Iterator[Problem]:
    (site, share), failed = prior, np.isnan(proposed).mean()
    if share > MOST_UNDEFINED:
        message = (
            f"The log density of site {site!r} is NaN for {share:.0%} of the prior, which is cut "
            "out of the posterior. Look for a negative scale, or a logarithm or root of a negative "
            "number, and give that quantity a prior that keeps it in range."
        )
        yield Problem("undefined_density", message)
    elif failed > MOST_FAILED and posterior_of(target) is not None:
        message = (
            f"The log density is NaN at {failed:.0%} of the points proposed around the draws, so "
            "part of the posterior is cut off. Look for a solver or a factorisation that fails."
        )
        yield Problem("undefined_density", message)


def _search(
    found: Exploration, explored: Any, tuned: Tuned, log_evidence: float
) -> Iterator[Problem]:
    searched, reason = explored.searched, ""
    # Tempering that accounts for the evidence has met the heaviest mode too.
    confirmations = int(found.log_evidence > log_evidence - LOST) + sum(searched.times_found[:1])
    if searched.overflowed and tuned.jump_rate < SWAMPED_JUMPS and len(tuned.proposal.weights) > 2:
        reason = "There are more separate modes than the flow can hold"
    elif not found.maxima or not searched.several:
        return
    elif (unseen := unseen_share(found, searched.times_found, log_evidence)) > MOST_UNSEEN:
        reason = f"Modes with {unseen:.0%} of the mass were met by one search alone"
    elif searched.ran_out and confirmations < CONFIRMED:
        reason = (
            f"The search reached its limit with the heaviest mode met only {confirmations} times"
        )
    if reason:
        message = (
            f"{reason}, so others are probably still missing. Raise num_particles, narrow the "
            "priors, or pass guesses as init."
        )
        yield Problem("incomplete_search", message)


def _missed_modes(
    found: Landmarks, x: np.ndarray, log_evidence: float, error: float
) -> Iterator[Problem]:
    rows = np.concatenate(x[:, :: -(-x.shape[1] // COMPARED_DRAWS)])
    total = max(log_evidence if error < 1 else -np.inf, maxima.total_log_mass(found.maxima))
    shares = np.exp([maximum.log_mass - total for maximum in found.maxima])
    seen = np.array([maximum.holds(rows).mean() for maximum in found.maxima])
    # A share of the draws says little until a mode should have a good many.
    lacking = (seen < MISSED * shares) & (shares * len(rows) > 1 / MISSED) & (error < 1)
    if shares[lacking].sum() > MOST_MISSED:
        message = (
            f"{lacking.sum()} modes with about {shares[lacking].sum():.0%} of the mass were found, "
            "but the draws do not reach them. Raise max_rounds and num_particles."
        )
        yield Problem("missed_mode", message)


def _lost_mass(found: Landmarks, log_evidence: float, error: float) -> Iterator[Problem]:
    if (surplus := found.log_evidence - log_evidence - 3 * error) > LOST:
        message = (
            f"Tempering found e^{surplus:.0f} times more mass than the draws account for, so a "
            "mode was lost. Raise max_rounds and num_particles."
        )
        yield Problem("lost_mass", message)


def _unsettled(target: Target, particles: np.ndarray | None, x: np.ndarray) -> Iterator[Problem]:
    if particles is None or x.shape[1] < LEAST_DRAWS:
        return
    scores = disagreement(x[:, :: max(1, x.shape[1] // COMPARED_DRAWS)], particles)
    if scores.max() > -ndtri(FALSE_ALARMS / (2 * len(LEVELS) * len(scores))):
        message = (
            f"The chains and the warm-up's particles disagree on "
            f"{target.coordinate_names[scores.argmax()]}, so one of them has not reached the "
            "target. Raise max_rounds and num_particles."
        )
        yield Problem("unsettled", message)


def disagreement(x: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """For each coordinate, the largest z-score between the two sets' distribution functions."""
    scores = []
    for cut in np.quantile(crowd, LEVELS, axis=0):
        below, share = x <= cut, (crowd <= cut).mean(0)
        effective = np.minimum(mean_ess(below), below[..., 0].size)
        pooled = (below.mean((0, 1)) + share) / 2
        # The floor is for the outer levels, where a count is too small to be normal.
        variance = np.maximum(pooled * (1 - pooled), 0.04) * (1 / len(crowd) + 1 / effective)
        scores.append(np.abs(below.mean((0, 1)) - share) / np.sqrt(variance))
    return np.max(scores, axis=0)


def _remedy_for_divergences(target: Target, drawn: Drawn) -> str:
    """Name the coordinate in which divergent trees differ most from the rest, and on which side."""
    diverging = drawn.stats["diverging"]
    if not diverging.any():
        return ""
    x = drawn.x[:, :: max(1, drawn.x.shape[1] // COMPARED_DRAWS)]
    lean = (drawn.x[diverging] - x.mean((0, 1))).mean(0) / x.std((0, 1))
    axis = int(np.nan_to_num(np.abs(lean)).argmax())
    side = "high" if lean[axis] > 0 else "low"
    return (
        f"They lie mostly where {target.coordinate_names[axis]} is {side}. Raise "
        "target_accept_prob. If it is a scale, give it a prior that keeps it from there; if the "
        "density has a hard edge there, make that a constraint of the site."
    )
