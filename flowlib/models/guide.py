"""Any flow as a NumPyro guide, which is NumPyro's word for a variational family."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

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

Params = Mapping[str, Any]
"""What SVI has trained: a pytree for each `param` site of the model and of the guide."""


class _FirstRun(NamedTuple):
    """What a guide learns when it is first called."""

    run: sites.Run
    """The model with the arguments of that call, for later calls that give none."""
    layout: sites.Layout
    """The model's sites."""


class AutoFlow(AutoContinuous):
    """A guide for NumPyro's SVI, in which a flow covers the model's unconstrained latents.

    The coordinates are those of `Target.from_numpyro(model, ...)`, so a flow fitted to that
    target is a ready starting point, and `get_flow(params)` suits `neutra`. NumPyro's
    `NeuTraReparam` takes it too, on the models for which that class gives the right density.

        guide = flowlib.AutoFlow(model)
        params = SVI(model, guide, Adam(3e-3), Trace_ELBO(8)).run(key, 3000, y).params
        draws = Predictive(guide, params=params, num_samples=1000)(key, y)

    Args:
        model: A NumPyro model with no discrete latents.
        flow: The flow that training starts from, with one dimension for each unconstrained
            coordinate. By default, an inverse autoregressive flow and then an affine layer.
    """

    def __init__(self, model: Callable[..., object], flow: Flow | None = None) -> None:
        if not callable(model):
            raise TypeError(f"model must be a NumPyro model function; got {type(model).__name__}.")
        super().__init__(model)
        self._flow = None if flow is None else check_flow(flow).for_training()
        self._first_run: _FirstRun | None = None

    def __call__(self, *args: object, **kwargs: object) -> dict[str, Array]:
        """Draw each latent site, as SVI and `Predictive` ask a guide to.

        Args:
            *args: The model's positional arguments. With none at all, those of the first call.
            **kwargs: Its keyword arguments.
        """
        run: sites.Run = functools.partial(self.model, *args, **kwargs)
        first_run = self._first_run or self._prepare(run)
        if not args and not kwargs:
            run = first_run.run

        # The flow's density is counted at this site. Each of the model's sites is then a point mass
        # at its constrained value, and the first of them carries the Jacobian of all constraints.
        x = numpyro.sample("_auto_latent", self._get_posterior(), infer={"is_auxiliary": True})
        messages, log_det = density.constrain(run, first_run.layout, x)

        values = {}
        for index, (name, message) in enumerate(messages.items()):
            value = message["value"]
            event_dim = message["fn"].event_dim
            batch_shape = jnp.shape(value)[: jnp.ndim(value) - event_dim]
            per_entry = -log_det / math.prod(batch_shape) if index == 0 else 0.0
            point_mass = dist.Delta(value, jnp.full(batch_shape, per_entry), event_dim)
            values[name] = numpyro.sample(name, point_mass)
        return values

    def get_flow(self, params: Params) -> Flow:
        """The flow with the weights that SVI found.

        Args:
            params: The `.params` of SVI's result.
        """
        flow = _with_weights(self._flow_for(params), params[WEIGHTS])
        return flow.after_training(checks.generator(jax.random.key(0)))

    def sample_posterior(
        self,
        key: Array,
        params: Params,
        *args: object,
        sample_shape: tuple[int, ...] = (),
        **kwargs: object,
    ) -> dict[str, Array]:
        """Draws of the latent sites, each shaped (*sample_shape, *site shape).

        Args:
            key: A JAX key.
            params: The `.params` of SVI's result.
            *args: The model's positional arguments. A guide that has already run needs none.
            sample_shape: The leading shape of the draws, such as (1000,).
            **kwargs: The model's keyword arguments.
        """
        dim = self._flow_for(params).dim
        if self._first_run is None:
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

        def draw(key: Array) -> dict[str, Array]:
            with sites.model_lock:
                return handlers.substitute(handlers.seed(self, key), params)(*args, **kwargs)

        for _ in sample_shape:
            draw = jax.vmap(draw)
        return draw(jax.random.split(checks.key(key), tuple(sample_shape)))

    def median(self, params: Params, *args: object, **kwargs: object) -> dict[str, Array]:
        """The median of each entry of each latent site, estimated as in `quantiles`.

        Args:
            params: The `.params` of SVI's result.
            *args: The model's positional arguments. A guide that has already run needs none.
            **kwargs: The model's keyword arguments.
        """
        return self.quantiles(params, 0.5, *args, **kwargs)

    def quantiles(
        self, params: Params, quantiles: ArrayLike, *args: object, **kwargs: object
    ) -> dict[str, Array]:
        """Quantiles of each entry of each latent site, shaped (len(quantiles), *site shape).

        A flow has no closed form for them, so they are those of 10,000 draws, from a fixed key.

        Args:
            params: The `.params` of SVI's result.
            quantiles: Probabilities, such as [0.05, 0.95].
            *args: The model's positional arguments. A guide that has already run needs none.
            **kwargs: The model's keyword arguments.
        """
        levels = np.asarray(checks.finite("quantiles", quantiles))
        if ((levels < 0) | (levels > 1)).any():
            raise ValueError("quantiles must lie between 0 and 1, such as [0.05, 0.95].")

        key = jax.random.key(0)
        draws = self.sample_posterior(key, params, *args, sample_shape=(QUANTILE_DRAWS,), **kwargs)
        return {
            name: jnp.asarray(np.quantile(rows, levels, axis=0)) for name, rows in draws.items()
        }

    def get_base_dist(self) -> dist.Distribution:
        """The standard normal that the flow starts from."""
        dim = self._require_first_run().layout.dim
        return dist.Normal(jnp.zeros(dim), 1).to_event(1)

    def get_transform(self, params: Params) -> Transform:
        """The trained flow as a `Transform`, from that base to the unconstrained latents.

        Args:
            params: The `.params` of SVI's result.
        """
        return self.get_flow(params).to_transform()

    # NumPyro's `NeuTraReparam` calls the next two methods, and reads `prototype_trace`.

    def _unpack_latent(self, x: Array) -> dict[str, Array]:
        layout = self._require_first_run().layout
        if reason := _why_reparam_is_wrong(layout):
            raise ModelError(
                f"NumPyro's NeuTraReparam would sample the wrong density, because {reason}. Use "
                "flowlib.neutra(key, flowlib.Target.from_numpyro(model, args), "
                "guide.get_flow(params)), which is the same method."
            )
        return layout.split(x)

    def _unpack_and_constrain(self, x: Array, params: Params) -> dict[str, Array]:
        run, layout = self._require_first_run()
        names = layout.names("latent", "deterministic")

        def sites_at(point: Array) -> dict[str, Array]:
            messages = sites.trace(density.at_coordinates(run, layout.split(point), reparams={}))
            return {name: messages[name]["value"] for name in names if name in messages}

        values = jax.lax.map(sites_at, jnp.reshape(x, (-1, layout.dim)))
        return jax.tree.map(lambda rows: rows.reshape(x.shape[:-1] + rows.shape[1:]), values)

    def _get_posterior(self) -> dist.Distribution:
        """The flow, with its weights as a `param` site."""
        assert self._flow is not None  # `_prepare` has seen to it
        initial = [jnp.asarray(array) for array in _weights(self._flow)]
        return _with_weights(self._flow, numpyro.param(WEIGHTS, initial)).to_distribution()

    def _require_first_run(self) -> _FirstRun:
        if self._first_run is None:
            raise ValueError(
                "This guide has not yet run, so it does not know the model's sites. Train it with "
                "SVI, or call guide.sample_posterior(key, params, *model_args) first."
            )
        return self._first_run

    def _flow_for(self, params: object) -> Flow:
        """The untrained flow whose weights `params` holds."""
        if not isinstance(params, Mapping) or WEIGHTS not in params:
            raise ValueError("params does not hold this guide's weights. Pass SVI's .params.")
        shapes = [jnp.shape(array) for array in params[WEIGHTS]]

        flow = self._flow
        if flow is None:  # the default flow ends in an affine layer, which shows the dimension
            flow = _default_flow(dim=shapes[-1][-1])
        if shapes != [array.shape for array in _weights(flow)]:
            raise ValueError(
                "params holds the weights of another flow. Give AutoFlow the flow that was trained."
            )
        return flow

    def _prepare(self, run: sites.Run) -> _FirstRun:
        """Read the model's sites, and make the default flow if none was given."""
        layout = sites.read_layout(run, subsampling=True)
        if discrete := layout.names("discrete"):
            raise ModelError(
                f"Site {discrete[0]!r} is discrete, and AutoFlow covers continuous sites. "
                "Sum it out, as dist.MixtureSameFamily does, or use flowlib.infer."
            )
        if self._flow is None:
            self._flow = _default_flow(layout.dim)
        check_flow(self._flow, layout.dim, of="the model")

        # NumPyro expects these two attributes of any `AutoContinuous` that has run.
        self.latent_dim = layout.dim
        self.prototype_trace = {
            name: {"type": "sample", "is_observed": False, "name": name}
            for name in layout.names("latent")
        }
        self._first_run = _FirstRun(run, layout)
        return self._first_run


