"""The broad density that stands in for a prior on coordinates that have none."""

import math
from typing import Any

import numpy as np

from flowlib.flows.parts import Part
from flowlib.models.targets import posterior_of
from flowlib.runtime.arrays import namespace
from flowlib.targets.base import Target

FREEDOM = 4.0
SCALE = 3.0


class Reference(Part):
    """A Student t on each `free` coordinate. With the drawable priors it makes the base of a
    search: a normalised density from which climbs start and tempering sets out."""

    free: Any
    centre: Any
    scale: Any

    @staticmethod
    def of(target: Target) -> "Reference":
        """The reference of a target about which nothing is known yet."""
        free = (
            np.ones(target.dim, bool)
            if (posterior := posterior_of(target)) is None
            else posterior.undrawable
        )
        return Reference(free, np.zeros(target.dim), np.full(target.dim, SCALE))

    def draw(self, rng: np.random.Generator, target: Target, n: int) -> np.ndarray:
        """n draws of the base. A very vague prior can give some that are not finite."""
        x = self.centre + self.scale * rng.standard_t(FREEDOM, (n, target.dim))
        if (posterior := posterior_of(target)) is None or self.free.all():
            return x
        return posterior.draw_prior(rng, x)

    def log_prob(self, x: Any) -> Any:
        xp, nu = namespace(self, x), FREEDOM
        constant = math.lgamma((nu + 1) / 2) - math.lgamma(nu / 2) - math.log(nu * math.pi) / 2
        tails = (nu + 1) / 2 * xp.log1p(((x - self.centre) / self.scale) ** 2 / nu)
        return xp.where(self.free, constant - xp.log(self.scale) - tails, 0).sum(-1)
