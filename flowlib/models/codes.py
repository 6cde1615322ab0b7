"""Finding a category that pandas has coded as −1, where a model uses the codes as an index.

In Python −1 means the last entry, so such a row silently gets the last group's effect. Many other
uses of −1 are right: a contrast, padding that a mask discards, or the index of a spare entry that
no group has. They are told apart by trying the model with other codes in the place of −1.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from flowlib.models.arguments import Arguments, Place
from flowlib.models.errors import ModelError
from flowlib.models.model import Model

MOST_COLUMNS = 8  # of a plain matrix whose columns are each tried as codes

Values = Mapping[str, np.ndarray]  # some numbers for each site


class Column(NamedTuple):
    """Whole numbers among a model's arguments, which could be the codes of categories."""

    codes: np.ndarray
    recoded: Callable[[int], Any]
    """The array or column that holds them, with another code wherever it has −1."""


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
    arguments = model.given.named(model.function)
    columns = _columns_of(arguments)
    suspects = {place: column for place, column in columns.items() if column.codes.min() == -1}
    if not suspects:
        return
    earlier = {} if fitted is None else _columns_of(fitted.given.named(fitted.function))

    def with_code(place: tuple[Place, str], code: int) -> Values | None:
        changed = arguments.with_column(place[0], suspects[place].recoded(code))
        try:
            return evaluate(Model(model.function, changed, predicting=model.predicting))
        except (ValueError, TypeError):  # as when the codes decide the size of a plate
            return None

    for place, column in suspects.items():
        last = int(max(column.codes.max(), earlier.get(place, column).codes.max()))
        if last < 1 or _differing(found, with_code(place, last)) != []:
            continue
        # The model treats −1 as it does the last code. That is an index, and not a mask or an
        # even function, if the code before the last is different and is the same as −2.
        before_last = with_code(place, last - 1)
        if (sites := _differing(found, before_last)) and (
            _differing(before_last, with_code(place, -2)) == []
        ):
            row = np.argwhere(np.atleast_1d(column.codes) == -1)[0, 0]
            raise ModelError(
                f"Site {sites[0]!r} uses {place[0]}{place[1]} as an index, and its row {row} is "
                f"−1, which reads the entry of group {last}. pandas gives that code to a category "
                "that is missing or unknown. Drop such rows, or give them a group of their own: "
                f"the code {last + 1}, in a plate that is one longer."
            )


def _differing(first: Values | None, second: Values | None) -> list[str] | None:
    """The sites whose numbers differ, or None if the two cannot be compared."""
    if first is None or second is None or first.keys() != second.keys():
        return None
    return [name for name in first if not np.array_equal(first[name], second[name], equal_nan=True)]


def _columns_of(arguments: Arguments) -> dict[tuple[Place, str], Column]:
    return {
        (place, subscript): column
        for place, value in arguments.columns().items()
        for subscript, column in _columns(value)
    }


def _columns(value: Any) -> Iterator[tuple[str, Column]]:
    """Each column of whole numbers in one value, with any subscript that picks it out."""
    if str(getattr(value, "dtype", "")) == "category":
        own = getattr(value, "cat", value)
        if len(value):
            yield "", Column(np.asarray(own.codes), lambda code: value.fillna(own.categories[code]))
    elif _is_whole(value):
        array = np.asarray(value)
        yield "", Column(array, lambda code: _recoded(value, array == -1, code))
    if isinstance(value, np.ndarray) and value.ndim == 2 and 1 < value.shape[1] <= MOST_COLUMNS:
        for index in filter(lambda index: _is_whole(value[:, index]), range(value.shape[1])):
            yield f"[:, {index}]", Column(value[:, index], _in_matrix(value, index))


def _is_whole(value: Any) -> bool:
    is_numeric = getattr(getattr(value, "dtype", None), "kind", "O") in "if"
    if not (is_numeric or isinstance(value, int | list)):
        return False
    array = np.asarray(value)
    return array.dtype.kind in "if" and array.size > 0 and bool((array == array.round()).all())


def _recoded(value: Any, where: np.ndarray, code: int) -> Any:
    """A value of the same kind, with this code in these places."""
    if hasattr(value, "axes"):  # a pandas column
        return value.mask(where, code)
    array = np.array(value)
    array[where] = code
    return array.tolist() if isinstance(value, int | list) else array


def _in_matrix(matrix: np.ndarray, index: int) -> Callable[[int], np.ndarray]:
    in_column = np.arange(matrix.shape[1]) == index
    return lambda code: _recoded(matrix, (matrix == -1) & in_column, code)
