"""How near draws and flows come to the example targets, whose answers are known exactly.

Every share is of all the draws: one that is outside the board, or not finite, counts as a miss.
"""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.flows.base import Flow, check_flow, in_flow_precision, normal_log_prob
from flowlib.results.result import Result
from flowlib.results.statistics import mean_ess
from flowlib.runtime import checks
from flowlib.targets.base import Target, check_target
from flowlib.targets.examples import FILLED

FOUND = 0.25  # a cell or a mode counts as found once it has this fraction of its exact share


class Estimate(NamedTuple):
    """A Monte Carlo estimate."""

    value: float
    """The estimate itself."""
    error: float
    """Its standard error."""


class BoardScore(NamedTuple):
    """Draws against the checkerboard."""

    mass: float
    """The share of the draws on filled cells."""
    mass_error: float
    """Its standard error, which allows for autocorrelation if the draws came in chains."""
    exact_mass: float
    """The target's own mass on filled cells, which is under 1 if their edges are soft."""
    cells_found: int
    """How many of the 8 filled cells hold at least a quarter of their exact share."""
    total_variation: float
    """Half the summed gaps between shares and exact masses, over the squares and the outside."""


def board(x: ArrayLike, sharpness: float | None, *, bins: int = 4) -> BoardScore:
    """Score draws against `targets.checkerboard(sharpness)`.

    Args:
        x: Draws shaped (n, 2), or (chain, draw, 2) if they come from Markov chains.
        sharpness: That of the board, or None for hard edges.
        bins: Total variation is over a grid of `bins` × `bins` squares, by default the cells.
    """
    points = _points(x, 2)
    is_inside = (np.abs(points) < 2).all(-1)
    corners = np.floor(np.where(is_inside[..., None], points, 0))
    hits = is_inside & (corners.sum(-1) % 2 == 0)

    # Autocorrelation can be estimated only from chains of some length, and that vary.
    are_chains = hits.ndim == 2 and hits.shape[1] >= 8
    do_vary = hits.any() and not hits.all()
    sample_size = mean_ess(hits) if are_chains and do_vary else hits.size

    gaps = cell_shares(points, bins=bins) - cell_masses(sharpness, bins=bins)
    gap_outside = abs(gaps.sum())  # since the shares and the masses both add up to 1

    shares = cell_shares(points)[FILLED]
    masses = cell_masses(sharpness)[FILLED]
    return BoardScore(
        mass=float(hits.mean()),
        mass_error=float(hits.std() / np.sqrt(sample_size)),
        exact_mass=float(masses.sum()),
        cells_found=int((shares >= FOUND * masses).sum()),
        total_variation=float(np.abs(gaps).sum() + gap_outside) / 2,
    )


def cell_shares(x: ArrayLike, *, bins: int = 4) -> np.ndarray:
    """The share of the draws in each square of a grid on [−2, 2]², indexed by x₁ and then x₂.

    Args:
        x: Draws shaped (n, 2) or (chain, draw, 2).
        bins: The number of squares along each side.
    """
    points = _pooled(x, 2)
    edges = _edges(bins)
    inside = points[(np.abs(points) < 2).all(1)]
    counts, _, _ = np.histogram2d(inside[:, 0], inside[:, 1], (edges, edges))
    return counts / len(points)


def cell_masses(sharpness: float | None, *, bins: int = 4) -> np.ndarray:
    """The board's exact mass in each square of the grid of `cell_shares`.

    Args:
        sharpness: That of the board, or None for hard edges.
        bins: The number of squares along each side.
    """
    # Within a cell the two coordinates are independent. Each is a unit uniform, plus logistic noise
    # if the board is soft. `cdf` is its distribution function, shaped (edge of the grid, cell).
    offsets = _edges(bins)[:, None] - np.arange(-2, 2)
    if sharpness is None:
        cdf = offsets.clip(0, 1)
    else:
        s = checks.number("sharpness", sharpness)
        cdf = (np.logaddexp(0, s * offsets) - np.logaddexp(0, s * (offsets - 1))) / s

    marginals = np.diff(cdf, axis=0)
    return marginals @ FILLED @ marginals.T / 8


def keeps_both_modes(x: ArrayLike) -> bool:
    """Whether each half-plane of the crescent, left and right, has a quarter of the draws.

    Args:
        x: Draws shaped (n, 2) or (chain, draw, 2).
    """
    points = _pooled(x, 2)
    is_finite = np.isfinite(points).all(1)
    left = np.mean(is_finite & (points[:, 0] < 0))
    right = np.mean(is_finite & (points[:, 0] > 0))
    return bool(min(left, right) >= 0.25)


