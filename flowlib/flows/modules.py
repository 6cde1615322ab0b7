"""A user's Equinox or Flax module: weights that can be saved, and code that cannot.

Equinox, Flax Linen and Flax NNX each hold a network's weights in a different way. `split` takes a
module of any of the three apart, into plain arrays and a `Code`. Training and saving see only the
arrays, and `Code.with_weights` puts the module together again.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import equinox as eqx
import jax
import numpy as np
from flax import linen
from jax import Array
from jax.tree_util import PyTreeDef

from flowlib.flows.parts import Part, frozen, trainable_mask
from flowlib.runtime.arrays import AnyArray

if TYPE_CHECKING:
    from flax import nnx

Module: TypeAlias = Callable[..., Array]
"""A module of Equinox, Linen or NNX, which have no class in common."""
Skeleton: TypeAlias = "linen.Module | eqx.Module | nnx.GraphDef"
"""A module with its arrays taken out."""
Weights: TypeAlias = tuple[dict[str, AnyArray], ...]
"""One {name: array} for each weight, so that the optimiser can tell which are kernels."""
Constants: TypeAlias = tuple[AnyArray, ...]
"""The arrays of an Equinox module that are not trained: integers, and `frozen` fields."""


class UnsuitableModule(TypeError):
    """A value that cannot serve as a network at all."""


@dataclasses.dataclass(frozen=True)
class Code:
    """All of a module but its arrays."""

    module: Skeleton
    structure: PyTreeDef
    """How the weights, and then the constants, are nested in the module."""

    def __hash__(self) -> int:
        return hash(self.structure)  # a module that holds a list has no hash

    def with_weights(self, weights: Weights, constants: Constants = ()) -> Module:
        """The module again, with these arrays."""
        arrays = jax.tree.leaves((weights, constants))
        nested_weights, nested_constants = self.structure.unflatten(arrays)
        if isinstance(self.module, linen.Module):
            return self.module.bind(nested_weights)
        if isinstance(self.module, eqx.Module):
            return eqx.combine(nested_weights, nested_constants, self.module)

        from flax import nnx  # slow to import

        return nnx.merge(self.module, nested_weights)


class _Pieces(NamedTuple):
    """A module taken apart, with its arrays nested as its library nests them."""

    skeleton: Skeleton
    weights: object
    constants: object = None
    has_other_state: bool = False
    """Whether it holds arrays that change when it is called, which a flow has no place for."""


def split(
    argument: str, module: object, key: Array | None, inputs: Sequence[np.ndarray]
) -> tuple[Weights, Constants, Code]:
    """A module's arrays and its code.

    Args:
        argument: The name under which the user passed the module, for errors.
        module: The module. A Linen one that is not bound to weights has them drawn here.
        key: For drawing those.
        inputs: An example of what the module is called with.
    """
    if isinstance(module, linen.Module):
        pieces = _split_linen(argument, module, key, inputs)
    elif isinstance(module, eqx.Module):
        pieces = _split_equinox(module)
    else:
        pieces = _split_nnx(argument, module)
    if pieces.has_other_state:
        raise UnsuitableModule(
            f"{argument} holds state besides its weights, as batch normalisation and dropout do. "
            "Use LayerNorm, and leave dropout out."
        )

    weights = tuple(
        {_weight_name(path): _to_numpy(leaf)}
        for path, leaf in jax.tree.leaves_with_path(pieces.weights)
    )
    constants = tuple(_to_numpy(leaf) for leaf in jax.tree.leaves(pieces.constants))
    structure = jax.tree.structure((pieces.weights, pieces.constants))
    return weights, constants, Code(pieces.skeleton, structure)


def _split_linen(
    argument: str, module: linen.Module, key: Array | None, inputs: Sequence[np.ndarray]
) -> _Pieces:
    is_bound = module.scope is not None
    if is_bound:
        skeleton, variables = module.unbind()
    elif key is not None:
        skeleton = module
        # `jit` would hash the method's module, and one that holds a list has no hash.
        variables = jax.jit(lambda *args: module.init(*args))(key, *inputs)
    else:
        raise UnsuitableModule(
            f"{argument} is a Linen module with no weights. Pass module.bind(variables), or "
            "have them drawn by flows.continuous(key, dim, field=module)."
        )
    other_collections = set(variables) - {"params"}
    return _Pieces(skeleton, variables, has_other_state=bool(other_collections))


def _split_equinox(module: eqx.Module) -> _Pieces:
    weights, rest = eqx.partition(module, trainable_mask(module))
    constants, skeleton = eqx.partition(rest, eqx.is_array)
    return _Pieces(skeleton, weights, constants)


def _split_nnx(argument: str, module: object) -> _Pieces:
    from flax import nnx  # slow to import

    if not isinstance(module, nnx.Module):
        raise UnsuitableModule(
            f"{argument} must be an instance of a Flax module, Linen or NNX; got a "
            f"{type(module).__name__}. A velocity field may also be an Equinox module."
        )
    skeleton, weights, *others = nnx.split(module, nnx.Param, ...)
    return _Pieces(skeleton, weights, has_other_state=bool(jax.tree.leaves(others)))


def check_same_architecture(argument: str, fresh: object, saved: object) -> None:
    """Refuse a module whose arrays, `fresh`, differ in names or shapes from the saved ones."""
    if jax.tree.map(np.shape, fresh) != jax.tree.map(np.shape, saved):
        raise ValueError(
            f"{argument}'s weights have other names or shapes than the saved ones. "
            "Pass the network that the flow was fitted with, built with the same sizes."
        )


class ModuleField(Part):
    """A user's module as a velocity field. It is called as `module(t, x)`, on one point."""

    weights: Weights
    """The arrays that are trained."""
    dim: int = eqx.field(static=True)
    """The number of coordinates."""
    code: Code | None = eqx.field(static=True, metadata={"code": True})
    """It is not saved, so in a loaded field it is None until `with_code` restores it."""
    constants: Constants = frozen()
    """The arrays that are not trained."""

    @staticmethod
    def of(module: Module, dim: int, key: Array | None = None) -> "ModuleField":
        """The field, once the module is seen to give a velocity of the right shape."""
        t = np.zeros((), np.float32)
        x = np.zeros(dim, np.float32)
        try:
            weights, constants, code = split("field", module, key, (t, x))
            field = ModuleField(weights, dim, code, constants)
            shape = jax.eval_shape(ModuleField.__call__, field, t, x).shape
        except UnsuitableModule:
            raise
        except Exception as error:
            first_line, _, _ = str(error).strip().partition("\n")
            raise ValueError(
                f"field raised {type(error).__name__} when called as field(t, x), with a number t "
                f"and one point x of shape ({dim},): {first_line} A network of one vector needs a "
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
        return self.code.with_weights(self.weights, self.constants)

    def __call__(self, t: Array, x: Array) -> Array:
        return self.module(t, x).astype(x.dtype)

    def with_code(self, module: Module) -> "ModuleField":
        """These weights, in a module of the architecture that they were trained in."""
        fresh = ModuleField.of(module, self.dim, jax.random.key(0))  # its weights are discarded
        check_same_architecture(
            "field", (fresh.weights, fresh.constants), (self.weights, self.constants)
        )
        return dataclasses.replace(self, code=fresh.code)


def is_plain_part(field: object) -> bool:
    """Whether a field is a `Part` that `jit` takes as it is, with no function among its leaves."""
    return isinstance(field, Part) and not any(callable(leaf) for leaf in jax.tree.leaves(field))


def _weight_name(path: Sequence[object]) -> str:
    """The last dictionary key on the path to an array, such as Flax's "kernel" or "bias"."""
    for step in reversed(path):
        if hasattr(step, "key"):
            return str(step.key)
    return "weight"


def _to_numpy(array: Array) -> AnyArray:
    """A NumPy array, unless it is being traced and so has no value."""
    return array if isinstance(array, jax.core.Tracer) else np.asarray(array)
