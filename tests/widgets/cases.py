"""Targets and flows with closed forms, shared by the viewer's tests and their notebook."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import flowlib
from flowlib import flows

MARKUP = "<img src=x onerror=alert(1)>"


class Turn(flows.Part):
    """A quarter turn in unit time."""

    dim = 2

    def __call__(self, t, x):
        return jnp.pi / 2 * jnp.stack([-x[1], x[0]])


class OneWay(flows.Affine):
    def inverse_point(self, x):
        raise RuntimeError(f"no way back {MARKUP}")


TURNING = flows.ContinuousFlow(Turn(), np.linspace(0, 1, 17))
# A slanted tear, 0.02 wide in z and a third of the panel in x, as between two far modes.
TORN = flows.Chain([flows.Planar([1.2, 0.5], [90.0, 40.0], 13.0), flows.Affine([0, 0], 0.6)])
SHIFT, SCALE = np.array([1e6, 0.0, 1.0]), np.array([2.0, 1e-4, 3.0])
SHUFFLED = flows.Chain([flows.Permutation([2, 0, 1]), flows.Affine(SHIFT, SCALE)])


@functools.cache
def model():
    """A posterior that SHUFFLED fits exactly."""

    def normals():
        for name, shift, scale in zip(["far", MARKUP, "wide"], SHIFT, SCALE, strict=True):
            numpyro.sample(name, dist.Normal(shift, scale))

    normals.__name__ = MARKUP
    return flowlib.Target.from_numpyro(normals)


def result(target):
    """Exact draws of the model, with three marked as divergent."""
    draws = SHIFT + SCALE * np.random.default_rng(0).standard_normal((2, 1000, 3))
    diverging = np.arange(2000).reshape(2, 1000) % 700 == 1
    described = target or flowlib.Target(lambda x: -x @ x, 3)
    empty = flowlib.Result.empty(np.random.default_rng(0), "nuts", described, None, 2, 0, ())
    return empty.with_more_draws(draws, {"diverging": diverging})


def _half_line(x):
    return jnp.where(x[0] > -1, -x[0], -jnp.inf)


def half_line():
    return flowlib.Target(_half_line, 1)


def autodiff(target, flow, z):
    """The viewer's rows by plain autodiff of the public methods."""
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, _autodiff(target, flow, np.asarray(z, float)))


@jax.jit
def _autodiff(target, flow, z):
    x = flow.forward(z)
    return {
        "x": x,
        "score": jax.grad(target.log_density)(x),
        "pulled": jax.grad(lambda z: target.log_density(flow.forward(z)))(z),
        "volume": jax.grad(lambda z: jnp.linalg.slogdet(flow.jacobian(z))[1])(z),
        "sum": jax.grad(flowlib.pullback(target, flow).log_density)(z),
    }
