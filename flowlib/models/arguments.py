"""A model's arguments: kept as they were given, and converted only where the model needs that."""

import copy
import inspect
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from flowlib.runtime import checks, precision, tables

Path = tuple[Any, ...]  # an argument's position or keyword, then the keys that lead into it


class Place(NamedTuple):
    """Where a value is among a model's arguments."""

    path: Path
    column: Hashable
    """The name of its column, or None if it is not in a table."""

    def __str__(self) -> str:
        argument = ".".join(map(str, self.path))
        return argument if self.column is None else f"{argument}[{self.column!r}]"


class Arguments(NamedTuple):
    """What a model is called with."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(args: Any, kwargs: Any) -> "Arguments":
        """A copy of the data, so that editing it later cannot change a target."""
        if not isinstance(args, tuple | list):
            raise TypeError("model_args must be a tuple. For one argument write model_args=(y,).")
        checks.instance("model_kwargs", {} if kwargs is None else kwargs, Mapping, "Pass a dict.")
        given = Arguments(tuple(args), dict(kwargs or {}))
        return given.map(lambda _, value: copy.deepcopy(value) if _is_data(value) else value)

    def map(self, function: Callable[[Path, Any], Any]) -> "Arguments":
        """`function` of each value, inside containers of the same types and in the same order."""
        return Arguments(_map(function, (), self.args), _map(function, (), self.kwargs))

    def values(self) -> dict[Path, Any]:
        """Every value that is not a container."""
        found: dict[Path, Any] = {}
        self.map(found.setdefault)
        return found

    def columns(self) -> dict[Place, Any]:
        """The same, but with each column of a table as a value of its own."""
        return {
            Place(path, name): column
            for path, value in self.values().items()
            for name, column in tables.columns(value).items()
        }

    def with_column(self, place: Place, column: Any) -> "Arguments":
        """The arguments with another value in the place of one of their `columns`."""
        changed = tables.with_column(self.values()[place.path], place.column, column)
        return self.map(lambda path, value: changed if path == place.path else value)

    def convertible(self) -> list[Path]:
        """The lists, columns, tables and odd arrays, which JAX does not take as they are."""
        return [path for path, value in self.values().items() if _is_convertible(value)]

    def converted(self, paths: Collection[Path]) -> "Arguments":
        """The arguments with these values as NumPy arrays."""
        return self.map(lambda path, value: checks.to_numpy(value) if path in paths else value)

    def for_tracing(self, on_device: bool) -> "Arguments":
        """In 64-bit mode, float32 arrays become float64: the same numbers, but sums do not round.

        `on_device` makes NumPy's arrays JAX's, which a latent or a scan's counter can index.
        """
        return self.map(lambda _, value: _for_tracing(value, on_device))

    def named(self, model: Callable[..., Any]) -> "Arguments":
        """As many of the arguments as the model's signature allows, by keyword."""
        parameters = list(inspect.signature(model).parameters.values())[: len(self.args)]
        if len(parameters) < len(self.args) or any(
            parameter.kind != parameter.POSITIONAL_OR_KEYWORD for parameter in parameters
        ):
            return self
        names = [parameter.name for parameter in parameters]
        return Arguments((), dict(zip(names, self.args, strict=True)) | self.kwargs)


def _map(function: Callable[[Path, Any], Any], path: Path, node: Any) -> Any:
    # JAX's own tree functions would sort the keys of a dict.
    if isinstance(node, dict):
        mapped = copy.copy(node)
        for key, value in node.items():
            mapped[key] = _map(function, (*path, key), value)
        return mapped
    if isinstance(node, tuple | list) and not checks.is_number_list(node):
        items = [_map(function, (*path, index), value) for index, value in enumerate(node)]
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    return function(path, node)


def _is_data(value: Any) -> bool:
    return hasattr(value, "to_numpy") or isinstance(value, np.ndarray | list)


def _is_convertible(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.dtype == object
    return hasattr(value, "to_numpy") or isinstance(value, list)


def _for_tracing(value: Any, on_device: bool) -> Any:
    if not isinstance(value, np.ndarray | jax.Array):
        return value
    widen = precision.is_float64() and value.dtype == np.float32
    if checks.is_traced(value) or (isinstance(value, np.ndarray) and not on_device):
        return value.astype(np.float64) if widen else value
    if np.ma.isMaskedArray(value) or not (widen or on_device) or value.dtype.kind not in "biuf":
        return value
    with jax.ensure_compile_time_eval():  # so that the model can still read its numbers
        return jax.device_put(np.asarray(value, np.float64 if widen else None))
