"""Choosing coordinates for a NumPyro model, from its graph and from a few evaluations."""

import dataclasses
from typing import Any, cast

import jax
import numpy as np
from jax import Array

from flowlib.inference.climbing import climb
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.maxima import Maximum
from flowlib.inference.symmetry import log_joint
from flowlib.models import density, guards, row_loop
from flowlib.models.guarded import Guarded
from flowlib.models.model import Model
from flowlib.models.posterior import Posterior
from flowlib.models.program import Program, shape_of
from flowlib.models.reparams import Circle, Conditional, Pinned, Reparam
from flowlib.models.targets import in_reparams, posterior_of
from flowlib.targets.density import Density, Formula

Reparams = dict[str, Reparam]

MOST_ANGLES = 512  # entries of one site that are tested for being on a circle
SEAM, NEAR_SEAM = (
    1e-5,
    0.01,
)  # shares of its range by which an entry is inside a bound, in that test
CENTRING_ROUNDS = 6
CENTRING_ITERATIONS = 40
SETTLED = 0.2  # the change in log precision between two rounds, on average
PROBES = 48  # of the curvature, for each site
NUDGE = 1e-4
WINDOW_PLACES = 64  # tried for the edge of a circle's window
WINDOW_CLEARANCE = 8.0  # von Mises concentration, by which an edge is kept away from the draws


def hierarchy(model: Model) -> Reparams:
    """Non-centred maps for the latents whose prior's location or scale comes from others."""
    dependent = model.depending_on("parameters", "latent") - set(density.undrawable(model))
    latents = [site for site in model.layout.having("latent") if site.name in dependent]
    if sum(site.size for site in latents) < 2:
        return {}
    return {site.name: Conditional(*np.zeros((2, *site.unconstrained_shape))) for site in latents}


def unused_entries(evaluator: Evaluator, x: np.ndarray) -> Reparams:
    """Maps for masked sites with entries that nothing depends on, at any of these points."""
    layout = _posterior(evaluator).layout
    masked = [site for site in layout.having("latent") if site.prior == "masked"]
    if not masked:
        return {}
    slopes = layout.split(evaluator.gradients(x)[1])
    found: dict[str, Reparam] = {}
    for site in masked:
        # The Jacobian of a positive site adds a slope of exactly 1.
        entries = (slopes[site.name] == 0).all(0) | (slopes[site.name] == 1).all(0)
        moved = x.copy()
        moved[:, layout.positions()[site.name][entries]] *= -1.7
        if entries.any() and np.allclose(log_joint(evaluator, moved), log_joint(evaluator, x)):
            found[site.name] = Pinned(entries)
    return found


def circles(evaluator: Evaluator, x: np.ndarray) -> Reparams:
    """Maps for the sites with entries whose density is periodic, at all of these points."""
    found: Reparams = {}
    for site in _posterior(evaluator).layout.having("latent"):
        if site.name in _posterior(evaluator).reparams or site.scan < 0:
            continue
        positions = _posterior(evaluator).layout.positions()[site.name]
        if site.support == "interval" and site.size <= MOST_ANGLES:
            entries, low, period = _joins_up(evaluator, x[:2], site.name, positions)
        elif site.support == "real" and site.prior in ("other", "masked"):
            entries = np.full(site.shape, _repeats(evaluator, x, positions))
            low, period = np.full(site.shape, -np.pi), np.full(site.shape, 2 * np.pi)
        else:
            continue
        if entries.any():
            windowed = np.zeros(site.shape, bool)
            found[site.name] = Circle(entries, low, period, low + period / 2, windowed)
    return found


