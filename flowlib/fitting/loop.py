"""The one training loop: compiled chunks of steps, with keys folded from the step number."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from flowlib.flows.parts import trainable_mask
from flowlib.runtime import checks, devices
from flowlib.runtime.compiling import compiled
from flowlib.runtime.pacing import Pace
from flowlib.runtime.progress import progress
from flowlib.storage.checkpoints import Checkpoint

CHUNK = 100  # steps between two checks, and the most in one compiled call

# objective(model, data, key) -> loss. It is part of the compilation's key, so it must compare
# equal between fits: a function, or a frozen dataclass of its sizes.
Objective = Callable[[Any, Any, Array], Array]
# callback(step, flow) is told of the flow so far, after every `CHUNK` steps.
Callback = Callable[[int, Any], object]
Optimizer = Callable[[], optax.GradientTransformation]


class TrainingDiverged(FloatingPointError):
    """The loss or its gradient stopped being finite."""


@dataclasses.dataclass(frozen=True)
class Fit:
    """A fitted flow and the record of its training."""

    flow: Any
    losses: np.ndarray
    """The loss of each step. It is NaN where a batch was not finite, and so was skipped."""
    validation_losses: np.ndarray | None = None
    """The loss on held-out data after each 100 steps, where some was held out."""
    stages: tuple[int, ...] = (0,)
    """The step at which each annealing stage began."""


class State(NamedTuple):
    """What a step changes."""

    params: Any
    moments: Any


class _Run(NamedTuple):
    """A run between two chunks: what a checkpoint holds."""

    state: State
    best: Any
    rates: np.ndarray
    losses: np.ndarray
    scores: np.ndarray
    """Validation losses: of the starting weights, and then after each chunk."""
    winding_down: np.bool_


def adam() -> optax.GradientTransformation:
    """Adam on clipped gradients. One flat vector compiles and runs quicker than many leaves."""
    return optax.flatten(optax.chain(optax.clip_by_global_norm(10.0), optax.scale_by_adam(b2=0.99)))


def muon() -> optax.GradientTransformation:
    """Muon for a network's kernels (Jordan et al. 2024), and Adam for the other leaves."""

    def layout(params: Any) -> Any:
        def axes(path: Any, leaf: Any) -> Any:
            kernel = _is_kernel(path, leaf) and min(leaf.shape[-2:]) >= 8
            return (
                optax.contrib.MuonDimensionNumbers(leaf.ndim - 2, leaf.ndim - 1) if kernel else None
            )

        return jax.tree.map_with_path(axes, params)

    steps = optax.contrib.muon(
        1.0, beta=0.9, ns_steps=4, adam_b2=0.99,
        adam_learning_rate=0.3, muon_weight_dimension_numbers=layout,
    )  # fmt: skip
    return optax.chain(optax.clip_by_global_norm(10.0), steps, optax.scale(-1))  # uphill, as Adam's


