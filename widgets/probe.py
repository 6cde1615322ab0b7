"""What the viewer asks of JAX.

Throughout the viewer, x = Φ(z) is the flow, J is its Jacobian, and p̃ is the target's unnormalised
density. HMC in the base space samples the pullback, log p̃(Φ(z)) + log |det J(z)|. The gradients of
those two terms are the *forces* that the viewer draws.

The density and the flow are arguments of each compiled function, so a new sharpness or seed needs
no compilation. Everything runs in float64, as the samplers do.
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib import flows
from flowlib.flows.base import Flow, forward_point, inverse_point
from flowlib.runtime import batching
from flowlib.runtime.compiling import compiled
from flowlib.targets.base import Target
from flowlib.targets.density import Density

Values = TypeVar("Values", Array, np.ndarray)
"""JAX's array in compiled code, and NumPy's afterwards."""

BLOCK = 256  # rows are always padded to this many, so that each function is compiled only once
PATH_TIMES = np.linspace(0, 1, 25)


class Image(NamedTuple, Generic[Values]):
    """Where a base point goes, and the target there. It needs no derivative of the flow."""

    x: Values
    """Φ(z)."""
    log_density: Values
    """log p̃(x)."""
    log_det: Values
    """log |det J|."""
    score: Values
    """∇ₓ log p̃."""


class Reading(NamedTuple, Generic[Values]):
    """The target and the flow at one base point. The first four fields are an `Image`'s."""

    x: Values
    log_density: Values
    log_det: Values
    score: Values
    pulled: Values
    """Jᵀ ∇ₓ log p̃: the score, pulled back to the base."""
    volume: Values
    """∇_z log |det J|: the force toward where the flow expands volume."""
    jacobian: Values
    """The rows of J for the coordinates on show."""
    path: Values | None
    """Those coordinates through time, or None unless the flow is continuous."""


class Probe:
    """A target and a flow, evaluated at NumPy points."""

    def __init__(self, target: Target, flow: Flow) -> None:
        self.target = target
        self.flow = flow
        with jax.enable_x64(True):  # their arrays are copied to the device once, not at each drag
            self._density = jax.device_put(target.density)
            self._flow = jax.device_put(flow)

    def read(self, z: np.ndarray, axes: list[int]) -> Reading[np.ndarray]:
        """Everything about one point z, for the coordinates `axes` of x."""
        with jax.enable_x64(True):
            return jax.device_get(_read(self._density, self._flow, z, np.array(axes)))

    def read_rows(self, z: np.ndarray, axes: list[int]) -> Reading[np.ndarray]:
        """The same for each row, but with no path."""
        return _map_rows(_forces, (self._density, self._flow, np.array(axes)), z)

    def score(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """log p̃ and its gradient at one point x."""
        with jax.enable_x64(True):
            return jax.device_get(_score(self._density, x))

    def invert(self, x: np.ndarray) -> np.ndarray:
        """Φ⁻¹ of one point."""
        self.flow.require(inverse=True)
        with jax.enable_x64(True):
            return np.asarray(_invert_one(self._flow, x))

    def forward_rows(self, z: np.ndarray) -> Image[np.ndarray]:
        """The image of each row."""
        return _map_rows(_forward, (self._density, self._flow), z)

    def density_rows(self, x: np.ndarray) -> np.ndarray:
        """log p̃ of each row."""
        return _map_rows(_log_density, self._density, x)

    def invert_rows(self, x: np.ndarray) -> np.ndarray:
        """Φ⁻¹ of each row."""
        self.flow.require(inverse=True)
        return _map_rows(_invert, self._flow, x)

    def path_rows(self, z: np.ndarray) -> np.ndarray:
        """The path of each row through a continuous flow."""
        return _map_rows(_path, self._flow, z)


def _map_rows(function: Callable[..., object], shared: object, rows: np.ndarray) -> Any:
    """`function(shared, row)` for each row, with NumPy's arrays in the place of JAX's."""
    with jax.enable_x64(True):
        results = batching.map_points(function, shared, rows, block=BLOCK, always_full=True)
        return jax.device_get(results)


def _log_density(density: Density, x: Array) -> Array:
    return density(x)


def _forward(shared: tuple[Density, Flow], z: Array) -> Image[Array]:
    density, flow = shared
    x, log_det = forward_point(flow, z)
    log_density, score = jax.value_and_grad(density)(x)
    return Image(x, log_density, log_det, score)


def _invert(flow: Flow, x: Array) -> Array:
    z, _ = inverse_point(flow, x)
    return z


def _path(flow: Flow, z: Array) -> Array:
    return flows.trajectories(flow, z, PATH_TIMES)


def _forces(shared: tuple[Density, Flow, Array], z: Array) -> Reading[Array]:
    density, flow, axes = shared
    (x, log_det), backward = jax.vjp(lambda z: forward_point(flow, z), z)
    log_density, score = jax.value_and_grad(density)(x)

    # One batched backward pass gives all that is wanted, in any dimension. Its first row weights x
    # by the score, its second takes log |det J| alone, and the rest each take a coordinate of x.
    unit_vectors = jax.nn.one_hot(axes, len(x), dtype=x.dtype)
    x_weights = jnp.vstack([score, jnp.zeros_like(x), unit_vectors])
    log_det_weights = jnp.zeros(len(x_weights), log_det.dtype).at[1].set(1)
    (gradients,) = jax.vmap(backward)((x_weights, log_det_weights))

    return Reading(
        x=x,
        log_density=log_density,
        log_det=log_det,
        score=score,
        pulled=gradients[0],
        volume=gradients[1],
        jacobian=gradients[2:],
        path=None,
    )


@compiled
def _read(density: Density, flow: Flow, z: Array, axes: Array) -> Reading[Array]:
    path = _path(flow, z)[:, axes] if flows.is_continuous(flow) else None
    return _forces((density, flow, axes), z)._replace(path=path)


_score = compiled(jax.value_and_grad(_log_density, argnums=1))
_invert_one = compiled(_invert)
