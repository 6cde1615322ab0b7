"""Local maxima, and the mass near each by importance sampling from Laplace's approximation."""

from typing import Any

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import logsumexp, softmax

from flowlib.fitting.regression import moments
from flowlib.fitting.regression.gaussians import Gaussian
from flowlib.flows.base import normal_log_prob
from flowlib.flows.parts import Part
from flowlib.inference.evaluation import Evaluator
from flowlib.sampling.weights import efficiency, systematic

NEGLIGIBLE = np.log(2e-4)  # a share of the mass
# A density that bends by more than NOISE nats over a step of this share of a point is made of
# rounding errors, as where gamma functions of 10¹⁵ cancel.
TINY_STEP, NOISE = 1e-11, 0.01
WIDTH_ROUNDS = 12
WIDTH_DROPS = 0.1, 1.0  # nats by which the density should fall over one width
SADDLE = -0.05  # an eigenvalue of the curvature, scaled to a unit diagonal
NOT_THE_TOP = 0.1  # nats by which a point nearby is higher, if a climb has only stalled
SHRINK, SHRINK_ROUNDS = 2.5, 16  # of a Gaussian whose draws fall far below the maximum
DRAWS = 64  # and as many again for each 8 dimensions, up to 8 times as many


class Maximum(Part):
    """A local maximum, a Gaussian around it, and draws of that Gaussian weighted to the target."""

    x: Any
    height: Any
    factor: Any
    draws: Any
    log_mass: Any
    efficiency: Any
    """Of the importance weights: 1 if the mode is normal."""

    def distances(self, x: np.ndarray) -> np.ndarray:
        """The squared distance of each row, in the Gaussian's own units."""
        white = solve_triangular(self.factor, (x - self.x).T, lower=True, check_finite=False)
        return np.sum(white**2, axis=0)

    def holds(self, x: np.ndarray) -> np.ndarray:
        """Which rows lie within the bulk of the Gaussian, by a wide margin."""
        return self.distances(x) < 2 * len(self.x) + 6

    @property
    def widths(self) -> np.ndarray:
        """The Gaussian's standard deviation along each coordinate."""
        return np.linalg.norm(self.factor, axis=1)


def total_log_mass(maxima: Any) -> float:
    return float(logsumexp([-np.inf, *(maximum.log_mass for maximum in maxima)]))


def weighty(maxima: Any, log_evidence: float = -np.inf) -> list[Maximum]:
    """The maxima that hold a share of the mass worth having, heaviest first."""
    heaviest = max([log_evidence, *(maximum.log_mass for maximum in maxima)])
    kept = [maximum for maximum in maxima if maximum.log_mass > heaviest + NEGLIGIBLE]
    return sorted(kept, key=lambda maximum: -maximum.log_mass)


def as_gaussians(maxima: list[Maximum]) -> list[Gaussian]:
    return [Gaussian(1 / len(maxima), maximum.x, maximum.factor) for maximum in maxima]


def is_noise(evaluator: Evaluator, x: np.ndarray, height: np.ndarray) -> np.ndarray:
    """Which rows owe their height to rounding errors."""
    steps = [side * TINY_STEP * times * x for times in (1, 3) for side in (1, -1)]
    nearby = evaluator.values(np.concatenate([x + step for step in steps])).reshape(4, len(x))
    # On a wall, one side is −inf.
    return np.any(np.where(np.isfinite(nearby), np.abs(nearby - height), 0) > NOISE, axis=0)


def measure(
    rng: np.random.Generator, evaluator: Evaluator, x: np.ndarray, height: float, scale: np.ndarray
) -> Maximum | None:
    """The maximum at x, whose widths are about `scale`. None if x turns out to be no maximum."""
    dim = len(x)
    factor = _laplace(evaluator, x, _widths(evaluator, x, height, scale))
    if factor is None:
        return None
    # In a long narrow valley a climb can stop short of the top, which Newton's step then reaches.
    newton = x + factor @ (evaluator.gradients(x[None])[1][0] @ factor)
    if (higher := evaluator.values(newton[None])[0]) > height:
        x, height = newton, higher
    noise = rng.standard_normal((DRAWS * min(1 + dim // 8, 8), dim))
    for _ in range(SHRINK_ROUNDS):
        draws = x + noise @ factor.T
        heights = evaluator.values(draws)
        # A normal's draws lie dim / 2 below its top. On a wall, half of them lie outside.
        if np.quantile(heights, 0.6, method="higher") > height - dim - 1:
            break
        factor = factor / SHRINK
    else:
        return None
    if heights.max() > height + NOT_THE_TOP:
        return None
    log_weights = heights - normal_log_prob(noise) + np.log(np.diag(factor)).sum()
    log_mass = logsumexp(log_weights) - np.log(len(draws))
    # Capped weights keep enough distinct draws to fit a covariance to.
    capped = np.minimum(log_weights, np.median(log_weights[np.isfinite(log_weights)]))
    chosen = systematic(rng, softmax(capped), len(draws))
    return Maximum(x, height, factor, draws[chosen], log_mass, efficiency(log_weights))


def _widths(evaluator: Evaluator, x: np.ndarray, height: float, widths: np.ndarray) -> np.ndarray:
    """How far each coordinate alone can move, on its freer side, before the density falls.

    This needs no curvature, which a flat top, a cusp or a wall does not have.
    """
    low, high = np.zeros(len(x)), np.full(len(x), np.inf)
    widths, unsettled = np.where(widths > 0, widths, 1e-8), np.arange(len(x))
    for _ in range(WIDTH_ROUNDS):
        offsets = np.diag(widths)[unsettled]
        found = evaluator.values(np.concatenate([x + offsets, x - offsets])).reshape(2, -1)
        drops = height - np.where(np.isfinite(found).all(0), found.mean(0), found.max(0))
        short, long = drops < WIDTH_DROPS[0], drops > WIDTH_DROPS[1]
        low[unsettled[short]], high[unsettled[long]] = (
            widths[unsettled[short]],
            widths[unsettled[long]],
        )
        unsettled, drops = unsettled[short | long], drops[short | long]
        if not len(unsettled):
            break
        as_if_normal = widths[unsettled] * np.sqrt(0.5 / drops.clip(5e-5, 5e3))
        bracketed = (low[unsettled] > 0) & np.isfinite(high[unsettled])
        widths[unsettled] = np.where(bracketed, np.sqrt(low * high)[unsettled], as_if_normal)
    return widths


def _laplace(evaluator: Evaluator, x: np.ndarray, widths: np.ndarray) -> np.ndarray | None:
    """The Cholesky factor of the inverse curvature, which is measured over half of each width."""
    offsets = np.diag(widths / 2)
    gradient = evaluator.gradients(np.concatenate([x - offsets, x + offsets]))[1]
    curvature = (gradient[: len(x)] - gradient[len(x) :]) * widths
    curvature = (curvature + curvature.T) / 2
    # In units of its width, a normal coordinate's curvature is twice the drop. With much less, the
    # width is set by a wall or by the edge of a flat top, and stands as it is.
    flat = np.diag(curvature) < WIDTH_DROPS[0]
    curvature = np.where(flat | flat[:, None], np.eye(len(x)), curvature)
    if not np.isfinite(curvature).all():
        return None
    units = np.sqrt(np.diag(curvature))
    values, vectors = np.linalg.eigh(curvature / units / units[:, None])
    if values[0] < SADDLE:
        return None
    root = (widths / units)[:, None] * vectors / np.sqrt(np.abs(values).clip(1e-12))
    return moments.cholesky(root @ root.T)
