"""The viewer's two panels: which plane each shows, and all that is drawn behind the handle.

The *handle* is the point that the reader drags. Above two dimensions, each panel shows a slice
through it: two coordinates vary, and the rest keep the handle's values. *Units* are positions in a
panel, from −1 to 1 along each side.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from flowlib import flows
from flowlib.results.result import Result
from flowlib.widgets import mesh
from flowlib.widgets.probe import Image, Probe, Reading

REACH = 3.5  # the base panel shows [−REACH, REACH]²
MOST_DRAWS = 1500
MOST_DIVERGENCES = 500
PULLBACK_NODES = 9_000
BACKDROP_NODES = 24_000

# Points along each side of the grids in an export. For readings: in a panel up to 495 pixels wide,
# one of them is within two pixels of anywhere.
STORED_SIDE = 177
PATH_NODES = 29

# For finding the z of a point that is dragged in x.
NEWTON_STEPS = 24
TOLERANCE = 1e-6  # in units
FAR_LIKELIER = 8.0  # the gain in log pullback for which a drag leaves its slice of the base


@dataclasses.dataclass(frozen=True)
class Plane:
    """A window on two coordinates of a space, or on its only one."""

    axes: list[int]
    """The indices of those coordinates."""
    centre: np.ndarray
    """Their values in the middle of the window."""
    half: np.ndarray
    """Half the window's width along each."""

    def through(self, point: np.ndarray, units: np.ndarray) -> np.ndarray:
        """The points at these positions in [−1, 1]², with every other coordinate from `point`."""
        points = np.tile(point, (len(units), 1))
        points[:, self.axes] = self.centre + self.half * units[:, : len(self.axes)]
        return points

    def units(self, points: np.ndarray) -> np.ndarray:
        """Where points shaped (..., dim) fall in the window."""
        return pair((points[..., self.axes] - self.centre) / self.half)

    def describe(self, names: list[str]) -> dict[str, object]:
        """What the browser needs to draw the axes."""
        return {
            "axes": self.axes,
            "names": [names[axis] for axis in self.axes],
            "centre": pair(self.centre).tolist(),
            "half": np.resize(self.half, 2).tolist(),
        }


class _Solution(NamedTuple):
    """A base point whose image was to be at a given place in the x panel."""

    z: np.ndarray
    """The point."""
    miss: float
    """How far its image is from that place, in units."""
    log_pullback: float
    """The log density of the pullback at the point."""


