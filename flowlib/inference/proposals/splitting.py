"""Growing a mixture of Gaussians by splitting the components that fit badly.

The target's density p is known at each draw, so the fit of a mixture q can be measured directly:
log p − log q is constant where q is right.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import solve_triangular

from flowlib.fitting.regression import moments
from flowlib.fitting.regression.draws import Draws
from flowlib.fitting.regression.gaussians import (
    Assignment,
    Gaussian,
    expectation_step,
    maximisation_step,
    run_em,
    to_proposal,
)
from flowlib.fitting.regression.proposal import Proposal

MAX_COMPONENTS = 128
# A standard deviation of log p − log q, at which 5 in 6 independence proposals are accepted.
GOOD_FIT = 0.3
DRAWS_TO_SPLIT = 6  # effective draws for each dimension, so that each half can be fitted
MAX_AXES_TRIED = 32  # coordinates that are examined for two modes, when a component is split


def grow(draws: Draws, start: list[Gaussian]) -> Iterator[Proposal]:
    """Mixtures of ever more components, until all fit well or have too few draws to be split.

    Args:
        draws: What to fit.
        start: The components from which EM finds the first mixture.
    """
    components, assignment = run_em(draws, start)
    while True:
        yield to_proposal(components)

        chosen = _worth_splitting(draws, components, assignment)
        if not chosen:
            return
        unsplit = [component for index, component in enumerate(components) if index not in chosen]
        halves = []
        for index in chosen:
            its_draws = draws.reweighted(assignment.responsibilities[index])
            halves += _split(its_draws, components[index])

        num_before = len(components)
        components, assignment = run_em(draws, unsplit + halves)
        if len(components) <= num_before:
            return


def _worth_splitting(draws: Draws, components: list[Gaussian], assignment: Assignment) -> list[int]:
    """The indices of the components that fit badly and have draws enough, the worst first."""
    log_ratios = (draws.log_p - assignment.log_q)[:, None]
    variances = []
    for weights in assignment.responsibilities * draws.weights:
        _, variance = moments.covariance(log_ratios, weights / weights.sum())
        variances.append(variance.item())
    misfits = np.sqrt(variances)

    dim = draws.x.shape[1]
    effective_draws = draws.ess * assignment.responsibilities.mean(1)
    has_enough = effective_draws > DRAWS_TO_SPLIT * (dim + 1)

    component_weights = [component.weight for component in components]
    worst_first = np.argsort(-misfits * component_weights)
    chosen = [index for index in worst_first if misfits[index] > GOOD_FIT and has_enough[index]]
    return chosen[: MAX_COMPONENTS - len(components)]


def _split(draws: Draws, component: Gaussian) -> list[Gaussian]:
    """Two components in the place of one, or the same one if no cut leaves draws for two.

    The draws are cut at the component's mean, across each of three directions. Each cut gets one
    iteration of EM, and the one with the highest likelihood is kept.
    """
    best = [component._replace(weight=1.0)]
    best_score = -np.inf
    for projection in _projections_to_cut(draws, component):
        is_above = projection > 0
        pair = maximisation_step(draws, np.array([is_above, ~is_above], float))
        if len(pair) < 2:
            continue
        pair = maximisation_step(draws, expectation_step(draws.x, pair).responsibilities)
        if len(pair) < 2:
            continue

        score = draws.weights @ expectation_step(draws.x, pair).log_q
        if score > best_score:
            best = pair
            best_score = score
    return [half._replace(weight=component.weight * half.weight) for half in best]


def _projections_to_cut(draws: Draws, component: Gaussian) -> list[np.ndarray]:
    """Each draw's position along three directions in which a Gaussian may span two modes."""
    factor = component.factor
    centred = draws.x - component.mean
    whitened = solve_triangular(factor, centred.T, lower=True, check_finite=False).T

    # The direction in which the gradient varies most. In whitened coordinates a Gaussian's gradient
    # has unit variance, and across a gap between modes it has more.
    whitened_gradient = moments.winsorised(draws.gradient @ factor)
    _, gradient_covariance = moments.covariance(whitened_gradient, draws.weights)
    steepest = np.linalg.eigh(gradient_covariance).eigenvectors[:, -1]

    # The longest principal axis, once each coordinate is scaled to unit variance.
    deviations = draws.x.std(0).clip(moments.TINY)
    longest = np.linalg.svd(factor / deviations[:, None]).Vh[0]

    # The coordinate that looks most bimodal. Kurtosis minus squared skewness is at least 1, and it
    # is 1 only for a distribution on two points.
    axes = factor[:MAX_AXES_TRIED]
    coordinates = whitened @ (axes / np.linalg.norm(axes, axis=1, keepdims=True)).T
    kurtosis = draws.weights @ coordinates**4
    skewness = draws.weights @ coordinates**3
    most_bimodal = np.argmin(kurtosis - skewness**2)

    return [whitened @ steepest, whitened @ longest, coordinates[:, most_bimodal]]
