"""Running a NumPyro model, and describing the sites that it has.

NumPyro runs a model under a stack of *handlers*. Each `sample`, `deterministic` or `param`
statement sends them a *message*, which they can read or change. Everything in this package that
looks inside a model does so through those messages.
"""

import dataclasses
import math
import threading
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import Transform, biject_to

from flowlib.models.errors import ModelError
from flowlib.models.reparams import CORRELATED, LOCATION_SCALE, unwrapped
from flowlib.runtime import checks
from flowlib.runtime.arrays import AnyArray

# NumPyro keeps one stack of handlers for the whole process, so two threads that run models at
# once corrupt each other's traces. Hold this lock around any NumPyro call in threaded code.
model_lock = threading.RLock()

Run = Callable[[], object]
"""A model with its arguments filled in."""

Message = dict[str, Any]
"""What NumPyro's handlers are told of a site: its "name", "type", "fn", "value" and so on."""

STEP = "_scan_current_index"
"""The key, in a message's "infer", under which NumPyro's scan tells a site which step it is in."""

Role = Literal["latent", "discrete", "observed", "factor", "deterministic", "param"]
"""What a site is for. Of the unobserved `sample` sites, "latent" means the continuous ones."""

PriorKind = Literal["drawable", "normalised", "masked", "other", ""]
"""See `Site.prior`."""

ArrayT = TypeVar("ArrayT", Array, np.ndarray, AnyArray)
"""An array of either library, in a function that returns the kind that it is given."""


class Site(NamedTuple):
    """What one run of the model showed about a site."""

    name: str
    """Its name in the model."""
    role: Role
    """What it is for."""
    shape: tuple[int, ...]
    """The shape of its value."""
    plates: tuple[str | None, ...]
    """The name of the plate along each axis, if there is one."""
    event_dim: int = 0
    """The number of last axes whose entries are drawn together."""
    scan: int = 0
    """1 if its first axis is the steps of a scan, −1 if that scan runs in reverse, or else 0."""
    unconstrained_shape: tuple[int, ...] = ()
    """A latent's shape when unconstrained. A simplex of K entries has K − 1 coordinates."""
    prior: PriorKind = ""
    """What can be done with the prior of an unobserved site.

    - "drawable": it is normalised, and has a sampler.
    - "normalised": it is one of NumPyro's, and so is normalised, but has no sampler.
    - "masked": a mask may remove some of its entries from the density.
    - "other": it is scaled, or improper, or a user's class with no sampler.
    """
    reweighted: bool = False
    """Whether that prior's density is scaled, or masked out altogether."""
    location_scale: bool = False
    """Whether that prior is in a location-scale family, so that the site can be non-centred."""
    support: Literal["real", "interval", ""] = ""
    """The support of each entry of a latent, if it is one of these two."""

    @property
    def size(self) -> int:
        """The number of entries in its value."""
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A model's sites, and where each latent lies in a flat vector.

    There are two such vectors. A *point* holds the latents' unconstrained coordinates, and is taken
    apart by `split`. A *packed* vector holds their constrained values, and is taken apart by
    `unpack`.
    """

    sites: tuple[Site, ...]
    """In the order in which the model reaches them."""
    plate_depth: int
    """The number of batch axes that plates use. Enumeration puts its axes to the left of them."""

    def __getitem__(self, name: str) -> Site:
        return next(site for site in self.sites if site.name == name)

    def having(self, *roles: Role) -> list[Site]:
        """The sites that have any of these roles."""
        return [site for site in self.sites if site.role in roles]

    def names(self, *roles: Role) -> list[str]:
        """The names of the sites that have any of these roles."""
        return [site.name for site in self.having(*roles)]

    def size(self, *roles: Role) -> int:
        """The number of entries in all the sites that have any of these roles."""
        return sum(site.size for site in self.having(*roles))

    def imputed(self) -> list[str]:
        """The sites that were written with `obs_mask`.

        NumPyro makes three sites of each: "y_observed", a masked latent "y_unobserved", and the
        deterministic "y" that takes each entry from one or the other.
        """
        observed = set(self.names("observed"))
        masked = {site.name for site in self.sites if site.prior in ("masked", "other")}
        return [
            name
            for name in self.names("deterministic")
            if f"{name}_observed" in observed and f"{name}_unobserved" in masked
        ]

    def imputed_latents(self) -> set[str]:
        """The latents that hold the missing entries of the `imputed` sites."""
        return {f"{name}_unobserved" for name in self.imputed()}

    @property
    def dim(self) -> int:
        """The number of coordinates in a point."""
        return sum(math.prod(site.unconstrained_shape) for site in self.having("latent"))

    def split(self, x: ArrayT) -> dict[str, ArrayT]:
        """Each latent's coordinates, from points shaped (..., dim)."""
        return _cut(x, {site.name: site.unconstrained_shape for site in self.having("latent")})

    def positions(self) -> dict[str, np.ndarray]:
        """The index in a point of each coordinate of each latent."""
        return self.split(np.arange(self.dim))

    def pack(self, values: Mapping[str, ArrayT]) -> ArrayT:
        """The latents' constrained values, side by side along a last axis."""
        library: ModuleType = jnp if checks.is_traced(values) else np
        parts = []
        for site in self.having("latent"):
            value = library.asarray(values[site.name])
            batch_shape = value.shape[: value.ndim - len(site.shape)]
            parts.append(value.reshape(*batch_shape, site.size))
        return library.concatenate(parts, axis=-1)

    def unpack(self, packed: ArrayT) -> dict[str, ArrayT]:
        """The inverse of `pack`."""
        return _cut(packed, {site.name: site.shape for site in self.having("latent")})


