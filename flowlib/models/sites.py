"""Running a NumPyro model, and describing the sites that it has."""

import dataclasses
import math
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from flowlib.models.charts import CORRELATED, LOCATION_SCALE, unwrapped
from flowlib.models.errors import ModelError
from flowlib.runtime import checks

# NumPyro keeps one stack of handlers for the whole process, so two threads that run models at
# once corrupt each other's traces. Hold this lock around any NumPyro call in threaded code.
model_lock = threading.RLock()

Run = Callable[[], Any]  # a model with its arguments filled in
Message = dict[str, Any]  # what NumPyro's handlers are told of a site
STEP = "_scan_current_index"  # under this key NumPyro's scan tells a site which step it is in


class Site(NamedTuple):
    """What one run of the model showed about a site."""

    name: str
    role: str  # "latent", "discrete", "observed", "factor", "deterministic" or "param"
    shape: tuple[int, ...]
    plates: tuple[str | None, ...]  # the plate along each axis, if any
    event_dim: int = 0  # the last axes, whose entries are drawn together
    scan: int = 0  # 1 if its first axis is the steps of a scan, and −1 if that runs in reverse
    free_shape: tuple[int, ...] = ()  # a latent's shape when unconstrained
    prior: str = ""  # a latent's: "drawable", "normalised" (but with no sampler), "masked", "other"
    reweighted: bool = False  # whether that prior's density is scaled, or masked out altogether
    location_scale: bool = False  # whether that prior is a fixed one, shifted and scaled
    support: str = ""  # "real" or "interval" if that is a latent's support, entry by entry

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A model's sites in order, and where each latent lies in the flat vector."""

    sites: tuple[Site, ...]
    plate_depth: int

    def __getitem__(self, name: str) -> Site:
        return next(site for site in self.sites if site.name == name)

    def having(self, *roles: str) -> list[Site]:
        return [site for site in self.sites if site.role in roles]

    def imputed(self) -> list[str]:
        """The sites that were written with `obs_mask`.

        NumPyro makes three sites of each: "y_observed", a masked latent "y_unobserved", and the
        deterministic "y" that takes each entry from one or the other.
        """
        observed = {site.name for site in self.having("observed")}
        masked = {site.name for site in self.sites if site.prior in ("masked", "other")}
        return [
            site.name
            for site in self.having("deterministic")
            if f"{site.name}_observed" in observed and f"{site.name}_unobserved" in masked
        ]

    def imputed_latents(self) -> set[str]:
        """The latents that hold the missing entries of the `imputed` sites."""
        return {f"{name}_unobserved" for name in self.imputed()}

    @property
    def dim(self) -> int:
        return sum(math.prod(site.free_shape) for site in self.having("latent"))

    def split(self, x: Any) -> dict[str, Any]:
        """Each latent's part of points shaped (..., dim)."""
        parts, start = {}, 0
        for site in self.having("latent"):
            stop = start + math.prod(site.free_shape)
            parts[site.name] = x[..., start:stop].reshape(x.shape[:-1] + site.free_shape)
            start = stop
        return parts

    def pack(self, values: Mapping[str, Any]) -> Any:
        """The latents' constrained values, side by side along a last axis."""
        xp: Any = jnp if checks.is_traced(values) else np
        parts = []
        for site in self.having("latent"):
            value = xp.asarray(values[site.name])
            parts.append(value.reshape(*value.shape[: value.ndim - len(site.shape)], site.size))
        return xp.concatenate(parts, axis=-1)

    def unpack(self, packed: Any) -> dict[str, Any]:
        """The inverse of `pack`."""
        parts, start = {}, 0
        for site in self.having("latent"):
            own = packed[..., start : start + site.size]
            parts[site.name], start = own.reshape(packed.shape[:-1] + site.shape), start + site.size
        return parts

    def positions(self) -> dict[str, np.ndarray]:
        """The place in the flat vector of each entry of each latent."""
        return self.split(np.arange(self.dim))


def read_layout(run: Run, *, subsampling: bool = False, predicting: bool = False) -> Layout:
    """Run the model abstractly, which compiles nothing, and describe its sites.

    `subsampling` admits subsampled plates that hold observations alone. `predicting` admits
    whatever can be run forward: any site that can be drawn, and data that do not fit their site.
    """
    found: list[Layout] = []
    fill = _placeholder_if_undrawable if predicting else placeholder
    watch = _Watch(handlers.substitute(run, substitute_fn=fill))

    def look() -> None:
        messages = trace(watch)
        _check_subsampling(messages, subsampling)
        described = []
        for message in messages.values():
            watch.place = f"at site {message['name']!r}"
            described += _describe(message, watch.reversed, predicting)
        frames = [frame for m in messages.values() for frame in m.get("cond_indep_stack", ())]
        found.append(Layout(tuple(described), max((-frame.dim for frame in frames), default=0)))

    try:
        jax.eval_shape(look)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(checks.explain("The model", error, watch.place)) from error
    if not found[0].dim and not predicting:
        raise ModelError(
            "The model has no continuous latent site, so there is nothing to sample. "
            "Add a numpyro.sample statement without obs=."
        )
    return found[0]


