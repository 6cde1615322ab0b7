"""The things that a round of the search does. Each takes its state, and returns a new one."""

import dataclasses
from typing import NamedTuple

import numpy as np

from flowlib.fitting.regression import moments
from flowlib.inference import loops, rounding
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.search import maxima, screening, symmetries
from flowlib.inference.search.optimiser import optimise
from flowlib.inference.search.state import PENDING, Ends, Found, examine
from flowlib.inference.starts import Reference

# Starts that are not independent of each other share an origin, and so confirm nothing.
ON_LINES, GUESSED, RETRIED = -1, -2, -3


class Round(NamedTuple):
    """The size of a round, and what it draws on."""

    num_starts: int
    num_screened: int
    num_hop_points: int
    reference: Reference
    pool: np.ndarray
    """Draws of the base."""
    guesses: np.ndarray
    """Points that there is some reason to try."""


def try_guesses(rng: np.random.Generator, evaluator: Evaluator, found: Found, own: Round) -> Found:
    """Optimise from the user's guesses, and from points that are known to be valid."""
    return _locally(rng, evaluator, found, own, own.guesses, np.full(len(own.guesses), GUESSED))


def scatter(rng: np.random.Generator, evaluator: Evaluator, found: Found, own: Round) -> Found:
    """Optimise from starts all over the base."""
    starts = own.reference.scattered(rng, evaluator.target, own.num_starts)
    # First steps of many lengths: short ones stay in their basin, and long ones roam.
    steps = first_steps(rng, starts, own.pool, -3, -0.5)
    found, _ = _optimised(rng, evaluator, found, own, starts, steps)
    return found


def screen_space(rng: np.random.Generator, evaluator: Evaluator, found: Found, own: Round) -> Found:
    """Optimise from points that are higher than the known maxima explain."""
    config = evaluator.config
    known = found.weighty_maxima(config)
    if not config.use.screening_space or not known or not evaluator.allows_values(own.num_screened):
        return found

    # Leave unconfirmed maxima out, so that screening can find them again and confirm them.
    is_confirmed = found.times_reached(config) >= config.search.confirmations
    known = [known[index] for index in np.flatnonzero(is_confirmed)] or known
    count = 3 * own.num_screened // 4
    starts = screening.unexplained(rng, evaluator, known, own.pool, count)
    found = dataclasses.replace(found, num_screened=found.num_screened + count)
    return _locally(rng, evaluator, found, own, starts)


def screen_lines(rng: np.random.Generator, evaluator: Evaluator, found: Found, own: Round) -> Found:
    """Optimise from other peaks on the coordinate lines through a known maximum."""
    known = found.weighty_maxima(evaluator.config)
    count = own.num_screened // 4
    if not evaluator.config.use.screening_lines or not known or not evaluator.allows_values(count):
        return found

    through = known[rng.integers(len(known))].x
    starts = screening.along_lines(rng, evaluator, through, own.pool, count)
    found = dataclasses.replace(found, num_screened=found.num_screened + count)
    # Lines through one maximum would meet the same others every time, so all count as one start.
    return _locally(rng, evaluator, found, own, starts, np.full(len(starts), ON_LINES))


def hop(rng: np.random.Generator, evaluator: Evaluator, found: Found, own: Round) -> Found:
    """Basin hopping: from a few ends, redraw one block and optimise, for as long as that gains."""
    config = evaluator.config
    latest = np.arange(len(found.ends.x))[-own.num_starts :]
    if not config.use.basin_hopping or not len(latest):
        return found

    # The best of each of several batches, so that they are independent of each other.
    batches = np.array_split(latest, min(config.search.hoppers, len(latest)))
    hoppers = found.ends.take(np.array([b[found.ends.height[b].argmax()] for b in batches]))
    for _ in range(config.search.most_hops):
        count = own.num_hop_points * len(hoppers.x)
        if not count or not evaluator.allows_values(count):
            break
        size = min(own.num_hop_points, 8 * len(own.pool))
        pool = own.reference.finite_draws(rng, evaluator.target, size)
        starts = [screening.redrawn(rng, evaluator, x, pool, own.num_hop_points) for x in hoppers.x]
        origins = np.repeat(hoppers.origin, [len(rows) for rows in starts])

        found = dataclasses.replace(found, num_screened=found.num_screened + count)
        x = np.concatenate(starts)
        steps = first_steps(rng, x, pool)
        found, ends = _optimised(rng, evaluator, found, own, x, steps, origins)
        hoppers = _improved(hoppers, ends)
    return found


