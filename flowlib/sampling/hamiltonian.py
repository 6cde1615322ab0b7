"""NUTS, on a target itself or on its pullback through a flow."""

import contextlib
import dataclasses

import jax
import numpy as np
from jax import Array

from flowlib.flows import Flow
from flowlib.results.result import PlainData, Result, check_sizes
from flowlib.runtime import checks, operations
from flowlib.runtime.progress import progress
from flowlib.sampling import chains, coverage, findings
from flowlib.sampling.kernel import Kernel
from flowlib.sampling.tuning import Tuning
from flowlib.sampling.warmup import Sampler, warm_up
from flowlib.targets.base import Target, check_start, check_target, pullback

MAX_WARMUP = 1_000_000
MAX_TREE_DEPTH = 20
FIRST_STEP_SIZE = 0.4
START_SCALES = (1, 0.1, 10, 100, 1e4)  # tried in turn until some point has a finite density
LEAST_TRIED = 32  # starting points at each scale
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

    Args:
        key: A JAX key.
        target: What to sample.
        num_chains: How many chains to run.
        num_samples: The draws to keep from each.
        num_warmup: The transitions before those, which tune the step size and the mass matrix.
        max_tree_depth: A trajectory has at most 2 to this power leapfrog steps.
        target_accept_prob: What the step size is tuned to. Nearer 1, steps are shorter and fewer
            trajectories diverge.
        progress_bar: Whether to show progress.
    """
    kernel = _kernel(target, None, False, max_tree_depth, target_accept_prob)
    return _sample(key, target, kernel, num_chains, num_samples, num_warmup, progress_bar)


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
    (Hoffman et al. 2019, arXiv:1903.03704).

        result = flowlib.neutra(key, target, flowlib.fit_variational(key, target).flow)

    Args:
        key: A JAX key.
        target: What to sample.
        flow: A flow of the same dimension, such as one that was fitted to the target.
        num_chains: How many chains to run.
        num_samples: The draws to keep from each.
        num_warmup: The transitions before those, which tune the step size and the mass matrix.
        jumps: Whether each transition first proposes a fresh draw of the flow, with a Metropolis
            test. That crosses between modes. Where most such jumps are accepted and trajectories
            are long, only some transitions also run NUTS. False gives NeuTra as published.
        max_tree_depth: A trajectory has at most 2 to this power leapfrog steps.
        target_accept_prob: What the step size is tuned to. Nearer 1, steps are shorter and fewer
            trajectories diverge.
        progress_bar: Whether to show progress.
    """
    checks.instance("flow", flow, Flow, "Pass a Fit's .flow, or use flowlib.nuts.")
    kernel = _kernel(target, flow, bool(jumps), max_tree_depth, target_accept_prob)
    return _sample(key, target, kernel, num_chains, num_samples, num_warmup, progress_bar)


def extend(
    rng: np.random.Generator, result: Result, num_samples: int, progress_bar: bool
) -> Result:
    """A result of `nuts` or `neutra` with more draws."""
    target = result.require_target("extend")
    flow = result.flow
    sampler = _from_plain(result.chains, target, flow)
    jumps = sampler.kernel.jumps
    with progress(result.method, num_samples, progress_bar) as advance:
        sampler, trace = sampler.run(rng, num_samples, advance)

    x = trace.positions
    stats = chains.statistics(trace.info, jumps=jumps)
    if flow is not None:  # from the base space to the target's
        x, log_det = jax.device_get(flow.forward_and_log_det(x))
        stats["lp"] = stats["lp"] - log_det
    proposed = result.chains["proposal_log_weights"]
    if jumps:
        proposed = np.append(proposed, trace.info.proposed)
    result = result.with_more_draws(
        x,
        stats,
        chains=result.chains | {"positions": sampler.positions, "proposal_log_weights": proposed},
        num_gradients=result.num_gradients + chains.gradients(trace.info, jumps),
    )

    problems = findings.divergences(result.stats, proposed) + findings.low_bfmi(result.stats)
    if flow is not None:
        problems += coverage.mass_beyond_bounds(target, flow)
    return dataclasses.replace(result, findings=tuple(problems))


