"""The one call."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jax import Array

from flowlib.inference import guesses
from flowlib.inference.adaptation.stage import adapt
from flowlib.inference.config import Config
from flowlib.inference.exploration import explore
from flowlib.inference.fitting import fit
from flowlib.inference.guesses import Init
from flowlib.inference.journal import Journal, question
from flowlib.inference.outcome import Records, new_result
from flowlib.inference.run import Run
from flowlib.inference.sampling import sample
from flowlib.models import mistakes
from flowlib.models.targets import check_no_arguments, posterior_of
from flowlib.results.result import Result, check_sizes
from flowlib.runtime import checks, threads
from flowlib.runtime.progress import gauge
from flowlib.storage import identity
from flowlib.storage.checkpoints import Checkpoint, check_path
from flowlib.targets.base import Target


def infer(
    key: Array,
    model_or_target: Callable[..., object] | Target,
    model_args: Sequence[object] = (),
    model_kwargs: Mapping[str, object] | None = None,
    *,
    num_chains: int = Config.num_chains,
    num_samples: int = Config.num_samples,
    num_particles: int = Config.num_particles,
    max_rounds: int = Config.max_rounds,
    target_accept_prob: float | None = None,
    init: Init = None,
    checkpoint: str | os.PathLike[str] | None = None,
    max_gradients: int | None = None,
    progress_bar: bool = True,
) -> Result:
    """Sample a NumPyro model or a `Target`, with every mode at its weight, and its evidence.

    It searches for modes, fits a flow to what it finds, and runs exact MCMC through that flow.
    Read `result.problems` before the draws.

        result = flowlib.infer(key, model, (x, y))
        result.problems, result.samples["mu"], result.log_evidence

    Args:
        key: A JAX random key.
        model_or_target: A NumPyro model, or a `Target`.
        model_args: The model's positional arguments.
        model_kwargs: Its keyword arguments.
        num_chains: How many chains to run.
        num_samples: The draws to keep from each.
        num_particles: The size of the search. Its optimiser runs and particles grow in proportion.
        max_rounds: The most times that the flow is refitted, in each kind of warm-up.
        target_accept_prob: What NUTS's step size is tuned to, by default 0.8. Nearer 1, steps are
            shorter and fewer trajectories diverge.
        init: More places to look: a dict of site values, for one point or many, or an earlier
            result. The rest of the search is the same.
        checkpoint: A file. If the run is killed, the same call resumes from it.
        max_gradients: A limit on the whole run.
        progress_bar: Whether to show progress.
    """
    checks.nan_is_allowed()
    key = checks.key(key)
    target = _as_target(model_or_target, model_args, model_kwargs)
    given = guesses.read(target, init)
    accept = Config.target_accept_prob if target_accept_prob is None else target_accept_prob
    limit = math.inf
    if max_gradients is not None:
        limit = checks.count("max_gradients", max_gradients, least=Config.budget.least, most=2**62)
    config = Config(
        *check_sizes(target, num_chains, num_samples),
        num_particles=checks.count("num_particles", num_particles, least=16, most=2**16),
        max_rounds=checks.count("max_rounds", max_rounds, most=1000),
        target_accept_prob=checks.number("target_accept_prob", accept, below=1),
        max_gradients=limit,
    )

    journal = Journal()
    path = check_path(checkpoint)
    if path is not None:
        code = f"{identity.of_code()} {jax.__version__}"
        asked = code, question(target), jax.random.key_data(key), repr(config), given
        journal = Journal(Checkpoint(path, code=code).of(asked), free_steps=1)

    with gauge("infer", progress_bar) as report:
        try:
            return solve(key, target, Run(config, given, report=report, journal=journal))
        finally:
            journal.write()


def solve(key: Array, target: Target, run: Run) -> Result:
    """`infer`, once its arguments are checked. A symmetry that the draws refute costs a rerun."""
    rng = checks.generator(key)
    naming_sites = mistakes.naming_sites(posterior_of(target))
    # Far from the mass, overflow is expected and read as zero density.
    with jax.enable_x64(True), np.errstate(all="ignore"), threads.one_blas_thread(), naming_sites:
        result = _run_stages(rng, target, run)

        is_refuted = any(problem.code == "inexact_symmetry" for problem in result.findings)
        if is_refuted and result.num_gradients < run.config.max_gradients / 4:
            run = dataclasses.replace(run, config=run.config.without("exchanges", "sign_flips"))
            result = _run_stages(rng, target, run.after(result.num_gradients))
    return result


def _run_stages(rng: np.random.Generator, target: Target, run: Run) -> Result:
    found, explored = explore(checks.new_key(rng), target, run)
    run = run.after(explored.gradients)

    start, fitted = fit(checks.new_key(rng), found, run)
    run = run.after(fitted.gradients)

    tuned, adapted = adapt(checks.new_key(rng), found, start, run)
    run = run.after(adapted.gradients)

    chains, drawn, sampled = sample(checks.new_key(rng), found, tuned, run)
    run = run.after(sampled.gradients)

    records = Records(explored, fitted, adapted, sampled)
    return new_result(checks.new_key(rng), found, tuned, chains, drawn, records, run)


def _as_target(
    model: Callable[..., object] | Target,
    args: Sequence[object],
    kwargs: Mapping[str, object] | None,
) -> Target:
    if not isinstance(model, Target):
        return Target.from_numpyro(model, args, kwargs)
    check_no_arguments(args, kwargs)
    posterior = posterior_of(model)
    if posterior is not None:
        mistakes.check_unchanged(posterior)  # other coordinates need the model traced again
    return model
