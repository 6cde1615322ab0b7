"""Pictures of a learned posterior's calibration."""

from collections.abc import Mapping

import numpy as np

from flowlib.plots import page
from flowlib.plots.page import Html
from flowlib.plots.palette import INK, colour
from flowlib.simulation.calibration import Calibration

Reports = Calibration | Mapping[str, Calibration]
"""One report, or several, each under the name of the method whose colour it takes."""

BAND_OPACITY = 0.18


def ranks(reports: Reports, title: str = "Ranks of the truth", note: str = "") -> Html:
    """How far each parameter's ranks are from uniform, as a difference of distribution functions.

    An exact posterior stays in the grey band. A hump or a dip is bias. A hump and then a dip is a
    posterior that is too narrow, and the reverse one that is too wide.

    Args:
        reports: What `flowlib.calibrate` returns, or a dict of those by method.
        title: The text above the figure.
        note: The text below it.
    """
    by_method = _by_method(reports)
    figure, axes = page.panel("rank, as a share of the draws", "excess share at or below")

    band = max(report.band for report in by_method.values())
    axes.axhspan(-band, band, color=INK, alpha=BAND_OPACITY, linewidth=0)
    axes.axhline(0, color=INK, linewidth=0.7)

    for method, report in by_method.items():
        excess = [report.cumulative(column) - report.levels for column in report.ranks.T]
        lines = axes.plot(report.levels, np.transpose(excess), color=colour(method), linewidth=1.2)
        lines[0].set_label(method)  # one line in the legend stands for all the parameters

    limit = max(1.8 * band, *np.abs(axes.get_ylim()))
    axes.set(xlim=(0, 1), ylim=(-limit, limit))
    if len(by_method) > 1:
        page.legend(axes, loc="upper center", ncols=2, columnspacing=1, borderaxespad=0)
    return page.show(figure, title, note)


def coverage(reports: Reports, title: str = "Expected coverage", note: str = "") -> Html:
    """How often credible regions hold the truth. Below the grey band is overconfidence.

    Args:
        reports: What `flowlib.calibrate` returns, or a dict of those by method.
        title: The text above the figure.
        note: The text below it.
    """
    by_method = _by_method(reports)
    figure, axes = page.panel("credible level", "share that hold the truth")

    band = max(report.band for report in by_method.values())
    ends = np.array([0.0, 1.0])
    axes.fill_between(ends, ends - band, ends + band, color=INK, alpha=BAND_OPACITY, linewidth=0)
    axes.plot(ends, ends, color=INK, linewidth=0.7)

    for method, report in by_method.items():
        axes.plot(report.levels, report.coverage(report.levels), color=colour(method), label=method)

    axes.set(xlim=(0, 1), ylim=(0, 1))
    if len(by_method) > 1:
        page.legend(axes, loc="lower right")
    return page.show(figure, title, note)


def _by_method(reports: Reports) -> Mapping[str, Calibration]:
    if not isinstance(reports, Mapping):
        reports = {"flow matching": reports}
    if not reports or not all(isinstance(report, Calibration) for report in reports.values()):
        raise TypeError("reports must be what flowlib.calibrate returns, or a dict of those.")
    return reports
