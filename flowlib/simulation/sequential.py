"""The posterior of one observation, from rounds of simulations that close in on it."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy.spatial.distance import cdist

from flowlib.flows import Flow
from flowlib.results.problems import Problem
from flowlib.runtime import checks
from flowlib.runtime.progress import progress
from flowlib.simulation import truncation
from flowlib.simulation.calibration import Calibration, calibrate
from flowlib.simulation.context import Layout
from flowlib.simulation.fit import COMMITTEE, MIN_SIMULATIONS, fit_posterior
from flowlib.simulation.model import ConditionalFlow, UnfamiliarObservation
from flowlib.storage.checkpoints import Checkpoint, Journal

ROUNDS, LEAST_ROUND = 5, 100  # fewer rounds are made where each would have less than this
BATCHES = 5  # in a round, by default
REGION_DRAWS, REGION_TOLERANCE = 4000, 1e-3
WORTH_CUTTING = 0.6  # a region that keeps more of the prior gains too little to risk its edge
CHECKED, MOST_CHECKED = 0.08, 200  # the share of the budget that is kept to check the last fit
# A smooth flow always spills a little over the edge of the region in which it was trained.
MOST_OUTSIDE = 0.1
NEIGHBOURS, LONELY = 2000, 1.25  # see `_is_lonely`


@dataclasses.dataclass(frozen=True, repr=False)
class SequentialFit:
    """The posterior of one observation, and the simulations that it was learned from."""

    flow: Flow
    theta: np.ndarray
    """Every simulation's parameters, in order, shaped (num_simulations, dim)."""
    x: Any
    """Their data, failed runs included."""
    rounds: np.ndarray
    """The round of each simulation, from 0."""
    draws: np.ndarray
    """Draws of the posterior as it stood after each round, shaped (round, draw, dim)."""
    num_failed: int
    calibration: Calibration
    """Of the last fit, on simulations near the observation that it was not trained on."""
    problems: list[Problem]

    def __repr__(self) -> str:
        head = f"{len(self.theta):,} simulations in {len(self.draws)} rounds"
        verdict = [f"- {problem}" for problem in self.problems] or ["No check failed."]
        return "\n".join([f"SequentialFit: {head}, of which {self.num_failed:,} failed.", *verdict])


