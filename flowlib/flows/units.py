"""The standardisation that precedes every fit to draws.

Subtracting a mean and dividing by a standard deviation fails on two kinds of column. One has
outliers, which would dominate a squared error. The other spans orders of magnitude, so that most of
its values would be indistinguishable. Such columns first go through the inverse of a `Warp`. Both
steps are bijections, and become the last layers of the fitted flow, which restore the data's units.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from flowlib.flows.affine import Affine
from flowlib.flows.base import Flow, Values
from flowlib.flows.parts import frozen
from flowlib.runtime import robust
from flowlib.runtime.arrays import AnyArray, namespace

KNEE = 4.0  # standardised values are left alone up to here, and grow as a logarithm beyond
NO_KNEE = 1e30  # a knee that no value reaches
OUTLIER_DISTANCE = 12.0  # in spreads from the centre

# A network must resolve the smallest gap between these quantiles, within their whole range. A
# column goes on a logarithmic scale if that enlarges the gap by this factor, as it does for a
# lognormal whose logarithm has a standard deviation of 1.3.
QUANTILE_LEVELS = np.linspace(0.05, 0.95, 10)
LOGARITHMIC_GAIN = 4.0


class Warp(Flow):
    """x = centre + spread · z for z within ±knee, coordinate by coordinate, and exponential beyond.

    With a knee of zero it is sinh, whose inverse is a logarithm that also takes zero.
    """

    centre: np.ndarray = frozen()
    """The image of z = 0."""
    spread: np.ndarray = frozen()
    """The slope there."""
    knee: np.ndarray = frozen()
    """The |z| at which each coordinate turns from linear to exponential."""

    @property
    def dim(self) -> int:
        return self.centre.shape[-1]

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        stretched, log_slopes = stretch(z, self.knee)
        return self.centre + self.spread * stretched, self._log_det(log_slopes)

    def inverse_point(self, x: Values) -> tuple[Values, Values]:
        """Besides one point in JAX, this takes any number of rows in NumPy."""
        z = squash((x - self.centre) / self.spread, self.knee)
        _, log_slopes = stretch(z, self.knee)
        return z, -self._log_det(log_slopes)

    def check_loaded(self) -> None:
        if {self.centre.shape, self.spread.shape, self.knee.shape} != {(self.dim,)}:
            raise ValueError("its arrays do not fit together")
        if not (self.spread > 0).all() or not (self.knee >= 0).all():
            raise ValueError("a scale is not positive")

    def _log_det(self, log_slopes: Values) -> Values:
        log_spread = namespace(self.spread).log(self.spread)
        return (log_slopes + log_spread).sum(-1)


def standardise(
    rows: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, list[Any], np.ndarray]:
    """Bring draws to about zero mean and unit variance.

    Args:
        rows: The draws, shaped (n, dim).
        weights: One for each row, if they are not equal.

    Returns:
        The standardised rows; the layers that restore them, which are an `Affine` and then a `Warp`
        if some column needs one; and the log-determinant of that warp's inverse at each row.
    """
    warp = fit_warp(rows, weights)
    log_det = np.zeros(len(rows))
    if warp is not None:
        rows, log_det = warp.inverse_point(rows)

    centre, spread = centre_and_spread(rows, weights)
    constant_columns = np.flatnonzero(spread == 0)
    if len(constant_columns):
        raise ValueError(
            f"Column {constant_columns[0]} of samples is constant, so the draws have no density. "
            "Drop that column."
        )

    # The moments are winsorised, so that a few far rows cannot inflate them.
    clipped = ((rows - centre) / spread).clip(-KNEE, KNEE)
    mean = np.average(clipped, axis=0, weights=weights)
    variance = np.average((clipped - mean) ** 2, axis=0, weights=weights)
    affine = Affine(centre + spread * mean, spread * np.sqrt(variance))

    standardised = (rows - affine.origin) / affine.unit
    layers = [affine] if warp is None else [affine, warp]
    return standardised, layers, log_det


def fit_warp(rows: np.ndarray, weights: np.ndarray | None = None) -> Warp | None:
    """A warp for the columns that span orders of magnitude or have outliers, if there are any."""
    centre, spread = centre_and_spread(rows, weights)
    spread = np.where(spread > 0, spread, 1)
    farthest = np.maximum(rows.max(0) - centre, centre - rows.min(0))
    has_outliers = farthest > OUTLIER_DISTANCE * spread

    log_scale = _best_log_scale(_quantiles(rows, weights))
    is_logarithmic = log_scale.gain > LOGARITHMIC_GAIN
    if not is_logarithmic.any() and not has_outliers.any():
        return None

    knee = np.where(has_outliers, KNEE, NO_KNEE)
    return Warp(
        centre=np.where(is_logarithmic, log_scale.origin, centre),
        spread=np.where(is_logarithmic, log_scale.unit, spread),
        knee=np.where(is_logarithmic, 0.0, knee),
    )


def centre_and_spread(
    rows: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median, and the spread of its central 90%, which is σ for a normal.

    A column that is mostly one value gets the typical distance of its other values from that one,
    and a constant column gets zero.
    """
    centre, spread = robust.centre_and_spread(rows, weights, tail=0.05)
    rounding_error = 1e-13 * np.abs(centre)
    for column in np.flatnonzero(spread <= rounding_error):
        distances = np.abs(rows[:, column] - centre[column])
        distances = distances[distances > 10 * rounding_error[column]]
        spread[column] = np.median(distances) if len(distances) else 0.0
    return centre, spread


