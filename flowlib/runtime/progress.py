"""Showing progress in a terminal, in Jupyter and in marimo.

marimo has displays of its own, and tqdm serves the other two. Neither is imported until it is used.
"""

import contextlib
import contextvars
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

Advance: TypeAlias = Callable[[int, str], None]
"""`advance(steps, note)` moves a bar on by some steps, and sets the note beside it."""

REFRESH = 0.2  # seconds between two updates of a gauge within one stage

listener: contextvars.ContextVar[Callable[[str], None] | None] = contextvars.ContextVar(
    "progress listener", default=None
)
"""If this is set, it is told of progress as lines of text, and no bar is shown."""


@contextlib.contextmanager
def progress(title: str, total: int, show: bool) -> Iterator[Advance]:
    """A progress bar for a run of `total` steps. It is removed when the run ends."""
    tell = listener.get()
    if not show:
        yield lambda steps, note: None

    elif tell is not None:
        done = 0

        def count(steps: int, note: str) -> None:
            nonlocal done
            done += steps
            line = f"{title}: {done:,} of {total:,}"
            tell(f"{line}, {note}" if note else line)

        count(0, "")
        yield count

    elif in_marimo():
        status = sys.modules["marimo"].status
        with status.progress_bar(total=total, title=title, remove_on_exit=True) as bar:
            yield lambda steps, note: bar.update(increment=steps, subtitle=note)

    else:
        from tqdm.auto import tqdm

        with tqdm(total=total, desc=title, leave=False) as bar:

            def advance(steps: int, note: str) -> None:
                bar.update(steps)
                bar.set_postfix_str(note)

            yield advance


@contextlib.contextmanager
def gauge(title: str, show: bool) -> Iterator[Callable[[str, int], None]]:
    """Yield `report(stage, gradients)`, for a run whose length is not known until it ends."""
    last_time = 0.0
    last_stage = ""

    with _status_line(title, show) as write:

        def report(stage: str, gradients: int) -> None:
            nonlocal last_time, last_stage
            if stage != last_stage or time.monotonic() >= last_time + REFRESH:
                write(f"{stage}, {gradients:,} gradients so far")
                last_time = time.monotonic()
                last_stage = stage

        yield report


def in_marimo() -> bool:
    """Whether this code runs in a marimo notebook, which has then imported marimo already."""
    marimo = sys.modules.get("marimo")
    return marimo is not None and marimo.running_in_notebook()


@contextlib.contextmanager
def _status_line(title: str, show: bool) -> Iterator[Callable[[str], object]]:
    """Yield a function that replaces the line's text."""
    tell = listener.get()
    if not show:
        yield lambda text: None

    elif tell is not None:
        yield lambda text: tell(f"{title}: {text}")

    elif in_marimo():
        status = sys.modules["marimo"].status
        with status.spinner(title=title, remove_on_exit=True) as spinner:
            yield lambda text: spinner.update(subtitle=text)

    else:
        from tqdm.auto import tqdm

        with tqdm(desc=title, bar_format="{desc} [{elapsed}]", leave=False) as line:
            yield lambda text: line.set_description_str(f"{title}: {text}")
