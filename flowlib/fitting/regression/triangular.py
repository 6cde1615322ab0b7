"""Fitting one triangular map: each coordinate's mean and log-scale, given those before it.

With u the standardised draws, coordinate i has the heteroscedastic regression

    uᵢ = meanᵢ(u₁, …, uᵢ₋₁) + exp(log_scaleᵢ(u₁, …, uᵢ₋₁)) · noiseᵢ,

where the mean and the log-scale are each a linear combination of a few `terms`. These are found by
stepwise regression. In each pass, score tests put forward some candidate terms, and backward
elimination keeps the significant ones. Finally, any noise that is not normal gets a spline.

A hierarchical model needs few terms, so a few thousand draws suffice in hundreds of dimensions. And
a log-scale that is truly linear stays linear far beyond the draws, down the neck of a funnel.
"""

import dataclasses

import numpy as np

from flowlib.fitting.regression import moments
from flowlib.fitting.regression.marginals import Marginal, fit_marginal, identity_knots
from flowlib.fitting.regression.terms import (
    CONSTANT,
    HIGH_HINGE,
    HINGES,
    LINEAR,
    LOG_SQUARE,
    LOW_HINGE,
    Basis,
    Term,
    backward_elimination,
    with_ridge,
)
from flowlib.flows.triangular import MAX_DEPTH, MAX_LOG_SCALE, Bends, Triangular, unit_inverse

# Residuals are weighted as a Student t with these degrees of freedom, so that no outlier can
# dominate a fit.
DF = 8.0
MAX_PASSES = 4
FEW_DIMENSIONS = 24  # up to here there is time to try more orders and more terms
MIN_SCORE_STATISTIC = 6.0  # that makes a term a candidate, in more dimensions than that


def fit_triangular(
    x: np.ndarray, weights: np.ndarray, ess: float, gradient: np.ndarray | None = None
) -> Triangular:
    """A sparse triangular map, with a spline for each residual that is not normal.

    Args:
        x: The draws, shaped (n, dim). Each column is regressed on those to its left.
        weights: One for each draw. They sum to 1.
        ess: The draws' effective sample size.
        gradient: The gradient of the log density at each draw, if it is known.
    """
    centre, spread = moments.centre_and_spread(x, weights)
    fitter = _Fitter((x - centre) / spread, weights, ess)

    fitter.run_pass(is_first=True)
    for _ in range(MAX_PASSES - 1):
        terms_before = fitter.selected_terms()
        fitter.run_pass(is_first=False)
        if fitter.selected_terms() == terms_before:
            break

    if gradient is not None:
        fitter.refit_means_with_gradient(gradient * spread)
    return fitter.to_map(centre, spread)


