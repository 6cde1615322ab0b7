"""The flow interface. A family writes two methods for one point; the rest is added here.

Throughout, z is a point of the standard normal *base*, and x = Φ(z) is its image. *Forward* is from
z to x, the direction of sampling. By the change of variables, the flow's density is

    log q(x) = log N(z; 0, I) + log |det ∂z/∂x|,   where z = Φ⁻¹(x).
"""

import abc
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.flows.parts import Part, trainable_mask
from flowlib.flows.roots import value_and_jacobian
from flowlib.runtime import batching, checks, precision, tables
from flowlib.runtime.arrays import AnyArray, Tree, with_new_views

if TYPE_CHECKING:
    from numpyro.distributions import Distribution
    from numpyro.distributions.transforms import Transform

Output = TypeVar("Output")
Values = TypeVar("Values", Array, np.ndarray)
"""An array, in a function that computes in NumPy or in JAX according to what it is given."""

MAX_NUMBERS_IN_BLOCK = 2**20  # so that points go in smaller blocks when each has a large Jacobian
MAX_CHECKED_DIM = 256  # up to which a user's log-determinant is compared with the whole Jacobian's
LOG_DET_TOLERANCE = 0.01  # in that comparison, for one coordinate. It allows for float32.


class Flow(Part):
    """A bijection x = Φ(z) of ℝᵈ, with a standard normal base.

    Flows are immutable pytrees. Their public methods take points shaped (..., dim), and work under
    `jit`, `vmap` and `grad`. They compute in float64 if either the caller or the flow's arrays do.

        flow = flows.spline(key, 2)
        x, log_det = flow.forward_and_log_det(z)

    A new family defines `dim`, `forward_point` and `inverse_point`: see docs/extending.md.
    """

    # What a family must define.

    @property
    @abc.abstractmethod
    def dim(self) -> int:
        """The number of coordinates."""

    @abc.abstractmethod
    def forward_point(self, z: Array) -> tuple[Array, Array]:
        """Φ(z) and log |det ∂x/∂z| for one point."""

    @abc.abstractmethod
    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        """Φ⁻¹(x) and log |det ∂z/∂x| for one point."""

    # What a family may override.

    def log_prob_point(self, x: Array) -> Array:
        """The log density at one point. Override it where there is a shorter way."""
        z, log_det = self.inverse_point(x)
        return normal_log_prob(z) + log_det

    def sample_point(self, key: Array, noise_dtype: np.dtype) -> tuple[Array, Array]:
        """One draw and its log density, from random numbers of this dtype."""
        z = jax.random.normal(key, (self.dim,), noise_dtype).astype(float)
        x, log_det = self.forward_point(z)
        return x, normal_log_prob(z) - log_det

    def require(self, *, inverse: bool) -> None:
        """Raise if the parameters do not allow the map in this direction, unless under `jit`."""

    def for_training(self) -> "Flow":
        """The same map, parameterised so that every value of its weights gives a bijection."""
        return self

    def after_training(self, rng: np.random.Generator) -> "Flow":
        """The flow with whatever training may have invalidated, such as a step count, renewed."""
        return self

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of x's coordinates, if the flow was fitted to a table that had them.

        A table that is passed as x is then read by these names.
        """
        return None

    # What users call.

    @property
    def num_params(self) -> int:
        """How many numbers training can change."""
        trainable = eqx.filter(self, trainable_mask(self))
        return sum(leaf.size for leaf in jax.tree.leaves(trainable))

    def forward(self, z: ArrayLike) -> Array:
        """x = Φ(z).

        Args:
            z: Base points, shaped (..., dim).
        """
        return self._map(_forward, z, inverse=False)

    def inverse(self, x: ArrayLike) -> Array:
        """z = Φ⁻¹(x).

        Args:
            x: Points shaped (..., dim).
        """
        return self._map(_inverse, x, inverse=True)

    def forward_and_log_det(self, z: ArrayLike) -> tuple[Array, Array]:
        """Φ(z) and log |det ∂x/∂z|.

        Args:
            z: Base points, shaped (..., dim).
        """
        return self._map(forward_point, z, inverse=False)

    def inverse_and_log_det(self, x: ArrayLike) -> tuple[Array, Array]:
        """Φ⁻¹(x) and log |det ∂z/∂x|.

        Args:
            x: Points shaped (..., dim).
        """
        return self._map(inverse_point, x, inverse=True)

    def jacobian(self, z: ArrayLike) -> Array:
        """∂x/∂z, shaped (..., dim, dim).

        Args:
            z: Base points, shaped (..., dim).
        """
        _, jacobian = self.forward_and_jacobian(z)
        return jacobian

    def inverse_jacobian(self, x: ArrayLike) -> Array:
        """∂z/∂x, shaped (..., dim, dim).

        Args:
            x: Points shaped (..., dim).
        """
        _, jacobian = self.inverse_and_jacobian(x)
        return jacobian

    def forward_and_jacobian(self, z: ArrayLike) -> tuple[Array, Array]:
        """Φ(z) and ∂x/∂z.

        Args:
            z: Base points, shaped (..., dim).
        """
        return self._map(_forward_and_jacobian, z, inverse=False, output_size=self.dim**2)

    def inverse_and_jacobian(self, x: ArrayLike) -> tuple[Array, Array]:
        """Φ⁻¹(x) and ∂z/∂x.

        Args:
            x: Points shaped (..., dim).
        """
        return self._map(_inverse_and_jacobian, x, inverse=True, output_size=self.dim**2)

    def log_prob(self, x: ArrayLike) -> Array:
        """The flow's log density, which is normalised.

        Args:
            x: Points shaped (..., dim). At an infinite one the log density is −inf.
        """
        return self._map(log_prob_point, x, inverse=True)

    def sample(self, key: Array, n: int) -> Array:
        """Independent draws, shaped (n, dim).

        Args:
            key: A JAX random key.
            n: The number of draws.
        """
        return self._draw(_sample, key, n)

    def sample_and_log_prob(self, key: Array, n: int) -> tuple[Array, Array]:
        """Independent draws and their log densities, with no inversion.

        Args:
            key: A JAX random key.
            n: The number of draws.
        """
        return self._draw(_sample_and_log_prob, key, n)

    def to_transform(self) -> "Transform":
        """The map as a NumPyro `Transform` of real vectors."""
        from flowlib.flows.interop import FlowTransform

        return FlowTransform(self)

    def to_distribution(self) -> "Distribution":
        """The flow as a NumPyro `Distribution` with event shape (dim,)."""
        from flowlib.flows.interop import FlowDistribution

        return FlowDistribution(self)

    def _draw(self, function: Callable[["_Source", Array], Output], key: Array, n: int) -> Output:
        """Check the arguments, and call a function that makes one draw n times."""
        self.require(inverse=False)
        key = checks.key(key)
        n = checks.draws("n", n, self.dim)

        source = _Source(self, key, np.zeros((), jnp.result_type(float)))
        indices = np.arange(n, dtype=np.uint32)[:, None]
        return in_flow_precision(self, key, lambda: batching.map_points(function, source, indices))

    def _map(
        self,
        function: Callable[["Flow", Array], Output],
        points: ArrayLike,
        *,
        inverse: bool,
        output_size: int = 1,
    ) -> Output:
        """Check the points, and apply to each a function that gives `output_size` numbers."""
        name = "x" if inverse else "z"
        if inverse:
            points = tables.in_order(name, points, self.columns)
        array = checks.points(name, points, self.dim)
        if function is not log_prob_point:  # which is −inf at infinity
            checks.finite(name, array)
        checks.output(array.size // self.dim, output_size, "Pass fewer points at a time.")
        self.require(inverse=inverse)

        block = int(np.clip(MAX_NUMBERS_IN_BLOCK // output_size, 1, batching.BLOCK))
        return in_flow_precision(
            self, array, lambda: batching.map_points(function, self, array, block=block)
        )


def in_flow_precision(flow: object, given: object, call: Callable[[], Output]) -> Output:
    """`call()` in the caller's precision, or in float64 if the flow holds float64 arrays.

    Fits keep the location and scale of float64 data in float64, since a spread can be too small
    beside its mean for float32 to resolve. If the caller's JAX is in 32-bit mode, the results are
    then NumPy arrays, because JAX would silently round its own to float32.

    Args:
        flow: A pytree of the parameters.
        given: A pytree of the caller's arguments. Under `jit` the precision cannot be changed.
        call: The computation.
    """
    dtypes = (getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(flow))
    holds_float64 = any(dtype == np.float64 for dtype in dtypes)
    if precision.is_float64() or not holds_float64 or batching.is_tracing((flow, given)):
        return call()

    with jax.enable_x64(True):
        return jax.device_get(call())


def check_flow(flow: object, dim: int | None = None, *, of: str = "the target") -> Flow:
    """Refuse anything but a flow.

    Args:
        flow: What the user passed.
        dim: The dimension that it must have, if any.
        of: What has that dimension, for the error.
    """
    checks.instance("flow", flow, Flow, "Build one with flowlib.flows, or pass a Fit's .flow.")
    assert isinstance(flow, Flow)
    if dim is not None and flow.dim != dim:
        raise ValueError(
            f"flow has dimension {flow.dim} but {of} has {dim}. Build the flow with dim={dim}."
        )
    if _has_users_layer(flow) and not batching.is_tracing(flow):
        _check_log_det(flow)
    return flow


def _has_users_layer(flow: Flow) -> bool:
    """Whether any layer is of a class from outside the library, and so beyond its tests."""

    def is_users(node: object) -> bool:
        return isinstance(node, Flow) and not type(node).__module__.startswith("flowlib.")

    return any(map(is_users, jax.tree.leaves(flow, is_leaf=is_users)))


def _check_log_det(flow: Flow) -> None:
    """Refuse a flow whose log-determinant is not that of its own map.

    Samplers would correct for the wrong volume, and no diagnostic of their draws could show it.
    """
    z = np.random.default_rng(0).standard_normal((4, flow.dim))
    _, stated = jax.device_get(flow.forward_and_log_det(z))
    if stated.shape != (len(z),):
        raise ValueError(
            f"flow's forward_point gives a log-determinant of shape {stated.shape[1:]}. Sum it "
            "over the coordinates, so that it is one number."
        )
    if flow.dim > MAX_CHECKED_DIM:
        return

    exact = np.linalg.slogdet(np.asarray(flow.jacobian(z), float)).logabsdet
    is_wrong = np.abs(stated - exact) > LOG_DET_TOLERANCE * np.sqrt(flow.dim)
    if is_wrong.any():
        raise ValueError(
            f"flow's forward_point gives the log-determinant {stated[is_wrong][0]:.3g} at a point "
            f"where its Jacobian has {exact[is_wrong][0]:.3g}. It must return log |det ∂x/∂z|."
        )


def normal_log_prob(z: Values) -> Values:
    """The standard normal log density over the last axis."""
    dim = z.shape[-1]
    return -0.5 * (z**2).sum(-1) - 0.5 * dim * math.log(2 * math.pi)


def promote(flow: Tree, point: AnyArray) -> tuple[Tree, Array]:
    """A flow and a point as JAX arrays of one precision, the higher of the two.

    A compiled loop must give back the dtype that it was given, which mixed precisions would break.
    """
    flow = with_new_views(flow)
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(flow) if eqx.is_inexact_array(leaf)}
    dtype = jnp.result_type(point, *dtypes)

    def convert(leaf: AnyArray) -> Array:
        return jnp.asarray(leaf, dtype if eqx.is_inexact_array(leaf) else None)

    return jax.tree.map(convert, flow), jnp.asarray(point, dtype)


# Compiled code elsewhere in the library reaches a flow through the next three functions.


def forward_point(flow: Flow, z: Array) -> tuple[Array, Array]:
    """`flow.forward_point`, for a point of any precision."""
    flow, z = promote(flow, z)
    return flow.forward_point(z)


def inverse_point(flow: Flow, x: Array) -> tuple[Array, Array]:
    """`flow.inverse_point`, for a point of any precision."""
    flow, x = promote(flow, x)
    return flow.inverse_point(x)


def log_prob_point(flow: Flow, x: Array) -> Array:
    """`flow.log_prob_point`, for a point of any precision, and −inf at infinity."""
    flow, x = promote(flow, x)
    return jnp.where(jnp.isinf(x).any(), -jnp.inf, flow.log_prob_point(x))


class _Source(NamedTuple):
    """What all the draws of one call share."""

    flow: Flow
    key: Array
    callers_zero: np.ndarray
    """Carries the caller's dtype. Random numbers are drawn in it even if the flow computes in
    float64, so that a key gives the same draws inside `jit` and outside."""


def _sample_and_log_prob(source: _Source, index: Array) -> tuple[Array, Array]:
    """The draw whose number is the one entry of `index`."""
    key = jax.random.fold_in(source.key, index[0])
    flow, _ = promote(source.flow, jnp.zeros((), float))
    return flow.sample_point(key, source.callers_zero.dtype)


# The next three drop an output inside the compiled program, so that it is never computed.


def _sample(source: _Source, index: Array) -> Array:
    x, _ = _sample_and_log_prob(source, index)
    return x


def _forward(flow: Flow, z: Array) -> Array:
    x, _ = forward_point(flow, z)
    return x


def _inverse(flow: Flow, x: Array) -> Array:
    z, _ = inverse_point(flow, x)
    return z


def _forward_and_jacobian(flow: Flow, z: Array) -> tuple[Array, Array]:
    return value_and_jacobian(lambda z: _forward(flow, z), z)


def _inverse_and_jacobian(flow: Flow, x: Array) -> tuple[Array, Array]:
    return value_and_jacobian(lambda x: _inverse(flow, x), x)
