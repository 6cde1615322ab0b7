"""`Result.plot`: choosing the entries, and reading the user's labels, truths and log axes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from flowlib.results import corner, entries
from flowlib.results.corner import Column, Group
from flowlib.results.entries import Circle, Entry, Labels, Naming
from flowlib.results.scales import Scale
from flowlib.results.statistics import is_constant
from flowlib.results.summary import naming_of
from flowlib.runtime import checks
from flowlib.targets.posterior import Description

MAX_ENTRIES = 16  # that a user may ask for
MOST_BY_DEFAULT = 8  # entries, up to which whole sites are shown
FEWEST_BY_DEFAULT = 4  # entries, up to which parts of larger sites are added
DRAWS_FOR_STRUCTURE = 16  # by which a matrix is seen to be symmetric or triangular

PANEL_SIDE = 1.45  # inches
LEAST_FIGURE_SIDE = 4.6  # inches
# The legend goes in the empty corner. With one or two entries it needs this many more inches.
LEGEND_WIDTHS = {1: 2.1, 2: 0.6}
# Okabe and Ito's colours, which readers with any colour blindness can tell apart. Further modes
# share the last.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#999999")

Names = str | Sequence[str]
"""One or more names of sites or of entries."""
Truths = Mapping[str, ArrayLike] | Sequence[float | None]
"""True values: by site or by entry, or one for each entry that is shown."""
Value = TypeVar("Value")


class Series(NamedTuple):
    """The draws that have one colour, and one line in the legend."""

    name: str
    """The text of that line."""
    members: np.ndarray
    """Whether each draw belongs to it."""
    colour: str
    is_one_mode: bool
    """False for the lightest modes, once they have to share a colour."""


def figure_of(
    samples: Mapping[str, np.ndarray],
    description: Description,
    modes: Mapping[str, np.ndarray],
    sites: Names | None,
    labels: Labels | Sequence[str] | None,
    truths: Truths | None,
    log: Names,
) -> Figure:
    """A corner plot. The last four arguments are those of `Result.plot`.

    Args:
        samples: Each site's draws, shaped (draw, *site shape).
        description: The sites' plates, and which of them are latent or angles.
        modes: Which draws lie in each mode, heaviest first, by the mode's name in the legend.
    """
    naming = naming_of(samples, description, labels if isinstance(labels, Mapping) else None)
    if sites is None:
        shown = _default_entries(samples, description.latents)
    else:
        shown = _named_entries("sites", sites, naming)
    if not 1 <= len(shown) <= MAX_ENTRIES:
        raise ValueError(
            f"sites has {len(shown)} entries that could be shown, and a corner plot takes 1 to "
            f'{MAX_ENTRIES}. Name single entries, such as "theta[3]".'
        )

    if labels is not None and not isinstance(labels, Mapping):
        naming.renamed.update(_one_each("labels", labels, shown).items())
    true_values = _true_values(truths, shown, naming)
    logarithmic = _named_entries("log", log, naming)

    x = np.column_stack([entries.column(entry, samples, description.periods) for entry in shown])
    columns = []
    for entry, values in zip(shown, x.T, strict=True):
        truth = true_values.get(entry)
        circle = entries.circle_of(entry, description.periods)
        if truth is not None and circle is not None:
            truth = _nearest_equivalent(truth, values, circle)
        marks = [] if truth is None else [truth]

        if entry in logarithmic:
            _check_positive(entry, values, truth)
        by_mode = [values[members] for members in modes.values()]
        scale = Scale.of(by_mode, marks, log=entry in logarithmic)
        columns.append(Column(naming.label(entry), scale, truth, naming.is_renamed(entry)))

    return _figure(x, _series(modes), columns)


def _figure(x: np.ndarray, series: list[Series], columns: list[Column]) -> Figure:
    side = max(LEAST_FIGURE_SIDE, PANEL_SIDE * len(columns) + 0.9)
    height = side if len(columns) > 1 else 0.7 * side
    legend_width = LEGEND_WIDTHS.get(len(columns), 0)
    figure = Figure(figsize=(side + legend_width, height))

    groups = [Group(x[each.members], each.colour, each.is_one_mode) for each in series]
    corner.draw(figure, groups, columns, legend_width=legend_width)
    _legend(figure, series, columns)
    return figure


def _series(modes: Mapping[str, np.ndarray]) -> list[Series]:
    """A colour for each mode. If there are too few, the lightest modes share the last one."""
    series = [
        Series(name, members, colour, is_one_mode=True)
        for (name, members), colour in zip(modes.items(), COLOURS, strict=False)
    ]
    if len(modes) > len(COLOURS):
        lightest = list(modes.values())[len(COLOURS) - 1 :]
        members = np.any(lightest, axis=0)
        name = f"{len(lightest)} more: {members.mean():.1%}"
        series[-1] = Series(name, members, COLOURS[-1], is_one_mode=False)
    return series


def _default_entries(samples: Mapping[str, np.ndarray], latents: Sequence[str]) -> list[Entry]:
    """The smallest latent sites, which tend to be the hyperparameters, in the model's order."""
    remaining = sorted((_free_entries(site, samples[site]) for site in latents), key=len)
    chosen: list[Entry] = []
    while remaining and len(chosen) + len(remaining[0]) <= MOST_BY_DEFAULT:
        chosen += remaining.pop(0)

    # If those are few, add the first entry of each larger site, then the second, and so on.
    for position in range(FEWEST_BY_DEFAULT):
        for site_entries in remaining:
            if len(chosen) < FEWEST_BY_DEFAULT and position < len(site_entries):
                chosen.append(site_entries[position])
    return sorted(chosen, key=lambda entry: (latents.index(entry.site), entry.indices))


