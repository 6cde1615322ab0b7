"""Running a model forward, as a simulator: what posterior and prior predictions both do.

A *replicate* is a fresh draw of an observed site, as in a posterior predictive check.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import Distribution

from flowlib.models import sites
from flowlib.models.errors import ModelError
from flowlib.models.model import Model
from flowlib.models.program import Program, shape_of
from flowlib.models.sites import STEP, Message, Site
from flowlib.runtime import checks

REPLICATE = "_flowlib_replicate"  # ends the name of the site that holds a replicate


class Plan(NamedTuple):
    """What to do at each site of a forward run."""

    wanted: Collection[str]
    """The sites to return."""
    incomplete: Collection[str]
    """The fitted sites that also have entries to draw: new ones, or those given as NaN."""
    keeps_data: bool
    """Whether the sites after an observed one see its data. If not, they see its replicate."""
    compared: Collection[str] = ()
    """The fitted sites whose prior is to be compared with the one that they were fitted under."""


def trace(model: Model, plan: Plan, values: Mapping[str, np.ndarray]) -> Program:
    """One forward run, as a program of a seed and of one row of the fitted sites' `values`.

    Its results are each a dict by site:

    - "sites": the draws that the plan wants.
    - "summaries": a few numbers that change whenever a wanted site's distribution does.
    - "terms": the log density of each factor, observed site and compared site.
    - "data": the sum of squares of each observed site's data.
    """

    def simulate(seed: Array, values: dict[str, Array]) -> dict[str, dict[str, Array]]:
        latents_key, replicates_key = jax.random.split(checks.key(seed))
        keys = _ReplicateKeys(sites.prepared(model.run, latents_key), replicates_key)

        # NumPyro passes a substitution on into the body of a scan, so this sees the distribution of
        # each step. The stacked one that the trace holds afterwards cannot be drawn from.
        def visit(message: Message) -> Array | None:
            if sites.is_observation(message):
                _replicate(keys.fresh(), message, plan.keeps_data)
            elif sites.is_unobserved(message) and message["name"] in values:
                site = model.layout[message["name"]]
                return _fitted(message, site, values[site.name], site.name in plan.incomplete)
            return None

        messages = sites.trace(handlers.substitute(keys, substitute_fn=visit))
        return _results(messages, model, plan)

    one_row = {name: shape_of(rows.shape[1:], rows.dtype) for name, rows in values.items()}
    try:
        return Program(simulate, shape_of([2], jnp.uint32), one_row)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(checks.explain("The model", error, "while predicting")) from error


class _ReplicateKeys(handlers.Messenger):
    """A source of keys for replicates, which differ between the steps of any scan."""

    def __init__(self, run: sites.Run, key: Array) -> None:
        super().__init__(run)
        self.key = key
        self.is_in_control_flow = False

    def process_message(self, msg: Message) -> None:
        self.is_in_control_flow = msg["type"] == "control_flow"

    def postprocess_message(self, msg: Message) -> None:
        self.is_in_control_flow = False

    def fresh(self) -> Array:
        # The body of a scan or a cond is traced once, and NumPyro gives each step its own seed.
        # Outside one, `numpyro.prng_key` is kept for `param` sites, and is the same in every run.
        if self.is_in_control_flow:
            return checks.key(numpyro.prng_key())
        self.key, key = jax.random.split(self.key)
        return key


def _results(
    messages: Mapping[str, Message], model: Model, plan: Plan
) -> dict[str, dict[str, Array]]:
    """The results that `trace` describes, from the messages of a run."""
    observed = model.layout.names("observed")
    draws: dict[str, Array] = {}
    terms: dict[str, Array] = {}
    sums_of_squares: dict[str, Array] = {}
    deterministic: dict[str, Array] = {}
    for name, message in messages.items():
        if name.endswith(REPLICATE):
            if owner := sites.owner(name.removesuffix(REPLICATE), observed):
                replicate = message["value"]
                draws[owner] = replicate["draw"]
                terms[owner] = replicate["term"].sum()  # over the steps of any scan
                sums_of_squares[owner] = replicate["data"].sum()
        elif message["type"] == "deterministic":
            deterministic |= sites.arrays(message)
        elif sites.is_unobserved(message):
            draws[name] = message["value"]
            if name in plan.compared:
                terms[name] = sites.log_prob(message).sum()
        elif message["type"] == "sample" and not sites.is_observation(message):  # a factor
            terms[name] = sites.log_prob(message).sum()

    drawn = [name for name in draws if name in plan.wanted]
    summaries = {name: _summary(messages[name]["fn"], draws[name]) for name in drawn}
    # A deterministic site has values for padded rows too, and nothing says which rows those are.
    if not any(sites.is_masked(messages[name]["fn"]) for name in drawn):
        summaries |= {name: value.sum() for name, value in deterministic.items()}

    # `obs_mask` fills a site with the data where there are some. Its prediction is a replicate.
    if plan.keeps_data:
        deterministic |= {name: draws[f"{name}_observed"] for name in model.layout.imputed()}

    values = draws | deterministic
    wanted = {name: values[name] for name in plan.wanted}
    return {"sites": wanted, "summaries": summaries, "terms": terms, "data": sums_of_squares}


def _summary(fn: Distribution, draw: Array) -> Array:
    """Numbers that change whenever a distribution's parameters do, if its key stays the same.

    A continuous draw changes with them. A discrete one may not, but its density does.
    """
    if not sites.is_discrete(fn) and not sites.is_masked(fn):
        return draw.sum()
    log_prob = fn.log_prob(draw)
    is_unmasked = jnp.expand_dims(log_prob != 0, range(-fn.event_dim, 0))
    return jnp.array([jnp.where(is_unmasked, draw, 0).sum(), log_prob.sum()])


def _replicate(key: Array, message: Message, keeps_data: bool) -> None:
    """Record a fresh draw of an observed site, in the shape of its data if those still fit."""
    fn = message["fn"]
    data = jnp.asarray(message["value"])
    try:
        batch_shape = jnp.broadcast_shapes(fn.batch_shape, data.shape[: data.ndim - fn.event_dim])
        term = sites.log_prob(message).sum()
    except (ValueError, TypeError):  # the data are still the fitted ones, and the rest has grown
        batch_shape = fn.batch_shape
        term = jnp.zeros(())

    sum_of_squares = jnp.sum(jnp.nan_to_num(data.astype(float)) ** 2)
    if message["kwargs"]["rng_key"] is not None:
        # This site is in a scan, under `handlers.condition`. At steps past the end of the data
        # NumPyro forecasts with this key, so with it the replicate is the value that later steps
        # follow. Those steps are not data, so a constant stands in for every step's sum of squares.
        key = message["kwargs"]["rng_key"]
        sum_of_squares = jnp.ones(())

    draw = _draw(key, message, fn.expand(batch_shape), sample_shape=())
    replicate = {"draw": draw, "term": term, "data": sum_of_squares}
    numpyro.deterministic(message["name"] + REPLICATE, replicate)

    if not keeps_data:
        # A scan that carries the value needs it in the data's type, as when counts are floats.
        fits_type = jnp.issubdtype(data.dtype, jnp.floating) or fn.support.is_discrete
        message["value"] = draw.astype(data.dtype) if fits_type else draw


def _fitted(message: Message, site: Site, fitted: Array, is_incomplete: bool) -> Array:
    """A latent's fitted entries, with any others drawn given their parents."""
    step = message["infer"].get(STEP)
    known = fitted
    if step is not None:
        row = jnp.minimum(step, len(fitted) - 1)  # a forecast runs past the fitted steps
        known = fitted[row if site.scan > 0 else -1 - row]
    if not is_incomplete:
        return known

    kwargs = message["kwargs"]
    fresh = _draw(kwargs["rng_key"], message, message["fn"], kwargs["sample_shape"])
    known = _with_joint_entries(message, known.astype(fresh.dtype), fresh)

    # New entries come after the fitted ones along each axis. NaN marks one that was never fitted.
    leading = tuple(map(slice, known.shape))
    merged = fresh.at[leading].set(jnp.where(jnp.isnan(known), fresh[leading], known))
    if step is None:
        return merged
    return jnp.where(step < len(fitted), merged, fresh)


