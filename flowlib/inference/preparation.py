"""Before any search: check the model against NumPyro, bound its loops, and choose coordinates."""

import contextlib
import dataclasses
from typing import Any

import jax
import numpy as np

from flowlib.flows.parts import Part
from flowlib.inference import coordinates
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.meter import Meter, OutOfBudget
from flowlib.inference.reference import Reference
from flowlib.inference.search import draw_pool
from flowlib.models import guards, mistakes
from flowlib.models.guarded import Guarded
from flowlib.models.reparams import Conditional
from flowlib.models.targets import in_reparams, posterior_of
from flowlib.runtime import operations
from flowlib.targets.base import Target, check_start, nowhere_finite

TRIED, CHECKED = 16, 6  # points that are tried, and finite ones at which the model is checked
WIDER_TRIES = (10, 100, 1e4, 0.1)  # scales, for a density that is finite at none of those
FEWEST_TURNS, HEADROOM = (
    128,
    16,
)  # a loop may take this many times the turns that it was seen to need
PRIOR_DRAWS = 32, 512  # the fewest and the most at which NaN is looked for
PRIOR_WORK = 2e8  # multiplications that this may take
ANGLES_SHARE, CENTRING_SHARE = 0.1, 0.15  # of a budget, by the end of each


class Prepared(Part):
    """What the rest of `explore` starts from."""

    reparams: Any
    max_turns: int
    cost: float
    anchor: Any
    """A point near the bulk of a hierarchical posterior, or None."""
    undefined: tuple[str, float]


def prepare(rng: np.random.Generator, target: Target, meter: Meter) -> Prepared:
    """Raises `ModelError` for a model that would be sampled wrongly."""
    posterior = posterior_of(target)
    reparams = {} if posterior is None else coordinates.hierarchy(posterior.model)
    evaluator, x = _usable(rng, in_reparams(target, reparams), meter)
    if posterior is None:
        return Prepared({}, evaluator.max_turns, evaluator.cost, None, ("", 0.0))
    if reparams and not _agrees(evaluator, x):
        evaluator, x = _usable(rng, in_reparams(target, reparams := {}), meter)
    check_start(evaluator.target, x, evaluator.values(x))
    undefined = _undefined(rng, evaluator)

    more = coordinates.unused_entries(evaluator, x)
    # Angles can be sampled without their own coordinates, only less well.
    with contextlib.suppress(OutOfBudget), meter.stage("choosing coordinates", ANGLES_SHARE):
        more |= coordinates.circles(evaluator, x)
    if more:
        other, points = _usable(rng, in_reparams(evaluator.target, reparams | more), meter)
        if _agrees(other, points):
            evaluator, x, reparams = other, points, reparams | more
    anchor = None
    if any(isinstance(reparam, Conditional) for reparam in reparams.values()):
        evaluator, anchor = _centred(rng, evaluator, x)
    posterior = posterior_of(evaluator.target)
    assert posterior is not None
    return Prepared(posterior.reparams, evaluator.max_turns, evaluator.cost, anchor, undefined)


def turns_needed(evaluator: Evaluator, x: np.ndarray, *, at_least: int = 0) -> int:
    """A limit on the density's loops that leaves ample room at these points.

    An adaptive solver can take any number of steps at a point that only a search would try.
    """
    density = evaluator.target.density
    if not isinstance(density, Guarded):
        return guards.MAX_ITERATIONS
    traced = jax.make_jaxpr(lambda x: density.unguarded(x))(x[0])
    if "while" not in operations.primitives(traced):
        return guards.MAX_ITERATIONS
    turns = FEWEST_TURNS
    while turns < guards.MAX_ITERATIONS // HEADROOM:
        limited = evaluator.limited(turns)
        heights, slopes = dataclasses.replace(limited, meter=Meter()).gradients(x)
        evaluator.meter.spend(len(x))
        if np.mean(np.isfinite(heights) & slopes.any(1)) >= 0.25:
            break
        turns *= 4
    return max(at_least, min(HEADROOM * turns, guards.MAX_ITERATIONS))


def _usable(rng: np.random.Generator, target: Target, meter: Meter) -> tuple[Evaluator, np.ndarray]:
    """An evaluator whose loops are bounded, and a few points at which its density is finite."""
    evaluator, reference = Evaluator.of(target, meter), Reference.of(target)
    evaluator.start_compiling()
    x = tried = rng.uniform(-2, 2, (TRIED, target.dim))
    evaluator = evaluator.limited(turns_needed(evaluator, tried))
    for scale in (0, *WIDER_TRIES):
        if len(finite := x[np.isfinite(evaluator.values(x))]):
            return evaluator, finite[:CHECKED]
        count = np.clip(PRIOR_WORK // evaluator.cost, *PRIOR_DRAWS).astype(int)
        x = draw_pool(rng, evaluator, reference, count) * (scale or 1)
    raise nowhere_finite(target)


def _agrees(evaluator: Evaluator, x: np.ndarray) -> bool:
    posterior = posterior_of(evaluator.target)
    assert posterior is not None
    return mistakes.agrees(posterior, x, evaluator.values(x))


def _undefined(rng: np.random.Generator, evaluator: Evaluator) -> tuple[str, float]:
    """See `mistakes.outside_domains`, which is asked only if some draws of the prior are NaN."""
    posterior = posterior_of(evaluator.target)
    assert posterior is not None
    count = np.clip(PRIOR_WORK // evaluator.cost, *PRIOR_DRAWS).astype(int)
    x = draw_pool(rng, evaluator, Reference.of(evaluator.target), count)
    is_nan = np.isnan(evaluator.values(x, keep_nan=True))
    if not is_nan.any():
        return "", 0.0
    site, share = mistakes.outside_domains(posterior, x[is_nan])
    return site, float(share * is_nan.mean())


def _centred(
    rng: np.random.Generator, evaluator: Evaluator, x: np.ndarray
) -> tuple[Evaluator, Any]:
    """The evaluator with its hierarchy's maps fitted, if they then still agree with NumPyro."""
    try:
        with evaluator.meter.stage("choosing coordinates", CENTRING_SHARE):
            start = x[evaluator.values(x / 4).argmax()] / 4
            fitted, anchor = coordinates.fit_centring(rng, evaluator, start)
    except OutOfBudget:
        return evaluator, None
    nearby = anchor + 0.1 * rng.standard_normal((CHECKED, len(anchor)))
    is_usable = np.isfinite(fitted.values(anchor[None])).all() and _agrees(fitted, nearby)
    return (fitted, anchor) if is_usable else (evaluator, None)
