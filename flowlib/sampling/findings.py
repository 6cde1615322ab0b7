"""The diagnostics that belong to Hamiltonian Monte Carlo: divergences and E-BFMI."""

from collections.abc import Mapping

import numpy as np

from flowlib.results.problems import RARE_DIVERGENCES, Problem
from flowlib.sampling.weights import covers_target

MIN_BFMI = 0.2  # below this, Stan warns too
DRAWS_FOR_BFMI = 100  # in each chain; with fewer, the estimate is too noisy to act on


def divergences(
    stats: Mapping[str, np.ndarray],
    proposed: np.ndarray,
    remedy: str = "Raise target_accept_prob, or reparameterise the model.",
) -> list[Problem]:
    """A problem if trajectories diverged, unless jumps make up for that.

    A divergent trajectory has met a region that NUTS cannot enter. Without jumps, even one is a
    problem. With them, divergences are harmless if they are rare, or if jumps reach all of the
    target and so enter that region in NUTS's place.

    Args:
        stats: The sampler's statistics, each shaped (chain, draw).
        proposed: The log weights of the jumps' proposals. It is empty if jumps are off.
        remedy: The advice with which the message ends.
    """
    num_divergent = stats["diverging"].sum()
    num_trajectories = stats["trees"].sum()
    if num_divergent == 0:
        return []

    has_jumps = proposed.size > 0
    is_rare = num_divergent <= RARE_DIVERGENCES * num_trajectories
    if has_jumps and (is_rare or covers_target(proposed, stats["log_weight"])):
        return []

    message = (
        f"{num_divergent} of {num_trajectories} trajectories diverged, so the draws may miss a "
        f"narrow region. {remedy}"
    )
    return [Problem("divergences", message)]


def low_bfmi(stats: Mapping[str, np.ndarray]) -> list[Problem]:
    """A problem if some chain's E-BFMI is low (Betancourt 2016, arXiv:1604.00695).

    The estimated Bayesian fraction of missing information compares the change of energy in one
    transition with the spread of the energy over the whole chain.
    """
    energy = stats["energy"]
    if energy.shape[1] < DRAWS_FOR_BFMI:
        return []

    mean_square_change = (np.diff(energy) ** 2).mean(1)
    variance = np.maximum(energy.var(1), np.finfo(float).tiny)
    least_bfmi = (mean_square_change / variance).min()
    if least_bfmi >= MIN_BFMI:
        return []

    message = (
        f"A chain crosses energy levels slowly (E-BFMI {least_bfmi:.2f}), as in a funnel, "
        "so it may miss a tail. Reparameterise the model, or use flowlib.infer."
    )
    return [Problem("low_bfmi", message)]