def _cut(vectors: ArrayT, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, ArrayT]:
    """A last axis, cut into consecutive parts of these shapes."""
    parts = {}
    start = 0
    for name, shape in shapes.items():
        stop = start + math.prod(shape)
        parts[name] = vectors[..., start:stop].reshape(vectors.shape[:-1] + shape)
        start = stop
    return parts


# Running a model.


def prepared(run: Run, key: Array | int = 0) -> Run:
    """The model with a seed, and with its data as JAX arrays."""
    return handlers.seed(_FixedKeys(_DataToJax(run)), key)


def trace(run: Run, key: Array | int = 0) -> dict[str, Message]:
    """The message of every site, from one run that no handler outside this call sees."""
    with model_lock, handlers.block():
        return handlers.trace(prepared(run, key)).get_trace()


def placeholder(message: Message) -> Array | None:
    """A value for a continuous latent that needs no draw, since improper priors have none.

    Any other site gets None, which tells `handlers.substitute` to leave it alone.
    """
    if not is_unobserved(message) or is_discrete_latent(message):
        return None
    transform = bijection(message)
    shape = tuple(message["kwargs"]["sample_shape"]) + message["fn"].shape()
    return transform(jnp.zeros(transform.inverse_shape(shape)))


def with_placeholders(run: Run) -> Run:
    """The model with a `placeholder` at each continuous latent."""
    return handlers.substitute(run, substitute_fn=placeholder)


class _DataToJax(handlers.Messenger):
    """Turns observed data into JAX arrays.

    NumPyro checks NumPy data with NumPy, which fails on a support that depends on a latent.
    """

    def process_message(self, msg: Message) -> None:
        is_observed = msg["type"] == "sample" and msg["is_observed"]
        if is_observed and not isinstance(msg["value"], Array):
            if np.ma.isMaskedArray(msg["value"]) and msg["value"].mask.any():
                raise ModelError(
                    f"Site {msg['name']!r} observes a masked array, whose mask NumPyro ignores. "
                    "Drop those rows, or use numpyro.handlers.mask."
                )
            msg["value"] = jnp.asarray(checks.to_numpy(msg["value"]))

        # A scan indexes the data that it is conditioned on by its counter, which is traced.
        if msg["type"] == "control_flow":
            stack = msg["kwargs"]["substitute_stack"]
            stack[:] = [(kind, _as_jax(data)) for kind, data in stack]


def _as_jax(data: object) -> object:
    if not isinstance(data, dict):  # a function, as in `substitute_fn`
        return data
    return {
        name: jnp.asarray(value) if isinstance(value, np.ndarray) else value
        for name, value in data.items()
    }


class _FixedKeys(handlers.Messenger):
    """Gives a `param` with a random start the same key in every run, whatever else is drawn."""

    def __enter__(self) -> object:
        self.count = 0
        return super().__enter__()

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None and msg["kwargs"]["rng_key"] is None:
            self.count += 1
            msg["value"] = jax.random.key(self.count)


# Reading a message.


def is_unobserved(message: Message) -> bool:
    """Whether a message is that of a latent, discrete or not."""
    return message["type"] == "sample" and not message["is_observed"]


def is_discrete_latent(message: Message) -> bool:
    """Whether a message is that of an unobserved site whose values are whole numbers."""
    return is_unobserved(message) and message["fn"].support.is_discrete


def is_observation(message: Message) -> bool:
    """Whether a message is that of an observed site, other than a factor."""
    if message["type"] != "sample" or not message["is_observed"]:
        return False
    # `numpyro.factor` is an observed site with a `Unit` distribution.
    return not isinstance(layers(message["fn"])[-1], dist.Unit)


