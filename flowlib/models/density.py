"""Running a model at an unconstrained point, under any reparameterisation of its sites.

These functions run NumPyro, so they are called only to be traced into a `Program`. That is why
they return dicts: a program computes only the entries that it is asked for.
"""

from collections.abc import Mapping
from typing import Generic, TypedDict

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers

from flowlib.models import discrete, sites
from flowlib.models.model import Model
from flowlib.models.reparams import Conditional, Reparam
from flowlib.models.sites import STEP, ArrayT, Layout, Message, Site

Reparams = Mapping[str, Reparam]
"""The reparameterisation of each site. One that is left out is in NumPyro's usual coordinates."""

JACOBIAN = "_flowlib_log_det"  # ends the name of the factor that holds a site's log-Jacobian


class Evaluation(TypedDict, Generic[ArrayT], total=False):
    """What can be computed at a point. Each dict is by site."""

    total: ArrayT
    """The log density, with any discrete latents summed out."""
    prior: ArrayT
    """The part of that from priors that can be drawn from, with their log-Jacobians."""
    log_det: ArrayT
    """The part that is due to the coordinates alone. The rest is the model's log joint density."""
    latents: dict[str, ArrayT]
    """The constrained values of the continuous latents."""
    deterministic: dict[str, ArrayT]
    """The values of the deterministic sites that depend on no discrete latent."""
    pointwise: dict[str, ArrayT]
    """Each observation's log-likelihood."""
    rounded: dict[str, ArrayT]
    """Whether a latent lies so near a bound that its value no longer tells points apart."""


def evaluate(model: Model, x: Array, reparams: Reparams) -> dict[str, object]:
    """Every entry of an `Evaluation`, at one point."""
    layout = model.layout
    coordinates = layout.split(x)
    total, messages = discrete.summed_out(at_coordinates(model.run, coordinates, reparams), layout)

    log_weights = {
        name: reparams.get(name, Reparam()).log_weight(u) for name, u in coordinates.items()
    }
    log_dets = {
        name: log_jacobian + log_weights[name]
        for name, log_jacobian in _log_jacobians(messages, layout).items()
    }

    not_in_prior = undrawable(model)
    prior = sum(
        sites.log_prob(messages[name]).sum() + log_dets[name]
        for name in coordinates
        if name not in not_in_prior
    )

    latents = {
        site.name: jnp.reshape(messages[site.name]["value"], site.shape)
        for site in layout.having("latent")
    }
    evaluation: Evaluation[Array] = {
        "total": jnp.asarray(total + sum(log_weights.values()), x.dtype),
        "prior": jnp.asarray(prior, x.dtype),
        "log_det": jnp.asarray(sum(log_dets.values()), x.dtype),
        "latents": latents,
        "deterministic": _deterministic(model, messages, latents),
        "pointwise": discrete.pointwise(messages, layout),
        "rounded": {name: _is_rounded(messages[name]) for name in coordinates},
    }
    return dict(evaluation)


def at_coordinates(
    run: sites.Run,
    coordinates: Mapping[str, Array],
    reparams: Reparams,
    perturbations: Mapping[str, Array] | None = None,
) -> sites.Run:
    """The model with its latents at these coordinates, and a factor for each log-Jacobian.

    Each site is constrained as the run reaches it, since its support and its reparameterisation can
    depend on the sites before it. NumPyro passes this substitution on into `scan` and `cond`.

    Args:
        run: The model.
        coordinates: By site. A latent that is left out is drawn from its prior.
        reparams: The reparameterisations that the coordinates are in.
        perturbations: By site, as `perturbed` describes.
    """
    perturbations = perturbations or {}

    def place(message: Message) -> Array | None:
        if not sites.is_unobserved(message) or message["name"] not in coordinates:
            return None
        name = message["name"]
        fn = message["fn"]

        inputs = coordinates[name], reparams.get(name, Reparam()), perturbations.get(name)
        if STEP in message["infer"]:
            step = message["infer"][STEP]
            inputs = jax.tree.map(lambda array: array[step], inputs)
        u, reparam, perturbation = inputs
        if type(reparam) is Reparam and sites.entry_support(fn) == "real":
            return u

        value, log_det = reparam.forward(fn, u)
        if perturbation is not None:
            assert isinstance(reparam, Conditional)
            theta, _ = reparam.unconstrained(fn, u)
            perturbed, _ = Reparam().forward(fn, theta + perturbation)
            # NumPyro will add the prior at the perturbed value. Exchange that for the original.
            log_det = log_det + fn.log_prob(value) - fn.log_prob(perturbed)
            value = perturbed
        elif not perturbations:
            log_prior = reparam.log_prior(fn, u)
            if log_prior is not None:  # a Delta makes NumPyro use it in the place of fn.log_prob
                message["fn"] = dist.Delta(value, log_prior, fn.event_dim)

        numpyro.factor(name + JACOBIAN, log_det)
        return value

    return handlers.substitute(run, substitute_fn=place)


