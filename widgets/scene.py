"""The two panels: which plane each shows, and everything that is drawn behind the handle."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from flowlib import flows
from flowlib.results.result import Result
from flowlib.widgets import mesh
from flowlib.widgets.probe import Probe

REACH = 3.5  # the base panel shows [−REACH, REACH]²
MOST_DRAWS, MOST_DIVERGENCES = 1500, 500
PULLBACK_NODES, BACKDROP_NODES = 9_000, 24_000
# Points along each side of the grid of readings in an export. In a panel up to 495 pixels wide, one
# of them is within two pixels of anywhere.
STORED_SIDE = 177
NEWTON_STEPS = 24
ARRIVED = 1e-6  # in half-widths of the panel
FAR_LIKELIER = 8.0  # nats of the pullback, for which a drag in x leaves its slice of the base
PATH_NODES = 29


@dataclasses.dataclass(frozen=True)
class Plane:
    """A window on two coordinates of a space, or on its only one."""

    axes: list[int]
    centre: np.ndarray
    half: np.ndarray

    def through(self, point: np.ndarray, units: np.ndarray) -> np.ndarray:
        """The points at these positions in [−1, 1]², with every other coordinate from `point`."""
        points = np.tile(point, (len(units), 1))
        points[:, self.axes] = self.centre + self.half * units[:, : len(self.axes)]
        return points

    def units(self, points: np.ndarray) -> np.ndarray:
        """Where points shaped (..., dim) fall in the window."""
        return pair((points[..., self.axes] - self.centre) / self.half)

    def describe(self, names: list[str]) -> dict[str, Any]:
        """What the browser needs to draw the axes."""
        return {
            "axes": self.axes,
            "names": [names[axis] for axis in self.axes],
            "centre": pair(self.centre).tolist(),
            "half": np.resize(self.half, 2).tolist(),
        }


class Scene:
    """A target, a flow and any draws, seen on the plane of the coordinates `axes` of x."""

    def __init__(self, probe: Probe, result: Result | None, axes: list[int]) -> None:
        self.probe, self.result, self.dim = probe, result, probe.target.dim
        base = np.random.default_rng(0).standard_normal((1024, self.dim))
        draws, log_density, log_det, _ = probe.forward_rows(base)
        usable = np.isfinite(draws).all(1)
        if usable.sum() < 2:
            raise FloatingPointError("The flow's draws are not finite. Fit it again.")
        base, draws = base[usable], draws[usable]
        self.spread, self._starts = draws.std(0), (base, draws[:, axes])
        finite = np.isfinite(log_density + log_det)
        # Log densities travel in float32 less this level, or a large one would lose its digits.
        self.level = float(np.median(log_density[finite])) if finite.any() else 0.0
        self._usual_pullback = self.level + float(np.median(log_det[usable]))
        origin, reach = np.zeros(len(axes)), np.full(len(axes), REACH)
        self.z = Plane(_base_axes(base, draws, axes), origin, reach)
        self.x = _window([draws, *self._other_draws()], axes)

    def describe(self, point: np.ndarray, *, stored: bool) -> dict[str, Any]:
        """Both planes, the flow on the base's plane through `point`, and the draws.

        A page that will have no kernel to ask is also given `stored` readings.
        """
        continuous = flows.is_continuous(self.probe.flow)
        return {
            "continuous": continuous,
            "z": self.z.describe([f"z[{index}]" for index in range(self.dim)]),
            "x": self.x.describe(self.probe.target.coordinate_names),
            "level": self.level,
            "mesh": self._pullback(point),
            "stored": self._stored(point) if stored else None,
            "paths": self._paths(point) if stored and continuous else None,
            "draws": self._overlay,
        }

    def backdrop(self, point: np.ndarray) -> dict[str, Any]:
        """The target's density on the plane through Φ(point)."""
        x = np.nan_to_num(self.probe.forward_rows(point[None])[0][0])

        def evaluate(units: np.ndarray) -> np.ndarray:
            return self.probe.density_rows(self.x.through(x, units))[:, None]

        # A slice is drawn again whenever the point moves.
        return self._sample(evaluate, budget=BACKDROP_NODES if self.dim <= 2 else PULLBACK_NODES)

    def locate(self, at: np.ndarray, start: np.ndarray) -> np.ndarray:
        """A point of the base whose image is at `at` in the x panel.

        Above two dimensions it is sought in the plane through `start`, and in that through the
        flow's nearest draw, which may be in another mode. It is the nearest that was found.
        """
        if self.dim <= 2:
            return self.probe.invert(at[np.argsort(self.x.axes)])
        base, images = self._starts
        gaps = np.linalg.norm((images - at) / self.x.half, axis=1)
        here, miss, height = self._newton(at, start)
        if miss < ARRIVED and height > self._usual_pullback - FAR_LIKELIER:
            return here
        there, other_miss, other_height = self._newton(at, base[gaps.argmin()])
        is_nearer = other_miss < miss - ARRIVED
        is_likelier = other_miss < miss + ARRIVED and other_height > height + FAR_LIKELIER
        return there if is_nearer or is_likelier else here

    def _newton(self, at: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, float, float]:
        """The best point of the plane through `start`, its image's miss, and the pullback there."""
        height = -np.inf
        best, least, step = start, np.inf, np.zeros(2)
        for _ in range(NEWTON_STEPS):
            z = best.copy()
            z[self.z.axes] -= step
            reading = self.probe.read(z, self.x.axes)
            gap = (reading.x[self.x.axes] - at) / self.x.half
            slope = reading.rows[:, self.z.axes] / self.x.half[:, None]
            if np.linalg.norm(gap) < least and np.isfinite(slope).all():
                best, least = z, float(np.linalg.norm(gap))
                height = float(reading.log_density + reading.log_det)
                step = np.linalg.lstsq(slope, gap)[0]
                step /= max(1.0, np.linalg.norm(step))
            else:
                step /= 2
            if least < ARRIVED:
                break
        return best, least, height

    def _readings(self, z: np.ndarray, forces: bool) -> np.ndarray:
        """A row of numbers for each point, in the order that readings.js reads them."""
        across, more = self.z.axes, []
        if forces:
            at = self.probe.read_rows(z, self.x.axes)
            x, log_density, log_det, score = at[:4]
            jacobian = pair(pair(at.rows[..., across]).swapaxes(1, 2)).swapaxes(1, 2)
            more = [pair(at.pulled[:, across]), pair(at.volume[:, across]), jacobian.reshape(-1, 4)]
        else:
            x, log_density, log_det, score = self.probe.forward_rows(z)
        first = log_density + log_det, self.x.units(x), log_det, pair(z[:, across])
        return np.column_stack(
            [*first, log_density - self.level, pair(score[:, self.x.axes]), *more]
        )

    def _pullback(self, point: np.ndarray) -> dict[str, Any]:
        def evaluate(units: np.ndarray) -> np.ndarray:
            return self._readings(self.z.through(point, units), False)

        def roughness(patches: np.ndarray, centres: np.ndarray) -> np.ndarray:
            # Interpolated x should be within 0.5% of the panel's width. A jump in the very
            # middle of a cell leaves x looking straight, but not the log-determinant.
            bend = mesh.bilinear_error(patches[..., 1:3].clip(-1.5, 1.5)) / 0.01
            jump = np.minimum(mesh.bilinear_error(patches[..., 3]), 4)
            radius = REACH * np.linalg.norm(centres[:, : len(self.z.axes)], axis=1)
            return np.fmax(bend, jump) * np.where(radius < 3.2, 1, 0.2)

        return self._sample(evaluate, budget=PULLBACK_NODES, roughness=roughness)

    def _stored(self, point: np.ndarray) -> dict[str, Any]:
        """Exact readings on an even grid over the z panel, and if it can be had over the x panel.

        The seams of the base are too thin for its own grid, and are most of the other one.
        """
        units = _grid(STORED_SIDE)[: STORED_SIDE if self.dim == 1 else None]
        grids = {"z": self.z.through(point, units)}
        if self.dim <= 2:
            with contextlib.suppress(Exception):  # a flow may have no way back
                grids["x"] = self.probe.invert_rows(self.x.through(point, units))
        with np.errstate(all="ignore"):
            tables = {space: self._readings(z, True).astype("<f4") for space, z in grids.items()}
        return {"side": STORED_SIDE} | {space: rows.tobytes() for space, rows in tables.items()}

    def _sample(self, evaluate: Callable[..., np.ndarray], **options: Any) -> dict[str, Any]:
        def in_parts(units: np.ndarray) -> np.ndarray:  # each point has every coordinate
            parts = np.array_split(units, 1 + len(units) * self.dim // 2**22)
            return np.concatenate([evaluate(part) for part in parts])

        with np.errstate(all="ignore"):  # non-finite values are the browser's to show
            return mesh.sample(in_parts, line=self.dim == 1, **options)

    def _paths(self, point: np.ndarray) -> dict[str, Any]:
        paths = self.x.units(self.probe.path_rows(self.z.through(point, _grid(PATH_NODES))))
        return {"side": PATH_NODES, "values": _pack(paths)}

    @functools.cached_property
    def _result_draws(self) -> np.ndarray:
        assert self.result is not None
        return np.concatenate(self.result.points_of(self.probe.target))

    @functools.cached_property
    def _overlay(self) -> dict[str, Any] | None:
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
        found = [] if self.result is None else [self._result_draws]
        if self.probe.target.sampler is not None:
            with jax.enable_x64(True):
                found.append(np.asarray(self.probe.target.sample(jax.random.key(0), 1024)))
        return found


def pair(values: np.ndarray) -> np.ndarray:
    """Vectors of one or two components, as two."""
    return values if values.shape[-1] == 2 else np.concatenate([values, np.zeros_like(values)], -1)


def _grid(side: int) -> np.ndarray:
    """Even points over [−1, 1]², row by row from the bottom."""
    line = np.linspace(-1, 1, side)
    return np.stack(np.meshgrid(line, line), axis=-1).reshape(-1, 2)


def _window(groups: list[np.ndarray], axes: list[int]) -> Plane:
    ends = np.concatenate([np.nanquantile(x[:, axes], [0.01, 0.99], axis=0) for x in groups])
    low, high = ends.min(0), ends.max(0)
    half = np.maximum(0.68 * (high - low), 1e-12 * (np.abs(low) + 1e-12))
    if half.max() < 1.7 * half.min():  # equal scales where they cost little, so a circle is round
        half = np.full_like(half, half.max())
    return Plane(axes, (low + high) / 2, half)


def _base_axes(z: np.ndarray, x: np.ndarray, axes: list[int]) -> list[int]:
    """The coordinates of z that move these of x. A flow that permutes makes them differ."""
    if z.shape[1] <= 2:
        return axes
    ranks = x[:, axes].argsort(0).argsort(0)
    first, second = (ranks - ranks.mean(0)).T @ z
    pivot = int(np.abs(first).argmax())
    areas = np.abs(first[pivot] * second - second[pivot] * first)
    same = abs(first[axes[0]] * second[axes[1]] - second[axes[0]] * first[axes[1]])
    return axes if same >= areas.max() / 2 else [pivot, int(areas.argmax())]


def _thin(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), most)).astype(int)]


def _pack(units: np.ndarray) -> bytes:
    return units.clip(-1e6, 1e6).astype("<f4").tobytes()
