"""Fitting a posterior to simulations."""

import dataclasses
import functools
import os
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.fitting import loop, paths
from flowlib.fitting.batches import Rows
from flowlib.flows.network import check_size
from flowlib.flows.ode import MAX_DIM
from flowlib.runtime import checks, compute
from flowlib.simulation.context import Context, Layout
from flowlib.simulation.embedding import Embedding
from flowlib.simulation.frame import fit_frame
from flowlib.simulation.model import ConditionalFlow
from flowlib.simulation.network import ENCODER_DEPTH, Encoder, Trunk
from flowlib.storage.checkpoints import Checkpoint

MIN_SIMULATIONS = 20
VALIDATION_SHAPE = (20, 256)  # batches and rows in one check; no more rows than that are held out


def fit_posterior(
    key: Array,
    theta: ArrayLike,
    x: Any = None,
    *,
    objective: str = "flow_matching",
    bounds: tuple[ArrayLike, ArrayLike] | None = None,
    embedding: Any = None,
    epsilon: float = 1e-4,
    time_prior_exponent: float | None = None,
    sigma_min: float | None = None,
    beta_min: float | None = None,
    beta_max: float | None = None,
    weighting: str | None = None,
    width: int | None = None,
    depth: int = 3,
    num_steps: int | None = None,
    batch_size: int = 512,
    learning_rate: float = 2e-2,
    weight_decay: float | None = None,
    validation_fraction: float = 0.05,
    patience: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress_bar: bool = True,
) -> loop.Fit:
    """Learn q(θ | x) from prior draws θ, shaped (n, dim), and the data x simulated from each.

    x is an array with n rows, a tuple or dict of such arrays, or None. `embedding` is a Flax
    module that is called on those arrays, standardised. `bounds` is the prior's (low, high).
    `objective` is "flow_matching", with the option `sigma_min`, or "score_matching", with
    `beta_min`, `beta_max` and `weighting` (Wildberger et al. 2023, arXiv:2305.17161).

    More simulations get more steps and less weight decay. The weights that score best on held-out
    rows are kept, and training ends early once `patience` checks, 100 steps apart, bring no
    gain. If a run with a `checkpoint` file is killed, the same call resumes it.

        fit = flowlib.fit_posterior(key, theta, x, bounds=(-1, 1))
        draws = fit.flow.given(x_observed).sample(key, 1000)
    """
    rng = checks.generator(key)
    path = paths.choose(
        objective, epsilon, time_prior_exponent=time_prior_exponent, sigma_min=sigma_min,
        beta_min=beta_min, beta_max=beta_max, weighting=weighting,
    )  # fmt: skip
    draws, layout, rows = read_simulations(theta, x, least=MIN_SIMULATIONS)
    size, dim = draws.shape
    box = _check_bounds(bounds, draws)
    width = checks.count("width", max(64, 4 * dim) if width is None else width, most=16_384)
    depth = checks.count("depth", depth, most=64)
    batch_size = checks.draws("batch_size", batch_size, max(4096, layout.width, 8 * width * depth))
    if num_steps is None:
        num_steps = int(np.clip(round(50 * size**0.5, -2), 2000, 100_000))
    num_steps = checks.count("num_steps", num_steps)
    patience = checks.count("patience", max(8, num_steps // 300) if patience is None else patience)
    decay = min(2500 / size, 0.5) if weight_decay is None else weight_decay
    decay = checks.number("weight_decay", decay, least=0, below=10)
    fraction = checks.number("validation_fraction", validation_fraction, least=0, below=0.9)
    saved = Checkpoint.at(checkpoint)
    if embedding is not None and x is None:
        raise ValueError("embedding needs a context to embed. Pass x, or leave embedding out.")

    own, inputs = None, layout.width
    if embedding is not None:
        own, inputs = Embedding.of(checks.new_key(rng), embedding, layout.shapes)
    weights = width * (inputs + 3 * width * (depth + ENCODER_DEPTH))
    check_size(weights, "Lower width or depth, or summarise x with an embedding.")
    model = _Model(Encoder(rng, own, inputs, width), Trunk(rng, dim, width, depth), path, layout)
    held_out = min(int(np.ceil(fraction * size)), int(np.prod(VALIDATION_SHAPE)))
    held, kept = np.split(rng.permutation(size), [held_out])
    context = Context.of(layout, rows, pooled=own is not None)
    features = context.features(rows)
    # A linear term in the raw x would break whatever symmetry the user's embedding has.
    frame, standard = fit_frame(rng, draws, features if own is None else None, box, kept)
    if saved is not None:
        saved = saved.of((draws, rows, box, path, batch_size, held_out))
    fit = loop.train(
        checks.new_key(rng),
        _Matching(batch_size),
        model,
        [Rows.of((standard[kept], features[kept]))],
        num_steps=num_steps,
        learning_rate=learning_rate,
        optimizer=loop.muon,
        validate=_validator(rng, standard[held], features[held]) if held_out else None,
        patience=patience,
        weight_decay=decay,
        checkpoint=saved,
        title=objective.replace("_", " ").capitalize(),
        progress_bar=progress_bar,
    )
    flow = ConditionalFlow(path, fit.flow.encoder, fit.flow.trunk, context, frame)
    return dataclasses.replace(fit, flow=flow)


def read_simulations(
    theta: ArrayLike, x: Any, *, least: int
) -> tuple[np.ndarray, Layout, np.ndarray]:
    """θ and x as float64 matrices, less the failed simulations, and how x was laid out."""
    draws = np.asarray(checks.floats("theta", theta), np.float64)
    draws = draws[:, None] if draws.ndim == 1 else draws
    if draws.ndim != 2 or not 1 <= draws.shape[1] <= MAX_DIM:
        raise ValueError(
            f"theta must have shape (simulations, dim), with dim from 1 to {MAX_DIM}; "
            f"got {draws.shape}."
        )
    if len(draws) < least:
        raise ValueError(f"theta has {len(draws)} rows, and at least {least} are needed.")
    layout = Layout.of(x, len(draws))
    if len(draws) * (layout.width + draws.shape[1]) > checks.MAX_VALUES:
        raise ValueError(
            f"theta and x are past the limit of {checks.MAX_VALUES:,} numbers. "
            "Summarise x, or pass fewer simulations."
        )
    rows = np.zeros((len(draws), 1)) if x is None else layout.read(x).rows
    good = np.isfinite(draws).all(axis=1) & np.isfinite(rows).all(axis=1)
    if good.all():
        return draws, layout, rows
    failed = (
        f"{np.sum(~good)} of {len(draws)} simulations hold NaN or inf in theta or x "
        f"(first: row {good.argmin()})"
    )
    if good.sum() < least:
        raise ValueError(f"{failed}, and at least {least} good ones are needed. Simulate more.")
    warnings.warn(f"{failed}, and were left out.", stacklevel=3)
    return draws[good], layout, rows[good]


def _check_bounds(bounds: Any, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    if bounds is None:
        return None
    dim = draws.shape[1]
    advice = f"bounds must be (low, high), each a number or {dim} numbers, with ±inf for none"
    if not np.iterable(bounds) or len(bounds) != 2:  # type: ignore[arg-type]
        raise ValueError(f"{advice}.")
    sides = [np.asarray(checks.floats("bounds", side), np.float64) for side in bounds]
    if any(side.shape not in ((), (dim,)) for side in sides):
        raise ValueError(f"{advice}; got shapes {sides[0].shape} and {sides[1].shape}.")
    low, high = (np.broadcast_to(side, dim) for side in sides)
    if not (low < high).all():
        raise ValueError(f"{advice}, and low below high; got {low} and {high}.")
    # Draws that were made in float32 may pass a bound by a rounding error.
    outside = ((draws < low - 2e-7 * np.abs(low)) | (draws > high + 2e-7 * np.abs(high))).any(1)
    if outside.any():
        raise ValueError(
            f"theta has {outside.sum()} rows outside bounds (first: {draws[outside][0]}). "
            "Give the bounds of the prior that it was drawn from, as (low, high)."
        )
    return low, high


class _Model(NamedTuple):
    """What training needs of a conditional flow."""

    encoder: Encoder
    trunk: Trunk
    path: paths.ProbabilityPath
    layout: Layout

    def loss(self, key: Array, draws: Array, features: Array) -> Array:
        def estimate(encoded: Array, t: Array, theta: Array) -> Array:
            return self.path.estimate(functools.partial(self.trunk, encoded), t, theta)

        encoded = jax.vmap(lambda row: self.encoder(self.layout.split(row)))(features)
        return self.path.loss(estimate, key, draws, encoded)


@dataclasses.dataclass(frozen=True)
class _Matching:
    batch_size: int

    def __call__(self, model: _Model, rows: Rows, key: Array) -> Array:
        first, second = jax.random.split(key)
        return model.loss(second, *rows.batch(first, -(-self.batch_size // 2)))


def _validator(rng: np.random.Generator, draws: np.ndarray, features: np.ndarray) -> Any:
    """The held-out loss, with the same times and noise at every check so that checks compare."""
    cycled = np.arange(np.prod(VALIDATION_SHAPE)) % len(draws)
    indices = rng.permutation(cycled).reshape(VALIDATION_SHAPE).astype(np.int32)
    fixed = jax.device_put((Rows.of((draws, features)), indices, checks.new_key(rng)))
    return lambda model: float(_held_out_loss(model, *fixed))


@compute.compiled
def _held_out_loss(model: _Model, rows: Rows, indices: Array, key: Array) -> Array:
    def loss(batch: tuple[Array, Array]) -> Array:
        return model.loss(batch[0], *(array[batch[1]] for array in rows.arrays))

    return jax.lax.map(loss, (jax.random.split(key, len(indices)), indices)).mean()
