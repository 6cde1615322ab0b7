"""Drawing a model's discrete latents, given draws of its continuous ones."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro import handlers

from flowlib.models import discrete, guards, sequential, sites
from flowlib.models.model import Model
from flowlib.models.program import Program, shape_of
from flowlib.runtime import checks

PRIOR_TOTAL = "_flowlib_prior_total"  # ends the name of a helper site
ROUNDING = 1e-3  # nats


class Enumeration(eqx.Module):
    """A model's summed density as a function of tilts, and the order in which entries are drawn."""

    program: Program
    turns: dict[str, Any]
    lows: dict[str, Any]
    """The least value of each discrete latent."""
    sizes: tuple[tuple[str, int], ...] = eqx.field(static=True)

    @staticmethod
    def of(model: Model) -> "Enumeration":
        layout, memory = model.layout, []
        supports = discrete.supports(model.run, layout)

        def total(latents: dict[str, Array], tilts: dict[str, Array]) -> dict[str, Any]:
            value, messages = discrete.summed_out(model.substituted(latents), layout, tilts)
            memory.append(discrete.memory_of(messages))
            return {"total": value}

        sizes = {name: size for name, (_, size) in supports.items()}
        tilts = {name: shape_of([*layout[name].shape, size]) for name, size in sizes.items()}
        program = Program(total, model.examples("latent"), tilts)
        lows = {name: np.int32(low) for name, (low, _) in supports.items()}
        return Enumeration(program, discrete.turns(layout, memory[0]), lows, tuple(sizes.items()))


def draw(
    model: Model, latents: Mapping[str, np.ndarray], seeds: np.ndarray, blindly: Any = False
) -> dict[str, Any]:
    """For each row of the latents: the discrete "labels", and the "total" log density of both.

    The rows that are drawn `blindly` get labels at random, for checking that density.
    """
    width = sum(site.size for site in model.layout.having("discrete"))
    with model.precision():
        rows = dict(latents), seeds, np.broadcast_to(blindly, len(seeds))
        return sequential.map_rows(_draw_row, model.traced(Enumeration.of), rows, width=width)


def complete(model: Model, sites: dict[str, np.ndarray], seed: int) -> dict[str, np.ndarray]:
    """Sites shaped (chain, draw, ...), with the discrete ones and all that follows from those."""
    latents = {
        site.name: np.concatenate(sites[site.name]) for site in model.layout.having("latent")
    }
    chains, draws = next(iter(sites.values())).shape[:2]
    # Seeds go draw by draw, so that longer chains keep the labels that they had.
    seeds = checks.seeds(np.random.default_rng(seed), draws * chains).reshape(draws, chains, 2)
    found = draw(model, latents, np.concatenate(seeds.swapaxes(0, 1)))["labels"]
    if model.depending_on("deterministic", "discrete"):
        found |= model.evaluate("deterministic", latents | found)
    return sites | {k: rows.reshape(chains, draws, *rows.shape[1:]) for k, rows in found.items()}


def log_prior_total(model: Model, values: Mapping[str, np.ndarray]) -> float:
    """The log of the sum of the discrete latents' priors, over all of their values.

    It is 0 unless some are masked. NumPyro gives every value of a masked label the probability 1,
    so summing out a padded label of K values multiplies the density by K. That leaves the posterior
    as it is, but has to be taken off the evidence.

    The total is NaN if there is no such constant: if it differs between the rows of `values`, which
    hold every latent, or if some other term reads a masked label. That term may or may not be the
    label's prior.
    """
    with model.precision():
        totals = sequential.map_rows(_prior_total, model.traced(_prior_totals), dict(values))
    sums = sum(own.reshape(len(own), -1).sum(1) for own in totals.values())
    relabelled = dict(values)
    for name, own in totals.items():
        is_masked = np.abs(own.reshape(values[name].shape)) > ROUNDING
        relabelled[name] = np.where(is_masked, np.roll(values[name], 1, axis=0), values[name])
    before, after = model.log_joint(values), model.log_joint(relabelled)
    is_unread = np.allclose(before, after, rtol=1e-9, atol=ROUNDING, equal_nan=True)
    return float(np.mean(sums)) if is_unread and np.ptp(sums) < ROUNDING else np.nan


def _prior_totals(model: Model) -> Program:
    names = [site.name for site in model.layout.having("discrete")]

    def note(message: sites.Message) -> None:
        if sites.is_unobserved(message) and message["fn"].support.is_discrete:
            every_value = message | {"value": message["fn"].enumerate_support()}
            total = jax.nn.logsumexp(sites.log_prob(every_value), axis=0)
            numpyro.deterministic(message["name"] + PRIOR_TOTAL, total)

    def totals(values: dict[str, Array]) -> dict[str, Any]:
        messages = sites.trace(handlers.substitute(model.substituted(values), substitute_fn=note))
        noted = {
            sites.owner(name.removesuffix(PRIOR_TOTAL), names): message["value"]
            for name, message in messages.items()
            if name.endswith(PRIOR_TOTAL)
        }
        return {"entries": noted}

    return Program(totals, model.examples("latent", "discrete"))


def _prior_total(program: Program, values: dict[str, Array]) -> dict[str, Array]:
    return guards.contained(lambda values: program("entries", values))(values)


def _draw_row(enumeration: Enumeration, row: Any) -> dict[str, Any]:
    (latents, seed, blindly), sizes = row, dict(enumeration.sizes)

    def total(tilts: dict[str, Array]) -> Array:
        return enumeration.program("total", latents, tilts)

    def both(key: Array) -> tuple[dict[str, Array], Array]:
        return discrete.draw(total, sizes, enumeration.turns, key, blindly)

    indices, fixed_total = guards.contained(both)(checks.key(seed))
    labels = {name: index + enumeration.lows[name] for name, index in indices.items()}
    return {"labels": jax.tree.map(lambda a: jnp.asarray(a, int), labels), "total": fixed_total}
