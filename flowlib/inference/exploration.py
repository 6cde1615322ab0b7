"""The first stage of `infer`: where is the mass?"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from flowlib.flows.parts import Part
from flowlib.inference import guesses, moving, preparation, scouting, tempering
from flowlib.inference.coordinates import with_windows
from flowlib.inference.evaluation import MAX_TEMPERED, Evaluator
from flowlib.inference.maxima import Maximum
from flowlib.inference.meter import Meter
from flowlib.inference.reference import Reference
from flowlib.inference.search import Search, Searched, within_one_turn
from flowlib.inference.settings import Effort, Settings
from flowlib.inference.symmetry import Symmetry
from flowlib.inference.tempering import Cooled
from flowlib.models.targets import in_reparams, posterior_of
from flowlib.runtime import checks
from flowlib.targets.base import Target

SEARCH_SHARE, TEMPERING_SHARE = 0.3, 0.55  # of a budget, by the end of each
NORMAL = 0.5  # the importance efficiency at which a lone maximum looks normal
SIMPLE_SHARE = 1 / 8  # of the particles, for a posterior that looks so
# A crowd of particles is needed to weigh modes and to fit a curved flow. Its cost grows faster than
# that of a few chains, so above a few dimensions it is kept for cheap densities and several modes.
FEW_DIMENSIONS, CROWD_WORK = 24, 2e7
PARTICLES_PER_DIMENSION = 4
REFERENCE_WIDTHS = 4  # of the maxima, that a reference which has been moved over them spans


class Exploration(Part):
    """Where the mass is, and the terms in which the later stages work."""

    reparams: Any
    max_turns: int
    cost: float
    reference: Reference
    symmetry: Symmetry
    maxima: tuple[Maximum, ...]
    """The weighty ones, heaviest first."""
    particles: Any
    """A crowd's last moves, shaped (particle, move, dim). None if chains are used instead."""
    starts: Any
    """Points from which chains can set out."""
    log_evidence: float
    """Tempering's rough estimate, or −inf."""
    step_size: float

    def target(self, given: Target) -> Target:
        """The target that `infer` was given, in the coordinates that it has chosen."""
        return in_reparams(given, self.reparams)

    def evaluator(self, target: Target, meter: Meter) -> Evaluator:
        """For a target that is already in those coordinates."""
        return Evaluator.of(
            target.with_max_iterations(self.max_turns), meter, self.reference, self.cost
        )


class Explored(Part):
    """The record of this stage."""

    gradients: int
    out_of_budget: bool
    num_particles: int
    """The size of the search, after any cut for a small budget."""
    searched: Searched
    cooled: Cooled | None
    undefined: tuple[str, float]
    """The share of the prior where a function is outside its domain, and a site that it spoils."""


class _Found(Part):
    """What the search leaves."""

    reparams: Any
    max_turns: int
    symmetry: Symmetry
    maxima: tuple[Maximum, ...]
    starts: Any
    particles: Any
    record: Searched


def explore(key: Array, target: Target, settings: Settings) -> tuple[Exploration, Explored]:
    """Choose coordinates, search for maxima, and temper as much as what was found calls for."""
    rng, meter = checks.generator(key), settings.meter
    with meter.stage("reading the model", np.inf):
        prepared = settings.once(rng, preparation.prepare, target, meter)
    target = in_reparams(target, prepared.reparams).with_max_iterations(prepared.max_turns)
    evaluator = Evaluator.of(target, meter, cost=prepared.cost)
    moving.start_compiling(evaluator, Symmetry.none(0), curved=False)
    with meter.stage("climbing", SEARCH_SHARE):
        found = settings.once(rng, _search, evaluator, prepared.anchor, settings)
    target = in_reparams(target, found.reparams).with_max_iterations(found.max_turns)
    state = Exploration(
        found.reparams, found.max_turns, prepared.cost, Reference.of(target), found.symmetry,
        found.maxima, found.particles, found.starts, -np.inf, 0.5,
    )  # fmt: skip
    cooled, count = (
        None,
        _crowd(state, found.record, settings.effort(prepared.cost, target.dim), target.dim),
    )
    if count and found.particles is None:
        with meter.stage("tempering", TEMPERING_SHARE):
            state, cooled = settings.once(rng, _temper, target, state, count, settings)
    elif not count:
        state = dataclasses.replace(state, particles=None)
    cut_short = found.record.out_of_budget or (cooled is not None and cooled.ran_out)
    return state, Explored(
        meter.spent, cut_short, settings.size, found.record, cooled, prepared.undefined
    )


