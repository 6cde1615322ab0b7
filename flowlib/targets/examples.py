"""Targets with exact normalisers and exact draws, to learn from and to score against."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_sigmoid, logsumexp
from numpy.typing import ArrayLike

from flowlib.flows.base import normal_log_prob
from flowlib.runtime import checks
from flowlib.targets.base import Target
from flowlib.targets.density import Formula, to_leaves

Values = TypeVar("Values", Array, np.ndarray)

# The checkerboard: where its cells meet along either axis, and which of the 4×4 are filled.
EDGES = np.arange(-2, 3, dtype=np.float32)
FILLED = (np.arange(4)[:, None] + np.arange(4)) % 2 == 0


def checkerboard(sharpness: float | None = 20.0) -> Target:
    """Eight filled cells of a 4×4 board on [−2, 2]², the lower left among them.

    Args:
        sharpness: The edges are softened by adding logistic noise of scale 1/sharpness to each
            coordinate. With None they are hard, and the log density is −inf off the filled cells.
    """
    if sharpness is None:
        return _example("checkerboard", 2, _hard_board, _board_draw)
    if not checks.is_traced(sharpness):
        sharpness = checks.number("sharpness", sharpness)
    return _example("checkerboard", 2, _soft_board, _board_draw, (sharpness,))


def crescent() -> Target:
    """Two crescents on a ring of radius 2: U₁ of Rezende and Mohamed 2015, arXiv:1505.05770."""
    log_z = _crescent_log_normalizer()
    return _example("crescent", 2, _crescent, _crescent_draw, log_normalizer=log_z)


def funnel(dim: int = 10) -> Target:
    """Neal's (2003) funnel: v ~ N(0, 3²) comes first, and the rest are N(0, exp(v/2)²).

    Args:
        dim: The number of coordinates, counting v.
    """
    dim = checks.dimension(dim, least=2)
    return _example("funnel", dim, _funnel, _funnel_draw, (dim,))


def gaussian_mixture(
    means: ArrayLike | None = None, scales: ArrayLike = 1.31, weights: ArrayLike | None = None
) -> Target:
    """A mixture of normals, each with a diagonal covariance.

    Args:
        means: Shaped (components, dim). By default there are forty, scattered over [−40, 40]²,
            after Midgley et al. 2023.
        scales: Standard deviations: one number, one for each component, or (components, dim).
        weights: One positive number for each component, by default equal. They need not sum to 1.
    """
    if means is None:
        means = np.random.default_rng(0).uniform(-40, 40, (40, 2))
    means = checks.samples("means", means, least=1)
    count, dim = means.shape

    scales = np.asarray(checks.finite("scales", scales), float)
    if scales.shape not in [(), (count,), (count, dim)] or (scales <= 0).any():
        raise ValueError(f"scales must be positive, shaped (), ({count},) or ({count}, {dim}).")
    # Transposed, so that a vector runs over the components and not over the coordinates.
    scales = np.broadcast_to(scales.T, (dim, count)).T

    weights = np.ones(count) if weights is None else np.asarray(checks.finite("weights", weights))
    if weights.shape != (count,) or (weights <= 0).any():
        raise ValueError(f"weights must be {count} positive numbers, one for each row of means.")
    log_weights = np.log(weights / weights.sum())

    return _example("mixture", dim, _mixture, _mixture_draw, (means, scales, log_weights))


def _example(
    name: str,
    dim: int,
    log_density: Callable[..., Array],
    sampler: Callable[..., Array],
    args: tuple[object, ...] = (),
    log_normalizer: float = 0.0,
) -> Target:
    """As `Target(...)`, but with no tracing, since these functions read nothing that can change."""
    data = to_leaves(args)
    density = Formula(log_density, data)
    exact = Formula(sampler, data)
    return Target.of_density(density, dim, name, log_normalizer=log_normalizer, sampler=exact)


def _hard_board(x: Array) -> Array:
    is_filled = (jnp.abs(x) < 2).all() & (jnp.floor(x).sum() % 2 == 0)
    return jnp.where(is_filled, -math.log(8), -jnp.inf).astype(x.dtype)


def _soft_board(x: Array, sharpness: Array) -> Array:
    # Along one axis, a cell's density is σ(a) − σ(b), where a and b are the offsets from its two
    # edges. That equals σ(a) σ(−b) (1 − e^(b − a)), which keeps its digits however far x is. The
    # last factor is the same for every cell and for both axes, so it is added at the end.
    offsets = sharpness * (x[:, None] - EDGES)
    cells = log_sigmoid(offsets[:, :-1]) + log_sigmoid(-offsets[:, 1:])

    # A cell is filled if its row and its column are both even, or both odd.
    even, odd = jnp.logaddexp(cells[:, :2], cells[:, 2:]).sum(0)
    return jnp.logaddexp(even, odd) + 2 * jnp.log(-jnp.expm1(-sharpness)) - math.log(8)


def _board_draw(key: Array, sharpness: Array | None = None) -> Array:
    # One uniform picks the cell, two the place in it, and two the noise.
    u = jax.random.uniform(key, (5,), minval=1e-7)
    corners = jnp.asarray(np.argwhere(FILLED) - 2)
    corner = corners[(8 * u[0]).astype(int)]
    x = corner + u[1:3] * (1 - 5e-7)  # rounding must not carry a draw over its cell's edge
    if sharpness is None:
        return x
    return x + jax.scipy.special.logit(u[3:]) / sharpness


def _log_ring(radius: Values) -> Values:
    return -0.5 * ((radius - 2) / 0.4) ** 2


def _crescent(x: Array) -> Array:
    """The product of a ring, and of two normal lobes in x₁."""
    right = -0.5 * ((x[0] - 2) / 0.6) ** 2
    left = -0.5 * ((x[0] + 2) / 0.6) ** 2
    log_lobes = jnp.logaddexp(right, left)
    radius = jnp.sqrt(jnp.sum(x**2) + 1e-30)  # a bare norm has no gradient at the origin
    return _log_ring(radius) + log_lobes


@functools.cache
def _crescent_log_normalizer() -> float:
    """By the midpoint rule on [−7, 7]², in NumPy so that it is in float64."""
    step = 0.02
    midpoints = np.arange(-7 + step / 2, 7, step)
    x, y = np.meshgrid(midpoints, midpoints)

    lobes = np.exp(-0.5 * ((x - 2) / 0.6) ** 2) + np.exp(-0.5 * ((x + 2) / 0.6) ** 2)
    ring = np.exp(_log_ring(np.hypot(x, y)))
    return math.log(np.sum(ring * lobes) * step**2)


class _Attempt(NamedTuple):
    """The state of a rejection sampler."""

    number: Array
    """How many proposals have been made."""
    x: Array
    """The last of them."""
    is_rejected: Array
    """Whether another is needed."""


def _crescent_draw(key: Array) -> Array:
    """By rejection: propose x₁ from the lobes and x₂ uniformly, and accept by the ring's height."""

    def propose(last: _Attempt) -> _Attempt:
        u = jax.random.uniform(jax.random.fold_in(key, last.number), (4,), minval=1e-7)
        lobe = jnp.where(u[0] < 0.5, -2, 2)
        x1 = lobe + 0.6 * jax.scipy.special.ndtri(u[1])
        x2 = 12 * u[2] - 6  # past |x₂| = 6 the ring's height is below e⁻⁵⁰
        x = jnp.stack([x1, x2])
        return _Attempt(last.number + 1, x, jnp.log(u[3]) > _log_ring(jnp.linalg.norm(x)))

    start = _Attempt(jnp.uint32(0), jnp.zeros(2), jnp.bool(True))
    return jax.lax.while_loop(lambda last: last.is_rejected, propose, start).x


def _funnel(x: Array, dim: int) -> Array:
    v = x[0]
    standardised = jnp.concatenate([x[:1] / 3, x[1:] * jnp.exp(-v / 2)])
    return normal_log_prob(standardised) - math.log(3) - (dim - 1) * v / 2


def _funnel_draw(key: Array, dim: int) -> Array:
    z = jax.random.normal(key, (dim,))
    return jnp.concatenate([3 * z[:1], z[1:] * jnp.exp(1.5 * z[0])])


def _mixture(x: Array, means: Array, scales: Array, log_weights: Array) -> Array:
    standardised = (x - means) / scales
    return logsumexp(log_weights + normal_log_prob(standardised) - jnp.log(scales).sum(1))


def _mixture_draw(key: Array, means: Array, scales: Array, log_weights: Array) -> Array:
    component_key, noise_key = jax.random.split(key)
    component = jax.random.categorical(component_key, log_weights)
    return means[component] + scales[component] * jax.random.normal(noise_key, means.shape[1:])
