"""The shape of single coordinates: skew, heavy tails and separate wells.

Each is fitted as a small mixture of Student t's, which needs few parameters and extrapolates
sensibly, and is then traced by a spline, which is quick in both directions.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, ndtr, ndtri, stdtr

KNOTS = 32
REACH = 5.0  # the knots span this many standard deviations of the base


class Marginal(NamedTuple):
    """A mixture of t's with common degrees of freedom."""

    weights: np.ndarray
    means: np.ndarray
    scales: np.ndarray
    freedom: float

    def log_terms(self, x: np.ndarray) -> np.ndarray:
        """The log density of each weighted component, shaped (components, n)."""
        nu, u = self.freedom, (x - self.means[:, None]) / self.scales[:, None]
        constant = gammaln((nu + 1) / 2) - gammaln(nu / 2) - np.log(nu * np.pi) / 2
        heights = constant + np.log(self.weights / self.scales)
        return heights[:, None] - (nu + 1) / 2 * np.log1p(u**2 / nu)

    def log_prob(self, x: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(self.log_terms(x), axis=0)

    def knots(self) -> np.ndarray:
        """Inputs, outputs and slopes of a spline from the standard normal to this density."""
        grid = np.sinh(np.linspace(-16, 16, 321))
        x = np.unique(self.means[:, None] + self.scales[:, None] * grid)
        u = (x - self.means[:, None]) / self.scales[:, None]
        below, above = (self.weights @ stdtr(self.freedom, side * u) for side in (1, -1))
        z = np.where(below < above, ndtri(below), -ndtri(above))
        x, z = x[np.abs(z) < REACH], z[np.abs(z) < REACH]
        log_slope = -(z**2 + np.log(2 * np.pi)) / 2 - self.log_prob(x)
        # Knots go where the slope changes, but never so close that a bin holds no mass.
        rise = np.diff(z)
        arc = np.append(
            0, np.cumsum(rise + np.minimum(0.3 * np.abs(np.diff(log_slope)), 30 * rise))
        )
        at = np.linspace(0, arc[-1], KNOTS)
        z, x, log_slope = (np.interp(at, arc, values) for values in (z, x, log_slope))
        return np.array([z, x, np.exp(log_slope)])


def straight_knots() -> np.ndarray:
    """The spline that changes nothing."""
    z = np.linspace(-REACH, REACH, KNOTS)
    return np.array([z, z, np.ones(KNOTS)])


def fit_marginal(x: np.ndarray, weights: np.ndarray, effective: float) -> Marginal | None:
    """The best small mixture for weighted values, or None if a normal is as good."""
    order = np.argsort(x)
    x, weights = x[order], weights[order]
    levels = np.cumsum(weights) - weights / 2
    mean = weights @ x
    spread = np.sqrt(weights @ (x - mean) ** 2)
    u = (x - mean) / spread
    distance = np.abs(ndtr(u) - levels).max() * np.sqrt(effective)
    moments = effective * ((weights @ u**3) ** 2 / 6 + (weights @ u**4 - 3) ** 2 / 24)
    if not spread > 0 or (distance < 1.3 and moments < 14):
        return None

    # Bins that are finer in the tails stand in for the values.
    bins = np.digitize(ndtri(levels), np.linspace(-4, 4, 161))
    mass = np.bincount(bins, weights)
    points, mass = np.bincount(bins, weights * x)[mass > 0] / mass[mass > 0], mass[mass > 0]

    def score(fit: Marginal) -> float:
        return mass @ fit.log_prob(points) - 3 * len(fit.means) * 2 / effective

    def start(count: int, freedom: float) -> Marginal:
        edges = np.interp(np.linspace(0.02, 0.98, 2 * count + 1), levels, x)
        widths = np.maximum(np.diff(edges[::2]) / 3, 1e-9 * spread)
        return Marginal(np.full(count, 1 / count), edges[1::2], widths, freedom)

    kinds = [(1, 1.0), (1, 2.5), (1, 7.0), (2, 3.0), (2, 30.0), (4, 20.0), (8, 20.0)]
    best = max((_refine(start(*kind), points, mass) for kind in kinds), key=score)
    if not score(best) > -np.log(spread) - (1 + np.log(2 * np.pi)) / 2 + 2 / effective:
        return None
    # A faint, wide component leaves no gap or tail empty.
    wide = 1.3 * min(spread, np.diff(np.interp([0.02, 0.98], levels, x))[0] / 2 or spread)
    parts = zip(best[:3], (0.004, float(np.interp(0.5, levels, x)), wide), strict=True)
    shares, means, scales = (np.append(old, new) for old, new in parts)
    return Marginal(shares / shares.sum(), means, scales, best.freedom)


def _refine(fit: Marginal, x: np.ndarray, mass: np.ndarray) -> Marginal:
    """Expectation–maximisation. No component may shrink onto a single bin."""
    gaps = np.gradient(x) if len(x) > 1 else np.ones(1)
    for _ in range(12 * min(len(fit.means), 3)):
        terms = fit.log_terms(x)
        shares = np.exp(terms - terms.max(0))
        shares *= mass / shares.sum(0)
        u = (x - fit.means[:, None]) / fit.scales[:, None]
        pull = shares * (fit.freedom + 1) / (fit.freedom + u**2) + 1e-300
        means = pull @ x / pull.sum(1)
        variances = np.sum(pull * ((x - means[:, None]) ** 2 + gaps**2 / 12), axis=1) / pull.sum(1)
        fit = Marginal(
            shares.sum(1) + 1e-12,
            means,
            np.hypot(np.sqrt(variances), 1e-12 * means) + 1e-100,
            fit.freedom,
        )
    return fit
