"""Argument checks: every public call turns what it was given into arrays and numbers here."""

import contextlib
import decimal
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

MAX_DIM = 10_000
MAX_VALUES = 500_000_000  # numbers in one array of draws: 4 GB in float64
MAX_STEPS = 100_000_000
LEGACY_KEYS = {(2,): "threefry2x32", (4,): "rbg"}  # a bare array's shape tells its generator


def is_traced(tree: Any) -> bool:
    """Whether any leaf is being traced by `jit`, `vmap` or `grad`, and so has no value."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def key(value: Any) -> Array:
    """One typed JAX key, from a typed or a legacy one."""
    if isinstance(value, jax.Array | np.ndarray):
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key) and value.shape == ():
            return jnp.asarray(value)
        if value.dtype == np.uint32 and value.shape in LEGACY_KEYS:
            return jax.random.wrap_key_data(jnp.asarray(value), impl=LEGACY_KEYS[value.shape])
    raise TypeError(f"key must be one JAX key, such as jax.random.key(0); got {_brief(value)}.")


def usual_key(value: Any) -> Array:
    """A key of JAX's default generator, for code that was traced with one."""
    value = key(value)
    if value.dtype == jax.eval_shape(jax.random.key, 0).dtype:
        return value
    return jax.random.key(jax.random.bits(value, dtype=np.uint32))


def generator(value: Any, *more: int) -> np.random.Generator:
    """A NumPy generator seeded by a JAX key, and by any more numbers.

    Drawing on the host needs no compilation.
    """
    value = key(value)
    if is_traced(value):
        raise TypeError("key is being traced. Call this function outside jit and vmap.")
    return np.random.default_rng([*np.asarray(jax.random.key_data(value)).tolist(), *more])


def new_key(rng: np.random.Generator) -> Array:
    """A fresh JAX key from a NumPy generator."""
    return key(rng.integers(2**32, size=2, dtype=np.uint32))


def seeds(rng: np.random.Generator, n: int) -> np.ndarray:
    """The words of n keys, as an array that compiled code turns back into keys with `key`."""
    return rng.integers(2**32, size=(n, 2), dtype=np.uint32)


def count(name: str, value: Any, *, least: int = 1, most: int = MAX_STEPS) -> int:
    """A whole number from `least` to `most`."""
    if isinstance(value, jax.Array | np.ndarray) and value.shape == () and not is_traced(value):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number; got {_brief(value)}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}; got {value}.")
    if int(value) > most:
        raise ValueError(f"{name} is {int(value):,}, past the limit of {most:,}. Ask for less.")
    return int(value)


def counts(name: str, values: Any, *, most: int) -> tuple[int, ...]:
    """One or more positive whole numbers, such as the widths of hidden layers."""
    if not isinstance(values, Sequence | np.ndarray) or not 1 <= len(values) <= 32:
        raise ValueError(f"{name} must list 1 to 32 sizes, such as (64, 64); got {values!r}.")
    return tuple(count(name, value, most=most) for value in values)


def dimension(value: Any, *, least: int = 1, most: int = MAX_DIM) -> int:
    """A number of coordinates."""
    return count("dim", value, least=least, most=most)


