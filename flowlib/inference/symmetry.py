"""Exact symmetries of a density: labels that can be exchanged, and signs that can be flipped.

They make equal copies of every mode. Only one copy is sampled, in a region that holds exactly one
of each point's images, and the draws are scattered over the others afterwards. Symmetries act on
the sites' values, side by side in one vector, since on a simplex's coordinates they are not linear.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from flowlib.flows.parts import Part
from flowlib.inference.climbing import Ends
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.maxima import Maximum
from flowlib.models import guards, program
from flowlib.models.sites import Layout
from flowlib.models.targets import posterior_of
from flowlib.targets.base import Target

MOST_LABELS = 32
MOST_CANDIDATES = 256  # sets of axes that are tested, for each number of labels
MOST_TESTED = 256  # maxima at which a symmetry must hold
MOST_PAIRS = 64  # of equally high maxima, that are examined for a flip
APART = 3.0  # standard deviations by which a symmetry must move a maximum, to give another mode
TOLERANCE = 1e-9  # on the log density, relative to its size


class Exchange(Part):
    """Labels that can be permuted. A value has up to two of them, as in a transition matrix."""

    labels: Any  # (2, values): each value's labels, or 0 where it has none
    strides: Any  # (2, values): how far it moves when a label rises by one, or 0
    key: Any  # the values, one for each label, that are in rising order within the region
    by_size: Any  # whether it is their absolute values that are, since their signs can flip

    def permuted(self, values: np.ndarray, orders: np.ndarray) -> np.ndarray:
        """Rows in which label j has the values that label `orders[row, j]` had."""
        moves = sum((orders[:, own] - own) * step for own, step in zip(self.labels, self.strides))  # noqa: B905
        return np.take_along_axis(values, np.arange(values.shape[1]) + moves, axis=1)

    def keys(self, values: Any) -> Any:
        own = values[..., self.key]
        return own * (1 - 2 * (self.by_size & (own < 0)))


class Symmetry(Part):
    """A group of symmetries, and the region in which each point has one image."""

    exchanges: tuple[Exchange, ...]
    flips: Any  # (flips, values): the values whose signs change together
    pivots: Any  # for each flip, a value that no other changes, and that is positive in the region

    @staticmethod
    def none(size: int) -> "Symmetry":
        return Symmetry((), np.zeros((0, size), bool), np.zeros(0, int))

    @property
    def order(self) -> int:
        """How many copies each mode has."""
        return math.prod(math.factorial(len(e.key)) for e in self.exchanges) << len(self.pivots)

    def same_as(self, other: "Symmetry") -> bool:
        """Whether two have the same order and the same region."""
        return self.order == other.order and (self.order == 1 or bool(eqx.tree_equal(self, other)))

    def contains(self, values: Any) -> Any:
        """Whether the values of one point lie in the region."""
        inside = jnp.all(values[self.pivots] > 0)
        for exchange in self.exchanges:
            inside &= jnp.all(jnp.diff(exchange.keys(values)) > 0)
        return inside

    def fold(self, target: Target, x: np.ndarray) -> np.ndarray:
        """The image of each row that lies in the region."""
        if self.order == 1 or not len(x):
            return x
        values = before = to_values(target, x)
        for exchange in self.exchanges:
            values = exchange.permuted(values, np.argsort(exchange.keys(values), axis=1))
        values = self._flipped(values, values[:, self.pivots] < 0)
        return np.where((values == before).all(1, keepdims=True), x, from_values(target, values))

    def scatter(self, rng: np.random.Generator, target: Target, x: np.ndarray) -> np.ndarray:
        """An image of each row, drawn uniformly."""
        values = to_values(target, x)
        values = self._flipped(values, rng.random((len(x), len(self.pivots))) < 0.5)
        for exchange in self.exchanges:
            values = exchange.permuted(values, rng.random((len(x), len(exchange.key))).argsort(1))
        return from_values(target, values)

    def images(self, target: Target, x: np.ndarray) -> Iterator[np.ndarray]:
        """The rows under each symmetry in turn."""
        values = to_values(target, x)
        orders = [itertools.permutations(range(len(exchange.key))) for exchange in self.exchanges]
        signs = itertools.product([False, True], repeat=len(self.pivots))
        for flipped, *chosen in itertools.product(signs, *orders):
            image = self._flipped(values, np.array([flipped], bool))
            for exchange, order in zip(self.exchanges, chosen, strict=True):
                image = exchange.permuted(image, np.array([order]))
            yield from_values(target, image)

    def _flipped(self, values: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        return values * (1 - 2 * (chosen.astype(int) @ self.flips % 2))


class Region(eqx.Module):
    """Whether a point of a target lies in a symmetry's region, as the kernel asks it."""

    symmetry: Symmetry
    layout: Layout | None = eqx.field(static=True)
    args: Any

    @staticmethod
    def of(symmetry: Symmetry, target: Target) -> "Region | None":
        if symmetry.order == 1:
            return None
        if (own := posterior_of(target)) is None:
            return Region(symmetry, None, ())
        return Region(symmetry, own.layout, (own.programs, own.reparams))

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.layout is None:
            return self.symmetry.contains(x)
        programs, reparams = self.args
        latents = guards.with_guards(lambda x: program.run(programs, "latents", x, reparams))(x)
        return self.symmetry.contains(self.layout.pack(latents))


