"""Importance sampling through a flow."""

import dataclasses

import jax
import numpy as np
from jax import Array
from scipy.special import logsumexp, softmax

from flowlib.flows.base import Flow
from flowlib.results.problems import Problem
from flowlib.runtime import checks, compute
from flowlib.sampling.coverage import cut_off, refuse_folds
from flowlib.sampling.weights import MAX_PARETO_K, efficiency, pareto_k, systematic
from flowlib.targets.base import Target, check_target


@dataclasses.dataclass(frozen=True)
class WeightedDraws:
    """Draws of a flow, with the weights w = p̃/q that correct them to the target."""

    samples: np.ndarray
    """Points of the target, shaped (n, dim)."""
    log_weights: np.ndarray
    findings: tuple[Problem, ...] = ()
    """The problems of the flow itself. Read `problems`, which has them all."""

    @property
    def weights(self) -> np.ndarray:
        """The weights, scaled to sum to 1."""
        return softmax(self.log_weights)

    @property
    def efficiency(self) -> float:
        """n_eff / n, where n_eff = (Σw)² / Σw². It is 1 for a perfect flow."""
        return efficiency(self.log_weights)

    @property
    def log_evidence(self) -> float:
        """log mean w, which estimates log Z."""
        return float(logsumexp(self.log_weights) - np.log(len(self.log_weights)))

    @property
    def log_evidence_error(self) -> float:
        """Its standard error, √((n − n_eff) / (n · n_eff))."""
        return float(np.sqrt(max(1 / self.efficiency - 1, 0) / len(self.log_weights)))

    @property
    def problems(self) -> list[Problem]:
        """Whether a few draws hold so much of the weight that the estimates cannot be trusted."""
        effective, shape = self.efficiency * len(self.log_weights), pareto_k(self.log_weights)
        if effective >= 100 and (shape <= MAX_PARETO_K or self.efficiency > 0.5):
            return [*self.findings]
        message = (
            f"The weights are uneven ({effective:.0f} effective draws, Pareto k {shape:.2f}), so "
            "the estimates and their error may be off. Raise n, or fit a better flow."
        )
        return [*self.findings, Problem("heavy_weights", message)]

    def resample(self, key: Array, n: int) -> np.ndarray:
        """n equally weighted draws."""
        rng, n = checks.generator(key), checks.draws("n", n, self.samples.shape[1])
        return self.samples[rng.permutation(systematic(rng, self.weights, n))]


def importance_sample(key: Array, target: Target, flow: Flow, n: int) -> WeightedDraws:
    """Draw n points from a flow and weight them to the target.

    Like any local method, it cannot see a mode on which the flow puts no draw.

        draws = flowlib.importance_sample(key, target, flow, 10_000)
        draws.log_evidence, draws.efficiency
    """
    check_target(target).check_flow(flow)
    with jax.enable_x64(True):
        x, log_q = compute.to_host(flow.sample_and_log_prob(key, n))
        refuse_folds(log_q)
        findings = cut_off(target, flow)
        log_weights = np.asarray(target.log_density(np.nan_to_num(x))) - log_q
    log_weights[np.isnan(log_weights)] = -np.inf
    if not np.isfinite(log_weights.max()):
        raise ValueError(
            "No draw of the flow has a finite weight. Check that the flow was fitted to this "
            "target, in its unconstrained coordinates."
        )
    return WeightedDraws(np.asarray(x), log_weights, tuple(findings))
