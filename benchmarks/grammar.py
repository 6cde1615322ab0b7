"""Models drawn at random from a grammar, each with a truth from its prior and data from that truth.

A model is a sum of one to three *terms* over a grid of times, seen through one kind of *noise*.
Since the truth comes from the prior and the data from the truth, the truth is an exact draw of the
posterior. `benchmarks.generated` judges a sampler by that.
"""

from collections.abc import Callable
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import Distribution

LATEST = 10.0  # times run from 0 to this


class Design(NamedTuple):
    """What is known before any data are seen."""

    t: np.ndarray
    """The time of each row, in rising order."""
    group: np.ndarray
    """The group of each row."""
    num_groups: int
    num_periods: int
    """Of a time series, which is constant within each."""

    @property
    def period(self) -> np.ndarray:
        return (self.t / LATEST * self.num_periods).astype(int)


# Smooth signals.


def line(design: Design) -> Array:
    return sample("intercept", dist.Normal(0, 1)) + sample("slope", dist.Normal(0, 0.2)) * design.t


def wave(design: Design) -> Array:
    amplitude = sample("amplitude", dist.HalfNormal(1.5))
    frequency = sample("frequency", dist.LogUniform(0.1, 3))
    phase = sample("phase", dist.Uniform(0, 2 * np.pi))
    return amplitude * jnp.sin(2 * np.pi * frequency * design.t + phase)


def decay(design: Design) -> Array:
    rate = sample("rate", dist.LogNormal(-1, 1))
    return sample("start", dist.Normal(0, 2)) * jnp.exp(-rate * design.t)


def logistic(design: Design) -> Array:
    middle = sample("middle", dist.Uniform(0, LATEST))
    steepness = sample("steepness", dist.Normal(0, 2))
    return sample("plateau", dist.Normal(0, 2)) * jax.nn.sigmoid(steepness * (design.t - middle))


def bumps(design: Design) -> Array:
    """Two peaks whose labels can be exchanged."""
    with plate("bump", 2):
        centre = sample("centre", dist.Uniform(0, LATEST))
        width = sample("width", dist.LogNormal(-0.7, 0.4))
        height = sample("height", dist.Gamma(3, 1.5))
    return jnp.exp(-(((design.t[:, None] - centre) / width) ** 2) / 2) @ height


def square(design: Design) -> Array:
    """Two modes of opposite signs, which the prior weighs unequally."""
    return sample("root", dist.Normal(0.3, 1)) ** 2 * jnp.cos(design.t)


# Thresholds and steps.


def hinge(design: Design) -> Array:
    knot = sample("knot", dist.Uniform(0, LATEST))
    return sample("bend", dist.Normal(0, 0.5)) * jnp.maximum(design.t - knot, 0)


def saturation(design: Design) -> Array:
    ceiling = sample("ceiling", dist.Exponential(0.5))
    return jnp.minimum(sample("gain", dist.LogNormal(-1, 0.7)) * design.t, ceiling)


def change_point(design: Design) -> Array:
    when = sample("when", dist.Uniform(0, LATEST))
    return sample("shift", dist.Normal(0, 1.5)) * (design.t > when)


def switch(design: Design) -> Array:
    """A continuous index chooses whether a signal is there at all."""
    is_on = sample("index", dist.Uniform(0, 1)) > 0.5
    return jnp.where(is_on, sample("size", dist.Normal(0, 1)) * jnp.sin(design.t), 0)


# Hierarchies.


def centred_groups(design: Design) -> Array:
    mean = sample("mean", dist.Normal(0, 1))
    spread = sample("spread", dist.HalfNormal(1))
    with plate("group", design.num_groups):
        return sample("effect", dist.Normal(mean, spread))[design.group]


def noncentred_slopes(design: Design) -> Array:
    spread = sample("spread", dist.Exponential(5))
    with plate("group", design.num_groups):
        raw = sample("raw", dist.Normal(0, 1))
    return spread * raw[design.group] * (design.t - LATEST / 2)


# Time series.


def random_walk(design: Design) -> Array:
    step = sample("step", dist.HalfNormal(0.4))
    return sample("walk", dist.GaussianRandomWalk(step, design.num_periods))[design.period]


def autoregression(design: Design) -> Array:
    persistence = sample("persistence", dist.Uniform(-0.9, 0.9))
    innovation = sample("innovation", dist.LogNormal(-1, 0.5))

    def step(previous: Array, _: None) -> tuple[Array, Array]:
        state = sample("state", dist.Normal(persistence * previous, innovation))
        return state, state

    _, states = scan(step, jnp.zeros(()), None, length=design.num_periods)
    return states[design.period]


# Solvers.


def growth_equation(design: Design) -> Array:
    """Logistic growth, by an adaptive solver."""
    growth = sample("growth", dist.LogNormal(-0.3, 0.5))
    capacity = sample("capacity", dist.LogNormal(0.7, 0.4))
    term = diffrax.ODETerm(lambda t, y, args: growth * y * (1 - y / capacity))
    solution = diffrax.diffeqsolve(
        term,
        diffrax.Tsit5(),
        t0=0.0,
        t1=LATEST,
        dt0=0.5,
        y0=0.1,
        saveat=diffrax.SaveAt(ts=np.linspace(0, LATEST, 11)),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-7),
        throw=False,
    )
    return jnp.interp(design.t, solution.ts, solution.ys)


