"""Probability paths θₜ = c₁(t) θ₁ + c₀(t) θ₀, from noise θ₀ to a training draw θ₁.

A path says what is regressed, with what weight, and how the answer becomes a velocity
(Wildberger et al. 2023, arXiv:2305.17161). A conditional flow's network is the same for every path.
It estimates c₁θ₀ − c₀θ₁ (Salimans and Ho 2022, arXiv:2202.00512), which has unit size at all times
and is zero for a standard normal posterior.
"""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.flows.parts import Part
from flowlib.runtime import checks

# denoiser(c₁, c₀, θₜ), with all three divided by √(c₁² + c₀²)
Denoiser = Callable[[Array, Array, Array], Array]
# estimator(context, t, θₜ) gives what is regressed
Estimator = Callable[[Any, Array, Array], Array]
WEIGHTINGS = ("variance", "likelihood")


class ProbabilityPath(Part):
    """What the objectives share: the time prior, and the estimates of a path's two ends."""

    epsilon: float = eqx.field(static=True)
    time_prior_exponent: float = eqx.field(static=True)

    @abc.abstractmethod
    def scales(self, t: Array) -> tuple[Array, Array]:
        """c₁(t) and c₀(t)."""

    @abc.abstractmethod
    def regressand(self, t: Array, draw: Array, noise: Array) -> Array:
        """What is regressed, given θ₁ and θ₀. It is linear in them."""

    @abc.abstractmethod
    def weight(self, t: Array) -> Array:
        """The weight of the squared error."""

    @abc.abstractmethod
    def to_velocity(self, t: Array, theta: Array, estimate: Array) -> Array:
        """dθ/dt, given an estimate of the regressand."""

    def time(self, u: Any) -> Any:
        """The time prior's quantile function, ((1 − ε) u)^(1/(1 + α))."""
        return ((1 - self.epsilon) * u) ** (1 / (1 + self.time_prior_exponent))

    def estimate(self, denoiser: Denoiser, t: Array, theta: Array) -> Array:
        """The network's estimate of the regressand at θₜ."""
        signal, noise = self.scales(t)
        size = jnp.sqrt(signal**2 + noise**2)
        signal, noise, theta = signal / size, noise / size, theta / size
        out = denoiser(signal, noise, theta)
        return self.regressand(t, signal * theta - noise * out, noise * theta + signal * out)

    def velocity(self, denoiser: Denoiser, t: Array, theta: Array) -> Array:
        """dθ/dt at one point."""
        return self.to_velocity(t, theta, self.estimate(denoiser, t, theta))

    def loss(self, estimate: Estimator, key: Array, draws: Array, contexts: Any = None) -> Array:
        """The weighted mean squared error on a batch of draws, each with noise of its own."""
        first, second = jax.random.split(key)
        noise = jax.random.normal(first, draws.shape, np.float32)
        # Each draw meets two opposite noises. Late in time, where what is regressed is mostly
        # noise, their errors cancel.
        once = contexts, self.times(second, len(draws)), draws
        contexts, times, draws = jax.tree.map(lambda a: jnp.concatenate([a, a]), once)
        return self.error(estimate, times, draws, jnp.concatenate([noise, -noise]), contexts)

    def times(self, key: Array, size: int) -> Array:
        """One time from each of `size` equally likely strata, for draws in random order."""
        offset = jax.random.uniform(key, (), np.float32)
        return self.time((jnp.arange(size, dtype=np.float32) + offset) / size)

    def error(
        self, estimate: Estimator, times: Array, draws: Array, noise: Array, contexts: Any = None
    ) -> Array:
        """The weighted mean squared error, on the path from each row of noise to its draw."""

        def one(context: Any, t: Array, draw: Array, noise: Array) -> Array:
            signal, spread = self.scales(t)
            found = estimate(context, t, signal * draw + spread * noise)
            return self.weight(t) * jnp.mean((found - self.regressand(t, draw, noise)) ** 2)

        return jax.vmap(one)(contexts, times, draws, noise).mean()

    def warp(self, u: Any) -> Any:
        """The time when a share u of a solve is done. It slows at the end, where detail forms."""
        return (1 - self.epsilon) * (1 - (1 - u) ** 2)

    def check_loaded(self) -> None:
        checks.number("epsilon", self.epsilon, above=9e-7, below=0.5)
        checks.number("time_prior_exponent", self.time_prior_exponent, above=-1, below=1000)


