"""The state of the warm-up, and the record of one of its rounds."""

import numpy as np

from flowlib.fitting.regression.proposal import Proposal
from flowlib.flows.parts import Part
from flowlib.inference.moving import Moved
from flowlib.inference.symmetry import Symmetry


class Tuned(Part):
    """A flow and a step size, how well they have done, and where the points are."""

    proposal: Proposal
    step_size: float
    x: np.ndarray
    has_particles: bool
    """Whether the points are many particles, or a few chains."""
    log_evidence: float
    """The latest estimate, or −inf."""
    jump_rate: float = 0.0
    """The share of the flow's proposals that are accepted."""
    neglected: float = 1.0
    """The share of the mass that those proposals seldom reach."""
    keeps_to_one_copy: bool = True
    """Jumps need the points in one symmetric copy, but its edges cut long trees short."""

    def region(self, symmetry: Symmetry) -> Symmetry:
        """The symmetry to whose region the points are confined."""
        return symmetry if self.keeps_to_one_copy else Symmetry.none(0)

    def far_apart(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """n points, from different components first, so that R-hat shows if chains cannot cross."""
        x = rng.permutation(self.x)
        _, firsts = np.unique(self.proposal.log_terms(x).argmax(0), return_index=True)
        order = np.concatenate([np.sort(firsts), np.setdiff1d(np.arange(len(x)), firsts)])
        return x[np.resize(order, n)]


class Round(Part):
    """One flow, and how the kernel did through it."""

    components: int
    jump_rate: float
    step_size: float
    tree_length: float
    """The mean number of leapfrog steps."""
    settled: bool
    """Whether the points had stopped drifting."""
    flow_draws: np.ndarray
    """To be shown."""

    @staticmethod
    def of(rng: np.random.Generator, tuned: Tuned, moved: Moved, settled: bool) -> "Round":
        _, num_steps, dim = moved.x.shape
        return Round(
            components=len(tuned.proposal.weights),
            jump_rate=tuned.jump_rate,
            step_size=tuned.step_size,
            tree_length=float(moved.info.n_steps[:, num_steps // 2 :].mean()),
            settled=settled,
            flow_draws=tuned.proposal.sample(rng, min(512, 2**16 // dim)),
        )
