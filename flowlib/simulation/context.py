"""Observations: reading them, standardising them, and telling when one is unfamiliar.

A user gives an observation x as one or more arrays. Inside the library it is a *row*, with all its
numbers in one vector, and the network sees its *features*, which are that row in standard units.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import numpy as np
from numpy.typing import ArrayLike

from flowlib.flows.base import Values
from flowlib.flows.parts import Part, added, frozen
from flowlib.flows.units import NO_KNEE, Warp, centre_and_spread, fit_warp, squash
from flowlib.runtime import checks, tables
from flowlib.runtime.arrays import AnyArray, namespace

# Limits on one observation.
MAX_WIDTH = 1_000_000
MAX_ARRAYS = 1000
MAX_AXES = 4000

RANGE_MARGIN = 1.0  # how far past the training range, in standard units, is still familiar
# Correlations count in what is familiar only if they can be estimated cheaply and well.
MAX_CORRELATED_COLUMNS = 256
ROWS_PER_COLUMN = 20

Data: TypeAlias = ArrayLike | tuple[ArrayLike, ...] | Mapping[str, ArrayLike] | None
"""One observation or many, as a user gives them. None is for a flow with no context."""


class Observations(NamedTuple):
    """What was read from an argument `x`."""

    rows: AnyArray
    """Shaped (observations, width)."""
    batched: bool
    """Whether x had a batch axis, which results should then have too."""


class Layout(Part):
    """How an observation is given: as nothing, an array, a tuple of arrays or a dict of them."""

    kind: str = eqx.field(static=True)
    """One of "none", "array", "tuple" and "dict"."""
    names: tuple[Any, ...] = eqx.field(static=True)
    """The keys of a dict, the positions in a tuple, or the columns of a table."""
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    """The shape of each array, for one observation."""

    @staticmethod
    def of(x: object, num_rows: int) -> "Layout":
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

        shapes = []
        for label, array in layout._arrays(x).items():
            if array.shape[:1] != (num_rows,):
                raise ValueError(
                    f"theta has {num_rows} rows but {label} has shape {array.shape}. Give one row "
                    "of each for every simulation, and several arrays as a tuple or a dict."
                )
            shapes.append(array.shape[1:])

        layout = dataclasses.replace(layout, shapes=tuple(shapes))
        layout.check_loaded()
        return layout

    @property
    def width(self) -> int:
        """The count of numbers in one observation."""
        return sum(math.prod(shape) for shape in self.shapes)

    def read(self, x: object) -> Observations:
        """One observation, or a batch of them, after checking its shapes."""
        if self.kind == "none":
            if x is not None:
                raise ValueError("This flow was fitted without a context x. Omit x.")
            return Observations(np.zeros((1, 1)), batched=False)
        if x is None:
            raise ValueError("This flow was fitted with a context x. Pass an observation.")

        arrays = self._arrays(x)
        batch_shape = self._batch_shape(arrays)
        num_rows = math.prod(batch_shape)
        xp = namespace(arrays)
        blocks = [xp.asarray(array, float).reshape(num_rows, -1) for array in arrays.values()]
        return Observations(xp.concatenate(blocks, axis=1), batched=bool(batch_shape))

    def split(self, rows: Values) -> tuple[Values, ...]:
        """The arrays that a row, or a matrix of rows, is made of."""
        arrays = []
        start = 0
        for shape in self.shapes:
            end = start + math.prod(shape)
            arrays.append(rows[..., start:end].reshape(rows.shape[:-1] + shape))
            start = end
        return tuple(arrays)

    def join(self, rows: np.ndarray) -> Data:
        """Rows in the form that a user gives them: the inverse of `read`."""
        arrays = self.split(rows)
        match self.kind:
            case "array":
                return arrays[0]
            case "tuple":
                return arrays
            case "dict":
                return dict(zip(self.names, arrays, strict=True))
        return None

    def check_loaded(self) -> None:
        num_arrays = len(self.names) if self.kind in ("tuple", "dict") else 1
        if self.kind not in ("none", "array", "tuple", "dict") or len(self.shapes) != num_arrays:
            raise ValueError("x's arrays are not described")

        axes = [length for shape in self.shapes for length in shape]
        if not all(type(length) is int and length > 0 for length in axes):
            raise ValueError("x has an axis of length zero. For no context, pass x=None.")

        # The width comes last, since a damaged file could make it a product of enormous numbers.
        if (
            num_arrays > MAX_ARRAYS
            or len(axes) > MAX_AXES
            or max(axes, default=0) > MAX_WIDTH
            or not 0 < self.width <= MAX_WIDTH
        ):
            raise ValueError(
                f"x is past the limit of {MAX_WIDTH:,} numbers in {MAX_ARRAYS:,} arrays for one "
                "observation. Summarise it first."
            )

    def _arrays(self, x: object) -> dict[str, AnyArray]:
        """x's arrays in order, each under the label by which an error names it."""
        if self.kind == "array":
            return {"x": checks.floats("x", tables.in_order("x", x, self.names))}

        if self.kind == "dict":
            if not isinstance(x, Mapping) or set(x) != set(self.names):
                keys = list(self.names)
                raise ValueError(f"x must be a dict with the keys {keys}, as in training.")
        elif not isinstance(x, Sequence) or len(x) != len(self.names):
            raise ValueError(f"x must be a tuple of {len(self.names)} arrays, as in training.")

        arrays = {}
        for name in self.names:
            label = f"x[{name!r}]"
            arrays[label] = checks.floats(label, x[name])
        return arrays

    def _batch_shape(self, arrays: dict[str, AnyArray]) -> tuple[int, ...]:
        """() if the arrays hold one observation, and (B,) if they hold a batch of B."""
        batch_shapes = set()
        for (label, array), shape in zip(arrays.items(), self.shapes, strict=True):
            if shape not in (array.shape, array.shape[1:]):
                raise ValueError(
                    f"{label} must have shape {shape}, as in training, or one more leading axis "
                    f"for a batch of observations; got {array.shape}."
                )
            batch_shapes.add(array.shape[: array.ndim - len(shape)])

        if len(batch_shapes) > 1:
            shapes = [array.shape for array in arrays.values()]
            raise ValueError(f"x's arrays must have the same number of rows; got shapes {shapes}.")
        batch_shape = batch_shapes.pop()
        if batch_shape == (0,):
            raise ValueError("x has no rows. Give at least one observation.")
        return batch_shape


