"""Counting a run's gradients, against its budget and on its progress bar."""

import contextlib
import math
from collections.abc import Callable, Iterator


class OutOfBudget(Exception):
    """The next step would take more gradients than its stage has left. Every stage catches this."""


class Meter:
    """`report(stage, spent)` is told of every change."""

    def __init__(
        self, limit: float = math.inf, report: Callable[[str, int], None] = lambda *_: None
    ) -> None:
        self.limit, self.ceiling, self.report = limit, math.inf, report
        self.spent, self.doing = 0, ""

    @property
    def left(self) -> float:
        """What the current stage may still spend."""
        return self.ceiling - self.spent

    @contextlib.contextmanager
    def stage(self, doing: str, share: float) -> Iterator[None]:
        """A stage that may go on until this share of the whole budget has been spent.

        The share is infinite for a short stage without which there would be no result.
        """
        self.doing, self.ceiling = doing, share * self.limit
        try:
            yield
        finally:
            self.ceiling = math.inf

    def require(self, gradients: float) -> None:
        if gradients > self.left:
            raise OutOfBudget

    def spend(self, gradients: int) -> None:
        self.spent += gradients
        self.report(self.doing, self.spent)
