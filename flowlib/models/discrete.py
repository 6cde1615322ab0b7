"""Discrete latents: summed out of the density by NumPyro, and drawn afterwards.

A *label* is one entry of a discrete latent, such as one row's component in a mixture.

To draw the labels, an *offset* is added to the log prior of each value of each label. That serves
two ends:

- The gradient of the summed log density in an offset is that value's posterior probability.
- A very low offset on every value but one fixes a label, and so conditions on it.

So the labels are drawn in *stages*, each given those before it. The draws are from the exact
conditionals, and need no knowledge of how NumPyro does the sum.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint
from numpyro.infer.util import log_density

from flowlib.models import sites
from flowlib.models.errors import ModelError
from flowlib.models.sites import Layout, Message, Site
from flowlib.runtime.arrays import AnyArray

EXCLUDED = -1e20  # an offset that rules a value out; −inf would make the gradient NaN

UNROLLED = "_PREV_"
"""NumPyro unrolls the first steps of an enumerated scan, and repeats this prefix on their sites."""

Offsets = dict[str, Array]
"""For each discrete latent, an array of its shape with one more axis, for the possible values."""


class Support(NamedTuple):
    """The consecutive whole numbers that a discrete latent can take."""

    low: int
    """The least of them."""
    size: int
    """How many there are."""


def summed_out(
    run: sites.Run, layout: Layout, offsets: Offsets | None = None
) -> tuple[Array, dict[str, Message]]:
    """The log density of a model whose continuous latents have values, and its messages."""
    with sites.model_lock, handlers.block():
        if not layout.having("discrete"):
            return log_density(sites.prepared(run), (), {}, {})
        from numpyro.contrib import funsor  # slow to import

        first_free_axis = -layout.plate_depth - 1
        enumerated = funsor.enum(funsor.config_enumerate(run), first_free_axis)
        with_offsets = _AddOffsets(enumerated, layout, offsets)
        return funsor.log_density(sites.prepared(with_offsets), (), {}, {})


def check_plates(run: sites.Run) -> None:
    """Refuse batches outside plates, with which a label would be summed out once for every row."""

    def validate() -> None:
        messages = sites.trace(sites.with_placeholders(run))
        try:
            numpyro.util._validate_model(messages, plate_warning="error")
        except ValueError as error:
            without_advice, _, _ = str(error).partition(". You")
            raise ModelError(
                f"{without_advice}. In a model with discrete latents, put every batch of rows in a "
                "numpyro.plate, or mark it with .to_event(1)."
            ) from None

    jax.eval_shape(validate)


def supports(run: sites.Run, layout: Layout) -> dict[str, Support]:
    """The support of each discrete latent."""
    found: dict[str, Support] = {}

    def record(message: Message) -> Array | None:
        if sites.is_discrete_latent(message):
            with jax.ensure_compile_time_eval():
                values = np.ravel(message["fn"].enumerate_support(expand=False))
            found[message["name"]] = Support(low=int(values[0]), size=len(values))
        return sites.placeholder(message)

    def run_once() -> None:
        sites.trace(handlers.substitute(run, substitute_fn=record))

    jax.eval_shape(run_once)
    return {name: found[name] for name in layout.names("discrete")}


# Drawing the labels.


def markov_order(messages: Mapping[str, Message]) -> int:
    """How many earlier steps a step of any enumerated scan can depend on."""
    num_unrolled = max(name.count(UNROLLED) for name in messages)  # 2·order − 1
    return max(1, (num_unrolled + 1) // 2)


def stages(layout: Layout, order: int) -> dict[str, np.ndarray]:
    """The stage in which each label is drawn, by site.

    Each stage costs one gradient, so there should be few. But the labels in one stage must be
    independent, given those of earlier stages. Labels along a plate are so once the sites in fewer
    plates are known. So sites go in order of their number of plates, and each needs one stage,
    unless it is in a scan.

    Args:
        layout: The model's sites.
        order: The `markov_order` of its scans.
    """
    ordered = sorted(layout.having("discrete"), key=_num_plates)
    in_scans = [site for site in ordered if site.scan]
    others = [site for site in ordered if not site.scan]
    plates_of_scans = min(map(_num_plates, in_scans), default=np.inf)
    before_scans = [site for site in others if _num_plates(site) <= plates_of_scans]
    after_scans = [site for site in others if _num_plates(site) > plates_of_scans]

    found = {site.name: np.full(site.shape, stage) for stage, site in enumerate(before_scans)}

    # The sites in scans alternate, since one step of each can depend on the same step of another.
    for index, site in enumerate(in_scans):
        rounds = _bisection_rounds(site.shape[0], order)
        by_step = len(before_scans) + len(in_scans) * rounds + index
        found[site.name] = np.broadcast_to(by_step, site.shape[::-1]).T

    last_stage = max((int(stage.max()) for stage in found.values()), default=-1)
    for stage, site in enumerate(after_scans, start=last_stage + 1):
        found[site.name] = np.full(site.shape, stage)
    return found


def _num_plates(site: Site) -> int:
    return sum(map(bool, site.plates))


def _bisection_rounds(num_steps: int, order: int) -> np.ndarray:
    """The round in which each step of a Markov chain is drawn.

    A known block of `order` consecutive steps makes the stretches on its two sides independent. So
    the middle blocks of all the stretches that are left can be drawn together, and the number of
    rounds grows as the logarithm of the chain's length.
    """
    block, within_block = np.divmod(np.arange(num_steps), order)
    # Counting from 1, the more often 2 divides a block's number, the earlier it is a midpoint.
    number = block + 1
    level = np.log2(number & -number).astype(int)
    return order * (level.max() - level) + within_block


def draw(
    total: Callable[[Offsets], Array],
    sizes: Mapping[str, int],
    stages: Mapping[str, AnyArray],
    key: Array,
    uniformly: Array,
) -> tuple[dict[str, Array], Array]:
    """One joint draw of all the labels.

    Args:
        total: The summed log density, as a function of the offsets.
        sizes: How many values each discrete latent has.
        stages: The stage of each label.
        key: A JAX key.
        uniformly: Whether to make every value equally likely, and so ignore the posterior.

    Returns:
        The index of each label's value in its support, and the log density with all of them fixed.
    """
    # The Gumbel-max trick: the largest of log probability plus noise is a categorical draw.
    keys = jax.random.split(key, len(sizes))
    noise = {
        name: jax.random.gumbel(site_key, (*stages[name].shape, sizes[name]))
        for name, site_key in zip(sizes, list(keys), strict=True)
    }

    def draw_stage(stage: Array, state: tuple[Offsets, Array]) -> tuple[Offsets, Array]:
        offsets, _ = state
        value, probabilities = jax.value_and_grad(total)(offsets)

        updated = {}
        for name, probability in probabilities.items():
            # A NaN comes from a value that is impossible, at which a sum has only −inf terms.
            log_probability = jnp.log(jnp.nan_to_num(probability).clip(0))
            chosen = jnp.argmax(jnp.where(uniformly, 0, log_probability) + noise[name], axis=-1)
            is_due = (stages[name] == stage)[..., None]
            updated[name] = jnp.where(is_due, _fixing(chosen, sizes[name]), offsets[name])
        return updated, value

    # One more iteration, after the last stage, gives the density with every label fixed.
    last_stage = jnp.max(jnp.stack([stage.max() for stage in stages.values()]))
    start = jax.tree.map(jnp.zeros_like, noise), jnp.zeros(())
    offsets, value = jax.lax.fori_loop(0, last_stage + 2, draw_stage, start)
    return {name: jnp.argmax(offset, axis=-1) for name, offset in offsets.items()}, value


def _fixing(index: Array, size: int) -> Array:
    """The offsets that leave each label only the value of this index."""
    return jnp.where(index[..., None] == jnp.arange(size), 0.0, EXCLUDED)


class _AddOffsets(handlers.Messenger):
    """Gives enumerated sites their true values, and adds any offsets to their log priors."""

    def __init__(self, run: sites.Run, layout: Layout, offsets: Offsets | None) -> None:
        super().__init__(run)
        self.layout = layout
        self.offsets = offsets
        self.num_unrolled: dict[str, int] = {}

    def process_message(self, msg: Message) -> None:
        if not sites.is_discrete_latent(msg):
            return
        name = msg["name"].replace(UNROLLED, "")
        site = self.layout[name]

        index = msg["value"]
        if not site.scan:  # NumPyro counts from zero, wherever the support starts
            msg["value"] = index + getattr(msg["fn"].support, "lower_bound", 0)
        if self.offsets is None:
            return

        offset = self.offsets[name]
        if site.scan:
            offset = self._for_these_steps(name, offset, msg)
        at_index = jnp.sum(offset * jax.nn.one_hot(index, offset.shape[-1]), -1)
        msg["fn"] = _WithOffset(msg["fn"], at_index)

    def _for_these_steps(self, name: str, offset: Array, msg: Message) -> Array:
        """The offsets for a message from a scan: of one unrolled step, or of all the later ones."""
        num_unrolled = self.num_unrolled.get(name, 0)
        if msg["name"] != name:
            self.num_unrolled[name] = num_unrolled + 1
            return offset[num_unrolled]

        # The later steps come with time as their first axis, and then the axes of enumeration.
        num_axes = max(len(msg["fn"].batch_shape), jnp.ndim(msg["value"]))
        num_missing = num_axes - (offset.ndim - 1)
        return jnp.expand_dims(offset[num_unrolled:], tuple(range(1, 1 + num_missing)))


class _WithOffset(Distribution):
    """A distribution whose log density, at the values being enumerated, has a term added."""

    def __init__(self, base: Distribution, offset: Array) -> None:
        self.base = base
        self.offset = offset
        super().__init__(base.batch_shape, base.event_shape, validate_args=False)

    @property
    def support(self) -> Constraint:  # type: ignore[override]
        return self.base.support

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        return self.base.log_prob(value) + self.offset


# The pointwise log-likelihood.


def pointwise(messages: Mapping[str, Message], layout: Layout) -> dict[str, Array]:
    """Each observation's log-likelihood, where it has one once discrete sites are summed out.

    It has one if every label that it depends on belongs to its row alone, and no other site depends
    on that label. Otherwise the marginal likelihood is not a product over rows.
    """
    observed = layout.having("observed")
    discrete = set(layout.names("discrete"))
    if not discrete:
        return {site.name: sites.log_prob(messages[site.name]) for site in observed}

    # For each site, the discrete latents along whose axes of enumeration its term varies.
    depends_on = {
        name: discrete.intersection(message["infer"]["dim_to_name"].values())
        for name, message in messages.items()
        if message["type"] == "sample"
    }

    found = {}
    for site in observed:
        if site.scan:
            continue
        ancestors = _ancestors(depends_on, site.name)
        family = {site.name, *ancestors}
        is_shared = any(depends_on[name] & ancestors for name in depends_on.keys() - family)
        plates = {frozenset(messages[name]["cond_indep_stack"]) for name in family}
        if is_shared or len(plates) > 1 or any(layout[name].scan for name in ancestors):
            continue

        # Dividing by the sum of the prior allows for masked labels, whose priors do not sum to 1.
        message = messages[site.name]
        log_prior = sum((_unscaled(messages[name]) for name in sorted(ancestors)), jnp.zeros(()))
        log_joint = log_prior + _unscaled(message)
        marginal = _sum_over_labels(log_joint, layout) - _sum_over_labels(log_prior, layout)
        scale = 1 if message["scale"] is None else message["scale"]
        found[site.name] = marginal * scale
    return found


def _ancestors(depends_on: Mapping[str, set[str]], name: str) -> set[str]:
    """The discrete latents that a site depends on, directly or through others."""
    ancestors = set(depends_on[name])
    while True:
        their_parents = set().union(*(depends_on[ancestor] for ancestor in ancestors))
        if their_parents <= ancestors:
            return ancestors
        ancestors |= their_parents


def _unscaled(message: Message) -> Array:
    return message["fn"].log_prob(message["value"])


def _sum_over_labels(log_terms: Array, layout: Layout) -> Array:
    """Log-sum-exp over the axes of enumeration, which lie to the left of the plates' axes."""
    num_axes = max(log_terms.ndim - layout.plate_depth, 0)
    return jax.nn.logsumexp(log_terms, tuple(range(num_axes)))
