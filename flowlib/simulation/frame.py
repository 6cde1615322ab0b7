"""The standard coordinates that the ODE runs in, and the layers that lead from them to θ.

θ is freed from its bounds, its best linear prediction from x is taken off, and the rest is
whitened. So the network has only the non-Gaussian part of a posterior to learn, at unit scale.
"""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import solve_triangular

from flowlib.flows import Affine, Bounds, Flow
from flowlib.flows.parts import Part, added, assemble, frozen
from flowlib.flows.units import KNEE, Warp, centre_and_spread, fit_warp, squash, stretch

# The margin of the bounds, in spreads of the prior. Whatever mass a flow puts past a bound is piled
# into its margin, and from few rows that is much. So the margin is then wider: these rows over n.
MARGIN, MOST_MARGIN, MARGIN_ROWS = 0.02, 0.15, 50
MAX_REGRESSORS = 1024


class Correlate(Flow):
    """x = L stretch(z): the far tails are stretched, and a lower-triangular L mixes coordinates."""

    root: Any = frozen()

    @property
    def dim(self) -> int:
        return self.root.shape[-1]

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        x, log_slopes = stretch(z)
        return (jnp.tril(self.root) * x).sum(-1), (log_slopes + jnp.log(jnp.diag(self.root))).sum()

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        z = squash(jax.scipy.linalg.solve_triangular(self.root, x, lower=True))
        return z, -self.forward_point(z)[1]

    def check_loaded(self) -> None:
        if self.root.shape != (self.dim, self.dim) or not (np.diag(self.root) > 0).all():
            raise ValueError("its correlations have no inverse")


class Frame(Part):
    """θ = bounds(warp(shift(x) + scale · correlate(spread · y))), for standard coordinates y."""

    correlate: Correlate
    bounds: Bounds | None
    intercept: Any = frozen()
    slope: Any = frozen()
    """The shift's slope in the features of x. It has no rows where no regression was made."""
    scale: Any = frozen()
    warp: Warp | None = added()
    """For parameters whose prior spans decades."""
    spread: Any = added()
    """That of a `Committee`."""

    def shift(self, features: Any) -> Any:
        """The linear prediction of unbounded θ."""
        return self.intercept + features[..., : len(self.slope)] @ self.slope

    def layers(self, shift: Any) -> list[Flow]:
        """The layers that follow the ODE, for one observation's shift."""
        zeros = np.zeros(shift.shape, np.float32)

        def affine(origin: Any, unit: Any) -> Affine:
            return assemble(Affine, origin=origin, unit=unit, offset=zeros, log_gain=zeros)

        first = None if self.spread is None else affine(zeros, zeros + self.spread)
        layers = first, self.correlate, affine(shift, self.scale), self.warp, self.bounds
        return [layer for layer in layers if layer is not None]

    def check_loaded(self) -> None:
        row = (self.correlate.dim,)
        shapes = {self.intercept.shape, self.scale.shape, self.slope.shape[1:]}
        shapes |= {(layer.dim,) for layer in (self.warp, self.bounds) if layer is not None}
        if shapes != {row} or np.shape(self.spread):
            raise ValueError("its arrays do not fit together")
        if not (self.scale > 0).all():
            raise ValueError("a scale is not positive")


def fit_frame(
    rng: np.random.Generator,
    theta: np.ndarray,
    features: np.ndarray | None,
    box: tuple[np.ndarray, np.ndarray] | None,
    fitted: np.ndarray,
    *,
    as_format_1: bool = False,
) -> tuple[Frame, np.ndarray]:
    """A frame measured on the rows `fitted`, and all of θ in its coordinates."""
    centre, spread = centre_and_spread(theta)
    if (constant := spread == 0).any():
        warnings.warn(
            f"Column {np.flatnonzero(constant)[0]} of theta is constant, so it has no density. "
            "It is modelled as a spike of negligible width, which adds a constant to log_prob.",
            stacklevel=3,
        )
        spread = np.where(constant, np.maximum(1e-6 * np.abs(centre), 1e-12), spread)
        theta = theta + constant * spread * rng.standard_normal(theta.shape)
    margin = MARGIN if as_format_1 else np.clip(MARGIN_ROWS / len(theta), MARGIN, MOST_MARGIN)
    bounds, theta = (None, theta) if box is None else _unbound(theta, *box, spread, margin)
    if (warp := fit_warp(theta)) is not None and not as_format_1 and (warp.knee == 0).any():
        theta = warp.inverse_point(theta)[0]
        centre, spread = centre_and_spread(theta)
    else:
        warp = None
    if features is None or features.shape[1] > min(len(fitted) // 20, MAX_REGRESSORS):
        features = np.zeros((len(theta), 0))
    design, standard = np.column_stack([np.ones(len(theta)), features]), (theta - centre) / spread
    coefficients, scatter = _regress(design[fitted], standard[fitted])
    scale = np.sqrt(np.diag(scatter))
    root = np.linalg.cholesky(scatter / np.outer(scale, scale) + 1e-8 * np.eye(len(scale)))
    white = solve_triangular(root, ((standard - design @ coefficients) / scale).T, lower=True).T
    intercept, slope = centre + spread * coefficients[0], spread * coefficients[1:]
    return Frame(Correlate(root), bounds, intercept, slope, spread * scale, warp), squash(white)


def _unbound(
    theta: np.ndarray, low: np.ndarray, high: np.ndarray, spread: np.ndarray, margin: float
) -> tuple[Bounds, np.ndarray]:
    """The layer for these bounds, and θ's preimage under it."""
    # Where the prior crowds against a bound, a narrower margin keeps the preimage compact.
    crowd = np.quantile(np.minimum(theta - low, high - theta).clip(0, spread), 0.05, axis=0)
    bounds = Bounds(low, high, spread * np.sqrt(crowd / spread).clip(1e-3, margin))
    inset = bounds.margin**2 / spread  # a draw on a bound has no preimage
    theta = np.where(theta > low, np.where(theta < high, theta, high - inset), low + inset)
    with jax.enable_x64(True):
        return bounds, np.asarray(bounds.inverse(theta))


def _regress(design: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Least squares without the wild rows: coefficients, and the residuals' covariance."""

    def tame(array: np.ndarray) -> np.ndarray:
        kept = (np.abs(array) < 2 * KNEE).all(axis=1)
        return kept if kept.mean() > 0.5 else np.ones_like(kept)

    kept = tame(np.column_stack([design, values]))
    for _ in range(3):
        coefficients = np.linalg.lstsq(design[kept], values[kept], rcond=1e-7)[0]
        residuals = values - design @ coefficients
        centre, spread = centre_and_spread(residuals)
        kept = tame((residuals - centre) / np.maximum(spread, 1e-6))
    # The floor is for a parameter that x gives exactly.
    scatter = residuals[kept].T @ residuals[kept] / kept.sum() + 1e-12 * np.eye(values.shape[1])
    return coefficients, scatter
