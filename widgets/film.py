"""Points in motion, played and scrubbed in the browser with no kernel."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import traitlets

from flowlib.widgets.host import Widget

FAR = 1e6  # windows from the centre, past which a point is as good as at infinity


class Layer(NamedTuple):
    """Points shaped (frame, point, coordinate), and how they are drawn.

    "dots" shows the present frame, "heap" every frame so far, and "trails" the last `length`
    frames as lines. "lines" joins each run of `length` points. Of "launched" points, only those
    that the reader has clicked on are shown, each with its whole path.
    """

    points: np.ndarray
    colour: str
    style: Literal["dots", "heap", "trails", "lines", "launched"] = "dots"
    length: int = 1
    panel: int = 0


class Shot(NamedTuple):
    """A part of a film. Its captions are shown in turn, over equal shares of its time."""

    title: str
    layers: Sequence[Layer]
    captions: Sequence[str]
    window: np.ndarray
    """The least and the greatest value in view, shaped (2, coordinate)."""
    seconds: float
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
        # Points travel in float32, in units of the last window, so that no digit of it is lost.
        low, high = shots[-1].window
        centre, half = (low + high) / 2, (high - low) / 2

        def units(points: np.ndarray) -> np.ndarray:
            return np.nan_to_num((points - centre) / half, nan=FAR).clip(-FAR, FAR)

        def packed(layer: Layer) -> dict[str, Any]:
            frames, count, _ = layer.points.shape
            points = units(layer.points).astype("<f4").tobytes()
            return layer._asdict() | {"points": points, "frames": frames, "count": count}

        reel = {
            "names": list(names),
            "centre": centre.tolist(),
            "half": half.tolist(),
            "panels": list(panels),
            "outline": [((line - centre[:2]) / half[:2]).tolist() for line in outline],
            "axes": axes,
            "atEnd": at_end,
            "shots": [
                shot._asdict()
                | {"layers": [*map(packed, shot.layers)], "window": units(shot.window).tolist()}
                for shot in shots
            ],
        }
        super().__init__(_reel=reel)

    def set_state(self, sync_data: dict[str, Any]) -> None:
        """The browser has nothing to say."""
