"""Flow matching: regress a velocity field on straight paths from noise to the draws."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from numpy.typing import ArrayLike

from flowlib.fitting import loop, paths
from flowlib.fitting.batches import Rows
from flowlib.flows import Chain, ContinuousFlow, continuous
from flowlib.flows.ode import MAX_DIM
from flowlib.flows.units import standardise
from flowlib.runtime import checks, tables

EPSILON = 1e-6
TIME_PRIOR = 1.5  # times are u^(1/(1 + this)), crowded toward t = 1, where the fine detail is


def fit_flow_matching(
    key: Array,
    samples: ArrayLike,
    *,
    hidden: Sequence[int] | None = None,
    num_steps: int = 5000,
    batch_size: int = 512,
    learning_rate: float = 3e-2,
    sigma_min: float = 1e-4,
    progress_bar: bool = True,
) -> loop.Fit:
    """Fit a continuous flow to draws shaped (n, dim), with no ODE solve during training.

    With xₜ = t x₁ + (1 − (1 − σ_min) t) x₀, it minimises ‖v(t, xₜ) − (x₁ − (1 − σ_min) x₀)‖²
    over draws x₁ and noise x₀ (Lipman et al. 2023, arXiv:2210.02747). `hidden` is as for
    `flows.continuous`.

        flow = flowlib.fit_flow_matching(key, draws).flow
    """
    rng = checks.generator(key)
    draws = checks.samples("samples", samples)
    if draws.shape[1] > MAX_DIM:
        raise ValueError(
            f"samples has {draws.shape[1]:,} columns, past a continuous flow's limit of {MAX_DIM}. "
            "Use fit_max_likelihood."
        )
    standard, units, _ = standardise(draws)
    flow = continuous(checks.new_key(rng), draws.shape[1], hidden=hidden)
    path = paths.choose(
        "flow_matching", EPSILON, time_prior_exponent=TIME_PRIOR, sigma_min=sigma_min
    )
    fit = loop.train(
        checks.new_key(rng),
        _Matching(loop.batch("batch_size", batch_size, flow)),
        flow,
        [(Rows.of(standard), path)],
        num_steps=num_steps,
        learning_rate=learning_rate,
        optimizer=loop.muon,
        title="Flow matching",
        progress_bar=progress_bar,
    )
    fitted = Chain([fit.flow.after_training(rng), *units], tables.columns_of_draws(samples))
    return dataclasses.replace(fit, flow=fitted)


@dataclasses.dataclass(frozen=True)
class _Matching:
    batch_size: int

    def __call__(self, flow: ContinuousFlow, data: tuple[Rows, Any], key: Array) -> Array:
        (rows, path), (first, second) = data, jax.random.split(key)
        draws = rows.batch(first, -(-self.batch_size // 2))
        return path.loss(lambda _, t, x: flow.field(t, x), second, draws)
