"""Telling where a density is mostly rounding error.

Huge terms that cancel, such as gamma functions of 10¹⁵, leave noise that can be far higher than any
true mode. Further out they may cancel exactly, which makes a smooth plateau that is just as false.
"""

import numpy as np

from flowlib.inference.evaluation import Evaluator

ON_THE_WAY = np.array([0.7, 0.8, 0.9, 1.0])  # the shares of the way to a point that are examined
# Steps, in units of the last place of each coordinate. They are far shorter than the width of any
# posterior that float64 can represent, however far from the origin it lies.
STEPS = np.array([[16, 48], [-16, -48]])


def noise(
    evaluator: Evaluator, x: np.ndarray, centre: np.ndarray, is_suspect: np.ndarray | bool = False
) -> np.ndarray:
    """The rounding noise at each row or on the way to it from a centre, in nats; or else 0.

    A row that `is_suspect` gets steps a thousand times as long, and noise on one side is enough.
    """
    points = centre + ON_THE_WAY[:, None, None] * (x - centre)  # (share of the way, row, dim)
    points[-1] = x
    units = np.spacing(points) * np.where(is_suspect, 1000, 1)[..., None]
    stepped = points + STEPS[..., None, None, None] * units

    dim = x.shape[1]
    heights = evaluator.values(points.reshape(-1, dim)).reshape(points.shape[:-1])
    nearby = evaluator.values(stepped.reshape(-1, dim)).reshape(stepped.shape[:-1])

    # A wall or a step in the density lies on one side of a point, and noise on both.
    by_side = np.where(np.isfinite(nearby - heights), np.abs(nearby - heights), 0).max(1)
    roughness = np.where(is_suspect, by_side.max(0), by_side.min(0))

    # Far down a steep slope, even a tiny step changes the height.
    is_noise = roughness > 0.05 + 0.01 * np.abs(heights - heights[-1])
    return np.where(is_noise, roughness, 0).max(0)
