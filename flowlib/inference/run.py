"""What every stage of `infer` is given, besides the results of the stages before it."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from flowlib.inference.config import Config
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.guesses import Guesses
from flowlib.inference.journal import Journal
from flowlib.inference.meter import Meter, Report

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Run:
    """What was asked for, how much has been spent, and where a stage reports its work."""

    config: Config = dataclasses.field(default_factory=Config)
    guesses: Guesses = dataclasses.field(default_factory=dict)
    spent: int = 0
    """The gradients of the stages so far."""
    report: Report = lambda *_: None
    journal: Journal = dataclasses.field(default_factory=Journal)

    def after(self, gradients: int) -> "Run":
        """The run, once a stage has spent this many gradients more."""
        return dataclasses.replace(self, spent=self.spent + gradients)

    def meter(self) -> Meter:
        """A meter for the next stage."""
        return Meter(self.config.max_gradients, self.spent, self.report)

    def once(
        self, rng: np.random.Generator, step: Callable[..., T], evaluator: Evaluator, *args: object
    ) -> T:
        """`step(generator, evaluator, *args)`, which a resumed run reads from its checkpoint.

        Each step has a generator of its own, so that the later ones are the same either way.
        """
        generator = np.random.default_rng(rng.integers(2**63))
        meter = evaluator.meter

        def attempt() -> tuple[T, int, bool]:
            result = jax.tree.map(_as_in_a_file, step(generator, evaluator, *args))
            return result, meter.spent, meter.ran_out

        result, spent, meter.ran_out = self.journal.once(attempt)
        meter.spend(spent - meter.spent)
        return result


def _as_in_a_file(leaf: T) -> T | np.ndarray:
    """The order of an array in memory changes how sums over it round, and so the later draws."""
    return np.asarray(leaf, order="C") if isinstance(leaf, np.ndarray) else leaf
