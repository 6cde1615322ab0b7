"""Turning the chains of `infer` into a `Result`, and lengthening one."""

import dataclasses
import math
from typing import Any

import numpy as np
from jax import Array

from flowlib.fitting.regression import gaussians, moments
from flowlib.fitting.regression.proposal import Proposal
from flowlib.fitting.regression.triangular import fit_triangular
from flowlib.flows import Flow
from flowlib.flows.parts import Part
from flowlib.flows.triangular import Triangular
from flowlib.inference import diagnosis, sampling
from flowlib.inference.evidence import bridge
from flowlib.inference.exploration import Exploration
from flowlib.inference.meter import Meter
from flowlib.inference.sampling import Chains, Drawn
from flowlib.inference.settings import Settings
from flowlib.results.result import Result
from flowlib.runtime import checks, compute
from flowlib.runtime.progress import gauge
from flowlib.targets.base import Target

# Past this error the flow and the posterior barely overlap, and the error itself is a guess.
MAX_EVIDENCE_ERROR = 0.3
IMAGE_DRAWS = 1000  # of each component, to which each of its symmetric copies is fitted
MOST_CURVED_COPIES = 4


class Sampler(Part):
    """All that is needed to go on, but for the model."""

    found: Exploration
    chains: Chains

    def extend(self, result: Result, key: Array, num_samples: int, progress_bar: bool) -> Result:
        rng, target = checks.generator(key), result.require_target("extend")
        with np.errstate(all="ignore"), compute.one_blas_thread():
            with gauge("infer", progress_bar) as report:
                settings = Settings(meter=Meter(report=report))
                evaluator = self.found.evaluator(target, settings.meter)
                with settings.meter.stage("sampling", 1):
                    chains, drawn = sampling.draw(
                        rng, evaluator, self.found, self.chains, None, num_samples, settings
                    )
            return with_draws(rng, result, Sampler(self.found, chains), drawn, settings.meter.spent)


def new_result(
    key: Array,
    target: Target,
    found: Exploration,
    chains: Chains,
    drawn: Drawn,
    stages: dict[str, Any],
) -> Result:
    rng, sampler = checks.generator(key), Sampler(found, chains)
    flow = _whole_flow(rng, target, found, chains.tuned.proposal)
    empty = Result.empty(rng, "infer", target, flow, len(drawn.x), 0, sampler, ())
    copies = found.symmetry.order
    folded = dataclasses.replace(empty, flow=None) if copies > 1 else None
    empty = dataclasses.replace(empty, stages=stages, copies=copies, folded=folded)
    return with_draws(rng, empty, sampler, drawn, sum(own.gradients for own in stages.values()))


def with_draws(
    rng: np.random.Generator, result: Result, sampler: Sampler, drawn: Drawn, spent: int
) -> Result:
    """A result with more draws, scattered over any symmetric copies, and a new verdict."""
    target, found, x, folded = result.target, sampler.found, drawn.x, None
    if result.folded is not None:
        folded = result.folded.lengthened(x, drawn.stats)
        x = found.symmetry.scatter(rng, target, np.concatenate(x)).reshape(x.shape)
    spent += result.num_gradients
    result = result.lengthened(x, drawn.stats, sampler=sampler, num_gradients=spent, folded=folded)

    log_evidence, error = bridge(sampler.chains.proposed, result.stats["log_weight"])
    log_evidence += math.log(result.copies)
    if result.copies > 1 and not sampler.chains.tuned.confined:
        error = np.inf  # nothing says how many of the copies the flow and the chains have reached
    whole = Drawn((folded or result).unconstrained, result.stats)
    evidence = log_evidence, error
    problems = diagnosis.diagnose(target, found, sampler.chains, whole, evidence, result.stages)
    lacking = _why_no_evidence(target, error)
    return dataclasses.replace(
        result,
        findings=tuple(problems),
        notes=(*_notes(result, sampler, log_evidence), *filter(None, [lacking])),
        log_evidence=None if lacking else log_evidence,
        log_evidence_error=None if lacking else error,
    )


def _why_no_evidence(target: Target, error: float) -> str:
    latents = [] if target.posterior is None else target.posterior.layout.having("latent")
    for site in latents:
        # The masks of `obs_mask` leave a proper prior on every entry that matters.
        if site.prior in ("other", "masked") and not site.name.endswith("_unobserved"):
            return f"The prior of {site.name} may be improper, so there is no evidence."
    if not error <= MAX_EVIDENCE_ERROR:
        return "The flow fits too loosely to give the evidence. The draws do not depend on that."
    return ""


def _notes(result: Result, sampler: Sampler, log_evidence: float) -> list[str]:
    """How hard it looked, and how well the flow fits."""
    explored, adapted = result.stages["explore"], result.stages["adapt"]
    searched, found = explored.searched, sampler.found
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
    notes.append(
        f"{result.stats['jump_acceptance_rate'].mean():.0%} of the flow's jumps were accepted."
    )
    if adapted.ran_out:
        notes.append(f"The flow was still improving after {len(adapted.rounds)} rounds.")
    if result.copies > 1 and not _has_room_for_copies(found, sampler.chains.tuned.proposal):
        notes.append("result.flow covers one of the symmetric copies.")
    return notes


def _has_room_for_copies(found: Exploration, proposal: Proposal) -> bool:
    return found.symmetry.order <= gaussians.MAX_COMPONENTS


def _whole_flow(
    rng: np.random.Generator, target: Target, found: Exploration, proposal: Proposal
) -> Flow:
    """The flow for the whole target, where the proposal is for one of its symmetric copies."""
    symmetry = found.symmetry
    if symmetry.order == 1 or not _has_room_for_copies(found, proposal):
        return proposal.flow
    heaviest = np.argsort(-proposal.weights)[: gaussians.MAX_COMPONENTS // symmetry.order]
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
