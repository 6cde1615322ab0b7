"""The posterior of one observation, from rounds of simulations that close in on it."""

import dataclasses
import math
import os
import warnings
from typing import Any

import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution

from flowlib.fitting.loop import Callback, check_callback
from flowlib.flows import Flow
from flowlib.results.problems import Problem
from flowlib.runtime import checks
from flowlib.simulation.calibration import Calibration, calibrate
from flowlib.simulation.context import Data
from flowlib.simulation.diagnosis import diagnose
from flowlib.simulation.fit import check_default_networks
from flowlib.simulation.model import UnfamiliarObservation
from flowlib.simulation.recipe import COMMITTEE_SIZE
from flowlib.simulation.runs import Plan, Runs, Simulations, read_observation
from flowlib.simulation.study import Simulator, Study
from flowlib.simulation.truncation import Prior, Region
from flowlib.storage import format as files
from flowlib.storage.checkpoints import check_path

NUM_ROUNDS = 5
ROUND_SIZE = 100  # by default, fewer rounds are made if each would have fewer runs than this
MIN_ROUND_SIZE = 50  # that a user may ask for
BATCHES_PER_ROUND = 5

# The runs that are kept out of the last fit, to check its calibration.
CALIBRATION_SHARE = 0.08
MIN_CALIBRATION_RUNS = 10
MAX_CALIBRATION_RUNS = 200


@dataclasses.dataclass(frozen=True, repr=False)
class SequentialFit:
    """The posterior of one observation, and the simulations that it was learned from."""

    flow: Flow
    """The posterior, as an ordinary flow."""
    theta: np.ndarray
    """Every simulation's parameters, in order, shaped (num_simulations, dim)."""
    x: Data
    """Their data, failed runs included."""
    rounds: np.ndarray
    """The round of each simulation, from 0."""
    draws: np.ndarray
    """Draws of the posterior as it stood after each round, shaped (round, draw, dim)."""
    num_failed: int
    """The simulations that gave NaN or inf."""
    calibration: Calibration
    """Of the last fit, on simulations near the observation that it was not trained on."""
    problems: list[Problem]
    """The checks that failed."""

    @property
    def simulations(self) -> Simulations:
        """Every run, to pass to another call of `fit_sequential`."""
        return Simulations(self.theta, self.x)

    def to_tree(self) -> dict[str, Any]:
        """The fit as a file holds it: arrays, a flow, numbers and text."""
        problems = [dataclasses.astuple(problem) for problem in self.problems]
        return vars(self) | {"calibration": vars(self.calibration), "problems": problems}

    @staticmethod
    def from_tree(tree: dict[str, Any]) -> "SequentialFit":
        """The inverse of `to_tree`."""
        fields = dict(tree)
        fields["calibration"] = Calibration(**tree["calibration"])
        fields["problems"] = [Problem(*problem) for problem in tree["problems"]]
        return SequentialFit(**fields)

    def __repr__(self) -> str:
        heading = (
            f"SequentialFit: {len(self.theta):,} simulations in {len(self.draws)} rounds, "
            f"of which {self.num_failed:,} failed."
        )
        verdict = [f"- {problem}" for problem in self.problems] or ["No check failed."]
        return "\n".join([heading, *verdict])


def fit_sequential(
    key: Array,
    simulator: Simulator,
    prior: Distribution,
    observed: Data,
    *,
    num_simulations: int = 1000,
    num_rounds: int | None = None,
    batch_size: int | None = None,
    simulations: tuple[ArrayLike, Data] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
    progress_bar: bool = True,
) -> SequentialFit:
    """Learn the posterior of `observed`, spending `num_simulations` runs where it matters.

    Each round draws from the prior, truncated to a region around the last round's posterior.
    Every argument is checked before the first run. If anything is raised after that, by the
    simulator or by Ctrl-C, the finished runs are in the error's `.simulations`.

        fit = flowlib.fit_sequential(key, simulator, dist.Uniform(low, high), observed)
        draws = fit.flow.sample(key, 1000)

    Args:
        key: A JAX key.
        simulator: Called as `simulator(key, theta)` on a NumPy array shaped (n, dim). It returns
            n rows, each shaped as `observed`. A row with NaN or inf is a failed run.
        prior: A NumPyro distribution of a number or a vector.
        observed: An array, or a tuple or dict of arrays.
        num_simulations: The runs in all, counting those in `simulations` and in `checkpoint`.
        num_rounds: By default five, or one for each 100 runs if that is fewer.
        batch_size: The most rows in one call of the simulator; by default a fifth of a round.
        simulations: Runs that you already have, as (theta, x). They must be draws of the prior,
            or runs of this function for this observation.
        checkpoint: A file that keeps every finished batch. A later call with the same prior and
            observation takes them up, whatever its other options are.
        callback: Called as `callback(step, flow)` every 100 steps of each round's training, with
            the `ConditionalFlow` so far.
        progress_bar: Whether to show progress.
    """
    seed = checks.seeds(checks.generator(key), 1)
    if not callable(simulator):
        raise TypeError("simulator must be a function, called as simulator(key, theta).")
    check_callback(callback)

    vector_prior = Prior(prior)
    layout, observed_row = read_observation(observed)
    vector_prior.check()
    check_default_networks(vector_prior.dim, layout)

    run_width = vector_prior.dim + layout.width
    budget = checks.draws("num_simulations", num_simulations, run_width, least=ROUND_SIZE)
    plan = _plan(seed, budget, num_rounds, batch_size)
    runs = Runs(vector_prior, layout, observed_row, plan, check_path(checkpoint))
    if simulations is not None:
        runs.inherit(simulations)

    # Runs that are already made are all used, even if they exceed the budget.
    total = checks.draws("simulations", max(budget, len(runs.theta)), run_width)
    if runs.path is not None:
        _check_file_size(total, run_width)
    runs.write()  # a path that cannot be written fails before any work

    try:
        return _run_rounds(Study(simulator, runs, callback, progress_bar), total)
    except BaseException as error:
        vars(error)["simulations"] = runs.simulations
        if len(runs.theta):
            error.add_note(
                f"{len(runs.theta):,} finished simulations are in this error's .simulations. To go "
                "on from them, call fit_sequential again with simulations=error.simulations."
            )
        raise


