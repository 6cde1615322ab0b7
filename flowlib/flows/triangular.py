"""Triangular maps: each coordinate gets a location, a scale and a shape, given those before it.

They are fitted by regression, which compares many of them. So besides one point in JAX, their
methods take NumPy arrays of any number of points, and then compile nothing.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import solve_triangular

from flowlib.flows.base import Flow
from flowlib.flows.parts import Part, frozen
from flowlib.flows.splines import rational_quadratic
from flowlib.runtime import checks
from flowlib.runtime.arrays import namespace, times

MAX_DEPTH = 8
MAX_LOG_SCALE = 30.0
HINGES = (-1.2, 0.0, 1.2)
BASES = 3 + len(HINGES)  # functions of each coordinate in `basis`


def basis(u: Any) -> Any:
    """1, then u, u², three smooth hinges and log(1 + u²) of each coordinate, on the last axis."""
    xp = namespace(u)
    hinges = [(u - knot + xp.sqrt((u - knot) ** 2 + 1)) / 2 for knot in HINGES]
    return xp.concatenate([xp.ones_like(u[..., :1]), u, u**2, *hinges, xp.log1p(u**2)], axis=-1)


class Bends(Part):
    """How each coordinate's mean and log-scale depend, not linearly, on earlier ones."""

    factors: Any  # (features, 2): each feature is a product of two entries of `basis`
    mean: Any = frozen()  # (dim, features)
    log_scale: Any = frozen()  # (dim, features)
    levels: Any = frozen()  # a coordinate bends with coordinates of lower levels only
    depth: int = eqx.field(static=True, default=1)  # above every level

    def __call__(self, u: Array) -> tuple[Array, Array]:
        table = basis(u)
        features = table[..., self.factors[:, 0]] * table[..., self.factors[:, 1]]
        log_scale = times(self.log_scale, features).clip(-MAX_LOG_SCALE, MAX_LOG_SCALE)
        return times(self.mean, features), log_scale

    def check_loaded(self) -> None:
        checks.count("depth", self.depth, most=MAX_DEPTH)


class Triangular(Flow):
    """With u = (x − centre)/spread: (unmix u)ᵢ = shiftᵢ + mᵢ(u) + exp(log_scaleᵢ + sᵢ(u)) gᵢ(zᵢ).

    `unmix` is lower triangular with a unit diagonal, and `mix` is its inverse; both are None for
    the identity. m and s come from `bends`, and g is a spline through `knots`. Without those two
    it is a Gaussian. Its arrays are tied to each other, so training moves only the centre.
    """

    centre: Any
    spread: Any = frozen()
    mix: Any = frozen()
    unmix: Any = frozen()
    shift: Any = frozen()
    log_scale: Any = frozen()
    bends: Bends | None = frozen()
    knots: Any = frozen()  # None, or (dim, knots, 3): inputs, outputs and slopes

    @staticmethod
    def gaussian(mean: np.ndarray, factor: np.ndarray) -> "Triangular":
        """The normal with this mean, and this Cholesky factor or these standard deviations."""
        zeros = np.zeros_like(mean)
        if factor.ndim == 1:
            return Triangular(mean, factor, None, None, zeros, zeros, None, None)
        spread = np.linalg.norm(factor, axis=1)
        scales = np.diag(factor) / spread
        mix = factor / spread[:, None] / scales
        return Triangular(mean, spread, mix, unit_inverse(mix), zeros, np.log(scales), None, None)

    @property
    def dim(self) -> int:
        return self.centre.shape[-1]

    def forward_point(self, z: Any) -> tuple[Any, Any]:
        xp = namespace(self, z)
        noise, log_slope = self.shape(z, inverse=False)

        def solve(mean: Any, extra: Any) -> Array:
            residual = self.shift + mean + xp.exp(self.log_scale + extra) * noise
            return residual if self.mix is None else times(self.mix, residual)

        def sweep(level: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
            assert self.bends is not None
            mean, extra = self.bends(xp.where(self.bends.levels < level, state[0], 0))
            return solve(mean, extra), extra

        # Each sweep settles one more level, so the cost is the depth and not the dimension.
        state = solve(0, 0), xp.zeros_like(z)
        if self.bends is not None and xp is jnp:
            state = jax.lax.fori_loop(1, self.bends.depth, sweep, state)
        elif self.bends is not None:
            for level in range(1, self.bends.depth):
                state = sweep(level, state)
        u, extra = state
        log_det = xp.sum(log_slope + self.log_scale + extra + xp.log(self.spread), axis=-1)
        return self.centre + self.spread * u, log_det

    def inverse_point(self, x: Any) -> tuple[Any, Any]:
        z, log_slopes = self.inverse_by_coordinate(x)
        return z, log_slopes.sum(-1)

    def inverse_by_coordinate(self, x: Array) -> tuple[Array, Array]:
        """z, and log ∂zᵢ/∂xᵢ for each coordinate."""
        location, log_scale = self.conditionals(x)
        noise = (x - location) * namespace(self, x).exp(-log_scale)
        z, log_slope = self.shape(noise, inverse=True)
        return z, log_slope - log_scale

    def conditionals(self, x: Array) -> tuple[Array, Array]:
        """The location and log-scale of each coordinate, given those before it."""
        u = (x - self.centre) / self.spread
        mean, extra = (0, 0) if self.bends is None else self.bends(u)
        earlier = 0 if self.unmix is None else times(self.unmix, u) - u
        location = self.centre + self.spread * (self.shift + mean - earlier)
        return location, self.log_scale + extra + namespace(self).log(self.spread)

    def shape(self, values: Array, *, inverse: bool, at: Any = slice(None)) -> tuple[Array, Array]:
        """g or its inverse for the coordinates `at`, with the log of its slope."""
        if self.knots is None:
            return values, namespace(values).zeros_like(values)
        return rational_quadratic(values, self.knots[at], inverse=inverse)


def unit_inverse(unit_lower: np.ndarray) -> np.ndarray:
    """The inverse of a lower triangular matrix with ones on its diagonal."""
    identity = np.eye(len(unit_lower))
    return solve_triangular(
        unit_lower, identity, lower=True, unit_diagonal=True, check_finite=False
    )