def _with_joint_entries(message: Message, known: Array, fresh: Array) -> Array:
    """The known entries, and any new ones that the site's distribution draws together with them.

    Such entries have to be drawn given the known ones, which is possible only for a random walk.
    """
    wrappers = dist.Independent | dist.ExpandedDistribution | dist.MaskedDistribution
    fn = next(layer for layer in sites.layers(message["fn"]) if not isinstance(layer, wrappers))
    if not fn.event_dim or known.shape[-fn.event_dim :] == fresh.shape[-fn.event_dim :]:
        return known
    if not isinstance(fn, dist.GaussianRandomWalk):
        raise ModelError(
            f"Site {message['name']!r} has grown from shape {known.shape} to {fresh.shape}, but "
            "its entries are drawn together. Write it with a plate or a scan, or fit the longer "
            "form."
        )

    # A walk's steps are independent, so a fresh walk's later steps continue the fitted one.
    *batch_shape, length = known.shape
    fresh_walk = fresh[tuple(map(slice, batch_shape))]
    later = known[..., -1:] + fresh_walk[..., length:] - fresh_walk[..., length - 1 : length]
    return jnp.concatenate([known, later], axis=-1)


def _draw(key: Array, message: Message, fn: Distribution, sample_shape: tuple[int, ...]) -> Array:
    try:
        return jnp.asarray(fn.sample(key, sample_shape))
    except (NotImplementedError, ImportError) as error:
        raise sites.no_sampler(message["name"]) from error
