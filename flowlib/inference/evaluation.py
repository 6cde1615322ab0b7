"""The target's density and gradient at many points, counted."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.inference.config import Config
from flowlib.inference.meter import Meter
from flowlib.inference.starts import Reference
from flowlib.models import guarded, posterior, row_loop
from flowlib.models.targets import posterior_of
from flowlib.runtime import devices, operations, precision, threads
from flowlib.sampling.chains import DENSITIES_PER_GRADIENT
from flowlib.targets.base import Target
from flowlib.targets.density import Density, Formula


class Tempered(eqx.Module):
    """base^(1 − β) · target^β. All stages use it, most with β = 1, and so share compilations."""

    density: Density
    reference: Reference | None
    """None for a target that is too large to be tempered, which is spared its cost."""
    beta: np.float64

    def __call__(self, x: Array) -> Array:
        density = self.density
        if self.reference is None:
            return density(x)
        if isinstance(density, guarded.Guarded) and isinstance(density.unguarded, Formula):
            # A model's own priors are part of the base, so they are not raised to the power.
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
    config: Config
    meter: Meter

    @staticmethod
    def of(
        target: Target,
        config: Config,
        meter: Meter,
        reference: Reference | None = None,
        cost: float | None = None,
    ) -> "Evaluator":
        """An evaluator at β = 1. The reference and the cost are worked out if not given."""
        reference = reference or Reference.of(target)
        can_be_tempered = target.dim <= config.search.most_dimensions
        tempered = Tempered(target.density, reference if can_be_tempered else None, np.float64(1))
        cost = cost or operations.cost(target.density, target.dim)
        return Evaluator(target, jax.device_put(tempered), cost, config, meter)

    @property
    def max_iterations(self) -> int:
        """Of any loop in the density."""
        return guarded.max_iterations(self.target.density)

    def on(self, target: Target, reference: Reference | None = None) -> "Evaluator":
        """The evaluator of the same posterior in other coordinates, or with another reference."""
        target = target.with_max_iterations(self.max_iterations)
        return Evaluator.of(target, self.config, self.meter, reference, self.cost)

    def limited(self, max_iterations: int) -> "Evaluator":
        """The evaluator with another limit on the density's loops."""
        if max_iterations == self.max_iterations:
            return self
        target = self.target.with_max_iterations(max_iterations)
        return Evaluator.of(target, self.config, self.meter, self.tempered.reference, self.cost)

    def at(self, beta: float) -> "Evaluator":
        """The evaluator of the tempered density."""
        tempered = dataclasses.replace(self.tempered, beta=np.float64(beta))
        return dataclasses.replace(self, tempered=tempered)

    def uncounted(self) -> "Evaluator":
        """The evaluator with a meter that nothing reads, for work that leads to no draw."""
        return dataclasses.replace(self, meter=Meter())

    def start_compiling(self) -> None:
        """Compile the gradient on another core, while this thread does other work."""
        in_background(lambda: self.uncounted().gradients(np.zeros((0, self.target.dim))))

    def values(self, x: np.ndarray, *, keep_nan: bool = False) -> np.ndarray:
        """The log density of each row."""
        self.meter.spend(math.ceil(len(x) / DENSITIES_PER_GRADIENT))
        found = row_loop.map_rows(_value, self.tempered, x, cost=self.cost)
        is_usable = np.isfinite(found) | (keep_nan & np.isnan(found))
        return np.where(is_usable & np.isfinite(x).all(1), found, -np.inf)

    def gradients(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density and its gradient, in which an entry that is not finite counts as zero."""
        self.meter.spend(len(x))
        cost = DENSITIES_PER_GRADIENT * self.cost
        found, slopes = row_loop.map_rows(_gradient, self.tempered, x, width=x.shape[1], cost=cost)
        is_usable = np.isfinite(found) & np.isfinite(x).all(1)
        slopes[~(is_usable[:, None] & np.isfinite(slopes))] = 0
        return np.where(is_usable, found, -np.inf), slopes

    def log_joint(self, x: np.ndarray) -> np.ndarray:
        """The log density of the sites' values, without the Jacobian of the coordinates."""
        model = posterior_of(self.target)
        return self.values(x) - (0 if model is None else model.latents_at(x)["log_det"])

    def log_ratio(self, x: np.ndarray) -> np.ndarray:
        """log target − log base, which for a model with proper priors is its log-likelihood."""
        ratio = self.values(x) - self.at(0).values(x)
        return np.where(np.isfinite(ratio), ratio, -np.inf)

    def allows_values(self, count: float) -> bool:
        """Whether the budget has room for the density at this many points."""
        return self.meter.allows(count / DENSITIES_PER_GRADIENT)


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
