"""The regressors of a triangular map, and how the significant ones are selected."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from flowlib.flows.triangular import BASES, basis

# The functions of each coordinate u, in the order of `flows.triangular.basis`. A hinge is a smooth
# max(0, u − knot), and the last is log(1 + u²).
LINEAR, SQUARE, LOW_HINGE, MIDDLE_HINGE, HIGH_HINGE, LOG_SQUARE = range(BASES)
HINGES = LOW_HINGE, MIDDLE_HINGE, HIGH_HINGE


class Term(NamedTuple):
    """A regressor: the product of two basis functions. Basis function 0 is the constant 1."""

    first: int
    """The index of one basis function."""
    second: int = 0
    """The index of another, if the term is an interaction."""


CONSTANT = Term(0)


class Basis:
    """Every basis function of every coordinate, evaluated at some standardised draws.

    Attributes:
        dim: The number of coordinates.
        values: Shaped (basis functions, draws).
        coordinate: For each basis function, the coordinate that it depends on. The constant has −1.
    """

    def __init__(self, u: np.ndarray) -> None:
        self.dim = u.shape[1]
        self.values = np.ascontiguousarray(basis(u).T)
        self.coordinate = np.append(-1, np.tile(np.arange(self.dim), BASES))

    def index(self, function: int, coordinate: int) -> int:
        """The index of one function, such as `LINEAR`, of one coordinate."""
        return 1 + function * self.dim + coordinate

    def is_linear(self, term: Term) -> bool:
        """Whether a term is the constant, or a coordinate itself."""
        return term.second == 0 and term.first <= self.dim

    def coordinates_in(self, terms: Iterable[Term]) -> list[int]:
        """The coordinates that any of these terms depends on, in increasing order."""
        coordinates = set()
        for term in terms:
            coordinates.update({int(self.coordinate[index]) for index in term if index != 0})
        return sorted(coordinates)

    def design(self, terms: Iterable[Term]) -> np.ndarray:
        """The transposed design matrix, shaped (terms, draws)."""
        rows = []
        for first, second in terms:
            if second == 0:
                rows.append(self.values[first])
            else:
                rows.append(self.values[first] * self.values[second])
        return np.array(rows)


def backward_elimination(
    design: np.ndarray, y: np.ndarray, weights: np.ndarray, ess: float, thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Weighted least squares, dropping the weakest term until all that remain are significant.

    Args:
        design: Shaped (terms, draws). The first term is the constant, which is always kept.
        y: The response at each draw.
        weights: The weight of each draw's squared error.
        ess: The draws' effective sample size.
        thresholds: For each term, the squared t statistic that it must exceed.

    Returns:
        The indices of the terms that are kept, and their coefficients.
    """
    weighted = design * weights
    inverse_gram = np.linalg.inv(with_ridge(weighted @ design.T))
    coefficients = inverse_gram @ (weighted @ y)
    # The covariance of the coefficients is this times the inverse Gram matrix.
    error_variance = weights @ (y - coefficients @ design) ** 2 / ess + 1e-300

    kept = np.arange(len(design))
    while len(kept) > 1:
        optional = kept[1:]
        variances = np.abs(np.diag(inverse_gram)[optional]) * error_variance
        significance = coefficients[optional] ** 2 / variances / thresholds[optional]
        if significance.min() > 1:
            break

        # Fixing one coefficient at zero is a rank-one update, so nothing is solved again.
        weakest = optional[np.argmin(significance)]
        update = inverse_gram[weakest] / inverse_gram[weakest, weakest]
        coefficients = coefficients - update * coefficients[weakest]
        inverse_gram = inverse_gram - np.outer(update, inverse_gram[weakest])
        kept = kept[kept != weakest]
    return kept, coefficients[kept]


def with_ridge(gram: np.ndarray) -> np.ndarray:
    """A Gram matrix with a slightly larger diagonal, so that collinear terms can be solved for."""
    return gram + np.diag(1e-11 * np.diag(gram) + 1e-200)
