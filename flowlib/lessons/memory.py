"""Keeping what a lesson's cell computed in the disk cache, so that a second visit is quick.

A cell is known by its code and by its inputs. An input is known by the key of the cell that made
it, and so in the end by code and controls alone. Failing that it is known by its value, as the
arguments of `cache.cached` are. Only cells of the packaged notebooks are kept: one that a reader
has edited might read a file or a clock, which no key would show.
"""

import contextlib
import functools
import hashlib
import importlib.resources
import textwrap
import types
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import marimo as mo

from flowlib import cache
from flowlib.cache import keys, values
from flowlib.results.result import Result
from flowlib.storage import identity
from flowlib.targets import Target
from flowlib.widgets import host

# Cells read the widgets' settings. In a checkout their folder is outside the library's own digest.
_WIDGETS = identity.source_digest(host.HERE)
# Markup with any of these refers to live objects of one session.
_LIVE = "<marimo-ui-element", "<marimo-anywidget", "@file/"


class Outcome(NamedTuple):
    """What running a cell leaves."""

    variables: dict[str, object]
    output: object


# Once is enough for a process, and each call looks through the whole cache.
keep_compilations = functools.cache(cache.keep_compilations)


def key(code: str, inputs: Mapping[str, object], origins: Mapping[str, str | None]) -> str | None:
    """A cell's key, or None if it cannot have one.

    Args:
        code: The cell's code.
        inputs: Each variable that it reads. For a control, that is its value.
        origins: For the variables that other cells computed, those cells' keys.
    """
    if textwrap.indent(code, "    ") not in _packaged_code():
        return None
    try:
        known = {name: origins.get(name) or _by_value(inputs[name]) for name in sorted(inputs)}
    except keys.Unidentified:
        return None
    return hashlib.sha256(repr((keys.of_value(code), _WIDGETS, known)).encode()).hexdigest()


def recalled(digest: str, inputs: Mapping[str, object], run: Callable[[], Outcome]) -> Outcome:
    """The outcome that is kept under this key, or else that of `run`, which is then kept."""
    # A saved result holds no model. It gets the cell's target back, if the cell has just one.
    targets = [value for value in inputs.values() if isinstance(value, Target)]
    target = targets[0] if len(targets) == 1 else None
    with contextlib.suppress(KeyError):
        variables, on_device, markup = cache.read(digest, target)
        variables |= {name: jax.device_put(variables[name]) for name in on_device}
        return Outcome(variables, markup and mo.Html(markup))

    variables, output = run()
    markup = None if output is None else mo.as_html(output).text
    is_live = any(sign in (markup or "") for sign in _LIVE)
    if not is_live and (target is not None or not _holds_a_result(variables)):
        on_device = [name for name, value in variables.items() if isinstance(value, jax.Array)]
        with contextlib.suppress(TypeError):  # a function, say, which no file can hold
            cache.write(digest, values.encode((variables, on_device, markup)))
    return Outcome(variables, output)


def _holds_a_result(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_a_result, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Result)


def _by_value(value: object) -> str:
    return value.__name__ if isinstance(value, types.ModuleType) else keys.of_value(value)


@functools.cache
def _packaged_code() -> str:
    """The text of the notebooks as they were shipped.

    In a checkout the packaged files are the ones that a reader edits, so each has to match the
    digest that is listed beside it.
    """
    folder = importlib.resources.files("flowlib.notebooks")
    listed = (folder / "SHA256SUMS").read_text("utf-8").split()
    texts = [file.read_text("utf-8") for file in folder.iterdir() if file.name in listed]
    return "".join(text for text in texts if hashlib.sha256(text.encode()).hexdigest() in listed)