def retry_cut_off(
    rng: np.random.Generator, evaluator: Evaluator, found: Found, own: Round
) -> Found:
    """Optimise, with a higher limit on the density's loops, from points that come near that limit.

    They are runs that may have stalled against it, and draws of the base beyond it. If any leads to
    a high point that needs the higher limit, that limit stays.
    """
    config = evaluator.config
    while found.max_iterations < loops.NO_LIMIT and evaluator.meter.allows(own.num_starts):
        hurried = evaluator.limited(found.max_iterations // 4)
        limit = min(config.preparation.headroom * found.max_iterations, loops.NO_LIMIT)
        patient = evaluator.limited(limit)

        highest = found.ends.x[np.argsort(-found.ends.height)]
        candidates = highest[: own.num_starts], own.pool[: own.num_starts]
        starts = np.concatenate([x[~loops.finishes(hurried, x)][:4] for x in candidates])
        steps = first_steps(rng, starts, own.pool)
        origins = np.full(len(starts), RETRIED)
        retried, ends = _optimised(rng, patient, found, own, starts, steps, origins)

        is_high = ends.height > retried.least_height(config)
        if loops.finishes(hurried, ends.x[is_high]).all():
            return retried
        found = dataclasses.replace(retried, max_iterations=limit)
    return found


def find_symmetries(
    rng: np.random.Generator, evaluator: Evaluator, found: Found, own: Round
) -> Found:
    """Look for symmetries. If they or their region have changed, sort all the ends afresh."""
    known = found.weighty_maxima(evaluator.config)
    if not known or not evaluator.allows_values(own.num_starts):
        return found
    symmetry = symmetries.find(evaluator, known[0], found.ends)
    cost = len(known) * maxima.measuring_cost(evaluator.target.dim)
    if symmetry.same_as(found.symmetry) or not evaluator.meter.allows(cost):
        return found

    ends = dataclasses.replace(found.ends, owner=np.full(len(found.ends.x), PENDING))
    found = dataclasses.replace(found, ends=ends, maxima=(), symmetry=symmetry, overflowed=False)
    return examine(rng, evaluator, found)


def first_steps(
    rng: np.random.Generator,
    starts: np.ndarray,
    pool: np.ndarray,
    least: float = -4,
    most: float = -3,
) -> np.ndarray:
    """First steps for the optimiser, between these powers of ten of the pool's spread.

    Under a vague prior that spread is far too long for a start near the origin.
    """
    _, spread = moments.centre_and_spread(pool)
    return np.minimum(spread, np.abs(starts) + 1) * 10 ** rng.uniform(least, most, (len(starts), 1))


def _locally(
    rng: np.random.Generator,
    evaluator: Evaluator,
    found: Found,
    own: Round,
    starts: np.ndarray,
    origins: np.ndarray | None = None,
) -> Found:
    """The state after optimising with short first steps, so that each run keeps to its basin."""
    steps = first_steps(rng, starts, own.pool)
    found, _ = _optimised(rng, evaluator, found, own, starts, steps, origins)
    return found


def _optimised(
    rng: np.random.Generator,
    evaluator: Evaluator,
    found: Found,
    own: Round,
    starts: np.ndarray,
    steps: np.ndarray,
    origins: np.ndarray | None = None,
) -> tuple[Found, Ends]:
    """The state after optimising from these starts, and their ends alone.

    Each start is independent of all others, unless `origins` says which it follows from.
    """
    meter = evaluator.meter
    if not len(starts) or not meter.allows(len(starts)):
        return found, found.ends.take(np.zeros(0, int))
    is_shown = origins is None and not found.paths.size
    if origins is None:
        origins = found.num_starts + np.arange(len(starts))

    reserve = maxima.measuring_cost(evaluator.target.dim)
    x, height, scale, converged, paths = optimise(
        evaluator.gradients,
        starts,
        steps,
        allows=lambda gradients: meter.allows(gradients + reserve),
        num_paths=48 if is_shown else 0,
    )
    if paths.size:
        shown = np.unique(np.geomspace(1, len(paths), 30).astype(int)) - 1
        found = dataclasses.replace(found, paths=paths[shown])

    # A run that has not converged is on its way to a maximum that others reach, or down a neck. It
    # is kept only if it is the highest so far, as the only one in a narrow valley may be.
    ends = Ends(x, height, scale, converged, origins, np.full(len(starts), PENDING))
    is_kept = ends.converged | (ends.height >= found.ends.height.max(initial=ends.height.max()))
    ends = ends.take(is_kept & np.isfinite(ends.height))

    # Far outside a prior, overflow makes heights of 10¹⁰⁰. Those are no sign of a missing mode.
    centre, spread = moments.centre_and_spread(own.pool)
    is_beyond = np.abs(ends.x - centre) > evaluator.config.search.remote * spread
    is_remote = (is_beyond & ~own.reference.free).any(1)
    noise = rounding.noise(evaluator, ends.x, centre, is_remote)
    # The optimiser has picked the extreme of the noise, of which a few steps show only a little.
    rough_masses = ends.height - 100 * noise + np.log(ends.scale).sum(1)
    noisy_masses = rough_masses[(noise > 0) & ~is_remote]
    ends = ends.take(noise == 0)
    found = dataclasses.replace(
        found,
        ends=found.ends.then(ends),
        num_starts=found.num_starts + len(starts),
        noisy_log_mass=float(noisy_masses.max(initial=found.noisy_log_mass)),
    )
    return examine(rng, evaluator, found), ends


def _improved(hoppers: Ends, ends: Ends) -> Ends:
    """The highest of each hopper's new ends, for those that have gained."""
    rows = []
    for origin, height in zip(hoppers.origin, hoppers.height, strict=True):
        better = np.flatnonzero((ends.origin == origin) & (ends.height > height + 0.01))
        if len(better):
            rows.append(better[ends.height[better].argmax()])
    return ends.take(np.array(rows, int))
