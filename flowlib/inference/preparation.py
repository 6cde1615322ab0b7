"""Before any search: bound the density's loops, find where it is finite, and choose coordinates."""

import numpy as np

from flowlib.flows.parts import Part
from flowlib.inference import centring, coordinates, guesses, loops
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.guesses import Guesses
from flowlib.inference.starts import Reference, as_numpyro_starts
from flowlib.models import mistakes
from flowlib.models.reparams import Conditional, Reparam
from flowlib.models.targets import in_reparams, posterior_of
from flowlib.targets.base import Target, check_start, nowhere_finite


class Prepared(Part):
    """What the search starts from."""

    reparams: dict[str, Reparam]
    max_iterations: int
    calls_outside_code: bool
    valid: np.ndarray
    """A few points at which the density is finite, the highest first."""
    anchor: np.ndarray | None
    """A point near the bulk of a hierarchical posterior."""


class Undefined(Part):
    """Where in the prior the density is NaN."""

    share: float = 0.0
    cause: str = ""
    """One of "domain", "callback" and "solver"."""
    site: str = ""
    """For the first of those, the site at which a function is outside its domain."""


def first_coordinates(target: Target) -> Target:
    """A model with its hierarchies non-centred, which is the best guess before any data count."""
    posterior = posterior_of(target)
    if posterior is None:
        return target
    return in_reparams(target, centring.noncentred(posterior.model))


def prepare(rng: np.random.Generator, evaluator: Evaluator, given: Guesses) -> Prepared:
    """Raises `ModelError` for a model that would be sampled wrongly.

    Each change of coordinates is kept only if the density then still agrees with NumPyro's.
    """
    evaluator.start_compiling()
    hazards = loops.hazards(evaluator.target)
    if "while" in hazards:
        tried = _first_tries(rng, evaluator.target)
        evaluator = evaluator.limited(loops.ample_limit(evaluator, tried))

    x = _finite_points(rng, evaluator, given)
    if coordinates.reparams_of(evaluator) and not _agrees(evaluator, x):
        evaluator = evaluator.on(in_reparams(evaluator.target, {}))
        x = _finite_points(rng, evaluator, given)
    check_start(evaluator.target, x, evaluator.values(x))

    anchor = None
    if posterior_of(evaluator.target) is not None:
        evaluator.meter.begin("choosing coordinates", evaluator.config.budget.coordinates)
        evaluator, x = _with_angles_and_unused_entries(rng, evaluator, x, given)
        evaluator, anchor = _centred(rng, evaluator, x)
        # Other coordinates only make sampling faster, so to go without them is no problem.
        evaluator.meter.ran_out = False

    reparams = coordinates.reparams_of(evaluator)
    valid = x if anchor is None else anchor[None]
    return Prepared(reparams, evaluator.max_iterations, "pure_callback" in hazards, valid, anchor)


def undefined(rng: np.random.Generator, evaluator: Evaluator, prepared: Prepared) -> Undefined:
    """How much of the prior is cut out by NaN, unless the cause is mere overflow."""
    target = evaluator.target
    posterior = posterior_of(target)
    if posterior is None and not prepared.calls_outside_code:
        return Undefined()  # a plain target may mark the edge of its support by NaN

    x = Reference.of(target).finite_draws(rng, target, _num_prior_draws(evaluator))
    is_nan = np.isnan(evaluator.values(x, keep_nan=True))
    share = float(is_nan.mean())
    if not share:
        return Undefined()
    if posterior is None or prepared.calls_outside_code:
        return Undefined(share, "callback")
    if prepared.max_iterations < loops.NO_LIMIT:
        return Undefined(share, "solver")
    site, share_of_nan = mistakes.outside_domains(posterior, x[is_nan])
    return Undefined(share * share_of_nan, "domain", site)


