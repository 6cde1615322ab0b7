"""The warm-up from start to end: with particles where they serve, and otherwise with chains."""

from jax import Array

from flowlib.flows.parts import Part
from flowlib.inference.adaptation import chains, particles
from flowlib.inference.adaptation.state import Round, Tuned
from flowlib.inference.exploration import Exploration
from flowlib.inference.fitting import Start
from flowlib.inference.run import Run
from flowlib.runtime import checks


class Adapted(Part):
    """The record of this stage."""

    gradients: int
    rounds: tuple[Round, ...]
    stopped_short: bool
    """Whether it stopped at `max_rounds` or at the budget, while the flow was still improving."""
    out_of_budget: bool


def adapt(key: Array, found: Exploration, start: Start, run: Run) -> tuple[Tuned, Adapted]:
    """Alternate moves and fits until the kernel is good, or has stopped getting better."""
    rng = checks.generator(key)
    evaluator = found.evaluator(run)
    meter = evaluator.meter
    meter.begin("warming up", run.config.budget.adaptation)

    has_particles = found.particles is not None
    tuned = Tuned(start.proposal, found.step_size, start.x, has_particles, start.log_evidence)
    rounds: list[Round] = []
    if has_particles:
        tuned, rounds, has_finished = particles.adapt(rng, evaluator, found, tuned, run)
        # If hardly any of the flow's proposals are accepted, switch from particles to chains.
        if particles.is_useless(run.config, found, tuned) and not meter.ran_out:
            tuned = run.once(rng, chains.from_particles, evaluator, tuned)
    if not tuned.has_particles:
        tuned, windows, has_finished = chains.adapt(rng, evaluator, found, tuned, run)
        rounds += windows
    return tuned, Adapted(meter.spent - run.spent, tuple(rounds), not has_finished, meter.ran_out)
