"""Checks of a learned posterior on simulations that it was not trained on."""

import dataclasses

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.results.problems import Problem
from flowlib.runtime import checks, tables
from flowlib.simulation.context import Data
from flowlib.simulation.inputs import read_simulations
from flowlib.simulation.model import ConditionalFlow

FALSE_ALARM_RATE = 0.01  # how often `problems` may flag an exact posterior
TOLERANCE = 1e-3  # of the ODE solver. Ranks need no more.


@dataclasses.dataclass(frozen=True)
class Calibration:
    """Where each true θ fell among `num_samples` draws of its posterior.

    For an exact posterior every rank is uniform on 0 to `num_samples`. So it is for the prior:
    passing shows that the posterior is calibrated, not that it is informative.
    """

    ranks: np.ndarray
    """How many draws lie below the truth, shaped (simulations, dim).

    This is simulation-based calibration (Talts et al. 2018, arXiv:1804.06788).
    """
    density_ranks: np.ndarray
    """How many draws have a higher density than the truth, shaped (simulations,)."""
    num_samples: int
    """The posterior draws for each simulation."""

    def coverage(self, levels: ArrayLike) -> np.ndarray:
        """How often the truth lay in the highest-density region of each credible level.

        This is expected coverage (Hermans et al. 2022, arXiv:2110.06581). Below the level, the
        posterior is overconfident.

        Args:
            levels: One or more credible levels between 0 and 1.
        """
        shares = np.asarray(checks.finite("levels", levels), np.float64)
        if ((shares < 0) | (shares > 1)).any():
            raise ValueError("levels must lie between 0 and 1, such as 0.9 for 90%.")
        return np.interp(shares, self.levels, self.cumulative(self.density_ranks))

    @property
    def levels(self) -> np.ndarray:
        """The shares of ranks below 0, 1, …, num_samples + 1 that an exact posterior has."""
        return np.linspace(0, 1, self.num_samples + 2)

    def cumulative(self, ranks: np.ndarray) -> np.ndarray:
        """The empirical distribution function of some ranks, to compare with `levels`.

        Args:
            ranks: One column of `ranks`, or `density_ranks`.
        """
        counts = np.bincount(ranks, minlength=self.num_samples + 1)
        return np.append(0, counts.cumsum()) / len(ranks)

    @property
    def band(self) -> float:
        """A distance from `levels` that an exact posterior's curves keep within, in 99 runs of 100.

        It is the Dvoretzky–Kiefer–Wolfowitz bound, with a Bonferroni correction for the curves:
        one for each parameter, and one for the density.
        """
        size, dim = self.ranks.shape
        num_curves = dim + 1
        return float(np.sqrt(np.log(2 * num_curves / FALSE_ALARM_RATE) / (2 * size)))

    @property
    def problems(self) -> list[Problem]:
        """The curves that leave the band. The list is empty if no check failed."""
        problems = []
        remedy = "Train on more simulations, and check that these share their prior."

        distances = [np.abs(self.cumulative(ranks) - self.levels).max() for ranks in self.ranks.T]
        parameter = np.argmax(distances)
        if distances[parameter] > self.band:
            message = f"The ranks of theta[{parameter}] are not uniform, so its posterior is off."
            problems.append(Problem("ranks_not_uniform", f"{message} {remedy}"))

        excesses = self.cumulative(self.density_ranks) - self.levels
        worst = np.abs(excesses).argmax()
        level = self.levels[worst]
        excess = excesses[worst]
        if abs(excess) > self.band:
            code = "overconfident" if excess < 0 else "underconfident"
            message = f"{level:.0%} regions hold the truth {level + excess:.0%} of the time"
            problems.append(Problem(code, f"The posterior is {code}: {message}. {remedy}"))
        return problems


def calibrate(
    key: Array,
    flow: ConditionalFlow,
    theta: ArrayLike,
    x: Data = None,
    *,
    num_samples: int = 100,
    progress_bar: bool = True,
) -> Calibration:
    """Rank each true θ among draws of its posterior, on a few hundred fresh simulations.

        report = flowlib.calibrate(key, fit.flow, theta_new, x_new)
        report.problems, report.coverage([0.5, 0.9])

    Args:
        key: A JAX key.
        flow: The `flow` of `fit_posterior`'s result.
        theta: Draws of the training data's prior that were not trained on, shaped (n, dim).
        x: The data simulated from each, in the same form as in training.
        num_samples: The posterior draws for each simulation.
        progress_bar: Whether to show progress.
    """
    key = checks.key(key)
    checks.instance("flow", flow, ConditionalFlow, "Pass the .flow of fit_posterior's result.")
    theta = tables.in_order("theta", theta, flow.columns)
    truth, rows, layout = read_simulations(theta, x, least=10)
    checks.points("theta", truth, flow.dim)
    num_samples = checks.draws("num_samples", num_samples, truth.size)

    x = layout.join(rows)  # without the simulations that failed
    # With no context there is only one posterior, which gives the draws for every simulation.
    n = num_samples * len(truth) if x is None else num_samples
    draws, log_q = flow.sample_and_log_prob(
        key, n, x, tolerance=TOLERANCE, progress_bar=progress_bar
    )
    log_q_truth = flow.log_prob(truth, x, tolerance=TOLERANCE, progress_bar=progress_bar)

    shape = (len(truth), num_samples)
    is_below = np.asarray(draws).reshape(*shape, flow.dim) < truth[:, None]
    is_denser = np.asarray(log_q).reshape(shape) > np.asarray(log_q_truth)[:, None]
    return Calibration(is_below.sum(axis=1), is_denser.sum(axis=1), num_samples)
