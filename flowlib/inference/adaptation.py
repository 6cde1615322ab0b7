"""The third stage of `infer`: move points with the kernel, refit the flow to them, and repeat.

A crowd of short chains weighs modes and shapes a curved flow. Where there is no crowd, a few chains
run through windows that grow, as in Stan, and the flow is linear. They also take over from a crowd
that no flow can be fitted to.
"""

import dataclasses
import math
from typing import Any

import numpy as np
from jax import Array

from flowlib.fitting.regression.proposal import Proposal
from flowlib.flows.parts import Part
from flowlib.inference import fitting, low_rank, moving, windows
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.evidence import bridge
from flowlib.inference.exploration import Exploration
from flowlib.inference.fitting import Start
from flowlib.inference.kernel import Moves
from flowlib.inference.meter import OutOfBudget
from flowlib.inference.settings import Settings
from flowlib.inference.symmetry import Symmetry
from flowlib.runtime import checks
from flowlib.sampling.weights import neglected_share
from flowlib.targets.base import Target

ADAPTATION_SHARE = 0.75  # of a budget, by the end of this stage
PICTURED = 512  # draws of each round's flow, and fewer in many dimensions

STEPS, KEPT = 12, 8  # transitions of a crowd in each round, and the last of them that are fitted to
LEAST_CROWD = 48
GOOD_JUMPS = 0.55  # a rate of acceptance that no refit would much improve on
GREAT_JUMPS = 0.7  # the same for the first fit, whose draws are the fewest
USEFUL_JUMPS = 0.25  # above which jumps do most of the mixing, and trees can be short
POOR_JUMPS = 0.15  # below which one round with no gain is not yet the end
USELESS_JUMPS = 0.02  # below which a curved flow only gets in the way of the trees
MOST_CHAINS = 8  # that take over from a crowd, which must have no more maxima than this
NEGLECTED = 0.005  # the share of the mass that a good flow may seldom reach
BETTER = 1.2  # the factor by which a round must beat the best so far, to count as a gain
RISING = 0.03  # nats of evidence gained in a round, as the crowd finds more mass down a neck
DRIFT_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])

# Each window's transitions, and the most states of its trees. The first few fit scales alone.
WINDOWS = ((6, 16), (8, 32), (12, 64), (20, 128), (32, 256), (48, 512), (72, 1024), (108, 1024))
DIAGONAL_WINDOWS, LEAST_WINDOWS = 2, 4
LAST_WINDOW = 40  # transitions that tune the step size to the final flow
SHORT_TREES = 20  # steps, at which a better flow would save less than another window costs


