"""A repair to JAX, so that a NumPyro model can be traced in both precisions.

While tracing, JAX remembers its conversion of each NumPy array by the array's identity alone. A
function that reads a global array, and is traced in one precision and then in the other, therefore
gets the wrong one, and XLA refuses the program. Samplers enter float64 and leave it again, so they
would break on such functions, and break their caller's later code too.
`tests/runtime/test_precision.py` shows when JAX no longer needs the remedy here.
"""

import functools
import weakref
from typing import Any

import jax
import numpy as np
from jax.interpreters.xla import canonicalize_dtype_handlers

_conversions: dict[int, weakref.WeakValueDictionary[np.dtype, Any]] = {}


@functools.cache
def keep_conversions_apart() -> None:
    """From now on, have JAX keep a conversion of each NumPy array for each precision.

    This is called before a user's function is first traced in another precision than their own. It
    changes nothing for a program that keeps to one, and JAX has no way to undo it.
    """
    wrap = type(canonicalize_dtype_handlers[np.ndarray](np.zeros(1)))

    def convert(array: np.ndarray) -> Any:
        # An array that is used twice in a trace must stay one constant, so conversions are shared.
        if (known := _conversions.get(id(array))) is None:
            known = _conversions[id(array)] = weakref.WeakValueDictionary()
            weakref.finalize(array, _conversions.pop, id(array), None)
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if (converted := known.get(dtype)) is None:
            converted = known[dtype] = wrap(np.asarray(array, dtype))
        return converted

    canonicalize_dtype_handlers[np.ndarray] = convert
