"""Checks that a model means what its author meant, and that flowlib reads it as NumPyro does.

JAX raises no error for an index out of range or for the log of a negative number, and NumPy's
broadcasting accepts many shapes that nobody intended. Most of these checks therefore evaluate the
model twice, once with some operation changed, and see which sites differ.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from flowlib.models import codes, jaxprs, labels, sites
from flowlib.models.errors import ModelError, NoGradient
from flowlib.models.model import BySite, Model
from flowlib.models.posterior import Posterior
from flowlib.runtime import checks, operations

INDEXING = frozenset({"gather", "dynamic_slice"})  # JAX's operations that read at an index

# A few labels drawn at random are often all alike, which hides any mix-up between them. So the
# points at which a discrete model is checked are repeated, each time with other labels.
LABELLINGS = 32
MODERATE_POINTS = 8

# The least and the greatest first argument of each of JAX's operations that is NaN elsewhere.
DOMAINS = {
    "log": (0, np.inf),
    "sqrt": (0, np.inf),
    "rsqrt": (0, np.inf),
    "pow": (0, np.inf),
    "log1p": (-1, np.inf),
    "acosh": (1, np.inf),
    "asin": (-1, 1),
    "acos": (-1, 1),
    "atanh": (-1, 1),
    "erf_inv": (-1, 1),
}
ROUNDING = 1e-9  # an argument this little outside its domain is no mistake


# Shapes.


def check_shapes(model: Model) -> None:
    """Refuse data shaped (n, 1) under a distribution shaped (n,), and the reverse.

    They broadcast to (n, n), so every observation would be compared with every row's prediction.
    """

    def check_sites() -> None:
        messages = sites.trace(sites.with_placeholders(model.run))
        for site in model.layout.having("observed"):
            if not site.scan:
                _check_shape(messages[site.name])

    with model.precision():
        jax.eval_shape(check_sites)


def _check_shape(message: sites.Message) -> None:
    fn = message["fn"]
    data_shape = jnp.shape(message["value"])
    broadcast = jnp.broadcast_shapes(data_shape, fn.shape())
    padded = (1,) * (len(broadcast) - len(data_shape)) + data_shape
    num_batch_axes = len(broadcast) - fn.event_dim
    plate_axes = {num_batch_axes + plate.dim for plate in message["cond_indep_stack"]}

    for repeated_axis, data_axis in itertools.permutations(range(len(broadcast)), 2):
        is_repeated = padded[repeated_axis] == 1 and broadcast[repeated_axis] > 1
        is_square = broadcast[repeated_axis] == padded[data_axis]
        is_declared = {repeated_axis, data_axis} <= plate_axes
        if is_repeated and is_square and not is_declared:
            raise ModelError(
                f"Site {message['name']!r} observes data of shape {data_shape} under a "
                f"distribution of shape {fn.shape()}, so each of {padded[data_axis]} values is "
                "compared with every row. Flatten the array that is a column with .ravel(); or, "
                "if this is meant, broadcast the data yourself."
            )


# Agreement with NumPyro.


def check_meaning(posterior: Posterior, x: np.ndarray, totals: np.ndarray) -> None:
    """Refuse a model with an index out of range, or that flowlib would read wrongly.

    Args:
        posterior: The model's posterior.
        x: Points at which to check it, shaped (n, dim).
        totals: The log densities that the compiled program gave at those points.
    """
    model = posterior.model
    values, log_joint = _values_and_log_joint(posterior, x, totals)

    if model.reference.code.primitives & INDEXING:
        terms = model.evaluate("terms", values)
        check_indices(terms, model.evaluate("terms", values, with_out_of_range_reads_changed))
        codes.check(model, terms, lambda other: other.evaluate("terms", values))

    if _matches_numpyro(model, values, log_joint):
        return
    discrete = model.layout.names("discrete")
    if not discrete:
        raise ModelError(
            "The model gave another density when it was run again on the same values. Remove "
            "whatever changes between its runs, such as a draw from NumPy's random numbers."
        )
    check_unchanged(posterior)  # the labels came from a later trace, so that may be the cause
    raise ModelError(
        f"Enumeration cannot sum out {', '.join(map(repr, discrete))}: some site reads the labels "
        "of other rows, or of another plate. Use each label only in its own row, nesting plates if "
        "need be, or sum the labels out yourself."
    )


def agrees(posterior: Posterior, x: np.ndarray, totals: np.ndarray) -> bool:
    """Whether the compiled log densities `totals`, at the rows of x, are those of NumPyro."""
    values, log_joint = _values_and_log_joint(posterior, x, totals)
    return _matches_numpyro(posterior.model, values, log_joint)


def _values_and_log_joint(
    posterior: Posterior, x: np.ndarray, totals: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Every latent at these points, and the log joint density that flowlib gives those values."""
    if not posterior.layout.having("discrete"):
        found = posterior.latents_at(x)
        return found["latents"], totals - found["log_det"]

    latents = posterior.latents_at(_repeated(x))["latents"]
    drawn = _test_labels(posterior.model, latents)
    return latents | drawn.labels, drawn.log_joint


