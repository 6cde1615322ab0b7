"""Warm-up: fit a flow to a crowd of walkers, move them with it, and fit again."""

import dataclasses
import logging
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from flowlib.inference import ladder, moments
from flowlib.inference.evaluator import Evaluator
from flowlib.inference.evidence import bridge
from flowlib.inference.kernel import Kernel
from flowlib.inference.peaks import Peak, Survey
from flowlib.inference.pieces import Blend, Draws, Shape
from flowlib.inference.tempering import Exploration
from flowlib.progress import Advance
from flowlib.sampling.importance import MAX_PARETO_K, efficiency, pareto_k
from flowlib.targets.base import Density

STEPS = 16  # transitions of each walker in a round
KEPT = 12  # the last of them are fitted to
GOOD_JUMPS = 0.55  # a rate of acceptance that no refit would much improve on
GREAT_JUMPS = 0.7  # the same for the first fit, whose draws are the fewest
COSTLY = 8000  # past this much arithmetic a move, one mode gets half as many walkers

log = logging.getLogger("flowlib")


class Adapted(NamedTuple):
    """The kernel that warm-up settled on, and what its walkers saw."""

    kernel: Kernel
    blend: Blend
    walkers: np.ndarray
    log_evidence: float
    jump_rate: float
    gradients: int


def first_fit(rng: np.random.Generator, survey: Survey, explored: Exploration) -> ladder.Choice:
    """A density for the tempered particles, and for any peaks that they may have missed."""
    log_z = float(np.median(explored.log_evidences))
    peaks = survey.weighty(log_z)
    # A lone peak of about the right mass is most likely the mode that tempering found too.
    found = len(peaks) == 1 and peaks[0].log_mass < log_z + 2
    return _fit(rng, survey, explored.history, [] if found else peaks, log_z)


def adapt(
    rng: np.random.Generator,
    density: Density,
    survey: Survey,
    explored: Exploration,
    blend: Blend,
    *,
    lanes: int,
    max_rounds: int,
    advance: Advance,
) -> Adapted:
    """Alternate fits and moves until the jumps are good, or have stopped getting better."""
    history, log_z = explored.history, float(np.median(explored.log_evidences))
    shape: Shape | None = None
    best: Adapted | None = None
    step, gradients, stale = history.shape[2] ** -0.25, 0, 0
    lacking: list[Peak] = []
    costly = survey.evaluate.cost + history.shape[2] ** 2 > COSTLY
    if costly and len(explored.log_evidences) > 2 and len(survey.weighty(log_z)) < 2:
        history = history[:, ::2]
    for index in range(max_rounds):
        if index:
            blend = _fit(rng, survey, history, lacking, log_z).blend
        shape = blend.shape(shape)
        kernel = Kernel(density, blend.to_flow(shape), step, 24)
        kernel, spent = tune(rng, kernel, history[-1], lanes)
        trace = kernel.run(rng, history[-1], STEPS, lanes)
        gradients += spent + trace.gradients
        drift, history, step = _drift(history[-1], trace.x[-1]), trace.x[-KEPT:], kernel.step_size
        estimate, error = bridge(trace.proposed.ravel(), trace.log_weight[-KEPT:].T)
        # Evidence that keeps rising means that the walkers keep finding mass, as down a neck.
        rising = index > 0 and estimate - log_z > max(0.03, 5 * error) and not lacking
        log_z = estimate if error < 1 else log_z
        lacking = missed(survey, blend, trace.x[-1], trace.log_p[-1], log_z)
        rate = float(trace.jump_rate[-KEPT:].mean())
        settled = drift < 1 and not lacking and not rising
        # A flow fitted while the walkers were still on the move is no yardstick.
        stale = stale + 1 if settled and best and rate < 1.2 * best.jump_rate + 0.01 else 0
        if best is None or not settled or rate > best.jump_rate:
            best = Adapted(kernel, blend, trace.x[-1], log_z, rate, 0)
        log.debug(
            "round %d: %d pieces in %s, jumps %.2f, step %.2g, drift %.2g, log Z %.3f, missed %d",
            index, len(blend.pieces), shape, rate, step, drift, estimate, len(lacking),
        )  # fmt: skip
        advance(0, f"fit {index + 1}: {rate:.0%} of jumps accepted")
        good = (
            rate > (GOOD_JUMPS if index else GREAT_JUMPS)
            and trusted(trace.proposed, trace.log_weight[-1])
            and settled
        )
        if good or stale >= (1 if rate > 0.15 else 2):
            break
    assert best is not None
    return best._replace(walkers=history[-1], log_evidence=log_z, gradients=gradients)


