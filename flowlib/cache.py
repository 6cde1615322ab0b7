"""A disk cache of fits, results and compiled programs, for notebooks.

An entry is one safetensors file with a checksum. Nothing is pickled, and the cache never makes
a call fail: an entry that cannot be read is computed again, and one that cannot be written is
only returned.
"""

import contextlib
import dataclasses
import functools
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from flowlib import storage
from flowlib.fingerprint import Fingerprint
from flowlib.flows.parts import Part
from flowlib.sampling.result import Result
from flowlib.targets.base import Target
from flowlib.targets.posterior import Posterior

P = ParamSpec("P")
R = TypeVar("R")

MAX_BYTES = 2**29

_computing: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_registry = threading.Lock()


def folder() -> Path:
    """Where the cache is: `FLOWLIB_CACHE_DIR`, or else the user's cache folder."""
    chosen = os.environ.get("FLOWLIB_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("flowlib")


def keep_compilations() -> None:
    """Keep this process's compiled programs in the cache, unless JAX has a folder already."""
    with _registry, contextlib.suppress(OSError):
        if jax.config.values["jax_compilation_cache_dir"] is None:
            jax.config.update("jax_compilation_cache_dir", str(_subfolder("compiled")))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            compilation_cache.reset_cache()  # JAX looks for a folder only at its first compilation
    # JAX compiles afresh after either failure, which leaves the reader nothing to do.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    _trim()


def cached(function: Callable[P, R]) -> Callable[P, R]:
    """The same function, with its results kept on disk.

    The key covers the function, its arguments and flowlib's code. A result may be a flow, a
    `Fit`, a `Result` or arrays, or tuples, lists and dicts of them. Arrays come back as NumPy's.

        fit = cached(flowlib.fit_variational)(key, target, num_steps=2000)
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return timed(function)(*args, **kwargs)[0]

    return call


def timed(function: Callable[P, R]) -> Callable[P, tuple[R, float]]:
    """As `cached`, with the seconds that the call took when it was really computed."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> tuple[R, float]:
        settings = {name: kwargs[name] for name in sorted(kwargs) if name != "progress_bar"}
        key = Fingerprint((function, args, settings))
        codec = _Codec(key.targets, functools.partial(function, *args, **kwargs))
        path = folder() / "results" / key.digest
        with _registry:
            lock = _computing.setdefault(key.digest, threading.RLock())
        with lock:  # visitors who ask for the same thing wait for one computation
            with contextlib.suppress(Exception):  # absent or damaged
                found = codec.decode(storage.load_tree(path))
                with contextlib.suppress(OSError):
                    os.utime(path)
                return found
            start = time.perf_counter()
            tree = codec.encode(codec.call()), time.perf_counter() - start
            if sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(tree)) <= MAX_BYTES // 4:
                with contextlib.suppress(OSError, storage.FileFormatError):
                    storage.save_tree(_subfolder("results") / key.digest, tree)
                _trim()
        return codec.decode(tree)  # so that a first run and a later one see the same types

    return call


def _subfolder(name: str) -> Path:
    path = folder() / name
    path.mkdir(mode=0o700, parents=True, exist_ok=True)  # compiled programs are code
    return path


def _trim() -> None:
    """Delete the entries that were used longest ago, until the rest fit the limit."""
    entries = []
    # By pattern, because FLOWLIB_CACHE_DIR may name a folder that holds other files too.
    for pattern in ("results/" + "[0-9a-f]" * 64, "results/.*.part", "compiled/*-cache"):
        with contextlib.suppress(OSError):
            for path in folder().glob(pattern):
                status = path.stat()
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    excess = sum(size for _, size, _ in entries) - MAX_BYTES
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            path.unlink()
        excess -= size


@dataclasses.dataclass(frozen=True)
class _Replay:
    """The sampler of a stored result. To go on, it repeats the call, which is deterministic."""

    call: Callable[[], Any]
    x64: bool

    def extend(self, result: Result, key: jax.Array, num_samples: int, progress_bar: bool) -> Any:
        with jax.enable_x64(self.x64):
            results = [leaf for leaf in jax.tree.leaves(self.call()) if isinstance(leaf, Result)]
        for live in results:
            if np.array_equal(live.unconstrained, result.unconstrained):
                return live.extend(key, num_samples, progress_bar=progress_bar)
        raise RuntimeError("The cached call gave other draws when repeated. Run it uncached.")


@dataclasses.dataclass(frozen=True)
class _Codec:
    """Between a call's value and a tree that `storage` takes, in which each dict is a tag.

    What holds code is not stored, but taken from the call: targets, samplers and embeddings.
    """

    targets: list[Target]
    call: functools.partial[Any]

    def encode(self, node: Any) -> Any:
        if isinstance(node, np.generic):
            return {"scalar": np.asarray(node)}
        if isinstance(node, jax.Array | np.ndarray):
            return np.array(node)
        if node is None or isinstance(node, int | float | str):
            return node
        if isinstance(node, Part):
            return jax.tree.map(np.asarray, node)
        if isinstance(node, Target):
            for index, target in enumerate(self.targets):
                if target is node:
                    return {"target": index}
                if _is_noncentred(node, target):
                    return {"noncentred": index}
            raise TypeError(
                "The cache can hold a target only if it is an argument of the call. "
                "Pass flowlib.Target.from_numpyro(model, model_args) in place of the model."
            )
        if type(node) in (tuple, list):
            return type(node)(map(self.encode, node))
        if isinstance(node, dict):
            return {"dict": self.encode(list(node.items()))}
        if (names := _record_fields(type(node))) is None:
            raise TypeError(
                f"The cache cannot hold a {type(node).__name__}. Return flows, fits, results "
                "and arrays, or tuples, lists and dicts of them."
            )
        stored = [name for name in names if name != "sampler" or not isinstance(node, Result)]
        fields = {name: self.encode(getattr(node, name)) for name in stored}
        return {"record": [type(node).__module__, type(node).__name__, fields]}

    def decode(self, node: Any) -> Any:
        match node:
            case tuple() | list():
                return type(node)(map(self.decode, node))
            case {"scalar": array}:
                return array[()]
            case {"target": index}:
                return self.targets[index]
            case {"noncentred": index}:
                return self.targets[index].noncentred()  # type: ignore[attr-defined]
            case {"dict": items}:
                return dict(self.decode(items))
            case {"record": [module, name, stored]}:
                kind = vars(sys.modules[module])[name]
                if _record_fields(kind) is None:
                    raise ValueError("the entry names a class that is not one of flowlib's records")
                fields = {field: self.decode(value) for field, value in stored.items()}
                if kind is Result:
                    fields["sampler"] = _Replay(self.call, jax.enable_x64.value)
                return kind(**fields)
        if getattr(node, "needs_embedding", False):
            return node.with_embedding(self.call.keywords["embedding"])
        return node


def _is_noncentred(node: Target, target: Target) -> bool:
    """Whether `node` is what `infer` made of `target` by changing its coordinates."""
    if not isinstance(node, Posterior) or not isinstance(target, Posterior):
        return False
    return node.layout.noncentred and node.source.arguments is target.source.arguments


def _record_fields(kind: Any) -> list[str] | None:
    """The fields of one of flowlib's own dataclasses or named tuples."""
    if not isinstance(kind, type) or not kind.__module__.startswith("flowlib."):
        return None
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return getattr(kind, "_fields", None)