def _matches_numpyro(model: Model, values: Mapping[str, np.ndarray], log_joint: np.ndarray) -> bool:
    """Whether NumPyro agrees at four rows in five. At a few, rounding can decide the value."""
    reference = model.log_joint(values)
    tolerance = 1e-3 if model.fixes_float32 else 1e-6
    is_compared = np.isfinite(log_joint) & np.isfinite(reference)
    is_close = np.isclose(log_joint, reference, rtol=tolerance, atol=tolerance)
    return bool(np.sum(is_compared & ~is_close) <= np.sum(is_compared) / 5)


# A model that has changed since it was read.


def check_unchanged(posterior: Posterior, x: np.ndarray | None = None) -> None:
    """Refuse to run a model again if it no longer does what it did when its target was made.

    A model can read globals, or the attributes of its object, and those may have changed since. If
    its trace differs at all, the two traces are compared at the rows of x.
    """
    with contextlib.suppress(ModelError):
        if _is_unchanged(posterior, x):
            return
    raise ModelError(
        f"{posterior.model.name} no longer computes what it did when it was first read. Something "
        "that it reads from outside its arguments has changed, such as a global variable, or it "
        "draws from NumPy's random numbers. Restore that value, and pass new data as arguments."
    )


def _is_unchanged(posterior: Posterior, x: np.ndarray | None) -> bool:
    before = posterior.model
    now = before.read_again()
    if now.layout != before.layout:
        return False
    if now.reference.fingerprint() == before.reference.fingerprint():
        return True

    if x is None:
        x = _moderate_points(posterior)
    with before.precision():
        values = _values_at(posterior, x)

    tolerance = 1e-5 if now.fixes_float32 else 1e-11
    for wanted in ("terms", "deterministic", "observed"):
        old = before.evaluate(wanted, values)
        new = now.evaluate(wanted, values)
        for name in old:
            if not np.allclose(old[name], new[name], rtol=tolerance, atol=0, equal_nan=True):
                return False
    return True


# Indices out of range.


def check_indices(plain: Mapping[str, np.ndarray], changed: Mapping[str, np.ndarray]) -> None:
    """Refuse if any site changed when reads past the end of an array gave other values.

    So an index that is only padding, whose value a mask discards, is left alone.

    Args:
        plain: Some numbers for each site.
        changed: The same, computed under `with_out_of_range_reads_changed`.
    """
    for name, value in plain.items():
        if not np.isclose(value, changed[name], rtol=1e-5, equal_nan=True).all():
            raise ModelError(
                f"Site {name!r} depends on an index past the end of an array, where JAX silently "
                "reads the last entry. Count groups from 0, and give the plate one entry for each."
            )


def with_out_of_range_reads_changed(function: BySite) -> BySite:
    """`function`, where a read past the end of an array gives some other number."""
    return jaxprs.rewritten(function, dict.fromkeys(INDEXING, _change_out_of_range_reads))


