"""How near draws and flows come to the example targets, whose answers are known exactly.

Every share is of all the draws: one that is outside the board, or not finite, counts as a miss.
"""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.flows.base import Flow, check_flow, in_own_precision, normal_log_prob
from flowlib.results.result import Result
from flowlib.results.statistics import mean_ess
from flowlib.runtime import checks
from flowlib.targets.base import Target, check_target
from flowlib.targets.examples import FILLED

FOUND = 0.25  # of its exact share of the draws, that a cell or a mode needs to count as found


class Estimate(NamedTuple):
    """A Monte Carlo estimate and its standard error."""

    value: float
    error: float


class BoardScore(NamedTuple):
    """Draws against the checkerboard."""

    mass: float
    """The share of the draws on filled cells."""
    mass_error: float
    """Its standard error, which allows for autocorrelation if the draws came in chains."""
    exact_mass: float
    cells_found: int
    """How many of the 8 filled cells hold at least a quarter of their exact share."""
    total_variation: float
    """Half the summed gaps between shares and exact masses, over the squares and the outside."""


def board(x: ArrayLike, sharpness: float | None, *, bins: int = 4) -> BoardScore:
    """Score draws shaped (n, 2) or (chain, draw, 2) against `targets.checkerboard(sharpness)`.

    Total variation is over a grid of `bins` × `bins` squares, by default the cells.
    """
    points = _points(x, 2)
    inside = (np.abs(points) < 2).all(-1)
    hits = inside & (np.floor(np.where(inside[..., None], points, 0)).sum(-1) % 2 == 0)
    chained = hits.ndim == 2 and hits.shape[1] >= 8 and hits.any() and not hits.all()
    size = mean_ess(hits) if chained else hits.size
    gaps = cell_shares(points, bins=bins) - cell_masses(sharpness, bins=bins)
    return BoardScore(
        float(hits.mean()),
        float(hits.std() / np.sqrt(size)),
        float(cell_masses(sharpness)[FILLED].sum()),
        int((cell_shares(points)[FILLED] >= FOUND * cell_masses(sharpness)[FILLED]).sum()),
        float(np.abs(gaps).sum() + abs(gaps.sum())) / 2,
    )


def cell_shares(x: ArrayLike, *, bins: int = 4) -> np.ndarray:
    """The share of the draws in each square of a grid on [−2, 2]², indexed by x₁ and then x₂."""
    points, edges = _points(x, 2).reshape(-1, 2), _edges(bins)
    kept = points[(np.abs(points) < 2).all(1)]
    return np.histogram2d(kept[:, 0], kept[:, 1], (edges, edges))[0] / len(points)


def cell_masses(sharpness: float | None, *, bins: int = 4) -> np.ndarray:
    """The board's exact mass in each square of the same grid."""
    offsets = _edges(bins)[:, None] - np.arange(-2, 2)
    if sharpness is None:
        below = offsets.clip(0, 1)
    else:  # the distribution function of a unit uniform plus logistic noise
        s = checks.number("sharpness", sharpness)
        below = (np.logaddexp(0, s * offsets) - np.logaddexp(0, s * (offsets - 1))) / s
    along = np.diff(below, axis=0)
    return along @ FILLED @ along.T / 8


def keeps_both_modes(x: ArrayLike) -> bool:
    """Whether each half-plane of the crescent, left and right, has a quarter of the draws."""
    points = _points(x, 2).reshape(-1, 2)
    first = np.where(np.isfinite(points).all(1), points[:, 0], 0)
    return bool(min((first < 0).mean(), (first > 0).mean()) >= 0.25)


def mode_shares(x: ArrayLike, means: ArrayLike) -> np.ndarray:
    """The share of the draws that is nearest to each row of `means`."""
    centres = checks.samples("means", means, least=1)
    points = _points(x, centres.shape[1]).reshape(-1, centres.shape[1])
    kept = points[np.isfinite(points).all(1)]
    nearest = np.argmin((centres**2).sum(1) - 2 * kept @ centres.T, axis=1)
    return np.bincount(nearest, minlength=len(centres)) / len(points)


def draws_per_gradient(result: Result) -> float:
    """The effective draws of a sampler's worst entry, for each gradient after its warm-up."""
    return float(np.nan_to_num(result.min_ess)) / max(int(result.stats["n_steps"].sum()), 1)


def chance_of_gap(first: ArrayLike, second: ArrayLike) -> float:
    """Fisher's two-sided p-value that two sets of yes-or-no outcomes have the same rate."""
    from scipy.stats import fisher_exact  # slow to import

    groups = [checks.finite("first", first) > 0, checks.finite("second", second) > 0]
    if not all(group.size for group in groups):
        raise ValueError("first and second must each hold at least one outcome.")
    return float(fisher_exact([[group.sum(), (~group).sum()] for group in groups]).pvalue)


def kl_divergence(key: Array, target: Target, flow: Flow, *, n: int = 8192) -> Estimate:
    """KL(flow ‖ target) itself, and not a bound: the target's normaliser must be known."""
    if (log_normalizer := check_target(target).log_normalizer) is None:
        raise ValueError("target has no log_normalizer, so only its ELBO is known. Give one.")
    gap, _ = negative_elbo(key, target, flow, n=n)
    return Estimate(gap.value + float(log_normalizer), gap.error)


def negative_elbo(
    key: Array, target: Target, flow: Flow, *, n: int = 8192
) -> tuple[Estimate, np.ndarray]:
    """KL(flow ‖ target) − log Z, and the flow's n draws. It is inf if any draw is impossible."""
    dim = check_flow(flow, check_target(target).dim).dim
    shape = checks.draws("n", n, dim, least=2), dim
    z = checks.generator(key).standard_normal(shape, np.float32)
    x, log_det = jax.device_get(flow.forward_and_log_det(z))
    if np.isfinite(x).all():
        log_density = in_own_precision(flow, x, lambda: target.log_density(x))
        gaps = normal_log_prob(z) - log_det - np.asarray(log_density)
        if np.isfinite(gaps).all():
            return Estimate(float(gaps.mean(dtype=float)), float(gaps.std(ddof=1) / np.sqrt(n))), x
    return Estimate(np.inf, np.inf), x


def _points(x: ArrayLike, dim: int) -> np.ndarray:
    points = np.asarray(checks.floats("x", x), float)
    if points.ndim not in (2, 3) or points.shape[-1] != dim or not points.size:
        raise ValueError(
            f"x must hold draws shaped (n, {dim}) or (chain, draw, {dim}); got {points.shape}."
        )
    return points


def _edges(bins: int) -> np.ndarray:
    return np.linspace(-2, 2, checks.count("bins", bins, most=1024) + 1)
