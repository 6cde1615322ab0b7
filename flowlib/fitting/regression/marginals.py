"""The shape of single coordinates: skew, heavy tails and separate modes.

Each is fitted as a small mixture of Student t's, which needs few parameters and extrapolates
sensibly. The map from a standard normal to that mixture is then approximated by a spline, which is
quick in both directions.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, ndtr, ndtri, stdtr

NUM_KNOTS = 32
KNOT_RANGE = 5.0  # the knots span this many standard deviations of the base, on either side
# The mixtures that are tried: their number of components, and their degrees of freedom.
CANDIDATES = (1, 1.0), (1, 2.5), (1, 7.0), (2, 3.0), (2, 30.0), (4, 20.0), (8, 20.0)


class Marginal(NamedTuple):
    """A mixture of Student t's in one dimension."""

    weights: np.ndarray
    """Of the components. They sum to 1."""
    means: np.ndarray
    """Each component's location."""
    scales: np.ndarray
    """Each component's scale."""
    df: float
    """The degrees of freedom, which all components share."""

    def standardised(self, x: np.ndarray) -> np.ndarray:
        """(x − mean) / scale for each component, shaped (components, n)."""
        return (x - self.means[:, None]) / self.scales[:, None]

    def log_terms(self, x: np.ndarray) -> np.ndarray:
        """The log density of each weighted component, shaped (components, n)."""
        df = self.df
        log_normaliser = gammaln((df + 1) / 2) - gammaln(df / 2) - np.log(df * np.pi) / 2
        log_peaks = log_normaliser + np.log(self.weights / self.scales)
        return log_peaks[:, None] - (df + 1) / 2 * np.log1p(self.standardised(x) ** 2 / df)

    def log_prob(self, x: np.ndarray) -> np.ndarray:
        """The mixture's log density at each value."""
        return np.logaddexp.reduce(self.log_terms(x), axis=0)

    def knots(self) -> np.ndarray:
        """Inputs z, outputs x and slopes of a spline from the standard normal to this density."""
        # The exact map, on a grid that is fine near each component and reaches far into its tails.
        grid = np.sinh(np.linspace(-16, 16, 321))
        x = np.unique(self.means[:, None] + self.scales[:, None] * grid)
        z = self._normal_scores(x)
        is_in_range = np.abs(z) < KNOT_RANGE
        x = x[is_in_range]
        z = z[is_in_range]
        log_base_density = -(z**2 + np.log(2 * np.pi)) / 2
        log_slope = log_base_density - self.log_prob(x)

        # Knots are evenly spaced in a length that grows with both z and the change in slope. So
        # they go where the slope changes, but the cap keeps some probability between any two.
        z_steps = np.diff(z)
        slope_changes = np.minimum(0.3 * np.abs(np.diff(log_slope)), 30 * z_steps)
        length = np.append(0, np.cumsum(z_steps + slope_changes))
        at_knots = np.linspace(0, length[-1], NUM_KNOTS)

        inputs = np.interp(at_knots, length, z)
        outputs = np.interp(at_knots, length, x)
        slopes = np.exp(np.interp(at_knots, length, log_slope))
        return np.array([inputs, outputs, slopes])

    def _normal_scores(self, x: np.ndarray) -> np.ndarray:
        """The standard normal quantile of F(x), from the smaller tail, which is more precise."""
        standardised = self.standardised(x)
        lower_tail = self.weights @ stdtr(self.df, standardised)
        upper_tail = self.weights @ stdtr(self.df, -standardised)
        return np.where(lower_tail < upper_tail, ndtri(lower_tail), -ndtri(upper_tail))


def identity_knots() -> np.ndarray:
    """The knots of the identity map."""
    z = np.linspace(-KNOT_RANGE, KNOT_RANGE, NUM_KNOTS)
    return np.array([z, z, np.ones(NUM_KNOTS)])


