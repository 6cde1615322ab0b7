"""Argument checks: every public call turns what it was given into arrays and numbers here.

A check takes the argument's `name`, as the user knows it, and the `value` that was given. It
returns the value in the form that the library works with, or raises an error that names it.
"""

import contextlib
import decimal
import math
import numbers
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.runtime.arrays import AnyArray

# Limits that turn a mistyped size into an error, before it exhausts the memory or runs for days.
MAX_DIM = 10_000
MAX_VALUES = 500_000_000  # numbers in one array of draws: 4 GB in float64
MAX_STEPS = 100_000_000

# A legacy key, as from `jax.random.PRNGKey`, is a bare array. Only its shape tells its generator.
LEGACY_KEYS = {(2,): "threefry2x32", (4,): "rbg"}


def is_traced(tree: object) -> bool:
    """Whether any leaf is being traced by `jit`, `vmap` or `grad`, and so has no value."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def key(value: object) -> Array:
    """One typed JAX key, from a typed or a legacy one."""
    if isinstance(value, jax.Array | np.ndarray):
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key) and value.shape == ():
            return jnp.asarray(value)
        if value.dtype == np.uint32 and value.shape in LEGACY_KEYS:
            return jax.random.wrap_key_data(jnp.asarray(value), impl=LEGACY_KEYS[value.shape])
    raise TypeError(f"key must be one JAX key, such as jax.random.key(0); got {_brief(value)}.")


def default_key(value: object) -> Array:
    """A key of JAX's default generator, for code that was traced with one."""
    given = key(value)
    default_dtype = jax.eval_shape(jax.random.key, 0).dtype
    if given.dtype == default_dtype:
        return given
    return jax.random.key(jax.random.bits(given, dtype=np.uint32))


def generator(value: object, *more: int) -> np.random.Generator:
    """A NumPy generator seeded by a JAX key, and by any more numbers.

    Drawing with NumPy needs no compilation, where JAX would compile once for each shape.
    """
    given = key(value)
    if is_traced(given):
        raise TypeError("key is being traced. Call this function outside jit and vmap.")
    seed = np.asarray(jax.random.key_data(given)).tolist()
    return np.random.default_rng([*seed, *more])


def new_key(rng: np.random.Generator) -> Array:
    """A fresh JAX key from a NumPy generator."""
    return key(rng.integers(2**32, size=2, dtype=np.uint32))


def seeds(rng: np.random.Generator, n: int) -> np.ndarray:
    """n legacy keys, one a row, which compiled code turns into typed keys with `key`."""
    return rng.integers(2**32, size=(n, 2), dtype=np.uint32)


def count(name: str, value: object, *, least: int = 1, most: int = MAX_STEPS) -> int:
    """A whole number from `least` to `most`."""
    if isinstance(value, jax.Array | np.ndarray) and value.shape == () and not is_traced(value):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number; got {_brief(value)}.")

    whole = int(value)
    if whole < least:
        raise ValueError(f"{name} must be at least {least}; got {whole}.")
    if whole > most:
        raise ValueError(f"{name} is {whole:,}, past the limit of {most:,}. Ask for less.")
    return whole


def counts(name: str, values: object, *, most: int) -> tuple[int, ...]:
    """One or more positive whole numbers, such as the widths of hidden layers."""
    if not isinstance(values, Sequence | np.ndarray) or not 1 <= len(values) <= 32:
        raise ValueError(f"{name} must list 1 to 32 sizes, such as (64, 64); got {values!r}.")
    return tuple(count(name, value, most=most) for value in values)


def dimension(value: object, *, least: int = 1, most: int = MAX_DIM) -> int:
    """A number of coordinates."""
    return count("dim", value, least=least, most=most)


