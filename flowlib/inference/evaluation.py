"""The target's density and gradient at many points, counted."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.inference.meter import Meter
from flowlib.inference.reference import Reference
from flowlib.models import guarded, posterior, row_loop
from flowlib.runtime import devices, operations, precision, threads
from flowlib.sampling.chains import DENSITIES_PER_GRADIENT
from flowlib.targets.base import Target
from flowlib.targets.density import Density, Formula

MAX_TEMPERED = 256  # dimensions; a larger target is spared the cost of its reference


class Tempered(eqx.Module):
    """base^(1 − β) · target^β. All stages use it, most with β = 1, and so share compilations."""

    density: Density
    reference: Reference | None
    beta: Any

    def __call__(self, x: Array) -> Array:
        density = self.density
        if self.reference is None:
            return density(x)
        if isinstance(density, guarded.Guarded) and isinstance(density.unguarded, Formula):
            tempered = Formula(posterior.tempered, (*density.unguarded.args, self.beta))
            value = dataclasses.replace(density, unguarded=tempered)(x)
        else:
            value = self.beta * density(x)
        return value + (1 - self.beta) * self.reference.log_prob(x)


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Calls a target on NumPy rows. A density that is not finite counts as −inf."""

    target: Target
    tempered: Tempered
    cost: float
    """About how many multiplications one density takes."""
    meter: Meter

    @staticmethod
    def of(
        target: Target, meter: Meter, reference: Reference | None = None, cost: float | None = None
    ) -> "Evaluator":
        kept = (reference or Reference.of(target)) if target.dim <= MAX_TEMPERED else None
        tempered = jax.device_put(Tempered(target.density, kept, np.float64(1)))
        return Evaluator(
            target, tempered, cost or operations.cost(target.density, target.dim), meter
        )

    @property
    def max_turns(self) -> int:
        """The most turns of any loop in the density."""
        return guarded.max_iterations(self.target.density)

    def limited(self, max_turns: int) -> "Evaluator":
        """The evaluator with another limit on the density's loops."""
        target = self.target.with_max_iterations(max_turns)
        return Evaluator.of(target, self.meter, self.tempered.reference, self.cost)

    def start_compiling(self) -> None:
        """Compile the gradient on another core, while this thread does other work."""
        in_background(lambda: self.gradients(np.zeros((0, self.target.dim))))

    def at(self, beta: float) -> "Evaluator":
        """The evaluator of the tempered density."""
        tempered = dataclasses.replace(self.tempered, beta=np.float64(beta))
        return dataclasses.replace(self, tempered=tempered)

    def values(self, x: np.ndarray, *, keep_nan: bool = False) -> np.ndarray:
        """The log density of each row."""
        self._count(math.ceil(len(x) / DENSITIES_PER_GRADIENT))
        found = row_loop.map_rows(_value, self.tempered, x, cost=self.cost)
        usable = np.isfinite(x).all(1) & (np.isfinite(found) | (keep_nan & np.isnan(found)))
        return np.where(usable, found, -np.inf)

    def gradients(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density and its gradient, in which an entry that is not finite counts as zero."""
        self._count(len(x))
        cost = DENSITIES_PER_GRADIENT * self.cost
        found, slopes = row_loop.map_rows(_gradient, self.tempered, x, width=x.shape[1], cost=cost)
        usable = np.isfinite(x).all(1) & np.isfinite(found)
        slopes[~(usable[:, None] & np.isfinite(slopes))] = 0
        return np.where(usable, found, -np.inf), slopes

    def _count(self, gradients: int) -> None:
        if gradients:
            self.meter.require(gradients)
            self.meter.spend(gradients)


def in_background(function: Callable[[], object]) -> None:
    """Start a call that is made only for the compilation that it leaves.

    If it fails, so will the real call, which reports the error.
    """
    is_float64 = precision.is_float64()

    def call() -> None:
        with jax.enable_x64(is_float64), contextlib.suppress(Exception):
            function()

    if devices.is_one_cpu() and threads.num_cores() > 1:
        threading.Thread(target=call).start()


def _value(density: Tempered, x: Array) -> Array:
    return density(x)


def _gradient(density: Tempered, x: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(lambda x: jnp.asarray(density(x), float))(x)
