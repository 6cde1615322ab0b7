'''The one training loop: stochastic gradient descent on an objective.

An objective is a function `objective(model, data, key)` that returns a Monte Carlo estimate of a
loss. `train` supplies the rest: the optimiser, its learning rates, early stopping, checkpoints and
the progress bar. So a new way to fit a flow is one new file, such as this one:

    import dataclasses

    import jax
    import jax.numpy as jnp

    from flowlib.fitting import loop
    from flowlib.flows.base import normal_log_prob
    from flowlib.runtime import batching, checks
    from flowlib.targets.base import pulled_back

    @dataclasses.dataclass(frozen=True)
    class ImportanceWeighted:
        """Minus the importance-weighted ELBO."""

        num_particles: int

        def __call__(self, flow, density, key):
            z = jax.random.normal(key, (self.num_particles, flow.dim))
            log_pullback = batching.vmap(lambda z: pulled_back(z, density, flow), z)
            log_weights = log_pullback - normal_log_prob(z)
            return jnp.log(self.num_particles) - jax.nn.logsumexp(log_weights)

    def fit_importance_weighted(key, target, flow):
        rng = checks.generator(key)
        fit = loop.train(
            checks.new_key(rng),
            ImportanceWeighted(num_particles=32),
            flow.for_training(),
            stages=[target.density],
            num_steps=2000,
            learning_rate=5e-3,
            title="Importance-weighted fit",
            progress_bar=True,
        )
        return dataclasses.replace(fit, flow=fit.flow.after_training(rng))

`variational.py` is the same, with checks of its arguments and a default flow. `likelihood.py` shows
an objective whose data are minibatches of rows.

Steps are taken in compiled code, in *chunks* of `CHUNK`. Between two chunks, Python looks for
divergence, validates, writes the checkpoint and calls the callback. A step's random key depends
only on the step's number, so a run that is resumed gives the numbers of one that never stopped.
'''

import bisect
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import KeyPath

from flowlib.flows.parts import trainable_mask
from flowlib.runtime import checks, devices
from flowlib.runtime.compiling import compiled
from flowlib.runtime.pacing import Pace
from flowlib.runtime.progress import progress
from flowlib.storage.checkpoints import Checkpoint

CHUNK = 100  # steps between two checks, and the most in one compiled call
MAX_GRADIENT_NORM = 10.0  # a longer gradient is scaled down to this

Model = TypeVar("Model")
"""What is trained: a flow, or any other pytree of arrays."""
Data = TypeVar("Data")
"""What an objective reads, such as a density or rows of draws: a pytree of arrays."""

Objective: TypeAlias = Callable[[Model, Data, Array], Array]
"""`objective(model, data, key)` gives the loss.

Compiled programs are looked up by their objective. So make it a module-level function, or a frozen
dataclass that holds only sizes, and put every array in the data. A closure is a new object at each
fit, and would be compiled again.
"""
Callback: TypeAlias = Callable[[int, Any], object]
"""`callback(step, flow)` is given the flow so far: a `Flow` or a `ConditionalFlow`."""
Optimizer: TypeAlias = Callable[[], optax.GradientTransformation]
"""Builds a transformation from gradients to uphill directions, with no learning rate of its own."""


class TrainingDiverged(FloatingPointError):
    """The loss or its gradient stopped being finite."""


@dataclasses.dataclass(frozen=True)
class Fit(Generic[Model]):
    """A fitted flow and the record of its training."""

    flow: Model
    """The flow at the last step or, if data were held out, at the best validation loss."""
    losses: np.ndarray
    """The loss of each step. It is NaN where a batch was not finite, and so was skipped."""
    validation_losses: np.ndarray | None = None
    """The loss on held-out data after each 100 steps, where some was held out."""
    stages: tuple[int, ...] = (0,)
    """The step at which each annealing stage began."""


def adam() -> optax.GradientTransformation:
    """Adam on clipped gradients."""
    clip = optax.clip_by_global_norm(MAX_GRADIENT_NORM)
    # One flat vector compiles and runs quicker than many leaves.
    return optax.flatten(optax.chain(clip, optax.scale_by_adam(b2=0.99)))


