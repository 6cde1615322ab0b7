"""Guessing a density's symmetries, from the shapes of its sites and from where optimiser runs end.

Each guess is tested at some points. That is no proof, so the symmetries are checked again at every
draw: see `Symmetry.scatter`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from flowlib.inference.evaluation import Evaluator
from flowlib.inference.search.maxima import Maximum
from flowlib.inference.search.state import Ends
from flowlib.inference.symmetry import Exchange, Symmetry, from_values, is_same_height, to_values
from flowlib.models.targets import posterior_of
from flowlib.targets.base import Target

MOST_LABELS = 32
MOST_TRIED = 256  # sets of axes for each number of labels, and ends that are examined

Shape = tuple[int, ...]
Axes = tuple[tuple[int, ...], ...]
"""For each site, the axes along which its entries are labelled."""
Move = Callable[[np.ndarray], np.ndarray]
Test = Callable[[Move], bool]
"""Says whether a map of the sites' values leaves the density as it is, at some points."""


def find(evaluator: Evaluator, best: Maximum, ends: Ends) -> Symmetry:
    """The symmetries that move the best maximum to other modes."""
    config = evaluator.config
    target = evaluator.target
    top = to_values(target, best.x[None])[0]
    spread = to_values(target, best.draws).std(0) + 1e-300
    can_be_ordered = _is_no_angle(target, len(top))

    # A symmetry of one mode need not be one of the density. So it is also tested at an end of
    # every height that was found.
    _, rows = np.unique(-ends.height.round(2), return_index=True)
    test = _tester(evaluator, np.concatenate([best.draws[::16], ends.x[rows[:MOST_TRIED]]]))
    exchanges = list(_exchanges(test, _shapes(target))) if config.use.exchanges else []

    flips: list[np.ndarray] = []
    if config.use.sign_flips:
        # Ends are compared with their labels in order of size, so that only their signs differ.
        everywhere = np.ones(len(top), bool)
        by_size = [_keyed(own, top, spread, can_be_ordered, everywhere)[0] for own in exchanges]
        highest = ends.take(np.argsort(-ends.height)[:MOST_TRIED])
        values = _in_order(by_size, to_values(target, highest.x))
        _, spread_in_order = _in_order(by_size, np.array([top, spread]), as_first=True)
        flips = _flips(test, values, highest.height, spread_in_order)
        flips += [flip for own in exchanges for flip in _relabelled(own, flips)]

    is_flipped = np.any([np.zeros(len(top), bool), *flips], axis=0)
    keyed = [_keyed(own, top, spread, can_be_ordered, is_flipped) for own in exchanges]
    kept = tuple(exchange for exchange, gap in keyed if gap > config.search.symmetric_gap)

    top, spread = _in_order(kept, np.array([top, spread]), as_first=True)
    clearance = np.abs(top) / spread * can_be_ordered
    independent, pivots = _echelon(flips, clearance)
    # A flip that leaves the maximum where it is gives no other mode. It stays only if the labels
    # that it belongs to are exchanged, which needs them all alike.
    is_labelled = np.any([np.zeros(len(top), bool), *(own.strides[0] > 0 for own in kept)], axis=0)
    moves_maximum = clearance[pivots] > config.search.symmetric_gap / 2
    is_useful = moves_maximum | (independent & is_labelled).any(1)
    if not kept and independent[is_useful].sum() == 1:
        # One value of either sign is two modes that a flow holds easily, and that a table can show.
        return Symmetry.none(0)
    return Symmetry(kept, independent[is_useful], pivots[is_useful])


def _tester(evaluator: Evaluator, x: np.ndarray) -> Test:
    """A test at the rows of x, of which the first is near the best maximum."""
    target = evaluator.target
    values = to_values(target, x)
    heights = evaluator.log_joint(x)
    # Far below the mass a symmetry need not hold. There values are often too near a bound to lead
    # back to their points.
    far_below = heights[0] - 20 - target.dim

    def holds(move: Move, rows: slice) -> bool:
        moved = evaluator.log_joint(from_values(target, move(values[rows])))
        matters = np.fmax(moved, heights[rows]) > far_below
        return bool(is_same_height(target, moved, heights[rows])[matters].all())

    # Most guesses fail at the first point, so that is tried alone.
    return lambda move: holds(move, slice(1)) and holds(move, slice(1, None))


def _shapes(target: Target) -> list[Shape]:
    posterior = posterior_of(target)
    if posterior is None:
        return [(target.dim,)]
    return [site.shape for site in posterior.layout.having("latent")]


def _is_no_angle(target: Target, size: int) -> np.ndarray:
    posterior = posterior_of(target)
    if posterior is None:
        return np.ones(size, bool)
    periods = {
        site.name: getattr(posterior.reparams.get(site.name), "period", np.zeros(site.shape))
        for site in posterior.layout.having("latent")
    }
    return posterior.layout.pack(periods) == 0


# Labels that can be exchanged.


