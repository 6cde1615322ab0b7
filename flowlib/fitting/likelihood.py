"""Maximum likelihood: fit a flow's density to draws."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib import checks
from flowlib.fitting import loop
from flowlib.fitting.batches import Rows
from flowlib.flows import Affine, Chain, Flow, spline
from flowlib.flows.affine import standardise
from flowlib.flows.base import check_flow, log_prob_point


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
    progress_bar: bool = True,
) -> loop.Fit:
    """Fit a flow to draws shaped (n, dim), by default a spline flow.

    `validation_fraction` of the draws is held out. The weights that score best on them are
    kept, and training ends early once `patience` checks, 100 steps apart, bring no gain. The
    result ends in an `Affine` layer that holds the units of the data; a flow that already ends
    in one keeps it. Losses are mean negative log densities in the data's own units.

        flow = flowlib.fit_max_likelihood(key, draws, flows.spline(key, 2)).flow
    """
    rng = checks.generator(key)
    draws = checks.samples("samples", samples)
    shares = _check_weights(weights, len(draws))
    draws, shares = draws[shares > 0], shares[shares > 0]
    fraction = checks.number("validation_fraction", validation_fraction, above=-1e-30, below=1)
    if flow is None:
        flow = spline(checks.new_key(rng), draws.shape[1])
    check_flow(flow, draws.shape[1], of="samples")
    if type(flow) is Chain and len(flow.layers) > 1 and _holds_units(flow.layers[-1], draws):
        units: Any = flow.layers[-1]
        flow = flow.layers[0] if len(flow.layers) == 2 else Chain(flow.layers[:-1])
        standard = (draws - units.shift) / units.scale
    else:
        standard, units = standardise(draws, shares)
    held, kept = np.split(
        rng.permutation(len(draws)), [min(int(np.ceil(fraction * len(draws))), len(draws) - 1)]
    )
    held = held[:20_000]

    def validate(flow: Flow) -> float:
        log_prob = np.asarray(flow.log_prob(standard[held].astype(np.float32)))
        return -np.average(log_prob, weights=shares[held])

    fit = loop.train(
        checks.new_key(rng),
        _Likelihood(checks.draws("batch_size", batch_size, 4096)),
        flow.for_training(),
        [Rows.of(_resampled(rng, standard[kept], shares[kept]))],
        num_steps=num_steps,
        learning_rate=learning_rate,
        optimizer=loop.muon,
        validate=validate if len(held) else None,
        patience=checks.count("patience", patience),
        title="Maximum likelihood",
        progress_bar=progress_bar,
    )
    offset = np.log(np.abs(units.scale)).sum()
    scores = None if fit.validation_losses is None else fit.validation_losses + offset
    return loop.Fit(Chain([fit.flow.after_training(rng), units]), fit.losses + offset, scores)


@dataclasses.dataclass(frozen=True)
class _Likelihood:
    batch_size: int

    def __call__(self, flow: Flow, rows: Rows, key: Array) -> Array:
        batch, weights = rows.batch(key, self.batch_size)
        return -jnp.average(jax.vmap(log_prob_point, (None, 0))(flow, batch), weights=weights)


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
