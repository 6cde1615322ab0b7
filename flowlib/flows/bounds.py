"""A bijection from all of ℝᵈ onto a box."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.flows.base import Flow
from flowlib.flows.parts import frozen
from flowlib.runtime import checks
from flowlib.runtime.arrays import AnyArray


class Bounds(Flow):
    """Maps each coordinate into an interval, and is nearly the identity well inside it.

    With only a low bound and a margin m, z = x − m²/(x − low). With only a high one,
    z = x + m²/(high − x). With both, one map follows the other.

    Unlike under a logistic map, what is linear in z stays nearly linear in x. And x nears a bound
    only as 1/|z|, so that an outlying z is not rounded onto it. A point outside the box has no
    preimage: its inverse log-determinant is −inf, which makes a flow's density there zero.

        flows.Chain([flow, flows.Bounds([0.0, -1.0], [np.inf, 1.0], margin=0.05)])

    Args:
        low: The low bounds: a vector, or one number for every coordinate. They may be −inf.
        high: Likewise the high bounds, which may be inf.
        margin: Likewise m. The map departs from the identity within a few margins of a bound.
    """

    low: np.ndarray = frozen()
    high: np.ndarray = frozen()
    margin: np.ndarray = frozen()

    def __init__(self, low: ArrayLike, high: ArrayLike, margin: ArrayLike) -> None:
        given = [
            checks.floats("low", low),
            checks.floats("high", high),
            checks.finite("margin", margin),
        ]
        arrays = [np.array(value, np.float64, ndmin=1) for value in given]
        shapes = [array.shape for array in arrays]
        if len(set(shapes) - {(1,)}) > 1:
            raise ValueError(
                "low, high and margin must be numbers or vectors of one length; "
                f"got shapes {shapes}."
            )

        self.low, self.high, self.margin = map(np.array, np.broadcast_arrays(*arrays))
        self.check_loaded()

    @property
    def dim(self) -> int:
        return self.low.shape[-1]

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        # The second map lowers every point a little, so the first stops that much above `low`.
        floor = self.low + self.margin * (self.margin / (self.high - self.low))
        y, first_log_det = _map_above(z, floor, self.margin)

        # x is below `high` when −x is above −high.
        minus_x, second_log_det = _map_above(-y, -self.high, self.margin)

        # Rounding could still land on a bound, where the density is zero.
        x = jnp.clip(-minus_x, *self._interior())
        return x, first_log_det + second_log_det

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        # A point outside is moved inside, so that the arithmetic and its gradient stay finite.
        is_inside = (x > self.low) & (x < self.high)
        x = jnp.where(is_inside, x, jnp.clip(x, *self._interior()))

        # How many margins each of the two maps moves the point. In the terms of `forward_point`
        # these are m / (high − x) and m / (y − floor), the second without forming y.
        up = _margin_over(self.high - x, self.margin)
        down = _margin_over(x - self.low, self.margin)
        down = down / (1 + up * self.margin / (self.high - self.low))

        log_det = jnp.sum(jnp.log1p(up**2) + jnp.log1p(down**2))
        z = x + self.margin * (up - down)
        return z, jnp.where(is_inside.all(), log_det, -jnp.inf)

    def check_loaded(self) -> None:
        is_vector = self.low.ndim == 1 and self.low.size > 0
        if not is_vector or not self.low.shape == self.high.shape == self.margin.shape:
            raise ValueError("low, high and margin must be numbers or vectors of one length.")
        if not (self.low < self.high).all():
            raise ValueError("Each low bound must lie below its high bound, and none may be NaN.")
        if not ((self.margin > 0) & np.isfinite(self.margin)).all():
            raise ValueError("margin must be positive and finite.")

    def _interior(self) -> tuple[Array, Array]:
        """The bounds, moved inward by a rounding error."""
        low, high = jax.lax.stop_gradient((jnp.asarray(self.low), jnp.asarray(self.high)))

        # The neighbour of a bound at zero is a subnormal number, which JAX treats as zero.
        tiny = jnp.finfo(low.dtype).tiny
        inner_low = jnp.maximum(jnp.nextafter(low, high), low + tiny)
        inner_high = jnp.minimum(jnp.nextafter(high, low), high - tiny)
        return inner_low, inner_high


def _map_above(z: Array, floor: AnyArray, margin: AnyArray) -> tuple[Array, Array]:
    """The x above `floor` with z = x − m²/(x − floor), and log |det ∂x/∂z|.

    Let h = (z − floor)/m. The quadratic's root is x = max(z, floor) + m e, with an excess of
    e = 2 / (√(h² + 4) + |h|). Written so, it has no cancellation on either side of the floor.
    """
    is_bounded = jnp.isfinite(floor)
    height = (z - jnp.where(is_bounded, floor, 0)) / margin
    distance = jnp.where(height > 0, height, -height)
    distance = jnp.minimum(distance, 1e18)  # so that its square is finite in float32
    excess = jnp.where(is_bounded, 2 / (jnp.sqrt(distance**2 + 4) + distance), 0)

    # The slope is 1 / (1 + e²) above the floor, and e² / (1 + e²) below it.
    is_above = (height > 0) | ~is_bounded
    log_slope = -jnp.log1p(excess**2) + 2 * jnp.log(jnp.where(is_above, 1, excess))
    x = jnp.where(is_above, z, floor) + margin * excess
    return x, log_slope.sum()


def _margin_over(distance: AnyArray, margin: AnyArray) -> AnyArray:
    """margin / distance, capped so that its square cannot overflow."""
    return margin / jnp.maximum(distance, 1e-9 * margin)
