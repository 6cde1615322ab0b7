"""One progress bar for terminals, Jupyter and marimo."""

import contextlib
import contextvars
import sys
import time
from collections.abc import Callable, Iterator

Advance = Callable[[int, str], None]
REFRESH = 0.2  # seconds between two updates of a gauge within one stage

# Whoever sets this is told of progress, as a line of text, in place of any bar.
listener: contextvars.ContextVar[Callable[[str], None] | None] = contextvars.ContextVar(
    "progress listener", default=None
)


@contextlib.contextmanager
def progress(title: str, total: int, show: bool) -> Iterator[Advance]:
    """Yield `advance(steps, note)`, which moves the bar on and sets the note beside it."""
    marimo = sys.modules.get("marimo")
    if not show:
        yield lambda steps, note: None
    elif (tell := listener.get()) is not None:
        done = 0

        def count(steps: int, note: str) -> None:
            nonlocal done
            done += steps
            tell(f"{title}: {done:,} of {total:,}" + (f", {note}" if note else ""))

        count(0, "")
        yield count
    elif marimo is not None and marimo.running_in_notebook():
        with marimo.status.progress_bar(total=total, title=title, remove_on_exit=True) as bar:
            yield lambda steps, note: bar.update(increment=steps, subtitle=note)
    else:
        from tqdm.auto import tqdm

        with tqdm(total=total, desc=title, leave=False) as meter:

            def advance(steps: int, note: str) -> None:
                meter.update(steps)
                meter.set_postfix_str(note)

            yield advance


@contextlib.contextmanager
def gauge(title: str, show: bool) -> Iterator[Callable[[str, int], None]]:
    """Yield `report(stage, gradients)`, for a run whose length is not known until it ends."""
    shown_at, last_stage = 0.0, ""

    def report(stage: str, gradients: int) -> None:
        nonlocal shown_at, last_stage
        if stage != last_stage or time.monotonic() >= shown_at + REFRESH:
            write(f"{stage}, {gradients:,} gradients so far")
            shown_at, last_stage = time.monotonic(), stage

    with _status_line(title, show) as write:
        yield report


@contextlib.contextmanager
def _status_line(title: str, show: bool) -> Iterator[Callable[[str], object]]:
    """Yield a function that replaces the line's text."""
    marimo = sys.modules.get("marimo")
    if not show:
        yield lambda text: None
    elif (tell := listener.get()) is not None:
        yield lambda text: tell(f"{title}: {text}")
    elif marimo is not None and marimo.running_in_notebook():
        with marimo.status.spinner(title=title, remove_on_exit=True) as spinner:
            yield lambda text: spinner.update(subtitle=text)
    else:
        from tqdm.auto import tqdm

        with tqdm(desc=title, bar_format="{desc} [{elapsed}]", leave=False) as line:
            yield lambda text: line.set_description_str(f"{title}: {text}")
