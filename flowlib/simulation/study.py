"""The state of `fit_sequential` between rounds, and its steps: simulate, fit and truncate."""

import warnings
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from flowlib.fitting.loop import Callback
from flowlib.runtime import checks, stopping
from flowlib.runtime.progress import progress
from flowlib.simulation import truncation
from flowlib.simulation.committee import Committee
from flowlib.simulation.context import Data, Layout
from flowlib.simulation.fit import fit_posterior
from flowlib.simulation.inputs import MIN_SIMULATIONS
from flowlib.simulation.model import ConditionalFlow, UnfamiliarObservation
from flowlib.simulation.runs import RoundPosterior, Runs
from flowlib.simulation.truncation import Region

Simulator = Callable[[Array, np.ndarray], Data]
"""From a key and parameters shaped (n, dim) to n observations."""

NUM_POSTERIOR_DRAWS = 4000  # after each round
TOLERANCE = 1e-3  # of the ODE solver, for those draws
MAX_SHARE_KEPT = 0.6  # a region that keeps more of the prior gains too little to risk its edge
MIN_RUNS_INSIDE = 100  # a fit that would have fewer within a region uses the region before
MIN_USABLE_RUNS = 2 * MIN_SIMULATIONS  # enough to train on, after some are kept for calibration


class Study:
    """The simulations so far for one observation, and the regions that truncate its prior."""

    regions: list[Region]
    """In the order in which they were made. A round draws from the prior within all of them."""
    planned: np.ndarray
    """The θ that the rounds so far have drawn. Inherited runs stand in for the first ones."""

    def __init__(
        self, simulator: Simulator, runs: Runs, callback: Callback | None, progress_bar: bool
    ) -> None:
        self.simulator = simulator
        self.runs = runs
        self.callback = callback
        self.progress_bar = progress_bar
        self.prior = runs.prior
        self.layout = runs.layout
        self.observed = runs.observed

        self.regions = []
        self.planned = np.zeros((0, self.prior.dim))

    @property
    def failed(self) -> np.ndarray:
        """Which runs gave NaN or inf."""
        return ~np.all(np.isfinite(self.runs.rows), axis=1)

    def inside(self, regions: Sequence[Region]) -> np.ndarray:
        """Which runs lie within the prior's bounds, and within all of these regions."""
        theta = self.runs.theta
        low, high = self.prior.bounds
        is_in_bounds = ((theta >= low) & (theta <= high)).all(axis=1)
        return is_in_bounds & truncation.within(regions, theta)

    def training_regions(self) -> list[Region]:
        """The regions within which runs are trained on, whatever their round.

        Within the last region the runs are draws of the prior. That one is left out, because the
        runs just outside it soften its edge.
        """
        regions = self.regions[:-1]
        while regions and np.sum(self.inside(regions) & ~self.failed) < MIN_RUNS_INSIDE:
            regions = regions[:-1]
        return regions

    def usable(self) -> np.ndarray:
        """The indices of the runs to train on."""
        indices = np.flatnonzero(self.inside(self.training_regions()) & ~self.failed)
        if len(indices) < MIN_USABLE_RUNS:
            raise ValueError(
                f"{self.failed.sum()} of {len(self.failed)} simulations gave NaN or inf, and "
                f"{len(indices)} within the prior are left to learn from, where "
                f"{MIN_USABLE_RUNS} are needed. Narrow the prior to where the simulator works, "
                "or raise num_simulations."
            )
        return indices

    def truncate(self, region: Region) -> None:
        """Keep later rounds to this region, if it excludes enough of the prior that is left."""
        prior_draws = self.planned[truncation.within(self.regions, self.planned)]
        share_kept = truncation.within([region], prior_draws).mean()
        if share_kept < MAX_SHARE_KEPT:
            self.regions.append(region)

    def simulate(self, rng: np.random.Generator, n: int, title: str) -> None:
        """Draw a round's n parameters, and simulate at those for which there is no run yet."""
        start = len(self.planned)
        end = start + n
        drawn = truncation.draw(rng, self.prior, self.regions, n)
        self.planned = np.concatenate([self.planned, drawn])

        batch_size = self.runs.plan.batch_size
        with progress(title, n, self.progress_bar) as advance:
            for batch_start in range(start, end, batch_size):
                batch_end = min(batch_start + batch_size, end)
                # A finished batch also takes its key, so that a resumed study has the same keys.
                key = checks.new_key(rng)
                theta = self.planned[len(self.runs.theta) : batch_end]
                if len(theta):
                    rows = run_batch(self.simulator, key, theta, self.layout, self.observed)
                    self.runs.add(theta, rows)
                advance(batch_end - batch_start, "simulating")

    def fit(
        self, rng: np.random.Generator, indices: np.ndarray, num_networks: int | None
    ) -> ConditionalFlow:
        """The posterior that some of the runs give."""
        is_bounded = np.isfinite(self.prior.bounds).any()
        fit = fit_posterior(
            checks.new_key(rng),
            self.runs.theta[indices],
            self.layout.join(self.runs.rows[indices]),
            bounds=self.prior.bounds if is_bounded else None,
            num_networks=num_networks,
            callback=self.callback,
            progress_bar=self.progress_bar,
        )
        return fit.flow

    def posterior_so_far(self, rng: np.random.Generator) -> RoundPosterior:
        """The observation's posterior, from all the usable runs."""
        flow = self.fit(rng, self.usable(), num_networks=None)
        assert isinstance(flow.trunk, Committee)  # as in every new fit
        return RoundPosterior(self.sample(rng, flow), float(flow.trunk.spread))

    def sample(self, rng: np.random.Generator, flow: ConditionalFlow) -> np.ndarray:
        """Draws of the observation's posterior."""
        # An early round may well have no run like the observation. `diagnose` judges the last.
        with warnings.catch_warnings(action="ignore", category=UnfamiliarObservation):
            draws = flow.sample(
                checks.new_key(rng),
                NUM_POSTERIOR_DRAWS,
                self.layout.join(self.observed),
                tolerance=TOLERANCE,
                progress_bar=False,
            )
        return np.asarray(draws, float)


def run_batch(
    simulator: Simulator, key: Array, theta: np.ndarray, layout: Layout, observed: np.ndarray
) -> np.ndarray:
    """One call of the simulator, as flat rows that are laid out as the row `observed` is."""
    stopping.check()
    x = simulator(key, theta.copy())  # a copy, in case the simulator writes to it

    try:
        rows, batched = layout.read(x)
        if batched and len(rows) == len(theta):
            return np.asarray(rows)
    except (TypeError, ValueError):
        pass  # the error below is about the simulator, and not about an argument x

    error = ValueError(
        f"Given theta of shape {theta.shape}, simulator must return {len(theta)} rows of numbers, "
        f"each shaped as observed is: {_shapes(layout.join(observed))}. "
        f"It returned {type(x).__name__} of shape {_shapes(x)}. "
        "That theta and that output are in this error's .last_batch."
    )
    vars(error)["last_batch"] = theta, x
    raise error


def _shapes(x: object) -> object:
    """x with each array replaced by its shape. A list counts as one array."""
    return jax.tree.map(np.shape, x, is_leaf=lambda node: type(node) is list)
