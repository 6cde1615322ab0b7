"""The warm-up with a few chains, in windows that grow as in Stan.

After each window a linear flow is refitted to its draws and their gradients. That flow plays the
part of Stan's mass matrix. Early windows have short trees and fit scales alone.
"""

import dataclasses

import numpy as np

from flowlib.inference import moving
from flowlib.inference.adaptation.state import Round, Tuned
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.exploration import Exploration
from flowlib.inference.kernel import Moves
from flowlib.inference.proposals import low_rank, windows
from flowlib.inference.proposals.windows import Window
from flowlib.inference.run import Run
from flowlib.sampling.weights import neglected_share


def from_particles(rng: np.random.Generator, evaluator: Evaluator, tuned: Tuned) -> Tuned:
    """A few of the particles as chains, with a diagonal flow."""
    _, slopes = evaluator.gradients(tuned.x)
    return dataclasses.replace(
        tuned,
        proposal=windows.standard(low_rank.fit_diagonal(tuned.x, slopes)),
        x=tuned.far_apart(rng, evaluator.config.adaptation.most_chains),
        has_particles=False,
        keeps_to_one_copy=False,
    )


def adapt(
    rng: np.random.Generator, evaluator: Evaluator, found: Exploration, tuned: Tuned, run: Run
) -> tuple[Tuned, list[Round], bool]:
    """The last flow and the chains' places, each window's record, and whether it finished."""
    config = run.config.adaptation
    rounds: list[Round] = []
    history = None
    has_finished = False
    for index in range(run.config.max_rounds):
        steps, longest = config.windows[min(index, len(config.windows) - 1)]
        # The refit takes one gradient for each transition, as a second jump would.
        if not moving.fits_budget(evaluator, Moves(jumps=2), len(tuned.x) * steps):
            return tuned, rounds, False
        is_diagonal = index < config.diagonal_windows
        tuned, history, record = run.once(
            rng, _window, evaluator, found, tuned, history, steps, longest, is_diagonal
        )
        rounds.append(record)

        is_good = record.tree_length < config.short_trees or record.jump_rate > config.good_rate
        has_finished = record.settled and (is_good or len(rounds) >= len(config.windows))
        if has_finished and len(rounds) >= config.least_windows:
            break

    if not moving.fits_budget(evaluator, Moves(jumps=2), len(tuned.x) * config.last_window):
        return tuned, rounds, False
    tuned, record = run.once(rng, _last_window, evaluator, found, tuned)
    return tuned, [*rounds, record], has_finished


def _window(
    rng: np.random.Generator,
    evaluator: Evaluator,
    found: Exploration,
    old: Tuned,
    history: Window | None,
    steps: int,
    longest: int,
    is_diagonal: bool,
) -> tuple[Tuned, Window, Round]:
    """Move the chains, and refit to this window and, if they have settled, to the one before."""
    # With several modes there are no jumps, so that each mode keeps a chain and is fitted.
    moves = Moves(
        jumps=int(len(old.proposal.weights) == 1),
        max_leapfrogs=longest,
        target_accept=evaluator.config.target_accept_prob,
        adapt=True,
    )
    ran, moved = _run(rng, evaluator, found, old, moves, steps)
    _, slopes = evaluator.gradients(np.concatenate(moved.x))
    window = latest = Window(moved.x, moved.info.lp, slopes.reshape(moved.x.shape))
    if history is not None:
        both = Window(*map(np.hstack, zip(history, latest, strict=True)))
        window = both if _has_settled(both.log_p) else latest

    proposal, kept = windows.fit_window(
        window, old.proposal.outer, evaluator.cost, oblique=not is_diagonal
    )
    # In a single mode, as many chains go on as run side by side: the highest ones.
    if len(proposal.weights) == 1:
        kept = kept[np.argsort(-moved.info.lp[kept, -1])[: moving.CPU_GROUPS]]
    kept = np.resize(kept, max(len(kept), moving.CPU_GROUPS))

    new = dataclasses.replace(ran, proposal=proposal, x=ran.x[kept])
    record = Round.of(rng, ran, moved, _has_settled(window.log_p))
    return new, Window(*(array[kept] for array in latest)), record


def _last_window(
    rng: np.random.Generator, evaluator: Evaluator, found: Exploration, old: Tuned
) -> tuple[Tuned, Round]:
    """Tune the step size to the final flow."""
    moves = Moves(
        jumps=1,
        swaps=int(len(old.proposal.weights) > 1),
        target_accept=evaluator.config.target_accept_prob,
        adapt=True,
    )
    new, moved = _run(rng, evaluator, found, old, moves, evaluator.config.adaptation.last_window)
    new = dataclasses.replace(new, neglected=neglected_share(moved.info.proposed))
    return new, Round.of(rng, new, moved, _has_settled(moved.info.lp))


def _run(
    rng: np.random.Generator,
    evaluator: Evaluator,
    found: Exploration,
    old: Tuned,
    moves: Moves,
    steps: int,
) -> tuple[Tuned, moving.Moved]:
    region = old.region(found.symmetry)
    moved = moving.move(rng, evaluator, region, old.proposal, moves, old.step_size, old.x, steps)
    rate = float(moved.info.jump_acceptance_rate.mean())
    new = dataclasses.replace(old, step_size=moved.step_size, jump_rate=rate, x=moved.x[:, -1])
    return new, moved


def _has_settled(log_p: np.ndarray) -> bool:
    """Whether the chains' log density has moved, either way, by no more than it now varies."""
    early, late = np.array_split(log_p, 2, axis=1)
    return not abs(late.mean() - early.mean()) > 1.5 * late.std(1).mean()
