"""Adaptive solves of the posterior's ODE, each row with steps and random numbers of its own."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.fitting.paths import ProbabilityPath
from flowlib.flows import Chain
from flowlib.flows.base import normal_log_prob, promote
from flowlib.runtime import devices, threads
from flowlib.runtime.compiling import compiled
from flowlib.runtime.progress import progress
from flowlib.simulation.frame import Frame
from flowlib.simulation.network import ConditionedField, Trunk

BLOCK = 256
WAVE = 64  # blocks in flight at once
MAX_STEPS = 1024


class Shared(NamedTuple):
    """What every row of a solve has in common."""

    path: ProbabilityPath
    trunk: Trunk
    frame: Frame
    tolerance: Any


class Row(NamedTuple):
    """One solve. `theta` is read only where a density is asked for."""

    encoded: Any
    shift: Any
    label: Any
    theta: Any


def joint(field: Any, t: Array, state: Array, probe: Array | None = None) -> Array:
    """d/dt of (θ, log q), which is (v, −div v).

    With a probe ε of random signs, the divergence is Hutchinson's estimate εᵀ(∂v/∂θ)ε.
    """
    velocity, linear = jax.linearize(functools.partial(field, t), state[:-1])
    if probe is None:
        divergence = jnp.trace(jax.vmap(linear)(jnp.eye(len(velocity), dtype=state.dtype)))
    else:
        divergence = jnp.sum(probe * linear(probe))
    return jnp.append(velocity, -divergence)


@dataclasses.dataclass(frozen=True)
class Draw:
    """One draw, and its log density if asked, from one solve."""

    noise: Any
    """The dtype of the random numbers, which is the caller's."""
    density: bool = False
    hutchinson: bool = False

    def __call__(self, shared: Shared, row: Row, key: Array) -> tuple[Array, Array]:
        field, outer = _parts(shared, row)
        first, second = jax.random.split(key)
        state = noise = jax.random.normal(first, (field.dim,), self.noise).astype(row.theta.dtype)
        if self.density:
            probe = _probe(second, noise) if self.hutchinson else None
            state = jnp.append(noise, normal_log_prob(noise))
            field = functools.partial(joint, field, probe=probe)
        state = _integrate(shared, field, state, start=0.0, end=1.0)
        theta, log_det = outer.forward_point(state[: len(noise)])
        return theta, state[-1] - log_det if self.density else jnp.zeros_like(log_det)


@dataclasses.dataclass(frozen=True)
class Density:
    """The log density at one point, from a solve backwards in time."""

    hutchinson: bool

    def __call__(self, shared: Shared, row: Row, key: Array) -> tuple[Array, Array]:
        field, outer = _parts(shared, row)
        y, log_det = outer.inverse_point(row.theta)
        possible = jnp.isfinite(y).all() & jnp.isfinite(log_det)
        probe = _probe(key, y) if self.hutchinson else None
        state = jnp.append(jnp.where(possible, y, 0), 0)
        state = _integrate(shared, functools.partial(joint, field, probe=probe), state, 1.0, 0.0)
        log_prob = normal_log_prob(state[:-1]) - state[-1] + log_det
        return row.theta, jnp.where(possible, log_prob, -jnp.inf)


def run(
    solve: Draw | Density,
    shared: Shared,
    key: Array,
    observations: Row,
    n: int,
    *,
    progress_bar: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """n solves for each observation: points (B, n, dim) and log densities (B, n).

    The fields of `observations` have a row for each, and its `theta` is None or (B, n, dim).
    Rows are gathered a block at a time, so memory holds little besides the result.
    """
    size, dim = len(observations.encoded) * n, shared.trunk.dim
    dtype = jnp.result_type(float)
    points, log_probs = np.empty((size, dim), dtype), np.empty(size, dtype)
    shared = jax.device_put(shared)

    def fill(start: int) -> None:
        which, draw = np.divmod(np.arange(start, start + BLOCK).clip(max=size - 1), n)
        given = observations.theta
        theta = np.zeros((BLOCK, dim)) if given is None else given[which, draw]
        label = np.column_stack([observations.label[which], draw]).astype(np.uint32)
        rows = Row(
            observations.encoded[which], observations.shift[which], label, theta.astype(dtype)
        )
        found = jax.device_get(_block(solve, shared, key, rows))
        if np.isnan(found[0]).any() or np.isnan(found[1]).any():
            raise FloatingPointError(
                f"A solve did not reach its tolerance in {MAX_STEPS} steps. Raise tolerance, or "
                "use flow.given(x), whose steps are fixed."
            )
        for whole, part in zip((points, log_probs), found, strict=True):
            whole[start : start + BLOCK] = part[: size - start]

    starts = range(0, size, BLOCK)
    with progress("Solving", len(starts), progress_bar and len(starts) > WAVE) as advance:
        if starts:
            fill(0)  # compile once, before the threads begin
            advance(1, "")
        for wave in range(1, len(starts), WAVE):
            threads.parallel(fill, starts[wave : wave + WAVE], done=lambda: advance(1, ""))
    shape = len(observations.encoded), n
    return points.reshape(*shape, dim), log_probs.reshape(shape)


def labels(rows: np.ndarray) -> np.ndarray:
    """Three words for each row that decide its random numbers, wherever it is in its batch.

    Two are a hash of its values. The third counts its earlier copies, so that equal
    observations still get independent draws.
    """
    weights = np.random.default_rng(0).integers(2**64, size=rows.shape[1], dtype=np.uint64) | 1
    with np.errstate(over="ignore"):
        words = (rows.astype(np.float32) + 0).view(np.uint32)
    hashes = words.astype(np.uint64) @ weights
    order = np.argsort(hashes, kind="stable")
    copies = np.empty(len(rows), np.uint64)
    copies[order] = np.arange(len(rows)) - np.searchsorted(hashes[order], hashes[order])
    return np.column_stack([hashes >> 32, hashes, copies]).astype(np.uint32)


def _parts(shared: Shared, row: Row) -> tuple[Any, Chain]:
    field = ConditionedField(shared.path, shared.trunk, row.encoded)
    return promote((field, Chain(shared.frame.layers(row.shift))), row.theta)[0]


def _probe(key: Array, like: Array) -> Array:
    return jax.random.rademacher(key, like.shape, like.dtype)


def _integrate(shared: Shared, field: Any, state: Array, start: float, end: float) -> Array:
    """Solve from one end of the path to the other. A solve that fails gives NaN."""
    import diffrax  # slow to import

    def warped(u: Any, state: Any, _: Any) -> Array:
        u = jnp.asarray(u, state.dtype)
        t, pace = jax.jvp(shared.path.warp, (u,), (jnp.ones_like(u),))
        return pace * field(t, state)

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(warped),
        diffrax.Tsit5(),
        start,
        end,
        0.1 * (end - start),
        state,
        # Unchecked, the steps grow so long in the calm early part that they jump the end.
        stepsize_controller=diffrax.PIDController(shared.tolerance, shared.tolerance, dtmax=0.25),
        adjoint=diffrax.ForwardMode(),
        max_steps=MAX_STEPS,
        throw=False,
    )
    return jnp.where(solution.result == diffrax.RESULTS.successful, solution.ys[0], jnp.nan)  # type: ignore[index]


def _solve_rows(solve: Draw | Density, shared: Shared, key: Array, rows: Row) -> Any:
    def one(row: Row) -> tuple[Array, Array]:
        return solve(shared, row, functools.reduce(jax.random.fold_in, row.label, key))

    return devices.gather(jax.vmap(one)(devices.shard(rows)))


_block = compiled(_solve_rows, num_static=1)
