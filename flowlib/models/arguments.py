"""A model's arguments: kept as they were given, and converted only where the model needs that.

One model calls `data.group.cat.codes`, and so needs its pandas table as it is. Another multiplies a
list by a latent, and so needs an array. No single conversion suits both, so `Model` finds by trial
which values to convert. The values themselves can be anything, and so have the type `Any`.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from flowlib.runtime import checks, precision, tables

Path = tuple[Hashable, ...]
"""An argument's position or keyword, and then the keys that lead to a value inside it."""


def dotted(path: Path) -> str:
    """A path as a message shows it, such as "data.x"."""
    return ".".join(map(str, path))


class Place(NamedTuple):
    """Where a value is among a model's arguments."""

    path: Path
    """The way to the value, or to the table that holds it."""
    column: Hashable
    """The name of its column, or None if it is not in a table."""

    def __str__(self) -> str:
        if self.column is None:
            return dotted(self.path)
        return f"{dotted(self.path)}[{self.column!r}]"


class Arguments(NamedTuple):
    """What a model is called with."""

    args: tuple[object, ...]
    """The positional arguments."""
    kwargs: dict[str, object]
    """The keyword arguments."""

    @staticmethod
    def of(args: Sequence[object], kwargs: Mapping[str, object] | None) -> "Arguments":
        """A copy of the user's data, so that editing them later cannot change a target."""
        if not isinstance(args, tuple | list):
            raise TypeError("model_args must be a tuple. For one argument write model_args=(y,).")
        if kwargs is None:
            kwargs = {}
        checks.instance("model_kwargs", kwargs, Mapping, "Pass a dict.")

        given = Arguments(tuple(args), dict(kwargs))
        return given.map(lambda _, value: copy.deepcopy(value) if _is_data(value) else value)

    def map(self, function: Callable[[Path, object], object]) -> "Arguments":
        """`function` of each value, inside containers of the same types and in the same order."""
        return Arguments(_map(function, (), self.args), _map(function, (), self.kwargs))

    def values(self) -> dict[Path, Any]:
        """Every value that is not a container. A list of numbers counts as one value."""
        found: dict[Path, object] = {}
        self.map(found.setdefault)
        return found

    def columns(self) -> dict[Place, Any]:
        """The same as `values`, but with each column of a table as a separate value."""
        found = {}
        for path, value in self.values().items():
            for name, column in tables.columns(value).items():
                found[Place(path, name)] = column
        return found

    def with_column(self, place: Place, column: object) -> "Arguments":
        """The arguments with another value in the place of one of their `columns`."""
        changed = tables.with_column(self.values()[place.path], place.column, column)
        return self.map(lambda path, value: changed if path == place.path else value)

    def convertible(self) -> list[Path]:
        """The lists, columns, tables and arrays of objects, which JAX does not take as they are."""
        return [path for path, value in self.values().items() if _is_convertible(value)]

    def converted(self, paths: Collection[Path]) -> "Arguments":
        """The arguments with these values as NumPy arrays."""
        return self.map(lambda path, value: checks.to_numpy(value) if path in paths else value)

    def for_tracing(self, on_device: bool) -> "Arguments":
        """The arguments as the model is to receive them, in the precision that is in force.

        In 64-bit mode, float32 arrays become float64. They hold the same numbers, but arithmetic on
        them no longer rounds to float32.

        Args:
            on_device: Whether NumPy's arrays become JAX's. Only those can be indexed by a traced
                value, such as a discrete latent or the counter of a scan.
        """
        return self.map(lambda _, value: _for_tracing(value, on_device))

    def named(self, model: Callable[..., object]) -> "Arguments":
        """The same arguments, all by keyword if the model's signature allows that."""
        parameters = list(inspect.signature(model).parameters.values())
        names = [
            parameter.name
            for parameter in parameters[: len(self.args)]
            if parameter.kind == parameter.POSITIONAL_OR_KEYWORD
        ]
        if len(names) < len(self.args):
            return self
        return Arguments((), dict(zip(names, self.args, strict=True)) | self.kwargs)


def _map(function: Callable[[Path, object], object], path: Path, node: Any) -> Any:
    # `jax.tree.map` would sort the keys of a dict, and a model can depend on their order.
    if isinstance(node, dict):
        mapped = copy.copy(node)
        for key, value in node.items():
            mapped[key] = _map(function, (*path, key), value)
        return mapped

    if isinstance(node, tuple | list) and not checks.is_number_list(node):
        items = [_map(function, (*path, index), value) for index, value in enumerate(node)]
        is_named_tuple = hasattr(node, "_fields")
        return type(node)(*items) if is_named_tuple else type(node)(items)

    return function(path, node)


def _is_data(value: object) -> bool:
    """Whether a value is a table, a column, an array or a list, which can be edited in place."""
    return hasattr(value, "to_numpy") or isinstance(value, np.ndarray | list)


def _is_convertible(value: object) -> bool:
    if type(value) is np.ndarray:
        return value.dtype == object
    return hasattr(value, "to_numpy") or isinstance(value, list)


def _for_tracing(value: object, on_device: bool) -> object:
    if not isinstance(value, np.ndarray | jax.Array):
        return value
    to_float64 = precision.is_float64() and value.dtype == np.float32

    stays_in_numpy = isinstance(value, np.ndarray) and not on_device
    if checks.is_traced(value) or stays_in_numpy:
        return value.astype(np.float64) if to_float64 else value

    jax_can_hold_it = value.dtype.kind in "biuf" and not np.ma.isMaskedArray(value)
    if not jax_can_hold_it or not (to_float64 or on_device):
        return value
    with jax.ensure_compile_time_eval():  # so that the model can still read its numbers
        return jax.device_put(np.asarray(value, np.float64 if to_float64 else None))
