"""Finding starts for new climbs by looking at the density alone, which costs a hundredth as much.

A narrow mode has a small basin, which a few hundred climbs will miss. So many points are screened,
and only those that seem to lie in another basin are climbed from.
"""

from typing import Any

import numpy as np

from flowlib.fitting.regression import moments
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.maxima import Maximum
from flowlib.inference.reference import Reference
from flowlib.models.targets import posterior_of

BATCH = 4096
MOST_STARTS = 48  # from one screening
LEAST_SURPRISE = 0.002  # as a share of the drop from the highest maximum
MOST_LINES = 64
LINE_POINTS = 8, 2048  # the fewest and the most on one line
LINE_REACH = 3.0  # spreads of the base, by which a line goes beyond the point and the base's centre
BARRIER = 0.5  # nats by which the density must dip between two points in different basins
BETWEEN = np.array([0.3, 0.6, 0.9])  # where on the way to a candidate a dip is looked for
FINALISTS, STARTS_PER_BLOCK = 24, 2  # before and after that test
MOST_LABELS = 12  # in a plate whose entries are redrawn one at a time


def surprises(
    rng: np.random.Generator,
    evaluator: Evaluator,
    maxima: list[Maximum],
    reference: Reference,
    pool: np.ndarray,
    count: int,
) -> np.ndarray:
    """Points all over the space where the density is higher than the known maxima explain.

    `pool` holds draws of the base. Other modes are likeliest where that has mass, as far out as the
    known ones, or among them.
    """
    tops = np.array([maximum.x for maximum in maxima])
    heights = np.array([maximum.height for maximum in maxima])
    widths = np.max([maximum.widths for maximum in maxima], axis=0)
    middle, spread = moments.centre_and_spread(pool)
    free = reference.free
    reach = np.sqrt(np.mean(tops**2 + (3 * widths) ** 2, axis=0) @ free / max(free.sum(), 1))
    wide = np.where(free, 0, middle), np.where(free, reach, spread)
    among = tops.mean(0), np.hypot(tops.std(0), 3 * widths)
    batches, found = max(3, count // BATCH), []
    for index in range(batches):
        centre, scale = among if index % 3 == 2 else wide
        stretch = np.exp(rng.normal(0.1, 0.3, (count // batches, 1)))
        x = centre + scale * stretch * rng.standard_normal((len(stretch), len(centre)))
        height = evaluator.values(x)
        expected = np.max([own.height - own.distances(x) / 2 for own in maxima], axis=0)
        # The excess as a share of the drop, so that the farthest points do not always win.
        surprise = np.nan_to_num((height - expected) / (heights.max() - expected + 10), nan=-1)
        best = np.argsort(-surprise)[: max(1, min(MOST_STARTS, count // 256) // batches)]
        found.append(x[best[surprise[best] > LEAST_SURPRISE]])
    return np.concatenate(found)


def along_lines(
    rng: np.random.Generator, evaluator: Evaluator, x: np.ndarray, pool: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Other maxima on lines through x along single coordinates, highest first, and their heights.

    A second mode in one parameter is as easy to find this way among a thousand as alone.
    """
    middle, spread = moments.centre_and_spread(pool)
    axes = _lines(rng, evaluator)
    size = int(np.clip(count // len(axes), *LINE_POINTS))
    found, found_heights = [np.zeros((0, len(x)))], [np.zeros(0)]
    for axis in axes:
        # Even steps near the point and the base, and ever longer ones away from them.
        centre = (x[axis] + middle[axis]) / 2 if abs(middle[axis]) > 0 else 0.0
        width = max(abs(x[axis] - centre), LINE_REACH * spread[axis] / 2)
        levels = (np.arange(size) + rng.random(size)) / size
        places = np.sort(np.append(centre + width * np.tan(np.pi * (levels - 0.5)), x[axis]))
        line = np.where(np.arange(len(x)) == axis, places[:, None], x)
        heights = evaluator.values(line)
        others = _other_maxima(heights, int(np.searchsorted(places, x[axis])))
        found.append(line[others])
        found_heights.append(heights[others])
    best = np.argsort(-np.concatenate(found_heights))[:MOST_STARTS]
    return np.concatenate(found)[best], np.concatenate(found_heights)[best]


def redrawn(
    rng: np.random.Generator, evaluator: Evaluator, x: np.ndarray, pool: np.ndarray, count: int
) -> np.ndarray:
    """The best points in other basins that come of redrawing one block of x from the base.

    Narrow modes multiply in the joint space, but only add when one component is redrawn at a time.
    """
    blocks, found = _blocks(rng, evaluator), []
    for block in blocks:
        size = max(FINALISTS, int(count * block.sum() / sum(own.sum() for own in blocks)))
        # Each coordinate from a row of its own, so that a small pool gives ever new points.
        rows = rng.integers(len(pool), size=(size, len(x)))
        tried = np.where(block, np.take_along_axis(pool, rows, axis=0), x)
        heights = evaluator.values(tried)
        best = np.argsort(-heights)[:FINALISTS]
        between = x + BETWEEN[:, None, None] * (tried[best] - x)
        lowest = evaluator.values(between.reshape(-1, len(x))).reshape(len(BETWEEN), -1).min(0)
        found.append(tried[best[lowest < heights[best] - BARRIER][:STARTS_PER_BLOCK]])
    return np.concatenate(found)


def _other_maxima(heights: np.ndarray, own: int) -> np.ndarray:
    """The two highest local maxima on a line that a dip separates from the place `own`."""
    lowest = np.concatenate(
        [np.minimum.accumulate(heights[own::-1])[:0:-1], np.minimum.accumulate(heights[own:])]
    )
    padded = np.pad(heights, 1, constant_values=np.inf)  # an end is no maximum
    is_top = (heights > padded[:-2]) & (heights >= padded[2:]) & (heights > lowest + BARRIER)
    tops = np.flatnonzero(is_top)
    return tops[np.argsort(-heights[tops])[:2]]


def _lines(rng: np.random.Generator, evaluator: Evaluator) -> np.ndarray:
    """Every coordinate, or if there are many, those of the smallest sites and a few of the rest."""
    sizes = np.ones(evaluator.target.dim)
    if (posterior := posterior_of(evaluator.target)) is not None:
        for positions in posterior.layout.positions().values():
            sizes[positions] = positions.size
    order = np.lexsort((rng.random(len(sizes)), sizes))
    return order[: np.clip(np.sum(sizes <= MOST_LINES), MOST_LINES // 8, MOST_LINES)]


def _blocks(rng: np.random.Generator, evaluator: Evaluator) -> list[np.ndarray]:
    """Masks of coordinates: all that belong to one entry of a short axis, and two random sets."""
    dim, posterior = evaluator.target.dim, posterior_of(evaluator.target)
    by_label: dict[tuple[int, int], np.ndarray] = {}
    for positions in () if posterior is None else posterior.layout.positions().values():
        for axis, length in enumerate(positions.shape):
            for label in range(length if 1 < length <= MOST_LABELS else 0):
                mask = by_label.setdefault((length, label), np.zeros(dim, bool))
                mask[positions.take(label, axis)] = True
    chosen: Any = rng.permutation(list(by_label.values()))[:MOST_LABELS] if by_label else []
    random = [rng.permutation(dim) < np.ceil(share * dim) for share in (rng.uniform(0, 0.8), 1)]
    return [*chosen, *random]