def owner(name: str, candidates: Iterable[str]) -> str | None:
    """The site for which one of flowlib's handlers added an auxiliary site.

    An auxiliary site is named by its owner's name and a suffix. But a scope adds its prefix again
    to a site that is made inside it, and the first steps of an enumerated scan have a prefix too.
    So the owner is the longest candidate with which the name ends.

    Args:
        name: The auxiliary site's name, without its suffix.
        candidates: The names of the sites that could own it.
    """
    return max(filter(name.endswith, candidates), key=len, default=None)


def bijection(message: Message) -> Transform:
    """NumPyro's map from unconstrained space onto a site's support."""
    try:
        return biject_to(message["fn"].support)
    except NotImplementedError:
        raise ModelError(
            f"Site {message['name']!r} has the support {message['fn'].support}, onto which no "
            "unconstrained space maps. Write it in other terms: for a direction, use "
            "handlers.reparam with ProjectedNormalReparam."
        ) from None


def log_prob(message: Message) -> Array:
    """A site's term of the log density, entry by entry, with any `handlers.scale` applied."""
    terms = message["fn"].log_prob(message["value"])
    if message["scale"] is not None:
        terms = message["scale"] * terms
    return jnp.asarray(terms)


def arrays(message: Message) -> dict[str, Array]:
    """A site's value by name. A deterministic dict or tuple gives each array as "site.key"."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(message["value"]):
        if isinstance(leaf, str):
            continue
        keys = [jax.tree_util.keystr((key,), simple=True) for key in path]
        name = ".".join([message["name"], *keys])
        found[name] = jnp.asarray(leaf if isinstance(leaf, Array) else checks.to_numpy(leaf))
    return found


def deterministic_values(messages: Mapping[str, Message]) -> dict[str, Array]:
    """The `arrays` of all the deterministic sites in a run."""
    found: dict[str, Array] = {}
    for message in messages.values():
        if message["type"] == "deterministic":
            found |= arrays(message)
    return found


def no_sampler(name: str) -> ModelError:
    """The error for a site that a prediction has to draw, and cannot."""
    return ModelError(
        f"Site {name!r} cannot be drawn, since its distribution is improper or has no sampler. "
        "Give it a distribution that has one."
    )


# Reading a distribution.


def layers(fn: Distribution) -> list[Distribution]:
    """A distribution and those that it wraps, outermost first."""
    return [fn, *layers(fn.base_dist)] if hasattr(fn, "base_dist") else [fn]


def is_discrete(fn: Distribution) -> bool:
    """Whether a distribution's values are whole numbers."""
    # The support can be None: a `Levy` loses it when a scan stacks its steps.
    return fn.support is not None and fn.support.is_discrete


def is_masked(fn: Distribution) -> bool:
    """Whether a mask removes some of a distribution's entries from the density."""
    return any(isinstance(layer, dist.MaskedDistribution) for layer in layers(fn))


def entry_support(fn: Distribution) -> Literal["real", "interval", ""]:
    """The support of each entry, if that is the whole line or a bounded interval."""
    support = getattr(fn.support, "base_constraint", fn.support)
    if support is constraints.real:
        return "real"
    if isinstance(support, type(constraints.interval(0, 1))):
        return "interval"
    return ""


def _has_sampler(fn: Distribution) -> bool:
    try:
        fn.sample(jax.random.key(0))
    except Exception:  # a sampler can be missing, or need a package that is not installed
        return False
    return True


# Finding a model's layout.


def read_layout(run: Run, *, subsampling: bool = False, predicting: bool = False) -> Layout:
    """Describe a model's sites. It is run on shapes alone, which compiles nothing.

    Args:
        run: The model.
        subsampling: Whether to admit subsampled plates, if they hold only observations.
        predicting: Whether to admit whatever can be run forward, even if it has no density to
            sample: any site that can be drawn, and data whose shape does not fit their site.
    """
    fill = _placeholder_if_undrawable if predicting else placeholder
    progress = _Progress(handlers.substitute(run, substitute_fn=fill))
    layouts: list[Layout] = []  # `eval_shape` can return nothing but arrays

    def describe_sites() -> None:
        messages = trace(progress)
        _check_subsampling(messages, subsampling)

        described = []
        for message in messages.values():
            progress.place = f"at site {message['name']!r}"
            described += _describe(message, progress.reversed_sites, predicting)
        layouts.append(Layout(tuple(described), _plate_depth(messages)))

    try:
        jax.eval_shape(describe_sites)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(checks.explain("The model", error, progress.place)) from error

    layout = layouts[0]
    if not layout.dim and not predicting:
        raise ModelError(
            "The model has no continuous latent site, so there is nothing to sample. "
            "Add a numpyro.sample statement without obs=."
        )
    return layout