def with_windows(posterior: Posterior, maxima: list[Maximum]) -> Reparams:
    """The maps with each circle's window on, and its edges where the maxima have least mass."""
    reparams = dict(posterior.reparams)
    for name, reparam in reparams.items():
        if not isinstance(reparam, Circle):
            continue
        places = np.arange(WINDOW_PLACES).reshape(-1, *[1] * reparam.low.ndim) / WINDOW_PLACES
        edges, crowding = reparam.low + reparam.period * places, 0 * reparam.low * places
        for maximum in maxima:
            draws = posterior.layout.split(maximum.draws)[name][:, None]
            nearness = np.exp(
                WINDOW_CLEARANCE * np.cos(2 * np.pi * (draws - edges) / reparam.period)
            )
            crowding += np.exp(maximum.log_mass - maxima[0].log_mass) * nearness.mean(0)
        edge = np.take_along_axis(edges, crowding.argmin(0)[None], axis=0)[0]
        windowed = np.ones_like(reparam.entries)
        reparams[name] = dataclasses.replace(
            reparam, centre=edge + reparam.period / 2, windowed=windowed
        )
    return reparams


def fit_centring(
    rng: np.random.Generator, evaluator: Evaluator, x: np.ndarray
) -> tuple[Evaluator, np.ndarray]:
    """The evaluator with its `Conditional` maps fitted, and a point near the posterior's bulk.

    Each round climbs, and then measures the curvature and the force that the rest of the model
    exerts on each entry. The climb is on the mean over a unit step either way in those entries,
    which is a variational bound. The density itself can rise without limit, where latents match
    their data exactly and the noise goes to zero.
    """
    posterior = _posterior(evaluator)
    positions = posterior.layout.positions()
    names = [
        name for name, reparam in posterior.reparams.items() if isinstance(reparam, Conditional)
    ]
    is_conditional = np.isin(
        np.arange(len(x)), np.concatenate([positions[n].ravel() for n in names])
    )
    x = np.where(is_conditional, 0, x)
    for _ in range(CENTRING_ROUNDS):
        noise = is_conditional * rng.choice([-1.0, 1.0], (1 + (is_conditional.sum() < 64), len(x)))
        x = _climb_smoothed(evaluator, x, np.concatenate([noise, -noise]))
        before = _posterior(evaluator).reparams
        reparams = before | {name: _measured(rng, evaluator, x, name) for name in names}
        target = in_reparams(evaluator.target, reparams).with_max_iterations(evaluator.max_turns)
        refitted = Evaluator.of(target, evaluator.meter, cost=evaluator.cost)
        # In the new reparameterisation, zero is one Newton step on from where each entry was.
        if not np.isfinite(refitted.values(np.where(is_conditional, 0, x)[None])):
            break
        evaluator, x = refitted, np.where(is_conditional, 0, x)
        if max(_change(before[name], reparams[name]) for name in names) < SETTLED:
            break
    return evaluator, x


def _posterior(evaluator: Evaluator) -> Posterior:
    posterior = posterior_of(evaluator.target)
    assert posterior is not None
    return posterior


