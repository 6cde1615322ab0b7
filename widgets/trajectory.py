"""One HMC trajectory on the pullback, beside one on the target from the same point.

The leapfrog steps are taken on the host, so that they reuse the gradient compiled for dragging.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flowlib.widgets.probe import Probe

DIVERGENCE = 1000.0  # the energy error at which NumPyro, BlackJAX and Stan give up


class Trajectory(NamedTuple):
    """The points visited, in both spaces, and H(end) − H(start)."""

    z: np.ndarray
    x: np.ndarray
    energy_error: float

    @property
    def diverged(self) -> bool:
        return not abs(self.energy_error) < DIVERGENCE


def neutra(
    probe: Probe, z: np.ndarray, axes: list[int], momentum: np.ndarray, step: float, steps: int
) -> Trajectory:
    """Leapfrog on the pullback, with unit mass."""

    def evaluate(z: np.ndarray) -> tuple[np.ndarray, ...]:
        at = probe.read(z, axes)
        return at.log_density + at.log_det, at.pulled + at.volume, at.x

    return Trajectory(*_leapfrog(evaluate, z, momentum, step, steps))


def plain(
    probe: Probe, x: np.ndarray, spread: np.ndarray, momentum: np.ndarray, step: float, steps: int
) -> Trajectory:
    """Leapfrog on the target, with the diagonal mass 1/spread² that a warm-up would learn."""

    def evaluate(x: np.ndarray) -> tuple[np.ndarray, ...]:
        return *probe.score(x), probe.invert(x)

    xs, zs, error = _leapfrog(evaluate, x, momentum, step * spread, steps)
    return Trajectory(zs, xs, error)


@np.errstate(all="ignore")  # a divergence overflows, and is reported as one
def _leapfrog(
    evaluate: Callable[[np.ndarray], tuple[np.ndarray, ...]],
    position: np.ndarray,
    momentum: np.ndarray,
    step: float | np.ndarray,
    steps: int,
) -> tuple[np.ndarray, np.ndarray, float]:
    """The positions, their images in the other space, and the last energy error."""
    log_density, gradient, image = evaluate(position)
    start, error = momentum @ momentum / 2 - log_density, 0.0
    positions, images = [position], [image]
    while len(positions) <= steps and abs(error) < DIVERGENCE:
        momentum = momentum + step / 2 * gradient
        position = position + step * momentum
        log_density, gradient, image = evaluate(position)
        momentum = momentum + step / 2 * gradient
        error = float(momentum @ momentum / 2 - log_density - start)
        positions.append(position)
        images.append(image)
    return np.array(positions), np.array(images), error
