"""Figures, rows and tables as HTML that suits either theme and any width.

A figure is one small panel on a transparent background. Rows of them wrap on a phone, where one
wide figure would shrink until its text could not be read.
"""

import base64
import dataclasses
import html
import inspect
import io
import textwrap
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flowlib.plots.palette import INK
from flowlib.results.problems import Problem

PIXELS_PER_INCH = 96  # of CSS; images hold twice as many, for dense screens
FONT_SIZE = 9  # points
PHONE_COLUMNS = 3  # the most columns of a table that fit across a phone
LEAST_SHRINK = 0.75  # the share of its width to which a figure in a row shrinks before it wraps

# Figures are independent, but Matplotlib has one parser for formulas, as in log-scale ticks. So
# only one thread may render at a time.
_rendering = threading.Lock()


@dataclasses.dataclass(frozen=True, repr=False)
class Html:
    """Something for marimo or Jupyter to show."""

    markup: str
    """The HTML, with any images embedded in it."""
    figures: tuple[Figure, ...] = ()
    """The Matplotlib figures of those images."""
    width: int | None = None
    """In pixels, if it is one picture."""

    @property
    def figure(self) -> Figure:
        """The only figure, to change or to save."""
        if len(self.figures) != 1:
            raise ValueError(f"This holds {len(self.figures)} figures. Take one of its .figures.")
        return self.figures[0]

    def _repr_html_(self) -> str:
        """How Jupyter shows it."""
        return self.markup

    def _mime_(self) -> tuple[str, str]:
        """How marimo shows it."""
        return "text/html", self.markup


# For the top of a notebook. It dims the output of a cell that is waiting to run again, which marimo
# leaves at full strength in an app. It also stops marimo's editor from cutting a tall output short.
NOTEBOOK_STYLE = Html(
    "<style>.marimo-output-loading:not(:has(marimo-progress))"
    "{opacity:.2;filter:grayscale(1);transition:opacity .2s .3s}"
    ".marimo-cell.interactive .output-area{max-height:none!important}</style>"
)
# On a phone each row of a wide table becomes a card, so that no column is out of sight.
_CARD_STYLE = (
    "<style>@media (max-width:640px){.flowlib-wide thead{display:none}"
    ".flowlib-wide :is(tbody,tr){display:block;width:100%}.flowlib-wide{width:100%}"
    ".flowlib-wide td{display:flex;justify-content:space-between;gap:1em;border:0!important}"
    ".flowlib-wide td:first-child{font-weight:600;border-top:1px solid #8886!important}"
    ".flowlib-wide td+td::before{content:attr(title);text-align:left;opacity:.75}}</style>"
)


def panel(
    xlabel: str = "", ylabel: str = "", *, width: float = 3.5, height: float = 2.5
) -> tuple[Figure, Axes]:
    """An empty figure with one styled pair of axes. Draw on it, and then pass it to `show`.

    Args:
        xlabel: The name of the x axis. It is plain text, in which $ starts no formula.
        ylabel: The same for the y axis.
        width: In inches. 3.5 fills a phone.
        height: In inches.
    """
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.add_subplot()
    axes.set_xlabel(xlabel, parse_math=False)
    axes.set_ylabel(ylabel, parse_math=False)
    return figure, style(axes)


def style(axes: Axes) -> Axes:
    """Give axes the shared look, without touching Matplotlib's process-wide settings.

    Args:
        axes: They are changed in place, and returned.
    """
    axes.set_facecolor("none")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color(INK)
    axes.tick_params(which="both", colors=INK, labelsize=FONT_SIZE)
    for label in (axes.xaxis.label, axes.yaxis.label, axes.title):
        label.set(color=INK, fontsize=FONT_SIZE + 1)
    return axes


def legend(axes: Axes, **options: Any) -> None:
    """Add a legend in the shared look.

    Args:
        axes: Those whose labelled lines are to be listed.
        options: Passed on to Matplotlib's `Axes.legend`.
    """
    axes.legend(frameon=False, labelcolor=INK, fontsize=FONT_SIZE, **options)


def show(figure: Figure, title: str, note: str = "") -> Html:
    """A Matplotlib figure as an image on the page.

    Args:
        figure: It is rendered now, so later changes to it do not show.
        title: The text above it. HTML in it is shown as it is written.
        note: The text below it, likewise.
    """
    file = io.BytesIO()
    with _rendering:
        figure.savefig(
            file, dpi=2 * PIXELS_PER_INCH, transparent=True, pil_kwargs={"compress_level": 3}
        )
    width = round(figure.get_figwidth() * PIXELS_PER_INCH)
    return Html(image_markup(file.getvalue(), width, title, note), (figure,), width)


