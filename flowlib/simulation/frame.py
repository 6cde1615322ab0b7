"""The standard coordinates y that the ODE runs in, and the layers that lead from them to θ.

θ is mapped from its bounds onto the real line, its best linear prediction from x is subtracted, and
the residual is whitened. So the network has only the non-Gaussian part of a posterior to learn, and
at unit scale.
"""

import warnings
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import solve_triangular

from flowlib.flows import Affine, Bounds, Flow
from flowlib.flows.parts import Part, added, assemble, frozen
from flowlib.flows.units import KNEE, Warp, centre_and_spread, fit_warp, squash, stretch
from flowlib.runtime.arrays import AnyArray
from flowlib.simulation.committee import Committee
from flowlib.simulation.inputs import Box
from flowlib.simulation.network import Trunk

# θ is regressed on x only if there are enough rows for that, and it is cheap.
ROWS_PER_REGRESSOR = 20
MAX_REGRESSORS = 1024
OUTLIER = 2 * KNEE  # spreads from the centre, past which a row is left out of the regression


class Correlate(Flow):
    """x = L stretch(z): the far tails are stretched, and a lower-triangular L mixes coordinates."""

    root: AnyArray = frozen()
    """L, the Cholesky factor of a correlation matrix."""

    @property
    def dim(self) -> int:
        return self.root.shape[-1]

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        stretched, log_slopes = stretch(z)
        x = (jnp.tril(self.root) * stretched).sum(-1)
        log_det = (log_slopes + jnp.log(jnp.diag(self.root))).sum()
        return x, log_det

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        z = squash(jax.scipy.linalg.solve_triangular(self.root, x, lower=True))
        _, log_det = self.forward_point(z)
        return z, -log_det

    def check_loaded(self) -> None:
        if self.root.shape != (self.dim, self.dim) or not (np.diag(self.root) > 0).all():
            raise ValueError("its correlations have no inverse")


class Frame(Part):
    """θ = bounds(warp(shift(x) + scale · correlate(y))), for standard coordinates y."""

    retired: ClassVar[tuple[str, ...]] = ("spread",)  # format 2's copy of `Committee.spread`

    correlate: Correlate
    """Gives the residuals of the regression their correlations."""
    bounds: Bounds | None
    """Maps the real line into the prior's bounds."""
    intercept: AnyArray = frozen()
    """Of the regression of θ on the features of x."""
    slope: AnyArray = frozen()
    """Of that regression, shaped (features, dim). It has no rows if none was made."""
    scale: AnyArray = frozen()
    """The standard deviations of the residuals."""
    warp: Warp | None = added()
    """Undoes the logarithmic scale of parameters whose prior spans decades."""

    def shift(self, features: AnyArray) -> AnyArray:
        """The linear prediction of θ, before `warp` and `bounds`."""
        num_regressors = len(self.slope)
        return self.intercept + features[..., :num_regressors] @ self.slope

    def layers(self, shift: AnyArray, trunk: Trunk | Committee) -> list[Flow]:
        """The layers from the end of the trunk's ODE to θ, for one observation's shift."""
        zeros = np.zeros(shift.shape, np.float32)

        def affine(origin: AnyArray, unit: AnyArray) -> Affine:
            # The constructor is bypassed, because these arrays may be traced.
            return assemble(Affine, origin=origin, unit=unit, offset=zeros, log_gain=zeros)

        layers: list[Flow] = []
        if isinstance(trunk, Committee):  # whose ODE runs in units of its spread
            layers.append(affine(zeros, zeros + trunk.spread))
        layers += [self.correlate, affine(shift, self.scale)]
        return layers + self._optional_layers()

    def check_loaded(self) -> None:
        shapes = {self.intercept.shape, self.scale.shape, self.slope.shape[1:]}
        shapes |= {(layer.dim,) for layer in self._optional_layers()}
        if shapes != {(self.correlate.dim,)}:
            raise ValueError("its arrays do not fit together")
        if not (self.scale > 0).all():
            raise ValueError("a scale is not positive")

    def _optional_layers(self) -> list[Flow]:
        return [layer for layer in (self.warp, self.bounds) if layer is not None]


