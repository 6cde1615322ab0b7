"""One small flow of every family, and a way to move its parameters far from their start."""

import equinox as eqx
import jax
import numpy as np

from flowlib import flows
from flowlib.fitting.regression.marginals import Marginal, identity_knots
from flowlib.fitting.regression.proposal import Proposal
from flowlib.flows.low_rank import LowRank
from flowlib.flows.parts import trainable_mask
from flowlib.flows.triangular import Bends, Triangular


def coupling(function):
    def build(key, dim):
        return flows.FlowModel(dim, [flows.AdditiveCoupling(function)] * 2, key=key).compile(
            key=key
        )

    return build


def mixture(key, dim):
    return proposal(dim).flow


def proposal(dim):
    rng = np.random.default_rng(0)
    lumpy = Marginal(np.array([0.4, 0.6]), np.array([-1.0, 1.0]), np.array([0.6, 0.9]), 20.0)
    knots = np.array([lumpy.knots().T] + [identity_knots().T] * (dim - 1))
    later = (np.arange(dim) > 0)[:, None]

    def component():
        unmix = np.eye(dim) + np.tril(rng.normal(0, 0.3 / dim, (dim, dim)), -1)
        tables = later * rng.normal(0, 0.2, (2, dim, 2))
        bends = Bends(np.array([[1, 0], [1 + 3 * dim, 0]]), *tables, 1 * later[:, 0], 2)
        centre, (shift, log_scale) = rng.normal(size=dim), rng.normal(0, 0.2, (2, dim))
        mix = np.linalg.inv(unmix)
        return Triangular(centre, np.ones(dim), mix, unmix, shift, log_scale, bends, knots)

    return Proposal.of([component(), component()], np.array([0.3, 0.7]), order=rng.permutation(dim))


def low_rank(key, dim):
    rng = np.random.default_rng(0)
    directions = np.linalg.qr(rng.normal(size=(dim, min(dim, 3))))[0].T
    stretch = np.array([3.0, 0.4, 1.5])[:dim]
    return LowRank(rng.normal(size=dim), rng.uniform(0.5, 2, dim), directions, stretch)


FAMILIES = {
    "iaf": lambda key, dim: flows.iaf(key, dim, num_layers=2, hidden=(8,)),
    "bnaf": lambda key, dim: flows.bnaf(key, dim, num_layers=2, hidden=(2, 2)),
    "planar": lambda key, dim: flows.planar(key, dim, num_layers=3),
    "radial": lambda key, dim: flows.radial(key, dim, num_layers=3),
    "spline": lambda key, dim: flows.spline(key, dim, num_layers=2, hidden=(8,), num_bins=4),
    "continuous": lambda key, dim: flows.continuous(key, dim, hidden=(8,)),
    "planar_coupling": coupling(flows.Planar),
    "radial_coupling": coupling(flows.Radial),
    "mixture": mixture,
    "low_rank": low_rank,
    "composite": lambda key, dim: flows.Chain(
        [
            flows.Invert(flows.iaf(key, dim, num_layers=1, hidden=(4,))),
            flows.Permutation(np.arange(dim)[::-1]),
            flows.Affine(np.arange(dim), -2.0),
        ]
    ),
}


def shaken(flow, seed, size=1.0):
    """The flow with noise on every trainable weight, scaled to each layer's fan-in."""
    rng = np.random.default_rng(seed)
    params, rest = eqx.partition(flow, trainable_mask(flow))

    def shake(leaf):
        fan_in = leaf.shape[-2] if leaf.ndim > 1 else 1
        noise = size * rng.standard_normal(leaf.shape) / max(fan_in, flow.dim) ** 0.5
        return (leaf + noise).astype(leaf.dtype)

    return eqx.combine(jax.tree.map(shake, params), rest)