def muon() -> optax.GradientTransformation:
    """Muon for a network's weight matrices (Jordan et al. 2024), and Adam for the other leaves."""

    def matrix_axes(path: KeyPath, leaf: Array) -> optax.contrib.MuonDimensionNumbers | None:
        """The axes that Muon orthogonalises, or None to leave a thin matrix or a bias to Adam."""
        if not _is_weight_matrix(path, leaf) or min(leaf.shape[-2:]) < 8:
            return None
        return optax.contrib.MuonDimensionNumbers(leaf.ndim - 2, leaf.ndim - 1)

    clip = optax.clip_by_global_norm(MAX_GRADIENT_NORM)
    downhill = optax.contrib.muon(
        learning_rate=1.0,
        beta=0.9,
        ns_steps=4,
        adam_b2=0.99,
        adam_learning_rate=0.3,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(matrix_axes, params),
    )
    return optax.chain(clip, downhill, optax.scale(-1))


def train(
    key: Array,
    objective: Objective[Model, Data],
    model: Model,
    stages: Sequence[Data],
    *,
    num_steps: int,
    learning_rate: float,
    optimizer: Optimizer = adam,
    validate: Callable[[Model], float] | None = None,
    patience: int = 8,
    weight_decay: float = 0.0,
    checkpoint: Checkpoint | None = None,
    callback: Callback | None = None,
    as_flow: Callable[[Model], object] = lambda model: model,
    title: str,
    progress_bar: bool,
) -> Fit:
    """Minimise an objective over the trainable leaves of a model.

    Args:
        key: A JAX key, from which each step's key is derived.
        objective: The loss, called as `objective(model, data, key)`.
        model: Where to start. Its floating-point arrays are trained, except in frozen fields.
        stages: The objective's data. With several, as in annealing, each in turn gets an equal
            share of the steps.
        num_steps: Steps of the optimiser, over all stages.
        learning_rate: The highest rate. It falls to zero during the last stage.
        optimizer: `adam`, `muon`, or another function that builds an Optax transformation.
        validate: Gives a model's loss on held-out data. With it, the parameters that score best
            are returned, and they may be the starting ones.
        patience: After this many chunks with no gain in `validate`, training goes back to the best
            parameters, runs the learning rate down to zero, and ends early.
        weight_decay: Each step shrinks the weight matrices by this times its learning rate.
        checkpoint: Written after every chunk. If it already holds this run, that is resumed.
        callback: Called as `callback(step, as_flow(model))` after every chunk. Whatever it raises
            ends the run.
        as_flow: Turns the model into the flow that the callback is given.
        title: The label of the progress bar.
        progress_bar: Whether to show progress.

    Returns:
        A `Fit` whose `flow` is the trained model. `as_flow` is not applied to it.

    Raises:
        TrainingDiverged: If most of the last `CHUNK` steps had a loss or gradient that was not
            finite.
    """
    check_callback(callback)
    num_steps = checks.count("num_steps", num_steps, least=len(stages), most=10_000_000)
    learning_rate = checks.number("learning_rate", learning_rate)
    params, frozen = eqx.partition(model, trainable_mask(model))
    if not jax.tree.leaves(params):
        raise ValueError("flow has no trainable parameters. Pass one such as flows.iaf(key, dim).")

    stage_starts = tuple(num_steps * index // len(stages) for index in range(len(stages)))
    rates = _schedule(learning_rate, num_steps, decay_from=stage_starts[-1])
    trainer = _Trainer(
        key=key,
        objective=objective,
        optimizer=optimizer,
        frozen=jax.device_put(frozen),
        stages=jax.device_put(list(stages)),
        stage_starts=stage_starts,
        weight_decay=np.float32(weight_decay),
        validate=validate,
        pace=Pace(CHUNK),
    )

    run = trainer.start(params, rates)
    if checkpoint is not None:
        initial_values = jax.tree.leaves(params)
        settings = initial_values, jax.random.key_data(key), rates, patience, trainer.weight_decay
        checkpoint = checkpoint.of(settings)
        run = _resume(checkpoint, run)

    def model_with(params: optax.Params) -> Model:
        return eqx.combine(jax.device_get(params), frozen)

    with progress(title, num_steps, progress_bar) as advance:
        advance(run.steps_done, "")
        while run.steps_left > 0:
            steps_before = run.steps_done
            run = trainer.take_chunk(run)
            _check_not_diverged(run.losses)
            run = trainer.record_validation_loss(run)
            run = _apply_early_stopping(run, patience)

            if checkpoint is not None:
                checkpoint.write(jax.tree.leaves(run))
            recent_loss = np.nanmean(run.losses[-CHUNK:])
            advance(run.steps_done - steps_before, f"loss {recent_loss:.4g}")
            if callback is not None:
                callback(run.steps_done, as_flow(model_with(run.state.params)))

    validation_losses = None if validate is None else run.validation_losses[1:]
    return Fit(model_with(run.best_params), run.losses, validation_losses, stage_starts)


def check_callback(callback: Callback | None) -> None:
    """Refuse a callback that cannot be called, before there is any work to lose."""
    if callback is not None and not callable(callback):
        raise TypeError("callback must be a function, called as callback(step, flow).")


def check_batch_size(name: str, size: object, model: object) -> int:
    """Check a user's batch size: the model's activations for that many rows must fit in memory.

    Args:
        name: The user's name for the argument, for the error message.
        size: Its value.
        model: What is to be trained.
    """
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(model)]
    # Weights shaped (..., inputs, outputs) give each row `outputs` activations for each matrix.
    activations = sum(math.prod(shape[:-2]) * shape[-1] for shape in shapes if shape)
    return checks.draws(name, size, max(4096, activations))


