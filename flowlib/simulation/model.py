"""A fitted posterior: a continuous flow for every observation."""

import math
import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.fitting.paths import ProbabilityPath
from flowlib.flows import Chain, ContinuousFlow, Flow
from flowlib.flows.base import in_own_precision, promote
from flowlib.flows.ode import MAX_DIM
from flowlib.flows.parts import Part, added
from flowlib.runtime import batching, checks, tables
from flowlib.runtime.arrays import namespace
from flowlib.simulation import solve
from flowlib.simulation.committee import Committee, Encoders
from flowlib.simulation.context import Context, Layout, Observations
from flowlib.simulation.embedding import Embedding
from flowlib.simulation.frame import Frame
from flowlib.simulation.network import ConditionedField, Encoder, Trunk

TOLERANCE = 1e-5
STEPS = 12  # that `given` starts from


class UnfamiliarObservation(UserWarning):
    """An observation lies far from those in training, so its posterior is a guess."""


class ConditionalFlow(Part):
    """q(θ | x), as `fit_posterior` returns it.

    Wherever a method takes `x`, give one observation shaped as in training, or a batch of B with
    one more leading axis; results then have that axis too. With no context, leave `x` out.

    `sample`, `log_prob` and `sample_and_log_prob` solve the ODE adaptively, to `tolerance`.
    For anything that needs an exact bijection, or `jit` and `grad`, use `given`.
    """

    path: ProbabilityPath
    encoder: Any  # an `Encoder` or `Encoders`
    trunk: Any  # a `Trunk` or a `Committee`
    context: Context
    frame: Frame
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

    def given(self, x: Any = None) -> Flow:
        """One observation's posterior as an ordinary flow: a fixed grid of steps, then θ's units.

        Its log-determinant is that map's own, so importance weights and MCMC through it are exact.
        """
        rows = _read(self, x).rows
        if len(rows) != 1:
            raise ValueError(f"x holds {len(rows)} observations, and given takes one. Pass x[0].")
        encoded, shift = self._encode(rows)
        times = self.path.warp(np.linspace(0, 1, STEPS + 1)).astype(np.float32)
        flow = ContinuousFlow(ConditionedField(self.path, self.trunk, encoded[0]), times)
        probes = np.random.default_rng(0).standard_normal((256, self.dim), np.float32)
        probes[:64] *= 1.6  # the tails too
        layers = [flow.refined(probes, drift=0.02), *self.frame.layers(shift[0])]
        return Chain(layers, self.columns)

    def sample(
        self,
        key: Array,
        n: int,
        x: Any = None,
        *,
        tolerance: float = TOLERANCE,
        progress_bar: bool = True,
    ) -> Array:
        """n draws for each observation, shaped (B, n, dim)."""
        draw = solve.Draw(jnp.result_type(float))
        return self._draw(draw, key, n, _read(self, x), tolerance, progress_bar)[0]

    def sample_and_log_prob(
        self,
        key: Array,
        n: int,
        x: Any = None,
        *,
        hutchinson: bool = False,
        tolerance: float = TOLERANCE,
        progress_bar: bool = True,
    ) -> tuple[Array, Array]:
        """Draws (B, n, dim) and their log densities (B, n), from one solve."""
        draw = solve.Draw(jnp.result_type(float), True, bool(hutchinson))
        return self._draw(draw, key, n, _read(self, x), tolerance, progress_bar)

    def log_prob(
        self,
        theta: ArrayLike,
        x: Any = None,
        *,
        hutchinson: bool = False,
        key: Array | None = None,
        tolerance: float = TOLERANCE,
        progress_bar: bool = True,
    ) -> Array:
        """log q(θ | x). With B observations, θ is (B, ..., dim); with one, it is (..., dim).

        `hutchinson` trades the exact divergence for an unbiased estimate that costs the same in
        any dimension. `key` chooses its random probes.
        """
        found = _read(self, x)
        theta = tables.in_order("theta", theta, self.columns)
        points = self._points("theta", theta, self.dim, found)
        _require_concrete(points)
        grouped = np.asarray(points).reshape(
            len(found.rows), points.size // len(found.rows) // self.dim, self.dim
        )
        key = jax.random.key(0) if key is None else checks.key(key)
        density, size = solve.Density(bool(hutchinson)), grouped.shape[1]

        def call() -> Array:
            rows = solve.Row(*self._encode(found.rows), solve.labels(found.rows), grouped)
            shared = self._shared(tolerance)
            _, out = solve.run(density, shared, key, rows, size, progress_bar=progress_bar)
            return jax.device_put(out.reshape(points.shape[:-1]))

        return in_own_precision(self, key, call)

    def is_unfamiliar(self, x: Any = None) -> np.ndarray:
        """Whether each observation lies far outside the training data."""
        found = self.context.read(x)
        _require_concrete(found.rows)
        flags = self.context.is_unfamiliar(found.rows)
        return flags if found.batched else flags[0]

    def vector_field(self, t: ArrayLike, theta: ArrayLike, x: Any = None) -> Array:
        """v(t, θ, x), in the standard coordinates that `to_theta` turns into θ's own."""
        return self._evaluate(_velocity, "theta", theta, self.dim, t, _read(self, x, traced=True))

    def joint_ode(self, t: ArrayLike, state: ArrayLike, x: Any = None) -> Array:
        """(v, −div v), for states (..., dim + 1) that hold a position and then its log density."""
        return self._evaluate(_joint, "state", state, self.dim + 1, t, _read(self, x, traced=True))

    def to_theta(self, y: ArrayLike, x: Any = None) -> tuple[Array, Array]:
        """θ for points y at which the ODE ended, and log |det ∂θ/∂y|."""
        return self._evaluate(_to_theta, "y", y, self.dim, 0.0, _read(self, x, traced=True))

    def sample_time(self, key: Array, n: int) -> Array:
        """n times from the prior that training drew them from."""
        return self.path.time(jax.random.uniform(checks.key(key), (checks.draws("n", n, 1),)))

    def sample_noise(self, key: Array, n: int) -> Array:
        """n points at which the ODE starts, shaped (n, dim)."""
        return jax.random.normal(checks.key(key), (checks.draws("n", n, self.dim), self.dim))

    @property
    def needs_embedding(self) -> bool:
        """Whether this came from a file that holds an embedding's weights, and lacks its code."""
        return self.encoder.embedding is not None and self.encoder.embedding.code is None

    def with_embedding(self, embedding: Any) -> "ConditionalFlow":
        """This flow, with its embedding's trained weights run by the given Flax network."""
        saved = self.encoder.embedding
        if saved is None:
            raise ValueError("This flow was fitted with no embedding. Leave embedding out.")
        if embedding is None:
            raise ValueError(
                "This flow was fitted with an embedding network, whose code a file cannot hold. "
                "Pass that network: flowlib.load(path, embedding=network)."
            )
        outputs = len(self.encoder.first.layers[0]["kernel"])
        whole = saved.with_code(embedding, self.context.layout.shapes, outputs)
        return eqx.tree_at(lambda flow: flow.encoder.embedding, self, whole)

    def check_loaded(self) -> None:
        kinds: tuple[Any, ...] = (
            ProbabilityPath,
            Encoder | Encoders,
            Trunk | Committee,
            Context,
            Frame,
        )
        parts = self.path, self.encoder, self.trunk, self.context, self.frame
        inner = self.context.layout, self.encoder.embedding
        if not all(map(isinstance, parts + inner, (*kinds, Layout, Embedding | None))):
            raise ValueError("its parts are not those of a conditional flow")
        width, own = self.context.layout.width, self.encoder.embedding is None
        inputs = width if own else len(self.encoder.first.layers[0]["kernel"])

        def velocity(flow: ConditionalFlow, features: Array) -> Array:
            field = ConditionedField(flow.path, flow.trunk, flow.encoder.encode(features))
            return field(jnp.zeros(()), jnp.zeros(flow.dim))

        checks.dimension(self.dim, most=MAX_DIM)
        out = jax.eval_shape(velocity, self, jax.ShapeDtypeStruct((inputs,), np.float32))
        if out.shape != self.frame.scale.shape or len(self.frame.slope) not in (0, width):
            raise ValueError("its arrays do not fit together")

    def _encode(self, rows: Any) -> tuple[Any, Any]:
        """Each observation's encoding and shift: all that the ODE needs of it."""
        features, shared = self.context.features(rows), (self.encoder, self.context.layout)
        encoded = batching.map_points(_encoded, shared, features.astype(np.float32), block=128)
        return namespace(encoded).asarray(encoded), self.frame.shift(features)

    def _shared(self, tolerance: float) -> solve.Shared:
        least = float(jnp.finfo(jnp.result_type(float)).eps)
        tolerance = checks.number("tolerance", tolerance, above=least / 2, below=1)
        return solve.Shared(self.path, self.trunk, self.frame, np.float32(tolerance))

    def _draw(
        self, draw: solve.Draw, key: Any, n: int, found: Observations, tolerance: float, show: bool
    ) -> tuple[Array, Array]:
        key, n = checks.key(key), checks.draws("n", n, self.dim * len(found.rows))
        _require_concrete(key)

        def call() -> tuple[Array, Array]:
            rows = solve.Row(*self._encode(found.rows), solve.labels(found.rows), None)
            out = solve.run(draw, self._shared(tolerance), key, rows, n, progress_bar=show)
            return jax.device_put(out if found.batched else (out[0][0], out[1][0]))

        return in_own_precision(self, key, call)

    def _points(self, name: str, value: ArrayLike, width: int, found: Observations) -> Any:
        points, size = checks.points(name, value, width), len(found.rows)
        if size > 1 and (points.ndim < 2 or len(points) != size):
            raise ValueError(
                f"x holds {size} observations, so {name} must have shape ({size}, ..., {width}); "
                f"got {points.shape}."
            )
        return points

    def _evaluate(
        self, function: Any, name: str, value: Any, width: int, t: Any, found: Observations
    ) -> Any:
        """`function` at each point, with its own time and observation."""
        points, times = self._points(name, value, width, found), checks.finite("t", t)
        batch = points.shape[:-1]
        if times.shape != batch[: times.ndim]:
            raise ValueError(f"t must be a number, or have shape {batch}; got {times.shape}.")
        if not checks.is_traced(times) and (np.abs(np.asarray(times) - 0.5) > 0.501).any():
            raise ValueError("t must lie between 0 and 1.")
        xp, size = namespace(points, times), math.prod(batch)
        times = xp.repeat(xp.ravel(times), size // max(times.size, 1))
        which = np.repeat(np.arange(len(found.rows)), size // len(found.rows))
        rows = xp.column_stack([xp.reshape(points, (size, width)), times, which])
        shared = self.path, self.trunk, self.frame, *self._encode(found.rows)
        return batching.map_points(function, shared, rows.reshape(*batch, width + 2))


def _read(flow: ConditionalFlow, x: Any, *, traced: bool = False) -> Observations:
    """A public method's observations, with a warning to its caller about unfamiliar ones."""
    found = flow.context.read(x)
    if not traced:
        _require_concrete((found.rows, flow))
    if checks.is_traced((found.rows, flow.context)):
        return found
    if (flags := flow.context.is_unfamiliar(found.rows)).any():
        which = f" ({flags.sum()} of {len(flags)}; first: {flags.argmax()})" * found.batched
        message = (
            f"An observation lies far outside the training data{which}, so its posterior "
            "cannot be trusted. Check its units, or simulate from a wider prior."
        )
        warnings.warn(message, UnfamiliarObservation, stacklevel=3)
    return found


def _require_concrete(tree: Any) -> None:
    if checks.is_traced(tree):
        raise TypeError(
            "This method cannot run inside jit, vmap or grad. Call flow.given(x) outside them: "
            "the flow that it returns works inside."
        )


def _encoded(shared: tuple[Encoder, Layout], features: Array) -> Array:
    encoder, layout = jax.tree.map(jnp.asarray, shared)
    return encoder(layout.split(features))


def _unpack(shared: tuple[Any, ...], row: Array) -> tuple[Any, Chain, Array, Array]:
    """The field, the outer layers, the time and the point of a row that `_evaluate` packed."""
    (path, trunk, frame, encoded, shift), row = promote(shared, row)
    which = row[-1].astype(int)
    outer = Chain(frame.layers(shift[which]))
    return ConditionedField(path, trunk, encoded[which]), outer, row[-2], row[:-2]


def _velocity(shared: tuple[Any, ...], row: Array) -> Array:
    field, _, t, point = _unpack(shared, row)
    return field(t, point)


def _joint(shared: tuple[Any, ...], row: Array) -> Array:
    field, _, t, state = _unpack(shared, row)
    return solve.joint(field, t, state)


def _to_theta(shared: tuple[Any, ...], row: Array) -> tuple[Array, Array]:
    _, outer, _, point = _unpack(shared, row)
    return outer.forward_point(point)