def train(
    key: Array,
    objective: Objective,
    model: Any,
    stages: Sequence[Any],
    *,
    num_steps: int,
    learning_rate: float,
    optimizer: Optimizer = adam,
    validate: Callable[[Any], float] | None = None,
    patience: int = 8,
    weight_decay: float = 0.0,
    checkpoint: Checkpoint | None = None,
    callback: Callback | None = None,
    as_flow: Callable[[Any], Any] = lambda model: model,
    title: str,
    progress_bar: bool,
) -> Fit:
    """Minimise an objective over the trainable leaves of `model`, which becomes the Fit's flow.

    The steps are shared equally among `stages`, each of which is the objective's data. With
    `validate`, the best weights are kept, which may be the starting ones, and once `patience`
    checks bring no gain the learning rate is run down early. Each step shrinks the networks'
    kernels by `weight_decay` times its learning rate. A `checkpoint` is written after every
    chunk, and a run that finds its own goes on from there. The `callback` is given `as_flow(model)`
    after every chunk, and whatever it raises ends the run.
    """
    check_callback(callback)
    num_steps = checks.count("num_steps", num_steps, least=len(stages), most=10_000_000)
    starts = tuple(num_steps * index // len(stages) for index in range(len(stages)))
    rates = _schedule(checks.number("learning_rate", learning_rate), num_steps, starts[-1])
    params, rest = eqx.partition(model, trainable_mask(model))
    if not jax.tree.leaves(params):
        raise ValueError("flow has no trainable parameters. Pass one such as flows.iaf(key, dim).")
    fixed, stages = jax.device_put((rest, list(stages)))
    decay, pace = np.float32(weight_decay), Pace(CHUNK)

    def score(params: Any) -> list[float]:
        found = [] if validate is None else [validate(eqx.combine(params, fixed))]
        return [float(np.nan_to_num(value, nan=np.inf)) for value in found]

    state = _start(optimizer, params)
    run = _Run(state, state.params, rates, np.zeros(0), np.array(score(state.params)), np.False_)
    if checkpoint is not None:
        settings = jax.tree.leaves(params), jax.random.key_data(key), rates, patience, decay
        checkpoint = checkpoint.of(settings)
        run = _resumed(checkpoint, run)
    with progress(title, num_steps, progress_bar) as advance:
        advance(len(run.losses), "")
        while (step := len(run.losses)) < len(run.rates):
            stage = int(np.searchsorted(starts, step, side="right")) - 1
            size = min(CHUNK, [*starts, len(run.rates)][stage + 1] - step)
            state, found = run.state, []
            for first, count in pace.split(step, step + size):
                chunk = np.resize(run.rates[first : first + count], CHUNK)
                state, part = _run(
                    objective, optimizer, state, fixed, stages[stage],
                    key, first, count, chunk, decay,
                )  # fmt: skip
                found.append(np.asarray(part)[:count])
            losses = np.concatenate([run.losses, *found])
            _check_progress(losses)
            scores = np.append(run.scores, score(state.params))
            run = _review(run._replace(state=state, losses=losses, scores=scores), patience)
            if checkpoint is not None:
                checkpoint.write(jax.tree.leaves(run))
            advance(size, f"loss {np.nanmean(losses[-CHUNK:]):.4g}")
            if callback is not None:
                so_far = eqx.combine(jax.device_get(run.state.params), rest)
                callback(len(run.losses), as_flow(so_far))
    fitted = eqx.combine(jax.device_get(run.best), rest)
    return Fit(fitted, run.losses, run.scores[1:] if validate else None, starts)


def check_callback(callback: Callback | None) -> None:
    """Refuse a callback that cannot be called, before there is any work to lose."""
    if callback is not None and not callable(callback):
        raise TypeError("callback must be a function, called as callback(step, flow).")


def batch(name: str, size: Any, model: Any) -> int:
    """A number of rows whose activations in this model fit in memory."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(model)]
    units = sum(math.prod(shape[:-2]) * shape[-1] for shape in shapes if shape)
    return checks.draws(name, size, max(4096, units))


def _resumed(checkpoint: Checkpoint, start: _Run) -> _Run:
    """The run as it was last written, or `start` if there is no file yet."""
    leaves, structure = jax.tree.flatten(start)
    saved = checkpoint.read() or leaves
    if len(saved) != len(leaves):
        raise checkpoint.refusal()
    return jax.tree.unflatten(structure, saved)


def _review(run: _Run, patience: int) -> _Run:
    """Note the best weights so far. Once patience runs out, go back to them and wind down."""
    stale = len(run.scores) - 1 - int(np.argmin(run.scores)) if len(run.scores) else 0
    if not stale:
        return run._replace(best=run.state.params)
    done, left = len(run.losses), len(run.rates) - len(run.losses)
    if stale < patience or run.winding_down or not left:
        return run
    tail = np.linspace(run.rates[done], 0, min(patience * CHUNK // 2, left), dtype=np.float32)
    return run._replace(
        state=run.state._replace(params=run.best),
        rates=np.append(run.rates[:done], tail),
        winding_down=np.True_,
    )


def _is_kernel(path: Any, leaf: Any) -> bool:
    return getattr(path[-1], "key", None) == "kernel" and leaf.ndim >= 2


def _schedule(peak: float, num_steps: int, decay_from: int) -> np.ndarray:
    """A short ramp, and a cosine to zero over the last stage, which has the real objective.

    The rates are data, so another length needs no compilation.
    """
    steps = np.arange(num_steps)
    ramp = np.minimum(1, (steps + 1) / min(100, 1 + num_steps // 10))
    decayed = np.maximum(steps - decay_from, 0) / (num_steps - decay_from)
    return (peak * ramp * (1 + np.cos(np.pi * decayed)) / 2).astype(np.float32)


def _check_progress(losses: np.ndarray) -> None:
    recent = np.isnan(losses[-CHUNK:])
    if recent.mean() > 0.5:
        raise TrainingDiverged(
            f"Training diverged: the loss or its gradient was not finite in {recent.sum()} of "
            f"the {len(recent)} steps up to step {len(losses)}. Lower learning_rate, and check "
            "that the log density is finite wherever the flow can reach."
        )


def _initial(optimizer: Optimizer, params: Any) -> State:
    return State(params, optimizer().init(params))


def _chunk(
    objective: Objective,
    optimizer: Optimizer,
    state: State,
    rest: Any,
    data: Any,
    key: Array,
    first: Array,
    size: Array,
    rates: Array,
    decay: Array,
) -> tuple[State, Array]:
    def loss(params: Any, step: Array) -> Array:
        return objective(eqx.combine(params, rest), data, jax.random.fold_in(key, step))

    def update(index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        old, losses = carry
        value, gradient = jax.value_and_grad(loss)(old.params, first + index)
        # A batch that is not finite counts as a zero gradient, so no NaN reaches the weights.
        usable = jnp.isfinite(value + jnp.sum(ravel_pytree(gradient)[0] ** 2))
        gradient = jax.tree.map(lambda g: jnp.where(usable, g, 0), gradient)
        direction, moments = optimizer().update(gradient, old.moments, old.params)

        def move(path: Any, param: Array, slope: Array) -> Array:
            slope = slope + decay * param if _is_kernel(path, param) else slope
            return (param - rates[index] * slope).astype(param.dtype)

        params = jax.tree.map_with_path(move, old.params, direction)
        return State(params, moments), losses.at[index].set(jnp.where(usable, value, jnp.nan))

    return devices.gather(jax.lax.fori_loop(0, size, update, (state, jnp.zeros(CHUNK))))


_start = compiled(_initial, num_static=1)
_run = compiled(_chunk, num_static=2)
