"""The first stage of `infer`: where is the mass?"""

import dataclasses

import numpy as np
from jax import Array

from flowlib.flows.parts import Part
from flowlib.inference import coordinates, guesses, loops, moving, preparation, tempering
from flowlib.inference.config import Config
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.preparation import Prepared, Undefined
from flowlib.inference.run import Run
from flowlib.inference.search import rounds, scouting
from flowlib.inference.search.maxima import Maximum, reference_over, within_one_revolution
from flowlib.inference.search.state import Found
from flowlib.inference.starts import Reference
from flowlib.inference.symmetry import Symmetry
from flowlib.inference.tempering import Tempering
from flowlib.models.targets import in_reparams
from flowlib.runtime import checks
from flowlib.targets.base import Target


@dataclasses.dataclass(frozen=True)
class Exploration:
    """Where the mass is, and the terms in which the later stages work."""

    target: Target
    """In the coordinates that were chosen."""
    max_iterations: int
    cost: float
    reference: Reference
    symmetry: Symmetry
    maxima: tuple[Maximum, ...]
    """Those with a share of the mass worth having, heaviest first."""
    starts: np.ndarray
    """Points from which chains can set out."""
    particles: np.ndarray | None = None
    """Their last moves, shaped (particle, move, dim). None if a few chains are used instead."""
    log_evidence: float = -np.inf
    """Tempering's rough estimate, if there is one."""
    step_size: float = 0.5

    def evaluator(self, run: Run) -> Evaluator:
        """An evaluator for the next stage, with a meter of its own."""
        target = self.target.with_max_iterations(self.max_iterations)
        return Evaluator.of(target, run.config, run.meter(), self.reference, self.cost)


class Searched(Part):
    """What the search for modes did."""

    num_starts: int
    num_screened: int
    has_several: bool
    """Whether it met more than one maximum, however low."""
    times_reached: np.ndarray
    """For each of the exploration's maxima, how many independent starts led to it."""
    overflowed: bool
    """Whether there were high maxima for which there was no room."""
    stopped_short: bool
    """Whether it stopped at its limit, and not because it had nothing more to find."""
    least_log_evidence: float
    """A rough lower bound, from the points that it measured and that are no maxima."""
    noisy_log_mass: float
    """Roughly the most mass, less its noise, at any point that was set aside as rounding error."""
    paths: np.ndarray
    """Some of the first optimiser runs, shaped (step, run, dim)."""


class Explored(Part):
    """The record of this stage."""

    gradients: int
    out_of_budget: bool
    search: Searched
    tempering: Tempering | None
    undefined: Undefined


def explore(key: Array, target: Target, run: Run) -> tuple[Exploration, Explored]:
    """Choose coordinates, search for modes, and temper as much as what was found calls for."""
    rng = checks.generator(key)
    config = run.config
    meter = run.meter()

    meter.begin("reading the model")
    evaluator = Evaluator.of(preparation.first_coordinates(target), config, meter)
    prepared = run.once(rng, preparation.prepare, evaluator, run.guesses)
    evaluator = evaluator.on(in_reparams(target, prepared.reparams))
    evaluator = evaluator.limited(prepared.max_iterations)
    moving.start_compiling(evaluator, Symmetry.none(0), curved=False)

    meter.begin("searching for modes", config.budget.search)
    found, starts, searched = run.once(rng, _search, evaluator, prepared, run)
    evaluator = evaluator.limited(found.max_iterations)
    undefined = run.once(rng, preparation.undefined, evaluator, prepared)

    # Now that the modes are known, each angle's window can be placed so as to cut through none.
    maxima = found.weighty_maxima(config)
    target = in_reparams(target, coordinates.with_windows(evaluator, maxima))
    maxima = [_within_window(target, maximum) for maximum in maxima]
    state = Exploration(
        target=target,
        max_iterations=found.max_iterations,
        cost=evaluator.cost,
        reference=reference_over(maxima, Reference.of(target)),
        symmetry=found.symmetry,
        maxima=tuple(maxima),
        starts=found.symmetry.fold(target, within_one_revolution(target, starts)),
    )

    tempered = None
    num_particles = _num_particles(config, state, searched)
    if num_particles:
        meter.begin("tempering", config.budget.tempering)
        evaluator = evaluator.on(target, state.reference)
        state, tempered = _tempered(rng, evaluator, state, num_particles, run)
    return state, Explored(meter.spent - run.spent, meter.ran_out, searched, tempered, undefined)


