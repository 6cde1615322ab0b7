"""How much too narrow a posterior is, as seen from simulations that its network was not shown.

Run backwards, an honest flow takes each true θ to a standard normal point. An overconfident one
takes it further out, and is mended by starting from noise that is as wide as those points.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import chdtri

from flowlib.flows.compose import stack
from flowlib.runtime import batching
from flowlib.simulation import solve
from flowlib.simulation.committee import Committee
from flowlib.simulation.network import ConditionedField
from flowlib.simulation.training import Model

LEVEL = 0.9  # the credible region that is made to hold the truth as often as it says
STEPS = 14  # of the midpoint rule, since only the bulk of the points matters
BLOCK = 64
# A network that needs more than a chance spread has also learned fine detail that is false, which
# wider noise leaves in place. So its draws are blurred, in standard coordinates, unless that costs
# the rows left out more than some nats a dimension, as it does where the detail is true.
CHANCE_SPREAD, BLURS, MOST_LOSS = 1.08, (0.15, 0.05), 0.03

# A network, and the draws and features that it left out.
Fold = tuple[Model, np.ndarray, np.ndarray]


class Widening(NamedTuple):
    """The deviation of the noise to start from, and how good the posterior then is."""

    spread: float
    loss: float
    """The mean of −log q(θ | x) in standard coordinates, up to a constant."""


def choose(folds: list[Fold], optimism: float) -> tuple[float, float]:
    """The spread and the blur of a `Committee` of these networks."""
    sharp = measure(folds, optimism)
    for blur in BLURS if sharp.spread > CHANCE_SPREAD else ():
        if measure(folds, optimism, blur).loss < sharp.loss + MOST_LOSS * folds[0][0].trunk.dim:
            return sharp.spread, blur
    return sharp.spread, 0.0


def measure(folds: list[Fold], optimism: float, blur: float = 0.0) -> Widening:
    """The squared distances of new rows are expected to be `optimism` times those of the folds."""
    found = []
    for model, draws, features in folds:
        signs = np.random.default_rng(0).choice([-1, 1], draws.shape)  # the same at every check
        rows = np.column_stack([draws, signs, features]).astype(np.float32)
        alone = model, Committee(stack([model.trunk]), np.float32(1), np.float32(blur))
        found.append(np.asarray(batching.map_points(_to_base, alone, rows, block=BLOCK)))
    squared_radius, log_det = np.concatenate(found).T
    dim = folds[0][1].shape[1]
    squared_radius *= optimism
    # A committee has few rows and is likely too narrow, so it errs wide by one standard error. One
    # network is often right as it is, and is widened only by what chance does not explain.
    error = np.sqrt(LEVEL * (1 - LEVEL) / len(log_det))
    level = np.clip(LEVEL + error if len(folds) > 1 else LEVEL - error, 0, 1)
    variance = max(1.0, np.quantile(squared_radius, level) / chdtri(dim, 1 - LEVEL))
    loss = np.mean(squared_radius / variance / 2 + log_det) + dim * np.log(variance) / 2
    return Widening(float(np.sqrt(variance)), float(loss))


def _to_base(alone: tuple[Model, Any], row: Array) -> Array:
    """A draw's squared distance from the origin of the base, and the flow's log-determinant."""
    model, trunk = jax.tree.map(jnp.asarray, alone)
    draw, signs, features = jnp.split(row, [trunk.dim, 2 * trunk.dim])
    field = ConditionedField(model.path, trunk, model.encoder(model.layout.split(features)))

    def step(state: Array, span: Array) -> tuple[Array, None]:
        length = span[1] - span[0]
        middle = state + length / 2 * solve.joint(field, span[0], state, signs)
        return state + length * solve.joint(field, span.mean(), middle, signs), None

    times = model.path.warp(np.linspace(1, 0, STEPS + 1)).astype(np.float32)
    end, _ = jax.lax.scan(step, jnp.append(draw, 0), jnp.column_stack([times[:-1], times[1:]]))
    return jnp.stack([jnp.sum(end[:-1] ** 2), end[-1]])
