"""Finding starts for the optimiser by looking at the density alone, at a hundredth of the cost.

A narrow mode has a small basin, which a few hundred optimiser runs will miss. So many points are
screened, and runs start only from those that seem to lie in another basin. In each function here,
`pool` holds draws of the base, and `count` is about how many points are screened.
"""

import numpy as np

from flowlib.fitting.regression import moments
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.search.maxima import Maximum
from flowlib.inference.search.state import BETWEEN
from flowlib.models.targets import posterior_of

MOST_LINES = 64
MOST_LABELS = 12  # in a plate whose entries are redrawn one at a time


def unexplained(
    rng: np.random.Generator,
    evaluator: Evaluator,
    maxima: list[Maximum],
    pool: np.ndarray,
    count: int,
) -> np.ndarray:
    """Points all over the space where the density is higher than the known maxima explain.

    Two batches in three lie where the base has mass, and the third among the maxima.
    """
    tops = np.array([maximum.x for maximum in maxima])
    widths = np.max([maximum.widths for maximum in maxima], axis=0)
    among_maxima = tops.mean(0), np.hypot(tops.std(0), 3 * widths)
    over_base = moments.centre_and_spread(pool)
    highest = max(maximum.height for maximum in maxima)

    num_batches = max(3, count // 4096)
    num_starts = min(evaluator.config.search.most_candidates, count // 256)
    found = []
    for index in range(num_batches):
        centre, scale = among_maxima if index % 3 == 2 else over_base
        stretch = np.exp(rng.normal(0.1, 0.3, (count // num_batches, 1)))
        x = centre + scale * stretch * rng.standard_normal((len(stretch), len(centre)))

        # The excess is taken as a share of the drop, so that the furthest points do not always win.
        expected = np.max([maximum.expected_height(x) for maximum in maxima], axis=0)
        excess = (evaluator.values(x) - expected) / (highest - expected + 10)
        best = np.argsort(-excess)[: max(1, num_starts // num_batches)]
        found.append(x[best[excess[best] > 0.002]])
    return np.concatenate(found)


def along_lines(
    rng: np.random.Generator, evaluator: Evaluator, x: np.ndarray, pool: np.ndarray, count: int
) -> np.ndarray:
    """Other peaks on lines through x along single coordinates, the highest first.

    A second mode in one parameter is as easy to find this way among a thousand as alone.
    """
    config = evaluator.config.search
    middle, spread = moments.centre_and_spread(pool)
    axes = _axes_of_small_sites(rng, evaluator)
    size = int(np.clip(count // len(axes), 8, 2048))

    found = []
    found_heights = []
    for axis in axes:
        # Cauchy quantiles: even steps near the point and the base, and ever longer ones beyond.
        centre = (x[axis] + middle[axis]) / 2
        width = max(abs(x[axis] - centre), 1.5 * spread[axis])
        levels = (np.arange(size) + rng.random(size)) / size
        places = np.sort(np.append(centre + width * np.tan(np.pi * (levels - 0.5)), x[axis]))

        line = np.where(np.arange(len(x)) == axis, places[:, None], x)
        heights = evaluator.values(line)
        peaks = _other_peaks(heights, int(np.searchsorted(places, x[axis])), config.barrier)
        found.append(line[peaks])
        found_heights.append(heights[peaks])
    best = np.argsort(-np.concatenate(found_heights))[: config.most_candidates]
    return np.concatenate(found)[best]


def redrawn(
    rng: np.random.Generator, evaluator: Evaluator, x: np.ndarray, pool: np.ndarray, count: int
) -> np.ndarray:
    """The best points in other basins that come of redrawing one block of x from the base.

    To hit a narrow mode of each of several components at once takes the product of their odds. One
    component at a time, it takes only their sum.
    """
    num_finalists = 24
    blocks = _blocks(rng, evaluator)
    found = []
    for block in blocks:
        # Each coordinate comes from a row of its own, so that a small pool gives ever new points.
        size = max(num_finalists, int(count * block.sum() / np.sum(blocks)))
        rows = rng.integers(len(pool), size=(size, len(x)))
        tried = np.where(block, np.take_along_axis(pool, rows, axis=0), x)
        heights = evaluator.values(tried)
        best = np.argsort(-heights)[:num_finalists]

        lines = x + BETWEEN[:, None, None] * (tried[best] - x)
        lowest = evaluator.values(np.concatenate(lines)).reshape(len(BETWEEN), -1).min(0)
        is_apart = lowest < heights[best] - evaluator.config.search.barrier
        found.append(tried[best[is_apart][:2]])
    return np.concatenate(found)


def _other_peaks(heights: np.ndarray, own: int, barrier: float) -> np.ndarray:
    """The two highest local maxima on a line that a dip separates from the place `own`."""
    lowest_before = np.minimum.accumulate(heights[own::-1])[:0:-1]
    lowest_after = np.minimum.accumulate(heights[own:])
    is_apart = heights > np.concatenate([lowest_before, lowest_after]) + barrier

    padded = np.pad(heights, 1, constant_values=np.inf)  # an end of the line is no peak
    peaks = np.flatnonzero((heights > padded[:-2]) & (heights >= padded[2:]) & is_apart)
    return peaks[np.argsort(-heights[peaks])[:2]]


def _axes_of_small_sites(rng: np.random.Generator, evaluator: Evaluator) -> np.ndarray:
    """Every coordinate, or if there are many, those of the smallest sites and a few of the rest."""
    sizes = np.ones(evaluator.target.dim)
    posterior = posterior_of(evaluator.target)
    if posterior is not None:
        for positions in posterior.layout.positions().values():
            sizes[positions] = positions.size
    order = np.lexsort((rng.random(len(sizes)), sizes))
    return order[: np.clip(np.sum(sizes <= MOST_LINES), MOST_LINES // 8, MOST_LINES)]


def _blocks(rng: np.random.Generator, evaluator: Evaluator) -> list[np.ndarray]:
    """Masks of coordinates: all that belong to one entry of a short axis, and two random sets."""
    dim = evaluator.target.dim
    posterior = posterior_of(evaluator.target)
    by_label: dict[tuple[int, int], np.ndarray] = {}
    for positions in () if posterior is None else posterior.layout.positions().values():
        for axis, length in enumerate(positions.shape):
            for label in range(length if 1 < length <= MOST_LABELS else 0):
                mask = by_label.setdefault((length, label), np.zeros(dim, bool))
                mask[positions.take(label, axis)] = True

    labelled = rng.permutation(list(by_label.values()))[:MOST_LABELS]
    some = rng.permutation(dim) < np.ceil(rng.uniform(0, 0.8) * dim)
    return [*labelled, some, np.ones(dim, bool)]
