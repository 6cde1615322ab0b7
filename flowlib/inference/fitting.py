"""The second stage of `infer`: a first flow for what exploration found."""

import numpy as np
from jax import Array
from scipy.special import softmax

from flowlib.fitting.regression import moments
from flowlib.fitting.regression.draws import Draws
from flowlib.fitting.regression.proposal import Proposal
from flowlib.flows.parts import Part
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.exploration import Exploration
from flowlib.inference.proposals import choice, low_rank, windows
from flowlib.inference.run import Run
from flowlib.inference.search.maxima import Maximum, total_log_mass
from flowlib.runtime import checks
from flowlib.sampling.weights import systematic


class Start(Part):
    """A flow, and the points that adaptation starts from."""

    proposal: Proposal
    x: np.ndarray
    log_evidence: float


class Fitted(Part):
    """The record of this stage."""

    gradients: int
    components: int
    out_of_budget: bool = False


def fit(key: Array, found: Exploration, run: Run) -> tuple[Start, Fitted]:
    """A flow by regression on the particles and the maxima, or a linear one for chains."""
    evaluator = found.evaluator(run)
    evaluator.meter.begin("fitting a flow")
    step = _for_chains if found.particles is None else _for_particles
    start = run.once(checks.generator(key), step, evaluator, found)
    return start, Fitted(evaluator.meter.spent - run.spent, len(start.proposal.weights))


def refit(
    evaluator: Evaluator,
    found: Exploration,
    history: np.ndarray,
    log_evidence: float,
    order: np.ndarray | None,
) -> Proposal:
    """A flow for the particles' last moves, shaped (particle, move, dim)."""
    x = np.concatenate(history)
    draws = Draws(x, np.full(len(x), 1 / len(x)), *evaluator.gradients(x), _effective(history))
    is_held_out = _held_out(history, evaluator.config.fitting.held_out)
    return choice.choose(evaluator.config, draws, is_held_out, found.maxima, log_evidence, order)


def _for_particles(rng: np.random.Generator, evaluator: Evaluator, found: Exploration) -> Start:
    """A flow for the particles and for any maximum that they lack, each weighted by its mass."""
    config = evaluator.config.fitting
    history = found.particles
    assert history is not None
    last = history[:, -1]
    log_evidence = max(found.log_evidence, total_log_mass(found.maxima))

    reached: list[Maximum] = []
    lacking: list[Maximum] = []
    for maximum in found.maxima:
        due = np.exp(maximum.log_mass - log_evidence)
        is_lacking = maximum.holds(last).mean() < config.too_few * due
        (lacking if is_lacking else reached).append(maximum)

    groups = [np.concatenate(history), *(maximum.draws for maximum in lacking)]
    log_masses = [max(found.log_evidence, total_log_mass(reached))]
    log_masses += [maximum.log_mass for maximum in lacking]
    sizes = np.array([len(group) for group in groups])
    weights = np.repeat(softmax(np.nan_to_num(log_masses)) / sizes, sizes)
    x = np.concatenate(groups)
    draws = Draws(x, weights, *evaluator.gradients(x), _effective(history) * len(x) / sizes[0])

    is_held_out = rng.random(len(x)) < 1 / config.held_out
    is_held_out[: sizes[0]] = _held_out(history, config.held_out)
    is_kept = weights > 1e-3 * weights.max()
    draws = draws.reweighted(1.0 * is_kept)
    proposal = choice.choose(
        evaluator.config, draws, is_held_out[is_kept], found.maxima, log_evidence
    )
    particles = x[systematic(rng, weights, len(last))] if lacking else last
    return Start(proposal, particles, log_evidence)


def _for_chains(rng: np.random.Generator, evaluator: Evaluator, found: Exploration) -> Start:
    """A linear flow: from the heaviest maximum if that is near normal, or else from the starts."""
    x = found.starts
    dim = x.shape[1]
    if found.maxima and found.maxima[0].efficiency > evaluator.config.fitting.least_efficiency:
        top = found.maxima[0]
        draws = top.x + rng.standard_normal((2 * dim + 32, dim)) @ top.factor.T
        _, slopes = evaluator.gradients(draws)
        flow = low_rank.fit_low_rank(draws, slopes, evaluator.cost)
        flow = low_rank.recentred(flow, draws, slopes)
        x = top.draws[rng.choice(len(top.draws), len(x))]
    else:
        flow = low_rank.diagonal(x[0], _conditional_widths(rng, evaluator, x[0]))
        x = np.concatenate([x, *(maximum.draws[:1] for maximum in found.maxima[:1])])
    return Start(windows.standard(flow), x, -np.inf)


def _conditional_widths(
    rng: np.random.Generator, evaluator: Evaluator, x: np.ndarray
) -> np.ndarray:
    """Scales at which random steps change each coordinate's gradient as for a standard normal."""
    widths = np.full(len(x), 0.01)
    for _ in range(5):
        _, slopes = evaluator.gradients(x + widths * rng.standard_normal((8, len(x))))
        revised = np.sqrt(widths / slopes.std(0).clip(moments.TINY))
        widths = revised.clip(widths / 100, 3 * widths)
    return widths


def _held_out(history: np.ndarray, one_in: int) -> np.ndarray:
    """Which draws to hold out. Resampling keeps relatives side by side, so whole stretches are."""
    num_particles, num_moves, _ = history.shape
    stretch = np.arange(num_particles) * min(4 * one_in, num_particles) // num_particles
    return np.repeat(stretch % one_in == 0, num_moves)


def _effective(history: np.ndarray) -> float:
    """Roughly how many independent draws the particles' moves are worth, from batch means."""
    num_batches = 16
    centre, spread = moments.centre_and_spread(history[:, -1])
    standard = ((history - centre) / spread).clip(-3, 3)
    means = np.array([batch.mean((0, 1)) for batch in np.array_split(standard, num_batches)])
    variance_ratio = means.var(0, ddof=1) / (standard.var((0, 1)) + 1e-12)
    worth = num_batches / (variance_ratio.mean() + 1e-12)
    return float(np.clip(worth, len(history) / 4, 0.8 * standard[..., 0].size))
