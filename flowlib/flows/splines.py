"""Monotone rational-quadratic splines, and the coupling flow built from them."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.flows.base import Flow
from flowlib.flows.compose import Stack, check_depth
from flowlib.flows.network import Network, check_hidden, check_size, normal
from flowlib.flows.permutation import check_indices
from flowlib.runtime import checks
from flowlib.runtime.arrays import namespace

BOUND = 3.0
MAX_BINS = 256
MAX_LOG_SCALE = 5.0


def spline(
    key: Array,
    dim: int,
    *,
    num_layers: int | None = None,
    hidden: Sequence[int] = (48, 48),
    num_bins: int = 12,
) -> Flow:
    """Rational-quadratic spline couplings: one pass in either direction.

    Durkan et al. 2019, arXiv:1906.04032. Each layer bends half of the coordinates, given the
    other half, then shifts and scales them. Past its last knots a spline goes on as a straight
    line, so no tail is cut off. By default there are enough layers, at least 4, for every
    coordinate to depend on every other.

        flow = flows.spline(key, 2, num_bins=8)
    """
    rng, dim = checks.generator(key), checks.dimension(dim)
    bits = max((dim - 1).bit_length(), 1)
    depth = check_depth(max(4, 2 * bits) if num_layers is None else num_layers)
    bins = checks.count("num_bins", num_bins, least=2, most=MAX_BINS)
    kept, moved = dim // 2, dim - dim // 2
    sizes = (max(kept, 1), *check_hidden(hidden), moved * (3 * bins + 3))
    check_size(len(depth) * (sum(a * b for a, b in itertools.pairwise(sizes)) + 2 * kept * moved))

    def layer(index: int) -> Flow:
        # Each pair of layers splits the coordinates by another bit of their number.
        order = np.argsort(np.arange(dim) >> (index // 2 % bits) & 1, kind="stable")
        order = np.asarray(order[::-1] if index % 2 else order, np.int32)
        return SplineLayer(Network(rng, sizes, gain=0.01), normal(rng, (kept, 2 * moved), 0), order)

    return Stack([layer(index) for index in depth])


class SplineLayer(Flow):
    """One coupling: the coordinates in the first half of `order` steer the others."""

    network: Network
    skip: Any  # a linear path to the shift and the log-scale, which is all that a funnel needs
    order: Any

    @property
    def dim(self) -> int:
        return self.order.shape[-1]

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        kept, moved = jnp.split(z[self.order], [self.dim // 2])
        knots, shift, log_scale = self._coefficients(kept)
        moved, log_slope = rational_quadratic(moved, knots, inverse=False)
        return self._merge(kept, shift + jnp.exp(log_scale) * moved), (log_slope + log_scale).sum()

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        kept, moved = jnp.split(x[self.order], [self.dim // 2])
        knots, shift, log_scale = self._coefficients(kept)
        moved = (moved - shift) * jnp.exp(-log_scale)
        moved, log_slope = rational_quadratic(moved, knots, inverse=True)
        return self._merge(kept, moved), (log_slope - log_scale).sum()

    def check_loaded(self) -> None:
        for order in np.reshape(self.order, (-1, self.dim)):
            check_indices(order)

    def _merge(self, kept: Array, moved: Array) -> Array:
        return jnp.concatenate([kept, moved])[jnp.argsort(self.order)]

    def _coefficients(self, kept: Array) -> tuple[Array, Array, Array]:
        # The network sees a bounded input, so that far points meet only the linear path.
        seen = 8 * jnp.tanh(kept / 4) if self.dim > 1 else jnp.zeros(1, kept.dtype)
        out = self.network(seen).reshape(self.dim - self.dim // 2, -1)
        linear = jnp.dot(kept, self.skip, precision="highest").reshape(-1, 2)
        shift, raw_scale = (0.3 * out[:, :2] + linear).T
        bins = out.shape[1] // 3 - 1
        widths, heights, slopes = jnp.split(_positive(out[:, 2:]), [bins, 2 * bins], axis=1)
        knots = jnp.stack([_knots(widths), _knots(heights), slopes], axis=2)
        return knots, shift, MAX_LOG_SCALE * jnp.tanh(raw_scale / MAX_LOG_SCALE)


def rational_quadratic(value: Array, knots: Array, *, inverse: bool) -> tuple[Array, Array]:
    """Splines through knots that are each (input, output, slope), straight past their ends.

    `knots` is shaped (n, count, 3), and `value` (n,), or in NumPy (..., n). Returns the image and
    its log slope.
    """
    xp, searched = namespace(value, knots), knots[..., int(inverse)]
    low, high = searched[:, 0], searched[:, -1]
    inside = xp.where(value < low, low, xp.where(value > high, high, value))
    (x0, y0, d0), (x1, y1, d1) = _ends_of_bins(knots, searched[:, 1:-1], inside)
    secant = (y1 - y0) / (x1 - x0)
    bend = d0 + d1 - 2 * secant
    if inverse:
        rise = (inside - y0) / (y1 - y0)
        # The discriminant as a sum of squares, which rounding cannot make negative.
        lean = d0 * (1 - rise) - d1 * rise
        root = xp.sqrt(lean**2 + 4 * secant**2 * rise * (1 - rise))
        t = 2 * secant * rise / (2 * secant * rise + _add_root(lean, root, secant, rise))
    else:
        t = (inside - x0) / (x1 - x0)
    denominator = secant + bend * t * (1 - t)
    slope = (secant / denominator) ** 2 * (d1 * t**2 + 2 * secant * t * (1 - t) + d0 * (1 - t) ** 2)
    if inverse:
        return x0 + t * (x1 - x0) + (value - inside) / slope, -xp.log(slope)
    image = y0 + (y1 - y0) * (secant * t**2 + d0 * t * (1 - t)) / denominator
    return image + (value - inside) * slope, xp.log(slope)


def _ends_of_bins(knots: Any, edges: Any, values: Any) -> Any:
    """The knots on each side of each value, shaped (2, 3, ..., n)."""
    if namespace(values, knots) is np:
        columns = zip(edges, np.moveaxis(values, -1, 0), strict=True)
        index = np.stack([np.searchsorted(own, v, side="right") for own, v in columns], axis=-1)
        return [np.moveaxis(knots[np.arange(len(knots)), index + k], -1, 0) for k in (0, 1)]
    index = (values[:, None] >= edges).sum(1)
    ends = jax.vmap(lambda own, at: jax.lax.dynamic_slice_in_dim(own, at, 2))(knots, index)
    return jnp.moveaxis(ends, 0, -1)


def _add_root(lean: Array, root: Array, secant: Array, rise: Array) -> Array:
    """lean + root, without cancellation where lean is negative."""
    xp = namespace(lean)
    total = root + xp.where(lean < 0, -lean, lean)
    return xp.where(lean < 0, 4 * secant**2 * rise * (1 - rise) / total, total)


def _positive(raw: Array) -> Array:
    """1 at 0, and between e⁻⁴ and e⁴, so that no bin can vanish."""
    return jnp.exp(raw / jnp.sqrt(1 + (raw / 4) ** 2))


def _knots(sizes: Array) -> Array:
    bins = checks.count("num_bins", sizes.shape[1], most=MAX_BINS)  # a file may claim any number
    totals = jnp.dot(sizes, np.tri(bins + 1, bins, -1, sizes.dtype).T, precision="highest")
    return BOUND * (2 * totals / totals[:, -1:] - 1)
