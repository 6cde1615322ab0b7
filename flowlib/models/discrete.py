"""Discrete latents: summed out of the density by NumPyro, and drawn afterwards.

To draw them, each value of each entry gets a log weight of its own, a tilt. The gradient of the
summed density in a tilt is that value's posterior probability, and a very low tilt on every value
but one fixes an entry. So entries are drawn in batches, each given those before it, from their
exact conditionals and with no knowledge of how NumPyro does the sum.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.infer.util import log_density

from flowlib.models import sites
from flowlib.models.errors import ModelError
from flowlib.models.sites import Layout, Message

EXCLUDED = -1e20  # a tilt that rules a value out; −inf would make the gradient NaN
EARLIER = "_PREV_"  # NumPyro's prefix for the first steps of a scan, once for each step from last


def summed_out(
    run: sites.Run, layout: Layout, tilts: Mapping[str, Array] | None = None
) -> tuple[Array, dict[str, Message]]:
    """The log density of a model whose continuous latents have values, and its messages."""
    with sites.model_lock, handlers.block():
        if not layout.having("discrete"):
            return log_density(sites.prepared(run), (), {}, {})
        from numpyro.contrib import funsor  # slow to import

        enumerated = funsor.enum(funsor.config_enumerate(run), -layout.plate_depth - 1)
        return funsor.log_density(sites.prepared(_Tilt(enumerated, layout, tilts)), (), {}, {})


def check_plates(run: sites.Run) -> None:
    """NumPyro's own check, without which one label would be summed out once for every row."""

    def look() -> None:
        messages = sites.trace(handlers.substitute(run, substitute_fn=sites.placeholder))
        try:
            numpyro.util._validate_model(messages, plate_warning="error")
        except ValueError as error:
            raise ModelError(
                f"{str(error).partition('. You')[0]}. In a model with discrete latents, put every "
                "batch of rows in a numpyro.plate, or mark it with .to_event(1)."
            ) from None

    jax.eval_shape(look)


def supports(run: sites.Run, layout: Layout) -> dict[str, tuple[int, int]]:
    """The least value of each discrete latent, and how many values it has."""
    found: dict[str, tuple[int, int]] = {}

    def note(message: Message) -> Any:
        if sites.is_unobserved(message) and message["fn"].support.is_discrete:
            with jax.ensure_compile_time_eval():
                values = np.ravel(message["fn"].enumerate_support(expand=False))
            found[message["name"]] = int(values[0]), len(values)
        return sites.placeholder(message)

    jax.eval_shape(lambda: sites.trace(handlers.substitute(run, substitute_fn=note)) and None)
    return {site.name: found[site.name] for site in layout.having("discrete")}


def turns(layout: Layout, memory: int) -> dict[str, np.ndarray]:
    """For each entry of each discrete latent, the batch in which it is drawn.

    Entries along a plate are independent once the sites with fewer plates are known. Steps of a
    scan are independent once the `memory` steps that end each stretch between them are known, so
    each round of batches draws the midpoints of the stretches that are left.
    """
    found, taken = {}, 0
    ordered = sorted(layout.having("discrete"), key=lambda site: sum(map(bool, site.plates)))
    scanned = [site for site in ordered if site.scan]
    depth = min((sum(map(bool, site.plates)) for site in scanned), default=np.inf)
    for site in (site for site in ordered if not site.scan):
        if sum(map(bool, site.plates)) <= depth:
            found[site.name], taken = np.full(site.shape, taken), taken + 1
    for index, site in enumerate(scanned):
        block, within = np.divmod(np.arange(site.shape[0]), memory)
        halvings = np.log2((block + 1) & -(block + 1)).astype(int)
        rounds = memory * (halvings.max() - halvings) + within
        by_step = taken + len(scanned) * rounds + index
        found[site.name] = np.broadcast_to(by_step, site.shape[::-1]).T
    taken = 1 + max((int(turn.max()) for turn in found.values()), default=-1)
    for site in (site for site in ordered if site.name not in found):
        found[site.name], taken = np.full(site.shape, taken), taken + 1
    return found


