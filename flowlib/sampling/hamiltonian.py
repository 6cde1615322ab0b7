"""NUTS, on a target itself or on its pullback through a flow."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from flowlib.flows import Flow
from flowlib.models import mistakes
from flowlib.results.problems import Problem
from flowlib.results.result import PlainData, Result, check_sizes
from flowlib.runtime import checks, compute, jaxprs
from flowlib.runtime.progress import Advance, progress
from flowlib.sampling import chains, coverage, findings
from flowlib.sampling.chains import Trace
from flowlib.sampling.kernel import Info, Kernel, Moves, Tuning
from flowlib.targets.base import Target, check_start, check_target, pullback

GOOD_JUMPS = 0.75  # a rate of acceptance at which jumps alone give nearly independent draws
TREE_BUDGET = 8  # with such jumps, the gradients that trees may take for each draw
MAX_TREE_PERIOD = 16
RECENT = 50  # transitions by which jumps and trees are judged
BLOCK = 250  # transitions between two updates of the progress bar
MAX_WARMUP = 1_000_000
FIRST_STEP = 0.4
START_SCALES = (1, 0.1, 10, 100, 1e4)  # tried in turn until some point has a finite density
NO_SEARCH = (
    "This sampler did not search for modes: it can miss one and still show R-hat 1.00. "
    "flowlib.infer does search."
)


def nuts(
    key: Array,
    target: Target,
    *,
    num_chains: int = 4,
    num_samples: int = 1000,
    num_warmup: int = 1000,
    max_tree_depth: int = 10,
    target_accept_prob: float = 0.8,
    progress_bar: bool = True,
) -> Result:
    """The No-U-Turn sampler with no flow: the baseline (Hoffman and Gelman 2014, arXiv:1111.4246).

    It is BlackJAX's kernel, with Stan's warm-up.

        result = flowlib.nuts(key, targets.crescent())
    """
    return _sample(
        key, check_target(target), None, False, num_chains, num_samples, num_warmup,
        max_tree_depth, target_accept_prob, progress_bar,
    )  # fmt: skip


def neutra(
    key: Array,
    target: Target,
    flow: Flow,
    *,
    num_chains: int = 4,
    num_samples: int = 1000,
    num_warmup: int = 300,
    jumps: bool = True,
    max_tree_depth: int = 10,
    target_accept_prob: float = 0.8,
    progress_bar: bool = True,
) -> Result:
    """NUTS on the pullback, with the draws pushed through the flow.

    The draws follow the target through any flow; a better flow only makes them cheaper
    (Hoffman et al. 2019, arXiv:1903.03704). With `jumps`, each transition starts by proposing a
    fresh draw of the base, with a Metropolis test (Gabrié, Rotskoff and Vanden-Eijnden 2022,
    arXiv:2105.12603). That crosses the seams that a flow leaves between modes. Where most jumps
    are accepted and trees are long, only some transitions build one. `jumps=False` is NeuTra as
    published.

        result = flowlib.neutra(key, target, flowlib.fit_variational(key, target).flow)
    """
    checks.instance("flow", flow, Flow, "Pass a Fit's .flow, or use flowlib.nuts.")
    return _sample(
        key, check_target(target), flow, bool(jumps), num_chains, num_samples, num_warmup,
        max_tree_depth, target_accept_prob, progress_bar,
    )  # fmt: skip


def extend(
    rng: np.random.Generator, result: Result, num_samples: int, progress_bar: bool
) -> Result:
    """A result of `nuts` or `neutra` with more draws."""
    target, flow, kept = result.require_target("extend"), result.flow, result.chains
    sampler = HamiltonianChains(
        kept["positions"],
        chains.start_tuning(kept["step_size"], kept["inverse_mass"]),
        Moves(**kept["moves"]),
        kept["max_tree_depth"],
        _cost(target, flow),
    )
    with progress(result.method, num_samples, progress_bar) as advance:
        moved, trace = sampler.run(rng, target, flow, num_samples, advance)
    x, stats = trace.y, chains.statistics(sampler.moves, trace.info)
    if flow is not None:
        x, log_det = compute.to_host(flow.forward_and_log_det(x))
        stats["lp"] = stats["lp"] - log_det
    proposed = kept["proposal_log_weights"]
    if sampler.moves.jumps:
        proposed = np.append(proposed, trace.info.proposed)
    result = result.lengthened(
        x,
        stats,
        chains=kept | {"positions": moved.z, "proposal_log_weights": proposed},
        num_gradients=result.num_gradients + chains.gradients(sampler.moves, trace.info),
    )
    found: list[Problem] = findings.divergences(result.stats, proposed)
    found += findings.slow_energy(result.stats)
    found += [] if flow is None else coverage.cut_off(target, flow)
    return dataclasses.replace(result, findings=tuple(found))


@dataclasses.dataclass(frozen=True)
class HamiltonianChains:
    """Where the chains of `nuts` or `neutra` are, and how they are tuned."""

    z: np.ndarray
    tuning: Tuning
    moves: Moves
    depth: int
    cost: float

    def to_plain(self) -> PlainData:
        """What a result keeps of chains that have just been tuned."""
        return {
            "positions": self.z,
            "step_size": chains.tuned_steps(self.tuning),
            "inverse_mass": self.tuning.inverse_mass,
            "max_tree_depth": self.depth,
            "moves": self.moves.to_plain(),
            "proposal_log_weights": np.zeros(0),
        }

    def run(
        self, rng: np.random.Generator, target: Target, flow: Flow | None, n: int, advance: Advance
    ) -> tuple["HamiltonianChains", Trace]:
        """The chains after n more transitions, and those transitions."""
        kernel, z, tuning, traces = (
            Kernel(target.density, self.moves, flow),
            self.z,
            self.tuning,
            [],
        )
        for done in range(0, n, BLOCK):
            steps = min(BLOCK, n - done)
            tuning, trace = chains.advance(
                rng, kernel, tuning, z, steps, depth=self.depth, cost=self.cost
            )
            z = trace.y[:, -1]
            traces.append(trace)
            advance(steps, "warming up" if self.moves.adapt else "sampling")
        return dataclasses.replace(self, z=z, tuning=tuning), chains.end_to_end(traces)

    def moving(self, **changes: Any) -> "HamiltonianChains":
        return dataclasses.replace(self, moves=dataclasses.replace(self.moves, **changes))


def _sample(
    key: Array,
    target: Target,
    flow: Flow | None,
    jumps: bool,
    num_chains: int,
    num_samples: int,
    num_warmup: int,
    depth: int,
    accept: float,
    progress_bar: bool,
) -> Result:
    rng = checks.generator(key)
    num_chains, num_samples = check_sizes(target, num_chains, num_samples)
    most = min(MAX_WARMUP, checks.MAX_VALUES // (num_chains * target.dim))
    num_warmup = checks.count("num_warmup", num_warmup, least=0, most=most)
    depth = checks.count("max_tree_depth", depth, most=20)
    accept = checks.number("target_accept_prob", accept, below=1)
    method = "NUTS" if flow is None else "NeuTra"
    with jax.enable_x64(True), mistakes.naming_sites(target.posterior):
        cost = _cost(target, flow)
        z = _starting_points(rng, target, flow, num_chains)
        sampler = HamiltonianChains(
            z,
            chains.start_tuning(FIRST_STEP, np.ones_like(z)),
            Moves(jumps=int(jumps), target_accept=accept, adapt=True),
            depth,
            cost,
        )
        with progress(method, num_warmup, progress_bar) as advance:
            sampler, spent = _warm_up(rng, sampler, target, flow, num_warmup, advance)
        empty = Result.empty(rng, method, target, flow, num_chains, spent, (NO_SEARCH,))
        empty = dataclasses.replace(empty, chains=sampler.to_plain())
        return extend(checks.generator(checks.new_key(rng)), empty, num_samples, progress_bar)


def _cost(target: Target, flow: Flow | None) -> float:
    """About how many multiplications the density takes, as the chains see it."""
    seen = target if flow is None else pullback(target, flow)
    return jaxprs.cost(seen.density, target.dim)


def _warm_up(
    rng: np.random.Generator,
    sampler: HamiltonianChains,
    target: Target,
    flow: Flow | None,
    steps: int,
    advance: Advance,
) -> tuple[HamiltonianChains, int]:
    """The sampler once it is tuned, and the gradients that this took."""
    spent, period = 0, 1
    for size, sets_mass in _windows(steps):
        # Jumps serve to estimate the mass, but only trees can tune the step size.
        sampler = sampler.moving(tree_period=period if sets_mass else 1)
        sampler, trace = sampler.run(rng, target, flow, size, advance)
        spent += chains.gradients(sampler.moves, trace.info)
        period = _tree_period(trace.info) if size >= RECENT else period
        if sets_mass:  # Stan's estimate, shrunk a little so that it cannot be zero
            variance = (size * trace.y.var(1) + 5e-3 * sampler.tuning.inverse_mass) / (size + 5)
            tuning = chains.start_tuning(chains.tuned_steps(sampler.tuning), variance)
            sampler = dataclasses.replace(sampler, tuning=tuning)
    return sampler.moving(tree_period=period), spent


def _starting_points(
    rng: np.random.Generator, target: Target, flow: Flow | None, n: int
) -> np.ndarray:
    """Points of finite density: from the base if there is a flow, else as NumPyro picks them."""
    shape = max(n, min(coverage.PROBES, 2**16 // target.dim)), target.dim
    for scale in START_SCALES:
        if flow is None:
            z = x = scale * rng.uniform(-2, 2, (max(n, 32), target.dim))
        else:
            z = scale * rng.standard_normal(shape)
            x, log_det = compute.to_host(flow.forward_and_log_det(z))
            coverage.refuse_folds(log_det if scale == 1 else np.zeros(1))
            z, x = z[: max(n, 32)], np.nan_to_num(x[: max(n, 32)])
        totals = np.asarray(target.log_density(x))
        if (finite := np.flatnonzero(np.isfinite(totals))).size:
            break
    check_start(target, x, totals)
    return z[np.resize(finite, n)]


def _windows(num_warmup: int) -> list[tuple[int, bool]]:
    """Stan's warm-up: the length of each window, and whether it re-estimates the mass."""
    from blackjax.adaptation.window_adaptation import build_schedule

    schedule = np.asarray(build_schedule(num_warmup), int).reshape(-1, 2)
    ends = np.flatnonzero(
        schedule[:, 1] | np.append(np.diff(schedule[:, 0]) != 0, True)[:num_warmup]
    )
    return [(int(b - a), bool(schedule[b, 1])) for a, b in itertools.pairwise([-1, *ends])]


def _tree_period(info: Info) -> int:
    """How seldom to build a tree, given a window of warm-up.

    Where a flow fits well but leaves thin seams, trees are long and add little to what jumps
    do. They keep most of the gradients, since only they can reach what the flow has missed.
    """
    if info.jump_acceptance_rate.mean(1).min() < GOOD_JUMPS:
        return 1
    lengths = info.n_steps[info.tree_depth > 0]
    return min(math.ceil(lengths.mean() / TREE_BUDGET), MAX_TREE_PERIOD)
