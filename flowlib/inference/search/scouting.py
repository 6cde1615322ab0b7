"""The search in many dimensions: a few optimiser runs and lines, which give chains their starts.

There a maximum says little about the mass around it. So whatever might be another mode gets a chain
of its own, and the warm-up finds out which of them are separate, and what they weigh.
"""

import dataclasses

import numpy as np

from flowlib.inference.evaluation import Evaluator
from flowlib.inference.search import screening
from flowlib.inference.search.optimiser import optimise
from flowlib.inference.search.state import Found
from flowlib.inference.search.steps import first_steps
from flowlib.inference.starts import Reference, as_numpyro_starts

CHAINS = 4  # that start from no maximum, and as many again for the modes that are suspected


def diffuse_starts(
    rng: np.random.Generator, evaluator: Evaluator, valid: np.ndarray, anchor: np.ndarray | None
) -> np.ndarray:
    """Starts that owe nothing to any maximum: the anchor, or NumPyro's after a few steps uphill."""
    if anchor is not None:
        return np.tile(anchor, (CHAINS, 1))

    x = np.concatenate([as_numpyro_starts(rng, 4 * CHAINS, evaluator.target.dim), valid])
    x = np.resize(x[np.isfinite(evaluator.values(x))], (CHAINS, x.shape[1]))
    ends = optimise(evaluator.gradients, x, np.full(x.shape, 0.1), iterations=8)
    return ends.x[np.argsort(-ends.height)]


def scout(
    rng: np.random.Generator, evaluator: Evaluator, starts: np.ndarray, guesses: np.ndarray
) -> tuple[Found, np.ndarray]:
    """A record of the search, and further starts that may be in other modes than these."""
    config = evaluator.config
    target = evaluator.target
    found = Found.nothing(evaluator)
    count = min(config.effort(evaluator.cost, target.dim).num_screened, 20_000_000 // target.dim)
    if not config.use.search_in_many_dimensions or not evaluator.allows_values(count):
        return found, guesses[:CHAINS]

    pool = Reference.of(target).finite_draws(rng, target, 128)
    on_lines = screening.along_lines(rng, evaluator, starts[0], pool, count)[:CHAINS]
    tried = np.concatenate([guesses[: 2 * CHAINS], starts, pool[:CHAINS], on_lines])
    steps = first_steps(rng, tried, pool)
    ends = optimise(evaluator.gradients, tried, steps, iterations=80, allows=evaluator.meter.allows)

    rows = np.flatnonzero(ends.converged & (ends.height > ends.height.max() - 30))
    rows = rows[np.argsort(-ends.height[rows])]
    candidates = _distinct(ends.x[rows], ends.scale[rows])
    found = dataclasses.replace(
        found, num_starts=len(tried), num_screened=count, overflowed=len(candidates) > CHAINS
    )
    if len(candidates) < 2:
        # A run that has not converged may be on its way down a neck, so its start stands for it.
        candidates = np.concatenate([on_lines[:2], guesses[:2], candidates])
    return found, candidates[:CHAINS]


def _distinct(x: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The rows that differ from all before them by eight widths, in some coordinate."""
    kept: list[int] = []
    for row in range(len(x)):
        is_apart = np.abs(x[row] - x[kept]) >= 8 * (scale[row] + scale[kept])
        if is_apart.any(1).all():
            kept.append(row)
    return x[kept]