def to_values(target: Target, x: np.ndarray) -> np.ndarray:
    """The latents' values at each row, side by side."""
    own = posterior_of(target)
    return x if own is None else own.layout.pack(own.latents_at(x)["latents"])


def from_values(target: Target, values: np.ndarray) -> np.ndarray:
    """The inverse of `to_values`, which is NaN outside a support."""
    own = posterior_of(target)
    return values if own is None else np.asarray(own.unconstrain(own.layout.unpack(values)), float)


def log_joint(evaluator: Evaluator, x: np.ndarray) -> np.ndarray:
    """The log density of the sites' values, without the part that is due to the coordinates."""
    own = posterior_of(evaluator.target)
    return evaluator.values(x) - (0 if own is None else own.latents_at(x)["log_det"])


def find(evaluator: Evaluator, best: Maximum, ends: Ends, pool: np.ndarray) -> Symmetry:
    """The symmetries that move the best maximum to other modes. Each is tested at several points.

    Exchanges are suggested by the shapes of the sites, and flips by where climbs have `ends`.
    """
    target = evaluator.target
    draws = to_values(target, best.draws)
    top, spread = to_values(target, best.x[None])[0], draws.std(0) + 1e-300
    # A symmetry of one mode need not be one of the density. So it is tested at a maximum of every
    # height that was found, as well as around the best one and at draws of the base.
    heights = ends.height
    _, kinds = np.unique(-heights.round(2), return_index=True)
    test = _Test(evaluator, np.concatenate([best.draws[:4], pool[:8], ends.x[kinds[:MOST_TESTED]]]))
    usable = np.ones(len(top), bool) if posterior_of(target) is None else _off_circles(target)

    exchanges = list(_exchanges(test, _shapes(target)))
    by_size = [_keyed(own, top, spread, usable, np.ones(len(top), bool))[0] for own in exchanges]
    order = np.argsort(-heights)[: 4 * MOST_PAIRS]
    found = _sorted(by_size, to_values(target, ends.x[order]))
    flips = _flips(test, found, heights[order], _sorted(by_size, np.array([top, spread]), 1)[1])
    flips += [flip for own in exchanges for flip in _relabelled(own, flips)]

    flipped = np.any([np.zeros(len(top), bool), *flips], axis=0)
    keyed = [_keyed(own, top, spread, usable, flipped) for own in exchanges]
    kept = tuple(exchange for exchange, gap in keyed if gap > APART)
    top, spread = _sorted(kept, np.array([top, spread]), 1)
    clearance = np.abs(top) / spread * usable
    independent, pivots = _echelon(flips, clearance)
    # A flip that leaves the maximum where it is gives no other mode. It stays only if the labels
    # that it belongs to are exchanged, which needs them all alike.
    labelled = np.any([np.zeros(len(top), bool), *(own.strides[0] > 0 for own in kept)], axis=0)
    useful = (clearance[pivots] > APART / 2) | (independent & labelled).any(1)
    return Symmetry(kept, independent[useful], pivots[useful])


