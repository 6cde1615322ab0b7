"""The warm-up with particles: move them all a few steps, refit the flow to them, and repeat.

Jumps carry particles between modes until each mode has its due share. The refitted flow then has
those weights, and more of its jumps are accepted.
"""

import dataclasses
import math

import numpy as np

from flowlib.flows import Permutation
from flowlib.inference import fitting, moving
from flowlib.inference.adaptation.state import Round, Tuned
from flowlib.inference.config import Config
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.evidence import bridge
from flowlib.inference.exploration import Exploration
from flowlib.inference.kernel import Moves
from flowlib.inference.run import Run
from flowlib.sampling.weights import neglected_share

JUMPS = 2  # in each transition


def adapt(
    rng: np.random.Generator, evaluator: Evaluator, found: Exploration, tuned: Tuned, run: Run
) -> tuple[Tuned, list[Round], bool]:
    """The best flow with the latest particles, each round's record, and whether it finished."""
    config = run.config.adaptation
    count, dim = tuned.x.shape
    count = max(count, config.least_particles)
    latest = best = dataclasses.replace(tuned, x=np.resize(tuned.x, (count, dim)))

    rounds: list[Round] = []
    history = None
    num_failures = 0
    for index in range(run.config.max_rounds):
        # A refit takes about one gradient for each transition, as one more jump would.
        if not moving.fits_budget(evaluator, Moves(jumps=JUMPS + 1), count * config.steps):
            break
        latest, history, record = run.once(rng, _round, evaluator, found, latest, history)
        rounds.append(record)

        # A flow that was fitted while the particles were still on the move is no yardstick.
        worth = _worth(run.config, latest)
        best_worth = _worth(run.config, best)
        is_gain = index == 0 or not record.settled or worth > config.gain * best_worth
        num_failures = 0 if is_gain else num_failures + 1
        if is_gain or worth > best_worth:
            best = latest
        best = dataclasses.replace(best, x=latest.x, log_evidence=latest.log_evidence)

        good_rate = config.good_rate if index else config.great_rate
        is_good = latest.jump_rate > good_rate and latest.neglected < config.neglected
        has_stalled = num_failures >= (1 if latest.jump_rate > config.poor_rate else 2)
        is_hopeless = index >= 2 and is_useless(run.config, found, best)
        if (is_good and record.settled) or has_stalled or is_hopeless:
            return best, rounds, True
    return best, rounds, False


def is_useless(config: Config, found: Exploration, tuned: Tuned) -> bool:
    """Whether a few chains would do better. They cannot if there are more modes than chains."""
    own = config.adaptation
    least = tuned.log_evidence + math.log(config.diagnosis.most_missed)
    num_modes = sum(maximum.log_mass > least for maximum in found.maxima)
    return bool(tuned.jump_rate < own.useless_rate and num_modes <= own.most_chains)


def _worth(config: Config, tuned: Tuned) -> float:
    """A flow's rate of accepted jumps, discounted for neglected tails, where chains would stick."""
    return tuned.jump_rate / (1 + math.sqrt(tuned.neglected / config.adaptation.neglected))


def _round(
    rng: np.random.Generator,
    evaluator: Evaluator,
    found: Exploration,
    old: Tuned,
    history: np.ndarray | None,
) -> tuple[Tuned, np.ndarray, Round]:
    """Refit to the last round's moves, if there was one, and move the particles.

    Returns the new state, the moves for the next refit, and the round's record.
    """
    config = evaluator.config.adaptation
    jumps_mix = old.jump_rate > config.useful_rate
    proposal = old.proposal
    if history is not None:
        # A triangular map that is of any use has found its order, and the others are slow to try.
        order = None
        is_curved = proposal.mixture.components.bends is not None
        if jumps_mix and is_curved and isinstance(proposal.outer, Permutation):
            order = np.argsort(proposal.outer.indices)
        proposal = fitting.refit(evaluator, found, history, old.log_evidence, order)

    # Trees are long only once jumps are known not to do the mixing.
    longest = 8 if history is None else 32
    moves = Moves(
        jumps=JUMPS,
        max_leapfrogs=4 if jumps_mix else longest,
        heavy_share=config.heavy_share,
        short_share=config.short_share,
        target_accept=evaluator.config.target_accept_prob,
        adapt=True,
    )
    moved = moving.move(
        rng, evaluator, found.symmetry, proposal, moves, old.step_size, old.x, config.steps
    )
    info = moved.info
    kept = slice(-config.kept_steps, None)

    log_evidence, error = bridge(info.proposed.ravel(), info.log_weight[:, kept])
    log_evidence += math.log(found.symmetry.order)
    new = Tuned(
        proposal=proposal,
        step_size=moved.step_size,
        x=moved.x[:, -1],
        has_particles=True,
        log_evidence=log_evidence if error < 1 else old.log_evidence,
        jump_rate=float(info.jump_acceptance_rate[:, kept].mean()),
        neglected=neglected_share(info.proposed),
    )
    rise = 0 if history is None else log_evidence - old.log_evidence
    settled = not (rise > max(config.rising, 5 * error) or _has_drifted(old.x, new.x))
    return new, moved.x[:, kept], Round.of(rng, new, moved, settled)


def _has_drifted(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether the particles' quantiles have moved by more than chance would explain."""
    # The outermost levels show particles that still creep along a thin tail.
    levels = np.array([0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99])
    levels = levels[np.minimum(levels, 1 - levels) * len(before) > 2]
    quantiles = np.quantile(before, levels, axis=0)
    shares = np.mean(after <= quantiles[:, None], axis=1).T
    scores = (shares - levels) / np.sqrt(2 * levels * (1 - levels) / len(before))
    # The largest of n standard normals is about √(2 log n).
    return bool(np.abs(scores).max() > 1.5 + np.sqrt(2 * np.log(scores.size)))