class Context(Part):
    """What the training data say about observations: their units and their usual range.

    An observation is *familiar* if its features lie within both a box and an ellipsoid that enclose
    the training data. Elsewhere the network can only extrapolate.
    """

    layout: Layout
    centre: AnyArray = frozen()
    """The median of each column, after `warp`."""
    spread: AnyArray = frozen()
    """A robust standard deviation. It is zero for a constant column, whose feature is then zero."""
    low: AnyArray = frozen()
    """The lower corner of the box."""
    high: AnyArray = frozen()
    """The upper corner of the box."""
    mean: AnyArray = frozen()
    """The centre of the ellipsoid."""
    whiten: AnyArray = frozen()
    """Maps the ellipsoid, once centred, to the unit ball. With no columns, it excludes nothing."""
    warp: Warp | None = added()
    """Its inverse puts the columns that span decades on a logarithmic scale, before all else."""

    @staticmethod
    def of(layout: Layout, rows: np.ndarray, *, pooled: bool, allows_log_scale: bool) -> "Context":
        """The context of some training data.

        Args:
            layout: How the rows are divided into arrays.
            rows: The observations, shaped (simulations, width).
            pooled: Whether an array shares its units along all but its last axis, so that an image
                or a set keeps the symmetry that an embedding relies on.
            allows_log_scale: Whether a column that spans decades is put on a logarithmic scale.
        """
        warp = None
        if allows_log_scale:
            candidate = Warp(*_per_column(_log_scale_parameters, layout, rows, pooled))
            if (candidate.knee == 0).any():
                warp = candidate

        rows = np.asarray(_on_log_scale(rows, warp))
        centre, spread = _per_column(centre_and_spread, layout, rows, pooled)
        features = np.asarray(_standardise(rows, centre, spread))

        low, high = _range_without_outliers(features)
        is_in_range = ((features >= low) & (features <= high)).all(axis=1)
        mean, whiten = _enclosing_ellipsoid(features[is_in_range])
        return Context(
            layout=layout,
            centre=centre,
            spread=spread,
            low=low - RANGE_MARGIN,
            high=high + RANGE_MARGIN,
            mean=mean,
            whiten=whiten,
            warp=warp,
        )

    def read(self, x: object) -> Observations:
        """Observations with the right shapes, and no NaN or inf."""
        observations = self.layout.read(x)
        if checks.is_traced(observations.rows):
            return observations

        is_finite = np.isfinite(observations.rows).all(axis=1)
        if not is_finite.all():
            where = f" (first: observation {is_finite.argmin()})" if observations.batched else ""
            raise ValueError(f"x holds NaN or inf{where}. Give finite observations.")
        return observations

    def features(self, rows: AnyArray) -> AnyArray:
        """Rows in standard units, with their far tails compressed."""
        return _standardise(_on_log_scale(rows, self.warp), self.centre, self.spread)

    def is_unfamiliar(self, rows: AnyArray) -> np.ndarray:
        """Whether each row is far out in some column, or breaks the columns' correlations."""
        features = self.features(rows)
        is_outside_box = (features < self.low) | (features > self.high)

        # The feature of a column that was constant is always zero, so its value is compared.
        is_at_centre = np.isclose(_on_log_scale(rows, self.warp), self.centre, rtol=1e-5, atol=0)
        is_changed_constant = (self.spread == 0) & ~is_at_centre

        radius = np.linalg.norm((features - self.mean) @ self.whiten, axis=1)
        return (is_outside_box | is_changed_constant).any(axis=1) | (radius > 1)

    def check_loaded(self) -> None:
        width = self.layout.width
        vectors = [self.centre, self.spread, self.low, self.high, self.mean]
        if self.warp is not None:
            vectors.append(self.warp.centre)

        vectors_fit = all(vector.shape == (width,) for vector in vectors)
        if not vectors_fit or self.whiten.shape not in ((width, 0), (width, width)):
            raise ValueError("its arrays do not fit together")


