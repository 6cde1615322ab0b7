"""Where exploration starts: the prior, and a broad reference where the prior is improper."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import gammaln

from flowlib import checks
from flowlib.targets.base import Target
from flowlib.targets.posterior import Posterior

FREEDOM = 4.0  # of the reference, a Student t in each coordinate


@dataclasses.dataclass(frozen=True)
class Origin:
    """A normalised distribution: the proper priors, times a reference on the `free` coordinates."""

    free: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    prior: Callable[[Any, np.ndarray], np.ndarray] | None

    @staticmethod
    def of(target: Target) -> "Origin":
        """The origin of a target about which nothing is known yet."""
        free, prior = np.ones(target.dim, bool), None
        if isinstance(target, Posterior) and not target.improper.all():
            free, prior = target.improper, target.prior_sampler()
        return Origin(free, np.zeros(target.dim), np.full(target.dim, 3.0), prior)

    def draw(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """n draws. A very vague prior can give some that are not finite."""
        x = self.centre + self.scale * rng.standard_t(FREEDOM, (n, len(self.free)))
        return x if self.prior is None else self.prior(checks.new_key(rng), x)

    def reference(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density of the reference, and its gradient."""
        if not self.free.any():
            return np.zeros(len(x)), np.zeros_like(x)
        u = (x - self.centre) / self.scale
        constant = gammaln((FREEDOM + 1) / 2) - gammaln(FREEDOM / 2) - np.log(FREEDOM * np.pi) / 2
        terms = constant - np.log(self.scale) - (FREEDOM + 1) / 2 * np.log1p(u**2 / FREEDOM)
        return terms @ self.free, -(FREEDOM + 1) * u / (FREEDOM + u**2) / self.scale * self.free
