"""Fitting a linear flow to a window of a few chains, which may be in different modes."""

from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import softmax

from flowlib.fitting.regression.proposal import Proposal
from flowlib.flows.base import normal_log_prob
from flowlib.flows.low_rank import LowRank
from flowlib.flows.triangular import Triangular
from flowlib.inference.proposals import low_rank

SEPARATED = 4.0  # the distance between two chains over the sum of their spreads
SIGNIFICANT = 4.0  # standard errors by which a mode must differ from the first, in any coordinate
NEGLIGIBLE = 12.0  # nats by which a mode is lighter than the heaviest, once its chains have settled
LEAST_WEIGHT = 1e-3  # so that a light mode is still proposed


class Window(NamedTuple):
    """Draws, each array shaped (chain, step, ...)."""

    x: np.ndarray
    log_p: np.ndarray
    gradient: np.ndarray


def standard(flow: LowRank) -> Proposal:
    """A linear flow as a proposal with one component."""
    return Proposal.of([Triangular.gaussian(np.zeros(flow.dim), np.ones(flow.dim))], outer=flow)


def fit_window(
    window: Window, old: LowRank, cost: float, *, oblique: bool
) -> tuple[Proposal, np.ndarray]:
    """A proposal with a component for each mode, and the chains that are in modes worth keeping.

    The modes share one linear flow, and their components differ only where that is significant. So
    a swap of components moves few coordinates, and is accepted in any dimension.
    """
    labels = _groups(window.x)
    groups = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
    x, gradient = window.x.copy(), window.gradient.copy()
    for chains in groups:
        x[chains] += window.x[groups[0]].mean((0, 1)) - window.x[chains].mean((0, 1))
        gradient[chains] += window.gradient[groups[0]].mean((0, 1)) - gradient[chains].mean((0, 1))
    rows = np.concatenate(x), np.concatenate(gradient)
    flow = low_rank.fit_low_rank(*rows, cost) if oblique else low_rank.fit_diagonal(*rows)
    flow = min(old, flow, key=lambda own: low_rank.fisher_divergence(own, *rows))
    flow = low_rank.recentred(flow, *rows)
    if len(groups) == 1:
        return standard(flow), groups[0]

    own = [Window(*(np.concatenate(array[chains]) for array in window)) for chains in groups]
    parts = _components(flow, own)
    # Each mode's weight is its evidence lower bound, from its own chains. A chain that is still
    # rising may yet gain as much again.
    bounds = np.array(
        [_lower_bound(flow, part, draws) for part, draws in zip(parts, own, strict=True)]
    )
    # Chains that have not moved give no bound. Their mode is kept, as if it were the heaviest.
    is_known = np.isfinite(bounds)
    bounds[~is_known] = bounds[is_known].max() if is_known.any() else 0
    half = window.log_p.shape[1] // 2
    rises = [
        np.mean(window.log_p[chains, half:]) - np.mean(window.log_p[chains, :half])
        for chains in groups
    ]
    kept = np.flatnonzero(bounds + 3 * np.fmax(rises, 0) >= bounds.max() - NEGLIGIBLE)
    weights = np.maximum(softmax(bounds[kept]), LEAST_WEIGHT)
    proposal = Proposal.of([parts[k] for k in kept], weights, outer=flow)
    return proposal, np.concatenate([groups[k] for k in kept])


def _groups(x: np.ndarray) -> np.ndarray:
    """A label for each chain. Two that some coordinate, or some direction, keeps apart differ."""
    means, spreads = x.mean(1), x.std(1) + 1e-300
    early, late = np.array_split(x, 2, axis=1)
    together = np.eye(len(x), dtype=bool)
    for a, b in zip(*np.triu_indices(len(x), 1), strict=True):
        unit = spreads[a] + spreads[b]
        # The direction is found on other draws than it is tested on.
        direction = (early[a].mean(0) - early[b].mean(0)) / unit**2
        first, second = late[a] @ direction, late[b] @ direction
        oblique = abs(first.mean() - second.mean()) / (first.std() + second.std() + 1e-300)
        together[a, b] = max(oblique / 2, np.max(np.abs(means[a] - means[b]) / unit)) < SEPARATED
    return connected_components(together, directed=False)[1]


def _components(flow: LowRank, groups: list[Window]) -> list[Triangular]:
    """A diagonal normal for each mode, in the flow's base."""
    estimates = []
    for draws in groups:
        y, force = flow.inverse_point(draws.x)[0], flow.pull_gradients(draws.gradient)
        variance = y.std(0) / force.std(0).clip(1e-300)
        # For a normal, a draw plus its variance times its gradient is the mean exactly.
        centres = y + variance * force
        centres = np.where(centres.var(0) < y.var(0), centres, y)
        error = np.sqrt(np.mean(centres.var(0) / variance) * 2 / len(y)) + 1e-3
        estimates.append((centres.mean(0), np.log(variance.clip(1e-100, 1e100)) / 2, error))
    centre, log_spread, first_error = estimates[0]
    parts = []
    for own_centre, own_log_spread, error in estimates:
        least = SIGNIFICANT * np.hypot(error, first_error)
        moved = np.abs(own_centre - centre) > least * np.exp(log_spread)
        resized = np.abs(own_log_spread - log_spread) > least
        spread = np.exp(np.where(resized, own_log_spread, log_spread))
        parts.append(Triangular.gaussian(np.where(moved, own_centre, centre), spread))
    return parts


def _lower_bound(flow: LowRank, part: Triangular, draws: Window) -> float:
    z, log_det = part.inverse_point(flow.inverse_point(draws.x)[0])
    return float(np.mean(draws.log_p - normal_log_prob(z) - log_det))
