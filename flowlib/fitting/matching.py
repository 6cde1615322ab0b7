"""Flow matching: regress a velocity field on straight paths from noise to the draws."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.fitting import couplings, loop, paths
from flowlib.fitting.batches import Rows, read_draws
from flowlib.fitting.paths import ProbabilityPath
from flowlib.flows import Chain, ContinuousFlow, Flow
from flowlib.flows.base import check_flow
from flowlib.flows.ode import MAX_DIM, VelocityField
from flowlib.flows.units import standardise
from flowlib.runtime import checks

EPSILON = 1e-6  # training times run up to 1 − ε
LATE_TIMES = 1.5  # the exponent α of a time prior p(t) ∝ t^α that favours times near 1


@dataclasses.dataclass(frozen=True)
class _FlowMatchingLoss:
    """The mean squared error of a flow's velocity field, on a minibatch of straight paths."""

    batch_size: int
    """Paths in each minibatch."""
    is_paired: bool
    """Whether each row holds a base point beside its draw. If not, every step draws fresh ones."""

    def __call__(
        self, flow: ContinuousFlow, data: tuple[Rows, ProbabilityPath], key: Array
    ) -> Array:
        rows, path = data
        batch_key, path_key = jax.random.split(key)

        def velocity(context: None, t: Array, x: Array) -> Array:
            return flow.field(t, x)

        if self.is_paired:
            draws, noise = rows.batch(batch_key, self.batch_size)
            times = path.times(path_key, self.batch_size)
            return path.error(velocity, times, draws, noise)

        # `path.loss` makes two paths from each draw.
        draws = rows.batch(batch_key, math.ceil(self.batch_size / 2))
        return path.loss(velocity, path_key, draws)


def fit_flow_matching(
    key: Array,
    samples: ArrayLike,
    flow: Flow | None = None,
    *,
    coupling: str = "independent",
    noise: ArrayLike | None = None,
    hidden: Sequence[int] | None = None,
    num_steps: int = 5000,
    batch_size: int = 512,
    learning_rate: float = 3e-2,
    sigma_min: float = 1e-4,
    callback: loop.Callback | None = None,
    progress_bar: bool = True,
) -> loop.Fit[Flow]:
    """Fit a continuous flow to draws, with no ODE solve during training.

    With xₜ = t x₁ + (1 − (1 − σ_min) t) x₀, it minimises ‖v(t, xₜ) − (x₁ − (1 − σ_min) x₀)‖²
    over draws x₁ and base points x₀ (Lipman et al. 2023, arXiv:2210.02747). The field works on
    standardised draws, and the fitted flow ends in layers that restore their units.

        flow = flowlib.fit_flow_matching(key, draws).flow

    Args:
        key: A JAX key.
        samples: The draws, shaped (n, dim).
        flow: Where to start: a `ContinuousFlow`, whose field may be any Equinox or Flax module; or
            the flow of an earlier fit, which keeps its units.
        coupling: How draws and base points are paired: "independent", or "optimal" for optimal
            transport within minibatches, which gives straighter paths.
        noise: The base point that goes with each draw, in place of either. With a fitted flow's
            own pairs, z and `flow.forward(z)`, this is reflow (Liu et al. 2023, arXiv:2209.03003).
        hidden: The widths of the default network's layers, as for `flows.continuous`.
        num_steps: Steps of the optimiser.
        batch_size: Pairs in each step.
        learning_rate: The highest rate, from which it falls to zero.
        sigma_min: The standard deviation of the noise that is left at t = 1.
        callback: Called as `callback(step, flow)` with the flow so far, every 100 steps.
        progress_bar: Whether to show progress.
    """
    rng = checks.generator(key)
    draws, names = read_draws(samples, flow)
    if draws.shape[1] > MAX_DIM:
        raise ValueError(
            f"samples has {draws.shape[1]:,} columns, past a continuous flow's limit of {MAX_DIM}. "
            "Use fit_max_likelihood."
        )
    _check_coupling(coupling, noise)
    if flow is not None and hidden is not None:
        raise ValueError("hidden is for the default network. With flow, leave it out.")
    is_paired = noise is not None or coupling == "optimal"

    if flow is None:
        network_rng = checks.generator(checks.new_key(rng))
        field = VelocityField.random(network_rng, draws.shape[1], hidden, straight=is_paired)
        flow = ContinuousFlow(field)
    start, standardised, units = _split_off_units(flow, draws)
    batch_size = loop.check_batch_size("batch_size", batch_size, start)

    # For independent pairs, flowlib's own field is nearly right at early times before it is
    # trained. So training favours late times, where the fine detail forms. With another field or
    # other pairs the early times have to be learned too, and times are uniform.
    starts_nearly_right = isinstance(start.field, VelocityField) and not is_paired
    exponent = LATE_TIMES if starts_nearly_right else 0.0
    path = paths.choose("flow_matching", EPSILON, time_prior_exponent=exponent, sigma_min=sigma_min)

    rows: Rows
    if noise is not None:
        rows = Rows.of((standardised, couplings.check_noise(noise, draws)))
    elif coupling == "optimal":
        num_pairs = checks.count("num_steps", num_steps) * batch_size
        rows = Rows.of(couplings.optimal_pairs(rng, standardised, num_pairs))
    else:
        rows = Rows.of(standardised)

    def with_units(inner: Flow) -> Flow:
        return Chain([inner, *units], names)

    fit = loop.train(
        checks.new_key(rng),
        _FlowMatchingLoss(batch_size, is_paired),
        start,
        stages=[(rows, path)],
        num_steps=num_steps,
        learning_rate=learning_rate,
        optimizer=loop.muon,
        callback=callback,
        as_flow=with_units,
        title="Flow matching",
        progress_bar=progress_bar,
    )
    return loop.Fit(with_units(fit.flow.after_training(rng)), fit.losses)


def _check_coupling(coupling: object, noise: ArrayLike | None) -> None:
    if not isinstance(coupling, str) or coupling not in couplings.COUPLINGS:
        raise ValueError(f"coupling must be one of {couplings.COUPLINGS}; got {coupling!r:.40}.")
    if noise is not None and coupling != "independent":
        raise ValueError("noise already pairs each draw with a base point. Leave coupling out.")


def _split_off_units(
    flow: Flow, draws: np.ndarray
) -> tuple[ContinuousFlow, np.ndarray, list[Flow]]:
    """The continuous flow to train, the standardised draws, and the layers that restore them."""
    check_flow(flow, draws.shape[1], of="samples")
    start, *units = flow.layers if isinstance(flow, Chain) else [flow]
    if not isinstance(start, ContinuousFlow):
        raise TypeError(
            "flow must be a ContinuousFlow, or the flow of an earlier fit_flow_matching. Build one "
            "with flows.continuous, or fit other families with fit_max_likelihood."
        )
    if not np.allclose([start.times[0], start.times[-1]], [0, 1], atol=1e-3):
        raise ValueError("flow's times must run from 0 to 1, as the paths that it learns do.")

    if not units:
        standardised, units, _ = standardise(draws)
        return start, standardised, units

    # The field of an earlier fit was trained in that fit's units, so they must be kept.
    with jax.enable_x64(True):
        standardised = np.asarray(Chain(units).inverse(draws))
    if not np.isfinite(standardised).all():
        raise ValueError("samples has rows outside the flow's Bounds. Widen them.")
    return start, standardised, units
