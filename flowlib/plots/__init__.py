"""Figures for notebooks: one palette, legible in light and dark themes and on a phone."""

from flowlib.plots.page import Html, legend, panel, row, show, style, table
from flowlib.plots.palette import COLOURS, INK, colour, shades

__all__ = [
    "COLOURS",
    "INK",
    "Html",
    "colour",
    "legend",
    "panel",
    "row",
    "shades",
    "show",
    "style",
    "table",
]
