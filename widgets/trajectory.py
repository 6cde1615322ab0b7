"""One HMC trajectory on the pullback, beside one on the target from the same point.

The leapfrog steps are taken in NumPy, so that they reuse the gradient compiled for dragging.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flowlib.widgets.probe import Probe

DIVERGENCE = 1000.0  # the energy error at which NumPyro, BlackJAX and Stan give up


class Trajectory(NamedTuple):
    """The points that the leapfrog integrator visited."""

    z: np.ndarray
    """In the base space, shaped (point, dim)."""
    x: np.ndarray
    """The same points in the target's space."""
    energy_error: float
    """H(end) − H(start)."""

    @property
    def diverged(self) -> bool:
        """Whether the energy error is past the threshold, or is NaN."""
        return not abs(self.energy_error) < DIVERGENCE


def neutra(
    probe: Probe, z: np.ndarray, axes: list[int], momentum: np.ndarray, step: float, steps: int
) -> Trajectory:
    """Leapfrog on the pullback, with unit mass."""

    def evaluate(z: np.ndarray) -> tuple[np.ndarray, ...]:
        reading = probe.read(z, axes)
        log_pullback = reading.log_density + reading.log_det
        gradient = reading.pulled + reading.volume
        return log_pullback, gradient, reading.x

    zs, xs, error = _leapfrog(evaluate, z, momentum, step, steps)
    return Trajectory(zs, xs, error)


def plain(
    probe: Probe, x: np.ndarray, spread: np.ndarray, momentum: np.ndarray, step: float, steps: int
) -> Trajectory:
    """Leapfrog on the target, with the diagonal mass 1/spread² that a warm-up would learn."""

    def evaluate(x: np.ndarray) -> tuple[np.ndarray, ...]:
        log_density, gradient = probe.score(x)
        return log_density, gradient, probe.invert(x)

    # That mass is the same as unit mass, with each coordinate's step scaled by its spread.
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
    """The positions, their images in the other space, and the last energy error.

    `evaluate(position)` gives the log density, its gradient, and the position's image.
    """
    log_density, gradient, image = evaluate(position)
    start_energy = momentum @ momentum / 2 - log_density
    error = 0.0
    positions = [position]
    images = [image]

    while len(positions) <= steps and abs(error) < DIVERGENCE:
        momentum = momentum + step / 2 * gradient
        position = position + step * momentum
        log_density, gradient, image = evaluate(position)
        momentum = momentum + step / 2 * gradient

        energy = momentum @ momentum / 2 - log_density
        error = float(energy - start_energy)
        positions.append(position)
        images.append(image)
    return np.array(positions), np.array(images), error
