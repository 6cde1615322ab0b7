"""Summaries of draws: as text, as HTML and as a pandas table."""

import html
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from flowlib.results import entries
from flowlib.results.entries import Labels, Naming
from flowlib.results.statistics import Convergence, constant_value, is_constant
from flowlib.runtime import checks
from flowlib.targets.posterior import Description

if TYPE_CHECKING:
    import pandas

Table = list[tuple[str, ...]]
"""Rows of text, of which the first is the header."""

ROWS_PER_SITE = 12  # entries that are shown by default; one more row stands for the rest
SD_DIGITS = 3  # significant digits of an sd; the mean and quantiles end at the same place
PLAIN_PLACES = range(-5, 8)  # decimal places outside which numbers are written with exponents
MAX_DIGITS = 16  # after the leading one, which is all that float64 holds

MOMENT_HEADER = ("mean", "sd", "5%", "95%")
DIAGNOSTIC_HEADER = ("ess_bulk", "ess_tail", "r_hat")

# Shown only on a phone, where nothing else would say that a table has more columns.
SCROLL_HINT = (
    "<style>@media (min-width:641px){.flowlib-cue{display:none}}</style>"
    '<small class="flowlib-cue">Scroll the table sideways for any more columns.</small>'
)


class Summary(str):
    """Text that shows as a table wherever HTML can be shown."""

    markup: str
    """The same content as HTML."""

    @staticmethod
    def of(title: str, problems: list[str], tables: list[Table], notes: list[str]) -> "Summary":
        """A title, a list of problems, some tables and some notes, in that order."""
        heading = "\n".join([title, *(f"- {problem}" for problem in problems)])
        blocks = [heading, *map(_as_text, tables), "\n".join(notes)]
        summary = Summary("\n\n".join(block for block in blocks if block))

        parts = [
            _elements("p", [title], "font-weight:600"),
            f'<ul style="list-style:disc;padding-left:1.5em">{_elements("li", problems)}</ul>',
            *map(_as_html, tables),
            _elements("p", [" ".join(notes)]),
        ]
        summary.markup = f"<div>{''.join(parts)}</div>"
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        """How Jupyter shows it."""
        return self.markup

    def _mime_(self) -> tuple[str, str]:
        """How marimo shows it."""
        return "text/html", self.markup


class Moments(NamedTuple):
    """One entry's summary statistics, as text."""

    mean: str
    sd: str
    low: str
    """The 5% quantile."""
    high: str
    """The 95% quantile."""


def site_table(
    samples: Mapping[str, np.ndarray],
    description: Description,
    diagnostics: Mapping[str, Convergence],
    labels: Labels | None,
    max_entries: int | None,
) -> Table:
    """The moments of each entry, and its diagnostics if there are any, as text.

    Args:
        samples: Each site's draws, shaped (draw, *site shape).
        description: The sites' plates, and which of them are angles.
        diagnostics: Those of every site, or none.
        labels: The user's names for sites and entries.
        max_entries: How many entries of each site to show. None shows them all.
    """
    if max_entries is not None:
        max_entries = checks.count("max_entries", max_entries)
    naming = naming_of(samples, description, labels)
    header = ("site", *MOMENT_HEADER)
    table: Table = [header + DIAGNOSTIC_HEADER if diagnostics else header]

    for site, draws in samples.items():
        shown = naming.entries(site, max_entries)
        convergence = diagnostics.get(site)
        for entry in shown:
            column = entries.column(entry, samples, description.periods)
            row = [naming.label(entry), *moments(column)]
            if convergence is not None:
                r_hat, bulk, tail = (float(values[entry.indices]) for values in convergence)
                row += _diagnostic_cells(r_hat, bulk, tail)
            table.append(tuple(row))

        num_hidden = draws[0].size - len(shown)
        if num_hidden:
            table.append(_row_for_hidden(site, num_hidden, convergence))
    return table


def _row_for_hidden(site: str, count: int, convergence: Convergence | None) -> tuple[str, ...]:
    """One row for a site's last entries. It has their worst diagnostics, so that none is hidden."""
    no_moments = [""] * len(MOMENT_HEADER)
    if convergence is None:
        return f"{site}: {count} more", *no_moments

    # fmax and fmin pass over the NaN of a constant entry.
    r_hat = np.fmax.reduce(convergence.r_hat.ravel()[-count:])
    bulk = np.fmin.reduce(convergence.ess_bulk.ravel()[-count:])
    tail = np.fmin.reduce(convergence.ess_tail.ravel()[-count:])
    label = f"{count} more, all constant" if np.isnan(bulk) else f"worst of {count} more"
    return f"{site}: {label}", *no_moments, *_diagnostic_cells(r_hat, bulk, tail)


