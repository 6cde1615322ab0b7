"""Showing a fit's draws while it trains."""

import contextlib
import contextvars
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from flowlib.runtime import stopping

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike

    from flowlib.flows import Flow
    from flowlib.simulation import ConditionalFlow

DRAWS = 2048
LEAST_PAUSE = 0.2  # seconds between two pictures
# After a picture the fit gets this many times as long as the picture took, up to `MOST_PAUSE`. So
# pictures take a tenth of its time at most, and the first one's compilation holds up no others.
WORK_PER_PICTURE = 9
MOST_PAUSE = 1.0

Screen = Callable[[int, "np.ndarray"], None]  # takes a step, and draws shaped (n, dim)

screen: contextvars.ContextVar[Screen | None] = contextvars.ContextVar("screen", default=None)
_due = contextvars.ContextVar("time of the next picture", default=0.0)


def watch(
    step: int, shown: "Flow | ConditionalFlow | ArrayLike", observed: "ArrayLike | None" = None
) -> None:
    """Show a fit's progress under the cell that is running. In a script it does nothing.

    Pass it to a fit as `callback=`, or call it in a training loop of your own. It also ends that
    loop, by raising, once the reader has changed a setting that the cell depends on.

    Args:
        step: How many steps have been taken.
        shown: The flow so far, or draws of it shaped (n, dim). Two coordinates are shown.
        observed: For a conditional flow, the observation whose posterior is shown.
    """
    stopping.check()
    show = screen.get()
    began = time.monotonic()
    if show is None or began < _due.get():
        return
    show(step, _draws(shown, observed))
    cost = time.monotonic() - began
    pause = min(max(LEAST_PAUSE, WORK_PER_PICTURE * cost), MOST_PAUSE)
    _due.set(time.monotonic() + pause)


def _draws(
    shown: "Flow | ConditionalFlow | ArrayLike", observed: "ArrayLike | None"
) -> "np.ndarray":
    """Every picture moves the same base points, so that each dot can be followed."""
    import jax
    import numpy as np

    from flowlib.flows import Flow, is_continuous
    from flowlib.simulation import ConditionalFlow

    if isinstance(shown, ConditionalFlow):
        # A picture must not end the fit, or warn of a network that is only half trained.
        if not shown.is_unfamiliar(observed):
            with contextlib.suppress(FloatingPointError):
                draws = shown.sample(jax.random.key(0), DRAWS // 4, observed, tolerance=1e-2)
                return np.asarray(draws)
        return np.zeros((0, shown.dim))
    if isinstance(shown, Flow):
        base = np.random.default_rng(0).standard_normal((DRAWS, shown.dim), np.float32)
        if is_continuous(shown):  # whose log-determinant would treble the work
            return np.asarray(shown.forward(base))
        return np.asarray(shown.forward_and_log_det(base)[0])  # compiled for its score anyway
    return np.asarray(shown)
