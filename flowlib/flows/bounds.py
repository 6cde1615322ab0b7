"""A bijection from all of ℝᵈ onto a box."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib import checks
from flowlib.flows.base import Flow
from flowlib.flows.parts import frozen

FAR = 1e3  # so many margins away, a bound has no effect in any precision


class Bounds(Flow):
    """x = low + m softplus((z − low)/m) − m softplus((z − high)/m), for each coordinate.

    Unlike a logistic map it is the identity except within a few margins m of a bound, so what
    is linear in z stays linear in x. A bound may be infinite. A point outside the box has no
    preimage: its inverse log-determinant is −inf, which makes a flow's density there zero.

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
        above, below = self._depths(z)
        near, far = jnp.where(above < below, jnp.stack([above, below]), jnp.stack([below, above]))
        edge, inward = (
            jnp.where(above < below, self.low, self.high),
            jnp.where(above < below, 1, -1),
        )
        # Two forms of one function, each free of cancellation on its own side of the bound.
        push = jax.nn.softplus(jnp.where(near > 0, -near, near)) - jax.nn.softplus(-far)
        x = jnp.where(near > 0, z, edge) + inward * self.margin * push
        # Rounding could land on a bound, where the density is zero.
        return jnp.clip(x, *self._inside()), self._log_slope(above, below)

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        inside = (x > self.low) & (x < self.high)
        x = jnp.where(inside, x, jnp.clip(x, *self._inside()))
        above, below = (jnp.maximum(depth, 1e-30) for depth in self._depths(x))
        pull = jnp.log(-jnp.expm1(-above)) - jnp.log(-jnp.expm1(-below))
        log_det = -self._log_slope(above + pull, below - pull)
        return x + self.margin * pull, jnp.where(inside.all(), log_det, -jnp.inf)

    def check_loaded(self) -> None:
        if not self.low.shape == self.high.shape == self.margin.shape == (max(self.low.size, 1),):
            raise ValueError("low, high and margin must be numbers or vectors of one length.")
        if not (self.low < self.high).all():
            raise ValueError("Each low bound must lie below its high bound, and none may be NaN.")
        if not ((self.margin > 0) & np.isfinite(self.margin)).all():
            raise ValueError("margin must be positive and finite.")

    def _depths(self, x: Array) -> tuple[Array, Array]:
        """How many margins inside each bound a point is."""
        most = FAR * self.margin
        return (
            jnp.minimum(x - self.low, most) / self.margin,
            jnp.minimum(self.high - x, most) / self.margin,
        )

    def _log_slope(self, above: Array, below: Array) -> Array:
        width = jnp.minimum(self.high - self.low, FAR * self.margin) / self.margin
        slopes = jax.nn.log_sigmoid(above) + jax.nn.log_sigmoid(below)
        return jnp.sum(slopes + jnp.log(-jnp.expm1(-width)))

    def _inside(self) -> tuple[Array, Array]:
        """The bounds, moved inward by a rounding error."""
        low, high = jax.lax.stop_gradient((jnp.asarray(self.low), jnp.asarray(self.high)))
        limits = jnp.finfo(low.dtype)
        return (
            jnp.maximum(jnp.nextafter(low, high), low + limits.tiny),
            jnp.minimum(jnp.nextafter(high, low), high - limits.tiny),
        )
