"""Running a Markov kernel on many chains, in compiled chunks.

Chains are run in *groups*. The chains of a group go one after another and tune one step size
together, and the groups go side by side, on cores or on devices. `nuts` and `neutra` give each
chain a group of its own. `infer` shares thousands of short chains among a few groups.
"""

import math
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from flowlib.runtime import batching, checks, devices, threads
from flowlib.runtime.arrays import AnyArray
from flowlib.runtime.compiling import compiled
from flowlib.sampling import splitmix
from flowlib.sampling.kernel import Info
from flowlib.sampling.tuning import Tuning

MAX_ROWS = 1024  # transitions in one chunk
NUMBERS_PER_CHUNK = 2**17  # in the positions that a chunk records
# Multiplications in one chunk if every tree is as long as it may be: about a second. Between chunks
# Ctrl-C is seen. The clock has no say, so that results repeat.
WORK_PER_CHUNK = 3e9
DENSITIES_PER_GRADIENT = 3  # how a density with no gradient is counted
NOT_FLOATS = {"n_steps": int, "tree_depth": int, "diverging": bool}  # among the fields of `Info`


class HasPosition(Protocol):
    @property
    def position(self) -> Array: ...


State = TypeVar("State", bound=HasPosition)


class Transitions(Protocol[State]):
    """The moves of one chain, as `kernel.Transitions` has them."""

    def start(self, position: Array, /) -> State: ...

    def step(
        self, key: Array, index: Array, state: State, tuning: Tuning, /
    ) -> tuple[State, Tuning, Info]: ...


class MarkovKernel(Protocol):
    """A pytree of arrays from which the moves are made, such as `kernel.Kernel`."""

    def transitions(self, dim: int) -> Transitions: ...


class Trace(NamedTuple):
    """Transitions, with each array shaped (chain, step, ...)."""

    positions: np.ndarray
    info: Info


class Groups(NamedTuple):
    """Some groups of chains. Each array has the group as its first axis."""

    tuning: Tuning
    seeds: AnyArray
    """Two words for each chain, from which the key of each of its transitions is made."""
    positions: AnyArray


class Chunk(NamedTuple):
    """What one compiled call does in each group. These are data, so any sizes compile once."""

    num_chains: np.int32
    first_step: np.int32
    num_steps: np.int32


def advance(
    rng: np.random.Generator,
    kernel: MarkovKernel,
    tuning: Tuning,
    positions: np.ndarray,
    num_steps: int,
    *,
    work: float,
) -> tuple[Tuning, Trace]:
    """Make some transitions of every chain. Returns the new tuning, and the transitions.

    Args:
        rng: The source of the chains' seeds.
        kernel: The moves.
        tuning: With a row for each group. The chains are shared equally among the groups.
        positions: Where the chains are, shaped (chain, dim).
        num_steps: How many transitions each makes.
        work: About the most multiplications that one transition can take.
    """
    num_groups = len(tuning.log_step_size)
    num_chains, dim = positions.shape
    per_group = math.ceil(num_chains / num_groups)
    groups = Groups(
        tuning,
        checks.seeds(rng, num_groups * per_group).reshape(num_groups, per_group, 2),
        np.resize(positions, (num_groups, per_group, dim)),  # any spare places repeat some chains
    )
    kernel = jax.device_put(kernel)

    def run(groups: Groups) -> tuple[Tuning, np.ndarray]:
        return _in_chunks(kernel, groups, num_steps, work)

    if devices.is_one_cpu():  # in threads, so that no group waits for another's longer tree
        singles = [_rows_of(groups, slice(k, k + 1)) for k in range(num_groups)]
        results = threads.parallel(run, singles)
        tuning, record = jax.tree.map(lambda *arrays: np.concatenate(arrays), *results)
    else:
        tuning, record = run(groups)

    record = record.reshape(num_groups * per_group, num_steps, -1)[:num_chains]
    columns = {
        name: record[..., dim + k].astype(NOT_FLOATS.get(name, float))
        for k, name in enumerate(Info._fields)
    }
    return tuning, Trace(record[..., :dim], Info(**columns))


def gradients(info: Info, num_proposals: int) -> int:
    """What these transitions cost, if each also evaluated the density at this many proposals."""
    densities = info.n_steps.size * num_proposals
    return int(info.n_steps.sum()) + math.ceil(densities / DENSITIES_PER_GRADIENT)