def image_markup(png: bytes, width: int, title: str, note: str = "") -> str:
    """The HTML of a PNG image between its title and its note, at most `width` pixels wide."""
    title = html.escape(title)
    note = html.escape(note)
    encoded = base64.b64encode(png).decode()
    return (
        f'<figure style="margin:0;width:{width}px;max-width:100%;text-align:center;'
        'font-size:.85rem;line-height:1.3">'
        f'<figcaption style="font-weight:600;margin:0 0 0 12%;color:inherit">{title}</figcaption>'
        f'<img alt="{title or note}" style="width:100%;margin:0" '
        f'src="data:image/png;base64,{encoded}">'
        f"<div>{note}</div></figure>"
    )


def text(words: str) -> Html:
    """A paragraph of plain text.

    Args:
        words: They are shown as they are written, so they may safely hold a user's names.
    """
    return Html(f"<p>{html.escape(words)}</p>")


def source(function: Callable[..., object]) -> Html:
    """A function's code.

    Args:
        function: If Python cannot find its source, nothing is shown.
    """
    try:
        code = textwrap.dedent(inspect.getsource(function))
    except (OSError, TypeError):
        return Html("")
    css = "overflow-x:auto;font-size:.8rem;padding:.8em;background:#8881;border-radius:6px"
    return Html(f'<pre style="{css}">{html.escape(code)}</pre>')


def verdict(problems: Sequence[Problem]) -> str:
    """A run's checks in a few words, for a table: "passed", or such as "failed: r_hat, low_ess".

    Args:
        problems: The run's `problems`.
    """
    if not problems:
        return "passed"
    return "failed: " + ", ".join(problem.code for problem in problems)


def row(items: Iterable[Html], *, least: int | None = None) -> Html:
    """Figures side by side. Each shrinks by up to a quarter before it goes to the next line.

    Args:
        items: The figures, or any other `Html`.
        least: If given, figures shrink so that two fit across, but not below this many pixels.
    """
    items = list(items)
    cells = "".join(_row_cell(item, least) for item in items)
    markup = f'<div style="display:flex;flex-wrap:wrap;gap:12px 8px">{cells}</div>'
    return Html(markup, _figures(items))


def _row_cell(item: Html, least: int | None) -> str:
    max_width = f"max({least}px,50% - 4px)" if least else "100%"
    if item.width is None:
        flex = "0 1 auto"
    else:
        flex = f"1 1 {LEAST_SHRINK * item.width:.0f}px"
        max_width = f"min({item.width}px,{max_width})"
    return f'<div style="flex:{flex};max-width:{max_width};min-width:0">{item.markup}</div>'


def strip(title: str, items: Sequence[Html], *, width: int = 295) -> Html:
    """Thumbnails under one title, up to five to a line.

    Args:
        title: The text above them.
        items: What `thumbnail` returns.
        width: The most pixels that the strip takes.
    """
    cells = "".join(item.markup for item in items)
    columns = min(
        max(len(items), 3), 5
    )  # at least 3, so that one thumbnail does not fill the strip
    markup = (
        f'<div style="width:{int(width)}px;max-width:100%;padding-right:14px">'
        f'<div style="font-size:.85rem;font-weight:600">{html.escape(title)}</div>'
        f'<div style="display:grid;grid-template-columns:repeat({columns},minmax(0,1fr));gap:4px">'
        f"{cells}</div></div>"
    )
    return Html(markup, _figures(items))


def table(rows: Sequence[Mapping[str, object]], title: str = "") -> Html:
    """A table.

    Args:
        rows: Dicts with the same keys, which become the header. Values are shown by `str`.
        title: The text above it.
    """
    if not rows or any(cells.keys() != rows[0].keys() for cells in rows):
        raise ValueError("rows must list one or more dicts with the same keys.")

    names = list(rows[0])
    head = _table_row("th", names, {name: name for name in names})
    body = "".join(_table_row("td", names, cells) for cells in rows)
    css_class = "flowlib-wide" if len(names) > PHONE_COLUMNS else ""
    css = "border-collapse:collapse;font-variant-numeric:tabular-nums"
    return Html(
        f'<div style="overflow-x:auto;max-width:100%;font-size:.85rem">{_CARD_STYLE}'
        f'<div style="font-weight:600;padding:0 8px">{html.escape(title)}</div>'
        f'<table class="{css_class}" style="{css}">'
        f"<thead>{head}</thead><tbody>{body}</tbody></table></div>"
    )


def _table_row(tag: str, names: Sequence[str], cells: Mapping[str, object]) -> str:
    """Each cell carries its column's name, which `_CARD_STYLE` shows beside it on a phone."""
    markup = ""
    for index, name in enumerate(names):
        align = "left" if index == 0 else "right"
        markup += (
            f'<{tag} title="{html.escape(name)}" style="padding:3px 8px;vertical-align:bottom;'
            f'border-bottom:1px solid #8884;text-align:{align}">'
            f"{html.escape(str(cells[name]))}</{tag}>"
        )
    return f"<tr>{markup}</tr>"


def _figures(items: Sequence[Html]) -> tuple[Figure, ...]:
    figures: tuple[Figure, ...] = ()
    for item in items:
        figures += item.figures
    return figures