def _kernel(
    target: Target, flow: Flow | None, jumps: bool, max_tree_depth: int, target_accept_prob: float
) -> Kernel:
    """The kernel with which warm-up begins."""
    return Kernel(
        check_target(target).density,
        flow,
        max_tree_depth=checks.count("max_tree_depth", max_tree_depth, most=MAX_TREE_DEPTH),
        jumps=jumps,
        target_accept=checks.number("target_accept_prob", target_accept_prob, below=1),
        is_adapting=True,
    )


def _sample(
    key: Array,
    target: Target,
    kernel: Kernel,
    num_chains: int,
    num_samples: int,
    num_warmup: int,
    progress_bar: bool,
) -> Result:
    """Warm the chains up, and then extend a result that has no draws yet."""
    checks.nan_is_allowed()
    rng = checks.generator(key)
    flow = kernel.flow
    num_chains, num_samples = check_sizes(target, num_chains, num_samples)
    most_warmup = min(MAX_WARMUP, checks.MAX_VALUES // (num_chains * target.dim))
    num_warmup = checks.count("num_warmup", num_warmup, least=0, most=most_warmup)
    method = "NUTS" if flow is None else "NeuTra"
    model = target.posterior
    naming_sites = contextlib.nullcontext() if model is None else model.naming_sites()

    with jax.enable_x64(True), naming_sites:
        cost = _cost(target, flow)
        positions = _starting_points(rng, target, flow, num_chains)
        tuning = Tuning.start(FIRST_STEP_SIZE, np.ones_like(positions))
        with progress(method, num_warmup, progress_bar) as advance:
            sampler = Sampler(kernel, positions, tuning, cost)
            sampler, num_gradients = warm_up(rng, sampler, num_warmup, advance)
        empty = Result.empty(rng, method, target, flow, num_chains, num_gradients, (NO_SEARCH,))
        empty = dataclasses.replace(empty, chains=_to_plain(sampler))
        return extend(checks.generator(checks.new_key(rng)), empty, num_samples, progress_bar)


def _to_plain(sampler: Sampler) -> PlainData:
    """What a result keeps of chains that have just been tuned. It is part of the file format."""
    kernel = sampler.kernel
    return {
        "positions": sampler.positions,
        "step_size": sampler.tuning.tuned_step_size,
        "inverse_mass": sampler.tuning.inverse_mass,
        "max_tree_depth": kernel.max_tree_depth,
        "moves": {"jumps": int(kernel.jumps), "tree_period": kernel.tree_period},
        "proposal_log_weights": np.zeros(0),
    }


def _from_plain(kept: PlainData, target: Target, flow: Flow | None) -> Sampler:
    kernel = Kernel(
        target.density,
        flow,
        max_tree_depth=int(kept["max_tree_depth"]),
        jumps=bool(kept["moves"]["jumps"]),
        tree_period=int(kept["moves"]["tree_period"]),
    )
    tuning = Tuning.start(kept["step_size"], kept["inverse_mass"])
    return Sampler(kernel, kept["positions"], tuning, _cost(target, flow))


def _cost(target: Target, flow: Flow | None) -> float:
    """About how many multiplications the density takes, as the chains see it."""
    seen = target if flow is None else pullback(target, flow)
    return operations.cost(seen.density, target.dim)


def _starting_points(
    rng: np.random.Generator, target: Target, flow: Flow | None, num_chains: int
) -> np.ndarray:
    """Points of finite density: from the base if there is a flow, else as NumPyro picks them."""
    num_tried = max(num_chains, LEAST_TRIED)
    for scale in START_SCALES:
        if flow is None:
            z = x = scale * rng.uniform(-2, 2, (num_tried, target.dim))
        else:
            # Many more points go through the flow, to see that it is one to one.
            num_probes = max(num_chains, min(coverage.PROBES, 2**16 // target.dim))
            z = scale * rng.standard_normal((num_probes, target.dim))
            x, log_det = jax.device_get(flow.forward_and_log_det(z))
            if scale == 1:
                coverage.check_bijective(log_det)
            z, x = z[:num_tried], np.nan_to_num(x[:num_tried])
        log_densities = np.asarray(target.log_density(x))
        if np.isfinite(log_densities).any():
            break
    check_start(target, x, log_densities)
    usable = np.flatnonzero(np.isfinite(log_densities))
    return z[np.resize(usable, num_chains)]
