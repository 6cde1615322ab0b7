"""Telling whether a target is the one that a result or a checkpoint was made for."""

from typing import TypedDict

import jax
import numpy as np

from flowlib.storage import format as files
from flowlib.targets.base import Target
from flowlib.targets.posterior import Coordinates

PROBES = 8
# Another machine or version of JAX rounds differently, by far less than these.
TOLERANCE, NARROW_TOLERANCE = 1e-10, 1e-5
PROBING_ITERATIONS = 2**16


class Signature(TypedDict):
    """How a result knows its target again, in any process and under any later version."""

    sites: str | None
    """A digest of the sites and the observed data, if that is known."""
    coordinates: Coordinates | None
    """The coordinates that the draws are in. None leaves a target in those that it has."""
    points: np.ndarray
    densities: np.ndarray
    """The log density at those points."""


def of(target: Target, draws: np.ndarray) -> Signature:
    """The signature of a target with these draws, shaped (chain, draw, dim).

    Its points are some of the draws, and as many again three times as far from their mean.
    """
    rows = np.concatenate(draws)
    chosen = rows[np.linspace(0, len(rows) - 1, PROBES).astype(int)]
    points = np.concatenate([chosen, 3 * chosen - 2 * chosen.mean(0)])
    return Signature(
        sites=_of_sites(target),
        coordinates={} if target.posterior is None else target.posterior.coordinates(),
        points=points,
        densities=log_densities(target, points),
    )


def matching(target: Target, signature: Signature) -> Target:
    """The target in the coordinates of the signature's result, if it is that result's target."""
    if signature["sites"] not in (None, _of_sites(target)):
        raise _refusal("its sites or its observed data differ")
    if signature["points"].shape[1] != target.dim:
        raise _refusal("its dimension differs")
    if signature["coordinates"] is not None:
        target = target.in_coordinates(signature["coordinates"])
    found, tolerance = log_densities(target, signature["points"]), tolerance_of(target)
    if not np.allclose(found, signature["densities"], tolerance, 100 * tolerance, equal_nan=True):
        raise _refusal("its density differs at the saved draws")
    return target


def _of_sites(target: Target) -> str:
    """A digest of a target's dimension, and of a model's sites and observed data."""
    return files.digest(target.dim) if target.posterior is None else target.posterior.digest()


def log_densities(target: Target, x: np.ndarray) -> np.ndarray:
    with jax.enable_x64(True):
        return np.asarray(target.with_max_iterations(PROBING_ITERATIONS).log_density(x))


def tolerance_of(target: Target) -> float:
    return NARROW_TOLERANCE if target.density.is_float32 else TOLERANCE


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"target is not the one that this result was drawn from: {reason}. Pass the same model "
        "with the same data; or, to sample this one, pass the result to infer as init."
    )
