"""`Result.plot`: choosing the entries, and reading the user's labels, truths and log axes."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from flowlib.results import corner, entries
from flowlib.results.corner import Column, Group
from flowlib.results.entries import Entry, Labels, Naming
from flowlib.results.scales import Scale
from flowlib.results.statistics import is_constant
from flowlib.runtime import checks
from flowlib.targets.posterior import Description

FEWEST_ENTRIES, MOST_ENTRIES = 4, 8  # that are shown by default, where the model has so many
MAX_ENTRIES = 16
PANEL, LEAST_SIDE, LEGEND_WIDTH = 1.45, 4.6, 2.1  # inches
# Okabe and Ito's colours, which readers with any colour blindness can tell apart. Further modes
# share the last.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#999999")

Names = str | Sequence[str]
Truths = Mapping[str, ArrayLike] | Sequence[float | None]


def figure_of(
    draws: Mapping[str, np.ndarray],
    about: Description,
    modes: Mapping[str, np.ndarray],
    sites: Names | None,
    labels: Labels | Sequence[str] | None,
    truths: Truths | None,
    log: Names,
) -> Figure:
    """A corner plot. The last four arguments are those of `Result.plot`.

    Args:
        draws: Each site's draws, shaped (draw, *site shape).
        about: What is known of the sites.
        modes: Which draws lie in each mode, heaviest first, by the mode's name in the legend.
    """
    shapes = {site: own.shape[1:] for site, own in draws.items()}
    naming = Naming(shapes, about.plates, labels if isinstance(labels, Mapping) else None)
    shown = _default(draws, about, naming) if sites is None else _named("sites", sites, naming)
    if not 1 <= len(shown) <= MAX_ENTRIES:
        raise ValueError(
            f"sites has {len(shown)} entries that could be shown, and a corner plot takes 1 to "
            f'{MAX_ENTRIES}. Name single entries, such as "theta[3]".'
        )
    if labels is not None and not isinstance(labels, Mapping):
        naming.renamed |= _one_each("labels", labels, shown)
    true_values, logarithmic = _truths(truths, shown, naming), _named("log", log, naming)

    x = np.column_stack([entries.column(entry, draws, about.periods) for entry in shown])
    members = list(modes.values())
    groups = [Group(x[own], colour) for own, colour in zip(members, COLOURS, strict=False)]
    if len(members) > len(COLOURS):
        rest = np.any(members[len(COLOURS) - 1 :], axis=0)
        groups[-1] = Group(x[rest], COLOURS[-1], is_one_mode=False)

    columns = []
    for entry, values in zip(shown, x.T, strict=True):
        truth = true_values.get(entry)
        if truth is not None and (circle := entries.circle_of(entry, about.periods)):
            truth -= circle[1] * np.round((truth - (values.min() + values.max()) / 2) / circle[1])
        marks = [] if truth is None else [truth]
        if entry in logarithmic and np.nanmin([*marks, np.nanmin(values)]) <= 0:
            what = "some of whose draws are" if np.nanmin(values) <= 0 else "whose true value is"
            raise ValueError(f"log names {entry.name}, {what} not positive.")
        scale = Scale.of([values[own] for own in members], marks, log=entry in logarithmic)
        columns.append(Column(naming.label(entry), scale, truth, naming.is_renamed(entry)))

    side = max(LEAST_SIDE, PANEL * len(shown) + 0.9)
    # The legend goes in the empty corner. With one or two entries it needs room of its own.
    beside = LEGEND_WIDTH if len(shown) == 1 else 0.6 if len(shown) == 2 else 0
    figure = Figure(figsize=(side + beside, side if len(shown) > 1 else 0.7 * side))
    corner.draw(figure, groups, columns, beside=beside)
    _legend(figure, modes, has_truths=any(column.truth is not None for column in columns))
    return figure


def _default(draws: Mapping[str, np.ndarray], about: Description, naming: Naming) -> list[Entry]:
    """The small latent sites, which govern the rest; and if those are few, some of the others."""
    varying = {site: _varying(site, draws[site], naming) for site in about.latents}
    by_size = sorted(varying.values(), key=len)
    chosen: list[Entry] = []
    while by_size and len(chosen) + len(by_size[0]) <= MOST_ENTRIES:
        chosen += by_size.pop(0)
    for position in range(FEWEST_ENTRIES):
        for site in by_size:
            chosen += site[position : position + 1] if len(chosen) < FEWEST_ENTRIES else []
    return sorted(chosen, key=lambda entry: (about.latents.index(entry.site), entry.place))


def _varying(site: str, draws: np.ndarray, naming: Naming) -> list[Entry]:
    """A site's first entries, less those that are constant or that the others decide."""
    is_shown = ~is_constant(draws)
    if draws.ndim > 2 and draws.shape[-1] == draws.shape[-2]:
        some, below = draws[:16], np.tri(draws.shape[-1], k=-1, dtype=bool)
        if np.allclose(some, some.mT, atol=0):  # symmetric
            is_shown &= ~below
        elif np.allclose((some**2).sum(-1), 1) and not some[..., below.T].any():
            is_shown &= below  # a correlation matrix's Cholesky factor, whose rows have length 1
    places = np.argwhere(is_shown)[: MOST_ENTRIES + 1]
    return [Entry(site, tuple(place.tolist())) for place in places]