class _Progress(handlers.Messenger):
    """Notes how far a run has got, for error messages, and which sites are in reversed scans."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.place = "before its first site"
        self.last_scan_is_reversed = False
        self.reversed_sites: set[str] = set()

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            # A scan's arguments are (f, init, xs, length, reverse). A cond has fewer.
            is_scan = len(msg["args"]) == 5
            self.last_scan_is_reversed = is_scan and msg["args"][-1]
        elif msg["type"] == "sample":
            self.place = f"at site {msg['name']!r}"
            if self.last_scan_is_reversed:
                self.reversed_sites.add(msg["name"])

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] in ("sample", "deterministic"):
            self.place = f"after site {msg['name']!r}"


def _placeholder_if_undrawable(message: Message) -> Array | None:
    is_undrawable = is_unobserved(message) and not _has_sampler(message["fn"])
    return placeholder(message) if is_undrawable else None


def _check_subsampling(messages: Mapping[str, Message], allowed: bool) -> None:
    plates_with_latents: set[str] = set()
    for message in filter(is_unobserved, messages.values()):
        plates_with_latents.update(plate.name for plate in message["cond_indep_stack"])

    for name, message in messages.items():
        if message["type"] != "plate":
            continue
        size, subsample_size = message["args"][:2]
        is_subsampled = subsample_size not in (None, size)
        if is_subsampled and (name in plates_with_latents or not allowed):
            raise ModelError(
                f"Plate {name!r} is subsampled, which makes the density random. "
                "Remove subsample_size."
            )


def _plate_depth(messages: Mapping[str, Message]) -> int:
    depth = 0
    for message in messages.values():
        for plate in message.get("cond_indep_stack", ()):
            depth = max(depth, -plate.dim)  # a plate's axis is counted from the right
    return depth


def _describe(message: Message, reversed_sites: set[str], predicting: bool) -> list[Site]:
    """The sites of one message: none for a plate, and several for a deterministic dict."""
    if message["type"] == "param":
        return [Site(message["name"], "param", shape=(), plates=())]
    if message["type"] == "deterministic":
        return [
            Site(name, "deterministic", value.shape, _plates(message, value.shape, event_dim=0))
            for name, value in arrays(message).items()
        ]
    if message["type"] == "sample":
        return [_describe_sample(message, message["name"] in reversed_sites, predicting)]
    return []


def _describe_sample(message: Message, is_reversed: bool, predicting: bool) -> Site:
    name = message["name"]
    fn = message["fn"]
    shape = jnp.shape(message["value"])
    site = Site(name, "latent", shape, _plates(message, shape, fn.event_dim), fn.event_dim)
    if STEP in message["infer"]:
        site = site._replace(scan=-1 if is_reversed else 1)

    if not predicting:
        log_prob(message)  # for its errors: this is where data of the wrong shape fail
    if message["is_observed"]:
        return site._replace(role="observed" if is_observation(message) else "factor")

    site = site._replace(prior=_kind_of_prior(message), reweighted=_is_reweighted(message))
    if predicting:
        return site._replace(role="discrete" if is_discrete(fn) else "latent")

    if isinstance(layers(fn)[-1], dist.Delta):
        raise ModelError(f"Site {name!r} has a Delta prior. Use numpyro.deterministic.")
    if fn.support.is_discrete:
        if not fn.has_enumerate_support:
            raise ModelError(
                f"Site {name!r} is a discrete latent that NumPyro cannot enumerate. "
                "Observe it, give it a finite support, or sum it out yourself."
            )
        return site._replace(role="discrete")

    has_location_and_scale = isinstance(unwrapped(fn), LOCATION_SCALE + CORRELATED)
    return site._replace(
        unconstrained_shape=tuple(bijection(message).inverse_shape(shape)),
        location_scale=site.prior == "drawable" and has_location_and_scale,
        support=entry_support(fn),
    )


def _plates(message: Message, shape: tuple[int, ...], event_dim: int) -> tuple[str | None, ...]:
    """The plate along each axis of a value. An axis of another length is only broadcast to it."""
    num_batch_axes = len(shape) - event_dim
    by_axis = {num_batch_axes + plate.dim: plate for plate in message.get("cond_indep_stack", ())}
    return tuple(
        by_axis[axis].name if axis in by_axis and by_axis[axis].size == length else None
        for axis, length in enumerate(shape)
    )


def _kind_of_prior(message: Message) -> PriorKind:
    fn = message["fn"]
    if message["scale"] is not None or isinstance(layers(fn)[-1], dist.ImproperUniform):
        return "other"
    if is_masked(fn):
        return "masked"
    if _has_sampler(fn):
        return "drawable"
    is_from_numpyro = all(type(layer).__module__.startswith("numpyro.") for layer in layers(fn))
    return "normalised" if is_from_numpyro else "other"


def _is_reweighted(message: Message) -> bool:
    masks = [getattr(layer, "_mask", None) for layer in layers(message["fn"])]
    return message["scale"] is not None or any(mask is False for mask in masks)
