"""The chains of `nuts` and `neutra`, and Stan's warm-up for them.

Warm-up runs through windows that double in length, on BlackJAX's schedule. The step size is tuned
throughout. At the end of each middle window, the mass matrix is set from that window's draws.

`blackjax.window_adaptation` does the same, but with a kernel of its own that has no jumps and is a
second program to compile. docs/benchmarks.md has the measurement, under "What the core's machinery
saves".
"""

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np

from flowlib.runtime.progress import Advance
from flowlib.sampling import chains
from flowlib.sampling.chains import Trace
from flowlib.sampling.kernel import Info, Kernel
from flowlib.sampling.tuning import Tuning

BLOCK = 250  # transitions between two updates of the progress bar
# Stan shrinks a window's variances toward 10⁻³, with the weight of five draws. Here that is 10⁻³ of
# the last estimate, so that the units of a coordinate do not matter.
SHRINKAGE_TARGET = 1e-3
SHRINKAGE_DRAWS = 5

GOOD_JUMPS = 0.75  # a rate of acceptance at which jumps alone give nearly independent draws
TREE_BUDGET = 8  # with such jumps, the gradients that trees may take for each draw
MAX_TREE_PERIOD = 16
LEAST_WINDOW = 50  # transitions by which jumps and trees are judged


class Sampler(NamedTuple):
    """Some chains between two transitions."""

    kernel: Kernel
    positions: np.ndarray
    """In the flow's base space, shaped (chain, dim)."""
    tuning: Tuning
    cost: float
    """About how many multiplications the pullback's density takes."""

    def run(
        self, rng: np.random.Generator, num_steps: int, advance: Advance
    ) -> tuple["Sampler", Trace]:
        """The chains after some more transitions, and those transitions."""
        kernel = self.kernel
        positions = self.positions
        tuning = self.tuning
        work = self.cost * (2**kernel.max_tree_depth / kernel.tree_period + kernel.jumps)
        traces = []
        for done in range(0, num_steps, BLOCK):
            size = min(BLOCK, num_steps - done)
            tuning, trace = chains.advance(rng, kernel, tuning, positions, size, work=work)
            positions = trace.positions[:, -1]
            traces.append(trace)
            advance(size, "warming up" if kernel.is_adapting else "sampling")
        return self._replace(positions=positions, tuning=tuning), chains.end_to_end(traces)

    def with_tree_period(self, period: int) -> "Sampler":
        """The same chains, with a tree in one transition out of this many."""
        return self._replace(kernel=dataclasses.replace(self.kernel, tree_period=period))


def warm_up(
    rng: np.random.Generator, sampler: Sampler, num_warmup: int, advance: Advance
) -> tuple[Sampler, int]:
    """The chains once they are tuned, and the gradients that this took."""
    num_gradients = 0
    period = 1
    for size, sets_mass in _windows(num_warmup):
        # Jumps serve to estimate the mass, but only trees can tune the step size.
        sampler = sampler.with_tree_period(period if sets_mass else 1)
        sampler, trace = sampler.run(rng, size, advance)
        num_gradients += chains.gradients(trace.info, sampler.kernel.jumps)
        if size >= LEAST_WINDOW:
            period = _tree_period(trace.info)
        if sets_mass:
            sampler = sampler._replace(tuning=_with_new_mass(sampler.tuning, trace.positions))
    return sampler.with_tree_period(period), num_gradients


def _windows(num_warmup: int) -> list[tuple[int, bool]]:
    """The length of each window, and whether it sets the mass matrix."""
    from blackjax.adaptation.window_adaptation import build_schedule  # slow to import

    # For each transition: whether it is in a middle window, and whether it is the last of one.
    is_middle, sets_mass = np.asarray(build_schedule(num_warmup), bool).reshape(-1, 2).T
    ends_phase = np.append(is_middle[1:] != is_middle[:-1], True)[:num_warmup]
    ends = np.flatnonzero(sets_mass | ends_phase)
    return [
        (int(end - last), bool(sets_mass[end])) for last, end in itertools.pairwise([-1, *ends])
    ]


def _with_new_mass(tuning: Tuning, draws: np.ndarray) -> Tuning:
    """Each chain's inverse mass becomes its variance, and its step size is tuned afresh."""
    num_draws = draws.shape[1]
    prior = SHRINKAGE_DRAWS * SHRINKAGE_TARGET * tuning.inverse_mass
    variance = (num_draws * draws.var(1) + prior) / (num_draws + SHRINKAGE_DRAWS)
    return Tuning.start(tuning.tuned_step_size, variance)


def _tree_period(info: Info) -> int:
    """How seldom to build a tree, given a window of warm-up.

    Where a flow fits well but for thin gaps between modes, trees are long and add little to what
    jumps do. They still get most of the gradients, since only they reach what the flow has missed.
    """
    if info.jump_acceptance_rate.mean(1).min() < GOOD_JUMPS:
        return 1
    mean_length = info.n_steps[info.tree_depth > 0].mean()
    return min(math.ceil(mean_length / TREE_BUDGET), MAX_TREE_PERIOD)
