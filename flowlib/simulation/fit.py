"""Fitting a posterior to simulations."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.fitting import loop, paths
from flowlib.fitting.batches import Rows
from flowlib.flows.compose import stack, unstack
from flowlib.flows.network import check_size
from flowlib.flows.ode import MAX_DIM
from flowlib.runtime import checks, tables
from flowlib.simulation import training, widening
from flowlib.simulation.committee import Committee, Encoders
from flowlib.simulation.context import Context, Layout
from flowlib.simulation.embedding import Embedding
from flowlib.simulation.frame import fit_frame
from flowlib.simulation.model import ConditionalFlow
from flowlib.simulation.network import ENCODER_DEPTH, Encoder, Trunk
from flowlib.storage.checkpoints import Checkpoint

MIN_SIMULATIONS = 20
DEPTH, BATCH_SIZE = 3, 512
# Below this many simulations every row is needed both to train on and to check with, so a
# committee is trained. From there on one network does as well, in a third of the time.
PLENTY, COMMITTEE = 5000, 5
FOLD_ROWS = 192  # of each member's own, on which it is checked
# One network leaves out a twentieth of the rows, or more until there are enough to widen by.
HELD_OUT, ENOUGH_HELD_OUT, MOST_HELD_OUT = 0.05, 250, 0.25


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
    depth: int = DEPTH,
    num_networks: int | None = None,
    num_steps: int | None = None,
    batch_size: int = BATCH_SIZE,
    learning_rate: float = 2e-2,
    weight_decay: float | None = None,
    validation_fraction: float | None = None,
    patience: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    callback: loop.Callback | None = None,
    progress_bar: bool = True,
) -> loop.Fit:
    """Learn q(θ | x) from prior draws θ, shaped (n, dim), and the data x simulated from each.

    x is an array with n rows, a tuple or dict of such arrays, or None. `embedding` is a Flax
    module that is called on those arrays, standardised. `bounds` is the prior's (low, high).
    `objective` is "flow_matching", with the option `sigma_min`, or "score_matching", with
    `beta_min`, `beta_max` and `weighting` (Wildberger et al. 2023, arXiv:2305.17161).

    The weights that score best on held-out rows are kept, and training ends early once `patience`
    checks, 100 steps apart, bring no gain. The posterior is then widened until its 90% regions
    hold 90% of those rows. With few simulations, `num_networks` each hold out their own share.
    If a run with a `checkpoint` file is killed, the same call resumes it. `callback(step, flow)` is
    called every 100 steps with the posterior so far, which is not yet widened.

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
    width = checks.count("width", _usual_width(dim) if width is None else width, most=16_384)
    depth = checks.count("depth", depth, most=64)
    batch_size = checks.draws("batch_size", batch_size, max(4096, layout.width, 8 * width * depth))
    saved = Checkpoint.at(checkpoint)
    # A run of format 1 ends as it began: one network, in units that are never logarithmic.
    as_format_1 = saved is not None and saved.is_of_format_1
    if as_format_1 and validation_fraction is None:
        validation_fraction = HELD_OUT
    members = _count_networks(num_networks, size, embedding, validation_fraction)
    num_steps, patience = _length(size, members, num_steps, patience)
    decay = _decay(size, members, layout.width + dim) if weight_decay is None else weight_decay
    decay = checks.number("weight_decay", decay, least=0, below=10)
    if embedding is not None and x is None:
        raise ValueError("embedding needs a context to embed. Pass x, or leave embedding out.")

    own, inputs = None, layout.width
    if embedding is not None:
        own, inputs = Embedding.of(checks.new_key(rng), embedding, layout.shapes)
    weights = members * _count_weights(inputs, width, depth)
    check_size(weights, "Lower width or depth, or summarise x with an embedding.")
    models = [
        training.Model(
            Encoder(rng, own, inputs, width), Trunk(rng, dim, width, depth), path, layout
        )
        for _ in range(members)
    ]
    held_out = _count_held_out(validation_fraction, size) if members == 1 else 0
    held, kept = np.split(rng.permutation(size), [held_out])
    context = Context.of(layout, rows, pooled=own is not None, warped=not as_format_1)
    features = context.features(rows)
    # A linear term in the raw x would break whatever symmetry the user's embedding has.
    regressors = features if own is None else None
    frame, standard = fit_frame(rng, draws, regressors, box, kept, as_format_1=as_format_1)
    if saved is not None:
        saved = saved.of((draws, rows, box, path, batch_size, held_out))

    def as_flow(trained: training.Model, spread: float = 1, blur: float = 0) -> ConditionalFlow:
        networks = [trained] if members == 1 else unstack(trained)
        encoder = trained.encoder if members == 1 else Encoders(trained.encoder)
        widened, blurred = np.array((spread, blur), np.float32)
        trunk = Committee(stack([network.trunk for network in networks]), widened, blurred)
        columns = tables.columns_of_draws(theta) or None
        units = dataclasses.replace(frame, spread=widened)
        return ConditionalFlow(path, encoder, trunk, context, units, columns)

    train = functools.partial(
        loop.train,
        checks.new_key(rng),
        stages=[Rows.of((standard[kept], features[kept]))],
        num_steps=num_steps,
        learning_rate=learning_rate,
        optimizer=loop.muon,
        patience=patience,
        weight_decay=decay,
        checkpoint=saved,
        callback=callback,
        as_flow=as_flow,
        title=objective.replace("_", " ").capitalize(),
        progress_bar=progress_bar,
    )
    folds = [held] if members == 1 else [kept[k::members][:FOLD_ROWS] for k in range(members)]
    # A committee's frame has seen every row, so the rows look nearer to it than new ones will.
    optimism = 1 + (members > 1) * (2 * len(frame.slope) + dim + 3) / size

    def unseen(networks: Sequence[training.Model]) -> list[widening.Fold]:
        pairs = zip(networks, folds, strict=True)
        return [(network, standard[fold], features[fold]) for network, fold in pairs]

    def widened_loss(stacked: training.Model) -> float:
        return widening.measure(unseen(unstack(stacked)), optimism).loss

    if members == 1:
        validate = training.validator(rng, standard[held], features[held]) if held_out else None
        fit = train(training.Matching(batch_size), models[0], validate=validate)
        models = [fit.flow]
    else:
        # The regression's own loss would stop too soon: it punishes the overconfidence that
        # widening takes away.
        loss = training.CrossMatching(-(-batch_size // 2), members)
        fit = train(loss, stack(models), validate=widened_loss)
        models = list(unstack(fit.flow))
    is_widened = len(folds[0]) and not as_format_1
    spread, blur = widening.choose(unseen(models), optimism) if is_widened else (1, 0)
    return dataclasses.replace(fit, flow=as_flow(fit.flow, spread, blur))


def check_default_networks(dim: int, layout: Layout) -> None:
    """Refuse an observation that `fit_posterior` at its defaults would refuse, as too large."""
    remedy = "Have the simulator return a summary of its data."
    check_size(COMMITTEE * _count_weights(layout.width, _usual_width(dim), DEPTH), remedy)
    checks.output(BATCH_SIZE, layout.width, remedy)


def _usual_width(dim: int) -> int:
    return max(64, 4 * dim)


def _count_weights(inputs: int, width: int, depth: int) -> int:
    """About how many weights one network has."""
    return width * (inputs + 3 * width * (depth + ENCODER_DEPTH))


def _count_networks(given: Any, size: int, embedding: Any, fraction: Any) -> int:
    is_single = embedding is not None or fraction is not None
    if given is None:
        return 1 if is_single or size >= PLENTY else COMMITTEE
    if checks.count("num_networks", given, most=MIN_SIMULATIONS) > 1 and is_single:
        raise ValueError(
            "embedding and validation_fraction are for one network. Leave num_networks out."
        )
    return int(given)


def _count_held_out(fraction: Any, size: int) -> int:
    if fraction is None:
        fraction = np.clip(ENOUGH_HELD_OUT / size, HELD_OUT, MOST_HELD_OUT)
    fraction = checks.number("validation_fraction", fraction, least=0, below=0.9)
    return min(int(np.ceil(fraction * size)), training.MOST_HELD_OUT)


def _decay(size: int, members: int, numbers: int) -> float:
    """Weight decay, for rows of so many numbers: the more, the easier a row is to memorise."""
    if members == 1:
        return min(2500 / size, 0.5)
    return float(np.clip(7 * numbers**2 / size, min(2500 / size, 0.5), 3.0))


def _length(size: int, members: int, num_steps: Any, patience: Any) -> tuple[int, int]:
    """The steps of training, and the checks with no gain that end it early."""
    if num_steps is None:
        pace, least = (50, 2000) if members == 1 else (25, 400)
        num_steps = int(np.clip(round(pace * size**0.5, -2), least, 100_000))
    num_steps = checks.count("num_steps", num_steps)
    if patience is None:
        patience = max(8 if members == 1 else 2, num_steps // (3 * loop.CHUNK))
    return num_steps, checks.count("patience", patience)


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