def _weights(flow: Flow) -> list[Array]:
    """The arrays of a flow that training changes."""
    return jax.tree.leaves(eqx.filter(flow, trainable_mask(flow)))


def _with_weights(flow: Flow, weights: Sequence[Array]) -> Flow:
    """A flow with other arrays in the place of its `_weights`."""
    trainable, frozen = eqx.partition(flow, trainable_mask(flow))
    return eqx.combine(jax.tree.unflatten(jax.tree.structure(trainable), weights), frozen)


def _default_flow(dim: int) -> Flow:
    with jax.ensure_compile_time_eval():  # the guide keeps it, so it must hold no traced values
        return Chain([iaf(jax.random.key(0), dim), Affine([0.0] * dim, 1.0)])


def _why_reparam_is_wrong(layout: sites.Layout) -> str | None:
    """What about a model, if anything, NumPyro's `NeuTraReparam` mishandles.

    It adds the flow's log-determinant to the first latent site's term, and adds each term as a
    factor where that site stood. So a batch repeats the log-determinant, and a handler around the
    site scales or masks a Jacobian along with the prior.
    """
    latents = layout.having("latent")
    first = latents[0]
    batch_size = math.prod(first.shape[: len(first.shape) - first.event_dim])
    if batch_size > 1:
        return (
            f"it counts the flow's log-determinant once for each of the {batch_size} entries of "
            f"the first latent site, {first.name!r}"
        )
    if params := layout.names("param"):
        return f"it ignores the trained value of the param site {params[0]!r}"
    for site in latents:
        if site.scan:
            return f"it does not reach site {site.name!r}, which is inside a scan"
        if site.reweighted or site.prior == "masked":
            return f"the scale or mask on site {site.name!r} would apply to its Jacobian too"
    return None
