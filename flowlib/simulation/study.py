"""One observation's study in progress: simulating, fitting, and cutting the prior down."""

import functools
import warnings
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from flowlib.fitting.loop import Callback
from flowlib.runtime import checks, stopping
from flowlib.runtime.progress import progress
from flowlib.simulation import truncation
from flowlib.simulation.context import Layout
from flowlib.simulation.fit import MIN_SIMULATIONS, fit_posterior
from flowlib.simulation.model import ConditionalFlow, UnfamiliarObservation
from flowlib.simulation.runs import Data, Guess, Runs
from flowlib.simulation.truncation import Region

Simulator = Callable[[Array, np.ndarray], Data]

REGION_DRAWS, REGION_TOLERANCE = 4000, 1e-3
WORTH_CUTTING = 0.6  # a region that keeps more of the prior gains too little to risk its edge
ENOUGH_INSIDE = 100  # runs; a fit that would have fewer within a region uses the one before


class Study:
    """The simulations so far, and the regions that the prior has been cut down to."""

    def __init__(
        self, simulator: Simulator, runs: Runs, callback: Callback | None, progress_bar: bool
    ) -> None:
        self.simulator, self.runs = simulator, runs
        self.callback, self.progress_bar = callback, progress_bar
        self.prior, self.layout, self.observed = runs.prior, runs.layout, runs.observed
        self.regions: list[Region] = []
        self.planned = np.zeros((0, self.prior.dim))
        """The θ that the rounds so far have drawn. Inherited runs stand in for the first ones."""

    @property
    def failed(self) -> np.ndarray:
        return ~np.all(np.isfinite(self.runs.rows), axis=1)

    def inside(self, regions: list[Region]) -> np.ndarray:
        """Which runs lie within the prior's bounds, and within all of these regions."""
        (low, high), theta = self.prior.bounds, self.runs.theta
        return ((theta >= low) & (theta <= high)).all(1) & truncation.within(regions, theta)

    def training_regions(self) -> list[Region]:
        """The regions within which runs are learned from, whatever their round.

        Within the last region the runs are draws of the prior. That one is left out, because the
        runs just outside it soften its edge.
        """
        regions = self.regions[:-1]
        while regions and np.sum(self.inside(regions) & ~self.failed) < ENOUGH_INSIDE:
            regions = regions[:-1]
        return regions

    def usable(self) -> np.ndarray:
        """The indices of the runs to learn from."""
        found = np.flatnonzero(self.inside(self.training_regions()) & ~self.failed)
        if len(found) < 2 * MIN_SIMULATIONS:
            raise ValueError(
                f"{self.failed.sum()} of {len(self.failed)} simulations gave NaN or inf, and "
                f"{len(found)} within the prior are left to learn from, where "
                f"{2 * MIN_SIMULATIONS} are needed. Narrow the prior to where the simulator works, "
                "or raise num_simulations."
            )
        return found

    def cut(self, region: Region) -> None:
        """Keep later rounds to this region, if that leaves out enough of what is left."""
        prior_draws = self.planned[truncation.within(self.regions, self.planned)]
        if truncation.within([region], prior_draws).mean() < WORTH_CUTTING:
            self.regions.append(region)

    def simulate(self, rng: np.random.Generator, n: int, title: str) -> None:
        """Draw a round's n parameters, and simulate at those whose turn has not been taken."""
        start, batch_size = len(self.planned), self.runs.plan.batch_size
        drawn = truncation.draw(rng, self.prior, self.regions, n)
        self.planned = np.concatenate([self.planned, drawn])
        with progress(title, n, self.progress_bar) as advance:
            for first in range(start, start + n, batch_size):
                key, last = checks.new_key(rng), min(first + batch_size, start + n)
                if len(theta := self.planned[len(self.runs.theta) : last]):
                    rows = run_batch(self.simulator, key, theta, self.layout, self.observed)
                    self.runs.add(theta, rows)
                advance(last - first, "simulating")

    def fit(
        self, rng: np.random.Generator, rows: np.ndarray, networks: int | None
    ) -> ConditionalFlow:
        return fit_posterior(
            checks.new_key(rng),
            self.runs.theta[rows],
            self.layout.join(self.runs.rows[rows]),
            bounds=self.prior.bounds if np.isfinite(self.prior.bounds).any() else None,
            num_networks=networks,
            callback=self.callback,
            progress_bar=self.progress_bar,
        ).flow

    def guess(self, rng: np.random.Generator) -> Guess:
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


def run_batch(
    simulator: Simulator, key: Array, theta: np.ndarray, layout: Layout, observed: np.ndarray
) -> np.ndarray:
    """One call of the simulator, as flat rows that are laid out as the row `observed` is."""
    stopping.check()
    x = simulator(key, theta.copy())
    try:
        rows, batched = layout.read(x)
    except (TypeError, ValueError):
        batched = False
    if not batched or len(rows) != len(theta):
        shapes = functools.partial(jax.tree.map, np.shape, is_leaf=lambda a: type(a) is list)
        error = ValueError(
            f"Given theta of shape {theta.shape}, simulator must return {len(theta)} rows "
            f"of numbers, each shaped as observed is: {shapes(layout.join(observed))}"
            f". It returned {type(x).__name__} of shape {shapes(x)}. That theta and that "
            "output are in this error's .last_batch."
        )
        vars(error)["last_batch"] = theta, x
        raise error
    return rows
