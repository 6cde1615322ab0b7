"""Telling modes apart from draws alone, in all coordinates jointly.

Two tests complement each other. A *valley* is a stretch of one coordinate where the draws are much
sparser than on either side, which shows modes of any width. The *separation* of two groups of draws
is measured along the best direction, which shows modes that no single coordinate tells apart.

Throughout, x holds all the draws, shaped (draw, dim), and a *group* is an array of indices into it.
"""

import numpy as np
from scipy.sparse.csgraph import connected_components

from flowlib.results.statistics import thinned
from flowlib.runtime import robust

VALLEY_DEPTH = 16.0  # a valley is this many times less dense than the densest spot on each side
LEAST_WINDOW = 10  # consecutive sorted draws, over which a density is measured
WINDOWS = 150  # a large group's window is instead this many times smaller than the group
MOST_DRAWS = 20_000  # that are sorted to find a valley

# The distance between two groups' medians over the sum of their spreads. Neighbouring pieces of one
# smooth density have at most 1.7, and equal normals at 2.5 have a valley 11 times less dense.
SEPARATED = 2.5
NEIGHBOURS = 8  # nearest groups with which each is compared
DRAWS_PER_DIMENSION = 5  # that a group needs for its covariance to be estimated
LEAST_GROUP = 10  # draws; a smaller group has no spread to speak of
FAR = 8.0  # spreads from every other group, at which a smaller one is a mode all the same


