"""Checks of a learned posterior on simulations that it was not trained on."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.results.problems import Problem
from flowlib.runtime import checks, tables
from flowlib.simulation.fit import read_simulations
from flowlib.simulation.model import ConditionalFlow

FALSE_ALARMS = 0.01  # how often `problems` may flag an exact posterior
TOLERANCE = 1e-3  # ranks need no more


@dataclasses.dataclass(frozen=True)
class Calibration:
    """Where each true θ fell among `num_samples` draws of its posterior.

    For an exact posterior every rank is uniform on 0 to `num_samples`. So it is for the prior:
    passing shows that the posterior is honest, not that it is sharp.
    """

    ranks: np.ndarray
    """How many draws lie below the truth, shaped (simulations, dim).

    This is simulation-based calibration (Talts et al. 2018, arXiv:1804.06788).
    """
    density_ranks: np.ndarray
    """How many draws have a higher density than the truth, shaped (simulations,)."""
    num_samples: int

    def coverage(self, levels: ArrayLike) -> np.ndarray:
        """How often the truth lay in the highest-density region of each credible level.

        This is expected coverage (Hermans et al. 2022, arXiv:2110.06581). Below the level, the
        posterior is overconfident.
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
        """The shares that one column of ranks has, to compare with `levels`."""
        counts = np.bincount(ranks, minlength=self.num_samples + 1)
        return np.append(0, counts.cumsum()) / len(ranks)

    @property
    def band(self) -> float:
        """How far any of an exact posterior's curves strays from `levels`, in 99 runs of 100.

        It is the Dvoretzky–Kiefer–Wolfowitz bound, shared among the curves.
        """
        size, dim = self.ranks.shape
        return float(np.sqrt(np.log(2 * (dim + 1) / FALSE_ALARMS) / (2 * size)))

    @property
    def problems(self) -> list[Problem]:
        """The curves that leave the band. Empty: no check failed."""
        found, remedy = [], "Train on more simulations, and check that these share their prior."
        strays = [np.abs(self.cumulative(ranks) - self.levels).max() for ranks in self.ranks.T]
        if max(strays) > self.band:
            worst = int(np.argmax(strays))
            message = f"The ranks of theta[{worst}] are not uniform, so its posterior is off."
            found.append(Problem("ranks_not_uniform", f"{message} {remedy}"))
        excess = self.cumulative(self.density_ranks) - self.levels
        if abs(excess[worst := int(np.abs(excess).argmax())]) > self.band:
            code = "overconfident" if excess[worst] < 0 else "underconfident"
            level = self.levels[worst]
            message = f"{level:.0%} regions hold the truth {level + excess[worst]:.0%} of the time"
            found.append(Problem(code, f"The posterior is {code}: {message}. {remedy}"))
        return found


def calibrate(
    key: Array,
    flow: ConditionalFlow,
    theta: ArrayLike,
    x: Any = None,
    *,
    num_samples: int = 100,
    progress_bar: bool = True,
) -> Calibration:
    """Rank each true θ among draws of its posterior, on a few hundred fresh simulations.

    They must come from the prior and simulator of the training data.

        report = flowlib.calibrate(key, fit.flow, theta_new, x_new)
        report.problems, report.coverage([0.5, 0.9])
    """
    key = checks.key(key)
    checks.instance("flow", flow, ConditionalFlow, "Pass the .flow of fit_posterior's result.")
    theta = tables.in_order("theta", theta, flow.columns)
    truth, layout, rows = read_simulations(theta, x, least=10)
    checks.points("theta", truth, flow.dim)
    n = checks.draws("num_samples", num_samples, truth.size)
    options: dict[str, Any] = {"tolerance": TOLERANCE, "progress_bar": progress_bar}
    x = layout.join(rows)
    draws, log_q = flow.sample_and_log_prob(key, n * (len(truth) if x is None else 1), x, **options)
    at_truth = np.asarray(flow.log_prob(truth, x, **options))
    below = np.asarray(draws).reshape(len(truth), n, flow.dim) < truth[:, None]
    denser = np.asarray(log_q).reshape(len(truth), n) > at_truth[:, None]
    return Calibration(below.sum(axis=1), denser.sum(axis=1), n)
