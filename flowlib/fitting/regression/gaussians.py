"""Mixtures of Gaussians, fitted to weighted draws by expectation–maximisation (EM)."""

from typing import NamedTuple

import numpy as np

from flowlib.fitting.regression import moments
from flowlib.fitting.regression.draws import Draws
from flowlib.fitting.regression.proposal import Proposal
from flowlib.flows.triangular import Triangular

MAX_ITERATIONS = 15  # of EM
TOLERANCE = 4e-3  # EM stops once an iteration changes the mean log likelihood by less than this
DRAWS_TO_KEEP = 2  # for each dimension. A component with fewer has no usable covariance.


class Gaussian(NamedTuple):
    """A component of a mixture."""

    weight: float
    """Its probability."""
    mean: np.ndarray
    """Shaped (dim,)."""
    factor: np.ndarray
    """The lower Cholesky factor of its covariance."""


class Assignment(NamedTuple):
    """The result of EM's expectation step."""

    responsibilities: np.ndarray
    """The probability that each draw came from each component, shaped (components, n)."""
    log_q: np.ndarray
    """The mixture's log density at each draw, up to a constant."""


def to_proposal(components: list[Gaussian]) -> Proposal:
    """The same mixture, in the form that can be sampled and used as a flow."""
    maps = [Triangular.gaussian(component.mean, component.factor) for component in components]
    weights = np.array([component.weight for component in components])
    return Proposal.of(maps, weights)


def from_labels(draws: Draws, labels: np.ndarray) -> list[Gaussian]:
    """The mixture that EM reaches from a first clustering, given as a label for each draw."""
    is_member = labels == np.unique(labels)[:, None]
    start = maximisation_step(draws, is_member.astype(float))
    components, _ = run_em(draws, start)
    return components


def run_em(draws: Draws, components: list[Gaussian]) -> tuple[list[Gaussian], Assignment]:
    """The components that EM converges to from these, and its last expectation step."""
    assignment = expectation_step(draws.x, components)
    for _ in range(MAX_ITERATIONS):
        score_before = draws.weights @ assignment.log_q
        updated = maximisation_step(draws, assignment.responsibilities)
        if updated:  # with very few draws, no component may survive
            components = updated

        assignment = expectation_step(draws.x, components)
        if abs(draws.weights @ assignment.log_q - score_before) < TOLERANCE:
            break
    return components, assignment


def expectation_step(x: np.ndarray, components: list[Gaussian]) -> Assignment:
    """How likely each component is to have made each row of x."""
    columns = np.ascontiguousarray(x.T)
    log_terms = np.empty((len(components), len(x)))
    for index, (weight, mean, factor) in enumerate(components):
        whitened = np.linalg.inv(factor) @ (columns - mean[:, None])
        log_peak = np.log(weight) - np.log(np.diag(factor)).sum()
        log_terms[index] = log_peak - np.einsum("dn,dn->n", whitened, whitened) / 2

    largest = log_terms.max(0)
    # The floor keeps subnormal numbers out, because arithmetic on them is very slow.
    terms = np.exp(np.maximum(log_terms - largest, -50))
    total = terms.sum(0)
    return Assignment(responsibilities=terms / total, log_q=largest + np.log(total))


def maximisation_step(draws: Draws, responsibilities: np.ndarray) -> list[Gaussian]:
    """A Gaussian for each row of responsibilities, except those that have too few draws."""
    dim = draws.x.shape[1]
    components = []
    for responsibility in responsibilities:
        if responsibility.sum() < DRAWS_TO_KEEP * (dim + 3):
            continue
        rows = np.flatnonzero(responsibility > 1e-4)
        weights = draws.weights[rows] * responsibility[rows]
        mean, covariance = moments.covariance(draws.x[rows], weights / weights.sum())

        # A covariance from few draws is too small in some direction, so inflate it, up to twofold.
        effective_draws = draws.ess * responsibility.mean()
        inflation = 1 + (dim + 2) / max(effective_draws, dim + 2)
        components.append(Gaussian(weights.sum(), mean, moments.cholesky(inflation * covariance)))
    return components
