"""Maximum likelihood: fit a flow's density to draws."""

import dataclasses
from typing import Any, NamedTuple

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
) -> loop.Fit:
    """Fit a flow to draws shaped (n, dim).

    The default is a spline flow, after a triangular map that takes out any funnel or ridge.
    `validation_fraction` of the draws is held out. The weights that score best on them are
    kept, and training ends early once `patience` checks, 100 steps apart, bring no gain. An
    `Affine` layer is added for the units of the data, before any `Bounds`, unless the flow ends
    in one that suits. Losses are mean negative log densities in the data's own units.
    `callback(step, flow)` is called with the flow so far, every 100 steps.

        flow = flowlib.fit_max_likelihood(key, draws, flows.spline(key, 2)).flow
    """
    rng = checks.generator(key)
    draws, names = read_draws(samples, flow)
    shares = _check_weights(weights, len(draws))
    draws, shares = draws[shares > 0], shares[shares > 0]
    fraction = checks.number("validation_fraction", validation_fraction, least=0, below=1)
    flow, standard, outer, log_det = (
        _default(rng, draws, shares) if flow is None else _given(flow, draws, shares)
    )
    held, kept = np.split(
        rng.permutation(len(draws)), [min(int(np.ceil(fraction * len(draws))), len(draws) - 1)]
    )
    held = held[:20_000]

    def validate(flow: Flow) -> float:
        log_prob = np.asarray(flow.log_prob(standard[held].astype(np.float32)))
        return -np.average(log_prob, weights=shares[held])

    def with_units(inner: Flow) -> Flow:
        return Chain([inner, *outer], names)

    fit = loop.train(
        checks.new_key(rng),
        _Likelihood(loop.batch("batch_size", batch_size, flow)),
        flow.for_training(),
        [Rows.of(_resampled(rng, standard[kept], shares[kept]))],
        num_steps=num_steps,
        learning_rate=learning_rate,
        optimizer=loop.muon,
        validate=validate if len(held) else None,
        patience=checks.count("patience", patience),
        callback=callback,
        as_flow=with_units,
        title="Maximum likelihood",
        progress_bar=progress_bar,
    )
    log_det = log_det - np.log(np.abs(outer[0].scale)).sum()
    offset = -np.average(log_det, weights=shares)
    scores = fit.validation_losses
    if scores is not None:
        scores = scores - np.average(log_det[held], weights=shares[held])
    return loop.Fit(with_units(fit.flow.after_training(rng)), fit.losses + offset, scores)


class _Start(NamedTuple):
    """The flow to train, the draws as it sees them, and the fixed layers that follow it."""

    flow: Flow
    standard: np.ndarray
    outer: list[Any]  # the first is the `Affine` layer of units
    log_det: np.ndarray  # of the inverse of the others, for each draw


def _default(rng: np.random.Generator, draws: np.ndarray, shares: np.ndarray) -> _Start:
    flow = spline(checks.new_key(rng), draws.shape[1])
    plain = _Start(flow, *standardise(draws, shares))  # first, because it refuses a constant column
    if (found := straighten(rng, draws, shares)) is None:
        return plain
    standard, units, log_det = standardise(found.noise, shares)
    return _Start(flow, standard, [*units, *found.flow.layers], log_det + found.log_det)


def _given(flow: Flow, draws: np.ndarray, shares: np.ndarray) -> _Start:
    check_flow(flow, draws.shape[1], of="samples")
    layers = [*flow.layers] if type(flow) is Chain else [flow]
    outer: list[Flow] = []
    log_det = np.zeros(len(draws))
    # A box, or an earlier fit's warp or straightening map, stays as it is, with all after it.
    while any(isinstance(layer, Bounds | Mixture | Warp) for layer in layers[1:]):
        with jax.enable_x64(True):
            draws, term = map(np.asarray, layers[-1].inverse_and_log_det(draws))
        if not np.isfinite(term).all():
            raise ValueError("samples has rows outside the flow's Bounds. Widen them.")
        outer, log_det = [layers.pop(), *outer], log_det + term
    if len(layers) > 1 and _holds_units(layers[-1], draws):
        units: list[Any] = [layers.pop()]
        standard, warped = (draws - units[0].shift) / units[0].scale, np.zeros(len(draws))
    else:
        standard, units, warped = standardise(draws, shares)
    inner = layers[0] if len(layers) == 1 else Chain(layers)
    return _Start(inner, standard, [*units, *outer], log_det + warped)


@dataclasses.dataclass(frozen=True)
class _Likelihood:
    batch_size: int

    def __call__(self, flow: Flow, rows: Rows, key: Array) -> Array:
        batch, weights = rows.batch(key, self.batch_size)
        log_probs = batching.vmap(lambda x: log_prob_point(flow, x), batch)
        return -jnp.average(log_probs, weights=weights)


def _resampled(rng: np.random.Generator, draws: np.ndarray, shares: np.ndarray) -> Any:
    """Heavy rows split into copies and light ones thinned, so that no batch is all dust."""
    shares = shares / shares.mean()
    copies = np.where(shares > 0.1, np.ceil(shares - 1e-9), rng.random(len(shares)) < 10 * shares)
    rows = np.repeat(np.arange(len(draws)), copies.astype(int))
    return draws[rows], np.maximum(shares, 0.1)[rows] / copies[rows]


def _holds_units(layer: Flow, draws: np.ndarray) -> bool:
    """Whether a last layer already brings these draws near zero mean and unit spread."""
    if not isinstance(layer, Affine):
        return False
    standard = (draws - layer.shift) / layer.scale
    return bool((np.abs(standard.mean(0)) < 3).all() and (np.abs(standard.std(0) - 1) < 0.75).all())


def _check_weights(weights: ArrayLike | None, size: int) -> np.ndarray:
    if weights is None:
        return np.ones(size)
    shares = np.asarray(checks.finite("weights", weights), np.float64)
    if shares.shape != (size,):
        raise ValueError(f"weights must have shape ({size},), one a draw; got {shares.shape}.")
    if (shares < 0).any() or np.count_nonzero(shares) < 2:
        raise ValueError(
            "weights must not be negative, and at least two must be positive. "
            "Exponentiate log weights first."
        )
    return shares / shares.max()
