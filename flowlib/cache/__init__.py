"""A disk cache of fits, results and compiled programs, for notebooks.

An entry is one safetensors file with a checksum. Nothing is pickled, and the cache never makes
a call fail: an entry that cannot be read is computed again, and one that cannot be written is
only returned.
"""

import contextlib
import functools
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from flowlib.cache import keys, values
from flowlib.storage import format as files
from flowlib.targets.base import Target

P = ParamSpec("P")
R = TypeVar("R")

MAX_BYTES = 2**29

# A lock for each entry that is in use, by its digest. One more guards that table itself.
_entry_locks: "weakref.WeakValueDictionary[str, threading.RLock]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


def folder() -> Path:
    """Where the cache is: `FLOWLIB_CACHE_DIR`, or else the user's cache folder."""
    chosen = os.environ.get("FLOWLIB_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("flowlib")


def keep_compilations() -> None:
    """Keep this process's compiled programs in the cache, unless JAX has a folder already."""
    with _lock, contextlib.suppress(OSError):
        if jax.config.values["jax_compilation_cache_dir"] is None:
            jax.config.update("jax_compilation_cache_dir", str(_subfolder("compiled")))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            compilation_cache.reset_cache()  # JAX looks for a folder only at its first compilation

    # JAX compiles afresh after either failure, so the warning asks nothing of the user.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    _trim()


def cached(function: Callable[P, R]) -> Callable[P, R]:
    """The same function, with its results kept on disk.

    Only flowlib's own functions are kept, and only for arguments that can be identified for
    certain: arrays, numbers, strings, flows, targets and models. Any other call is simply made.

        fit = cached(flowlib.fit_variational)(key, target, num_steps=2000)

    Args:
        function: One of flowlib's functions, such as `fit_variational`, `nuts` or `infer`.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        value, _ = timed(function)(*args, **kwargs)
        return value

    return call


def timed(function: Callable[P, R]) -> Callable[P, tuple[R, float]]:
    """As `cached`, with the seconds that the call took when it was really computed.

    Args:
        function: One of flowlib's functions. The new one returns its value, and those seconds.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> tuple[R, float]:
        try:
            key = keys.Key(function, args, kwargs)
        except keys.Unidentified:
            return _clocked(functools.partial(function, *args, **kwargs))

        with _lock:
            entry_lock = _entry_locks.setdefault(key.digest, threading.RLock())
        with entry_lock:  # so that threads that ask for the same entry wait for one computation
            with contextlib.suppress(KeyError):
                return read(key.digest, key.target)

            computed = _clocked(key.call)
            try:
                tree = values.encode(computed)
            except TypeError:
                return computed
            write(key.digest, tree)

        # Not `computed` itself, so that the first call returns just what later ones will.
        return values.decode(tree, key.target)

    return call


def read(digest: str, target: Target | None) -> Any:
    """An entry's value, in which any result gets this target. With no entry, a KeyError."""
    path = folder() / "results" / digest
    try:
        value = values.decode(files.load_tree(path).tree, target)
    except Exception as error:  # absent or damaged
        raise KeyError(digest) from error

    with contextlib.suppress(OSError):
        os.utime(path)  # which tells `_trim` that it has just been used
    return value


def write(digest: str, tree: object) -> None:
    """Keep a tree from `values.encode`, if there is room for it and the disk allows."""
    size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(tree))
    if size > MAX_BYTES // 4:  # it would push out too much else
        return
    with contextlib.suppress(OSError, files.FileFormatError):
        files.save_tree(_subfolder("results") / digest, tree)
    _trim()


def _clocked(call: Callable[[], R]) -> tuple[R, float]:
    start = time.perf_counter()
    value = call()
    return value, time.perf_counter() - start


def _subfolder(name: str) -> Path:
    path = folder() / name
    # Only its owner may write there, since a compiled program is code that will be run.
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def _trim() -> None:
    """Delete the entries that were used longest ago, until the rest fit the limit."""
    entries = []
    # By pattern, because FLOWLIB_CACHE_DIR may name a folder that holds other files too.
    for pattern in ("results/" + "[0-9a-f]" * 64, "compiled/*-cache"):
        with contextlib.suppress(OSError):
            for path in folder().glob(pattern):
                status = path.stat()
                last_used = max(status.st_atime, status.st_mtime)
                entries.append((last_used, status.st_size, path))

    excess = sum(size for _, size, _ in entries) - MAX_BYTES
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            path.unlink()
        excess -= size
