"""What a result is told of its model, for its summary and for ArviZ."""

from collections.abc import Mapping

import numpy as np

from flowlib.models.charts import Circle, Conditional, Pinned
from flowlib.models.model import Model
from flowlib.models.posterior import Posterior
from flowlib.targets.posterior import Description


def of(posterior: Posterior) -> Description:
    """How a model's sites are to be read."""
    layout = posterior.layout
    circles = {name: own for name, own in posterior.charts.items() if isinstance(own, Circle)}
    unchecked = [site.name for site in layout.having("discrete")]
    if unchecked:
        unchecked += sorted(posterior.model.depending_on("deterministic", "discrete"))
    return Description(
        name=posterior.model.name,
        notes=tuple(_notes(posterior)),
        latents=tuple(site.name for site in layout.having("latent")),
        unchecked=tuple(unchecked),
        plates={site.name: site.plates for site in layout.sites},
        periods=_periods(posterior, circles),
        coordinate_periods=posterior.circles()[0],
    )


def constants(model: Model, observed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The model's numeric arguments, other than the data that it observes."""
    found = {}
    for (path, column), data in model.given.named(model.function).columns().items():
        if not (hasattr(data, "__array__") or np.isscalar(data) or isinstance(data, list)):
            continue
        array = np.asarray(data)
        is_observed = any(np.array_equal(array, seen) for seen in observed.values())
        if array.dtype.kind in "biuf" and not is_observed:
            name = ".".join(map(str, path))
            found[name if column is None else f"{name}.{column}"] = array
    return found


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