def _first_tries(rng: np.random.Generator, target: Target) -> np.ndarray:
    """Points that are moderate under a vague prior, and others that are so under a sharp one."""
    near_origin = as_numpyro_starts(rng, 16, target.dim)
    return np.concatenate([near_origin, Reference.of(target).finite_draws(rng, target, 16)])


def _num_prior_draws(evaluator: Evaluator) -> int:
    config = evaluator.config.preparation
    return int(np.clip(config.prior_work // evaluator.cost, *config.prior_draws))


def _finite_points(rng: np.random.Generator, evaluator: Evaluator, given: Guesses) -> np.ndarray:
    """A few points at which the density is finite, the highest first."""
    target = evaluator.target
    x = np.concatenate([guesses.points(rng, target, given)[:16], _first_tries(rng, target)])
    heights = evaluator.values(x)
    if not np.isfinite(heights).any():
        x = Reference.of(target).scattered(rng, target, 4 * _num_prior_draws(evaluator))
        heights = evaluator.values(x)
    if not np.isfinite(heights).any():
        x = _towards_the_support(rng, evaluator, x)
        heights = evaluator.values(x)
    if not np.isfinite(heights).any():
        raise nowhere_finite(target)

    highest = np.argsort(-heights)[: evaluator.config.preparation.num_checked]
    return x[highest[np.isfinite(heights[highest])]]


def _towards_the_support(
    rng: np.random.Generator, evaluator: Evaluator, pool: np.ndarray
) -> np.ndarray:
    """Points at which as many observations as possible are inside their supports.

    Where each of many latents bounds some data, no draw of the prior has them all right at once.
    So one coordinate at a time is taken from another row of the pool, for as long as that helps.
    """
    posterior = posterior_of(evaluator.target)
    if posterior is None:
        return pool

    count = len(pool) // 16
    x = pool[:count]
    fewest = np.inf
    failures = 0
    while fewest > 0 and failures < 16:
        pointwise = posterior.at(("pointwise",), x)["pointwise"]
        outside = np.zeros(count)
        for terms in pointwise.values():
            outside += np.sum(~np.isfinite(terms.reshape(count, -1)), axis=1)
        failures = 0 if outside.min() < fewest else failures + 1
        fewest = outside.min()

        # The first row stays as it is, so that no round loses ground.
        x = np.tile(x[outside.argmin()], (count, 1))
        axes = rng.integers(x.shape[1], size=count - 1)
        x[np.arange(1, count), axes] = pool[rng.integers(len(pool), size=count - 1), axes]
    return x


def _agrees(evaluator: Evaluator, x: np.ndarray) -> bool:
    return mistakes.agrees(coordinates.model_of(evaluator), x, evaluator.values(x))


def _with_angles_and_unused_entries(
    rng: np.random.Generator, evaluator: Evaluator, x: np.ndarray, given: Guesses
) -> tuple[Evaluator, np.ndarray]:
    """The evaluator with such sites in coordinates of their own, and finite points in those."""
    found = coordinates.unused_entries(evaluator, x)
    if evaluator.config.use.angles:
        found |= coordinates.angles(evaluator, x)
    if not found:
        return evaluator, x

    other = evaluator.on(in_reparams(evaluator.target, coordinates.reparams_of(evaluator) | found))
    points = _finite_points(rng, other, given)
    return (other, points) if _agrees(other, points) else (evaluator, x)


def _centred(
    rng: np.random.Generator, evaluator: Evaluator, x: np.ndarray
) -> tuple[Evaluator, np.ndarray | None]:
    """The evaluator with its hierarchies as centred as their data call for, and an anchor."""
    reparams = coordinates.reparams_of(evaluator)
    if not any(isinstance(reparam, Conditional) for reparam in reparams.values()):
        return evaluator, None

    fitted, anchor = centring.fit(rng, evaluator, x)
    nearby = anchor + 0.1 * rng.standard_normal(x.shape)
    if np.isfinite(fitted.values(anchor[None])).all() and _agrees(fitted, nearby):
        return fitted, anchor
    return evaluator, None
