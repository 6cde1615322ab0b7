"""L-BFGS from many starts at once, with one batch of gradients for each iteration."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

MEMORY = 8  # past steps that each run keeps
QUIET = 1e-5  # nats that a step must promise to be worth taking

Objective = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From rows to their heights and gradients."""


class Optimised(NamedTuple):
    """Where the runs ended, in the order of their starts."""

    x: np.ndarray
    height: np.ndarray
    scale: np.ndarray
    """A rough width of the maximum along each coordinate."""
    converged: np.ndarray
    """Whether the run could go no higher: at a maximum, or against a wall or a cusp."""
    paths: np.ndarray
    """The first few runs at each iteration, shaped (iteration, run, dim)."""


class _Runs(NamedTuple):
    """The runs that are still under way."""

    number: np.ndarray
    x: np.ndarray
    height: np.ndarray
    gradient: np.ndarray
    metric: np.ndarray
    """A diagonal guess at the inverse curvature."""
    boost: np.ndarray
    """A factor on the metric, for coordinates that seem to be in far larger units."""
    steps: np.ndarray
    """The recent moves, the latest first."""
    changes: np.ndarray
    """The falls in the gradient over those moves."""
    length: np.ndarray
    """The share of its proposed step that each will try next."""
    num_quiet: np.ndarray
    """Steps in a row that promised next to nothing."""


def optimise(
    objective: Objective,
    x: np.ndarray,
    scale: np.ndarray,
    *,
    iterations: int = 160,
    allows: Callable[[int], bool] = lambda gradients: True,
    num_paths: int = 0,
) -> Optimised:
    """Maximise from each row of x.

    The metric is the ratio of recent steps to recent changes of gradient, coordinate by coordinate,
    so the units of the coordinates do not matter.

    Args:
        objective: What to maximise.
        x: The starts, shaped (run, dim).
        scale: The length of each coordinate's first step, in the same shape.
        iterations: The most that any run takes.
        allows: Is asked before each iteration whether there is room for its gradients.
        num_paths: How many of the runs have their paths recorded.
    """
    height, gradient = objective(x)
    count, dim = x.shape
    runs = _Runs(
        number=np.arange(count),
        x=x,
        height=height,
        gradient=gradient,
        metric=scale / (np.abs(gradient) + 1e-3 / scale),
        boost=np.ones_like(x),
        steps=np.zeros((count, MEMORY, dim)),
        changes=np.zeros((count, MEMORY, dim)),
        length=np.ones(count),
        num_quiet=np.zeros(count, int),
    )
    x, height, scale = x.copy(), height.copy(), scale.copy()
    converged = np.zeros(count, bool)
    paths = [x[:num_paths].copy()]

    is_going = np.isfinite(height)
    for _ in range(iterations):
        if not is_going.any() or not allows(is_going.sum()):
            break
        runs = _Runs(*(field[is_going] for field in runs))
        runs, converged[runs.number], is_going = _iterate(objective, runs)
        x[runs.number] = runs.x
        height[runs.number] = runs.height
        scale[runs.number] = np.sqrt(runs.metric)
        paths.append(x[:num_paths].copy())
    return Optimised(x, height, scale, converged, np.array(paths))


def _iterate(objective: Objective, old: _Runs) -> tuple[_Runs, np.ndarray, np.ndarray]:
    """The runs after one more trial step, which of them have converged, and which go on."""
    move = old.length[:, None] * _direction(old)
    promised = np.sum(move * old.gradient, axis=1)
    height, gradient = objective(old.x + move)
    gain = height - old.height
    change = old.gradient - gradient

    is_better = gain >= 1e-4 * promised  # Armijo's condition
    is_curved = is_better & (np.sum(move * change, axis=1) > 1e-6 * promised)
    _remember(old, is_curved, move, change)

    # A coordinate whose gradient did not even change may be in far larger units than was thought.
    is_quiet = (promised < QUIET * old.length) & (np.abs(gain) < 10 * QUIET)
    is_idle = (is_better & is_quiet)[:, None] & (np.abs(change) < 0.3 * np.abs(gradient))
    boost = np.where(is_idle, 100 * old.boost, old.boost)
    boost[is_curved & ~is_quiet] = 1

    # Along a curved ridge one quiet step is common, so it takes three unless nothing was promised.
    num_quiet = (old.num_quiet + 1) * is_quiet
    is_settled = num_quiet >= np.where(promised < 1e-12, 1, 3)
    converged = is_settled & ~(is_idle & (boost < 1e24)).any(1)

    # After a failure, step to the top of the parabola through what is known. With no sign of a top
    # yet, stride out.
    shrinkage = np.nan_to_num(promised / (2 * (promised - gain))).clip(0.03, 0.5)
    stride = np.where(gain > 0.9 * promised, 4 * old.length, 1)
    length = np.where(is_better, stride, shrinkage * old.length)
    converged |= length < 1e-14  # it has stalled at a wall or a cusp

    new = old._replace(
        x=np.where(is_better[:, None], old.x + move, old.x),
        height=np.where(is_better, height, old.height),
        gradient=np.where(is_better[:, None], gradient, old.gradient),
        boost=boost,
        length=length,
        num_quiet=num_quiet,
    )
    return new, converged, ~converged & (promised >= 0) & np.isfinite(promised)


def _remember(runs: _Runs, rows: np.ndarray, move: np.ndarray, change: np.ndarray) -> None:
    """Add a step to the memory of these rows, in place, and revise their metric."""
    steps = np.concatenate([move[rows, None], runs.steps[rows, :-1]], axis=1)
    changes = np.concatenate([change[rows, None], runs.changes[rows, :-1]], axis=1)
    runs.steps[rows] = steps
    runs.changes[rows] = changes

    recency = 0.5 ** np.arange(MEMORY)
    ratio = np.sqrt((recency @ steps**2) / (recency @ changes**2))
    runs.metric[rows] = np.where(np.isfinite(ratio) & (ratio > 0), ratio, runs.metric[rows])


def _direction(runs: _Runs) -> np.ndarray:
    """The two-loop recursion (Nocedal 1980). Empty slots of the memory drop out."""
    curvature = np.vecdot(runs.steps, runs.changes)
    inverse = np.where(curvature > 0, 1 / curvature, 0)

    direction = runs.gradient.copy()
    shares = np.empty_like(inverse)
    for slot in range(MEMORY):
        shares[:, slot] = inverse[:, slot] * np.vecdot(runs.steps[:, slot], direction)
        direction -= shares[:, slot, None] * runs.changes[:, slot]
    direction *= runs.metric * runs.boost
    for slot in reversed(range(MEMORY)):
        correction = inverse[:, slot] * np.vecdot(runs.changes[:, slot], direction)
        direction += (shares[:, slot] - correction)[:, None] * runs.steps[:, slot]
    return direction
