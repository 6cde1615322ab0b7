"""Reasons to doubt a run, and the checks that any set of chains must pass."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from flowlib.results.statistics import LEAST_DRAWS, Convergence

# These two limits are those of Vehtari et al. 2021 (arXiv:1903.08008), for four chains.
MAX_R_HAT = 1.01
MIN_ESS = 400  # effective draws in the bulk; the tails need half as many
R_HAT_ALLOWANCE = 0.005  # added to the limit for each tenfold increase in entries, past ten

MAX_ROUNDED = 0.002  # the share of draws in which a site's value may round to its bound
# With jumps, the share of trajectories that may diverge. A few do wherever a flow compresses the
# region between two modes, which makes its curvature too high for NUTS. A jump crosses it instead.
RARE_DIVERGENCES = 0.005


@dataclasses.dataclass(frozen=True)
class Problem:
    """A failed check. It prints as its message."""

    code: str
    """A stable name for programs to test, such as "r_hat". docs/problems.md lists them all."""
    message: str
    """What is wrong, and what to do about it."""

    def __str__(self) -> str:
        return self.message


def chain_problems(
    samples: Mapping[str, np.ndarray], diagnostics: Mapping[str, Convergence], x: np.ndarray
) -> list[Problem]:
    """The problems that the draws show by themselves, whichever sampler made them.

    Args:
        samples: Each site's draws, shaped (chain, draw, *site shape).
        diagnostics: R-hat and the effective sample sizes of the sites that are to be checked.
        x: The draws as points of the target, shaped (chain, draw, dim).
    """
    problems = _nan_draws(samples)
    if x.shape[1] < LEAST_DRAWS:
        too_few = Problem("low_ess", "There are too few draws to check. Raise num_samples.")
        return [*problems, too_few]
    return [*problems, *_stuck_chain(x), *_high_r_hat(diagnostics), *_low_ess(diagnostics)]


def r_hat_limit(entries: int) -> float:
    """1.01, and a little more for many entries, whose largest R-hat grows by chance alone."""
    return MAX_R_HAT + R_HAT_ALLOWANCE * max(0.0, np.log10(entries / 10))


def rounding_problems(rounded: Mapping[str, np.ndarray]) -> list[Problem]:
    """A problem if a constrained site often rounds to its bound, as a probability can to 1.

    Beyond that point the density that is computed is no longer the model's.

    Args:
        rounded: For each latent site, the draws in which it has been rounded to a bound.
    """
    if not rounded:
        return []
    site = max(rounded, key=lambda site: rounded[site].mean())
    share = rounded[site].mean()
    if share <= MAX_ROUNDED:
        return []

    message = (
        f"In {share:.1%} of the draws {site} is within rounding error of a bound, and any mass "
        "beyond that is cut off. Give it a prior that keeps further from its bounds, or sample "
        "its logit or logarithm and write the likelihood in terms of that."
    )
    return [Problem("rounded_to_bound", message)]


def _nan_draws(samples: Mapping[str, np.ndarray]) -> list[Problem]:
    for site, draws in samples.items():
        if np.isnan(draws).any():
            message = f"Some draws of {site} are NaN. Check how it is computed."
            return [Problem("not_finite", message)]
    return []


def _stuck_chain(x: np.ndarray) -> list[Problem]:
    """R-hat is not computed for a constant entry, so this needs a check of its own."""
    ranges = np.ptp(x, axis=1)
    if not (ranges == 0).any():
        return []

    message = (
        "A chain never moved along some coordinate. Check that the log density has a finite "
        "gradient. For nuts or neutra, also raise num_warmup."
    )
    return [Problem("stuck", message)]


def _high_r_hat(diagnostics: Mapping[str, Convergence]) -> list[Problem]:
    r_hats = {site: convergence.r_hat for site, convergence in diagnostics.items()}
    site, r_hat = _largest(r_hats)
    num_entries = sum(values.size for values in r_hats.values())
    if r_hat <= r_hat_limit(num_entries):
        return []

    message = (
        f"Chains disagree on {site} (R-hat {r_hat:.3f}). Raise num_samples. If that does "
        "not help, they are in separate modes: see result.modes."
    )
    return [Problem("r_hat", message)]


def _low_ess(diagnostics: Mapping[str, Convergence]) -> list[Problem]:
    # The tail ESS is doubled, so that one limit serves both.
    shortfalls = {
        site: MIN_ESS - np.fmin(convergence.ess_bulk, 2 * convergence.ess_tail)
        for site, convergence in diagnostics.items()
    }
    site, shortfall = _largest(shortfalls)
    if shortfall <= 0:
        return []

    bulk = np.nanmin(diagnostics[site].ess_bulk)
    tail = np.nanmin(diagnostics[site].ess_tail)
    message = (
        f"{site} has only {bulk:.0f} effective draws ({tail:.0f} in its tails), where "
        f"{MIN_ESS} ({MIN_ESS // 2}) are needed. Raise num_samples, or call extend."
    )
    return [Problem("low_ess", message)]


def _largest(values: Mapping[str, np.ndarray]) -> tuple[str, float]:
    """The site that has the largest value, and that value. A constant entry's NaN is ignored."""
    maxima = {}
    for site, entries in values.items():
        maxima[site] = np.max(np.nan_to_num(entries, nan=-np.inf), initial=-np.inf)
    site = max(maxima, key=lambda site: maxima[site])
    return site, float(maxima[site])
