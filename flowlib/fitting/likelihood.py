"""Maximum likelihood: fit a flow's density to draws.

A network trains well only on draws of about unit scale. So the fitted flow has two parts:

    z --(the inner flow, which is trained)--> standardised draws --(fixed outer layers)--> x

The draws are taken back through the outer layers once, before training.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.fitting import loop
from flowlib.fitting.batches import Rows, read_draws
from flowlib.fitting.regression.straighten import straighten
from flowlib.flows import Affine, Bounds, Chain, Flow, spline
from flowlib.flows.base import check_flow, log_prob_point
from flowlib.flows.mixture import Mixture
from flowlib.flows.units import Warp, standardise
from flowlib.runtime import batching, checks

MAX_HELD_OUT = 20_000  # rows on which each validation loss is computed


@dataclasses.dataclass(frozen=True)
class _NegativeLogLikelihood:
    """The weighted mean of −log q(x) over a minibatch, where q is the flow's density."""

    batch_size: int
    """Draws in each minibatch."""

    def __call__(self, flow: Flow, rows: Rows, key: Array) -> Array:
        draws, weights = rows.batch(key, self.batch_size)
        log_probs = batching.vmap(lambda x: log_prob_point(flow, x), draws)
        return -jnp.average(log_probs, weights=weights)


def fit_max_likelihood(
    key: Array,
    samples: ArrayLike,
    flow: Flow | None = None,
    *,
    weights: ArrayLike | None = None,
    validation_fraction: float = 0.1,
    patience: int = 8,
    num_steps: int = 2500,
    batch_size: int = 256,
    learning_rate: float = 1e-2,
    callback: loop.Callback | None = None,
    progress_bar: bool = True,
) -> loop.Fit[Flow]:
    """Fit a flow to draws. Its losses are mean negative log densities, in the data's own units.

        flow = flowlib.fit_max_likelihood(key, draws, flows.spline(key, 2)).flow

    Args:
        key: A JAX key.
        samples: The draws, shaped (n, dim).
        flow: Where to start. The default is a spline flow, with a triangular map that takes any
            funnel or ridge out of the draws. An `Affine` layer is added for the units of the data,
            before any `Bounds`, unless the flow ends in one that suits.
        weights: A weight for each draw, such as an importance weight. They need not sum to 1.
        validation_fraction: The share of the draws to hold out. The parameters that score best on
            them are kept.
        patience: Training ends early once this many validation checks, 100 steps apart, bring no
            gain.
        num_steps: The most steps of the optimiser.
        batch_size: Draws in each step.
        learning_rate: The highest rate, from which it falls to zero.
        callback: Called as `callback(step, flow)` with the flow so far, every 100 steps.
        progress_bar: Whether to show progress.
    """
    rng = checks.generator(key)
    draws, names = read_draws(samples, flow)
    row_weights = _check_weights(weights, len(draws))
    draws = draws[row_weights > 0]
    row_weights = row_weights[row_weights > 0]
    fraction = checks.number("validation_fraction", validation_fraction, least=0, below=1)

    if flow is None:
        start = _default_start(rng, draws, row_weights)
    else:
        start = _start_from(flow, draws, row_weights)
    held_out, training = _hold_out(rng, len(draws), fraction)

    def validate(inner: Flow) -> float:
        log_probs = inner.log_prob(start.standardised[held_out].astype(np.float32))
        return -np.average(np.asarray(log_probs), weights=row_weights[held_out])

    def with_outer_layers(inner: Flow) -> Flow:
        return Chain([inner, start.units, *start.after_units], names)

    training_key = checks.new_key(rng)
    batch_size = loop.check_batch_size("batch_size", batch_size, start.inner)
    rows = Rows.of(_resample(rng, start.standardised[training], row_weights[training]))
    fit = loop.train(
        training_key,
        _NegativeLogLikelihood(batch_size),
        start.inner.for_training(),
        stages=[rows],
        num_steps=num_steps,
        learning_rate=learning_rate,
        optimizer=loop.muon,
        validate=validate if len(held_out) else None,
        patience=checks.count("patience", patience),
        callback=callback,
        as_flow=with_outer_layers,
        title="Maximum likelihood",
        progress_bar=progress_bar,
    )

    # The losses are those of the standardised draws. The outer layers' Jacobian restores the units.
    log_det = start.log_det - np.log(np.abs(start.units.scale)).sum()
    losses = fit.losses - np.average(log_det, weights=row_weights)
    validation_losses = None
    if fit.validation_losses is not None:
        held_out_log_det = np.average(log_det[held_out], weights=row_weights[held_out])
        validation_losses = fit.validation_losses - held_out_log_det
    return loop.Fit(with_outer_layers(fit.flow.after_training(rng)), losses, validation_losses)


