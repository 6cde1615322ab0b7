"""Reasons to doubt a run, and the checks that any set of chains must pass."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from flowlib.sampling.statistics import Convergence

MAX_R_HAT = 1.01
MIN_ESS = 400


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
    if x.shape[1] < 8:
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
                f"Chains disagree on {name} (R-hat {value:.3f}). Raise num_samples, or inspect "
                "the site in GradientViewer.",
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


def divergence_problem(diverging: np.ndarray) -> list[Problem]:
    """Divergent transitions mean that some region may have been left out."""
    if not diverging.any():
        return []
    return [
        Problem(
            "divergences",
            f"{diverging.sum()} of {diverging.size} transitions diverged, so the draws may miss "
            "a narrow region. Raise target_accept_prob, or reparameterise the model.",
        )
    ]


def _worst(values: Mapping[str, np.ndarray]) -> tuple[str, float]:
    largest = {
        name: np.max(np.nan_to_num(v, nan=-np.inf), initial=-np.inf) for name, v in values.items()
    }
    name = max(largest, key=lambda name: largest[name])
    return name, float(largest[name])
