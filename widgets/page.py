"""The part of a lesson that lives in the browser.

It keeps the reader's choices in the page's address, dims the cells that are out of date, and tells
Python whether the reader is still there.
"""

import weakref
from collections.abc import Iterable

import marimo as mo
import traitlets

from flowlib.widgets.host import HERE, Widget, weakly

Choice = str | list[str]  # a control's choice, by its label or labels

SILENCE = 4  # questions in a row with no answer, after which the reader is taken to have left

# Each session has query parameters of its own, by which its page is found.
_pages: weakref.WeakKeyDictionary[object, "Page"] = weakref.WeakKeyDictionary()


class Page(Widget):
    """A widget with nothing to show."""

    _modules = ("page",)
    waiting: traitlets.List[str] = traitlets.List().tag(sync=True)
    """The cells that are being computed, and those that wait for them. They are dimmed."""
    _style = traitlets.Unicode((HERE / "page.css").read_text(encoding="utf-8")).tag(sync=True)
    _dependants = traitlets.Dict().tag(sync=True)
    """For the id of each control, the cells that depend on it."""
    _heard = traitlets.Int().tag(sync=True)
    """How many changes of a control Python has dealt with."""
    _chosen_here = traitlets.Dict().tag(sync=True)
    """The last choice that Python made for the reader."""

    def __init__(self) -> None:
        super().__init__()
        self.choices: dict[str, Choice] = {}
        """What has been chosen since the page was opened, by the name in the address."""
        # None until the widget is shown, which it may never be.
        self._unanswered: int | None = None
        self.on_msg(weakly(self._answered))
        _pages[mo.query_params()] = self

    @staticmethod
    def current() -> "Page | None":
        """This session's page, if the notebook is a lesson."""
        return _pages.get(mo.query_params())

    def link(self, control: str, cells: Iterable[str]) -> None:
        """Have the browser dim these cells as soon as the control with this id changes."""
        self._dependants = self._dependants | {control: sorted(cells)}

    def acknowledge(self) -> None:
        """Say that a change has been dealt with, so that only the `waiting` stay dimmed."""
        self._heard += 1

    def is_still_open(self) -> bool:
        """Ask the browser whether it is there. False if it has ignored the last few questions.

        A page cannot be relied on to say that it is leaving: the browser may drop its last
        message, crash, or lose its network.
        """
        if self._unanswered is None:
            return True
        self._unanswered += 1
        self.send("Are you there?")
        return self._unanswered <= SILENCE

    def _answered(self) -> None:
        self._unanswered = 0

    def show_in_address(self, name: str, choice: Choice) -> None:
        """Put a choice that Python has made in the address."""
        # A trait is sent only if it changes. With the count, a repeated choice is sent again.
        self._chosen_here = {"name": name, "choice": choice, "after": self._heard}

    def set_state(self, sync_data: dict[str, object]) -> None:
        """Ignore the browser, which has nothing to set."""
