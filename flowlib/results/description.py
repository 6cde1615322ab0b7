"""What a result knows of its target, which it can keep when the model is not at hand."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from flowlib.models.charts import Circle, Conditional, Pinned
from flowlib.models.posterior import Posterior
from flowlib.targets.base import Target


class Description(NamedTuple):
    """A target's name, and how its sites are to be read."""

    name: str
    notes: tuple[str, ...]
    latents: tuple[str, ...]
    """The continuous latent sites."""
    unchecked: tuple[str, ...]
    """The sites that are drawn exactly, given the others, and so need no diagnostics."""
    plates: dict[str, tuple[str | None, ...]]
    """For each site, the plate along each axis."""
    periods: dict[str, np.ndarray]
    """For each site with angles, each entry's lower bound and period (or 0), on a last axis."""
    coordinate_periods: np.ndarray
    """The period of each coordinate of the target, or 0."""

    @staticmethod
    def of(target: Target) -> "Description":
        notes = []
        if target.narrow:
            notes.append("The density fixes float32 somewhere, so it was evaluated in float32.")
        if (posterior := target.posterior) is None:
            return Description(target.name, tuple(notes), ("x",), (), {}, {}, np.zeros(target.dim))
        layout = posterior.layout
        circles = {name: own for name, own in posterior.charts.items() if isinstance(own, Circle)}
        unchecked = [site.name for site in layout.having("discrete")]
        if unchecked:
            unchecked += sorted(posterior.model.depending_on("deterministic", "discrete"))
        return Description(
            target.name,
            (*notes, *_notes(posterior)),
            tuple(site.name for site in layout.having("latent")),
            tuple(unchecked),
            {site.name: site.plates for site in layout.sites},
            _periods(posterior, circles),
            posterior.circles()[0],
        )


def _periods(posterior: Posterior, circles: Mapping[str, Circle]) -> dict[str, np.ndarray]:
    periods = {
        name: np.stack([circle.low, circle.period * circle.entries], axis=-1)
        for name, circle in circles.items()
    }
    # `CircularReparam` makes an angle "x" from an unbounded site "x_unwrapped", and a factor.
    factors = {site.name for site in posterior.layout.having("factor")}
    for site in posterior.layout.having("deterministic"):
        if f"{site.name}_unwrapped" in periods and f"{site.name}_factor" in factors:
            periods[site.name] = periods[f"{site.name}_unwrapped"]
    return periods


def _notes(posterior: Posterior) -> list[str]:
    model, layout = posterior.model, posterior.layout

    def charted(kind: type) -> list[str]:
        return [name for name, chart in posterior.charts.items() if isinstance(chart, kind)]

    listed = {
        "These param sites were held at their initial values": [
            site.name for site in layout.having("param")
        ],
        "These discrete sites were summed out, and then drawn given each draw of the rest": [
            site.name for site in layout.having("discrete")
        ],
        "The draws are of the model as written, but result.target and result.flow measure these "
        "sites from their parents, as far as the data allow": charted(Conditional),
        "These sites hold angles, which were sampled across their seam and are summarised around "
        "their circular mean": charted(Circle),
        "Nothing depends on the masked entries of these sites, so their draws mean nothing": (
            charted(Pinned)
        ),
        "The model could use these arguments only as NumPy arrays": [
            "".join(f"[{key!r}]" for key in path) for path in model.converted
        ],
    }
    notes = [f"{meaning}: {', '.join(names)}." for meaning, names in listed.items() if names]
    if not layout.having("observed", "factor"):
        notes.append(
            "The model observes nothing, so these are draws of its prior. Is obs= missing?"
        )
    if missing := posterior.without_pointwise():
        notes.append(
            f"The rows of {', '.join(missing)} share discrete latents, so they have no pointwise "
            "log-likelihood."
        )
    return notes
