"""What the statistics of NUTS's trees say about a run."""

from collections.abc import Mapping

import numpy as np

from flowlib.results.problems import Problem
from flowlib.sampling.weights import covers_target

# With jumps, the share of trees that may diverge. A few do wherever a flow has a thin seam, and a
# chain that cannot cross it by NUTS crosses it by a jump.
RARE_DIVERGENCES = 0.005
MIN_BFMI = 0.2
DRAWS_FOR_BFMI = 100


def divergences(
    stats: Mapping[str, np.ndarray],
    proposed: np.ndarray,
    remedy: str = "Raise target_accept_prob, or reparameterise the model.",
) -> list[Problem]:
    """A divergent tree has met a region that NUTS cannot enter, which matters unless jumps can.

    `proposed` holds the log weights of the jumps' proposals, if there were any.
    """
    count, trees = stats["diverging"].sum(), stats["trees"].sum()
    if not count:
        return []
    if proposed.size and (
        count <= RARE_DIVERGENCES * trees or covers_target(proposed, stats["log_weight"])
    ):
        return []
    message = f"{count} of {trees} trajectories diverged, so the draws may miss a narrow region."
    return [Problem("divergences", f"{message} {remedy}")]


def slow_energy(stats: Mapping[str, np.ndarray]) -> list[Problem]:
    """The fraction of missing information (Betancourt 2016, arXiv:1604.00695)."""
    energy = stats["energy"]
    if energy.shape[1] < DRAWS_FOR_BFMI:
        return []
    fraction = (np.diff(energy) ** 2).mean(1) / np.maximum(energy.var(1), np.finfo(float).tiny)
    if fraction.min() >= MIN_BFMI:
        return []
    message = (
        f"A chain crosses energy levels slowly (E-BFMI {fraction.min():.2f}), as in a funnel, "
        "so it may miss a tail. Reparameterise the model, or use flowlib.infer."
    )
    return [Problem("low_bfmi", message)]
