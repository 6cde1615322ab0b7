"""A running cell's progress: a line of text, the draws so far, and a button that stops it."""

import threading
from collections.abc import Callable

import numpy as np
import traitlets

from flowlib.widgets.host import Widget, weakly

TAIL = 0.005  # the share of the draws that a picture may leave out at each side
MARGIN = 0.2  # around the rest, as a share of their range


class Monitor(Widget):
    """What a cell shows while it runs.

    Args:
        pressed: A method to call when the reader presses the button. Its object is not kept alive.
    """

    _modules = ("dom", "monitor")
    _sheet = "monitor.css"
    _status = traitlets.Unicode().tag(sync=True)
    _pictures: traitlets.List[dict[str, object]] = traitlets.List().tag(sync=True)
    stopped = traitlets.Bool().tag(sync=True)
    """Whether the button offers to run the cell again, and not to stop it."""

    def __init__(self, pressed: Callable[[], None]) -> None:
        super().__init__()
        self._by_thread: dict[int, dict[str, object]] = {}
        self._drawing = threading.Lock()
        self.on_msg(weakly(pressed))

    def say(self, text: str) -> None:
        """Replace the line of text."""
        self._status = text

    def draw(self, step: int, draws: np.ndarray) -> None:
        """Show draws shaped (n, dim). Fits that run side by side each get a picture."""
        points = np.asarray(draws, float)[:, :2]
        points = points[np.isfinite(points).all(1)]
        if not len(points):
            return
        picture = {"step": int(step), "points": _packed(points)}

        # Each fit has a thread, and its picture goes when that thread has ended.
        with self._drawing:
            self._by_thread[threading.get_ident()] = picture
            alive = {thread.ident for thread in threading.enumerate()}
            for ended in self._by_thread.keys() - alive:
                del self._by_thread[ended]
            self._pictures = list(self._by_thread.values())

    def set_state(self, sync_data: dict[str, object]) -> None:
        """Ignore the browser, which has nothing to set."""


def _packed(points: np.ndarray) -> bytes:
    """Points in a frame that fits them, as one signed byte for each of two coordinates."""
    if points.shape[1] == 1:  # spread out, so that their density can be seen
        points = np.column_stack([points, np.linspace(0, 1, len(points))])

    low, high = np.quantile(points, [TAIL, 1 - TAIL], axis=0)
    half = np.maximum(high - low, 1e-300) * (0.5 + MARGIN)
    if half.max() < 2 * half.min():  # equal scales where they cost little
        half[:] = half.max()

    units = (points - (low + high) / 2) / half
    return (127 * units.clip(-1, 1)).astype("i1").tobytes()
