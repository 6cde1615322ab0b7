"""Drawing a model's discrete latents, given draws of its continuous ones.

`discrete` explains the method, and defines a label, an offset and a stage. This module traces that
method, and runs it over many draws.
"""

from collections.abc import Mapping
from typing import Generic, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro import handlers

from flowlib.models import discrete, guards, row_loop, sites
from flowlib.models.discrete import Offsets
from flowlib.models.model import Model
from flowlib.models.program import Program, shape_of
from flowlib.models.sites import ArrayT
from flowlib.runtime import checks

PRIOR_TOTAL = "_flowlib_prior_total"  # ends the name of the site that holds the sum of a prior
ROUNDING = 1e-3  # log densities that are this close count as equal


class Enumeration(eqx.Module):
    """All that is needed to draw a model's labels."""

    program: Program
    """The summed log density "total", as a function of the continuous latents and the offsets."""
    stages: dict[str, np.ndarray]
    """The stage in which each label is drawn."""
    lows: dict[str, np.int32]
    """The least value of each discrete latent."""
    sizes: tuple[tuple[str, int], ...] = eqx.field(static=True)
    """The name of each discrete latent, and how many values it has."""

    @staticmethod
    def of(model: Model) -> "Enumeration":
        """Trace a model's summed density."""
        layout = model.layout
        supports = discrete.supports(model.run, layout)
        markov_orders = []  # seen only while the model is being traced

        def total(latents: dict[str, Array], offsets: Offsets) -> dict[str, Array]:
            value, messages = discrete.summed_out(model.substituted(latents), layout, offsets)
            markov_orders.append(discrete.markov_order(messages))
            return {"total": value}

        sizes = {name: support.size for name, support in supports.items()}
        offsets = {name: shape_of([*layout[name].shape, size]) for name, size in sizes.items()}
        program = Program(total, model.examples("latent"), offsets)
        return Enumeration(
            program,
            stages=discrete.stages(layout, markov_orders[0]),
            lows={name: np.int32(support.low) for name, support in supports.items()},
            sizes=tuple(sizes.items()),
        )


class Drawn(NamedTuple, Generic[ArrayT]):
    """A draw of the discrete latents, or one for each of several rows."""

    labels: dict[str, ArrayT]
    """The value of each discrete latent."""
    log_joint: ArrayT
    """The log joint density of those and the continuous latents, by the enumerated model."""


def draw(
    model: Model,
    latents: Mapping[str, np.ndarray],
    seeds: np.ndarray,
    uniformly: np.ndarray | bool = False,
) -> Drawn[np.ndarray]:
    """Draw the discrete latents from their conditional, given each row of the continuous ones.

    Args:
        model: A model with discrete latents.
        latents: The values of its continuous latents, with one row for each draw.
        seeds: One for each row.
        uniformly: The rows whose labels are to be uniformly random, as a check of the density.
    """
    rows = dict(latents), seeds, np.broadcast_to(uniformly, len(seeds))
    with model.precision():
        enumeration = model.traced(Enumeration.of)
        width = model.layout.size("discrete")
        return row_loop.map_rows(_draw_row, enumeration, rows, width=width)


def _draw_row(enumeration: Enumeration, row: tuple[dict[str, Array], Array, Array]) -> Drawn[Array]:
    latents, seed, uniformly = row

    def total(offsets: Offsets) -> Array:
        return enumeration.program("total", latents, offsets)

    def draw_indices(key: Array) -> tuple[dict[str, Array], Array]:
        return discrete.draw(total, dict(enumeration.sizes), enumeration.stages, key, uniformly)

    indices, log_joint = guards.with_guards(draw_indices)(checks.key(seed))
    labels = {
        name: jnp.asarray(index + enumeration.lows[name], int) for name, index in indices.items()
    }
    return Drawn(labels, log_joint)


def complete(model: Model, values: dict[str, np.ndarray], seed: int) -> dict[str, np.ndarray]:
    """Add the discrete latents, and the deterministic sites that depend on them, to some draws.

    Args:
        model: A model with discrete latents.
        values: Draws of its other sites, each shaped (chain, draw, ...).
        seed: For the draws of the labels.
    """
    num_chains, num_draws = next(iter(values.values())).shape[:2]
    latents = {name: np.concatenate(values[name]) for name in model.layout.names("latent")}

    # Seeds are dealt out draw by draw, so that a chain that is extended keeps its labels.
    seeds = checks.seeds(np.random.default_rng(seed), num_draws * num_chains)
    by_chain = seeds.reshape(num_draws, num_chains, 2).swapaxes(0, 1)

    added = draw(model, latents, np.concatenate(by_chain)).labels
    if model.depending_on("deterministic", "discrete"):
        added |= model.evaluate("deterministic", latents | added)
    return values | {
        name: rows.reshape(num_chains, num_draws, *rows.shape[1:]) for name, rows in added.items()
    }


def log_prior_total(model: Model, values: Mapping[str, np.ndarray]) -> float:
    """The log of the sum of the discrete latents' priors, over all of their values.

    It is 0 unless some are masked. NumPyro gives every value of a masked label the probability 1,
    so summing out a padded label of K values multiplies the density by K. That leaves the posterior
    as it is, but has to be taken off the evidence.

    The total is NaN if there is no such constant: if it differs between the rows of `values`, which
    hold every latent, or if some other term depends on a masked label. That term may or may not be
    the label's prior.
    """
    with model.precision():
        program = model.traced(_trace_prior_totals)
        by_label = row_loop.map_rows(_prior_totals, program, dict(values))
    by_row = sum(totals.reshape(len(totals), -1).sum(1) for totals in by_label.values())

    # Give each masked label its value in another row, and see whether the density changes.
    relabelled = dict(values)
    for name, totals in by_label.items():
        is_masked = np.abs(totals.reshape(values[name].shape)) > ROUNDING
        relabelled[name] = np.where(is_masked, np.roll(values[name], 1, axis=0), values[name])
    before = model.log_joint(values)
    after = model.log_joint(relabelled)
    are_unused = np.allclose(before, after, rtol=1e-9, atol=ROUNDING, equal_nan=True)

    is_constant = np.ptp(by_row) < ROUNDING
    return float(np.mean(by_row)) if are_unused and is_constant else np.nan


def _trace_prior_totals(model: Model) -> Program:
    """A program of every latent, whose "entries" are the log of the sum of each label's prior."""
    names = model.layout.names("discrete")

    def record(message: sites.Message) -> None:
        if sites.is_discrete_latent(message):
            at_every_value = message | {"value": message["fn"].enumerate_support()}
            total = jax.nn.logsumexp(sites.log_prob(at_every_value), axis=0)
            numpyro.deterministic(message["name"] + PRIOR_TOTAL, total)

    def totals(values: dict[str, Array]) -> dict[str, object]:
        run = handlers.substitute(model.substituted(values), substitute_fn=record)
        recorded = {
            sites.owner(name.removesuffix(PRIOR_TOTAL), names): message["value"]
            for name, message in sites.trace(run).items()
            if name.endswith(PRIOR_TOTAL)
        }
        return {"entries": recorded}

    return Program(totals, model.examples("latent", "discrete"))


def _prior_totals(program: Program, values: dict[str, Array]) -> dict[str, Array]:
    return guards.with_guards(lambda values: program("entries", values))(values)
