"""marimo controls that keep their choice in the page's address, so a reload or a link has it too.

Each is a choice from a list. Whatever a visitor types into the address is only looked up there, so
it can never ask for a computation that the notebook does not offer.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar
from urllib.parse import quote

import marimo as mo

from flowlib.widgets.page import Choice, Page

Value = TypeVar("Value")

Options: TypeAlias = Mapping[str, Value] | Sequence[Value]
"""Values by their labels, or values that serve as their own labels."""
Listener: TypeAlias = Callable[[Value], None]

NOTHING = [""]  # how the address says that no option is chosen, as against saying nothing


def menu(
    name: str,
    options: Options[Value],
    default: Value,
    label: str,
    on_change: Listener[Value] | None = None,
) -> mo.ui.dropdown:
    """A dropdown.

    Args:
        name: Its parameter in the address.
        options: A dict of values by their labels, or a list of values.
        default: The value that is chosen if the address names none.
        label: The text beside it.
        on_change: Called with each new value.
    """
    values = _labelled(options)
    return mo.ui.dropdown(
        values,
        value=_starting_label(name, values, default),
        allow_select_none=False,
        label=_marked(name, label),
        on_change=_recording(name, values, on_change),
    )


def slider(
    name: str,
    steps: Sequence[float],
    default: float,
    label: str,
    on_change: Listener[float] | None = None,
) -> mo.ui.slider:
    """A slider, which reports when it is let go.

    Args:
        name: Its parameter in the address.
        steps: The numbers that it can be set to.
        default: The one that is chosen if the address names none.
        label: The text beside it.
        on_change: Called with each new value.
    """
    values = _labelled(steps)
    for text in _chosen_labels(name):
        # A browser may write a number otherwise than Python does, such as 1 for 1.0.
        with contextlib.suppress(ValueError):
            index = list(steps).index(float(text))
            values[text] = steps[index]

    return mo.ui.slider(
        steps=list(steps),
        value=values[_starting_label(name, values, default)],
        label=_marked(name, label),
        show_value=True,
        debounce=True,
        on_change=_recording(name, values, on_change),
    )


def several(
    name: str,
    options: Options[Value],
    default: Sequence[Value],
    label: str,
    most: int | None = None,
) -> mo.ui.multiselect:
    """A choice of any number of options.

    Args:
        name: Its parameter in the address.
        options: A dict of values by their labels, or a list of values.
        default: The values that are chosen if the address names none.
        label: The text beside it.
        most: How many may be chosen at once.
    """
    values = _labelled(options)
    given = _chosen_labels(name)
    labels = [text for text in dict.fromkeys(given) if text in values]
    if not labels and given != NOTHING:
        labels = [_label_of(values, value) for value in default]

    def changed(chosen: Sequence[object]) -> None:
        _record(name, [_label_of(values, value) for value in chosen] or list(NOTHING))

    return mo.ui.multiselect(
        values,
        value=labels[:most],
        label=_marked(name, label),
        max_selections=most,
        on_change=changed,
    )


def row(*controls: object) -> mo.Html:
    """Controls side by side, wrapping where the page is narrow.

    Args:
        *controls: Anything that marimo can show.
    """
    return mo.hstack(controls, justify="start", wrap=True, gap=1)


def remember(name: str, choice: Choice) -> None:
    """Put a choice that the notebook has made in the address.

    Args:
        name: The control's parameter in the address.
        choice: The label of the option, or a list of labels.
    """
    _record(name, choice)
    page = Page.current()
    if page is not None:
        page.show_in_address(name, choice)


def _record(name: str, choice: Choice) -> None:
    """Keep what the reader has chosen. A lesson's page has put it in the address already."""
    page = Page.current()
    store = mo.query_params() if page is None else page.choices
    store[name] = choice


def _chosen_labels(name: str) -> list[str]:
    """What has been chosen since the page was opened, or else what its address said."""
    page = Page.current()
    if page is not None and name in page.choices:
        choice = page.choices[name]
    else:
        choice = mo.query_params().get_all(name)
    return [choice] if isinstance(choice, str) else choice


def _starting_label(name: str, values: Mapping[str, object], default: object) -> str:
    offered = (text for text in _chosen_labels(name) if text in values)
    return next(offered, _label_of(values, default))


def _marked(name: str, label: str) -> str:
    """A label that tells `page.js` the control's parameter in the address."""
    return f'<span data-choice="{quote(name, safe="")}">{label}</span>'


def _recording(
    name: str, values: Mapping[str, object], listener: Callable[..., None] | None
) -> Listener[object]:
    """A listener that records each choice, and then passes it on."""

    def changed(value: object) -> None:
        _record(name, _label_of(values, value))
        if listener is not None:
            listener(value)

    return changed


def _labelled(options: Options[Value]) -> dict[str, Value]:
    if isinstance(options, Mapping):
        return dict(options)
    return {str(value): value for value in options}


def _label_of(values: Mapping[str, object], wanted: object) -> str:
    return next(label for label, value in values.items() if value == wanted)
