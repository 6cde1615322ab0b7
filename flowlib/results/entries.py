"""The entries of a result's sites, such as "theta[3]": their names, and their draws."""

import itertools
from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from flowlib.targets.posterior import entry_name

Labels = Mapping[str, str | Sequence[object]]
"""What a user calls things. A key is a site, an entry or a plate.

A string is the name to show in its place. A list names the entries along that plate, or along that
site's first axis. A list of lists does so for each of a site's axes.
"""
Plates = Mapping[str, Sequence[str | None]]
"""For each site, the plate along each of its axes."""


class Entry(NamedTuple):
    """One number of a site."""

    site: str
    """The site's name."""
    indices: tuple[int, ...]
    """One for each axis of the site, and so none for a scalar."""

    @property
    def name(self) -> str:
        """Such as "theta[3]"."""
        return entry_name(self.site, self.indices)

    def of(self, sites: Mapping[str, np.ndarray]) -> np.ndarray:
        """This entry's draws, out of those of every site."""
        index: tuple[EllipsisType | int, ...] = (..., *self.indices)
        return sites[self.site][index]


class Circle(NamedTuple):
    """The range of an angle."""

    low: float
    """Its lower bound."""
    period: float
    """The length of one revolution."""


class Naming:
    """Finds entries by name, and labels them as the user has asked.

    Args:
        shapes: The shape of one draw of each site.
        plates: The plate along each axis of each site.
        labels: See `Labels`.
    """

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], plates: Plates, labels: Labels | None = None
    ) -> None:
        if not isinstance(labels, Mapping | None):
            raise TypeError('labels must be a dict, such as {"group": ["north", "south"]}.')
        labels = labels or {}
        self.shapes = shapes
        self.plates = plates

        # The lists come first, because a key such as "effect[north]" needs them to be understood.
        lists = {name: label for name, label in labels.items() if not isinstance(label, str)}
        known = {*shapes, *itertools.chain(*plates.values())} - {None}
        for name in lists:
            if name not in known:
                raise ValueError(
                    f"labels names {name!r}, which is none of {sorted(map(str, known))}."
                )
        self.axis_labels = {site: self._axis_labels(site, lists) for site in shapes}

        self.renamed: dict[str | Entry, str] = {}
        for name, label in labels.items():
            if not isinstance(label, str):
                continue
            if name in shapes:
                self.renamed[name] = label
            else:
                (entry,) = self.find("labels", name)
                self.renamed[entry] = label

    def entries(self, site: str, most: int | None = None) -> list[Entry]:
        """A site's entries in order, or only the first `most`."""
        every = np.ndindex(self.shapes[site])
        return [Entry(site, indices) for indices in itertools.islice(every, most)]

    def label(self, entry: Entry) -> str:
        """What to show for an entry."""
        if entry in self.renamed:
            return self.renamed[entry]
        site_label = self.renamed.get(entry.site, entry.site)
        if not entry.indices:
            return site_label

        axes = self.axis_labels[entry.site]
        words = [str(axis[index]) for axis, index in zip(axes, entry.indices, strict=True)]
        return f"{site_label}[{', '.join(words)}]"

    def is_renamed(self, entry: Entry) -> bool:
        """Whether an entry's label is the user's own text, which may hold a formula."""
        return entry in self.renamed or entry.site in self.renamed

    def find(self, argument: str, name: str) -> list[Entry]:
        """The entries that a name stands for.

        Args:
            argument: The user's argument that holds the name, for the error message.
            name: A site, or one entry such as "Omega[0,1]". An index may also be one of the labels
                along its axis.
        """
        if name in self.shapes:
            return self.entries(name)

        site, _, inside = str(name).rpartition("[")
        words = [word.strip() for word in inside.removesuffix("]").split(",")]
        if site in self.shapes and name.endswith("]") and len(words) == len(self.shapes[site]):
            indices = tuple(map(_index_of, words, self.axis_labels[site]))
            if min(indices) >= 0:
                return [Entry(site, indices)]

        known = [f"{site} of shape {size}" if size else site for site, size in self.shapes.items()]
        raise ValueError(f"{argument} names {name!r}, which is no entry of {', '.join(known)}.")

    def _axis_labels(
        self, site: str, lists: Mapping[str, Sequence[object]]
    ) -> list[Sequence[object]]:
        """The labels along each axis: those given for the site, or for its plate, or numbers."""
        shape = self.shapes[site]
        plates = self.plates.get(site) or [None] * len(shape)
        given = _by_axis(lists[site], len(shape)) if site in lists else []

        axes: list[Sequence[object]] = []
        for axis, (length, plate) in enumerate(zip(shape, plates, strict=True)):
            if axis < len(given):
                axes.append(_checked_length(site, given[axis], length))
            elif plate is not None and plate in lists:
                axes.append(_checked_length(plate, lists[plate], length))
            else:
                axes.append(range(length))
        return axes


def _by_axis(labels: Sequence[Any], num_axes: int) -> list[Sequence[object]]:
    """A site's labels as one list for each leading axis, whichever way the user gave them."""
    items = list(labels)
    is_list_of_lists = bool(items) and all(np.ndim(item) == 1 for item in items)
    return items if is_list_of_lists and num_axes > 1 else [items]


def _checked_length(name: str, labels: Sequence[object], length: int) -> list[object]:
    labels = list(labels)
    if len(labels) != length:
        raise ValueError(f"labels[{name!r}] has {len(labels)} entries, and needs {length}.")
    return labels


def _index_of(word: str, axis_labels: Sequence[object]) -> int:
    """The index that a number or a label stands for along an axis, or −1 if there is none."""
    if word.isdecimal() and int(word) < len(axis_labels):
        return int(word)
    for index, label in enumerate(axis_labels):
        if str(label) == word:
            return index
    return -1


def circle_of(entry: Entry, periods: Mapping[str, np.ndarray]) -> Circle | None:
    """The range of an entry that is an angle. `periods` is `Description.periods`."""
    if entry.site not in periods:
        return None
    low, period = periods[entry.site][entry.indices]
    return Circle(low, period) if period > 0 else None


def unwrapped(angles: np.ndarray, circle: Circle) -> np.ndarray:
    """The angles, each moved by whole periods to within half a period of their circular mean.

    Draws on both sides of a bound then have a sensible mean, standard deviation and histogram.
    """
    low, period = circle
    unit_vectors = np.exp(2j * np.pi * (angles - low) / period)
    mean_in_periods = np.angle(unit_vectors.mean()) / (2 * np.pi) % 1
    start = low + period * (mean_in_periods - 0.5)
    return start + (angles - start) % period


def column(
    entry: Entry, sites: Mapping[str, np.ndarray], periods: Mapping[str, np.ndarray]
) -> np.ndarray:
    """An entry's draws as a vector of floats, `unwrapped` if it is an angle."""
    draws = entry.of(sites).ravel().astype(float)
    circle = circle_of(entry, periods)
    return draws if circle is None else unwrapped(draws, circle)
