"""Fitting one triangular map: each coordinate's mean and log-scale, given those before it.

Terms are chosen one coordinate at a time and kept only when significant. A hierarchy needs few
of them, so a few thousand draws suffice in hundreds of dimensions, and a log-scale that is
truly linear stays linear far beyond the draws, down the neck of a funnel.
"""

import dataclasses

import numpy as np

from flowlib.fitting.regression import moments
from flowlib.fitting.regression.marginals import Marginal, fit_marginal, straight_knots
from flowlib.flows.triangular import (
    BASES,
    MAX_DEPTH,
    MAX_LOG_SCALE,
    Bends,
    Triangular,
    basis,
    unit_inverse,
)

FREEDOM = 8.0  # residuals are weighted as a Student t, so a stray draw cannot steer a fit
PASSES = 4

Term = tuple[int, int]  # a product of two columns of the basis; column 0 is the constant
CONSTANT = (0, 0)


@dataclasses.dataclass
class _Equation:
    """One coordinate's terms and coefficients."""

    mean: dict[Term, float]
    log_scale: dict[Term, float]
    level: int = 0


def fit_triangular(
    x: np.ndarray, weights: np.ndarray, independent: float, gradient: np.ndarray | None = None
) -> Triangular:
    """A sparse triangular map, with a spline for each residual that is not normal.

    The weights sum to 1, and the rows are worth about `independent` independent draws.
    `gradient` is that of the log density at each row, where it is known.
    """
    centre, spread = moments.centre_and_spread(x, weights)
    fitter = _Fitter((x - centre) / spread, weights, independent)
    for index in range(PASSES):
        if not fitter.improve(first=index == 0) and index:
            break
    if gradient is not None:
        fitter.sharpen(gradient * spread)
    return fitter.to_map(centre, spread)


