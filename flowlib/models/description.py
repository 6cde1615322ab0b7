"""What a result is told of its model, for its summary and for ArviZ."""

from collections.abc import Mapping

import numpy as np

from flowlib.models.arguments import dotted
from flowlib.models.model import Model
from flowlib.models.posterior import Posterior
from flowlib.models.reparams import Circle, Conditional, Pinned, Reparam
from flowlib.targets.posterior import Description


def of(posterior: Posterior) -> Description:
    """How a model's sites are to be read."""
    layout = posterior.layout

    # Discrete latents are drawn exactly, given the others, so they need no MCMC diagnostics.
    unchecked = layout.names("discrete")
    if unchecked:
        unchecked += sorted(posterior.model.depending_on("deterministic", "discrete"))

    coordinate_periods, _ = posterior.circles()
    return Description(
        name=posterior.model.name,
        notes=tuple(_notes(posterior)),
        latents=tuple(layout.names("latent")),
        unchecked=tuple(unchecked),
        plates={site.name: site.plates for site in layout.sites},
        periods=_periods(posterior),
        coordinate_periods=coordinate_periods,
    )


def constants(model: Model, observed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The model's numeric arguments, other than the data that it observes."""
    found = {}
    for place, value in model.named_arguments().columns().items():
        is_array_like = hasattr(value, "__array__") or np.isscalar(value) or isinstance(value, list)
        if not is_array_like:
            continue

        array = np.asarray(value)
        is_observed = any(np.array_equal(array, data) for data in observed.values())
        if array.dtype.kind in "biuf" and not is_observed:
            path = place.path if place.column is None else (*place.path, place.column)
            found[dotted(path)] = array
    return found


def _periods(posterior: Posterior) -> dict[str, np.ndarray]:
    """For each site with angles, each entry's lower bound and period (or 0), on a last axis."""
    periods = {
        name: np.stack([reparam.low, reparam.period * reparam.entries], axis=-1)
        for name, reparam in posterior.reparams.items()
        if isinstance(reparam, Circle)
    }

    # `CircularReparam` makes an angle "x" from an unbounded site "x_unwrapped", and a factor.
    factors = posterior.layout.names("factor")
    for name in posterior.layout.names("deterministic"):
        if f"{name}_unwrapped" in periods and f"{name}_factor" in factors:
            periods[name] = periods[f"{name}_unwrapped"]
    return periods


def _notes(posterior: Posterior) -> list[str]:
    """Sentences on whatever was done to the model that its author might not expect."""
    layout = posterior.layout
    notes = []

    def note(sentence: str, names: list[str]) -> None:
        if names:
            notes.append(f"{sentence}: {', '.join(names)}.")

    def reparameterised(kind: type[Reparam]) -> list[str]:
        return [name for name, reparam in posterior.reparams.items() if isinstance(reparam, kind)]

    note("These param sites were held at their initial values", layout.names("param"))
    note(
        "These discrete sites were summed out, and then drawn given each draw of the rest",
        layout.names("discrete"),
    )
    note(
        "The draws are of the model as written, but in result.target and result.flow these sites "
        "were partially non-centred",
        reparameterised(Conditional),
    )
    note(
        "These sites hold angles, which were sampled as periodic and are summarised around their "
        "circular mean",
        reparameterised(Circle),
    )
    note(
        "Nothing depends on the masked entries of these sites, so their draws mean nothing",
        reparameterised(Pinned),
    )
    note(
        "The model could use these arguments only as NumPy arrays",
        _converted_arguments(posterior.model),
    )

    if not layout.having("observed", "factor"):
        notes.append(
            "The model observes nothing, so these are draws of its prior. Is obs= missing?"
        )
    if without_pointwise := posterior.without_pointwise():
        notes.append(
            f"The rows of {', '.join(without_pointwise)} share discrete latents, so they have no "
            "pointwise log-likelihood."
        )
    return notes


def _converted_arguments(model: Model) -> list[str]:
    """The arguments that were turned into arrays, by the names that the model gives them."""
    named = dict(zip(model.given.values(), model.named_arguments().values(), strict=True))
    return [dotted(named[path]) for path in model.converted]
