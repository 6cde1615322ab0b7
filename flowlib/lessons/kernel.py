"""Running a notebook's long cells in threads. All that leans on marimo's internals is here.

marimo's kernel visits each cell that has to run, in order. On a visit to a long cell the scheduler
starts a `Job` and tells marimo to skip the cell. It skips the cells that depend on that one too,
and they keep their old output, dimmed. The kernel is then free for other cells, for controls and
for widgets. When the job ends, the cell is marked as stale. On that second visit it is given the
job's variables and output, as if it had just run, and the cells that depend on it follow.

A control that changes makes marimo queue the cells that depend on it, which stops their jobs.
"""

import asyncio
import functools
import gc
import sys
import time
import types
from collections.abc import Mapping

import marimo as mo
from marimo import _output
from marimo._ast.cell import CellImpl
from marimo._messaging.context import EXECUTION_CTX
from marimo._plugins.ui._core.ui_element import UIElement
from marimo._runtime import dataflow
from marimo._runtime.cell_lifecycle_registry import CellLifecycleRegistry
from marimo._runtime.context import get_context
from marimo._runtime.context.kernel_context import KernelRuntimeContext
from marimo._runtime.exceptions import MarimoRescheduleError, MarimoRuntimeException
from marimo._runtime.executor.executor import DefaultExecutor
from marimo._runtime.runner.scheduler import SequentialScheduler
from marimo._types.ids import CellId_t

from flowlib.lessons import console, listing
from flowlib.lessons.job import Job, Task
from flowlib.widgets.host import exporting
from flowlib.widgets.page import Page

# A cell that uses any of these packages may be slow, and is known to be safe in a thread. Any other
# stays in the kernel's own thread, as one with a database connection must.
THREADED = frozenset({"diffrax", "flax", "flowlib", "jax", "jaxlib", "numpyro", "optax"})
# A cell whose code has any of these words also stays in the kernel's thread, because marimo keeps
# controls and output by thread.
UNTHREADED = (
    *("mo.ui.", "mo.state(", "mo.output.", "plt."),  # controls, state and piecemeal output
    *("choices", "downloads.", "script_button("),  # flowlib's own controls
)
# Controls whose value may be written into a listing. A text box is left out: it may be a password.
LISTED = (
    mo.ui.checkbox, mo.ui.dropdown, mo.ui.multiselect, mo.ui.number, mo.ui.radio, mo.ui.slider,
    mo.ui.switch,
)  # fmt: skip
# These run a model on NumPyro's stack of handlers, which all threads share.
NUMPYRO_RUNNERS = "numpyro.infer", "numpyro.handlers"
INSTANT = 0.005  # seconds; a job that ends so soon needs no second visit
REPLY = 0.5  # seconds that are allowed for the editor to hear that its request was accepted
HEARTBEAT = 1.0  # seconds between checks that somebody is still waiting for the jobs
# New objects between two of Python's searches for cyclic garbage. Tracing makes millions, and at
# the usual 700 those searches take about a twelfth of a lesson's time.
GC_THRESHOLD = 50_000


