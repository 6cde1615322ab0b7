"""What a widget needs to know about the notebook that runs it."""

import sys


def exporting() -> bool:
    """Whether marimo is running this cell with no browser attached, as it does for an export.

    A cell behind a run button would export empty, so let an export through:

        mo.stop(not (button.value or exporting()))
    """
    marimo = sys.modules.get("marimo")
    return marimo is not None and marimo.running_in_notebook() and not marimo.app_meta().request
