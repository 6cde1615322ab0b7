"""The flow interface. A family writes two methods for one point; the rest is added here."""

import abc
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.flows.parts import Part, trainable_mask
from flowlib.flows.roots import value_and_jacobian
from flowlib.runtime import batching, checks, precision, tables

if TYPE_CHECKING:
    from numpyro.distributions import Distribution
    from numpyro.distributions.transforms import Transform


class Flow(Part):
    """A bijection x = Φ(z) of ℝᵈ, with a standard normal base.

    Flows are immutable pytrees. Their public methods take points shaped (..., dim), and work under
    `jit`, `vmap` and `grad`. They compute in the wider of the caller's precision and their own.

        flow = flows.spline(key, 2)
        x, log_det = flow.forward_and_log_det(z)
    """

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

    def log_prob_point(self, x: Array) -> Array:
        """The log density at one point. Override it where there is a shorter way."""
        z, log_det = self.inverse_point(x)
        return normal_log_prob(z) + log_det

    def sample_point(self, key: Array, noise: Any) -> tuple[Array, Array]:
        """One draw and its log density, from random numbers of the dtype `noise`."""
        z = jax.random.normal(key, (self.dim,), noise).astype(float)
        x, log_det = self.forward_point(z)
        return x, normal_log_prob(z) - log_det

    def require(self, *, inverse: bool) -> None:
        """Raise if the concrete parameters do not allow the map in this direction."""

    def for_training(self) -> "Flow":
        """The same map, held so that every value of its trainable leaves is a bijection."""
        return self

    def after_training(self, rng: np.random.Generator) -> "Flow":
        """The flow with whatever training may have invalidated, such as a step count, renewed."""
        return self

    @property
    def num_params(self) -> int:
        """How many numbers training can change."""
        return sum(leaf.size for leaf in jax.tree.leaves(eqx.filter(self, trainable_mask(self))))

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of x's coordinates, if the flow was fitted to a table that had them.

        A table that is passed as x is then read by these names.
        """
        return None

    def forward(self, z: ArrayLike) -> Array:
        """x = Φ(z)."""
        return self._map(_forward, z, inverse=False)

    def inverse(self, x: ArrayLike) -> Array:
        """z = Φ⁻¹(x)."""
        return self._map(_inverse, x, inverse=True)

    def forward_and_log_det(self, z: ArrayLike) -> tuple[Array, Array]:
        """Φ(z) and log |det ∂x/∂z|."""
        return self._map(forward_point, z, inverse=False)

    def inverse_and_log_det(self, x: ArrayLike) -> tuple[Array, Array]:
        """Φ⁻¹(x) and log |det ∂z/∂x|."""
        return self._map(inverse_point, x, inverse=True)

    def jacobian(self, z: ArrayLike) -> Array:
        """∂x/∂z, shaped (..., dim, dim)."""
        return self.forward_and_jacobian(z)[1]

    def inverse_jacobian(self, x: ArrayLike) -> Array:
        """∂z/∂x, shaped (..., dim, dim)."""
        return self.inverse_and_jacobian(x)[1]

    def forward_and_jacobian(self, z: ArrayLike) -> tuple[Array, Array]:
        """Φ(z) and ∂x/∂z."""
        return self._map(_forward_and_jacobian, z, inverse=False, width=self.dim**2)

    def inverse_and_jacobian(self, x: ArrayLike) -> tuple[Array, Array]:
        """Φ⁻¹(x) and ∂z/∂x."""
        return self._map(_inverse_and_jacobian, x, inverse=True, width=self.dim**2)

    def log_prob(self, x: ArrayLike) -> Array:
        """The flow's log density."""
        return self._map(log_prob_point, x, inverse=True)

    def sample(self, key: Array, n: int) -> Array:
        """n draws, shaped (n, dim)."""
        return self._draw(_sample, key, n)

    def sample_and_log_prob(self, key: Array, n: int) -> tuple[Array, Array]:
        """n draws and their log densities, with no inversion."""
        return self._draw(_sample_and_log_prob, key, n)

    def to_transform(self) -> "Transform":
        """The map as a NumPyro `Transform` of real vectors."""
        from flowlib.flows.interop import FlowTransform

        return FlowTransform(self)

    def to_distribution(self) -> "Distribution":
        """The flow as a NumPyro `Distribution` with event shape (dim,)."""
        from flowlib.flows.interop import FlowDistribution

        return FlowDistribution(self)

    def _draw(self, function: Any, key: Array, n: int) -> Any:
        self.require(inverse=False)
        key, n = checks.key(key), checks.draws("n", n, self.dim)
        # The noise is in the caller's precision, so a key gives the same draws inside `jit`.
        shared = self, key, np.zeros((), jnp.result_type(float))
        numbers = np.arange(n, dtype=np.uint32)[:, None]
        return in_own_precision(self, key, lambda: batching.map_points(function, shared, numbers))

    def _map(self, function: Any, points: ArrayLike, *, inverse: bool, width: int = 1) -> Any:
        name = "x" if inverse else "z"
        if inverse:
            points = tables.in_order(name, points, self.columns)
        array = checks.points(name, points, self.dim)
        if function is not log_prob_point:  # which is −inf at infinity
            checks.finite(name, array)
        checks.output(array.size // self.dim, width, "Pass fewer points at a time.")
        self.require(inverse=inverse)
        block = int(np.clip(2**20 // width, 1, batching.BLOCK))
        return in_own_precision(
            self, array, lambda: batching.map_points(function, self, array, block=block)
        )


def in_own_precision(flow: Any, given: Any, call: Callable[[], Any]) -> Any:
    """`call()` in the caller's precision, or in float64 if the flow holds float64 arrays.

    Outside 64-bit mode it then gives NumPy arrays, which JAX would not silently narrow. Fits keep
    the units of float64 data in float64, since a spread can be too small beside its mean for less.
    """
    holds_wide = any(getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(flow))
    if precision.is_float64() or not holds_wide or batching.is_tracing((flow, given)):
        return call()
    with jax.enable_x64(True):
        return jax.device_get(call())


def check_flow(flow: Any, dim: int | None = None, *, of: str = "the target") -> Flow:
    """Refuse anything but a flow, of the given dimension if there is one."""
    checks.instance("flow", flow, Flow, "Build one with flowlib.flows, or pass a Fit's .flow.")
    if dim is not None and flow.dim != dim:
        raise ValueError(
            f"flow has dimension {flow.dim} but {of} has {dim}. Build the flow with dim={dim}."
        )
    return flow


def normal_log_prob(z: Any) -> Any:
    """The standard normal log density over the last axis."""
    return -0.5 * (z**2).sum(-1) - 0.5 * z.shape[-1] * math.log(2 * math.pi)


def promote(flow: Any, point: Any) -> tuple[Any, Array]:
    """A flow and a point in one precision, the wider of the two, so that loops keep a dtype."""
    floats = [leaf for leaf in jax.tree.leaves(flow) if eqx.is_inexact_array(leaf)]
    dtype = jnp.result_type(point, *{leaf.dtype for leaf in floats})
    cast = jax.tree.map(lambda a: jnp.asarray(a, dtype if eqx.is_inexact_array(a) else None), flow)
    return cast, jnp.asarray(point, dtype)


# Compiled code elsewhere in the library reaches a flow through these.
def forward_point(flow: Flow, z: Array) -> tuple[Array, Array]:
    flow, z = promote(flow, z)
    return flow.forward_point(z)


def inverse_point(flow: Flow, x: Array) -> tuple[Array, Array]:
    flow, x = promote(flow, x)
    return flow.inverse_point(x)


def log_prob_point(flow: Flow, x: Array) -> Array:
    flow, x = promote(flow, x)
    return jnp.where(jnp.isinf(x).any(), -jnp.inf, flow.log_prob_point(x))


def _sample_and_log_prob(shared: tuple[Flow, Array, Array], number: Array) -> tuple[Array, Array]:
    flow, key, noise = shared
    key = jax.random.fold_in(key, number[0])
    return promote(flow, jnp.zeros((), float))[0].sample_point(key, noise.dtype)


# A log-determinant that is dropped inside the compiled program is never computed.
def _forward(flow: Flow, z: Array) -> Array:
    return forward_point(flow, z)[0]


def _inverse(flow: Flow, x: Array) -> Array:
    return inverse_point(flow, x)[0]


def _sample(shared: tuple[Flow, Array, Array], number: Array) -> Array:
    return _sample_and_log_prob(shared, number)[0]


def _forward_and_jacobian(flow: Flow, z: Array) -> tuple[Array, Array]:
    return value_and_jacobian(lambda z: _forward(flow, z), z)


def _inverse_and_jacobian(flow: Flow, x: Array) -> tuple[Array, Array]:
    return value_and_jacobian(lambda x: _inverse(flow, x), x)
