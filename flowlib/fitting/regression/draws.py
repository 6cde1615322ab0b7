"""Weighted draws of a target, with its log density and gradient at each."""

from typing import NamedTuple

import numpy as np

NEGLIGIBLE = 1e-3  # a factor on a weight, below which the draw is dropped


class Draws(NamedTuple):
    """What a regression is fitted to, or is scored on."""

    x: np.ndarray
    """The draws, shaped (n, dim)."""
    weights: np.ndarray
    """One for each draw. They sum to 1."""
    log_p: np.ndarray
    """The target's log density at each draw, up to a constant."""
    gradient: np.ndarray
    """The gradient of that log density, shaped like `x`."""
    ess: float
    """The effective sample size: roughly how many independent draws they are worth."""

    def reweighted(self, factors: np.ndarray) -> "Draws":
        """These draws with their weights multiplied, without those whose factor is negligible.

        Args:
            factors: From 0 to 1 for each draw, such as a mixture component's responsibility for it.
        """
        is_kept = factors > NEGLIGIBLE
        weights = (self.weights * factors)[is_kept]
        return Draws(
            x=self.x[is_kept],
            weights=weights / weights.sum(),
            log_p=self.log_p[is_kept],
            gradient=self.gradient[is_kept],
            ess=self.ess * factors.mean(),
        )
