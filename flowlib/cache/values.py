"""Turning the values that the cache holds into trees that `save_tree` can write, and back.

In such a tree, a dict with one entry says what kind of value it stands for:

    {"result": (the result's own tree, the coordinates of its target)}
    {"dict": its items, as pairs, since its keys need not be strings}
    {"record": [its module, its class, its fields]}, for a dataclass or a named tuple
"""

import dataclasses
import sys
from typing import Any

import jax
import numpy as np

from flowlib.flows.parts import Part
from flowlib.results import stored
from flowlib.results.result import Result
from flowlib.targets.base import Target


def encode(node: Any) -> object:
    """The tree for a value. Raises TypeError for a value that cannot be stored."""
    kind = type(node)
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        return np.array(node)[()]  # with no axes it becomes a scalar, as it would in a file
    if node is None or kind in (bool, int, float, str):
        return node
    if isinstance(node, Part):
        return jax.tree.map(np.asarray, node)

    if isinstance(node, Result):
        posterior = node.target.posterior
        coordinates = {} if posterior is None else posterior.coordinates()
        return {"result": (stored.to_tree(node), coordinates)}
    if kind in (tuple, list):
        return kind(map(encode, node))
    if kind is dict:
        return {"dict": encode(list(node.items()))}

    names = record_fields(kind)
    if names is None:
        raise TypeError(f"The cache cannot hold a {kind.__name__}.")
    fields = {name: encode(getattr(node, name)) for name in names}
    return {"record": [kind.__module__, kind.__name__, fields]}


def decode(node: object, target: Target | None) -> Any:
    """The value again. A result takes the target of the call that asked for it."""
    match node:
        case tuple() | list():
            return type(node)(decode(item, target) for item in node)
        case {"result": (tree, coordinates)}:
            if target is None:
                raise ValueError("the entry holds a result, and there is no target for it")
            return stored.from_tree(tree).with_unchecked_target(target.in_coordinates(coordinates))
        case {"dict": items}:
            return dict(decode(items, target))
        case {"record": [module, name, fields]}:
            # The class is looked up and checked, so that a file can import and call nothing else.
            kind = vars(sys.modules[module])[name]
            if record_fields(kind) is None:
                raise ValueError("the entry names a class that is not one of flowlib's records")
            return kind(**{field: decode(value, target) for field, value in fields.items()})
    return node


def record_fields(kind: object) -> list[str] | None:
    """The fields of one of flowlib's own dataclasses or named tuples. Otherwise None."""
    if not isinstance(kind, type) or not kind.__module__.startswith("flowlib."):
        return None
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return getattr(kind, "_fields", None)