def fit_sequential(
    key: Array,
    simulator: Callable[[Array, np.ndarray], Any],
    prior: Any,
    observed: Any,
    *,
    num_simulations: int = 1000,
    num_rounds: int | None = None,
    batch_size: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress_bar: bool = True,
) -> SequentialFit:
    """Learn the posterior of `observed`, spending `num_simulations` runs where it matters.

    `simulator(key, theta)` takes a NumPy array (n, dim), with n at most `batch_size`, and returns
    n rows shaped as `observed`. A row with NaN or inf is a failed run. `prior` is a NumPyro
    distribution. Each round draws from the prior within the region that the last one's posterior
    left open. With a `checkpoint` file, the same call resumes and repeats no finished batch.

        fit = flowlib.fit_sequential(key, simulator, dist.Uniform(low, high), observed)
        draws = fit.flow.sample(key, 1000)
    """
    seed = checks.seeds(checks.generator(key), 1)
    if not callable(simulator):
        raise TypeError("simulator must be a function, called as simulator(key, theta).")
    prior, (layout, row) = truncation.Prior(prior), _read_observation(observed)
    budget = checks.draws("num_simulations", num_simulations, prior.dim + layout.width, least=100)
    if num_rounds is None:
        num_rounds = min(ROUNDS, budget // LEAST_ROUND)
    num_rounds = checks.count("num_rounds", num_rounds, most=budget // (LEAST_ROUND // 2))
    rounds = np.arange(budget) * num_rounds // budget
    if batch_size is None:
        batch_size = -(-budget // (num_rounds * BATCHES))
    batch_size = checks.count("batch_size", batch_size)
    if (saved := Checkpoint.at(checkpoint)) is not None:
        sign_of_prior = prior.sample(np.random.default_rng(0), 8).astype(np.float32)
        saved = saved.of((seed, sign_of_prior, row, budget, num_rounds, batch_size))
    study = _Study(simulator, prior, layout, row, Journal(saved), progress_bar)

    draws = []
    for number, size in enumerate(np.bincount(rounds)):
        drawing, fitting, enclosing = np.random.default_rng([*seed, number]).spawn(3)
        study.simulate(drawing, size, batch_size, f"Round {number + 1} of {num_rounds}")
        if number < num_rounds - 1:
            guess, widened = study.journal.once(functools.partial(study.guess, fitting))
            draws.append(guess)
            study.cut(truncation.Region.around(enclosing, guess, widened))

    usable = study.usable()
    checked = min(max(round(CHECKED * budget), 10), MOST_CHECKED, len(usable) // 3)
    held, kept = np.split(fitting.permutation(usable), [checked])
    flow = study.fit(fitting, kept, COMMITTEE)
    with warnings.catch_warnings(action="ignore", category=UnfamiliarObservation):
        report = calibrate(
            checks.new_key(fitting),
            flow,
            study.theta[held],
            layout.join(study.rows[held]),
            num_samples=40,
            progress_bar=progress_bar,
        )
        posterior = flow.given(layout.join(row))
    draws.append(study.sample(fitting, flow))
    return SequentialFit(
        flow=posterior,
        theta=study.theta,
        x=layout.join(study.rows),
        rounds=rounds,
        draws=np.array(draws),
        num_failed=int(study.failed.sum()),
        calibration=report,
        problems=_diagnose(study, flow, draws[-1], report),
    )


class _Study:
    """The simulations so far, and the regions that the prior has been cut down to."""

    def __init__(
        self,
        simulator: Callable[[Array, np.ndarray], Any],
        prior: truncation.Prior,
        layout: Layout,
        observed: np.ndarray,
        journal: Journal,
        progress_bar: bool,
    ) -> None:
        self.simulator, self.prior, self.layout = simulator, prior, layout
        self.observed, self.journal, self.progress_bar = observed, journal, progress_bar
        self.theta, self.rows = np.zeros((0, prior.dim)), np.zeros((0, layout.width))
        self.regions: list[truncation.Region] = []

    @property
    def failed(self) -> np.ndarray:
        return ~np.all(np.isfinite(self.rows), axis=1)

    def inside(self, regions: list[truncation.Region]) -> np.ndarray:
        return np.flatnonzero(~self.failed & truncation.within(regions, self.theta))

    def usable(self) -> np.ndarray:
        """The runs to learn from, whatever their round.

        Within the last region they are draws of the prior. Those just outside it soften its edge.
        """
        found = self.inside(self.regions[:-1])
        if len(found) < 2 * MIN_SIMULATIONS:
            raise ValueError(
                f"{self.failed.sum()} of {len(self.theta)} simulations gave NaN or inf, which "
                f"leaves {len(found)} to learn from, and {2 * MIN_SIMULATIONS} are needed. Narrow "
                "the prior to where the simulator works, or raise num_simulations."
            )
        return found

    def cut(self, region: truncation.Region) -> None:
        if (
            truncation.within([region], self.theta[self.inside(self.regions)]).mean()
            < WORTH_CUTTING
        ):
            self.regions.append(region)

    def simulate(self, rng: np.random.Generator, n: int, batch_size: int, title: str) -> None:
        theta, done = truncation.draw(rng, self.prior, self.regions, n), []
        with progress(title, n, self.progress_bar) as advance:
            for batch in np.split(theta, range(batch_size, n, batch_size)):
                run = functools.partial(self._run, checks.new_key(rng), batch)
                done.append(self.journal.once(run))
                self.journal.write()
                advance(len(batch), "simulating")
        self.theta = np.concatenate([self.theta, *(theta for theta, _ in done)])
        self.rows = np.concatenate([self.rows, *(rows for _, rows in done)])

    def fit(self, rng: np.random.Generator, rows: np.ndarray, networks: int | None) -> Any:
        return fit_posterior(
            checks.new_key(rng),
            self.theta[rows],
            self.layout.join(self.rows[rows]),
            bounds=self.prior.bounds if np.isfinite(self.prior.bounds).any() else None,
            num_networks=networks,
            progress_bar=self.progress_bar,
        ).flow

    def guess(self, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Draws of the posterior that the simulations so far give, and how much it is widened."""
        flow = self.fit(rng, self.usable(), None)
        return self.sample(rng, flow), float(flow.trunk.spread)

    def sample(self, rng: np.random.Generator, flow: ConditionalFlow) -> np.ndarray:
        with warnings.catch_warnings(action="ignore", category=UnfamiliarObservation):
            draws = flow.sample(
                checks.new_key(rng),
                REGION_DRAWS,
                self.layout.join(self.observed),
                tolerance=REGION_TOLERANCE,
                progress_bar=False,
            )
        return np.asarray(draws, float)

    def _run(self, key: Array, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = self.simulator(key, theta.copy())
        try:
            rows, batched = self.layout.read(x)
        except (TypeError, ValueError):
            batched = False
        if not batched or len(rows) != len(theta):
            shapes = functools.partial(jax.tree.map, np.shape, is_leaf=lambda a: type(a) is list)
            raise ValueError(
                f"Given theta of shape {theta.shape}, simulator must return {len(theta)} rows "
                f"of numbers, each shaped as observed is: {shapes(self.layout.join(self.observed))}"
                f". It returned {type(x).__name__} of shape {shapes(x)}."
            )
        return theta, rows


def _read_observation(observed: Any) -> tuple[Layout, np.ndarray]:
    """How an observation is laid out, and its numbers."""

    def one_row(array: Any) -> np.ndarray:
        return np.asarray(checks.finite("observed", array))[None]

    if isinstance(observed, Mapping):
        batch: Any = {name: one_row(array) for name, array in observed.items()}
    else:
        batch = tuple(map(one_row, observed)) if isinstance(observed, tuple) else one_row(observed)
    layout = Layout.of(batch, 1)
    return layout, layout.read(batch).rows[0]


def _diagnose(
    study: _Study, flow: ConditionalFlow, draws: np.ndarray, report: Calibration
) -> list[Problem]:
    found, features = [], flow.context.features
    simulated = features(study.rows[study.usable()[:NEIGHBOURS]])
    observed = study.observed[None]
    if flow.context.is_unfamiliar(observed)[0] or _is_lonely(features(observed), simulated):
        message = (
            "No simulation came out like the observation, so the posterior is a guess. Check its "
            "units, and that the prior and the simulator can produce it."
        )
        found.append(Problem("unfamiliar_observation", message))
    if (outside := 1 - truncation.within(study.regions, draws).mean()) > MOST_OUTSIDE:
        message = (
            f"{outside:.0%} of the posterior lies where an earlier round had stopped simulating, "
            "so that round misled the others. Lower num_rounds, or raise num_simulations."
        )
        found.append(Problem("cut_too_soon", message))
    return found + report.problems


def _is_lonely(point: np.ndarray, rows: np.ndarray) -> bool:
    """Whether a point is clearly further from its nearest row than any row is from its own."""
    nearest_other = np.partition(cdist(rows, rows), 1, axis=1)[:, 1]
    return bool(cdist(point, rows).min() > LONELY * nearest_other.max())
