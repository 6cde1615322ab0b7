"""L-BFGS from many starts at once, with one batched gradient for each iteration."""

from typing import NamedTuple

import numpy as np

from flowlib.inference.evaluator import Evaluator

MEMORY = 8
ITERATIONS = 120


class Summits(NamedTuple):
    """Where the climbs that converged ended, with a rough variance for each coordinate."""

    x: np.ndarray
    height: np.ndarray
    variance: np.ndarray


def climb(evaluate: Evaluator, x: np.ndarray, scale: np.ndarray) -> Summits:
    """Climb from each row. `scale` is the length of each coordinate's first step.

    The starting metric is the ratio of recent steps to recent changes of gradient, coordinate
    by coordinate, so the units of the coordinates do not matter.
    """
    height, _, gradient = evaluate(x)
    alive = np.isfinite(height)
    x, height, gradient = x[alive], height[alive], gradient[alive]
    metric = scale[alive] / (np.abs(gradient) + 1e-3 / scale[alive])
    steps, changes = np.zeros((2, len(x), MEMORY, x.shape[1]))
    length, quiet = np.ones(len(x)), np.zeros(len(x), int)
    boost = np.ones_like(x)
    found = [Summits(x[:0], height[:0], x[:0])]
    for _ in range(ITERATIONS):
        if not len(x):
            break
        move = length[:, None] * _direction(gradient, metric * boost, steps, changes)
        promised = np.sum(move * gradient, axis=1)
        new_height, _, new_gradient = evaluate(x + move)
        gain = new_height - height
        better = gain >= 1e-4 * promised
        change = gradient - new_gradient
        curved = better & (np.sum(move * change, axis=1) > 1e-6 * promised)
        if curved.any():
            steps[curved] = np.concatenate([move[curved, None], steps[curved, :-1]], axis=1)
            changes[curved] = np.concatenate([change[curved, None], changes[curved, :-1]], axis=1)
            recency = 0.5 ** np.arange(MEMORY)
            ratio = np.sqrt((recency @ steps[curved] ** 2) / (recency @ changes[curved] ** 2))
            metric[curved] = np.where(np.isfinite(ratio) & (ratio > 0), ratio, metric[curved])
        x[better], height[better] = (x + move)[better], new_height[better]
        gradient[better] = new_gradient[better]
        # One quiet step is no proof: along a curved ridge they are common.
        quiet = (quiet + 1) * ((promised < 1e-5 * length) & (np.abs(gain) < 1e-4))
        # A coordinate whose gradient did not even change may be in far larger units than thought.
        idle = (better & (quiet > 0))[:, None] & (np.abs(change) < 0.3 * np.abs(gradient))
        boost = np.where((curved & (quiet == 0))[:, None], 1, np.where(idle, 100 * boost, boost))
        done = (quiet >= np.where(promised < 1e-12, 1, 3)) & steps[:, 0].any(1)
        done &= ~(idle & (boost < 1e24)).any(1)
        found.append(Summits(x[done], height[done], metric[done]))
        # After a failure, step to the top of the parabola through what is known.
        shrink = np.nan_to_num(promised / (2 * (promised - gain))).clip(0.03, 0.5)
        straight = gain > 0.9 * promised  # no sign of a top yet, so stride out
        length = np.where(better, np.where(straight, 4 * length, 1.0), shrink * length)
        going = ~done & (length > 1e-14) & (promised > 0) & np.isfinite(promised)
        x, height, gradient, metric, steps, changes, length, quiet, boost = (
            array[going]
            for array in (x, height, gradient, metric, steps, changes, length, quiet, boost)
        )
    return Summits(*map(np.concatenate, zip(*found, strict=True)))


def _direction(
    gradient: np.ndarray, metric: np.ndarray, steps: np.ndarray, changes: np.ndarray
) -> np.ndarray:
    """The two-loop recursion (Nocedal 1980). Empty slots of the memory drop out."""
    curvature = np.einsum("nmd,nmd->nm", steps, changes)
    inverse = np.where(curvature > 0, 1 / curvature, 0)
    direction, shares = gradient.copy(), []
    for slot in range(MEMORY):
        shares.append(inverse[:, slot] * np.einsum("nd,nd->n", steps[:, slot], direction))
        direction -= shares[slot][:, None] * changes[:, slot]
    direction *= metric
    for slot in reversed(range(MEMORY)):
        back = inverse[:, slot] * np.einsum("nd,nd->n", changes[:, slot], direction)
        direction += (shares[slot] - back)[:, None] * steps[:, slot]
    return direction
