"""Telling whether a target is the one that a result or a checkpoint was made for.

A file holds no code, so it cannot hold the target. It holds a *signature* in its place: the log
density at a few points. That survives a new version of JAX, or a tidying of the model's source,
as a checksum of the code would not.
"""

from typing import TypedDict

import jax
import numpy as np

from flowlib.storage import format as files
from flowlib.targets.base import Target
from flowlib.targets.posterior import Coordinates

PROBES = 8  # draws at which the density is recorded
# The limit on any loop inside the density. It is fixed, so that the values do not depend on the
# limit that a sampler happened to choose.
PROBING_ITERATIONS = 2**16

# Relative tolerances. Another machine or version of JAX rounds differently, by far less than these.
FLOAT64_TOLERANCE = 1e-10
FLOAT32_TOLERANCE = 1e-5


class Signature(TypedDict):
    """How a result knows its target again, in any process and under any later version."""

    sites: str | None
    """A digest of the sites and the observed data, if that is known."""
    coordinates: Coordinates | None
    """The coordinates that the draws are in. None leaves a target in those that it has."""
    points: np.ndarray
    """Some points in those coordinates, shaped (n, dim)."""
    densities: np.ndarray
    """The log density at those points."""


def of(target: Target, draws: np.ndarray) -> Signature:
    """The signature of a target with these draws, shaped (chain, draw, dim)."""
    pooled = np.concatenate(draws)
    typical = pooled[np.linspace(0, len(pooled) - 1, PROBES).astype(int)]
    # Two targets may differ only in their tails. These are three times as far from the mean.
    distant = 3 * typical - 2 * typical.mean(0)
    points = np.concatenate([typical, distant])

    return Signature(
        sites=_digest_of_sites(target),
        coordinates={} if target.posterior is None else target.posterior.coordinates(),
        points=points,
        densities=log_densities(target, points),
    )


def matching(target: Target, signature: Signature) -> Target:
    """The target in the coordinates of the signature's result, if it is that result's target."""
    if signature["sites"] not in (None, _digest_of_sites(target)):
        raise _refusal("its sites or its observed data differ")
    if signature["points"].shape[1] != target.dim:
        raise _refusal("its dimension differs")

    if signature["coordinates"] is not None:
        target = target.in_coordinates(signature["coordinates"])
    densities = log_densities(target, signature["points"])
    tolerance = tolerance_of(target)
    if not np.allclose(
        densities, signature["densities"], rtol=tolerance, atol=100 * tolerance, equal_nan=True
    ):
        raise _refusal("its density differs at the saved draws")
    return target


def log_densities(target: Target, x: np.ndarray) -> np.ndarray:
    """The log density at each row, whatever the caller's precision or the target's loop limit."""
    with jax.enable_x64(True):
        return np.asarray(target.with_max_iterations(PROBING_ITERATIONS).log_density(x))


def tolerance_of(target: Target) -> float:
    """The relative difference in its log density that can be put down to rounding."""
    return FLOAT32_TOLERANCE if target.density.is_float32 else FLOAT64_TOLERANCE


def _digest_of_sites(target: Target) -> str:
    """A digest of a target's dimension, and of a model's sites and observed data."""
    return files.digest(target.dim) if target.posterior is None else target.posterior.digest()


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"target is not the one that this result was drawn from: {reason}. Pass the same model "
        "with the same data; or, to sample this one, pass the result to infer as init."
    )