class _State(NamedTuple):
    """What a step changes."""

    params: optax.Params
    """The model, with None in the place of each leaf that is not trained."""
    optimizer_state: optax.OptState
    """Such as Adam's running moments."""


class _Run(NamedTuple):
    """A run between two chunks. A checkpoint is its leaves, so the fields must keep their order."""

    state: _State
    """As it is after the latest step."""
    best_params: optax.Params
    """Those with the lowest validation loss, or the latest if nothing is held out."""
    rates: np.ndarray
    """The learning rate of every step, past and planned. Early stopping shortens it."""
    losses: np.ndarray
    """Of the steps taken so far."""
    validation_losses: np.ndarray
    """At the start, and then after each chunk. It is empty if nothing is held out."""
    is_stopping_early: np.bool_
    """Whether patience has run out, so that the learning rate is on its way to zero."""

    @property
    def steps_done(self) -> int:
        return len(self.losses)

    @property
    def steps_left(self) -> int:
        return len(self.rates) - len(self.losses)


@dataclasses.dataclass(frozen=True)
class _Trainer(Generic[Model, Data]):
    """What stays the same throughout a run. Most fields are arguments of `train`."""

    key: Array
    objective: Objective[Model, Data]
    optimizer: Optimizer
    frozen: Model
    """The model, with None in the place of each leaf that is trained."""
    stages: Sequence[Data]
    stage_starts: tuple[int, ...]
    """The step at which each stage begins."""
    weight_decay: np.float32
    validate: Callable[[Model], float] | None
    pace: Pace
    """Splits a slow chunk into several compiled calls, between which Ctrl-C is seen."""

    def start(self, params: optax.Params, rates: np.ndarray) -> _Run:
        """The run before its first step."""
        state = _compiled_initial_state(self.optimizer, params)
        run = _Run(
            state=state,
            best_params=state.params,
            rates=rates,
            losses=np.zeros(0),
            validation_losses=np.zeros(0),
            is_stopping_early=np.False_,
        )
        return self.record_validation_loss(run)

    def take_chunk(self, run: _Run) -> _Run:
        """The run after `CHUNK` more steps, or at the end of its stage if that comes first."""
        stage = bisect.bisect_right(self.stage_starts, run.steps_done) - 1
        stage_ends = [*self.stage_starts[1:], len(run.rates)]
        chunk_end = min(run.steps_done + CHUNK, stage_ends[stage])

        state = run.state
        losses = [run.losses]
        for first_step, num_steps in self.pace.split(run.steps_done, chunk_end):
            # The rates are padded to one length, so that every call uses the same program.
            rates = np.resize(run.rates[first_step : first_step + num_steps], CHUNK)
            state, padded_losses = _compiled_steps(
                self.objective,
                self.optimizer,
                state,
                self.frozen,
                self.stages[stage],
                self.key,
                first_step,
                num_steps,
                rates,
                self.weight_decay,
            )
            losses.append(np.asarray(padded_losses)[:num_steps])
        return run._replace(state=state, losses=np.concatenate(losses))

    def record_validation_loss(self, run: _Run) -> _Run:
        """The run with the validation loss of its latest parameters, if any data are held out."""
        if self.validate is None:
            return run
        loss = self.validate(eqx.combine(run.state.params, self.frozen))
        loss = float(np.nan_to_num(loss, nan=np.inf))  # or `argmin` would take NaN for the best
        return run._replace(validation_losses=np.append(run.validation_losses, loss))


