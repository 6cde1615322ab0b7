"""Shifting and scaling, which is also how a flow holds the units of its data."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.flows.base import Flow
from flowlib.flows.parts import frozen
from flowlib.runtime import checks
from flowlib.runtime.arrays import AnyArray, namespace


class Affine(Flow):
    """x = shift + scale · z, coordinate by coordinate.

    The given values are kept in float64 and never trained. Training adjusts a correction in
    their units, so one learning rate suits every scale.

        flows.Affine([1000.0, 0.0], [0.001, 2.0])

    Args:
        shift: A vector, or one number for every coordinate.
        scale: Likewise. It may be negative, but not zero.
    """

    offset: AnyArray
    """The trained correction to the shift, in multiples of `unit`."""
    log_gain: AnyArray
    """The log of the trained factor on the scale."""
    origin: AnyArray = frozen()
    """The shift that was given."""
    unit: AnyArray = frozen()
    """The scale that was given."""

    def __init__(self, shift: ArrayLike, scale: ArrayLike) -> None:
        origin = checks.finite("shift", shift)
        unit = checks.finite("scale", scale)
        dim = _common_length(origin, unit)

        self.origin = _as_vector(origin, dim)
        self.unit = _as_vector(unit, dim)
        self.offset = np.zeros(dim, np.float32)
        self.log_gain = np.zeros(dim, np.float32)
        if not checks.is_traced(self.unit):
            self.check_loaded()

    @property
    def dim(self) -> int:
        return self.origin.shape[-1]

    @property
    def shift(self) -> AnyArray:
        """The image of z = 0."""
        return self.origin + self.unit * self.offset

    @property
    def scale(self) -> AnyArray:
        """The slope of each coordinate."""
        return self.unit * namespace(self.log_gain).exp(self.log_gain)

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        shift = self.shift
        return z * self.scale + shift, self._log_det()

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        z = (x - self.shift) / self.scale
        return z, -self._log_det()

    def check_loaded(self) -> None:
        if (np.asarray(self.unit) == 0).any():
            raise ValueError("scale holds a zero, which has no inverse. Give non-zero scales.")

    def _log_det(self) -> Array:
        return jnp.log(jnp.abs(self.scale)).sum()


def _common_length(shift: AnyArray, scale: AnyArray) -> int:
    """The length of whichever are vectors, or 1 if both are numbers."""
    lengths = {value.size for value in (shift, scale) if value.ndim > 0}
    if shift.ndim > 1 or scale.ndim > 1 or len(lengths) > 1 or 0 in lengths:
        raise ValueError(
            "shift and scale must be numbers or vectors of one length; "
            f"got shapes {shift.shape} and {scale.shape}."
        )
    return checks.dimension(max(lengths, default=1))


def _as_vector(value: AnyArray, dim: int) -> AnyArray:
    """A vector of this length, in NumPy's float64 unless it is being traced."""
    if checks.is_traced(value):
        return jnp.broadcast_to(value, (dim,))
    return np.broadcast_to(np.asarray(value), (dim,)).astype(np.float64)
