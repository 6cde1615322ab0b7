"""Figures, rows and tables as HTML that suits either theme and any width.

A figure is one small panel on a clear background. Rows of them wrap on a phone, where one wide
figure would shrink until its text could not be read.
"""

import base64
import dataclasses
import html
import inspect
import io
import textwrap
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flowlib.plots.palette import INK

PIXELS_PER_INCH = 96  # of CSS; images hold twice as many, for dense screens
FONT_SIZE = 9

# Figures are independent, but Matplotlib has one parser for formulas, as in log-scale ticks.
_drawing = threading.Lock()


@dataclasses.dataclass(frozen=True, repr=False)
class Html:
    """Markup that marimo and Jupyter show, and the Matplotlib figures that are in it."""

    markup: str
    figures: tuple[Figure, ...] = ()
    width: int | None = None
    """In pixels, if it is one picture."""

    @property
    def figure(self) -> Figure:
        """The only figure, to change or to save."""
        if len(self.figures) != 1:
            raise ValueError(f"This holds {len(self.figures)} figures. Take one of its .figures.")
        return self.figures[0]

    def _repr_html_(self) -> str:
        return self.markup

    def _mime_(self) -> tuple[str, str]:
        return "text/html", self.markup


# For the top of a notebook. In an app marimo leaves the output of a cell that is waiting to run
# again at full strength, and in the editor it cuts a tall output short.
NOTEBOOK_STYLE = Html(
    "<style>.marimo-output-loading:not(:has(marimo-progress))"
    "{opacity:.2;filter:grayscale(1);transition:opacity .2s .3s}"
    ".marimo-cell.interactive .output-area{max-height:none!important}</style>"
)
# On a phone each row of a wide table becomes a card, so that no column is out of sight.
_CARDS = (
    "<style>@media (max-width:640px){.flowlib-wide thead{display:none}"
    ".flowlib-wide :is(tbody,tr){display:block;width:100%}.flowlib-wide{width:100%}"
    ".flowlib-wide td{display:flex;justify-content:space-between;gap:1em;border:0!important}"
    ".flowlib-wide td:first-child{font-weight:600;border-top:1px solid #8886!important}"
    ".flowlib-wide td+td::before{content:attr(title);text-align:left;opacity:.75}}</style>"
)
NARROW_COLUMNS = 3


def panel(
    xlabel: str = "", ylabel: str = "", *, width: float = 3.5, height: float = 2.5
) -> tuple[Figure, Axes]:
    """A figure with one styled axes. Sizes are in inches, and 3.5 fills a phone."""
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.add_subplot()
    axes.set_xlabel(xlabel, parse_math=False)
    axes.set_ylabel(ylabel, parse_math=False)
    return figure, style(axes)


def style(axes: Axes) -> Axes:
    """Give axes the shared look, without touching Matplotlib's process-wide settings."""
    axes.set_facecolor("none")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color(INK)
    axes.tick_params(which="both", colors=INK, labelsize=FONT_SIZE)
    for text in (axes.xaxis.label, axes.yaxis.label, axes.title):
        text.set(color=INK, fontsize=FONT_SIZE + 1)
    return axes


def legend(axes: Axes, **options: Any) -> None:
    """A legend in the shared look."""
    axes.legend(frameon=False, labelcolor=INK, fontsize=FONT_SIZE, **options)


def show(figure: Figure, title: str, note: str = "") -> Html:
    """A figure under its title, and over a note. Both are shown as text, never as markup."""
    file = io.BytesIO()
    with _drawing:
        figure.savefig(
            file, dpi=2 * PIXELS_PER_INCH, transparent=True, pil_kwargs={"compress_level": 3}
        )
    width = round(figure.get_figwidth() * PIXELS_PER_INCH)
    return Html(picture(file.getvalue(), width, title, note).markup, (figure,), width)


