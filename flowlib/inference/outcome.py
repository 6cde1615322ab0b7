"""Turning the chains of `infer` into a `Result`, and lengthening one."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from flowlib.fitting.regression import moments
from flowlib.fitting.regression.proposal import Proposal
from flowlib.fitting.regression.triangular import fit_triangular
from flowlib.flows import Flow
from flowlib.flows.triangular import Triangular
from flowlib.inference import continuation, diagnosis, sampling, splitting
from flowlib.inference.adaptation import Tuned
from flowlib.inference.continuation import Continuation
from flowlib.inference.diagnosis import Landmarks
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.evidence import bridge
from flowlib.inference.exploration import Exploration
from flowlib.inference.meter import Meter
from flowlib.inference.sampling import Chains, Drawn
from flowlib.inference.settings import Settings
from flowlib.models import mistakes
from flowlib.models.targets import posterior_of
from flowlib.results.result import Result
from flowlib.runtime import checks, threads
from flowlib.runtime.progress import gauge
from flowlib.targets.base import Target

# Past this error the flow and the posterior barely overlap, and the error itself is a guess.
MAX_EVIDENCE_ERROR = 0.3
IMAGE_DRAWS = 1000  # of each component, to which each of its symmetric copies is fitted
MOST_CURVED_COPIES = 4


def new_result(
    key: Array,
    target: Target,
    found: Exploration,
    tuned: Tuned,
    chains: Chains,
    drawn: Drawn,
    stages: dict[str, Any],
) -> Result:
    """The result of a run whose stages have all ended."""
    rng = checks.generator(key)
    log_evidence, _ = _evidence(chains, drawn.stats)
    has_particles = tuned.in_crowd and stages["adapt"].rounds
    landmarks = Landmarks(found.maxima, found.log_evidence, tuned.x if has_particles else None)
    kept = Continuation(chains, found.max_turns, landmarks, _notes(found, stages, log_evidence))
    problems = diagnosis.of_search(target, found, tuned, stages, chains.proposed, log_evidence)
    flow = _whole_flow(rng, target, found, chains.proposal)
    empty = dataclasses.replace(
        Result.empty(rng, "infer", target, flow, len(drawn.x), 0, ()),
        findings=tuple(problems),
        stages={name: continuation.as_plain(record) for name, record in stages.items()},
        copies=found.symmetry.order,
    )
    return _with_draws(rng, empty, kept, drawn, sum(own.gradients for own in stages.values()))


def extend(
    rng: np.random.Generator, result: Result, num_samples: int, progress_bar: bool
) -> Result:
    """A result of `infer` with more draws."""
    kept = Continuation.of(result)
    target = result.require_target("extend").with_max_iterations(kept.max_turns)
    with np.errstate(all="ignore"), threads.one_blas_thread():
        with gauge("infer", progress_bar) as report:
            settings = Settings(meter=Meter(report=report))
            evaluator = Evaluator.of(target, settings.meter)
            with settings.meter.stage("sampling", 1):
                chains, drawn = sampling.draw(
                    rng, evaluator, kept.chains, None, num_samples, settings
                )
        return _with_draws(rng, result, kept._replace(chains=chains), drawn, settings.meter.spent)


def _with_draws(
    rng: np.random.Generator, result: Result, kept: Continuation, drawn: Drawn, spent: int
) -> Result:
    """A result with more draws, scattered over any symmetric copies, and a new verdict."""
    target, chains, x = result.target, kept.chains, drawn.x
    if result.copies > 1:
        x = chains.symmetry.scatter(rng, target, np.concatenate(x)).reshape(x.shape)
    before, spent = result.folded or result, spent + result.num_gradients
    result = result.with_more_draws(x, drawn.stats, chains=kept.to_plain(), num_gradients=spent)
    in_one_copy = result.unconstrained
    if result.copies > 1:
        in_one_copy = np.concatenate([before.unconstrained, drawn.x], axis=1)

    log_evidence, error = evidence = _evidence(chains, result.stats)
    problems = [problem for problem in result.findings if problem.code not in diagnosis.OF_DRAWS]
    whole = Drawn(in_one_copy, result.stats)
    problems += diagnosis.of_draws(target, kept.landmarks, whole, chains.proposed, evidence)
    log_evidence -= mistakes.log_excess_mass(posterior_of(target), in_one_copy[0])
    lacking = _why_no_evidence(target, log_evidence, error)
    accepted = (
        f"{result.stats['jump_acceptance_rate'].mean():.0%} of the flow's jumps were accepted."
    )
    result = dataclasses.replace(
        result,
        findings=tuple(problems),
        notes=(*kept.notes, accepted, *filter(None, [lacking])),
        log_evidence=None if lacking else log_evidence,
        log_evidence_error=None if lacking else error,
    )
    if result.copies == 1:
        return result
    return dataclasses.replace(result, folded=result.refolded(in_one_copy))


def _evidence(chains: Chains, stats: Mapping[str, np.ndarray]) -> tuple[float, float]:
    """The log of the density's integral over all symmetric copies, and its error."""
    log_evidence, error = bridge(chains.proposed, stats["log_weight"])
    copies = chains.symmetry.order
    if copies > 1 and not chains.confined:
        error = np.inf  # nothing says how many of the copies the flow and the chains have reached
    return log_evidence + math.log(copies), error