class Scheduler(DefaultExecutor):
    """The executor of one session's cells."""

    def __init__(self, context: KernelRuntimeContext) -> None:
        self.context = context
        self.graph = context.graph
        self.is_live = not exporting()
        self.is_editor = mo.app_meta().mode == "edit"
        self.shows_code = False
        self.has_read_a_control = False
        """Whether any cell of the run that is under way has."""
        self.page: Page | None = None
        self.last_run: str | None = None
        self.reply_due = 0.0
        """When the editor should have heard that its latest request was accepted."""
        self.jobs: dict[CellId_t, Job] = {}
        self.owned: dict[CellId_t, CellLifecycleRegistry] = {}
        """The widgets and files that each job has made. A second visit would close them."""
        self.keys: dict[CellId_t, str | None] = {}
        """The cache key of each cell whose job has been collected. See `memory.key`."""

    @staticmethod
    def installed() -> "Scheduler":
        """This session's scheduler, which takes over from marimo's executor at the first call."""
        context = get_context()
        assert isinstance(context, KernelRuntimeContext)
        executor = vars(context._kernel._executor)  # the run that is under way holds it already
        if "execute_cell_async" not in executor:
            _stand_in_for_the_plotting_backend()
            gc.set_threshold(GC_THRESHOLD)
            executor["execute_cell_async"] = Scheduler(context).execute_cell_async
        return executor["execute_cell_async"].__self__

    def open_page(self, *, show_code: bool) -> Page:
        """The widget that looks after the whole page in the browser."""
        self.shows_code = show_code
        self.page = Page()
        if self.is_live and not self.is_editor:  # whose session and work outlive its page
            self._check_for_reader()
        return self.page

    def script(self) -> bytes:
        """The visible cells, at the present settings."""
        variables = self.context.globals
        return script_of(self.graph, variables, _values(variables, LISTED)).encode()

    async def execute_cell_async(self, cell: CellImpl, glbls: dict[str, object]) -> object:
        """marimo's visit to a cell."""
        cell_id = cell.cell_id
        inputs = self._inputs(cell, glbls)
        is_requested = await self._begins_a_requested_run()
        self.keys.pop(cell_id, None)
        self._divert_console()
        asyncio.get_running_loop().call_soon(self._report)  # which is once this run is over
        self.has_read_a_control |= any(isinstance(glbls.get(n), UIElement) for n in cell.refs)

        # A job from an earlier visit counts only if it has ended, with this code and these inputs.
        job = self.jobs.pop(cell_id, None)
        if job is not None and not self.is_live:
            job.wait(None)
        if job is not None and not _can_collect(job, cell, inputs):
            self.owned.pop(cell_id).dispose(cell_id, deletion=False)
            job = None

        is_waiting_for_inputs = not self.graph.ancestors(cell_id).isdisjoint(self._unfinished())
        if is_waiting_for_inputs:
            has_new_output = self._show_code(cell, glbls) or is_requested
            raise self._skipped(cell, keeps_output=not has_new_output)

        if job is None and not self._is_threaded(cell, glbls):
            output = await super().execute_cell_async(cell, glbls)
            self._note_controls(cell, glbls)
            return self._with_code(cell, glbls, output)

        if job is None:
            may_show_progress = self._show_code(cell, glbls) or not cell.config.hide_code
            job = self._start(cell, glbls, inputs)
            if not job.wait(REPLY if is_requested else INSTANT):
                self.jobs[cell_id] = job
                raise self._skipped(cell, keeps_output=not (may_show_progress or is_requested))
        return self._with_code(cell, glbls, self._collect(job, cell, glbls))

    async def _begins_a_requested_run(self) -> bool:
        """Whether this is the first visit since the reader pressed Run in the editor.

        marimo forgets a run once no cell's output belongs to it. If that happens before the editor
        has had the reply to its request, it shows those cells as queued until it is reloaded. So
        this visit never keeps an old output, and the next run waits a little for that reply.
        """
        visit = EXECUTION_CTX.get()
        assert visit and visit.attempt
        if visit.attempt.run_id == self.last_run:
            return False
        self.last_run = visit.attempt.run_id
        if (early := self.reply_due - time.monotonic()) > 0:
            await asyncio.sleep(early)
        request = mo.app_meta().request
        if request is None or not str(request.url["path"]).endswith("/runs"):
            return False
        self.reply_due = time.monotonic() + REPLY
        return True

    def _start(self, cell: CellImpl, glbls: dict[str, object], inputs: dict[str, object]) -> Job:
        """Begin to run a cell in a thread."""
        cell_id = cell.cell_id
        namespace = dict(glbls)  # a copy, since marimo deletes the inputs if they change

        def execute() -> tuple[dict[str, object], object]:
            with get_context().provide_ui_ids(str(cell_id)):
                output = self.execute_cell(cell, namespace)
                # Drawing a figure is slow too, so that is done here and not in the kernel's thread.
                is_shown = output is not None and not listing.is_marked(cell.code)
                markup = mo.as_html(output) if is_shown else None
            variables = {name: namespace[name] for name in cell.defs if name in namespace}
            return variables, markup

        def show(monitor: object) -> None:
            framed = mo.Html(f'<div class="flowlib-progress">{mo.as_html(monitor).text}</div>')
            mo.output.replace(self._with_code(cell, namespace, framed, is_final=False))

        computed = [name for name in inputs if not isinstance(glbls[name], UIElement)]
        origins = {name: self.keys.get(self._defining_cell(name).cell_id) for name in computed}
        task = Task(
            cell.code,
            execute,
            inputs,
            origins,
            only_imports=cell.import_workspace.is_import_block,
            is_current=lambda: _is_same(inputs, self._inputs(cell, namespace)),
            runs_numpyro=self._runs_numpyro(cell, glbls),
        )
        job = Job(task, show if self.is_live else None, functools.partial(self._run_again, cell_id))
        self.owned[cell_id] = CellLifecycleRegistry()
        assert job.thread._marimo_ctx is not None
        job.thread._marimo_ctx.cell_lifecycle_registry = self.owned[cell_id]
        job.thread.start()
        return job

    def _collect(self, job: Job, cell: CellImpl, glbls: dict[str, object]) -> object:
        """Hand marimo a finished job's variables, widgets and output, or raise its error."""
        for item in self.owned.pop(cell.cell_id).registry.get(cell.cell_id, ()):
            self.context.cell_lifecycle_registry.inject(cell.cell_id, item)
        for stream, text in job.written:
            getattr(sys, stream).write(text)
        if isinstance(job.error, MarimoRuntimeException):
            raise job.error
        if job.outcome is None:
            raise MarimoRuntimeException from job.error
        glbls.update(job.outcome.variables)
        self.keys[cell.cell_id] = job.key
        return job.outcome.output

    def _skipped(self, cell: CellImpl, *, keeps_output: bool) -> MarimoRescheduleError:
        """The signal that leaves a cell for later, with its old output or with its new one."""
        run = self.context.active_scheduler
        visit = EXECUTION_CTX.get()
        assert isinstance(run, SequentialScheduler) and visit and visit.attempt
        if not self.is_live:  # an export ends with this run, so later must be within it
            run.cells_to_run.append(cell.cell_id)
        elif keeps_output:
            visit.attempt.supersede()
        return MarimoRescheduleError()

    def _show_code(self, cell: CellImpl, glbls: Mapping[str, object]) -> bool:
        """Show a cell's code ahead of its outcome. Returns False if the code is not shown."""
        if (code := self._with_code(cell, glbls, None)) is not None:
            mo.output.replace(code)
        return code is not None

    def _with_code(
        self, cell: CellImpl, glbls: Mapping[str, object], output: object, *, is_final: bool = True
    ) -> object:
        """The output under the cell's code, if that is to be shown."""
        is_marked = listing.is_marked(cell.code)
        editor_shows_it = self.is_editor and self.is_live
        is_listed = self.shows_code and not cell.config.hide_code and not editor_shows_it
        if not is_marked and not is_listed:
            return output

        code = listing.block(listing.with_values(cell.code, _values(glbls, LISTED)))
        # A marked cell's own output is marimo's listing of it, which this one replaces.
        if output is None or (is_final and is_marked):
            return code
        return mo.vstack([code, output])

    def _inputs(self, cell: CellImpl, glbls: Mapping[str, object]) -> dict[str, object]:
        """The notebook's variables that a cell reads, with each control as its value."""
        names = (name for name in cell.refs if name in self.graph.definitions and name in glbls)
        found = {name: glbls[name] for name in names}
        return found | _values(found, UIElement)

    def _is_threaded(self, cell: CellImpl, glbls: Mapping[str, object]) -> bool:
        # The end of a job runs every stale cell, which marimo's lazy mode is there to prevent.
        if self.context.lazy or cell.is_coroutine():
            return False
        packages = {module.partition(".")[0] for module in self._modules(cell, glbls)}
        return bool(packages & THREADED) and not any(words in cell.code for words in UNTHREADED)

    def _runs_numpyro(self, cell: CellImpl, glbls: Mapping[str, object]) -> bool:
        """Whether the cell, or a function that it reaches, names any of `NUMPYRO_RUNNERS`."""
        texts = [cell.code, *self._modules(cell, glbls)]
        for name in self._reached(cell) & self.graph.definitions.keys():
            home = self._defining_cell(name)
            if home.variable_data[name][-1].kind in ("function", "class"):
                texts.append(home.code)
        is_named = any(name in text for name in NUMPYRO_RUNNERS for text in texts)
        return is_named and not cell.import_workspace.is_import_block

    def _defining_cell(self, name: str) -> CellImpl:
        return self.graph.cells[min(self.graph.definitions[name])]

    def _reached(self, cell: CellImpl) -> set[str]:
        """The variables that a cell reads, even through the notebook's functions and classes."""
        return self.graph.get_transitive_references(
            set(cell.refs), predicate=lambda name, data: data.kind in ("function", "class")
        )

    def _modules(self, cell: CellImpl, glbls: Mapping[str, object]) -> set[str]:
        """The modules of all that a cell imports or reaches."""
        reached = (_home(glbls[name]) for name in self._reached(cell) if name in glbls)
        return {*cell.imported_namespaces, *reached}

    def _note_controls(self, cell: CellImpl, glbls: Mapping[str, object]) -> None:
        """Tell the browser which cells each new control affects, so that it can dim them itself."""
        if self.page is None:
            return
        for name in cell.defs:
            for control in _controls_in(glbls.get(name)):
                readers = self.graph.get_referring_cells(name, "python")
                self.page.link(control._id, dataflow.transitive_closure(self.graph, set(readers)))

    def _divert_console(self) -> None:
        if self.is_editor:  # an app shows no console, and its visitors share one process
            self.context.globals.setdefault("print", print)  # or marimo would put in its own
            console.divert()

    def _run_again(self, cell_id: CellId_t) -> None:
        if self.is_live and cell_id in self.graph.cells:
            self.graph.cells[cell_id].set_stale(True)
            self.context._kernel._execute_stale_cells_callback()

    def _check_for_reader(self) -> None:
        """Stop the jobs while the page does not answer, and start them again if it does.

        The timer is the kernel's own, so time that it spends in a cell does not count as silence.
        """
        asyncio.get_running_loop().call_later(HEARTBEAT, self._check_for_reader)
        if self.page is None or not (jobs := self._unfinished()):
            return
        is_open = self.page.is_still_open()
        for cell_id, job in jobs.items():
            job.is_unwatched = not is_open
            if is_open and job.has_given_up and not job.stopped:
                self._run_again(cell_id)

    def _unfinished(self) -> dict[CellId_t, Job]:
        """The jobs whose outcomes marimo is still waiting for."""
        return {cell_id: job for cell_id, job in self.jobs.items() if not job.is_superseded}

    def _report(self) -> None:
        """At the end of a run, tell the page which cells are out of date."""
        self._divert_console()
        if self.page is not None:
            running = set(self._unfinished())
            self.page.waiting = sorted(dataflow.transitive_closure(self.graph, running))
            if self.has_read_a_control:
                self.page.acknowledge()
            self.has_read_a_control = False


