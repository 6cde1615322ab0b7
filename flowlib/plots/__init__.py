"""Figures for notebooks: one palette, legible in light and dark themes and on a phone."""

from flowlib.plots.lines import curves, losses, training
from flowlib.plots.page import (
    NOTEBOOK_STYLE,
    Html,
    legend,
    panel,
    row,
    show,
    source,
    strip,
    style,
    table,
    text,
    verdict,
)
from flowlib.plots.palette import COLOURS, INK, colour, shades
from flowlib.plots.plane import cells, density, draws, paths, thumbnail, velocities, warps

__all__ = [
    "COLOURS",
    "INK",
    "NOTEBOOK_STYLE",
    "Html",
    "cells",
    "colour",
    "curves",
    "density",
    "draws",
    "legend",
    "losses",
    "panel",
    "paths",
    "row",
    "shades",
    "show",
    "source",
    "strip",
    "style",
    "table",
    "text",
    "thumbnail",
    "training",
    "velocities",
    "verdict",
    "warps",
]
