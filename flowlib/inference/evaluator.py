"""The target's value and gradient for many points at once, from one compilation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib import compute
from flowlib.targets.base import Density, Target
from flowlib.targets.posterior import Posterior

BLOCK = 64


class Values(NamedTuple):
    """Where the density or its gradient is not finite, `total` is −inf and `gradient` zero."""

    total: np.ndarray
    prior: np.ndarray
    gradient: np.ndarray


class Evaluator:
    """Calls the target on NumPy rows, and counts the gradients that it has taken."""

    def __init__(self, target: Target) -> None:
        self.dim, self.count = target.dim, 0
        both = target.prior_and_total if isinstance(target, Posterior) else None
        self._density = jax.device_put(both or Density(_without_prior, (target.density,)))
        self._block = BLOCK if compute.one_cpu() else 8 * BLOCK

    def __call__(self, x: np.ndarray, beta: float = 1.0) -> Values:
        """The gradient is that of β total + (1 − β) prior."""
        size, self.count = len(x), self.count + len(x)
        rows = x[np.arange(-(-size // self._block) * self._block).clip(max=size - 1)]
        # Launched together, the blocks of a cheap model need no threads to overlap.
        blocks = [
            _evaluate(self._density, b, beta) for b in rows.reshape(-1, self._block, self.dim)
        ]
        out = np.concatenate(blocks)[:size]
        usable = np.isfinite(out).all(1) & np.isfinite(x).all(1)
        out[~usable] = 0
        return Values(np.where(usable, out[:, 0], -np.inf), out[:, 1], out[:, 2:])


def _without_prior(x: Array, density: Density) -> tuple[Array, Array]:
    return jnp.zeros(()), density(x)


def _tempered(density: Any, rows: Array, beta: Array) -> Array:
    def value(x: Array) -> tuple[Array, Array]:
        prior, total = density(x)
        return beta * total + (1 - beta) * prior, jnp.stack([total, prior])

    gradient, values = jax.vmap(jax.grad(value, has_aux=True))(compute.spread(rows))
    return compute.gather(jnp.concatenate([values, gradient], axis=1))


_evaluate = compute.compiled(_tempered)
