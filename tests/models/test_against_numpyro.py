"""Generated models mean to flowlib what they mean to NumPyro."""

import collections
import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import compute_log_probs, potential_energy

import flowlib
from flowlib.inference import centring
from flowlib.models import prediction
from flowlib.models.targets import in_reparams

pytestmark = pytest.mark.slow

PRIORS = {
    "normal": lambda parent: dist.Normal(parent, jnp.exp(parent / 4)),
    "student": lambda parent: dist.StudentT(4, parent, 2),
    "lognormal": lambda parent: dist.LogNormal(parent / 3, 0.5),
    "gamma": lambda parent: dist.Gamma(1 + parent**2, 2),
    "beta": lambda parent: dist.Beta(2, 1 + parent**2),
    "uniform": lambda parent: dist.Uniform(parent - 1, parent + 2),
    "simplex": lambda parent: dist.Dirichlet(jnp.ones(3) + parent**2),
    "correlated": lambda parent: dist.MultivariateNormal(
        jnp.full(2, parent), scale_tril=jnp.exp(parent / 4) * jnp.array([[1, 0], [0.6, 0.5]])
    ),
    "walk": lambda parent: dist.GaussianRandomWalk(jnp.exp(parent / 4), 3),
}
CONTEXTS = {
    "none": contextlib.nullcontext,
    "plate": lambda: plate("group", 2),
    "scope": lambda: handlers.scope(prefix="inner"),
    "scale": lambda: handlers.scale(scale=0.5),
    "mask": lambda: handlers.mask(mask=jnp.array(True)),
}
CONTROLS = {
    "none": lambda draw, parent: draw(parent),
    "cond": lambda draw, parent: cond(parent > 0, draw, lambda own: draw(-own), parent),
    "scan": lambda draw, parent: scan(lambda last, _: (draw(last), None), parent, None, length=2)[
        0
    ],
}
Y, X = np.array([0.3, -0.2, 1.1]), np.array([1.0, 2.0, -1.0])
CONTAINERS = {
    "dict": ({"y": Y, "x": X}, lambda given: tuple(given.values())),
    "table": (pd.DataFrame({"y": Y, "x": X}), lambda given: (given.y.values, given.x.values)),
    "lists": ((list(Y), list(X)), lambda given: jnp.array(given[0] + given[1]).reshape(2, 3)),
    "named": (collections.namedtuple("Data", "y x")(Y, X), lambda given: (given.y, given.x)),
}
LATENTS = st.lists(
    st.tuples(*(st.sampled_from(list(options)) for options in (PRIORS, CONTEXTS, CONTROLS))),
    min_size=1,
    max_size=2,
)


def build(latents, container, reparam):
    def model(data):
        y, x = CONTAINERS[container][1](data)
        parent = sample("root", dist.Normal(0.5, 2))
        for index, (prior, context, control) in enumerate(latents):

            def draw(parent, name=f"site{index}", prior=prior, context=context):
                with CONTEXTS[context]():
                    return jnp.tanh(jnp.mean(sample(name, PRIORS[prior](parent)) ** 2))

            parent = CONTROLS[control](draw, parent)
        with plate("row", 3):
            sample("y", dist.Normal(numpyro.deterministic("mean", parent * x), 0.5), obs=y)

    return handlers.reparam(model, {"root": LocScaleReparam(0)} if reparam else {})


@settings(max_examples=25)
@given(LATENTS, st.sampled_from(list(CONTAINERS)), st.booleans(), st.integers(0, 2**31))
def test_density_sites_likelihood_prediction_and_reparameterisations(
    x64, latents, container, reparam, seed
):
    model, data, rng = (
        build(latents, container, reparam),
        CONTAINERS[container][0],
        np.random.default_rng(seed),
    )
    target = flowlib.Target.from_numpyro(model, (data,))
    posterior, x = target.posterior, rng.normal(size=target.dim)
    found = posterior.at(("total", "latents", "deterministic", "pointwise"), x)

    @jax.jit
    def numpyros(free, values):
        terms, trace = compute_log_probs(model, (data,), {}, values, sum_log_prob=False)
        return -potential_energy(model, (data,), {}, free), terms["y"], trace["mean"]["value"]

    total, pointwise, mean = numpyros(posterior.layout.split(x), found["latents"])
    np.testing.assert_allclose(found["total"], total)
    np.testing.assert_allclose(found["pointwise"]["y"], pointwise)
    np.testing.assert_allclose(found["deterministic"]["mean"], mean)

    draws = {name: np.stack([value] * 400) for name, value in found["latents"].items()}
    replicates = prediction.from_posterior(rng, posterior, posterior.model, draws)["y"]
    np.testing.assert_allclose(replicates.mean(0), mean, atol=5 * 0.5 / 20)

    # In any other coordinates, the density differs by the Jacobian of the change, and no more.
    reparams = jax.tree.map(lambda a: rng.random(a.shape), centring.noncentred(posterior.model))
    other = in_reparams(target, reparams)

    @jax.jit
    def changed(u):
        def back(u):
            return target.unconstrain(other.constrain(u))

        gap = other.log_density(u) - target.log_density(back(u))
        return (
            gap,
            jnp.linalg.slogdet(jax.jacfwd(back)(u))[1],
            other.unconstrain(other.constrain(u)),
        )

    gap, log_det, again = changed(x)
    np.testing.assert_allclose(gap, log_det, atol=1e-7)
    np.testing.assert_allclose(again, x, atol=1e-7)
