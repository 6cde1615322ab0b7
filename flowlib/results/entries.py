"""The entries of a result's sites, such as "theta[3]": their names, and which of them vary."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowlib.targets.posterior import entry_name

# What a user calls things. A key is a site, an entry or a plate. A string is the name to show in
# its place. A list names the entries along that plate, or along that site's first axis; a list of
# lists does so for each of a site's axes.
Labels = Mapping[str, str | Sequence[object]]
Plates = Mapping[str, Sequence[str | None]]  # for each site, the plate along each of its axes


class Entry(NamedTuple):
    """One number of a site."""

    site: str
    place: tuple[int, ...]

    @property
    def name(self) -> str:
        return entry_name(self.site, self.place)

    def of(self, sites: Mapping[str, np.ndarray]) -> np.ndarray:
        """Its draws, from those of every site."""
        index: Any = ..., *self.place
        return sites[self.site][index]


class Naming:
    """Finds entries by name, and names them as the user has asked.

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
        self.shapes, self.plates = shapes, plates
        self.axis_labels = {k: v for k, v in (labels or {}).items() if not isinstance(v, str)}
        known = {*shapes, *itertools.chain(*plates.values())} - {None}
        if unknown := [name for name in self.axis_labels if name not in known]:
            raise ValueError(
                f"labels names {unknown[0]!r}, which is none of {sorted(map(str, known))}."
            )
        self.axes = {site: self._axes(site) for site in shapes}
        self.renamed: dict[str | Entry, str] = {}
        for name, label in (labels or {}).items():
            if isinstance(label, str):
                self.renamed[name if name in shapes else self.find("labels", name)[0]] = label

    def entries(self, site: str, most: int | None = None) -> list[Entry]:
        """A site's entries in order, or the first few."""
        places = itertools.islice(np.ndindex(self.shapes[site]), most)
        return [Entry(site, place) for place in places]

    def label(self, entry: Entry) -> str:
        """What to show for an entry."""
        if entry in self.renamed:
            return self.renamed[entry]
        stem = self.renamed.get(entry.site, entry.site)
        along = (str(axis[i]) for axis, i in zip(self.axes[entry.site], entry.place, strict=True))
        return f"{stem}[{', '.join(along)}]" if entry.place else stem

    def is_renamed(self, entry: Entry) -> bool:
        """Whether an entry's label is the user's own text, which may hold a formula."""
        return entry in self.renamed or entry.site in self.renamed

    def find(self, argument: str, name: str) -> list[Entry]:
        """The entries that a name stands for: all of a site, or one such as "Omega[0,1]".

        An index may also be one of the labels along its axis. `argument` is for the error.
        """
        if name in self.shapes:
            return self.entries(name)
        site, _, inside = str(name).rpartition("[")
        words = [word.strip() for word in inside.removesuffix("]").split(",")]
        if site in self.shapes and name.endswith("]") and len(words) == len(self.shapes[site]):
            place = tuple(map(_position, words, self.axes[site]))
            if min(place) >= 0:
                return [Entry(site, place)]
        known = [site + (f" of shape {own}" if own else "") for site, own in self.shapes.items()]
        raise ValueError(f"{argument} names {name!r}, which is no entry of {', '.join(known)}.")

    def _axes(self, site: str) -> list[Sequence[object]]:
        """The labels along each axis of a site: its own, or its plate's, or else numbers."""
        shape = self.shapes[site]
        own: list[Any] = list(self.axis_labels.get(site, ()))
        plates = self.plates.get(site) or [None] * len(shape)
        is_by_axis = bool(own) and all(np.ndim(item) == 1 for item in own) and len(shape) > 1
        given = own if is_by_axis else [own] * (site in self.axis_labels)
        axes: list[Sequence[object]] = []
        for axis, (length, plate) in enumerate(zip(shape, plates, strict=True)):
            if axis < len(given):
                key, labels = site, list(given[axis])
            elif plate in self.axis_labels:
                key, labels = plate, list(self.axis_labels[plate])
            else:
                axes.append(range(length))
                continue
            if len(labels) != length:
                raise ValueError(f"labels[{key!r}] has {len(labels)} entries, and needs {length}.")
            axes.append(labels)
        return axes


def _position(word: str, axis: Sequence[object]) -> int:
    """The index that a number or a label stands for along an axis, or −1."""
    if word.isdecimal() and int(word) < len(axis):
        return int(word)
    return next((index for index, label in enumerate(axis) if str(label) == word), -1)


def unwrapped(angles: np.ndarray, low: float, period: float) -> np.ndarray:
    """Angles within half a turn of their circular mean, which lies between the bounds."""
    mean = np.angle(np.exp(2j * np.pi * (angles - low) / period).mean()) / (2 * np.pi) % 1
    start = low + period * (mean - 0.5)
    return start + (angles - start) % period


def circle_of(entry: Entry, periods: Mapping[str, np.ndarray]) -> tuple[float, float] | None:
    """The lower bound and the period of an entry that is an angle."""
    if entry.site not in periods:
        return None
    low, period = periods[entry.site][entry.place]
    return (low, period) if period > 0 else None


def column(
    entry: Entry, sites: Mapping[str, np.ndarray], periods: Mapping[str, np.ndarray]
) -> np.ndarray:
    """An entry's draws as floats. An angle's lie around their circular mean, across any seam."""
    draws, circle = entry.of(sites).ravel().astype(float), circle_of(entry, periods)
    return draws if circle is None else unwrapped(draws, *circle)
