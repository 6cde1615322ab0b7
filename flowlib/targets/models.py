"""Small NumPyro models of kinds that people meet, each of which troubles NUTS."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array


class Example(NamedTuple):
    """A model with its data."""

    model: Callable[..., None]
    """A NumPyro model."""
    args: tuple[np.ndarray, ...]
    """Its arguments."""
    story: str
    """What it is about, and why it is hard to sample."""


def radial_velocity(
    day: np.ndarray, period: Array, size: Array, eccentricity: Array, angle: Array, phase: Array
) -> Array:
    """A star's velocity along the line of sight on each day, from its planets' Keplerian orbits.

    Args:
        day: The times of the observations. Every other argument has one entry for each planet.
        period: The time of one revolution, in days.
        size: The semi-amplitude: half the range of the velocity that the planet causes.
        eccentricity: From 0 for a circle, to under 1.
        angle: The argument of periastron, which says how the ellipse is oriented.
        phase: The mean anomaly on day 0, which says how far round its orbit the planet is.
    """
    mean_anomaly = 2 * np.pi * day[:, None] / period + phase

    # Kepler's equation, E − e sin E = M, gives the eccentric anomaly E from the mean anomaly M.
    def newton_step(anomaly: Array) -> Array:
        error = anomaly - eccentricity * jnp.sin(anomaly) - mean_anomaly
        return anomaly - error / (1 - eccentricity * jnp.cos(anomaly))

    anomaly = mean_anomaly + 0.85 * eccentricity * jnp.sign(jnp.sin(mean_anomaly))
    for _ in range(4):
        anomaly = newton_step(anomaly)
    # One step from the root has the root's exact derivative, so the others need no gradient.
    anomaly = newton_step(jax.lax.stop_gradient(anomaly))

    # With the true anomaly ν, these are cos ν + e and sin ν.
    radius = 1 - eccentricity * jnp.cos(anomaly)
    across = (jnp.cos(anomaly) - eccentricity) / radius + eccentricity
    along = jnp.sqrt(1 - eccentricity**2) * jnp.sin(anomaly) / radius
    return jnp.sum(size * (across * jnp.cos(angle) - along * jnp.sin(angle)), -1)


def planets(day: np.ndarray, error: np.ndarray, y: np.ndarray) -> None:
    """Two planets, from their star's velocities y, measured with known standard errors."""
    with numpyro.plate("planet", 2):
        period = numpyro.sample("period", dist.LogUniform(1.0, 500.0))
        size = numpyro.sample("size", dist.HalfNormal(10.0))
        eccentricity = numpyro.sample("eccentricity", dist.Beta(0.867, 3.03))
        angle = numpyro.sample("angle", dist.Uniform(0, 2 * np.pi))
        phase = numpyro.sample("phase", dist.Uniform(0, 2 * np.pi))
    offset = numpyro.sample("offset", dist.Normal(0, 10))
    jitter = numpyro.sample("jitter", dist.HalfNormal(5))
    mean = offset + radial_velocity(day, period, size, eccentricity, angle, phase)
    with numpyro.plate("night", len(day)):
        numpyro.sample("velocity", dist.Normal(mean, jnp.hypot(error, jitter)), obs=y)


def schools(error: np.ndarray, y: np.ndarray) -> None:
    """A centred hierarchical model of estimates y with known standard errors."""
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    with numpyro.plate("school", len(y)):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("y", dist.Normal(theta, error), obs=y)


def clusters(y: np.ndarray) -> None:
    """An equal mixture of three unit normals, with a discrete label for each row."""
    with numpyro.plate("cluster", 3):
        centre = numpyro.sample("centre", dist.Normal(0, 5))
    with numpyro.plate("row", len(y)):
        label = numpyro.sample("label", dist.Categorical(jnp.ones(3) / 3))
        numpyro.sample("y", dist.Normal(centre[label], 1), obs=y)


def sceptic(x: np.ndarray, y: np.ndarray) -> None:
    """A regression through the origin, with a tight prior on its slope."""
    slope = numpyro.sample("slope", dist.Normal(0, 0.5))
    noise = numpyro.sample("noise", dist.LogNormal(0, 2))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(slope * x, noise), obs=y)


def _examples() -> dict[str, Example]:
    """All of the data is simulated here."""
    rng = np.random.default_rng(0)

    day = np.sort(rng.uniform(-350, 350, 60))
    velocity_error = rng.uniform(1, 2, 60)
    # Circular orbits need no `radial_velocity`, so importing this module compiles nothing.
    orbits = 8 * np.cos(2 * np.pi * day / 12.3 + 3) + 5 * np.cos(2 * np.pi * day / 87 + 4.5)
    velocity = rng.normal(orbits + 1, np.hypot(velocity_error, 1))

    effect_error = rng.uniform(9, 18, 8)
    true_effect = rng.normal(5, 3, 8)
    effect = rng.normal(true_effect, effect_error)

    size = rng.normal(np.repeat([-4.0, 0.0, 5.0], 25), 1)

    dose = rng.normal(size=50)
    response = 8 * dose + rng.normal(0, 0.1, 50)

    return {
        "Two planets": Example(
            planets,
            (day, velocity_error, velocity),
            "Two planets pull a star to and fro. Hundreds of false periods each fit a part of the "
            "data, the planets can swap names, and each angle joins up at 2π. It takes longer "
            "than the other examples.",
        ),
        "Eight schools, centred": Example(
            schools,
            (effect_error, effect),
            "Eight noisy estimates share a mean, as in Rubin's (1981) study. When their spread "
            "`tau` is small, every `theta` is squeezed against `mu`: a funnel.",
        ),
        "Three clusters, unlabelled": Example(
            clusters,
            (size,),
            "Swapping the names of two clusters changes nothing, so there are six equal modes, and "
            "each centre should be at each place a third of the time. The labels are summed out.",
        ),
        "A sceptical prior": Example(
            sceptic,
            (dose, response),
            "The prior wants a small slope and the data a large one. Calling the whole trend noise "
            "satisfies the prior, which makes a wide, inviting mode that holds almost no mass.",
        ),
    }


EXAMPLES = _examples()
