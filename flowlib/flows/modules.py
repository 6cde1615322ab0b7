"""A user's own Equinox or Flax module: weights that can be saved, and code that cannot."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from flax import linen
from jax import Array

from flowlib.flows.parts import Part, frozen, trainable_mask

Module = Any  # of Equinox, or of Flax's Linen or NNX, which have no class in common
Weights = tuple[dict[str, Array | np.ndarray], ...]
"""One {name: array} for each weight, so that the optimiser can tell which are kernels."""
Constants = tuple[Array | np.ndarray, ...]
"""The arrays of an Equinox module that are not trained: integers, and `frozen` fields."""


class UnsuitableModule(TypeError):
    """A value that cannot serve as a network at all."""


@dataclasses.dataclass(frozen=True)
class Code:
    """All of a module but its weights, and how those are nested in it."""

    module: Module
    structure: Any

    def __hash__(self) -> int:
        return hash(self.structure)  # a module that holds a list has no hash

    def holding(self, weights: Weights, constants: Constants = ()) -> Callable[..., Array]:
        """The module again, with these arrays."""
        nested, untrained = self.structure.unflatten(jax.tree.leaves((weights, constants)))
        if isinstance(self.module, linen.Module):
            return self.module.bind(nested)
        if isinstance(self.module, eqx.Module):
            return eqx.combine(nested, untrained, self.module)
        from flax import nnx

        return nnx.merge(self.module, nested)


def split(
    argument: str, module: Module, key: Array | None, inputs: Sequence[np.ndarray]
) -> tuple[Weights, Constants, Code]:
    """A module's arrays and its code.

    Args:
        argument: The name under which the user passed the module, for errors.
        module: The module. A Linen one that is not bound to weights has them drawn here.
        key: For drawing those.
        inputs: An example of what the module is called with.
    """
    graph: Module
    has_other_state, untrained = False, None
    if isinstance(module, linen.Module):
        if module.scope is not None:
            graph, weights = module.unbind()
        elif key is not None:
            graph, weights = module, jax.jit(lambda *args: module.init(*args))(key, *inputs)
        else:
            raise UnsuitableModule(
                f"{argument} is a Linen module with no weights. Pass module.bind(variables), or "
                "have them drawn by flows.continuous(key, dim, field=module)."
            )
        has_other_state = bool(set(weights) - {"params"})
    elif isinstance(module, eqx.Module):
        weights, rest = eqx.partition(module, trainable_mask(module))
        untrained, graph = eqx.partition(rest, eqx.is_array)
    else:
        from flax import nnx  # slow to import

        if not isinstance(module, nnx.Module):
            raise UnsuitableModule(
                f"{argument} must be an instance of a Flax module, Linen or NNX, or for a field of "
                f"an Equinox module; got a {type(module).__name__}."
            )
        graph, weights, *others = nnx.split(module, nnx.Param, ...)
        has_other_state = bool(jax.tree.leaves(others))
    if has_other_state:
        raise UnsuitableModule(
            f"{argument} holds state besides its weights, as batch normalisation and dropout do. "
            "Use LayerNorm, and leave dropout out."
        )
    named = tuple(
        {_name(path): _on_host(leaf)} for path, leaf in jax.tree.leaves_with_path(weights)
    )
    constants = tuple(map(_on_host, jax.tree.leaves(untrained)))
    return named, constants, Code(graph, jax.tree.structure((weights, untrained)))


def check_same_architecture(argument: str, fresh: object, saved: object) -> None:
    """Refuse a module that saved weights do not fit."""
    if jax.tree.map(np.shape, fresh) != jax.tree.map(np.shape, saved):
        raise ValueError(
            f"{argument}'s weights have other names or shapes than the saved ones. "
            "Pass the network that the flow was fitted with, built with the same sizes."
        )


class ModuleField(Part):
    """A user's module as a velocity field. It is called as `module(t, x)`, on one point."""

    weights: Weights
    dim: int = eqx.field(static=True)
    code: Code | None = eqx.field(static=True, metadata={"code": True})
    constants: Constants = frozen()

    @staticmethod
    def of(module: Module, dim: int, key: Array | None = None) -> "ModuleField":
        """The field, once the module is seen to give a velocity."""
        t, x = np.zeros((), np.float32), np.zeros(dim, np.float32)
        try:
            weights, constants, code = split("field", module, key, (t, x))
            field = ModuleField(weights, dim, code, constants)
            shape = jax.eval_shape(ModuleField.__call__, field, t, x).shape
        except UnsuitableModule:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"field raised {type(error).__name__} when called as field(t, x), with a number t "
                f"and one point x of shape ({dim},): {cause} A network of one vector needs a "
                "module around it that passes it jnp.append(x, t)."
            ) from error
        if shape != (dim,):
            raise ValueError(f"field must return a velocity of shape ({dim},); got {shape}.")
        return field

    @property
    def module(self) -> Module:
        """The user's module, with the weights that it has now."""
        if self.code is None:
            raise ValueError(
                "This flow's field is a module of your own, whose code a file cannot hold. Pass "
                "that module: flowlib.load(path, field=module)."
            )
        return self.code.holding(self.weights, self.constants)

    def __call__(self, t: Array, x: Array) -> Array:
        return self.module(t, x).astype(x.dtype)

    def with_code(self, module: Module) -> "ModuleField":
        """These weights, in a module of the architecture that they were trained in."""
        fresh = ModuleField.of(module, self.dim, jax.random.key(0))
        check_same_architecture(
            "field", (fresh.weights, fresh.constants), (self.weights, self.constants)
        )
        return dataclasses.replace(self, code=fresh.code)


def is_plain_part(field: object) -> bool:
    """Whether a field is a `Part` that `jit` takes as it is, with no function among its leaves."""
    return isinstance(field, Part) and not any(map(callable, jax.tree.leaves(field)))


def _name(path: Sequence[Any]) -> str:
    return next((str(step.key) for step in reversed(path) if hasattr(step, "key")), "weight")


def _on_host(weight: Array) -> Array | np.ndarray:
    return weight if isinstance(weight, jax.core.Tracer) else np.asarray(weight)
