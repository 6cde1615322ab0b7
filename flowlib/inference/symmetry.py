"""Exact symmetries of a density: labels that can be exchanged, and signs that can be flipped.

They make equal copies of every mode. Only one copy is sampled, in a *region* that holds exactly one
of each point's images, and the draws are scattered over the others afterwards. Symmetries act on
the sites' *values*, side by side in one vector, since on a simplex's coordinates they are not
linear. `search.symmetries` finds them.
"""

import itertools
import math
from collections.abc import Iterator

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.flows.base import Values
from flowlib.flows.parts import Part
from flowlib.models import guards, program
from flowlib.models.density import Reparams
from flowlib.models.sites import Layout
from flowlib.models.targets import posterior_of
from flowlib.targets.base import Target


class Exchange(Part):
    """Labels that can be permuted. A value has up to two of them, as in a transition matrix."""

    labels: np.ndarray
    """Shaped (2, values): each value's labels, or 0 where it has none."""
    strides: np.ndarray
    """Shaped likewise: how far along the vector it moves when a label rises by one, or 0."""
    key: np.ndarray
    """The indices of the values, one for each label, that are in rising order in the region."""
    by_size: np.bool_
    """Whether it is their absolute values that are, since their signs can flip."""

    def permuted(self, values: np.ndarray, orders: np.ndarray) -> np.ndarray:
        """Rows in which label j has the values that label `orders[row, j]` had."""
        moves = np.sum((orders[:, self.labels] - self.labels) * self.strides, axis=1)
        return np.take_along_axis(values, np.arange(values.shape[1]) + moves, axis=1)

    def keys(self, values: Values) -> Values:
        """The numbers by which the labels are put in order."""
        own = values[..., self.key]
        return own * (1 - 2 * (self.by_size & (own < 0)))


class Symmetry(Part):
    """A group of symmetries, and the region in which each point has one image."""

    exchanges: tuple[Exchange, ...]
    flips: np.ndarray
    """Shaped (flips, values): the values whose signs change together."""
    pivots: np.ndarray
    """For each flip, a value that no other changes, and that is positive in the region."""

    @staticmethod
    def none(size: int) -> "Symmetry":
        return Symmetry((), np.zeros((0, size), bool), np.zeros(0, int))

    @property
    def order(self) -> int:
        """How many copies each mode has."""
        permutations = math.prod(math.factorial(len(own.key)) for own in self.exchanges)
        return permutations * 2 ** len(self.pivots)

    def same_as(self, other: "Symmetry") -> bool:
        """Whether two have the same order and the same region."""
        return self.order == other.order and (self.order == 1 or bool(eqx.tree_equal(self, other)))

    def contains(self, values: Array) -> Array:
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
            values = exchange.permuted(values, np.argsort(exchange.keys(values)))
        values = self._flipped(values, values[:, self.pivots] < 0)
        is_unmoved = (values == before).all(1, keepdims=True)
        return np.where(is_unmoved, x, from_values(target, values))

    def scatter(self, rng: np.random.Generator, target: Target, x: np.ndarray) -> np.ndarray:
        """An image of each row, drawn uniformly.

        That gives draws of the whole density only if the symmetry is exact. So `outcome` compares
        the density at every draw with that at its image.
        """
        values = to_values(target, x)
        values = self._flipped(values, rng.random((len(x), len(self.pivots))) < 0.5)
        for exchange in self.exchanges:
            values = exchange.permuted(values, np.argsort(rng.random((len(x), len(exchange.key)))))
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
        """Each row under the flips that `chosen` marks for it."""
        return values * (1 - 2 * (chosen.astype(int) @ self.flips % 2))


class Region(eqx.Module):
    """Whether a point of a target lies in a symmetry's region, as the kernel asks it."""

    symmetry: Symmetry
    layout: Layout | None = eqx.field(static=True)
    """None for a plain target, whose values are its coordinates."""
    programs: program.Programs
    reparams: Reparams

    @staticmethod
    def of(symmetry: Symmetry, target: Target) -> "Region | None":
        if symmetry.order == 1:
            return None
        posterior = posterior_of(target)
        if posterior is None:
            return Region(symmetry, None, (None, None), {})
        return Region(symmetry, posterior.layout, posterior.programs, posterior.reparams)

    def __call__(self, x: Array) -> Array:
        if self.layout is None:
            return self.symmetry.contains(x)
        latents = guards.with_guards(self._latents)(x)
        return self.symmetry.contains(self.layout.pack(latents))

    def _latents(self, x: Array) -> dict[str, Array]:
        return program.run(self.programs, "latents", x, self.reparams)


def to_values(target: Target, x: np.ndarray) -> np.ndarray:
    """The latents' values at each row, side by side."""
    posterior = posterior_of(target)
    return x if posterior is None else posterior.layout.pack(posterior.latents_at(x)["latents"])


def from_values(target: Target, values: np.ndarray) -> np.ndarray:
    """The inverse of `to_values`, which is NaN outside a support."""
    posterior = posterior_of(target)
    if posterior is None:
        return values
    return np.asarray(posterior.points_at(posterior.layout.unpack(values)), float)


def is_same_height(target: Target, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Where two log densities differ by no more than rounding, or than would ever be noticed.

    The tolerance is in nats. One relative to the log density would grow with any constant in it.
    """
    precision = np.finfo(np.float32 if target.density.is_float32 else float).eps
    return np.abs(first - second) <= 1e-3 + 32 * precision * np.abs(second)
