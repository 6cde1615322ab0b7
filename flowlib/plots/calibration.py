"""Pictures of a learned posterior's calibration."""

from collections.abc import Mapping

import numpy as np

from flowlib.plots import page
from flowlib.plots.page import Html
from flowlib.plots.palette import INK, colour
from flowlib.simulation.calibration import Calibration

# One report, or several named by the method whose colour they take.
Reports = Calibration | Mapping[str, Calibration]


def ranks(reports: Reports, title: str = "Ranks of the truth", note: str = "") -> Html:
    """How far each parameter's ranks are from uniform, as a difference of distribution functions.

    An exact posterior stays in the grey band. A hump or a dip is bias. A hump and then a dip is a
    posterior that is too narrow, and the reverse one that is too wide.
    """
    named = _named(reports)
    figure, axes = page.panel("rank, as a share of the draws", "excess share at or below")
    band = max(report.band for report in named.values())
    axes.axhspan(-band, band, color=INK, alpha=0.18, linewidth=0)
    axes.axhline(0, color=INK, linewidth=0.7)
    for method, report in named.items():
        excess = np.transpose([report.cumulative(c) - report.levels for c in report.ranks.T])
        axes.plot(report.levels, excess, color=colour(method), linewidth=1.2)[0].set_label(method)
    reach = max(1.8 * band, *np.abs(axes.get_ylim()))
    axes.set(xlim=(0, 1), ylim=(-reach, reach))
    if len(named) > 1:
        page.legend(axes, loc="upper center", ncols=2, columnspacing=1, borderaxespad=0)
    return page.show(figure, title, note)


def coverage(reports: Reports, title: str = "Expected coverage", note: str = "") -> Html:
    """How often credible regions hold the truth. Below the grey band is overconfidence."""
    named = _named(reports)
    figure, axes = page.panel("credible level", "share that hold the truth")
    band, ends = max(report.band for report in named.values()), np.array([0.0, 1.0])
    axes.fill_between(ends, ends - band, ends + band, color=INK, alpha=0.18, linewidth=0)
    axes.plot(ends, ends, color=INK, linewidth=0.7)
    for method, report in named.items():
        axes.plot(report.levels, report.coverage(report.levels), color=colour(method), label=method)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    if len(named) > 1:
        page.legend(axes, loc="lower right")
    return page.show(figure, title, note)


def _named(reports: Reports) -> Mapping[str, Calibration]:
    named = reports if isinstance(reports, Mapping) else {"flow matching": reports}
    if not named or not all(isinstance(report, Calibration) for report in named.values()):
        raise TypeError("reports must be what flowlib.calibrate returns, or a dict of those.")
    return named