def statistics(info: Info, *, jumps: bool) -> dict[str, np.ndarray]:
    """What a result keeps of its transitions."""
    stats = info._asdict()
    del stats["proposed"]
    if not jumps:
        del stats["jump_acceptance_rate"], stats["log_weight"]
    has_tree = info.tree_depth > 0
    stats["acceptance_rate"] = np.where(has_tree, info.acceptance_rate, info.jump_acceptance_rate)
    stats["trees"] = has_tree.astype(int)
    return stats


def end_to_end(traces: list[Trace]) -> Trace:
    """Traces of the same chains, one after another."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=1), *traces)


def _in_chunks(
    kernel: MarkovKernel, groups: Groups, num_steps: int, work: float
) -> tuple[Tuning, np.ndarray]:
    """Every transition of some groups, shaped (group, chain, step, position and then info)."""
    num_groups, num_chains, dim = groups.positions.shape
    num_rows = max(1, min(MAX_ROWS, NUMBERS_PER_CHUNK // dim))  # of the compiled buffers
    affordable = int(np.clip(WORK_PER_CHUNK / work, 1, num_rows))
    steps_at_once = max(1, min(num_steps, affordable))
    chains_at_once = affordable // steps_at_once

    tuning = groups.tuning
    record = np.empty((num_groups, num_chains, num_steps, dim + len(Info._fields)))
    for first_chain in range(0, num_chains, chains_at_once):
        chains = slice(first_chain, first_chain + chains_at_once)
        positions = groups.positions[:, chains]
        count = positions.shape[1]
        padding = [(0, 0), (0, num_rows - count), (0, 0)]
        seeds = np.pad(groups.seeds[:, chains], padding)

        for first_step in range(0, num_steps, steps_at_once):
            size = min(steps_at_once, num_steps - first_step)
            chunk = Chunk(np.int32(count), np.int32(first_step), np.int32(size))
            padded = Groups(tuning, seeds, np.pad(positions, padding))
            tuning, rows = jax.device_get(_compiled_chunk(kernel, chunk, padded))

            found = rows[:, : count * size].reshape(num_groups, count, size, -1)
            record[:, chains, first_step : first_step + size] = found
            positions = found[:, :, -1, :dim]
    return tuning, record


def _chunk_of_one_group(kernel: MarkovKernel, chunk: Chunk, group: Groups) -> tuple[Tuning, Array]:
    """The group's new tuning, and a row for each transition, chain by chain."""
    num_rows, dim = group.positions.shape
    transitions = kernel.transitions(dim)

    def run_chain(chain: Array, carry: tuple[Tuning, Array]) -> tuple[Tuning, Array]:
        chain_key = splitmix.key(group.seeds[chain])

        def step(
            offset: Array, carry: tuple[HasPosition, Tuning, Array]
        ) -> tuple[HasPosition, Tuning, Array]:
            state, tuning, record = carry
            index = chunk.first_step + offset
            key = jax.random.fold_in(chain_key, index)
            state, tuning, info = transitions.step(key, index, state, tuning)
            row = jnp.concatenate([state.position, jnp.array(info, float)])
            return state, tuning, record.at[chain * chunk.num_steps + offset].set(row)

        start = transitions.start(group.positions[chain])
        _, tuning, record = jax.lax.fori_loop(0, chunk.num_steps, step, (start, *carry))
        return tuning, record

    record = jnp.zeros((num_rows, dim + len(Info._fields)))
    return jax.lax.fori_loop(0, chunk.num_chains, run_chain, (group.tuning, record))


def _chunk_of_groups(kernel: MarkovKernel, chunk: Chunk, groups: Groups) -> tuple[Tuning, Array]:
    if devices.is_one_cpu():  # there is one group, and under `vmap` both sides of a branch run
        found = _chunk_of_one_group(kernel, chunk, _rows_of(groups, 0))
        return jax.tree.map(lambda array: array[None], found)

    def on_one_device(kernel: MarkovKernel, chunk: Chunk, groups: Groups) -> tuple[Tuning, Array]:
        return batching.vmap(lambda group: _chunk_of_one_group(kernel, chunk, group), groups)

    # Each device runs its own loops, so none waits for another until the end.
    whole = PartitionSpec()
    split = PartitionSpec("batch")
    on_all_devices = jax.shard_map(
        on_one_device,
        mesh=devices.mesh_for(len(groups.positions)),
        in_specs=(whole, whole, split),
        out_specs=split,
        check_vma=False,
    )
    return devices.gather(on_all_devices(kernel, chunk, groups))


def _rows_of(groups: Groups, index: int | slice) -> Groups:
    return jax.tree.map(lambda array: array[index], groups)


_compiled_chunk = compiled(_chunk_of_groups)
