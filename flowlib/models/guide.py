"""Any flow as a NumPyro guide."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpy.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions.transforms import Transform
from numpyro.infer.autoguide import AutoContinuous

from flowlib.flows import Affine, Chain, Flow, iaf
from flowlib.flows.base import check_flow
from flowlib.flows.parts import trainable_mask
from flowlib.models import density, sites
from flowlib.models.errors import ModelError
from flowlib.runtime import checks

WEIGHTS = "auto_flow"  # the name of the guide's one `param` site
QUANTILE_DRAWS = 10_000


class AutoFlow(AutoContinuous):
    """A guide whose flow covers the model's unconstrained latents, by default an IAF.

    The coordinates are those of `Target.from_numpyro(model, ...)`, so a flow fitted to that
    target is a ready starting point, and `get_flow(params)` suits `neutra`. NumPyro's
    `NeuTraReparam` takes it too, on the models for which that class gives the right density.

        guide = flowlib.AutoFlow(model)
        params = SVI(model, guide, Adam(3e-3), Trace_ELBO(8)).run(key, 3000, y).params
        draws = Predictive(guide, params=params, num_samples=1000)(key, y)
    """

    def __init__(self, model: Callable[..., Any], flow: Flow | None = None) -> None:
        if not callable(model):
            raise TypeError(f"model must be a NumPyro model function; got {type(model).__name__}.")
        super().__init__(model)
        self._flow = None if flow is None else check_flow(flow).for_training()
        self._first: tuple[sites.Run, sites.Layout] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Array]:
        run = functools.partial(self.model, *args, **kwargs)
        first_run, layout = self._first or self._prepare(run)
        x: Any = numpyro.sample("_auto_latent", self._get_posterior(), infer={"is_auxiliary": True})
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
                    "Pass them after the others, as in sample_posterior(key, params, *model_args)."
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

    def median(self, params: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Array]:
        """The median of each entry of each latent site. See `quantiles`."""
        return self.quantiles(params, 0.5, *args, **kwargs)

    def quantiles(
        self, params: dict[str, Any], quantiles: ArrayLike, *args: Any, **kwargs: Any
    ) -> dict[str, Array]:
        """Quantiles of each entry of each latent site, shaped (len(quantiles), *site shape).

        A flow has no closed form for them, so they are those of 10,000 draws, from a fixed key. The
        other arguments are as for `sample_posterior`.
        """
        levels = np.asarray(checks.finite("quantiles", quantiles))
        if ((levels < 0) | (levels > 1)).any():
            raise ValueError("quantiles must lie between 0 and 1, such as [0.05, 0.95].")
        key, shape = jax.random.key(0), (QUANTILE_DRAWS,)
        draws = self.sample_posterior(key, params, *args, sample_shape=shape, **kwargs)
        return {name: jnp.asarray(np.quantile(own, levels, axis=0)) for name, own in draws.items()}

    def get_base_dist(self) -> dist.Distribution:
        """The standard normal that the flow starts from."""
        return dist.Normal(jnp.zeros(self._require_run()[1].dim), 1).to_event(1)

    def get_transform(self, params: dict[str, Any]) -> Transform:
        """The trained flow as a `Transform`, from that base to the unconstrained latents."""
        return self.get_flow(params).to_transform()

    # NumPyro's `NeuTraReparam` calls the next two methods, and reads `prototype_trace`.
    def _unpack_latent(self, x: Array) -> dict[str, Array]:
        layout = self._require_run()[1]
        if (reason := _why_reparam_is_wrong(layout)) is not None:
            raise ModelError(
                f"NumPyro's NeuTraReparam would sample the wrong density, because {reason}. Use "
                "flowlib.neutra(key, flowlib.Target.from_numpyro(model, args), "
                "guide.get_flow(params)), which is the same method."
            )
        return layout.split(x)

    def _unpack_and_constrain(self, x: Array, params: dict[str, Any]) -> dict[str, Array]:
        run, layout = self._require_run()

        def one(x: Array) -> dict[str, Array]:
            messages = sites.trace(density.placed(run, layout.split(x), {}))
            shown = layout.having("latent", "deterministic")
            return {own.name: messages[own.name]["value"] for own in shown if own.name in messages}

        found = jax.lax.map(one, jnp.reshape(x, (-1, layout.dim)))
        return jax.tree.map(lambda rows: rows.reshape(x.shape[:-1] + rows.shape[1:]), found)

    def _get_posterior(self) -> dist.Distribution:
        """The flow, with its weights as a `param` site."""
        start, rest = eqx.partition(self._flow, trainable_mask(self._flow))
        leaves, structure = jax.tree.flatten(start)
        weights: Any = numpyro.param(WEIGHTS, [jnp.asarray(leaf) for leaf in leaves])
        return eqx.combine(jax.tree.unflatten(structure, weights), rest).to_distribution()

    def _require_run(self) -> tuple[sites.Run, sites.Layout]:
        if self._first is None:
            raise ValueError(
                "This guide has not yet run, so it does not know the model's sites. Train it with "
                "SVI, or call guide.sample_posterior(key, params, *model_args) first."
            )
        return self._first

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
        self._first, self.latent_dim = (run, layout), layout.dim
        latent = {"type": "sample", "is_observed": False}
        self.prototype_trace = {
            own.name: latent | {"name": own.name} for own in layout.having("latent")
        }
        return self._first


def _why_reparam_is_wrong(layout: sites.Layout) -> str | None:
    """What about a model, if anything, NumPyro's `NeuTraReparam` mishandles.

    It adds the flow's log-determinant to the first latent site's term, and adds each term as a
    factor where that site stood. So a batch repeats the log-determinant, and a handler around the
    site scales or masks a Jacobian along with the prior.
    """
    latents = layout.having("latent")
    first = latents[0]
    if (count := math.prod(first.shape[: len(first.shape) - first.event_dim])) > 1:
        return (
            f"it counts the flow's log-determinant once for each of the {count} entries of the "
            f"first latent site, {first.name!r}"
        )
    if params := layout.having("param"):
        return f"it ignores the trained value of the param site {params[0].name!r}"
    for site in latents:
        if site.scan:
            return f"it does not reach site {site.name!r}, which is inside a scan"
        if site.reweighted or site.prior == "masked":
            return f"the scale or mask on site {site.name!r} would apply to its Jacobian too"
    return None


def _default(dim: int) -> Flow:
    with jax.ensure_compile_time_eval():
        return Chain([iaf(jax.random.key(0), dim), Affine([0.0] * dim, 1.0)])
