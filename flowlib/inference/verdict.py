"""The checks that chain diagnostics cannot make: whether the draws cover all that was found."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, ndtri

from flowlib.inference.adaptation import Adapted, excess, missed
from flowlib.inference.peaks import Survey
from flowlib.inference.tempering import Exploration
from flowlib.sampling.problems import Problem
from flowlib.sampling.statistics import mean_ess

LEAST_PARTICLES = 256
MAX_EVIDENCE_ERROR = 0.05
LEVELS = (0.03, 0.2, 0.5, 0.8, 0.97)  # the quantiles at which chains and walkers are compared
FALSE_ALARMS = 1e-4  # the chance that right chains fail any of those comparisons


class Witnesses(NamedTuple):
    """What exploration and warm-up saw, against which the chains are checked."""

    walkers: np.ndarray
    log_evidences: np.ndarray
    problems: tuple[Problem, ...]


def review(survey: Survey, explored: Exploration, adapted: Adapted) -> Witnesses:
    """The problems that are known before any chain is run."""
    found = []
    x, log_z, blend = adapted.walkers, adapted.log_evidence, adapted.blend
    log_p = survey.evaluate(x).total
    if len(x) < LEAST_PARTICLES:
        message = f"{len(x)} particles are too few to vouch for every mode. Raise num_particles."
        found.append(Problem("little_exploration", message))
    if lacking := missed(survey, blend, x, log_p, log_z):
        share = np.exp(logsumexp([peak.log_mass for peak in lacking]) - log_z)
        message = (
            f"{len(lacking)} modes with about {share / (1 + share):.1%} of the mass were found, "
            "but the flow does not reach them. Raise max_rounds and num_particles."
        )
        found += [Problem("missed_mode", message)] * bool(share > 5e-3)

    # A mode that one climb met, and tempering did not, was met by luck; and by Good and Turing's
    # argument the share of such modes estimates the share of those not met at all.
    tempered = explored.history[-1]
    lucky = [
        peak.log_mass
        for peak in survey.weighty(log_z)
        if peak.hits <= 1 and not _reached(peak.x, peak.factor, tempered)
    ]
    beyond = 0.0
    # With more peaks than were examined, only a flow that fits can vouch for the rest.
    swamped = len(survey.unexamined) > 32 and adapted.jump_rate < 0.15

    if len(survey.unexamined):
        usual = max(np.quantile(log_p - blend.log_prob(x), 0.9), log_z)
        beyond = float(np.mean(excess(survey.evaluate, blend, survey.unexamined[:512]) > usual + 5))
    if np.exp(logsumexp([-np.inf, *lucky]) - log_z) > 0.03 or beyond > 0.1 or swamped:
        message = (
            "Independent searches keep finding different modes, so some are probably still "
            "missing. Raise num_particles, or remove a symmetry from the model."
        )
        found.append(Problem("incomplete_search", message))
    return Witnesses(x, explored.log_evidences, tuple(found))


def cross_examine(
    witnesses: Witnesses,
    x: np.ndarray,
    diverging: np.ndarray,
    evidence: tuple[float, float],
    *,
    flow_trusted: bool,
    names: list[str],
) -> list[Problem]:
    """The problems of chains shaped (chain, draw, dim)."""
    found = list(witnesses.problems)
    if x.shape[1] >= 8:
        scores = _disagreement(x[:, :: max(1, x.shape[1] // 1000)], witnesses.walkers)
        if scores.max() > -ndtri(FALSE_ALARMS / (2 * len(LEVELS) * len(scores))):
            message = (
                f"The chains and the warm-up's walkers disagree on {names[scores.argmax()]}, so "
                "one of them has not reached the target. Raise max_rounds and num_particles."
            )
            found.append(Problem("unsettled", message))
    log_z, error = evidence
    # An unbiased estimate exceeds e⁵ times its mean less than once in 148 runs.
    if (surplus := np.sort(witnesses.log_evidences)[-1] - log_z - 3 * error) > 5:
        message = (
            f"Exploration found e^{surplus:.0f} times more mass than the draws account for, so a "
            "mode was lost. Raise max_rounds and num_particles."
        )
        found.append(Problem("lost_mass", message))
    if not flow_trusted and diverging.mean() > 0.005:
        message = (
            f"The flow does not cover the target's tails, and {diverging.mean():.1%} of local "
            "moves diverged, so the draws may miss a narrow region. Reparameterise the model, for "
            "example with non-centred scales."
        )
        found.append(Problem("divergences", message))
    return found


def evidence_problem(error: float) -> list[Problem]:
    """Past this error, the error itself is not to be trusted."""
    if error <= MAX_EVIDENCE_ERROR:
        return []
    message = (
        f"The log evidence is uncertain (±{error:.2g}) because the flow fits loosely; the draws "
        "are checked separately. Call extend, or raise max_rounds."
    )
    return [Problem("imprecise_evidence", message)]


def _reached(centre: np.ndarray, factor: np.ndarray, x: np.ndarray) -> bool:
    distances = np.sum(np.linalg.solve(factor, (x - centre).T) ** 2, axis=0)
    return bool(distances.min() < 2 * len(centre) + 6)


def _disagreement(x: np.ndarray, walkers: np.ndarray) -> np.ndarray:
    """For each coordinate, the largest z-score between the two sets' distribution functions."""
    scores = []
    for cut in np.quantile(walkers, LEVELS, axis=0):
        below, share = x <= cut, (walkers <= cut).mean(0)
        effective = np.minimum(mean_ess(below), below[..., 0].size)
        pooled = (below.mean((0, 1)) + share) / 2
        variance = np.maximum(pooled * (1 - pooled), 0.02) * (1 / len(walkers) + 1 / effective)
        scores.append(np.abs(below.mean((0, 1)) - share) / np.sqrt(variance))
    return np.max(scores, axis=0)
