"""A user's own network that summarises an observation."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.flows import modules
from flowlib.flows.modules import Code, Module, UnsuitableModule, Weights
from flowlib.flows.parts import Part
from flowlib.runtime import checks

Shapes = Sequence[tuple[int, ...]]
"""The shape of each array in one observation."""


class Embedding(Part):
    """The user's Flax network, applied to one observation as a batch of one."""

    weights: Weights
    code: Code | None = eqx.field(static=True, metadata={"code": True})
    """The network without its weights. A file cannot hold code, so this is None after loading."""

    @staticmethod
    def of(key: Array, module: Module, shapes: Shapes) -> tuple["Embedding", int]:
        """A module with its starting weights, and the length of its output."""
        if isinstance(module, eqx.Module):  # which is written for one example, and not a batch
            raise TypeError("embedding must be a Flax module, Linen or NNX; got one of Equinox.")

        observation = [np.zeros(shape, np.float32) for shape in shapes]
        batch = [array[None] for array in observation]
        try:
            weights, _, code = modules.split("embedding", module, key, batch)
            embedding = Embedding(weights, code)
            output = jax.eval_shape(Embedding.__call__, embedding, observation)
        except UnsuitableModule:
            raise
        except Exception as error:
            batch_shapes = ", ".join(str(array.shape) for array in batch)
            message = checks.explain("embedding", error, f"on a batch shaped {batch_shapes}")
            raise ValueError(message) from None
        return embedding, output.size

    def __call__(self, arrays: Sequence[Array]) -> Array:
        if self.code is None:
            raise ValueError("This flow lacks its embedding. Call flow.with_embedding(network).")
        network = self.code.with_weights(self.weights)
        batch = [array[None] for array in arrays]
        return jnp.ravel(network(*batch))

    def with_code(self, module: Module, shapes: Shapes, num_outputs: int) -> "Embedding":
        """These weights, in a module of the architecture that they were trained in."""
        untrained, size = Embedding.of(jax.random.key(0), module, shapes)
        modules.check_same_architecture("embedding", untrained.weights, self.weights)
        if size != num_outputs:
            raise ValueError(
                f"embedding gives {size} numbers, and the one that was saved gave {num_outputs}. "
                "Pass the network that the flow was fitted with."
            )
        return Embedding(self.weights, untrained.code)
