"""Refusing a prediction in which a group would get another group's fitted effect.

A model that is given the groups' names has to number them: by `.cat.codes`, `np.unique` or
`pd.factorize`. New data hold other names, so the same numbering can give the code 0 to a group that
was fitted as 2. Which numbering a model uses, if any, is found by renaming the groups of the fitted
data, and seeing which renamings change its density.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

import numpy as np

from flowlib.models.arguments import Arguments, Place
from flowlib.models.errors import ModelError
from flowlib.models.model import Model

if TYPE_CHECKING:
    import pandas as pd

Column: TypeAlias = "np.ndarray | pd.Series"
"""The group of each row."""

Group: TypeAlias = str | int
"""A group's name."""

Numbering: TypeAlias = Callable[[Column], list[Group]]
"""Gives a column's groups in the order of their codes."""


def check(fitted: Model, model: Model, values: Mapping[str, np.ndarray]) -> None:
    """Refuse if the model numbers the groups of its new arguments otherwise than the fitted ones.

    Args:
        fitted: The model on the arguments that it was fitted to.
        model: The model on new arguments.
        values: A few draws of each of the fitted model's latents.
    """
    old_columns = _columns(fitted.named_arguments())
    new_columns = _columns(model.named_arguments())
    for place, old in old_columns.items():
        if place not in new_columns:
            continue
        new = new_columns[place]

        # Finding the numbering takes several traces, so first see whether any could go wrong.
        numberings = _by_name, _by_appearance, _by_category
        if not any(_first_clash(numbering, old, new) for numbering in numberings):
            continue

        in_use = _numbering_in_use(fitted, place, old, values)
        if in_use is None:
            continue
        if clash := _first_clash(in_use, old, new):
            raise ModelError(
                f"The model numbers the groups in {place}, and in the new data {clash}. Give the "
                "new data the fitted categories, followed by any new ones, and index by "
                ".cat.codes; or number the groups outside the model."
            )


def _by_name(column: Column) -> list[Group]:
    """The numbering of `np.unique`. Integers go before text, with which they do not compare."""
    return sorted(_by_appearance(column), key=lambda name: (isinstance(name, str), name))


def _by_appearance(column: Column) -> list[Group]:
    """The numbering of `pd.factorize`. Missing values get no code."""
    return [name for name in dict.fromkeys(column.tolist()) if isinstance(name, str | int)]


def _by_category(column: Column) -> list[Group]:
    """The numbering of `.cat.codes`."""
    return column.cat.categories.tolist() if _is_categorical(column) else _by_name(column)


def _first_clash(numbering: Numbering, old: Column, new: Column) -> str | None:
    """Words for the first group in the new column that has another group's code, or a new one."""
    fitted_groups = numbering(old)
    fitted_codes = {name: code for code, name in enumerate(fitted_groups)}
    present = set(new.tolist())  # a category need not have any rows
    for code, name in enumerate(numbering(new)):
        if name not in present:
            continue
        if code < len(fitted_groups) and fitted_groups[code] != name:
            return f"{name!r} gets the code {code}, which was fitted to {fitted_groups[code]!r}"
        if fitted_codes.get(name, code) != code:
            return f"{name!r} gets the code {code}, but was fitted with {fitted_codes[name]}"
    return None


def _numbering_in_use(
    fitted: Model, place: Place, column: Column, values: Mapping[str, np.ndarray]
) -> Numbering | None:
    """How the model numbers a column's groups. None if it goes by their names, or ignores them."""
    changes_density = functools.partial(_changes_density, fitted, place, values)
    names = _by_name(column)
    if len(names) < 2:
        return None

    # New names in the same order leave every numbering as it was. Integers are unevenly spaced, so
    # that a model that uses them as numbers sees a change even if it standardises them.
    new_names: list[Group]
    if isinstance(names[0], str):
        new_names = [f"group {rank:09}" for rank in range(len(names))]
    else:
        new_names = [7 + rank**2 for rank in range(len(names))]
    if changes_density(_renamed(column, names, new_names)):
        return None
    if not changes_density(_as_one_group(column)):
        return None

    if _is_categorical(column):
        with_categories_reversed = column.cat.set_categories(column.cat.categories[::-1])
        if changes_density(with_categories_reversed):
            return _by_category
    if changes_density(_renamed(column, names, new_names[::-1])):
        return _by_name
    return _by_appearance


def _changes_density(
    fitted: Model, place: Place, values: Mapping[str, np.ndarray], column: Column
) -> bool:
    """Whether the fitted model's density changes with another column in this place."""
    arguments = fitted.named_arguments().with_column(place, column)
    try:
        other = Model(fitted.function, arguments)
        return not np.array_equal(other.log_joint(values), fitted.log_joint(values), equal_nan=True)
    except (ValueError, TypeError):  # as when it looks the names up, or sizes a plate by them
        return True


def _renamed(column: Column, names: Sequence[Group], new_names: Sequence[Group]) -> Column:
    renaming = dict(zip(names, new_names, strict=True))
    if isinstance(column, np.ndarray):
        return np.array([renaming.get(name, name) for name in column.tolist()])
    if _is_categorical(column):
        # A category with no rows is renamed too, in case its name is among the new ones.
        unused = {name: f"unused {name}" for name in column.cat.categories}
        return column.cat.rename_categories(unused | renaming)
    return column.map(renaming)


def _as_one_group(column: Column) -> Column:
    """The same column with every row in the first row's group."""
    first = np.zeros(len(column), int)
    if isinstance(column, np.ndarray):
        return column[first]
    return column.iloc[first].set_axis(column.index)


def _is_categorical(column: Column) -> TypeGuard["pd.Series"]:
    return str(column.dtype) == "category"


def _columns(arguments: Arguments) -> dict[Place, Column]:
    """Every column of text, categories or integers among the arguments."""
    found = {}
    for place, column in arguments.columns().items():
        is_array = isinstance(column, np.ndarray) or hasattr(column, "iloc")
        if is_array and column.ndim == 1 and column.dtype.kind in "OUiu":
            found[place] = column
    return found