class _Test:
    """Whether a map of the values leaves the density as it is."""

    def __init__(self, evaluator: Evaluator, x: np.ndarray) -> None:
        values = to_values(evaluator.target, x)
        # Far out, a value can be too near its bound to lead back to its point.
        heights = log_joint(evaluator, from_values(evaluator.target, values))
        usable = np.isclose(heights, log_joint(evaluator, x), rtol=TOLERANCE / 100) & np.isfinite(
            heights
        )
        usable[:2] = np.isfinite(heights[:2])
        self.evaluator, self.values, self.heights = evaluator, values[usable], heights[usable]
        self.tolerance = TOLERANCE * (1e4 if evaluator.target.density.is_float32 else 1)

    def passes(self, move: Callable[[np.ndarray], np.ndarray]) -> bool:
        return self._holds(move, slice(2)) and self._holds(move, slice(2, None))

    def _holds(self, move: Callable[[np.ndarray], np.ndarray], rows: slice) -> bool:
        moved = from_values(self.evaluator.target, move(self.values[rows]))
        heights, tolerance = log_joint(self.evaluator, moved), self.tolerance
        return np.allclose(heights, self.heights[rows], rtol=tolerance, atol=100 * tolerance)


def _shapes(target: Target) -> list[tuple[int, ...]]:
    own = posterior_of(target)
    return [(target.dim,)] if own is None else [s.shape for s in own.layout.having("latent")]


def _off_circles(target: Target) -> np.ndarray:
    """The values that can be put in order: those that are not angles."""
    own = posterior_of(target)
    assert own is not None
    angles = {
        site.name: getattr(own.reparams.get(site.name), "period", np.zeros(site.shape)) > 0
        for site in own.layout.having("latent")
    }
    return ~own.layout.pack(angles)


def _exchanges(test: _Test, shapes: list[tuple[int, ...]]) -> Iterator[Exchange]:
    """For each length of axis, the smallest sets of axes that can be permuted together."""
    taken: set[int] = set()
    for length in sorted({n for shape in shapes for n in shape if 1 < n <= MOST_LABELS}):
        # A swap and a rotation generate every permutation.
        orders = [np.array([[1, 0, *range(2, length)]]), np.roll([np.arange(length)], 1)]
        for choice in _choices_of_axes(shapes, length):
            sites = {index for index, axes in enumerate(choice) if axes}
            exchange = _exchange(shapes, choice, length)
            if not sites & taken and all(
                test.passes(functools.partial(exchange.permuted, orders=order)) for order in orders
            ):
                taken |= sites
                yield exchange


def _choices_of_axes(shapes: list[tuple[int, ...]], length: int) -> list[tuple[Any, ...]]:
    """For each site, none, one or two of its axes of this length. The fewest sites come first."""
    options = []
    for shape in shapes:
        axes = [axis for axis, own in enumerate(shape) if own == length]
        options.append([*itertools.combinations(axes, 1), *itertools.combinations(axes, 2), ()])
    # The product starts with every site chosen, the likeliest if there are too many to try.
    choices = filter(any, itertools.islice(itertools.product(*options), MOST_CANDIDATES))
    return sorted(choices, key=lambda choice: sum(map(bool, choice)))


