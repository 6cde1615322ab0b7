"""Adaptive solves of the posterior's ODE.

Each solve has its own step sizes and random numbers, so its result does not depend on what else is
in the batch.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from flowlib.fitting.paths import ProbabilityPath
from flowlib.flows import Chain
from flowlib.flows.base import normal_log_prob, promote
from flowlib.runtime import devices, threads
from flowlib.runtime.arrays import AnyArray
from flowlib.runtime.compiling import compiled
from flowlib.runtime.progress import progress
from flowlib.simulation.committee import Committee
from flowlib.simulation.frame import Frame
from flowlib.simulation.network import ConditionedField, Trunk

BLOCK = 256  # solves in one compiled call
BLOCKS_AT_ONCE = 64  # that are handed to the threads together
MAX_STEPS = 1024

Field = Callable[[Array, Array], Array]
"""The right-hand side of an ODE, as a function of the time and the state."""


class Condition(NamedTuple):
    """All that the flow needs of an observation. For a batch, both have a leading axis."""

    encoded: AnyArray
    """The encoder's output."""
    shift: AnyArray
    """The frame's linear prediction of θ."""

    def at(self, index: int | AnyArray) -> "Condition":
        """One or some of a batch."""
        return Condition(self.encoded[index], self.shift[index])


class Decoder(NamedTuple):
    """The parts of a conditional flow that follow its encoder: from noise and a condition to θ."""

    path: ProbabilityPath
    trunk: Trunk | Committee
    frame: Frame

    def given(self, condition: Condition) -> tuple[ConditionedField, Chain]:
        """For one observation, the ODE's velocity and the map from the ODE's end to θ."""
        field = ConditionedField(self.path, self.trunk, condition.encoded)
        return field, Chain(self.frame.layers(condition.shift, self.trunk))


def joint(field: Field, t: Array, state: Array, probe: Array | None = None) -> Array:
    """d/dt of the state (θ, log q), which is (v, −div v).

    With a probe ε of random signs, the divergence is Hutchinson's estimate εᵀ(∂v/∂θ)ε.
    """
    velocity, jacobian_times = jax.linearize(functools.partial(field, t), state[:-1])
    if probe is None:
        identity = jnp.eye(len(velocity), dtype=state.dtype)
        divergence = jnp.trace(jax.vmap(jacobian_times)(identity))
    else:
        divergence = jnp.sum(probe * jacobian_times(probe))
    return jnp.append(velocity, -divergence)


@dataclasses.dataclass(frozen=True)
class Draw:
    """A solve forwards in time, for one draw and its log density."""

    noise_dtype: np.dtype
    """The caller's precision, in which the noise is drawn even if the solve runs in float64."""
    with_density: bool = False
    """If not, the divergence is not integrated, and the log density is returned as zero."""
    hutchinson: bool = False
    """Whether to estimate the divergence from one random probe."""

    def __call__(
        self, field: ConditionedField, to_theta: Chain, theta: Array, key: Array, tolerance: Array
    ) -> tuple[Array, Array]:
        """`theta` gives only the shape and the precision of the draw."""
        noise_key, probe_key = jax.random.split(key)
        z = jax.random.normal(noise_key, theta.shape, self.noise_dtype).astype(theta.dtype)
        if not self.with_density:
            y = _integrate(field, field.path, z, tolerance, start=0.0, end=1.0)
            draw, log_det = to_theta.forward_point(y)
            return draw, jnp.zeros_like(log_det)

        joint_field = _joint_field(field, probe_key, z, self.hutchinson)
        state = jnp.append(z, normal_log_prob(z))
        state = _integrate(joint_field, field.path, state, tolerance, start=0.0, end=1.0)
        y, log_prob = state[:-1], state[-1]
        draw, log_det = to_theta.forward_point(y)
        return draw, log_prob - log_det


@dataclasses.dataclass(frozen=True)
class Density:
    """A solve backwards in time, for the log density at a given θ."""

    hutchinson: bool
    """Whether to estimate the divergence from one random probe."""

    def __call__(
        self, field: ConditionedField, to_theta: Chain, theta: Array, key: Array, tolerance: Array
    ) -> tuple[Array, Array]:
        y, log_det = to_theta.inverse_point(theta)
        # A θ outside the bounds has no y. The origin stands in for it, so that the solve succeeds.
        in_support = jnp.isfinite(y).all() & jnp.isfinite(log_det)
        state = jnp.append(jnp.where(in_support, y, 0), 0)

        joint_field = _joint_field(field, key, y, self.hutchinson)
        state = _integrate(joint_field, field.path, state, tolerance, start=1.0, end=0.0)
        z, change = state[:-1], state[-1]
        log_prob = normal_log_prob(z) - change + log_det
        return theta, jnp.where(in_support, log_prob, -jnp.inf)


