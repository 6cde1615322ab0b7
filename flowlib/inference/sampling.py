"""The fourth stage of `infer`: the chains, run with the frozen kernel."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from flowlib.fitting.regression.proposal import Proposal
from flowlib.flows.parts import Part
from flowlib.inference import moving
from flowlib.inference.adaptation import NEGLECTED, USEFUL_JUMPS, USELESS_JUMPS, Tuned
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.exploration import Exploration
from flowlib.inference.kernel import Moves
from flowlib.inference.meter import OutOfBudget
from flowlib.inference.settings import Settings
from flowlib.inference.symmetry import Symmetry
from flowlib.results.problems import MIN_ESS, r_hat_limit
from flowlib.results.statistics import LEAST_DRAWS, convergence
from flowlib.runtime import checks
from flowlib.sampling import chains, findings
from flowlib.targets.base import Target

BLOCK = 250  # transitions between two checkpoints; later blocks are longer, up to the next
LONGEST_BLOCK, NUMBERS_IN_BLOCK = 8000, 4e6
MOST_PROPOSED = 2_000_000  # log weights that are kept for the evidence

CHEAP = 2e4  # multiplications in a density, below which sampling takes less time than compiling
# For a cheap density and for a costly one: the chance that all of a transition's jumps fail,
STANDING = 0.03, 0.3
# and the effective draws for each draw, below which the chains are thinned.
WANTED = 0.4, 0.125
MOST_JUMPS = 12
TREE_PERIOD = 4  # where jumps do the mixing, and trees only reach what the flow has missed
SHORT_TREE = 16  # states, in that case
SWAPS = 2
MOST_HALVINGS = 2  # of the step size, while trees diverge
# Gradients for each draw that is kept, past which there is no more thinning: if the checks already
# pass, and if they fail on a cheap density and on a costly one.
AMPLE_WORK, MOST_WORK = 100, (4000, 600)
HOPELESS = 1.25  # the least factor by which doubling the thinning must raise the effective draws
# The checks are made on the sites, whose figures differ a little from those of the coordinates.
R_HAT_MARGIN, ESS_MARGIN = 0.001, 1.1
MOST_CHECKED = 400  # coordinates, the slowest, by which thinning is decided
MOST_JUDGED = 4000  # draws of each chain


class Chains(Part):
    """Where the chains are, and how they move."""

    proposal: Proposal
    step_size: float
    symmetry: Symmetry
    confined: bool
    """Whether the chains keep to one symmetric copy. If not, their draws are moved into it."""
    moves: Moves
    x: Any
    thinning: int
    proposed: Any
    """The log weights of the flow's proposals so far."""


class Drawn(NamedTuple):
    """Draws within the symmetry's region, and their statistics, shaped (chain, draw, ...)."""

    x: np.ndarray
    stats: dict[str, np.ndarray]


class Sampled(Part):
    """The record of this stage."""

    gradients: int
    thinning: int
    halvings: int
    """Of the step size, because trees diverged."""
    out_of_budget: bool


def sample(
    key: Array, target: Target, found: Exploration, tuned: Tuned, settings: Settings
) -> tuple[tuple[Chains, Drawn], Sampled]:
    """Draw, and if the draws mix too slowly, go on as long again and keep every other one.

    Nothing is discarded for mixing slowly: dropping a run because it visited a sticky tail would
    bias the draws.
    """
    rng, meter, wanted = checks.generator(key), settings.meter, settings.num_samples
    evaluator, before = found.evaluator(target, meter), meter.spent
    starts = tuned.far_apart(rng, settings.num_chains)
    state = Chains(
        proposal=tuned.proposal,
        step_size=tuned.step_size,
        symmetry=found.symmetry,
        confined=tuned.confined,
        moves=choose_moves(tuned, found),
        x=starts,
        thinning=1,
        proposed=np.zeros(0),
    )
    with meter.stage("sampling", 1):
        state, drawn, halvings = _first_block(rng, evaluator, state, settings)
        state, drawn = draw(rng, evaluator, state, drawn, wanted, settings)
        last_ess = 0.0
        while drawn.x.shape[1] == wanted >= LEAST_DRAWS:
            spent = meter.spent - before
            ess, most_work = _mixing(drawn, evaluator.cost)
            is_affordable = 2 * spent <= most_work * settings.num_draws and spent <= meter.left
            if not is_affordable or ess < HOPELESS * last_ess:
                break
            state, drawn = draw(rng, evaluator, state, drawn, 2 * wanted, settings)
            if drawn.x.shape[1] < 2 * wanted:
                drawn = jax.tree.map(lambda array: array[:, :wanted], drawn)
                break
            state = dataclasses.replace(state, thinning=2 * state.thinning)
            drawn, last_ess = _thinned(drawn, 2), ess
    record = Sampled(meter.spent - before, state.thinning, halvings, drawn.x.shape[1] < wanted)
    return (state, drawn), record


def choose_moves(tuned: Tuned, found: Exploration) -> Moves:
    """As many jumps as it takes for one to be accepted, and trees for whatever they cannot do."""
    rate = min(tuned.jump_rate, 0.99)
    is_useful = rate > USEFUL_JUMPS
    is_enough = is_useful and tuned.neglected < NEGLECTED
    needed = math.log(STANDING[found.cost > CHEAP]) / math.log1p(-max(rate, 1e-9))
    return Moves(
        jumps=int(min(math.ceil(needed), MOST_JUMPS)) if rate > USELESS_JUMPS else 1,
        swaps=SWAPS * int(len(tuned.proposal.weights) > 1 and not is_useful),
        tree_period=TREE_PERIOD if is_enough else 1,
        max_leapfrogs=SHORT_TREE if is_useful else 2**moving.DEPTH,
        heavy_share=moving.HEAVY_SHARE,
        short_share=moving.SHORT_SHARE * tuned.in_crowd,
    )


