"""Moving points of the target with the kernel, through a fitted proposal."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from flowlib.fitting.regression.proposal import Proposal, Sizes, padded
from flowlib.flows.low_rank import LowRank
from flowlib.flows.triangular import Triangular
from flowlib.inference.evaluation import Evaluator, in_background
from flowlib.inference.kernel import DEPTH, Kernel, Moves
from flowlib.inference.proposals.low_rank import MAX_RANK
from flowlib.inference.proposals.padded_low_rank import PaddedLowRank
from flowlib.inference.proposals.splitting import MAX_COMPONENTS
from flowlib.inference.symmetry import Region, Symmetry
from flowlib.runtime import devices
from flowlib.sampling import chains
from flowlib.sampling.kernel import Info
from flowlib.sampling.tuning import Tuning

# The points are shared among groups that run side by side. Their number is fixed, so that the draws
# do not depend on the number of cores.
CPU_GROUPS, MOST_GROUPS = 4, 256
FEW_DIMENSIONS = 32  # in which room for every component, and splines that are straight, cost little


class Moved(NamedTuple):
    """Transitions, with each array shaped (chain, step, ...)."""

    x: np.ndarray
    info: Info
    step_size: float
    """The one that the groups had settled on by the end, if they were tuning it."""


def fits_budget(evaluator: Evaluator, moves: Moves, transitions: int) -> bool:
    """Whether there is room for so many transitions, if their trees are cut short."""
    return evaluator.meter.allows(transitions * (moves.jumps + moves.swaps + 3))


def move(
    rng: np.random.Generator,
    evaluator: Evaluator,
    symmetry: Symmetry,
    proposal: Proposal,
    moves: Moves,
    step_size: float,
    x: np.ndarray,
    steps: int,
) -> Moved:
    """`steps` transitions from each row of x. Near the end of a budget, trees are cut short."""
    count, dim = x.shape
    num_proposals = moves.jumps + moves.swaps
    longest = min(moves.max_leapfrogs, 2**DEPTH)
    affordable = evaluator.meter.left / (count * steps) - num_proposals - 1
    if affordable < longest:
        longest = 2 ** int(np.log2(max(affordable, 2)))
        moves = dataclasses.replace(moves, max_leapfrogs=longest)

    shaped = _padded(proposal) if evaluator.config.use.padding else proposal
    kernel = Kernel(
        density=evaluator.tempered,
        moves=moves.typed(),
        outer=shaped.outer,
        mixture=shaped.mixture,
        num_components=np.int32(len(proposal.weights)),
        region=Region.of(symmetry, evaluator.target),
    )
    num_groups = min(count, CPU_GROUPS if devices.is_one_cpu() else MOST_GROUPS)
    tuning = Tuning.start(step_size, np.ones((num_groups, dim)))
    work = evaluator.cost * (longest / moves.tree_period + num_proposals)
    y, _ = proposal.to_mixture(x)
    tuning, trace = chains.advance(rng, kernel, tuning, y, steps, work=work)
    evaluator.meter.spend(chains.gradients(trace.info, num_proposals))

    x, log_det = proposal.from_mixture(trace.positions)
    info = trace.info._replace(lp=trace.info.lp - log_det)
    return Moved(x, info, float(np.median(tuning.tuned_step_size)))


def start_compiling(evaluator: Evaluator, symmetry: Symmetry, *, curved: bool) -> None:
    """Compile the kernel for particles on another core, while this thread does other work."""
    dim = evaluator.target.dim
    if dim > FEW_DIMENSIONS:
        return
    standard = Triangular.gaussian(np.zeros(dim), np.eye(dim))
    proposal = Proposal.of([padded(standard, Sizes(knots=curved))])
    moves = Moves(max_leapfrogs=1)
    rng = np.random.default_rng(0)
    x = np.zeros((1, dim))
    in_background(lambda: move(rng, evaluator.uncounted(), symmetry, proposal, moves, 1.0, x, 1))


def _padded(proposal: Proposal) -> Proposal:
    """The same density in one of a few shapes, since each new shape costs a compilation.

    The kernel skips the components that are padding.
    """
    mixture = proposal.mixture
    is_small = mixture.dim <= FEW_DIMENSIONS
    own = Sizes.smallest_for([mixture.components])
    if own != Sizes():
        bends = mixture.components.bends
        features = 0 if bends is None else bends.factors.shape[1]
        sizes = Sizes(
            features=_round_up(max(features, is_small), (0, 32, 96, 256, 512)),
            depth=_round_up(max(own.depth, is_small), (0, 3, 5, 8)),
            knots=own.knots or is_small,
        )
        parts = [padded(part, sizes) for part in proposal.components]
        mixture = Proposal.of(parts, proposal.weights).mixture

    room = 8 if len(proposal.weights) <= 8 and not is_small else MAX_COMPONENTS

    def with_room(array: np.ndarray) -> np.ndarray:
        roomy = np.zeros((room, *array.shape[1:]), array.dtype)
        roomy[: len(array)] = array
        return roomy

    outer = proposal.outer
    if isinstance(outer, LowRank):
        outer = PaddedLowRank.of(outer, min(outer.dim, MAX_RANK))
    return Proposal(jax.tree.map(with_room, mixture), outer)


def _round_up(value: int, sizes: tuple[int, ...]) -> int:
    return next((size for size in sizes if size >= value), value)
