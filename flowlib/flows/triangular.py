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

from flowlib.flows.base import Flow, Values
from flowlib.flows.parts import Part, frozen
from flowlib.flows.splines import rational_quadratic
from flowlib.runtime import checks
from flowlib.runtime.arrays import AnyArray, namespace, times

MAX_DEPTH = 8  # levels of nonlinear dependence: see `Bends`
MAX_LOG_SCALE = 30.0
HINGES = (-1.2, 0.0, 1.2)  # where the hinge functions of `basis` turn upward
BASES = 3 + len(HINGES)  # functions of each coordinate in `basis`


def basis(u: Values) -> Values:
    """The functions from which regression features are made, along the last axis.

    They are 1, and then u, u², three hinges and log(1 + u²), each of every coordinate in turn. A
    hinge is a smooth max(u − knot, 0).
    """
    xp = namespace(u)
    hinges: list[Values] = [(u - knot + xp.sqrt((u - knot) ** 2 + 1)) / 2 for knot in HINGES]
    constant = xp.ones_like(u[..., :1])
    return xp.concatenate([constant, u, u**2, *hinges, xp.log1p(u**2)], axis=-1)


class Bends(Part):
    """The nonlinear terms m(u) and s(u) of a triangular map: two regressions on shared features."""

    factors: np.ndarray
    """Shaped (feature, 2). Each feature is the product of these two entries of `basis`."""
    mean: np.ndarray = frozen()
    """The coefficients of m, shaped (dim, feature)."""
    log_scale: np.ndarray = frozen()
    """The coefficients of s, shaped (dim, feature)."""
    levels: np.ndarray = frozen()
    """A number for each coordinate. Its m and s depend only on coordinates of lower levels."""
    depth: int = eqx.field(static=True, default=1)
    """A number above every level."""

    def __call__(self, u: Values) -> tuple[Array, Array]:
        """m(u) and s(u)."""
        functions = basis(u)
        features = functions[..., self.factors[:, 0]] * functions[..., self.factors[:, 1]]
        log_scale = times(self.log_scale, features).clip(-MAX_LOG_SCALE, MAX_LOG_SCALE)
        return times(self.mean, features), log_scale

    def check_loaded(self) -> None:
        checks.count("depth", self.depth, most=MAX_DEPTH)


class Triangular(Flow):
    """A regression of each standardised coordinate, u = (x − centre) / spread, on those before it:

        (unmix u)ᵢ = shiftᵢ + mᵢ(u) + exp(log_scaleᵢ + sᵢ(u)) gᵢ(zᵢ).

    `unmix` holds the linear terms, m and s are the nonlinear ones, and the spline g gives the noise
    its shape. Without m, s and g it is a Gaussian. Its arrays are tied to each other, so training
    by gradient descent moves only the centre.
    """

    centre: np.ndarray
    """The location of each coordinate of x."""
    spread: np.ndarray = frozen()
    """The scale of each coordinate of x."""
    mix: np.ndarray | None = frozen()
    """The inverse of `unmix`."""
    unmix: np.ndarray | None = frozen()
    """Lower triangular with a unit diagonal, or None for the identity."""
    shift: np.ndarray = frozen()
    """The intercepts."""
    log_scale: np.ndarray = frozen()
    """The intercepts of the noise's log-scale."""
    bends: Bends | None = frozen()
    """m and s, or None if they are zero."""
    knots: np.ndarray | None = frozen()
    """Of g, shaped (dim, knot, 3) as for `rational_quadratic`, or None for the identity."""

    @staticmethod
    def gaussian(mean: np.ndarray, factor: np.ndarray) -> "Triangular":
        """The map to a normal distribution.

        Args:
            mean: Its mean.
            factor: The Cholesky factor of its covariance, or a vector of standard deviations.
        """
        zeros = np.zeros_like(mean)
        if factor.ndim == 1:
            return Triangular(
                mean, factor, None, None, shift=zeros, log_scale=zeros, bends=None, knots=None
            )

        spread = np.linalg.norm(factor, axis=1)  # the marginal standard deviations
        scales = np.diag(factor) / spread  # the conditional ones, of u
        mix = factor / spread[:, None] / scales
        unmix = unit_inverse(mix)
        return Triangular(
            mean, spread, mix, unmix, shift=zeros, log_scale=np.log(scales), bends=None, knots=None
        )

    @property
    def dim(self) -> int:
        return self.centre.shape[-1]

    def forward_point(self, z: Values) -> tuple[Values, Values]:
        xp = namespace(self, z)
        noise, log_slope = self.apply_splines(z, inverse=False)
        u, s = self._solve(noise)
        log_det = xp.sum(log_slope + self.log_scale + s + xp.log(self.spread), axis=-1)
        return self.centre + self.spread * u, log_det

    def _solve(self, noise: AnyArray) -> tuple[Any, Any]:
        """The u whose noise is g(z), and s(u), in the array library of the arguments.

        m and s depend on u itself. They are zero at level 0, and each pass gets one more level
        right. So the cost grows with the depth, and not with the dimension.
        """
        xp = namespace(self, noise)
        bends = self.bends

        def u_given(m: Array | int, s: Array | int) -> AnyArray:
            unmixed = self.shift + m + xp.exp(self.log_scale + s) * noise
            return unmixed if self.mix is None else times(self.mix, unmixed)

        state = u_given(0, 0), xp.zeros_like(noise)
        if bends is None:
            return state

        def solve_level(
            level: Array | int, state: tuple[AnyArray, Array]
        ) -> tuple[AnyArray, Array]:
            # Coordinates that are not yet right are set to zero, so that none can overflow.
            u, _ = state
            m, s = bends(xp.where(bends.levels < level, u, 0))
            return u_given(m, s), s

        if xp is jnp:
            return jax.lax.fori_loop(1, bends.depth, solve_level, state)
        for level in range(1, bends.depth):
            state = solve_level(level, state)
        return state

    def inverse_point(self, x: Values) -> tuple[Values, Values]:
        z, log_slopes = self.inverse_by_coordinate(x)
        return z, log_slopes.sum(-1)

    def inverse_by_coordinate(self, x: Values) -> tuple[Values, Values]:
        """z, and log ∂zᵢ/∂xᵢ for each coordinate."""
        xp = namespace(self, x)
        location, log_scale = self.conditionals(x)
        noise = (x - location) * xp.exp(-log_scale)
        z, log_slope = self.apply_splines(noise, inverse=True)
        return z, log_slope - log_scale

    def conditionals(self, x: Values) -> tuple[Values, Values]:
        """The location and log-scale of each coordinate of x, given those before it."""
        u = (x - self.centre) / self.spread
        m, s = (0, 0) if self.bends is None else self.bends(u)
        off_diagonal = 0 if self.unmix is None else times(self.unmix, u) - u

        location = self.centre + self.spread * (self.shift + m - off_diagonal)
        log_scale = self.log_scale + s + namespace(self).log(self.spread)
        return location, log_scale

    def apply_splines(
        self, values: Values, *, inverse: bool, at: Array | slice = slice(None)
    ) -> tuple[Values, Values]:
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