def draws(name: str, value: Any, width: int, *, least: int = 1) -> int:
    """A number of draws, each of `width` numbers, that fits in memory."""
    return count(name, value, least=least, most=MAX_VALUES // max(width, 1))


def output(rows: int, width: int, remedy: str) -> None:
    """Refuse to compute this many rows of `width` numbers if they would not fit in memory."""
    if rows * width > MAX_VALUES:
        raise ValueError(
            f"{rows:,} rows of {width:,} numbers are past the limit of {MAX_VALUES:,}. {remedy}"
        )


def number(
    name: str, value: Any, *, above: float = 0, least: float | None = None, below: float = math.inf
) -> float:
    """A real number under `below`, and either at least `least` or else over `above`."""
    array = floats(name, value)
    found = float(array) if array.shape == () else math.nan
    if not (found > above if least is None else found >= least) or not found < below:
        span = f"above {above:g}" if least is None else f"of at least {least:g}"
        span += f" and below {below:g}" * (below < math.inf)
        raise ValueError(f"{name} must be a finite number {span}; got {_brief(value)}.")
    return found


def to_numpy(value: Any) -> np.ndarray:
    """A list, a column or a table as an array that JAX can take, if it holds numbers.

    Masked and missing entries become NaN, and integers that 32 bits cannot hold become floats.
    """
    if np.ma.isMaskedArray(value) and value.mask.any():
        return np.ma.filled(value.astype(float), np.nan)
    array = np.asarray(value)
    if array.dtype == object and all(map(_is_real_or_missing, array.flat)):
        filled = [entry if _is_real(entry) else np.nan for entry in array.flat]
        return np.array(filled, float).reshape(array.shape)
    if array.dtype in (np.int64, np.uint64) and np.abs(array).max(initial=0) >= 2**31:
        return array.astype(float)
    return array


def floats(name: str, value: Any) -> Any:
    """A floating-point array. Its precision is kept, and a traced value stays traced."""
    if isinstance(value, np.ndarray) and value.size > MAX_VALUES:
        raise ValueError(f"{name} is past the limit of {MAX_VALUES:,} numbers. Pass fewer.")
    with contextlib.suppress(TypeError, ValueError, AttributeError, OverflowError):
        on_device = isinstance(value, jax.Array) or is_traced(value)
        array: Any = jnp.asarray(value) if on_device else to_numpy(value)
        if value is not None and array.dtype.kind not in "cUSMmO":
            return array if array.dtype in (np.float32, np.float64) else array.astype(float)
    raise TypeError(
        f"{name} must be real numbers in a rectangular array, with no text or dates; "
        f"got {_brief(value)}."
    )


def finite(name: str, value: Any) -> Any:
    """A floating-point array with no NaN or inf, as far as can be told outside tracing."""
    array = floats(name, value)
    if not is_traced(array) and not np.isfinite(np.asarray(array)).all():
        raise ValueError(f"{name} holds NaN or inf. Give finite values.")
    return array


def points(name: str, value: Any, dim: int) -> Any:
    """Points of shape (..., dim). In one dimension a bare number is a point."""
    array = floats(name, value)
    if array.shape == () and dim == 1:
        array = array.reshape(1)
    if array.shape[-1:] != (dim,):
        raise ValueError(
            f"{name} must have shape (..., {dim}), one coordinate a column; got {array.shape}."
        )
    if not is_traced(array) and np.isnan(np.asarray(array)).any():
        raise ValueError(f"{name} holds NaN. Drop or repair those points.")
    return array


def samples(name: str, value: Any, *, least: int = 2) -> np.ndarray:
    """Finite training draws as a float64 matrix. A vector is draws of one coordinate."""
    array = np.asarray(floats(name, value), np.float64)
    if array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2 or array.shape[1] == 0:
        raise ValueError(
            f"{name} must have shape (draws, dim); got {array.shape}. "
            "Merge any chain axis with .reshape(-1, dim)."
        )
    if len(array) < least:
        raise ValueError(f"{name} has {len(array)} rows, and fitting needs at least {least}.")
    bad = np.flatnonzero(~np.isfinite(array).all(axis=1))
    if len(bad):
        raise ValueError(
            f"{name} has {len(bad)} rows with NaN or inf (first: row {bad[0]}). "
            "Drop or repair them before fitting."
        )
    return array


def instance(name: str, value: Any, kind: type, remedy: str) -> None:
    """Refuse a value of another type."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}; got {_brief(value)}. {remedy}")


def is_number_list(value: object) -> bool:
    """Whether a value is a list, possibly nested, that stands for an array."""
    if not isinstance(value, list) or not value:
        return False
    if isinstance(value[0], list):
        return all(is_number_list(row) and len(row) == len(value[0]) for row in value)
    return all(isinstance(item, int | float | np.number | np.bool_) for item in value)


def sites(given: object, names: Sequence[str]) -> dict[str, Any]:
    """The values of these named sites, as floating-point arrays."""
    if not isinstance(given, Mapping):
        raise TypeError(f"sites must be a dict; got {_brief(given)}. Give one array for each name.")
    if missing := [name for name in names if name not in given]:
        raise ValueError(f"sites lacks {missing[0]!r}. Give a value for each of {list(names)}.")
    return {name: floats(f"sites[{name!r}]", given[name]) for name in names}


def explain(what: str, error: Exception, where: str) -> str:
    """One line on why a user's function failed."""
    cause = str(error).strip().partition("\n")[0]
    advice = ""
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        advice = (
            " Use jax.numpy on latent values and on arrays that they index, and jnp.where in "
            "place of `if`."
        )
    return f"{what} raised {type(error).__name__} {where}: {cause}{advice}"


def _is_real(entry: Any) -> bool:
    return isinstance(entry, numbers.Real | decimal.Decimal | np.bool_)


def _is_real_or_missing(entry: Any) -> bool:
    return _is_real(entry) or entry is None or type(entry).__name__ == "NAType"  # pandas's NA


def _brief(value: Any) -> str:
    if np.size(getattr(value, "shape", ())) > 0:
        return f"{type(value).__name__} of shape {value.shape}"
    text = repr(value)
    return text if len(text) <= 40 else f"a {type(value).__name__}"
