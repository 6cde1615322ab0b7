"""Probability paths θₜ = c₁(t) θ₁ + c₀(t) θ₀, from noise θ₀ to a training draw θ₁.

Time runs from 0 to 1. c₁ is the scale of the signal, and c₀ the scale of the noise. A path says
what is regressed, with what weight, and how the answer becomes a velocity (Wildberger et al. 2023,
arXiv:2305.17161).

A conditional flow's network, the *denoiser*, is the same for every path. It estimates c₁θ₀ − c₀θ₁
(Salimans and Ho 2022, arXiv:2202.00512), which has unit size at all times, and whose conditional
mean is zero for a standard normal posterior.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.flows.parts import Part
from flowlib.runtime import checks

WEIGHTINGS = ("variance", "likelihood")

Context = TypeVar("Context")
"""What an estimate is conditioned on, such as an encoded observation. None if there is nothing."""
Times = TypeVar("Times", Array, np.ndarray)
"""Numbers between 0 and 1, in an array of either library."""

Denoiser: TypeAlias = Callable[[Array, Array, Array], Array]
"""`denoiser(c₁, c₀, θₜ)`, with all three divided by √(c₁² + c₀²)."""
Estimator: TypeAlias = Callable[[Context, Array, Array], Array]
"""`estimator(context, t, θₜ)` estimates a path's regressand, at one point."""


class ProbabilityPath(Part):
    """A path from noise to the draws, with its loss. A subclass gives the four abstract methods."""

    epsilon: float = eqx.field(static=True)
    """ε. Paths stop at t = 1 − ε, because a regressand can be unbounded as the noise vanishes."""
    time_prior_exponent: float = eqx.field(static=True)
    """α. Training times have a density proportional to t^α, so a large α favours little noise."""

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

    def time(self, u: Times) -> Times:
        """The time prior's quantile function, ((1 − ε) u)^(1/(1 + α))."""
        return ((1 - self.epsilon) * u) ** (1 / (1 + self.time_prior_exponent))

    def estimate(self, denoiser: Denoiser, t: Array, theta: Array) -> Array:
        """The denoiser's estimate of the regressand at θₜ."""
        signal_scale, noise_scale = self.scales(t)
        total_scale = jnp.sqrt(signal_scale**2 + noise_scale**2)
        signal_scale = signal_scale / total_scale
        noise_scale = noise_scale / total_scale
        theta = theta / total_scale

        # Now c₁² + c₀² = 1, so (θₜ, c₁θ₀ − c₀θ₁) is a rotation of (θ₁, θ₀). Undo that rotation.
        output = denoiser(signal_scale, noise_scale, theta)
        draw = signal_scale * theta - noise_scale * output
        noise = noise_scale * theta + signal_scale * output
        return self.regressand(t, draw, noise)

    def velocity(self, denoiser: Denoiser, t: Array, theta: Array) -> Array:
        """dθ/dt at one point."""
        return self.to_velocity(t, theta, self.estimate(denoiser, t, theta))

    def loss(
        self,
        estimate: Estimator[Context],
        key: Array,
        draws: Array,
        contexts: Context | None = None,
    ) -> Array:
        """The weighted mean squared error on a batch of draws, with fresh noise and times.

        Each draw is used twice, with antithetic noise. Late in time, where the regressand is mostly
        noise, the Monte Carlo errors of the two nearly cancel.

        Args:
            estimate: The regression function.
            key: A JAX key, for the noise and the times.
            draws: θ₁, shaped (n, dim), in random order.
            contexts: The context of each draw, along a first axis.
        """
        noise_key, time_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, draws.shape, np.float32)
        times = self.times(time_key, len(draws))

        def twice(array: Array) -> Array:
            return jnp.concatenate([array, array])

        contexts, times, draws = jax.tree.map(twice, (contexts, times, draws))
        antithetic = jnp.concatenate([noise, -noise])
        return self.error(estimate, times, draws, antithetic, contexts)

    def times(self, key: Array, size: int) -> Array:
        """A systematic sample of the time prior: one time from each of `size` equal strata.

        The times are in increasing order, so the draws that they go with must be in random order.
        """
        offset = jax.random.uniform(key, (), np.float32)
        levels = (jnp.arange(size, dtype=np.float32) + offset) / size
        return self.time(levels)

    def error(
        self,
        estimate: Estimator[Context],
        times: Array,
        draws: Array,
        noise: Array,
        contexts: Context | None = None,
    ) -> Array:
        """The weighted mean squared error, on the path from each row of noise to its draw."""

        def row_error(context: Context, t: Array, draw: Array, noise: Array) -> Array:
            signal_scale, noise_scale = self.scales(t)
            theta = signal_scale * draw + noise_scale * noise
            residual = estimate(context, t, theta) - self.regressand(t, draw, noise)
            return self.weight(t) * jnp.mean(residual**2)

        row_errors: Callable[..., Array] = jax.vmap(row_error)
        return row_errors(contexts, times, draws, noise).mean()

    def time_at(self, u: Times) -> Times:
        """The time at which a share u of an ODE solver's steps are done.

        The steps get shorter toward the end, where the fine detail forms.
        """
        return (1 - self.epsilon) * (1 - (1 - u) ** 2)

    def check_loaded(self) -> None:
        checks.number("epsilon", self.epsilon, above=9e-7, below=0.5)
        checks.number("time_prior_exponent", self.time_prior_exponent, above=-1, below=1000)


