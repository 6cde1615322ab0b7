"""The posterior of one observation, from rounds of simulations that close in on it."""

import dataclasses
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
from flowlib.simulation import truncation
from flowlib.simulation.calibration import Calibration, calibrate
from flowlib.simulation.diagnosis import diagnose
from flowlib.simulation.fit import COMMITTEE, check_default_networks
from flowlib.simulation.model import UnfamiliarObservation
from flowlib.simulation.runs import Data, Plan, Runs, Simulations, read_observation
from flowlib.simulation.study import Simulator, Study
from flowlib.storage import format as files
from flowlib.storage.checkpoints import check_path

ROUNDS, LEAST_ROUND = 5, 100  # fewer rounds are made where each would have less than this
BATCHES = 5  # in a round, by default
CHECKED, MOST_CHECKED = 0.08, 200  # the share of the budget that is kept to check the last fit


@dataclasses.dataclass(frozen=True, repr=False)
class SequentialFit:
    """The posterior of one observation, and the simulations that it was learned from."""

    flow: Flow
    theta: np.ndarray
    """Every simulation's parameters, in order, shaped (num_simulations, dim)."""
    x: Data
    """Their data, failed runs included."""
    rounds: np.ndarray
    """The round of each simulation, from 0."""
    draws: np.ndarray
    """Draws of the posterior as it stood after each round, shaped (round, draw, dim)."""
    num_failed: int
    calibration: Calibration
    """Of the last fit, on simulations near the observation that it was not trained on."""
    problems: list[Problem]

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
        problems = [Problem(*problem) for problem in tree["problems"]]
        calibration = Calibration(**tree["calibration"])
        fields: dict[str, Any] = tree | {"calibration": calibration, "problems": problems}
        return SequentialFit(**fields)

    def __repr__(self) -> str:
        head = f"{len(self.theta):,} simulations in {len(self.draws)} rounds"
        verdict = [f"- {problem}" for problem in self.problems] or ["No check failed."]
        return "\n".join([f"SequentialFit: {head}, of which {self.num_failed:,} failed.", *verdict])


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

    Each round draws from the prior within the region that the last one's posterior left open.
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
        simulations: Runs already paid for, as (theta, x). They must be draws of the prior, or runs
            of this function for this observation.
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
    vectors, (layout, row) = truncation.Prior(prior), read_observation(observed)
    vectors.check()
    check_default_networks(vectors.dim, layout)
    width = vectors.dim + layout.width
    budget = checks.draws("num_simulations", num_simulations, width, least=LEAST_ROUND)
    if num_rounds is None:
        num_rounds = min(ROUNDS, budget // LEAST_ROUND)
    num_rounds = checks.count("num_rounds", num_rounds, most=budget // (LEAST_ROUND // 2))
    if batch_size is None:
        batch_size = -(-budget // (num_rounds * BATCHES))
    plan = Plan(seed, budget, num_rounds, checks.count("batch_size", batch_size))

    runs = Runs(vectors, layout, row, plan, check_path(checkpoint))
    if simulations is not None:
        runs.inherit(simulations)
    total = checks.draws("simulations", max(budget, len(runs.theta)), width)
    if runs.path is not None and 8 * total * width > 0.95 * files.MAX_BYTES:
        raise ValueError(
            f"A checkpoint of {total:,} runs of {width:,} numbers would be past the limit of "
            f"{files.MAX_BYTES >> 30} GiB for a file. Summarise x, or lower num_simulations."
        )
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


def _run_rounds(study: Study, total: int) -> SequentialFit:
    runs, num_rounds = study.runs, study.runs.plan.num_rounds
    rounds = np.arange(total) * num_rounds // total
    for number, size in enumerate(np.bincount(rounds)):
        # Inherited runs may have come from this very key, and must not be drawn a second time.
        rng = np.random.default_rng([*runs.plan.seed.ravel(), number, runs.inherited])
        drawing, fitting, enclosing = rng.spawn(3)
        study.simulate(drawing, size, f"Round {number + 1} of {num_rounds}")
        if number == num_rounds - 1:
            break
        if number == len(runs.guesses):
            runs.guesses.append(study.guess(fitting))
            runs.write()
        study.cut(truncation.Region.around(enclosing, *runs.guesses[number]))

    usable, layout = study.usable(), study.layout
    checked = min(max(round(CHECKED * total), 10), MOST_CHECKED, len(usable) // 3)
    held, kept = np.split(fitting.permutation(usable), [checked])
    flow = study.fit(fitting, kept, COMMITTEE)
    with warnings.catch_warnings(action="ignore", category=UnfamiliarObservation):
        report = calibrate(
            checks.new_key(fitting),
            flow,
            runs.theta[held],
            layout.join(runs.rows[held]),
            num_samples=40,
            progress_bar=study.progress_bar,
        )
        posterior = flow.given(layout.join(study.observed))
    draws = study.sample(fitting, flow)
    return SequentialFit(
        flow=posterior,
        theta=runs.theta,
        x=layout.join(runs.rows),
        rounds=rounds,
        draws=np.array([*(guess for guess, _ in runs.guesses), draws]),
        num_failed=int(study.failed.sum()),
        calibration=report,
        problems=diagnose(enclosing, study, flow, draws) + report.problems,
    )
