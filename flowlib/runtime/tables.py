"""Reading a pandas table by the names of its columns, and not by their order."""

from typing import Any


def column_names(table: Any) -> tuple[str, ...]:
    """The column names of a table, or of one of its rows, if they are distinct strings."""
    names = tuple(table.axes[-1]) if hasattr(table, "axes") else ()
    are_text = all(isinstance(name, str) for name in names)
    return tuple(map(str, names)) if are_text and len(set(names)) == len(names) else ()


def columns_of_draws(draws: Any) -> tuple[str, ...]:
    """`column_names` for many draws. A single column has none: its labels are those of its rows."""
    return column_names(draws) if hasattr(draws, "columns") else ()


def in_order(argument: str, table: Any, columns: tuple[str, ...] | None) -> Any:
    """These columns of a table, in this order. Anything with no names is returned as it is."""
    given = column_names(table)
    if not columns or not given:
        return table
    if missing := [name for name in columns if name not in given]:
        raise ValueError(
            f"{argument} must have the columns {list(columns)}, as in training, but it has no "
            f"{missing[0]!r}. Rename them, or pass .to_numpy() to go by their order."
        )
    return table[list(columns)]
