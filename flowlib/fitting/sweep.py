"""Variational fits of several architectures over several seeds, side by side."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from flowlib import scores
from flowlib.fitting.loop import Fit, TrainingDiverged
from flowlib.fitting.variational import fit_variational
from flowlib.flows import Flow
from flowlib.runtime import checks, threads
from flowlib.runtime.progress import progress
from flowlib.targets.base import Target, check_target

DRAWS = 8192  # by which each fit is scored


class Run(NamedTuple):
    """One fit of a sweep. If it diverged, `fit` is None, `loss` is inf and the draws are NaN."""

    fit: Fit | None
    num_params: int
    loss: float
    """The negative ELBO on fresh draws. It ranks fits with no knowledge of the truth."""
    draws: np.ndarray


def sweep(
    key: Array,
    target: Target,
    build: Callable[[Array, Any], Flow],
    settings: Sequence[Hashable],
    *,
    num_seeds: int = 5,
    first_seed: int = 0,
    progress_bar: bool = True,
    **options: Any,
) -> dict[Any, list[Run]]:
    """Fit `build(key, setting)` to the target for each setting and seed, on every core.

    `options` go to `fit_variational`. The seeds of a setting share one compilation, and a run
    does not depend on which other settings or seeds are asked for.

        runs = sweep(key, target, lambda key, depth: flows.iaf(key, 2, num_layers=depth), [2, 4])
    """
    dim = check_target(target).dim
    num_seeds = checks.count("num_seeds", num_seeds, most=1000)
    checks.instance("settings", settings, Sequence, "List what `build` takes, such as depths.")
    checks.draws("num_seeds", num_seeds, DRAWS * dim * len(settings))
    starts = starting_flows(key, build, settings, num_seeds, first_seed)
    seeds = range(first_seed, first_seed + num_seeds)
    scoring, keys = _keys(key, seeds.stop)  # one for all scores, so that no ranking is down to luck

    def run(job: tuple[int, Hashable]) -> Run:
        flow, training = starts[job], keys[job[0]][1]
        try:
            fit = fit_variational(training, target, flow, progress_bar=False, **options)
        except TrainingDiverged:
            return Run(None, flow.num_params, np.inf, np.full((DRAWS, dim), np.nan))
        loss, draws = scores.negative_elbo(scoring, target, fit.flow, n=DRAWS)
        return Run(fit, flow.num_params, loss.value, draws)

    jobs = list(starts)
    with progress("Variational fits", len(jobs), progress_bar and bool(jobs)) as advance:
        found = threads.parallel(run, jobs, done=lambda: advance(1, f"{len(seeds)} seeds each"))
    runs = dict(zip(jobs, found, strict=True))
    return {setting: [runs[seed, setting] for seed in seeds] for setting in settings}


def starting_flows(
    key: Array,
    build: Callable[[Array, Any], Flow],
    settings: Sequence[Hashable],
    num_seeds: int,
    first_seed: int,
) -> dict[tuple[int, Hashable], Flow]:
    """The untrained flow of each seed and setting."""
    if not callable(build) or not all(isinstance(setting, Hashable) for setting in settings):
        raise TypeError("build must be a function, and settings numbers, strings or tuples.")
    first = checks.count("first_seed", first_seed, least=0)
    keys = _keys(key, first + checks.count("num_seeds", num_seeds))[1][first:]
    # Seed by seed, so that at first each core compiles a different architecture.
    return {
        (seed, setting): build(start, setting)
        for seed, (start, _) in enumerate(keys, first)
        for setting in dict.fromkeys(settings)
    }


def _keys(key: Array, num_seeds: int) -> tuple[Array, list[tuple[Array, Array]]]:
    """The key for scoring, and each seed's keys for building and for training."""
    rng, seeds = checks.generator(key), range(checks.count("num_seeds", num_seeds, most=1000))
    return checks.new_key(rng), [(checks.new_key(rng), checks.new_key(rng)) for _ in seeds]
