"""Ending work that nobody is waiting for any more.

A thread cannot be killed, so long work checks for itself, before each compiled call, whether it is
still wanted. That ends a job of `threads.parallel` after Ctrl-C, and a notebook's fit once the
reader has changed its settings.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

_reasons: contextvars.ContextVar[tuple[Callable[[], bool], ...]] = contextvars.ContextVar(
    "reasons to stop", default=()
)


class Abandoned(BaseException):
    """The work is no longer wanted. Like Ctrl-C, this passes through `except Exception`."""


@contextlib.contextmanager
def when(is_abandoned: Callable[[], bool]) -> Iterator[None]:
    """Within this block, `check` raises as soon as the function returns True."""
    token = _reasons.set((*_reasons.get(), is_abandoned))
    try:
        yield
    finally:
        _reasons.reset(token)


def check() -> None:
    """Raise `Abandoned` if any enclosing `when` says so."""
    if any(is_abandoned() for is_abandoned in _reasons.get()):
        raise Abandoned
