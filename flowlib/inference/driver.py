"""The one call."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from flowlib.inference import guesses
from flowlib.inference.adaptation import adapt
from flowlib.inference.exploration import explore
from flowlib.inference.fitting import fit
from flowlib.inference.journal import Journal, question
from flowlib.inference.meter import Meter
from flowlib.inference.outcome import new_result
from flowlib.inference.sampling import sample
from flowlib.inference.settings import LEAST_BUDGET, USUAL_ACCEPTANCE, USUAL_PARTICLES, Settings
from flowlib.models import mistakes
from flowlib.models.targets import check_no_arguments, posterior_of
from flowlib.results.result import Result, check_sizes
from flowlib.runtime import checks, threads
from flowlib.runtime.progress import gauge
from flowlib.storage import identity
from flowlib.storage.checkpoints import Checkpoint, check_path
from flowlib.targets.base import Target

MAX_PARTICLES = 2**16


def infer(
    key: Array,
    model_or_target: Callable[..., Any] | Target,
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    *,
    num_chains: int = 4,
    num_samples: int = 1000,
    num_particles: int = USUAL_PARTICLES,
    max_rounds: int = 8,
    target_accept_prob: float | None = None,
    init: Mapping[str, Any] | Result | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    max_gradients: int | None = None,
    progress_bar: bool = True,
) -> Result:
    """Sample a NumPyro model or a `Target`, with every mode at its weight, and its evidence.

    It searches for modes, fits a flow to what it finds, and runs exact MCMC through that flow.
    Read `result.problems` before the draws.

    `num_particles` sets the size of the search, and `max_rounds` the most refits. `init` adds
    places to look: a dict of site values, for one point or many, or an earlier result. If a run
    with a `checkpoint` file is killed, the same call resumes it. `max_gradients` bounds the run.
    `target_accept_prob`, by default 0.8, is what NUTS's step size is tuned to: nearer 1, steps are
    shorter and fewer trajectories diverge.

        result = flowlib.infer(key, model, (x, y))
        result.problems, result.samples["mu"], result.log_evidence
    """
    checks.nan_is_allowed()
    rng = checks.generator(key)
    keys = [checks.new_key(rng) for _ in range(5)]
    target = _as_target(model_or_target, model_args, model_kwargs)
    guesses.check(target, init)
    accept = USUAL_ACCEPTANCE if target_accept_prob is None else target_accept_prob
    options = (
        *check_sizes(target, num_chains, num_samples),
        checks.count("num_particles", num_particles, least=16, most=MAX_PARTICLES),
        checks.count("max_rounds", max_rounds, most=1000),
        checks.number("target_accept_prob", accept, below=1),
    )
    limit = np.inf
    if max_gradients is not None:
        limit = checks.count("max_gradients", max_gradients, least=LEAST_BUDGET, most=2**62)
    journal = Journal()
    if (path := check_path(checkpoint)) is not None:
        code = f"{identity.of_code()} {jax.__version__}"
        run = jax.random.key_data(keys[0]), options, limit, guesses.identity(init)
        saved = Checkpoint(path, code=code).of((code, question(target), run))
        journal = Journal(saved, free_steps=1)  # the first only reads the model

    # Far from the mass, overflow is expected and read as zero density.
    with jax.enable_x64(True), np.errstate(all="ignore"), threads.one_blas_thread():
        with gauge("infer", progress_bar) as report, mistakes.naming_sites(posterior_of(target)):
            settings = Settings(*options, init, Meter(limit, report), journal)
            try:
                found, explored = explore(keys[0], target, settings)
                target = found.target(target)
                start, fitted = fit(keys[1], target, found, settings)
                tuned, adapted = adapt(keys[2], target, found, start, settings)
                (chains, drawn), sampled = sample(keys[3], target, found, tuned, settings)
            finally:
                journal.write()
        stages = {"explore": explored, "fit": fitted, "adapt": adapted, "sample": sampled}
        return new_result(keys[4], target, found, tuned, chains, drawn, stages)


def _as_target(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Target:
    if not isinstance(model, Target):
        return Target.from_numpyro(model, args, kwargs)
    check_no_arguments(args, kwargs)
    if (posterior := posterior_of(model)) is not None:
        mistakes.check_unchanged(posterior)  # other coordinates need the model traced again
    return model
