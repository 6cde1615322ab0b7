"""The search for modes: ever larger rounds, for as long as they find something new."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import logsumexp, softmax

from flowlib.inference.config import Config
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.run import Run
from flowlib.inference.search import steps
from flowlib.inference.search.maxima import reference_over
from flowlib.inference.search.state import Found
from flowlib.inference.search.steps import Round
from flowlib.inference.starts import Reference

Step = Callable[[np.random.Generator, Evaluator, Found, Round], Found]

FIRST_ROUND = (
    steps.try_guesses,
    steps.scatter,
    steps.retry_cut_off,
    steps.screen_space,
    steps.screen_lines,
)
LATER_ROUND = (
    steps.find_symmetries,
    steps.scatter,
    steps.hop,
    steps.screen_space,
    steps.screen_lines,
    steps.retry_cut_off,
    steps.find_symmetries,
)


def search(
    rng: np.random.Generator, evaluator: Evaluator, guesses: np.ndarray, run: Run
) -> tuple[Found, bool]:
    """What the search finds, and whether it stopped at its limit with more still to find."""
    config = evaluator.config
    target = evaluator.target
    meter = evaluator.meter
    effort = config.effort(evaluator.cost, target.dim)
    reference = Reference.of(target)
    pool = reference.finite_draws(rng, target, 2048)
    before = meter.spent

    def after(found: Found, own: Round, its_steps: Sequence[Step]) -> Found:
        for step in its_steps:
            found = run.once(rng, step, evaluator.limited(found.max_iterations), found, own)
        return found

    first = Round(effort.num_starts, effort.num_screened, 0, reference, pool, guesses)
    found = Found.nothing(evaluator, _rough_log_evidence(rng, evaluator, reference))
    found = after(found, first, FIRST_ROUND)

    # A coordinate with no prior has a reference in arbitrary units. If those prove to be far from
    # the posterior's own, the search begins again in these.
    known = found.weighty_maxima(config)
    moved = reference_over(known, reference, widths=8)
    misfit = moved.log_prob(moved.centre) - reference.log_prob(moved.centre)
    if misfit > config.search.wrong_units * reference.free.sum():
        first = first._replace(reference=moved, pool=moved.finite_draws(rng, target, len(pool)))
        found = after(found, first, FIRST_ROUND)

    for index in itertools.count():
        if not found.has_several(config) or found.overflowed or not found.weighty(config):
            break
        if meter.ran_out or meter.spent - before > effort.most_gradients:
            return found, True

        growth = 2**index
        later = first._replace(
            num_starts=min(growth, 4) * effort.num_starts,
            num_screened=config.search.later_screening * effort.num_screened,
            num_hop_points=growth * effort.num_starts * config.search.hop_points,
        )
        earlier, found = found, after(found, later, LATER_ROUND)
        share_spent = (meter.spent - before) / effort.most_gradients
        if _is_complete(config, earlier, found, share_spent):
            break
    return found, False


def _is_complete(config: Config, earlier: Found, found: Found, share_spent: float) -> bool:
    """Whether a round has found nothing new, and what is known has been found often enough."""
    known = found.weighty_maxima(config)
    if not known:
        return True

    # A maximum that is new lies outside the bulk of every earlier one.
    tops = np.array([maximum.x for maximum in known])
    is_new = ~np.any([maximum.holds(tops) for maximum in earlier.maxima], axis=0)

    # By Good and Turing's argument, the share of the mass in maxima that were reached once
    # estimates the share in maxima like them that were not reached at all.
    times = found.times_reached(config)
    unseen = softmax([maximum.log_mass for maximum in known]) @ (is_new | (times == 1))
    is_confirmed = unseen < config.search.most_unseen and times[0] >= config.search.confirmations
    has_new_symmetry = found.symmetry.order > earlier.symmetry.order

    # Where many runs end at a height of their own, the best basins may be very small.
    heights = np.sort(found.ends.height)
    has_gap = np.diff(heights, prepend=-np.inf, append=np.inf) > 1e-3
    is_rugged = np.mean(has_gap[1:] & has_gap[:-1]) > config.search.rugged
    is_early = is_rugged and share_spent < config.search.rugged_effort
    return bool(is_confirmed and not has_new_symmetry and not is_early)


def _rough_log_evidence(
    rng: np.random.Generator, evaluator: Evaluator, reference: Reference
) -> float:
    """Importance sampling from the base, which is often far too low and seldom much too high."""
    narrow = dataclasses.replace(reference, scale=np.ones(evaluator.target.dim))
    x = narrow.draw(rng, evaluator.target, 64)
    ratios = evaluator.on(evaluator.target, narrow).log_ratio(x)
    return float(logsumexp(ratios) - np.log(len(x)))
