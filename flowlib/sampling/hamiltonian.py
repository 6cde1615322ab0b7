"""NUTS, on a target itself or on its pullback through a flow."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib import checks, compute
from flowlib.flows import Flow
from flowlib.flows.base import normal_log_prob
from flowlib.progress import Advance, progress
from flowlib.sampling.problems import Problem, divergence_problem
from flowlib.sampling.result import Result, joined
from flowlib.targets.base import Density, Target, check_target, pullback

CHUNK = 100
MAX_CHAINS = 1024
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
    fresh draw of the base, with a Metropolis test. That crosses the seams that a flow leaves
    between modes, for one more gradient. `jumps=False` is the method as published.

        result = flowlib.neutra(key, target, flowlib.fit_variational(key, target).flow)
    """
    checks.instance("flow", flow, Flow, "Pass a Fit's .flow, or use flowlib.nuts.")
    return _sample(
        key, check_target(target), flow, bool(jumps), num_chains, num_samples, num_warmup,
        max_tree_depth, target_accept_prob, progress_bar,
    )  # fmt: skip


class _Chains(NamedTuple):
    """Where each chain is, and how it is tuned."""

    position: Any
    inverse_mass: Any
    log_step: Any
    averaging: Any  # dual averaging's mean log step, step count, mean error and anchor


@dataclasses.dataclass(frozen=True)
class _Nuts:
    density: Density
    chains: _Chains
    depth: int
    accept: float
    jumps: bool

    def run(
        self, key: Array, steps: int, adapt: bool, advance: Advance
    ) -> tuple["_Nuts", Any, Any]:
        """The sampler after some transitions, with their positions and statistics."""
        chains, parts = self.chains, []
        keys = checks.generator(key).integers(
            2**32, size=(len(chains.position), 2), dtype=np.uint32
        )
        for first in range(0, steps, CHUNK):
            size = min(CHUNK, steps - first)
            shared = self.depth, self.density, self.accept, self.jumps, adapt, first, size
            if compute.one_cpu():  # apart, no chain waits for another's longer tree
                each = [jax.tree.map(lambda a: a[i], (keys, chains)) for i in range(len(keys))]  # noqa: B023
                done = compute.parallel(lambda own: _one_chain(*shared, *own), each)  # noqa: B023
                chains, found = jax.tree.map(lambda *leaves: np.stack(leaves), *done)
            else:
                chains, found = compute.to_host(_all_chains(*shared, keys, chains))
            parts.append({name: value[:, :size] for name, value in found.items()})
            advance(size, "warming up" if adapt else "sampling")
        stats = jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=1), *parts)
        return dataclasses.replace(self, chains=chains), stats.pop("position"), stats

    def extend(self, result: Result, key: Array, num_samples: int, progress_bar: bool) -> Result:
        with progress(result.method, num_samples, progress_bar) as advance:
            sampler, x, stats = self.run(key, num_samples, False, advance)
        if result.flow is not None:
            x, log_det = compute.to_host(result.flow.forward_and_log_det(x))
            stats["lp"] = stats["lp"] - log_det
        spent = result.num_gradients + int(stats["n_steps"].sum())
        result = joined(result, x, stats, sampler=sampler, num_gradients=spent)
        findings = [*divergence_problem(result.stats["diverging"]), *_energy_problem(result.stats)]
        return dataclasses.replace(result, findings=tuple(findings))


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
    num_chains = checks.count("num_chains", num_chains, most=MAX_CHAINS)
    num_samples = checks.draws("num_samples", num_samples, num_chains * target.dim)
    num_warmup = checks.draws("num_warmup", num_warmup, num_chains * target.dim, least=0)
    depth = checks.count("max_tree_depth", depth, most=20)
    accept = checks.number("target_accept_prob", accept, below=1)
    method = "NUTS" if flow is None else "NeuTra"
    with jax.enable_x64(True):
        seen = target if flow is None else pullback(target, flow)
        start = _starting_points(rng, seen, num_chains, from_base=flow is not None)
        chains = _retuned(_Chains(start, np.ones_like(start), np.full(num_chains, -1.0), None))
        sampler, spent = _Nuts(jax.device_put(seen.density), chains, depth, accept, jumps), 0
        with progress(method, num_warmup, progress_bar) as advance:
            for steps, slow in _windows(num_warmup):
                sampler, x, stats = sampler.run(checks.new_key(rng), steps, True, advance)
                spent += int(stats["n_steps"].sum())
                if slow:  # Stan's estimate, shrunk a little so that it cannot be zero
                    variance = (steps * x.var(1) + 5e-3 * sampler.chains.inverse_mass) / (steps + 5)
                    chains = _retuned(sampler.chains._replace(inverse_mass=variance))
                    sampler = dataclasses.replace(sampler, chains=chains)
        chains = sampler.chains._replace(log_step=sampler.chains.averaging[0])
        sampler = dataclasses.replace(sampler, chains=chains)
        none: dict[str, Any] = {
            name: np.zeros((num_chains, 0), kind) for name, kind in _STATS.items()
        }
        empty = Result(
            method, target, flow, start[:, None][:, :0], none, spent, sampler, notes=(NO_SEARCH,)
        )
        return sampler.extend(empty, checks.new_key(rng), num_samples, progress_bar)


