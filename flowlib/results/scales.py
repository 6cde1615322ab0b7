"""The axes of a corner plot: how far each runs, and where it is broken to leave out empty space."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

RAREST = 0.002  # the share of a mode's draws that may fall off each end of an axis
MARGIN = 0.08  # of a piece of an axis, at each of its ends
# An axis is broken between modes if one of them would otherwise get less than this share of it,
NARROW = 0.15
MOST_PIECES = 4  # and if that takes no more pieces than this.
GAP = 0.12  # the width of a break, beside the width 1 of each piece
MOST_WHOLE_VALUES = 60  # of a discrete entry that gets a bar for each value

Span = tuple[float, float]


def span(values: np.ndarray) -> Span:
    """The range of all but the rarest values. It never passes a bound, since no value does."""
    least, low, high, most = np.quantile(values, [0, RAREST, 1 - RAREST, 1])
    reach = MARGIN * (high - low)
    return max(least, low - reach), min(most, high + reach)


def limits(values: np.ndarray) -> Span:
    """The ends of a plain axis for these values."""
    finite = values[np.isfinite(values)]
    return _padded(span(finite)) if finite.size else (-1.0, 1.0)


@dataclasses.dataclass(frozen=True)
class Scale:
    """One entry's axis, which is shared by a row and a column of panels.

    Densities are estimated on the axis's own scale, so on a logarithmic axis they are densities of
    the logarithm. Modes that are narrow and far apart, such as the aliases of a period, would all
    be spikes on one straight axis. So each gets a piece of its own, and the space between is cut.
    """

    pieces: tuple[Span, ...]
    """The stretches that are shown, in rising order, in logarithms if the axis is logarithmic."""
    is_log: bool
    is_discrete: bool

    @staticmethod
    def of(
        groups: Sequence[np.ndarray], marks: Sequence[float] = (), *, log: bool = False
    ) -> "Scale":
        """The axis for some groups of draws, such as modes, and for any `marks` such as a truth."""
        finite = [own[np.isfinite(own)] for own in groups if np.isfinite(own).any()] or [np.ones(1)]
        every = np.concatenate(finite)
        is_whole = (every == every.round()).all() and np.ptp(every) <= MOST_WHOLE_VALUES
        if is_whole and not log:
            ends = min([every.min(), *marks]) - 0.6, max([every.max(), *marks]) + 0.6
            return Scale((ends,), is_log=False, is_discrete=True)

        straighten = np.log10 if log else np.asarray
        spans = [span(straighten(own)) for own in finite]
        points = [(float(straighten(mark)),) * 2 for mark in marks]
        whole = _hull([*spans, *points])
        pieces = _apart([*map(_padded, spans)], points)
        is_cramped = min(high - low for low, high in pieces) < NARROW * (whole[1] - whole[0])
        if not is_cramped or not 1 < len(pieces) <= MOST_PIECES:
            pieces = [_padded(whole)]
        return Scale(tuple(pieces), is_log=log, is_discrete=False)

    def straight(self, values: np.ndarray) -> np.ndarray:
        """Values on the scale on which their density is estimated."""
        return np.log10(values) if self.is_log else values

    def unstraight(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `straight`."""
        return 10.0 ** np.asarray(values) if self.is_log else np.asarray(values)

    def apply(self, axes: Axes, which: str, ink: str) -> None:
        """Give the "x" or the "y" axis of a panel this scale and its ticks.

        Coordinates stay in the model's own units, so a user can draw more on the panel.
        """
        axis = axes.xaxis if which == "x" else axes.yaxis
        set_scale = axes.set_xscale if which == "x" else axes.set_yscale
        shade = axes.axvspan if which == "x" else axes.axhspan
        ends = self.unstraight(np.ravel(self.pieces))
        if len(self.pieces) > 1:
            set_scale("function", functions=(self._position, self._value))
            for before, after in ends[1:-1].reshape(-1, 2):
                shade(before, after, color=ink, alpha=0.15, linewidth=0, zorder=0)
            ticks = [_ticks(low, high) for low, high in ends.reshape(-1, 2)]
            axis.set_ticks(np.concatenate(ticks), [text for own in ticks for text in _written(own)])
        elif self.is_log:
            set_scale("log")
            if ends[1] < 100 * ends[0]:  # too few powers of ten to label
                ticks_shown = _log_ticks(*ends)
                axis.set_ticks(ticks_shown, [f"{tick:.12g}" for tick in ticks_shown])
            else:
                axis.set_major_locator(ticker.LogLocator(numticks=4))
            axis.set_minor_formatter(ticker.NullFormatter())
        else:
            ticks_shown = _round_numbers(ends[0], ends[1], least=3)
            if self.is_discrete and len(whole := np.arange(np.ceil(ends[0]), ends[1]) + 0.0) <= 4:
                ticks_shown = whole
            ticks_shown = ticks_shown[:: 1 + (len(ticks_shown) > 5)]
            axis.set_ticks(ticks_shown, _written(ticks_shown))
        axes.set(**{f"{which}lim": (ends[0], ends[-1])})

    def _knots(self) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the pieces, and their places along a broken axis; and one far point beyond
        each end, so that what lies off the axis is drawn off it."""
        values = np.ravel(self.pieces)
        places = np.cumsum([0, *[1, GAP] * len(self.pieces)])[:-1]
        first, last = 1e3 * (values[1] - values[0]), 1e3 * (values[-1] - values[-2])
        return (
            np.array([values[0] - first, *values, values[-1] + last]),
            np.array([-1e3, *places, places[-1] + 1e3]),
        )

    def _position(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.interp(self.straight(values), *self._knots())

    def _value(self, positions: np.ndarray) -> np.ndarray:
        return self.unstraight(np.interp(positions, *self._knots()[::-1]))


def _padded(own: Span) -> Span:
    low, high = own
    margin = MARGIN * (high - low) or 0.05 * abs(low) or 0.5
    return low - margin, high + margin


def _hull(spans: Sequence[Span]) -> Span:
    return min(low for low, _ in spans), max(high for _, high in spans)


def _apart(spans: list[Span], points: list[Span]) -> list[Span]:
    """The spans in order, with the nearest one stretched to each point, and joined if they meet."""
    for point, _ in points:
        nearest = int(np.argmin([max(low - point, point - high) for low, high in spans]))
        if not spans[nearest][0] < point < spans[nearest][1]:
            spans[nearest] = _padded(_hull([spans[nearest], (point, point)]))
    pieces: list[Span] = []
    for own in sorted(spans):
        if pieces and own[0] <= pieces[-1][1]:
            pieces[-1] = _hull([pieces[-1], own])
        else:
            pieces.append(own)
    return pieces


def _ticks(low: float, high: float) -> np.ndarray:
    """Two round numbers within one piece, clear of each other and of the next piece's."""
    room = (high - low) / 7
    found = _round_numbers(low + room, high - room, least=2)
    if found[-1] - found[0] < 2.5 * room:
        found = _round_numbers(low + room, high - room, least=3)
    return found[[0, -1]]


