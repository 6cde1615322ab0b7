"""Posteriors with known answers, for scoring samplers.

Each case gives a sampler only its model and data. The truth comes from a closed form, from
quadrature, from posteriordb's reference draws, or from a long run of NumPyro's NUTS on an easier
form of the same model.
"""

import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import sample
from scipy.special import logsumexp, softmax

import flowlib
from benchmarks.cases import (
    Case,
    Draws,
    gridded,
    log_normal,
    moment_error,
    nearest,
    plain,
    quadrature,
    share_error,
)
from flowlib import targets


def board() -> Case:
    sharpness = 40.0
    edges = np.arange(-2, 3)
    # The mass that a filled cell sends to each cell, along one axis.
    ramp = np.logaddexp(0, sharpness * (edges[:, None] - edges)) / sharpness
    moved = -np.diff(np.diff(ramp, axis=0), axis=1)
    cells = (moved @ (targets.examples.FILLED / 8) @ moved.T).ravel()

    def judge(draws: Draws) -> float:
        index = np.floor(draws["x"] + 2).astype(int)
        labels = np.where(((index >= 0) & (index < 4)).all(1), index @ [4, 1], 16)
        return share_error(labels, np.append(cells, 1 - cells.sum()), 0.06)

    return Case(plain(targets.checkerboard(sharpness)), judge, log_evidence=lambda: 0.0)


def crescent() -> Case:
    def judge(draws: Draws) -> float:
        halves = share_error(1 * (draws["x"][:, 0] > 0), np.full(2, 0.5))
        return max(halves, moment_error(draws["x"], 0, np.sqrt([3.3035, 1.3953]), 0.05))

    return Case(plain(targets.crescent()), judge, log_evidence=lambda: 1.8775)


def forty_gaussians() -> Case:
    target = targets.gaussian_mixture()
    means = np.asarray(target.args[0])

    def judge(draws: Draws) -> float:
        exact = np.repeat(means, 5000, 0) + np.random.default_rng(0).normal(0, 1.31, (200_000, 2))
        truth, labels = np.bincount(nearest(exact, means)) / len(exact), nearest(draws["x"], means)
        found = np.bincount(labels, minlength=40) / len(labels) > 0.005
        return share_error(labels, truth, 0.08) + 10 * (not found.all())

    return Case(plain(target), judge, log_evidence=lambda: 0.0)


def funnel(dim: int) -> Case:
    def judge(draws: Draws) -> float:
        v = draws["x"][:, :1]
        return max(
            moment_error(v, 0, 3, 0.1), moment_error(draws["x"][:, 1:] / np.exp(v / 2), 0, 1)
        )

    return Case(plain(targets.funnel(dim)), judge, log_evidence=lambda: 0.0)


def double_wells() -> Case:
    tilts = np.linspace(-0.6, 0.6, 16)
    grid = np.linspace(-4, 4, 8001)[:, None]
    heights = -(grid**4) + 6 * grid**2 + tilts * grid
    right = softmax(heights, axis=0)[4001:].sum(0)

    def judge(draws: Draws) -> float:
        return float(np.abs((draws["x"] > 0).mean(0) - right).max() / 0.05)

    target = flowlib.Target(lambda x, t: jnp.sum(-(x**4) + 6 * x**2 + t * x), 16, (tilts,))
    return Case(target, judge, log_evidence=lambda: np.sum(logsumexp(heights, 0) + np.log(1e-3)))


def distant_modes() -> Case:
    rng = np.random.default_rng(1)
    means, scales, weights = (
        rng.uniform(-8, 8, (3, 10)),
        np.array([1.0, 0.5, 0.3]),
        np.array([0.2, 0.3, 0.5]),
    )

    def judge(draws: Draws) -> float:
        labels = nearest(draws["x"], means)
        standard = (draws["x"] - means[labels]) / scales[labels, None]
        return max(share_error(labels, weights), moment_error(standard, 0, 1))

    return Case(plain(targets.gaussian_mixture(means, scales, weights)), judge, (), lambda: 0.0)