def run(
    solve: Draw | Density,
    decoder: Decoder,
    conditions: Condition,
    labels: np.ndarray,
    key: Array,
    n: int,
    *,
    theta: np.ndarray | None = None,
    tolerance: float,
    progress_bar: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """n solves for each of B observations: points (B, n, dim) and their log densities (B, n).

    The inputs of the solves are gathered a block at a time, so memory holds little but the result.

    Args:
        solve: What to compute.
        decoder: The flow.
        conditions: The B observations.
        labels: Their `key_labels`.
        key: The key from which every solve's own is derived.
        n: The solves for each observation.
        theta: For a `Density`, the points at which it is wanted, shaped (B, n, dim).
        tolerance: The solver's relative and absolute tolerance.
        progress_bar: Whether to show progress, if there are many blocks.
    """
    num_observations = len(labels)
    num_solves = num_observations * n
    dim = decoder.trunk.dim
    dtype = jnp.result_type(float)
    points = np.empty((num_solves, dim), dtype)
    log_probs = np.empty(num_solves, dtype)
    shared = jax.device_put((decoder, np.float32(tolerance)))

    def fill_block(start: int) -> None:
        # The last block is padded with copies of the last solve, so that all have one shape.
        indices = np.arange(start, start + BLOCK).clip(max=num_solves - 1)
        observation, draw = np.divmod(indices, n)
        block_theta = np.zeros((BLOCK, dim)) if theta is None else theta[observation, draw]
        block = _Inputs(
            condition=conditions.at(observation),
            label=np.column_stack([labels[observation], draw]).astype(np.uint32),
            theta=block_theta.astype(dtype),
        )

        block_points, block_log_probs = jax.device_get(_compiled_block(solve, *shared, key, block))
        if np.isnan(block_points).any() or np.isnan(block_log_probs).any():
            raise FloatingPointError(
                f"A solve did not reach its tolerance in {MAX_STEPS} steps. Raise tolerance, or "
                "use flow.given(x), whose steps are fixed."
            )
        points[start : start + BLOCK] = block_points[: num_solves - start]
        log_probs[start : start + BLOCK] = block_log_probs[: num_solves - start]

    starts = range(0, num_solves, BLOCK)
    is_long = len(starts) > BLOCKS_AT_ONCE
    with progress("Solving", len(starts), progress_bar and is_long) as advance:
        if starts:
            fill_block(0)  # compile once, before the threads begin
            advance(1, "")
        for first in range(1, len(starts), BLOCKS_AT_ONCE):
            group = starts[first : first + BLOCKS_AT_ONCE]
            threads.parallel(fill_block, group, done=lambda: advance(1, ""))
    return points.reshape(num_observations, n, dim), log_probs.reshape(num_observations, n)


def key_labels(observations: AnyArray) -> np.ndarray:
    """Three integers for each row, which decide its random numbers wherever it is in its batch.

    Two are a hash of its values. The third counts its earlier copies, so that equal observations
    still get independent draws.
    """
    size, width = observations.shape
    multipliers = np.random.default_rng(0).integers(2**64, size=width, dtype=np.uint64) | 1
    with np.errstate(over="ignore"):
        values = np.asarray(observations).astype(np.float32) + 0  # which turns −0 into 0
    hashes = values.view(np.uint32).astype(np.uint64) @ multipliers

    # Once they are sorted, equal hashes lie together, in the order in which they came.
    order = np.argsort(hashes, kind="stable")
    first_copy = np.searchsorted(hashes[order], hashes[order])
    earlier_copies = np.empty(size, np.uint64)
    earlier_copies[order] = np.arange(size) - first_copy
    return np.column_stack([hashes >> 32, hashes, earlier_copies]).astype(np.uint32)


class _Inputs(NamedTuple):
    """What differs between solves. For a block of them, each array has a leading axis."""

    condition: Condition
    label: AnyArray
    """The observation's `key_labels`, and then the number of the draw."""
    theta: AnyArray
    """Where the density is wanted, or zeros for a draw."""


def _solve_block(
    solve: Draw | Density, decoder: Decoder, tolerance: Array, key: Array, block: _Inputs
) -> tuple[Array, Array]:
    def solve_one(inputs: _Inputs) -> tuple[Array, Array]:
        solve_key = functools.reduce(jax.random.fold_in, inputs.label, key)
        (field, to_theta), _ = promote(decoder.given(inputs.condition), inputs.theta)
        return solve(field, to_theta, jnp.asarray(inputs.theta), solve_key, tolerance)

    return devices.gather(jax.vmap(solve_one)(devices.shard(block)))


_compiled_block = compiled(_solve_block, num_static=1)


def _joint_field(field: Field, key: Array, point: Array, hutchinson: bool) -> Field:
    """`joint` for one solve, which keeps the same probe throughout."""
    probe = jax.random.rademacher(key, point.shape, point.dtype) if hutchinson else None
    return functools.partial(joint, field, probe=probe)


def _integrate(
    field: Field, path: ProbabilityPath, state: Array, tolerance: Array, *, start: float, end: float
) -> Array:
    """Solve from one end of the path to the other. A solve that fails gives NaN.

    The solver's own time u runs between 0 and 1. The path's time is t = `path.time_at(u)`, which
    slows down where detail forms.
    """
    import diffrax  # slow to import

    def field_in_u(u: ArrayLike, state: Array, args: None) -> Array:
        u = jnp.asarray(u, state.dtype)
        t, dt_du = jax.jvp(path.time_at, (u,), (jnp.ones_like(u),))
        return dt_du * field(t, state)

    # With no limit, the steps grow so long in the smooth early part that they skip the late detail.
    controller = diffrax.PIDController(rtol=tolerance, atol=tolerance, dtmax=0.25)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field_in_u),
        diffrax.Tsit5(),
        t0=start,
        t1=end,
        dt0=0.1 * (end - start),
        y0=state,
        stepsize_controller=controller,
        adjoint=diffrax.ForwardMode(),
        max_steps=MAX_STEPS,
        throw=False,
    )
    assert solution.ys is not None  # the last state is saved
    succeeded = solution.result == diffrax.RESULTS.successful
    return jnp.where(succeeded, solution.ys[0], jnp.nan)
