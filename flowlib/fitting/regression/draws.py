"""Weighted points of a target, with all that is known about them."""

from typing import NamedTuple

import numpy as np

NEGLIGIBLE = 1e-3  # a factor on a weight, below which the draw is dropped


class Draws(NamedTuple):
    """What a regression fits to, or is judged on."""

    x: np.ndarray
    weights: np.ndarray  # they sum to 1
    log_p: np.ndarray
    gradient: np.ndarray
    independent: float  # roughly how many independent draws they are worth

    def reweighted(self, factors: np.ndarray) -> "Draws":
        """These draws with their weights multiplied, less those that no longer count."""
        keep = factors > NEGLIGIBLE
        weights = (self.weights * factors)[keep]
        worth = self.independent * factors.mean()
        return Draws(
            self.x[keep], weights / weights.sum(), self.log_p[keep], self.gradient[keep], worth
        )
