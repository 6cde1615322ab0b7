"""A repair to JAX, so that a NumPyro model can be traced in both precisions.

While tracing, JAX remembers its conversion of each NumPy array by the array's identity alone. A
function that reads a global array, and is traced in one precision and then in the other, therefore
gets the wrong one, and XLA refuses the program. Samplers enter float64 and leave it again, so they
would break on such functions, and break their caller's later code too.
`tests/runtime/test_precision.py` shows when JAX no longer needs the remedy here.
"""

import functools
import weakref

import jax
import numpy as np
from jax.interpreters.xla import canonicalize_dtype_handlers

# For the `id` of each living NumPy array, its conversion to each dtype.
_conversions: dict[int, weakref.WeakValueDictionary[np.dtype, object]] = {}


@functools.cache
def keep_conversions_apart() -> None:
    """From now on, have JAX keep a conversion of each NumPy array for each precision.

    This is called before the first model is traced. It changes nothing for a program that keeps to
    one precision, and JAX has no way to undo it.
    """
    # The class in which JAX wraps a converted array is private, so it is read off an instance.
    wrapper = type(canonicalize_dtype_handlers[np.ndarray](np.zeros(1)))

    def convert(array: np.ndarray) -> object:
        by_dtype = _conversions.get(id(array))
        if by_dtype is None:
            by_dtype = _conversions[id(array)] = weakref.WeakValueDictionary()
            weakref.finalize(array, _conversions.pop, id(array), None)  # since an id can be reused

        # An array that is used twice in a trace must stay one constant, so conversions are shared.
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        converted = by_dtype.get(dtype)
        if converted is None:
            converted = by_dtype[dtype] = wrapper(np.asarray(array, dtype))
        return converted

    canonicalize_dtype_handlers[np.ndarray] = convert
