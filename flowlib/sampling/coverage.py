"""Whether a flow is one to one and reaches all of a target, as exact sampling through it needs."""

from typing import Any

import numpy as np

from flowlib.flows import Bounds, Chain, Flow
from flowlib.flows.parts import parts_of
from flowlib.results.problems import Problem
from flowlib.targets.base import Target

PROBES = 1024
NEGLIGIBLE = 12  # nats below the flow's typical draw, where the density at a bound does not matter


def refuse_folds(log_dets: Any) -> None:
    """A continuous flow's log-determinant is NaN wherever one of its steps folds space over."""
    if (share := np.isnan(log_dets).mean()) > 0:
        raise ValueError(
            f"flow has no density at {share:.2%} of its draws, so it is not a bijection. If it is "
            "a continuous flow, its steps fold space: give it more times, or fit it again."
        )


def cut_off(target: Target, flow: Flow) -> list[Problem]:
    """Whether the target still has mass just outside any `Bounds` of the flow."""
    if not parts_of(flow, Bounds):
        return []
    layers = _layers(flow)
    points = np.random.default_rng(0).standard_normal((PROBES // 8, flow.dim))
    typical = np.median(target.log_density(flow.forward(points)))
    for index, layer in enumerate(layers):
        points = np.asarray(layer.forward(points))
        if not isinstance(layer, Bounds):
            continue
        for axis, outside in _just_outside(layer, points):
            for later in layers[index + 1 :]:
                outside = later.forward(outside)
            if np.any(target.log_density(outside) > typical - NEGLIGIBLE):
                message = (
                    f"The target has mass beyond the flow's Bounds on coordinate {axis}, which no "
                    "draw can reach. Widen the bounds, or make the log density −inf outside them."
                )
                return [Problem("cut_off", message)]
    return []


def _layers(flow: Any) -> list[Flow]:
    if not isinstance(flow, Chain):
        return [flow]
    return [layer for inner in flow.layers for layer in _layers(inner)]


def _just_outside(box: Bounds, points: np.ndarray) -> Any:
    """For each finite bound, its axis and the points with that coordinate moved past it."""
    for edges, side in ((box.low, -1), (box.high, 1)):
        for axis in np.flatnonzero(np.isfinite(edges)):
            moved = points.copy()
            moved[:, axis] = edges[axis] + side * 1e-3 * box.margin[axis]
            yield int(axis), moved
