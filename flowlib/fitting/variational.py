"""Variational inference: fit a flow to a density by reverse KL.

Like every fit, it is an objective and a function that hands that objective to `loop.train`.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.fitting import loop
from flowlib.flows import Affine, Chain, Flow, iaf
from flowlib.flows.base import check_flow, normal_log_prob
from flowlib.runtime import batching, checks, devices
from flowlib.runtime.compiling import compiled
from flowlib.targets.base import Target, check_target, pulled_back
from flowlib.targets.density import Density

LBFGS_OPTIONS = {"maxiter": 500, "maxfun": 1000, "maxls": 50, "ftol": 1e-14, "gtol": 1e-9}


@dataclasses.dataclass(frozen=True)
class _ReverseKL:
    """The negative ELBO, E_q[log q(x) − log p(x)], where q is the flow's density.

    A KL divergence is the same in any coordinates. So it is estimated in the flow's base space,
    between the standard normal and the target's pullback, where the draws z do not depend on the
    flow's parameters. That is the reparameterisation trick.
    """

    num_particles: int
    """Draws of the flow in each estimate."""

    def __call__(self, flow: Flow, density: Density, key: Array) -> Array:
        z = jax.random.normal(key, (self.num_particles, flow.dim))
        z = devices.shard(z)  # with several devices, each takes some of the particles
        log_pullback = batching.vmap(lambda z: pulled_back(z, density, flow), z)
        return jnp.mean(normal_log_prob(z) - log_pullback)


def fit_variational(
    key: Array,
    target: Target,
    flow: Flow | None = None,
    *,
    anneal: Sequence[Target] = (),
    num_steps: int = 4000,
    num_particles: int = 32,
    learning_rate: float = 5e-3,
    callback: loop.Callback | None = None,
    progress_bar: bool = True,
) -> loop.Fit[Flow]:
    """Fit a flow to a target by maximising the ELBO.

    The loss is KL(flow ‖ target) − log Z. It penalises mass where the target has none, but not
    the reverse, so the fit can drop modes. Annealing makes that less likely:

        easier = [targets.checkerboard(s) for s in (2.0, 5.0, 10.0)]
        flow = flowlib.fit_variational(key, targets.checkerboard(20.0), anneal=easier).flow

    Args:
        key: A JAX key.
        target: The density to fit, which need not be normalised.
        flow: Where to start. The default is an IAF, shifted and scaled to the target. A flow that
            you pass starts where it is, so end it in an `Affine` layer if the target is far from a
            standard normal.
        anneal: Easier targets to fit first, from the easiest on.
        num_steps: Steps of the optimiser, which `anneal` and the target share equally.
        num_particles: Draws of the flow in each step.
        learning_rate: The highest rate, from which it falls to zero.
        callback: Called as `callback(step, flow)` with the flow so far, every 100 steps.
        progress_bar: Whether to show progress.
    """
    rng = checks.generator(key)
    dim = check_target(target).dim
    checks.instance("anneal", anneal, Sequence, "List targets, from the easiest on.")
    if any(check_target(stage).dim != dim for stage in anneal):
        raise ValueError(f"Every target in anneal must have the target's dimension, {dim}.")
    stages = [*anneal, target]

    if flow is None:
        flow = Chain([iaf(checks.new_key(rng), dim), _starting_units(rng, stages[0])])
    flow = check_flow(flow, dim).for_training()
    num_particles = loop.check_batch_size("num_particles", num_particles, flow)

    try:
        fit = loop.train(
            checks.new_key(rng),
            _ReverseKL(num_particles),
            flow,
            stages=[stage.density for stage in stages],
            num_steps=num_steps,
            learning_rate=learning_rate,
            callback=callback,
            title="Variational fit",
            progress_bar=progress_bar,
        )
    except loop.TrainingDiverged as error:
        if cause := target.why_not_finite():
            raise loop.TrainingDiverged(f"Training diverged. {cause}") from error
        raise
    return dataclasses.replace(fit, flow=fit.flow.after_training(rng))


def _starting_units(rng: np.random.Generator, target: Target) -> Affine:
    """The default flow's last layer: the identity, unless the target is in very different units.

    Adam moves a parameter by about the learning rate in a step, so it would never reach a target
    at 5000 ± 300. A mean-field Gaussian that is fitted by L-BFGS does. But that Gaussian settles on
    one mode, so it is not used for a target that training can reach without it.
    """
    shift, log_scale = _fit_mean_field(rng, target)
    is_degenerate = np.abs(log_scale).max() > 30
    is_within_reach = np.abs(shift).max() < 8 and np.abs(log_scale).max() < 3
    if is_degenerate or is_within_reach:
        return Affine(np.zeros(target.dim), 1.0)
    return Affine(shift, np.exp(log_scale))


def _fit_mean_field(rng: np.random.Generator, target: Target) -> tuple[np.ndarray, np.ndarray]:
    """The mean and log-scale of the diagonal Gaussian that maximises the ELBO."""
    from scipy.optimize import minimize  # slow to import

    # L-BFGS needs a deterministic loss, so every evaluation uses the same noise.
    noise = rng.standard_normal((16, target.dim))

    def loss_and_gradient(params: np.ndarray) -> tuple[Array | float, Array | np.ndarray]:
        loss, gradient = jax.device_get(_mean_field_loss(target.density, params, noise))
        if np.isfinite(loss) and np.isfinite(gradient).all():
            return loss, gradient
        return 1e300, np.zeros_like(params)  # the line search backs away from this, unlike NaN

    start = np.zeros(2 * target.dim)
    with jax.enable_x64(True):
        found = minimize(
            loss_and_gradient, start, jac=True, method="L-BFGS-B", options=LBFGS_OPTIONS
        )
    shift, log_scale = np.split(found.x, 2)
    return shift, log_scale


@compiled
def _mean_field_loss(density: Density, params: Array, noise: Array) -> tuple[Array, Array]:
    """A diagonal Gaussian's negative ELBO, up to a constant, and its gradient."""

    def loss(params: Array) -> Array:
        shift, log_scale = jnp.split(params, 2)
        antithetic = jnp.concatenate([noise, -noise])
        x = shift + jnp.exp(log_scale) * antithetic
        log_densities = batching.vmap(lambda x: density(x), x)
        return -log_densities.mean() - log_scale.sum()

    return jax.value_and_grad(loss)(params)
