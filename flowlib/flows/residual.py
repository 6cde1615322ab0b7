"""Planar and radial layers (Rezende and Mohamed 2015, arXiv:1505.05770).

Each comes in two forms. `Planar` and `Radial` hold the paper's parameters, of which only some
values give a bijection. `PlanarLayer` and `RadialLayer` hold unconstrained parameters, of which
every value does. Training uses the second form.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.flows import roots
from flowlib.flows.base import Flow
from flowlib.flows.compose import Stack, check_num_layers
from flowlib.flows.network import normal
from flowlib.flows.parts import assemble
from flowlib.runtime import checks
from flowlib.runtime.arrays import AnyArray, namespace

MIN_SLOPE = 1e-2  # of a trainable layer, which keeps its inverse well conditioned
SOFTPLUS_OFFSET = float(np.log(np.expm1(1 - MIN_SLOPE)))  # makes _constrain(0) equal to 1


def planar(key: Array, dim: int, *, num_layers: int = 16) -> Flow:
    """An untrained stack of layers z + u tanh(wᵀz + b). It stays invertible however it is trained.

    Args:
        key: For the starting weights.
        dim: The number of coordinates.
        num_layers: The number of layers. Each expands or contracts space about one hyperplane.
    """
    rng = checks.generator(key)
    dim = checks.dimension(dim)

    def random_layer() -> PlanarLayer:
        u = normal(rng, (dim,), 0.1)
        w = normal(rng, (dim,), dim**-0.5)
        b = normal(rng, (), 1)
        return PlanarLayer(u, w, b)

    return Stack([random_layer() for _ in range(check_num_layers(num_layers))])


def radial(key: Array, dim: int, *, num_layers: int = 16) -> Flow:
    """An untrained stack of layers z + β(z − z₀)/(α + ‖z − z₀‖). It stays invertible in training.

    Args:
        key: For the starting weights.
        dim: The number of coordinates.
        num_layers: The number of layers. Each expands or contracts space about one point.
    """
    rng = checks.generator(key)
    dim = checks.dimension(dim)

    def random_layer() -> RadialLayer:
        z0 = normal(rng, (dim,), 1)
        raw_alpha = normal(rng, (), 0.1)
        raw_slope = normal(rng, (), 0.1)
        return RadialLayer(z0, raw_alpha, raw_slope)

    return Stack([random_layer() for _ in range(check_num_layers(num_layers))])


class Planar(Flow):
    """f(z) = z + u tanh(wᵀz + b), with exactly these parameters. It is invertible if wᵀu > −1.

        flows.Planar(1, 2, 3).forward([1.0])  # 1 + tanh 5

    Args:
        u: The direction in which points move: a vector, or in one dimension a number.
        w: The normal of the hyperplane wᵀz + b = 0, of the same length.
        b: The hyperplane's offset.
    """

    u: AnyArray
    w: AnyArray
    b: AnyArray

    def __init__(self, u: ArrayLike, w: ArrayLike, b: ArrayLike) -> None:
        self.u = _check_vector("u", u)
        self.w = _check_vector("w", w)
        self.b = _check_scalar("b", b)
        if self.u.shape != self.w.shape:
            raise ValueError(
                f"u and w must have the same length; got {len(self.u)} and {len(self.w)}."
            )

    @classmethod
    def random(cls, key: Array, dim: int) -> "Planar":
        """A function with standard normal parameters. It need not be invertible.

        Args:
            key: A JAX random key.
            dim: The number of coordinates.
        """
        return cls.from_params(cls.draw(checks.generator(key), checks.dimension(dim)))

    @staticmethod
    def positive(dim: int) -> np.ndarray:
        """Which entries of (u, w, b) must be positive: none."""
        return np.zeros(2 * dim + 1, bool)

    @staticmethod
    def draw(rng: np.random.Generator, dim: int) -> np.ndarray:
        """A random vector (u, w, b)."""
        return normal(rng, (2 * dim + 1,), 1)

    @classmethod
    def from_params(cls, params: AnyArray) -> "Planar":
        """The function of (u, w, b) along the last axis, unchecked."""
        dim = params.shape[-1] // 2
        return assemble(cls, u=params[..., :dim], w=params[..., dim:-1], b=params[..., -1])

    @property
    def params(self) -> Array:
        """(u, w, b) along the last axis."""
        return jnp.concatenate([self.u, self.w, self.b[..., None]], axis=-1)

    @property
    def dim(self) -> int:
        return self.u.shape[-1]

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        activation = jnp.tanh(jnp.sum(self.w * z) + self.b)
        x = z + self.u * activation

        # The Jacobian is the identity plus a matrix of rank one.
        determinant = 1 + jnp.sum(self.w * self.u) * (1 - activation**2)
        return x, jnp.log(jnp.abs(determinant))

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        # The one unknown is a = wᵀz + b, which solves a + wᵀu tanh(a) = wᵀx + b.
        w_dot_u = jnp.sum(self.w * self.u)
        right_side = jnp.sum(self.w * x) + self.b

        def residual(a: Array) -> Array:
            return a + w_dot_u * jnp.tanh(a) - right_side

        radius = jnp.abs(w_dot_u) + 1  # brackets the root, since |tanh| < 1

        def solve() -> Array:
            return roots.bracketed(residual, right_side - radius, right_side + radius)

        a = roots.implicit(residual, right_side, solve)
        z = jnp.where(w_dot_u > -1, x - self.u * jnp.tanh(a), jnp.nan)
        _, log_det = self.forward_point(z)
        return z, -log_det

    def require(self, *, inverse: bool) -> None:
        if not inverse or checks.is_traced(self):
            return
        w_dot_u = np.dot(self.w, self.u)
        if w_dot_u <= -1:
            raise ValueError(
                f"This planar function has no inverse: wᵀu is {w_dot_u:.3g}, and must be above −1. "
                "Change u, or use flows.planar, which stays invertible."
            )

    def for_training(self) -> Flow:
        self.require(inverse=True)
        w_dot_u = jnp.sum(self.w * self.u)
        change = _unconstrain(1 + w_dot_u) - w_dot_u
        return PlanarLayer(_move_along(self.u, self.w, change), self.w, self.b)


class Radial(Flow):
    """f(z) = z + β(z − z₀)/(α + ‖z − z₀‖), with exactly these parameters. Invertible if β > −α.

        flows.Radial(0, 1, 2).forward([1.0])  # 2

    Args:
        z0: The centre: a vector, or in one dimension a number.
        alpha: A positive number, the radius within which most of the distortion lies.
        beta: How far distant points move away from the centre, or toward it if negative.
    """

    z0: AnyArray
    signed_alpha: AnyArray
    """α is its absolute value, so that training inside a coupling cannot make α negative."""
    beta: AnyArray

    def __init__(self, z0: ArrayLike, alpha: ArrayLike, beta: ArrayLike) -> None:
        self.z0 = _check_vector("z0", z0)
        self.beta = _check_scalar("beta", beta)
        self.signed_alpha = _check_scalar("alpha", alpha)
        if not checks.is_traced(self.signed_alpha) and self.signed_alpha <= 0:
            raise ValueError(f"alpha must be positive; got {float(self.signed_alpha):g}.")

    @classmethod
    def random(cls, key: Array, dim: int) -> "Radial":
        """A function with α uniform on (0, 1), the rest standard normal. It need not be invertible.

        Args:
            key: A JAX random key.
            dim: The number of coordinates.
        """
        return cls.from_params(cls.draw(checks.generator(key), checks.dimension(dim)))

    @staticmethod
    def positive(dim: int) -> np.ndarray:
        """Which entries of (z₀, α, β) must be positive: α."""
        return np.arange(dim + 2) == dim

    @staticmethod
    def draw(rng: np.random.Generator, dim: int) -> np.ndarray:
        """A random vector (z₀, α, β)."""
        params = normal(rng, (dim + 2,), 1)
        params[dim] = 1 - rng.random()  # α, which this cannot make zero
        return params

    @classmethod
    def from_params(cls, params: AnyArray) -> "Radial":
        """The function of (z₀, α, β) along the last axis, unchecked."""
        return assemble(
            cls, z0=params[..., :-2], signed_alpha=params[..., -2], beta=params[..., -1]
        )

    @property
    def alpha(self) -> AnyArray:
        """α."""
        return namespace(self.signed_alpha).abs(self.signed_alpha)

    @property
    def params(self) -> Array:
        """(z₀, α, β) along the last axis."""
        return jnp.concatenate([self.z0, self.alpha[..., None], self.beta[..., None]], axis=-1)

    @property
    def dim(self) -> int:
        return self.z0.shape[-1]

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        denominator = self.alpha + _norm(z - self.z0)

        # The Jacobian has one eigenvalue along the radius, and dim − 1 equal ones across it.
        across = 1 + self.beta / denominator
        along = 1 + self.alpha * self.beta / denominator**2
        log_det = (self.dim - 1) * jnp.log(jnp.abs(across)) + jnp.log(jnp.abs(along))
        return z + self.beta * (z - self.z0) / denominator, log_det

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        # With R = ‖x − z₀‖, the radius r = ‖z − z₀‖ solves r² + (α + β − R) r − αR = 0. Of the two
        # forms of the quadratic formula, the one that has no cancellation is used.
        x_radius = _norm(x - self.z0)
        linear = self.alpha + self.beta - x_radius
        total = jnp.sqrt(linear**2 + 4 * self.alpha * x_radius) + jnp.abs(linear)
        z_radius = jnp.where(linear > 0, 2 * self.alpha * x_radius / total, total / 2)

        z = x - self.beta * (x - self.z0) / (self.alpha + self.beta + z_radius)
        z = jnp.where(self.beta > -self.alpha, z, jnp.nan)
        _, log_det = self.forward_point(z)
        return z, -log_det

    def require(self, *, inverse: bool) -> None:
        if not inverse or checks.is_traced(self):
            return
        # In NumPy, because inside a caller's `jit` JAX would trace even these constants.
        alpha = abs(np.asarray(self.signed_alpha))
        beta = np.asarray(self.beta)
        if beta <= -alpha:
            raise ValueError(
                f"This radial function has no inverse: beta is {beta:.3g}, and must be above "
                f"−alpha = {-alpha:.3g}. Raise beta, or use flows.radial, which stays invertible."
            )

    def for_training(self) -> Flow:
        self.require(inverse=True)
        raw_alpha = _unconstrain(self.alpha)
        raw_slope = _unconstrain(1 + self.beta / self.alpha)
        return RadialLayer(self.z0, raw_alpha, raw_slope)


class _Constrained(Flow):
    """A layer whose unconstrained parameters always give an invertible function."""

    def function(self) -> Flow:
        """The `Planar` or `Radial` that these parameters stand for."""
        raise NotImplementedError

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        return self.function().forward_point(z)

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        return self.function().inverse_point(x)

    def after_training(self, rng: np.random.Generator) -> Flow:
        return self.function()


class PlanarLayer(_Constrained):
    """z + û tanh(wᵀz + b), where û is u moved along w so that wᵀû > −1."""

    u: AnyArray
    """Unconstrained. wᵀu determines the slope across the hyperplane, 1 + wᵀû."""
    w: AnyArray
    """The normal of the hyperplane."""
    b: AnyArray
    """The hyperplane's offset."""

    @property
    def dim(self) -> int:
        return self.u.shape[-1]

    def function(self) -> Flow:
        raw_slope = jnp.sum(self.w * self.u)
        change = _constrain(raw_slope) - 1 - raw_slope
        return assemble(Planar, u=_move_along(self.u, self.w, change), w=self.w, b=self.b)