def _joins_up(
    evaluator: Evaluator, x: np.ndarray, name: str, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which entries of a bounded site have a density that runs on smoothly from its upper bound
    into its lower one; and each entry's lower bound and range."""
    shares = np.array([SEAM, 3 * SEAM, NEAR_SEAM, 0.37, 1 - SEAM])
    flat, count = positions.ravel(), positions.size
    tried = np.tile(x[None, :, None], (len(shares), 1, count, 1))
    tried[:, :, np.arange(count), flat] = np.log(shares / (1 - shares))[:, None, None]
    rows = tried.reshape(-1, x.shape[1])
    first, second, near, middle, last = log_joint(evaluator, rows).reshape(tried.shape[:-1])
    values = (
        _posterior(evaluator).latents_at(rows)["latents"][name].reshape(*tried.shape[:-1], count)
    )
    values = np.diagonal(values, 0, -2, -1)
    period = (values[-1] - values[0]) / (1 - 2 * SEAM)
    low = values[0] - SEAM * period
    across, along = first - last, second - first  # two equal steps, if the ends join
    is_smooth = np.abs(across - along) <= 0.3 * np.abs(along) + 2e-6 * np.abs(middle - first)
    # Far from any signal both ends are alike, and so is all that is near them.
    is_level = np.abs(near - first) <= 1e-10 * np.abs(first)
    fixed = np.isclose(low, low[0], atol=1e-9).all(0) & np.isclose(period, period[0]).all(0)
    joins = is_smooth.all(0) & ~is_level.all(0) & fixed
    return tuple(array.reshape(positions.shape) for array in (joins, low[0], period[0]))  # type: ignore[return-value]


def _repeats(evaluator: Evaluator, x: np.ndarray, positions: np.ndarray) -> bool:
    """Whether an unbounded site's density repeats after a full turn, as under `CircularReparam`."""
    shift = np.zeros(x.shape[1])
    shift[positions.ravel()] = 1 + np.arange(positions.size) % 3  # differences alone would not do
    heights = evaluator.values(np.concatenate([x, x + 2 * np.pi * shift, x + shift]))
    here, turned, between = heights.reshape(3, -1)
    return np.allclose(here, turned, rtol=1e-9) and not np.allclose(here, between, rtol=1e-9)


def _climb_smoothed(evaluator: Evaluator, x: np.ndarray, noise: np.ndarray) -> np.ndarray:
    def smoothed(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        heights, slopes = evaluator.gradients(rows[0] + noise)
        return heights.mean(keepdims=True), slopes.mean(0, keepdims=True)

    steps = np.full((1, len(x)), 0.1)
    return climb(smoothed, x[None], steps, iterations=CENTRING_ITERATIONS).x[0]


def _measured(rng: np.random.Generator, evaluator: Evaluator, x: np.ndarray, name: str) -> Reparam:
    """A site's reparameterisation, from the gradient in its nudges and how that changes with them.

    Entries that are `PROBES` apart are nudged together, with random signs. That gives the diagonal
    of the curvature exactly if they do not interact, and without bias if they do.
    """
    posterior = _posterior(evaluator)
    positions = posterior.layout.positions()[name]
    flat, probes = positions.ravel(), min(PROBES, positions.size)
    signs, rows = rng.choice([-1.0, 1.0], len(flat)), 1 + np.arange(len(flat)) % probes
    nudges = np.zeros((1 + probes, len(x)))
    nudges[rows, flat] = NUDGE * signs
    evaluator.meter.require(len(nudges))
    evaluator.meter.spend(len(nudges))
    with posterior.model.precision():
        program = posterior.model.traced(_nudged_program, posterior.reparams)
        total = Formula(_nudged_total, (program, x, posterior.reparams))
        shared = Guarded(total).with_max_iterations(evaluator.max_turns)
        forces, free = row_loop.map_rows(
            _force, shared, nudges, width=2 * len(x), cost=evaluator.cost
        )
    precision = np.nan_to_num(
        (forces[0, flat] - forces[rows, flat]) * signs / NUDGE, posinf=0
    ).clip(0)
    # With no curvature to hold it, a force would carry the entry off.
    pull = np.nan_to_num(np.where(precision > 0, forces[0, flat] + precision * free[0, flat], 0))
    return Conditional(precision.reshape(positions.shape), pull.reshape(positions.shape))


def _change(old: Any, new: Any) -> float:
    floor = 1e-3 * max(old.precision.max(), new.precision.max()) + 1e-300
    return float(np.mean(np.abs(np.log((new.precision + floor) / (old.precision + floor)))))


def _nudged_program(model: Model, reparams: Reparams) -> Program:
    point = shape_of([model.layout.dim])
    return Program(lambda *args: density.perturbed(model, *args), point, point, reparams)


def _nudged_total(nudge: Array, program: Program, x: Array, reparams: Reparams) -> Array:
    return program("total", nudge, x, reparams)


def _force(total: Density, nudge: Array) -> tuple[Array, Array]:
    program, x, reparams = cast(tuple[Program, Array, Reparams], total.arguments)
    return jax.grad(total)(nudge), guards.with_guards(lambda: program("free", nudge, x, reparams))()
