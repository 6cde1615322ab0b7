"""Keeping compiled calls short enough for Ctrl-C to be seen."""

from collections.abc import Iterator
from time import perf_counter

import jax


class Pace:
    """Splits a run of steps into calls of about a second, between which Ctrl-C is seen.

    The caller must give the same result however its steps are split.
    """

    def __init__(self, most: int) -> None:
        self.most = most
        # Several processes must launch the same calls, so they cannot go by their own clocks.
        self.timed = jax.process_count() == 1
        self.stride = 1 if self.timed else most

    def split(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """The start and the length of each call. Wait for a call's result before the next."""
        while first < last:
            size, start = min(self.stride, last - first), perf_counter()
            yield first, size
            if self.timed:
                affordable = size / max(perf_counter() - start, 1e-6)
                self.stride = max(1, int(min(affordable, 10 * self.stride, self.most)))
            first += size