def _search(
    rng: np.random.Generator, evaluator: Evaluator, anchor: Any, settings: Settings
) -> _Found:
    target, reference = evaluator.target, Reference.of(evaluator.target)
    given = guesses.read(rng, evaluator, reference, settings.init)
    effort = settings.effort(evaluator.cost, target.dim, warm=given.vouched)
    posterior = posterior_of(target)
    reparams: Mapping[str, Any] = {} if posterior is None else posterior.reparams
    symmetry, found = Symmetry.none(0), []
    if target.dim > MAX_TEMPERED:
        starts, record = scouting.scout(
            rng, evaluator, reference, effort, anchor, given.points, settings
        )
    else:
        search = Search(rng, evaluator, reference, effort, settings)
        record = search.run(given.points, vouched=given.vouched)
        symmetry, found = search.symmetry, search.weighty
        starts = scouting.diffuse_starts(rng, evaluator, reference, anchor)
    if posterior is not None:
        reparams = with_windows(posterior, found)
        target = in_reparams(target, reparams)
    found = [_within_window(target, maximum) for maximum in found]
    typical = found[0].draws[:8] if found else starts
    max_turns = preparation.turns_needed(evaluator, typical, at_least=evaluator.max_turns)
    starts = symmetry.fold(target, within_one_turn(target, starts))
    particles = None
    if given.vouched:
        crowd = guesses.crowd(
            rng, given.draws, settings.effort(evaluator.cost, target.dim).particles // 2
        )
        particles = symmetry.fold(target, within_one_turn(target, np.concatenate(crowd)))
        particles = particles.reshape(crowd.shape)
        starts = particles[: len(starts), -1]
    return _Found(reparams, max_turns, symmetry, tuple(found), starts, particles, record)


def _within_window(target: Target, maximum: Maximum) -> Maximum:
    shift = within_one_turn(target, maximum.x) - maximum.x
    return dataclasses.replace(maximum, x=maximum.x + shift, draws=maximum.draws + shift)


def _crowd(state: Exploration, searched: Searched, effort: Effort, dim: int) -> int:
    """How many particles to temper, or 0 to use a few chains."""
    several = len(state.maxima) > 1
    is_affordable = dim <= FEW_DIMENSIONS or state.cost * dim**1.5 <= CROWD_WORK
    if dim > MAX_TEMPERED or not (is_affordable or several):
        return 0
    looks_normal = len(state.maxima) == 1 and state.maxima[0].efficiency > NORMAL
    if looks_normal and not searched.several:
        # So few would take too long to settle in many dimensions, where chains do as well.
        return (
            0 if dim > FEW_DIMENSIONS else max(round(effort.particles * SIMPLE_SHARE), 16, 2 * dim)
        )
    return max(effort.particles * (2 if several else 1), PARTICLES_PER_DIMENSION * dim)


def _temper(
    rng: np.random.Generator, target: Target, state: Exploration, count: int, settings: Settings
) -> tuple[Exploration, Cooled]:
    meter = settings.meter
    state = dataclasses.replace(state, reference=_over_maxima(state.reference, state.maxima))
    evaluator = state.evaluator(target, meter)
    if not state.maxima or state.maxima[0].efficiency < NORMAL:
        moving.start_compiling(evaluator, state.symmetry, curved=True)
    particles, cooled = tempering.temper(
        rng, evaluator, state.reference, state.symmetry, count, settings
    )
    if particles is not None:
        history, step_size = particles
    elif state.maxima:  # the maxima alone must do, which the next stage sees from the evidence
        history, step_size = guesses.crowd(rng, state.maxima[0].draws, count), state.step_size
    else:
        return state, cooled
    state = dataclasses.replace(
        state, particles=history, step_size=step_size, log_evidence=cooled.log_evidence
    )
    return state, cooled


def _over_maxima(reference: Reference, found: tuple[Maximum, ...]) -> Reference:
    """The reference, moved to where the mass has been found."""
    if not found:
        return reference
    tops = np.array([maximum.x for maximum in found])
    width = np.max([maximum.widths for maximum in found], axis=0)
    return Reference(reference.free, tops.mean(0), np.hypot(tops.std(0), REFERENCE_WIDTHS * width))
