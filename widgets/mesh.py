"""Sampling a function of a square where it varies, so that a browser can interpolate it.

The square [−1, 1]² is a lattice of `SIDE` steps, tiled by `CELLS`² quadtrees. The function is
evaluated on each cell's *stencil*: the 3×3 nodes at its corners, the middles of its sides and its
centre. Those nine values are a *patch*. Where a patch is far from what its corners predict, each
quarter of the cell gets a stencil of its own.

A cell is split exactly when all nine nodes of its stencil are present, so the nodes alone describe
the trees. `mesh.js` reads them.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

CELLS = 28
SIDE = CELLS * 2**7  # so that a cell can be halved seven times
ROUND = 400  # cells split at a time

_STENCIL = np.stack(np.meshgrid(range(3), range(3), indexing="ij"), axis=-1)
_BILINEAR = np.array([[1, 0, 0], [0.5, 0, 0.5], [0, 0, 1]])  # three points, from the outer two

Roughness: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""`roughness(patches, centres)` is over 1 for each cell that is not yet fine enough."""


def sample(
    evaluate: Callable[[np.ndarray], np.ndarray],
    *,
    budget: int,
    line: bool,
    roughness: Roughness | None = None,
) -> dict[str, object]:
    """Nodes and their values, as `mesh.js` takes them. The roughest cells are split first.

    Args:
        evaluate: From points shaped (n, 2) to rows that each begin with a log density. Cells are
            split until the picture of that density is smooth.
        budget: The most nodes to evaluate.
        line: Whether to cover only the bottom edge of the square, for a function of one variable.
        roughness: A further reason to split a cell.
    """
    # A cell is a row of three numbers on the lattice: its lower left corner, and its width.
    full_width = SIDE // CELLS
    num_rows = 1 if line else CELLS
    cells = full_width * np.array([(i, j, 1) for i in range(CELLS) for j in range(num_rows)])
    quarters = np.array([(0, 0), (1, 0)] if line else [(0, 0), (1, 0), (0, 1), (1, 1)])

    keys = np.zeros(0, int)  # of the nodes so far
    batches = []  # of their values, one for each round
    queue = np.zeros((0, 3), int)  # cells that wait to be split
    priorities = np.zeros(0)

    while len(cells):
        corners = cells[:, :2]
        widths = cells[:, 2]
        halves = widths // 2

        # Evaluate those nodes of the stencils that no neighbour or parent has had already.
        stencils = _keys(corners[:, None, None] + _STENCIL * halves[:, None, None, None])
        new_keys = np.setdiff1d(stencils, keys)
        keys = np.concatenate([keys, new_keys])
        batches.append(evaluate(_in_square(_nodes(new_keys))))
        values = np.concatenate(batches)
        order = np.argsort(keys)
        patches = values[order[np.searchsorted(keys, stencils, sorter=order)]]

        top = _brightest(batches[0][:, 0], values[:, 0])
        error = _shade_error(patches[..., 0] - top) * widths / full_width
        if line:
            error *= 30  # a curve shows a kink that a shade would hide
        if roughness is not None:
            error = np.fmax(error, roughness(patches, _in_square(corners + halves[:, None])))

        # The error is capped, or one discontinuity would take the budget before the next got any.
        priority = np.minimum(error, 4) * halves
        is_rough = (error > 1) & (halves > 1)
        for quarter in quarters:
            children = np.column_stack([corners + quarter * halves[:, None], halves])
            queue = np.concatenate([queue, children[is_rough]])
            priorities = np.concatenate([priorities, priority[is_rough]])

        # A cell's corners are known already, so it costs at most five more nodes.
        affordable = np.clip((budget - len(keys)) // 5, 0, ROUND)
        now, later = np.split(np.argsort(-priorities), [affordable])
        cells = queue[now]
        queue = queue[later]
        priorities = priorities[later]

    values[:, 0] -= top  # float32 would lose the digits of a large log density
    with np.errstate(over="ignore"):
        packed = values.astype("<f4").tobytes()
    nodes = _nodes(keys).astype("<u2").tobytes()
    return {"cells": CELLS, "side": SIDE, "top": top, "nodes": nodes, "values": packed}


def bilinear_error(patches: np.ndarray) -> np.ndarray:
    """How far patches shaped (n, 3, 3, ...) lie from what their four corners predict."""
    predicted = np.einsum("ia,jb,nab...->nij...", _BILINEAR, _BILINEAR, patches)
    return np.abs(patches - predicted).reshape(len(patches), -1).max(1)


def _keys(nodes: np.ndarray) -> np.ndarray:
    """Each node as one integer, so that NumPy can sort and search them."""
    return nodes @ [1, 2**16]


def _nodes(keys: np.ndarray) -> np.ndarray:
    return np.column_stack([keys % 2**16, keys // 2**16])


def _in_square(nodes: np.ndarray) -> np.ndarray:
    return 2 * nodes / SIDE - 1


def _brightest(on_even_grid: np.ndarray, everywhere: np.ndarray) -> float:
    """The log density that is drawn at full colour.

    It is a high quantile, so that a thin ridge does not leave the rest of a panel blank. But it is
    within 5 of the maximum, or a lone narrow peak would flood the panel with colour.
    """
    on_even_grid = on_even_grid[np.isfinite(on_even_grid)]
    if not len(on_even_grid):
        return 0.0
    peak = everywhere[np.isfinite(everywhere)].max()
    return float(max(np.quantile(on_even_grid, 0.995), peak - 5))


def _shade_error(patches: np.ndarray) -> np.ndarray:
    """How wrong a cell's shade, √density, could be, in steps that the eye can just tell apart.

    The error is taken in the logarithm, which reveals a narrow peak from the nodes around it.
    """
    patches = np.nan_to_num(patches, nan=-1e9, neginf=-1e9, posinf=0).clip(-1e9, 1e9)
    highest = patches.max((1, 2))
    error = bilinear_error(patches)
    upper = np.exp(0.5 * np.minimum(highest + error, 0))
    lower = np.exp(0.5 * np.minimum(highest - error, 0))
    return (upper - lower) / 0.04
