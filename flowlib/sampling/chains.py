"""Running the kernel: a few long chains or a crowd of short ones, in compiled chunks."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.runtime import checks, compute
from flowlib.sampling import splitmix
from flowlib.sampling.kernel import Info, Kernel, Moves, Transitions, Tuning

MAX_ROWS = 1024  # transitions in one call
NUMBERS_PER_CALL = 2**17  # in the positions that a call records
# Multiplications in one call if every tree is as long as it may be: about a second. Between calls
# Ctrl-C is seen. The clock has no say, so that results repeat.
WORK_PER_CALL = 3e9
DENSITIES_PER_GRADIENT = 3  # how a density with no gradient is counted
DTYPES = Info._make([*[float] * 7, int, int, bool])


class Trace(NamedTuple):
    """Transitions, with each array shaped (chain, step, ...)."""

    y: np.ndarray
    info: Info


def start_tuning(step_size: Any, inverse_mass: np.ndarray) -> Tuning:
    """Tuning for lanes whose step sizes begin a new search, with one row of masses for each."""
    log_step = np.log(step_size) + np.zeros(len(inverse_mass))
    ones, zeros = np.ones_like(log_step), np.zeros_like(log_step)
    return Tuning(inverse_mass, log_step, log_step, ones, zeros, log_step + np.log(2))


def tuned_steps(tuning: Tuning) -> np.ndarray:
    """The step size that each lane has settled on."""
    return np.exp(tuning.mean_log_step)


def advance(
    rng: np.random.Generator,
    kernel: Kernel,
    tuning: Tuning,
    y: np.ndarray,
    steps: int,
    *,
    depth: int,
    cost: float,
) -> tuple[Tuning, Trace]:
    """`steps` transitions from each row of y. `cost` is the arithmetic of one gradient.

    The rows are shared among as many lanes as `tuning` has. A lane's chains take turns and tune one
    step size together. Lanes run side by side, on cores or on devices.
    """
    lanes, (count, dim) = len(tuning.log_step), y.shape
    per_lane = math.ceil(count / lanes)
    y = np.resize(y, (lanes, per_lane, dim))
    seeds = checks.seeds(rng, lanes * per_lane).reshape(lanes, per_lane, 2)
    kernel = jax.device_put(kernel._replace(moves=_typed(kernel.moves)))
    plan = _plan(kernel.moves, per_lane, steps, dim, depth, cost)

    def run_lanes(own: tuple[Tuning, np.ndarray, np.ndarray]) -> tuple[Tuning, np.ndarray]:
        return _run(kernel, depth, plan, steps, *own)

    if compute.one_cpu():  # apart, no lane waits for another's longer tree
        each = [jax.tree.map(lambda a, i=i: a[i : i + 1], (tuning, seeds, y)) for i in range(lanes)]
        found = compute.parallel(run_lanes, each)
        tuning, record = jax.tree.map(lambda *leaves: np.concatenate(leaves), *found)
    else:
        tuning, record = run_lanes((tuning, seeds, y))
    record = record.reshape(lanes * per_lane, steps, -1)[:count]
    columns = np.moveaxis(record[..., dim:], -1, 0)
    info = Info(*(column.astype(kind) for column, kind in zip(columns, DTYPES, strict=True)))
    return tuning, Trace(record[..., :dim], info)


def gradients(moves: Moves, info: Info) -> int:
    """What these transitions cost."""
    densities = info.n_steps.size * (moves.jumps + moves.swaps)
    return int(info.n_steps.sum()) + math.ceil(densities / DENSITIES_PER_GRADIENT)


def statistics(moves: Moves, info: Info) -> dict[str, np.ndarray]:
    """What a result keeps of its transitions."""
    stats = info._asdict()
    del stats["proposed"]
    if not moves.jumps:
        del stats["jump_acceptance_rate"], stats["log_weight"]
    rate = np.where(info.tree_depth > 0, info.acceptance_rate, info.jump_acceptance_rate)
    return stats | {"acceptance_rate": rate, "trees": 1 * (info.tree_depth > 0)}


def end_to_end(traces: list[Trace]) -> Trace:
    """Traces of the same chains, one after another."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=1), *traces)