def _change_out_of_range_reads(equation: JaxprEqn, array: Array, *indices: Array) -> list[Array]:
    (read,) = jaxprs.apply(equation, array, *indices)

    if equation.primitive.name == "dynamic_slice":
        last_starts = np.subtract(array.shape, read.shape)
        by_axis = [
            (start < 0) | (start > last) for start, last in zip(indices, last_starts, strict=True)
        ]
        is_out_of_range = functools.reduce(jnp.logical_or, by_axis, jnp.asarray(False))
    elif equation.params["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        # Make the same read from an array of False, and have JAX give True where it is outside.
        (is_out_of_range,) = jaxprs.apply(
            equation,
            jnp.zeros(array.shape, bool),
            *indices,
            mode=jax.lax.GatherScatterMode.FILL_OR_DROP,
            fill_value=True,
        )
    else:
        return [read]  # the model's author chose what such a read gives

    # The new values stay valid: a scale is still positive, and a probability or an index in range.
    if jnp.issubdtype(read.dtype, jnp.floating):
        return [jnp.where(is_out_of_range, 0.7 * read + 0.1, read)]
    if jnp.issubdtype(read.dtype, jnp.signedinteger):
        return [jnp.where(is_out_of_range, jnp.abs(read - 1), read)]
    return [read]


# A density that is not finite, or has no gradient.


@contextlib.contextmanager
def naming_sites(posterior: Posterior | None) -> Iterator[None]:
    """If the density turns out to have no gradient, say at which sites."""
    try:
        yield
    except NoGradient as error:
        if posterior is None:
            raise
        is_affected = posterior.model.reference.downstream("terms", operations.HAZARDS)
        names = ", ".join(repr(name) for name in is_affected if is_affected[name])
        raise ModelError(f"At site {names}: {error}") from error


def outside_domains(posterior: Posterior, x: np.ndarray) -> tuple[str, float]:
    """Find NaNs that come from an argument outside a function's domain, as in log(−1).

    A NaN from overflow is not counted. Nor is one in a model with a solver, whose errors can make a
    small positive number negative.

    Returns:
        The site that is most often NaN for this reason, and the share of the rows of x at which any
        site is.
    """
    model = posterior.model
    if "while" in model.reference.code.primitives:
        return "", 0.0

    values = _values_at(posterior, x)
    plain = model.evaluate("terms", values)
    extended = model.evaluate("terms", values, _with_domains_extended)
    is_outside = {name: np.isnan(plain[name]) & np.isfinite(extended[name]) for name in plain}

    worst_site = max(is_outside, key=lambda name: is_outside[name].sum())
    at_any_site = np.any(list(is_outside.values()), axis=0)
    return worst_site, float(at_any_site.mean())


def _with_domains_extended(function: BySite) -> BySite:
    """`function`, where each operation in `DOMAINS` gives a number outside its domain too."""
    return jaxprs.rewritten(function, dict.fromkeys(DOMAINS, _extend_domain))


def _extend_domain(equation: JaxprEqn, argument: Array, *others: Array) -> list[Array]:
    (result,) = jaxprs.apply(equation, argument, *others)
    low, high = DOMAINS[equation.primitive.name]
    is_outside = (argument < low - ROUNDING) | (argument > high + ROUNDING)
    return [jnp.where(is_outside & jnp.isnan(result), 0.5, result)]


def why_not_finite(posterior: Posterior) -> str | None:
    """Words for the site and the row at which the log density is never finite, if there is one.

    The points are moderate ones. Far out, a scale overflows, and the blame would fall on it.
    """
    values = _values_at(posterior, _moderate_points(posterior))
    entries = posterior.model.evaluate("entries", values)
    observed = posterior.model.evaluate("observed", values)
    is_finite = {name: np.isfinite(terms) for name, terms in entries.items()}
    never_finite = {name: ~flags.any(0) for name, flags in is_finite.items()}

    # A missing value also makes NaN of the sites that depend on it, so it is looked for first.
    for name, data in observed.items():
        is_missing = np.isnan(data).all(0)
        if never_finite[name].any() and is_missing.any():
            return (
                f"Site {name!r} observes a missing value (NaN){_where(is_missing)}. Drop such "
                "rows, or mask them with numpyro.handlers.mask."
            )

    for name, flags in never_finite.items():
        if flags.any():
            return (
                f"Site {name!r} has no finite density{_where(flags)}. Check whether its value "
                "there is outside its support, and whether an input to its parameters is NaN."
            )

    # Each entry is finite at some point, but perhaps all of a site's entries never are at once.
    for name, flags in is_finite.items():
        at_each_point = flags.reshape(len(flags), -1).all(1)
        if not at_each_point.any():
            return f"Check site {name!r}: its data may be outside its support."
    return None


def _where(flags: np.ndarray) -> str:
    """Words for the first of these entries, and for how many more there are."""
    if not flags.ndim:
        return ""
    first = np.argwhere(flags)[0].tolist()
    place = f" in row {first[0]}" if flags.ndim == 1 else f" at index {tuple(first)}"

    num_others = int(flags.sum()) - 1
    others = f", and in {num_others:,} more" if num_others else ""
    return f"{place} (counting from 0){others}"


# The evidence of a model with masked labels.


def log_excess_mass(posterior: Posterior | None, x: np.ndarray) -> float:
    """By how much masked discrete latents raise the log density: see `labels.log_prior_total`.

    Args:
        posterior: A model's posterior, or None for a plain target.
        x: Draws of it, shaped (n, dim).
    """
    if posterior is None:
        return 0.0
    if not any(site.prior in ("masked", "other") for site in posterior.layout.having("discrete")):
        return 0.0
    return labels.log_prior_total(posterior.model, _values_at(posterior, _repeated(x)))


# Values at which to check a model.


def _moderate_points(posterior: Posterior) -> np.ndarray:
    """Points of the kind that NumPyro starts its chains from."""
    return np.random.default_rng(0).uniform(-2, 2, (MODERATE_POINTS, posterior.layout.dim))


def _repeated(x: np.ndarray) -> np.ndarray:
    """The rows of x, repeated or cut short to one for each labelling."""
    return np.resize(x, (LABELLINGS, x.shape[1]))


def _values_at(posterior: Posterior, x: np.ndarray) -> dict[str, np.ndarray]:
    """The continuous latents at the rows of x, with `_test_labels` for any discrete ones."""
    latents = posterior.latents_at(x)["latents"]
    if not posterior.layout.having("discrete"):
        return latents
    return latents | _test_labels(posterior.model, latents).labels


def _test_labels(model: Model, latents: Mapping[str, np.ndarray]) -> labels.Drawn[np.ndarray]:
    """Labels for each row of the continuous latents.

    Three rows in four have uniformly random labels, which are varied but can be impossible. The
    others are drawn from the posterior.
    """
    num_rows = len(next(iter(latents.values())))
    seeds = checks.seeds(np.random.default_rng(0), num_rows)
    return labels.draw(model, latents, seeds, uniformly=np.arange(num_rows) % 4 > 0)
