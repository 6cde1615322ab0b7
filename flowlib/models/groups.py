"""Refusing a prediction in which a group would get another group's fitted effect.

A model that is given the groups' names has to number them: by `.cat.codes`, `np.unique` or
`pd.factorize`. New data hold other names, so the same numbering can give the code 0 to a group that
was fitted as 2. Which numbering a model uses, if any, is found by renaming the groups of the fitted
data, and seeing which changes its density notices.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from flowlib.models.arguments import Arguments, Place
from flowlib.models.errors import ModelError
from flowlib.models.model import Model

Column = Any  # a NumPy vector, or a pandas column
Numbering = Callable[[Column], list[Hashable]]  # a column's groups, in the order of their codes


def check(fitted: Model, model: Model, values: Mapping[str, np.ndarray]) -> None:
    """Refuse if the model numbers the groups of its new arguments otherwise than the fitted ones.

    `values` holds a few draws of each of the fitted model's latents.
    """
    before, after = (_columns(own.given.named(own.function)) for own in (fitted, model))
    for place in (place for place in before if place in after):
        old, new = before[place], after[place]
        numberings = _by_name, _by_appearance, _by_category
        if not any(_first_clash(own(old), own(new), new) for own in numberings):
            continue
        numbering = _numbering_in_use(fitted, place, old, values)
        if numbering and (clash := _first_clash(numbering(old), numbering(new), new)):
            raise ModelError(
                f"The model numbers the groups in {place}, and in the new data {clash}. Give the "
                "new data the fitted categories, followed by any new ones, and index by "
                ".cat.codes; or number the groups outside the model."
            )


def _by_name(column: Column) -> list[Hashable]:
    return sorted(_by_appearance(column), key=lambda name: (isinstance(name, str), name))


def _by_appearance(column: Column) -> list[Hashable]:
    return [name for name in dict.fromkeys(column.tolist()) if isinstance(name, str | int)]


def _by_category(column: Column) -> list[Hashable]:
    return column.cat.categories.tolist() if _is_categorical(column) else _by_name(column)


def _first_clash(fitted: list[Hashable], now: list[Hashable], column: Column) -> str | None:
    """Words for a group in this column whose code was another group's, or that has a new code."""
    present, codes = set(column.tolist()), {name: code for code, name in enumerate(fitted)}
    for code, name in enumerate(now):
        if name in present and code < len(fitted) and fitted[code] != name:
            return f"{name!r} gets the code {code}, which was fitted to {fitted[code]!r}"
        if name in present and codes.get(name, code) != code:
            return f"{name!r} gets the code {code}, but was fitted with {codes[name]}"
    return None


def _numbering_in_use(
    fitted: Model, place: Place, column: Column, values: Mapping[str, np.ndarray]
) -> Numbering | None:
    """How the model numbers a column's groups. None if it goes by their names, or ignores them."""
    notices = functools.partial(_notices, fitted, place, values)
    names = _by_name(column)
    if len(names) < 2:
        return None
    # Other names in the same order, and unevenly spaced, so that no formula is blind to them.
    others: list[Hashable] = [7 + rank**2 for rank in range(len(names))]
    if isinstance(names[0], str):
        others = [f"group {rank:09}" for rank in range(len(names))]
    if notices(_renamed(column, dict(zip(names, others, strict=True)))):
        return None
    if not notices(_as_one_group(column)):
        return None
    if _is_categorical(column) and notices(column.cat.set_categories(column.cat.categories[::-1])):
        return _by_category
    reversed_names = dict(zip(names, others[::-1], strict=True))
    return _by_name if notices(_renamed(column, reversed_names)) else _by_appearance


def _notices(fitted: Model, place: Place, values: Mapping[str, np.ndarray], column: Column) -> bool:
    """Whether the fitted model's density changes with another column in this place."""
    arguments = fitted.given.named(fitted.function).with_column(place, column)
    try:
        other = Model(fitted.function, arguments)
        return not np.array_equal(other.log_joint(values), fitted.log_joint(values), equal_nan=True)
    except (ValueError, TypeError):  # as when it looks the names up, or sizes a plate by them
        return True


def _renamed(column: Column, names: Mapping[Hashable, Hashable]) -> Column:
    if isinstance(column, np.ndarray):
        return np.array([names.get(name, name) for name in column.tolist()])
    if _is_categorical(column):
        unused = {name: f"unused {name}" for name in column.cat.categories}
        return column.cat.rename_categories(unused | dict(names))
    return column.map(names)


def _as_one_group(column: Column) -> Column:
    """The same column with every row in the first row's group."""
    first = np.zeros(len(column), int)
    if isinstance(column, np.ndarray):
        return column[first]
    return column.iloc[first].set_axis(column.index)


def _is_categorical(column: Column) -> bool:
    return str(column.dtype) == "category"


def _columns(arguments: Arguments) -> dict[Place, Column]:
    """Every column of text, categories or integers among the arguments."""
    found = {}
    for place, column in arguments.columns().items():
        is_array = isinstance(column, np.ndarray) or hasattr(column, "iloc")
        if is_array and column.ndim == 1 and column.dtype.kind in "OUiu":
            found[place] = column
    return found
