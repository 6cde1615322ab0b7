"""Running a model at an unconstrained point, in the coordinates that its charts give."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import constraints

from flowlib.models import discrete, sites
from flowlib.models.charts import Chart, Conditional
from flowlib.models.model import Model
from flowlib.models.sites import STEP, Layout, Message

Charts = Mapping[str, Chart]  # a site that has none is in NumPyro's own coordinates
JACOBIAN = "_flowlib_log_det"  # ends the name of the factor that holds a site's log-Jacobian


def evaluate(model: Model, x: Array, charts: Charts) -> dict[str, Any]:
    """Everything about a point.

    "total" is its log density, "prior" the part of that from priors that can be drawn from, and
    "log_det" the part that is due to the coordinates alone. "latents" and "deterministic" are
    the sites' values, "pointwise" is each observation's log-likelihood, and "rounded" says which
    latents lie so near a bound that their values no longer tell the points apart.
    """
    layout, free = model.layout, model.layout.split(x)
    total, messages = discrete.summed_out(placed(model.run, free, charts), layout)
    weights = {name: charts.get(name, Chart()).log_weight(u) for name, u in free.items()}
    log_dets = {name: own + weights[name] for name, own in log_jacobians(messages, layout).items()}
    drawable = [name for name in free if name not in undrawable(model)]
    prior = sum(sites.log_prob(messages[name]).sum() + log_dets[name] for name in drawable)
    latents = {
        site.name: jnp.reshape(messages[site.name]["value"], site.shape)
        for site in layout.having("latent")
    }
    return {
        "total": jnp.asarray(total + sum(weights.values()), x.dtype),
        "prior": jnp.asarray(prior, x.dtype),
        "log_det": jnp.asarray(sum(log_dets.values()), x.dtype),
        "latents": latents,
        "deterministic": _deterministic(model, messages, latents),
        "pointwise": discrete.pointwise(messages, layout),
        "rounded": {name: _is_rounded(messages[name]) for name in free},
    }


def placed(
    run: sites.Run, free: Mapping[str, Array], charts: Charts, nudges: Mapping[str, Array] = {}
) -> sites.Run:
    """The model with its latents at these coordinates, and a factor for each log-Jacobian.

    Each site is constrained as the run reaches it, since its support and its chart can depend on
    the sites before it. NumPyro passes this substitution on into `scan` and `cond`.

    A nudge moves a site's unconstrained value as the rest of the model sees it, while the site's
    own prior stays as it was. So the gradient in it is the force of everything else on that site.
    """

    def place(message: Message) -> Array | None:
        if not sites.is_unobserved(message) or (name := message["name"]) not in free:
            return None
        fn, own = message["fn"], (free[name], charts.get(name, Chart()), nudges.get(name))
        if STEP in message["infer"]:
            own = jax.tree.map(lambda array: array[message["infer"][STEP]], own)
        u, chart, nudge = own
        if type(chart) is Chart and _is_real(fn.support):
            return u
        value, log_det = chart.forward(fn, u)
        if nudge is not None:
            assert isinstance(chart, Conditional)
            moved, _ = Chart().forward(fn, chart.unconstrained(fn, u)[0] + nudge)
            value, log_det = moved, log_det + fn.log_prob(value) - fn.log_prob(moved)
        elif not nudges and (log_prior := chart.log_prior(fn, u)) is not None:
            message["fn"] = dist.Delta(value, log_prior, fn.event_dim)
        numpyro.factor(name + JACOBIAN, log_det)
        return value

    return handlers.substitute(run, substitute_fn=place)


def log_jacobians(messages: Mapping[str, Message], layout: Layout) -> dict[str, Any]:
    """The log-Jacobian of each latent, from a run of a `placed` model."""
    found: dict[str, Any] = dict.fromkeys((site.name for site in layout.having("latent")), 0.0)
    for name, message in messages.items():
        if name.endswith(JACOBIAN) and (owner := sites.owner(name.removesuffix(JACOBIAN), found)):
            found[owner] += sites.log_prob(message).sum()
    return found


def constrain(run: sites.Run, layout: Layout, x: Array) -> tuple[dict[str, Message], Array]:
    """The latents' messages at a point in NumPyro's own coordinates, and the log-Jacobian."""
    free = layout.split(x)
    messages = sites.trace(placed(run, free, {}))
    log_dets = [
        Chart().forward(messages[name]["fn"], u[::-1] if layout[name].scan < 0 else u)[1].sum()
        for name, u in free.items()
    ]
    return {name: messages[name] for name in free}, sum(log_dets, jnp.zeros(()))


def nudged(model: Model, nudge: Array, x: Array, charts: Charts) -> dict[str, Any]:
    """The "total" under a nudge to each site that has a `Conditional` chart.

    "free" is the point in NumPyro's own coordinates.
    """
    layout = model.layout
    nudges = {
        k: v for k, v in layout.split(nudge).items() if isinstance(charts.get(k), Conditional)
    }
    total, messages = discrete.summed_out(
        placed(model.run, layout.split(x), charts, nudges), layout
    )
    return {"total": total, "free": _flatten(messages, layout, {}, {})}


def unconstrain(model: Model, values: Mapping[str, Array], charts: Charts) -> dict[str, Any]:
    """The point "x" at which the latents have these values."""
    return {"x": _flatten(sites.trace(model.substituted(values)), model.layout, charts, {})}


def draw_prior(model: Model, key: Array, filler: Array, charts: Charts) -> dict[str, Any]:
    """A draw "x" of the prior. A site that cannot be drawn takes its coordinates from `filler`."""
    free = model.layout.split(filler)
    given = {name: free[name] for name in undrawable(model)}
    messages = sites.trace(placed(model.run, given, charts), key)
    return {"x": _flatten(messages, model.layout, charts, given)}


def undrawable(model: Model) -> list[str]:
    """The latents that have no part in "prior": also those whose prior has a discrete parent."""
    mixed = model.depending_on("terms", "discrete") if model.layout.having("discrete") else set()
    latents = model.layout.having("latent")
    return [site.name for site in latents if site.prior != "drawable" or site.name in mixed]


def _flatten(
    messages: Mapping[str, Message], layout: Layout, charts: Charts, known: Mapping[str, Array]
) -> Array:
    def coordinates(site: sites.Site) -> Array:
        if site.name in known:
            return known[site.name]
        fn, value = messages[site.name]["fn"], messages[site.name]["value"]
        chart = charts.get(site.name, Chart())
        if site.scan < 0:  # coordinates and charts follow the order of the steps
            return jax.tree.map(lambda array: array[::-1], chart).inverse(fn, value)[::-1]
        return chart.inverse(fn, value)

    return jnp.concatenate([coordinates(site).ravel() for site in layout.having("latent")])


def _deterministic(
    model: Model, messages: Mapping[str, Message], latents: dict[str, Array]
) -> dict[str, Array]:
    """The deterministic sites that the point alone decides."""
    unknown: set[str] = set()
    if model.layout.having("discrete"):  # enumeration adds axes, and keeps no deterministic site
        messages = sites.trace(model.substituted(latents))
        unknown = model.depending_on("deterministic", "discrete")
    found: dict[str, Array] = {}
    for message in messages.values():
        if message["type"] == "deterministic":
            found |= sites.arrays(message)
    return {name: value for name, value in found.items() if name not in unknown}


def _is_rounded(message: Message) -> Array:
    """Whether rounding loses a step of half a unit in some coordinate of a bounded site."""
    if _is_real(message["fn"].support):
        return jnp.array(False)
    transform = sites.bijection(message)
    u = transform.inv(message["value"])
    errors = [transform.inv(transform(u + step)) - u - step for step in (-0.5, 0.5)]
    return ~jnp.all(jnp.abs(jnp.stack(errors)) < 0.25)


def _is_real(support: Any) -> bool:
    return getattr(support, "base_constraint", support) is constraints.real
