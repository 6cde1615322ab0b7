"""Random keys for the kernel, from the SplitMix64 generator (Steele, Lea and Flood 2014).

NUTS asks for a key at a dozen places. With JAX's default generator each is a loop for XLA to
compile, and this one is ten integer operations. That saves about a sixth of a default run:
docs/benchmarks.md has the measurement, under "What the core's machinery saves". It needs 64-bit
mode, in which the kernel always runs.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import define_prng_impl

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
# Splitting, folding in and drawing each read a stream of their own.
SPLIT, FOLD, DRAW = (np.uint64(index << 60) for index in (1, 2, 3))


def key(words: Array) -> Array:
    """A key from two unsigned 32-bit words."""
    return jax.random.wrap_key_data(words, impl=_SPLITMIX)


def stream(words: Array, counters: Array) -> Array:
    """The generator's outputs at these places after the state that two words hold."""
    state = jax.lax.bitcast_convert_type(words, np.uint64) + GOLDEN * counters
    state = (state ^ (state >> 30)) * MULTIPLIERS[0]
    state = (state ^ (state >> 27)) * MULTIPLIERS[1]
    return state ^ (state >> 31)


def _counters(shape: tuple[int, ...]) -> Array:
    return jnp.arange(math.prod(shape), dtype=np.uint64).reshape(shape)


def _as_words(bits: Array) -> Array:
    return jax.lax.bitcast_convert_type(bits, np.uint32)


_SPLITMIX = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _as_words(seed.astype(np.uint64)),
    split=lambda words, shape: _as_words(stream(words, SPLIT + _counters(shape))),
    fold_in=lambda words, data: _as_words(stream(words, FOLD + jnp.asarray(data, np.uint64))),
    random_bits=lambda words, width, shape: (
        stream(words, DRAW + _counters(shape)) >> (64 - width)
    ).astype(f"uint{width}"),
    name="flowlib_splitmix",
    tag="smx",
)