def _exchanges(test: Test, shapes: list[Shape]) -> Iterator[Exchange]:
    """For each length of axis, the smallest sets of axes that can be permuted together."""
    taken: set[int] = set()
    for length in sorted({n for shape in shapes for n in shape if 1 < n <= MOST_LABELS}):
        # A swap and a rotation generate every permutation.
        orders = np.array([[1, 0, *range(2, length)]]), np.roll([np.arange(length)], 1)
        for choice in _choices_of_axes(shapes, length):
            sites = {index for index, axes in enumerate(choice) if axes}
            exchange = _exchange(shapes, choice, length)
            moves = [functools.partial(exchange.permuted, orders=order) for order in orders]
            if not sites & taken and all(map(test, moves)):
                taken |= sites
                yield exchange


def _choices_of_axes(shapes: list[Shape], length: int) -> list[Axes]:
    """For each site, none, one or two of its axes of this length. The fewest sites come first."""
    options = []
    for shape in shapes:
        axes = [axis for axis, own in enumerate(shape) if own == length]
        options.append([*itertools.combinations(axes, 1), *itertools.combinations(axes, 2), ()])
    # The product starts with every site chosen, the likeliest if there are too many to try.
    choices = filter(any, itertools.islice(itertools.product(*options), MOST_TRIED))
    return sorted(choices, key=lambda choice: sum(map(bool, choice)))


def _exchange(shapes: list[Shape], choice: Axes, length: int) -> Exchange:
    """The exchange of the labels along these axes, with no key yet."""
    parts = []
    for shape, axes in zip(shapes, choice, strict=True):
        labels, strides = part = np.zeros((2, 2, math.prod(shape)), int)
        for slot, axis in enumerate(axes):
            labels[slot] = np.indices(shape)[axis].ravel()
            strides[slot] = math.prod(shape[axis + 1 :])
        parts.append(part)
    labels, strides = np.concatenate(parts, axis=-1)
    return Exchange(labels, strides, np.arange(length), np.False_)


def _keyed(
    exchange: Exchange,
    top: np.ndarray,
    spread: np.ndarray,
    can_be_ordered: np.ndarray,
    is_flipped: np.ndarray,
) -> tuple[Exchange, float]:
    """The exchange with the key that best keeps its labels apart at `top`, and the widest gap."""
    steps = exchange.strides.sum(0)
    firsts = np.flatnonzero((steps > 0) & (exchange.labels == 0).all(0) & can_be_ordered)
    if not len(firsts):
        return exchange, 0.0

    keys = firsts[:, None] + steps[firsts, None] * np.arange(len(exchange.key))  # one in each row
    by_size = is_flipped[keys].any(1)
    places = np.where(by_size[:, None], np.abs(top[keys]), top[keys])
    widths = np.take_along_axis(spread[keys], np.argsort(places), axis=1)
    gaps = np.diff(np.sort(places)) / np.hypot(widths[:, 1:], widths[:, :-1])
    best = np.argmax(np.log1p(gaps.clip(max=30)).sum(1))
    return Exchange(exchange.labels, exchange.strides, keys[best], by_size[best]), gaps[best].max()


def _in_order(
    exchanges: Sequence[Exchange], values: np.ndarray, *, as_first: bool = False
) -> np.ndarray:
    """Rows with their labels in order, or else all permuted as puts the first row in order."""
    for exchange in exchanges:
        keys = exchange.keys(values[:1] if as_first else values)
        values = exchange.permuted(values, np.argsort(keys))
    return values


# Signs that can be flipped.


def _flips(
    test: Test, ends: np.ndarray, heights: np.ndarray, spread: np.ndarray
) -> list[np.ndarray]:
    """The changes of sign that take one end to another just as high, and that pass the test."""
    guesses: dict[bytes, np.ndarray] = {}
    for row, end in enumerate(ends):
        has_same_sizes = (np.abs(np.abs(ends[:row]) - np.abs(end)) < spread).all(1)
        has_same_height = np.abs(heights[:row] - heights[row]) < 0.01
        for other in np.flatnonzero(has_same_sizes & has_same_height)[:1]:
            changed = end * ends[other] < 0
            # A value near zero may have changed its sign by chance.
            for flip in changed, changed & (np.abs(end) > 0.02 * spread):
                guesses[flip.tobytes()] = flip

    tried = [flip for flip in guesses.values() if flip.any()][:64]
    return [flip for flip in tried if test(functools.partial(np.multiply, 1 - 2 * flip))]


def _relabelled(exchange: Exchange, flips: list[np.ndarray]) -> list[np.ndarray]:
    """The same flips with any two labels swapped, which are symmetries too."""
    found = []
    for pair in itertools.combinations(range(len(exchange.key)), 2) if flips else ():
        order = np.arange(len(exchange.key))
        order[list(pair)] = pair[::-1]
        found += list(exchange.permuted(np.array(flips), order[None]))
    return found


def _echelon(flips: list[np.ndarray], clearance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Independent flips, each with the value of its own that lies furthest from zero.

    This is Gaussian elimination, where adding is exclusive or.
    """
    rows = np.array(flips, bool).reshape(len(flips), len(clearance))
    is_kept = np.zeros(len(rows), bool)
    pivots = np.zeros(len(rows), int)
    for value in np.argsort(-clearance):
        for row in np.flatnonzero(rows[:, value] & ~is_kept)[:1]:
            rows ^= np.outer(rows[:, value] & (np.arange(len(rows)) != row), rows[row])
            is_kept[row] = True
            pivots[row] = value
    return rows[is_kept], pivots[is_kept]
