"""One progress bar for terminals, Jupyter and marimo."""

import contextlib
import sys
from collections.abc import Callable, Iterator

Advance = Callable[[int, str], None]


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
                meter.set_postfix_str(note, refresh=steps == 0)
                meter.update(steps)

            yield advance