def draw(
    rng: np.random.Generator,
    evaluator: Evaluator,
    state: Chains,
    drawn: Drawn | None,
    total: int,
    settings: Settings,
) -> tuple[Chains, Drawn]:
    """The chains and their draws once there are `total` in each, or once the budget is spent."""
    parts = [] if drawn is None else [drawn]
    have, most = sum(part.x.shape[1] for part in parts), NUMBERS_IN_BLOCK // state.x.size
    while have < total:
        transitions = np.clip(
            have * state.thinning // 4, BLOCK, max(BLOCK, min(most, LONGEST_BLOCK))
        )
        size = min(total - have, max(1, int(transitions) // state.thinning))
        size = _affordable(evaluator, state, size)
        if not size and have:
            break
        size = max(size, 1)
        state, x, stats = settings.once(rng, _block, evaluator, state, size)
        parts.append(Drawn(x, stats))
        have += x.shape[1]
    return state, jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=1), *parts)


def _affordable(evaluator: Evaluator, state: Chains, size: int) -> int:
    """How many of these draws the budget certainly has room for, with trees of the usual size."""
    moves = state.moves
    each = moves.jumps + moves.swaps + 1 + min(moves.max_leapfrogs, 4 * math.pi / state.step_size)
    return int(min(size, evaluator.meter.left / (each * len(state.x) * state.thinning)))


def _block(
    rng: np.random.Generator, evaluator: Evaluator, state: Chains, size: int
) -> tuple[Chains, np.ndarray, dict[str, np.ndarray]]:
    proposal, step_size = state.proposal, state.step_size
    region = state.symmetry if state.confined else Symmetry.none(0)
    try:
        moved = moving.move(
            rng, evaluator, region, proposal, state.moves, step_size, state.x,
            size * state.thinning,
        )  # fmt: skip
    except OutOfBudget:
        raise ValueError("max_gradients ran out before the first draw. Raise it.") from None
    drawn = _thinned(
        Drawn(moved.x, chains.statistics(moved.info, jumps=bool(state.moves.jumps))), state.thinning
    )
    components = np.zeros(drawn.x.shape[:2], int)
    if len(proposal.weights) > 1:
        components = proposal.log_terms(np.concatenate(drawn.x)).argmax(0).reshape(components.shape)
    proposed = np.append(state.proposed, moved.info.proposed)[:MOST_PROPOSED]
    state = dataclasses.replace(state, x=moved.x[:, -1], proposed=proposed)
    x = drawn.x
    if not state.confined:
        x = state.symmetry.fold(evaluator.target, np.concatenate(x)).reshape(x.shape)
    return state, x, drawn.stats | {"component": components}


def _first_block(
    rng: np.random.Generator,
    evaluator: Evaluator,
    state: Chains,
    settings: Settings,
) -> tuple[Chains, Drawn, int]:
    """The first draws. While their trees diverge they count as warm-up, and steps are halved."""
    for halvings in range(MOST_HALVINGS + 1):
        state, drawn = draw(rng, evaluator, state, None, min(BLOCK, settings.num_samples), settings)
        is_rough = findings.divergences(drawn.stats, state.proposed)
        if (
            not is_rough
            or halvings == MOST_HALVINGS
            or evaluator.meter.left < evaluator.meter.spent
        ):
            break
        moves = dataclasses.replace(state.moves, tree_period=1, max_leapfrogs=2**moving.DEPTH)
        state = dataclasses.replace(
            state, step_size=state.step_size / 2, moves=moves, proposed=np.zeros(0)
        )
    return state, drawn, halvings


def _thinned(drawn: Drawn, period: int) -> Drawn:
    """Every so many draws. Each carries the cost and any divergence of the ones before it."""
    if period == 1:
        return drawn
    grouped = {name: own.reshape(len(own), -1, period) for name, own in drawn.stats.items()}
    stats: dict[str, Any] = {name: own[..., -1] for name, own in grouped.items()}
    stats["n_steps"], stats["diverging"] = grouped["n_steps"].sum(-1), grouped["diverging"].any(-1)
    stats["tree_depth"], stats["trees"] = grouped["tree_depth"].max(-1), grouped["trees"].sum(-1)
    return Drawn(drawn.x[:, period - 1 :: period].copy(), stats)


def _mixing(drawn: Drawn, cost: float) -> tuple[float, int]:
    """The least effective draws of any coordinate, and the work for a draw that more is worth."""
    x = drawn.x[:, :MOST_JUDGED]
    if x.shape[2] > MOST_CHECKED:  # those whose means over stretches of the chains vary most
        stretches = x[:, : x.shape[1] // 8 * 8].reshape(8 * len(x), -1, x.shape[2])
        slowness = stretches.mean(1).var(0) / stretches.var(1).mean(0)
        x = x[..., np.argsort(-slowness)[:MOST_CHECKED]]
    found, count = convergence(x), x[..., 0].size
    ess = float(np.nan_to_num(np.fmin(found.ess_bulk, 2 * found.ess_tail)).min())
    # With few draws the checks cannot be passed, and only the rate of mixing matters.
    can_pass = count >= 4 * MIN_ESS
    agree = np.nanmax(found.r_hat, initial=1) < r_hat_limit(drawn.x.shape[2]) - R_HAT_MARGIN
    if can_pass and not (agree and ess >= ESS_MARGIN * MIN_ESS):
        return ess, MOST_WORK[cost > CHEAP]
    return ess, AMPLE_WORK if ess < WANTED[cost > CHEAP] * count else 0
