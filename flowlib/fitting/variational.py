"""Variational inference: fit a flow to a density by reverse KL."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from flowlib import checks, compute
from flowlib.fitting import loop
from flowlib.flows import Affine, Chain, Flow, iaf
from flowlib.flows.base import check_flow, normal_log_prob
from flowlib.targets.base import Density, Target, check_target, pull


def fit_variational(
    key: Array,
    target: Target,
    flow: Flow | None = None,
    *,
    anneal: Sequence[Target] = (),
    num_steps: int = 4000,
    num_particles: int = 32,
    learning_rate: float = 5e-3,
    progress_bar: bool = True,
) -> loop.Fit:
    """Fit a flow to a target by maximising the ELBO, by default an IAF.

    The loss is KL(flow ‖ target) − log Z. It punishes mass where the target has none, but not
    the reverse, so the fit can drop modes. `anneal` lists easier targets to pass through first;
    they and the target share `num_steps` equally.

        easier = [targets.checkerboard(s) for s in (2.0, 5.0, 10.0)]
        flow = flowlib.fit_variational(key, targets.checkerboard(20.0), anneal=easier).flow
    """
    rng = checks.generator(key)
    dim = check_target(target).dim
    checks.instance("anneal", anneal, Sequence, "List targets, from the easiest on.")
    if any(check_target(stage).dim != dim for stage in anneal):
        raise ValueError(f"Every target in anneal must have the target's dimension, {dim}.")
    if flow is None:
        flow = Chain([iaf(checks.new_key(rng), dim), Affine([0.0] * dim, 1.0)])
    fit = loop.train(
        checks.new_key(rng),
        _ReverseKL(checks.draws("num_particles", num_particles, 4096)),
        check_flow(flow, dim).for_training(),
        [stage.density for stage in [*anneal, target]],
        num_steps=num_steps,
        learning_rate=learning_rate,
        title="Variational fit",
        progress_bar=progress_bar,
    )
    return dataclasses.replace(fit, flow=fit.flow.after_training(rng))


@dataclasses.dataclass(frozen=True)
class _ReverseKL:
    num_particles: int

    def __call__(self, flow: Flow, density: Density, key: Array) -> Array:
        z = compute.spread(jax.random.normal(key, (self.num_particles, flow.dim)))
        return jnp.mean(normal_log_prob(z) - jax.vmap(lambda z: pull(density, flow, z)[0])(z))
