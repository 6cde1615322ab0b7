"""Variational inference: fit a flow to a density by reverse KL."""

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

LBFGS = {"maxiter": 500, "maxfun": 1000, "maxls": 50, "ftol": 1e-14, "gtol": 1e-9}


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
) -> loop.Fit:
    """Fit a flow to a target by maximising the ELBO, by default an IAF.

    The loss is KL(flow ‖ target) − log Z. It punishes mass where the target has none, but not
    the reverse, so the fit can drop modes. `anneal` lists easier targets to pass through first;
    they and the target share `num_steps` equally. A flow that you pass starts where it is, so
    end it in an `Affine` layer if the target is far from a standard normal.
    `callback(step, flow)` is called with the flow so far, every 100 steps.

        easier = [targets.checkerboard(s) for s in (2.0, 5.0, 10.0)]
        flow = flowlib.fit_variational(key, targets.checkerboard(20.0), anneal=easier).flow
    """
    rng = checks.generator(key)
    dim = check_target(target).dim
    checks.instance("anneal", anneal, Sequence, "List targets, from the easiest on.")
    if any(check_target(stage).dim != dim for stage in anneal):
        raise ValueError(f"Every target in anneal must have the target's dimension, {dim}.")
    if flow is None:
        flow = Chain([iaf(checks.new_key(rng), dim), _units(rng, [*anneal, target][0])])
    flow = check_flow(flow, dim).for_training()
    try:
        fit = loop.train(
            checks.new_key(rng),
            _ReverseKL(loop.batch("num_particles", num_particles, flow)),
            flow,
            [stage.density for stage in [*anneal, target]],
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


def _units(rng: np.random.Generator, target: Target) -> Affine:
    """Where the default flow starts: at the origin, unless the target is in other units.

    A diagonal Gaussian is fitted by L-BFGS on fixed noise. It is not used when it is near the
    standard normal, because it would already have settled on one mode.
    """
    from scipy.optimize import minimize  # slow to import

    noise = rng.standard_normal((16, target.dim))

    def loss(params: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = jax.device_get(_gaussian_loss(target.density, params, noise))
        usable = np.isfinite(value) and np.isfinite(gradient).all()
        return (value, gradient) if usable else (1e300, np.zeros_like(params))

    with jax.enable_x64(True):
        found = minimize(loss, np.zeros(2 * target.dim), jac=True, method="L-BFGS-B", options=LBFGS)
    shift, log_scale = np.split(found.x, 2)
    if np.abs(log_scale).max() > 30 or (np.abs(shift).max() < 8 and np.abs(log_scale).max() < 3):
        return Affine(np.zeros(target.dim), 1.0)
    return Affine(shift, np.exp(log_scale))


def _mean_field(density: Density, params: Array, noise: Array) -> tuple[Array, Array]:
    def loss(params: Array) -> Array:
        shift, log_scale = jnp.split(params, 2)
        x = shift + jnp.exp(log_scale) * jnp.concatenate([noise, -noise])
        return -batching.vmap(lambda x: density(x), x).mean() - log_scale.sum()

    return jax.value_and_grad(loss)(params)


_gaussian_loss = compiled(_mean_field)


@dataclasses.dataclass(frozen=True)
class _ReverseKL:
    num_particles: int

    def __call__(self, flow: Flow, density: Density, key: Array) -> Array:
        z = devices.shard(jax.random.normal(key, (self.num_particles, flow.dim)))
        log_pullback = batching.vmap(lambda z: pulled_back(z, density, flow), z)
        return jnp.mean(normal_log_prob(z) - log_pullback)
