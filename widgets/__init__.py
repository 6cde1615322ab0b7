"""Widgets for marimo and Jupyter."""

from typing import TYPE_CHECKING

from flowlib.runtime import lazy

if TYPE_CHECKING:
    from flowlib.widgets.host import exporting
    from flowlib.widgets.sketches import Sketch
    from flowlib.widgets.viewer import GradientViewer

__all__ = ["GradientViewer", "Sketch", "exporting"]

_HOMES = {"host": ["exporting"], "sketches": ["Sketch"], "viewer": ["GradientViewer"]}
__getattr__ = lazy.loader(__name__, _HOMES)