def _named(argument: str, names: Names, naming: Naming) -> list[Entry]:
    listed = [names] if isinstance(names, str) else names
    return list(dict.fromkeys(entry for name in listed for entry in naming.find(argument, name)))


def _one_each(argument: str, values: Sequence[object], shown: list[Entry]) -> dict:
    if isinstance(values, str) or len(values) != len(shown):
        raise ValueError(
            f"{argument} must be a dict by site, or a list with one item for each of the entries "
            f"shown: {', '.join(entry.name for entry in shown)}."
        )
    return dict(zip(shown, values, strict=True))


def _truths(truths: Truths | None, shown: list[Entry], naming: Naming) -> dict[Entry, float]:
    """The true value of each entry that has one. None and NaN stand for unknown."""
    found: dict[Entry, float] = {}
    if isinstance(truths, Mapping):
        for name, given in truths.items():
            named = naming.find("truths", name)
            values = checks.floats(f"truths[{name!r}]", np.nan if given is None else given)
            shape = naming.shapes.get(name, ())
            if values.shape != shape:
                raise ValueError(f"truths[{name!r}] must have shape {shape}; got {values.shape}.")
            found |= zip(named, np.ravel(values).tolist(), strict=True)
    elif truths is not None:
        listed = checks.floats("truths", list(_one_each("truths", truths, shown).values()))
        found = dict(zip(shown, listed.tolist(), strict=True))
    return {entry: value for entry, value in found.items() if np.isfinite(value)}


def _legend(figure: Figure, modes: Mapping[str, np.ndarray], *, has_truths: bool) -> None:
    names, members = list(modes), list(modes.values())
    if len(modes) > len(COLOURS):
        rest = members[len(COLOURS) - 1 :]
        names[len(COLOURS) - 1 :] = [f"{len(rest)} more: {np.any(rest, axis=0).mean():.1%}"]
    handles: list[Patch | Line2D] = []
    if len(modes) > 1:
        handles += [Patch(color=c, label=name) for c, name in zip(COLOURS, names, strict=False)]
    if has_truths:
        handles.append(Line2D([], [], color="black", linewidth=0.8, ls="--", label="true value"))
    is_single = len(figure.axes) == 1
    lines = ["Titles: median, 68% interval"]
    if not is_single:
        lines.append("Contours: 68% and 95%")
    if len(modes) > 1:
        lines.append("Each mode is at its own height")
    figure.legend(
        handles=handles,
        title="\n".join(lines),
        loc="upper right",
        alignment="left",
        frameon=False,
        fontsize=corner.FONT_SIZE,
        title_fontsize=corner.FONT_SIZE - 1,
    )
