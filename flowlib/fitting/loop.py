"""The one training loop: compiled chunks of steps, with keys folded from the step number."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from flowlib import checks, compute
from flowlib.flows.parts import trainable_mask
from flowlib.progress import progress

CHUNK = 100  # steps between two visits to the host

# objective(model, data, key) -> loss. It is part of the compilation's key, so it must compare
# equal between fits: a function, or a frozen dataclass of its sizes.
Objective = Callable[[Any, Any, Array], Array]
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
    """All that training needs in order to go on."""

    params: Any
    moments: Any


def adam() -> optax.GradientTransformation:
    """Adam on clipped gradients. One flat vector compiles and runs quicker than many leaves."""
    return optax.flatten(optax.chain(optax.clip_by_global_norm(10.0), optax.scale_by_adam(b2=0.99)))


def muon() -> optax.GradientTransformation:
    """Muon for a network's kernels (Jordan et al. 2024), and Adam for the other leaves."""

    def layout(params: Any) -> Any:
        def axes(path: Any, leaf: Any) -> Any:
            kernel = getattr(path[-1], "key", None) == "kernel" and min(leaf.shape[-2:]) >= 8
            return (
                optax.contrib.MuonDimensionNumbers(leaf.ndim - 2, leaf.ndim - 1) if kernel else None
            )

        return jax.tree.map_with_path(axes, params)

    steps = optax.contrib.muon(
        -1.0, beta=0.9, ns_steps=4, adam_b2=0.99,
        adam_learning_rate=-0.3, muon_weight_dimension_numbers=layout,
    )  # fmt: skip
    return optax.chain(optax.clip_by_global_norm(10.0), steps)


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
    title: str,
    progress_bar: bool,
) -> Fit:
    """Minimise an objective over the trainable leaves of `model`, which becomes the Fit's flow.

    The steps are shared equally among `stages`, each of which is the objective's data. With
    `validate`, the best weights are kept, and once `patience` checks bring no gain the learning
    rate is run down early.
    """
    num_steps = checks.count("num_steps", num_steps, least=len(stages), most=10_000_000)
    rates = _schedule(checks.number("learning_rate", learning_rate), num_steps)
    params, rest = eqx.partition(model, trainable_mask(model))
    if not jax.tree.leaves(params):
        raise ValueError("flow has no trainable parameters. Pass one such as flows.iaf(key, dim).")
    state = _start(optimizer, params)
    starts = tuple(num_steps * index // len(stages) for index in range(len(stages)))
    fixed, stages = jax.device_put((rest, list(stages)))
    losses: list[float] = []
    scores: list[float] = []
    best, winding_down = state.params, False
    with progress(title, num_steps, progress_bar) as advance:
        while (step := len(losses)) < len(rates):
            stage = int(np.searchsorted(starts, step, side="right")) - 1
            size = min(CHUNK, [*starts, len(rates)][stage + 1] - step)
            chunk = np.resize(rates[step : step + size], CHUNK)
            state, found = _run(
                objective, optimizer, state, fixed, stages[stage], key, step, size, chunk
            )
            losses += np.asarray(found)[:size].tolist()
            _check_progress(losses)
            advance(size, f"loss {np.nanmean(losses[-CHUNK:]):.4g}")
            if validate is None:
                best = state.params
                continue
            scores.append(
                float(np.nan_to_num(validate(eqx.combine(state.params, fixed)), nan=np.inf))
            )
            stale = len(scores) - 1 - int(np.argmin(scores))
            best = best if stale else state.params
            if stale >= patience and not winding_down and len(losses) < len(rates):
                done, winding_down = len(losses), True
                tail = np.linspace(rates[done], 0, min(patience * CHUNK // 2, len(rates) - done))
                rates, state = (
                    np.append(rates[:done], tail.astype(np.float32)),
                    state._replace(params=best),
                )
    fitted = eqx.combine(compute.to_host(best), rest)
    return Fit(fitted, np.array(losses), np.array(scores) if validate else None, starts)


def _schedule(peak: float, num_steps: int) -> np.ndarray:
    """A short ramp, then a cosine to zero. It is data, so another length needs no compilation."""
    steps = np.arange(num_steps)
    ramp = np.minimum(1, (steps + 1) / min(100, 1 + num_steps // 10))
    return (peak * ramp * (1 + np.cos(np.pi * steps / num_steps)) / 2).astype(np.float32)


def _check_progress(losses: list[float]) -> None:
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
        params = jax.tree.map(
            lambda p, d: (p - rates[index] * d).astype(p.dtype), old.params, direction
        )
        return State(params, moments), losses.at[index].set(jnp.where(usable, value, jnp.nan))

    return compute.gather(jax.lax.fori_loop(0, size, update, (state, jnp.zeros(CHUNK))))


_start = compute.compiled(_initial, static=("optimizer",))
_run = compute.compiled(_chunk, static=("objective", "optimizer"))
