"""A digest of everything that a call's result can depend on, the same in every process.

A Python function can read globals, files and attributes, so neither its source nor its identity
tells what it computes. Nothing is guessed from those. A model or a target counts as the program
that it traces to, with its data, and a call with any argument of an unknown kind has no key.
"""

import functools
import hashlib
import importlib.metadata
import inspect
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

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

Output = TypeVar("Output")

# A new version of any of these may change a result.
DEPENDENCIES = (
    "blackjax", "diffrax", "equinox", "flax", "funsor", "jax", "jaxlib",
    "matplotlib", "numpy", "numpyro", "optax", "scipy",
)  # fmt: skip
# The functions that take a NumPyro model, and the name of that argument.
MODEL_ARGUMENTS: dict[object, str] = {infer: "model_or_target", trial: "target"}
# Options that only report on a call, and do not change its result.
REPORTING_OPTIONS = "progress_bar", "callback"
# Taken at import, since a file that is edited later is not the code that this process runs.
CODE = identity.of_code()


class Unidentified(Exception):
    """There is no telling for certain when this value has changed."""


class Key(Generic[Output]):
    """What identifies `function(*args, **kwargs)`. Raises `Unidentified` if nothing can."""

    digest: str
    """The call's name in the cache."""
    call: Callable[[], Output]
    """Makes the call."""
    target: Target | None
    """The target that it was given, or that was made from its model."""

    def __init__(
        self, function: Callable[..., Output], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        of_value(function)  # so that a function with no key is refused before any model is traced
        bound = inspect.signature(function).bind(*args, **kwargs)
        arguments = bound.arguments

        # A model is known only by its trace. It is traced here, once for both the key and the call.
        name = MODEL_ARGUMENTS.get(function)
        if name is not None and not isinstance(arguments[name], Target):
            model_args = arguments.pop("model_args", ())
            model_kwargs = arguments.pop("model_kwargs", None)
            arguments[name] = Target.from_numpyro(arguments[name], model_args, model_kwargs)

        self.call = functools.partial(function, *bound.args, **bound.kwargs)
        targets = (value for value in arguments.values() if isinstance(value, Target))
        self.target = next(targets, None)

        if arguments.get("checkpoint") is not None:  # the call is meant to leave a file
            raise Unidentified
        if function is sweep:
            arguments = _with_flows_built(bound)
        deciding = {
            name: value for name, value in arguments.items() if name not in REPORTING_OPTIONS
        }
        self.digest = of_value((function, deciding))


def of_value(value: object) -> str:
    """A digest of a value, and of the code and the settings that would compute with it."""
    digest = _Digest()
    digest.note(CODE, sys.version, *map(_version, DEPENDENCIES))
    digest.note(precision.is_float64(), jax.default_backend(), jax.device_count())
    digest.add(value)
    return digest.sha256.hexdigest()


class _Digest:
    """A running hash of values."""

    def __init__(self) -> None:
        self.sha256 = hashlib.sha256()

    def note(self, *facts: object) -> None:
        """Add values that their `repr` identifies."""
        self.sha256.update(repr(facts).encode())

    def add(self, value: Any) -> None:
        """Add any value that can be identified, with all that it holds.

        Most types are matched exactly. A subclass, such as a masked array, may hold more.
        """
        kind = type(value)
        self.note("array" if isinstance(value, jax.Array | np.ndarray) else kind.__name__)

        is_array = kind is np.ndarray or isinstance(value, jax.Array | np.generic)
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            self.add(str(value.dtype))
            self.add(jax.random.key_data(value))
        elif is_array and value.dtype != object:
            self.note(str(value.dtype), value.shape)
            self.sha256.update(np.asarray(value).tobytes())
        elif value is None or kind in (bool, int, float, str):
            self.note(value)
        elif kind is types.FunctionType and _is_flowlibs(value):
            self.note(value.__module__, value.__qualname__)
        else:
            for part in _parts(value):
                self.add(part)

        self.note("end")  # so that [[1], 2] and [[1, 2]] differ


def _parts(value: Any) -> list[object]:
    """The values that together identify this one."""
    kind = type(value)
    if kind in (tuple, list):
        return list(value)
    if kind is dict:
        return list(value.items())
    if kind is types.MethodType:
        return [value.__func__, value.__self__]

    if kind is Target:
        return _target_parts(value)
    if isinstance(value, Distribution):
        return _prior_parts(value)

    # A user's function counts as its traces, unless they call Python as they run.
    if kind is Traced:
        return [value.float32, value.float64, jax.tree.leaves(value.args)]
    if kind is Code and not value.unique:
        return [value.digest]
    if kind is Program and value.code.digest is not None:
        return [value.code.digest, value.constants]

    names = record_fields(kind)
    if names is None or kind is Result:
        raise Unidentified
    return [getattr(value, name) for name in names]


def _target_parts(target: Target) -> list[object]:
    common = [target.name, target.dim, target.log_normalizer]
    posterior = posterior_of(target)
    if posterior is None:
        return [*common, target.density, target.sampler]
    model = posterior.model
    return [*common, repr(model.layout), model.reference, posterior.programs, posterior.reparams]


def _prior_parts(prior: Distribution) -> list[object]:
    """A distribution counts as its bounds, and the program that draws from it and scores a draw."""

    def draw_and_density(key: jax.Array) -> dict[str, jax.Array]:
        x = prior.sample(key)
        return {"x": x, "total": prior.log_prob(x)}

    with jax.enable_x64(True):
        return [Prior(prior).bounds, Program(draw_and_density, jax.random.key(0))]


def _with_flows_built(bound: inspect.BoundArguments) -> dict[str, object]:
    """The arguments of `sweep`, where the user's function `build` counts as what it builds."""
    bound.apply_defaults()
    given = bound.arguments
    flows = starting_flows(
        given["key"], given["build"], given["settings"], given["num_seeds"], given["first_seed"]
    )
    return given | {"build": flows}


def _is_flowlibs(function: types.FunctionType) -> bool:
    """Whether a function's behaviour is pinned down by `CODE`. A closure's is not."""
    module = str(function.__globals__.get("__name__"))
    return module.startswith("flowlib.") and function.__closure__ is None


@functools.cache
def _version(package: str) -> str:
    return importlib.metadata.version(package)