def _free_entries(site: str, draws: np.ndarray) -> list[Entry]:
    """A site's first entries, less those that are constant or that the others determine."""
    is_free = ~is_constant(draws)

    is_square = draws.ndim > 2 and draws.shape[-1] == draws.shape[-2]
    if is_square:
        matrices = draws[:DRAWS_FOR_STRUCTURE]
        below_diagonal = np.tri(draws.shape[-1], k=-1, dtype=bool)
        if np.allclose(matrices, matrices.mT, atol=0):  # symmetric
            is_free &= ~below_diagonal
        elif np.allclose((matrices**2).sum(-1), 1) and not matrices[..., below_diagonal.T].any():
            # The Cholesky factor of a correlation matrix. Its rows have length 1, which determines
            # its diagonal.
            is_free &= below_diagonal

    # One more than can be shown is enough to tell that a site is too large to show whole.
    first = np.argwhere(is_free)[: MOST_BY_DEFAULT + 1]
    return [Entry(site, tuple(indices)) for indices in first.tolist()]


def _named_entries(argument: str, names: Names, naming: Naming) -> list[Entry]:
    """The entries that one of the user's arguments names, in order and with no repeats."""
    if isinstance(names, str):
        names = [names]
    named: list[Entry] = []
    for name in names:
        named += naming.find(argument, name)
    return list(dict.fromkeys(named))


def _one_each(argument: str, values: Sequence[Value], shown: list[Entry]) -> dict[Entry, Value]:
    """A user's list, which must have one item for each entry that is shown."""
    if isinstance(values, str) or len(values) != len(shown):
        raise ValueError(
            f"{argument} must be a dict by site, or a list with one item for each of the entries "
            f"shown: {', '.join(entry.name for entry in shown)}."
        )
    return dict(zip(shown, values, strict=True))


def _true_values(truths: Truths | None, shown: list[Entry], naming: Naming) -> dict[Entry, float]:
    """The true value of each entry that has one. None and NaN stand for unknown."""
    if truths is None:
        return {}

    by_entry: dict[Entry, float] = {}
    if isinstance(truths, Mapping):
        for name, given in truths.items():
            named = naming.find("truths", name)
            values = checks.floats(f"truths[{name!r}]", np.nan if given is None else given)
            shape = naming.shapes.get(name, ())
            if values.shape != shape:
                raise ValueError(f"truths[{name!r}] must have shape {shape}; got {values.shape}.")
            by_entry.update(zip(named, np.ravel(values).tolist(), strict=True))
    else:
        listed = list(_one_each("truths", truths, shown).values())
        by_entry.update(zip(shown, checks.floats("truths", listed).tolist(), strict=True))
    return {entry: value for entry, value in by_entry.items() if np.isfinite(value)}


def _nearest_equivalent(angle: float, draws: np.ndarray, circle: Circle) -> float:
    """An angle, moved by whole periods to lie among draws that have been unwrapped."""
    middle = (draws.min() + draws.max()) / 2
    revolutions = np.round((angle - middle) / circle.period)
    return angle - circle.period * revolutions


def _check_positive(entry: Entry, draws: np.ndarray, truth: float | None) -> None:
    """Refuse a logarithmic axis that could not show everything."""
    if np.nanmin(draws) <= 0:
        raise ValueError(f"log names {entry.name}, some of whose draws are not positive.")
    if truth is not None and truth <= 0:
        raise ValueError(f"log names {entry.name}, whose true value is not positive.")


def _legend(figure: Figure, series: list[Series], columns: list[Column]) -> None:
    handles: list[Patch | Line2D] = []
    lines = ["Titles: median, 68% interval"]
    if len(columns) > 1:
        lines.append("Contours: 68% and 95%")
    if len(series) > 1:
        handles += [Patch(color=each.colour, label=each.name) for each in series]
        lines.append("Each mode is at its own height")
    if any(column.truth is not None for column in columns):
        handles.append(Line2D([], [], color="black", linewidth=0.8, ls="--", label="true value"))

    figure.legend(
        handles=handles,
        title="\n".join(lines),
        loc="upper right",
        alignment="left",
        frameon=False,
        fontsize=corner.FONT_SIZE,
        title_fontsize=corner.FONT_SIZE - 1,
    )
