"""Architectures of additive couplings, described first and given parameters later.

There are three stages. An `AdditiveCoupling` has no size. In a `FlowModel`, which knows the
dimension, it becomes a `SizedCoupling`. `compile` gives it parameters, and it becomes a `Coupling`,
which is a flow. The parameters are one flat vector, so that a NumPyro model can put a prior on it.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.flows.base import Flow
from flowlib.flows.compose import Chain, unstack
from flowlib.flows.permutation import Permutation
from flowlib.flows.residual import Planar, Radial
from flowlib.runtime import checks
from flowlib.runtime.arrays import AnyArray


@dataclasses.dataclass(frozen=True)
class AdditiveCoupling:
    """x₁ = z₁ and xₖ = zₖ + fₖ₋₁(zₖ₋₁), where z₁, z₂, … are equal partitions of the coordinates.

    The determinant is 1, and no f need be invertible (Dinh et al. 2014, arXiv:1410.8516).

    Args:
        function: The class of each f, `Planar` or `Radial`. Each has separate parameters.
        partition_dim: The number of coordinates in a partition. It must divide the dimension.
        permute: Whether a random permutation follows, as a separate layer.
    """

    function: type[Planar] | type[Radial]
    partition_dim: int = dataclasses.field(default=1, kw_only=True)
    permute: bool = dataclasses.field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        if self.function is not Planar and self.function is not Radial:
            raise TypeError("function must be the class flows.Planar or flows.Radial.")
        checks.count("partition_dim", self.partition_dim)


@dataclasses.dataclass(frozen=True)
class SizedFunction:
    """A coupling function with a size but no parameters."""

    kind: type[Planar] | type[Radial]
    dim: int
    """The number of coordinates in a partition."""

    @property
    def positive(self) -> np.ndarray:
        """For each parameter, whether it must be positive."""
        return self.kind.positive(self.dim)

    @property
    def num_params(self) -> int:
        return len(self.positive)


@dataclasses.dataclass(frozen=True)
class SizedCoupling:
    """An additive coupling with sizes but no parameters."""

    functions: tuple[SizedFunction, ...]
    """One for each partition but the last. They are all alike."""

    @property
    def num_params(self) -> int:
        return sum(function.num_params for function in self.functions)

    def with_params(self, params: AnyArray) -> "Coupling":
        """The flow, from a vector of `num_params` numbers."""
        kind = self.functions[0].kind
        rows = params.reshape(len(self.functions), -1)
        return Coupling(kind.from_params(rows))


class FlowModel:
    """An architecture with sizes but no parameters.

        model = flows.FlowModel(2, [flows.AdditiveCoupling(flows.Planar)] * 2, key=key)
        flow = model.compile(params=jnp.zeros(model.num_params))

    Args:
        dim: The number of coordinates, at least 2.
        layers: Couplings and permutations, starting from the base.
        key: For drawing the random permutations, if there are any.
    """

    def __init__(
        self,
        dim: int,
        layers: Sequence[AdditiveCoupling | Permutation],
        *,
        key: Array | None = None,
    ) -> None:
        self.dim = checks.dimension(dim, least=2)
        if not isinstance(layers, Sequence) or not layers:
            raise ValueError("layers must list one or more AdditiveCoupling or Permutation layers.")
        rng = None if key is None else checks.generator(key)

        sized: list[SizedCoupling | Permutation] = []
        for layer in layers:
            if isinstance(layer, Permutation):
                sized.append(self._sized_permutation(layer, rng))
                continue
            checks.instance("each layer", layer, AdditiveCoupling, "A Permutation serves too.")
            sized.append(self._sized_coupling(layer))
            if layer.permute:
                sized.append(self._sized_permutation(Permutation(), rng))
        self.layers = tuple(sized)

    @property
    def num_params(self) -> int:
        """The length of the flat parameter vector."""
        return sum(layer.num_params for layer in self.layers)

    @property
    def positive(self) -> np.ndarray:
        """A boolean mask of the entries of the flat vector that must be positive."""
        return _concatenate([function.positive for function in self._functions()], bool)

    def compile(self, *, key: Array | None = None, params: ArrayLike | None = None) -> "ModelFlow":
        """The flow with parameters. Give either `key` or `params`.

        Args:
            key: For drawing random parameters.
            params: A flat vector of `num_params` numbers. It is consumed layer by layer, and
                within a layer function by function. The flow is differentiable and jittable in it.
        """
        if (key is None) == (params is None):
            raise TypeError("compile takes either key, to draw parameters, or params.")
        if params is None:
            rng = checks.generator(key)
            drawn = [function.kind.draw(rng, function.dim) for function in self._functions()]
            params = _concatenate(drawn, np.float32)
        remaining = self._check_params(params)

        layers: list[Flow] = []
        for layer in self.layers:
            if isinstance(layer, Permutation):
                layers.append(layer)
                continue
            layer_params = remaining[: layer.num_params]
            remaining = remaining[layer.num_params :]
            layers.append(layer.with_params(layer_params))
        return ModelFlow(tuple(layers))

    def _functions(self) -> list[SizedFunction]:
        """Every coupling function, in the order of the flat vector."""
        functions: list[SizedFunction] = []
        for layer in self.layers:
            if isinstance(layer, SizedCoupling):
                functions.extend(layer.functions)
        return functions

    def _sized_coupling(self, layer: AdditiveCoupling) -> SizedCoupling:
        num_partitions, remainder = divmod(self.dim, layer.partition_dim)
        if remainder or num_partitions < 2:
            raise ValueError(
                f"partition_dim must divide the dimension {self.dim} into two or more equal "
                f"parts; got {layer.partition_dim}."
            )
        function = SizedFunction(layer.function, layer.partition_dim)
        return SizedCoupling((function,) * (num_partitions - 1))

    def _sized_permutation(
        self, layer: Permutation, rng: np.random.Generator | None
    ) -> Permutation:
        if layer.indices is None:
            if rng is None:
                raise TypeError("This model has random permutations. Pass key= to draw them.")
            return layer.drawn(rng, self.dim)
        if layer.dim != self.dim:
            raise ValueError(f"A Permutation has {layer.dim} indices, but dim is {self.dim}.")
        return layer

    def _check_params(self, params: ArrayLike) -> AnyArray:
        vector = checks.finite("params", params)
        if vector.shape != (self.num_params,):
            raise ValueError(
                f"params must be a vector of length {self.num_params}; got shape {vector.shape}."
            )
        if checks.is_traced(vector):
            return vector

        vector = np.array(vector)  # a copy, which later changes to the caller's array cannot reach
        invalid = np.flatnonzero(self.positive & (vector <= 0))
        if len(invalid):
            first = invalid[0]
            raise ValueError(
                f"params[{first}] is a radial alpha and must be positive; got "
                f"{vector[first]:g}. model.positive marks such entries."
            )
        return vector


class Coupling(Flow):
    """x₁ = z₁ and xₖ = zₖ + fₖ₋₁(zₖ₋₁): an `AdditiveCoupling` with parameters."""

    stacked: Planar | Radial
    """The functions f, along a leading axis."""

    @property
    def functions(self) -> tuple[Planar | Radial, ...]:
        """f₁ … fₙ₋₁."""
        return unstack(self.stacked)

    @property
    def dim(self) -> int:
        vectors, *_ = jax.tree.leaves(self.stacked)  # each function's u, or its z₀
        num_functions, partition_dim = vectors.shape
        return (num_functions + 1) * partition_dim

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        partitions = z.reshape(-1, self.stacked.dim)
        shifts = jax.vmap(_evaluate)(self.stacked, partitions[:-1])
        first = partitions[0]
        later = partitions[1:] + shifts
        return jnp.concatenate([first, later.ravel()]), jnp.zeros((), z.dtype)

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        # Each shift depends on the previous partition of z, so they are undone one at a time.
        def undo_shift(previous: Array, step: tuple[Flow, Array]) -> tuple[Array, Array]:
            function, shifted = step
            partition = shifted - _evaluate(function, previous)
            return partition, partition

        partitions = x.reshape(-1, self.stacked.dim)
        _, later = jax.lax.scan(undo_shift, partitions[0], (self.stacked, partitions[1:]))
        return jnp.concatenate([partitions[0], later.ravel()]), jnp.zeros((), x.dtype)


class ModelFlow(Chain):
    """What `FlowModel.compile` returns: a chain that gives its flat vector back."""

    @property
    def params(self) -> AnyArray:
        """The flat parameter vector, in the dtype that it was given."""
        stacks = [layer.stacked for layer in self.layers if isinstance(layer, Coupling)]
        if checks.is_traced(stacks):
            return jnp.concatenate([stacked.params.ravel() for stacked in stacks])
        with jax.enable_x64(True):  # or JAX would round float64 parameters to float32
            return _concatenate([np.ravel(stacked.params) for stacked in stacks], np.float32)


def _evaluate(function: Flow, partition: Array) -> Array:
    image, _ = function.forward_point(partition)
    return image


def _concatenate(vectors: Sequence[np.ndarray], empty_dtype: type) -> np.ndarray:
    """The vectors end to end. A model of permutations alone has none."""
    return np.concatenate(vectors) if vectors else np.zeros(0, empty_dtype)
