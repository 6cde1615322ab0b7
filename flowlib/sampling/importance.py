"""Importance sampling through a flow."""

import dataclasses
import functools

import jax
import numpy as np
from jax import Array
from scipy.special import logsumexp, softmax

from flowlib.flows.base import Flow
from flowlib.results.problems import Problem
from flowlib.runtime import checks
from flowlib.sampling.coverage import cut_off, refuse_folds
from flowlib.sampling.weights import MAX_PARETO_K, efficiency, pareto_k, systematic
from flowlib.targets.base import Target, check_start, check_target, nowhere_finite

Samples = np.ndarray | dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class WeightedDraws:
    """Draws of a flow, with the weights w = p̃/q that correct them to the target."""

    unconstrained: np.ndarray
    """The draws as points of the target, shaped (n, dim)."""
    log_weights: np.ndarray
    findings: tuple[Problem, ...] = ()
    """The problems of the flow itself. Read `problems`, which has them all."""
    model: Target | None = None
    """The target, if it is a NumPyro model."""
    seed: int = 0
    """Of the draws of any discrete sites."""

    @functools.cached_property
    def samples(self) -> Samples:
        """The draws in the model's own units: a dict of sites, each shaped (n, *site shape).

        A plain target has no sites, and its draws are one array shaped (n, dim).
        """
        if self.model is None:
            return self.unconstrained
        sites = self.model.sites(self.unconstrained[None], self.seed)
        return {name: draws[0] for name, draws in sites.values.items()}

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

    def resample(self, key: Array, n: int) -> Samples:
        """n equally weighted draws, in the same form as `samples`."""
        samples = self.samples
        width = sum(array[0].size for array in jax.tree.leaves(samples))
        rng, n = checks.generator(key), checks.draws("n", n, width)
        rows = rng.permutation(systematic(rng, self.weights, n))
        if isinstance(samples, dict):
            return {name: draws[rows] for name, draws in samples.items()}
        return samples[rows]

    def __getstate__(self) -> dict[str, object]:
        """A pickle holds the sites in place of the model, whose code cannot be kept."""
        return vars(self) | {"samples": self.samples, "model": None}


def importance_sample(key: Array, target: Target, flow: Flow, n: int) -> WeightedDraws:
    """Draw n points from a flow and weight them to the target.

    Like any local method, it cannot see a mode on which the flow puts no draw.

        draws = flowlib.importance_sample(key, target, flow, 10_000)
        draws.log_evidence, draws.efficiency
    """
    check_target(target).check_flow(flow)
    with jax.enable_x64(True):
        x, log_q = jax.device_get(flow.sample_and_log_prob(key, n))
        refuse_folds(log_q)
        findings = cut_off(target, flow)
        x = np.nan_to_num(x)
        log_p = np.asarray(target.log_density(x))
        if np.isfinite(log_p).any():
            check_start(target, x, log_p)
        elif target.why_not_finite():  # otherwise the flow is at fault
            raise nowhere_finite(target)
        log_weights = log_p - log_q
        log_weights[np.isnan(log_weights)] = -np.inf
        if not np.isfinite(log_weights.max()):
            raise ValueError(
                "No draw of the flow has a finite weight. Check that the flow was fitted to this "
                "target, in its unconstrained coordinates."
            )
        # Padded labels scale the whole density, which would show in the evidence. Where that is no
        # constant, the evidence is the integral of the density as NumPyro has it.
        if target.posterior is not None:
            log_weights -= np.nan_to_num(target.posterior.log_surplus(x[np.isfinite(log_p)]))
    model = None if target.posterior is None else target
    seed = int(checks.generator(key).integers(2**32))
    return WeightedDraws(x, log_weights, tuple(findings), model, seed)