def picture(png: bytes, width: int, title: str, note: str = "") -> Html:
    """A PNG image, at most `width` pixels wide on the page."""
    title, note = html.escape(title), html.escape(note)
    return Html(
        f'<figure style="margin:0;width:{width}px;max-width:100%;text-align:center;'
        'font-size:.85rem;line-height:1.3">'
        f'<figcaption style="font-weight:600;margin:0 0 0 12%;color:inherit">{title}</figcaption>'
        f'<img alt="{title or note}" style="width:100%;margin:0" '
        f'src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        f"<div>{note}</div></figure>"
    )


def text(words: str) -> Html:
    """A paragraph that shows its words as they are, for those that hold a user's names."""
    return Html(f"<p>{html.escape(words)}</p>")


def source(function: Any) -> Html:
    """A function's code, if Python can find it."""
    try:
        code = textwrap.dedent(inspect.getsource(function))
    except (OSError, TypeError):
        return Html("")
    look = "overflow-x:auto;font-size:.8rem;padding:.8em;background:#8881;border-radius:6px"
    return Html(f'<pre style="{look}">{html.escape(code)}</pre>')


def verdict(problems: Sequence[Any]) -> str:
    """A run's checks in a few words, for a table."""
    return f"failed: {', '.join(problem.code for problem in problems)}" if problems else "passed"


def row(items: Iterable[Html], *, least: int | None = None) -> Html:
    """Figures side by side, wrapping where the page is narrow.

    A figure shrinks by up to a quarter before it goes to the next line. With `least`, they shrink
    to fit two across, but not below that many pixels.
    """
    items = list(items)

    def cell(item: Html) -> str:
        flex, widest = "0 1 auto", f"max({least}px,50% - 4px)" if least else "100%"
        if item.width is not None:
            flex, widest = f"1 1 {0.75 * item.width:.0f}px", f"min({item.width}px,{widest})"
        return f'<div style="flex:{flex};max-width:{widest};min-width:0">{item.markup}</div>'

    cells = "".join(map(cell, items))
    return Html(
        f'<div style="display:flex;flex-wrap:wrap;gap:12px 8px">{cells}</div>', _figures(items)
    )


def strip(title: str, items: Sequence[Html], *, width: int = 295) -> Html:
    """Thumbnails under one title, up to five to a line, in at most `width` pixels."""
    cells, columns = "".join(item.markup for item in items), min(max(len(items), 3), 5)
    return Html(
        f'<div style="width:{int(width)}px;max-width:100%;padding-right:14px">'
        f'<div style="font-size:.85rem;font-weight:600">{html.escape(title)}</div>'
        f'<div style="display:grid;grid-template-columns:repeat({columns},minmax(0,1fr));gap:4px">'
        f"{cells}</div></div>",
        _figures(items),
    )


def table(rows: Sequence[Mapping[str, Any]], title: str = "") -> Html:
    """Rows with the same keys as a table, under a title that says what they are of."""

    def line(tag: str, cells: Mapping[str, Any]) -> str:
        return "".join(
            f'<{tag} title="{html.escape(name)}" style="padding:3px 8px;vertical-align:bottom;'
            f'border-bottom:1px solid #8884;text-align:{"right" if index else "left"}">'
            f"{html.escape(str(cells[name]))}</{tag}>"
            for index, name in enumerate(rows[0])
        )

    if not rows or any(cells.keys() != rows[0].keys() for cells in rows):
        raise ValueError("rows must list one or more dicts with the same keys.")
    head = line("th", {name: name for name in rows[0]})
    body = "".join(f"<tr>{line('td', cells)}</tr>" for cells in rows)
    kind = "flowlib-wide" if len(rows[0]) > NARROW_COLUMNS else ""
    return Html(
        f'<div style="overflow-x:auto;max-width:100%;font-size:.85rem">{_CARDS}'
        f'<div style="font-weight:600;padding:0 8px">{html.escape(title)}</div>'
        f'<table class="{kind}" style="border-collapse:collapse;font-variant-numeric:tabular-nums">'
        f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
    )


def _figures(items: Sequence[Html]) -> tuple[Figure, ...]:
    return tuple(figure for item in items for figure in item.figures)