def orders(x: np.ndarray, sizes: np.ndarray, independent: float) -> list[np.ndarray]:
    """Orders worth trying: as given; the coordinates that set others' scales first; reversed.

    `sizes` is anything whose magnitude follows each coordinate's local scale, or its inverse.
    """
    dim = x.shape[1]
    natural = np.arange(dim)
    centre, spread = moments.centre_and_spread(x)
    u = ((x - centre) / spread).clip(-3, 3)
    force = np.abs(sizes) / moments.centre_and_spread(sizes)[1]
    links = np.nan_to_num(np.corrcoef(u.T, np.log(force + 1e-3).T))[:dim, dim:] ** 2
    np.fill_diagonal(links, 0)
    influence = np.where(links > 25 / independent, links, 0).sum(1)
    hubs = [i for i in np.argsort(-influence) if influence[i] > max(influence.max() / 4, 0.05)]
    hubs_first = np.array(list(dict.fromkeys([*hubs, *natural])))
    late = bool(hubs and max(hubs) >= max(len(hubs), dim // 4))
    tried = [natural] + [hubs_first] * late + [natural[::-1]] * (dim <= 24)
    return [np.array(order) for order in dict.fromkeys(map(tuple, tried))]


class _Fitter:
    def __init__(self, u: np.ndarray, weights: np.ndarray, independent: float) -> None:
        self.u, self.weights, self.independent, self.dim = u, weights, independent, u.shape[1]
        self.table = np.ascontiguousarray(basis(u).T)
        self.owner = np.append(-1, np.tile(np.arange(self.dim), BASES))
        self.equations = [_Equation({CONSTANT: 0.0}, {CONSTANT: 0.0}) for _ in range(self.dim)]
        # A scale that is exponential in a heavy-tailed coordinate, or in a square, overflows in
        # the very tails where it matters.
        light, none = np.abs(u).max(0) < 9, np.zeros(self.dim, bool)
        self.may_scale = np.concatenate([[True], light, none, light, light, light, ~none])
        self.hubs = none  # coordinates that set many others' scales
        self.residuals, self.log_scales = u.T.copy(), np.zeros(u.T.shape)

    def improve(self, *, first: bool) -> bool:
        """Revise every equation, and say whether any gained or lost a term."""
        before = [(set(e.mean), set(e.log_scale)) for e in self.equations]
        bent = [{self.owner[c] for t in e.log_scale for c in t if c} for e in self.equations]
        self.hubs = np.bincount([hub for hubs in bent for hub in hubs], minlength=self.dim) >= 8
        offers = self._linear_offers() if first else self._mean_offers()
        for index, offered in enumerate(offers):
            self._fit_mean(index, offered)
        for index, offered in enumerate(self._scale_offers()):
            self._fit_scale(index, offered)
            self._fit_mean(index, [])
        return before != [(set(e.mean), set(e.log_scale)) for e in self.equations]

    def sharpen(self, force: np.ndarray) -> None:
        """Fit again the means that must hold down a neck, with the gradient as a control variate.

        A normal coordinate's residual is minus its variance times its gradient. So with that as
        one more regressor there is next to no noise left, however few draws reach the neck.
        """
        for index, equation in enumerate(self.equations):
            if len(equation.log_scale) == 1:
                continue
            y, precision = self.u[:, index], self._precision(index)
            control = np.exp(2 * self.log_scales[index]) * force[:, index]
            design = np.vstack([self._design(list(equation.mean)), control])
            weighted = design * precision
            values = np.linalg.solve(_ridged(weighted @ design.T), weighted @ y)
            if (
                precision @ (y - values @ design) ** 2
                < 0.2 * precision @ self.residuals[index] ** 2
            ):
                equation.mean = dict(zip(equation.mean, values[:-1], strict=True))
                self.residuals[index] = y - values[:-1] @ design[:-1]

    def to_map(self, centre: np.ndarray, spread: np.ndarray) -> Triangular:
        shapes = [self._fit_shape(index) for index in range(self.dim)]
        terms = sorted(
            {t for e in self.equations for t in e.mean if not self._is_linear(t)}
            | {t for e in self.equations for t in e.log_scale if t != CONSTANT}
        )
        unmix, shift, log_scale = np.eye(self.dim), np.zeros(self.dim), np.zeros(self.dim)
        means, scales = np.zeros((2, self.dim, len(terms)))
        column = {term: index for index, term in enumerate(terms)}
        for index, equation in enumerate(self.equations):
            for term, value in equation.mean.items():
                if term == CONSTANT:
                    shift[index] = value
                elif self._is_linear(term):
                    unmix[index, term[0] - 1] = -value
                else:
                    means[index, column[term]] = value
            for term, value in equation.log_scale.items():
                if term != CONSTANT:
                    scales[index, column[term]] = value
            noise = self.residuals[index] * np.exp(-self.log_scales[index])
            log_scale[index] = equation.log_scale[CONSTANT]
            if shapes[index] is None:
                offset = self.weights @ noise if len(equation.log_scale) == 1 else 0.0
                shift[index] += offset * np.exp(log_scale[index])
                log_scale[index] += np.log(self.weights @ (noise - offset) ** 2 + 1e-200) / 2
        levels = np.array([self._relevel(equation) for equation in self.equations])
        bends = (
            Bends(np.array(terms), means, scales, levels, int(levels.max()) + 1) if terms else None
        )
        knots = None
        if any(shapes):
            each = [straight_knots() if shape is None else shape.knots() for shape in shapes]
            knots = np.ascontiguousarray(np.transpose(each, (0, 2, 1)))
        mix = unit_inverse(unmix)
        return Triangular(centre, spread, mix, unmix, shift, log_scale, bends, knots)

    def _fit_shape(self, index: int) -> Marginal | None:
        """The density of a residual. Terms that only blur it, as across two wells, are dropped."""
        equation, log_scale = self.equations[index], self.log_scales[index]
        noise = self.residuals[index] * np.exp(-log_scale)
        shape = fit_marginal(noise, self.weights, self.independent)
        count = len(equation.mean) + len(equation.log_scale) - 2
        if shape is None or not count:
            return shape
        alone = fit_marginal(self.u[:, index], self.weights, self.independent)
        if alone is not None:
            gain = shape.log_prob(noise) - log_scale - alone.log_prob(self.u[:, index])
            if self.weights @ gain < 4 * count / self.independent:
                equation.mean, equation.log_scale = {CONSTANT: 0.0}, {CONSTANT: 0.0}
                return alone
        return shape

    def _linear_offers(self) -> list[list[Term]]:
        """The earlier coordinates that matter most in a plain linear regression."""
        factor = moments.cholesky(moments.covariance(moments.tamed(self.u), self.weights)[1])
        inverse = np.tril(np.linalg.inv(factor))
        strength = np.tril(inverse**2 / (np.cumsum(inverse**2, axis=0) - inverse**2 + 1e-300), -1)
        return [
            [
                (1 + j, 0)
                for j in np.argsort(-row[:i])[:40]
                if i <= 24 or row[j] * self.independent > 6
            ]
            for i, row in enumerate(strength)
        ]

    def _mean_offers(self) -> list[list[Term]]:
        precision = np.array([self._precision(index) for index in range(self.dim)])
        scores = (self.table @ (precision * self.residuals).T) ** 2 / (self.table**2 @ precision.T)
        offers = self._best(scores, 6)
        for equation, offered in zip(self.equations, offers, strict=True):
            # How far a coordinate follows its parents may change with whatever sets its scale.
            strongest = sorted(equation.mean, key=lambda term: -abs(equation.mean[term]))
            parents = [term[0] for term in strongest if self._is_linear(term) and term[0]][:3]
            for hub in sorted({self.owner[term[0]] for term in equation.log_scale} - {-1})[:3]:
                hub_columns = 1 + hub + self.dim * np.array([0, 2, 3, 4])
                offered += [(int(c), p) for c in hub_columns for p in [0, *parents] if p != 1 + hub]
        return offers

    def _scale_offers(self) -> list[list[Term]]:
        surprise = _surprise(self.residuals * np.exp(-self.log_scales))
        surprise -= (surprise @ self.weights)[:, None]
        variance = self.table**2 @ self.weights - (self.table @ self.weights) ** 2
        scores = (self.table @ (surprise * self.weights).T) ** 2 / (variance[:, None] + 1e-12)
        scores[~self.may_scale] = 0
        offers = self._best(scores, 3)
        for equation, offered in zip(self.equations, offers, strict=True):
            hubs = {self.owner[term[0]] for term in [*offered, *equation.log_scale]} - {-1}
            offered += [(int(1 + hub), 0) for hub in sorted(hubs)]
            known = {self.owner[term[0]] for term in equation.log_scale} - {-1}
            offered += [
                (int(1 + hub + self.dim * base), 0) for hub in sorted(known) for base in (2, 4)
            ]
        return offers

    def _best(self, scores: np.ndarray, most: int) -> list[list[Term]]:
        earlier = (self.owner[:, None] < np.arange(self.dim)) & (self.owner[:, None] >= 0)
        scores = np.where(earlier, np.nan_to_num(scores), 0) * self.independent
        # With few coordinates there is time to try terms that help only in company.
        least = 0.0 if self.dim <= 24 else 6.0
        return [[(int(c), 0) for c in np.argsort(-s)[:most] if s[c] > least] for s in scores.T]

    def _fit_mean(self, index: int, offered: list[Term]) -> None:
        equation = self.equations[index]
        terms = [
            t
            for t in dict.fromkeys([*equation.mean, *offered])
            if self._is_linear(t) or self._may_bend(t)
        ]
        design, precision = self._design(terms), self._precision(index)
        kept, values = self._select(index, terms, design, self.u[:, index], precision, scale=False)
        equation.mean = {terms[k]: value for k, value in zip(kept, values, strict=True)}
        self.residuals[index] = self.u[:, index] - values @ design[kept]
        self._relevel(equation)

    def _relevel(self, equation: _Equation) -> int:
        """The level that an equation's terms put it at."""
        bent = [t for t in equation.mean if not self._is_linear(t)] + list(equation.log_scale)
        equation.level = max(
            max(map(self._level, equation.mean)), 1 + max(map(self._level, bent)), 0
        )
        return equation.level

    def _fit_scale(self, index: int, offered: list[Term]) -> None:
        equation, residual = self.equations[index], self.residuals[index]
        terms = [
            t
            for t in dict.fromkeys([*equation.log_scale, *offered])
            if self._may_bend(t) and self.may_scale[t[0]]
        ]
        design = self._design(terms)
        # Regressing log |r| is crude but lands near the answer over any range of scales.
        working = np.log(np.abs(residual) + 0.03 * np.exp(self.log_scales[index])) + 0.55
        information = 2 * FREEDOM / (FREEDOM + 3)
        projection = np.linalg.solve(
            _ridged((design * self.weights) @ design.T), design * self.weights
        )
        for _ in range(3):
            fitted = ((projection @ working) @ design).clip(-MAX_LOG_SCALE, MAX_LOG_SCALE)
            working = fitted + _surprise(residual * np.exp(-fitted)) / information
        kept, values = self._select(index, terms, design, working, self.weights, scale=True)
        equation.log_scale = {terms[k]: value for k, value in zip(kept, values, strict=True)}
        varying = (values[1:] @ design[kept[1:]]).clip(-MAX_LOG_SCALE, MAX_LOG_SCALE)
        self.log_scales[index] = values[0] + varying

    def _select(
        self,
        index: int,
        terms: list[Term],
        design: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        *,
        scale: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Weighted least squares, dropping the weakest term until all that remain earn a place."""
        weighted = design * weights
        inverse = np.linalg.inv(_ridged(weighted @ design.T))
        values = inverse @ (weighted @ y)
        noise = weights @ (y - values @ design) ** 2 / self.independent + 1e-300
        curved = np.array([not self._is_linear(term) for term in terms])
        bars = 2 + 2 * np.log(self.dim) + 4 * scale + 12 * curved
        # A bend in a hub costs everything below it one more sweep, so it must gain 0.05 nats.
        bars = bars + self.hubs[index] * (curved | scale) * 0.1 * self.independent
        kept = np.arange(len(terms))
        while len(kept) > 1:
            merit = values[kept] ** 2 / (np.abs(np.diag(inverse)[kept]) * noise) / bars[kept]
            weakest = kept[1 + np.argmin(merit[1:])]
            if merit[1:].min() > 1:
                break
            lever = inverse[weakest] / inverse[weakest, weakest]
            values, inverse = (
                values - lever * values[weakest],
                inverse - np.outer(lever, inverse[weakest]),
            )
            kept = kept[kept != weakest]
        return kept, values[kept]

    def _design(self, terms: list[Term]) -> np.ndarray:
        return np.array([self.table[a] * self.table[b] if b else self.table[a] for a, b in terms])

    def _precision(self, index: int) -> np.ndarray:
        variance = np.exp(2 * self.log_scales[index])
        return self.weights * (FREEDOM + 1) / (FREEDOM * variance + self.residuals[index] ** 2)

    def _is_linear(self, term: Term) -> bool:
        return term[1] == 0 and term[0] <= self.dim

    def _level(self, term: Term) -> int:
        return max((self.equations[self.owner[c]].level for c in term if c), default=-1)

    def _may_bend(self, term: Term) -> bool:
        return self._level(term) < MAX_DEPTH - 1


def _surprise(noise: np.ndarray) -> np.ndarray:
    """The slope of a t's log-likelihood in its log-scale."""
    return FREEDOM - (FREEDOM + 1) * FREEDOM / (FREEDOM + noise**2)


def _ridged(gram: np.ndarray) -> np.ndarray:
    return gram + np.diag(1e-11 * np.diag(gram) + 1e-200)
