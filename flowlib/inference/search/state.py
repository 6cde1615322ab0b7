"""What a search has found so far, and how the end of an optimiser run is added to it."""

import dataclasses

import jax
import numpy as np

from flowlib.flows.parts import Part
from flowlib.inference.config import Config
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.proposals.splitting import MAX_COMPONENTS
from flowlib.inference.search import maxima
from flowlib.inference.search.maxima import Maximum, within_one_revolution
from flowlib.inference.symmetry import Symmetry

PENDING = -1  # the owner of an end that no maximum has claimed
ON_A_SLOPE = -2  # and of one that has been measured, and is no maximum
# Where a line is examined for a dip. They are uneven, so as not to fall on the teeth of a comb.
BETWEEN = np.array([0.13, 0.37, 0.62, 0.89])


class Ends(Part):
    """Where optimiser runs ended. Each array has a row for each."""

    x: np.ndarray
    height: np.ndarray
    scale: np.ndarray
    """A rough width along each coordinate."""
    converged: np.ndarray
    origin: np.ndarray
    """The number of the independent start that led here, perhaps by way of other runs."""
    owner: np.ndarray
    """The index of the maximum that it is at, or one of the two codes above."""

    def take(self, rows: np.ndarray) -> "Ends":
        return jax.tree.map(lambda array: array[rows], self)

    def then(self, later: "Ends") -> "Ends":
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), self, later)


class Found(Part):
    """The state of a search."""

    ends: Ends
    maxima: tuple[Maximum, ...]
    """All that have been measured, however light."""
    symmetry: Symmetry
    max_iterations: int
    """The limit on the density's loops."""
    least_log_evidence: float
    """A rough lower bound. Beside it a maximum can be seen to have no mass, as a funnel's has."""
    paths: np.ndarray
    """Some of the first optimiser runs, to be shown. They are shaped (step, run, dim)."""
    num_starts: int = 0
    num_screened: int = 0
    overflowed: bool = False
    """Whether there were high maxima for which the flow has no room."""
    noisy_log_mass: float = -np.inf
    """Roughly the most mass, less its noise, at any point that was set aside as rounding error."""

    @staticmethod
    def nothing(evaluator: Evaluator, least_log_evidence: float = -np.inf) -> "Found":
        points = np.zeros((0, evaluator.target.dim))
        indices = np.zeros(0, int)
        ends = Ends(points, np.zeros(0), points, np.zeros(0, bool), indices, indices)
        limit = evaluator.max_iterations
        return Found(ends, (), Symmetry.none(0), limit, least_log_evidence, points[None])

    def weighty(self, config: Config) -> list[int]:
        """The indices of the maxima with a share of the mass worth having, heaviest first."""
        log_masses = np.array([maximum.log_mass for maximum in self.maxima])
        least = log_masses.max(initial=self.least_log_evidence) + np.log(config.search.negligible)
        return [index for index in np.argsort(-log_masses).tolist() if log_masses[index] > least]

    def weighty_maxima(self, config: Config) -> list[Maximum]:
        return [self.maxima[index] for index in self.weighty(config)]

    def times_reached(self, config: Config) -> np.ndarray:
        """For each weighty maximum, how many independent starts led to it."""
        origins = [self.ends.origin[self.ends.owner == index] for index in self.weighty(config)]
        return np.array([len(np.unique(own)) for own in origins], int)

    def least_height(self, config: Config) -> float:
        """The height under which a point is too low to be worth measuring."""
        lowest = min((own.height for own in self.weighty_maxima(config)), default=-np.inf)
        nats, nats_per_dimension = config.search.too_low
        return lowest - nats - nats_per_dimension * self.ends.x.shape[1]

    def pending(self, config: Config) -> np.ndarray:
        """The indices of the ends that are worth measuring and have not been."""
        is_high = self.ends.height >= self.least_height(config)
        return np.flatnonzero(is_high & (self.ends.owner == PENDING))

    def has_several(self, config: Config) -> bool:
        """Whether there is any sign of a second maximum. A few low ends have only stalled."""
        heights = self.ends.height[self.ends.converged]
        many_are_low = np.sum(heights < heights.max(initial=-np.inf) - 1) > len(heights) / 5
        has_others = len(self.maxima) > 1 or self.symmetry.order > 1
        return bool(has_others or many_are_low or len(self.pending(config)))


