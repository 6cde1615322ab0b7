"""Standardising in ways that a few wild rows cannot upset."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from flowlib.runtime import checks

KNEE = 4.0  # standardised values are left alone up to here, and grow as a logarithm beyond


def namespace(*arrays: Any) -> Any:
    """NumPy for concrete arrays, which keeps float64 and compiles nothing; otherwise JAX's."""
    return jnp if checks.is_traced(arrays) else np


def centre_and_spread(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median, and the spread of its central 90%, which is σ for a normal.

    A column that is mostly one value gets the typical size of its other values, and a constant
    one gets zero.
    """
    low, centre, high = np.quantile(rows, [0.05, 0.5, 0.95], axis=0)
    spread, rounding = (high - low) / 3.29, 1e-13 * np.abs(centre)
    for column in np.flatnonzero(spread <= rounding):
        gaps = np.abs(rows[:, column] - centre[column])
        gaps = gaps[gaps > 10 * rounding[column]]
        spread[column] = np.median(gaps) if len(gaps) else 0.0
    return centre, spread


def squash(z: Any) -> Any:
    """The identity up to ±KNEE, and asinh beyond. Its first two derivatives are continuous."""
    xp = namespace(z)
    inner = xp.clip(z, -KNEE, KNEE)
    return inner + xp.arcsinh(z - inner)


def stretch(y: Any) -> tuple[Any, Any]:
    """The inverse of `squash`, and the log of its slope."""
    inner = jnp.clip(y, -KNEE, KNEE)
    return inner + jnp.sinh(y - inner), jnp.log(jnp.cosh(y - inner))
