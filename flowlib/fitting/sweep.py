"""Variational fits of several architectures over several seeds, side by side."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax import Array

from flowlib import scores
from flowlib.fitting.loop import Fit, TrainingDiverged
from flowlib.fitting.variational import fit_variational
from flowlib.flows import Flow
from flowlib.runtime import checks, threads
from flowlib.runtime.progress import progress
from flowlib.targets.base import Target, check_target

NUM_DRAWS = 8192  # by which each fit is scored
MAX_SEEDS = 1000

Setting = TypeVar("Setting", bound=Hashable)
"""What tells one architecture from another, such as a depth."""


class Run(NamedTuple):
    """One fit of a sweep."""

    fit: Fit | None
    """None if training diverged."""
    num_params: int
    """How many numbers training could change."""
    loss: float
    """The negative ELBO on fresh draws, or inf if training diverged. Lower is better."""
    draws: np.ndarray
    """Those draws, shaped (n, dim). They are NaN if training diverged."""


def sweep(
    key: Array,
    target: Target,
    build: Callable[[Array, Setting], Flow],
    settings: Sequence[Setting],
    *,
    num_seeds: int = 5,
    first_seed: int = 0,
    progress_bar: bool = True,
    **options: Any,
) -> dict[Setting, list[Run]]:
    """Fit `build(key, setting)` to the target for each setting and seed, on every core.

    The seeds of a setting share one compilation, and a run does not depend on which other settings
    or seeds are asked for.

        runs = sweep(key, target, lambda key, depth: flows.iaf(key, 2, num_layers=depth), [2, 4])

    Args:
        key: A JAX key.
        target: The density to fit.
        build: Makes an untrained flow, called as `build(key, setting)`.
        settings: What to compare: numbers, strings or tuples.
        num_seeds: Fits of each setting.
        first_seed: The number of the first seed, for adding seeds to an earlier sweep.
        progress_bar: Whether to show progress.
        **options: Passed to `fit_variational`.

    Returns:
        For each setting, its runs in the order of their seeds.
    """
    dim = check_target(target).dim
    num_seeds = checks.count("num_seeds", num_seeds, most=MAX_SEEDS)
    checks.instance("settings", settings, Sequence, "List what `build` takes, such as depths.")
    checks.draws("num_seeds", num_seeds, NUM_DRAWS * dim * len(settings))

    starts = starting_flows(key, build, settings, num_seeds, first_seed)
    seeds = range(first_seed, first_seed + num_seeds)
    keys = _keys(key, seeds.stop)

    def fit_and_score(job: tuple[int, Setting]) -> Run:
        seed, _ = job
        flow = starts[job]
        try:
            fit = fit_variational(keys.training[seed], target, flow, progress_bar=False, **options)
        except TrainingDiverged:
            return Run(None, flow.num_params, np.inf, np.full((NUM_DRAWS, dim), np.nan))
        loss, draws = scores.negative_elbo(keys.scoring, target, fit.flow, n=NUM_DRAWS)
        return Run(fit, flow.num_params, loss.value, draws)

    jobs = list(starts)
    note = f"{num_seeds} seeds each"
    with progress("Variational fits", len(jobs), progress_bar and bool(jobs)) as advance:
        finished = threads.parallel(fit_and_score, jobs, done=lambda: advance(1, note))
    runs = dict(zip(jobs, finished, strict=True))
    return {setting: [runs[seed, setting] for seed in seeds] for setting in settings}


def starting_flows(
    key: Array,
    build: Callable[[Array, Setting], Flow],
    settings: Sequence[Setting],
    num_seeds: int,
    first_seed: int,
) -> dict[tuple[int, Setting], Flow]:
    """The untrained flow of each seed and setting. The arguments are those of `sweep`."""
    if not callable(build) or not all(isinstance(setting, Hashable) for setting in settings):
        raise TypeError("build must be a function, and settings numbers, strings or tuples.")
    first_seed = checks.count("first_seed", first_seed, least=0)
    num_seeds = checks.count("num_seeds", num_seeds)
    seeds = range(first_seed, first_seed + num_seeds)
    keys = _keys(key, seeds.stop)

    # The order is seed by seed, so that at first each core compiles a different architecture.
    flows = {}
    for seed in seeds:
        for setting in dict.fromkeys(settings):  # a repeated setting is built once
            flows[seed, setting] = build(keys.building[seed], setting)
    return flows


class _Keys(NamedTuple):
    """The random keys of a sweep."""

    scoring: Array
    """One for every fit. With common random numbers, Monte Carlo error barely affects a ranking."""
    building: list[Array]
    """For each seed's starting flows."""
    training: list[Array]
    """For each seed's fits."""


def _keys(key: Array, num_seeds: int) -> _Keys:
    """The keys of the seeds from 0 on. They are drawn in turn, so more seeds change none."""
    rng = checks.generator(key)
    num_seeds = checks.count("num_seeds", num_seeds, most=MAX_SEEDS)
    keys = _Keys(scoring=checks.new_key(rng), building=[], training=[])
    for _ in range(num_seeds):
        keys.building.append(checks.new_key(rng))
        keys.training.append(checks.new_key(rng))
    return keys
