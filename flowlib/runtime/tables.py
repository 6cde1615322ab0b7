"""pandas tables, whose columns are read by name and not by order.

pandas is slow to import, so a table is recognised here by its attributes.
"""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar

if TYPE_CHECKING:
    import pandas as pd

Value = TypeVar("Value")


def is_table(value: object) -> TypeGuard["pd.DataFrame"]:
    """Whether a value is a `DataFrame`."""
    return hasattr(value, "columns") and _has_labels(value)


def columns(value: object) -> dict[Hashable, Any]:
    """A table's columns by name. Any other value counts as one column, under the name None."""
    return dict(value.items()) if is_table(value) else {None: value}


def with_column(value: object, name: Hashable, column: object) -> object:
    """A copy of a value, with another column in the place of one of its `columns`."""
    if not is_table(value):
        return column
    table = value.copy()
    table[name] = column
    return table


def column_names(table: object) -> tuple[str, ...]:
    """The column names of a table, or of one of its rows, if they are distinct strings."""
    if not _has_labels(table):
        return ()
    names = tuple(table.axes[-1])
    are_text = all(isinstance(name, str) for name in names)
    if not are_text or len(set(names)) < len(names):
        return ()
    return tuple(map(str, names))


def columns_of_draws(draws: object) -> tuple[str, ...]:
    """`column_names` for many draws. A single column has none: its labels are those of its rows."""
    return column_names(draws) if is_table(draws) else ()


def in_order(argument: str, table: Value, names: tuple[str, ...] | None) -> Value:
    """These columns of a table, in this order. Anything with no names is returned as it is."""
    given = column_names(table)
    if not (names and given and _has_labels(table)):
        return table

    for name in names:
        if name not in given:
            raise ValueError(
                f"{argument} must have the columns {list(names)}, as in training, but it has no "
                f"{name!r}. Rename them, or pass .to_numpy() to go by their order."
            )
    return table[list(names)]


def _has_labels(value: object) -> TypeGuard["pd.DataFrame | pd.Series"]:
    return hasattr(value, "axes")