class Tuned(Part):
    """The flow and the step size that adaptation settled on, and where its points ended."""

    proposal: Proposal
    step_size: float
    jump_rate: float
    x: Any
    log_evidence: float
    neglected: float = 1.0
    """The share of the mass that jumps seldom reach."""
    in_crowd: bool = False
    confined: bool = True
    """Whether points keep to one symmetric copy. Jumps need that, but it cuts long trees short."""

    def region(self, symmetry: Symmetry) -> Symmetry:
        return symmetry if self.confined else Symmetry.none(0)

    def far_apart(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """Points from different components first, so that R-hat shows if chains cannot cross."""
        x = rng.permutation(self.x)
        _, first = np.unique(self.proposal.log_terms(x).argmax(0), return_index=True)
        order = np.concatenate([np.sort(first), np.setdiff1d(np.arange(len(x)), first)])
        return x[np.resize(order, n)]


class Round(Part):
    """One fit, and how the kernel did through it."""

    components: int
    jump_rate: float
    step_size: float
    tree_length: float
    settled: bool
    """Whether the points had stopped drifting."""
    flow_draws: Any


class Adapted(Part):
    """The record of this stage."""

    gradients: int
    rounds: tuple[Round, ...]
    ran_out: bool
    """Whether it stopped at `max_rounds` or at the budget, while the flow was still improving."""
    out_of_budget: bool


def adapt(
    key: Array, target: Target, found: Exploration, start: Start, settings: Settings
) -> tuple[Tuned, Adapted]:
    """Alternate moves and fits until the kernel is good, or has stopped getting better."""
    rng, meter = checks.generator(key), settings.meter
    evaluator, before = found.evaluator(target, meter), meter.spent
    rounds: list[Round] = []
    in_crowd = found.particles is not None
    best = [Tuned(start.proposal, found.step_size, 0.0, start.x, start.log_evidence, 1.0, in_crowd)]
    with meter.stage("adapting", ADAPTATION_SHARE):
        try:
            if in_crowd:
                finished = _with_crowd(rng, evaluator, found, settings, best, rounds)
            if in_crowd and _is_useless(best[-1], found):
                best.append(settings.once(rng, _as_chains, evaluator, best[-1]))
            if not best[-1].in_crowd:
                finished = _with_chains(rng, evaluator, found, settings, best, rounds)
        except OutOfBudget:
            return best[-1], Adapted(meter.spent - before, tuple(rounds), True, True)
    return best[-1], Adapted(meter.spent - before, tuple(rounds), not finished, False)


def _is_useless(tuned: Tuned, found: Exploration) -> bool:
    return tuned.jump_rate < USELESS_JUMPS and len(found.maxima) <= MOST_CHAINS


def _as_chains(rng: np.random.Generator, evaluator: Evaluator, crowd: Tuned) -> Tuned:
    """A few of the crowd, with a diagonal flow."""
    flow = low_rank.fit_diagonal(crowd.x, evaluator.gradients(crowd.x)[1])
    x = crowd.far_apart(rng, MOST_CHAINS)
    return dataclasses.replace(
        crowd, proposal=windows.standard(flow), x=x, in_crowd=False, confined=False
    )


def _with_crowd(
    rng: np.random.Generator,
    evaluator: Evaluator,
    found: Exploration,
    settings: Settings,
    best: list[Tuned],
    rounds: list[Round],
) -> bool:
    """Adds to `best` and `rounds` as it goes, and says whether it finished."""
    now, history, stale = best[-1], None, 0
    now = dataclasses.replace(
        now, x=np.resize(now.x, (max(len(now.x), LEAST_CROWD), now.x.shape[1]))
    )
    for index in range(settings.max_rounds):
        now, history, record = settings.once(
            rng, _crowd_round, evaluator, found, now, history, settings.target_accept_prob
        )
        rounds.append(record)
        # A flow that was fitted while the crowd was still on the move is no yardstick.
        is_gain = not index or not record.settled or _worth(now) > BETTER * _worth(best[-1])
        stale = 0 if is_gain else stale + 1
        kept = now if is_gain or _worth(now) > _worth(best[-1]) else best[-1]
        best.append(dataclasses.replace(kept, x=now.x, log_evidence=now.log_evidence))
        is_good = (
            now.jump_rate > (GOOD_JUMPS if index else GREAT_JUMPS) and now.neglected < NEGLECTED
        )
        is_stale = stale >= (1 if now.jump_rate > POOR_JUMPS else 2)
        is_hopeless = index >= 2 and _is_useless(best[-1], found)
        if (is_good and record.settled) or is_stale or is_hopeless:
            return True
    return False


def _worth(tuned: Tuned) -> float:
    """A flow's rate of jumps, discounted for neglected tails, where chains would stick."""
    return tuned.jump_rate / (1 + np.sqrt(tuned.neglected / NEGLECTED))


def _crowd_round(
    rng: np.random.Generator,
    evaluator: Evaluator,
    found: Exploration,
    old: Tuned,
    history: Any,
    accept: float,
) -> tuple[Tuned, np.ndarray, Round]:
    """Refit to the last round's `history`, if there was one, and move the crowd."""
    proposal = old.proposal
    if history is not None:
        # A triangular map that is of any use has found its order, and the others are slow to try.
        is_ordered = proposal.mixture.components.bends is not None and old.jump_rate > USEFUL_JUMPS
        order = np.argsort(proposal.outer.indices) if is_ordered else None
        proposal, _ = fitting.refit(evaluator, history, list(found.maxima), old.log_evidence, order)
    moves = Moves(
        jumps=2,
        max_leapfrogs=4 if old.jump_rate > USEFUL_JUMPS else 8 if history is None else 32,
        heavy_share=moving.HEAVY_SHARE,
        short_share=moving.SHORT_SHARE,
        target_accept=accept,
        adapt=True,
    )
    moved = moving.move(
        rng, evaluator, found.symmetry, proposal, moves, old.step_size, old.x, STEPS
    )
    info, x = moved.info, moved.x[:, -1]
    estimate, error = bridge(info.proposed.ravel(), info.log_weight[:, -KEPT:])
    estimate += math.log(found.symmetry.order)
    is_rising = history is not None and estimate - old.log_evidence > max(RISING, 5 * error)
    settled = not is_rising and not _has_drifted(old.x, x)
    rate = float(info.jump_acceptance_rate[:, -KEPT:].mean())
    log_evidence = estimate if error < 1 else old.log_evidence
    neglected = neglected_share(info.proposed)
    new = Tuned(proposal, moved.step_size, rate, x, log_evidence, neglected, in_crowd=True)
    return new, moved.x[:, -KEPT:], _round(rng, new, moved, settled)


def _with_chains(
    rng: np.random.Generator,
    evaluator: Evaluator,
    found: Exploration,
    settings: Settings,
    best: list[Tuned],
    rounds: list[Round],
) -> bool:
    """Adds to `best` and `rounds` as it goes, and says whether it finished."""
    history, finished = None, False
    for index in range(settings.max_rounds):
        now, history, record = settings.once(
            rng, _window, evaluator, found, best[-1], history, index, settings.target_accept_prob
        )
        best.append(now)
        rounds.append(record)
        is_good = record.tree_length < SHORT_TREES or record.jump_rate > GOOD_JUMPS
        finished = record.settled and (is_good or index + 1 >= len(WINDOWS))
        if finished and index + 1 >= LEAST_WINDOWS:
            break

    now, record = settings.once(
        rng, _last_window, evaluator, found, best[-1], settings.target_accept_prob
    )
    best.append(now)
    rounds.append(record)
    return finished


def _last_window(
    rng: np.random.Generator, evaluator: Evaluator, found: Exploration, old: Tuned, accept: float
) -> tuple[Tuned, Round]:
    """Tune the step size to the final flow."""
    moves = Moves(
        jumps=1, swaps=int(len(old.proposal.weights) > 1), target_accept=accept, adapt=True
    )
    region = old.region(found.symmetry)
    moved = moving.move(
        rng, evaluator, region, old.proposal, moves, old.step_size, old.x, LAST_WINDOW
    )
    new = dataclasses.replace(
        old,
        step_size=moved.step_size,
        jump_rate=float(moved.info.jump_acceptance_rate.mean()),
        x=moved.x[:, -1],
        neglected=neglected_share(moved.info.proposed),
    )
    return new, _round(rng, new, moved, not _is_rising(moved.info.lp))


def _window(
    rng: np.random.Generator,
    evaluator: Evaluator,
    found: Exploration,
    old: Tuned,
    history: Any,
    index: int,
    accept: float,
) -> tuple[Tuned, Any, Round]:
    """Move the chains, and refit to this window and, if they have settled, to the one before."""
    steps, longest = WINDOWS[min(index, len(WINDOWS) - 1)]
    # With several modes each chain keeps to its own, so that all of them are fitted.
    moves = Moves(
        jumps=int(len(old.proposal.weights) == 1),
        max_leapfrogs=longest,
        target_accept=accept,
        adapt=True,
    )
    region = old.region(found.symmetry)
    moved = moving.move(rng, evaluator, region, old.proposal, moves, old.step_size, old.x, steps)
    slopes = evaluator.gradients(np.concatenate(moved.x))[1].reshape(moved.x.shape)
    window = latest = windows.Window(moved.x, moved.info.lp, slopes)
    if history is not None:
        both = windows.Window(*(np.hstack(pair) for pair in zip(history, latest, strict=True)))
        window = latest if _is_rising(both.log_p) else both
    proposal, kept = windows.fit_window(
        window, old.proposal.outer, evaluator.cost, oblique=index >= DIAGONAL_WINDOWS
    )
    rate = float(moved.info.jump_acceptance_rate.mean())
    if len(proposal.weights) == 1:
        kept = kept[np.argsort(-moved.info.lp[kept, -1])[: moving.CPU_LANES]]
    kept = np.resize(kept, max(len(kept), moving.CPU_LANES))
    ran = dataclasses.replace(old, step_size=moved.step_size, jump_rate=rate, x=moved.x[kept, -1])
    record = _round(rng, ran, moved, not _is_rising(window.log_p))
    return dataclasses.replace(ran, proposal=proposal), tuple(a[kept] for a in latest), record


def _round(rng: np.random.Generator, tuned: Tuned, moved: moving.Moved, settled: bool) -> Round:
    draws = tuned.proposal.sample(rng, min(PICTURED, 2**16 // moved.x.shape[2]))
    length = float(moved.info.n_steps[:, moved.x.shape[1] // 2 :].mean())
    return Round(
        len(tuned.proposal.weights), tuned.jump_rate, tuned.step_size, length, settled, draws
    )


def _has_drifted(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether a crowd's quantiles have moved by more than chance would explain."""
    levels = DRIFT_LEVELS
    found = (after <= np.quantile(before, levels, axis=0)[:, None]).mean(1).T
    scores = (found - levels) / np.sqrt(2 * levels * (1 - levels) / len(before))
    # The largest of n standard normals is about √(2 log n).
    return bool(np.abs(scores).max() > 1.5 + np.sqrt(2 * np.log(scores.size)))


def _is_rising(log_p: np.ndarray) -> bool:
    """Whether chains' log density has moved, either way, by more than it now varies."""
    early, late = np.array_split(log_p, 2, axis=1)
    return bool(abs(np.mean(late.mean(1) - early.mean(1))) > 1.5 * late.std(1).mean())
