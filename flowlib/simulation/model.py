"""A fitted posterior: a continuous flow for every observation."""

import math
import warnings
from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.fitting.paths import ProbabilityPath
from flowlib.flows import Chain, ContinuousFlow, Flow
from flowlib.flows.base import in_flow_precision, promote
from flowlib.flows.modules import Module
from flowlib.flows.ode import MAX_DIM
from flowlib.flows.parts import Part, added
from flowlib.runtime import batching, checks, tables
from flowlib.runtime.arrays import AnyArray, namespace
from flowlib.simulation import solve
from flowlib.simulation.committee import Committee, Encoders
from flowlib.simulation.context import Context, Data, Layout, Observations
from flowlib.simulation.embedding import Embedding
from flowlib.simulation.frame import Frame
from flowlib.simulation.network import ConditionedField, Encoder, Trunk
from flowlib.simulation.solve import Condition, Decoder

TOLERANCE = 1e-5
INITIAL_STEPS = 12  # in the grid of `given`, before it is refined

Output = TypeVar("Output")
Batch = tuple[Decoder, Condition]
"""A flow, and a batch of observations for it."""


class UnfamiliarObservation(UserWarning):
    """An observation lies far from those in training, so its posterior is an extrapolation."""


class ConditionalFlow(Part):
    """q(θ | x), as `fit_posterior` returns it.

    Wherever a method takes `x`, give one observation shaped as in training, or a batch of B with
    one more leading axis; results then have that axis too. With no context, leave `x` out.

    `sample`, `log_prob` and `sample_and_log_prob` solve the ODE adaptively, to `tolerance`.
    For anything that needs an exact bijection, or `jit` and `grad`, use `given`.
    """

    path: ProbabilityPath
    """The path from noise to θ that training used. It turns the trunk's output into a velocity."""
    encoder: Encoder | Encoders
    """The part of the network that sees only x."""
    trunk: Trunk | Committee
    """The part that runs at each step of the ODE. It is a bare `Trunk` in files of format 1."""
    context: Context
    """The units of x, and its range in training."""
    frame: Frame
    """The map from the ODE's standard coordinates to θ."""
    columns: tuple[str, ...] | None = added(static=True)
    """The names of the parameters, if θ was a table. A table of θ is then read by these names."""

    @property
    def dim(self) -> int:
        """The number of parameters in θ."""
        return self.trunk.dim

    @property
    def integration_range(self) -> tuple[float, float]:
        """The times (0, 1 − ε) between which the ODE runs, from noise to θ."""
        return 0.0, 1 - self.path.epsilon

    def given(self, x: Data = None) -> Flow:
        """One observation's posterior as an ordinary flow: a fixed grid of steps, then θ's units.

        Its log-determinant is that map's own, so importance weights and MCMC through it are exact.

        Args:
            x: One observation.
        """
        rows = self._read(x).rows
        if len(rows) != 1:
            raise ValueError(f"x holds {len(rows)} observations, and given takes one. Pass x[0].")
        condition = self._conditions(rows).at(0)

        times = self.path.time_at(np.linspace(0, 1, INITIAL_STEPS + 1)).astype(np.float32)
        coarse = ContinuousFlow(ConditionedField(self.path, self.trunk, condition.encoded), times)

        # The grid is refined until it is accurate for these points, some of which are in the tails.
        test_points = np.random.default_rng(0).standard_normal((256, self.dim), np.float32)
        test_points[:64] *= 1.6
        ode = coarse.refined(test_points, drift=0.02)
        return Chain([ode, *self.frame.layers(condition.shift, self.trunk)], self.columns)

    def sample(
        self,
        key: Array,
        n: int,
        x: Data = None,
        *,
        tolerance: float = TOLERANCE,
        progress_bar: bool = True,
    ) -> Array:
        """Draws of the posterior, shaped (B, n, dim).

        Args:
            key: A JAX key.
            n: The draws for each observation.
            x: One observation, or a batch of B.
            tolerance: The ODE solver's relative and absolute tolerance.
            progress_bar: Whether to show the progress of a long call.
        """
        draw = solve.Draw(jnp.result_type(float))
        draws, _ = self._draw(draw, key, n, self._read(x), tolerance, progress_bar)
        return draws

    def sample_and_log_prob(
        self,
        key: Array,
        n: int,
        x: Data = None,
        *,
        hutchinson: bool = False,
        tolerance: float = TOLERANCE,
        progress_bar: bool = True,
    ) -> tuple[Array, Array]:
        """Draws (B, n, dim) and their log densities (B, n), from one solve.

        Args:
            key: A JAX key.
            n: The draws for each observation.
            x: One observation, or a batch of B.
            hutchinson: Whether to estimate the log densities, as in `log_prob`.
            tolerance: The ODE solver's relative and absolute tolerance.
            progress_bar: Whether to show the progress of a long call.
        """
        draw = solve.Draw(jnp.result_type(float), with_density=True, hutchinson=bool(hutchinson))
        return self._draw(draw, key, n, self._read(x), tolerance, progress_bar)

    def log_prob(
        self,
        theta: ArrayLike,
        x: Data = None,
        *,
        hutchinson: bool = False,
        key: Array | None = None,
        tolerance: float = TOLERANCE,
        progress_bar: bool = True,
    ) -> Array:
        """log q(θ | x).

        Args:
            theta: Points shaped (..., dim) for one observation, or (B, ..., dim) for B.
            x: One observation, or a batch of B.
            hutchinson: Whether to trade the exact divergence for Hutchinson's estimate. The log
                density is then noisy but unbiased, and costs the same in any dimension.
            key: A JAX key for that estimate. By default it is a fixed one.
            tolerance: The ODE solver's relative and absolute tolerance.
            progress_bar: Whether to show the progress of a long call.
        """
        observations = self._read(x)
        theta = tables.in_order("theta", theta, self.columns)
        points = _read_points("theta", theta, self.dim, observations)
        _require_concrete(points)
        key = jax.random.key(0) if key is None else checks.key(key)

        rows = observations.rows
        batch_shape = points.shape[:-1]
        n = math.prod(batch_shape) // len(rows)
        by_observation = np.asarray(points).reshape(len(rows), n, self.dim)

        def call() -> Array:
            _, log_probs = solve.run(
                solve.Density(bool(hutchinson)),
                self._decoder(),
                self._conditions(rows),
                solve.key_labels(rows),
                key,
                n,
                theta=by_observation,
                tolerance=_check_tolerance(tolerance),
                progress_bar=progress_bar,
            )
            return jax.device_put(log_probs.reshape(batch_shape))

        return in_flow_precision(self, key, call)

    def is_unfamiliar(self, x: Data = None) -> np.ndarray:
        """Whether each observation lies far outside the training data.

        Args:
            x: One observation, or a batch of B.
        """
        observations = self.context.read(x)
        _require_concrete(observations.rows)
        flags = self.context.is_unfamiliar(observations.rows)
        return flags if observations.batched else flags[0]

    def vector_field(self, t: ArrayLike, theta: ArrayLike, x: Data = None) -> Array:
        """The ODE's velocity v(t, θ, x).

        Args:
            t: A time between 0 and 1, or one for each point.
            theta: Points (..., dim), in the standard coordinates that `to_theta` starts from.
            x: One observation, or one for each entry of the points' first axis.
        """
        observations = self._read(x, may_be_traced=True)
        points = _read_points("theta", theta, self.dim, observations)
        return self._at_each_point(_velocity, t, points, observations)

    def joint_ode(self, t: ArrayLike, state: ArrayLike, x: Data = None) -> Array:
        """(v, −div v): the rates of change of a position and of its log density.

        Args:
            t: A time between 0 and 1, or one for each state.
            state: A position in standard coordinates and then its log density, (..., dim + 1).
            x: One observation, or one for each entry of the states' first axis.
        """
        observations = self._read(x, may_be_traced=True)
        states = _read_points("state", state, self.dim + 1, observations)
        return self._at_each_point(_joint, t, states, observations)

    def to_theta(self, y: ArrayLike, x: Data = None) -> tuple[Array, Array]:
        """θ for points in standard coordinates, and log |det ∂θ/∂y|.

        Args:
            y: Points at which the ODE ended, shaped (..., dim).
            x: One observation, or one for each entry of the points' first axis.
        """
        observations = self._read(x, may_be_traced=True)
        points = _read_points("y", y, self.dim, observations)
        return self._at_each_point(_to_theta, 0.0, points, observations)

    def sample_time(self, key: Array, n: int) -> Array:
        """Times along the path, distributed as those of training.

        Args:
            key: A JAX key.
            n: How many to draw.
        """
        key = checks.key(key)
        n = checks.draws("n", n, 1)
        return self.path.time(jax.random.uniform(key, (n,)))

    def sample_noise(self, key: Array, n: int) -> Array:
        """Standard normal points at which the ODE starts, shaped (n, dim).

        Args:
            key: A JAX key.
            n: How many to draw.
        """
        key = checks.key(key)
        n = checks.draws("n", n, self.dim)
        return jax.random.normal(key, (n, self.dim))

    @property
    def needs_embedding(self) -> bool:
        """Whether this came from a file that holds an embedding's weights, and lacks its code."""
        embedding = self.encoder.embedding
        return embedding is not None and embedding.code is None

    def with_embedding(self, embedding: Module) -> "ConditionalFlow":
        """This flow, with the code of its embedding restored after loading.

        Args:
            embedding: The Flax network that the flow was fitted with. Its own weights are ignored.
        """
        saved = self.encoder.embedding
        if saved is None:
            raise ValueError("This flow was fitted with no embedding. Leave embedding out.")
        if embedding is None:
            raise ValueError(
                "This flow was fitted with an embedding network, whose code a file cannot hold. "
                "Pass that network: flowlib.load(path, embedding=network)."
            )
        restored = saved.with_code(embedding, self.context.layout.shapes, self.encoder.num_inputs)
        return eqx.tree_at(lambda flow: flow.encoder.embedding, self, restored)

    def check_loaded(self) -> None:
        has_right_parts = (
            isinstance(self.path, ProbabilityPath)
            and isinstance(self.encoder, Encoder | Encoders)
            and isinstance(self.encoder.embedding, Embedding | None)
            and isinstance(self.trunk, Trunk | Committee)
            and isinstance(self.context, Context)
            and isinstance(self.context.layout, Layout)
            and isinstance(self.frame, Frame)
        )
        if not has_right_parts:
            raise ValueError("its parts are not those of a conditional flow")
        checks.dimension(self.dim, most=MAX_DIM)

        # Tracing one velocity tests the shapes of all the weights, and computes nothing. It starts
        # after the embedding, whose code is not in the file.
        def velocity(flow: ConditionalFlow, features: Array) -> Array:
            field = ConditionedField(flow.path, flow.trunk, flow.encoder.encode(features))
            return field(jnp.zeros(()), jnp.zeros(flow.dim))

        width = self.context.layout.width
        num_inputs = width if self.encoder.embedding is None else self.encoder.num_inputs
        output = jax.eval_shape(velocity, self, jax.ShapeDtypeStruct((num_inputs,), np.float32))
        if output.shape != self.frame.scale.shape or len(self.frame.slope) not in (0, width):
            raise ValueError("its arrays do not fit together")

    def _read(self, x: Data, *, may_be_traced: bool = False) -> Observations:
        """A public method's observations, with a warning to its caller about unfamiliar ones."""
        observations = self.context.read(x)
        if not may_be_traced:
            _require_concrete((observations.rows, self))
        if checks.is_traced((observations.rows, self.context)):
            return observations

        flags = self.context.is_unfamiliar(observations.rows)
        if flags.any():
            which = ""
            if observations.batched:
                which = f" ({flags.sum()} of {len(flags)}; first: {flags.argmax()})"
            message = (
                f"An observation lies far outside the training data{which}, so its posterior "
                "cannot be trusted. Check its units, or simulate from a wider prior."
            )
            warnings.warn(message, UnfamiliarObservation, stacklevel=3)
        return observations

    def _decoder(self) -> Decoder:
        return Decoder(self.path, self.trunk, self.frame)

    def _conditions(self, rows: AnyArray) -> Condition:
        features = self.context.features(rows)
        shared = self.encoder, self.context.layout
        encoded = batching.map_points(_encode, shared, features.astype(np.float32), block=128)
        return Condition(namespace(encoded).asarray(encoded), self.frame.shift(features))

    def _draw(
        self,
        draw: solve.Draw,
        key: Array,
        n: int,
        observations: Observations,
        tolerance: float,
        progress_bar: bool,
    ) -> tuple[Array, Array]:
        rows = observations.rows
        key = checks.key(key)
        n = checks.draws("n", n, self.dim * len(rows))
        _require_concrete(key)

        def call() -> tuple[Array, Array]:
            draws, log_probs = solve.run(
                draw,
                self._decoder(),
                self._conditions(rows),
                solve.key_labels(rows),
                key,
                n,
                tolerance=_check_tolerance(tolerance),
                progress_bar=progress_bar,
            )
            if not observations.batched:
                draws, log_probs = draws[0], log_probs[0]
            return jax.device_put((draws, log_probs))

        return in_flow_precision(self, key, call)

    def _at_each_point(
        self,
        function: Callable[[Batch, Array], Output],
        t: ArrayLike,
        points: AnyArray,
        observations: Observations,
    ) -> Output:
        """A function of each point, its time and its observation.

        `map_points` passes one row for each point, so the three are packed into one, with the
        observation as its index. `_unpack` takes them apart.
        """
        batch_shape = points.shape[:-1]
        times = _read_times(t, batch_shape)
        xp = namespace(points, times)
        num_points = math.prod(batch_shape)
        num_observations = len(observations.rows)
        width = points.shape[-1]

        flat_points = xp.reshape(points, (num_points, width))
        flat_times = xp.repeat(xp.ravel(times), num_points // max(times.size, 1))
        indices = np.repeat(np.arange(num_observations), num_points // num_observations)
        packed = xp.column_stack([flat_points, flat_times, indices])

        batch = self._decoder(), self._conditions(observations.rows)
        return batching.map_points(function, batch, packed.reshape(*batch_shape, width + 2))


def _read_points(name: str, value: ArrayLike, width: int, observations: Observations) -> AnyArray:
    """Points shaped (..., width). With several observations, their first axis runs over those."""
    points = checks.points(name, value, width)
    size = len(observations.rows)
    if size > 1 and (points.ndim < 2 or len(points) != size):
        raise ValueError(
            f"x holds {size} observations, so {name} must have shape ({size}, ..., {width}); "
            f"got {points.shape}."
        )
    return points


def _read_times(t: ArrayLike, batch_shape: tuple[int, ...]) -> AnyArray:
    """Times whose axes, if they have any, are the leading ones of the points."""
    times = checks.finite("t", t)
    if times.shape != batch_shape[: times.ndim]:
        raise ValueError(f"t must be a number, or have shape {batch_shape}; got {times.shape}.")
    # A user's solver may step a little past either end.
    if not checks.is_traced(times) and (np.abs(np.asarray(times) - 0.5) > 0.501).any():
        raise ValueError("t must lie between 0 and 1.")
    return times


def _check_tolerance(tolerance: float) -> float:
    """Refuse a tolerance that the current precision cannot reach."""
    machine_epsilon = float(jnp.finfo(jnp.result_type(float)).eps)
    return checks.number("tolerance", tolerance, above=machine_epsilon / 2, below=1)


def _require_concrete(tree: object) -> None:
    if checks.is_traced(tree):
        raise TypeError(
            "This method cannot run inside jit, vmap or grad. Call flow.given(x) outside them: "
            "the flow that it returns works inside."
        )


# `map_points` compiles once for each function, so those that it is given are defined only once.


def _encode(shared: tuple[Encoder | Encoders, Layout], features: Array) -> Array:
    encoder, layout = jax.tree.map(jnp.asarray, shared)
    return encoder(layout.split(features))


def _unpack(batch: Batch, packed: Array) -> tuple[ConditionedField, Chain, Array, Array]:
    """The velocity, the map to θ, the time and the point, for a row of `_at_each_point`."""
    (decoder, conditions), packed = promote(batch, packed)
    point, t, index = packed[:-2], packed[-2], packed[-1]
    field, to_theta = decoder.given(conditions.at(index.astype(int)))
    return field, to_theta, t, point


def _velocity(batch: Batch, packed: Array) -> Array:
    field, _, t, point = _unpack(batch, packed)
    return field(t, point)


def _joint(batch: Batch, packed: Array) -> Array:
    field, _, t, state = _unpack(batch, packed)
    return solve.joint(field, t, state)


def _to_theta(batch: Batch, packed: Array) -> tuple[Array, Array]:
    _, to_theta, _, point = _unpack(batch, packed)
    return to_theta.forward_point(point)