def _search(
    rng: np.random.Generator, evaluator: Evaluator, prepared: Prepared, run: Run
) -> tuple[Found, np.ndarray, Searched]:
    """What the search finds, starts for chains, and its record."""
    config = evaluator.config
    given = guesses.points(rng, evaluator.target, run.guesses)
    starts = scouting.diffuse_starts(rng, evaluator, prepared.valid, prepared.anchor)

    stopped_short = False
    if evaluator.target.dim > config.search.most_dimensions:
        found, others = scouting.scout(rng, evaluator, starts, given)
        starts = np.concatenate([starts, others])
    else:
        tried = np.concatenate([given, prepared.valid[:1]])
        found, stopped_short = rounds.search(rng, evaluator, tried, run)

    # Chains go further than optimiser runs, so they need ample room wherever there is mass.
    if found.max_iterations < loops.NO_LIMIT:
        typical = [maximum.draws[:8] for maximum in found.weighty_maxima(config)[:4]] or [starts]
        limits = [loops.ample_limit(evaluator, x) for x in typical]
        found = dataclasses.replace(found, max_iterations=max(found.max_iterations, *limits))

    record = Searched(
        num_starts=found.num_starts,
        num_screened=found.num_screened,
        has_several=found.has_several(config),
        times_reached=found.times_reached(config),
        overflowed=found.overflowed,
        stopped_short=stopped_short,
        least_log_evidence=found.least_log_evidence,
        noisy_log_mass=found.noisy_log_mass,
        paths=found.paths,
    )
    return found, starts, record


def _within_window(target: Target, maximum: Maximum) -> Maximum:
    shift = within_one_revolution(target, maximum.x) - maximum.x
    return dataclasses.replace(maximum, x=maximum.x + shift, draws=maximum.draws + shift)


def _num_particles(config: Config, state: Exploration, searched: Searched) -> int:
    """How many particles to temper, or 0 to use a few chains.

    Particles are needed to weigh modes and to fit a curved flow, but they cost more than chains.
    """
    own = config.tempering
    dim = state.target.dim
    usual = config.effort(state.cost, dim).num_particles
    if dim > config.search.most_dimensions:
        return 0
    if len(state.maxima) > 1:
        return max(2 * usual, own.particles_per_dimension * dim)

    is_lone = len(state.maxima) == 1 and not searched.has_several
    if is_lone and state.maxima[0].efficiency > own.looks_normal:
        # So few would take too long to settle in many dimensions, where chains do as well.
        few = max(round(own.share_if_normal * usual), 16, 2 * dim)
        return few if dim <= own.few_dimensions else 0

    is_affordable = dim <= own.few_dimensions or state.cost * dim**1.5 <= own.most_work
    return max(usual, own.particles_per_dimension * dim) if is_affordable else 0


def _tempered(
    rng: np.random.Generator, evaluator: Evaluator, state: Exploration, count: int, run: Run
) -> tuple[Exploration, Tempering]:
    """The exploration with particles. If tempering does not arrive, they come from a maximum."""
    config = evaluator.config.tempering
    if not state.maxima or state.maxima[0].efficiency < config.looks_normal:
        moving.start_compiling(evaluator, state.symmetry, curved=True)

    particles, step_size, record = run.once(
        rng, tempering.temper, evaluator, state.reference, state.symmetry, count, run
    )
    if particles is None and state.maxima:
        draws = rng.permutation(state.maxima[0].draws)
        particles = np.resize(draws, (count, config.settling_moves, state.target.dim))
    state = dataclasses.replace(
        state, particles=particles, step_size=step_size, log_evidence=record.log_evidence
    )
    return state, record