class _Plan(NamedTuple):
    rows: int  # the length of the compiled buffers
    chains: int  # in one call
    steps: int  # of each of them


def _plan(moves: Moves, chains: int, steps: int, dim: int, depth: int, cost: float) -> _Plan:
    rows = max(1, min(MAX_ROWS, NUMBERS_PER_CALL // dim))
    longest = min(2**depth, int(moves.max_leapfrogs)) / int(moves.tree_period)
    affordable = WORK_PER_CALL / (cost * (longest + int(moves.jumps + moves.swaps)))
    most = int(np.clip(affordable, 1, rows))
    return _Plan(rows, min(chains, max(1, most // max(steps, 1))), max(1, min(steps, most)))


def _run(
    kernel: Kernel, depth: int, plan: _Plan, steps: int, tuning: Tuning, seeds: Any, y: np.ndarray
) -> tuple[Tuning, np.ndarray]:
    """Every transition of some lanes, shaped (lane, chain, step, position and info)."""
    lanes, chains, dim = y.shape
    record = np.empty((lanes, chains, steps, dim + len(Info._fields)))
    for first_chain in range(0, chains, plan.chains):
        own = slice(first_chain, first_chain + plan.chains)
        count, position = len(range(chains)[own]), y[:, own]
        for first in range(0, steps, plan.steps):
            size = min(plan.steps, steps - first)
            padding = [(0, 0), (0, plan.rows - count), (0, 0)]
            each = tuning, np.pad(seeds[:, own], padding), np.pad(position, padding)
            extent = np.array([count, first, size], np.int32)
            tuning, rows = compute.to_host(_chunks(depth, (kernel, extent), each))
            found = rows[:, : count * size].reshape(lanes, count, size, -1)
            record[:, own, first : first + size], position = found, found[:, :, -1, :dim]
    return tuning, record


def _chunk(depth: int, shared: tuple[Kernel, Array], lane: Any) -> tuple[Tuning, Array]:
    """Transitions `first` to `first + size` of each of the first `count` chains of a lane."""
    (kernel, (count, first, size)), (tuning, seeds, starts) = shared, lane
    transitions = Transitions(kernel, depth, starts.shape[1])

    def run_chain(chain: Array, carry: tuple[Tuning, Array]) -> tuple[Tuning, Array]:
        def step(index: Array, carry: tuple[Any, Tuning, Array]) -> tuple[Any, Tuning, Array]:
            state, tuning, record = carry
            key = jax.random.fold_in(splitmix.key(seeds[chain]), first + index)
            state, tuning, info = transitions.step(key, first + index, state, tuning)
            row = jnp.concatenate([state.y, jnp.array(info, float)])
            return state, tuning, record.at[chain * size + index].set(row)

        return jax.lax.fori_loop(0, size, step, (transitions.entering(starts[chain]), *carry))[1:]

    record = jnp.zeros((len(starts), starts.shape[1] + len(Info._fields)))
    return jax.lax.fori_loop(0, count, run_chain, (tuning, record))


def _lanes(depth: int, shared: Any, each: Any) -> Any:
    def run(shared: Any, lane: Any) -> Any:
        return _chunk(depth, shared, lane)

    if compute.one_cpu():  # there is one lane, and under `vmap` both sides of a branch would run
        return jax.tree.map(lambda a: a[None], run(shared, jax.tree.map(lambda a: a[0], each)))
    return compute.gather(compute.side_by_side(run, shared, each))


def _typed(moves: Moves) -> Moves:
    """With one type for each field, however it was written, so that all share a compilation."""
    fields = dataclasses.fields(Moves)
    return Moves(*(np.asarray(getattr(moves, f.name), type(f.default)) for f in fields))


_chunks = compute.compiled(_lanes, static=1)
