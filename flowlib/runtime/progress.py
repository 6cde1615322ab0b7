"""One progress bar for terminals, Jupyter and marimo."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

Advance = Callable[[int, str], None]
REFRESH = 0.2  # seconds between two updates of a gauge within one stage


@contextlib.contextmanager
def progress(title: str, total: int, show: bool) -> Iterator[Advance]:
    """Yield `advance(steps, note)`, which moves the bar on and sets the note beside it."""
    marimo = sys.modules.get("marimo")
    if not show:
        yield lambda steps, note: None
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
def gauge(title: str, show: bool) -> Iterator[Callable[[str, int, int], None]]:
    """Yield `report(stage, spent, expected)`, for a run whose length in gradients is a guess."""
    shown, shown_at, last_stage = 0, 0.0, ""

    def report(stage: str, spent: int, expected: int) -> None:
        nonlocal shown, shown_at, last_stage
        if stage == last_stage and time.monotonic() < shown_at + REFRESH:
            return
        steps = max(0, min(99, 100 * spent // max(expected, 1)) * (expected > spent) - shown)
        left = f", about {_rounded(expected - spent):,} to go" if expected > spent else ""
        advance(steps, f"{stage}: {spent:,} gradients{left}")
        shown, shown_at, last_stage = shown + steps, time.monotonic(), stage

    with progress(title, 100, show) as advance:
        yield report


def _rounded(count: int) -> int:
    return round(count, 2 - len(str(count)))
