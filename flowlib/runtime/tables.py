"""pandas tables: their columns, which are read by name and not by order."""

from collections.abc import Hashable
from typing import Any


def is_table(value: object) -> bool:
    """Whether a value is a `DataFrame`. pandas is slow to import, so this goes by attributes."""
    return hasattr(value, "columns") and hasattr(value, "axes")


def columns(value: Any) -> dict[Hashable, Any]:
    """A table's columns by name. Any other value counts as one column, under the name None."""
    return dict(value.items()) if is_table(value) else {None: value}


def with_column(value: Any, name: Hashable, column: Any) -> Any:
    """A copy of a value, with another column in the place of one of its `columns`."""
    if not is_table(value):
        return column
    table = value.copy()
    table[name] = column
    return table


def column_names(table: Any) -> tuple[str, ...]:
    """The column names of a table, or of one of its rows, if they are distinct strings."""
    names = tuple(table.axes[-1]) if hasattr(table, "axes") else ()
    are_text = all(isinstance(name, str) for name in names)
    return tuple(map(str, names)) if are_text and len(set(names)) == len(names) else ()


def columns_of_draws(draws: Any) -> tuple[str, ...]:
    """`column_names` for many draws. A single column has none: its labels are those of its rows."""
    return column_names(draws) if is_table(draws) else ()


def in_order(argument: str, table: Any, names: tuple[str, ...] | None) -> Any:
    """These columns of a table, in this order. Anything with no names is returned as it is."""
    given = column_names(table)
    if not names or not given:
        return table
    if missing := [name for name in names if name not in given]:
        raise ValueError(
            f"{argument} must have the columns {list(names)}, as in training, but it has no "
            f"{missing[0]!r}. Rename them, or pass .to_numpy() to go by their order."
        )
    return table[list(names)]
