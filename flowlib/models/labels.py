"""Drawing a model's discrete latents, given draws of its continuous ones."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.models import discrete, guards
from flowlib.models.model import Model
from flowlib.models.program import Program, shape_of
from flowlib.runtime import checks, compute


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
        return compute.map_in_turn(_draw_row, model.traced(Enumeration.of), rows, width=width)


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


def _draw_row(enumeration: Enumeration, row: Any) -> dict[str, Any]:
    (latents, seed, blindly), sizes = row, dict(enumeration.sizes)

    def total(tilts: dict[str, Array]) -> Array:
        return enumeration.program("total", latents, tilts)

    def both(key: Array) -> tuple[dict[str, Array], Array]:
        return discrete.draw(total, sizes, enumeration.turns, key, blindly)

    indices, fixed_total = guards.contained(both)(checks.key(seed))
    labels = {name: index + enumeration.lows[name] for name, index in indices.items()}
    return {"labels": jax.tree.map(lambda a: jnp.asarray(a, int), labels), "total": fixed_total}
