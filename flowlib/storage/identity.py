"""Telling whether a target is the one that a result or a checkpoint was made for."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from flowlib.storage import format as files
from flowlib.targets.base import Target

PROBES = 8
# Another machine or version of JAX rounds differently, by far less than these.
TOLERANCE, NARROW_TOLERANCE = 1e-10, 1e-5
PROBING_TURNS = 2**16


@functools.cache
def of_code() -> str:
    """A digest of flowlib's own source."""
    return source_digest(Path(__file__).parent.parent)


def source_digest(package: Path) -> str:
    """A digest of the Python files under a folder."""
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        if path.relative_to(package).parts[0] != "notebooks":
            digest.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


def of_sites(target: Target) -> str:
    """A digest of a target's dimension, and of a model's sites and observed data."""
    if target.posterior is None:
        return files.digest(target.dim)
    sites = [(site.name, site.role, site.shape) for site in target.posterior.layout.sites]
    # In float32, so that it does not matter in which precision the same data were read.
    data = [np.asarray(own, np.float32) for own in target.posterior.model.observations().values()]
    return files.digest((sites, data))


def of_question(target: Target) -> Any:
    """What a checkpoint keeps of its target: sites, arrays, and the density at some points."""
    x = np.random.default_rng(0).uniform(-2, 2, (PROBES, target.dim))
    arrays = [leaf for leaf in jax.tree.leaves(target.density) if isinstance(leaf, np.ndarray)]
    return of_sites(target), arrays, densities(target, x).astype(np.float32)


def probes(x: np.ndarray) -> np.ndarray:
    """Points at which two densities are compared: some draws, and points three times as far out."""
    rows = np.concatenate(x)
    chosen = rows[np.linspace(0, len(rows) - 1, PROBES).astype(int)]
    return np.concatenate([chosen, 3 * chosen - 2 * chosen.mean(0)])


def densities(target: Target, x: np.ndarray) -> np.ndarray:
    with jax.enable_x64(True):
        return np.asarray(target.with_max_turns(PROBING_TURNS).log_density(x))


def agree(target: Target, found: np.ndarray, expected: np.ndarray) -> bool:
    tolerance = NARROW_TOLERANCE if target.narrow else TOLERANCE
    return np.allclose(found, expected, rtol=tolerance, atol=100 * tolerance, equal_nan=True)
