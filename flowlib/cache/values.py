"""The values that the cache holds, as trees that a file can, in which each dict is a tag."""

import dataclasses
import sys
from typing import Any

import jax
import numpy as np

from flowlib.flows.parts import Part
from flowlib.results import stored
from flowlib.results.result import Result
from flowlib.targets.base import Target


def encode(node: Any) -> Any:
    """Raises TypeError for a value that cannot be stored."""
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        return np.array(node)[()]
    if node is None or type(node) in (bool, int, float, str):
        return node
    if isinstance(node, Part):
        return jax.tree.map(np.asarray, node)
    if isinstance(node, Result):
        coordinates = {} if node.target.posterior is None else node.target.posterior.coordinates()
        return {"result": (stored.to_tree(node), coordinates)}
    if type(node) in (tuple, list):
        return type(node)(map(encode, node))
    if type(node) is dict:
        return {"dict": encode(list(node.items()))}
    if (names := record_fields(type(node))) is None:
        raise TypeError(f"The cache cannot hold a {type(node).__name__}.")
    fields = {name: encode(getattr(node, name)) for name in names}
    return {"record": [type(node).__module__, type(node).__name__, fields]}


def decode(node: Any, target: Target | None) -> Any:
    """The value again. A result takes the target of the call that asked for it."""
    match node:
        case tuple() | list():
            return type(node)(decode(item, target) for item in node)
        case {"result": (tree, coordinates)}:
            if target is None:
                raise ValueError("the entry holds a result, and there is no target for it")
            return stored.from_tree(tree).holding(target.in_coordinates(coordinates))
        case {"dict": items}:
            return dict(decode(items, target))
        case {"record": [module, name, fields]}:
            kind = vars(sys.modules[module])[name]
            if record_fields(kind) is None:
                raise ValueError("the entry names a class that is not one of flowlib's records")
            return kind(**{field: decode(value, target) for field, value in fields.items()})
    return node


def record_fields(kind: Any) -> list[str] | None:
    """The fields of one of flowlib's own dataclasses or named tuples."""
    if not isinstance(kind, type) or not kind.__module__.startswith("flowlib."):
        return None
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return getattr(kind, "_fields", None)