def _exchange(shapes: list[tuple[int, ...]], choice: tuple[Any, ...], length: int) -> Exchange:
    labels, strides = [], []
    for shape, axes in zip(shapes, choice, strict=True):
        own = np.zeros((2, 2, math.prod(shape)), int)
        for slot, axis in enumerate(axes):
            own[0, slot], own[1, slot] = (
                np.indices(shape)[axis].ravel(),
                math.prod(shape[axis + 1 :]),
            )
        labels.append(own[0])
        strides.append(own[1])
    return Exchange(np.hstack(labels), np.hstack(strides), np.arange(length), np.False_)


def _keyed(
    exchange: Exchange, top: np.ndarray, spread: np.ndarray, usable: np.ndarray, flipped: np.ndarray
) -> tuple[Exchange, float]:
    """The exchange with the key that best keeps its labels apart at `top`, and the widest gap."""
    steps = exchange.strides.sum(0)
    firsts = np.flatnonzero((steps > 0) & (exchange.labels == 0).all(0) & usable)
    if not len(firsts):
        return exchange, 0.0
    keys = firsts[:, None] + steps[firsts, None] * np.arange(len(exchange.key))
    by_size = flipped[keys].any(1)
    places = np.where(by_size[:, None], np.abs(top[keys]), top[keys])
    order = np.argsort(places, axis=1)
    places, widths = (np.take_along_axis(a, order, axis=1) for a in (places, spread[keys]))
    gaps = np.diff(places, axis=1) / np.hypot(widths[:, 1:], widths[:, :-1])
    best = np.argmax(np.log1p(gaps.clip(max=10 * APART)).sum(1))
    return Exchange(exchange.labels, exchange.strides, keys[best], by_size[best]), gaps[best].max()


def _sorted(exchanges: Any, values: np.ndarray, leaders: int | None = None) -> np.ndarray:
    """Rows with their labels in order; or, with one leader, all in the order of the first row."""
    for exchange in exchanges:
        values = exchange.permuted(values, np.argsort(exchange.keys(values[:leaders]), axis=1))
    return values


def _flips(test: _Test, ends: np.ndarray, heights: np.ndarray, spread: np.ndarray) -> list[Any]:
    """The sign changes that take one end of a climb to another just as high, and pass the test."""
    found: dict[bytes, np.ndarray | None] = {}
    for own in range(1, len(ends)):
        alike = (np.abs(np.abs(ends[:own]) - np.abs(ends[own])) < spread).all(1)
        for other in np.flatnonzero(alike & (np.abs(heights[:own] - heights[own]) < 0.01))[:1]:
            changed = ends[own] * ends[other] < 0
            # A value near zero may have changed its sign by chance.
            for flip in (changed, changed & (np.abs(ends[own]) > 0.02 * spread)):
                if flip.any() and flip.tobytes() not in found and len(found) < MOST_PAIRS:
                    passes = test.passes(functools.partial(np.multiply, 1 - 2 * flip))
                    found[flip.tobytes()] = flip if passes else None
    return [flip for flip in found.values() if flip is not None]


def _relabelled(exchange: Exchange, flips: list[np.ndarray]) -> list[np.ndarray]:
    """The same flips with any two labels swapped, which are symmetries too."""
    found, length = [], len(exchange.key)
    for pair in itertools.combinations(range(length), 2) if flips else ():
        order = np.arange(length)
        order[list(pair)] = pair[::-1]
        found += list(exchange.permuted(np.array(flips), order[None]))
    return found


def _echelon(flips: list[np.ndarray], clearance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Independent flips, each with the value of its own that lies furthest from zero.

    This is Gaussian elimination, where adding is exclusive or.
    """
    rows = np.array(flips, bool).reshape(len(flips), len(clearance))
    kept, pivots = np.zeros(len(rows), bool), np.zeros(len(rows), int)
    for value in np.argsort(-clearance):
        if (candidates := np.flatnonzero(rows[:, value] & ~kept)).size:
            row = candidates[0]
            rows ^= np.outer(rows[:, value] & (np.arange(len(rows)) != row), rows[row])
            kept[row], pivots[row] = True, value
    return rows[kept], pivots[kept]
