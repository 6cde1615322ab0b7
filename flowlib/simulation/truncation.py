"""A prior truncated to where a posterior has its mass (Deistler et al. 2022, arXiv:2210.04815).

Within the region the prior is only rescaled, so simulations from it train the same posterior, and
need no importance weights.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpyro.distributions import Distribution, constraints

from flowlib.fitting.regression import gaussians, moments
from flowlib.fitting.regression.draws import Draws
from flowlib.fitting.regression.proposal import Proposal
from flowlib.flows.ode import MAX_DIM
from flowlib.runtime import checks

NUM_COMPONENTS = 24  # of the mixture of normals that encloses a posterior
MASS_LEFT_OUT = 0.01  # of the mixture, by its region
# A network smooths over x, and so takes on the narrowness of those posteriors that the region's
# edge truncates. So the edge is kept well away: the mixture is this much wider than the draws.
REGION_INFLATION = 1.35
PROPOSAL_INFLATION = 2.2  # wider still, so that proposals reach that edge evenly

# The candidates from which draws of a truncated prior are resampled.
CANDIDATES_PER_DRAW = 50
MIN_CANDIDATES = 100_000


class Prior:
    """A NumPyro distribution as one of vectors, in NumPy's float64."""

    distribution: Distribution
    shape: tuple[int, ...]
    """Of one of the distribution's own draws: () or (dim,)."""
    dim: int
    bounds: tuple[np.ndarray, np.ndarray]
    """The lowest and highest value of each parameter, which may be infinite."""

    def __init__(self, distribution: Distribution) -> None:
        checks.instance("prior", distribution, Distribution, "Pass one such as dist.Uniform(0, 1).")
        self.distribution = distribution
        self.shape = distribution.shape()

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
        low = np.asarray(getattr(support, "lower_bound", -np.inf), float)
        high = np.asarray(getattr(support, "upper_bound", np.inf), float)
        self.bounds = np.broadcast_to(low, self.dim), np.broadcast_to(high, self.dim)

    def check(self) -> None:
        """Refuse a prior that a later round could not use, before any simulation is made."""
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

        is_constant = np.ptp(theta, axis=0) == 0
        if is_constant.any():
            raise ValueError(
                f"prior gives theta[{is_constant.argmax()}] a single value. "
                "Fix it inside the simulator."
            )

    def sample(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """n draws, shaped (n, dim)."""
        with jax.enable_x64(True):
            draws = self.distribution.sample(checks.new_key(rng), (n,))
            return np.array(draws, float).reshape(n, -1)

    def log_prob(self, theta: np.ndarray) -> np.ndarray:
        """The log density of each row, which is −inf outside the bounds."""
        low, high = self.bounds
        is_inside = np.all((theta > low) & (theta < high), axis=1)

        # NumPyro's densities are not defined outside their support, so a row inside stands in.
        stand_in = theta[is_inside.argmax()]
        valid = np.where(is_inside[:, None], theta, stand_in).reshape(-1, *self.shape)
        with jax.enable_x64(True):
            terms = np.asarray(self.distribution.log_prob(valid)).reshape(len(theta), -1)
        return np.where(is_inside, terms.sum(1), -np.inf)


class Region(NamedTuple):
    """A highest-density region of a mixture of normals."""

    mixture: Proposal
    proposal: Proposal
    """The same mixture with wider components, whose draws cover the region."""
    level: float
    """The mixture's log density at the region's edge."""

    @staticmethod
    def around(rng: np.random.Generator, theta: np.ndarray, widened: float = 1.0) -> "Region":
        """A region that holds nearly all of a posterior, with room to spare.

        Args:
            rng: For the clustering, and for the draws that set the level.
            theta: Draws of the posterior.
            widened: The factor by which that posterior is already widened. The region is
                inflated that much less.
        """
        from scipy.cluster.vq import kmeans2  # slow to import

        centre, spread = moments.centre_and_spread(theta)
        _, labels = kmeans2((theta - centre) / spread, NUM_COMPONENTS, minit="++", rng=rng)
        equal = np.full(len(theta), 1 / len(theta))
        draws = Draws(theta, equal, equal, theta, len(theta))  # densities and gradients go unused
        components = gaussians.from_labels(draws, labels)

        def inflated(by: float) -> Proposal:
            wider = [normal._replace(factor=by * normal.factor) for normal in components]
            return gaussians.to_proposal(wider)

        mixture = inflated(max(REGION_INFLATION / widened, 1.0))
        log_densities = mixture.log_prob(mixture.sample(rng, len(theta)))
        level = float(np.quantile(log_densities, MASS_LEFT_OUT))
        return Region(mixture, inflated(PROPOSAL_INFLATION), level)


def within(regions: Sequence[Region], theta: np.ndarray) -> np.ndarray:
    """Which rows lie in all of the regions."""
    is_inside = np.ones(len(theta), bool)
    for region in regions:
        is_inside &= region.mixture.log_prob(theta) > region.level
    return is_inside


def draw(rng: np.random.Generator, prior: Prior, regions: Sequence[Region], n: int) -> np.ndarray:
    """n distinct draws of the prior within all of the regions, by importance resampling."""
    if not regions:
        return prior.sample(rng, n)

    # Half of the candidates come from the last region's proposal, since few draws of the prior may
    # fall there. The other half come from the prior, which keeps the weights bounded.
    proposal = regions[-1].proposal
    half = max(MIN_CANDIDATES, CANDIDATES_PER_DRAW * n) // 2
    candidates = np.concatenate([prior.sample(rng, half), proposal.sample(rng, half)])

    log_prior = prior.log_prob(candidates)
    log_weights = log_prior - np.logaddexp(log_prior, proposal.log_prob(candidates))
    log_weights[~within(regions, candidates)] = -np.inf
    if np.isfinite(log_weights).sum() < n:  # the last region lies outside the others
        return draw(rng, prior, regions[:-1], n)

    # The n largest log weights, after adding Gumbel noise, are a sample without replacement.
    order = np.argsort(-log_weights - rng.gumbel(size=len(candidates)))
    return candidates[order[:n]]
