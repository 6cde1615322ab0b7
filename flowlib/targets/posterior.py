"""All that the core knows of a probabilistic model. `flowlib.models` supplies it for NumPyro.

A model has named *sites*, such as "sigma", each in its own units and support. Samplers and flows
see only *points*: vectors in ℝᵈ that hold the continuous latent sites, unconstrained.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, Self

import numpy as np

from flowlib.runtime.arrays import AnyArray
from flowlib.targets.density import Density

Values = dict[str, np.ndarray]
"""An array for each site, by its name."""
Coordinates = dict[str, dict[str, object]]
"""For each site that has been reparameterised, the kind and the arrays of that map."""


class Sites(NamedTuple):
    """What a model makes of some draws."""

    values: Values
    rounded: Values
    """For each latent, the draws in which it has been rounded to a bound."""


class Description(NamedTuple):
    """A target's name, and how its sites are to be read. A result keeps it without the model."""

    name: str
    notes: tuple[str, ...]
    latents: tuple[str, ...]
    """The continuous latent sites."""
    unchecked: tuple[str, ...]
    """The sites that are drawn exactly, given the others, and so need no diagnostics."""
    plates: dict[str, tuple[str | None, ...]]
    """For each site, the plate along each axis."""
    periods: Values
    """For each site with angles, each entry's lower bound and period (or 0), on a last axis."""
    coordinate_periods: np.ndarray
    """The period of each coordinate of the target, or 0."""


class Posterior(Protocol):
    """A model and its data, in one system of coordinates. Points are shaped (..., dim)."""

    # What it is.

    @property
    def name(self) -> str:
        """The model's name."""

    @property
    def coordinate_names(self) -> list[str]:
        """A label for each coordinate of a point."""

    @property
    def width(self) -> int:
        """The numbers in one draw of every site."""

    def density(self) -> Density:
        """The log density of a point, with the Jacobian of its constraints."""

    def describe(self) -> Description:
        """How to read the sites."""

    def digest(self) -> str:
        """A checksum of the sites and the observed data, the same in every release."""

    # Between points and sites.

    def constrain(self, x: AnyArray) -> Mapping[str, AnyArray]:
        """The continuous latent sites at these points, and the deterministic ones they decide."""

    def unconstrain(self, values: Mapping[str, object]) -> AnyArray:
        """The points at which the latent sites have these values."""

    def sites(self, x: np.ndarray, seed: int) -> Sites:
        """Every unobserved site at points shaped (chain, draw, dim). Discrete ones are drawn."""

    # Other coordinates for the same posterior.

    def coordinates(self) -> Coordinates:
        """The present ones, as a file can hold them."""

    def in_coordinates(self, coordinates: Coordinates) -> Self:
        """The posterior in coordinates that were saved."""

    def noncentred(self) -> Self | None:
        """The posterior in non-centred coordinates, if those differ."""

    # Checks.

    def check(self, x: np.ndarray, log_densities: np.ndarray) -> None:
        """Raise `ModelError` if these points show that the model would be sampled wrongly."""

    def why_not_finite(self) -> str | None:
        """The site and the row at which the density is not finite anywhere, if there is one."""

    def naming_sites(self) -> AbstractContextManager[None]:
        """A block in which an error about a missing gradient names the sites."""

    # After sampling.

    def log_excess_mass(self, x: np.ndarray) -> float:
        """The log of the density's integral over the evidence, given some draws.

        It is zero unless a discrete site is masked, whose values are then summed with no prior.
        """

    def predict(
        self,
        rng: np.random.Generator,
        x: np.ndarray,
        values: Values,
        args: Sequence[object],
        kwargs: Mapping[str, object] | None,
    ) -> Values:
        """A predictive draw for each row of the sites' values. x holds a few of their points."""

    def arviz_groups(
        self, x: np.ndarray, predicted: Values, log_likelihood: bool
    ) -> dict[str, Values]:
        """The data, the replicates and the pointwise log-likelihood, under ArviZ's names."""


def entry_name(site: str, index: tuple[int, ...]) -> str:
    """The label of one entry of a site, such as "theta[3]"."""
    return f"{site}[{', '.join(map(str, index))}]" if index else site
