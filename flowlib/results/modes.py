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

MODES_SHOWN = 8  # in the table of modes; one more row stands for the rest
ENTRIES_SHOWN = 3  # in that table: those that differ most between the modes


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Mode:
    """A region of the posterior that is cut off from the rest by regions of low density."""

    weight: float
    """Its share of the draws, with all of its copies."""
    weight_error: float
    """The Monte Carlo standard error of that share."""
    copies: int
    """How many times the model's symmetries repeat it. The draws are all moved into one copy."""
    members: np.ndarray
    """Which of the result's draws lie in it, shaped (chain, draw)."""
    sites: Mapping[str, np.ndarray]
    """Each site's draws in all modes, shaped (chain, draw, *site shape)."""
    description: Description
    """The sites' plates, and which of them are latent or angles."""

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
        """A table of the sites within this mode: text that also shows as HTML in a notebook.

        Args:
            labels: Names to show for sites and entries, as for `Result.table`.
            max_entries: How many entries of each site to show. None shows them all.
        """
        title = f"A mode with {self.share} of the posterior, in {self.members.sum():,} draws."
        notes = [f"It stands for {self.copies:,} symmetric copies."] if self.copies > 1 else []
        table = site_table(self.samples, self.description, {}, labels, max_entries)
        return Summary.of(title, [], [table], notes)

    def table(self, labels: Labels | None = None) -> "pandas.DataFrame":
        """The sites within this mode, as `Result.table` gives them but with no diagnostics.

        Args:
            labels: Names to show for sites and entries, as for `Result.table`.
        """
        return data_frame(self.samples, self.description, {}, labels)

    def plot(
        self,
        sites: "Names | None" = None,
        labels: Labels | Sequence[str] | None = None,
        truths: "Truths | None" = None,
        log: "Names" = (),
    ) -> "Figure":
        """A corner plot of this mode alone. `Result.plot` says more.

        Args:
            sites: Sites, or entries such as "theta[3]". By default, the smallest latent sites.
            labels: As for `Result.table`, or one name for each entry that is shown.
            truths: Values to mark: a dict by site or by entry, or one for each entry that is shown.
            log: The sites or entries that get logarithmic axes.
        """
        from flowlib.results.plotting import figure_of  # Matplotlib is slow to import

        one_mode = {"": np.ones(self.members.sum(), bool)}
        return figure_of(self.samples, self.description, one_mode, sites, labels, truths, log)

    @property
    def share(self) -> str:
        """The weight and its error as text, such as "30.1% ± 0.7%"."""
        return f"{self.weight:.1%} ± {self.weight_error:.1%}"

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().markup


def from_labels(
    labels: np.ndarray, copies: int, sites: Mapping[str, np.ndarray], description: Description
) -> list[Mode]:
    """The modes, given the number of each draw's mode in `labels`, shaped (chain, draw)."""
    modes = []
    for label in range(labels.max() + 1):
        members = labels == label
        weight = float(members.mean())
        modes.append(Mode(weight, _weight_error(members), copies, members, sites, description))
    return modes


def _weight_error(members: np.ndarray) -> float:
    """The binomial error of a mode's weight, at the effective sample size of its indicator.

    So chains that seldom move between modes give a large error, however long they are.
    """
    num_chains, num_draws = members.shape
    weight = float(members.mean())
    if num_draws >= LEAST_DRAWS and weight < 1:
        ess = min(float(mean_ess(members)), members.size)
    else:
        ess = num_chains
    return float(np.sqrt(weight * (1 - weight) / ess))


def mode_table(modes: Sequence[Mode], labels: Labels | None = None) -> Table:
    """Each mode's weight, and its mean and sd in the entries that best tell them apart."""
    shown = modes[:MODES_SHOWN]
    hidden = modes[MODES_SHOWN:]
    sites = modes[0].sites
    description = modes[0].description
    columns = _most_different_entries(shown)

    shapes = {site: draws.shape[2:] for site, draws in sites.items()}
    naming = Naming(shapes, description.plates, labels)
    table: Table = [("mode", "weight", *map(naming.label, columns))]

    for number, mode in enumerate(shown):
        row = [str(number), mode.share]
        for entry in columns:
            samples = {entry.site: sites[entry.site][mode.members]}
            within_mode = moments(entries.column(entry, samples, description.periods))
            row.append(f"{within_mode.mean} ± {within_mode.sd}")
        table.append(tuple(row))

    if hidden:
        weight = sum(mode.weight for mode in hidden)
        blanks = [""] * len(columns)
        table.append((f"{len(hidden)} more", f"{weight:.1%}", *blanks))
    return table


def _most_different_entries(modes: Sequence[Mode]) -> list[Entry]:
    """The entries of the latent sites whose means differ most between the modes."""
    contrasts: dict[Entry, float] = {}
    for site in modes[0].description.latents:
        contrast = _contrast([mode.sites[site][mode.members] for mode in modes])
        for flat_index in np.argsort(-contrast, axis=None)[:ENTRIES_SHOWN]:
            indices = tuple(map(int, np.unravel_index(flat_index, contrast.shape)))
            contrasts[Entry(site, indices)] = contrast[indices]
    return sorted(contrasts, key=lambda entry: -contrasts[entry])[:ENTRIES_SHOWN]


def _contrast(draws_by_mode: list[np.ndarray]) -> np.ndarray:
    """For each entry, the range of the modes' means over their mean sd; −1 if constant."""
    with np.errstate(all="ignore"):
        within = np.mean([draws.std(0) for draws in draws_by_mode], axis=0)
        between = np.ptp([draws.mean(0) for draws in draws_by_mode], axis=0)
        contrast = np.nan_to_num(between / within)
    return np.where(is_constant(np.concatenate(draws_by_mode)), -1, contrast)
