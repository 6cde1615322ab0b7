"""Reasons to doubt a run, and the checks that any set of chains must pass."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from flowlib.results.statistics import LEAST_DRAWS, Convergence

MAX_R_HAT = 1.01
MIN_ESS = 400
MAX_ROUNDED = 0.002  # the share of draws that may lie where a site's value is its bound


@dataclasses.dataclass(frozen=True)
class Problem:
    """A failed check. `code` is stable, for programs; it prints as a sentence with a remedy."""

    code: str
    message: str

    def __str__(self) -> str:
        return self.message


def chain_problems(
    samples: Mapping[str, np.ndarray], diagnostics: Mapping[str, Convergence], x: np.ndarray
) -> list[Problem]:
    """What R-hat, effective sample sizes and the draws themselves say."""
    found = []
    if broken := [name for name, draws in samples.items() if np.isnan(draws).any()]:
        found.append(
            Problem("not_finite", f"Some draws of {broken[0]} are NaN. Check how it is computed.")
        )
    if x.shape[1] < LEAST_DRAWS:
        return [*found, Problem("low_ess", "There are too few draws to check. Raise num_samples.")]
    if (np.ptp(x, axis=1) == 0).any():
        found.append(
            Problem(
                "stuck",
                "A chain never moved along some coordinate. Raise num_warmup, and check that "
                "the log density has a finite gradient.",
            )
        )
    name, value = _worst({name: d.r_hat for name, d in diagnostics.items()})
    if value > r_hat_limit(sum(d.r_hat.size for d in diagnostics.values())):
        found.append(
            Problem(
                "r_hat",
                f"Chains disagree on {name} (R-hat {value:.3f}). Raise num_samples. If that does "
                "not help, they are in separate modes: see result.modes.",
            )
        )
    name, value = _worst(
        {name: -np.fmin(d.ess_bulk, 2 * d.ess_tail) for name, d in diagnostics.items()}
    )
    if -value < MIN_ESS:
        bulk, tail = (np.nanmin(ess) for ess in diagnostics[name][1:])
        found.append(
            Problem(
                "low_ess",
                f"{name} has only {bulk:.0f} effective draws ({tail:.0f} in its tails), where "
                f"{MIN_ESS} ({MIN_ESS // 2}) are needed. Raise num_samples, or call extend.",
            )
        )
    return found


def r_hat_limit(entries: int) -> float:
    """1.01, and a little more for many entries, whose largest R-hat grows by chance alone."""
    return MAX_R_HAT + 0.005 * max(0.0, np.log10(entries / 10))


def rounding_problems(rounded: Mapping[str, np.ndarray]) -> list[Problem]:
    """Past where a constrained value rounds to its bound, the density is no longer the model's."""
    name = max(rounded, key=lambda name: rounded[name].mean())
    if (share := rounded[name].mean()) <= MAX_ROUNDED:
        return []
    message = (
        f"In {share:.1%} of the draws {name} is within rounding error of a bound, and any mass "
        "beyond that is cut off. Give it a prior that keeps further from its bounds, or sample "
        "its logit or logarithm and write the likelihood in terms of that."
    )
    return [Problem("rounded_to_bound", message)]


def _worst(values: Mapping[str, np.ndarray]) -> tuple[str, float]:
    largest = {
        name: np.max(np.nan_to_num(v, nan=-np.inf), initial=-np.inf) for name, v in values.items()
    }
    name = max(largest, key=lambda name: largest[name])
    return name, float(largest[name])
