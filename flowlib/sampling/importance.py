"""Importance sampling, with a flow as the proposal."""

import dataclasses
import functools

import jax
import numpy as np
from jax import Array
from scipy.special import logsumexp, softmax

from flowlib.flows.base import Flow
from flowlib.results.problems import Problem
from flowlib.runtime import checks
from flowlib.sampling.coverage import check_bijective, mass_beyond_bounds
from flowlib.sampling.weights import MAX_PARETO_K, efficiency, pareto_k, systematic
from flowlib.targets.base import Target, check_start, check_target, nowhere_finite

Samples = np.ndarray | dict[str, np.ndarray]
"""The draws of a plain target, or those of each site of a model."""

MIN_EFFECTIVE_DRAWS = 100  # with fewer, the estimates are reported as unreliable
# Pareto k does not depend on the size of the weights' tail, only on its shape, and so it can be
# large for weights that are all nearly equal. Above this efficiency it is ignored.
SAFE_EFFICIENCY = 0.5


@dataclasses.dataclass(frozen=True)
class WeightedDraws:
    """Draws of a flow q, with the weights w = p̃/q that correct them to the target p̃."""

    unconstrained: np.ndarray
    """The draws as points of the target, shaped (n, dim)."""
    log_weights: np.ndarray
    """log w at each draw, not normalised. It is −inf where the target has no density."""
    findings: tuple[Problem, ...] = ()
    """The problems of the flow itself. Read `problems`, which has them all."""
    model: Target | None = None
    """The target, if it is a NumPyro model."""
    seed: int = 0
    """The seed with which any discrete sites are drawn, given the continuous ones."""

    @functools.cached_property
    def samples(self) -> Samples:
        """The draws in the model's own units: a dict of sites, each shaped (n, *site shape).

        A plain target has no sites, and its draws are one array shaped (n, dim).
        """
        if self.model is None:
            return self.unconstrained
        as_one_chain = self.unconstrained[None]
        sites = self.model.sites(as_one_chain, self.seed)
        return {name: chains[0] for name, chains in sites.values.items()}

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
        """log mean w, which estimates the log of the target's normalising constant."""
        return float(logsumexp(self.log_weights) - np.log(len(self.log_weights)))

    @property
    def log_evidence_error(self) -> float:
        """The standard error of `log_evidence`, √((n − n_eff) / (n · n_eff))."""
        relative_variance = max(1 / self.efficiency - 1, 0)
        return float(np.sqrt(relative_variance / len(self.log_weights)))

    @property
    def problems(self) -> list[Problem]:
        """Every check that failed, as when a few draws hold most of the weight."""
        effective_draws = self.efficiency * len(self.log_weights)
        tail_shape = pareto_k(self.log_weights)
        is_tail_harmless = tail_shape <= MAX_PARETO_K or self.efficiency > SAFE_EFFICIENCY
        if effective_draws >= MIN_EFFECTIVE_DRAWS and is_tail_harmless:
            return list(self.findings)

        message = (
            f"The weights are uneven ({effective_draws:.0f} effective draws, Pareto k "
            f"{tail_shape:.2f}), so the estimates and their error may be off. Raise n, or fit a "
            "better flow."
        )
        return [*self.findings, Problem("heavy_weights", message)]

    def resample(self, key: Array, n: int) -> Samples:
        """Equally weighted draws, in the same form as `samples`, by systematic resampling.

        Args:
            key: A JAX random key.
            n: How many draws to return. A draw with a large weight appears several times.
        """
        samples = self.samples
        numbers_per_draw = sum(array[0].size for array in jax.tree.leaves(samples))
        rng = checks.generator(key)
        n = checks.draws("n", n, numbers_per_draw)

        # Systematic resampling leaves repeats side by side. Shuffled, any subset is a fair sample.
        rows = rng.permutation(systematic(rng, self.weights, n))
        if isinstance(samples, dict):
            return {name: draws[rows] for name, draws in samples.items()}
        return samples[rows]

    def __getstate__(self) -> dict[str, object]:
        """A pickle holds the sites in place of the model, whose code cannot be kept."""
        return vars(self) | {"samples": self.samples, "model": None}


def importance_sample(key: Array, target: Target, flow: Flow, n: int) -> WeightedDraws:
    """Draw points from a flow and weight them to the target.

    Like any local method, it cannot see a mode on which the flow puts no draw.

        draws = flowlib.importance_sample(key, target, flow, 10_000)
        draws.log_evidence, draws.efficiency

    Args:
        key: A JAX random key.
        target: The density to weight the draws to. It need not be normalised.
        flow: The proposal, fitted to the target in its unconstrained coordinates.
        n: How many draws to make.
    """
    check_target(target).check_flow(flow)
    with jax.enable_x64(True):
        x, log_q = jax.device_get(flow.sample_and_log_prob(key, n))
        check_bijective(log_q)
        findings = mass_beyond_bounds(target, flow)
        x = np.nan_to_num(x)
        log_weights = _log_weights(target, x, log_q)

    model = None if target.posterior is None else target
    seed = int(checks.generator(key).integers(2**32))
    return WeightedDraws(x, log_weights, tuple(findings), model, seed)


def _log_weights(target: Target, x: np.ndarray, log_q: np.ndarray) -> np.ndarray:
    """log w at a flow's draws x, or an error that says why none has a weight."""
    log_p = np.asarray(target.log_density(x))
    is_finite = np.isfinite(log_p)
    if is_finite.any():
        check_start(target, x, log_p)
    elif target.why_not_finite():  # otherwise the flow is at fault, which is reported below
        raise nowhere_finite(target)

    log_weights = log_p - log_q
    log_weights[np.isnan(log_weights)] = -np.inf
    if not np.isfinite(log_weights.max()):
        raise ValueError(
            "No draw of the flow has a finite weight. Check that the flow was fitted to this "
            "target, in its unconstrained coordinates."
        )

    # A masked discrete latent has no prior, so summing it out multiplies the whole density by a
    # constant, which would show in the evidence. If the factor varies then `log_excess_mass`
    # is NaN, and the evidence is left as the integral of the density as NumPyro has it.
    if target.posterior is not None:
        log_weights -= np.nan_to_num(target.posterior.log_excess_mass(x[is_finite]))
    return log_weights
