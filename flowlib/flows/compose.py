"""Flows made from other flows."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.flows.base import Flow, check_flow
from flowlib.flows.parts import added
from flowlib.runtime import checks
from flowlib.runtime.arrays import Tree

MAX_LAYERS = 1024


class Chain(Flow):
    """Flows applied in order: `Chain([f, g]).forward(z)` is g(f(z)).

    Args:
        layers: One or more flows of the same dimension, starting from the base.
        names: The names of the coordinates of x. By default they are the last layer's, if it has
            any.
    """

    layers: tuple[Flow, ...]
    names: tuple[str, ...] | None = added(static=True)

    def __init__(self, layers: Sequence[Flow], names: Sequence[str] | None = None) -> None:
        if not isinstance(layers, Sequence) or not layers:
            raise ValueError("layers must be a list of one or more flows, as in Chain([f, g]).")
        dim = check_flow(layers[0]).dim
        self.layers = tuple(check_flow(layer, dim, of="the first layer") for layer in layers)

        given_names = () if names is None else tuple(names)
        self.names = given_names or self.layers[-1].columns
        if self.names:
            are_strings = all(type(name) is str for name in self.names)
            if len(self.names) != dim or not are_strings:
                raise ValueError(f"names must be {dim} strings, one for each coordinate.")

    @property
    def columns(self) -> tuple[str, ...] | None:
        return self.names

    @property
    def dim(self) -> int:
        return self.layers[0].dim

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        return _apply_in_turn([layer.forward_point for layer in self.layers], z)

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        return _apply_in_turn([layer.inverse_point for layer in reversed(self.layers)], x)

    # The first layer is asked for its density and its draws, and not for its map. A `Mixture` has
    # those in closed form, while its map needs root-finding.

    def log_prob_point(self, x: Array) -> Array:
        first, *later = self.layers
        x, log_det = _apply_in_turn([layer.inverse_point for layer in reversed(later)], x)
        return first.log_prob_point(x) + log_det

    def sample_point(self, key: Array, noise_dtype: np.dtype) -> tuple[Array, Array]:
        first, *later = self.layers
        x, log_prob = first.sample_point(key, noise_dtype)
        x, log_det = _apply_in_turn([layer.forward_point for layer in later], x)
        return x, log_prob - log_det

    def require(self, *, inverse: bool) -> None:
        for layer in self.layers:
            layer.require(inverse=inverse)

    def for_training(self) -> Flow:
        return type(self)([layer.for_training() for layer in self.layers], self.names)

    def after_training(self, rng: np.random.Generator) -> Flow:
        return type(self)([layer.after_training(rng) for layer in self.layers], self.names)

    def check_loaded(self) -> None:
        Chain(self.layers, self.names)  # for the constructor's checks


class Invert(Flow):
    """A flow run backwards: x = Φ⁻¹(z).

    This swaps the costs of sampling and of evaluating the density. `Invert(flows.iaf(...))` is a
    masked autoregressive flow.

    Args:
        flow: The map Φ.
    """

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
    """A chain of layers of one class and shape, whose compile time does not grow with depth.

    A `Chain` compiles each of its layers. Here `lax.scan` compiles one, and loops over the weights.
    """

    stacked: Flow
    """One layer, each of whose arrays has a leading axis over all the layers."""

    def __init__(self, layers: Sequence[Flow]) -> None:
        self.stacked = stack(layers)

    @property
    def layers(self) -> tuple[Flow, ...]:
        """The layers, in order."""
        return unstack(self.stacked)

    @property
    def dim(self) -> int:
        return self.stacked.dim  # layers count axes from the end, so a leading one does no harm

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        x, log_dets = jax.lax.scan(lambda z, layer: layer.forward_point(z), z, self.stacked)
        return x, log_dets.sum()

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        z, log_dets = jax.lax.scan(
            lambda x, layer: layer.inverse_point(x), x, self.stacked, reverse=True
        )
        return z, log_dets.sum()


def stack(parts: Sequence[Tree]) -> Tree:
    """One pytree whose leaves have a leading axis over the parts."""
    xp = jnp if checks.is_traced(parts) else np
    return jax.tree.map(lambda *leaves: xp.stack(leaves), *parts)


def unstack(stacked: Tree) -> tuple[Tree, ...]:
    """The inverse of `stack`."""
    leaves, structure = jax.tree.flatten(stacked)
    return tuple(jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True))


def check_num_layers(num_layers: object) -> int:
    """The depth of a stack."""
    return checks.count("num_layers", num_layers, most=MAX_LAYERS)


def _apply_in_turn(
    maps: Sequence[Callable[[Array], tuple[Array, Array]]], point: Array
) -> tuple[Array, Array]:
    """The point after all the maps, and the sum of their log-determinants."""
    total = jnp.zeros((), point.dtype)
    for apply in maps:
        point, log_det = apply(point)
        total = total + log_det
    return point, total