def _schedule(peak: float, num_steps: int, decay_from: int) -> np.ndarray:
    """Each step's learning rate: a short linear ramp up, and from `decay_from` a cosine to zero.

    The decay waits for the last stage, because the earlier ones only prepare for it. The rates are
    an argument of the compiled code, so another number of steps needs no new compilation.
    """
    steps = np.arange(num_steps)
    ramp_length = min(100, 1 + num_steps // 10)
    ramp = np.minimum(1, (steps + 1) / ramp_length)
    share_decayed = np.maximum(steps - decay_from, 0) / (num_steps - decay_from)
    rates = peak * ramp * (1 + np.cos(np.pi * share_decayed)) / 2
    return rates.astype(np.float32)


def _resume(checkpoint: Checkpoint, start: _Run) -> _Run:
    """The run as it was last written, or `start` if there is no file yet."""
    leaves, structure = jax.tree.flatten(start)
    saved = checkpoint.read()
    if not saved:
        return start
    if len(saved) != len(leaves):
        raise checkpoint.refusal()
    return jax.tree.unflatten(structure, saved)


def _check_not_diverged(losses: np.ndarray) -> None:
    """A few skipped steps do no harm, but a run that skips most of its steps has diverged."""
    was_skipped = np.isnan(losses[-CHUNK:])
    if was_skipped.mean() > 0.5:
        raise TrainingDiverged(
            "Training diverged: the loss or its gradient was not finite in "
            f"{was_skipped.sum()} of the {len(was_skipped)} steps up to step {len(losses)}. Lower "
            "learning_rate, and check that the log density is finite wherever the flow can reach."
        )


def _apply_early_stopping(run: _Run, patience: int) -> _Run:
    """Note the best parameters so far. Once patience runs out, go back to them and plan the end."""
    chunks_since_best = 0
    if len(run.validation_losses):
        latest = len(run.validation_losses) - 1
        chunks_since_best = latest - int(np.argmin(run.validation_losses))

    if chunks_since_best == 0:
        return run._replace(best_params=run.state.params)
    if chunks_since_best < patience or run.is_stopping_early or run.steps_left == 0:
        return run

    # The best parameters were found at a high learning rate, and so carry the noise of a few
    # minibatches. Running the rate down to zero from there averages that noise out.
    num_final_steps = min(patience * CHUNK // 2, run.steps_left)
    final_rates = np.linspace(run.rates[run.steps_done], 0, num_final_steps, dtype=np.float32)
    return run._replace(
        state=run.state._replace(params=run.best_params),
        rates=np.append(run.rates[: run.steps_done], final_rates),
        is_stopping_early=np.True_,
    )


def _is_weight_matrix(path: KeyPath, leaf: Array) -> bool:
    """Whether a leaf holds a layer's weights, which flowlib and Flax keep under "kernel"."""
    return getattr(path[-1], "key", None) == "kernel" and leaf.ndim >= 2


def _initial_state(optimizer: Optimizer, params: optax.Params) -> _State:
    return _State(params, optimizer().init(params))


def _steps(
    objective: Objective[Model, Data],
    optimizer: Optimizer,
    state: _State,
    frozen: Model,
    data: Data,
    key: Array,
    first_step: Array,
    num_steps: Array,
    rates: Array,
    weight_decay: Array,
) -> tuple[_State, Array]:
    """The state after up to `CHUNK` steps, and their losses, padded to that length."""

    def loss_at(params: optax.Params, step: Array) -> Array:
        model = eqx.combine(params, frozen)
        return objective(model, data, jax.random.fold_in(key, step))

    def take_step(index: Array, carry: tuple[_State, Array]) -> tuple[_State, Array]:
        (params, optimizer_state), losses = carry
        loss, gradient = jax.value_and_grad(loss_at)(params, first_step + index)

        # A batch that is not finite counts as a zero gradient, so no NaN reaches the parameters.
        flat_gradient, _ = ravel_pytree(gradient)
        is_finite = jnp.isfinite(loss + jnp.sum(flat_gradient**2))
        gradient = jax.tree.map(lambda leaf: jnp.where(is_finite, leaf, 0), gradient)
        directions, optimizer_state = optimizer().update(gradient, optimizer_state, params)

        def descend(path: KeyPath, param: Array, direction: Array) -> Array:
            if _is_weight_matrix(path, param):
                direction = direction + weight_decay * param
            return (param - rates[index] * direction).astype(param.dtype)

        params = jax.tree.map_with_path(descend, params, directions)
        losses = losses.at[index].set(jnp.where(is_finite, loss, jnp.nan))
        return _State(params, optimizer_state), losses

    state_and_losses = jax.lax.fori_loop(0, num_steps, take_step, (state, jnp.zeros(CHUNK)))
    return devices.gather(state_and_losses)


_compiled_initial_state = compiled(_initial_state, num_static=1)
_compiled_steps = compiled(_steps, num_static=2)
