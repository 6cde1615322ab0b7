"""Fitting a posterior to simulations."""

import dataclasses
import os

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.fitting import loop, paths
from flowlib.fitting.batches import Rows
from flowlib.flows.modules import Module
from flowlib.flows.network import check_size
from flowlib.runtime import checks, tables
from flowlib.simulation import recipe as recipes
from flowlib.simulation import widening
from flowlib.simulation.committee import Committee
from flowlib.simulation.context import Context, Data, Layout
from flowlib.simulation.embedding import Embedding
from flowlib.simulation.frame import fit_frame
from flowlib.simulation.inputs import MIN_SIMULATIONS, read_bounds, read_simulations
from flowlib.simulation.model import ConditionalFlow
from flowlib.simulation.network import ENCODER_DEPTH, Encoder, Trunk
from flowlib.simulation.training import Fold, Model
from flowlib.storage.checkpoints import Checkpoint

DEPTH = 3
BATCH_SIZE = 512


def fit_posterior(
    key: Array,
    theta: ArrayLike,
    x: Data = None,
    *,
    objective: str = "flow_matching",
    bounds: tuple[ArrayLike, ArrayLike] | None = None,
    embedding: Module | None = None,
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
    """Learn q(θ | x) from prior draws θ and the data x simulated from each.

    A network learns the velocity of an ODE that carries noise to the posterior (Wildberger et al.
    2023, arXiv:2305.17161). The weights that score best on rows left out of training are kept, and
    the posterior is then widened until its 90% regions hold 90% of those rows.

        fit = flowlib.fit_posterior(key, theta, x, bounds=(-1, 1))
        draws = fit.flow.given(x_observed).sample(key, 1000)

    Args:
        key: A JAX key.
        theta: Draws of the prior, shaped (n, dim).
        x: An array with n rows, a tuple or dict of such arrays, or None to learn θ's own
            distribution. Simulations with NaN or inf are left out, with a warning.
        objective: "flow_matching" or "score_matching".
        bounds: The prior's (low, high), each a number or a vector, with ±inf for no bound.
        embedding: A Flax module that summarises x, and is trained with the flow. It is called on
            x's arrays, standardised and with a batch axis.
        epsilon: The ODE runs from time 0 to 1 − epsilon.
        time_prior_exponent: Training draws times t with a density proportional to this power of t.
            Higher spends more on fine detail. By default 3, or 9 for score matching.
        sigma_min: For flow matching, the noise that is left at time 1; by default 1e-4.
        beta_min: For score matching, the rate of diffusion at the data's end; by default 0.1.
        beta_max: For score matching, the rate at the noise's end; by default 20.
        weighting: For score matching, the loss's weight: "variance" (the default) or "likelihood".
        width: The hidden units in each block of the network; by default max(64, 4 · dim).
        depth: The residual blocks that run at each step of the ODE.
        num_networks: The networks to average, each of which leaves out another fold of the rows.
            By default five below 5,000 simulations. It is one from there on, and with `embedding`
            or `validation_fraction`.
        num_steps: The most steps of the optimiser; by default 50√n and at least 2,000, or for
            several networks 25√n and at least 400.
        batch_size: The size of a minibatch. Each of several networks takes half as many.
        learning_rate: The peak learning rate.
        weight_decay: How fast the weights shrink toward zero. The default is stronger for fewer
            simulations.
        validation_fraction: The share of the rows that a single network holds out; by default
            250 rows, within 5% to 25%. With 0 the posterior is not widened.
        patience: The validations, 100 steps apart, with no gain after which training ends early;
            by default a third of them, and at least 8 for a single network.
        checkpoint: A file that keeps the state of training. If the run is killed, the same call
            resumes it.
        callback: Called as `callback(step, flow)` every 100 steps with the posterior so far, which
            is not yet widened.
        progress_bar: Whether to show progress.

    Returns:
        A `Fit`, whose `flow` is a `ConditionalFlow`.
    """
    rng = checks.generator(key)
    path = paths.choose(
        objective,
        epsilon,
        time_prior_exponent=time_prior_exponent,
        sigma_min=sigma_min,
        beta_min=beta_min,
        beta_max=beta_max,
        weighting=weighting,
    )
    draws, rows, layout = read_simulations(theta, x, least=MIN_SIMULATIONS)
    num_simulations, dim = draws.shape
    columns = tables.columns_of_draws(theta) or None
    box = read_bounds(bounds, draws)

    if width is None:
        width = _usual_width(dim)
    width = checks.count("width", width, most=16_384)
    depth = checks.count("depth", depth, most=64)
    memory_per_row = max(4096, layout.width, 8 * width * depth)
    batch_size = checks.draws("batch_size", batch_size, memory_per_row)
    has_embedding = embedding is not None
    if has_embedding and x is None:
        raise ValueError("embedding needs a context to embed. Pass x, or leave embedding out.")

    saved = Checkpoint.at(checkpoint)
    recipe = recipes.choose(
        num_simulations,
        layout.width + dim,
        has_embedding=has_embedding,
        resumes_format_1=saved is not None and saved.is_of_format_1,
        batch_size=batch_size,
        num_networks=num_networks,
        num_steps=num_steps,
        patience=patience,
        weight_decay=weight_decay,
        validation_fraction=validation_fraction,
    )
    if saved is not None:
        saved = saved.of((draws, rows, box, path, batch_size, recipe.num_held_out))

    networks = _new_networks(rng, recipe.num_networks, embedding, path, layout, dim, width, depth)
    held_out, kept = np.split(rng.permutation(num_simulations), [recipe.num_held_out])

    # Put x and θ in standard units. With an embedding θ is not regressed on x, because a linear
    # term in the raw x would break whatever symmetry the embedding has.
    context = Context.of(
        layout, rows, pooled=has_embedding, allows_log_scale=recipe.allows_log_scale
    )
    features = np.asarray(context.features(rows))
    frame, standard = fit_frame(
        rng,
        draws,
        None if has_embedding else features,
        box,
        kept,
        margin=recipe.margin,
        allows_log_scale=recipe.allows_log_scale,
    )
    folds = [Fold(standard[fold], features[fold]) for fold in recipe.folds(held_out, kept)]
    optimism = recipe.optimism(frame)

    def as_flow(trained: Model, spread: float = 1.0, blur: float = 0.0) -> ConditionalFlow:
        trunks = [network.trunk for network in recipe.separate(trained)]
        committee = Committee.of(trunks, spread, blur)
        return ConditionalFlow(path, recipe.encoder(trained), committee, context, frame, columns)

    fit = loop.train(
        checks.new_key(rng),
        recipe.loss,
        recipe.combine(networks),
        stages=[Rows.of((standard[kept], features[kept]))],
        num_steps=recipe.num_steps,
        learning_rate=learning_rate,
        optimizer=loop.muon,
        validate=recipe.validator(rng, folds, optimism),
        patience=recipe.patience,
        weight_decay=recipe.weight_decay,
        checkpoint=saved,
        callback=callback,
        as_flow=as_flow,
        title=objective.replace("_", " ").capitalize(),
        progress_bar=progress_bar,
    )

    spread = 1.0
    blur = 0.0
    if recipe.widens:
        spread, blur = widening.choose(recipe.separate(fit.flow), folds, optimism)
    return dataclasses.replace(fit, flow=as_flow(fit.flow, spread, blur))


def check_default_networks(dim: int, layout: Layout) -> None:
    """Refuse an observation that `fit_posterior` at its defaults would refuse, as too large."""
    remedy = "Have the simulator return a summary of its data."
    num_weights = _count_weights(layout.width, _usual_width(dim), DEPTH)
    check_size(recipes.COMMITTEE_SIZE * num_weights, remedy)
    checks.output(BATCH_SIZE, layout.width, remedy)


def _new_networks(
    rng: np.random.Generator,
    count: int,
    module: Module | None,
    path: paths.ProbabilityPath,
    layout: Layout,
    dim: int,
    width: int,
    depth: int,
) -> list[Model]:
    """Networks with random starting weights. `module` is the user's embedding, if there is one."""
    embedding = None
    num_inputs = layout.width
    if module is not None:
        embedding, num_inputs = Embedding.of(checks.new_key(rng), module, layout.shapes)

    num_weights = count * _count_weights(num_inputs, width, depth)
    check_size(num_weights, "Lower width or depth, or summarise x with an embedding.")

    networks = []
    for _ in range(count):
        encoder = Encoder(rng, embedding, num_inputs, width)
        trunk = Trunk(rng, dim, width, depth)
        networks.append(Model(encoder, trunk, path, layout))
    return networks


def _usual_width(dim: int) -> int:
    return max(64, 4 * dim)


def _count_weights(num_inputs: int, width: int, depth: int) -> int:
    """About how many weights one network has. A block has three square matrices."""
    return width * (num_inputs + 3 * width * (depth + ENCODER_DEPTH))
