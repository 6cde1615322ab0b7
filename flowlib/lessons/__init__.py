"""What makes a marimo notebook a lesson: a page that answers at once while its fits run.

marimo runs one cell at a time, so a control that is changed during a fit has to wait for that fit.
After `start`, the cells that use JAX or flowlib run in threads instead. Their code stays ordinary
Python, and runs in the usual way where there is no marimo kernel, as in a script.

This module imports neither JAX nor Matplotlib, so that a page can show its text before they load.
"""

import base64
import html
import importlib.resources

import marimo as mo

from flowlib.lessons.watching import watch
from flowlib.lessons.wording import advice, comparison, span

__all__ = ["advice", "comparison", "cover", "script_button", "span", "start", "watch"]


def start(*, show_code: bool = False) -> mo.Html:
    """Run the notebook's later cells as a lesson. Make this the output of an early cell.

    Args:
        show_code: Whether the app and the export show every cell whose code is visible in the
            editor. Otherwise they show only those that end in `mo.show_code()`.
    """
    if not mo.running_in_notebook():
        return mo.Html("")
    from flowlib.lessons.kernel import Scheduler

    return mo.as_html(Scheduler.installed().open_page(show_code=show_code))


def cover(name: str, caption: str) -> mo.Html:
    """A packaged notebook's picture from the front page, which needs nothing to be computed."""
    picture = importlib.resources.files("flowlib") / "export" / "pictures" / f"{name}.png"
    encoded = base64.b64encode(picture.read_bytes()).decode()
    caption = html.escape(caption)
    return mo.Html(
        '<figure style="margin:0 auto;max-width:480px;text-align:center;font-size:.85rem">'
        f'<img alt="{caption}" style="width:100%" src="data:image/png;base64,{encoded}">'
        f"<figcaption>{caption}</figcaption></figure>"
    )


def script_button(name: str) -> mo.Html:
    """A button that downloads the lesson's visible code, at its present settings, as `name`."""
    if not mo.running_in_notebook():
        return mo.Html("")
    from flowlib.lessons.kernel import Scheduler

    scheduler = Scheduler.installed()
    # A live page writes the script when it is asked. An export has nobody to ask later.
    content = scheduler.script if scheduler.is_live else scheduler.script()
    return mo.download(content, name, "text/x-python", label="This page's code, as a script")
