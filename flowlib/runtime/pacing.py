"""Keeping compiled calls short, since Python sees Ctrl-C only between two of them."""

from collections.abc import Iterator
from time import perf_counter

import jax


class Pace:
    """Splits a run of steps into calls of about a second each.

    The split depends on the clock. So that results repeat, the caller must give the same result
    however its steps are split.

    Args:
        most: The greatest number of steps in one call.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        # Several processes must launch the same calls, so they cannot go by their own clocks.
        self._is_timed = jax.process_count() == 1
        self._steps_per_call = 1 if self._is_timed else most

    def split(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """The first step and the length of each call.

        A call is timed until the next is asked for, so wait for its result before going on.
        """
        while first < last:
            size = min(self._steps_per_call, last - first)
            start = perf_counter()
            yield first, size

            if self._is_timed:
                steps_per_second = size / max(perf_counter() - start, 1e-6)
                # A short call is a rough guide to the speed, so calls grow tenfold at most.
                affordable = min(steps_per_second, 10 * self._steps_per_call, self._most)
                self._steps_per_call = max(1, int(affordable))
            first += size
