"""What a run of `infer` was asked for, and how much effort that is on a given model."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from flowlib.inference.journal import Journal
from flowlib.inference.meter import Meter, OutOfBudget

T = TypeVar("T")

USUAL_PARTICLES = 512
USUAL_ACCEPTANCE = 0.8
LEAST_BUDGET = 5000  # gradients
CHEAP = 3000.0  # multiplications in a density, up to which the search has its full size
LEAST_SHARE = 1 / 8  # of that size, for the costliest models
USUAL_BUDGET = 200_000  # gradients; a smaller `max_gradients` shrinks every stage in proportion
WARM_SHARE = 1 / 4  # of the search, when an earlier result has done the rest

# In the first wave of the search. With the rest of a run, these keep a posterior that is close to
# normal within about as many gradients as NUTS would take.
CLIMBS = 128
SCREENED, SCREENED_DIMENSIONS = 16_384, (2, 8)  # points for each dimension, within this range
# The most that a search spends in all, in gradients and in multiplications. Only a density with
# very many maxima gets that far.
MOST_GRADIENTS, MOST_WORK = 2e6, 1e11


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of `infer`, and the two things that every stage reports to."""

    num_chains: int = 4
    num_samples: int = 1000
    num_particles: int = USUAL_PARTICLES
    max_rounds: int = 8
    target_accept_prob: float = USUAL_ACCEPTANCE
    init: Any = None
    meter: Meter = dataclasses.field(default_factory=Meter)
    journal: Journal = dataclasses.field(default_factory=Journal)

    @property
    def num_draws(self) -> int:
        return self.num_chains * self.num_samples

    @property
    def size(self) -> int:
        """`num_particles`, or fewer if the budget is small."""
        return round(self.num_particles * min(1, self.meter.limit / USUAL_BUDGET))

    def once(self, rng: np.random.Generator, step: Callable[..., T], *args: Any) -> T:
        """The result of `step(generator, *args)`, which a resumed run reads from its checkpoint.

        Each step has a generator of its own, so the later ones are the same either way.
        """
        return self.part(np.random.default_rng(rng.integers(2**63)), step, *args)

    def part(self, rng: np.random.Generator, step: Callable[..., T], *args: Any) -> T:
        """As `once`, for a part of a long step, which shares that step's generator.

        A part that is read from the checkpoint leaves the generator and the count of gradients as
        the part itself did. If it ran out of budget, it does so again.
        """

        def attempt() -> tuple[Any, bool, Any, int]:
            try:
                result, ran_out = jax.tree.map(_as_in_a_file, step(rng, *args)), False
            except OutOfBudget:
                result, ran_out = None, True
            return result, ran_out, rng.bit_generator.state, self.meter.spent

        result, ran_out, rng.bit_generator.state, spent = self.journal.once(attempt)
        self.meter.spend(spent - self.meter.spent)
        if ran_out:
            raise OutOfBudget
        return result

    def effort(self, cost: float, dim: int, *, warm: bool = False) -> "Effort":
        """The size of the search, for a density that takes `cost` multiplications."""
        scale = self.size / USUAL_PARTICLES
        most = scale * min(MOST_GRADIENTS, max(MOST_WORK / cost, USUAL_BUDGET / 4))
        scale *= WARM_SHARE if warm else 1
        share = float(np.clip(np.sqrt(CHEAP / cost), LEAST_SHARE, 1))
        return Effort(
            climbs=max(4, round(CLIMBS * scale * share)),
            screened=max(
                256, round(SCREENED * np.clip(dim, *SCREENED_DIMENSIONS) * scale * share**2)
            ),
            particles=max(16, round(USUAL_PARTICLES * scale * share)),
            most_gradients=int(most),
        )


def _as_in_a_file(leaf: T) -> T | np.ndarray:
    """The order of an array in memory changes how sums over it round, and so the later draws."""
    return np.asarray(leaf, order="C") if isinstance(leaf, np.ndarray) else leaf


class Effort(NamedTuple):
    """The size of a search."""

    climbs: int
    screened: int
    """Points whose density alone is looked at."""
    particles: int
    most_gradients: int
