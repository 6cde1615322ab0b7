"""Flows made from other flows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.flows.base import Flow, check_flow
from flowlib.flows.parts import added
from flowlib.runtime import checks


class Chain(Flow):
    """Flows applied in order: `Chain([f, g]).forward(z)` is g(f(z)).

    `names` are those of the coordinates of x. By default they are the last layer's, if it has any.
    """

    layers: tuple[Flow, ...]
    names: tuple[str, ...] | None = added(static=True)

    def __init__(self, layers: Sequence[Flow], names: Sequence[str] | None = None) -> None:
        if not isinstance(layers, Sequence) or not layers:
            raise ValueError("layers must be a list of one or more flows, as in Chain([f, g]).")
        dim = check_flow(layers[0]).dim
        self.layers = tuple(check_flow(layer, dim, of="the first layer") for layer in layers)
        self.names = tuple(() if names is None else names) or self.layers[-1].columns
        if self.names and (len(self.names) != dim or set(map(type, self.names)) != {str}):
            raise ValueError(f"names must be {dim} strings, one for each coordinate.")

    @property
    def columns(self) -> tuple[str, ...] | None:
        return self.names

    @property
    def dim(self) -> int:
        return self.layers[0].dim

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        return _through([layer.forward_point for layer in self.layers], z)

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        return _through([layer.inverse_point for layer in self.layers[::-1]], x)

    def log_prob_point(self, x: Array) -> Array:
        x, log_det = _through([layer.inverse_point for layer in self.layers[:0:-1]], x)
        return self.layers[0].log_prob_point(x) + log_det

    def sample_point(self, key: Array, noise: Any) -> tuple[Array, Array]:
        x, log_prob = self.layers[0].sample_point(key, noise)
        x, log_det = _through([layer.forward_point for layer in self.layers[1:]], x)
        return x, log_prob - log_det

    def require(self, *, inverse: bool) -> None:
        for layer in self.layers:
            layer.require(inverse=inverse)

    def for_training(self) -> Flow:
        return type(self)([layer.for_training() for layer in self.layers], self.names)

    def after_training(self, rng: np.random.Generator) -> Flow:
        return type(self)([layer.after_training(rng) for layer in self.layers], self.names)

    def check_loaded(self) -> None:
        Chain(self.layers, self.names)


class Invert(Flow):
    """A flow run backwards. `Invert(flows.iaf(...))` is a masked autoregressive flow."""

    flow: Flow

    def __init__(self, flow: Flow) -> None:
        self.flow = check_flow(flow)

    @property
    def dim(self) -> int:
        return self.flow.dim

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        return self.flow.inverse_point(z)

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        return self.flow.forward_point(x)

    def require(self, *, inverse: bool) -> None:
        self.flow.require(inverse=not inverse)

    def for_training(self) -> Flow:
        return Invert(self.flow.for_training())

    def after_training(self, rng: np.random.Generator) -> Flow:
        return Invert(self.flow.after_training(rng))


class Stack(Flow):
    """Layers of one shape, run by `lax.scan` so that compile time does not grow with depth."""

    stacked: Flow

    def __init__(self, layers: Sequence[Flow]) -> None:
        self.stacked = stack(layers)

    @property
    def layers(self) -> tuple[Flow, ...]:
        """The layers, in order."""
        return unstack(self.stacked)

    @property
    def dim(self) -> int:
        return self.stacked.dim  # stackable layers read their dimension from a last axis

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        x, log_dets = jax.lax.scan(lambda z, layer: layer.forward_point(z), z, self.stacked)
        return x, log_dets.sum()

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        z, log_dets = jax.lax.scan(
            lambda x, layer: layer.inverse_point(x), x, self.stacked, reverse=True
        )
        return z, log_dets.sum()


def stack(parts: Sequence[Any]) -> Any:
    """One pytree whose leaves have a leading axis over the parts."""
    join: Any = jnp.stack if checks.is_traced(parts) else np.stack
    return jax.tree.map(lambda *leaves: join(leaves), *parts)


def unstack(stacked: Any) -> tuple[Any, ...]:
    """The inverse of `stack`."""
    leaves, structure = jax.tree.flatten(stacked)
    return tuple(jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True))


def check_depth(num_layers: Any) -> range:
    """The layer numbers of a stack of a permitted depth."""
    return range(checks.count("num_layers", num_layers, most=1024))


def _through(maps: Sequence[Any], point: Array) -> tuple[Array, Array]:
    total = jnp.zeros((), point.dtype)
    for step in maps:
        point, log_det = step(point)
        total = total + log_det
    return point, total
