"""What flows are made of: pytrees of arrays and plain static values, some of them frozen.

A *pytree* is JAX's name for a nested container, and its *leaves* are the arrays inside. A *static*
field is not a leaf: it is built into compiled code, so a new value needs a new compilation.
"""

import dataclasses
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax

from flowlib.runtime.arrays import Tree

Instance = TypeVar("Instance")


class Part(eqx.Module):
    """A flow, or a piece of one such as a network.

    A part's fields hold arrays, other parts, tuples and dicts of those, and static numbers or
    strings. That is what lets `save` write any part. Its class name and field names are its
    file format.

    Arrays are usually held as NumPy's, which keep float64 whatever JAX's precision is. Inside
    compiled code the same fields hold JAX's.
    """

    kinds: ClassVar[dict[str, type["Part"]]] = {}
    """Every subclass, under its name in a saved file. `load` can build only these."""
    retired: ClassVar[tuple[str, ...]] = ()
    """Fields that files of an earlier format hold, and that are no longer needed."""

    # Equinox hashes a method by its object's arrays, which would make `jax.jit(flow.forward)` fail.
    __getattribute__ = object.__getattribute__

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        Part.kinds[kind_of(cls)] = cls

    def check_loaded(self) -> None:
        """Raise ValueError if fields read from a file are invalid or ask for unbounded work."""


def kind_of(cls: type) -> str:
    """A part's name in a saved file. Users' classes are qualified, so that none shadows ours."""
    package, _, _ = cls.__module__.partition(".")
    if package == "flowlib":
        return cls.__name__
    return f"{cls.__module__}.{cls.__qualname__}"


def frozen() -> Any:
    """Declare a field whose arrays training leaves alone, as in `centre: Array = frozen()`."""
    return eqx.field(metadata={"frozen": True})


def added(*, static: bool = False) -> Any:
    """Declare an untrained field that files of an earlier format lack. There it loads as None."""
    return eqx.field(default=None, static=static, metadata={"frozen": not static, "added": True})


def assemble(cls: type[Instance], **fields: object) -> Instance:
    """A part with exactly these fields, without the checks and conversions of its constructor."""
    part = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(part, name, value)
    return part


def trainable_mask(tree: Tree) -> Tree:
    """The same pytree with True at each floating-point leaf outside the frozen fields."""

    def mask_of(node: object) -> Part | bool:
        if not isinstance(node, Part):
            return eqx.is_inexact_array(node)

        fields = {}
        for field in dataclasses.fields(node):
            value = getattr(node, field.name)
            if field.metadata.get("frozen"):
                value = jax.tree.map(lambda _: False, value)
            elif not field.metadata.get("static"):
                value = trainable_mask(value)
            fields[field.name] = value
        return assemble(type(node), **fields)

    return jax.tree.map(mask_of, tree, is_leaf=lambda node: isinstance(node, Part))


def parts_of(tree: object, kind: type[Instance]) -> list[Instance]:
    """The parts of this kind anywhere in a pytree."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]