def _diagnostic_cells(r_hat: float, bulk: float, tail: float) -> tuple[str, str, str]:
    """The cells under `DIAGNOSTIC_HEADER`, which are blank for a constant entry."""
    if np.isnan(bulk):
        return "", "", ""
    return f"{bulk:.0f}", f"{tail:.0f}", f"{r_hat:.3f}"


def data_frame(
    samples: Mapping[str, np.ndarray],
    description: Description,
    diagnostics: Mapping[str, Convergence],
    labels: Labels | None,
) -> "pandas.DataFrame":
    """`site_table` as numbers, with the median too, and with every entry."""
    import pandas  # slow to import

    naming = naming_of(samples, description, labels)
    frames = []
    for site, draws in samples.items():
        site_entries = naming.entries(site)
        if not site_entries:
            continue

        if site in description.periods:
            angles = [entries.column(entry, samples, description.periods) for entry in site_entries]
            columns = np.column_stack(angles)
        else:
            columns = draws.reshape(len(draws), -1).astype(float)

        index = pandas.Index([naming.label(entry) for entry in site_entries], name="site")
        frame = pandas.DataFrame(_statistics(columns), index, ["mean", "sd", "5%", "50%", "95%"])
        if site in diagnostics:
            r_hat, bulk, tail = map(np.ravel, diagnostics[site])
            frame = frame.assign(ess_bulk=bulk, ess_tail=tail, r_hat=r_hat)
        frames.append(frame)
    return pandas.concat(frames)


def _statistics(columns: np.ndarray) -> np.ndarray:
    """A row for each column of draws: its mean, its standard deviation and three quantiles."""
    with np.errstate(invalid="ignore"):
        low, median, high = np.quantile(columns, [0.05, 0.5, 0.95], axis=0)
        rows = np.column_stack([columns.mean(0), columns.std(0), low, median, high])

    for index in np.flatnonzero(is_constant(columns)):
        value = constant_value(columns[:, index])
        rows[index] = value, 0.0, value, value, value
    return rows


def naming_of(
    samples: Mapping[str, np.ndarray], description: Description, labels: Labels | None
) -> Naming:
    """The names of the entries of sites whose draws are shaped (draw, *site shape)."""
    shapes = {site: draws.shape[1:] for site, draws in samples.items()}
    return Naming(shapes, description.plates, labels)


def moments(draws: np.ndarray) -> Moments:
    """The mean, the standard deviation and a 90% interval, with digits enough to resolve them."""
    if is_constant(draws):
        value = f"{constant_value(draws):.10g}"
        return Moments(value, "0", value, value)

    with np.errstate(all="ignore"):
        mean = draws.mean()
        sd = draws.std()
        low, high = np.quantile(draws, [0.05, 0.95])
    if not 0 < sd < np.inf:
        return Moments(f"{mean:.6g}", f"{sd:.3g}", f"{low:.6g}", f"{high:.6g}")

    places = _decimal_places(sd, SD_DIGITS)

    def written(value: float) -> str:
        if places in PLAIN_PLACES:
            return with_error_digits(value, sd, SD_DIGITS)
        exponent = int(np.floor(np.log10(max(abs(value), sd))))
        digits = min(places + exponent, MAX_DIGITS)
        return f"{value:.{digits}e}"

    return Moments(written(mean), written(sd), written(low), written(high))


def with_error_digits(value: float, error: float, digits: int) -> str:
    """A value to the decimal place at which its error has so many significant digits."""
    places = max(_decimal_places(error, digits), 0)
    return f"{value:z.{places}f}"  # z writes −0.00 as 0.00


def _decimal_places(value: float, digits: int) -> int:
    """The places after the point that give a value so many significant digits. It can be < 0."""
    return digits - 1 - int(np.floor(np.log10(value)))


def _as_text(table: Table) -> str:
    """Aligned columns, with the names on the left and the numbers flush right."""
    name_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = []
    for name, *cells in table:
        padded = [name.ljust(name_width), *map(str.rjust, cells, widths)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def _as_html(table: Table) -> str:
    style = "padding:1px 8px;text-align:right;white-space:nowrap"
    header, *body = table
    rows = [_elements("th", header, style)]
    rows += [_elements("td", cells, style) for cells in body]
    markup = "".join(f"<tr>{row}</tr>" for row in rows)
    return (
        '<div style="overflow-x:auto;margin:.5em 0;font-variant-numeric:tabular-nums">'
        f"<table>{markup}</table></div>{SCROLL_HINT}"
    )


def _elements(tag: str, texts: Iterable[str], style: str = "") -> str:
    """One HTML element for each text, which is escaped because it may hold a user's names."""
    return "".join(f'<{tag} style="{style}">{html.escape(text)}</{tag}>' for text in texts)
