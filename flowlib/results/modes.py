"""A result's modes: each one's weight, draws and summary."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowlib.models.sites import entry_name
from flowlib.results.statistics import LEAST_DRAWS, mean_ess
from flowlib.results.summary import ROWS_PER_SITE, Summary, Table, moments, site_table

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
    periods: Mapping[str, np.ndarray]

    @property
    def samples(self) -> dict[str, np.ndarray]:
        """Each site's draws in this mode, shaped (draw, *site shape)."""
        return {name: draws[self.members] for name, draws in self.sites.items()}

    def summary(
        self,
        labels: Mapping[str, Sequence[Any]] | None = None,
        *,
        max_entries: int | None = ROWS_PER_SITE,
    ) -> Summary:
        """A table of the sites within this mode. `labels` names the entries of a site."""
        title = f"A mode with {self.share} of the posterior, in {self.members.sum():,} draws."
        notes = [f"It stands for {self.copies:,} symmetric copies."] if self.copies > 1 else []
        table = site_table(self.samples, self.periods, {}, labels or {}, {}, max_entries)
        return Summary.of(title, [], [table], notes)

    @property
    def share(self) -> str:
        """The weight and its error, in words."""
        return f"{self.weight:.1%} ± {self.weight_error:.1%}"

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().markup


def from_labels(
    labels: np.ndarray, copies: int, sites: Mapping[str, np.ndarray], periods: Mapping[str, Any]
) -> list[Mode]:
    """The modes of draws whose labels are shaped (chain, draw)."""
    found = []
    for label in range(labels.max() + 1):
        members = labels == label
        weight, effective = float(members.mean()), float(len(labels))
        if labels.shape[1] >= LEAST_DRAWS and weight < 1:
            effective = min(float(mean_ess(members)), members.size)
        error = float(np.sqrt(weight * (1 - weight) / effective))
        found.append(Mode(weight, error, copies, members, sites, periods))
    return found


def mode_table(modes: Sequence[Mode], names: Sequence[str]) -> Table:
    """Each mode's weight, and its place in the entries of these sites that best tell them apart."""
    shown, sites, periods = modes[:MODES_SHOWN], modes[0].sites, modes[0].periods
    contrasts = []
    for name in names:
        each = [sites[name][mode.members] for mode in shown]
        with np.errstate(all="ignore"):
            within = np.mean([draws.std(0) for draws in each], axis=0)
            contrast = np.nan_to_num(np.ptp([draws.mean(0) for draws in each], axis=0) / within)
        for flat in np.argsort(-contrast, axis=None)[:ENTRIES_SHOWN]:
            index = tuple(map(int, np.unravel_index(flat, contrast.shape)))
            contrasts.append((contrast[index], name, index))
    best = sorted(contrasts, key=lambda found: -found[0])[:ENTRIES_SHOWN]
    rows = [("mode", "weight", *(entry_name(name, index) for _, name, index in best))]
    for number, mode in enumerate(shown):
        places = []
        for _, name, index in best:
            period = periods[name][index] if name in periods else None
            mean, spread, *_ = moments(sites[name][mode.members].T[index[::-1]], period)
            places.append(f"{mean} ± {spread}")
        rows.append((str(number), mode.share, *places))
    if rest := modes[MODES_SHOWN:]:
        weight = f"{sum(mode.weight for mode in rest):.1%}"
        rows.append((f"{len(rest)} more", weight, *[""] * len(best)))
    return rows
