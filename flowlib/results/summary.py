"""Draws in words and tables, as text and as HTML."""

import html
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from flowlib.results import entries
from flowlib.results.entries import Labels, Naming
from flowlib.results.statistics import Convergence, constant_value, is_constant
from flowlib.targets.posterior import Description

if TYPE_CHECKING:
    import pandas

Table = list[tuple[str, ...]]  # the first row is the header
ROWS_PER_SITE = 12
SPREAD_DIGITS = 3  # significant ones, to whose last place the mean and the quantiles are given too
PLAIN_PLACES = range(-5, 8)  # decimal places outside which numbers are written with exponents

PHONE_CUE = (
    "<style>@media (min-width:641px){.flowlib-cue{display:none}}</style>"
    '<small class="flowlib-cue">Scroll the table sideways for any more columns.</small>'
)


class Summary(str):
    """Text that shows as a table wherever HTML can be shown."""

    markup: str

    @staticmethod
    def of(title: str, problems: list[str], tables: list[Table], notes: list[str]) -> "Summary":
        head = "\n".join([title, *(f"- {problem}" for problem in problems)])
        summary = Summary("\n\n".join(filter(None, [head, *map(_text, tables), "\n".join(notes)])))
        summary.markup = (
            f"<div>{_tags('p', [title], 'font-weight:600')}"
            f'<ul style="list-style:disc;padding-left:1.5em">{_tags("li", problems, "")}</ul>'
            f"{''.join(map(_html, tables))}{_tags('p', [' '.join(notes)], '')}</div>"
        )
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.markup

    def _mime_(self) -> tuple[str, str]:
        return "text/html", self.markup


def site_table(
    draws: Mapping[str, np.ndarray],
    about: Description,
    diagnostics: Mapping[str, Convergence],
    labels: Labels | None,
    max_entries: int | None,
) -> Table:
    """The moments of each entry, and its diagnostics if there are any, as text.

    `draws` holds each site's, shaped (draw, *site shape).
    """
    naming = Naming({site: own.shape[1:] for site, own in draws.items()}, about.plates, labels)
    header = ("site", "mean", "sd", "5%", "95%")
    table: Table = [(*header, "ess_bulk", "ess_tail", "r_hat") if diagnostics else header]
    for site, own in draws.items():
        shown, checks = naming.entries(site, max_entries), diagnostics.get(site)
        for entry in shown:
            row = [naming.label(entry), *moments(entries.column(entry, draws, about.periods))]
            if checks is not None:
                row += _checks(*(float(values[entry.place]) for values in checks))
            table.append(tuple(row))
        if left := own[0].size - len(shown):
            if checks is None:
                table.append((f"{site}: {left} more", *[""] * 4))
                continue
            r_hat, bulk, tail = (values.ravel()[len(shown) :] for values in checks)
            worst = _checks(np.fmax.reduce(r_hat), np.fmin.reduce(bulk), np.fmin.reduce(tail))
            rest = f"worst of {left} more" if worst[0] else f"{left} more, all constant"
            table.append((f"{site}: {rest}", *[""] * 4, *worst))
    return table


def data_frame(
    draws: Mapping[str, np.ndarray],
    about: Description,
    diagnostics: Mapping[str, Convergence],
    labels: Labels | None,
) -> "pandas.DataFrame":
    """The same table as numbers, with the median too, and with every entry."""
    import pandas  # slow to import

    naming = Naming({site: own.shape[1:] for site, own in draws.items()}, about.plates, labels)
    frames = []
    for site, own in draws.items():
        if not (listed := naming.entries(site)):
            continue
        x = own.reshape(len(own), -1).astype(float)
        if site in about.periods:
            x = np.column_stack([entries.column(entry, draws, about.periods) for entry in listed])
        with np.errstate(invalid="ignore"):
            low, median, high = np.quantile(x, [0.05, 0.5, 0.95], axis=0)
            numbers = np.column_stack([x.mean(0), x.std(0), low, median, high])
        for index in np.flatnonzero(is_constant(x)):
            numbers[index], numbers[index, 1] = constant_value(x[:, index]), 0.0
        names = pandas.Index([naming.label(entry) for entry in listed], name="site")
        frame = pandas.DataFrame(numbers, names, ["mean", "sd", "5%", "50%", "95%"])
        if site in diagnostics:
            r_hat, bulk, tail = map(np.ravel, diagnostics[site])
            frame = frame.assign(ess_bulk=bulk, ess_tail=tail, r_hat=r_hat)
        frames.append(frame)
    return pandas.concat(frames)


def moments(draws: np.ndarray) -> tuple[str, str, str, str]:
    """The mean, the deviation and a 90% interval, with digits enough to resolve the deviation."""
    if is_constant(draws):
        value = f"{constant_value(draws):.10g}"
        return value, "0", value, value
    with np.errstate(all="ignore"):
        mean, spread, (low, high) = draws.mean(), draws.std(), np.quantile(draws, [0.05, 0.95])
    if not 0 < spread < np.inf:
        return f"{mean:.6g}", f"{spread:.3g}", f"{low:.6g}", f"{high:.6g}"
    places = _places(spread, SPREAD_DIGITS)

    def written(value: float) -> str:
        if places in PLAIN_PLACES:
            return with_error_digits(value, spread, SPREAD_DIGITS)
        digits = places + int(np.floor(np.log10(max(abs(value), spread))))
        return f"{value:.{min(digits, 16)}e}"

    return written(mean), written(spread), written(low), written(high)


def with_error_digits(value: float, error: float, digits: int) -> str:
    """A value to the decimal place at which its error has so many significant digits."""
    return f"{value:z.{max(_places(error, digits), 0)}f}"


def _places(error: float, digits: int) -> int:
    return digits - 1 - int(np.floor(np.log10(error)))


def _checks(r_hat: float, bulk: float, tail: float) -> tuple[str, str, str]:
    return ("", "", "") if np.isnan(bulk) else (f"{bulk:.0f}", f"{tail:.0f}", f"{r_hat:.3f}")


def _text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in table
    )


def _html(table: Table) -> str:
    style = "padding:1px 8px;text-align:right;white-space:nowrap"
    rows = "".join(
        f"<tr>{_tags('td' if index else 'th', row, style)}</tr>" for index, row in enumerate(table)
    )
    return (
        '<div style="overflow-x:auto;margin:.5em 0;font-variant-numeric:tabular-nums">'
        f"<table>{rows}</table></div>{PHONE_CUE}"
    )


def _tags(tag: str, texts: Iterable[str], style: str) -> str:
    return "".join(f'<{tag} style="{style}">{html.escape(text)}</{tag}>' for text in texts)
