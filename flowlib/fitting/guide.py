"""Any flow as a NumPyro guide."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers

from flowlib.flows import Affine, Chain, Flow, iaf
from flowlib.flows.base import check_flow
from flowlib.flows.parts import trainable_mask
from flowlib.models import density, sites
from flowlib.models.errors import ModelError
from flowlib.runtime import checks

WEIGHTS = "auto_flow"  # the name of the guide's one `param` site


class AutoFlow:
    """A guide whose flow covers the model's unconstrained latents, by default an IAF.

    The coordinates are those of `Target.from_numpyro(model, ...)`, so a flow fitted to that
    target is a ready starting point, and `get_flow(params)` suits `neutra`.

        guide = flowlib.AutoFlow(model)
        params = SVI(model, guide, Adam(3e-3), Trace_ELBO(8)).run(key, 3000, y).params
        draws = Predictive(guide, params=params, num_samples=1000)(key, y)
    """

    def __init__(self, model: Callable[..., Any], flow: Flow | None = None) -> None:
        if not callable(model):
            raise TypeError(f"model must be a NumPyro model function; got {type(model).__name__}.")
        self.model = model
        self._flow = None if flow is None else check_flow(flow).for_training()
        self._first: tuple[sites.Run, sites.Layout] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Array]:
        run = functools.partial(self.model, *args, **kwargs)
        first_run, layout = self._first or self._prepare(run)
        start, rest = eqx.partition(self._flow, trainable_mask(self._flow))
        leaves, structure = jax.tree.flatten(start)
        weights: Any = numpyro.param(WEIGHTS, [jnp.asarray(leaf) for leaf in leaves])
        flow = eqx.combine(jax.tree.unflatten(structure, weights), rest)
        x: Any = numpyro.sample(
            "_auto_latent", flow.to_distribution(), infer={"is_auxiliary": True}
        )
        messages, log_det = density.constrain(run if args or kwargs else first_run, layout, x)
        values: dict[str, Any] = {}
        for name, message in messages.items():
            value, event_dim = message["value"], message["fn"].event_dim
            # The first site carries the Jacobian of all the constraints.
            batch = jnp.shape(value)[: jnp.ndim(value) - event_dim]
            share = jnp.full(batch, 0.0 if values else -log_det / jnp.ones(batch).size)
            values[name] = numpyro.sample(name, dist.Delta(value, share, event_dim))
        return values

    def get_flow(self, params: dict[str, Any]) -> Flow:
        """The flow with the weights that SVI found."""
        flow = self._trained(params)
        start, rest = eqx.partition(flow, trainable_mask(flow))
        weights = jax.tree.unflatten(jax.tree.structure(start), params[WEIGHTS])
        return eqx.combine(weights, rest).after_training(checks.generator(jax.random.key(0)))

    def sample_posterior(
        self,
        key: Array,
        params: dict[str, Any],
        *args: Any,
        sample_shape: tuple[int, ...] = (),
        **kwargs: Any,
    ) -> dict[str, Array]:
        """Draws of the latent sites, each shaped (*sample_shape, *site shape).

        The other arguments are the model's. A guide that has already run needs none.
        """
        dim = self._trained(params).dim
        if self._first is None:
            try:
                inspect.signature(self.model).bind(*args, **kwargs)
            except TypeError as error:
                raise ValueError(
                    f"This guide has not yet run, so it needs the model's arguments ({error}). "
                    "Call sample_posterior(key, params, *model_args)."
                ) from None
            self._prepare(functools.partial(self.model, *args, **kwargs))
        checks.instance("sample_shape", sample_shape, Sequence, "Write sample_shape=(1000,).")
        sizes = [checks.count("sample_shape", size) for size in sample_shape]
        checks.draws("sample_shape", math.prod(sizes), dim)

        def one(key: Array) -> dict[str, Array]:
            with sites.model_lock:
                return handlers.substitute(handlers.seed(self, key), params)(*args, **kwargs)

        for _ in sample_shape:
            one = jax.vmap(one)
        return one(jax.random.split(checks.key(key), tuple(sample_shape)))

    def _trained(self, params: Any) -> Flow:
        if not isinstance(params, Mapping) or WEIGHTS not in params:
            raise ValueError("params does not hold this guide's weights. Pass SVI's .params.")
        shapes = [jnp.shape(leaf) for leaf in params[WEIGHTS]]
        flow = _default(shapes[-1][-1]) if self._flow is None else self._flow
        if shapes != [
            leaf.shape for leaf in jax.tree.leaves(eqx.filter(flow, trainable_mask(flow)))
        ]:
            raise ValueError(
                "params holds the weights of another flow. Give AutoFlow the flow that was trained."
            )
        return flow

    def _prepare(self, run: sites.Run) -> tuple[sites.Run, sites.Layout]:
        layout = sites.read_layout(run, subsampling=True)
        if discrete := layout.having("discrete"):
            raise ModelError(
                f"Site {discrete[0].name!r} is discrete, and AutoFlow covers continuous sites. "
                "Sum it out, as dist.MixtureSameFamily does, or use flowlib.infer."
            )
        if self._flow is None:
            self._flow = _default(layout.dim)
        check_flow(self._flow, layout.dim, of="the model")
        self._first = run, layout
        return self._first


def _default(dim: int) -> Flow:
    with jax.ensure_compile_time_eval():
        return Chain([iaf(jax.random.key(0), dim), Affine([0.0] * dim, 1.0)])
