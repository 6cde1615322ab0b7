"""Correcting an overconfident posterior, with simulations that its networks did not train on.

Run backwards, a calibrated flow takes each true θ to a draw of the standard normal base, whose
squared radius is χ². An overconfident flow takes it further out. The correction is to start the
flow from wider noise: so wide that its 90% ball holds 90% of those points.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import chdtri

from flowlib.runtime import batching
from flowlib.simulation import solve
from flowlib.simulation.committee import Committee
from flowlib.simulation.network import ConditionedField
from flowlib.simulation.training import Fold, Model

LEVEL = 0.9  # of the credible region that is given its nominal coverage
NUM_STEPS = 14  # of the midpoint rule. Few will do, since only the bulk of the points matters.
BLOCK = 64  # rows in one compiled call

CHANCE_SPREAD = 1.08  # up to here, a spread may be no more than sampling error
BLURS = (0.15, 0.05)  # standard deviations to try, in standard coordinates
MAX_BLUR_COST = 0.03  # nats for each dimension, in the mean log density of the folds


class Widening(NamedTuple):
    """The noise to start from, and how good the posterior then is."""

    spread: float
    """The standard deviation of that noise."""
    loss: float
    """The mean of −log q(θ | x) over the folds, in standard coordinates and up to a constant."""


def choose(
    networks: Sequence[Model], folds: Sequence[Fold], optimism: float
) -> tuple[float, float]:
    """The spread and the blur of a `Committee` of these networks. The arguments are `measure`'s.

    A network that needs much widening has also learned spurious fine detail, which wider noise
    leaves in place. So its draws are blurred as well, by the largest blur that costs the folds
    little density. Where the detail is real, every blur costs too much.
    """
    unblurred = measure(networks, folds, optimism)
    if unblurred.spread > CHANCE_SPREAD:
        max_loss = unblurred.loss + MAX_BLUR_COST * networks[0].trunk.dim
        for blur in BLURS:
            if measure(networks, folds, optimism, blur).loss < max_loss:
                return unblurred.spread, blur
    return unblurred.spread, 0.0


def measure(
    networks: Sequence[Model], folds: Sequence[Fold], optimism: float, blur: float = 0.0
) -> Widening:
    """The widening that the folds call for.

    Args:
        networks: One network, or the members of a committee.
        folds: For each network, the rows that it has not trained on.
        optimism: The factor by which new rows' squared radii are expected to exceed the folds'.
        blur: The standard deviation of noise to add to the networks' draws first.
    """
    in_base = [
        _fold_to_base(network, fold, blur) for network, fold in zip(networks, folds, strict=True)
    ]
    squared_radius, log_det = np.concatenate(in_base).T
    squared_radius *= optimism

    # A committee has few rows and is likely too narrow, so it errs wide by one standard error. One
    # network is often right as it is, and is widened only by what chance does not explain.
    standard_error = np.sqrt(LEVEL * (1 - LEVEL) / len(log_det))
    level = LEVEL + standard_error if len(networks) > 1 else LEVEL - standard_error

    dim = networks[0].trunk.dim
    observed_quantile = np.quantile(squared_radius, np.clip(level, 0, 1))
    chi_squared_quantile = chdtri(dim, 1 - LEVEL)
    variance = max(1.0, observed_quantile / chi_squared_quantile)

    loss = np.mean(squared_radius / variance / 2 + log_det) + dim * np.log(variance) / 2
    return Widening(float(np.sqrt(variance)), float(loss))


def _fold_to_base(network: Model, fold: Fold, blur: float) -> np.ndarray:
    """`_to_base` for each row of a fold."""
    # The probes of Hutchinson's estimate are the same at every call, so that validations compare.
    probes = np.random.default_rng(0).choice([-1, 1], fold.draws.shape)
    rows = np.column_stack([fold.draws, probes, fold.features]).astype(np.float32)
    blurred = Committee.of([network.trunk], spread=1.0, blur=blur)
    return np.asarray(batching.map_points(_to_base, (network, blurred), rows, block=BLOCK))


def _to_base(shared: tuple[Model, Committee], row: Array) -> Array:
    """A draw's squared radius in the base, and the flow's log-determinant there."""
    network, trunk = jax.tree.map(jnp.asarray, shared)
    draw, probe, features = jnp.split(row, [trunk.dim, 2 * trunk.dim])
    field = ConditionedField(network.path, trunk, network.encode(features))

    def midpoint_step(state: Array, interval: Array) -> tuple[Array, None]:
        start, end = interval
        length = end - start
        middle = state + length / 2 * solve.joint(field, start, state, probe)
        return state + length * solve.joint(field, interval.mean(), middle, probe), None

    times = network.path.time_at(np.linspace(1, 0, NUM_STEPS + 1)).astype(np.float32)
    intervals = jnp.column_stack([times[:-1], times[1:]])
    state, _ = jax.lax.scan(midpoint_step, jnp.append(draw, 0), intervals)

    z, log_det = state[:-1], state[-1]
    return jnp.stack([jnp.sum(z**2), log_det])
