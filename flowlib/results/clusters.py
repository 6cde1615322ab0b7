"""Telling modes apart from draws alone, in all coordinates jointly."""

import numpy as np
from scipy.sparse.csgraph import connected_components

from flowlib.runtime import robust

VALLEY_DEPTH = 16.0  # a valley is this many times less dense than the densest spot on each side
LEAST_WINDOW = 10  # draws over which a density is measured
WINDOWS = 150  # into which many draws are divided instead
# The distance between two groups' medians over the sum of their spreads. Neighbouring tiles of one
# smooth density have at most 1.7, and equal normals at 2.5 have a valley 11 times less dense.
SEPARATED = 2.5
NEIGHBOURS = 8  # nearest groups with which each is compared
LEAST_GROUP = 10  # draws; a smaller group has no spread to speak of
FAR = 8.0  # spreads from every other group, at which a smaller one is a mode all the same
MOST_DRAWS = 20_000  # that are sorted to find a valley


def label_modes(x: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The mode of each row, numbered from 0 by size.

    `groups` is a first division, such as by chain or by a flow's component. Groups are cut at
    valleys, joined where they touch, and cut again where joining has bridged a valley.
    """
    cells = [np.flatnonzero(groups == label) for label in np.unique(groups)]
    cells = _joined(x, [part for cell in cells for part in _cut(x, cell)])
    cells = [part for cell in cells for part in _cut(x, cell)]
    labels = np.empty(len(x), int)
    for label, cell in enumerate(sorted(cells, key=len, reverse=True)):
        labels[cell] = label
    return labels


def cut_at_gaps(x: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Rows whose periodic coordinates have their seam in their widest gap, and so split no mode."""
    x = x.copy() if periods.any() else x
    for axis in np.flatnonzero(periods):
        angles = np.sort(x[:, axis] % periods[axis])
        gaps = np.diff(angles, prepend=angles[-1] - periods[axis])
        x[:, axis] = (x[:, axis] - angles[gaps.argmax()] + gaps.max() / 2) % periods[axis]
    return x


def _cut(x: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """These rows, divided at the deepest valley of any coordinate until none is left.

    Density is read from the spacing of the sorted draws, so modes of any width are told apart.
    """
    points = x[rows[:: -(-len(rows) // MOST_DRAWS)]]
    points = points[np.append(True, (points[1:] != points[:-1]).any(1))]  # a chain can stand still
    window = max(LEAST_WINDOW, len(points) // WINDOWS)
    if len(points) < 3 * window:
        return [rows]
    ordered = np.sort(points.T, axis=1)
    spans = ordered[:, window:] - ordered[:, :-window]
    left = np.minimum.accumulate(spans, axis=1)
    right = np.minimum.accumulate(spans[:, ::-1], axis=1)[:, ::-1]
    with np.errstate(all="ignore"):
        depths = np.nan_to_num(spans / np.maximum(left, right), posinf=0)
    axis, start = np.unravel_index(depths.argmax(), depths.shape)
    if depths[axis, start] < VALLEY_DEPTH:
        return [rows]
    valley = ordered[axis, start : start + window + 1]
    below = x[rows, axis] <= valley[np.diff(valley).argmax()]
    return [*_cut(x, rows[below]), *_cut(x, rows[~below])]


def _joined(x: np.ndarray, cells: list[np.ndarray]) -> list[np.ndarray]:
    large = [cell for cell in cells if len(cell) >= LEAST_GROUP]
    if len(cells) == 1 or not large:
        return [np.concatenate(cells)]
    centres, spreads = map(np.array, zip(*(_robust(x[cell]) for cell in large), strict=True))
    touching = np.eye(len(large), dtype=bool)
    for own, cell in enumerate(large):
        distances = np.linalg.norm((centres - centres[own]) / (spreads + spreads[own]), axis=1)
        for other in np.argsort(distances)[1 : NEIGHBOURS + 1]:
            touching[own, other] = _separation(x[cell], x[large[other]]) < SEPARATED
    count, labels = connected_components(touching, directed=False)
    modes = [[large[k] for k in np.flatnonzero(labels == label)] for label in range(count)]
    for cell in (cell for cell in cells if len(cell) < LEAST_GROUP):
        distances = np.abs((np.median(x[cell], axis=0) - centres) / spreads).max(1)
        if (
            distances.min() > FAR
            and len(np.unique(x[cell, 0])) > 2
            and _is_compact(x[cell], centres)
        ):
            modes.append([cell])
        else:
            modes[labels[distances.argmin()]].append(cell)
    return [np.sort(np.concatenate(parts)) for parts in modes]


def _is_compact(points: np.ndarray, centres: np.ndarray) -> bool:
    """Whether a few points lie far closer to each other than to any centre, as a tail's do not."""
    gaps = np.abs(np.median(points, axis=0) - centres) / np.ptp(points, axis=0).clip(1e-300)
    return bool(gaps.max(1).min() > SEPARATED)


def _separation(first: np.ndarray, second: np.ndarray) -> float:
    """How far apart two groups lie along the direction that best tells them apart."""
    (centre, spread), (other, its_spread) = _robust(first), _robust(second)
    unit = np.hypot(spread, its_spread)
    first, second, direction = first / unit, second / unit, (centre - other) / unit
    if min(len(first), len(second)) > 5 * len(unit):  # draws enough for Fisher's discriminant
        scatter = np.atleast_2d(np.cov(first.T) + np.cov(second.T))
        direction = np.linalg.lstsq(scatter, direction)[0]
    else:  # in many dimensions, any two small groups differ a little in each by chance
        direction = direction * (np.abs(direction) >= min(1, np.abs(direction).max()))
    (centre, spread), (other, its_spread) = _robust(first @ direction), _robust(second @ direction)
    return float(abs(centre - other) / (spread + its_spread))


def _robust(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    median, spread = robust.centre_and_spread(x, tail=0.25)
    return median, np.maximum(spread, 1e-100)