def fit_marginal(x: np.ndarray, weights: np.ndarray, ess: float) -> Marginal | None:
    """The best small mixture for weighted values, or None if a normal is as good.

    Args:
        x: The values, shaped (n,).
        weights: One for each value. They sum to 1.
        ess: Their effective sample size.
    """
    order = np.argsort(x)
    x = x[order]
    weights = weights[order]
    cdf = np.cumsum(weights) - weights / 2

    mean = weights @ x
    deviation = np.sqrt(weights @ (x - mean) ** 2)
    if not deviation > 0 or _looks_normal((x - mean) / deviation, weights, cdf, ess):
        return None

    points, mass = _binned(x, weights, cdf)

    def start(num_components: int, df: float) -> Marginal:
        """Components that each cover an equal share of the values."""
        quantiles = np.interp(np.linspace(0.02, 0.98, 2 * num_components + 1), cdf, x)
        edges = quantiles[::2]
        medians = quantiles[1::2]
        scales = np.maximum(np.diff(edges) / 3, 1e-9 * deviation)
        return Marginal(np.full(num_components, 1 / num_components), medians, scales, df)

    def score(fit: Marginal) -> float:
        """The mean log likelihood, with twice AIC's penalty for each parameter."""
        num_params = 3 * len(fit.means)
        return mass @ fit.log_prob(points) - 2 * num_params / ess

    fits = [_run_em(start(num_components, df), points, mass) for num_components, df in CANDIDATES]
    best = max(fits, key=score)
    normal_log_likelihood = -np.log(deviation) - (1 + np.log(2 * np.pi)) / 2
    if not score(best) > normal_log_likelihood + 2 / ess:
        return None

    # A broad component of little weight is added, so that no gap or tail is left empty.
    low, median, high = np.interp([0.02, 0.5, 0.98], cdf, x)
    half_range = (high - low) / 2
    broad_scale = 1.3 * (min(deviation, half_range) if half_range else deviation)
    component_weights = np.append(best.weights, 0.004)
    return Marginal(
        weights=component_weights / component_weights.sum(),
        means=np.append(best.means, median),
        scales=np.append(best.scales, broad_scale),
        df=best.df,
    )


def _looks_normal(u: np.ndarray, weights: np.ndarray, cdf: np.ndarray, ess: float) -> bool:
    """Whether sorted, standardised values pass two tests: of their bulk, and of their tails."""
    kolmogorov_smirnov = np.abs(ndtr(u) - cdf).max() * np.sqrt(ess)
    skewness = weights @ u**3
    excess_kurtosis = weights @ u**4 - 3
    jarque_bera = ess * (skewness**2 / 6 + excess_kurtosis**2 / 24)
    return kolmogorov_smirnov < 1.3 and jarque_bera < 14


def _binned(x: np.ndarray, weights: np.ndarray, cdf: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and total weight of each bin, to stand in for the values at a fixed cost.

    The bins are even in the values' normal scores, so those in the tails hold few values.
    """
    bins = np.digitize(ndtri(cdf), np.linspace(-4, 4, 161))
    mass = np.bincount(bins, weights)
    weighted_sums = np.bincount(bins, weights * x)
    is_occupied = mass > 0
    return weighted_sums[is_occupied] / mass[is_occupied], mass[is_occupied]


def _run_em(fit: Marginal, x: np.ndarray, mass: np.ndarray) -> Marginal:
    """Some iterations of expectation–maximisation, on bins at `x` that have this `mass`."""
    # Each bin counts as a uniform over its width, so that no component can collapse onto one bin.
    widths = np.gradient(x) if len(x) > 1 else np.ones(1)
    bin_variances = widths**2 / 12

    for _ in range(12 * min(len(fit.means), 3)):
        # Expectation: divide each bin's mass among the components.
        log_terms = fit.log_terms(x)
        assigned = np.exp(log_terms - log_terms.max(0))
        assigned *= mass / assigned.sum(0)
        # A t is a scale mixture of normals, in which a distant point has a low expected precision.
        precisions = assigned * (fit.df + 1) / (fit.df + fit.standardised(x) ** 2) + 1e-300

        # Maximisation. The small constants keep every weight and scale positive.
        means = precisions @ x / precisions.sum(1)
        squared_errors = (x - means[:, None]) ** 2 + bin_variances
        variances = np.sum(precisions * squared_errors, axis=1) / precisions.sum(1)
        scales = np.hypot(np.sqrt(variances), 1e-12 * means) + 1e-100
        fit = Marginal(assigned.sum(1) + 1e-12, means, scales, fit.df)
    return fit