def _per_column(
    statistics: Callable[[np.ndarray], ArrayLike], layout: Layout, rows: np.ndarray, pooled: bool
) -> np.ndarray:
    """Some statistics of each column of the rows, shaped (statistic, width).

    If `pooled`, they are computed for each channel of an array (each index of its last axis), and
    repeated for every column of that channel.
    """
    blocks = []
    for array in layout.split(rows):
        num_columns = array[0].size
        num_channels = array.shape[-1] if pooled and array.ndim > 1 else num_columns
        by_channel = statistics(array.reshape(-1, num_channels))
        blocks.append(np.tile(by_channel, num_columns // num_channels))
    return np.concatenate(blocks, axis=1)


def _log_scale_parameters(rows: np.ndarray) -> np.ndarray:
    """The centre, spread and knee of a `Warp` that changes only the columns that span decades."""
    identity = np.outer([0, 1, NO_KNEE], np.ones(rows.shape[1]))
    warp = fit_warp(rows)
    if warp is None:
        return identity
    is_logarithmic = warp.knee == 0
    return np.where(is_logarithmic, np.stack([warp.centre, warp.spread, warp.knee]), identity)


def _on_log_scale(rows: AnyArray, warp: Warp | None) -> AnyArray:
    if warp is None:
        return rows
    transformed, _ = warp.inverse_point(namespace(rows).asarray(rows))
    return transformed


def _standardise(rows: AnyArray, centre: AnyArray, spread: AnyArray) -> AnyArray:
    xp = namespace(rows, centre)
    varies = spread > 0
    divisor = xp.where(varies, spread, 1)
    return squash(xp.where(varies, (rows - centre) / divisor, 0))


def _range_without_outliers(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's range, less any of its outer 2% that a wide gap parts from the rest."""
    ordered = np.sort(features, axis=0)
    tail_size = len(ordered) // 50 + 1

    def last_before_gap(outward: np.ndarray) -> np.ndarray:
        is_small_gap = np.abs(np.diff(outward, axis=0)) < 2 * RANGE_MARGIN
        index = np.logical_and.accumulate(is_small_gap, axis=0).sum(axis=0)
        return outward[index, np.arange(len(index))]

    lower_tail = ordered[:tail_size][::-1]
    upper_tail = ordered[-tail_size:]
    return last_before_gap(lower_tail), last_before_gap(upper_tail)


def _enclosing_ellipsoid(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`Context.mean` and `Context.whiten`, for 1.5 times the rows' largest Mahalanobis distance."""
    size, width = features.shape
    if width > MAX_CORRELATED_COLUMNS or size < ROWS_PER_COLUMN * width:
        return np.zeros(width), np.zeros((width, 0))

    mean = features.mean(axis=0)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(features.T)))
    whiten = axes / np.sqrt(np.maximum(variances, 0) + 1e-6)
    radius = np.linalg.norm((features - mean) @ whiten, axis=1).max()
    return mean, whiten / (1.5 * max(radius, 1))