def tune(rng: np.random.Generator, kernel: Kernel, x: np.ndarray, lanes: int) -> tuple[Kernel, int]:
    """The kernel with a step size at which four local moves in five are accepted."""
    spent = 0
    for _ in range(10):
        # Short paths are enough to show the energy error.
        trial = dataclasses.replace(kernel, max_leapfrogs=6)
        trace = trial.run(rng, x[rng.choice(len(x), 64 * 4)], 1, lanes)
        spent += trace.gradients
        rate = np.nan_to_num(np.nanmean(np.append(trace.local_rate, 0.8)))
        factor = float(np.clip(np.sqrt(0.2 / (1.001 - rate)), 0.2, 1.6)) / (3 if rate < 0.3 else 1)
        step = float(np.clip(kernel.step_size * factor, 1e-5, 1.0))
        done = abs(np.log(step / kernel.step_size)) < 0.15
        kernel = dataclasses.replace(kernel, step_size=step)
        if done:
            break
    # Where jumps do the work, long local paths would only cost time.
    if trace.jump_rate.mean() > 0.3:
        return dataclasses.replace(kernel, max_leapfrogs=3), spent
    return kernel, spent


def trusted(proposed: np.ndarray, visited: np.ndarray) -> bool:
    """Whether the flow vouches for the tails: even weights, at its draws and the chains'."""
    share, mean = efficiency(proposed), logsumexp(proposed) - np.log(proposed.size)
    even = share > 0.4 or (share > 0.02 and pareto_k(proposed) < MAX_PARETO_K)
    return even and bool(np.mean(visited > mean + np.log(1000)) < 0.01)


def missed(
    survey: Survey, blend: Blend, x: np.ndarray, log_p: np.ndarray, log_z: float
) -> list[Peak]:
    """The peaks with a thousandth of the mass that the flow covers far worse than it covers x."""
    usual = np.quantile(log_p - blend.log_prob(x), 0.9)
    return [
        peak
        for peak in survey.weighty(log_z)
        if peak.log_mass > log_z + np.log(1e-3)
        and np.median(excess(survey.evaluate, blend, peak.draws[:: len(peak.draws) // 32]))
        > max(usual, log_z) + 3
    ]


def excess(evaluate: Evaluator, blend: Blend, x: np.ndarray) -> np.ndarray:
    """log p̃ − log q."""
    return evaluate(x).total - blend.log_prob(x)


def _fit(
    rng: np.random.Generator, survey: Survey, history: np.ndarray, lacking: list[Peak], log_z: float
) -> ladder.Choice:
    peaks = survey.weighty(log_z)
    train, held = _gather(rng, survey.evaluate, history, peaks, lacking, log_z)
    # Peaks are a good start for a mixture only if they hold most of the mass.
    telling = logsumexp([-np.inf, *(peak.log_mass for peak in peaks)]) > log_z - 1
    return ladder.choose(train, held, peaks if telling else [])


def _gather(
    rng: np.random.Generator,
    evaluate: Evaluator,
    history: np.ndarray,
    peaks: list[Peak],
    lacking: list[Peak],
    log_z: float,
) -> tuple[Draws, Draws]:
    """Draws to fit to and draws to judge by: the walkers' paths, and a few from every peak.

    The peaks keep a small weight in every round, so that no mode is lost by chance.
    """
    steps, walkers, dim = history.shape
    rows, weights = [history.reshape(-1, dim)], [np.full(steps * walkers, 1 / (steps * walkers))]
    # Resampling keeps relatives side by side, so whole stretches are held out.
    held = [np.tile(np.arange(walkers) * 20 // walkers % 5 == 0, steps)]
    if len(peaks) > 1 or lacking:
        masses = np.array([peak.log_mass for peak in peaks])
        shares = np.exp(masses - max(log_z, logsumexp(masses)))
        floors = 0.02 * softmax(masses / 2) * min(1, 3 * shares.sum())
        for peak, share, floor in zip(peaks, shares, floors, strict=True):
            boost = any(peak is other for other in lacking) * (
                0.5 if masses.max() < log_z + 3 else 5
            )
            rows.append(peak.draws)
            weights.append(np.full(len(peak.draws), (floor + boost * share) / len(peak.draws)))
            held.append(rng.random(len(peak.draws)) < 0.2)
    x, weight, is_held = map(np.concatenate, (rows, weights, held))
    values = evaluate(x)
    everything = Draws(
        x, weight, values.total, values.gradient, _independent(history) * len(x) / len(rows[0])
    )
    usable = np.isfinite(values.total)
    train, rest = (everything.reweighted(1.0 * (usable & side)) for side in (~is_held, is_held))
    return train, rest


def _independent(history: np.ndarray) -> float:
    """Roughly how many independent draws the paths are worth, from the means of batches."""
    centre, spread = moments.centre_and_spread(history[-1])
    u = ((history - centre) / spread).clip(-3, 3)
    means = np.array([batch.mean((0, 1)) for batch in np.array_split(u, 16, axis=1)])
    worth = 16 / np.mean(means.var(0, ddof=1) / (u.var((0, 1)) + 1e-12) + 1e-12)
    return float(np.clip(worth, history.shape[1] / 4, 0.8 * u[..., 0].size))


def _drift(before: np.ndarray, after: np.ndarray) -> float:
    """How far the crowd's quantiles moved, where 1 is the most that chance would explain."""
    levels = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
    found = (after <= np.quantile(before, levels, axis=0)[:, None]).mean(1).T
    scores = (found - levels) / np.sqrt(2 * levels * (1 - levels) / len(before))
    return float(np.abs(scores).max() / (1.5 + np.sqrt(2 * np.log(scores.size))))
