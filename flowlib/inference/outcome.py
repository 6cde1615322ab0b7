"""Turning the chains of `infer` into a `Result`, and lengthening one."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jax import Array

from flowlib.fitting.regression import moments
from flowlib.fitting.regression.proposal import Proposal
from flowlib.fitting.regression.triangular import fit_triangular
from flowlib.flows import Flow
from flowlib.flows.triangular import Triangular
from flowlib.inference import continuation, diagnosis, notes, sampling
from flowlib.inference.adaptation.stage import Adapted
from flowlib.inference.adaptation.state import Tuned
from flowlib.inference.continuation import Continuation
from flowlib.inference.diagnosis import Landmarks
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.evidence import bridge
from flowlib.inference.exploration import Exploration, Explored
from flowlib.inference.fitting import Fitted
from flowlib.inference.proposals.splitting import MAX_COMPONENTS
from flowlib.inference.run import Run
from flowlib.inference.sampling import Chains, Drawn, Sampled
from flowlib.inference.symmetry import is_same_height
from flowlib.models import mistakes
from flowlib.models.targets import posterior_of
from flowlib.results.result import Result
from flowlib.runtime import checks, threads
from flowlib.runtime.progress import gauge


class Records(NamedTuple):
    """What each stage did, under the names that `result.stages` has."""

    explore: Explored
    fit: Fitted
    adapt: Adapted
    sample: Sampled


def new_result(
    key: Array,
    found: Exploration,
    tuned: Tuned,
    chains: Chains,
    drawn: Drawn,
    records: Records,
    run: Run,
) -> Result:
    """The result of a run whose stages have all ended."""
    rng = checks.generator(key)
    config = run.config
    search = records.explore.search
    has_particles = tuned.has_particles and records.adapt.rounds
    landmarks = Landmarks(
        maxima=found.maxima,
        log_evidence=max(search.least_log_evidence, found.log_evidence, tuned.log_evidence),
        particles=tuned.x if has_particles else None,
        noisy_log_mass=search.noisy_log_mass,
    )
    remarks = notes.on_the_run(config, found, records.explore, records.adapt)
    kept = Continuation(chains, found.max_iterations, landmarks, remarks)

    flow = _whole_flow(rng, found, chains.proposal)
    empty = dataclasses.replace(
        Result.empty(rng, "infer", found.target, flow, config.num_chains, run.spent, ()),
        stages={name: continuation.as_plain(own) for name, own in records._asdict().items()},
        copies=found.symmetry.order,
    )
    result = _with_draws(rng, found.evaluator(run).uncounted(), empty, kept, drawn)

    log_evidence, _ = _evidence(chains, drawn.stats)
    problems = diagnosis.of_search(config, found, records.explore, tuned, result, log_evidence)
    if not problems:
        return result
    return dataclasses.replace(result, findings=(*problems, *result.findings))


def extend(
    rng: np.random.Generator, result: Result, num_samples: int, progress_bar: bool
) -> Result:
    """A result of `infer` with more draws."""
    kept = Continuation.of(result)
    target = result.require_target("extend").with_max_iterations(kept.max_iterations)
    with np.errstate(all="ignore"), threads.one_blas_thread():
        with gauge("infer", progress_bar) as report:
            run = Run(report=report)
            evaluator = Evaluator.of(target, run.config, run.meter())
            evaluator.meter.begin("sampling")
            chains, drawn = sampling.draw(rng, evaluator, kept.chains, None, num_samples, run)

        spent = result.num_gradients + evaluator.meter.spent
        result = dataclasses.replace(result, num_gradients=spent)
        return _with_draws(rng, evaluator.uncounted(), result, kept._replace(chains=chains), drawn)


def _with_draws(
    rng: np.random.Generator, evaluator: Evaluator, result: Result, kept: Continuation, drawn: Drawn
) -> Result:
    """A result with more draws, scattered over any symmetric copies, and a new verdict."""
    config = evaluator.config
    chains = kept.chains
    problems = [problem for problem in result.findings if problem.code not in diagnosis.OF_DRAWS]

    x = drawn.x
    if result.copies > 1:
        rows = np.concatenate(x)
        images = chains.symmetry.scatter(rng, result.target, rows)
        heights = evaluator.log_joint(rows)
        is_symmetric = is_same_height(result.target, evaluator.log_joint(images), heights)
        x = np.where(is_symmetric[:, None], images, rows).reshape(x.shape)
        problems += diagnosis.of_symmetry(config, is_symmetric)

    before = result.folded or result
    result = result.with_more_draws(x, drawn.stats, chains=kept.to_plain())
    in_one_copy = result.unconstrained
    if result.copies > 1:
        in_one_copy = np.concatenate([before.unconstrained, drawn.x], axis=1)

    log_evidence, error = evidence = _evidence(chains, result.stats)
    whole = Drawn(in_one_copy, result.stats)
    problems += diagnosis.of_draws(evaluator, kept.landmarks, whole, chains.proposed, evidence)

    log_evidence -= mistakes.log_excess_mass(posterior_of(result.target), in_one_copy[0])
    lacking = notes.why_no_evidence(config, result.target, log_evidence, error)
    remarks = *kept.notes, notes.on_jumps(result.stats["jump_acceptance_rate"]), lacking
    result = dataclasses.replace(
        result,
        findings=tuple({problem.code: problem for problem in problems}.values()),
        notes=tuple(filter(None, remarks)),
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
    if copies > 1 and not chains.keeps_to_one_copy:
        error = np.inf  # nothing says how many of the copies the flow and the chains have reached
    return log_evidence + math.log(copies), error


def _whole_flow(rng: np.random.Generator, found: Exploration, proposal: Proposal) -> Flow:
    """The flow for the whole target, where the proposal is for one of its symmetric copies.

    Each copy of each component is fitted to the images of that component's draws.
    """
    symmetry = found.symmetry
    if not 1 < symmetry.order <= MAX_COMPONENTS:
        return proposal.flow

    heaviest = np.argsort(-proposal.weights)[: MAX_COMPONENTS // symmetry.order]
    is_curved = symmetry.order * len(heaviest) <= 4
    parts = []
    for index in heaviest:
        component = Proposal.of([proposal.components[index]], outer=proposal.outer)
        draws = component.sample(rng, max(1000, 8 * found.target.dim))
        for x in symmetry.images(found.target, draws):
            x = x[np.isfinite(x).all(1)]
            even = np.full(len(x), 1 / len(x))
            mean, covariance = moments.covariance(x, even)
            gaussian = Triangular.gaussian(mean, moments.cholesky(covariance))
            parts.append(fit_triangular(x, even, len(x)) if is_curved else gaussian)
    return Proposal.of(parts, np.repeat(proposal.weights[heaviest], symmetry.order)).flow
