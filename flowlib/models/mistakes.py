"""Checks that a model means what its author meant, and that flowlib reads it as NumPyro does."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers

from flowlib.models import codes, guards, jaxprs, labels, sites
from flowlib.models.errors import ModelError, NoGradient
from flowlib.models.model import Model
from flowlib.models.posterior import Posterior
from flowlib.runtime import checks

INDEXING = frozenset({"gather", "dynamic_slice"})
# A few labels drawn at random are often all alike, which hides any mix-up between them. So the
# points at which a discrete model is checked are repeated, each time with other labels.
LABELLINGS = 32
USUAL_POINTS = 8
ROUNDING = 1e-9  # an argument this little outside a function's domain is no mistake
# The least and the greatest first argument of each function that has no value elsewhere.
DOMAINS = {
    **dict.fromkeys(("log", "sqrt", "rsqrt"), (0, np.inf)),
    **dict.fromkeys(("asin", "acos", "atanh", "erf_inv"), (-1, 1)),
    "log1p": (-1, np.inf),
    "acosh": (1, np.inf),
    "pow": (0, np.inf),
}


@contextlib.contextmanager
def naming_sites(posterior: Posterior | None) -> Iterator[None]:
    """If the density turns out to have no gradient, say at which sites."""
    try:
        yield
    except NoGradient as error:
        if posterior is None:
            raise
        uses = posterior.model.reference.downstream("terms", guards.HAZARDS)
        names = ", ".join(repr(name) for name in uses if uses[name])
        raise ModelError(f"At site {names}: {error}") from error


def check_shapes(model: Model) -> None:
    """Refuse data in a column that meet a row, which would compare every pair of them."""

    def look() -> None:
        messages = sites.trace(handlers.substitute(model.run, substitute_fn=sites.placeholder))
        for site in model.layout.having("observed"):
            if not site.scan:
                _check_shape(messages[site.name])

    with model.precision():
        jax.eval_shape(look)


def check_meaning(posterior: Posterior, x: np.ndarray, totals: np.ndarray) -> None:
    """Refuse a model with an index out of range, or that flowlib would read wrongly.

    `totals` are the log densities that the compiled program gave at the rows of x.
    """
    model = posterior.model
    values, expected = _values_and_joint(posterior, x, totals)
    if model.reference.code.primitives & INDEXING:
        terms = model.evaluate("terms", values)
        check_indices(terms, model.evaluate("terms", values, with_stray_reads_changed))
        codes.check(model, terms, lambda other: other.evaluate("terms", values))
    if not _agree(model, expected, model.log_joint(values)):
        if model.layout.having("discrete"):  # whose labels are drawn from a later trace
            check_unchanged(posterior)
        raise ModelError(_disagreement(model))


def check_unchanged(posterior: Posterior, x: np.ndarray | None = None) -> None:
    """Refuse to run a model again if it no longer does what it did when its target was made.

    A model can read globals, or the attributes of its object, and those may have changed since. If
    its trace differs at all, the two traces are compared at the rows of x.
    """
    before = posterior.model
    with contextlib.suppress(ModelError):
        now = before.read_again()
        if now.layout == before.layout and (
            now.reference.fingerprint() == before.reference.fingerprint()
            or _compute_alike(posterior, now, _usual_points(posterior) if x is None else x)
        ):
            return
    raise ModelError(
        f"{before.name} no longer computes what it did when it was first read. Something that it "
        "reads from outside its arguments has changed, such as a global variable, or it draws "
        "from NumPy's random numbers. Restore that value, and pass new data as arguments."
    )


def agrees(posterior: Posterior, x: np.ndarray, totals: np.ndarray) -> bool:
    """Whether the compiled log densities at the rows of x are NumPyro's own."""
    values, expected = _values_and_joint(posterior, x, totals)
    return _agree(posterior.model, expected, posterior.model.log_joint(values))


def check_indices(plain: Mapping[str, np.ndarray], changed: Mapping[str, np.ndarray]) -> None:
    """Refuse if any site changed when reads past the end of an array gave other values.

    So an index that is only padding, whose value a mask discards, is left alone.
    """
    for name, value in plain.items():
        if not np.isclose(value, changed[name], rtol=1e-5, equal_nan=True).all():
            raise ModelError(
                f"Site {name!r} depends on an index past the end of an array, where JAX silently "
                "reads the last entry. Count groups from 0, and give the plate one entry for each."
            )