def examine(rng: np.random.Generator, evaluator: Evaluator, found: Found) -> Found:
    """Credit each pending end to a maximum, and measure those that no known maximum explains.

    The highest go first. While they only lead to maxima that are known, the next is picked at
    random, and after a few such the rest stay pending until the next call.
    """
    config = evaluator.config
    target = evaluator.target
    ends = found.ends
    pending = found.pending(config)

    x = ends.x.copy()
    x[pending] = found.symmetry.fold(target, within_one_revolution(target, x[pending]))
    owner = ends.owner.copy()
    found = dataclasses.replace(found, ends=dataclasses.replace(ends, owner=owner))

    def claim(index: int) -> None:
        """Give a maximum the ends in its bulk that are not much higher than it expects."""
        maximum = found.maxima[index]
        rows = pending[owner[pending] == PENDING]
        is_expected = ends.height[rows] < maximum.expected_height(x[rows]) + 1
        owner[rows[is_expected & maximum.holds(x[rows])]] = index

    for index in range(len(found.maxima)):
        claim(index)

    num_repeats = 0
    for _ in range(min(MAX_COMPONENTS, 2048 // target.dim)):
        pending = np.intersect1d(pending, found.pending(config))
        if not len(pending) or num_repeats == config.search.most_repeats:
            break
        row = rng.choice(pending) if num_repeats else pending[ends.height[pending].argmax()]
        weighty = found.weighty_maxima(config)
        if len(weighty) >= MAX_COMPONENTS:
            overflows = ends.height[pending].max() > min(maximum.height for maximum in weighty) - 1
            return dataclasses.replace(found, overflowed=bool(overflows))
        if not evaluator.meter.allows(maxima.measuring_cost(target.dim)):
            break

        new, is_top = maxima.measure(rng, evaluator, x[row], ends.height[row], ends.scale[row])
        log_copies = np.log(float(found.symmetry.order))
        new = dataclasses.replace(new, log_mass=new.log_mass + log_copies)
        # Measuring can carry a point into another symmetric copy, which the draws will not visit.
        is_in_region = new.holds(found.symmetry.fold(target, new.x[None]))[0]
        if is_in_region and (is_top or new.height >= ends.height.max()):
            owner[row] = _known_as(evaluator, found, new)
        else:
            # Its mass is real all the same, and the draws will have to account for it.
            owner[row] = ON_A_SLOPE
            least = max(found.least_log_evidence, new.log_mass)
            found = dataclasses.replace(found, least_log_evidence=least)

        num_repeats += 1
        if owner[row] == PENDING:
            num_repeats = 0
            owner[row] = len(found.maxima)
            found = dataclasses.replace(found, maxima=(*found.maxima, new))
            claim(owner[row])
    return found


def _known_as(evaluator: Evaluator, found: Found, new: Maximum) -> int:
    """The known maximum of which a new one is only a part, or else `PENDING`.

    Optimiser runs stall at many places along a wall, a kink or a ridge. Such a place is not much
    heavier than the known maximum, and the density does not dip on the way between them. Nor is it
    much wider or narrower, as a slab is beside a spike. So a chain in either would reach the other.
    """
    config = evaluator.config.search
    candidates = []
    for index in found.weighty(evaluator.config):
        known = found.maxima[index]
        heavier = new.log_mass - known.log_mass
        higher = new.height - known.height
        if max(heavier, higher, heavier - higher) < config.alike:
            candidates.append(index)
    if not candidates:
        return PENDING

    tops = np.array([found.maxima[index].x for index in candidates])
    tops = within_one_revolution(evaluator.target, tops, new.x)
    lines = new.x + np.array([0, 1, *BETWEEN])[:, None, None] * (tops - new.x)
    heights = evaluator.values(np.concatenate(lines)).reshape(len(lines), -1)
    dips = heights[:2].min(0) - heights[2:].min(0)
    return candidates[dips.argmin()] if dips.min() < config.barrier else PENDING
