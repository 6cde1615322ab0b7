"""A corner plot of a result, for a paper."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowlib.models.sites import entry_name
from flowlib.results.modes import Mode
from flowlib.results.summary import unwrapped

DEFAULT_ENTRIES = 6
MAX_ENTRIES = 16
MAX_DOTS = 4000
PANEL = 1.5  # inches
# Okabe and Ito's colours, which readers with any colour blindness can tell apart. Further modes
# share the last.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#999999")

Entry = tuple[str, tuple[int, ...]]


def corner(modes: Sequence[Mode], sites: Sequence[str] | None, latents: Sequence[str]) -> Any:
    """See `Result.plot`."""
    from matplotlib.figure import Figure  # slow to import

    entries = _entries(modes[0], sites, latents)
    x = np.column_stack([_column(modes[0], entry) for entry in entries])
    colours = np.minimum(
        np.argmax([mode.members.ravel() for mode in modes], axis=0), len(COLOURS) - 1
    )
    side = max(3.2, PANEL * len(entries) + 0.8)
    figure = Figure(figsize=(side, side), layout="constrained")
    grid = figure.add_gridspec(len(entries), len(entries), wspace=0.02, hspace=0.02)
    ends = [limits(column) for column in x.T]
    for column, row in itertools.combinations_with_replacement(range(len(entries)), 2):
        axes = figure.add_subplot(grid[row, column], xlim=ends[column])
        if row == column:
            _histogram(axes, x[:, row], colours, ends[row])
        else:
            _scatter(axes, x[:, column], x[:, row], colours)
            axes.set_ylim(ends[row])
        _label(axes, entries, row, column)
    if len(modes) > 1:
        _legend(figure, modes)
    return figure


def _entries(mode: Mode, wanted: Sequence[str] | None, latents: Sequence[str]) -> list[Entry]:
    def of(site: str) -> list[Entry]:
        return [(site, index) for index in np.ndindex(mode.sites[site].shape[2:])]

    if wanted is None:  # the first entry of each site, then the second, and so on
        rounds = itertools.zip_longest(*(of(site)[:DEFAULT_ENTRIES] for site in latents))
        chosen = list(filter(None, itertools.chain(*rounds)))[:DEFAULT_ENTRIES]
        return sorted(chosen, key=lambda entry: latents.index(entry[0]))
    found: list[Entry] = []
    for name in [wanted] if isinstance(wanted, str) else wanted:
        site = name if name in mode.sites else name.rpartition("[")[0]
        own = [e for e in of(site) if name in (site, entry_name(*e))] if site in mode.sites else []
        if not own:
            raise ValueError(f"sites names {name!r}, which is no entry of {list(mode.sites)}.")
        found += own
    if not 1 <= len(found) <= MAX_ENTRIES:
        raise ValueError(
            f"sites has {len(found)} entries, and a corner plot takes 1 to {MAX_ENTRIES}. "
            'Name single entries, such as "theta[3]".'
        )
    return found


def _column(mode: Mode, entry: Entry) -> np.ndarray:
    site, index = entry
    place: Any = ..., *index
    draws = mode.sites[site][place].ravel().astype(float)
    if site in mode.periods and mode.periods[site][(*index, 1)] > 0:
        return unwrapped(draws, *mode.periods[site][index])
    return draws


def limits(column: np.ndarray) -> tuple[float, float]:
    """The ends of an axis that shows all but the rarest of these draws."""
    low, high = np.quantile(column[np.isfinite(column)], [0.002, 0.998])
    margin = 0.06 * (high - low) or 0.5
    return low - margin, high + margin


def _histogram(axes: Any, values: np.ndarray, colours: np.ndarray, limits: Any) -> None:
    groups = [values[colours == colour] for colour in range(colours.max() + 1)]
    axes.hist(
        groups, 50, range=limits, stacked=True, histtype="stepfilled", color=COLOURS[: len(groups)]
    )
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)


def _scatter(axes: Any, across: np.ndarray, up: np.ndarray, colours: np.ndarray) -> None:
    stride = -(-len(across) // MAX_DOTS)
    for colour in range(colours.max() + 1):
        own = colours[::stride] == colour
        axes.plot(
            across[::stride][own], up[::stride][own], ".",
            color=COLOURS[colour], markersize=2.5, markeredgewidth=0, alpha=0.45, rasterized=True,
        )  # fmt: skip


def _label(axes: Any, entries: list[Entry], row: int, column: int) -> None:
    is_bottom, is_left = row == len(entries) - 1, column == 0 and row > 0
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(axis="x" if row == column else "both", nbins=3, min_n_ticks=2)
    axes.ticklabel_format(axis="x" if row == column else "both", useOffset=False)
    axes.tick_params(labelbottom=is_bottom, labelleft=is_left, labelsize=8)
    axes.tick_params(axis="x", labelrotation=45 if len(entries) > 2 else 0)
    axes.xaxis.offsetText.set(visible=is_bottom, fontsize=8)
    axes.yaxis.offsetText.set(visible=is_left, fontsize=8)
    if is_bottom:
        axes.set_xlabel(entry_name(*entries[column]), parse_math=False)
    if is_left:
        axes.set_ylabel(entry_name(*entries[row]), parse_math=False)


def _legend(figure: Any, modes: Sequence[Mode]) -> None:
    from matplotlib.patches import Patch

    names = [f"mode {number}: {mode.share}" for number, mode in enumerate(modes)]
    if len(modes) > len(COLOURS):
        rest = modes[len(COLOURS) - 1 :]
        names[len(COLOURS) - 1 :] = [f"{len(rest)} more: {sum(m.weight for m in rest):.1%}"]
    patches = [Patch(color=c, label=name) for c, name in zip(COLOURS, names, strict=False)]
    place = "upper right" if len(figure.axes) > 1 else "outside upper right"
    figure.legend(handles=patches, loc=place, frameon=False, fontsize=9)
