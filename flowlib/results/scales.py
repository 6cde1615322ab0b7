"""The axes of a corner plot: how far each runs, and where it is broken to leave out empty space."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

RAREST = 0.002  # the share of a mode's draws that may fall off each end of an axis
MARGIN = 0.08  # the space at each end of a piece of an axis, as a share of the piece's length

MIN_SHARE = 0.15  # an axis is broken between modes if one would otherwise get less of it than this,
MOST_PIECES = 4  # and if that takes no more pieces than this
GAP = 0.12  # the width of a break, where each piece has width 1
FAR = 1e3  # widths of a piece, for which a broken axis is extended beyond its ends

MOST_WHOLE_VALUES = 60  # the range of whole numbers up to which each gets a bar of its own
BAR_MARGIN = 0.6  # beyond the outermost whole numbers: half a bar, and a little more
MOST_TICKS = 5  # on a linear axis; of more, every other one is dropped


class Span(NamedTuple):
    """An interval along an axis."""

    low: float
    high: float

    @property
    def length(self) -> float:
        return self.high - self.low


def span(values: np.ndarray) -> Span:
    """The range of all but the rarest values. It never passes a bound, since no value does."""
    least, low, high, most = np.quantile(values, [0, RAREST, 1 - RAREST, 1])
    margin = MARGIN * (high - low)
    return Span(max(least, low - margin), min(most, high + margin))


def limits(values: np.ndarray) -> Span:
    """The ends of an unbroken linear axis for these values."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return Span(-1.0, 1.0)
    return _padded(span(finite))