def constrain(run: sites.Run, layout: Layout, x: Array) -> tuple[dict[str, Message], Array]:
    """The latents' messages at a point in NumPyro's usual coordinates, and the log-Jacobian."""
    coordinates = layout.split(x)
    messages = sites.trace(at_coordinates(run, coordinates, reparams={}))

    log_dets = []
    for name, u in coordinates.items():
        if layout[name].scan < 0:  # coordinates follow the steps, and messages follow the rows
            u = u[::-1]
        _, log_det = Reparam().forward(messages[name]["fn"], u)
        log_dets.append(log_det.sum())
    return {name: messages[name] for name in coordinates}, sum(log_dets, jnp.zeros(()))


def perturbed(model: Model, perturbation: Array, x: Array, reparams: Reparams) -> dict[str, Array]:
    """The log density with each partially non-centred site perturbed, for fitting `Conditional`.

    A perturbation is added to a site's unconstrained value as its children see it, while the site's
    prior term stays as it was. So the derivatives in the perturbation are those of the rest of the
    model alone, which is what `Conditional` approximates.

    Args:
        model: The model.
        perturbation: Shaped like a point. It is ignored at the other sites.
        x: The point.
        reparams: The reparameterisations that x is in.

    Returns:
        The log density "total", and the perturbed point "free" in NumPyro's usual coordinates.
    """
    layout = model.layout
    perturbations = {
        name: part
        for name, part in layout.split(perturbation).items()
        if isinstance(reparams.get(name), Conditional)
    }
    run = at_coordinates(model.run, layout.split(x), reparams, perturbations)
    total, messages = discrete.summed_out(run, layout)
    return {"total": total, "free": _point(messages, layout, reparams={}, known={})}


def unconstrain(model: Model, values: Mapping[str, Array], reparams: Reparams) -> dict[str, Array]:
    """The point "x" at which the latents have these values."""
    messages = sites.trace(model.substituted(values))
    return {"x": _point(messages, model.layout, reparams, known={})}


def draw_prior(model: Model, key: Array, filler: Array, reparams: Reparams) -> dict[str, Array]:
    """A draw "x" of the prior. An `undrawable` site takes its coordinates from `filler`."""
    coordinates = model.layout.split(filler)
    known = {name: coordinates[name] for name in undrawable(model)}
    messages = sites.trace(at_coordinates(model.run, known, reparams), key)
    return {"x": _point(messages, model.layout, reparams, known)}


def undrawable(model: Model) -> list[str]:
    """The latents that have no part in an `Evaluation`'s "prior".

    Their priors cannot be drawn from, or depend on a discrete latent. Once that is summed out, such
    a prior is no longer a separate term of the density.
    """
    has_discrete_parent: set[str] = set()
    if model.layout.having("discrete"):
        has_discrete_parent = model.depending_on("terms", "discrete")
    return [
        site.name
        for site in model.layout.having("latent")
        if site.prior != "drawable" or site.name in has_discrete_parent
    ]


def _log_jacobians(messages: Mapping[str, Message], layout: Layout) -> dict[str, Array | float]:
    """The log-Jacobian of each latent, from a run of a `at_coordinates` model."""
    log_jacobians: dict[str, Array | float] = dict.fromkeys(layout.names("latent"), 0.0)
    for name, message in messages.items():
        if not name.endswith(JACOBIAN):
            continue
        if owner := sites.owner(name.removesuffix(JACOBIAN), log_jacobians):
            log_jacobians[owner] += sites.log_prob(message).sum()
    return log_jacobians


def _point(
    messages: Mapping[str, Message], layout: Layout, reparams: Reparams, known: Mapping[str, Array]
) -> Array:
    """The point at which a run's latents lie, given that some sites' coordinates are `known`."""

    def coordinates(site: Site) -> Array:
        if site.name in known:
            return known[site.name]
        message = messages[site.name]
        reparam = reparams.get(site.name, Reparam())
        if site.scan >= 0:
            return reparam.inverse(message["fn"], message["value"])

        # Coordinates and reparameterisations follow the steps, and messages follow the rows.
        in_row_order = jax.tree.map(lambda array: array[::-1], reparam)
        return in_row_order.inverse(message["fn"], message["value"])[::-1]

    return jnp.concatenate([coordinates(site).ravel() for site in layout.having("latent")])


def _deterministic(
    model: Model, messages: Mapping[str, Message], latents: dict[str, Array]
) -> dict[str, Array]:
    """The deterministic sites that the continuous latents alone decide."""
    if not model.layout.having("discrete"):
        return sites.deterministic_values(messages)

    # Enumeration adds axes and keeps no deterministic site, so the model is run again without it.
    messages = sites.trace(model.substituted(latents))
    undecided = model.depending_on("deterministic", "discrete")
    values = sites.deterministic_values(messages)
    return {name: value for name, value in values.items() if name not in undecided}


def _is_rounded(message: Message) -> Array:
    """Whether rounding loses a step of half a unit in some coordinate of a bounded site."""
    if sites.entry_support(message["fn"]) == "real":
        return jnp.array(False)
    transform = sites.bijection(message)
    u = transform.inv(message["value"])
    errors = [transform.inv(transform(u + step)) - u - step for step in (-0.5, 0.5)]
    return ~jnp.all(jnp.abs(jnp.stack(errors)) < 0.25)
