"""A NumPyro model behind the core's `Posterior` protocol, where each method is described.

The core imports no other module of this package, and this one only when it is needed.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Self

import jax
import numpy as np

from flowlib.models import description, labels, mistakes, prediction, reparams
from flowlib.models.arguments import Arguments
from flowlib.models.guarded import Guarded
from flowlib.models.model import Model
from flowlib.models.posterior import Posterior, log_density
from flowlib.models.sites import model_lock
from flowlib.storage import format as files
from flowlib.targets.density import Formula
from flowlib.targets.posterior import Coordinates, Description, Sites, Values

__all__ = ["Guarded", "NumPyroPosterior"]


class NumPyroPosterior(Posterior):
    """A model's traces, with all that the rest of this package can do with them."""

    @classmethod
    def read(
        cls,
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object] | None,
    ) -> Self:
        """Trace a model on its arguments, in NumPyro's own coordinates."""
        with model_lock:  # once for all the traces, so that no other thread's work comes between
            model = Model(function, Arguments.of(args, kwargs))
            mistakes.check_shapes(model)
            posterior = cls.of(model, {})
            _ = model.reference  # traced now, before any global that the model reads can change
        return posterior

    @property
    def name(self) -> str:
        return self.model.name

    def density(self) -> Guarded:
        formula = Formula(log_density, (self.programs, self.reparams))
        return Guarded(formula, fixes_float32=self.fixes_float32)

    def describe(self) -> Description:
        return description.of(self)

    def digest(self) -> str:
        sites = [(site.name, site.role, site.shape) for site in self.layout.sites]
        # In float32, so that it does not matter in which precision the same data were read.
        data = [np.asarray(values, np.float32) for values in self.model.observations().values()]
        return files.digest((sites, data))

    def sites(self, x: np.ndarray, seed: int) -> Sites:
        with jax.enable_x64(True):
            found = self.sites_at(x)
            values = found["latents"] | found["deterministic"]
            if self.layout.having("discrete"):
                values = labels.complete(self.model, values, seed)
        return Sites(self.in_order(values), found["rounded"])

    def coordinates(self) -> Coordinates:
        return reparams.to_plain(self.reparams)

    def in_coordinates(self, coordinates: Coordinates) -> Self:
        return self.with_reparams(reparams.from_plain(coordinates))

    def noncentred(self) -> Self | None:
        mistakes.check_unchanged(self)  # other coordinates need the model traced again
        if self.reparams or self.layout.having("discrete"):
            return None
        latents = self.layout.having("latent")
        scalable = [site for site in latents if site.location_scale and not site.scan]
        if not set(scalable) - {latents[0]}:  # the first has nothing to depend on
            return None
        zeros = {site.name: np.zeros(site.unconstrained_shape) for site in scalable}
        return self.with_reparams({name: reparams.Conditional(z, z) for name, z in zeros.items()})

    def check(self, x: np.ndarray, log_densities: np.ndarray) -> None:
        mistakes.check_meaning(self, x, log_densities)

    def why_not_finite(self) -> str | None:
        return mistakes.why_not_finite(self)

    def naming_sites(self) -> AbstractContextManager[None]:
        return mistakes.naming_sites(self)

    def log_excess_mass(self, x: np.ndarray) -> float:
        return mistakes.log_excess_mass(self, x)

    def predict(
        self,
        rng: np.random.Generator,
        x: np.ndarray,
        values: Values,
        args: Sequence[object],
        kwargs: Mapping[str, object] | None,
    ) -> Values:
        mistakes.check_unchanged(self, x)
        model = prediction.with_arguments(self.model, args, kwargs)
        return prediction.from_posterior(rng, self, model, values)

    def arviz_groups(
        self, x: np.ndarray, predicted: Values, log_likelihood: bool
    ) -> dict[str, Values]:
        observed = self.model.observations()
        replicated = [site.name for site in self.layout.having("observed") if predicted]
        groups = {
            "observed_data": observed,
            "constant_data": description.constants(self.model, observed),
            "posterior_predictive": {name: predicted[name] for name in replicated},
        }
        if log_likelihood:
            with jax.enable_x64(True):
                groups["log_likelihood"] = self.in_order(self.at(("pointwise",), x)["pointwise"])
        return groups
