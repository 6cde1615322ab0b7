"""marimo controls that keep their choice in the page's address, so a reload or a link has it too.

Each is a choice from a list. Whatever a visitor types into the address is only looked up there.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

import marimo as mo

from flowlib.widgets.page import Choice, Page

Options = Mapping[str, Any] | Sequence[Any]  # values by their labels, or values that are their own
Listener = Callable[[Any], None] | None


def menu(
    name: str, options: Options, default: Any, label: str, on_change: Listener = None
) -> mo.ui.dropdown:
    """A dropdown. `name` is its parameter in the address, and `default` one of its values."""
    values = _labelled(options)
    return mo.ui.dropdown(
        values,
        value=_recalled(name, values, default),
        allow_select_none=False,
        label=_marked(name, label),
        on_change=_remembering(name, values, on_change),
    )


def slider(
    name: str, steps: Sequence[Any], default: Any, label: str, on_change: Listener = None
) -> mo.ui.slider:
    """A slider over some numbers, which reports when it is let go."""
    values = _labelled(steps)
    for text in _given(name):  # a browser may write a number otherwise than Python does
        with contextlib.suppress(ValueError):
            values[text] = steps[list(steps).index(float(text))]
    return mo.ui.slider(
        steps=list(steps),
        value=values[_recalled(name, values, default)],
        label=_marked(name, label),
        show_value=True,
        debounce=True,
        on_change=_remembering(name, values, on_change),
    )


def several(
    name: str, options: Options, default: Sequence[Any], label: str, most: int | None = None
) -> mo.ui.multiselect:
    """A choice of any number of options, up to `most`."""
    values, given = _labelled(options), _given(name)
    kept = [own for own in dict.fromkeys(given) if own in values]
    if not kept and given != [""]:  # which stands for a choice of none
        kept = [_label_of(values, value) for value in default]
    return mo.ui.multiselect(
        values,
        value=kept[:most],
        label=_marked(name, label),
        max_selections=most,
        on_change=lambda chosen: _note(name, [_label_of(values, own) for own in chosen] or [""]),
    )


def row(*controls: Any) -> mo.Html:
    """Controls side by side, wrapping where the page is narrow."""
    return mo.hstack(controls, justify="start", wrap=True, gap=1)


def remember(name: str, choice: Choice) -> None:
    """Put a choice in the address, by its label."""
    _note(name, choice)
    if (page := Page.current()) is not None:
        page.show_in_address(name, choice)


def _note(name: str, choice: Choice) -> None:
    """Keep what the reader has chosen. A lesson's page has put it in the address already."""
    page = Page.current()
    kept = mo.query_params() if page is None else page.choices
    kept[name] = choice


def _given(name: str) -> list[str]:
    page = Page.current()
    choice = (
        mo.query_params().get_all(name)
        if page is None or name not in page.choices
        else page.choices[name]
    )
    return [choice] if isinstance(choice, str) else choice


def _marked(name: str, label: str) -> str:
    """A label that tells `page.js` the control's parameter in the address."""
    return f'<span data-choice="{quote(name, safe="")}">{label}</span>'


def _remembering(name: str, values: Mapping[str, Any], listener: Listener) -> Listener:
    def changed(value: Any) -> None:
        _note(name, _label_of(values, value))
        if listener is not None:
            listener(value)

    return changed


def _labelled(options: Options) -> dict[str, Any]:
    return dict(options) if isinstance(options, Mapping) else {str(own): own for own in options}


def _label_of(values: Mapping[str, Any], value: Any) -> str:
    return next(label for label, own in values.items() if own == value)


def _recalled(name: str, values: Mapping[str, Any], default: Any) -> str:
    return next((own for own in _given(name) if own in values), _label_of(values, default))