def mode_shares(x: ArrayLike, means: ArrayLike) -> np.ndarray:
    """The share of the draws that is nearest to each mode.

    Args:
        x: Draws shaped (n, dim) or (chain, draw, dim).
        means: The centres of the modes, shaped (mode, dim).
    """
    centres = checks.samples("means", means, least=1)
    num_modes, dim = centres.shape
    points = _pooled(x, dim)
    finite = points[np.isfinite(points).all(1)]

    # |x − c|² without its term |x|², which is the same for every centre c.
    distances = (centres**2).sum(1) - 2 * finite @ centres.T
    return np.bincount(distances.argmin(axis=1), minlength=num_modes) / len(points)


def draws_per_gradient(result: Result) -> float:
    """The effective draws of a sampler's worst entry, for each gradient after its warm-up.

    Args:
        result: What a sampler returned.
    """
    ess = float(np.nan_to_num(result.min_ess))
    num_gradients = int(result.stats["n_steps"].sum())
    return ess / max(num_gradients, 1)


def chance_of_gap(first: ArrayLike, second: ArrayLike) -> float:
    """Fisher's two-sided p-value that two sets of yes-or-no outcomes have the same rate.

    Args:
        first: The outcomes of one set, as booleans or as ones and zeros.
        second: Those of the other, which may be of another size.
    """
    from scipy.stats import fisher_exact  # slow to import

    groups = [checks.finite("first", first) > 0, checks.finite("second", second) > 0]
    if not all(group.size for group in groups):
        raise ValueError("first and second must each hold at least one outcome.")
    table = [[group.sum(), (~group).sum()] for group in groups]
    return float(fisher_exact(table).pvalue)


def kl_divergence(key: Array, target: Target, flow: Flow, *, n: int = 8192) -> Estimate:
    """KL(flow ‖ target) itself, and not a bound.

    Args:
        key: A JAX key.
        target: A density whose `log_normalizer` is known.
        flow: A flow of the same dimension.
        n: The number of the flow's draws to average over.
    """
    log_normalizer = check_target(target).log_normalizer
    if log_normalizer is None:
        raise ValueError("target has no log_normalizer, so only its ELBO is known. Give one.")
    loss, _ = negative_elbo(key, target, flow, n=n)
    return Estimate(loss.value + float(log_normalizer), loss.error)


def negative_elbo(
    key: Array, target: Target, flow: Flow, *, n: int = 8192
) -> tuple[Estimate, np.ndarray]:
    """KL(flow ‖ target) − log Z, and the flow's draws. It is inf if any draw is impossible.

    Args:
        key: A JAX key.
        target: A density, whose normaliser Z need not be known.
        flow: A flow of the same dimension.
        n: The number of the flow's draws to average over.
    """
    dim = check_flow(flow, check_target(target).dim).dim
    num_draws = checks.draws("n", n, dim, least=2)
    z = checks.generator(key).standard_normal((num_draws, dim), np.float32)
    x, log_det = jax.device_get(flow.forward_and_log_det(z))
    if not np.isfinite(x).all():
        return Estimate(np.inf, np.inf), x

    log_q = normal_log_prob(z) - log_det
    log_p = in_flow_precision(flow, x, lambda: target.log_density(x))
    log_ratios = log_q - np.asarray(log_p)
    if not np.isfinite(log_ratios).all():
        return Estimate(np.inf, np.inf), x

    mean = log_ratios.mean(dtype=float)
    error = log_ratios.std(ddof=1) / np.sqrt(n)
    return Estimate(float(mean), float(error)), x


def _points(x: ArrayLike, dim: int) -> np.ndarray:
    points = np.asarray(checks.floats("x", x), float)
    if points.ndim not in (2, 3) or points.shape[-1] != dim or not points.size:
        raise ValueError(
            f"x must hold draws shaped (n, {dim}) or (chain, draw, {dim}); got {points.shape}."
        )
    return points


def _pooled(x: ArrayLike, dim: int) -> np.ndarray:
    """The draws of all the chains together, shaped (n, dim)."""
    return _points(x, dim).reshape(-1, dim)


def _edges(bins: int) -> np.ndarray:
    return np.linspace(-2, 2, checks.count("bins", bins, most=1024) + 1)
