"""Sampling a function of a square where it varies, so that a browser can interpolate it.

The square [−1, 1]² is a lattice of `SIDE` steps, tiled by `CELLS`² quadtrees. A cell is split
exactly when all nine nodes of its 3×3 stencil are present, so the nodes alone describe the trees.
`mesh.js` reads them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

CELLS = 28
SIDE = CELLS * 2**7
ROUND = 400  # cells split at a time

_STENCIL = np.stack(np.meshgrid(range(3), range(3), indexing="ij"), axis=-1)
_BILINEAR = np.array([[1, 0, 0], [0.5, 0, 0.5], [0, 0, 1]])

Roughness = Callable[[np.ndarray, np.ndarray], np.ndarray]


def sample(
    evaluate: Callable[[np.ndarray], np.ndarray],
    *,
    budget: int,
    line: bool,
    roughness: Roughness | None = None,
) -> dict[str, Any]:
    """At most `budget` nodes and their values, with the roughest cells split first.

    `evaluate` takes points shaped (n, 2) and returns rows that begin with a log density. Cells
    are split until its picture is smooth, and until `roughness(patches, centres)` is below 1 for
    their 3×3 patches of rows. With `line`, only the bottom edge of the square is covered.
    """
    size = SIDE // CELLS
    cells = np.array([(i, j, 1) for i in range(CELLS) for j in range(1 if line else CELLS)]) * size
    quarters = np.array([(0, 0), (1, 0)] if line else [(0, 0), (1, 0), (0, 1), (1, 1)])
    keys, rows = np.zeros(0, int), []
    waiting, urgency = np.zeros((0, 3), int), np.zeros(0)
    while len(cells):
        halves = cells[:, 2] // 2
        stencils = (cells[:, None, None, :2] + _STENCIL * halves[:, None, None, None]) @ [1, 2**16]
        new = np.setdiff1d(stencils, keys)
        keys = np.concatenate([keys, new])
        rows.append(evaluate(2 * _nodes(new).astype(float) / SIDE - 1))
        values, order = np.concatenate(rows), np.argsort(keys)
        patches = values[order[np.searchsorted(keys, stencils, sorter=order)]]
        top = _brightest(rows[0][:, 0], values[:, 0])

        score = _blur(patches[..., 0] - top) * cells[:, 2] / size
        score *= 30 if line else 1  # a curve shows a kink that a shade would hide
        if roughness is not None:
            score = np.fmax(score, roughness(patches, 2 * (cells[:, :2].T + halves).T / SIDE - 1))
        rough = (score > 1) & (halves > 1)
        # Urgency is capped, or one tear would take the whole budget before the next got any.
        for quarter in quarters:
            corners = cells[rough, :2] + quarter * halves[rough, None]
            waiting = np.concatenate([waiting, np.column_stack([corners, halves[rough]])])
            urgency = np.concatenate([urgency, (np.minimum(score, 4) * halves)[rough]])
        now, later = np.split(np.argsort(-urgency), [np.clip((budget - len(keys)) // 5, 0, ROUND)])
        cells, waiting, urgency = waiting[now], waiting[later], urgency[later]

    values[:, 0] -= top  # float32 would lose the digits of a large log density
    with np.errstate(over="ignore"):
        packed = values.astype("<f4").tobytes()
    nodes = _nodes(keys).astype("<u2").tobytes()
    return {"cells": CELLS, "side": SIDE, "top": top, "nodes": nodes, "values": packed}


def bilinear_error(patches: np.ndarray) -> np.ndarray:
    """How far patches shaped (n, 3, 3, ...) lie from what their four corners predict."""
    predicted = np.einsum("ia,jb,nab...->nij...", _BILINEAR, _BILINEAR, patches)
    return np.abs(patches - predicted).reshape(len(patches), -1).max(1)


def _nodes(keys: np.ndarray) -> np.ndarray:
    return np.column_stack([keys % 2**16, keys // 2**16])


def _brightest(even: np.ndarray, every: np.ndarray) -> float:
    """The log density drawn at full colour, from the evenly spaced nodes and from all of them.

    A thin ridge may not leave the rest of a panel blank, nor a lone narrow peak flood it.
    """
    even, every = even[np.isfinite(even)], every[np.isfinite(every)]
    return float(max(np.quantile(even, 0.995), every.max() - 5)) if len(even) else 0.0


def _blur(patches: np.ndarray) -> np.ndarray:
    """How wrong a cell's shade, √density, could be, in steps that the eye can just tell apart.

    The error is taken in the logarithm, which reveals a narrow peak from the nodes around it.
    """
    patches = np.nan_to_num(patches, nan=-1e9, neginf=-1e9, posinf=0).clip(-1e9, 1e9)
    best, error = patches.max((1, 2)), bilinear_error(patches)
    high, low = (np.exp(0.5 * np.minimum(best + sign * error, 0)) for sign in (1, -1))
    return (high - low) / 0.04
