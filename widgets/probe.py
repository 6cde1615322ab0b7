"""What the viewer asks of JAX.

The density and the flow are arguments of each compiled function, so a new sharpness or seed needs
no compilation. Everything runs in float64, as the samplers do.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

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

BLOCK = 256
PATH_TIMES = np.linspace(0, 1, 25)


class Reading(NamedTuple):
    """The target and the flow at one base point."""

    x: Any
    log_density: Any
    log_det: Any
    score: Any
    """∇ₓ log p̃."""
    pulled: Any
    """Jᵀ ∇ₓ log p̃."""
    volume: Any
    """∇_z log |det J|."""
    rows: Any
    """The rows of J for the coordinates on show."""
    path: Any
    """Those coordinates through time, or None unless the flow is continuous."""


class Probe:
    """A target and a flow, evaluated at NumPy points."""

    def __init__(self, target: Target, flow: Flow) -> None:
        self.target, self.flow = target, flow
        with jax.enable_x64(True):
            self._density, self._flow = jax.device_put((target.density, flow))

    def read(self, z: np.ndarray, axes: list[int]) -> Reading:
        """Everything about one point z, for the coordinates `axes` of x."""
        with jax.enable_x64(True):
            return jax.device_get(_read(self._density, self._flow, z, np.array(axes)))

    def read_rows(self, z: np.ndarray, axes: list[int]) -> Reading:
        """The same for each row, but for the path."""
        return _rows(_forces, (self._density, self._flow, np.array(axes)), z)

    def score(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """log p̃ and its gradient at one point x."""
        with jax.enable_x64(True):
            return jax.device_get(_score(self._density, x))

    def invert(self, x: np.ndarray) -> np.ndarray:
        """Φ⁻¹ of one point."""
        self.flow.require(inverse=True)
        with jax.enable_x64(True):
            return np.asarray(_invert_one(self._flow, x))

    def forward_rows(self, z: np.ndarray) -> tuple[np.ndarray, ...]:
        """x, log p̃, log |det J| and ∇ₓ log p̃ for each row."""
        return _rows(_forward, (self._density, self._flow), z)

    def density_rows(self, x: np.ndarray) -> np.ndarray:
        """log p̃ of each row."""
        return _rows(Density.__call__, self._density, x)

    def invert_rows(self, x: np.ndarray) -> np.ndarray:
        """Φ⁻¹ of each row."""
        self.flow.require(inverse=True)
        return _rows(_invert, self._flow, x)

    def path_rows(self, z: np.ndarray) -> np.ndarray:
        """The path of each row through a continuous flow."""
        return _rows(_path, self._flow, z)


def _rows(function: Callable[..., Any], shared: Any, rows: np.ndarray) -> Any:
    with jax.enable_x64(True):
        return jax.device_get(
            batching.map_points(function, shared, rows, block=BLOCK, always_full=True)
        )


def _forward(shared: tuple[Density, Flow], z: Array) -> tuple[Array, ...]:
    x, log_det = forward_point(shared[1], z)
    log_density, score = jax.value_and_grad(shared[0])(x)
    return x, log_density, log_det, score


def _invert(flow: Flow, x: Array) -> Array:
    return inverse_point(flow, x)[0]


def _path(flow: Flow, z: Array) -> Array:
    return flows.trajectories(flow, z, PATH_TIMES)


def _forces(shared: tuple[Density, Flow, Array], z: Array) -> Reading:
    density, flow, axes = shared
    (x, log_det), pull = jax.vjp(lambda z: forward_point(flow, z), z)
    log_density, score = jax.value_and_grad(density)(x)
    # One batched backward pass gives both forces and the Jacobian's rows, in any dimension.
    covectors = jnp.vstack([score, jnp.zeros_like(x), jax.nn.one_hot(axes, len(x), dtype=x.dtype)])
    (back,) = jax.vmap(pull)((covectors, jnp.zeros(len(covectors), log_det.dtype).at[1].set(1)))
    return Reading(x, log_density, log_det, score, back[0], back[1], back[2:], None)


@compiled
def _read(density: Density, flow: Flow, z: Array, axes: Array) -> Reading:
    path = _path(flow, z)[:, axes] if flows.is_continuous(flow) else None
    return _forces((density, flow, axes), z)._replace(path=path)


_score = compiled(jax.value_and_grad(Density.__call__, argnums=1))
_invert_one = compiled(_invert)
