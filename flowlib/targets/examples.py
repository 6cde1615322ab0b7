"""Targets with exact normalisers and exact draws, to learn from and to score against."""

import functools
import math
from collections.abc import Callable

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

EDGES = np.arange(-2, 3, dtype=np.float32)
FILLED = (np.arange(4)[:, None] + np.arange(4)) % 2 == 0


def checkerboard(sharpness: float | None = 20.0) -> Target:
    """Eight filled cells of a 4×4 board on [−2, 2]², the lower left among them.

    The soft board adds logistic noise of scale 1/sharpness to each coordinate. With
    `sharpness=None` the edges are hard, and the log density is −inf off the filled cells.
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
    """Neal's (2003) funnel: v ~ N(0, 3²) comes first, and the rest are N(0, exp(v/2)²)."""
    dim = checks.dimension(dim, least=2)
    return _example("funnel", dim, _funnel, _funnel_draw, (dim,))


def gaussian_mixture(
    means: ArrayLike | None = None, scales: ArrayLike = 1.31, weights: ArrayLike | None = None
) -> Target:
    """A mixture of normals with `means` shaped (components, dim), by default equally weighted.

    `scales` holds standard deviations: one number, one a component, or (components, dim). With
    no means it is forty Gaussians scattered over [−40, 40]², after Midgley et al. 2023.
    """
    if means is None:
        means = np.random.default_rng(0).uniform(-40, 40, (40, 2))
    centres = checks.samples("means", means, least=1)
    count, dim = centres.shape
    spread = np.asarray(checks.finite("scales", scales), float)
    if spread.shape not in [(), (count,), (count, dim)] or (spread <= 0).any():
        raise ValueError(f"scales must be positive, shaped (), ({count},) or ({count}, {dim}).")
    spread = np.broadcast_to(spread.T, (dim, count)).T
    shares = np.ones(count) if weights is None else np.asarray(checks.finite("weights", weights))
    if shares.shape != (count,) or (shares <= 0).any():
        raise ValueError(f"weights must be {count} positive numbers, one for each row of means.")
    args = (centres, spread, np.log(shares / shares.sum()))
    return _example("mixture", dim, _mixture, _mixture_draw, args)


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
    density, exact = Formula(log_density, data), Formula(sampler, data)
    return Target.of_density(density, dim, name, log_normalizer=log_normalizer, sampler=exact)


def _hard_board(x: Array) -> Array:
    filled = (jnp.abs(x) < 2).all() & (jnp.floor(x).sum() % 2 == 0)
    return jnp.where(filled, -math.log(8), -jnp.inf).astype(x.dtype)


def _soft_board(x: Array, sharpness: Array) -> Array:
    # σ(a) − σ(b) = σ(a) σ(−b) (1 − e^(b − a)), which keeps its digits however far x is.
    offsets = sharpness * (x[:, None] - EDGES)
    cells = log_sigmoid(offsets[:, :-1]) + log_sigmoid(-offsets[:, 1:])
    by_parity = jnp.logaddexp(cells[:, :2], cells[:, 2:]).sum(0)
    return jnp.logaddexp(*by_parity) + 2 * jnp.log(-jnp.expm1(-sharpness)) - math.log(8)


def _board_draw(key: Array, sharpness: Array | None = None) -> Array:
    u = jax.random.uniform(key, (5,), minval=1e-7)
    corner = jnp.asarray(np.argwhere(FILLED) - 2)[(8 * u[0]).astype(int)]
    x = corner + u[1:3] * (1 - 5e-7)  # rounding must not carry a draw over its cell's edge
    return x if sharpness is None else x + jax.scipy.special.logit(u[3:]) / sharpness


def _ring(radius: Array) -> Array:
    return -0.5 * ((radius - 2) / 0.4) ** 2


def _crescent(x: Array) -> Array:
    lobes = jnp.logaddexp(-0.5 * ((x[0] - 2) / 0.6) ** 2, -0.5 * ((x[0] + 2) / 0.6) ** 2)
    return _ring(jnp.sqrt(jnp.sum(x**2) + 1e-30)) + lobes


@functools.cache
def _crescent_log_normalizer() -> float:
    step = 0.02
    x, y = np.meshgrid(*[np.arange(-7 + step / 2, 7, step)] * 2)
    lobes = np.exp(-0.5 * ((x - 2) / 0.6) ** 2) + np.exp(-0.5 * ((x + 2) / 0.6) ** 2)
    return math.log(np.sum(np.exp(_ring(np.hypot(x, y))) * lobes) * step**2)


def _crescent_draw(key: Array) -> Array:
    # Rejection: draw x₁ from the lobes and x₂ uniformly, and keep it with the ring's height.
    # Past |x₂| = 6 that height is below e⁻⁵⁰.
    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        u = jax.random.uniform(jax.random.fold_in(key, state[0]), (4,), minval=1e-7)
        first = jnp.where(u[0] < 0.5, -2, 2) + 0.6 * jax.scipy.special.ndtri(u[1])
        x = jnp.stack([first, 12 * u[2] - 6])
        return state[0] + 1, x, jnp.log(u[3]) > _ring(jnp.linalg.norm(x))

    start = (jnp.uint32(0), jnp.zeros(2), jnp.bool(True))
    return jax.lax.while_loop(lambda state: state[2], attempt, start)[1]


def _funnel(x: Array, dim: int) -> Array:
    v = x[0]
    standard = jnp.concatenate([x[:1] / 3, x[1:] * jnp.exp(-v / 2)])
    return normal_log_prob(standard) - math.log(3) - (dim - 1) * v / 2


def _funnel_draw(key: Array, dim: int) -> Array:
    z = jax.random.normal(key, (dim,))
    return jnp.concatenate([3 * z[:1], z[1:] * jnp.exp(1.5 * z[0])])


def _mixture(x: Array, means: Array, scales: Array, log_weights: Array) -> Array:
    return logsumexp(log_weights + normal_log_prob((x - means) / scales) - jnp.log(scales).sum(1))


def _mixture_draw(key: Array, means: Array, scales: Array, log_weights: Array) -> Array:
    first, second = jax.random.split(key)
    index = jax.random.categorical(first, log_weights)
    return means[index] + scales[index] * jax.random.normal(second, means.shape[1:])
