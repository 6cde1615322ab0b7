"""Telling whether a target is the one that a result or a checkpoint was made for."""

from typing import TypedDict

import jax
import numpy as np

from flowlib.models import charts
from flowlib.models.program import Program, in_use, numbers_of
from flowlib.storage import format as files
from flowlib.targets.base import Target

PROBES = 8
# Another machine or version of JAX rounds differently, by far less than these.
TOLERANCE, NARROW_TOLERANCE = 1e-10, 1e-5
PROBING_TURNS = 2**16


class Signature(TypedDict):
    """How a result knows its target again, in any process and under any later version."""

    sites: str | None
    """A digest of the sites and the observed data, if that is known."""
    coordinates: charts.PlainCharts | None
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
        coordinates=charts.to_plain({} if target.posterior is None else target.posterior.charts),
        points=points,
        densities=_densities(target, points),
    )


def matching(target: Target, signature: Signature) -> Target:
    """The target in the coordinates of the signature's result, if it is that result's target."""
    if signature["sites"] not in (None, _of_sites(target)):
        raise _refusal("its sites or its observed data differ")
    if signature["points"].shape[1] != target.dim:
        raise _refusal("its dimension differs")
    if signature["coordinates"] is not None:
        target = target.in_charts(charts.from_plain(signature["coordinates"]))
    found, tolerance = _densities(target, signature["points"]), _tolerance(target)
    if not np.allclose(found, signature["densities"], tolerance, 100 * tolerance, equal_nan=True):
        raise _refusal("its density differs at the saved draws")
    return target


def of_question(target: Target) -> str:
    """A digest of all that decides a target's density, for the checkpoint of a run on it.

    Unlike a signature it needs no draws. The density at arbitrary points would not do alone: where
    the likelihood is −10¹², a change to the prior is lost in rounding. So the digest also has the
    traced equations and their data, which are the same only under the same version of JAX.
    """
    posterior = target.posterior
    with jax.enable_x64(True):
        if posterior is not None:
            traced = [posterior.model.reference, posterior.charts]
        elif target.density.programs is not None:
            traced = [in_use(target.density.programs), target.density.args]
        else:
            traced = [target.density]
    leaves = jax.tree.leaves(traced, is_leaf=lambda node: isinstance(node, Program))
    parts = [
        leaf.fingerprint() if isinstance(leaf, Program) else numbers_of(leaf) for leaf in leaves
    ]

    # The equations do not show what a callback computes, but the density does.
    points = np.random.default_rng(0).uniform(-2, 2, (PROBES, target.dim))
    digits = round(-np.log10(_tolerance(target))) - 1
    rounded = [f"{value:.{digits}e}" for value in _densities(target, points)]
    return files.digest((parts, rounded))


def _of_sites(target: Target) -> str:
    """A digest of a target's dimension, and of a model's sites and observed data."""
    if target.posterior is None:
        return files.digest(target.dim)
    sites = [(site.name, site.role, site.shape) for site in target.posterior.layout.sites]
    # In float32, so that it does not matter in which precision the same data were read.
    data = [np.asarray(own, np.float32) for own in target.posterior.model.observations().values()]
    return files.digest((sites, data))


def _densities(target: Target, x: np.ndarray) -> np.ndarray:
    with jax.enable_x64(True):
        return np.asarray(target.with_max_turns(PROBING_TURNS).log_density(x))


def _tolerance(target: Target) -> float:
    return NARROW_TOLERANCE if target.narrow else TOLERANCE


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"target is not the one that this result was drawn from: {reason}. Pass the same model "
        "with the same data; or, to sample this one, pass the result to infer as init."
    )