def label_modes(x: np.ndarray, groups: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
    """The mode of each draw, numbered from 0 in order of falling size.

    Groups are split at valleys, merged where they touch, and split again where merging has bridged
    a valley.

    Args:
        x: The draws, shaped (draw, dim).
        groups: A first label for each draw, such as its chain or its component of a mixture.
        values: The same draws in the model's own units, in which valleys are looked for too. A peak
            beside a bound is spread thin by the unconstrained coordinates, and has none in those.
    """
    initial = [np.flatnonzero(groups == label) for label in np.unique(groups)]
    pieces = _split_at_valleys(x, initial)
    modes = _with_strays_moved(x, _split_at_valleys(x, _merged(x, pieces)))
    if values is not None:
        modes = _split_at_valleys(values, modes, must_be_thin=True)

    labels = np.empty(len(x), int)
    for label, mode in enumerate(sorted(modes, key=len, reverse=True)):
        labels[mode] = label
    return labels


def cut_at_gaps(x: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """The draws, with each angle rotated so that it wraps around in the widest gap between them.

    Otherwise a mode that straddles the angle 0 would look like two.

    Args:
        x: The draws, shaped (draw, dim).
        periods: The period of each coordinate, or 0 if it is not an angle.
    """
    if not periods.any():
        return x

    x = x.copy()
    for axis in np.flatnonzero(periods):
        period = periods[axis]
        angles = np.sort(x[:, axis] % period)
        gaps = np.diff(angles, prepend=angles[-1] - period)
        end_of_gap = angles[gaps.argmax()]
        x[:, axis] = (x[:, axis] - end_of_gap + gaps.max() / 2) % period
    return x


def _split_at_valleys(
    x: np.ndarray, groups: list[np.ndarray], must_be_thin: bool = False
) -> list[np.ndarray]:
    """The groups, each divided at its deepest valley, again and again until none is left."""
    pieces = []
    for group in groups:
        valley = _deepest_valley(x[thinned(group, MOST_DRAWS)], must_be_thin)
        if valley is None:
            pieces.append(group)
            continue
        axis, boundary = valley
        is_below = x[group, axis] <= boundary
        pieces += _split_at_valleys(x, [group[is_below], group[~is_below]], must_be_thin)
    return pieces


def _deepest_valley(points: np.ndarray, must_be_thin: bool) -> tuple[int, float] | None:
    """The coordinate that has the deepest valley and the value at which to split it, if any does.

    The density is read from the spacing of the sorted draws, so there is no bandwidth to choose.

    Args:
        points: The draws.
        must_be_thin: Whether the valley must also hold fewer draws than the peak on either side. A
            density that only soars at its bounds, as Beta(½, ½) does, has most of them in between.
    """
    # A rejected proposal repeats a draw, and repeats would look like a spike of density.
    has_moved = (points[1:] != points[:-1]).any(1)
    points = points[np.append(True, has_moved)]
    window = max(LEAST_WINDOW, len(points) // WINDOWS)
    if len(points) < 3 * window:
        return None

    # The density is inversely proportional to the length that a window of draws spans.
    ordered = np.sort(points.T, axis=1)
    spans = ordered[:, window:] - ordered[:, :-window]
    shortest_on_left = np.minimum.accumulate(spans, axis=1)
    shortest_on_right = np.minimum.accumulate(spans[:, ::-1], axis=1)[:, ::-1]
    with np.errstate(all="ignore"):
        depths = np.nan_to_num(spans / np.maximum(shortest_on_left, shortest_on_right), posinf=0)

    if must_be_thin:
        is_floor = depths > np.sqrt(VALLEY_DEPTH)
        peak_on_left = np.cumsum(~is_floor, axis=1)
        smaller_peak = np.minimum(peak_on_left, peak_on_left[:, -1:] - peak_on_left)
        depths[smaller_peak < is_floor.sum(1, keepdims=True)] = 0

    axis, start = np.unravel_index(depths.argmax(), depths.shape)
    if depths[axis, start] < VALLEY_DEPTH:
        return None
    valley = ordered[axis, start : start + window + 1]
    widest_gap = np.diff(valley).argmax()
    return int(axis), valley[widest_gap]


def _merged(x: np.ndarray, groups: list[np.ndarray]) -> list[np.ndarray]:
    """The groups, with those that touch merged, and most small ones given to their nearest."""
    large = [group for group in groups if len(group) >= LEAST_GROUP]
    small = [group for group in groups if len(group) < LEAST_GROUP]
    if len(groups) == 1 or not large:
        return [np.concatenate(groups)]

    summaries = [_centre_and_spread(x[group]) for group in large]
    centres = np.array([centre for centre, _ in summaries])
    spreads = np.array([spread for _, spread in summaries])

    touches = np.eye(len(large), dtype=bool)
    for index, group in enumerate(large):
        distances = np.linalg.norm((centres - centres[index]) / (spreads + spreads[index]), axis=1)
        neighbours = np.argsort(distances)[1 : NEIGHBOURS + 1]  # the nearest is the group itself
        for other in neighbours:
            touches[index, other] = _separation(x[group], x[large[other]]) < SEPARATED

    num_modes, mode_of = connected_components(touches, directed=False)
    modes: list[list[np.ndarray]] = [[] for _ in range(num_modes)]
    for group, label in zip(large, mode_of, strict=True):
        modes[label].append(group)

    for group in small:
        distances = np.abs((np.median(x[group], axis=0) - centres) / spreads).max(1)
        if distances.min() > FAR and _is_cluster(x[group], centres):
            modes.append([group])
        else:
            modes[mode_of[distances.argmin()]].append(group)
    return [np.sort(np.concatenate(parts)) for parts in modes]


def _with_strays_moved(x: np.ndarray, modes: list[np.ndarray]) -> list[np.ndarray]:
    """The modes, where a draw that lies far outside its own and well inside another has moved.

    A group can hold a few draws of another mode, too few to show a valley.
    """
    if len(modes) == 1:
        return modes
    summaries = [_centre_and_spread(x[mode]) for mode in modes]
    labels = np.empty(len(x), int)
    for label, (mode, (centre, spread)) in enumerate(zip(modes, summaries, strict=True)):
        labels[mode] = label
        strays = mode[np.abs((x[mode] - centre) / spread).max(1) > FAR]
        distances = np.array([np.abs((x[strays] - at) / unit).max(1) for at, unit in summaries])
        is_inside = distances.min(0) < distances[label] / 2
        labels[strays[is_inside]] = distances.argmin(0)[is_inside]
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


def _is_cluster(points: np.ndarray, centres: np.ndarray) -> bool:
    """Whether a few points lie far closer to each other than to any centre, as a tail's do not."""
    num_distinct = len(np.unique(points[:, 0]))
    if num_distinct < 3:
        return False
    widths = np.ptp(points, axis=0).clip(1e-300)
    distances = np.abs(np.median(points, axis=0) - centres) / widths
    return bool(distances.max(1).min() > SEPARATED)


def _separation(first: np.ndarray, second: np.ndarray) -> float:
    """How far apart two sets of points lie, along the direction that best tells them apart."""
    first_centre, first_spread = _centre_and_spread(first)
    second_centre, second_spread = _centre_and_spread(second)
    scale = np.hypot(first_spread, second_spread)
    first, second = first / scale, second / scale
    difference = (first_centre - second_centre) / scale

    if min(len(first), len(second)) > DRAWS_PER_DIMENSION * len(scale):
        # Fisher's linear discriminant.
        scatter = np.atleast_2d(np.cov(first.T) + np.cov(second.T))
        direction, *_ = np.linalg.lstsq(scatter, difference)
    else:
        # Two small groups differ a little in each coordinate by chance, and in many dimensions
        # that adds up. So only the coordinates that differ clearly are used, or else the best one.
        is_clear = np.abs(difference) >= min(1, np.abs(difference).max())
        direction = difference * is_clear

    first_centre, first_spread = _centre_and_spread(first @ direction)
    second_centre, second_spread = _centre_and_spread(second @ direction)
    return float(abs(first_centre - second_centre) / (first_spread + second_spread))


def _centre_and_spread(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median, and a spread from the interquartile range that is safe to divide by."""
    median, spread = robust.centre_and_spread(points, tail=0.25)
    return median, np.maximum(spread, 1e-100)
