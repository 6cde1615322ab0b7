"""Four simulators from the benchmark of Lueckmann et al. 2021, arXiv:2101.04653, and an epidemic.

Each also has a likelihood and reference draws, so that a learned posterior can be checked.
"""

import abc
import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.stats import binom, norm
from numpy.typing import ArrayLike
from scipy.special import softmax

from flowlib.runtime import checks
from flowlib.runtime.arrays import AnyArray
from flowlib.sampling.weights import systematic
from flowlib.targets.base import Target

PROPOSALS_PER_DRAW = 20  # at least, for the reference draws


class Weighted(NamedTuple):
    """Importance draws of a posterior, which may lie outside the prior's bounds."""

    theta: np.ndarray
    log_weights: np.ndarray | float = 0.0
    """Up to a constant. They are all zero if the draws are exact within the bounds."""


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """A prior and a simulator. The prior is uniform within `bounds`, unless it says otherwise."""

    name: ClassVar[str]
    dim: ClassVar[int]
    """The length of θ."""
    data_dim: ClassVar[int]
    """The length of x."""
    bounds: ClassVar[tuple[float, float] | None]
    """The (low, high) of every parameter, or None if they are unbounded."""
    proposals: ClassVar[int] = 100_000
    """The fewest importance draws from which reference draws are resampled."""

    @property
    def summary(self) -> str:
        """The task in a sentence."""
        first_line, _, _ = str(self.__doc__).partition("\n")
        return first_line

    @property
    def prior(self) -> dist.Distribution:
        """The prior as a NumPyro distribution."""
        low, high = self._support
        return dist.Uniform(np.full(self.dim, low), np.full(self.dim, high)).to_event(1)

    def simulations(self, key: Array, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Prior draws θ, and the data x simulated from each.

        Args:
            key: A JAX key.
            n: The number of simulations.
        """
        rng = checks.generator(key)
        n = checks.draws("n", n, self.dim + self.data_dim)
        theta = self._sample_prior(rng, n)
        return theta, self._simulate(rng, theta)

    def simulate(self, key: Array, theta: ArrayLike) -> np.ndarray:
        """Data for some parameters, shaped (..., data_dim).

        Args:
            key: A JAX key.
            theta: The parameters, shaped (..., dim).
        """
        points = np.asarray(checks.points("theta", theta, self.dim), np.float64)
        x = self._simulate(checks.generator(key), points.reshape(-1, self.dim))
        return x.reshape(*points.shape[:-1], self.data_dim)

    def target(self, x: ArrayLike) -> Target:
        """Prior × likelihood as a density of θ. Its normalising constant is the evidence.

        Args:
            x: One observation.
        """
        return Target(self._log_joint, self.dim, (self._observation(x),), name=self.name)

    def reference(self, key: Array, x: ArrayLike, n: int) -> np.ndarray:
        """Draws of the true posterior. They are resampled by weight, so some may repeat.

        Args:
            key: A JAX key.
            x: One observation.
            n: The number of draws.
        """
        rng = checks.generator(key)
        n = checks.draws("n", n, PROPOSALS_PER_DRAW * self.dim)
        num_proposals = max(self.proposals, PROPOSALS_PER_DRAW * n)
        theta, log_weights = self._propose(rng, self._observation(x), num_proposals)

        low, high = self._support
        is_inside = ((theta > low) & (theta < high)).all(axis=1)
        if not is_inside.any():
            raise ValueError("x is not data that this task's prior can give. Simulate one.")

        weights = softmax(np.where(is_inside, log_weights, -np.inf))
        chosen = systematic(rng, weights, n)
        return theta[rng.permutation(chosen)]

    @property
    def _support(self) -> tuple[float, float]:
        return self.bounds or (-np.inf, np.inf)

    def _observation(self, x: ArrayLike) -> np.ndarray:
        array = np.asarray(checks.finite("x", x), np.float64)
        if array.shape != (self.data_dim,):
            raise ValueError(f"x must have shape ({self.data_dim},); got {array.shape}.")
        return array

    def _sample_prior(self, rng: np.random.Generator, n: int) -> np.ndarray:
        low, high = self._support
        return rng.uniform(low, high, (n, self.dim))

    def _log_prior(self, theta: Array) -> Array:
        low, high = self._support
        is_inside = ((theta >= low) & (theta <= high)).all()
        return jnp.where(is_inside, -self.dim * np.log(high - low), -jnp.inf)

    def _log_joint(self, theta: Array, x: Array) -> Array:
        return self._log_prior(theta) + self._log_likelihood(theta, x)

    @abc.abstractmethod
    def _simulate(self, rng: np.random.Generator, theta: np.ndarray) -> np.ndarray:
        """One x for each row of θ."""

    @abc.abstractmethod
    def _log_likelihood(self, theta: Array, x: Array) -> Array:
        """log p(x | θ), for one θ and one x."""

    @abc.abstractmethod
    def _propose(self, rng: np.random.Generator, x: np.ndarray, n: int) -> Weighted:
        """n importance draws of what the posterior would be if there were no bounds."""


class TwoMoons(Task):
    """The data lie on a thin crescent that θ moves, and two values of θ give each position."""

    name = "two moons"
    dim = 2
    data_dim = 2
    bounds = (-1.0, 1.0)

    def _crescent(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """n draws of x at θ = 0."""
        angle = rng.uniform(-np.pi / 2, np.pi / 2, n)
        radius = rng.normal(0.1, 0.01, n)
        return np.column_stack([radius * np.cos(angle) + 0.25, radius * np.sin(angle)])

    def _simulate(self, rng: np.random.Generator, theta: np.ndarray) -> np.ndarray:
        a, b = theta.T / np.sqrt(2)
        offset = np.column_stack([-np.abs(a + b), b - a])
        return self._crescent(rng, len(theta)) + offset

    def _log_likelihood(self, theta: Array, x: Array) -> Array:
        # x relative to the centre of the circle whose right half is the crescent.
        a, b = theta / 2**0.5
        horizontal = x[0] - 0.25 + jnp.abs(a + b)
        vertical = x[1] - (b - a)

        radius = jnp.hypot(horizontal, vertical)
        log_density = norm.logpdf(radius, 0.1, 0.01) - jnp.log(np.pi * radius)
        return jnp.where(horizontal > 0, log_density, -jnp.inf)

    def _propose(self, rng: np.random.Generator, x: np.ndarray, n: int) -> Weighted:
        # Draw the crescent, and solve for the θ that moves it to x. The move is (−|a + b|, b − a),
        # so a + b has either sign. If there is no solution, inf puts the draw out of bounds.
        minus_abs_total, difference = (x - self._crescent(rng, n)).T
        sign = rng.choice([-1, 1], n)
        total = np.where(minus_abs_total < 0, minus_abs_total * sign, np.inf)
        return Weighted(np.column_stack([total - difference, total + difference]) / np.sqrt(2))


class GaussianLinear(Task):
    """θ ~ N(0, 0.1 I) and x ~ N(θ, 0.1 I) in ten dimensions, so θ | x ~ N(x/2, 0.05 I)."""

    name = "Gaussian linear"
    dim = 10
    data_dim = 10
    bounds = None

    @property
    def prior(self) -> dist.Distribution:
        return dist.Normal(np.zeros(self.dim), 0.1**0.5).to_event(1)

    def _sample_prior(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return rng.normal(0, 0.1**0.5, (n, self.dim))

    def _log_prior(self, theta: Array) -> Array:
        return norm.logpdf(theta, 0, 0.1**0.5).sum()

    def _simulate(self, rng: np.random.Generator, theta: np.ndarray) -> np.ndarray:
        return rng.normal(theta, 0.1**0.5)

    def _log_likelihood(self, theta: Array, x: Array) -> Array:
        return norm.logpdf(x, theta, 0.1**0.5).sum()

    def _propose(self, rng: np.random.Generator, x: np.ndarray, n: int) -> Weighted:
        return Weighted(rng.normal(x / 2, 0.05**0.5, (n, self.dim)))


class GaussianMixture(Task):
    """x ~ ½ N(θ, I) + ½ N(θ, 0.01 I): a spike on a broad base."""

    name = "Gaussian mixture"
    dim = 2
    data_dim = 2
    bounds = (-10.0, 10.0)

    def _simulate(self, rng: np.random.Generator, theta: np.ndarray) -> np.ndarray:
        scale = rng.choice([1.0, 0.1], (len(theta), 1))
        return rng.normal(theta, scale)

    def _log_likelihood(self, theta: Array, x: Array) -> Array:
        broad = norm.logpdf(x, theta, 1.0).sum()
        narrow = norm.logpdf(x, theta, 0.1).sum()
        return jnp.logaddexp(broad, narrow) - np.log(2)

    def _propose(self, rng: np.random.Generator, x: np.ndarray, n: int) -> Weighted:
        # The likelihood is symmetric in θ and x, so the simulator at x draws the posterior.
        return Weighted(self._simulate(rng, np.tile(x, (n, 1))))


class SLCP(Task):
    """A simple likelihood with a complex posterior: four draws of a 2-D normal, and four modes.

    The mean is (θ₁, θ₂), the standard deviations are θ₃² and θ₄², and the correlation is tanh θ₅.
    """

    name = "SLCP"
    dim = 5
    data_dim = 8
    bounds = (-3.0, 3.0)
    proposals = 1_000_000  # its weights are uneven

    def _noise(self, rng: np.random.Generator, theta: np.ndarray, num_draws: int) -> np.ndarray:
        """Draws of each θ's normal less its mean, shaped (rows, num_draws, 2)."""
        first, second = rng.standard_normal((2, len(theta), num_draws))
        correlated = np.tanh(theta[:, 4:]) * first + second / np.cosh(theta[:, 4:])
        deviations = theta[:, None, 2:4] ** 2
        return np.stack([first, correlated], axis=-1) * deviations

    def _simulate(self, rng: np.random.Generator, theta: np.ndarray) -> np.ndarray:
        pairs = theta[:, None, :2] + self._noise(rng, theta, 4)
        return pairs.reshape(-1, self.data_dim)

    def _log_likelihood(self, theta: Array, x: Array) -> Array:
        residuals = x.reshape(4, 2) - theta[:2]
        return jnp.asarray(_bivariate_normal(jnp, residuals, theta, degrees_of_freedom=4))

    def _propose(self, rng: np.random.Generator, x: np.ndarray, n: int) -> Weighted:
        # The covariance is drawn from the prior. Given that, the mean is normal about the sample
        # mean, and integrating it out of the weight costs one degree of freedom.
        pairs = x.reshape(4, 2)
        sample_mean = pairs.mean(axis=0)
        theta = self._sample_prior(rng, n)
        theta[:, :2] = sample_mean + self._noise(rng, theta, 1)[:, 0] / 2
        log_weights = _bivariate_normal(np, pairs - sample_mean, theta.T, degrees_of_freedom=3)
        return Weighted(theta, np.asarray(log_weights))


def _bivariate_normal(
    xp: ModuleType, residuals: AnyArray, theta: AnyArray, degrees_of_freedom: int
) -> AnyArray:
    """The log likelihood of SLCP's covariance. The first axis of θ runs over its parameters."""
    scatter = residuals.T @ residuals
    sd_1 = theta[2] ** 2
    sd_2 = theta[3] ** 2
    correlation = xp.tanh(theta[4])
    cosh = xp.cosh(theta[4])  # 1 / √(1 − correlation²)

    quadratic = (
        scatter[0, 0] / sd_1**2
        - 2 * correlation * scatter[0, 1] / (sd_1 * sd_2)
        + scatter[1, 1] / sd_2**2
    )
    log_normaliser = xp.log(2 * np.pi * sd_1 * sd_2 / cosh)
    return -0.5 * quadratic * cosh**2 - degrees_of_freedom * log_normaliser


class Day(NamedTuple):
    """One day of an epidemic, for one θ or for many."""

    susceptible: AnyArray | float
    """At the start of the day."""
    hazard: AnyArray
    """Each of those is infected with probability 1 − exp(−hazard)."""
    cases: AnyArray | float
    """How many were."""


class Epidemic(Task):
    """Forty daily counts of new cases among 1,000 people, in a stochastic SIR model.

    Each day a susceptible person is infected with probability 1 − exp(−βI/1000 − η), and the
    infectious I then fall by the factor exp(−γ). θ holds log(β/0.5), log(γ/0.15), and half of
    log(η/0.001), the rate of infection from outside.
    """

    name = "SIR epidemic"
    dim = 3
    data_dim = 40
    bounds = (-1.0, 1.0)
    people: ClassVar[int] = 1000

    def _days(
        self,
        xp: ModuleType,
        theta: AnyArray,
        count_cases: Callable[[int, AnyArray | float, AnyArray], AnyArray | float],
    ) -> list[Day]:
        """The course of the epidemic.

        `count_cases(day, susceptible, hazard)` gives each day's new cases: a random draw to
        simulate, or the observed count to compute a likelihood.
        """
        beta = 0.5 * xp.exp(theta[..., 0])
        gamma = 0.15 * xp.exp(theta[..., 1])
        eta = 0.001 * xp.exp(2 * theta[..., 2])

        susceptible: AnyArray | float = self.people
        infectious = 0.0
        days = []
        for day in range(self.data_dim):
            hazard = beta * infectious / self.people + eta
            cases = count_cases(day, susceptible, hazard)
            days.append(Day(susceptible, hazard, cases))
            susceptible = susceptible - cases
            infectious = infectious * xp.exp(-gamma) + cases
        return days

    def _simulate(self, rng: np.random.Generator, theta: np.ndarray) -> np.ndarray:
        def draw_cases(day: int, susceptible: AnyArray | float, hazard: AnyArray) -> np.ndarray:
            return rng.binomial(np.asarray(susceptible), -np.expm1(-hazard))

        days = self._days(np, theta, draw_cases)
        return np.column_stack([day.cases for day in days]).astype(float)

    def _log_likelihood(self, theta: Array, x: Array) -> Array:
        days = self._days(jnp, theta, lambda day, *_: x[day])
        susceptible = jnp.array([day.susceptible for day in days])
        hazard = jnp.array([day.hazard for day in days])
        cases = jnp.array([day.cases for day in days])
        return binom.logpmf(cases, susceptible, -jnp.expm1(-hazard)).sum()

    def _propose(self, rng: np.random.Generator, x: np.ndarray, n: int) -> Weighted:
        from scipy import stats  # slow to import

        def log_likelihoods(theta: np.ndarray) -> np.ndarray:
            """For many θ in NumPy, without the binomial coefficients, which are constant."""
            terms = [
                cases * np.log(-np.expm1(-hazard)) - (susceptible - cases) * hazard
                for susceptible, hazard, cases in self._days(np, theta, lambda day, *_: x[day])
            ]
            return np.sum(terms, axis=0)

        # The most likely of the prior's draws show where the posterior is.
        prior_draws = self._sample_prior(rng, n)
        at_prior_draws = log_likelihoods(prior_draws)
        num_best = max(50, np.sum(at_prior_draws > at_prior_draws.max() - 8))
        best = prior_draws[np.argsort(-at_prior_draws)[:num_best]]

        proposal = stats.multivariate_normal(best.mean(0), 2 * np.cov(best.T))
        theta = proposal.rvs(n, rng)
        return Weighted(theta, log_likelihoods(theta) - proposal.logpdf(theta))


two_moons = TwoMoons()
gaussian_linear = GaussianLinear()
gaussian_mixture = GaussianMixture()
slcp = SLCP()
epidemic = Epidemic()

ALL: dict[str, Task] = {
    "two_moons": two_moons,
    "gaussian_linear": gaussian_linear,
    "gaussian_mixture": gaussian_mixture,
    "slcp": slcp,
    "epidemic": epidemic,
}
