"""The gradient viewer: its state, and its conversation with the browser."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import traitlets
from numpy.typing import ArrayLike

from flowlib.flows.base import Flow, check_flow
from flowlib.results.result import Result
from flowlib.runtime import checks
from flowlib.targets.base import Target, check_target
from flowlib.widgets import trajectory
from flowlib.widgets.host import Widget, exporting
from flowlib.widgets.probe import Probe
from flowlib.widgets.scene import Scene, pair

MAX_LEAPFROG_STEPS = 100
MAX_STEP_SIZE = 2.0

_KEEP: Any = object()


class GradientViewer(Widget):
    """Two linked panels, z and x = Φ(z), with the forces that HMC feels at a draggable point.

    In z it draws Jᵀ∇ₓ log p̃, ∇_z log |det J| and their sum, which is −z for a perfect flow.
    `result` lays a sampler's draws and divergences over both panels. Above two dimensions
    `coordinates` picks the slice, by name or index. `point` is the handle's z: set it to move
    the handle, and read it after a drag. A viewer that replaces one with the same name for
    `remember` on a page, as when a cell runs again, keeps the reader's point and settings.

        viewer = GradientViewer(target, flow)
        viewer.point = [0.5, -1.0]
    """

    _modules = (
        "dom",
        "mesh",
        "readings",
        "link",
        "backdrop",
        "arrows",
        "panel",
        "controls",
        "viewer",
    )
    _sheet = "viewer.css"

    point = traitlets.Any().tag(sync=True)
    coordinates = traitlets.Any().tag(sync=True)
    _remember = traitlets.Unicode().tag(sync=True)
    _drawn = traitlets.Dict().tag(sync=True)
    _backdrop = traitlets.Dict().tag(sync=True)

    def __init__(
        self,
        target: Target,
        flow: Flow,
        *,
        result: Result | None = None,
        coordinates: Sequence[int | str] | None = None,
        point: ArrayLike | None = None,
        remember: str = "",
    ) -> None:
        self._probe, self._result = _checked(target, flow, result), result
        self._scene: Scene | None = None
        self._sliced_at: np.ndarray | None = None
        axes = _axes(range(min(target.dim, 2)) if coordinates is None else coordinates, target)
        z = _point(_start(target.dim) if point is None else point, target.dim)
        drawn = self._draw(np.array(z), axes)
        super().__init__(point=z, coordinates=axes, _remember=remember, **drawn)
        self.observe(self._redraw, ["point", "coordinates"])
        self.on_msg(self._reply)

    @property
    def x(self) -> np.ndarray:
        """Φ(point), with every coordinate."""
        return self._probe.forward_rows(np.array([self.point]))[0][0]

    @property
    def forces(self) -> dict[str, np.ndarray]:
        """The arrows at `point`: the "score" in x, and the "pulled" and "volume" forces in z."""
        at = self._probe.read(np.array(self.point), self.coordinates)
        return {"score": at.score, "pulled": at.pulled, "volume": at.volume}

    def update(
        self, *, target: Target = _KEEP, flow: Flow = _KEEP, result: Result | None = _KEEP
    ) -> None:
        """Show another target, flow or result of the same dimension, keeping the point."""
        target = self._probe.target if target is _KEEP else check_target(target)
        flow = self._probe.flow if flow is _KEEP else flow
        result = self._result if result is _KEEP else result
        if target.dim != len(self.point):
            raise ValueError(
                f"target has dimension {target.dim} but this viewer shows {len(self.point)}. "
                "Make a new GradientViewer."
            )
        self._probe, self._result, self._scene = _checked(target, flow, result), result, None
        self._redraw()

    def set_state(self, sync_data: dict[str, Any]) -> None:
        """Take a valid point or pair of coordinates from the browser, and nothing else."""
        allowed = {name: sync_data[name] for name in ("point", "coordinates") if name in sync_data}
        try:
            _point(allowed.get("point", self.point), self._probe.target.dim)
            _axes(allowed.get("coordinates", self.coordinates), self._probe.target)
        except (TypeError, ValueError) as error:
            self.send_state(list(allowed))
            self.send({"id": None, "error": _describe(error)})
        else:
            super().set_state(allowed)

    @traitlets.validate("point")
    def _valid_point(self, proposal: Any) -> list[float]:
        return _point(proposal.value, self._probe.target.dim)

    @traitlets.validate("coordinates")
    def _valid_coordinates(self, proposal: Any) -> list[int]:
        return _axes(proposal.value, self._probe.target)

    def _redraw(self, change: Any = None) -> None:
        state = self._draw(np.array(self.point), self.coordinates)
        with self.hold_sync():
            for name, value in state.items():
                setattr(self, name, value)

    def _draw(self, point: np.ndarray, axes: list[int]) -> dict[str, Any]:
        """The traits that must change to show this point on these axes."""
        target, state = self._probe.target, {}
        about = {"name": target.name, "names": target.coordinate_names}
        try:
            if self._scene is None or self._scene.x.axes != axes:
                self._scene, self._sliced_at = Scene(self._probe, self._result, axes), None
                if not exporting():
                    # Compile now what the browser will ask for first. A notebook answers messages
                    # in its kernel's thread, where a compilation would hold up every control.
                    self._probe.read(point, axes)
            hidden = np.delete(point, self._scene.z.axes)
            if self._sliced_at is None or (hidden != self._sliced_at).any():
                state["_drawn"] = about | self._scene.describe(point, stored=exporting())
            if state or target.dim > 2:
                state["_backdrop"] = self._scene.backdrop(point)
            self._sliced_at = hidden
        except Exception as error:
            if exporting():  # nobody could repair it on the exported page
                raise
            self._scene = None
            return {"_drawn": about | {"error": _describe(error)}, "_backdrop": {}}
        return state

    def _reply(self, widget: Any, message: Any, buffers: Any) -> None:
        tag = message.get("id") if isinstance(message, dict) else None
        tag = tag[:64] if isinstance(tag, str) else None
        try:
            self.send({"id": tag, **_jsonable(self._answer(message))})
        except Exception as error:
            self.send({"id": tag, "error": _describe(error)})

    def _answer(self, message: Any) -> dict[str, Any]:
        if not isinstance(message, dict) or message.get("kind") not in ("z", "x", "hmc"):
            raise ValueError('A message must have the kind "z", "x" or "hmc".')
        at = np.asarray(checks.finite("at", message.get("at")), float)
        if at.shape != (2,):
            raise ValueError(f"at must be two numbers; got shape {at.shape}.")
        if (scene := self._scene) is None:
            raise RuntimeError("The viewer has nothing to show. Repair the target or the flow.")
        z = np.array(_point(message.get("near", self.point), len(self.point), "near"))
        at = at[: len(self.coordinates)]
        if message["kind"] == "x":
            return _read(scene, scene.locate(at, z))
        z[scene.z.axes] = at
        return _read(scene, z) if message["kind"] == "z" else _launch(scene, z, message)


def _read(scene: Scene, z: np.ndarray) -> dict[str, Any]:
    at, across = scene.probe.read(z, scene.x.axes), scene.z.axes
    return {
        "point": z,
        "z": pair(z[across]),
        "x": pair(at.x[scene.x.axes]),
        "logDensity": at.log_density,
        "logDet": at.log_det,
        "score": pair(at.score[scene.x.axes]),
        "pulled": pair(at.pulled[across]),
        "volume": pair(at.volume[across]),
        "jacobian": pair(pair(at.rows[:, across]).T).T,
        "path": None if at.path is None else pair((at.path - scene.x.centre) / scene.x.half),
    }


def _launch(scene: Scene, z: np.ndarray, message: dict[str, Any]) -> dict[str, Any]:
    step = checks.number("step", message.get("step"), below=MAX_STEP_SIZE)
    steps = checks.count("steps", message.get("steps"), most=MAX_LEAPFROG_STEPS)
    seed = checks.count("seed", message.get("seed"), least=0)
    momentum = np.random.default_rng(seed).standard_normal(len(z))
    neutra = trajectory.neutra(scene.probe, z, scene.x.axes, momentum, step, steps)
    plain = trajectory.plain(scene.probe, neutra.x[0], scene.spread, momentum, step, steps)
    return {
        name: {
            "z": scene.z.units(path.z),
            "x": scene.x.units(path.x),
            "energyError": path.energy_error,
            "diverged": path.diverged,
        }
        for name, path in (("neutra", neutra), ("plain", plain))
    }


def _checked(target: Target, flow: Flow, result: Result | None) -> Probe:
    check_flow(flow, check_target(target).dim).require(inverse=False)
    if result is not None:
        checks.instance("result", result, Result, "Pass what nuts, neutra or infer returned.")
        if (dim := result.unconstrained.shape[-1]) != target.dim:
            raise ValueError(
                f"result has dimension {dim} but the target has {target.dim}. "
                "Pass a result of this target."
            )
    return Probe(target, flow)


def _start(dim: int) -> np.ndarray:
    """A typical point. The origin is not one in many dimensions, and has no arrow of its own."""
    return np.concatenate([[0.9, 0.6], np.random.default_rng(0).standard_normal(dim)])[:dim]


def _point(value: Any, dim: int, name: str = "point") -> list[float]:
    z = np.asarray(checks.points(name, checks.finite(name, value), dim), float)
    if z.ndim != 1:
        raise ValueError(f"{name} must be one point of shape ({dim},); got {z.shape}.")
    return z.tolist()


def _axes(coordinates: Any, target: Target) -> list[int]:
    names, wanted = target.coordinate_names, min(target.dim, 2)
    if isinstance(coordinates, str) or not isinstance(coordinates, Sequence | np.ndarray):
        coordinates = [coordinates]
    for name in coordinates:
        if isinstance(name, str) and name not in names:
            listed = ", ".join(names[:12]) + (", …" if len(names) > 12 else "")
            raise ValueError(f"coordinates has {name!r}, which is not one of: {listed}.")
    axes = [
        names.index(name) if isinstance(name, str) else checks.count("coordinates", name, least=0)
        for name in coordinates
    ]
    if len(axes) != wanted or len(set(axes)) != wanted or max(axes) >= target.dim:
        raise ValueError(
            f"coordinates must be {wanted} different names, or indices below {target.dim}; "
            f"got {axes}."
        )
    return axes


def _jsonable(answer: dict[str, Any]) -> dict[str, Any]:
    """Arrays as lists. JSON has no NaN or inf, so they travel under their JavaScript names."""
    return json.loads(json.dumps(answer, default=np.ndarray.tolist), parse_constant=str)


def _describe(error: Exception) -> str:
    # JAX wraps an error from a callback in a traceback, whose last line is the cause.
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1 if 'Traceback' in str(error) else 0][:300]}"
