"""Planar and radial layers (Rezende and Mohamed 2015, arXiv:1505.05770)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.flows import roots
from flowlib.flows.base import Flow
from flowlib.flows.compose import Stack, check_depth
from flowlib.flows.network import normal
from flowlib.flows.parts import assemble
from flowlib.runtime import checks

MARGIN = 1e-2  # the least slope of a trainable layer, which keeps its inverse well conditioned
ONE = float(np.log(np.expm1(1 - MARGIN)))  # _slope(0) is 1


def planar(key: Array, dim: int, *, num_layers: int = 16) -> Flow:
    """A stack of planar layers that stays invertible however it is trained."""
    rng, dim = checks.generator(key), checks.dimension(dim)
    return Stack(
        [
            PlanarLayer(
                normal(rng, (dim,), 0.1), normal(rng, (dim,), dim**-0.5), normal(rng, (), 1)
            )
            for _ in check_depth(num_layers)
        ]
    )


def radial(key: Array, dim: int, *, num_layers: int = 16) -> Flow:
    """A stack of radial layers that stays invertible however it is trained."""
    rng, dim = checks.generator(key), checks.dimension(dim)
    return Stack(
        [
            RadialLayer(normal(rng, (dim,), 1), normal(rng, (), 0.1), normal(rng, (), 0.1))
            for _ in check_depth(num_layers)
        ]
    )


class Planar(Flow):
    """f(z) = z + u tanh(wᵀz + b), with exactly these parameters. Invertible if wᵀu > −1.

    flows.Planar(1, 2, 3).forward([1.0])  # 1 + tanh 5
    """

    u: Any
    w: Any
    b: Any

    def __init__(self, u: ArrayLike, w: ArrayLike, b: ArrayLike) -> None:
        self.u, self.w, self.b = _vector("u", u), _vector("w", w), _scalar("b", b)
        if self.u.shape != self.w.shape:
            raise ValueError(
                f"u and w must have the same length; got {len(self.u)} and {len(self.w)}."
            )

    @classmethod
    def random(cls, key: Array, dim: int) -> "Planar":
        """A function with standard normal parameters. It need not be invertible."""
        return cls.from_params(cls.draw(checks.generator(key), checks.dimension(dim)))

    @staticmethod
    def positive(dim: int) -> np.ndarray:
        """Which entries of (u, w, b) must be positive: none."""
        return np.zeros(2 * dim + 1, bool)

    @staticmethod
    def draw(rng: np.random.Generator, dim: int) -> np.ndarray:
        """Random flat parameters."""
        return normal(rng, (2 * dim + 1,), 1)

    @classmethod
    def from_params(cls, params: Any) -> "Planar":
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
        bend = jnp.tanh(jnp.sum(self.w * z) + self.b)
        return z + self.u * bend, jnp.log(jnp.abs(1 + jnp.sum(self.w * self.u) * (1 - bend**2)))

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        gain, goal = jnp.sum(self.w * self.u), jnp.sum(self.w * x) + self.b

        def gap(a: Array) -> Array:
            return a + gain * jnp.tanh(a) - goal

        reach = jnp.abs(gain) + 1
        a = roots.implicit(gap, goal, lambda: roots.bracketed(gap, goal - reach, goal + reach))
        z = jnp.where(gain > -1, x - self.u * jnp.tanh(a), jnp.nan)
        return z, -self.forward_point(z)[1]

    def require(self, *, inverse: bool) -> None:
        if inverse and not checks.is_traced(self) and (gain := np.dot(self.w, self.u)) <= -1:
            raise ValueError(
                f"This planar function has no inverse: wᵀu is {gain:.3g}, and must be above −1. "
                "Change u, or use flows.planar, which stays invertible."
            )

    def for_training(self) -> Flow:
        self.require(inverse=True)
        gain = jnp.sum(self.w * self.u)
        return PlanarLayer(self.u + (_raw(1 + gain) - gain) * _dual(self.w), self.w, self.b)


class Radial(Flow):
    """f(z) = z + β(z − z₀)/(α + ‖z − z₀‖), with α > 0. Invertible if β > −α.

    flows.Radial(0, 1, 2).forward([1.0])  # 2
    """

    z0: Any
    signed_alpha: Any  # α is its size, so training inside a coupling cannot make α negative
    beta: Any

    def __init__(self, z0: ArrayLike, alpha: ArrayLike, beta: ArrayLike) -> None:
        self.z0, self.beta = _vector("z0", z0), _scalar("beta", beta)
        self.signed_alpha = _scalar("alpha", alpha)
        if not checks.is_traced(self.signed_alpha) and self.signed_alpha <= 0:
            raise ValueError(f"alpha must be positive; got {float(self.signed_alpha):g}.")

    @classmethod
    def random(cls, key: Array, dim: int) -> "Radial":
        """A function with α uniform on (0, 1), the rest standard normal. It may not invert."""
        return cls.from_params(cls.draw(checks.generator(key), checks.dimension(dim)))

    @staticmethod
    def positive(dim: int) -> np.ndarray:
        """Which entries of (z₀, α, β) must be positive: α."""
        return np.arange(dim + 2) == dim

    @staticmethod
    def draw(rng: np.random.Generator, dim: int) -> np.ndarray:
        """Random flat parameters."""
        params = normal(rng, (dim + 2,), 1)
        params[dim] = 1 - rng.random()
        return params

    @classmethod
    def from_params(cls, params: Any) -> "Radial":
        """The function of (z₀, α, β) along the last axis, unchecked."""
        return assemble(
            cls, z0=params[..., :-2], signed_alpha=params[..., -2], beta=params[..., -1]
        )

    @property
    def alpha(self) -> Any:
        """α."""
        return abs(self.signed_alpha)

    @property
    def params(self) -> Array:
        """(z₀, α, β) along the last axis."""
        return jnp.concatenate([self.z0, self.alpha[..., None], self.beta[..., None]], axis=-1)

    @property
    def dim(self) -> int:
        return self.z0.shape[-1]

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        span = self.alpha + _norm(z - self.z0)
        across, along = 1 + self.beta / span, 1 + self.alpha * self.beta / span**2
        log_det = (self.dim - 1) * jnp.log(jnp.abs(across)) + jnp.log(jnp.abs(along))
        return z + self.beta * (z - self.z0) / span, log_det

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        # The radius r solves r² + (α + β − R) r − αR = 0. Each branch avoids cancellation.
        image = _norm(x - self.z0)
        linear = self.alpha + self.beta - image
        total = jnp.sqrt(linear**2 + 4 * self.alpha * image) + jnp.abs(linear)
        radius = jnp.where(linear > 0, 2 * self.alpha * image / total, total / 2)
        z = x - self.beta * (x - self.z0) / (self.alpha + self.beta + radius)
        z = jnp.where(self.beta > -self.alpha, z, jnp.nan)
        return z, -self.forward_point(z)[1]

    def require(self, *, inverse: bool) -> None:
        if inverse and not checks.is_traced(self):
            alpha, beta = abs(np.asarray(self.signed_alpha)), np.asarray(self.beta)
            if beta <= -alpha:
                raise ValueError(
                    f"This radial function has no inverse: beta is {beta:.3g}, and must be above "
                    f"−alpha = {-alpha:.3g}. Raise beta, or use flows.radial, which stays "
                    "invertible."
                )

    def for_training(self) -> Flow:
        self.require(inverse=True)
        return RadialLayer(self.z0, _raw(self.alpha), _raw(1 + self.beta / self.alpha))


class _Constrained(Flow):
    """A layer whose free parameters always give an invertible function."""

    def function(self) -> Flow:
        raise NotImplementedError

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        return self.function().forward_point(z)

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        return self.function().inverse_point(x)

    def after_training(self, rng: np.random.Generator) -> Flow:
        return self.function()


class PlanarLayer(_Constrained):
    """A planar function whose u is corrected along w so that wᵀu > −1."""

    u: Any
    w: Any
    b: Any

    @property
    def dim(self) -> int:
        return self.u.shape[-1]

    def function(self) -> Flow:
        raw = jnp.sum(self.w * self.u)
        u = self.u + (_slope(raw) - 1 - raw) * _dual(self.w)
        return assemble(Planar, u=u, w=self.w, b=self.b)


class RadialLayer(_Constrained):
    """A radial function held as α and its slope at the centre, 1 + β/α, both kept positive."""

    z0: Any
    raw_alpha: Any
    raw_slope: Any

    @property
    def dim(self) -> int:
        return self.z0.shape[-1]

    def function(self) -> Flow:
        alpha = _slope(self.raw_alpha)
        beta = alpha * (_slope(self.raw_slope) - 1)
        return assemble(Radial, z0=self.z0, signed_alpha=alpha, beta=beta)


def _slope(raw: Array) -> Array:
    return MARGIN + jax.nn.softplus(raw + ONE)


def _raw(slope: Array) -> Array:
    excess = jnp.maximum(slope - MARGIN, 1e-4)
    return excess + jnp.log(-jnp.expm1(-excess)) - ONE


def _dual(w: Array) -> Array:
    return w / (jnp.sum(w**2) + 1e-12)


def _norm(v: Array) -> Array:
    """‖v‖, with gradient zero rather than NaN at v = 0."""
    square = jnp.sum(v**2)
    return jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)


def _vector(name: str, value: ArrayLike) -> Any:
    array = checks.finite(name, value)
    if array.ndim > 1 or array.size == 0:
        raise ValueError(f"{name} must be a number or a vector; got shape {array.shape}.")
    return array.reshape(-1)


def _scalar(name: str, value: ArrayLike) -> Any:
    array = checks.finite(name, value)
    if array.size != 1:
        raise ValueError(f"{name} must be one number; got shape {array.shape}.")
    return array.reshape(())