@dataclasses.dataclass(frozen=True)
class Scale:
    """One entry's axis, which is shared by a row and a column of panels.

    Densities are estimated on the axis's own scale, so on a logarithmic axis they are densities of
    the logarithm. Modes that are narrow and far apart, such as the aliases of a period, would all
    be spikes on one unbroken axis. So each gets a piece of its own, and the space between is cut.
    """

    pieces: tuple[Span, ...]
    """The stretches that are shown, in rising order, in logarithms if the axis is logarithmic."""
    is_log: bool
    """Whether the axis is logarithmic."""
    is_discrete: bool
    """Whether the entry takes only a few whole values."""

    @staticmethod
    def of(
        groups: Sequence[np.ndarray], marks: Sequence[float] = (), *, log: bool = False
    ) -> "Scale":
        """The axis for one entry.

        Args:
            groups: The entry's draws in each mode.
            marks: Other values that must be on the axis, such as a true value.
            log: Whether the axis is to be logarithmic.
        """
        finite = [draws[np.isfinite(draws)] for draws in groups]
        finite = [draws for draws in finite if draws.size] or [np.ones(1)]

        pooled = np.concatenate(finite)
        is_whole = (pooled == pooled.round()).all() and np.ptp(pooled) <= MOST_WHOLE_VALUES
        if is_whole and not log:
            low = min([pooled.min(), *marks]) - BAR_MARGIN
            high = max([pooled.max(), *marks]) + BAR_MARGIN
            return Scale((Span(low, high),), is_log=False, is_discrete=True)

        transform = np.log10 if log else np.asarray
        spans = [span(transform(draws)) for draws in finite]
        points = [float(transform(mark)) for mark in marks]
        unbroken = _hull([*spans, *(Span(point, point) for point in points)])

        padded = [_padded(of_mode) for of_mode in spans]
        pieces = _merged(_stretched_to(points, padded))
        is_cramped = min(piece.length for piece in pieces) < MIN_SHARE * unbroken.length
        if not is_cramped or not 1 < len(pieces) <= MOST_PIECES:
            pieces = [_padded(unbroken)]
        return Scale(tuple(pieces), is_log=log, is_discrete=False)

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Values on the scale on which their density is estimated: their logarithms, or as is."""
        return np.log10(values) if self.is_log else values

    def inverse_transform(self, values: np.ndarray) -> np.ndarray:
        """Transformed values back in the model's units."""
        values = np.asarray(values)
        return 10.0**values if self.is_log else values

    def apply(self, axes: Axes, which: Literal["x", "y"], ink: str) -> None:
        """Give one axis of a panel this scale and its ticks, and shade any breaks in `ink`.

        Coordinates stay in the model's own units, so a user can draw more on the panel.
        """
        axis = axes.xaxis if which == "x" else axes.yaxis
        set_scale = axes.set_xscale if which == "x" else axes.set_yscale
        shade = axes.axvspan if which == "x" else axes.axhspan
        ends = self.inverse_transform(np.ravel(self.pieces))
        low, high = ends[0], ends[-1]

        if len(self.pieces) > 1:
            set_scale("function", functions=(self._position_of, self._value_at))
            breaks = ends[1:-1].reshape(-1, 2)
            for start, end in breaks:
                shade(start, end, color=ink, alpha=0.15, linewidth=0, zorder=0)
            axis.set_ticks(*_broken_ticks(ends.reshape(-1, 2)))
        elif self.is_log:
            set_scale("log")
            if high < 100 * low:  # too few powers of ten to label
                ticks = _log_ticks(low, high)
                axis.set_ticks(ticks, [f"{tick:.12g}" for tick in ticks])
            else:
                axis.set_major_locator(ticker.LogLocator(numticks=4))
            axis.set_minor_formatter(ticker.NullFormatter())
        else:
            ticks = _linear_ticks(low, high, is_discrete=self.is_discrete)
            axis.set_ticks(ticks, _tick_labels(ticks))
        axes.set(**{f"{which}lim": (low, high)})

    def _knots(self) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the pieces, and their positions along a broken axis.

        One far knot is added beyond each end. Without it, interpolation would draw everything that
        lies off the axis on its edge.
        """
        ends = np.ravel(self.pieces)
        widths = [1, GAP] * len(self.pieces)
        positions = np.cumsum([0, *widths[:-1]])

        first, last = self.pieces[0], self.pieces[-1]
        return (
            np.array([first.low - FAR * first.length, *ends, last.high + FAR * last.length]),
            np.array([-FAR, *positions, positions[-1] + FAR]),
        )

    def _position_of(self, values: np.ndarray) -> np.ndarray:
        knot_values, knot_positions = self._knots()
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.interp(self.transform(values), knot_values, knot_positions)

    def _value_at(self, positions: np.ndarray) -> np.ndarray:
        knot_values, knot_positions = self._knots()
        return self.inverse_transform(np.interp(positions, knot_positions, knot_values))


def _padded(bare: Span) -> Span:
    """A span with a margin at each end. A single point gets one too, even at zero."""
    margin = MARGIN * bare.length or 0.05 * abs(bare.low) or 0.5
    return Span(bare.low - margin, bare.high + margin)


def _hull(spans: Sequence[Span]) -> Span:
    """The shortest span that holds them all."""
    return Span(min(low for low, _ in spans), max(high for _, high in spans))


def _stretched_to(points: list[float], spans: list[Span]) -> list[Span]:
    """The spans, with the nearest one stretched to hold each point that lies outside them all."""
    spans = list(spans)
    for point in points:
        distances = [max(low - point, point - high) for low, high in spans]
        index = int(np.argmin(distances))
        nearest = spans[index]
        if not nearest.low < point < nearest.high:
            spans[index] = _padded(_hull([nearest, Span(point, point)]))
    return spans


def _merged(spans: list[Span]) -> list[Span]:
    """The spans in rising order, with those that overlap joined into one."""
    pieces: list[Span] = []
    for following in sorted(spans):
        if pieces and following.low <= pieces[-1].high:
            pieces[-1] = _hull([pieces[-1], following])
        else:
            pieces.append(following)
    return pieces


def _linear_ticks(low: float, high: float, *, is_discrete: bool) -> np.ndarray:
    if is_discrete:
        whole_numbers = np.arange(np.ceil(low), high) + 0.0  # adding 0 makes −0 into 0
        if len(whole_numbers) < MOST_TICKS:
            return whole_numbers
    ticks = _round_numbers(low, high, least=3)
    return ticks[::2] if len(ticks) > MOST_TICKS else ticks


def _log_ticks(low: float, high: float) -> np.ndarray:
    """Ticks for a logarithmic axis that spans under two powers of ten."""
    powers = 10.0 ** np.arange(np.floor(np.log10(low)), np.log10(high))
    for leading_digits in ([1, 3], [1, 2, 5]):
        candidates = np.outer(powers, leading_digits).ravel()
        ticks = candidates[(candidates >= low) & (candidates <= high)]
        if len(ticks) >= 3:
            return ticks
    return _round_numbers(low, high, least=2)


def _broken_ticks(pieces: np.ndarray) -> tuple[list[float], list[str]]:
    """Two ticks in each piece, clear of each other and of the next piece's, and their labels."""
    ticks: list[float] = []
    labels: list[str] = []
    for low, high in pieces:
        margin = (high - low) / 7
        candidates = _round_numbers(low + margin, high - margin, least=2)
        if candidates[-1] - candidates[0] < 2.5 * margin:  # their labels would touch
            candidates = _round_numbers(low + margin, high - margin, least=3)
        outermost = candidates[[0, -1]]
        ticks.extend(outermost)
        labels.extend(_tick_labels(outermost))
    return ticks, labels


def _tick_labels(ticks: np.ndarray) -> list[str]:
    """Round numbers as text, with the fewest digits that write them all exactly.

    Matplotlib's own labels can need an offset or a factor, for which a small panel has no room.
    """
    largest = np.abs(ticks).max()
    notation = "f" if largest == 0 or 1e-4 <= largest < 1e7 else "e"
    for digits in range(17):
        texts = [f"{tick:.{digits}{notation}}" for tick in ticks]
        if np.allclose(np.array(texts, float), ticks, rtol=0, atol=1e-15 * largest):
            break

    if notation == "e":
        texts = ["0" if float(text) == 0 else text for text in texts]
    return [text.replace("-", "−") for text in texts]


def _round_numbers(low: float, high: float, least: int) -> np.ndarray:
    """The roundest evenly spaced numbers, of which at least so many lie between two values."""
    exponent = np.ceil(np.log10(high - low))
    # Steps are tried from the longest down: 10, 5, 2, 1, 0.5 and so on, times a power of ten.
    for decades_down, leading in itertools.product(range(3), (10, 5, 2)):
        step = leading * 10.0 ** (exponent - 1 - decades_down)
        numbers = step * np.arange(np.ceil(low / step), np.floor(high / step) + 1)
        if len(numbers) >= least:
            break
    return numbers + 0.0  # adding 0 makes −0 into 0
