"""A bijection from all of ℝᵈ onto a box."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.flows.base import Flow
from flowlib.flows.parts import frozen
from flowlib.runtime import checks


class Bounds(Flow):
    """Bends each coordinate away from its bounds, within a few margins m of them.

    With only a low bound, z = x − m²/(x − low). Unlike a logistic map it is nearly the identity
    inside, so what is linear in z stays linear in x, and it nears a bound so slowly that a stray
    z is not rounded onto it. A bound may be infinite. A point outside the box has no preimage:
    its inverse log-determinant is −inf, which makes a flow's density there zero.

        flows.Chain([flow, flows.Bounds([0.0, -1.0], [np.inf, 1.0], margin=0.05)])
    """

    low: Any = frozen()
    high: Any = frozen()
    margin: Any = frozen()

    def __init__(self, low: ArrayLike, high: ArrayLike, margin: ArrayLike) -> None:
        given = checks.floats("low", low), checks.floats("high", high)
        arrays = [
            np.array(a, np.float64, ndmin=1) for a in (*given, checks.finite("margin", margin))
        ]
        shapes = {array.shape for array in arrays} - {(1,)}
        if len(shapes) > 1:
            raise ValueError(
                "low, high and margin must be numbers or vectors of one length; "
                f"got shapes {[array.shape for array in arrays]}."
            )
        self.low, self.high, self.margin = map(np.array, np.broadcast_arrays(*arrays))
        self.check_loaded()

    @property
    def dim(self) -> int:
        return self.low.shape[-1]

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        # The second bend lowers every point a little, so the first stops that much above low.
        floor = self.low + self.margin * (self.margin / (self.high - self.low))
        y, first = _bend(z, floor, self.margin)
        x, second = _bend(-y, -self.high, self.margin)
        # Rounding could still land on a bound, where the density is zero.
        return jnp.clip(-x, *self._inside()), first + second

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        inside = (x > self.low) & (x < self.high)
        x = jnp.where(inside, x, jnp.clip(x, *self._inside()))
        up = _nearness(self.high - x, self.margin)
        down = _nearness(x - self.low, self.margin)
        down = down / (1 + up * self.margin / (self.high - self.low))
        log_det = jnp.sum(jnp.log1p(up**2) + jnp.log1p(down**2))
        return x + self.margin * (up - down), jnp.where(inside.all(), log_det, -jnp.inf)

    def check_loaded(self) -> None:
        if not self.low.shape == self.high.shape == self.margin.shape == (max(self.low.size, 1),):
            raise ValueError("low, high and margin must be numbers or vectors of one length.")
        if not (self.low < self.high).all():
            raise ValueError("Each low bound must lie below its high bound, and none may be NaN.")
        if not ((self.margin > 0) & np.isfinite(self.margin)).all():
            raise ValueError("margin must be positive and finite.")

    def _inside(self) -> tuple[Array, Array]:
        """The bounds, moved inward by a rounding error."""
        low, high = jax.lax.stop_gradient((jnp.asarray(self.low), jnp.asarray(self.high)))
        limits = jnp.finfo(low.dtype)
        return (
            jnp.maximum(jnp.nextafter(low, high), low + limits.tiny),
            jnp.minimum(jnp.nextafter(high, low), high - limits.tiny),
        )


def _bend(z: Array, floor: Array, margin: Array) -> tuple[Array, Array]:
    """The x above `floor` with z = x − m²/(x − floor), and the sum of its log slopes."""
    bounded = jnp.isfinite(floor)
    depth = (z - jnp.where(bounded, floor, 0)) / margin
    size = jnp.minimum(jnp.where(depth > 0, depth, -depth), 1e18)
    gap = jnp.where(bounded, 2 / (jnp.sqrt(size**2 + 4) + size), 0)
    # Each side of the floor has its own form of the root, free of cancellation there.
    above = (depth > 0) | ~bounded
    log_slope = -jnp.log1p(gap**2) + 2 * jnp.log(jnp.where(above, 1, gap))
    return jnp.where(above, z, floor) + margin * gap, log_slope.sum()


def _nearness(distance: Array, margin: Array) -> Array:
    return margin / jnp.maximum(distance, 1e-9 * margin)