class FlowMatching(ProbabilityPath):
    """Straight paths, whose velocity is regressed (Lipman et al. 2023, arXiv:2210.02747)."""

    sigma_min: float = eqx.field(static=True)

    def scales(self, t: Array) -> tuple[Array, Array]:
        return t, 1 - (1 - self.sigma_min) * t

    def regressand(self, t: Array, draw: Array, noise: Array) -> Array:
        return draw - (1 - self.sigma_min) * noise

    def weight(self, t: Array) -> Array:
        return jnp.ones_like(t)

    def to_velocity(self, t: Array, theta: Array, estimate: Array) -> Array:
        return estimate

    def check_loaded(self) -> None:
        super().check_loaded()
        checks.number("sigma_min", self.sigma_min, least=0, below=1)


class ScoreMatching(ProbabilityPath):
    """A variance-preserving diffusion, whose negated score is regressed.

    Draws follow its probability-flow ODE (Song et al. 2021, arXiv:2011.13456).
    """

    beta_min: float = eqx.field(static=True)
    beta_max: float = eqx.field(static=True)
    weighting: str = eqx.field(static=True)

    def scales(self, t: Array) -> tuple[Array, Array]:
        s = jnp.maximum(1 - t, 1e-7)  # in float32 a late time can round to 1, where c₀ is zero
        total = s * self.beta_min + s**2 * (self.beta_max - self.beta_min) / 2
        return jnp.exp(-total / 2), jnp.sqrt(-jnp.expm1(-total))

    def regressand(self, t: Array, draw: Array, noise: Array) -> Array:
        return noise / self.scales(t)[1]

    def weight(self, t: Array) -> Array:
        return self.scales(t)[1] ** 2 if self.weighting == "variance" else self._beta(t)

    def to_velocity(self, t: Array, theta: Array, estimate: Array) -> Array:
        return -self._beta(t) / 2 * (estimate - theta)

    def check_loaded(self) -> None:
        super().check_loaded()
        checks.number("beta_min", self.beta_min)
        checks.number("beta_max", self.beta_max, above=self.beta_min * (1 - 1e-9), below=1000)
        if self.beta_min + self.beta_max < 10:
            signal = np.exp(-(self.beta_min + self.beta_max) / 4)
            raise ValueError(
                f"With this beta_max the path starts with {signal:.0%} of the signal left, not "
                "from pure noise, so draws would be biased. Make beta_min + beta_max at least 10."
            )
        if self.weighting not in WEIGHTINGS:
            raise ValueError(f"weighting must be one of {WEIGHTINGS}; got {self.weighting!r:.40}.")

    def _beta(self, t: Array) -> Array:
        return self.beta_min + (1 - t) * (self.beta_max - self.beta_min)


# The exponents give the two paths about the same share of times with little noise left.
DEFAULTS: dict[str, tuple[type[ProbabilityPath], dict[str, Any]]] = {
    "flow_matching": (FlowMatching, {"time_prior_exponent": 3.0, "sigma_min": 1e-4}),
    "score_matching": (
        ScoreMatching,
        {"time_prior_exponent": 9.0, "beta_min": 0.1, "beta_max": 20.0, "weighting": "variance"},
    ),
}


def choose(objective: str, epsilon: float, **options: Any) -> ProbabilityPath:
    """An objective's path. Options that are None take its defaults."""
    if not isinstance(objective, str) or objective not in DEFAULTS:
        raise ValueError(f"objective must be one of {tuple(DEFAULTS)}; got {objective!r:.40}.")
    kind, defaults = DEFAULTS[objective]
    given = {name: value for name, value in options.items() if value is not None}
    if foreign := [name for name in given if name not in defaults]:
        raise ValueError(f"{foreign[0]} has no effect on objective={objective!r}. Leave it out.")
    fields = {
        name: str(value) if name == "weighting" else checks.number(name, value, above=-np.inf)
        for name, value in {**defaults, **given, "epsilon": epsilon}.items()
    }
    path = kind(**fields)  # type: ignore[arg-type]
    path.check_loaded()
    return path
