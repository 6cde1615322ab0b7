"""The mass near a high point, by importance sampling from Laplace's approximation.

The point need not be a true maximum. It may lie against a wall, on a flat top or in a valley where
the optimiser gave up. Whatever Gaussian is put around it, importance sampling estimates the mass
under that Gaussian, so a poor fit makes the estimate too low or too noisy, and seldom too high.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import logsumexp, softmax

from flowlib.fitting.regression import moments
from flowlib.flows.base import normal_log_prob
from flowlib.flows.parts import Part
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.starts import Reference
from flowlib.models.targets import posterior_of
from flowlib.sampling.weights import efficiency, systematic
from flowlib.targets.base import Target

LEAST_DROP, MOST_DROP = 0.1, 1.0  # nats by which the density falls over one width


class Maximum(Part):
    """A high point, a Gaussian around it, and draws of that Gaussian weighted to the target."""

    x: np.ndarray
    """The Gaussian's mean."""
    height: float
    factor: np.ndarray
    """The Cholesky factor of the Gaussian's covariance."""
    draws: np.ndarray
    log_mass: float
    efficiency: float
    """Of the importance weights: 1 if the mode is normal."""

    @property
    def widths(self) -> np.ndarray:
        """The Gaussian's standard deviation along each coordinate."""
        return np.linalg.norm(self.factor, axis=1)

    def distances(self, x: np.ndarray) -> np.ndarray:
        """The squared distance of each row, in the Gaussian's own units."""
        white = solve_triangular(self.factor, (x - self.x).T, lower=True, check_finite=False)
        return np.sum(white**2, axis=0)

    def holds(self, x: np.ndarray) -> np.ndarray:
        """Which rows lie within the bulk of the Gaussian, by a wide margin."""
        return self.distances(x) < 2 * len(self.x) + 6

    def expected_height(self, x: np.ndarray) -> np.ndarray:
        """The height at each row, if the mode were that Gaussian."""
        return self.height - self.distances(x) / 2


def total_log_mass(maxima: Iterable[Maximum]) -> float:
    return float(logsumexp([-np.inf, *(maximum.log_mass for maximum in maxima)]))


def reference_over(maxima: Sequence[Maximum], reference: Reference, widths: float = 4) -> Reference:
    """A reference that spans the maxima and so many of their widths."""
    if not maxima:
        return reference
    means = np.array([maximum.x for maximum in maxima])
    width = np.max([maximum.widths for maximum in maxima], axis=0)
    return Reference(reference.free, means.mean(0), np.hypot(means.std(0), widths * width))


def within_one_revolution(
    target: Target, x: np.ndarray, of: np.ndarray | None = None
) -> np.ndarray:
    """Rows with each angle brought within half a period of a point, or of its window's centre."""
    posterior = posterior_of(target)
    if posterior is None:
        return x
    periods, centres = posterior.circles()
    offsets = x - (centres if of is None else of)
    revolutions = np.round(offsets / np.where(periods > 0, periods, np.inf))
    return x - periods * revolutions


def measuring_cost(dim: int) -> int:
    """About how many gradients `measure` takes."""
    return 8 * dim + 64