class _Start(NamedTuple):
    """The flow to train, the draws as it sees them, and the fixed outer layers that follow it."""

    inner: Flow
    """The flow to train."""
    standardised: np.ndarray
    """The draws, taken back through all the outer layers."""
    units: Affine
    """The first outer layer, which restores each coordinate's location and scale."""
    after_units: list[Flow]
    """The other outer layers."""
    log_det: np.ndarray
    """The log-determinant of the inverse of `after_units`, at each draw."""


def _default_start(rng: np.random.Generator, draws: np.ndarray, weights: np.ndarray) -> _Start:
    """A spline flow, followed by a triangular map if the draws gain from one."""
    inner = spline(checks.new_key(rng), draws.shape[1])
    # This comes first even if it goes unused, because it refuses a constant column.
    standardised, (units, *warp), log_det = standardise(draws, weights)

    straightened = straighten(rng, draws, weights)
    if straightened is None:
        return _Start(inner, standardised, units, warp, log_det)

    standardised, (units, *warp), log_det = standardise(straightened.noise, weights)
    after_units = [*warp, *straightened.flow.layers]
    return _Start(inner, standardised, units, after_units, log_det + straightened.log_det)


def _start_from(flow: Flow, draws: np.ndarray, weights: np.ndarray) -> _Start:
    """A user's flow, divided into the layers to train and the layers to leave as they are."""
    check_flow(flow, draws.shape[1], of="samples")
    layers = list(flow.layers) if type(flow) is Chain else [flow]

    # `Bounds`, and an earlier fit's `Warp` or triangular map, stay fixed with all that follow them.
    fixed: list[Flow] = []
    log_det = np.zeros(len(draws))
    while any(isinstance(layer, Bounds | Mixture | Warp) for layer in layers[1:]):
        last = layers.pop()
        with jax.enable_x64(True):
            draws, layer_log_det = map(np.asarray, last.inverse_and_log_det(draws))
        if not np.isfinite(layer_log_det).all():
            raise ValueError("samples has rows outside the flow's Bounds. Widen them.")
        fixed.insert(0, last)
        log_det = log_det + layer_log_det

    last = layers[-1]
    if len(layers) > 1 and isinstance(last, Affine) and _suits(last, draws):
        layers.pop()
        units = last
        standardised = (draws - units.shift) / units.scale
    else:
        standardised, (units, *warp), warp_log_det = standardise(draws, weights)
        fixed = [*warp, *fixed]
        log_det = log_det + warp_log_det

    inner = layers[0] if len(layers) == 1 else Chain(layers)
    return _Start(inner, standardised, units, fixed, log_det)


def _suits(units: Affine, draws: np.ndarray) -> bool:
    """Whether a layer's inverse already brings these draws near zero mean and unit variance."""
    standardised = (draws - units.shift) / units.scale
    is_centred = np.abs(standardised.mean(0)) < 3
    is_scaled = np.abs(standardised.std(0) - 1) < 0.75
    return bool((is_centred & is_scaled).all())


def _hold_out(
    rng: np.random.Generator, num_draws: int, fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the rows to validate on, and of the rows to train on: at least one."""
    num_held_out = min(int(np.ceil(fraction * num_draws)), num_draws - 1)
    held_out, training = np.split(rng.permutation(num_draws), [num_held_out])
    return held_out[:MAX_HELD_OUT], training


def _resample(
    rng: np.random.Generator, draws: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Draws and more even weights, so that no minibatch holds only rows of negligible weight.

    Relative to the mean weight, a heavy row is split into copies that each weigh at most 1. A row
    lighter than 0.1 is either dropped or raised to 0.1. Each keeps its expected total weight.
    """
    weights = weights / weights.mean()
    copies_if_heavy = np.ceil(weights - 1e-9)  # rounding error must not double a weight of 1
    copies_if_light = rng.random(len(weights)) < 10 * weights
    copies = np.where(weights > 0.1, copies_if_heavy, copies_if_light)

    rows = np.repeat(np.arange(len(draws)), copies.astype(int))
    return draws[rows], np.maximum(weights, 0.1)[rows] / copies[rows]


def _check_weights(weights: ArrayLike | None, num_draws: int) -> np.ndarray:
    """A user's weights in float64, scaled so that the largest is 1."""
    if weights is None:
        return np.ones(num_draws)

    values = np.asarray(checks.finite("weights", weights), np.float64)
    if values.shape != (num_draws,):
        raise ValueError(f"weights must have shape ({num_draws},), one a draw; got {values.shape}.")
    if (values < 0).any() or np.count_nonzero(values) < 2:
        raise ValueError(
            "weights must not be negative, and at least two must be positive. "
            "Exponentiate log weights first."
        )
    return values / values.max()
