"""Widgets for marimo and Jupyter."""

from flowlib.widgets.host import exporting
from flowlib.widgets.viewer import GradientViewer

__all__ = ["GradientViewer", "exporting"]
