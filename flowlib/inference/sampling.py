"""The fourth stage of `infer`: the chains, run with the frozen kernel."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from flowlib.fitting.regression.proposal import Proposal
from flowlib.flows.parts import Part
from flowlib.inference import moving
from flowlib.inference.adaptation.state import Tuned
from flowlib.inference.config import Config
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.exploration import Exploration
from flowlib.inference.kernel import DEPTH, Moves
from flowlib.inference.run import Run
from flowlib.inference.symmetry import Symmetry
from flowlib.results.problems import MIN_ESS, r_hat_limit
from flowlib.results.statistics import LEAST_DRAWS, convergence
from flowlib.runtime import checks
from flowlib.sampling import chains, findings

BLOCK = 250  # transitions between two checkpoints. Later blocks are longer.
MOST_PROPOSED = 2_000_000  # log weights that are kept for the evidence


class Chains(Part):
    """Where the chains are, and how they move."""

    proposal: Proposal
    step_size: float
    symmetry: Symmetry
    keeps_to_one_copy: bool
    """Whether the chains stay in one symmetric copy. If not, their draws are moved into it."""
    moves: Moves
    x: np.ndarray
    thinning: int
    """Transitions for each draw."""
    proposed: np.ndarray
    """The log weights of the flow's proposals so far."""


class Drawn(NamedTuple):
    """Draws within the symmetry's region, and their statistics, shaped (chain, draw, ...)."""

    x: np.ndarray
    stats: dict[str, np.ndarray]


class Sampled(Part):
    """The record of this stage."""

    gradients: int
    thinning: int
    out_of_budget: bool


def sample(key: Array, found: Exploration, tuned: Tuned, run: Run) -> tuple[Chains, Drawn, Sampled]:
    """Draw, and while the draws mix too slowly, go on as long again and keep every other one.

    Nothing is discarded for mixing slowly: dropping a run because it visited a sticky tail would
    bias the draws.
    """
    rng = checks.generator(key)
    config = run.config
    evaluator = found.evaluator(run)
    meter = evaluator.meter
    meter.begin("sampling", 1)

    state = Chains(
        proposal=tuned.proposal,
        step_size=tuned.step_size,
        symmetry=found.symmetry,
        keeps_to_one_copy=tuned.keeps_to_one_copy,
        moves=choose_moves(config, tuned, found.cost),
        x=tuned.far_apart(rng, config.num_chains),
        thinning=1,
        proposed=np.zeros(0),
    )
    if not moving.fits_budget(evaluator, state.moves, config.num_chains):
        raise ValueError("max_gradients ran out before the first draw. Raise it.")
    wanted = config.num_samples
    state, drawn = _first_block(rng, evaluator, state, run)
    state, drawn = draw(rng, evaluator, state, drawn, wanted, run)

    last_ess = 0.0
    while config.use.thinning and drawn.x.shape[1] == wanted >= LEAST_DRAWS:
        spent = meter.spent - run.spent
        ess, most_work = _mixing(config, drawn, found.cost)
        is_affordable = 2 * spent <= most_work * config.num_chains * wanted and spent <= meter.left
        if not is_affordable or ess < config.sampling.least_gain * last_ess:
            break
        state, longer = draw(rng, evaluator, state, drawn, 2 * wanted, run)
        if longer.x.shape[1] < 2 * wanted:
            break
        state = dataclasses.replace(state, thinning=2 * state.thinning)
        drawn = _thinned(longer, 2)
        last_ess = ess
    return state, drawn, Sampled(meter.spent - run.spent, state.thinning, drawn.x.shape[1] < wanted)


def choose_moves(config: Config, tuned: Tuned, cost: float) -> Moves:
    """As many jumps as it takes for one to be accepted, and trees for whatever they cannot do."""
    own = config.sampling
    adaptation = config.adaptation
    jumps = 1
    if tuned.jump_rate > adaptation.useless_rate:
        chance = own.all_rejected[cost > own.cheap]
        needed = math.log(chance) / math.log1p(-min(tuned.jump_rate, 0.99))
        jumps = min(math.ceil(needed), own.most_jumps)

    jumps_mix = tuned.jump_rate > adaptation.useful_rate
    jumps_suffice = jumps_mix and tuned.neglected < adaptation.neglected
    needs_swaps = len(tuned.proposal.weights) > 1 and not jumps_mix
    return Moves(
        jumps=jumps,
        swaps=own.swaps if needs_swaps else 0,
        tree_period=own.tree_period if jumps_suffice else 1,
        max_leapfrogs=own.short_tree if jumps_mix else 2**DEPTH,
        heavy_share=adaptation.heavy_share,
        short_share=adaptation.short_share if tuned.has_particles else 0.0,
    )