def memory_of(messages: Mapping[str, Message]) -> int:
    """How many earlier steps a step of any enumerated scan can depend on."""
    unrolled = max(name.count(EARLIER) for name in messages)
    return max(1, (unrolled + 1) // 2)


def draw(
    total: Callable[[dict[str, Array]], Array],
    sizes: Mapping[str, int],
    turns: Mapping[str, Array],
    key: Array,
    blindly: Array,
) -> tuple[dict[str, Array], Array]:
    """The index of each entry's value in one joint draw, and the log density with all fixed.

    `total` is the summed log density, given tilts. With `blindly`, every value is as likely.
    """
    keys = dict(zip(sizes, jax.random.split(key, len(sizes)), strict=True))
    noise = {
        name: jax.random.gumbel(keys[name], (*turns[name].shape, sizes[name])) for name in keys
    }

    def step(turn: Array, state: tuple[dict[str, Array], Array]) -> tuple[dict[str, Array], Array]:
        tilts = dict(state[0])
        value, chances = jax.value_and_grad(total)(tilts)
        for name, chance in chances.items():
            # A NaN comes from a value that is impossible, at which a sum has only −inf terms.
            log_chance = jnp.where(blindly, 0, jnp.log(jnp.nan_to_num(chance).clip(0)))
            chosen = jnp.argmax(log_chance + noise[name], axis=-1)
            now = (turns[name] == turn)[..., None]
            tilts[name] = jnp.where(now, _fixing(chosen, sizes[name]), tilts[name])
        return tilts, value

    last = jnp.max(jnp.stack([turn.max() for turn in turns.values()]))
    start = jax.tree.map(jnp.zeros_like, noise), jnp.zeros(())
    tilts, value = jax.lax.fori_loop(0, last + 2, step, start)  # one more turn gives the density
    return {name: jnp.argmax(tilt, axis=-1) for name, tilt in tilts.items()}, value


def _fixing(index: Array, size: int) -> Array:
    """The tilts that leave each entry only the value of this index."""
    return jnp.where(index[..., None] == jnp.arange(size), 0.0, EXCLUDED)


def pointwise(messages: Mapping[str, Message], layout: Layout) -> dict[str, Array]:
    """Each observation's log-likelihood, where it has one once discrete sites are summed out.

    It has one if every label that it depends on belongs to its own row, and to no other site.
    """
    observed, discrete = layout.having("observed"), layout.having("discrete")
    if not discrete:
        return {site.name: sites.log_prob(messages[site.name]) for site in observed}
    labels = {site.name for site in discrete}
    reads = {
        name: labels.intersection(message["infer"]["dim_to_name"].values())
        for name, message in messages.items()
        if message["type"] == "sample"
    }
    found = {}
    for site in (site for site in observed if not site.scan):
        message, parents = messages[site.name], _linked(reads, site.name)
        others = {name for name in reads if reads[name] & parents} - parents - {site.name}
        rows = {frozenset(messages[name]["cond_indep_stack"]) for name in [site.name, *parents]}
        if others or len(rows) > 1 or any(layout[name].scan for name in parents):
            continue
        prior = sum((_unscaled(messages[name]) for name in parents), jnp.zeros(()))
        marginal = _sum_labels(prior + _unscaled(message), layout) - _sum_labels(prior, layout)
        found[site.name] = marginal * (1 if message["scale"] is None else message["scale"])
    return found


def _linked(reads: Mapping[str, set[str]], name: str) -> set[str]:
    """The labels that a site reads, and those that they read in turn."""
    found = set(reads[name])
    while more := set().union(*(reads[label] for label in found)) - found:
        found |= more
    return found


def _unscaled(message: Message) -> Array:
    return message["fn"].log_prob(message["value"])


def _sum_labels(terms: Array, layout: Layout) -> Array:
    return jax.nn.logsumexp(terms, tuple(range(max(terms.ndim - layout.plate_depth, 0))))


class _Tilt(handlers.Messenger):
    """Give enumerated sites their true values, and add any tilts to their log densities."""

    def __init__(self, run: sites.Run, layout: Layout, tilts: Mapping[str, Array] | None) -> None:
        super().__init__(run)
        self.layout, self.tilts = layout, tilts
        self.unrolled: dict[str, int] = {}

    def process_message(self, msg: Message) -> None:
        if not sites.is_unobserved(msg) or not msg["fn"].support.is_discrete:
            return
        name = msg["name"].replace(EARLIER, "")
        site, index = self.layout[name], msg["value"]
        if not site.scan:  # NumPyro counts from zero, wherever the support starts
            msg["value"] = index + getattr(msg["fn"].support, "lower_bound", 0)
        if self.tilts is None:
            return
        tilt = self.tilts[name]
        if site.scan:
            tilt = self._steps(name, tilt, msg)
        msg["fn"] = _Tilted(msg["fn"], jnp.sum(tilt * jax.nn.one_hot(index, tilt.shape[-1]), -1))

    def _steps(self, name: str, tilt: Array, msg: Message) -> Array:
        """The tilts for one of a scan's first steps, or for the rest, whose time axis is first."""
        done = self.unrolled.get(name, 0)
        if msg["name"] != name:
            self.unrolled[name] = done + 1
            return tilt[done]
        gap = max(len(msg["fn"].batch_shape), jnp.ndim(msg["value"])) - (tilt.ndim - 1)
        return jnp.expand_dims(tilt[done:], tuple(range(1, 1 + gap)))


class _Tilted(dist.Distribution):
    """A distribution whose log density, at the values being enumerated, has a term added."""

    def __init__(self, base: Any, term: Array) -> None:
        self.base, self.term = base, term
        super().__init__(base.batch_shape, base.event_shape, validate_args=False)

    @property
    def support(self) -> Any:  # type: ignore[override]
        return self.base.support

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return self.base.log_prob(value) + self.term