def orbit(design: Design) -> Array:
    """Kepler's equation, by Newton's method in a `while_loop`."""
    eccentricity = sample("eccentricity", dist.Beta(1.5, 4))
    anomaly = sample("motion", dist.Uniform(0.5, 3)) * design.t

    def residual(angle: Array) -> Array:
        return angle - eccentricity * jnp.sin(angle) - anomaly

    def newton(angle: Array) -> Array:
        return angle - jnp.clip(residual(angle) / (1 - eccentricity * jnp.cos(angle)), -1, 1)

    angle = jax.lax.while_loop(lambda a: jnp.abs(residual(a)).max() > 1e-9, newton, anomaly)
    return sample("reach", dist.HalfNormal(1.5)) * jnp.cos(angle)


# Noise. Each gives the distribution of the data about a signal.


def normal(signal: Array) -> Distribution:
    return dist.Normal(signal, sample("noise", dist.LogNormal(-1, 0.7)))


def maybe_exact(signal: Array) -> Distribution:
    """Normal noise that may be near zero."""
    return dist.Normal(signal, sample("noise", dist.HalfNormal(0.5)))


def student(signal: Array) -> Distribution:
    freedom = sample("freedom", dist.Gamma(3, 0.5))
    return dist.StudentT(1 + freedom, signal, sample("noise", dist.LogNormal(-1, 0.5)))


def laplace(signal: Array) -> Distribution:
    return dist.Laplace(signal, sample("noise", dist.LogNormal(-1, 0.5)))


def poisson(signal: Array) -> Distribution:
    return dist.Poisson(5 * jax.nn.softplus(signal + 1))


def overdispersed(signal: Array) -> Distribution:
    concentration = sample("concentration", dist.LogNormal(2, 0.7))
    return dist.NegativeBinomial2(5 * jax.nn.softplus(signal + 1), concentration)


def binomial(signal: Array) -> Distribution:
    return dist.Binomial(10, logits=signal)


def outliers(signal: Array) -> Distribution:
    share = sample("share", dist.Beta(1, 8))
    scales = sample("noise", dist.LogNormal(-1.5, 0.5)) * np.array([1, 10])
    which = dist.Categorical(jnp.stack([1 - share, share]))
    return dist.MixtureSameFamily(which, dist.Normal(signal[:, None], scales))


def two_populations(signal: Array) -> Distribution:
    """A mixture whose labels can be exchanged."""
    weights = sample("weights", dist.Dirichlet(np.full(2, 3.0)))
    with plate("population", 2):
        offset = sample("offset", dist.Normal(0, 2))
    components = dist.Normal(signal[:, None] + offset, sample("noise", dist.LogNormal(-1, 0.3)))
    return dist.MixtureSameFamily(dist.Categorical(weights), components)


Term = Callable[[Design], Array]

# The kinds of term, each with the chance that a model has one.
KINDS: dict[str, tuple[float, list[Term]]] = {
    "signal": (0.8, [line, wave, decay, logistic, bumps, square]),
    "threshold": (0.3, [hinge, saturation, change_point, switch]),
    "latents": (0.4, [centred_groups, noncentred_slopes, random_walk, autoregression]),
    "solver": (0.1, [growth_equation, orbit]),
}
NOISES = [
    normal,
    maybe_exact,
    student,
    laplace,
    poisson,
    overdispersed,
    binomial,
    outliers,
    two_populations,
]


class Generated(NamedTuple):
    """A model, its data, and the values of the latents that made them."""

    description: str
    model: Callable[[np.ndarray | None], None]
    y: np.ndarray
    truth: dict[str, np.ndarray]


def generate(seed: int) -> Generated:
    """The model that this seed stands for."""
    rng = np.random.default_rng(seed)
    terms: list[Term] = []
    while not 1 <= len(terms) <= 3:
        terms = [rng.choice(own) for chance, own in KINDS.values() if rng.random() < chance]
    noise = rng.choice(NOISES)

    num_rows = int(rng.choice([15, 40, 120]))
    num_groups = int(rng.choice([3, 8, 20]))
    design = Design(
        t=np.sort(rng.uniform(0, LATEST, num_rows)),
        group=rng.integers(num_groups, size=num_rows),
        num_groups=num_groups,
        num_periods=int(rng.choice([8, 30])),
    )

    def model(y: np.ndarray | None) -> None:
        observed = noise(sum(term(design) for term in terms))
        with plate("row", num_rows):
            numpyro.sample("y", observed, obs=y)

    with jax.enable_x64(True):
        trace = handlers.trace(handlers.seed(model, seed)).get_trace(None)
    values = {
        name: np.asarray(site["value"]) for name, site in trace.items() if site["type"] == "sample"
    }
    description = f"{' + '.join(term.__name__ for term in terms)}, {noise.__name__}, {num_rows}"
    return Generated(description, model, values.pop("y"), values)
