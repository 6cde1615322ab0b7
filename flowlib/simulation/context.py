"""Observations: reading them, standardising them, and telling when one is unfamiliar."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from flowlib.flows.parts import Part, added, frozen
from flowlib.flows.units import NO_KNEE, Warp, centre_and_spread, fit_warp, squash
from flowlib.runtime import checks, tables
from flowlib.runtime.arrays import namespace

MAX_WIDTH = 1_000_000  # numbers in one observation
MAX_JOINT = 256  # up to this width, correlations count in what is familiar
MARGIN = 1.0  # how far past the training range, in standardised units, is still familiar


class Observations(NamedTuple):
    """Observations as the rows of one matrix, and whether they came with a batch axis."""

    rows: Any
    batched: bool


class Layout(Part):
    """How an observation is given: as nothing, an array, a tuple of arrays or a dict of them."""

    kind: str = eqx.field(static=True)
    names: tuple[Any, ...] = eqx.field(static=True)
    """The keys of a dict, the positions in a tuple, or the columns of a table."""
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    @staticmethod
    def of(x: Any, rows: int) -> "Layout":
        """The layout of training data with this many rows."""
        if x is None:
            return Layout("none", (), ((),))  # it is read as one constant number
        if isinstance(x, Mapping | tuple) and not x:
            raise ValueError("x holds no arrays. For no context, pass x=None.")
        if isinstance(x, Mapping):
            if not all(isinstance(name, str) for name in x):
                raise TypeError("x must have strings as its keys.")
            layout = Layout("dict", tuple(x), ())
        elif isinstance(x, tuple):
            layout = Layout("tuple", tuple(range(len(x))), ())
        else:
            layout = Layout("array", tables.columns_of_draws(x), ())
        arrays = layout._arrays(x)
        for label, array in arrays.items():
            if array.shape[:1] != (rows,):
                raise ValueError(
                    f"theta has {rows} rows but {label} has shape {array.shape}. Give one row of "
                    "each for every simulation, and several arrays as a tuple or a dict."
                )
        layout = Layout(layout.kind, layout.names, tuple(a.shape[1:] for a in arrays.values()))
        layout.check_loaded()
        return layout

    @property
    def width(self) -> int:
        """The numbers in one observation."""
        return sum(map(math.prod, self.shapes))

    def read(self, x: Any) -> Observations:
        """One observation, or a batch of them, after checking its shapes."""
        if (x is None) != (self.kind == "none"):
            fitted, remedy = ("with", "Pass an observation") if x is None else ("without", "Omit x")
            raise ValueError(f"This flow was fitted {fitted} a context x. {remedy}.")
        if x is None:
            return Observations(np.zeros((1, 1)), batched=False)
        arrays, batches = self._arrays(x), set()
        for (label, array), shape in zip(arrays.items(), self.shapes, strict=True):
            if shape not in (array.shape, array.shape[1:]):
                raise ValueError(
                    f"{label} must have shape {shape}, as in training, or one more leading axis "
                    f"for a batch of observations; got {array.shape}."
                )
            batches.add(array.shape[: array.ndim - len(shape)])
        if len(batches) > 1:
            shapes = [array.shape for array in arrays.values()]
            raise ValueError(f"x's arrays must have the same number of rows; got shapes {shapes}.")
        batch = batches.pop()
        if batch == (0,):
            raise ValueError("x has no rows. Give at least one observation.")
        xp = namespace(arrays)
        flat = [xp.asarray(a, float).reshape(math.prod(batch), -1) for a in arrays.values()]
        return Observations(xp.concatenate(flat, axis=1), batched=bool(batch))

    def split(self, rows: Any) -> tuple[Any, ...]:
        """The arrays that a row, or a matrix of rows, is made of."""
        ends = np.cumsum([0, *map(math.prod, self.shapes)])
        return tuple(
            rows[..., ends[index] : ends[index + 1]].reshape(rows.shape[:-1] + shape)
            for index, shape in enumerate(self.shapes)
        )

    def join(self, rows: Any) -> Any:
        """Rows in the form that a user gives them: the inverse of `read`."""
        arrays = self.split(rows)
        if self.kind == "dict":
            return dict(zip(self.names, arrays, strict=True))
        return {"none": None, "array": arrays[0], "tuple": arrays}[self.kind]

    def check_loaded(self) -> None:
        arrays = len(self.names) if self.kind in ("tuple", "dict") else 1
        sizes = [size for shape in self.shapes for size in shape]
        if self.kind not in ("none", "array", "tuple", "dict") or len(self.shapes) != arrays:
            raise ValueError("x's arrays are not described")
        if not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError("x has an axis of length zero. For no context, pass x=None.")
        if (
            arrays > 1000
            or len(sizes) > 4000
            or max([0, *sizes]) > MAX_WIDTH
            or not 0 < self.width <= MAX_WIDTH
        ):
            raise ValueError(
                f"x is past the limit of {MAX_WIDTH:,} numbers in 1,000 arrays for one "
                "observation. Summarise it first."
            )

    def _arrays(self, x: Any) -> dict[str, Any]:
        if self.kind == "array":
            return {"x": checks.floats("x", tables.in_order("x", x, self.names))}
        if self.kind == "dict" and not (isinstance(x, Mapping) and set(x) == set(self.names)):
            raise ValueError(f"x must be a dict with the keys {list(self.names)}, as in training.")
        if self.kind == "tuple" and not (isinstance(x, Sequence) and len(x) == len(self.names)):
            raise ValueError(f"x must be a tuple of {len(self.names)} arrays, as in training.")
        return {f"x[{name!r}]": checks.floats(f"x[{name!r}]", x[name]) for name in self.names}


class Context(Part):
    """What the training data said about observations: their units and their usual range."""

    layout: Layout
    centre: Any = frozen()
    spread: Any = frozen()
    """Zero for a constant column, which the network is then never shown."""
    low: Any = frozen()
    high: Any = frozen()
    mean: Any = frozen()
    whiten: Any = frozen()
    """Takes features less their mean to where the familiar ones lie in the unit ball."""
    warp: Warp | None = added()
    """What columns that span decades go through before all else."""

    @staticmethod
    def of(layout: Layout, rows: np.ndarray, *, pooled: bool, warped: bool = True) -> "Context":
        """Measure training rows.

        If `pooled`, an array shares its units along all but its last axis, so that an image or
        a set keeps the symmetry that an embedding relies on.
        """

        def measured(measure: Any, rows: np.ndarray) -> np.ndarray:
            found = []
            for array in layout.split(rows):
                size = array[0].size
                channels = array.shape[-1] if pooled and array.ndim > 1 else size
                found.append(np.tile(measure(array.reshape(-1, channels)), size // channels))
            return np.concatenate(found, axis=1)

        found = Warp(*measured(_logarithms, rows))
        warp = found if warped and (found.knee == 0).any() else None
        rows = _unwarped(rows, warp)
        centre, spread = measured(centre_and_spread, rows)
        features = _features(rows, centre, spread)
        low, high = _connected_range(features)
        usual = features[((features >= low) & (features <= high)).all(axis=1)]
        reach = low - MARGIN, high + MARGIN, *_ellipsoid(usual)
        return Context(layout, centre, spread, *reach, warp)

    def read(self, x: Any) -> Observations:
        """Observations with the right shapes, and no NaN or inf."""
        found = self.layout.read(x)
        if not checks.is_traced(found.rows) and not np.isfinite(found.rows).all():
            row = np.flatnonzero(~np.isfinite(found.rows).all(axis=1))[0]
            where = f" (first: observation {row})" if found.batched else ""
            raise ValueError(f"x holds NaN or inf{where}. Give finite observations.")
        return found

    def features(self, rows: Any) -> Any:
        """Rows in standard units, with outliers pulled in."""
        return _features(_unwarped(rows, self.warp), self.centre, self.spread)

    def is_unfamiliar(self, rows: np.ndarray) -> np.ndarray:
        """Whether each row is far out in some column, or in how its columns go together."""
        features = self.features(rows)
        same = np.isclose(_unwarped(rows, self.warp), self.centre, rtol=1e-5, atol=0)
        changed = (self.spread == 0) & ~same
        apart = (features < self.low) | (features > self.high) | changed
        radius = np.linalg.norm((features - self.mean) @ self.whiten, axis=1)
        return apart.any(axis=1) | (radius > 1)

    def check_loaded(self) -> None:
        width = self.layout.width
        shapes = {a.shape for a in (self.centre, self.spread, self.low, self.high, self.mean)}
        shapes |= set() if self.warp is None else {self.warp.centre.shape}
        if shapes != {(width,)} or self.whiten.shape not in ((width, 0), (width, width)):
            raise ValueError("its arrays do not fit together")


def _logarithms(rows: np.ndarray) -> np.ndarray:
    """The centre, spread and knee of a warp that leaves alone all but the logarithmic columns."""
    nothing = np.array([[0], [1], [NO_KNEE]]) * np.ones(rows.shape[1])
    warp = fit_warp(rows)
    return nothing if warp is None else np.where(warp.knee == 0, jax.tree.leaves(warp), nothing)


def _unwarped(rows: Any, warp: Warp | None) -> Any:
    return rows if warp is None else warp.inverse_point(rows)[0]


def _features(rows: Any, centre: Any, spread: Any) -> Any:
    xp = namespace(rows, centre)
    return squash(xp.where(spread > 0, (rows - centre) / xp.where(spread > 0, spread, 1), 0))


def _connected_range(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's range, less any rare outliers that a wide gap parts from the rest."""
    ordered = np.sort(features, axis=0)
    tail = len(ordered) // 50 + 1

    def reach(outward: np.ndarray) -> np.ndarray:
        joined = np.logical_and.accumulate(np.abs(np.diff(outward, axis=0)) < 2 * MARGIN, axis=0)
        return np.take_along_axis(outward, joined.sum(axis=0)[None], axis=0)[0]

    return reach(ordered[:tail][::-1]), reach(ordered[-tail:])


def _ellipsoid(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An ellipsoid shaped by the rows' covariance, half as large again as holds them all."""
    size, width = features.shape
    if width > MAX_JOINT or size < 20 * width:
        return np.zeros(width), np.zeros((width, 0))
    mean = features.mean(axis=0)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(features.T)))
    whiten = axes / np.sqrt(np.maximum(variances, 0) + 1e-6)
    radius = np.linalg.norm((features - mean) @ whiten, axis=1).max()
    return mean, whiten / (1.5 * max(radius, 1))
