"""Monotone rational-quadratic splines, and the coupling flow built from them.

A spline passes through its *knots* with given slopes. In the *bin* between two knots it is a ratio
of quadratics, so its inverse is the root of a quadratic (Durkan et al. 2019, arXiv:1906.04032).
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.flows.base import Flow, Values
from flowlib.flows.compose import Stack, check_num_layers
from flowlib.flows.network import Network, check_hidden, check_size, count_weights, normal
from flowlib.flows.permutation import check_indices
from flowlib.runtime import checks
from flowlib.runtime.arrays import AnyArray, namespace

BOUND = 3.0  # a coupling's knots run from −BOUND to BOUND
MAX_BINS = 256
MAX_LOG_SCALE = 5.0  # of one layer


def spline(
    key: Array,
    dim: int,
    *,
    num_layers: int | None = None,
    hidden: Sequence[int] = (48, 48),
    num_bins: int = 12,
) -> Flow:
    """Untrained rational-quadratic spline couplings (Durkan et al. 2019, arXiv:1906.04032).

    Each layer keeps half of the coordinates, and sends each of the others to xᵢ = mᵢ + exp(sᵢ)
    gᵢ(zᵢ). A network of the kept half gives m, s and the knots of the splines g. So either
    direction takes one pass. Past its last knots a spline goes on as a straight line, so no tail
    is cut off.

        flow = flows.spline(key, 2, num_bins=8)

    Args:
        key: For the starting weights.
        dim: The number of coordinates.
        num_layers: The number of couplings. By default there are enough, and at least 4, for every
            coordinate to depend on every other.
        hidden: The widths of each network's hidden layers.
        num_bins: The number of pieces in each spline.
    """
    rng = checks.generator(key)
    dim = checks.dimension(dim)
    num_bits = max((dim - 1).bit_length(), 1)  # in the index of a coordinate
    if num_layers is None:
        num_layers = max(4, 2 * num_bits)
    num_layers = check_num_layers(num_layers)
    num_bins = checks.count("num_bins", num_bins, least=2, most=MAX_BINS)

    num_kept = dim // 2
    num_moved = dim - num_kept
    # For each moved coordinate: m, s, each bin's width and height, and each knot's slope.
    num_outputs = num_moved * (3 * num_bins + 3)
    sizes = (max(num_kept, 1), *check_hidden(hidden), num_outputs)
    check_size(num_layers * (count_weights(sizes) + 2 * num_kept * num_moved))

    def random_layer(index: int) -> SplineLayer:
        # Each pair of layers splits the coordinates by another bit of their index, and the two
        # keep opposite halves. Any two coordinates differ in some bit, so some pair parts them.
        pair, is_second = divmod(index, 2)
        bits = (np.arange(dim) >> (pair % num_bits)) & 1
        order = np.argsort(bits, kind="stable")
        if is_second:
            order = order[::-1]

        network = Network(rng, sizes, gain=0.01)
        skip = normal(rng, (num_kept, 2 * num_moved), 0)
        return SplineLayer(network, skip, order.astype(np.int32))

    return Stack([random_layer(index) for index in range(num_layers)])


class SplineLayer(Flow):
    """One coupling: xᵢ = zᵢ in the kept half, and xᵢ = mᵢ + exp(sᵢ) gᵢ(zᵢ) in the moved half."""

    network: Network
    """From the kept coordinates to m, s and the knots of g, for each moved coordinate."""
    skip: AnyArray
    """A matrix that adds a linear term to m and s, which is all that a funnel needs."""
    order: AnyArray
    """The indices of the dim // 2 kept coordinates, and then those of the moved ones."""

    @property
    def dim(self) -> int:
        return self.order.shape[-1]

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        kept, moved = self._split(z)
        knots, shift, log_scale = self._coefficients(kept)

        moved, log_slope = rational_quadratic(moved, knots, inverse=False)
        moved = shift + jnp.exp(log_scale) * moved
        return self._merge(kept, moved), (log_slope + log_scale).sum()

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        kept, moved = self._split(x)
        knots, shift, log_scale = self._coefficients(kept)

        moved = (moved - shift) * jnp.exp(-log_scale)
        moved, log_slope = rational_quadratic(moved, knots, inverse=True)
        return self._merge(kept, moved), (log_slope - log_scale).sum()

    def check_loaded(self) -> None:
        for order in np.reshape(self.order, (-1, self.dim)):  # in a stack, one for each layer
            check_indices(order)

    def _split(self, point: Array) -> list[Array]:
        return jnp.split(point[self.order], [self.dim // 2])

    def _merge(self, kept: Array, moved: Array) -> Array:
        return jnp.concatenate([kept, moved])[jnp.argsort(self.order)]

    def _coefficients(self, kept: Array) -> tuple[Array, Array, Array]:
        """The knots, the shift and the log-scale of each moved coordinate."""
        # The network's input is bounded, so that far points meet only the linear term. In one
        # dimension nothing is kept, and the input is a constant.
        inputs = 8 * jnp.tanh(kept / 4) if self.dim > 1 else jnp.zeros(1, kept.dtype)
        num_moved = self.dim - self.dim // 2
        outputs = self.network(inputs).reshape(num_moved, -1)

        linear = jnp.dot(kept, self.skip, precision="highest").reshape(-1, 2)
        shift, raw_log_scale = (0.3 * outputs[:, :2] + linear).T

        num_bins = outputs.shape[1] // 3 - 1
        positive = _positive(outputs[:, 2:])
        widths, heights, slopes = jnp.split(positive, [num_bins, 2 * num_bins], axis=1)
        knots = jnp.stack([_bin_edges(widths), _bin_edges(heights), slopes], axis=2)
        return knots, shift, MAX_LOG_SCALE * jnp.tanh(raw_log_scale / MAX_LOG_SCALE)


def rational_quadratic(value: Values, knots: AnyArray, *, inverse: bool) -> tuple[Values, Values]:
    """The images of values under n splines, and the logs of the slopes there.

    Take a bin from (x₀, y₀) to (x₁, y₁), with slopes d₀ and d₁ at its ends and a secant of slope s.
    At the fraction t of its width,

        y = y₀ + (y₁ − y₀) (s t² + d₀ t(1 − t)) / (s + (d₀ + d₁ − 2s) t(1 − t)).

    Past its first and last knots, a spline goes on as a straight line.

    Args:
        value: One number for each spline, shaped (n,), or in NumPy (..., n).
        knots: Shaped (n, knot, 3). The last axis holds x, y and the slope.
        inverse: Whether to map y to x.
    """
    xp = namespace(value, knots)
    edges = knots[..., 1] if inverse else knots[..., 0]
    low = edges[:, 0]
    high = edges[:, -1]
    # `clip` would halve the gradient at a value that lies exactly on an end.
    inside = xp.where(value < low, low, xp.where(value > high, high, value))

    left, right = _knots_around(inside, knots, edges[:, 1:-1])
    x0, y0, d0 = left
    x1, y1, d1 = right
    secant = (y1 - y0) / (x1 - x0)
    excess_slope = d0 + d1 - 2 * secant

    if inverse:
        rise = (inside - y0) / (y1 - y0)
        t = _fraction_of_width(rise, secant, d0, d1)
    else:
        t = (inside - x0) / (x1 - x0)
    denominator = secant + excess_slope * t * (1 - t)
    slope = (secant / denominator) ** 2 * (d1 * t**2 + 2 * secant * t * (1 - t) + d0 * (1 - t) ** 2)

    # `value - inside` is zero between the knots, and past them it gives the straight line.
    if inverse:
        x = x0 + t * (x1 - x0)
        return x + (value - inside) / slope, -xp.log(slope)
    y = y0 + (y1 - y0) * (secant * t**2 + d0 * t * (1 - t)) / denominator
    return y + (value - inside) * slope, xp.log(slope)


def _knots_around(values: Values, knots: AnyArray, inner_edges: AnyArray) -> tuple[Values, Values]:
    """The knots to the left and to the right of each value, each shaped (3, ..., n)."""
    xp = namespace(values, knots)
    if xp is np:
        columns = zip(inner_edges, xp.moveaxis(values, -1, 0), strict=True)
        found = [np.searchsorted(edges, column, side="right") for edges, column in columns]
        bins = np.stack(found, axis=-1)
        splines = np.arange(len(knots))
        left = knots[splines, bins]
        right = knots[splines, bins + 1]
        return xp.moveaxis(left, -1, 0), xp.moveaxis(right, -1, 0)

    def pair_at(spline_knots: AnyArray, index: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(spline_knots, index, 2)

    pairs = jax.vmap(pair_at)(knots, xp.sum(values[:, None] >= inner_edges, axis=1))
    return tuple(xp.moveaxis(pairs, 0, -1))


def _fraction_of_width(rise: Values, secant: Values, d0: Values, d1: Values) -> Values:
    """The t at which a bin has risen by the fraction r of its height.

    The root of the quadratic is t = 2sr / (2sr + b + √(b² + c)), where b = d₀(1 − r) − d₁r and
    c = 4s²r(1 − r). So the discriminant is a sum, which rounding cannot make negative.
    """
    xp = namespace(rise)
    b = d0 * (1 - rise) - d1 * rise
    root = xp.sqrt(b**2 + 4 * secant**2 * rise * (1 - rise))

    def b_plus_root() -> Values:
        """Where b is negative the sum would cancel, and there it equals c / (root − b)."""
        total = root + xp.where(b < 0, -b, b)
        return xp.where(b < 0, 4 * secant**2 * rise * (1 - rise) / total, total)

    return 2 * secant * rise / (2 * secant * rise + b_plus_root())


def _positive(raw: Array) -> Array:
    """1 at 0, and between e⁻⁴ and e⁴, so that no bin can vanish."""
    return jnp.exp(raw / jnp.sqrt(1 + (raw / 4) ** 2))


def _bin_edges(sizes: Array) -> Array:
    """For each row of relative sizes, the edges of bins that fill the range ±BOUND."""
    # A file may claim any number of bins, and the matrix below has the square of that size.
    num_bins = checks.count("num_bins", sizes.shape[1], most=MAX_BINS)
    summing = np.tri(num_bins + 1, num_bins, -1, sizes.dtype).T
    running_totals = jnp.dot(sizes, summing, precision="highest")  # starting from zero
    return BOUND * (2 * running_totals / running_totals[:, -1:] - 1)