def squash(z: Values, knee: AnyArray | float = KNEE) -> Values:
    """The identity up to ±knee, and asinh beyond. Its first two derivatives are continuous."""
    xp = namespace(z, knee)
    inner = xp.clip(z, -knee, knee)
    return inner + xp.arcsinh(z - inner)


def stretch(y: Values, knee: AnyArray | float = KNEE) -> tuple[Values, Values]:
    """The inverse of `squash`, and the log of its slope."""
    xp = namespace(y, knee)
    inner = xp.clip(y, -knee, knee)
    stretched = inner + xp.sinh(y - inner)
    log_cosh = xp.logaddexp(y - inner, inner - y) - math.log(2)
    return stretched, log_cosh


class _LogScale(NamedTuple):
    """For each column, a logarithmic scale asinh((x − origin) / unit)."""

    origin: np.ndarray
    unit: np.ndarray
    gain: np.ndarray
    """The factor by which it enlarges the smallest gap between quantiles, over their range."""


def _best_log_scale(quantiles: np.ndarray) -> _LogScale:
    """The best of three scales, with origins at the lowest, the middle and the highest quantile.

    Those suit a long right tail, two long tails and a long left tail.
    """
    gaps = np.diff(quantiles, axis=0)
    is_gap = gaps > 1e-6 * np.abs(quantiles[1:])  # ties, as of counts at zero, need no resolving

    def smallest_gap(values: np.ndarray) -> np.ndarray:
        return np.where(is_gap, np.diff(values, axis=0), np.inf).min(0)

    def resolution(values: np.ndarray) -> np.ndarray:
        return smallest_gap(values) / (values[-1] - values[0])

    unit = smallest_gap(quantiles)
    gains = []
    with np.errstate(all="ignore"):  # a constant column's gain is NaN, which counts as zero
        origins = [quantiles[0], np.median(quantiles, axis=0), quantiles[-1]]
        for origin in origins:
            rescaled = np.arcsinh((quantiles - origin) / unit)
            gain = resolution(rescaled) / resolution(quantiles)
            gains.append(np.nan_to_num(gain, posinf=0))

    best = np.argmax(gains, axis=0)
    return _LogScale(np.choose(best, origins), unit, np.choose(best, gains))


def _quantiles(rows: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Shaped (level, dim). NumPy has only one method that takes weights."""
    if weights is None:
        return np.quantile(rows, QUANTILE_LEVELS, axis=0)
    return np.quantile(rows, QUANTILE_LEVELS, axis=0, method="inverted_cdf", weights=weights)
