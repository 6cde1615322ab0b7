"""Draws in words and tables, as text and as HTML."""

import html
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from flowlib.results.statistics import Convergence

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
    rows_of_draws: Mapping[str, np.ndarray],
    periods: Mapping[str, np.ndarray],
    diagnostics: Mapping[str, Convergence],
    labels: Mapping[str, Sequence[Any]],
    plates: Mapping[str, Sequence[str | None]],
    max_entries: int | None,
) -> Table:
    """The moments of each entry, and its diagnostics if there are any."""
    known = {*rows_of_draws, *itertools.chain(*plates.values())} - {None}
    if unknown := [name for name in labels if name not in known]:
        raise ValueError(
            f"labels names {unknown[0]!r}, which is none of {sorted(map(str, known))}."
        )
    header = ("site", "mean", "sd", "5%", "95%")
    table: list[tuple[str, ...]] = [
        (*header, "ess_bulk", "ess_tail", "r_hat") if diagnostics else header
    ]
    for name, draws in rows_of_draws.items():
        shape, checks = draws.shape[1:], diagnostics.get(name)
        axes = _axis_labels(name, shape, plates.get(name, ()), labels)
        shown = list(itertools.islice(np.ndindex(shape), max_entries))
        for index in shown:
            place = ", ".join(str(axis[i]) for axis, i in zip(axes, index, strict=True))
            period = periods[name][(*index, slice(None))] if name in periods else None
            row = f"{name}[{place}]" if index else name, *moments(draws[(..., *index)], period)
            table.append(
                row if checks is None else row + _checks(*(float(c[index]) for c in checks))
            )
        if left := int(np.prod(shape)) - len(shown):
            if checks is None:
                table.append((f"{name}: {left} more", *[""] * 4))
                continue
            r_hat, bulk, tail = (values.ravel()[len(shown) :] for values in checks)
            worst = _checks(np.fmax.reduce(r_hat), np.fmin.reduce(bulk), np.fmin.reduce(tail))
            table.append((f"{name}: worst of {left} more", *[""] * 4, *worst))
    return table


def moments(draws: np.ndarray, circle: np.ndarray | None) -> tuple[str, str, str, str]:
    """The mean, the deviation and a 90% interval, with digits enough to resolve the deviation.

    `circle` holds an angle's lower bound and period. Its draws are then measured around their
    circular mean, and an interval that crosses the seam runs past a bound.
    """
    draws = draws.astype(float)
    if circle is not None and circle[1] > 0:
        draws = unwrapped(draws, *circle)
    with np.errstate(all="ignore"):
        mean, spread, (low, high) = draws.mean(), draws.std(), np.quantile(draws, [0.05, 0.95])
    if not 0 < spread < np.inf:
        return f"{mean:.6g}", f"{spread:.3g}", f"{low:.6g}", f"{high:.6g}"
    places = SPREAD_DIGITS - 1 - int(np.floor(np.log10(spread)))

    def written(value: float) -> str:
        if places in PLAIN_PLACES:
            return f"{value:.{max(places, 0)}f}"
        digits = places + int(np.floor(np.log10(max(abs(value), spread))))
        return f"{value:.{min(digits, 16)}e}"

    return written(mean), written(spread), written(low), written(high)


def unwrapped(angles: np.ndarray, low: float, period: float) -> np.ndarray:
    """Angles within half a turn of their circular mean, which lies between the bounds."""
    mean = np.angle(np.exp(2j * np.pi * (angles - low) / period).mean()) / (2 * np.pi) % 1
    start = low + period * (mean - 0.5)
    return start + (angles - start) % period


def _axis_labels(
    name: str, shape: tuple[int, ...], plates: Sequence[str | None], labels: Mapping[str, Any]
) -> list[Sequence[Any]]:
    axes: list[Sequence[Any]] = []
    for axis, length in enumerate(shape):
        key: Any = name if axis == 0 and name in labels else plates[axis] if plates else None
        axes.append(list(labels[key]) if key in labels else range(length))
        if len(axes[-1]) != length:
            raise ValueError(f"labels[{key!r}] has {len(axes[-1])} entries, and needs {length}.")
    return axes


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
