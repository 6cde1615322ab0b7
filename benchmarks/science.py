"""Problems with several modes, from fields that use nested samplers, on simulated data.

Truths come from quadrature, or from `benchmarks.truths`, which is told where the modes are. Every
prior is independent of the others, so that a nested sampler can take the same model.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import plate, sample

from benchmarks import truths
from benchmarks.cases import Case, gridded, log_normal, quadrature
from flowlib.targets.models import radial_velocity

TURN = 2 * np.pi


def planets(name: str, periods: list[float]) -> Case:
    """Two planets in 60 radial velocities, with hundreds of false periods."""
    rng = np.random.default_rng(1)
    t, error = np.sort(rng.uniform(-350, 350, 60)), rng.uniform(1, 2, 60)
    orbits = {
        "period": np.array(periods), "size": np.array([8.0, 5]), "e": np.array([0.15, 0.3]),
        "angle": np.array([1.0, 4]), "phase": np.array([2, 0.5]),
    }  # fmt: skip
    with jax.enable_x64(True):
        signal = np.asarray(radial_velocity(t, *orbits.values()))
    y = signal + 1 + rng.normal(0, np.hypot(error, 1.0))

    def model(first_angle=0.0, first_phase=0.0):
        with plate("planet", 2):
            period = sample("period", dist.LogUniform(1.0, 500.0))
            size, e = sample("size", dist.HalfNormal(10.0)), sample("e", dist.Beta(0.867, 3.03))
            angle = sample("angle", dist.Uniform(first_angle, first_angle + TURN))
            phase = sample("phase", dist.Uniform(first_phase, first_phase + TURN))
        offset, jitter = sample("offset", dist.Normal(0, 10)), sample("jitter", dist.HalfNormal(5))
        mean = offset + radial_velocity(t, period, size, e, angle, phase)
        with plate("night", len(t)):
            sample("y", dist.Normal(mean, jnp.hypot(error, jitter)), obs=y)

    # The same posterior, with each seam half a turn from the truth.
    unseamed = functools.partial(model, orbits["angle"] - np.pi, orbits["phase"] - np.pi)
    start = orbits | {"offset": 1.0, "jitter": 1.0}
    return truths.labelled(name, model, start, ["period", "size", "e"], same=unseamed)


def spectral_lines() -> Case:
    """Three emission lines, of which two overlap, anywhere in a spectrum of 200 channels."""
    lines = {"centre": [31.0, 36.0, 72.0], "height": [3.0, 2.0, 1.5], "width": [1.5, 2.0, 0.8]}
    lines, channels = {name: np.array(v) for name, v in lines.items()}, np.linspace(0, 100, 200)

    def flux(centre, height, width):
        return jnp.sum(height * jnp.exp(-(((channels[:, None] - centre) / width) ** 2) / 2), -1)

    y = np.random.default_rng(0).normal(1 + np.asarray(flux(**lines)).round(4), 0.2)

    def model():
        with plate("line", 3):
            centre = sample("centre", dist.Uniform(0, 100))
            height, width = sample("height", dist.HalfNormal(3)), sample("width", dist.LogNormal())
        mean = sample("continuum", dist.Normal(0, 3)) + flux(centre, height, width)
        with plate("channel", len(y)):
            sample("y", dist.Normal(mean, 0.2), obs=y)

    return truths.labelled("spectral_lines", model, lines | {"continuum": 1.0}, list(lines))


def six_labels() -> Case:
    """A mixture of six normals with no order imposed: 720 copies of every mode."""
    parts = {"centre": np.array([-11.0, -6, -2, 2.5, 7, 13]), "spread": np.array([0.5, 1] * 3)}
    y = np.random.default_rng(0).normal(*parts.values(), (40, 6)).ravel()

    def model():
        with plate("label", 6):
            normals = dist.Normal(
                sample("centre", dist.Normal(0, 10)), sample("spread", dist.LogNormal(0, 0.7))
            )
        with plate("row", len(y)):
            sample("y", dist.MixtureSameFamily(dist.Categorical(np.full(6, 1 / 6)), normals), obs=y)

    return truths.labelled("six_labels", model, parts, list(parts))


def eclipse() -> Case:
    """A star that dims for a tenth of an unknown period. It is seen at about the same hour of 70
    nights, so the true frequency has aliases a cycle a day apart."""
    rng = np.random.default_rng(0)
    t = np.sort(rng.choice(100, 70, replace=False) + rng.normal(0, 0.012, 70)) - 50

    def dip(frequency, phase, xp=jnp):
        return xp.exp(8 * (xp.cos(TURN * frequency * t + phase) - 1))

    y = rng.normal(-dip(0.37, 0.05, np), 0.15)

    def model():
        frequency = sample("frequency", dist.Uniform(0.05, 2.5))
        phase, depth = sample("phase", dist.Uniform(0, TURN)), sample("depth", dist.Normal(1, 0.5))
        with plate("night", len(t)):
            sample("y", dist.Normal(-depth * dip(frequency, phase), 0.15), obs=y)

    def log_density(frequency, phase):
        """With the depth integrated out, since given the rest the model is linear in it."""
        shape = -dip(frequency, phase, np) / 0.15
        precision, pull = 4 + np.sum(shape**2, -1), 4 + shape @ y / 0.15
        gain = pull**2 / precision / 2 - 2 - np.log(precision / 4) / 2
        return log_normal(y, 0, 0.15) + gain - np.log(2.45 * TURN)

    @functools.cache
    def grid() -> tuple:
        frequencies, phases = np.arange(0.05, 2.5, 1e-4), np.arange(160) * TURN / 160
        points, p, log_evidence = quadrature(log_density, frequencies, phases)
        return points[:, :1], p, log_evidence

    def columns(draws):
        return draws["frequency"][:, None]

    return gridded(model, (), columns, grid, lambda x: (2 * x[:, 0]).astype(int))


CASES = {
    "two_planets": functools.partial(planets, "two_planets", [12.3, 87.0]),
    "near_and_far_planets": functools.partial(planets, "near_and_far_planets", [3.71, 141.0]),
    "spectral_lines": spectral_lines,
    "six_labels": six_labels,
    "eclipse": eclipse,
}
