"""The search for maxima: waves of climbs, for as long as they bring news.

Climbing finds a mode by the size of its basin, where tempering weighs it by its volume. So the two
fail differently: tempering starves a mode that is narrow, and climbing misses mass that has no
maximum.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
from scipy.special import logsumexp

from flowlib.fitting.regression import moments
from flowlib.flows.parts import Part
from flowlib.inference import maxima, screening, symmetry
from flowlib.inference.climbing import Ends, climb
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.maxima import Maximum
from flowlib.inference.meter import OutOfBudget
from flowlib.inference.reference import Reference
from flowlib.inference.settings import Effort, Settings
from flowlib.inference.splitting import MAX_COMPONENTS
from flowlib.inference.symmetry import Symmetry
from flowlib.models.targets import posterior_of
from flowlib.targets.base import Target

ORIGIN_DRAWS = 64
POOL = 2048  # draws of the base
CONFIRMED = 3  # independent searches that must meet the heaviest mode
# By Good and Turing's argument, the share of mass in modes that were met once estimates the share
# in modes like them that were not met at all.
MOST_UNSEEN = 0.01
# A maximum this many nats below a weighty one, and as many again for each dimension, would need
# e⁵ times its width in every direction to matter.
TOO_LOW, TOO_LOW_PER_DIMENSION = 10, 5
SAME_HEIGHT = 1e-3  # nats, by which maxima too low to be measured are told apart
RUGGED = 0.1  # the share of climbs that end where no other did, in a density with very many maxima
RUGGED_SHARE = 1 / 16  # of the most that a search may spend, which such a density gets at least
WAVE_SCREENING = 6  # times the first: with several maxima, others are likely
HOPPERS, MOST_HOPS = 6, 6  # points in each wave that hop from basin to basin, and their hops
HOP_POINTS = 32  # screened for one hop in the first wave, for each of that wave's climbs
IMPROVEMENT = 0.01  # nats
PICTURED_CLIMBS, PICTURED_STEPS = 48, 30


class Searched(Part):
    """What the search for maxima did."""

    climbs: int
    screened: int
    waves: int
    several: bool
    """Whether it met more than one maximum, however low."""
    times_found: Any
    """For each weighty maximum, how many independent searches met it."""
    overflowed: bool
    """Whether there were high maxima for which there was no room."""
    ran_out: bool
    """Whether it stopped at its limit, and not because it had nothing more to find."""
    out_of_budget: bool
    paths: Any
    """Some of the first climbs, shaped (step, climb, dim)."""


class Search:
    """The maxima found so far. A search is one start and all that follows from it."""

    def __init__(
        self,
        rng: np.random.Generator,
        evaluator: Evaluator,
        reference: Reference,
        effort: Effort,
        settings: Settings,
    ) -> None:
        self.rng, self.evaluator, self.reference, self.effort = rng, evaluator, reference, effort
        self.target = evaluator.target
        self.part = functools.partial(settings.part, rng)
        """Runs `step(rng, *args)`, or reads its result from the checkpoint."""
        self.pool = draw_pool(rng, evaluator, reference, POOL)
        self.symmetry = Symmetry.none(0)
        self.maxima: list[Maximum] = []
        self.finders: list[set[int]] = []  # for each maximum, the searches that met it
        self.ends: list[tuple[Ends, np.ndarray]] = []  # of converged climbs, and their searches
        self.paths = np.array([[]])
        self.searches = self.climbs = self.screened = 0
        self.overflowed, self.least_evidence = False, -np.inf

    def run(self, guesses: np.ndarray, *, vouched: bool) -> Searched:
        """Search in waves, each twice as large as the last, until `_is_done`.

        If an earlier result has `vouched` for the guesses, they count as confirmed.
        """
        meter, waves = self.evaluator.meter, 0
        ran_out = out_of_budget = False
        start = meter.spent
        try:
            self.least_evidence = self._evidence_near_origin()
            for _ in range(CONFIRMED if vouched else 1):
                self._climb(guesses, local=True)
            self._climb(self._scattered(self.effort.climbs), is_first=True)
            self._screen(1)
            news = not vouched
            while self.several and not self._is_done(news, meter.spent - start, vouched):
                if ran_out := meter.spent - start > self.effort.most_gradients / 2:
                    break
                news, waves = self._wave(2**waves), waves + 1
        except OutOfBudget:
            ran_out = out_of_budget = True
        times = np.array([self.times_found(maximum) for maximum in self.weighty], int)
        return Searched(
            self.climbs,
            self.screened,
            1 + waves,
            self.several,
            times,
            self.overflowed,
            ran_out,
            out_of_budget,
            self.paths,
        )

    @property
    def weighty(self) -> list[Maximum]:
        return maxima.weighty(self.maxima, self.least_evidence)

    @property
    def several(self) -> bool:
        """A few climbs that end lower than the rest have only stalled."""
        heights = self._heights()
        stray = np.mean(heights < heights.max() - 1) if len(heights) else 0
        return bool(len(self.maxima) > 1 or self.symmetry.order > 1 or stray > 0.2)

    def times_found(self, maximum: Maximum) -> int:
        return len(
            next(own for m, own in zip(self.maxima, self.finders, strict=True) if m is maximum)
        )

    def _is_done(self, news: bool, spent: int, vouched: bool) -> bool:
        if self.overflowed or not self.weighty:
            return True
        found, total = self.weighty, maxima.total_log_mass(self.maxima)
        unseen = np.exp(maxima.total_log_mass(m for m in found if self.times_found(m) == 1) - total)
        gaps = np.diff(np.sort(self._heights()), prepend=-np.inf, append=np.inf) > SAME_HEIGHT
        is_rugged = np.mean(gaps[1:] & gaps[:-1]) > RUGGED and not vouched
        if is_rugged and spent < RUGGED_SHARE * self.effort.most_gradients:
            return False
        return not news and unseen < MOST_UNSEEN and self.times_found(found[0]) >= CONFIRMED

    def _evidence_near_origin(self) -> float:
        """A rough estimate, which is seldom much too high. Beside it a maximum can be seen to have
        no mass, as the top of a funnel has none."""
        near = dataclasses.replace(self.reference, scale=np.ones(self.target.dim))
        evaluator = Evaluator.of(self.target, self.evaluator.meter, near, self.evaluator.cost)
        x = near.draw(self.rng, self.target, ORIGIN_DRAWS)
        ratios = evaluator.values(x) - evaluator.at(0).values(x)
        return float(logsumexp(np.append(ratios[np.isfinite(ratios)], -np.inf)) - np.log(len(x)))

    def _wave(self, size: int) -> bool:
        """More climbs, screening and hops. Says whether they found a new weighty maximum."""
        self._look_for_symmetries()
        known = len(self.maxima)
        ends, searches = self._climb(self._scattered(self.effort.climbs * min(size, 4)))
        self._screen(WAVE_SCREENING)
        chosen = [rows[ends.height[rows].argmax()] for rows in _shares(len(searches), HOPPERS)]
        self._hop(ends.take(np.array(chosen)), searches[chosen], size)
        is_new = any(new is old for new in self.maxima[known:] for old in self.weighty)
        return self._look_for_symmetries() or is_new

    def _screen(self, size: int) -> None:
        if not (found := self.weighty):
            return
        count = size * self.effort.screened
        self.screened += count
        # A maximum that has been met only once or twice is left to be a surprise again.
        known = [own for own in found if self.times_found(own) >= CONFIRMED] or found
        starts = self.part(
            screening.surprises, self.evaluator, known, self.reference, self.pool, 3 * count // 4
        )
        self._climb(starts, local=True)
        # Lines through one maximum would meet the same others every time, so all count as one.
        top = found[self.rng.integers(len(found))].x
        starts, _ = self.part(screening.along_lines, self.evaluator, top, self.pool, count // 4)
        self._climb(starts, np.full(len(starts), -1), local=True)

    def _hop(self, ends: Ends, searches: np.ndarray, size: int) -> None:
        """Basin hopping: from each end, redraw a block and climb, for as long as that gains."""
        x, heights, count = ends.x, ends.height, size * self.effort.climbs * HOP_POINTS
        going = np.flatnonzero(np.isfinite(heights))
        for _ in range(MOST_HOPS):
            if not len(going):
                return
            pool = draw_pool(self.rng, self.evaluator, self.reference, min(count, 8 * POOL))
            starts = [
                self.part(screening.redrawn, self.evaluator, x[i], pool, count) for i in going
            ]
            self.screened += count * len(going)
            owners = np.repeat(going, [len(own) for own in starts])
            found, _ = self._climb(np.concatenate(starts), searches[owners], local=True)
            before = heights.copy()
            for row in np.argsort(found.height):
                if found.height[row] > heights[owners[row]] and found.converged[row]:
                    x[owners[row]], heights[owners[row]] = found.x[row], found.height[row]
            going = np.flatnonzero(heights > before + IMPROVEMENT)

    def _scattered(self, n: int) -> np.ndarray:
        return scattered(self.rng, self.evaluator, self.reference, n)

    def _climb(
        self,
        starts: np.ndarray,
        searches: Any = None,
        *,
        local: bool = False,
        is_first: bool = False,
    ) -> tuple[Ends, np.ndarray]:
        """Climb from these points, each a new search unless `searches` says whose they are."""
        if searches is None:
            searches, self.searches = (
                self.searches + np.arange(len(starts)),
                self.searches + len(starts),
            )
        self.climbs += len(starts)
        arrays, paths = self.part(self._optimise, starts, local, is_first)
        ends = Ends(*arrays)
        if is_first:
            self.paths = paths
        self.ends.append((ends.take(ends.converged), searches[ends.converged]))
        self._examine(*self.ends[-1])
        return ends, searches

    def _optimise(
        self, rng: np.random.Generator, starts: np.ndarray, local: bool, is_first: bool
    ) -> tuple[Ends, np.ndarray]:
        """Where the climbs end; and for the first ones, a few of their paths."""
        path: list[np.ndarray] = []
        steps = first_steps(rng, starts, self.pool, local=local)
        ends = climb(self.evaluator.gradients, starts, steps, path=path if is_first else None)
        if is_first and not ends.converged.any():
            ends.converged[ends.height.argmax()] = np.isfinite(ends.height.max())  # it may be close
        ends.converged[ends.converged] &= ~maxima.is_noise(
            self.evaluator, *ends.take(ends.converged)[:2]
        )
        shown = np.unique(np.geomspace(1, max(len(path), 1), PICTURED_STEPS).astype(int)) - 1
        return ends, np.array([path[step][:PICTURED_CLIMBS] for step in shown] if path else [[]])

    def _examine(self, ends: Ends, searches: np.ndarray) -> None:
        """Credit each end to the maximum that it is at, measuring any new one that could matter."""
        x = self.symmetry.fold(self.target, within_one_turn(self.target, ends.x))
        ends, left = ends._replace(x=x), np.argsort(-ends.height)
        for maximum, finders in zip(self.maxima, self.finders, strict=True):
            left = _claim(maximum, finders, ends, searches, left)
        too_low = TOO_LOW + TOO_LOW_PER_DIMENSION * self.target.dim
        for _ in range(min(MAX_COMPONENTS, max(4, 2048 // self.target.dim))):
            found = self.weighty
            lowest = min((maximum.height for maximum in found), default=-np.inf)
            if not len(left) or ends.height[left[0]] < lowest - too_low:
                return
            if len(found) >= MAX_COMPONENTS:
                self.overflowed |= bool(ends.height[left[0]] > lowest - 1)
                return
            first, left = left[0], left[1:]
            new = self.part(
                maxima.measure, self.evaluator, x[first], ends.height[first], ends.scale[first]
            )
            # If measuring took it much higher, it may have come to a maximum that is known.
            if new is None or (found and new.height > ends.height[first] + 0.5):
                left = left[np.abs(ends.height[left] - ends.height[first]) > SAME_HEIGHT]
                continue
            new = dataclasses.replace(
                new, log_mass=new.log_mass + np.log(float(self.symmetry.order))
            )
            self.maxima.append(new)
            self.finders.append({searches[first]})
            left = _claim(new, self.finders[-1], ends, searches, left)

    def _look_for_symmetries(self) -> bool:
        """Says whether the symmetries or their region have changed, and if so starts afresh."""
        ends = Ends(*map(np.concatenate, zip(*(own for own, _ in self.ends), strict=True)))
        if not self.weighty:
            return False
        found = self.part(lambda _: symmetry.find(self.evaluator, self.weighty[0], ends, self.pool))
        if found.same_as(self.symmetry):
            return False
        is_larger = found.order > self.symmetry.order
        self.symmetry, self.maxima, self.finders, self.overflowed = found, [], [], False
        self._examine(ends, np.concatenate([searches for _, searches in self.ends]))
        return is_larger

    def _heights(self) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(ends.height for ends, _ in self.ends)])


def draw_pool(
    rng: np.random.Generator, evaluator: Evaluator, reference: Reference, n: int
) -> np.ndarray:
    """Draws of the base, with any entry that is not finite drawn as NumPyro starts its chains."""
    x = reference.draw(rng, evaluator.target, n)
    return np.where(np.isfinite(x), x, rng.uniform(-2, 2, x.shape))


def scattered(
    rng: np.random.Generator, evaluator: Evaluator, reference: Reference, n: int
) -> np.ndarray:
    """Starts at many scales. Of every eight draws of the base, four stay as they are.

    One is stretched up to tenfold, and one a thousandfold if some coordinate has no prior. One is
    stretched or shrunk in each coordinate apart, and one is where NumPyro would start a chain.
    """
    x = draw_pool(rng, evaluator, reference, n)
    centre, kind = np.median(x, axis=0), np.arange(n)[:, None] % 8
    decades = np.where((kind == 7) & reference.free.any(), 3, 1)
    stretch, uneven = 10 ** rng.uniform(0, decades), 10 ** rng.uniform(-1, 1.5, x.shape)
    x = centre + (x - centre) * np.select([kind >= 6, kind == 5], [stretch, uneven], 1)
    return np.where(kind == 0, rng.uniform(-2, 2, x.shape), x)


def first_steps(
    rng: np.random.Generator, starts: np.ndarray, pool: np.ndarray, *, local: bool
) -> np.ndarray:
    """First steps of many lengths: short ones stay in their basin, and long ones roam."""
    spread = np.minimum(moments.centre_and_spread(pool)[1], np.abs(starts) + 1)
    return spread * 10 ** rng.uniform(-4 if local else -3, -3 if local else -0.5, (len(starts), 1))


def within_one_turn(target: Target, x: np.ndarray) -> np.ndarray:
    """Rows with each angle brought within half a turn of its window's centre."""
    if (posterior := posterior_of(target)) is None:
        return x
    periods, centres = posterior.circles()
    turns = np.round((x - centres) / np.where(periods > 0, periods, np.inf))
    return x - periods * turns


def _claim(
    maximum: Maximum, finders: set[int], ends: Ends, searches: np.ndarray, left: np.ndarray
) -> np.ndarray:
    """Note the searches that ended at a maximum, or on its flat top. Returns the other ends."""
    x, is_level = ends.x[left], np.abs(ends.height[left] - maximum.height) < SAME_HEIGHT
    is_there = (maximum.distances(x) < 1) | (is_level & maximum.holds(x))
    finders.update(searches[left[is_there]].tolist())
    return left[~is_there]


def _shares(count: int, parts: int) -> list[np.ndarray]:
    return np.array_split(np.arange(count), min(parts, count))