def measure(
    rng: np.random.Generator, evaluator: Evaluator, x: np.ndarray, height: float, scale: np.ndarray
) -> tuple[Maximum, bool]:
    """The Gaussian and the mass at a point whose widths are about `scale`; and whether the point
    is a top, with nothing much higher nearby."""
    dim = len(x)
    # The optimiser stops at the first wall or kink that it meets. Single coordinates can go on.
    (below, above), steps = _reach(evaluator, x, height, scale)
    for _ in range(4):
        candidates = x + np.vstack([steps, steps / 2, np.diag(steps)[steps != 0]])
        heights = evaluator.values(candidates)
        if heights.max() < height + LEAST_DROP:
            break
        x, height = candidates[heights.argmax()], heights.max()
        (below, above), steps = _reach(evaluator, x, height, np.maximum(below, above))
    widths = np.maximum(below, above)

    # Against a wall or a step, the mass lies to one side. Move there, if that is not off a ridge.
    is_lopsided = np.minimum(below, above) < 0.1 * widths
    middle = np.where(is_lopsided, x + (above - below) / 2, x)
    if is_lopsided.any() and evaluator.values(middle[None])[0] > height - dim - 1:
        x = middle
        widths = np.where(is_lopsided, widths / 2, widths)
    factor, is_saddle = _laplace(evaluator, x, widths)

    # In a long narrow valley the optimiser can stop short of the top, which Newton's step reaches.
    _, gradient = evaluator.gradients(x[None])
    newton = x + factor @ (gradient[0] @ factor)
    newton_height = evaluator.values(newton[None])[0]
    if newton_height > height:
        x, height = newton, newton_height

    # A normal's draws lie dim / 2 below its top. Shrink a Gaussian whose draws lie much lower.
    noise = rng.standard_normal((64 * min(1 + dim // 8, 8), dim))
    attempts = []
    for _ in range(16):
        heights = _heights_around(evaluator, x, noise @ factor.T)
        attempts.append(_weighted(rng, x, height, factor, noise, heights))
        if np.quantile(heights, 0.6, method="higher") > height - dim - 1:
            return attempts[-1], not is_saddle and heights.max() < height + MOST_DROP
        factor = factor / 2.5
    return max(attempts, key=lambda attempt: attempt.log_mass), not is_saddle


def _heights_around(evaluator: Evaluator, x: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The heights at x + offsets. Past half a period they are −inf, or an angle's mass would count
    once for every revolution."""
    rows = x + offsets
    is_near = (within_one_revolution(evaluator.target, rows, x) == rows).all(1)
    return np.where(is_near, evaluator.values(rows), -np.inf)


def _weighted(
    rng: np.random.Generator,
    x: np.ndarray,
    height: float,
    factor: np.ndarray,
    noise: np.ndarray,
    heights: np.ndarray,
) -> Maximum:
    """A maximum, from the heights at the draws x + factor · noise."""
    draws = x + noise @ factor.T
    log_weights = heights - normal_log_prob(noise) + np.log(np.diag(factor)).sum()
    is_finite = np.isfinite(log_weights)
    if not is_finite.any():
        return Maximum(x, height, factor, draws, -np.inf, 0.0)

    # Among hundreds of maxima, one would get a freak weight. So the largest counts as the second.
    ordered = np.sort(log_weights[is_finite])
    log_mass = float(np.logaddexp.reduce(np.minimum(ordered, ordered[-2:][0])) - np.log(len(draws)))

    # Weights that are capped at their median keep enough distinct draws to fit a covariance to.
    chosen = systematic(rng, softmax(np.minimum(log_weights, np.median(ordered))), len(draws))
    return Maximum(x, height, factor, draws[chosen], log_mass, efficiency(log_weights))


def _reach(
    evaluator: Evaluator, x: np.ndarray, height: float, scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How far each coordinate alone can move down, and up, before the density falls; and the step
    along it to the highest point that was seen.

    This needs no curvature, which a flat top, a cusp or a wall does not have.
    """
    directions = np.concatenate([-np.eye(len(x)), np.eye(len(x))])
    reach = np.tile(np.where(scale > 0, scale, 1e-8), 2)
    too_short = np.zeros(len(reach))
    too_long = np.full(len(reach), np.inf)
    gains = np.zeros(len(reach))
    steps = np.zeros(len(reach))

    rows = np.arange(len(reach))  # those that are not settled yet
    for _ in range(12):
        drops = height - _heights_around(evaluator, x, reach[rows, None] * directions[rows])
        higher = rows[-drops > gains[rows]]
        steps[higher] = reach[higher]
        gains[rows] = np.maximum(gains[rows], -drops)

        short = rows[drops < LEAST_DROP]
        long = rows[drops > MOST_DROP]
        too_short[short] = reach[short]
        too_long[long] = reach[long]

        # Bisect once the answer is bracketed. Until then, extrapolate as for a normal.
        is_bracketed = (too_short > 0) & np.isfinite(too_long)
        reach[rows] *= np.sqrt(0.5 / drops.clip(5e-5, 5e3))
        rows = np.concatenate([short, long])
        reach[rows] = np.where(is_bracketed, np.sqrt(too_short * too_long), reach)[rows]
        if not len(rows):
            break
    down, up = steps.reshape(2, -1)
    return reach.reshape(2, -1), np.where(gains.reshape(2, -1).argmax(0), up, -down)


def _laplace(evaluator: Evaluator, x: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, bool]:
    """The Cholesky factor of the inverse curvature, and whether the point is a saddle.

    The curvature is measured over half of each width.
    """
    offsets = np.diag(widths / 2)
    _, gradient = evaluator.gradients(np.concatenate([x - offsets, x + offsets]))
    curvature = (gradient[: len(x)] - gradient[len(x) :]) * widths
    curvature = (curvature + curvature.T) / 2

    # In units of its width, a normal coordinate's curvature is twice the drop. With much less, the
    # width is set by a wall or by the edge of a flat top, and stands as it is. With much more, the
    # point is on a cusp or beside a step, and the same holds.
    diagonal = np.diag(curvature)
    is_normal = (diagonal > LEAST_DROP) & (diagonal < 100) & (np.abs(curvature) < 1e6).all(1)
    curvature = np.where(is_normal & is_normal[:, None], curvature, np.eye(len(x)))

    # At a saddle some curvature is negative, and its size still tells the scale.
    units = np.sqrt(np.diag(curvature))
    values, vectors = np.linalg.eigh(curvature / units / units[:, None])
    root = (widths / units)[:, None] * vectors / np.sqrt(np.abs(values).clip(1e-12))
    return moments.cholesky(root @ root.T), bool(values[0] < -0.05)
