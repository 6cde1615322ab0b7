"""A chain's step size and mass matrix.

The step size is tuned by BlackJAX's dual averaging (Hoffman and Gelman 2014, section 3.2), which
moves it up or down until trees have the wanted acceptance rate.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from flowlib.runtime.arrays import AnyArray


class Tuning(NamedTuple):
    """The diagonal of the inverse mass matrix, and then BlackJAX's state of dual averaging."""

    inverse_mass: AnyArray
    log_step_size: AnyArray
    """The one to use now."""
    log_step_size_avg: AnyArray
    """A weighted average of those so far, which is the one to keep."""
    step: AnyArray
    """How many updates there have been, counted from 1."""
    avg_error: AnyArray
    """The mean shortfall of the acceptance rate."""
    mu: AnyArray
    """The log step size toward which the updates are shrunk."""

    @staticmethod
    def start(step_size: float | np.ndarray, inverse_mass: np.ndarray) -> "Tuning":
        """The state at which tuning begins, for each row of `inverse_mass`."""
        zeros = np.zeros(len(inverse_mass))
        log_step_size = np.log(step_size) + zeros
        return Tuning(
            inverse_mass=inverse_mass,
            log_step_size=log_step_size,
            log_step_size_avg=log_step_size,
            step=zeros + 1,
            avg_error=zeros,
            mu=log_step_size + np.log(2),  # twice the first step size, where Stan has ten times
        )

    @property
    def tuned_step_size(self) -> np.ndarray:
        """The step size that tuning has settled on."""
        return np.exp(self.log_step_size_avg)

    def updated(self, acceptance_rate: Array, target_accept: float) -> "Tuning":
        """One chain's state after a tree with this acceptance rate."""
        from blackjax.adaptation import step_size  # slow to import

        _, update, _ = step_size.dual_averaging_adaptation(target_accept)
        fields = self._asdict()
        del fields["inverse_mass"]
        averaging = update(step_size.DualAveragingAdaptationState(**fields), acceptance_rate)
        return self._replace(**averaging._asdict())
