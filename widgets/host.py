"""What a widget needs to know about the notebook that runs it."""

import base64
import json
import re
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

import anywidget

from flowlib.runtime.progress import in_marimo

HERE = Path(__file__).parent

# Wraps a front end named `widget`, so that it adds its own style sheet when it is shown.
_STYLED = """
export default {
  render(context) {
    context.el.append(Object.assign(document.createElement("style"), { textContent: %s }));
    return widget.render(context);
  },
};
"""

_browser_seen = threading.Event()


class Widget(anywidget.AnyWidget):
    """A widget whose front end is several of the JavaScript modules in this folder."""

    _modules: tuple[str, ...]
    """Their names, each after those that it imports."""
    _sheet = ""
    """The file of its style sheet. As `_css` it would be lost when marimo's editor is reloaded."""

    def __init__(self, **traits: object) -> None:
        # anywidget takes a single module, so these are joined, less their imports of each other.
        sources = [(HERE / f"{name}.js").read_text(encoding="utf-8") for name in self._modules]
        code = re.sub(r'^import .* from "\./.*\n', "", "\n".join(sources), flags=re.MULTILINE)

        if self._sheet:
            style = json.dumps((HERE / self._sheet).read_text(encoding="utf-8"))
            code = code.replace("export default", "const widget =") + _STYLED % style

        if in_marimo():
            # marimo would serve the code as a file that it deletes when the cell runs again, which
            # can be before the browser has fetched it. Jupyter does not accept a data URL.
            encoded = base64.b64encode(code.encode()).decode()
            code = f"data:text/javascript;base64,{encoded}"

        self._esm = code
        super().__init__(**traits)


def weakly(method: Callable[[], object]) -> Callable[..., None]:
    """A handler for a widget's messages that calls a method, but does not keep its object alive.

    ipywidgets keeps every widget for as long as the server runs, and so all that it refers to.
    """
    reference = weakref.WeakMethod(method)

    def handle(widget: object, message: object, buffers: object) -> None:
        living_method = reference()
        if living_method is not None:
            living_method()

    return handle


def exporting() -> bool:
    """Whether marimo is running this cell with no browser attached, as it does for an export.

    A cell behind a run button would export empty, so let an export through:

        mo.stop(not (button.value or exporting()))
    """
    if not in_marimo():
        return False
    # A live session has a request when it runs cells, but none when it handles a widget's message.
    # So a request is remembered, once one has been seen.
    if sys.modules["marimo"].app_meta().request:
        _browser_seen.set()
    return not _browser_seen.is_set()
