"""NumPyro models as people write them."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints

GROUPED = np.random.default_rng(0).normal([[-1.0], [0.5], [2.0]], 1, (3, 5))


def conjugate(y):
    mu = sample("mu", dist.Normal(0, 2))
    with numpyro.plate("row", len(y)):
        sample("y", dist.Normal(mu, 1), obs=y)


def nested(y=GROUPED):
    with numpyro.plate("group", 3, dim=-2):
        mu = sample("mu", dist.Normal(0, 2))
        with numpyro.plate("row", 5):
            sample("y", dist.Normal(mu, 1), obs=y)


def constrained():
    """No data, so the posterior is the prior and the evidence is that of the factor."""
    p = sample("p", dist.Dirichlet(np.array([2.0, 3.0, 5.0])))
    sample("chol", dist.LKJCholesky(2, 2.0))
    sample(
        "cuts",
        dist.TransformedDistribution(
            dist.Normal(0, 1).expand([2]), dist.transforms.OrderedTransform()
        ),
    )
    top = sample("top", dist.Gamma(4, 2))
    sample("below", dist.Uniform(0, top))
    numpyro.deterministic("double", 2 * p)
    numpyro.factor("bonus", numpyro.param("size", 1.5))


def triangle():
    """Uniform on a + b < 1."""
    a = sample("a", dist.ImproperUniform(constraints.unit_interval, (), ()))
    sample("b", dist.ImproperUniform(constraints.interval(0, 1 - a), (), ()))


def walk(y):
    def step(level, observed):
        level = sample("level", dist.Normal(level, 1))
        sample("y", dist.Normal(level, 1), obs=observed)
        return level, None

    scan(step, 0.0, y)


def enumerated(y):
    mu = sample("mu", dist.Normal(0, 3))
    with numpyro.plate("row", len(y)):
        side = sample("side", dist.Bernoulli(0.3))
        sample("y", dist.Normal(jnp.where(side, mu, -mu), 1), obs=y)


def structured():
    """Exchangeable labels, an angle on its seam and a centred hierarchy."""
    with numpyro.plate("label", 2):
        centre = sample("centre", dist.Normal(0, 10))
    parts = dist.Categorical(np.full(2, 0.5)), dist.Normal(centre, 0.3)
    with numpyro.plate("row", 6):
        sample("y", dist.MixtureSameFamily(*parts), obs=np.repeat([-3.0, 3.0], 3))
    sample(
        "cosine", dist.Normal(jnp.cos(sample("angle", dist.Uniform(0, 2 * np.pi))), 0.1), obs=1.0
    )
    tau = sample("tau", dist.HalfNormal())
    with numpyro.plate("group", 2):
        sample("seen", dist.Normal(sample("effect", dist.Normal(0, tau))), obs=np.ones(2))