def fit_frame(
    rng: np.random.Generator,
    theta: np.ndarray,
    features: np.ndarray | None,
    box: Box | None,
    training_rows: np.ndarray,
    *,
    margin: float,
    allows_log_scale: bool,
) -> tuple[Frame, np.ndarray]:
    """A frame for some simulations, and every row of θ in its standard coordinates.

    Args:
        rng: For the jitter of a constant parameter.
        theta: The parameters, shaped (simulations, dim).
        features: What to regress θ on, or None for an intercept alone.
        box: The prior's bounds, if it has any.
        training_rows: The indices of the rows to fit the regression to.
        margin: The widest margin of the `Bounds` layer, in spreads of θ.
        allows_log_scale: Whether a parameter that spans decades is put on a logarithmic scale.
    """
    centre, spread = centre_and_spread(theta)
    is_constant = spread == 0
    if is_constant.any():
        warnings.warn(
            f"Column {is_constant.argmax()} of theta is constant, so it has no density. "
            "It is modelled as a spike of negligible width, which adds a constant to log_prob.",
            stacklevel=3,
        )
        negligible = np.maximum(1e-6 * np.abs(centre), 1e-12)
        spread = np.where(is_constant, negligible, spread)
        theta = theta + is_constant * spread * rng.standard_normal(theta.shape)

    bounds = None
    if box is not None:
        bounds, theta = _unconstrain(theta, box, spread, margin)

    warp = _log_scale(theta) if allows_log_scale else None
    if warp is not None:
        theta = np.asarray(warp.inverse_point(theta)[0])
        centre, spread = centre_and_spread(theta)

    most_regressors = min(len(training_rows) // ROWS_PER_REGRESSOR, MAX_REGRESSORS)
    if features is None or features.shape[1] > most_regressors:
        features = np.zeros((len(theta), 0))
    design = np.column_stack([np.ones(len(theta)), features])
    response = (theta - centre) / spread
    coefficients, covariance = _regress(design[training_rows], response[training_rows])

    scale = np.sqrt(np.diag(covariance))
    correlation = covariance / np.outer(scale, scale)
    root = np.linalg.cholesky(correlation + 1e-8 * np.eye(len(scale)))
    residuals = (response - design @ coefficients) / scale
    whitened = solve_triangular(root, residuals.T, lower=True).T

    frame = Frame(
        correlate=Correlate(root),
        bounds=bounds,
        intercept=centre + spread * coefficients[0],
        slope=spread * coefficients[1:],
        scale=spread * scale,
        warp=warp,
    )
    return frame, np.asarray(squash(whitened))


def _unconstrain(
    theta: np.ndarray, box: Box, spread: np.ndarray, margin: float
) -> tuple[Bounds, np.ndarray]:
    """The layer for these bounds, and θ's preimage under it."""
    low, high = box

    # A draw at a distance d from a bound has its preimage about margin² / d beyond it. So where the
    # prior has much mass close to a bound, a narrower margin keeps the preimage compact.
    distances = np.minimum(theta - low, high - theta).clip(0, spread)
    short_distance = np.quantile(distances, 0.05, axis=0)
    relative_margin = np.sqrt(short_distance / spread).clip(1e-3, margin)
    bounds = Bounds(low, high, spread * relative_margin)

    # A draw on a bound has no preimage, so it is moved just inside.
    inset = bounds.margin**2 / spread
    below_high = np.where(theta < high, theta, high - inset)
    inside = np.where(theta > low, below_high, low + inset)
    with jax.enable_x64(True):
        return bounds, np.asarray(bounds.inverse(inside))


def _log_scale(theta: np.ndarray) -> Warp | None:
    """A warp, if some parameter spans decades. One for outliers alone is left to `Correlate`."""
    warp = fit_warp(theta)
    if warp is not None and (warp.knee == 0).any():
        return warp
    return None


def _regress(design: np.ndarray, response: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Least squares without the outliers: the coefficients, and the residuals' covariance."""
    used = _inliers(np.column_stack([design, response]))
    for _ in range(3):
        coefficients, *_ = np.linalg.lstsq(design[used], response[used], rcond=1e-7)
        residuals = response - design @ coefficients
        centre, spread = centre_and_spread(residuals)
        used = _inliers((residuals - centre) / np.maximum(spread, 1e-6))

    covariance = residuals[used].T @ residuals[used] / used.sum()
    floor = 1e-12 * np.eye(response.shape[1])  # for a parameter that x gives exactly
    return coefficients, covariance + floor


def _inliers(standardised: np.ndarray) -> np.ndarray:
    """Which rows have no outlying entry. If most rows have one, none counts as an outlier."""
    is_inlier = (np.abs(standardised) < OUTLIER).all(axis=1)
    if is_inlier.mean() > 0.5:
        return is_inlier
    return np.ones_like(is_inlier)
