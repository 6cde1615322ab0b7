"""A limit on the loops in a density.

An adaptive solver can take any number of steps at a point that only a search would try. So each
loop gets a limit, past which the density is NaN. That says nothing about the mass there, and the
search raises the limit wherever it may matter: see `search.steps.retry_cut_off`.
"""

import jax
import numpy as np

from flowlib.inference.evaluation import Evaluator
from flowlib.models import guards
from flowlib.models.guarded import Guarded
from flowlib.runtime import operations
from flowlib.targets.base import Target

NO_LIMIT = guards.MAX_ITERATIONS


def hazards(target: Target) -> set[str]:
    """Those of the operations "while" and "pure_callback" that a density runs, at any depth."""
    density = target.density
    if not isinstance(density, Guarded):
        return set()
    x = np.zeros(target.dim)
    plain = jax.make_jaxpr(lambda x: density.unguarded(x))(x)
    if not operations.primitives(plain) & operations.HAZARDS:
        return set()
    return guards.guarded_operations(lambda x: density.unguarded(x), x) & {"while", "pure_callback"}


def finishes(evaluator: Evaluator, x: np.ndarray) -> np.ndarray:
    """At which rows the density and its gradient, which has loops of its own, are both found."""
    heights, slopes = evaluator.gradients(x)
    return np.isfinite(heights) & slopes.any(1)


def ample_limit(evaluator: Evaluator, x: np.ndarray) -> int:
    """A limit that leaves ample room at the easiest of these points.

    At others the density may be NaN for reasons of its own, which no limit would mend.
    """
    config = evaluator.config.preparation
    needed = config.fewest_iterations
    while config.headroom * needed < NO_LIMIT:
        if finishes(evaluator.limited(needed), x).any():
            return config.headroom * needed
        needed *= 4
    return NO_LIMIT
