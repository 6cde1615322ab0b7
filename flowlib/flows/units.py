"""One standardisation for every fit: invertible, and not upset by wild rows or by many decades."""

from typing import Any

import numpy as np
from jax import Array

from flowlib.flows.affine import Affine
from flowlib.flows.base import Flow
from flowlib.flows.parts import frozen
from flowlib.runtime import robust
from flowlib.runtime.arrays import namespace

KNEE = 4.0  # standardised values are left alone up to here, and grow as a logarithm beyond
NO_KNEE = 1e30
WILD = 12.0  # spreads from the centre, past which a row would swamp a squared error
# A network must resolve the narrowest gap between these quantiles, within their whole range. A
# column goes on a logarithmic scale if that widens the gap by this factor, as it does for a
# lognormal whose logarithm has a deviation of 1.3.
LEVELS, LOGARITHMIC_GAIN = np.linspace(0.05, 0.95, 10), 4.0


class Warp(Flow):
    """x = centre + spread · y within ±knee, coordinate by coordinate, and exponential beyond.

    With a knee of zero it is sinh, whose inverse is a logarithm that also takes zero.
    """

    centre: Any = frozen()
    spread: Any = frozen()
    knee: Any = frozen()

    @property
    def dim(self) -> int:
        return self.centre.shape[-1]

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        x, log_slopes = stretch(z, self.knee)
        return self.centre + self.spread * x, self._log_det(log_slopes)

    def inverse_point(self, x: Any) -> tuple[Any, Any]:
        """This also takes NumPy rows."""
        z = squash((x - self.centre) / self.spread, self.knee)
        return z, -self._log_det(stretch(z, self.knee)[1])

    def check_loaded(self) -> None:
        if {self.centre.shape, self.spread.shape, self.knee.shape} != {(self.dim,)}:
            raise ValueError("its arrays do not fit together")
        if not (self.spread > 0).all() or not (self.knee >= 0).all():
            raise ValueError("a scale is not positive")

    def _log_det(self, log_slopes: Any) -> Any:
        return (log_slopes + namespace(self.spread).log(self.spread)).sum(-1)


def standardise(
    rows: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, list[Any], np.ndarray]:
    """The rows at zero mean and unit spread, and the layers that restore them.

    The layers are an `Affine`, and a `Warp` if some column needs one. Last comes the
    log-determinant of that warp's inverse at each row.
    """
    warp, log_det = fit_warp(rows, weights), np.zeros(len(rows))
    if warp is not None:
        rows, log_det = warp.inverse_point(rows)
    centre, spread = centre_and_spread(rows, weights)
    if len(flat := np.flatnonzero(spread == 0)):
        raise ValueError(
            f"Column {flat[0]} of samples is constant, so the draws have no density. "
            "Drop that column."
        )
    tamed = ((rows - centre) / spread).clip(-KNEE, KNEE)
    mean = np.average(tamed, axis=0, weights=weights)
    deviation = np.sqrt(np.average((tamed - mean) ** 2, axis=0, weights=weights))
    units = Affine(centre + spread * mean, spread * deviation)
    return (rows - units.origin) / units.unit, [units, *([] if warp is None else [warp])], log_det


def fit_warp(rows: np.ndarray, weights: np.ndarray | None = None) -> Warp | None:
    """A warp for the columns that span decades or have wild rows, or None if none does."""
    centre, spread = centre_and_spread(rows, weights)
    spread = np.where(spread > 0, spread, 1)
    reach = np.maximum(rows.max(0) - centre, centre - rows.min(0))
    knee = np.where(reach > WILD * spread, KNEE, NO_KNEE)
    gain, origin, unit = _logarithmic(_quantiles(rows, LEVELS, weights))
    chosen = gain > LOGARITHMIC_GAIN
    if not chosen.any() and (knee == NO_KNEE).all():
        return None
    return Warp(np.where(chosen, origin, centre), np.where(chosen, unit, spread), knee * ~chosen)


def centre_and_spread(
    rows: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median, and the spread of its central 90%, which is σ for a normal.

    A column that is mostly one value gets the typical size of its other values, and a constant
    one gets zero.
    """
    centre, spread = robust.centre_and_spread(rows, weights, tail=0.05)
    rounding = 1e-13 * np.abs(centre)
    for column in np.flatnonzero(spread <= rounding):
        gaps = np.abs(rows[:, column] - centre[column])
        gaps = gaps[gaps > 10 * rounding[column]]
        spread[column] = np.median(gaps) if len(gaps) else 0.0
    return centre, spread


def squash(z: Any, knee: Any = KNEE) -> Any:
    """The identity up to ±knee, and asinh beyond. Its first two derivatives are continuous."""
    xp = namespace(z, knee)
    inner = xp.clip(z, -knee, knee)
    return inner + xp.arcsinh(z - inner)


def stretch(y: Any, knee: Any = KNEE) -> tuple[Any, Any]:
    """The inverse of `squash`, and the log of its slope."""
    xp = namespace(y, knee)
    inner = xp.clip(y, -knee, knee)
    return inner + xp.sinh(y - inner), xp.logaddexp(y - inner, inner - y) - np.log(2).item()


def _logarithmic(marks: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each column of quantiles: the gain of the best asinh((x − origin) / unit), and those."""
    # Ties, as of counts at zero, need no resolving.
    gaps = np.diff(marks, axis=0)
    is_gap = gaps > 1e-6 * np.abs(marks[1:])
    finest = np.where(is_gap, gaps, np.inf).min(0)

    def resolution(values: np.ndarray) -> np.ndarray:
        return np.where(is_gap, np.diff(values, axis=0), np.inf).min(0) / (values[-1] - values[0])

    tried = []
    with np.errstate(all="ignore"):  # a constant column gains NaN
        for origin in (marks[0], np.median(marks, axis=0), marks[-1]):
            gain = resolution(np.arcsinh((marks - origin) / finest)) / resolution(marks)
            tried.append([np.nan_to_num(gain, posinf=0), origin, finest])
    best = np.argmax([gain for gain, *_ in tried], axis=0)
    return tuple(np.take_along_axis(np.array(tried), best[None, None], axis=0)[0])


def _quantiles(rows: np.ndarray, levels: Any, weights: np.ndarray | None) -> np.ndarray:
    if weights is None:
        return np.quantile(rows, levels, axis=0)
    return np.quantile(rows, levels, axis=0, method="inverted_cdf", weights=weights)