def label_switching() -> Case:
    rng = np.random.default_rng(2)
    y = rng.normal(np.repeat([-4.0, 0.0, 5.0], 30), 1)

    def model(y):
        mu = sample("mu", dist.Normal(0, 5).expand([3]).to_event(1))
        sample(
            "y",
            dist.MixtureSameFamily(dist.Categorical(jnp.ones(3) / 3), dist.Normal(mu, 1)),
            obs=y,
        )

    def density(*mu):
        parts = [-((y - m) ** 2) / 2 - np.log(3 * np.sqrt(2 * np.pi)) for m in mu]
        return logsumexp(parts, axis=0).sum(1) + sum(log_normal(m, 0, 5) for m in mu)

    def one_mode():
        return quadrature(density, *(np.linspace(c - 1.8, c + 1.8, 37) for c in (-4, 0, 5)))

    def judge(draws: Draws) -> float:
        points, p, _ = one_mode()
        labels = nearest(np.argsort(draws["mu"]), np.array(list(itertools.permutations(range(3)))))
        shape = moment_error(
            np.sort(draws["mu"]), p @ points, np.sqrt(p @ (points - p @ points) ** 2)
        )
        return max(shape, share_error(labels, np.full(6, 1 / 6)))

    return Case(model, judge, (y,), lambda: one_mode()[2] + np.log(6))


