"""A digest of everything that a call's result can depend on, the same in every process.

Nothing is guessed from Python's state. A model or a target counts as the program that it traces to,
with its data, and a call with any argument of an unknown kind has no key.
"""

import functools
import hashlib
import importlib.metadata
import inspect
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution

from flowlib.cache.values import record_fields
from flowlib.fitting.sweep import starting_flows, sweep
from flowlib.inference.driver import infer
from flowlib.models.program import Program
from flowlib.models.targets import posterior_of
from flowlib.results.result import Result
from flowlib.runtime import precision
from flowlib.simulation.truncation import Prior
from flowlib.storage import identity
from flowlib.targets.base import Target
from flowlib.targets.traced import Code, Traced
from flowlib.trials import trial

DEPENDENCIES = (
    "blackjax", "diffrax", "equinox", "flax", "funsor", "jax", "jaxlib",
    "matplotlib", "numpy", "numpyro", "optax", "scipy",
)  # fmt: skip
MODEL_ARGUMENTS: dict[Any, str] = {infer: "model_or_target", trial: "target"}
WATCHING = "progress_bar", "callback"  # options that watch a call, and do not change its result
CODE = identity.of_code()  # at import: a file edited later is not the code that this process runs


class Unidentified(Exception):
    """There is no telling for certain when this value has changed."""


class Key:
    """`digest` names a call, `call` makes it, and `target` is the target that it was given."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping) -> None:
        of_value(function)  # before its arguments are read, if it is not one that can be known
        bound = inspect.signature(function).bind(*args, **kwargs)
        given = bound.arguments
        if (name := MODEL_ARGUMENTS.get(function)) and not isinstance(given[name], Target):
            data = given.pop("model_args", ()), given.pop("model_kwargs", None)
            given[name] = Target.from_numpyro(given[name], *data)
        self.call = functools.partial(function, *bound.args, **bound.kwargs)
        self.target = next((value for value in given.values() if isinstance(value, Target)), None)
        if given.get("checkpoint") is not None:  # the call is meant to leave a file
            raise Unidentified
        if function is sweep:  # the function that builds its flows counts as what it builds
            bound.apply_defaults()
            given = bound.arguments
            own = (given[name] for name in ("key", "build", "settings", "num_seeds", "first_seed"))
            given = given | {"build": starting_flows(*own)}
        deciding = {name: value for name, value in given.items() if name not in WATCHING}
        self.digest = of_value((function, deciding))


def of_value(value: object) -> str:
    """A digest of a value, and of the code and the settings that would compute with it."""
    return _Digest(value).text


class _Digest:
    def __init__(self, value: object) -> None:
        self._hash = hashlib.sha256()
        self._note(CODE, sys.version, *map(_version, DEPENDENCIES))
        self._note(precision.is_float64(), jax.default_backend(), jax.device_count())
        self._add(value)
        self.text = self._hash.hexdigest()

    def _note(self, *facts: Any) -> None:
        self._hash.update(repr(facts).encode())

    def _add(self, value: Any) -> None:
        self._note("array" if isinstance(value, jax.Array | np.ndarray) else type(value).__name__)
        for part in self._parts(value):
            self._add(part)
        self._note("end")

    def _parts(self, value: Any) -> list[Any]:
        """Note what is plain about a value, and return what else it holds."""
        kind = type(value)
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return [str(value.dtype), jax.random.key_data(value)]
        if (
            kind is np.ndarray or isinstance(value, jax.Array | np.generic)
        ) and value.dtype != object:
            self._note(str(value.dtype), value.shape)
            self._hash.update(np.asarray(value).tobytes())
        elif value is None or kind in (bool, int, float, str):
            self._note(value)
        elif kind in (tuple, list):
            return list(value)
        elif kind is dict:
            return list(value.items())
        elif kind is Target:
            return _target_parts(value)
        elif kind is Traced:  # a user's function counts as its traces
            return [value.float32, value.float64, jax.tree.leaves(value.args)]
        elif kind is Code and not value.unique:
            return [value.digest]
        elif isinstance(value, Distribution):
            return _prior_parts(value)
        elif kind is Program and not value.code.opaque:
            return [value.code.digest, value.constants]
        elif kind is types.MethodType:
            return [value.__func__, value.__self__]
        elif kind is types.FunctionType and _is_flowlibs(value):
            self._note(value.__module__, value.__qualname__)
        elif kind is not Result and (names := record_fields(kind)) is not None:
            return [getattr(value, name) for name in names]
        else:
            raise Unidentified
        return []


def _target_parts(target: Target) -> list[Any]:
    described = [target.name, target.dim, target.log_normalizer]
    if (posterior := posterior_of(target)) is not None:
        model = posterior.model
        return [
            *described,
            repr(model.layout),
            model.reference,
            posterior.programs,
            posterior.charts,
        ]
    return [*described, target.density, target.sampler]


def _prior_parts(prior: Distribution) -> list[Any]:
    def draw_and_density(key: jax.Array) -> dict[str, Any]:
        return {"x": (x := prior.sample(key)), "total": prior.log_prob(x)}

    with jax.enable_x64(True):
        return [Prior(prior).bounds, Program(draw_and_density, jax.random.key(0))]


def _is_flowlibs(function: types.FunctionType) -> bool:
    """Whether a function's behaviour is pinned down by `CODE`."""
    home = str(function.__globals__.get("__name__"))
    return home.startswith("flowlib.") and function.__closure__ is None


@functools.cache
def _version(package: str) -> str:
    return importlib.metadata.version(package)
