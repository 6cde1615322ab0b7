"""Whether a flow is one to one and reaches all of a target.

A poor flow only makes a sampler slow. But one that is not a bijection onto the target's support
makes it wrong, and no diagnostic of the draws would show that.
"""

from collections.abc import Iterator

import numpy as np

from flowlib.flows import Bounds, Chain, Flow
from flowlib.flows.parts import parts_of
from flowlib.results.problems import Problem
from flowlib.runtime.arrays import AnyArray
from flowlib.targets.base import Target

PROBES = 1024  # draws of a flow at which samplers check that it has a density
BOUND_PROBES = 128  # draws that are moved past each bound, to look for mass there
OVERSTEP = 1e-3  # how far past a bound they are moved, as a share of that bound's margin
NEGLIGIBLE = 12  # nats below the density at a typical draw, where mass past a bound does not matter


def check_bijective(log_dets: AnyArray) -> None:
    """Raise an error if a flow folds space over, so that two points have the same image.

    A continuous flow can, if its solver's steps are too long. It then returns NaN.

    Args:
        log_dets: The flow's log-determinants, or its log densities, at some of its draws.
    """
    share = np.isnan(log_dets).mean()
    if share > 0:
        raise ValueError(
            f"flow has no density at {share:.2%} of its draws, so it is not a bijection. If it is "
            "a continuous flow, its steps fold space: give it more times, or fit it again."
        )


def mass_beyond_bounds(target: Target, flow: Flow) -> list[Problem]:
    """A problem if the target still has mass just outside any `Bounds` layer of the flow."""
    if not parts_of(flow, Bounds):
        return []

    z = np.random.default_rng(0).standard_normal((BOUND_PROBES, flow.dim))
    typical_log_density = np.median(target.log_density(flow.forward(z)))

    for axis, x in _unreachable_points(flow, z):
        if np.any(target.log_density(x) > typical_log_density - NEGLIGIBLE):
            message = (
                f"The target has mass beyond the flow's Bounds on coordinate {axis}, which no "
                "draw can reach. Widen the bounds, or make the log density −inf outside them."
            )
            return [Problem("cut_off", message)]
    return []


def _unreachable_points(flow: Flow, z: np.ndarray) -> Iterator[tuple[int, AnyArray]]:
    """For each finite bound in the flow, its coordinate and some points of the target beyond it.

    The draws z are taken as far as the `Bounds` layer, moved past the bound, and then taken through
    the remaining layers.
    """
    layers = _layers(flow)
    points = z
    for index, layer in enumerate(layers):
        points = np.asarray(layer.forward(points))
        if not isinstance(layer, Bounds):
            continue
        for axis, outside in _just_outside(layer, points):
            for later_layer in layers[index + 1 :]:
                outside = later_layer.forward(outside)
            yield axis, outside


def _layers(flow: Flow) -> list[Flow]:
    """A flow's layers in order, with any nested chains flattened."""
    if not isinstance(flow, Chain):
        return [flow]
    layers = []
    for layer in flow.layers:
        layers += _layers(layer)
    return layers


def _just_outside(bounds: Bounds, points: np.ndarray) -> Iterator[tuple[int, AnyArray]]:
    """For each finite bound, its coordinate and the points with that coordinate moved past it."""
    for edges, direction in ((bounds.low, -1), (bounds.high, 1)):
        for axis in np.flatnonzero(np.isfinite(edges)):
            moved = points.copy()
            moved[:, axis] = edges[axis] + direction * OVERSTEP * bounds.margin[axis]
            yield int(axis), moved
