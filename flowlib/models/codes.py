"""Finding a category that pandas has coded as −1, where a model uses the codes as an index.

In Python −1 means the last entry, so such a row silently gets the last group's effect. Many other
uses of −1 are right: a contrast, padding that a mask discards, or the index of a spare entry that
no group has. They are told apart by trying the model with other codes in the place of −1.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from flowlib.models.arguments import Arguments, Place
from flowlib.models.errors import ModelError
from flowlib.models.model import Model

MOST_COLUMNS = 8  # of a plain matrix whose columns are each tried as codes

Values = Mapping[str, np.ndarray]
"""Some numbers for each site."""


class Column(NamedTuple):
    """Whole numbers among a model's arguments, which could be the codes of categories."""

    place: Place
    """Where the value that holds them is."""
    codes: np.ndarray
    """The numbers themselves."""
    recoded: Callable[[int], object]
    """Gives the value that holds them, with another code in the place of each −1."""
    subscript: str = ""
    """What picks them out, if that value is a matrix: "[:, 2]", for example."""


def check(
    model: Model, found: Values, evaluate: Callable[[Model], Values], fitted: Model | None = None
) -> None:
    """Refuse a model in which the code −1 is an index for the same entry as the largest code.

    Args:
        model: The model with the arguments that are to be checked.
        found: What `evaluate` gives for it.
        evaluate: Gives numbers for each site that change whenever its distribution does.
        fitted: For a prediction, the model as fitted. Its codes count towards the largest.
    """
    arguments = model.named_arguments()
    suspects = [column for column in _columns(arguments) if column.codes.min() == -1]
    if not suspects:
        return
    fitted_columns = [] if fitted is None else list(_columns(fitted.named_arguments()))

    def with_code(column: Column, code: int) -> Values | None:
        """What `evaluate` gives with this code in the place of −1, or None if the model fails."""
        changed = arguments.with_column(column.place, column.recoded(code))
        try:
            return evaluate(Model(model.function, changed, predicting=model.predicting))
        except (ValueError, TypeError):  # as when the codes decide the size of a plate
            return None

    for column in suspects:
        last = _largest_code(column, fitted_columns)
        if last < 1 or not _are_equal(found, with_code(column, last)):
            continue

        # The model treats −1 as it does the last code. That is an index, and not a mask or an
        # even function, if the code before the last is different and is the same as −2.
        before_last = with_code(column, last - 1)
        sites = _differing_sites(found, before_last)
        if not sites or not _are_equal(before_last, with_code(column, -2)):
            continue

        row = np.argwhere(np.atleast_1d(column.codes) == -1)[0, 0]
        raise ModelError(
            f"Site {sites[0]!r} uses {column.place}{column.subscript} as an index, and its row "
            f"{row} is −1, which reads the entry of group {last}. pandas gives that code to a "
            "category that is missing or unknown. Drop such rows, or give them a group of their "
            f"own: the code {last + 1}, in a plate that is one longer."
        )


def _largest_code(column: Column, fitted_columns: list[Column]) -> int:
    """The largest code in a column, or in the one that stood in its place in the fit."""
    largest = column.codes.max()
    for fitted in fitted_columns:
        if fitted.place == column.place and fitted.subscript == column.subscript:
            largest = max(largest, fitted.codes.max())
    return int(largest)


def _are_equal(first: Values | None, second: Values | None) -> bool:
    return _differing_sites(first, second) == []


def _differing_sites(first: Values | None, second: Values | None) -> list[str] | None:
    """The sites whose numbers differ, or None if the two cannot be compared."""
    if first is None or second is None or first.keys() != second.keys():
        return None
    return [name for name in first if not np.array_equal(first[name], second[name], equal_nan=True)]


def _columns(arguments: Arguments) -> Iterator[Column]:
    """Every column of categories or of whole numbers among the arguments."""
    for place, value in arguments.columns().items():
        yield from _columns_in(place, value)


def _columns_in(place: Place, value: Any) -> Iterator[Column]:
    if str(getattr(value, "dtype", "")) == "category":
        categorical = getattr(value, "cat", value)  # of a Series, or a bare Categorical
        if len(value):
            codes = np.asarray(categorical.codes)
            yield Column(place, codes, lambda code: value.fillna(categorical.categories[code]))
    elif _is_whole(value):
        codes = np.asarray(value)
        yield Column(place, codes, functools.partial(_recoded, value, codes == -1))

    # A design matrix can hold a column of codes beside its covariates.
    is_matrix = isinstance(value, np.ndarray) and value.ndim == 2
    if is_matrix and 1 < value.shape[1] <= MOST_COLUMNS:
        for index in range(value.shape[1]):
            codes = value[:, index]
            if _is_whole(codes):
                in_column = np.arange(value.shape[1]) == index
                recoded = functools.partial(_recoded, value, (value == -1) & in_column)
                yield Column(place, codes, recoded, subscript=f"[:, {index}]")


def _is_whole(value: object) -> bool:
    """Whether a value holds whole numbers, of a type that can be negative."""
    dtype = getattr(value, "dtype", None)
    is_signed = getattr(dtype, "kind", "O") in "if"
    if not (is_signed or isinstance(value, int | list)):
        return False

    array = np.asarray(value)
    return array.dtype.kind in "if" and array.size > 0 and bool((array == array.round()).all())


def _recoded(value: Any, where: np.ndarray, code: int) -> object:
    """A value of the same type, with this code in these places."""
    if hasattr(value, "axes"):  # a pandas column
        return value.mask(where, code)
    array = np.array(value)
    array[where] = code
    return array.tolist() if isinstance(value, int | list) else array
