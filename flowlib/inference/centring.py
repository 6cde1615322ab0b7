"""Deciding how far to non-centre each latent of a hierarchy.

`models.reparams.Conditional` standardises a latent by its prior and by a normal approximation to
the rest of the model. This module measures that approximation.
"""

from typing import cast

import jax
import numpy as np
from jax import Array

from flowlib.inference.coordinates import Reparams, model_of
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.search.optimiser import optimise
from flowlib.models import density, guards, row_loop
from flowlib.models.guarded import Guarded
from flowlib.models.model import Model
from flowlib.models.program import Program, shape_of
from flowlib.models.reparams import Conditional
from flowlib.models.targets import in_reparams
from flowlib.targets.density import Density, Formula

ITERATIONS = 40  # of the optimiser, in each round
STEP = 1e-4  # of the finite differences that measure curvature


def noncentred(model: Model) -> Reparams:
    """Fully non-centred maps for the latents whose prior's location or scale comes from others."""
    dependent = model.depending_on("parameters", "latent") - set(density.undrawable(model))
    latents = [site for site in model.layout.having("latent") if site.name in dependent]
    if sum(site.size for site in latents) < 2:
        return {}
    return {site.name: Conditional(*np.zeros((2, *site.unconstrained_shape))) for site in latents}


def fit(
    rng: np.random.Generator, evaluator: Evaluator, valid: np.ndarray
) -> tuple[Evaluator, np.ndarray]:
    """The evaluator with its `Conditional` maps fitted, and a point near the posterior's bulk.

    Each round optimises, and then measures the slope and the curvature of the rest of the model in
    each non-centred entry. What it optimises is the mean of the density over a unit step either way
    in those entries, which is a variational bound. The density itself can rise without limit, where
    latents match their data exactly and the noise goes to zero.
    """
    config = evaluator.config.preparation
    posterior = model_of(evaluator)
    names = [name for name, own in posterior.reparams.items() if isinstance(own, Conditional)]
    is_noncentred = np.zeros(evaluator.target.dim, bool)
    for name in names:
        is_noncentred[posterior.layout.positions()[name]] = True

    candidates = np.where(is_noncentred, 0, np.concatenate([valid, valid / 4]))
    x = candidates[evaluator.values(candidates).argmax()]
    num_pairs = 2 if is_noncentred.sum() < 64 else 1
    round_cost = 2 * num_pairs * ITERATIONS + len(names) * config.curvature_probes
    for _ in range(config.centring_rounds):
        if not evaluator.meter.allows(round_cost):
            break
        steps = is_noncentred * rng.choice([-1.0, 1.0], (num_pairs, len(x)))
        x = _optimise_smoothed(evaluator, x, np.concatenate([steps, -steps]))

        before = model_of(evaluator).reparams
        measured = {name: _measured(rng, evaluator, x, name) for name in names}
        refitted = evaluator.on(in_reparams(evaluator.target, before | measured))
        # In the new coordinates, zero is one Newton step on from where each entry was.
        stepped = np.where(is_noncentred, 0, x)
        if not np.isfinite(refitted.values(stepped[None])):
            break
        evaluator, x = refitted, stepped

        changes = [_change(cast(Conditional, before[name]), measured[name]) for name in names]
        if max(changes) < config.centring_settled:
            break
    return evaluator, x


def _optimise_smoothed(evaluator: Evaluator, x: np.ndarray, steps: np.ndarray) -> np.ndarray:
    def smoothed(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        heights, slopes = evaluator.gradients(rows[0] + steps)
        return heights.mean(keepdims=True), slopes.mean(0, keepdims=True)

    return optimise(smoothed, x[None], np.full((1, len(x)), 0.1), iterations=ITERATIONS).x[0]


def _measured(
    rng: np.random.Generator, evaluator: Evaluator, x: np.ndarray, name: str
) -> Conditional:
    """A site's map, from the slope in its perturbation and how that changes with it.

    Several entries are perturbed together, with random signs. That gives the diagonal of the
    curvature exactly if they do not interact, and without bias if they do.
    """
    posterior = model_of(evaluator)
    positions = posterior.layout.positions()[name]
    entries = positions.ravel()
    num_probes = min(evaluator.config.preparation.curvature_probes, len(entries))
    probe_of = 1 + np.arange(len(entries)) % num_probes  # the first row perturbs nothing
    steps = STEP * rng.choice([-1.0, 1.0], len(entries))
    perturbations = np.zeros((1 + num_probes, len(x)))
    perturbations[probe_of, entries] = steps

    evaluator.meter.spend(len(perturbations))
    with posterior.model.precision():
        program = posterior.model.traced(_trace_perturbed, posterior.reparams)
        total = Guarded(Formula(_perturbed_total, (program, x, posterior.reparams)))
        total = total.with_max_iterations(evaluator.max_iterations)
        slopes, values = row_loop.map_rows(
            _slope_and_value, total, perturbations, width=2 * len(x), cost=evaluator.cost
        )

    curvature = (slopes[0, entries] - slopes[probe_of, entries]) / steps
    precision = np.nan_to_num(curvature, posinf=0).clip(0)
    # With no curvature to hold it, a slope would carry the entry off.
    pull = np.where(precision > 0, slopes[0, entries] + precision * values[0, entries], 0)
    shape = positions.shape
    return Conditional(precision.reshape(shape), np.nan_to_num(pull).reshape(shape))


def _change(old: Conditional, new: Conditional) -> float:
    """The mean change in log precision, where that is not negligible."""
    floor = 1e-3 * max(old.precision.max(), new.precision.max()) + 1e-300
    return float(np.mean(np.abs(np.log((new.precision + floor) / (old.precision + floor)))))


# `row_loop` compiles once for each function object, so these are not closures.


def _trace_perturbed(model: Model, reparams: Reparams) -> Program:
    point = shape_of([model.layout.dim])
    return Program(lambda *args: density.perturbed(model, *args), point, point, reparams)


def _perturbed_total(perturbation: Array, program: Program, x: Array, reparams: Reparams) -> Array:
    return program("total", perturbation, x, reparams)


def _slope_and_value(total: Density, perturbation: Array) -> tuple[Array, Array]:
    program, x, reparams = cast(tuple[Program, Array, Reparams], total.arguments)
    value = guards.with_guards(lambda: program("free", perturbation, x, reparams))()
    return jax.grad(total)(perturbation), value