def prepared(run: Run, key: Any = 0) -> Run:
    """The model with a seed, and with its data as JAX arrays."""
    return handlers.seed(_FixedKeys(_DataToJax(run)), key)


def trace(run: Run, key: Any = 0) -> dict[str, Message]:
    """The message of every site, from one run."""
    with model_lock, handlers.block():
        return handlers.trace(prepared(run, key)).get_trace()


def is_unobserved(message: Message) -> bool:
    """Whether a message is that of a latent, discrete or not."""
    return message["type"] == "sample" and not message["is_observed"]


def is_observation(message: Message) -> bool:
    """Whether a message is that of an observed site, other than a factor."""
    if message["type"] != "sample" or not message["is_observed"]:
        return False
    return not isinstance(layers(message["fn"])[-1], dist.Unit)


def owner(name: str, candidates: Iterable[str]) -> str | None:
    """The site that a helper site of this name was made for, by a handler that was visiting it.

    A scope adds its prefix again to a site that is made inside it, and the first steps of an
    enumerated scan have a prefix of their own. So the owner's name is the end of the helper's.
    """
    return max(filter(name.endswith, candidates), key=len, default=None)


def no_sampler(name: str) -> ModelError:
    """The error for a site that a prediction has to draw, and cannot."""
    return ModelError(
        f"Site {name!r} cannot be drawn, since its distribution is improper or has no sampler. "
        "Give it a distribution that has one."
    )


def placeholder(message: Message) -> Any:
    """A value for a continuous latent that needs no draw, since improper priors have none."""
    if not is_unobserved(message) or message["fn"].support.is_discrete:
        return None
    transform = bijection(message)
    shape = tuple(message["kwargs"]["sample_shape"]) + message["fn"].shape()
    return transform(jnp.zeros(transform.inverse_shape(shape)))


def bijection(message: Message) -> Any:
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
    """A site's term of the log density, entry by entry."""
    found = message["fn"].log_prob(message["value"])
    return jnp.asarray(found if message["scale"] is None else message["scale"] * found)


def layers(fn: Any) -> list[Any]:
    """A distribution and those that it wraps, outermost first."""
    return [fn, *layers(fn.base_dist)] if hasattr(fn, "base_dist") else [fn]


def is_discrete(fn: dist.Distribution) -> bool:
    """Whether a distribution's values are whole numbers. A scan's `Levy` has lost its support."""
    return fn.support is not None and fn.support.is_discrete


def is_masked(fn: dist.Distribution) -> bool:
    """Whether a mask removes some of a distribution's entries from the density."""
    return any(isinstance(layer, dist.MaskedDistribution) for layer in layers(fn))


def arrays(message: Message) -> dict[str, Array]:
    """A site's value by name. A deterministic dict or tuple gives each array as "site.key"."""
    leaves = jax.tree.leaves_with_path(message["value"])
    return {
        ".".join([message["name"], *(jax.tree_util.keystr((k,), simple=True) for k in path)]): (
            jnp.asarray(leaf if isinstance(leaf, Array) else checks.to_numpy(leaf))
        )
        for path, leaf in leaves
        if not isinstance(leaf, str)
    }


class _DataToJax(handlers.Messenger):
    """NumPyro checks NumPy data with NumPy, which fails on a support that depends on a latent."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["is_observed"] and not isinstance(msg["value"], Array):
            if np.ma.isMaskedArray(msg["value"]) and msg["value"].mask.any():
                raise ModelError(
                    f"Site {msg['name']!r} observes a masked array, whose mask NumPyro ignores. "
                    "Drop those rows, or use numpyro.handlers.mask."
                )
            msg["value"] = jnp.asarray(checks.to_numpy(msg["value"]))
        if msg["type"] == "control_flow":  # a scan indexes what it is conditioned on by its counter
            stack = msg["kwargs"]["substitute_stack"]
            stack[:] = [(kind, _as_jax(data)) for kind, data in stack]


def _as_jax(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    return {k: jnp.asarray(v) if isinstance(v, np.ndarray) else v for k, v in data.items()}


class _FixedKeys(handlers.Messenger):
    """Give a `param` with a random start the same key in every run, whatever else is drawn."""

    def __enter__(self) -> Any:
        self.count = 0
        return super().__enter__()

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None and msg["kwargs"]["rng_key"] is None:
            self.count += 1
            msg["value"] = jax.random.key(self.count)


class _Watch(handlers.Messenger):
    """Notes how far a run has got, for error messages, and which sites are in reversed scans."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.place, self.backwards = "before its first site", False
        self.reversed: set[str] = set()

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            self.backwards = len(msg["args"]) == 5 and msg["args"][4]
        elif msg["type"] == "sample":
            self.place = f"at site {msg['name']!r}"
            if self.backwards:
                self.reversed.add(msg["name"])

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] in ("sample", "deterministic"):
            self.place = f"after site {msg['name']!r}"


