"""A linear flow for many dimensions: a scale for each coordinate, and a few oblique directions.

As a preconditioner for HMC, it is a mass matrix that is diagonal plus low rank.
"""

from typing import Any

import numpy as np

from flowlib.flows.base import Flow, Values
from flowlib.flows.parts import frozen
from flowlib.runtime.arrays import namespace, times


class LowRank(Flow):
    """x = centre + spread · (z + Uᵀ((stretch − 1) · Uz)), where U's rows are orthonormal.

    So z is scaled by `stretch` along each row of U, and left alone in every other direction. The
    cost is the dimension times the rank. Like a triangular map, it also takes NumPy arrays of any
    number of points.
    """

    centre: np.ndarray
    """The mean of x."""
    spread: np.ndarray = frozen()
    """The scale of each coordinate."""
    directions: np.ndarray = frozen()
    """U, shaped (rank, dim)."""
    stretch: np.ndarray = frozen()
    """The standard deviation of x / spread along each direction."""

    @property
    def dim(self) -> int:
        return self.centre.shape[-1]

    def forward_point(self, z: Values) -> tuple[Values, Values]:
        stretched = self._stretched(z, self.stretch)
        return self.centre + self.spread * stretched, self._log_det()

    def inverse_point(self, x: Values) -> tuple[Values, Values]:
        standardised = (x - self.centre) / self.spread
        return self._stretched(standardised, 1 / self.stretch), -self._log_det()

    def pull_gradients(self, gradients: Values) -> Values:
        """Gradients in x as gradients in z: the transpose of the Jacobian, times each."""
        return self._stretched(self.spread * gradients, self.stretch)

    def _stretched(self, z: Values, factors: np.ndarray) -> Values:
        """z, scaled by one factor along each direction."""
        changes = (factors - 1) * times(self.directions, z)
        return z + times(self.directions.T, changes)

    def _log_det(self) -> Any:
        """log det ∂x/∂z, which is constant. It is NumPy's or JAX's, as the fields are."""
        xp = namespace(self)
        return xp.log(self.spread).sum() + xp.log(self.stretch).sum()
