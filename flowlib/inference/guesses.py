"""Where a user has said to look first: points of their own, or an earlier result."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from flowlib.inference.climbing import climb
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.meter import OutOfBudget
from flowlib.inference.reference import Reference
from flowlib.inference.search import draw_pool
from flowlib.inference.symmetry import from_values, to_values
from flowlib.models.targets import posterior_of
from flowlib.results.result import Result
from flowlib.runtime import checks
from flowlib.targets.base import Target

MOST_POINTS = 4096
COMPLETIONS = 8  # of a guess that leaves some sites out, each with other draws of their priors
# A posterior's draws lie dim / 2 nats below its top. If an earlier result's lie more than twice as
# far and this much besides, the data have changed too much for its search to count.
CHANGED = 10.0
MOVES = 6  # that earlier draws stand in for, as a crowd's history
MOST_DRAWS = 4096


class Guesses(NamedTuple):
    """Points to climb from."""

    points: np.ndarray
    draws: np.ndarray
    """An earlier result's."""
    vouched: bool
    """Whether that result was sound, and of nearly this posterior."""


def check(target: Target, init: Any) -> None:
    """Refuse an `init` that does not fit the target, before any work is done."""
    if init is None:
        return
    if not isinstance(init, Result | Mapping):
        raise TypeError("init must be a dict of site values, or an earlier Result.")
    _rows(target, _draws_of(init, target) if isinstance(init, Result) else init)


def identity(init: Any) -> Any:
    """What a checkpoint keeps of `init`."""
    if isinstance(init, Result):
        return init.unconstrained
    return init and {name: np.asarray(value, float) for name, value in init.items()}


def read(
    rng: np.random.Generator, evaluator: Evaluator, reference: Reference, init: Any
) -> Guesses:
    nothing = np.zeros((0, evaluator.target.dim))
    if init is None:
        return Guesses(nothing, nothing, False)
    if not isinstance(init, Result):
        return Guesses(_points(rng, evaluator, reference, init), nothing, False)
    sites = _draws_of(init, evaluator.target)
    own = init.folded or init
    rows = [rng.choice(np.flatnonzero(mode.members), 2) for mode in init.modes]
    tops = {name: np.concatenate(own.samples[name])[np.concatenate(rows)] for name in sites}
    points = _points(rng, evaluator, reference, tops)
    draws = _points(rng, evaluator, reference, sites)
    if init.method != "infer" or init.problems or len(sites) < len(_shapes(evaluator.target)):
        return Guesses(points, draws, False)
    try:
        steps = np.broadcast_to(0.01 * draws.std(0), points.shape)
        gains = climb(evaluator.gradients, points, steps).height - evaluator.values(points)
    except OutOfBudget:
        return Guesses(points, draws, False)
    return Guesses(points, draws, bool(np.median(gains) < evaluator.target.dim + CHANGED))


def crowd(rng: np.random.Generator, draws: np.ndarray, count: int) -> np.ndarray:
    """Some draws, shaped as the last moves of a crowd."""
    return draws[np.resize(rng.permutation(len(draws)), (count, MOVES))]


def _draws_of(result: Result, target: Target) -> dict[str, np.ndarray]:
    samples = (result.folded or result).samples
    shared = [name for name in _shapes(target) if name in samples]
    if not shared:
        raise ValueError(f"init is a result with none of the sites {list(_shapes(target))}.")
    rows = {name: np.concatenate(samples[name]) for name in shared}
    return {name: draws[:: -(-len(draws) // MOST_DRAWS)] for name, draws in rows.items()}


def _shapes(target: Target) -> dict[str, tuple[int, ...]]:
    if (posterior := posterior_of(target)) is None:
        return {"x": (target.dim,)}
    return {site.name: site.shape for site in posterior.layout.having("latent")}


def _rows(target: Target, sites: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Each site's values with a leading axis over the points."""
    shapes, rows = _shapes(target), {}
    for name, given in sites.items():
        if name not in shapes:
            raise ValueError(f"init names {name!r}, which is none of the latents {list(shapes)}.")
        value = np.asarray(checks.finite(f"init[{name!r}]", given), float)
        if shapes[name] not in (value.shape, value.shape[1:]):
            raise ValueError(
                f"init[{name!r}] must have shape {shapes[name]}, or one more axis in front for "
                f"several points; got {value.shape}."
            )
        rows[name] = value.reshape(-1, *shapes[name])
    counts = {len(value) for value in rows.values()} - {1}
    if len(counts) > 1 or not 1 <= max(counts, default=len(rows)) <= MOST_POINTS:
        raise ValueError(
            f"init must give its sites one value each, or as many, up to {MOST_POINTS}."
        )
    return rows


def _points(
    rng: np.random.Generator, evaluator: Evaluator, reference: Reference, sites: Mapping[str, Any]
) -> np.ndarray:
    target, rows = evaluator.target, _rows(evaluator.target, sites)
    if (posterior := posterior_of(target)) is None:
        return rows["x"]
    count = max(map(len, rows.values()))
    count *= 1 if len(rows) == len(_shapes(target)) or count > 64 else COMPLETIONS
    layout = posterior.layout
    values = layout.unpack(to_values(target, draw_pool(rng, evaluator, reference, count)))
    values |= {name: own[np.arange(count) % len(own)] for name, own in rows.items()}
    x = from_values(target, layout.pack(values))
    if not (usable := np.isfinite(x).all(1)).any():
        name = target.coordinate_names[np.argmin(np.isfinite(x[0]))]
        raise ValueError(f"init gives {name} a value outside its support, or on its bound.")
    return x[usable]
