"""marimo controls that keep their choice in the page's address, so a reload or a link has it too.

Each is a choice from a list. Whatever a visitor types into the address is only looked up there.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import marimo as mo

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
        label=label,
        on_change=_remembering(name, values, on_change),
    )


def slider(
    name: str, steps: Sequence[Any], default: Any, label: str, on_change: Listener = None
) -> mo.ui.slider:
    """A slider over some numbers, which reports when it is let go."""
    values = _labelled(steps)
    return mo.ui.slider(
        steps=list(steps),
        value=values[_recalled(name, values, default)],
        label=label,
        show_value=True,
        debounce=True,
        on_change=_remembering(name, values, on_change),
    )


def several(
    name: str, options: Options, default: Sequence[Any], label: str, most: int | None = None
) -> mo.ui.multiselect:
    """A choice of any number of options, up to `most`."""
    values = _labelled(options)
    kept = [own for own in dict.fromkeys(mo.query_params().get_all(name)) if own in values]
    return mo.ui.multiselect(
        values,
        value=kept[:most] or [_label_of(values, value) for value in default],
        label=label,
        max_selections=most,
        on_change=lambda chosen: remember(name, [_label_of(values, value) for value in chosen]),
    )


def row(*controls: Any) -> mo.Html:
    """Controls side by side, wrapping where the page is narrow."""
    return mo.hstack(controls, justify="start", wrap=True, gap=1)


def remember(name: str, choice: str | list[str]) -> None:
    """Put a choice in the address, by its label."""
    mo.query_params()[name] = choice


def _remembering(name: str, values: Mapping[str, Any], listener: Listener) -> Listener:
    def changed(value: Any) -> None:
        remember(name, _label_of(values, value))
        if listener is not None:
            listener(value)

    return changed


def _labelled(options: Options) -> dict[str, Any]:
    return dict(options) if isinstance(options, Mapping) else {str(own): own for own in options}


def _label_of(values: Mapping[str, Any], value: Any) -> str:
    return next(label for label, own in values.items() if own == value)


def _recalled(name: str, values: Mapping[str, Any], default: Any) -> str:
    given = mo.query_params().get_all(name)
    return next((own for own in given if own in values), _label_of(values, default))
