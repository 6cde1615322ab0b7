"""Four simulators from the benchmark of Lueckmann et al. 2021, arXiv:2101.04653, and an epidemic.

Each also has a likelihood and reference draws, so that a learned posterior can be checked.
"""

import abc
import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.stats import binom, norm
from numpy.typing import ArrayLike
from scipy.special import softmax

from flowlib.runtime import checks
from flowlib.sampling.weights import systematic
from flowlib.targets.base import Target


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """A prior and a simulator. The prior is uniform within `bounds`, unless it says otherwise."""

    name: ClassVar[str]
    dim: ClassVar[int]
    data_dim: ClassVar[int]
    bounds: ClassVar[Any]
    proposals: ClassVar[int] = 100_000

    @property
    def summary(self) -> str:
        """The task in a sentence."""
        return str(self.__doc__).partition("\n")[0]

    @property
    def prior(self) -> Any:
        """The prior as a NumPyro distribution."""
        return dist.Uniform(*np.outer(self.bounds, np.ones(self.dim))).to_event(1)

    def simulations(self, key: Array, n: int) -> tuple[np.ndarray, np.ndarray]:
        """n prior draws θ, and the data x simulated from each."""
        rng = checks.generator(key)
        theta = self._prior(rng, checks.draws("n", n, self.dim + self.data_dim))
        return theta, self._simulate(rng, theta)

    def simulate(self, key: Array, theta: ArrayLike) -> np.ndarray:
        """Data for parameters shaped (..., dim)."""
        points = np.asarray(checks.points("theta", theta, self.dim), np.float64)
        x = self._simulate(checks.generator(key), points.reshape(-1, self.dim))
        return x.reshape(*points.shape[:-1], self.data_dim)

    def target(self, x: ArrayLike) -> Target:
        """Prior × likelihood as a density of θ. Its normalising constant is the evidence."""
        return Target(self._log_joint, self.dim, (self._observation(x),), name=self.name)

    def reference(self, key: Array, x: ArrayLike, n: int) -> np.ndarray:
        """n draws of the true posterior. SLCP's are resampled by weight, so some repeat."""
        rng, n = checks.generator(key), checks.draws("n", n, 20 * self.dim)
        theta, log_weights = self._propose(rng, self._observation(x), max(self.proposals, 20 * n))
        low, high = self.bounds or (-np.inf, np.inf)
        inside = ((theta > low) & (theta < high)).all(axis=1)
        if not inside.any():
            raise ValueError("x is not data that this task's prior can give. Simulate one.")
        weights = softmax(np.where(inside, log_weights, -np.inf))
        return theta[rng.permutation(systematic(rng, weights, n))]

    def _observation(self, x: ArrayLike) -> np.ndarray:
        array = np.asarray(checks.finite("x", x), np.float64)
        if array.shape != (self.data_dim,):
            raise ValueError(f"x must have shape ({self.data_dim},); got {array.shape}.")
        return array

    def _prior(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return rng.uniform(self.bounds[0], self.bounds[1], (n, self.dim))

    def _log_prior(self, theta: Array) -> Array:
        low, high = self.bounds
        inside = ((theta >= low) & (theta <= high)).all()
        return jnp.where(inside, -self.dim * np.log(high - low), -jnp.inf)

    def _log_joint(self, theta: Array, x: Array) -> Array:
        return self._log_prior(theta) + self._log_likelihood(theta, x)

    @abc.abstractmethod
    def _simulate(self, rng: np.random.Generator, theta: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def _log_likelihood(self, theta: Array, x: Array) -> Array: ...

    @abc.abstractmethod
    def _propose(self, rng: np.random.Generator, x: np.ndarray, n: int) -> tuple[np.ndarray, Any]:
        """Draws, and the log weights that make them the posterior if there were no bounds."""


class TwoMoons(Task):
    """The data lie on a thin crescent that θ moves, and two values of θ give each position."""

    name, dim, data_dim, bounds = "two moons", 2, 2, (-1.0, 1.0)

    def _crescent(self, rng: np.random.Generator, n: int) -> np.ndarray:
        angle, radius = rng.uniform(-np.pi / 2, np.pi / 2, n), rng.normal(0.1, 0.01, n)
        return np.column_stack([radius * np.cos(angle) + 0.25, radius * np.sin(angle)])

    def _simulate(self, rng: np.random.Generator, theta: np.ndarray) -> np.ndarray:
        a, b = theta.T / np.sqrt(2)
        return self._crescent(rng, len(theta)) + np.column_stack([-np.abs(a + b), b - a])

    def _log_likelihood(self, theta: Array, x: Array) -> Array:
        a, b = theta / 2**0.5
        across, along = x[0] - 0.25 + jnp.abs(a + b), x[1] - (b - a)
        radius = jnp.hypot(across, along)
        log_density = norm.logpdf(radius, 0.1, 0.01) - jnp.log(np.pi * radius)
        return jnp.where(across > 0, log_density, -jnp.inf)

    def _propose(self, rng: np.random.Generator, x: np.ndarray, n: int) -> tuple[np.ndarray, Any]:
        folded, difference = (x - self._crescent(rng, n)).T
        total = np.where(folded < 0, folded * rng.choice([-1, 1], n), np.inf)
        return np.column_stack([total - difference, total + difference]) / np.sqrt(2), 0.0


class GaussianLinear(Task):
    """θ ~ N(0, 0.1 I) and x ~ N(θ, 0.1 I) in ten dimensions, so θ | x ~ N(x/2, 0.05 I)."""

    name, dim, data_dim, bounds = "Gaussian linear", 10, 10, None

    @property
    def prior(self) -> Any:
        return dist.Normal(np.zeros(self.dim), 0.1**0.5).to_event(1)

    def _prior(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return rng.normal(0, 0.1**0.5, (n, self.dim))

    def _log_prior(self, theta: Array) -> Array:
        return norm.logpdf(theta, 0, 0.1**0.5).sum()

    def _simulate(self, rng: np.random.Generator, theta: np.ndarray) -> np.ndarray:
        return rng.normal(theta, 0.1**0.5)

    def _log_likelihood(self, theta: Array, x: Array) -> Array:
        return norm.logpdf(x, theta, 0.1**0.5).sum()

    def _propose(self, rng: np.random.Generator, x: np.ndarray, n: int) -> tuple[np.ndarray, Any]:
        return rng.normal(x / 2, 0.05**0.5, (n, self.dim)), 0.0


class GaussianMixture(Task):
    """x ~ ½ N(θ, I) + ½ N(θ, 0.01 I): a spike on a broad base."""

    name, dim, data_dim, bounds = "Gaussian mixture", 2, 2, (-10.0, 10.0)

    def _simulate(self, rng: np.random.Generator, theta: np.ndarray) -> np.ndarray:
        return rng.normal(theta, rng.choice([1.0, 0.1], (len(theta), 1)))

    def _log_likelihood(self, theta: Array, x: Array) -> Array:
        broad, narrow = (norm.logpdf(x, theta, scale).sum() for scale in (1.0, 0.1))
        return jnp.logaddexp(broad, narrow) - np.log(2)

    def _propose(self, rng: np.random.Generator, x: np.ndarray, n: int) -> tuple[np.ndarray, Any]:
        return self._simulate(rng, np.tile(x, (n, 1))), 0.0


class SLCP(Task):
    """A simple likelihood with a complex posterior: four draws of a 2-D normal, and four modes.

    The mean is (θ₁, θ₂), the standard deviations are θ₃² and θ₄², and the correlation is tanh θ₅.
    """

    name, dim, data_dim, bounds = "SLCP", 5, 8, (-3.0, 3.0)
    proposals = 1_000_000  # its weights are uneven

    def _noise(self, rng: np.random.Generator, theta: np.ndarray, draws: int) -> np.ndarray:
        first, second = rng.standard_normal((2, len(theta), draws))
        mixed = np.tanh(theta[:, 4:]) * first + second / np.cosh(theta[:, 4:])
        return np.stack([first, mixed], axis=-1) * theta[:, None, 2:4] ** 2

    def _simulate(self, rng: np.random.Generator, theta: np.ndarray) -> np.ndarray:
        return (theta[:, None, :2] + self._noise(rng, theta, 4)).reshape(-1, 8)

    def _log_likelihood(self, theta: Array, x: Array) -> Array:
        return _normal_pairs(jnp, x.reshape(4, 2) - theta[:2], theta, 4)

    def _propose(self, rng: np.random.Generator, x: np.ndarray, n: int) -> tuple[np.ndarray, Any]:
        # Given the covariance, the mean is normal about the draws' own, and integrates out.
        theta, pairs = self._prior(rng, n), x.reshape(4, 2)
        theta[:, :2] = pairs.mean(axis=0) + self._noise(rng, theta, 1)[:, 0] / 2
        return theta, _normal_pairs(np, pairs - pairs.mean(axis=0), theta.T, 3)


class Epidemic(Task):
    """Forty daily counts of new cases among 1,000 people, in a stochastic SIR model.

    Each day a susceptible person is infected with probability 1 − exp(−βI/1000 − η), and the
    infectious I then fall by the factor exp(−γ). θ holds log(β/0.5), log(γ/0.15), and half of
    log(η/0.001), the rate of infection from outside.
    """

    name, dim, data_dim, bounds = "SIR epidemic", 3, 40, (-1.0, 1.0)
    people: ClassVar[int] = 1000

    def _days(self, xp: Any, theta: Any, cases: Any) -> list[Any]:
        """For each day: the susceptible, the hazard and the new cases, which `cases` gives."""
        beta, gamma = 0.5 * xp.exp(theta[..., 0]), 0.15 * xp.exp(theta[..., 1])
        outside, well, ill, days = 0.001 * xp.exp(2 * theta[..., 2]), self.people, 0.0, []
        for day in range(self.data_dim):
            hazard = beta * ill / self.people + outside
            days.append((well, hazard, new := cases(day, well, hazard)))
            well, ill = well - new, ill * xp.exp(-gamma) + new
        return days

    def _simulate(self, rng: np.random.Generator, theta: np.ndarray) -> np.ndarray:
        days = self._days(np, theta, lambda _, well, hazard: rng.binomial(well, -np.expm1(-hazard)))
        return np.column_stack([new for *_, new in days]).astype(float)

    def _log_likelihood(self, theta: Array, x: Array) -> Array:
        well, hazard, new = map(jnp.array, zip(*self._days(jnp, theta, lambda day, *_: x[day])))  # noqa: B905
        return binom.logpmf(new, well, -jnp.expm1(-hazard)).sum()

    def _propose(self, rng: np.random.Generator, x: np.ndarray, n: int) -> tuple[np.ndarray, Any]:
        def weigh(theta: np.ndarray) -> np.ndarray:
            days = self._days(np, theta, lambda day, *_: x[day])
            return np.sum([k * np.log(-np.expm1(-h)) - (well - k) * h for well, h, k in days], 0)

        from scipy import stats  # slow to import

        # The prior's draws show where the posterior is, and a wide normal there proposes the rest.
        theta = self._prior(rng, n)
        heights = weigh(theta)
        best = theta[np.argsort(-heights)[: max(50, np.sum(heights > heights.max() - 8))]]
        wide = stats.multivariate_normal(best.mean(0), 2 * np.cov(best.T))
        theta = wide.rvs(n, rng)
        return theta, weigh(theta) - wide.logpdf(theta)


def _normal_pairs(xp: Any, gaps: Any, theta: Any, freedom: int) -> Any:
    """The log density of SLCP's draws, given their gaps from the mean."""
    (aa, ab), (_, bb) = gaps.T @ gaps
    first, second, slant = theta[2] ** 2, theta[3] ** 2, xp.cosh(theta[4])
    squares = aa / first**2 - 2 * xp.tanh(theta[4]) * ab / (first * second) + bb / second**2
    return -0.5 * squares * slant**2 - freedom * xp.log(2 * np.pi * first * second / slant)


two_moons, gaussian_linear = TwoMoons(), GaussianLinear()
gaussian_mixture, slcp, epidemic = GaussianMixture(), SLCP(), Epidemic()
ALL: dict[str, Task] = {
    "two_moons": two_moons,
    "gaussian_linear": gaussian_linear,
    "gaussian_mixture": gaussian_mixture,
    "slcp": slcp,
    "epidemic": epidemic,
}