def _why_no_evidence(target: Target, log_evidence: float, error: float) -> str:
    if (posterior := posterior_of(target)) is not None:
        # The masks of `obs_mask` leave a proper prior on every entry that matters.
        imputed = posterior.layout.imputed_latents()
        for site in posterior.layout.having("latent"):
            if site.prior in ("other", "masked") and site.name not in imputed:
                return f"The prior of {site.name} may be improper, so there is no evidence."
        if np.isnan(log_evidence):
            return "The prior of a discrete site may not sum to 1, so there is no evidence."
    if not error <= MAX_EVIDENCE_ERROR:
        return "The flow fits too loosely to give the evidence. The draws do not depend on that."
    return ""


def _notes(found: Exploration, stages: dict[str, Any], log_evidence: float) -> tuple[str, ...]:
    """How hard it looked, and how well the flow fits."""
    explored, adapted = stages["explore"], stages["adapt"]
    searched = explored.searched
    effort = (
        f"It searched for modes with {searched.climbs:,} climbs and {searched.screened:,} points"
    )
    if explored.cooled is not None and found.particles is not None:
        effort += f", and tempered {len(found.particles):,} particles"
    notes = [effort + "."]
    if len(times := searched.times_found):
        met = f"The maximum was met by {times[0]:,} independent searches."
        if len(times) > 1:
            listed = ", ".join(f"{own:,}" for own in times[:8]) + ", …" * (len(times) > 8)
            met = f"Independent searches met its maxima, heaviest first, {listed} times."
        unseen = diagnosis.unseen_share(found, times, log_evidence)
        notes.append(
            f"{met} Unseen modes as easy to find hold about {unseen:.1%} of the mass; one whose "
            f"basin draws under {min(1, 3 / max(searched.climbs, 1)):.1%} of the starts could hold "
            "any share."
        )
    if adapted.ran_out:
        notes.append(f"The flow was still improving after {len(adapted.rounds)} rounds.")
    if not _has_room_for_copies(found):
        notes.append("result.flow covers one of the symmetric copies.")
    return tuple(notes)


def _has_room_for_copies(found: Exploration) -> bool:
    return found.symmetry.order <= splitting.MAX_COMPONENTS


def _whole_flow(
    rng: np.random.Generator, target: Target, found: Exploration, proposal: Proposal
) -> Flow:
    """The flow for the whole target, where the proposal is for one of its symmetric copies."""
    symmetry = found.symmetry
    if symmetry.order == 1 or not _has_room_for_copies(found):
        return proposal.flow
    heaviest = np.argsort(-proposal.weights)[: splitting.MAX_COMPONENTS // symmetry.order]
    is_curved = symmetry.order * len(heaviest) <= MOST_CURVED_COPIES
    parts, weights = [], []
    for index in heaviest:
        one = Proposal.of([proposal.components[index]], outer=proposal.outer)
        for x in symmetry.images(target, one.sample(rng, max(IMAGE_DRAWS, 8 * target.dim))):
            x = x[np.isfinite(x).all(1)]
            even = np.full(len(x), 1 / len(x))
            mean, covariance = moments.covariance(x, even)
            gaussian = Triangular.gaussian(mean, moments.cholesky(covariance))
            parts.append(fit_triangular(x, even, len(x)) if is_curved else gaussian)
            weights.append(proposal.weights[index])
    return Proposal.of(parts, np.array(weights)).flow
