"""The gradient viewer: its state, and its conversation with the browser.

`scene` computes what is drawn behind the handle, which is sent as traits. While the reader drags,
the browser also sends messages, each with an "id" that its reply repeats, and with one of three
kinds:

- "z" asks for the forces at a place "at" in the z panel.
- "x" asks the same for a place in the x panel.
- "hmc" asks for two trajectories from a place in the z panel.

Any visitor to a served notebook can send these, so each is checked as a user's argument would be.
"""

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
from flowlib.widgets.scene import Scene, pair, two_by_two

MAX_LEAPFROG_STEPS = 100
MAX_STEP_SIZE = 2.0

_KEEP: Any = object()  # a default that differs from None, which takes a result away


class GradientViewer(Widget):
    """Two linked panels, z and x = Φ(z), with the forces that HMC feels at a draggable point.

    In z it draws Jᵀ∇ₓ log p̃, ∇_z log |det J| and their sum, which is −z for a perfect flow.

        viewer = GradientViewer(target, flow)
        viewer.point = [0.5, -1.0]

    Args:
        target: A density p̃ on x.
        flow: The map x = Φ(z), of the same dimension, with the Jacobian J.
        result: A sampler's result, whose draws and divergences are laid over both panels.
        coordinates: The two coordinates of x to show, by name or index. By default the first two.
        point: The handle's z. Set the attribute to move the handle, and read it after a drag.
        remember: A name. A viewer that replaces one of the same name on a page, as when a cell runs
            again, keeps the reader's point and settings.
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
        self._probe = _checked_probe(target, flow, result)
        self._result = result
        self._scene: Scene | None = None
        # The coordinates of z that were out of view when the z panel was last drawn.
        self._sliced_at: np.ndarray | None = None

        if coordinates is None:
            coordinates = range(min(target.dim, 2))
        if point is None:
            point = _typical_point(target.dim)
        axes = _axes(coordinates, target)
        z = _point(point, target.dim)

        drawn = self._draw(np.array(z), axes)
        super().__init__(point=z, coordinates=axes, _remember=remember, **drawn)
        self.observe(self._redraw, ["point", "coordinates"])
        self.on_msg(self._reply)

    @property
    def x(self) -> np.ndarray:
        """Φ(point), with every coordinate."""
        return self._probe.forward_rows(np.array([self.point])).x[0]

    @property
    def forces(self) -> dict[str, np.ndarray]:
        """The arrows at `point`: the "score" in x, and the "pulled" and "volume" forces in z."""
        reading = self._probe.read(np.array(self.point), self.coordinates)
        return {"score": reading.score, "pulled": reading.pulled, "volume": reading.volume}

    def update(
        self, *, target: Target = _KEEP, flow: Flow = _KEEP, result: Result | None = _KEEP
    ) -> None:
        """Show another target, flow or result of the same dimension, keeping the point.

        Args:
            target: The new target. Whatever is left out stays as it is.
            flow: The new flow.
            result: The new result, or None to show no draws.
        """
        target = self._probe.target if target is _KEEP else check_target(target)
        flow = self._probe.flow if flow is _KEEP else flow
        result = self._result if result is _KEEP else result
        if target.dim != len(self.point):
            raise ValueError(
                f"target has dimension {target.dim} but this viewer shows {len(self.point)}. "
                "Make a new GradientViewer."
            )

        self._probe = _checked_probe(target, flow, result)
        self._result = result
        self._scene = None
        self._redraw()

    def set_state(self, sync_data: dict[str, object]) -> None:
        """Take a valid point or pair of coordinates from the browser, and nothing else."""
        allowed = {name: sync_data[name] for name in ("point", "coordinates") if name in sync_data}
        try:
            _point(allowed.get("point", self.point), self._probe.target.dim)
            _axes(allowed.get("coordinates", self.coordinates), self._probe.target)
        except (TypeError, ValueError) as error:
            self.send_state(list(allowed))  # which puts the browser's copy back as it was
            self.send({"id": None, "error": _describe(error)})
        else:
            super().set_state(allowed)

    @traitlets.validate("point")
    def _valid_point(self, proposal: traitlets.Bunch) -> list[float]:
        return _point(proposal.value, self._probe.target.dim)

    @traitlets.validate("coordinates")
    def _valid_coordinates(self, proposal: traitlets.Bunch) -> list[int]:
        return _axes(proposal.value, self._probe.target)

    def _redraw(self, change: object = None) -> None:
        state = self._draw(np.array(self.point), self.coordinates)
        with self.hold_sync():
            for name, value in state.items():
                setattr(self, name, value)

    def _draw(self, point: np.ndarray, axes: list[int]) -> dict[str, object]:
        """The traits that must change to show this point on these axes, or to say why not."""
        target = self._probe.target
        about: dict[str, object] = {"name": target.name, "names": target.coordinate_names}
        state: dict[str, object] = {}
        try:
            scene = self._scene_on(axes, point)
            hidden = np.delete(point, scene.z.axes)
            is_new_slice = self._sliced_at is None or (hidden != self._sliced_at).any()
            if is_new_slice:
                state["_drawn"] = about | scene.describe(point, stored=exporting())
            # Any move in z can change the hidden coordinates of x, if there are some.
            if is_new_slice or target.dim > 2:
                state["_backdrop"] = scene.backdrop(point)
            self._sliced_at = hidden
        except Exception as error:
            if exporting():  # nobody could repair it on the exported page
                raise
            self._scene = None
            return {"_drawn": about | {"error": _describe(error)}, "_backdrop": {}}
        return state

    def _scene_on(self, axes: list[int], point: np.ndarray) -> Scene:
        """The present scene, or a new one if that is not on these axes."""
        if self._scene is None or self._scene.x.axes != axes:
            self._scene = Scene(self._probe, self._result, axes)
            self._sliced_at = None
            if not exporting():
                # Compile now what the browser will ask for first. A notebook answers messages in
                # its kernel's thread, where a compilation would hold up every control.
                self._probe.read(point, axes)
        return self._scene

    def _reply(self, widget: object, message: object, buffers: object) -> None:
        given_id = message.get("id") if isinstance(message, dict) else None
        message_id = given_id[:64] if isinstance(given_id, str) else None
        try:
            self.send({"id": message_id, **_jsonable(self._answer(message))})
        except Exception as error:
            self.send({"id": message_id, "error": _describe(error)})

    def _answer(self, message: object) -> dict[str, object]:
        if not isinstance(message, dict) or message.get("kind") not in ("z", "x", "hmc"):
            raise ValueError('A message must have the kind "z", "x" or "hmc".')
        at = np.asarray(checks.finite("at", message.get("at")), float)
        if at.shape != (2,):
            raise ValueError(f"at must be two numbers; got shape {at.shape}.")
        scene = self._scene
        if scene is None:
            raise RuntimeError("The viewer has nothing to show. Repair the target or the flow.")

        # The coordinates that are out of view come from the point that the browser last had.
        z = np.array(_point(message.get("near", self.point), len(self.point), "near"))
        at = at[: len(self.coordinates)]
        if message["kind"] == "x":
            z = scene.locate(at, z)
        else:
            z[scene.z.axes] = at
        return _launch(scene, z, message) if message["kind"] == "hmc" else _read(scene, z)


def _read(scene: Scene, z: np.ndarray) -> dict[str, object]:
    """The reply to a drag: the forces at z, in the coordinates that the panels show."""
    x_axes = scene.x.axes
    z_axes = scene.z.axes
    reading = scene.probe.read(z, x_axes)
    path = None if reading.path is None else pair((reading.path - scene.x.centre) / scene.x.half)
    return {
        "point": z,
        "z": pair(z[z_axes]),
        "x": pair(reading.x[x_axes]),
        "logDensity": reading.log_density,
        "logDet": reading.log_det,
        "score": pair(reading.score[x_axes]),
        "pulled": pair(reading.pulled[z_axes]),
        "volume": pair(reading.volume[z_axes]),
        "jacobian": two_by_two(reading.jacobian[:, z_axes]),
        "path": path,
    }


def _launch(scene: Scene, z: np.ndarray, message: dict[str, object]) -> dict[str, object]:
    """The reply to "hmc": a trajectory in each space, from the same point and momentum."""
    step = checks.number("step", message.get("step"), below=MAX_STEP_SIZE)
    steps = checks.count("steps", message.get("steps"), most=MAX_LEAPFROG_STEPS)
    seed = checks.count("seed", message.get("seed"), least=0)

    momentum = np.random.default_rng(seed).standard_normal(len(z))
    neutra = trajectory.neutra(scene.probe, z, scene.x.axes, momentum, step, steps)
    plain = trajectory.plain(scene.probe, neutra.x[0], scene.spread, momentum, step, steps)

    def described(path: trajectory.Trajectory) -> dict[str, object]:
        return {
            "z": scene.z.units(path.z),
            "x": scene.x.units(path.x),
            "energyError": path.energy_error,
            "diverged": path.diverged,
        }

    return {"neutra": described(neutra), "plain": described(plain)}


def _checked_probe(target: Target, flow: Flow, result: Result | None) -> Probe:
    check_flow(flow, check_target(target).dim).require(inverse=False)
    if result is not None:
        checks.instance("result", result, Result, "Pass what nuts, neutra or infer returned.")
        dim = result.unconstrained.shape[-1]
        if dim != target.dim:
            raise ValueError(
                f"result has dimension {dim} but the target has {target.dim}. "
                "Pass a result of this target."
            )
    return Probe(target, flow)


def _typical_point(dim: int) -> np.ndarray:
    """Where the handle starts. The origin has no arrow, and is atypical in many dimensions."""
    in_view = [0.9, 0.6]
    others = np.random.default_rng(0).standard_normal(dim)
    return np.concatenate([in_view, others])[:dim]


def _point(value: object, dim: int, name: str = "point") -> list[float]:
    z = np.asarray(checks.points(name, checks.finite(name, value), dim), float)
    if z.ndim != 1:
        raise ValueError(f"{name} must be one point of shape ({dim},); got {z.shape}.")
    return z.tolist()


def _axes(coordinates: object, target: Target) -> list[int]:
    """The indices of the coordinates to show, from their names or indices."""
    names = target.coordinate_names
    if isinstance(coordinates, Sequence | np.ndarray) and not isinstance(coordinates, str):
        given = list(coordinates)
    else:
        given = [coordinates]

    for name in given:
        if isinstance(name, str) and name not in names:
            listed = ", ".join(names[:12]) + (", …" if len(names) > 12 else "")
            raise ValueError(f"coordinates has {name!r}, which is not one of: {listed}.")
    axes = [
        names.index(name) if isinstance(name, str) else checks.count("coordinates", name, least=0)
        for name in given
    ]

    wanted = min(target.dim, 2)
    if len(axes) != wanted or len(set(axes)) != wanted or max(axes) >= target.dim:
        raise ValueError(
            f"coordinates must be {wanted} different names, or indices below {target.dim}; "
            f"got {axes}."
        )
    return axes


def _jsonable(answer: dict[str, object]) -> dict[str, object]:
    """Arrays as lists. JSON has no NaN or inf, so they travel under their JavaScript names."""
    return json.loads(json.dumps(answer, default=np.ndarray.tolist), parse_constant=str)


def _describe(error: Exception) -> str:
    """One line on an error, for the browser to show."""
    lines = str(error).strip().splitlines() or [""]
    # JAX wraps an error from a callback in a traceback, whose last line is the cause.
    cause = lines[-1] if "Traceback" in str(error) else lines[0]
    return f"{type(error).__name__}: {cause[:300]}"
