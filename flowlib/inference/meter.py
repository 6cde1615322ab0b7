"""Counting a stage's gradients, against the budget and on the progress bar."""

import math
from collections.abc import Callable

Report = Callable[[str, int], None]
"""`report(activity, gradients so far)` shows progress."""


class Meter:
    """Each stage makes a meter of its own, and asks it before any costly step.

    Args:
        limit: The gradients that the whole run may spend.
        spent: Those that earlier stages have spent.
        report: Is told of every change.
    """

    def __init__(
        self, limit: float = math.inf, spent: int = 0, report: Report = lambda *_: None
    ) -> None:
        self.limit = limit
        self.spent = spent
        self.report = report
        self.activity = ""
        self.ceiling = math.inf
        self.ran_out = False
        """Whether any step has been refused."""

    @property
    def left(self) -> float:
        """What the present activity may still spend."""
        return self.ceiling - self.spent

    def begin(self, activity: str, share: float = math.inf) -> None:
        """Start an activity that may go on until this share of the limit has been spent.

        The share is infinite for a short one without which there would be no result.
        """
        self.activity = activity
        self.ceiling = share * self.limit

    def allows(self, gradients: float) -> bool:
        """Whether there is room for a step of this cost. A refusal is remembered."""
        has_room = bool(gradients <= self.left)
        self.ran_out |= not has_room
        return has_room

    def spend(self, gradients: int) -> None:
        self.spent += gradients
        self.report(self.activity, self.spent)
