"""L-BFGS from many starts at once, with one batch of gradients for each iteration."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

MEMORY = 8
ITERATIONS = 160
SUFFICIENT = 1e-4  # of the gain that the gradient promised: Armijo's condition
CURVED = 1e-6  # of that gain, that a step's curvature must be to go into the memory
QUIET = 1e-5  # nats promised by a step that is no longer worth taking
QUIET_STEPS = 3  # in a row, since along a curved ridge one is common
EXACT = 1e-12  # nats promised, at which one quiet step is proof enough
SHORTEST = 1e-14  # share of a step, at which a climb has stalled on a wall or a cusp
BOOST, MOST_BOOST = 100, 1e24  # of a coordinate's step, when its gradient has not even changed

Objective = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # rows to heights and gradients


class Ends(NamedTuple):
    """Where climbs ended, in the order of their starts."""

    x: np.ndarray
    height: np.ndarray
    scale: np.ndarray
    """A rough width of the maximum along each coordinate."""
    converged: np.ndarray

    def take(self, rows: np.ndarray) -> "Ends":
        return Ends(*(array[rows] for array in self))


class _Climbs(NamedTuple):
    """The climbs that are still under way."""

    start: np.ndarray  # the number of each
    x: np.ndarray
    height: np.ndarray
    gradient: np.ndarray
    metric: np.ndarray  # a diagonal guess at the inverse curvature
    boost: np.ndarray  # a factor on it
    steps: np.ndarray  # the recent moves
    changes: np.ndarray  # and the changes of gradient over them
    length: np.ndarray  # the share of its proposed step that each will try next
    quiet: np.ndarray  # steps in a row that promised next to nothing


def climb(
    objective: Objective,
    x: np.ndarray,
    scale: np.ndarray,
    *,
    iterations: int = ITERATIONS,
    path: list[np.ndarray] | None = None,
) -> Ends:
    """Climb from each row. `scale` is the length of each coordinate's first step.

    The metric is the ratio of recent steps to recent changes of gradient, coordinate by coordinate,
    so the units of the coordinates do not matter. `path` gains every row's place at each iteration.
    """
    height, gradient = objective(x)
    ends = Ends(x.copy(), height.copy(), scale.copy(), np.zeros(len(x), bool))
    memory = np.zeros((len(x), MEMORY, x.shape[1]))
    climbs = _Climbs(
        np.arange(len(x)), x, height, gradient, scale / (np.abs(gradient) + 1e-3 / scale),
        np.ones_like(x), memory, memory, np.ones(len(x)), np.zeros(len(x), int),
    )  # fmt: skip
    going = np.isfinite(height)
    for _ in range(iterations):
        if path is not None:
            path.append(ends.x.copy())
        if not going.any():
            break
        climbs, converged, going = _iterate(
            objective, jax.tree.map(lambda a, g=going: a[g], climbs)
        )
        ends.x[climbs.start], ends.height[climbs.start] = climbs.x, climbs.height
        ends.scale[climbs.start], ends.converged[climbs.start] = np.sqrt(climbs.metric), converged
    return ends


def _iterate(objective: Objective, old: _Climbs) -> tuple[_Climbs, np.ndarray, np.ndarray]:
    """The climbs after one more trial step, which of them have converged, and which go on."""
    move = old.length[:, None] * _direction(old)
    promised = np.sum(move * old.gradient, axis=1)
    height, gradient = objective(old.x + move)
    gain, change = height - old.height, old.gradient - gradient
    better = gain >= SUFFICIENT * promised
    curved = better & (np.sum(move * change, axis=1) > CURVED * promised)
    _remember(old, curved, move, change)

    is_quiet = (promised < QUIET * old.length) & (np.abs(gain) < 10 * QUIET)
    quiet = (old.quiet + 1) * is_quiet
    # A coordinate whose gradient did not even change may be in far larger units than was thought.
    idle = (better & is_quiet)[:, None] & (np.abs(change) < 0.3 * np.abs(gradient))
    boost = np.where((curved & ~is_quiet)[:, None], 1, np.where(idle, BOOST * old.boost, old.boost))
    settled = quiet >= np.where(promised < EXACT, 1, QUIET_STEPS)
    converged = settled & ~(idle & (boost < MOST_BOOST)).any(1)

    # After a failure, step to the top of the parabola through what is known. With no sign of a top
    # yet, stride out.
    shrink = np.nan_to_num(promised / (2 * (promised - gain))).clip(0.03, 0.5)
    length = np.where(
        better, np.where(gain > 0.9 * promised, 4 * old.length, 1), shrink * old.length
    )
    converged |= length < SHORTEST
    new = old._replace(
        x=np.where(better[:, None], old.x + move, old.x),
        height=np.where(better, height, old.height),
        gradient=np.where(better[:, None], gradient, old.gradient),
        boost=boost,
        length=length,
        quiet=quiet,
    )
    return new, converged, ~converged & (promised >= 0) & np.isfinite(promised)


def _remember(climbs: _Climbs, rows: np.ndarray, move: np.ndarray, change: np.ndarray) -> None:
    """Add a step to the memory of these rows, in place, and revise their metric."""
    steps = np.concatenate([move[rows, None], climbs.steps[rows, :-1]], axis=1)
    changes = np.concatenate([change[rows, None], climbs.changes[rows, :-1]], axis=1)
    recency = 0.5 ** np.arange(MEMORY)
    ratio = np.sqrt((recency @ steps**2) / (recency @ changes**2))
    climbs.steps[rows], climbs.changes[rows] = steps, changes
    climbs.metric[rows] = np.where(np.isfinite(ratio) & (ratio > 0), ratio, climbs.metric[rows])


def _direction(climbs: _Climbs) -> np.ndarray:
    """The two-loop recursion (Nocedal 1980). Empty slots of the memory drop out."""
    steps, changes = climbs.steps, climbs.changes
    curvature = np.einsum("nmd,nmd->nm", steps, changes)
    inverse = np.where(curvature > 0, 1 / curvature, 0)
    direction, shares = climbs.gradient.copy(), []
    for slot in range(MEMORY):
        shares.append(inverse[:, slot] * np.einsum("nd,nd->n", steps[:, slot], direction))
        direction -= shares[slot][:, None] * changes[:, slot]
    direction *= climbs.metric * climbs.boost
    for slot in reversed(range(MEMORY)):
        back = inverse[:, slot] * np.einsum("nd,nd->n", changes[:, slot], direction)
        direction += (shares[slot] - back)[:, None] * steps[:, slot]
    return direction