class FlowMatching(ProbabilityPath):
    """Straight paths, whose velocity is regressed (Lipman et al. 2023, arXiv:2210.02747)."""

    sigma_min: float = eqx.field(static=True)
    """The standard deviation of the noise that is left at t = 1."""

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
    """The diffusion's rate β at the draws, t = 1. It is linear in t."""
    beta_max: float = eqx.field(static=True)
    """Its rate at the noise, t = 0."""
    weighting: str = eqx.field(static=True)
    """The weight of the squared error: c₀² for "variance", and β for "likelihood"."""

    def scales(self, t: Array) -> tuple[Array, Array]:
        # The diffusion's own time s runs the other way, from the draws. It is kept above zero
        # because in float32 a late t can round to 1, where c₀ is zero and the score is infinite.
        s = jnp.maximum(1 - t, 1e-7)
        beta_integral = s * self.beta_min + s**2 * (self.beta_max - self.beta_min) / 2
        return jnp.exp(-beta_integral / 2), jnp.sqrt(-jnp.expm1(-beta_integral))

    def regressand(self, t: Array, draw: Array, noise: Array) -> Array:
        _, noise_scale = self.scales(t)
        return noise / noise_scale

    def weight(self, t: Array) -> Array:
        if self.weighting == "variance":
            _, noise_scale = self.scales(t)
            return noise_scale**2
        return self._beta(t)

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


class _Default(NamedTuple):
    """The path of an objective."""

    build: Callable[..., ProbabilityPath]
    """Its class."""
    options: dict[str, float | str]
    """The options that it takes, with their default values."""


# The exponents give the two paths about the same share of times with little noise left.
DEFAULTS = {
    "flow_matching": _Default(FlowMatching, {"time_prior_exponent": 3.0, "sigma_min": 1e-4}),
    "score_matching": _Default(
        ScoreMatching,
        {"time_prior_exponent": 9.0, "beta_min": 0.1, "beta_max": 20.0, "weighting": "variance"},
    ),
}


def choose(objective: str, epsilon: float, **options: object) -> ProbabilityPath:
    """The path that a user's arguments ask for.

    Args:
        objective: "flow_matching" or "score_matching".
        epsilon: How far short of t = 1 the path stops.
        **options: The path's other fields. Those that are None or missing take their defaults.
    """
    if not isinstance(objective, str) or objective not in DEFAULTS:
        raise ValueError(f"objective must be one of {tuple(DEFAULTS)}; got {objective!r:.40}.")
    default = DEFAULTS[objective]

    given = {name: value for name, value in options.items() if value is not None}
    for name in given:
        if name not in default.options:
            raise ValueError(f"{name} has no effect on objective={objective!r}. Leave it out.")

    # Static fields must be plain strings and floats. `check_loaded` then checks their ranges.
    fields: dict[str, float | str] = {}
    for name, value in {**default.options, **given, "epsilon": epsilon}.items():
        if name == "weighting":
            fields[name] = str(value)
        else:
            fields[name] = checks.number(name, value, above=-np.inf)

    path = default.build(**fields)
    path.check_loaded()
    return path