def _check_subsampling(messages: dict[str, Message], allowed: bool) -> None:
    latents = filter(is_unobserved, messages.values())
    with_latents = {frame.name for message in latents for frame in message["cond_indep_stack"]}
    for name, message in messages.items():
        if message["type"] != "plate" or message["args"][1] in (None, message["args"][0]):
            continue
        if name in with_latents or not allowed:
            raise ModelError(
                f"Plate {name!r} is subsampled, which makes the density random. "
                "Remove subsample_size."
            )


def _describe(message: Message, reversed_sites: set[str], predicting: bool) -> list[Site]:
    name = message["name"]
    if message["type"] == "param":
        return [Site(name, "param", (), ())]
    if message["type"] == "deterministic":
        return [
            Site(own, "deterministic", value.shape, _plates(message, value.shape, 0))
            for own, value in arrays(message).items()
        ]
    if message["type"] != "sample":
        return []
    fn, shape = message["fn"], jnp.shape(message["value"])
    scan = 0 if STEP not in message["infer"] else -1 if name in reversed_sites else 1
    site = Site(name, "latent", shape, _plates(message, shape, fn.event_dim), fn.event_dim, scan)
    if not predicting:
        log_prob(message)  # a model can fail as late as this
    if message["is_observed"]:
        return [site._replace(role="observed" if is_observation(message) else "factor")]
    site = site._replace(prior=_kind_of_prior(message), reweighted=_is_reweighted(message))
    if predicting:
        return [site._replace(role="discrete" if is_discrete(fn) else "latent")]
    if isinstance(layers(fn)[-1], dist.Delta):
        raise ModelError(f"Site {name!r} has a Delta prior. Use numpyro.deterministic.")
    if fn.support.is_discrete:
        if not fn.has_enumerate_support:
            raise ModelError(
                f"Site {name!r} is a discrete latent that NumPyro cannot enumerate. "
                "Observe it, give it a finite support, or sum it out yourself."
            )
        return [site._replace(role="discrete")]
    free_shape = tuple(bijection(message).inverse_shape(shape))
    scalable = site.prior == "drawable" and isinstance(unwrapped(fn), LOCATION_SCALE + CORRELATED)
    support = getattr(fn.support, "base_constraint", fn.support)
    is_interval = isinstance(support, type(constraints.interval(0, 1)))
    kind = "real" if support is constraints.real else "interval" if is_interval else ""
    return [site._replace(free_shape=free_shape, location_scale=scalable, support=kind)]


def _plates(message: Message, shape: tuple[int, ...], event_dim: int) -> tuple[str | None, ...]:
    batch = len(shape) - event_dim
    frames = {batch + frame.dim: frame for frame in message.get("cond_indep_stack", ())}
    return tuple(
        frames[axis].name if axis in frames and frames[axis].size == length else None
        for axis, length in enumerate(shape)
    )


def _kind_of_prior(message: Message) -> str:
    wrapped = layers(message["fn"])
    if message["scale"] is not None or isinstance(wrapped[-1], dist.ImproperUniform):
        return "other"
    if is_masked(message["fn"]):
        return "masked"
    if _has_sampler(message["fn"]):
        return "drawable"
    is_numpyros = all(type(layer).__module__.startswith("numpyro.") for layer in wrapped)
    return "normalised" if is_numpyros else "other"


def _is_reweighted(message: Message) -> bool:
    masks = [getattr(layer, "_mask", None) for layer in layers(message["fn"])]
    return message["scale"] is not None or any(mask is False for mask in masks)


def _has_sampler(fn: dist.Distribution) -> bool:
    try:
        fn.sample(jax.random.key(0))
    except Exception:  # a sampler can be missing, or need a package that is not installed
        return False
    return True


def _placeholder_if_undrawable(message: Message) -> Array | None:
    is_undrawable = is_unobserved(message) and not _has_sampler(message["fn"])
    return placeholder(message) if is_undrawable else None