def _plan(seed: np.ndarray, budget: int, num_rounds: int | None, batch_size: int | None) -> Plan:
    if num_rounds is None:
        num_rounds = min(NUM_ROUNDS, budget // ROUND_SIZE)
    num_rounds = checks.count("num_rounds", num_rounds, most=budget // MIN_ROUND_SIZE)

    if batch_size is None:
        batch_size = math.ceil(budget / (num_rounds * BATCHES_PER_ROUND))
    batch_size = checks.count("batch_size", batch_size)
    return Plan(seed, budget, num_rounds, batch_size)


def _check_file_size(num_runs: int, run_width: int) -> None:
    num_bytes = 8 * num_runs * run_width
    if num_bytes > 0.95 * files.MAX_BYTES:  # the rest is for the rounds' posteriors
        raise ValueError(
            f"A checkpoint of {num_runs:,} runs of {run_width:,} numbers would be past the limit "
            f"of {files.MAX_BYTES >> 30} GiB for a file. Summarise x, or lower num_simulations."
        )


def _run_rounds(study: Study, total: int) -> SequentialFit:
    runs = study.runs
    num_rounds = runs.plan.num_rounds
    round_of_run = np.arange(total) * num_rounds // total

    for index, size in enumerate(np.bincount(round_of_run)):
        # Each step has a generator of its own, so that skipping one on resuming changes no other.
        # The seed counts the inherited runs, which may have come from this very key and must not
        # be drawn a second time.
        rng = np.random.default_rng([*runs.plan.seed.ravel(), index, runs.num_inherited])
        simulation_rng, fit_rng, region_rng = rng.spawn(3)

        study.simulate(simulation_rng, size, f"Round {index + 1} of {num_rounds}")
        if index == num_rounds - 1:
            break

        if index == len(runs.posteriors):  # so it was not in the checkpoint
            runs.posteriors.append(study.posterior_so_far(fit_rng))
            runs.write()
        posterior = runs.posteriors[index]
        study.truncate(Region.around(region_rng, posterior.draws, posterior.widened))

    return _last_fit(fit_rng, region_rng, study, round_of_run)


def _last_fit(
    rng: np.random.Generator,
    diagnosis_rng: np.random.Generator,
    study: Study,
    round_of_run: np.ndarray,
) -> SequentialFit:
    """The result of a study whose simulations are all made."""
    runs = study.runs
    layout = study.layout
    usable = study.usable()
    wanted = max(round(CALIBRATION_SHARE * len(round_of_run)), MIN_CALIBRATION_RUNS)
    num_held_out = min(wanted, MAX_CALIBRATION_RUNS, len(usable) // 3)
    held_out, kept = np.split(rng.permutation(usable), [num_held_out])
    flow = study.fit(rng, kept, COMMITTEE_SIZE)

    # An unfamiliar observation is reported by `diagnose`, as a problem.
    with warnings.catch_warnings(action="ignore", category=UnfamiliarObservation):
        calibration = calibrate(
            checks.new_key(rng),
            flow,
            runs.theta[held_out],
            layout.join(runs.rows[held_out]),
            num_samples=40,
            progress_bar=study.progress_bar,
        )
        posterior = flow.given(layout.join(study.observed))

    draws = study.sample(rng, flow)
    earlier_draws = [earlier.draws for earlier in runs.posteriors]
    return SequentialFit(
        flow=posterior,
        theta=runs.theta,
        x=layout.join(runs.rows),
        rounds=round_of_run,
        draws=np.array([*earlier_draws, draws]),
        num_failed=int(study.failed.sum()),
        calibration=calibration,
        problems=diagnose(diagnosis_rng, study, flow, draws) + calibration.problems,
    )
