"""A result's modes: each one's weight, draws and summary."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from flowlib.results import entries
from flowlib.results.entries import Entry, Labels, Naming
from flowlib.results.statistics import LEAST_DRAWS, is_constant, mean_ess
from flowlib.results.summary import ROWS_PER_SITE, Summary, Table, data_frame, moments, site_table
from flowlib.targets.posterior import Description

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

    from flowlib.results.plotting import Names, Truths

MODES_SHOWN = 8
ENTRIES_SHOWN = 3  # of those that differ most between the modes


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Mode:
    """A region of the posterior that valleys cut off from the rest."""

    weight: float
    """Its share of the draws, with all of its copies."""
    weight_error: float
    """The Monte Carlo error of that share."""
    copies: int
    """How many times the model's symmetries repeat it. The draws are all moved into one copy."""
    members: np.ndarray
    """Which draws lie in it, shaped (chain, draw)."""
    sites: Mapping[str, np.ndarray]
    about: Description

    @property
    def samples(self) -> dict[str, np.ndarray]:
        """Each site's draws in this mode, shaped (draw, *site shape)."""
        return {name: draws[self.members] for name, draws in self.sites.items()}

    def summary(
        self,
        labels: Labels | None = None,
        *,
        max_entries: int | None = ROWS_PER_SITE,
    ) -> Summary:
        """A table of the sites within this mode. See `Result.summary`."""
        title = f"A mode with {self.share} of the posterior, in {self.members.sum():,} draws."
        notes = [f"It stands for {self.copies:,} symmetric copies."] if self.copies > 1 else []
        table = site_table(self.samples, self.about, {}, labels, max_entries)
        return Summary.of(title, [], [table], notes)

    def table(self, labels: Labels | None = None) -> "pandas.DataFrame":
        """The sites within this mode, as `Result.table` gives them but with no diagnostics."""
        return data_frame(self.samples, self.about, {}, labels)

    def plot(
        self,
        sites: "Names | None" = None,
        labels: Labels | Sequence[str] | None = None,
        truths: "Truths | None" = None,
        log: "Names" = (),
    ) -> "Figure":
        """A corner plot of this mode alone. See `Result.plot`."""
        from flowlib.results.plotting import figure_of  # Matplotlib is slow to import

        every = {"": np.ones(self.members.sum(), bool)}
        return figure_of(self.samples, self.about, every, sites, labels, truths, log)

    @property
    def share(self) -> str:
        """The weight and its error, in words."""
        return f"{self.weight:.1%} ± {self.weight_error:.1%}"

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().markup


def from_labels(
    labels: np.ndarray, copies: int, sites: Mapping[str, np.ndarray], about: Description
) -> list[Mode]:
    """The modes of draws whose labels are shaped (chain, draw)."""
    found = []
    for label in range(labels.max() + 1):
        members = labels == label
        weight, effective = float(members.mean()), float(len(labels))
        if labels.shape[1] >= LEAST_DRAWS and weight < 1:
            effective = min(float(mean_ess(members)), members.size)
        error = float(np.sqrt(weight * (1 - weight) / effective))
        found.append(Mode(weight, error, copies, members, sites, about))
    return found


def mode_table(modes: Sequence[Mode], labels: Labels | None = None) -> Table:
    """Each mode's weight, and its place in the entries of the latents that best tell them apart."""
    shown, sites, about = modes[:MODES_SHOWN], modes[0].sites, modes[0].about
    contrasts = []
    for name in about.latents:
        each = [sites[name][mode.members] for mode in shown]
        with np.errstate(all="ignore"):
            within = np.mean([draws.std(0) for draws in each], axis=0)
            contrast = np.nan_to_num(np.ptp([draws.mean(0) for draws in each], axis=0) / within)
        contrast = np.where(is_constant(np.concatenate(each)), -1, contrast)
        for flat in np.argsort(-contrast, axis=None)[:ENTRIES_SHOWN]:
            place = tuple(map(int, np.unravel_index(flat, contrast.shape)))
            contrasts.append((contrast[place], Entry(name, place)))
    best = [entry for _, entry in sorted(contrasts, key=lambda found: -found[0])[:ENTRIES_SHOWN]]
    naming = Naming({name: own.shape[2:] for name, own in sites.items()}, about.plates, labels)
    rows = [("mode", "weight", *map(naming.label, best))]
    for number, mode in enumerate(shown):
        draws = {entry.site: sites[entry.site][mode.members] for entry in best}
        places = [moments(entries.column(entry, draws, about.periods)) for entry in best]
        rows.append((str(number), mode.share, *(f"{mean} ± {sd}" for mean, sd, *_ in places)))
    if rest := modes[MODES_SHOWN:]:
        weight = f"{sum(mode.weight for mode in rest):.1%}"
        rows.append((f"{len(rest)} more", weight, *[""] * len(best)))
    return rows