def periodic() -> Case:
    """Nearly even sampling times, so that a frequency has aliases of unequal weight."""
    rng = np.random.default_rng(3)
    t = np.arange(20) + rng.normal(0, 0.02, 20)
    y = np.sin(1.3 * t + 0.5) + rng.normal(0, 0.4, 20)

    def model(t, y):
        omega, phase = (
            sample("omega", dist.Uniform(0, 15)),
            sample("phase", dist.Uniform(-np.pi, np.pi)),
        )
        sample("y", dist.Normal(jnp.sin(omega * t + phase), 0.4), obs=y)

    def grid():
        return quadrature(
            lambda w, p: log_normal(y, np.sin(w * t + p), 0.4) - np.log(30 * np.pi),
            np.arange(0.002, 15, 0.004), (np.arange(120) - 59.5) * np.pi / 60,
        )  # fmt: skip

    return gridded(
        model,
        (t, y),
        lambda d: np.c_[d["omega"], d["phase"]],
        grid,
        lambda x: (x[:, 0] // np.pi).astype(int),
    )


def sign_ambiguity() -> Case:
    """Only the squares of four coefficients are seen: 16 modes, weighted by an off-centre prior."""
    y = np.array([1.0, 2.5, 4.0, 6.0])

    def model(y):
        with numpyro.plate("k", 4):
            sample("y", dist.Normal(sample("b", dist.Normal(0.4, 2)) ** 2, 0.2), obs=y)

    each = [
        quadrature(
            lambda b, v=v: log_normal(b, 0.4, 2) + log_normal(v, b**2, 0.2),
            np.linspace(-4, 4, 8000),
        )
        for v in y
    ]
    up = np.array([p[4000:].sum() for _, p, _ in each])
    signs = np.array(list(itertools.product([0, 1], repeat=4)))

    def judge(draws: Draws) -> float:
        return share_error(
            (draws["b"] > 0) @ [8, 4, 2, 1], np.where(signs, up, 1 - up).prod(1), 0.06
        )

    return Case(model, judge, (y,), lambda: sum(found[2] for found in each))


def false_mode() -> Case:
    """A tight prior at zero lets large noise explain the data: a wide mode that has no mass."""
    rng = np.random.default_rng(4)
    x = rng.normal(size=60)
    y = 8 * x + rng.normal(0, 0.1, 60)

    def model(x, y):
        slope, sigma = sample("slope", dist.Normal(0, 0.5)), sample("sigma", dist.LogNormal(0, 2))
        sample("y", dist.Normal(slope * x, sigma), obs=y)

    def grid():
        return quadrature(
            lambda b, s: (
                log_normal(y, b * x, np.exp(s)) + log_normal(b, 0, 0.5) + log_normal(s, 0, 2)
            ),
            np.arange(-2, 9, 0.004),
            np.arange(-3.5, 3.5, 0.03),
        )

    return gridded(model, (x, y), lambda d: np.c_[d["slope"], np.log(d["sigma"])], grid)


def cauchy_location() -> Case:
    """Heavy-tailed errors and conflicting data: a mode at each cluster, with a scale to learn."""
    y = np.array([-20.1, -19.8, -20.3, 9.7, 10.2, 10.0, 35.0])

    def model(y):
        centre, scale = (
            sample("centre", dist.Normal(0, 30)),
            sample("scale", dist.LogNormal(-1, 0.5)),
        )
        sample("y", dist.Cauchy(centre, scale), obs=y)

    def density(c, s):
        terms = -np.log(np.pi) - s - np.log1p((y - c) ** 2 * np.exp(-2 * s))
        return terms.sum(1) + log_normal(c, 0, 30) + log_normal(s, -1, 0.5)

    def grid():
        return quadrature(density, np.arange(-60, 60, 0.02), np.arange(-4, 4, 0.05))

    return gridded(
        model,
        (y,),
        lambda d: np.c_[d["centre"], np.log(d["scale"])],
        grid,
        lambda x: 1 * (x[:, 0] > -5),
    )


def banana() -> Case:
    """A narrow curved ridge, with the dependent coordinate first."""

    def density(x):
        return dist.Normal(0, 2).log_prob(x[1]) + dist.Normal(x[1] ** 2, 0.1).log_prob(x[0])

    def judge(draws: Draws) -> float:
        y, x = draws["x"].T
        return moment_error(np.c_[x, y - x**2], 0, np.array([2, 0.1]), 0.1)

    return Case(flowlib.Target(density, 2), judge, log_evidence=lambda: 0.0)


def varying_slopes() -> Case:
    """Correlated intercepts and slopes for 85 groups, written centred."""
    rng = np.random.default_rng(5)
    group = np.append(np.arange(85), rng.choice(85, 915, p=rng.dirichlet(np.ones(85))))
    x = 1.0 * (rng.random(1000) < 0.3)
    effects = rng.multivariate_normal([1.5, -0.7], [[0.12, -0.04], [-0.04, 0.1]], 85)
    y = rng.normal(effects[group, 0] + effects[group, 1] * x, 0.75)

    def model(group, x, y, centred=True):
        mu = sample("mu", dist.Normal(0, 5).expand([2]).to_event(1))
        tau = sample("tau", dist.HalfNormal(1).expand([2]).to_event(1))
        factor = tau[:, None] * sample("corr", dist.LKJCholesky(2, 2.0))
        sigma = sample("sigma", dist.HalfNormal(1))
        with numpyro.plate("group", 85):
            if centred:
                b = sample("b", dist.MultivariateNormal(mu, scale_tril=factor))
            else:
                raw = sample("raw", dist.Normal().expand([2]).to_event(1))
                b = numpyro.deterministic("b", mu + raw @ factor.T)
        with numpyro.plate("row", 1000):
            sample("y", dist.Normal(b[group, 0] + b[group, 1] * x, sigma), obs=y)

    def columns(d: Draws) -> np.ndarray:
        return np.c_[d["mu"], d["tau"], d["corr"][:, 1, 0], d["sigma"], d["b"].reshape(-1, 170)]

    def judge(draws: Draws) -> float:
        stored = Path(__file__).parent / "results" / "varying_slopes.npy"
        if not stored.exists():
            kernel = numpyro.infer.NUTS(model, target_accept_prob=0.9)
            run = numpyro.infer.MCMC(
                kernel, num_warmup=1000, num_samples=12_000, progress_bar=False
            )
            run.run(jax.random.key(0), group, x, y, centred=False)
            reference = columns(jax.tree.map(np.asarray, run.get_samples()))
            stored.parent.mkdir(exist_ok=True)
            np.save(stored, [reference.mean(0), reference.std(0)])
        return moment_error(columns(draws), *np.load(stored))

    return Case(model, judge, (group, x, y))


MULTIMODAL = {
    build.__name__: build
    for build in (
        board, crescent, forty_gaussians, double_wells, distant_modes,
        label_switching, periodic, sign_ambiguity, false_mode, cauchy_location,
    )
}  # fmt: skip
BUILT = {
    **MULTIMODAL,
    "funnel_10": lambda: funnel(10),
    "funnel_100": lambda: funnel(100),
    "banana": banana,
    "varying_slopes": varying_slopes,
}