def draws(name: str, value: object, width: int, *, least: int = 1) -> int:
    """A number of draws, each of `width` numbers, that fits in memory."""
    return count(name, value, least=least, most=MAX_VALUES // max(width, 1))


def output(rows: int, width: int, remedy: str) -> None:
    """Refuse to compute this many rows of `width` numbers if they would not fit in memory."""
    if rows * width > MAX_VALUES:
        raise ValueError(
            f"{rows:,} rows of {width:,} numbers are past the limit of {MAX_VALUES:,}. {remedy}"
        )


def number(
    name: str,
    value: object,
    *,
    above: float = 0,
    least: float | None = None,
    below: float = math.inf,
) -> float:
    """A real number under `below`, and either at least `least` or else over `above`."""
    array = floats(name, value)
    scalar = float(array) if array.shape == () else math.nan  # NaN fails every comparison
    is_large_enough = scalar > above if least is None else scalar >= least
    if is_large_enough and scalar < below:
        return scalar

    allowed = f"above {above:g}" if least is None else f"of at least {least:g}"
    if below < math.inf:
        allowed += f" and below {below:g}"
    raise ValueError(f"{name} must be a finite number {allowed}; got {_brief(value)}.")


def to_numpy(value: object) -> np.ndarray:
    """A list, a column or a table as an array that JAX can take, if it holds numbers.

    Masked and missing entries become NaN. Integers that 32 bits cannot hold become floats, since
    JAX in its default precision would wrap them around.
    """
    if isinstance(value, np.ma.MaskedArray) and np.any(value.mask):
        return np.ma.filled(value.astype(float), np.nan)

    array = np.asarray(value)
    if array.dtype == object and all(map(_is_real_or_missing, array.flat)):
        filled = [entry if _is_real(entry) else np.nan for entry in array.flat]
        return np.array(filled, float).reshape(array.shape)
    if array.dtype in (np.int64, np.uint64) and np.abs(array).max(initial=0) >= 2**31:
        return array.astype(float)
    return array


def floats(name: str, value: object) -> AnyArray:
    """A floating-point array. Its precision is kept, and a traced value stays traced."""
    if isinstance(value, np.ndarray) and value.size > MAX_VALUES:
        raise ValueError(f"{name} is past the limit of {MAX_VALUES:,} numbers. Pass fewer.")

    # Whichever way the conversion fails, the user gets the one message below.
    with contextlib.suppress(TypeError, ValueError, AttributeError, OverflowError):
        belongs_to_jax = isinstance(value, jax.Array) or is_traced(value)
        array = jnp.asarray(value) if belongs_to_jax else to_numpy(value)
        # NumPy's codes for complex numbers, two kinds of text, dates, durations and objects.
        is_real = array.dtype.kind not in "cUSMmO"
        if value is not None and is_real:
            return array if array.dtype in (np.float32, np.float64) else array.astype(float)
    raise TypeError(
        f"{name} must be real numbers in a rectangular array, with no text or dates; "
        f"got {_brief(value)}."
    )


def finite(name: str, value: object) -> AnyArray:
    """A floating-point array with no NaN or inf, as far as can be told outside tracing."""
    array = floats(name, value)
    if not is_traced(array) and not np.isfinite(np.asarray(array)).all():
        raise ValueError(f"{name} holds NaN or inf. Give finite values.")
    return array


def points(name: str, value: object, dim: int) -> AnyArray:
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


def samples(name: str, value: object, *, least: int = 2) -> np.ndarray:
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

    bad_rows = np.flatnonzero(~np.isfinite(array).all(axis=1))
    if len(bad_rows):
        raise ValueError(
            f"{name} has {len(bad_rows)} rows with NaN or inf (first: row {bad_rows[0]}). "
            "Drop or repair them before fitting."
        )
    return array


def instance(name: str, value: object, kind: type, remedy: str) -> None:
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


def sites(given: object, names: Sequence[str]) -> dict[str, AnyArray]:
    """The values of these named sites, as floating-point arrays."""
    if not isinstance(given, Mapping):
        raise TypeError(f"sites must be a dict; got {_brief(given)}. Give one array for each name.")
    for name in names:
        if name not in given:
            raise ValueError(f"sites lacks {name!r}. Give a value for each of {list(names)}.")
    return {name: floats(f"sites[{name!r}]", given[name]) for name in names}


def nan_is_allowed() -> None:
    """Refuse to sample while JAX is set to stop at a NaN or an infinity, or not to compile."""
    for option in ("jax_debug_nans", "jax_debug_infs", "jax_disable_jit"):
        if getattr(jax.config, option):
            raise ValueError(
                f"The samplers cannot run with {option} on: they are compiled loops, and meet NaN "
                "and infinities as a matter of course, far from the posterior. Turn it off for "
                f'this call with jax.config.update("{option}", False).'
            )


def explain(what: str, error: Exception, where: str) -> str:
    """One line on why a user's function failed."""
    message = f"{what} raised {type(error).__name__} {where}: {first_line(error)}"
    # JAX raises these when plain Python or NumPy is given a traced value.
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        message += (
            " Use jax.numpy on latent values and on arrays that they index, and jnp.where in "
            "place of `if`."
        )
    return message


def first_line(error: Exception) -> str:
    """The start of an error's message. JAX's often go on for a page."""
    return str(error).strip().partition("\n")[0]


def _is_real(entry: object) -> bool:
    return isinstance(entry, numbers.Real | decimal.Decimal | np.bool_)


def _is_real_or_missing(entry: object) -> bool:
    return _is_real(entry) or entry is None or type(entry).__name__ == "NAType"  # pandas's NA


def _brief(value: object) -> str:
    """A few words on a value, for an error's message."""
    shape = getattr(value, "shape", ())
    if np.size(shape) > 0:
        return f"{type(value).__name__} of shape {shape}"
    text = repr(value)
    return text if len(text) <= 40 else f"a {type(value).__name__}"
