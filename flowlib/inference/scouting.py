"""The search in many dimensions: a few climbs and lines, which give chains places to start.

There a maximum says little about the mass around it. So whatever might be another mode gets a chain
of its own, and warm-up finds out which of them are separate, and what they weigh.
"""

from typing import Any

import numpy as np

from flowlib.inference import screening
from flowlib.inference.climbing import climb
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.meter import OutOfBudget
from flowlib.inference.reference import Reference
from flowlib.inference.search import Searched, draw_pool, first_steps
from flowlib.inference.settings import Effort, Settings

CLIMBS, ITERATIONS = 8, 80
POOL = 128
DIFFUSE, DIFFUSE_ITERATIONS = 4, 8  # chains that start as NumPyro's do, after a very short climb
MOST_CANDIDATES = 4
TOO_LOW = 30.0  # nats below the highest maximum
APART = 8.0  # widths, in some coordinate, by which two maxima differ
NUMBERS_SCREENED = 2e7  # coordinates of all the points on lines


def scout(
    rng: np.random.Generator,
    evaluator: Evaluator,
    reference: Reference,
    effort: Effort,
    anchor: Any,
    guesses: np.ndarray,
    settings: Settings,
) -> tuple[np.ndarray, Searched]:
    """Points for chains to start from."""
    starts = settings.part(rng, diffuse_starts, evaluator, reference, anchor)
    pool, dim = draw_pool(rng, evaluator, reference, POOL), evaluator.target.dim
    tried = np.concatenate([guesses[:CLIMBS], starts[: CLIMBS // 2], pool[: CLIMBS // 2]])
    count = int(min(effort.screened, NUMBERS_SCREENED // dim))
    candidates, times, ran_out = np.zeros((0, dim)), np.zeros(0, int), False
    try:
        on_lines, _ = settings.part(rng, screening.along_lines, evaluator, starts[0], pool, count)
        tried = np.concatenate([tried, on_lines[:MOST_CANDIDATES]])
        steps = first_steps(rng, tried, pool, local=True)
        ends = climb(evaluator.gradients, tried, steps, iterations=ITERATIONS)
        ends = ends.take(ends.converged & (ends.height > ends.height.max() - TOO_LOW))
        candidates, times = _distinct(*ends.take(np.argsort(-ends.height))[::2])
        # A climb that has not converged may be on its way down a neck, so its start stands for it.
        if len(candidates) < 2:
            candidates = np.concatenate([on_lines[: MOST_CANDIDATES // 2], guesses[:2], candidates])
    except OutOfBudget:
        ran_out = True
    several, overflowed = len(times) > 1, len(times) > MOST_CANDIDATES
    record = Searched(
        len(tried), count, 1, several, times, overflowed, ran_out, ran_out, np.zeros((0, 0, dim))
    )
    return np.concatenate([starts, candidates[:MOST_CANDIDATES]]), record


def diffuse_starts(
    rng: np.random.Generator, evaluator: Evaluator, reference: Reference, anchor: Any
) -> np.ndarray:
    """Starts that owe nothing to any maximum: the anchor, or else the highest of a few points."""
    if anchor is not None:
        return np.tile(anchor, (DIFFUSE, 1))
    dim = evaluator.target.dim
    x = np.concatenate(
        [rng.uniform(-2, 2, (4 * DIFFUSE, dim)), draw_pool(rng, evaluator, reference, 16)]
    )
    try:
        x = x[np.argsort(~np.isfinite(evaluator.values(x)), kind="stable")[:DIFFUSE]]
        ends = climb(evaluator.gradients, x, np.full(x.shape, 0.1), iterations=DIFFUSE_ITERATIONS)
    except OutOfBudget:
        return x[:DIFFUSE]
    return ends.x[np.argsort(-ends.height)]


def _distinct(x: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that differ from all before them, and how many rows each stands for."""
    kept: list[int] = []
    owners = []
    for row in range(len(x)):
        near = [k for k in kept if (np.abs(x[row] - x[k]) < APART * (scale[row] + scale[k])).all()]
        kept += [] if near else [row]
        owners.append(kept.index(near[0] if near else row))
    return x[kept], np.bincount(owners, minlength=len(kept)) if kept else np.zeros(0, int)
