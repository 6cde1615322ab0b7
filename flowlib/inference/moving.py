"""Moving points of the target with the kernel, through a fitted proposal."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from flowlib.fitting.regression.proposal import Proposal, Sizes, padded
from flowlib.flows.low_rank import LowRank
from flowlib.flows.mixture import Mixture
from flowlib.flows.triangular import Triangular
from flowlib.inference.evaluation import Evaluator, in_background
from flowlib.inference.kernel import DEPTH, Kernel, Moves
from flowlib.inference.low_rank import MAX_RANK
from flowlib.inference.meter import Meter, OutOfBudget
from flowlib.inference.padded_low_rank import PaddedLowRank
from flowlib.inference.splitting import MAX_COMPONENTS
from flowlib.inference.symmetry import Region, Symmetry
from flowlib.runtime import devices
from flowlib.sampling import chains
from flowlib.sampling.kernel import Info
from flowlib.sampling.tuning import Tuning

CPU_LANES, MOST_LANES = 4, 256  # fixed, so that the draws do not depend on the number of cores
HEAVY_SHARE = 0.08  # of jumps
SHORT_SHARE = 0.12  # of trees
# The sizes that a mixture is padded to. Each new shape costs a compilation, and the kernel skips
# the components that are padding.
FEATURES, DEPTHS = (0, 32, 96, 256, 512), (0, 3, 5, 8)
FEW_DIMENSIONS = 32  # in which room for every component, and splines that are straight, cost little


class Moved(NamedTuple):
    """Transitions, with each array shaped (chain, step, ...)."""

    x: np.ndarray
    info: Info
    step_size: float
    """The one that the lanes had settled on by the end, if they were tuning it."""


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
    meter, (count, dim) = evaluator.meter, x.shape
    affordable = meter.left / (count * steps) - (moves.jumps + moves.swaps) - 1
    if affordable < 2:
        raise OutOfBudget
    if affordable < min(moves.max_leapfrogs, 2**DEPTH):
        moves = dataclasses.replace(moves, max_leapfrogs=2 ** int(np.log2(affordable)))
    region = Region.of(symmetry, evaluator.target)
    mixture, components = _for_kernel(proposal), np.int32(len(proposal.weights))
    outer = proposal.outer
    if isinstance(outer, LowRank):
        outer = PaddedLowRank.of(outer, min(dim, MAX_RANK))
    kernel = Kernel(evaluator.tempered, moves.typed(), outer, mixture, components, region)
    lanes = min(count, CPU_LANES if devices.is_one_cpu() else MOST_LANES)
    tuning = Tuning.start(step_size, np.ones((lanes, dim)))
    y = proposal.to_mixture(x)[0]
    proposals = moves.jumps + moves.swaps
    work = evaluator.cost * (min(2**DEPTH, moves.max_leapfrogs) / moves.tree_period + proposals)
    tuning, trace = chains.advance(rng, kernel, tuning, y, steps, work=work)
    meter.spend(chains.gradients(trace.info, proposals))
    x, log_det = proposal.from_mixture(trace.positions)
    info = trace.info._replace(lp=trace.info.lp - log_det)
    return Moved(x, info, float(np.median(tuning.tuned_step_size)))


def start_compiling(evaluator: Evaluator, symmetry: Symmetry, *, curved: bool) -> None:
    """Compile the kernel for a crowd on another core, while this thread does other work."""
    dim = evaluator.target.dim
    part = Triangular.gaussian(np.zeros(dim), np.eye(dim))
    proposal = Proposal.of([padded(part, Sizes(knots=curved))])
    idle = dataclasses.replace(evaluator, meter=Meter())
    moves, x = Moves(max_leapfrogs=1), np.zeros((1, dim))
    if dim <= FEW_DIMENSIONS:
        rng = np.random.default_rng(0)
        in_background(lambda: move(rng, idle, symmetry, proposal, moves, 1.0, x, 1))


def _for_kernel(proposal: Proposal) -> Mixture:
    """The proposal's mixture, in one of a few shapes."""
    mixture, dim = proposal.mixture, proposal.mixture.dim
    own, few = Sizes.smallest_for([mixture.components]), dim <= FEW_DIMENSIONS
    if own != Sizes():
        bends = mixture.components.bends
        features, depth = (
            0 if bends is None else bends.factors.shape[1],
            own.depth,
        )
        sizes = Sizes(
            _round_up(max(features, few), FEATURES),
            _round_up(max(depth, few), DEPTHS),
            own.knots or few,
        )
        parts = [padded(part, sizes) for part in proposal.components]
        mixture = Proposal.of(parts, proposal.weights).mixture
    room = MAX_COMPONENTS if few else _round_up(len(proposal.weights), (8, MAX_COMPONENTS))

    def with_room(array: np.ndarray) -> np.ndarray:
        roomy = np.zeros((room, *array.shape[1:]), array.dtype)
        roomy[: len(array)] = array
        return roomy

    return jax.tree.map(with_room, mixture)


def _round_up(value: int, sizes: tuple[int, ...]) -> int:
    return next((size for size in sizes if size >= value), value)
