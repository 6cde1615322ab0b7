"""Sentences that several lessons need, and that must stay true whatever a run gives."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flowlib.results.problems import Problem

TIE = 1.5  # a ratio of two effective sample sizes below this is within their own noise


def comparison(rates: Mapping[str, float]) -> str:
    """Which of two methods made more effective draws, and by what factor; or that it is a tie."""
    (worse, least), (better, most) = sorted(rates.items(), key=lambda item: item[1])
    if most <= TIE * least:
        return f"{better} and {worse} made about as many effective draws, so it is **a tie**"
    if not least:
        return f"**only {better}** made any effective draws"
    factor = f"{most / least:.1f}" if most < 10 * least else f"{most / least:,.0f}"
    return f"**{better} made {factor} times as many** effective draws as {worse}"


def span(values: Iterable[float], spec: str) -> str:
    """The range of some numbers, as in "4% to 6%", or one end if both read alike."""
    ordered = sorted(values)
    least, most = format(ordered[0], spec), format(ordered[-1], spec)
    return least if least == most else f"{least} to {most}"


def advice(problems: "Iterable[Problem]", *, jumps: bool, flow: str) -> str:
    """What to do about a NeuTra run's problems, by the controls that a lesson has.

    Args:
        problems: The run's problems. Their own messages name arguments, and not controls.
        jumps: Whether the run had jumps.
        flow: The control that gives a better flow.
    """
    codes = {problem.code for problem in problems}
    remedies = []
    if "divergences" in codes:
        remedies.append("Raise *Target acceptance*.")
    if codes - {"divergences"}:
        remedies.append(f"Raise *Draws a chain*, or {flow}." if jumps else "Turn *Jumps* on.")
    return " ".join(remedies)
