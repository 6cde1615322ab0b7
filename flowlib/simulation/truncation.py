"""A prior cut down to where a posterior has its mass (Deistler, Gonçalves and Macke 2022).

Within the cut the prior is unchanged, so simulations from it train a posterior with no correction.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.distributions import Distribution, constraints

from flowlib.fitting.regression import gaussians, moments
from flowlib.fitting.regression.draws import Draws
from flowlib.fitting.regression.proposal import Proposal
from flowlib.flows.ode import MAX_DIM
from flowlib.runtime import checks

COMPONENTS = 24  # of the mixture of normals that encloses a posterior
LEFT_OUT = 0.01  # of the mixture's mass, by its region
# A network smooths over x, and so takes on the narrowness of those posteriors that the region's
# edge cuts. So the edge is kept well away: the mixture is this much wider than the draws.
ROOM = 1.35
PROPOSAL_ROOM = 2.2  # to propose evenly up to that edge
CANDIDATES = 50  # for each draw of the cut prior,
LEAST_CANDIDATES = 100_000  # and at least this many


class Prior:
    """A NumPyro distribution as one of vectors, in NumPy's float64."""

    def __init__(self, distribution: Any) -> None:
        checks.instance("prior", distribution, Distribution, "Pass one such as dist.Uniform(0, 1).")
        self.distribution, self.shape = distribution, distribution.shape()
        support = distribution.support
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        if len(self.shape) > 1 or support.event_dim or support.is_discrete:
            raise ValueError(
                "prior must be of a number or a vector, each entry continuous and free between its "
                f"own bounds; got shape {self.shape} and support {support}. Transform the "
                "parameters inside the simulator."
            )
        self.dim = self.shape[0] if self.shape else 1
        ends = getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
        low, high = (np.broadcast_to(np.asarray(end, float), self.dim) for end in ends)
        self.bounds = low, high

    def check(self) -> None:
        """Refuse a prior that a later round could not use, before any round has been paid for."""
        if self.dim > MAX_DIM:
            raise ValueError(
                f"prior has {self.dim:,} parameters, past the limit of {MAX_DIM}. Fix some, or "
                "draw those that are of no interest inside the simulator."
            )
        try:
            theta = self.sample(np.random.default_rng(0), 256)
            is_finite = np.isfinite(theta).all() and np.isfinite(self.log_prob(theta)).any()
        except NotImplementedError:
            raise ValueError("prior must be proper, with both sample and log_prob.") from None
        if not is_finite:
            raise ValueError("prior has draws or densities that are not finite. Make it narrower.")
        if (constant := np.flatnonzero(np.ptp(theta, axis=0) == 0)).size:
            raise ValueError(
                f"prior gives theta[{constant[0]}] a single value. Fix it inside the simulator."
            )

    def sample(self, rng: np.random.Generator, n: int) -> np.ndarray:
        with jax.enable_x64(True):
            return np.array(self.distribution.sample(checks.new_key(rng), (n,)), float).reshape(
                n, -1
            )

    def log_prob(self, theta: np.ndarray) -> np.ndarray:
        inside = np.all((theta > self.bounds[0]) & (theta < self.bounds[1]), axis=1)
        safe = np.where(inside[:, None], theta, theta[inside.argmax()]).reshape(-1, *self.shape)
        with jax.enable_x64(True):
            terms = np.asarray(self.distribution.log_prob(safe)).reshape(len(theta), -1)
        return np.where(inside, terms.sum(1), -np.inf)


class Region(NamedTuple):
    """Where a mixture of normals has a log density above `level`."""

    mixture: Proposal
    wider: Proposal
    level: float

    @staticmethod
    def around(rng: np.random.Generator, theta: np.ndarray, widened: float = 1.0) -> "Region":
        """The region that holds nearly all of some draws, which are already so much `widened`."""
        from scipy.cluster.vq import kmeans2  # slow to import

        even = np.full(len(theta), 1 / len(theta))
        centre, spread = moments.centre_and_spread(theta)
        labels = kmeans2((theta - centre) / spread, COMPONENTS, minit="++", rng=rng)[1]
        draws = Draws(theta, even, even, theta, len(theta))  # densities and gradients go unused
        parts = gaussians.from_labels(draws, labels)
        mixture, wider = (
            gaussians.to_proposal([own._replace(factor=room * own.factor) for own in parts])
            for room in (max(ROOM / widened, 1.0), PROPOSAL_ROOM)
        )
        heights = mixture.log_prob(mixture.sample(rng, len(theta)))
        return Region(mixture, wider, float(np.quantile(heights, LEFT_OUT)))


def within(regions: list[Region], theta: np.ndarray) -> np.ndarray:
    """Which rows lie in all of the regions."""
    inside = [region.mixture.log_prob(theta) > region.level for region in regions]
    return np.all([np.ones(len(theta), bool), *inside], axis=0)


def draw(rng: np.random.Generator, prior: Prior, regions: list[Region], n: int) -> np.ndarray:
    """n distinct draws of the prior within the regions, resampled from many by their weights."""
    if not regions:
        return prior.sample(rng, n)
    half, wider = max(LEAST_CANDIDATES, CANDIDATES * n) // 2, regions[-1].wider
    theta = np.concatenate([prior.sample(rng, half), wider.sample(rng, half)])
    log_prior = prior.log_prob(theta)
    log_weights = log_prior - np.logaddexp(log_prior, wider.log_prob(theta))
    log_weights[~within(regions, theta)] = -np.inf
    if np.isfinite(log_weights).sum() < n:  # the last region lies outside the others
        return draw(rng, prior, regions[:-1], n)
    return theta[np.argsort(-log_weights - rng.gumbel(size=len(theta)))[:n]]