def _starting_points(
    rng: np.random.Generator, target: Target, n: int, *, from_base: bool
) -> np.ndarray:
    """Points of finite density: from the base if there is a flow, else as NumPyro picks them."""
    for scale in (1, 1, 0.1, 10, 100, 1e4):
        shape = (32 if scale == 1 and n <= 8 else compute.BLOCK, target.dim)
        tried = scale * (rng.standard_normal(shape) if from_base else rng.uniform(-2, 2, shape))
        usable = tried[np.isfinite(np.asarray(target.log_density(tried)))]
        if len(usable):
            return usable[np.arange(n) % len(usable)]
    raise ValueError(nowhere_finite(target))


def nowhere_finite(target: Target) -> str:
    """The message for a target with no usable point."""
    return f"The log density of {target.name} is not finite at any point tried. {target.diagnose()}"


def _windows(num_warmup: int) -> list[tuple[int, bool]]:
    """Stan's warm-up: the length of each window, and whether it re-estimates the mass."""
    from blackjax.adaptation.window_adaptation import build_schedule

    schedule = np.asarray(build_schedule(num_warmup)).reshape(-1, 2)
    ends = np.flatnonzero(
        schedule[:, 1] | np.append(np.diff(schedule[:, 0]) != 0, True)[:num_warmup]
    )
    return [(int(b - a), bool(schedule[b, 1])) for a, b in itertools.pairwise([-1, *ends])]


def _retuned(chains: _Chains) -> _Chains:
    step = chains.log_step
    return chains._replace(averaging=(step, np.ones_like(step), 0 * step, step + np.log(10)))


def _energy_problem(stats: dict[str, np.ndarray]) -> list[Problem]:
    energy = stats["energy"]
    if energy.shape[1] < 100:
        return []
    fraction = (np.diff(energy) ** 2).mean(1) / np.maximum(energy.var(1), 1e-300)
    if fraction.min() >= 0.2:
        return []
    return [
        Problem(
            "low_bfmi",
            f"A chain crosses energy levels slowly (E-BFMI {fraction.min():.2f}), as in a funnel, "
            "so it may miss a tail. Reparameterise the model, or use flowlib.infer.",
        )
    ]


_STATS = {
    "lp": float,
    "energy": float,
    "acceptance_rate": float,
    "step_size": float,
    "n_steps": int,
    "tree_depth": int,
    "diverging": bool,
}


def _transitions(
    depth: int,
    density: Density,
    accept: Array,
    jumps: Array,
    adapt: Array,
    first: Array,
    size: Array,
    words: Array,
    chain: _Chains,
) -> tuple[_Chains, dict[str, Array]]:
    """Up to a chunk of transitions of one chain. Warm-up and sampling share this program."""
    import blackjax
    from blackjax.adaptation import step_size
    from blackjax.mcmc.hmc import HMCState

    kernel = blackjax.nuts.build_kernel()
    _, average, _ = step_size.dual_averaging_adaptation(accept)  # type: ignore[arg-type]

    def jump(old: Any, index: Array, first_key: Array, second_key: Array) -> Any:
        # A chunk's first "jump" is to where the chain is, so the density is compiled once less.
        fresh = jax.random.normal(first_key, old.position.shape)
        new = blackjax.nuts.init(jnp.where(index == 0, old.position, fresh), density)
        gain = (
            new.logdensity - normal_log_prob(fresh) - old.logdensity + normal_log_prob(old.position)
        )
        usable = jnp.isfinite(gain + new.logdensity_grad.sum())
        taken = (index == 0) | (usable & (jnp.log(jax.random.uniform(second_key)) < gain))
        return jax.tree.map(functools.partial(jnp.where, taken), new, old)

    def step(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, tuning, record = carry
        key = jax.random.fold_in(jax.random.wrap_key_data(words), first + index)
        key, *others = jax.random.split(key, 3)
        state = jax.lax.cond(
            jumps | (index == 0), jump, lambda state, *_: state, state, index, *others
        )
        length = jnp.exp(tuning[0])
        state, info = kernel(key, state, density, length, chain.inverse_mass, depth)
        tuned = average(tuning, info.acceptance_rate)
        tuning = jax.tree.map(functools.partial(jnp.where, adapt), tuned, tuning)
        found = {
            "position": state.position,
            "lp": state.logdensity,
            "energy": info.energy,
            "acceptance_rate": info.acceptance_rate,
            "step_size": length,
            "n_steps": info.num_integration_steps + jumps,
            "tree_depth": info.num_trajectory_expansions,
            "diverging": info.is_divergent,
        }
        return state, tuning, jax.tree.map(lambda a, v: a.at[index].set(v), record, found)

    record = {name: jnp.zeros(CHUNK, kind) for name, kind in _STATS.items()}
    record["position"] = jnp.zeros((CHUNK, len(chain.position)))
    tuning = step_size.DualAveragingAdaptationState(chain.log_step, *chain.averaging)
    start = HMCState(chain.position, jnp.zeros(()), jnp.zeros_like(chain.position)), tuning, record
    state, tuning, record = jax.lax.fori_loop(0, size, step, start)
    return _Chains(state.position, chain.inverse_mass, tuning[0], tuple(tuning[1:])), record


def _side_by_side(depth: int, *args: Any) -> Any:
    run = functools.partial(_transitions, depth, *args[:-2])
    return compute.gather(jax.vmap(run)(*compute.spread(args[-2:])))


_one_chain = compute.compiled(_transitions, static=("depth",))
_all_chains = compute.compiled(_side_by_side, static=("depth",))
