"""Shifting and scaling, which is also how a flow holds the units of its data."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.flows.base import Flow
from flowlib.flows.parts import frozen
from flowlib.runtime import checks


class Affine(Flow):
    """x = shift + scale · z, coordinate by coordinate.

    The given values are kept in float64 and never trained. Training adjusts a correction in
    their units, so one learning rate suits every scale.

        flows.Affine([1000.0, 0.0], [0.001, 2.0])
    """

    offset: Any
    log_gain: Any
    origin: Any = frozen()
    unit: Any = frozen()

    def __init__(self, shift: ArrayLike, scale: ArrayLike) -> None:
        given = checks.finite("shift", shift), checks.finite("scale", scale)
        shapes = {value.shape for value in given} - {()}
        if len(shapes) > 1 or any(len(shape) > 1 or shape == (0,) for shape in shapes):
            raise ValueError(
                "shift and scale must be numbers or vectors of one length; "
                f"got shapes {given[0].shape} and {given[1].shape}."
            )
        shape = shapes.pop() if shapes else (1,)
        checks.dimension(shape[0])
        self.origin, self.unit = (_widen(value, shape) for value in given)
        self.offset = self.log_gain = np.zeros(shape, np.float32)
        if not checks.is_traced(self.unit):
            self.check_loaded()

    @property
    def dim(self) -> int:
        return self.origin.shape[-1]

    @property
    def shift(self) -> Any:
        """The image of z = 0."""
        return self.origin + self.unit * self.offset

    @property
    def scale(self) -> Any:
        """The slope of each coordinate."""
        exp = np.exp if isinstance(self.log_gain, np.ndarray) else jnp.exp  # JAX would drop float64
        return self.unit * exp(self.log_gain)

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        return self.shift + self.scale * z, jnp.log(jnp.abs(self.scale)).sum()

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        return (x - self.shift) / self.scale, -jnp.log(jnp.abs(self.scale)).sum()

    def check_loaded(self) -> None:
        if (np.asarray(self.unit) == 0).any():
            raise ValueError("scale holds a zero, which has no inverse. Give non-zero scales.")


def _widen(value: Any, shape: tuple[int, ...]) -> Any:
    if checks.is_traced(value):
        return jnp.broadcast_to(value, shape)
    return np.broadcast_to(np.asarray(value), shape).astype(np.float64)
