"""Posterior predictive draws: the model run forward from its fitted latents."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers

from flowlib.models import guards, mistakes, sites
from flowlib.models.arguments import Arguments
from flowlib.models.errors import ModelError, explain
from flowlib.models.model import Model
from flowlib.models.program import Program, shape_of
from flowlib.models.sites import STEP, Message, Site
from flowlib.runtime import checks, compute

CHECKED_ROWS = 4  # draws on which indices are checked


def with_arguments(fitted: Model, args: Any, kwargs: Any) -> Model:
    """The model on new arguments. With keywords alone, the others stay as they were fitted."""
    given = Arguments.of(args, kwargs)
    if not given.args and not given.kwargs:
        return fitted
    if not given.args:
        before = fitted.given.named(fitted.function)
        given = Arguments(before.args, before.kwargs | given.kwargs)
    return Model(fitted.function, given, predicting=True)


def predict(
    rng: np.random.Generator, fitted: Model, model: Model, draws: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """For each row of the fitted sites' draws, every site of `model` that they do not fix."""
    kept = _kept(fitted, model)
    fixed = {site.name for site in kept if site.shape == model.layout[site.name].shape}
    roles = model.layout.having("latent", "discrete", "observed", "deterministic")
    wanted = [site for site in roles if site.role != "latent" or site.name not in fixed]
    values = {site.name: draws[site.name] for site in kept}
    count, width = len(next(iter(draws.values()))), sum(site.size for site in wanted)
    checks.output(count, width, "Predict for fewer rows at a time.")
    rows = checks.seeds(rng, count), values
    with model.precision():
        program = _trace(model, wanted, values)
        if program.code.primitives & mistakes.INDEXING:
            few = jax.tree.map(lambda array: array[:CHECKED_ROWS], rows)
            mistakes.check_indices(*compute.map_in_turn(_both_summaries, program, few))
        found = compute.map_in_turn(_simulated, program, rows, width=width)
    for name, path in found["paths"].items():
        # Steps past the end of a scan's data are a forecast, and each follows from the one before.
        is_forecast = (path != path[:1]).any(0)
        found["sites"][name] = np.where(is_forecast, path, found["sites"][name])
    for name in found["sites"].keys() & {name.removesuffix("_observed") for name in found["sites"]}:
        if {f"{name}_observed", f"{name}_unobserved"} <= {site.name for site in roles}:
            found["sites"][name] = found["sites"][f"{name}_observed"]  # the sites of `obs_mask`
    return {site.name: found["sites"][site.name] for site in wanted}


def _kept(fitted: Model, model: Model) -> list[Site]:
    """The fitted latents, discrete or not, whose draws carry over to this model."""
    same_rows = model is fitted or _extends(fitted, model)
    now = {site.name: site for site in model.layout.having("latent", "discrete")}
    row_plates = [set(site.plates) - {None} for site in fitted.layout.having("observed")]
    kept = []
    for site in fitted.layout.having("latent", "discrete"):
        plates = set(site.plates) - {None}
        is_label = site.role == "discrete" and (site.scan or (plates and plates in row_plates))
        belongs_to_rows = is_label or site.name.endswith("_unobserved")
        if site.name in now and (same_rows or not belongs_to_rows):
            _check_growth(site, now[site.name])
            kept.append(site)
    return kept


def _extends(fitted: Model, model: Model) -> bool:
    """Whether each array among the new arguments begins with the one that was fitted."""
    before, after = (own.given.named(own.function).values() for own in (fitted, model))
    for path in before.keys() & after.keys():
        if not np.ndim(before[path]) or after[path] is None:
            continue
        old, new = np.asarray(before[path]), np.asarray(after[path])
        start = new[tuple(map(slice, old.shape))] if new.ndim == old.ndim else None
        if start is None or not np.array_equal(old, start, equal_nan=old.dtype.kind == "f"):
            return False
    return True


def _check_growth(fitted: Site, now: Site) -> None:
    if now.shape == fitted.shape:
        return
    comparable = len(now.shape) == len(fitted.shape)
    if not comparable or np.less(now.shape, fitted.shape).any() or fitted.scan < 0:
        raise ValueError(
            f"With these arguments site {fitted.name!r} has shape {now.shape}, but its draws have "
            f"shape {fitted.shape}. Keep its plate's size, or add entries at the end."
        )