def draw(
    rng: np.random.Generator,
    evaluator: Evaluator,
    state: Chains,
    drawn: Drawn | None,
    total: int,
    run: Run,
) -> tuple[Chains, Drawn]:
    """The chains and their draws once there are `total` in each, or once the budget is spent."""
    parts = [] if drawn is None else [drawn]
    have = sum(part.x.shape[1] for part in parts)
    longest = min(32 * BLOCK, 4_000_000 // state.x.size)  # transitions that are held at once
    while have < total:
        transitions = max(BLOCK, min(have * state.thinning // 4, longest))
        size = min(total - have, max(1, transitions // state.thinning))
        size = int(min(size, _affordable_draws(evaluator, state)))
        if size < 1 and have:
            break
        state, x, stats = run.once(rng, _block, evaluator, state, max(size, 1))
        parts.append(Drawn(x, stats))
        have += x.shape[1]
    return state, jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=1), *parts)


def _affordable_draws(evaluator: Evaluator, state: Chains) -> float:
    """How many draws of each chain the budget has room for, with trees of the usual size."""
    moves = state.moves
    leapfrogs = min(moves.max_leapfrogs, 4 * math.pi / state.step_size)
    each = moves.jumps + moves.swaps + 1 + max(leapfrogs, 2)
    return evaluator.meter.left / (each * len(state.x) * state.thinning)


def _block(
    rng: np.random.Generator, evaluator: Evaluator, state: Chains, size: int
) -> tuple[Chains, np.ndarray, dict[str, np.ndarray]]:
    """The chains after so many more draws, those draws, and their statistics."""
    proposal = state.proposal
    region = state.symmetry if state.keeps_to_one_copy else Symmetry.none(0)
    steps = size * state.thinning
    moved = moving.move(
        rng, evaluator, region, proposal, state.moves, state.step_size, state.x, steps
    )
    stats = chains.statistics(moved.info, jumps=bool(state.moves.jumps))
    x, stats = _thinned(Drawn(moved.x, stats), state.thinning)

    rows = np.concatenate(x)
    stats["component"] = np.zeros(x.shape[:2], int)
    if len(proposal.weights) > 1:
        stats["component"] = proposal.log_terms(rows).argmax(0).reshape(x.shape[:2])
    if not state.keeps_to_one_copy:
        x = state.symmetry.fold(evaluator.target, rows).reshape(x.shape)

    proposed = np.append(state.proposed, moved.info.proposed)[:MOST_PROPOSED]
    return dataclasses.replace(state, x=moved.x[:, -1], proposed=proposed), x, stats


def _first_block(
    rng: np.random.Generator, evaluator: Evaluator, state: Chains, run: Run
) -> tuple[Chains, Drawn]:
    """The first draws. While their trees diverge they count as warm-up, and steps are halved.

    Where jumps seem to reach all of the target, divergences are no problem. But very many can be
    the only sign of a thin tail that neither the flow nor the chains have entered.
    """
    config = run.config.sampling
    size = min(BLOCK, run.config.num_samples)
    meter = evaluator.meter
    state, drawn = draw(rng, evaluator, state, None, size, run)
    for _ in range(config.most_halvings):
        share = drawn.stats["diverging"].sum() / drawn.stats["trees"].sum()
        is_problem = findings.divergences(drawn.stats, state.proposed)
        if not (is_problem or share > config.many_divergent) or meter.left < meter.spent:
            break
        moves = dataclasses.replace(state.moves, tree_period=1, max_leapfrogs=2**DEPTH)
        state = dataclasses.replace(
            state, step_size=state.step_size / 2, moves=moves, proposed=np.zeros(0)
        )
        state, drawn = draw(rng, evaluator, state, None, size, run)
    return state, drawn


def _thinned(drawn: Drawn, period: int) -> Drawn:
    """Every so many draws. Each carries the cost and any divergence of the ones before it."""
    grouped = {name: own.reshape(len(own), -1, period) for name, own in drawn.stats.items()}
    stats = {name: own[..., -1] for name, own in grouped.items()}
    stats["n_steps"] = grouped["n_steps"].sum(-1)
    stats["trees"] = grouped["trees"].sum(-1)
    stats["tree_depth"] = grouped["tree_depth"].max(-1)
    stats["diverging"] = grouped["diverging"].max(-1)
    return Drawn(np.ascontiguousarray(drawn.x[:, period - 1 :: period]), stats)


def _mixing(config: Config, drawn: Drawn, cost: float) -> tuple[float, int]:
    """The least effective draws of any coordinate, and the work for a draw that more is worth."""
    own = config.sampling
    x = _slowest_coordinates(drawn.x[:, :4000], 400)
    found = convergence(x)
    count = x[..., 0].size
    ess = float(np.nan_to_num(np.fmin(found.ess_bulk, 2 * found.ess_tail)).min())

    # The checks are made on the sites, whose figures differ a little. So these leave a margin.
    chains_agree = np.nanmax(found.r_hat, initial=1) < r_hat_limit(drawn.x.shape[2]) - 0.001
    passes = chains_agree and ess >= 1.1 * MIN_ESS
    # With few draws the checks cannot be passed, and only the rate of mixing matters.
    if not passes and count >= 4 * MIN_ESS:
        return ess, own.most_work[cost > own.cheap]
    return ess, own.ample_work if ess < own.wanted_efficiency[cost > own.cheap] * count else 0


def _slowest_coordinates(x: np.ndarray, most: int) -> np.ndarray:
    """The draws in those coordinates whose means over stretches of the chains vary most."""
    num_chains, num_draws, dim = x.shape
    if dim <= most:
        return x
    stretches = x[:, : num_draws // 8 * 8].reshape(8 * num_chains, -1, dim)
    slowness = stretches.mean(1).var(0) / stretches.var(1).mean(0)
    return x[..., np.argsort(-slowness)[:most]]
