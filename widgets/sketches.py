"""A pad on which a reader draws a distribution, and some drawings to start from."""

from collections.abc import Callable

import numpy as np
import traitlets

from flowlib.widgets.host import Widget

SIDE = 128  # pixels across the ink that Python is given
PEN = 0.045  # the radius of a preset's line, where the pad runs from −1 to 1

# Limits on a picture file.
MAX_MEGABYTES = 25
MAX_MEGAPIXELS = 60


class Sketch(Widget):
    """A square pad to draw on, which can also open a PNG or JPEG file.

    A file is read by the browser, and never reaches Python. Ink is whatever differs from the
    picture's background; in a picture with a clear background, it is whatever is not clear.

    Args:
        ink: What the pad starts with, shaped (128, 128), from 0 to 1. By default it is blank.
    """

    _modules = ("dom", "ink", "sketch")
    _sheet = "sketch.css"
    _limits = traitlets.List([MAX_MEGABYTES, MAX_MEGAPIXELS]).tag(sync=True)
    _ink = traitlets.Bytes().tag(sync=True)

    def __init__(self, ink: np.ndarray | None = None) -> None:
        levels = np.zeros((SIDE, SIDE)) if ink is None else np.asarray(ink, float)
        if levels.shape != (SIDE, SIDE) or not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"ink must have shape ({SIDE}, {SIDE}), and values from 0 to 1.")
        super().__init__(_ink=np.round(255 * levels).astype(np.uint8).tobytes())

    @property
    def ink(self) -> np.ndarray:
        """How much ink each pixel holds, from 0 to 1. The first row is the top one."""
        return np.frombuffer(self._ink, np.uint8).reshape(SIDE, SIDE) / 255

    def set_state(self, sync_data: dict[str, object]) -> None:
        """Take a whole picture from the browser, and nothing else."""
        sent = sync_data.get("_ink")
        if isinstance(sent, bytes | memoryview) and len(bytes(sent)) == SIDE**2:
            super().set_state({"_ink": bytes(sent)})


def _arc(centre: complex, radius: float, start: float = 0, end: float = 1) -> np.ndarray:
    """Points on a circle, as complex numbers. Its ends are given in revolutions."""
    return centre + radius * np.exp(2j * np.pi * np.linspace(start, end, 200))


def _line(start: complex, end: complex) -> np.ndarray:
    return np.linspace(start, end, 100)


def _face() -> list[np.ndarray]:
    eyes = [_arc(side + 0.25j, 0.05) for side in (-0.28, 0.28)]
    return [_arc(0, 0.8), _arc(0, 0.48, 0.58, 0.92), *eyes]


def _spiral() -> list[np.ndarray]:
    revolutions = np.sqrt(np.linspace(0.02, 5, 800))  # the root spaces the points evenly
    return [0.38 * revolutions * np.exp(2j * np.pi * revolutions)]


def _moons() -> list[np.ndarray]:
    return [_arc(-0.27 - 0.15j, 0.54, 0, 0.5), _arc(0.27 + 0.15j, 0.54, 0.5, 1)]


def _phi() -> list[np.ndarray]:
    serifs = [_line(-0.25 + height, 0.25 + height) for height in (-0.8j, 0.8j)]
    return [_arc(0, 0.5), _line(-0.8j, 0.8j), *serifs]


def _dots() -> list[np.ndarray]:
    return [_arc(centre, 0.04) for centre in 0.7 * np.exp(2j * np.pi * np.arange(8) / 8)]


# Each gives a drawing's strokes. A stroke is an array of closely spaced points, as complex numbers.
PRESETS: dict[str, Callable[[], list[np.ndarray]]] = {
    "face": _face,
    "spiral": _spiral,
    "two moons": _moons,
    "Φ": _phi,
    "eight dots": _dots,
}


def preset(name: str) -> np.ndarray:
    """The ink of a ready-made drawing, as `Sketch` takes it.

    Args:
        name: One of `PRESETS`.
    """
    if name not in PRESETS:
        raise ValueError(f"name must be one of {list(PRESETS)}; got {name!r}.")

    across = (np.arange(SIDE) + 0.5) * 2 / SIDE - 1
    pixels = (across - 1j * across[:, None]).astype(np.complex64)
    strokes = [stroke.astype(np.complex64) for stroke in PRESETS[name]()]
    to_each_stroke = [np.abs(pixels[..., None] - stroke).min(-1) for stroke in strokes]
    distance = np.min(to_each_stroke, axis=0)
    return ((PEN - distance) * SIDE / 2 + 0.5).clip(0, 1)  # an edge is one pixel wide