def _written(ticks: np.ndarray) -> list[str]:
    """Round numbers as text, all to the same place. None needs an offset added to be read."""
    size = np.abs(ticks).max()
    notation = "f" if size == 0 or 1e-4 <= size < 1e7 else "e"
    for digits in range(17):
        texts = [f"{tick:.{digits}{notation}}" for tick in ticks]
        if np.allclose(np.array(texts, float), ticks, rtol=0, atol=1e-15 * size):
            break
    return ["0" if notation == "e" and not float(own) else own.replace("-", "−") for own in texts]


def _log_ticks(low: float, high: float) -> np.ndarray:
    powers = 10.0 ** np.arange(np.floor(np.log10(low)), np.log10(high))
    for leading in ([1, 3], [1, 2, 5]):
        found = np.outer(powers, leading).ravel()
        if len(found := found[(found >= low) & (found <= high)]) >= 3:
            return found
    return _round_numbers(low, high, least=2)


def _round_numbers(low: float, high: float, least: int) -> np.ndarray:
    """The roundest evenly spaced numbers, of which at least so many lie between two values."""
    largest = np.ceil(np.log10(high - low))
    for fall, leading in itertools.product(range(3), (10, 5, 2)):
        step = leading * 10.0 ** (largest - 1 - fall)
        if len(found := step * np.arange(np.ceil(low / step), np.floor(high / step) + 1)) >= least:
            break
    return found + 0.0  # which turns −0 into 0