def orders(x: np.ndarray, local_scales: np.ndarray, ess: float) -> list[np.ndarray]:
    """The orders of the coordinates in which a triangular map is worth fitting.

    A coordinate's scale can depend only on earlier ones. So besides the given order, there may be
    one with the scale parameters first. In few dimensions there is also the reversed order.

    Args:
        x: The draws, shaped (n, dim).
        local_scales: Shaped like x. It is anything whose magnitude follows each coordinate's local
            scale or the inverse of it, such as the centred draws or the gradient.
        ess: The draws' effective sample size.
    """
    dim = x.shape[1]
    given = tuple(range(dim))
    candidates = [given]

    scale_parameters = _scale_parameters(x, local_scales, ess)
    early = max(len(scale_parameters), dim // 4)
    if any(index >= early for index in scale_parameters):
        others = [index for index in given if index not in scale_parameters]
        candidates.append((*scale_parameters, *others))
    if dim <= FEW_DIMENSIONS:
        candidates.append(given[::-1])

    return [np.array(order) for order in dict.fromkeys(candidates)]  # without repeats


def _scale_parameters(x: np.ndarray, local_scales: np.ndarray, ess: float) -> list[int]:
    """The coordinates on which the scales of others depend most, the most influential first."""
    dim = x.shape[1]
    centre, spread = moments.centre_and_spread(x)
    u = ((x - centre) / spread).clip(-3, 3)
    _, typical_scales = moments.centre_and_spread(local_scales)
    log_scales = np.log(np.abs(local_scales) / typical_scales + 1e-3)

    # Entry (i, j) is the share of the variance of coordinate j's log-scale that i explains.
    correlations = np.nan_to_num(np.corrcoef(u.T, log_scales.T))
    explained = correlations[:dim, dim:] ** 2
    np.fill_diagonal(explained, 0)
    is_significant = explained > 25 / ess  # five standard errors
    influence = np.where(is_significant, explained, 0).sum(1)

    threshold = max(influence.max() / 4, 0.05)
    return [int(index) for index in np.argsort(-influence) if influence[index] > threshold]


def _constant_only() -> dict[Term, float]:
    return {CONSTANT: 0.0}


@dataclasses.dataclass
class _Equation:
    """One coordinate's regression."""

    mean: dict[Term, float] = dataclasses.field(default_factory=_constant_only)
    """The coefficient of each term in the mean. The constant comes first."""
    log_scale: dict[Term, float] = dataclasses.field(default_factory=_constant_only)
    """The same for the log-scale."""
    level: int = 0
    """The length of the longest chain of nonlinear dependence that ends at this coordinate.

    Drawing from the map takes one pass over all coordinates for each level, so levels are limited.
    """

    @property
    def has_constant_scale(self) -> bool:
        return len(self.log_scale) == 1


class _Fitter:
    """The regressions of all coordinates, which its methods revise in place.

    Attributes:
        u: The standardised draws, shaped (n, dim).
        weights: One for each draw. They sum to 1.
        ess: The draws' effective sample size.
        basis: The functions of u from which terms are made.
        equations: One for each coordinate.
        residuals: Each coordinate minus its fitted mean, shaped (dim, n).
        log_scales: Each coordinate's fitted log-scale, shaped (dim, n).
        is_allowed_in_scale: For each basis function, whether a log-scale may use it.
    """

    def __init__(self, u: np.ndarray, weights: np.ndarray, ess: float) -> None:
        self.u = u
        self.weights = weights
        self.ess = ess
        self.dim = u.shape[1]
        self.basis = Basis(u)
        self.equations = [_Equation() for _ in range(self.dim)]
        self.residuals = u.T.copy()
        self.log_scales = np.zeros(u.T.shape)
        self.is_allowed_in_scale = self._functions_allowed_in_scale()

    def selected_terms(self) -> list[tuple[set[Term], set[Term]]]:
        """The terms of each coordinate's mean and log-scale, without their coefficients."""
        return [(set(equation.mean), set(equation.log_scale)) for equation in self.equations]

    def run_pass(self, *, is_first: bool) -> None:
        """Revise every mean, and then every log-scale."""
        mean_candidates = self._linear_candidates() if is_first else self._mean_candidates()
        for index, candidates in enumerate(mean_candidates):
            self._fit_mean(index, candidates)
        for index, candidates in enumerate(self._scale_candidates()):
            self._fit_scale(index, candidates)
            self._fit_mean(index, [])  # a new scale gives the draws new weights

    def refit_means_with_gradient(self, gradient: np.ndarray) -> None:
        """Refit the mean of each coordinate whose scale varies, with a control variate.

        Down the neck of a funnel, a mean must be right to within a tiny scale. A normal
        coordinate's residual is minus its variance times its gradient. So with that product as one
        more regressor there is next to no noise left, however few draws reach the neck.
        """
        for index, equation in enumerate(self.equations):
            if equation.has_constant_scale:
                continue
            y = self.u[:, index]
            precision = self._precision(index)
            control_variate = np.exp(2 * self.log_scales[index]) * gradient[:, index]
            design = np.vstack([self.basis.design(equation.mean), control_variate])
            weighted = design * precision
            coefficients = np.linalg.solve(with_ridge(weighted @ design.T), weighted @ y)

            # If the control variate leaves much of the error, the coordinate is not normal.
            error = precision @ (y - coefficients @ design) ** 2
            allowed_error = 0.2 * precision @ self.residuals[index] ** 2
            if error < allowed_error:
                mean_coefficients = coefficients[:-1]
                equation.mean = dict(zip(equation.mean, mean_coefficients, strict=True))
                self.residuals[index] = y - mean_coefficients @ design[:-1]

    # Candidate terms. Each of these methods gives one list for each coordinate.

    def _linear_candidates(self) -> list[list[Term]]:
        """The earlier coordinates that matter most in a plain linear regression."""
        _, covariance = moments.covariance(moments.winsorised(self.u), self.weights)
        # Row i of the inverse Cholesky factor holds the regression of coordinate i on all those
        # before it. The sums down a column give the variances of those coefficients. So entry
        # (i, j) of `strengths`, times the sample size, is the squared t statistic of j in that fit.
        squares = np.tril(np.linalg.inv(moments.cholesky(covariance))) ** 2
        variances = np.cumsum(squares, axis=0) - squares + 1e-300
        strengths = np.tril(squares / variances, -1)

        candidates = []
        for index, strength in enumerate(strengths):
            parents = np.argsort(-strength[:index])[:40]
            if index > FEW_DIMENSIONS:
                parents = parents[strength[parents] * self.ess > MIN_SCORE_STATISTIC]
            candidates.append([Term(self.basis.index(LINEAR, parent)) for parent in parents])
        return candidates

    def _mean_candidates(self) -> list[list[Term]]:
        """The basis functions that best predict each residual, and some interactions."""
        values = self.basis.values
        precisions = np.array([self._precision(index) for index in range(self.dim)])
        scores = values @ (precisions * self.residuals).T
        information = values**2 @ precisions.T

        candidates = self._best_functions(scores**2 / information, most=6)
        for equation, terms in zip(self.equations, candidates, strict=True):
            terms.extend(self._interactions(equation))
        return candidates

    def _interactions(self, equation: _Equation) -> list[Term]:
        """Functions of what sets a coordinate's scale, alone and times its main linear terms.

        In a hierarchical model, how far a group is shrunk toward the population's mean depends on
        the population's scale.
        """
        largest_first = sorted(equation.mean, key=lambda term: -abs(equation.mean[term]))
        linear = [term for term in largest_first if self.basis.is_linear(term) and term != CONSTANT]
        partners = [CONSTANT, *linear[:3]]

        interactions = []
        for coordinate in self.basis.coordinates_in(equation.log_scale)[:3]:
            itself = Term(self.basis.index(LINEAR, coordinate))
            for function in LINEAR, *HINGES:
                first = self.basis.index(function, coordinate)
                interactions += [Term(first, other.first) for other in partners if other != itself]
        return interactions

    def _scale_candidates(self) -> list[list[Term]]:
        """The basis functions that best predict the size of each residual, and related ones."""
        values = self.basis.values
        draw_scores = _log_scale_score(self.residuals * np.exp(-self.log_scales))
        draw_scores -= (draw_scores @ self.weights)[:, None]
        scores = values @ (draw_scores * self.weights).T
        variances = values**2 @ self.weights - (values @ self.weights) ** 2
        statistics = scores**2 / (variances[:, None] + 1e-12)
        statistics[~self.is_allowed_in_scale] = 0

        candidates = self._best_functions(statistics, most=3)
        for equation, terms in zip(self.equations, candidates, strict=True):
            # The linear term always competes, because it is exact for a funnel.
            for coordinate in self.basis.coordinates_in([*terms, *equation.log_scale]):
                terms.append(Term(self.basis.index(LINEAR, coordinate)))
            # Hinges let a dependence that is already there level off at either end.
            for coordinate in self.basis.coordinates_in(equation.log_scale):
                terms.append(Term(self.basis.index(LOW_HINGE, coordinate)))
                terms.append(Term(self.basis.index(HIGH_HINGE, coordinate)))
        return candidates

    def _best_functions(self, statistics: np.ndarray, most: int) -> list[list[Term]]:
        """The functions of earlier coordinates that have the highest score statistics.

        Args:
            statistics: For a sample size of 1, shaped (basis functions, dim).
            most: How many to give for each coordinate.
        """
        source = self.basis.coordinate[:, None]
        is_earlier = (source >= 0) & (source < np.arange(self.dim))
        statistics = np.where(is_earlier, np.nan_to_num(statistics), 0) * self.ess
        # With few coordinates there is time to try terms that help only together with others.
        threshold = 0.0 if self.dim <= FEW_DIMENSIONS else MIN_SCORE_STATISTIC

        candidates = []
        for column in statistics.T:
            best = np.argsort(-column)[:most]
            candidates.append([Term(int(index)) for index in best if column[index] > threshold])
        return candidates

    def _functions_allowed_in_scale(self) -> np.ndarray:
        """A mask over the basis functions.

        A scale that is exponential in a heavy-tailed coordinate, or in any square, would overflow
        in the very tails where it matters.
        """
        has_light_tails = np.abs(self.u).max(0) < 9
        is_allowed = np.zeros(len(self.basis.values), bool)
        is_allowed[CONSTANT.first] = True
        for coordinate in range(self.dim):
            is_allowed[self.basis.index(LOG_SQUARE, coordinate)] = True
            for function in LINEAR, *HINGES:
                is_allowed[self.basis.index(function, coordinate)] = has_light_tails[coordinate]
        return is_allowed

    # Fitting one coordinate's equation, from the terms that it has and some candidates.

    def _fit_mean(self, index: int, candidates: list[Term]) -> None:
        equation = self.equations[index]
        terms = [
            term
            for term in dict.fromkeys([*equation.mean, *candidates])
            if self.basis.is_linear(term) or self._has_level_to_spare(term)
        ]
        y = self.u[:, index]
        design = self.basis.design(terms)
        precision = self._precision(index)
        thresholds = self._thresholds(terms, in_scale=False)
        kept, coefficients = backward_elimination(design, y, precision, self.ess, thresholds)

        equation.mean = {terms[row]: value for row, value in zip(kept, coefficients, strict=True)}
        self.residuals[index] = y - coefficients @ design[kept]
        self._update_level(equation)

    def _fit_scale(self, index: int, candidates: list[Term]) -> None:
        equation = self.equations[index]
        terms = [
            term
            for term in dict.fromkeys([*equation.log_scale, *candidates])
            if self._has_level_to_spare(term) and self.is_allowed_in_scale[term.first]
        ]
        design = self.basis.design(terms)
        y = self._working_response(index, design)
        thresholds = self._thresholds(terms, in_scale=True)
        kept, coefficients = backward_elimination(design, y, self.weights, self.ess, thresholds)

        equation.log_scale = {
            terms[row]: value for row, value in zip(kept, coefficients, strict=True)
        }
        # As in the finished map, only the part that varies is clipped.
        intercept = coefficients[0]
        varying = coefficients[1:] @ design[kept[1:]]
        self.log_scales[index] = intercept + varying.clip(-MAX_LOG_SCALE, MAX_LOG_SCALE)

    def _working_response(self, index: int, design: np.ndarray) -> np.ndarray:
        """The response whose least-squares fit is a log-scale's, by Fisher scoring as in a GLM."""
        residual = self.residuals[index]
        weighted = design * self.weights
        least_squares = np.linalg.solve(with_ridge(weighted @ design.T), weighted)
        information = 2 * DF / (DF + 3)  # of a Student t, about its log-scale

        # Starting from log |residual| is crude, but lands near the answer over any range of scales.
        # The floor keeps the logarithm finite, and 0.55 removes its bias for normal noise.
        floor = 0.03 * np.exp(self.log_scales[index])
        response = np.log(np.abs(residual) + floor) + 0.55
        for _ in range(3):
            log_scale = (least_squares @ response) @ design
            log_scale = log_scale.clip(-MAX_LOG_SCALE, MAX_LOG_SCALE)
            response = log_scale + _log_scale_score(residual * np.exp(-log_scale)) / information
        return response

    def _thresholds(self, terms: list[Term], *, in_scale: bool) -> np.ndarray:
        """The squared t statistic that each term must exceed to stay in a coordinate's equation."""
        # The largest of `dim` squared statistics of useless terms is about 2 log(dim). More is
        # asked of the terms that do more harm when they are extrapolated.
        threshold = 2 + 2 * np.log(self.dim)
        if in_scale:
            threshold += 4
        is_nonlinear = np.array([not self.basis.is_linear(term) for term in terms])
        return np.where(is_nonlinear, threshold + 12, threshold)

    def _precision(self, index: int) -> np.ndarray:
        """Each draw's weight in the regression of a mean: reweighted least squares for a t."""
        variance = np.exp(2 * self.log_scales[index])
        return self.weights * (DF + 1) / (DF * variance + self.residuals[index] ** 2)

    def _noise(self, index: int) -> np.ndarray:
        """A coordinate's residuals, divided by their fitted scales."""
        return self.residuals[index] * np.exp(-self.log_scales[index])

    # Levels: see `_Equation.level`.

    def _level_of(self, term: Term) -> int:
        """The highest level among a term's coordinates, or −1 for the constant."""
        coordinates = [self.basis.coordinate[index] for index in term if index != 0]
        return max((self.equations[coordinate].level for coordinate in coordinates), default=-1)

    def _has_level_to_spare(self, term: Term) -> bool:
        """Whether a coordinate may depend nonlinearly on this term, and so be a level above it."""
        return self._level_of(term) < MAX_DEPTH - 1

    def _update_level(self, equation: _Equation) -> None:
        """Linear terms of the mean are solved for within a level. Any other term adds a level."""
        levels = [1 + self._level_of(term) for term in equation.log_scale]
        for term in equation.mean:
            step = 0 if self.basis.is_linear(term) else 1
            levels.append(step + self._level_of(term))
        equation.level = max(levels)

    # The finished map.

    def to_map(self, centre: np.ndarray, spread: np.ndarray) -> Triangular:
        """The equations as a flow, for draws that were standardised by this centre and spread."""
        # This comes first, because it may drop terms.
        marginals = [self._fit_noise(index) for index in range(self.dim)]

        shift = np.array([equation.mean[CONSTANT] for equation in self.equations], float)
        log_scale = np.array([equation.log_scale[CONSTANT] for equation in self.equations], float)
        for index, marginal in enumerate(marginals):
            if marginal is None:
                # The equation was fitted as a t, but its noise will be a standard normal. So match
                # the variance, and also the mean where a constant shift can do that.
                noise = self._noise(index)
                offset = self.weights @ noise if self.equations[index].has_constant_scale else 0.0
                shift[index] += offset * np.exp(log_scale[index])
                log_scale[index] += np.log(self.weights @ (noise - offset) ** 2 + 1e-200) / 2

        unmix = self._linear_part()
        return Triangular(
            centre=centre,
            spread=spread,
            mix=unit_inverse(unmix),
            unmix=unmix,
            shift=shift,
            log_scale=log_scale,
            bends=self._nonlinear_part(),
            knots=_knots(marginals),
        )

    def _fit_noise(self, index: int) -> Marginal | None:
        """The density of a coordinate's noise, or None if it is normal.

        If the coordinate is fitted as well with no terms at all, they are dropped. That happens
        when it has two modes, which a regression on other coordinates only blurs.
        """
        equation = self.equations[index]
        noise = self._noise(index)
        marginal = fit_marginal(noise, self.weights, self.ess)
        num_terms = len(equation.mean) + len(equation.log_scale) - 2  # besides the two constants
        if marginal is None or num_terms == 0:
            return marginal

        y = self.u[:, index]
        without_terms = fit_marginal(y, self.weights, self.ess)
        if without_terms is None:
            return marginal

        gain = marginal.log_prob(noise) - self.log_scales[index] - without_terms.log_prob(y)
        if self.weights @ gain < 4 * num_terms / self.ess:
            self.equations[index] = _Equation()
            return without_terms
        return marginal

    def _linear_part(self) -> np.ndarray:
        """The unit lower triangular matrix that subtracts from u the linear terms of its means."""
        unmix = np.eye(self.dim)
        for index, equation in enumerate(self.equations):
            for term, coefficient in equation.mean.items():
                if term != CONSTANT and self.basis.is_linear(term):
                    unmix[index, self.basis.coordinate[term.first]] = -coefficient
        return unmix

    def _nonlinear_part(self) -> Bends | None:
        """The means' nonlinear terms and the log-scales' varying terms, if there are any."""
        used: set[Term] = set()
        for equation in self.equations:
            used.update(term for term in equation.mean if not self.basis.is_linear(term))
            used.update(term for term in equation.log_scale if term != CONSTANT)
        if not used:
            return None

        terms = sorted(used)
        column_of = {term: column for column, term in enumerate(terms)}
        means = np.zeros((self.dim, len(terms)))
        log_scales = np.zeros((self.dim, len(terms)))
        for index, equation in enumerate(self.equations):
            for term, coefficient in equation.mean.items():
                if not self.basis.is_linear(term):
                    means[index, column_of[term]] = coefficient
            for term, coefficient in equation.log_scale.items():
                if term != CONSTANT:
                    log_scales[index, column_of[term]] = coefficient
            self._update_level(equation)  # an earlier coordinate may have lost terms

        levels = np.array([equation.level for equation in self.equations])
        return Bends(np.array(terms), means, log_scales, levels, depth=int(levels.max()) + 1)


def _knots(marginals: list[Marginal | None]) -> np.ndarray | None:
    """Each coordinate's spline, shaped (dim, knots, 3), or None if all the noise is normal."""
    if all(marginal is None for marginal in marginals):
        return None
    splines = [identity_knots() if marginal is None else marginal.knots() for marginal in marginals]
    return np.ascontiguousarray(np.transpose(splines, (0, 2, 1)))


def _log_scale_score(noise: np.ndarray) -> np.ndarray:
    """The derivative of a Student t's log likelihood with respect to its log-scale."""
    return DF - (DF + 1) * DF / (DF + noise**2)