def script_of(
    graph: dataflow.DirectedGraph, variables: Mapping[str, object], controls: Mapping[str, object]
) -> str:
    """A notebook's visible cells as one Python file, at these values of its controls."""
    order = dataflow.topological_sort(graph, list(graph.cells))
    cells = [graph.cells[cell_id] for cell_id in order]
    visible = [cell for cell in cells if not cell.config.hide_code]
    read = {name for cell in visible for name in cell.refs if name in graph.definitions}
    made = {name for cell in visible for name in cell.defs}
    from_hidden_cells = (read & variables.keys()) - made - controls.keys()
    given = {name: variables[name] for name in sorted(from_hidden_cells)}
    return listing.script([cell.code for cell in visible], controls, given)


def _stand_in_for_the_plotting_backend() -> None:
    """Let Matplotlib be imported in a thread while the kernel runs other cells.

    Once that import has begun, marimo calls its own backend after every cell, and abandons the
    run if the backend is only half imported. The real one replaces this if a cell uses pyplot.
    """
    vars(_output).setdefault("mpl", types.SimpleNamespace(close_figures=lambda: None))


def _can_collect(job: Job, cell: CellImpl, inputs: Mapping[str, object]) -> bool:
    """Whether a job has ended, and its cell and inputs are still those that it ran with."""
    return job.has_ended and job.task.code == cell.code and _is_same(job.task.inputs, inputs)


def _is_same(first: object, second: object) -> bool:
    """Whether two values are one object. A widget's value is a new dict of the same objects."""
    if isinstance(first, dict) and isinstance(second, dict) and first is not second:
        return first.keys() == second.keys() and all(_is_same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    is_plain = type(first) is type(second) and isinstance(first, int | float | str | bytes)
    return first is second or (is_plain and first == second)


def _values(
    variables: Mapping[str, object], kinds: type[UIElement] | tuple[type[UIElement], ...]
) -> dict[str, object]:
    """The value of each variable that is a control of these kinds."""
    return {name: item.value for name, item in list(variables.items()) if isinstance(item, kinds)}


def _controls_in(value: object, depth: int = 2) -> list[UIElement]:
    """A control, or those in a list or dict, as far down as a table of them."""
    if isinstance(value, UIElement):
        return [value]
    if not depth or not isinstance(value, dict | list):
        return []
    items = value.values() if isinstance(value, dict) else value
    return [control for item in items for control in _controls_in(item, depth - 1)]


def _home(value: object) -> str:
    """The module that a value comes from."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    return str(getattr(value, "__module__", type(value).__module__))
