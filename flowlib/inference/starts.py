"""Where a search starts from.

The *base* is a normalised density that can be drawn from. It is the model's prior wherever that can
be drawn from, and a broad *reference* density on the other coordinates. A plain target has no
prior, so its base is all reference.
"""

import math

import numpy as np

from flowlib.flows.base import Values
from flowlib.flows.parts import Part
from flowlib.models.targets import posterior_of
from flowlib.runtime.arrays import namespace
from flowlib.targets.base import Target

FREEDOM = 4.0  # of the reference


class Reference(Part):
    """A Student t on each coordinate that has no prior to draw from."""

    free: np.ndarray
    """Which coordinates those are."""
    centre: np.ndarray
    scale: np.ndarray

    @staticmethod
    def of(target: Target) -> "Reference":
        """The reference of a target about which nothing is known yet."""
        posterior = posterior_of(target)
        free = np.ones(target.dim, bool) if posterior is None else posterior.undrawable
        return Reference(free, np.zeros(target.dim), np.full(target.dim, 3.0))

    def draw(self, rng: np.random.Generator, target: Target, n: int) -> np.ndarray:
        """n draws of the base. A very vague prior can give some that are not finite."""
        x = self.centre + self.scale * rng.standard_t(FREEDOM, (n, target.dim))
        posterior = posterior_of(target)
        if posterior is None or self.free.all():
            return x
        return posterior.draw_prior(rng, x)

    def finite_draws(self, rng: np.random.Generator, target: Target, n: int) -> np.ndarray:
        """Draws of the base, in which any entry that is not finite is replaced."""
        x = self.draw(rng, target, n)
        return np.where(np.isfinite(x), x, as_numpyro_starts(rng, n, target.dim))

    def scattered(self, rng: np.random.Generator, target: Target, n: int) -> np.ndarray:
        """Starts at many scales, since a posterior can lie far out in its prior's tail.

        Of every eight, four are draws of the base, and one is where NumPyro would start a chain.
        One is stretched or shrunk in each coordinate apart. Two are stretched up to tenfold, and
        one of those up to a thousandfold if some coordinate has no prior.
        """
        x = self.finite_draws(rng, target, n)
        kind = np.arange(n)[:, None] % 8
        decades = np.where((kind == 7) & self.free.any(), 3, 1)
        even = 10 ** rng.uniform(0, decades)
        uneven = 10 ** rng.uniform(-1, 1.5, x.shape)

        centre = np.median(x, axis=0)
        x = centre + (x - centre) * np.select([kind >= 6, kind == 5], [even, uneven], 1)
        return np.where(kind == 0, as_numpyro_starts(rng, n, target.dim), x)

    def log_prob(self, x: Values) -> Values:
        xp = namespace(self, x)
        constant = math.lgamma((FREEDOM + 1) / 2) - math.lgamma(FREEDOM / 2)
        constant -= math.log(FREEDOM * math.pi) / 2
        tails = (FREEDOM + 1) / 2 * xp.log1p(((x - self.centre) / self.scale) ** 2 / FREEDOM)
        return xp.where(self.free, constant - xp.log(self.scale) - tails, 0).sum(-1)


def as_numpyro_starts(rng: np.random.Generator, n: int, dim: int) -> np.ndarray:
    """Uniform points near the origin. Under a vague prior they are the only moderate ones."""
    return rng.uniform(-2, 2, (n, dim))
