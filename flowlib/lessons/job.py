"""One cell's run in a thread of its own."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import marimo as mo

from flowlib.lessons import console, watching
from flowlib.runtime import lazy, progress, stopping
from flowlib.widgets.monitor import Monitor

if TYPE_CHECKING:
    import numpy as np

    from flowlib.lessons.memory import Outcome


class Task(NamedTuple):
    """What a job needs to know of its cell."""

    code: str
    execute: Callable[[], tuple[dict[str, object], object]]
    """Runs the code, and returns the variables that it defined and its output."""
    inputs: Mapping[str, object]
    origins: Mapping[str, str | None]
    """The keys of the cells that computed the inputs. See `memory.key`."""
    only_imports: bool
    is_current: Callable[[], bool]
    """Whether the controls among the inputs still have those values."""
    runs_numpyro: bool
    """Whether it traces a model by NumPyro's own samplers, which is not safe in two threads."""


class Job:
    """Runs a task, shows its progress, and can be stopped.

    Args:
        task: The cell.
        show: Puts something under the cell's code, on the page. None if nobody is watching.
        run_cell: Asks marimo to run the cell again, which collects the outcome or starts afresh.
    """

    def __init__(
        self, task: Task, show: Callable[[object], None] | None, run_cell: Callable[[], None]
    ) -> None:
        self.task = task
        self._show = show
        self._run_cell = run_cell
        self.key: str | None = None
        self.outcome: Outcome | None = None
        self.error: BaseException | None = None
        self.written: list[tuple[str, str]] = []
        """What the cell has printed or warned of: the name of the stream, and the text."""
        self.stopped = False
        """Whether the reader has pressed Stop. The cells that need the outcome go on waiting."""
        self.is_unwatched = False
        """Whether the reader seems to have left."""
        self.has_given_up = False
        """Whether the work has stopped for that reason, which it can do only at a check."""
        self.thread = mo.Thread(target=self._run, daemon=True)
        self._monitor: Monitor | None = None
        self._lock = threading.Lock()
        self.has_ended = False
        self._is_in_background = False

    @property
    def is_superseded(self) -> bool:
        """Whether marimo has queued the cell again, or deleted it, since this job began."""
        return self.thread.should_exit

    def wait(self, seconds: float | None) -> bool:
        """Whether the job ends in this time. If not, it calls `run_cell` when it does."""
        self.thread.join(seconds)
        with self._lock:
            self._is_in_background = not self.has_ended
            return self.has_ended

    def _is_unwanted(self) -> bool:
        self.has_given_up |= self.is_unwatched
        return self.stopped or self.has_given_up or self.is_superseded

    def _run(self) -> None:
        try:
            with stopping.when(self._is_unwanted):
                self.outcome = self._compute()
        except BaseException as error:  # `mo.stop` among them
            if self._is_unwanted():
                return
            self.error = error
        with self._lock:
            self.has_ended = True
            if self._is_in_background and not self.is_superseded:
                self._run_cell()

    def _compute(self) -> "Outcome":
        """The cell's outcome, from the cache or by running it."""
        with lazy.importing:
            from flowlib.lessons import memory
            from flowlib.models.sites import model_lock

            memory.keep_compilations()
        task = self.task
        console.listener.set(self._write)
        if self._show is not None:
            watching.screen.set(self._picture)
            progress.listener.set(lambda text: self._monitored().say(text))

        def run() -> memory.Outcome:
            with contextlib.ExitStack() as locks:
                if task.only_imports:
                    locks.enter_context(lazy.importing)
                if task.runs_numpyro:
                    locks.enter_context(model_lock)
                stopping.check()
                outcome = memory.Outcome(*task.execute())
            # A control may have changed while the code was reading it, and then the key is wrong.
            if not task.is_current():
                raise stopping.Abandoned
            return outcome

        self.key = memory.key(task.code, task.inputs, task.origins)
        return run() if self.key is None else memory.recalled(self.key, task.inputs, run)

    def _write(self, stream: str, text: str) -> None:
        self.written.append((stream, text))
        if self._show is not None and text.strip():
            self._monitored().say(text.strip().splitlines()[-1])

    def _picture(self, step: int, draws: "np.ndarray") -> None:
        self._monitored().draw(step, draws)

    def _monitored(self) -> Monitor:
        """The job's progress line, which appears when there is first something to report."""
        stopping.check()
        with self._lock:
            if self._monitor is None and self._show is not None:
                self._monitor = Monitor(self._pressed)
                self._show(self._monitor)
        assert self._monitor is not None
        return self._monitor

    def _pressed(self) -> None:
        """The progress line's one button, which stops the job or starts it again."""
        if self.stopped:
            self._run_cell()
        elif self._monitor is not None:
            self.stopped = True
            self._monitor.stopped = True
