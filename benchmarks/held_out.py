"""More problems with several modes, on which `infer` was never developed.

Keep them so: a change that is made for one of these moves it to `benchmarks.science`.
"""

import functools

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import plate, sample

from benchmarks import truths
from benchmarks.cases import Case, gridded, log_normal, quadrature


def source_location() -> Case:
    """An earthquake's place and time, from arrivals at seven stations that are nearly in a line."""
    rng, speed, error = np.random.default_rng(0), 5.0, 0.05
    stations = np.array([np.linspace(-40, 40, 7), rng.normal(0, 0.15, 7)])

    def travel(east, north, xp=jnp):
        return xp.hypot(east - stations[0], north - stations[1]) / speed

    y = rng.normal(2 + travel(12.0, 25.0, np), error)

    def model():
        east, north = (sample(name, dist.Uniform(-100, 100)) for name in ("east", "north"))
        origin = sample("origin", dist.Normal(0, 10))
        with plate("station", len(y)):
            sample("y", dist.Normal(origin + travel(east, north), error), obs=y)

    def log_density(east, north):
        """With the origin time integrated out."""
        gaps = y - travel(east, north, np)
        precision, pull = 10.0**-2 + len(y) / error**2, gaps.sum(-1) / error**2
        gain = pull**2 / precision / 2 - np.log(precision * 10**2) / 2
        return log_normal(gaps, 0, error) + gain - 2 * np.log(200)

    axis = np.arange(-99.95, 100, 0.1)
    grid = functools.cache(lambda: quadrature(log_density, axis, axis))

    def columns(draws):
        return np.column_stack([draws["east"], draws["north"]])

    return gridded(model, (), columns, grid, lambda x: 1 * (x[:, 1] > 0))


def flip_flop() -> Case:
    """A drug's level in the blood, in which absorption and elimination can change places."""
    hours = np.array([0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 18, 24])
    priors = {"absorption": (-0.5, 1.5), "elimination": (-1.0, 1.5), "clearance": (1.0, 1.0)}

    def log_level(absorption, elimination, clearance, xp=jnp):  # each is a logarithm
        first, second = xp.exp(absorption), xp.exp(elimination)
        gap = xp.abs(first - second) * hours + 1e-12
        shape = xp.log(-xp.expm1(-gap) / gap * hours) - xp.minimum(first, second) * hours
        return np.log(100) + absorption + elimination - clearance + shape

    y = np.random.default_rng(0).normal(log_level(0.4, -2.0, 1.2, np), 0.1)

    def model():
        values = [sample(name, dist.Normal(*prior)) for name, prior in priors.items()]
        with plate("sample", len(y)):
            sample("y", dist.Normal(log_level(*values), 0.1), obs=y)

    def log_density(*values):
        prior = sum(log_normal(v, *own) for v, own in zip(values, priors.values(), strict=True))
        return prior + log_normal(y, log_level(*values, np), 0.1)

    rates = np.arange(-2.5, 1.2, 0.015)
    grid = functools.cache(
        lambda: quadrature(log_density, rates, rates, np.arange(0.9, 1.5, 0.015))
    )

    def columns(draws):
        return np.column_stack([draws[name] for name in priors])

    return gridded(model, (), columns, grid, lambda x: 1 * (x[:, 0] > x[:, 1]))


def factor_signs() -> Case:
    """Two factors behind eight test scores, with triangular loadings. Their signs are free."""
    rng, mask = np.random.default_rng(0), np.tri(8, 2)
    loadings = mask * np.array([[1, 0.9, 0.8, 0.7, 0.3, 0.2, 0.5, -0.6], [0, 1, -0.5, 0.2] * 2]).T
    y = rng.normal(size=(200, 2)) @ loadings.T + rng.normal(0, 0.5, (200, 8))

    def model():
        own = mask * sample("loadings", dist.Normal(0, 1).expand([8, 2]).to_event(2))
        noise = sample("noise", dist.LogNormal(-0.5, 0.5).expand([8]).to_event(1))
        scores = dist.MultivariateNormal(jnp.zeros(8), own @ own.T + jnp.diag(noise**2))
        with plate("person", len(y)):
            sample("y", scores, obs=y)

    def signs(draws):
        return np.sign(draws["loadings"][:, [0, 1], [0, 1]])

    def columns(draws):
        turned = (draws["loadings"] * signs(draws)[:, None])[:, mask > 0]
        return np.hstack([turned, draws["noise"]])

    def copy(draws):
        return (signs(draws) > 0) @ np.array([1, 2])

    start = {"loadings": loadings, "noise": np.full(8, 0.5)}
    return truths.of_copies("factor_signs", model, start, columns, copy, 4, 4)


CASES = {"source_location": source_location, "flip_flop": flip_flop, "factor_signs": factor_signs}
