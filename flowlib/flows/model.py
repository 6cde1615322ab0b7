"""Architectures of additive couplings, described first and given parameters later."""

import dataclasses
from collections.abc import Sequence
from typing import Any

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


@dataclasses.dataclass(frozen=True)
class AdditiveCoupling:
    """y₁ = x₁ and yₖ = xₖ + fₖ₋₁(xₖ₋₁), over partitions of `partition_dim` coordinates.

    Each f is its own `Planar` or `Radial` function, and need not be invertible. The determinant
    is 1 (Dinh et al. 2014, arXiv:1410.8516). With `permute`, a random permutation follows as a
    layer of its own.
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

    @property
    def num_params(self) -> int:
        return len(self.kind.positive(self.dim))


@dataclasses.dataclass(frozen=True)
class SizedCoupling:
    """An additive coupling with sizes but no parameters."""

    functions: tuple[SizedFunction, ...]

    @property
    def num_params(self) -> int:
        return sum(function.num_params for function in self.functions)


class FlowModel:
    """An architecture with sizes but no parameters. `key` draws its random permutations.

    model = flows.FlowModel(2, [flows.AdditiveCoupling(flows.Planar)] * 2, key=key)
    flow = model.compile(params=jnp.zeros(model.num_params))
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
                sized.append(self._permutation(layer, rng))
                continue
            checks.instance("each layer", layer, AdditiveCoupling, "A Permutation serves too.")
            sized.append(self._coupling(layer))
            if layer.permute:
                sized.append(self._permutation(Permutation(), rng))
        self.layers = tuple(sized)

    @property
    def num_params(self) -> int:
        """The length of the flat parameter vector."""
        return sum(layer.num_params for layer in self.layers)

    @property
    def positive(self) -> np.ndarray:
        """A boolean mask of the entries of the flat vector that must be positive."""
        return np.concatenate(
            [np.zeros(0, bool), *(f.kind.positive(f.dim) for f in self._functions)]
        )

    def compile(self, *, key: Array | None = None, params: ArrayLike | None = None) -> "ModelFlow":
        """The flow, with parameters drawn from `key` or read from the flat vector `params`.

        The vector is consumed layer by layer, and within a layer function by function. The
        result is differentiable and jittable in it.
        """
        if (key is None) == (params is None):
            raise TypeError("compile takes either key, to draw parameters, or params.")
        if params is None:
            rng = checks.generator(key)
            drawn = [f.kind.draw(rng, f.dim) for f in self._functions]
            params = np.concatenate([np.zeros(0, np.float32), *drawn])
        rest = self._check(params)
        layers: list[Flow] = []
        for layer in self.layers:
            if isinstance(layer, Permutation):
                layers.append(layer)
                continue
            own, rest = rest[: layer.num_params], rest[layer.num_params :]
            rows = own.reshape(len(layer.functions), -1)
            layers.append(Coupling(layer.functions[0].kind.from_params(rows)))
        return ModelFlow(tuple(layers))

    @property
    def _functions(self) -> list[SizedFunction]:
        couplings = [layer for layer in self.layers if isinstance(layer, SizedCoupling)]
        return [function for layer in couplings for function in layer.functions]

    def _coupling(self, layer: AdditiveCoupling) -> SizedCoupling:
        parts, left = divmod(self.dim, layer.partition_dim)
        if left or parts < 2:
            raise ValueError(
                f"partition_dim must divide the dimension {self.dim} into two or more equal "
                f"parts; got {layer.partition_dim}."
            )
        return SizedCoupling((SizedFunction(layer.function, layer.partition_dim),) * (parts - 1))

    def _permutation(self, layer: Permutation, rng: np.random.Generator | None) -> Permutation:
        if layer.indices is None:
            if rng is None:
                raise TypeError("This model has random permutations. Pass key= to draw them.")
            return layer.drawn(rng, self.dim)
        if layer.dim != self.dim:
            raise ValueError(f"A Permutation has {layer.dim} indices, but dim is {self.dim}.")
        return layer

    def _check(self, params: ArrayLike) -> Any:
        vector = checks.finite("params", params)
        if vector.shape != (self.num_params,):
            raise ValueError(
                f"params must be a vector of length {self.num_params}; got shape {vector.shape}."
            )
        if not checks.is_traced(vector):
            vector = np.array(vector)
            if len(bad := np.flatnonzero(self.positive & (vector <= 0))):
                raise ValueError(
                    f"params[{bad[0]}] is a radial alpha and must be positive; got "
                    f"{vector[bad[0]]:g}. model.positive marks such entries."
                )
        return vector


class Coupling(Flow):
    """An additive coupling with parameters."""

    stacked: Any  # its functions, along a leading axis

    @property
    def functions(self) -> tuple[Planar | Radial, ...]:
        """f₁ … fₙ₋₁."""
        return unstack(self.stacked)

    @property
    def dim(self) -> int:
        count, size = jax.tree.leaves(self.stacked)[0].shape
        return (count + 1) * size

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        parts = z.reshape(-1, self.stacked.dim)
        shifts = jax.vmap(lambda f, part: f.forward_point(part)[0])(self.stacked, parts[:-1])
        return jnp.concatenate([parts[0], (parts[1:] + shifts).ravel()]), jnp.zeros((), z.dtype)

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        def undo(previous: Array, step: tuple[Flow, Array]) -> tuple[Array, Array]:
            part = step[1] - step[0].forward_point(previous)[0]
            return part, part

        parts = x.reshape(-1, self.stacked.dim)
        _, rest = jax.lax.scan(undo, parts[0], (self.stacked, parts[1:]))
        return jnp.concatenate([parts[0], rest.ravel()]), jnp.zeros((), x.dtype)


class ModelFlow(Chain):
    """What `FlowModel.compile` returns: a chain that gives its flat vector back."""

    @property
    def params(self) -> Any:
        """The flat parameter vector, in the dtype that it was given."""
        stacks = [layer.stacked for layer in self.layers if isinstance(layer, Coupling)]
        if not stacks:
            return np.zeros(0, np.float32)
        if checks.is_traced(stacks):
            return jnp.concatenate([stacked.params.ravel() for stacked in stacks])
        with jax.enable_x64(True):
            return np.concatenate([np.ravel(stacked.params) for stacked in stacks])
