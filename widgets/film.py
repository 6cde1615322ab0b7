"""Points in motion, played and scrubbed in the browser with no kernel."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import traitlets

from flowlib.widgets.host import Widget

FAR = 1e6  # in half-widths of the window: a point this far out is as good as at infinity


class Layer(NamedTuple):
    """Some points, and how they are drawn."""

    points: np.ndarray
    """Shaped (frame, point, coordinate)."""
    colour: str
    """As CSS writes one."""
    style: Literal["dots", "heap", "trails", "lines", "launched"] = "dots"
    """
    - "dots" shows the present frame.
    - "heap" shows every frame so far.
    - "trails" joins each point's last `length` frames by a line.
    - "lines" joins each run of `length` points of the present frame.
    - "launched" shows only the points that the reader has clicked on, each with its whole path.
    """
    length: int = 1
    """Of a trail or a line."""
    panel: int = 0
    """The index of the panel that they are drawn in."""


class Shot(NamedTuple):
    """A part of a film."""

    title: str
    """Its name among the film's shots."""
    layers: Sequence[Layer]
    """What it shows, from the back to the front."""
    captions: Sequence[str]
    """Shown in turn, over equal shares of its time."""
    window: np.ndarray
    """The least and the greatest value in view, shaped (2, coordinate)."""
    seconds: float
    """How long it plays."""
    glide: bool = True
    """Whether a point is the same one from frame to frame, and so can move smoothly."""


class Film(Widget):
    """Shots in turn, on any two of the coordinates `names`, in one or more titled panels.

    Args:
        shots: The parts of the film.
        names: The name of each coordinate.
        panels: The title of each panel.
        axes: The two coordinates that each panel shows. By default the reader chooses them.
        outline: Closed lines, each shaped (point, 2), that are shaded behind the first two
            coordinates.
        at_end: Whether the film opens on its last frame. Otherwise it plays when it is first seen.
    """

    _modules = ("dom", "screen", "film")
    _sheet = "film.css"
    _reel = traitlets.Dict().tag(sync=True)

    def __init__(
        self,
        shots: Sequence[Shot],
        names: Sequence[str],
        *,
        panels: Sequence[str] = ("",),
        axes: Sequence[tuple[int, int]] | None = None,
        outline: Sequence[np.ndarray] = (),
        at_end: bool = False,
    ) -> None:
        # Points travel in float32. They are measured from the last shot's window, or those of a
        # narrow posterior far from the origin would lose their digits.
        low, high = shots[-1].window
        centre = (low + high) / 2
        half = (high - low) / 2

        def units(points: np.ndarray) -> np.ndarray:
            return np.nan_to_num((points - centre) / half, nan=FAR).clip(-FAR, FAR)

        def packed_layer(layer: Layer) -> dict[str, object]:
            frames, count, _ = layer.points.shape
            points = units(layer.points).astype("<f4").tobytes()
            return layer._asdict() | {"points": points, "frames": frames, "count": count}

        def packed_shot(shot: Shot) -> dict[str, object]:
            layers = [packed_layer(layer) for layer in shot.layers]
            return shot._asdict() | {"layers": layers, "window": units(shot.window).tolist()}

        reel = {
            "names": list(names),
            "centre": centre.tolist(),
            "half": half.tolist(),
            "panels": list(panels),
            "outline": [((line - centre[:2]) / half[:2]).tolist() for line in outline],
            "axes": axes,
            "atEnd": at_end,
            "shots": [packed_shot(shot) for shot in shots],
        }
        super().__init__(_reel=reel)

    def set_state(self, sync_data: dict[str, object]) -> None:
        """Ignore the browser, which has nothing to set."""