def _trace(model: Model, wanted: list[Site], values: Mapping[str, np.ndarray]) -> Program:
    def simulate(seed: Array, values: dict[str, Array]) -> dict[str, Any]:
        running, replicating = jax.random.split(checks.key(seed))

        def fitted_value(message: Message) -> Array | None:
            if not sites.is_unobserved(message) or message["name"] not in values:
                return None
            return _continued(message, model.layout[message["name"]], values[message["name"]])

        seeded = sites.prepared(model.run, running)
        messages = sites.trace(handlers.substitute(seeded, substitute_fn=fitted_value))
        found: dict[str, Any] = {"sites": {}, "paths": {}, "summaries": {}}
        for index, (name, message) in enumerate(messages.items()):
            if message["type"] == "deterministic":
                found["sites"] |= (own := sites.arrays(message))
                found["summaries"] |= {key: value.sum() for key, value in own.items()}
            elif message["type"] == "sample" and model.layout[name] in wanted:
                value = message["value"]
                if message["is_observed"]:
                    value = _replicate(jax.random.fold_in(replicating, index), message)
                    if model.layout[name].scan:
                        found["paths"][name] = jnp.broadcast_to(message["value"], value.shape)
                found["sites"][name] = value
                # A draw follows its location, and a discrete one's density follows the rest.
                found["summaries"][name] = jnp.array(
                    [value.sum(), message["fn"].log_prob(value).sum()]
                )
        return found

    examples = {name: shape_of(value.shape[1:], value.dtype) for name, value in values.items()}
    try:
        return Program(simulate, shape_of([2], jnp.uint32), examples)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(explain("The model", error, "while predicting")) from error


def _continued(message: Message, site: Site, fitted: Array) -> Array:
    """A latent's fitted entries, followed by any new ones, which are drawn given their parents."""
    step = message["infer"].get(STEP)
    if fitted.shape == site.shape:
        return fitted if step is None else fitted[step if site.scan > 0 else -1 - step]
    fn = message["fn"]
    joint = _joint_axes(fn)
    if joint and fitted.shape[-joint:] != site.shape[-joint:]:
        raise ModelError(
            f"Site {site.name!r} has grown from shape {fitted.shape} to {site.shape}, but its "
            "entries are drawn together. Write it with a plate or a scan, or fit the longer form."
        )
    fresh = _draw(message["kwargs"]["rng_key"], message, fn, message["kwargs"]["sample_shape"])
    known = fitted if step is None else fitted[jnp.minimum(step, len(fitted) - 1)]
    merged = fresh.at[tuple(map(slice, known.shape))].set(known.astype(fresh.dtype))
    return merged if step is None else jnp.where(step < len(fitted), merged, fresh)


def _joint_axes(fn: Any) -> int:
    """How many of a distribution's last axes hold entries that depend on each other."""
    shaping = dist.Independent | dist.ExpandedDistribution | dist.MaskedDistribution
    return next(layer for layer in sites.layers(fn) if not isinstance(layer, shaping)).event_dim


def _replicate(key: Array, message: Message) -> Array:
    """A fresh draw of an observed site, in the shape of its data if those still fit."""
    fn, shape = message["fn"], jnp.shape(message["value"])
    try:
        batch = jnp.broadcast_shapes(fn.batch_shape, shape[: len(shape) - fn.event_dim])
    except ValueError:
        batch = fn.batch_shape
    return _draw(key, message, fn.expand(batch), ())


def _draw(key: Array, message: Message, fn: Any, sample_shape: tuple[int, ...]) -> Array:
    try:
        return jnp.asarray(fn.sample(key, sample_shape))
    except (NotImplementedError, ImportError) as error:
        raise ModelError(
            f"Site {message['name']!r} cannot be predicted, since its distribution has no sampler. "
            "Give it a sample method."
        ) from error


def _simulated(program: Program, row: Any) -> dict[str, Any]:
    return guards.contained(lambda *row: program(("sites", "paths"), *row))(*row)


def _both_summaries(program: Program, row: Any) -> tuple[Any, Any]:
    plain = guards.contained(lambda *row: program("summaries", *row))
    return plain(*row), mistakes.with_stray_reads_changed(plain)(*row)