def with_stray_reads_changed(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, where a read past the end of an array gives some other number."""
    return jaxprs.rewritten(function, dict.fromkeys(INDEXING, _change_stray_reads))


def log_surplus(posterior: Posterior | None, x: np.ndarray) -> float:
    """By how much masked discrete latents raise the log density: see `labels.log_prior_total`.

    The rows of x are draws of the posterior.
    """
    discrete = [] if posterior is None else posterior.layout.having("discrete")
    if posterior is None or not any(site.prior in ("masked", "other") for site in discrete):
        return 0.0
    latents = posterior.latents_at(np.resize(x, (LABELLINGS, x.shape[1])))["latents"]
    return labels.log_prior_total(posterior.model, _with_labels(posterior.model, latents)[0])


def outside_domains(posterior: Posterior, x: np.ndarray) -> tuple[str, float]:
    """The share of these rows where some function is given an argument that it has no value for.

    Also the site that this makes NaN most often. A NaN from overflow is not counted, and nor is one
    in a model with a solver, whose errors can make a small positive number negative.
    """
    model = posterior.model
    if "while" in model.reference.code.primitives:
        return "", 0.0
    values, _ = _with_labels(model, posterior.latents_at(x)["latents"])
    plain = model.evaluate("terms", values)
    mended = model.evaluate("terms", values, _with_domains_extended)
    cured = {name: np.isnan(plain[name]) & np.isfinite(mended[name]) for name in plain}
    worst = max(cured, key=lambda name: cured[name].sum())
    return worst, float(np.any(list(cured.values()), axis=0).mean())


def why_not_finite(posterior: Posterior) -> str | None:
    """The site and the row at which the log density is not finite, wherever the latents are.

    The points are moderate ones. Far out, a scale overflows, and the blame would fall on it.
    """
    model = posterior.model
    values = _with_labels(model, posterior.latents_at(_usual_points(posterior))["latents"])[0]
    entries, observed = model.evaluate("entries", values), model.evaluate("observed", values)
    never_finite = {name: ~np.isfinite(own).any(0) for name, own in entries.items()}

    # A missing value also spoils the sites that follow from it, so it is looked for first.
    for name, data in observed.items():
        if never_finite[name].any() and (missing := np.isnan(data).all(0)).any():
            return (
                f"Site {name!r} observes a missing value (NaN){_where(missing)}. Drop such rows, "
                "or mask them with numpyro.handlers.mask."
            )
    for name, spoiled in never_finite.items():
        if spoiled.any():
            return (
                f"Site {name!r} has no finite density{_where(spoiled)}. Check whether its value "
                "there is outside its support, and whether an input to its parameters is NaN."
            )
    for name, own in entries.items():
        if not np.isfinite(own).reshape(len(own), -1).all(1).any():
            return f"Check site {name!r}: its data may be outside its support."
    return None


def _where(flags: np.ndarray) -> str:
    """The first of these entries, in words."""
    if not flags.ndim:
        return ""
    first, others = np.argwhere(flags)[0].tolist(), int(flags.sum()) - 1
    place = f" in row {first[0]}" if flags.ndim == 1 else f" at index {tuple(first)}"
    more = f", and in {others:,} more" if others else ""
    return f"{place} (counting from 0){more}"


def _usual_points(posterior: Posterior) -> np.ndarray:
    """Points of the kind that NumPyro starts its chains from."""
    return np.random.default_rng(0).uniform(-2, 2, (USUAL_POINTS, posterior.layout.dim))


def _compute_alike(posterior: Posterior, other: Model, x: np.ndarray) -> bool:
    with posterior.model.precision():
        values = _with_labels(posterior.model, posterior.latents_at(x)["latents"])[0]
    tolerance = 1e-5 if other.narrow else 1e-11
    for wanted in ("terms", "deterministic", "observed"):
        first, second = posterior.model.evaluate(wanted, values), other.evaluate(wanted, values)
        if not all(np.allclose(first[n], second[n], tolerance, 0, equal_nan=True) for n in first):
            return False
    return True


def _check_shape(message: sites.Message) -> None:
    data, fn = jnp.shape(message["value"]), message["fn"]
    both = jnp.broadcast_shapes(data, fn.shape())
    data = (1,) * (len(both) - len(data)) + data
    plates = {len(both) - fn.event_dim + frame.dim for frame in message["cond_indep_stack"]}
    for repeated, own in itertools.permutations(range(len(both)), 2):
        square = data[repeated] == 1 < both[repeated] == data[own]
        if square and not {repeated, own} <= plates:
            raise ModelError(
                f"Site {message['name']!r} observes data of shape {jnp.shape(message['value'])} "
                f"under a distribution of shape {fn.shape()}, so each of {data[own]} values is "
                "compared with every row. Flatten the array that is a column with .ravel(); or, "
                "if this is meant, broadcast the data yourself."
            )


def _values_and_joint(
    posterior: Posterior, x: np.ndarray, totals: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The sites at these points, and the log density that NumPyro should give them."""
    if posterior.layout.having("discrete"):
        x = np.resize(x, (LABELLINGS, x.shape[1]))
    found = posterior.latents_at(x)
    values, with_labels = _with_labels(posterior.model, found["latents"])
    return values, totals - found["log_det"] if with_labels is None else with_labels


def _with_labels(model: Model, latents: Any) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """These latents with any discrete ones, and the summed density once those are fixed.

    Three rows in four have labels at random, which can be impossible. The others are drawn from
    the posterior.
    """
    if not model.layout.having("discrete"):
        return latents, None
    rows = len(next(iter(latents.values())))
    seeds = checks.seeds(np.random.default_rng(0), rows)
    drawn = labels.draw(model, latents, seeds, blindly=np.arange(rows) % 4 > 0)
    return latents | drawn["labels"], drawn["total"]


def _agree(model: Model, ours: np.ndarray, theirs: np.ndarray) -> bool:
    """At most points, since at a few rounding can decide the value."""
    tolerance = 1e-3 if model.narrow else 1e-6
    compared = np.isfinite(ours) & np.isfinite(theirs)
    same = np.isclose(ours, theirs, rtol=tolerance, atol=tolerance)
    return bool(np.sum(compared & ~same) <= np.sum(compared) / 5)


def _disagreement(model: Model) -> str:
    if discrete := model.layout.having("discrete"):
        return (
            f"Enumeration cannot sum out {', '.join(repr(site.name) for site in discrete)}: some "
            "site reads the labels of other rows, or of another plate. Use each label only in its "
            "own row, nesting plates if need be, or sum the labels out yourself."
        )
    return (
        "The model gave another density when it was run again on the same values. Remove whatever "
        "changes between its runs, such as a draw from NumPy's random numbers."
    )


def _change_stray_reads(equation: Any, array: Array, *indices: Array) -> list[Array]:
    (read,) = jaxprs.apply(equation, array, *indices)
    if equation.primitive.name == "dynamic_slice":
        lasts = np.subtract(array.shape, read.shape)
        strays = [(index < 0) | (index > last) for index, last in zip(indices, lasts, strict=True)]
        stray = functools.reduce(jnp.logical_or, strays, jnp.asarray(False))
    elif equation.params["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        marking = {"mode": jax.lax.GatherScatterMode.FILL_OR_DROP, "fill_value": True}
        (stray,) = jaxprs.apply(equation, jnp.zeros(array.shape, bool), *indices, **marking)
    else:
        return [read]  # its author chose what such a read gives
    if jnp.issubdtype(read.dtype, jnp.floating):
        return [jnp.where(stray, 0.7 * read + 0.1, read)]  # a scale or a probability is still one
    if jnp.issubdtype(read.dtype, jnp.signedinteger):
        return [jnp.where(stray, jnp.abs(read - 1), read)]
    return [read]


def _with_domains_extended(function: Callable[..., Any]) -> Callable[..., Any]:
    return jaxprs.rewritten(function, dict.fromkeys(DOMAINS, _extend_domain))


def _extend_domain(equation: Any, argument: Array, *others: Array) -> list[Array]:
    (result,) = jaxprs.apply(equation, argument, *others)
    low, high = DOMAINS[equation.primitive.name]
    outside = (argument < low - ROUNDING) | (argument > high + ROUNDING)
    return [jnp.where(outside & jnp.isnan(result), 0.5, result)]
