"""A user's own Flax network, Linen or NNX: weights that can be saved, and code that cannot."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jax import Array

from flowlib.flows.parts import Part
from flowlib.models.errors import explain

Shapes = Sequence[tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Code:
    """A Linen module or an NNX graph, and how its weights are nested."""

    module: Any
    structure: Any

    def __hash__(self) -> int:
        return hash(self.structure)  # a module that holds a list has no hash

    def __call__(self, leaves: Sequence[Any], arrays: Sequence[Array]) -> Array:
        weights = self.structure.unflatten(leaves)
        batch = [array[None] for array in arrays]
        if isinstance(self.module, linen.Module):
            return jnp.ravel(self.module.apply(weights, *batch))  # type: ignore[arg-type]
        from flax import nnx

        return jnp.ravel(nnx.merge(self.module, weights)(*batch))


class Embedding(Part):
    """The user's network, applied to one observation as a batch of one."""

    weights: tuple[dict[str, Any], ...]
    """One {name: array} for each weight, so that the optimiser can tell which are kernels."""
    code: Code | None = eqx.field(static=True, metadata={"code": True})

    @staticmethod
    def of(key: Array, module: Any, shapes: Shapes) -> tuple["Embedding", int]:
        """A module with its starting weights, and the length of its output."""
        arrays = [np.zeros(shape, np.float32) for shape in shapes]
        try:
            graph, weights = _split(key, module, arrays)
            named, structure = jax.tree.flatten_with_path(weights)
            own = tuple({_name(path): np.asarray(leaf)} for path, leaf in named)
            embedding = Embedding(own, Code(graph, structure))
            return embedding, jax.eval_shape(Embedding.__call__, embedding, arrays).size
        except _Unsuitable:
            raise
        except Exception as error:
            batch = ", ".join(str((1, *shape)) for shape in shapes)
            raise ValueError(explain("embedding", error, f"on a batch shaped {batch}")) from None

    def __call__(self, arrays: Sequence[Array]) -> Array:
        if self.code is None:
            raise ValueError("This flow lacks its embedding. Call flow.with_embedding(network).")
        return self.code(jax.tree.leaves(self.weights), arrays)

    def with_code(self, module: Any, shapes: Shapes, outputs: int) -> "Embedding":
        """These weights, in a module of the architecture that they were trained in."""
        fresh, size = Embedding.of(jax.random.key(0), module, shapes)
        if jax.tree.map(np.shape, fresh.weights) != jax.tree.map(np.shape, self.weights) or (
            size != outputs
        ):
            raise ValueError(
                "embedding's weights have other names or shapes than the saved ones. "
                "Pass the network that the flow was fitted with, built with the same sizes."
            )
        return Embedding(self.weights, fresh.code)


class _Unsuitable(TypeError):
    """A value that cannot be an embedding at all."""


def _split(key: Array, module: Any, arrays: Sequence[np.ndarray]) -> tuple[Any, Any]:
    """A module's code and weights. Linen's are drawn here; NNX's are the ones that it holds."""
    if isinstance(module, linen.Module):
        graph: Any = module
        weights = jax.jit(lambda *args: module.init(*args))(key, *(a[None] for a in arrays))
        stateful = bool(set(weights) - {"params"})
    else:
        from flax import nnx  # slow to import

        if not isinstance(module, nnx.Module):
            raise _Unsuitable(
                "embedding must be an instance of a Flax module, Linen or NNX; "
                f"got a {type(module).__name__}."
            )
        graph, weights, *others = nnx.split(module, nnx.Param, ...)
        stateful = bool(jax.tree.leaves(others))
    if stateful:
        raise _Unsuitable(
            "embedding holds state besides its weights, as batch normalisation and dropout do. "
            "Use LayerNorm, and leave dropout out."
        )
    return graph, weights


def _name(path: Sequence[Any]) -> str:
    return next((str(step.key) for step in reversed(path) if hasattr(step, "key")), "weight")