class Scene:
    """A target, a flow and any draws, seen on the plane of the coordinates `axes` of x."""

    z: Plane
    """The window on the base space."""
    x: Plane
    """The window on the target's space."""
    spread: np.ndarray
    """The standard deviation of each coordinate of the flow's draws."""
    level: float
    """A typical log density. It is subtracted from those that are sent to the browser in float32,
    where a large one would lose its digits."""

    def __init__(self, probe: Probe, result: Result | None, axes: list[int]) -> None:
        self.probe = probe
        self.result = result
        self.dim = probe.target.dim

        # Some draws of the flow tell where to look, and what is typical there.
        base = np.random.default_rng(0).standard_normal((1024, self.dim))
        image = probe.forward_rows(base)
        is_usable = np.isfinite(image.x).all(1)
        if is_usable.sum() < 2:
            raise FloatingPointError("The flow's draws are not finite. Fit it again.")
        self._z_draws = base[is_usable]
        self._x_draws = image.x[is_usable]
        self.spread = self._x_draws.std(0)

        is_finite = np.isfinite(image.log_density + image.log_det)
        self.level = float(np.median(image.log_density[is_finite])) if is_finite.any() else 0.0
        self._typical_log_pullback = self.level + float(np.median(image.log_det[is_usable]))

        z_axes = _base_axes(self._z_draws, self._x_draws, axes)
        self.z = Plane(z_axes, centre=np.zeros(len(axes)), half=np.full(len(axes), REACH))
        self.x = _window([self._x_draws, *self._other_draws()], axes)

    def describe(self, point: np.ndarray, *, stored: bool) -> dict[str, object]:
        """Both planes, the flow on the base's plane through `point`, and the draws.

        A page that will have no kernel to ask is also given `stored` readings.
        """
        is_continuous = flows.is_continuous(self.probe.flow)
        return {
            "continuous": is_continuous,
            "z": self.z.describe([f"z[{index}]" for index in range(self.dim)]),
            "x": self.x.describe(self.probe.target.coordinate_names),
            "level": self.level,
            "mesh": self._pullback(point),
            "stored": self._stored(point) if stored else None,
            "paths": self._paths(point) if stored and is_continuous else None,
            "draws": self._overlay,
        }

    def backdrop(self, point: np.ndarray) -> dict[str, object]:
        """The target's density on the plane through Φ(point)."""
        x = np.nan_to_num(self.probe.forward_rows(point[None]).x[0])

        def evaluate(units: np.ndarray) -> np.ndarray:
            return self.probe.density_rows(self.x.through(x, units))[:, None]

        # A slice is drawn again whenever the point moves, so it gets fewer nodes.
        return self._mesh(evaluate, BACKDROP_NODES if self.dim <= 2 else PULLBACK_NODES)

    def locate(self, at: np.ndarray, start: np.ndarray) -> np.ndarray:
        """A point of the base whose image is at `at` in the x panel, or as near as was found.

        Above two dimensions there are many. One in the slice through `start` is preferred, so that
        a drag is continuous.
        """
        if self.dim <= 2:
            return self.probe.invert(at[np.argsort(self.x.axes)])

        here = self._newton(at, start)
        if here.miss < TOLERANCE and here.log_pullback > self._typical_log_pullback - FAR_LIKELIER:
            return here.z

        # The place may belong to another mode, so try the slice through the flow's nearest draw.
        distances = np.linalg.norm((self._x_draws[:, self.x.axes] - at) / self.x.half, axis=1)
        there = self._newton(at, self._z_draws[distances.argmin()])
        is_nearer = there.miss < here.miss - TOLERANCE
        is_as_near = there.miss < here.miss + TOLERANCE
        is_likelier = there.log_pullback > here.log_pullback + FAR_LIKELIER
        return there.z if is_nearer or (is_as_near and is_likelier) else here.z

    def _newton(self, at: np.ndarray, start: np.ndarray) -> _Solution:
        """Newton's method in the slice through `start`. A step that does not help is halved."""
        best = _Solution(start, miss=np.inf, log_pullback=-np.inf)
        step = np.zeros(2)
        for _ in range(NEWTON_STEPS):
            z = best.z.copy()
            z[self.z.axes] -= step
            reading = self.probe.read(z, self.x.axes)
            residual = (reading.x[self.x.axes] - at) / self.x.half
            jacobian = reading.jacobian[:, self.z.axes] / self.x.half[:, None]

            miss = float(np.linalg.norm(residual))
            if miss < best.miss and np.isfinite(jacobian).all():
                best = _Solution(z, miss, float(reading.log_density + reading.log_det))
                step = np.linalg.lstsq(jacobian, residual)[0]
                step /= max(1.0, np.linalg.norm(step))  # at most one standard deviation of the base
            else:
                step /= 2

            if best.miss < TOLERANCE:
                break
        return best

    def _table(self, z: np.ndarray, image: Image[np.ndarray] | Reading[np.ndarray]) -> np.ndarray:
        """A row of numbers for each point, in the order that readings.js reads them."""
        return np.column_stack(
            [
                image.log_density + image.log_det,  # column 0
                self.x.units(image.x),  # 1 and 2
                image.log_det,  # 3
                pair(z[:, self.z.axes]),
                image.log_density - self.level,
                pair(image.score[:, self.x.axes]),
            ]
        )

    def _table_with_forces(self, z: np.ndarray) -> np.ndarray:
        reading = self.probe.read_rows(z, self.x.axes)
        return np.column_stack(
            [
                self._table(z, reading),
                pair(reading.pulled[:, self.z.axes]),
                pair(reading.volume[:, self.z.axes]),
                two_by_two(reading.jacobian[..., self.z.axes]).reshape(-1, 4),
            ]
        )

    def _pullback(self, point: np.ndarray) -> dict[str, object]:
        """A mesh over the z panel, fine enough to interpolate both the pullback and the flow."""

        def evaluate(units: np.ndarray) -> np.ndarray:
            z = self.z.through(point, units)
            return self._table(z, self.probe.forward_rows(z))

        def roughness(patches: np.ndarray, centres: np.ndarray) -> np.ndarray:
            # Interpolated x should be within 0.5% of the panel's width, wherever it is near view.
            x_error = mesh.bilinear_error(patches[..., 1:3].clip(-1.5, 1.5)) / 0.01
            # A step in the very middle of a cell leaves x looking linear, but not log |det J|.
            log_det_error = np.minimum(mesh.bilinear_error(patches[..., 3]), 4)
            # The panel's corners hold little of the base's mass, and so matter less.
            radius = REACH * np.linalg.norm(centres[:, : len(self.z.axes)], axis=1)
            return np.fmax(x_error, log_det_error) * np.where(radius < 3.2, 1, 0.2)

        return self._mesh(evaluate, PULLBACK_NODES, roughness)

    def _stored(self, point: np.ndarray) -> dict[str, object]:
        """Exact readings on an even grid over the z panel, and if it can be had over the x panel.

        Both are needed. The gaps between modes fill most of the x panel, but in the base they are
        so thin that its grid misses them.
        """
        units = _grid(STORED_SIDE)
        if self.dim == 1:
            units = units[:STORED_SIDE]

        grids = {"z": self.z.through(point, units)}
        if self.dim <= 2:
            with contextlib.suppress(Exception):  # a flow may have no inverse
                grids["x"] = self.probe.invert_rows(self.x.through(point, units))

        stored: dict[str, object] = {"side": STORED_SIDE}
        with np.errstate(all="ignore"):
            for space, z in grids.items():
                stored[space] = self._table_with_forces(z).astype("<f4").tobytes()
        return stored

    def _mesh(
        self,
        evaluate: Callable[[np.ndarray], np.ndarray],
        budget: int,
        roughness: mesh.Roughness | None = None,
    ) -> dict[str, object]:
        def in_parts(units: np.ndarray) -> np.ndarray:
            # Each node becomes a point with every coordinate, which in many dimensions takes room.
            parts = np.array_split(units, 1 + len(units) * self.dim // 2**22)
            return np.concatenate([evaluate(part) for part in parts])

        with np.errstate(all="ignore"):  # the browser shows where values are not finite
            return mesh.sample(in_parts, budget=budget, line=self.dim == 1, roughness=roughness)

    def _paths(self, point: np.ndarray) -> dict[str, object]:
        """The paths of a continuous flow from an even grid over the z panel."""
        starts = self.z.through(point, _grid(PATH_NODES))
        paths = self.x.units(self.probe.path_rows(starts))
        return {"side": PATH_NODES, "values": _pack(paths)}

    @functools.cached_property
    def _result_draws(self) -> np.ndarray:
        assert self.result is not None
        return np.concatenate(self.result.points_of(self.probe.target))

    @functools.cached_property
    def _overlay(self) -> dict[str, object] | None:
        """The result's draws in both panels. Divergences are thinned separately, to keep them."""
        if self.result is None:
            return None
        draws = self._result_draws
        divergent = draws[self.result.stats["diverging"].ravel().astype(bool)]
        kept = {"all": _thin(draws, MOST_DRAWS), "divergent": _thin(divergent, MOST_DIVERGENCES)}
        return {
            "counts": [len(draws), len(divergent)],
            "x": {name: _pack(self.x.units(x)) for name, x in kept.items()},
            "z": {name: _pack(self.z.units(self.probe.invert_rows(x))) for name, x in kept.items()},
        }

    def _other_draws(self) -> list[np.ndarray]:
        """Draws that show where the target is, so that a mode the flow has missed is in view."""
        groups = [] if self.result is None else [self._result_draws]
        if self.probe.target.sampler is not None:
            with jax.enable_x64(True):
                groups.append(np.asarray(self.probe.target.sample(jax.random.key(0), 1024)))
        return groups


def pair(values: np.ndarray) -> np.ndarray:
    """Vectors of one or two components, as two. The browser always works in the plane."""
    return values if values.shape[-1] == 2 else np.concatenate([values, np.zeros_like(values)], -1)


def two_by_two(matrices: np.ndarray) -> np.ndarray:
    """Likewise for 1×1 or 2×2 matrices."""
    transposed = pair(matrices).swapaxes(-1, -2)
    return pair(transposed).swapaxes(-1, -2)


def _grid(side: int) -> np.ndarray:
    """Even points over [−1, 1]², row by row from the bottom."""
    line = np.linspace(-1, 1, side)
    return np.stack(np.meshgrid(line, line), axis=-1).reshape(-1, 2)


def _window(groups: list[np.ndarray], axes: list[int]) -> Plane:
    """A window that holds the bulk of each group of draws, with a margin."""
    ends = np.concatenate([np.nanquantile(x[:, axes], [0.01, 0.99], axis=0) for x in groups])
    low = ends.min(0)
    high = ends.max(0)
    half = np.maximum(0.68 * (high - low), 1e-12 * (np.abs(low) + 1e-12))
    if half.max() < 1.7 * half.min():  # equal scales where they cost little, so a circle is round
        half = np.full_like(half, half.max())
    return Plane(axes, (low + high) / 2, half)


def _base_axes(z: np.ndarray, x: np.ndarray, axes: list[int]) -> list[int]:
    """The coordinates of z that move these of x. A flow that permutes makes them differ."""
    if z.shape[1] <= 2:
        return axes

    # How each coordinate of z covaries with the two of x. Ranks are robust to heavy tails.
    ranks = x[:, axes].argsort(0).argsort(0)
    first, second = (ranks - ranks.mean(0)).T @ z

    # Two coordinates of z sweep out an area in the x panel, which is a 2×2 determinant of those
    # covariances. Take the one that moves the first axis most, and then its best partner.
    pivot = int(np.abs(first).argmax())
    areas = np.abs(first[pivot] * second - second[pivot] * first)

    # The same indices as in x are the easiest to read, so they are kept if they do half as well.
    i, j = axes
    area_of_same = abs(first[i] * second[j] - second[i] * first[j])
    return axes if area_of_same >= areas.max() / 2 else [pivot, int(areas.argmax())]


def _thin(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), most)).astype(int)]


def _pack(units: np.ndarray) -> bytes:
    return units.clip(-1e6, 1e6).astype("<f4").tobytes()
