"""A quick try of a reader's own model or simulator, so that its error shows beside its code."""

import functools
import threading
from collections.abc import Callable, Sequence

import jax
import marimo as mo
import numpy as np
from numpyro.distributions import Distribution

from flowlib.plots.page import text
from flowlib.simulation.context import Data
from flowlib.simulation.runs import read_observation
from flowlib.simulation.study import Simulator, run_batch
from flowlib.simulation.truncation import Prior
from flowlib.targets.base import Target, check_start, nowhere_finite

POINTS = 8  # at which a model is evaluated
RUNS = 2  # of a simulator

_simulating = threading.Lock()


def model(function: Callable[..., object], args: Sequence[object]) -> mo.Html | None:
    """What is wrong with a NumPyro model, or None if the samplers could start on it."""
    try:
        target = Target.from_numpyro(function, args)
        with jax.enable_x64(True):
            x = np.random.default_rng(0).uniform(-2, 2, (POINTS, target.dim))
            log_densities = np.asarray(target.log_density(x))
            if np.isfinite(log_densities).any():
                check_start(target, x, log_densities)
            elif target.why_not_finite():
                raise nowhere_finite(target)
    except Exception as error:
        return _callout("Your model cannot be sampled.", error)
    return None


def simulator(function: Simulator, prior: Distribution, observed: Data) -> mo.Html | None:
    """What is wrong with a simulator, its prior or its observation, or None. It makes two runs."""
    try:
        vectors = Prior(prior)
        layout, row = read_observation(observed)
        vectors.check()
        theta = vectors.sample(np.random.default_rng(0), RUNS)
        run_batch(one_at_a_time(function), jax.random.key(0), theta, layout, row)
    except Exception as error:
        return _callout("Your simulator cannot be used.", error)
    return None


def one_at_a_time(function: Simulator) -> Simulator:
    """The same simulator, which waits for any other call of a reader's simulator to end.

    Cells run side by side, and a simulator may use a scratch file or NumPy's global seed.
    """

    @functools.wraps(function)
    def call(key: jax.Array, theta: np.ndarray) -> Data:
        with _simulating:
            return function(key, theta)

    return call


def _callout(heading: str, error: Exception) -> mo.Html:
    cause = text(f"{type(error).__name__}: {error}")
    return mo.callout(mo.vstack([mo.md(f"**{heading}**"), cause]), kind="danger")
