"""JAX computes in float32 unless its 64-bit mode is on. Samplers turn it on while they run."""

import jax
import numpy as np


def is_float64() -> bool:
    """Whether 64-bit mode is on, in this thread."""
    return jax.dtypes.canonicalize_dtype(float) == np.float64