class RadialLayer(_Constrained):
    """z + β(z − z₀)/(α + ‖z − z₀‖), with both α and the slope at z₀ kept positive."""

    z0: AnyArray
    """The centre."""
    raw_alpha: AnyArray
    """α, unconstrained."""
    raw_slope: AnyArray
    """The slope at the centre, 1 + β/α, unconstrained."""

    @property
    def dim(self) -> int:
        return self.z0.shape[-1]

    def function(self) -> Flow:
        alpha = _constrain(self.raw_alpha)
        beta = alpha * (_constrain(self.raw_slope) - 1)
        return assemble(Radial, z0=self.z0, signed_alpha=alpha, beta=beta)


def _constrain(raw: AnyArray) -> Array:
    """An increasing map from all of ℝ to the numbers above `MIN_SLOPE`, which takes 0 to 1."""
    return MIN_SLOPE + jax.nn.softplus(raw + SOFTPLUS_OFFSET)


def _unconstrain(value: AnyArray) -> Array:
    """The inverse of `_constrain`. A value that is too small is first raised into its range."""
    excess = jnp.maximum(value - MIN_SLOPE, 1e-4)
    return excess + jnp.log(-jnp.expm1(-excess)) - SOFTPLUS_OFFSET


def _move_along(u: AnyArray, w: AnyArray, change: Array) -> AnyArray:
    """u, moved along w so that wᵀu grows by `change`."""
    direction = w / (jnp.sum(w**2) + 1e-12)
    return u + change * direction


def _norm(vector: Array) -> Array:
    """The Euclidean length, with a gradient of zero rather than NaN at the origin."""
    square = jnp.sum(vector**2)
    is_positive = square > 0
    # The branch that is not taken is differentiated too, so it must not take the root of zero.
    safe_square = jnp.where(is_positive, square, 1)
    return jnp.where(is_positive, jnp.sqrt(safe_square), 0)


def _check_vector(name: str, value: ArrayLike) -> AnyArray:
    array = checks.finite(name, value)
    if array.ndim > 1 or array.size == 0:
        raise ValueError(f"{name} must be a number or a vector; got shape {array.shape}.")
    return array.reshape(-1)


def _check_scalar(name: str, value: ArrayLike) -> AnyArray:
    array = checks.finite(name, value)
    if array.size != 1:
        raise ValueError(f"{name} must be one number; got shape {array.shape}.")
    return array.reshape(())
