"""Keeping what a cell's thread prints or warns of, so that the editor can show it under that cell.

marimo gives `sys.stdout` and `sys.stderr` to whichever cell its kernel is running. Left alone, a
thread's output would go to that other cell, or to the terminal.
"""

import contextvars
import sys
from collections.abc import Callable
from typing import TextIO

# Set in a job's thread. It is called with the name of the stream, and the text.
listener: contextvars.ContextVar[Callable[[str, str], None] | None] = contextvars.ContextVar(
    "console", default=None
)


class _Stream:
    """A standard stream that hands text to the writing thread's listener, if it has one."""

    def __init__(self, name: str, stream: TextIO) -> None:
        self._name = name
        self._stream = stream

    def write(self, text: str) -> int:
        if (listen := listener.get()) is None:
            return self._stream.write(text)
        listen(self._name, text)
        return len(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


def divert() -> None:
    """Wrap the present streams. marimo puts others in their place before and after each cell."""
    for name in ("stdout", "stderr"):
        if not isinstance(stream := getattr(sys, name), _Stream):
            setattr(sys, name, _Stream(name, stream))
