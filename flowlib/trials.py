"""One run of NUTS or NeuTra, with what its draws cost, for comparing samplers."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from flowlib.flows import Affine, Flow
from flowlib.results.problems import Problem
from flowlib.runtime import checks
from flowlib.sampling.hamiltonian import neutra, nuts
from flowlib.targets.base import Target

UNTIMED = 100  # draws of each chain that are taken before the clock starts


class Trial(NamedTuple):
    """The draws of the site "x", their worst diagnostics, and their cost after warm-up."""

    x: np.ndarray
    """Shaped (chain, draw, dim)."""
    ess: float
    """The least effective sample size of any coordinate."""
    r_hat: float
    """The greatest R-hat of any coordinate."""
    divergences: int
    """How many trajectories diverged."""
    problems: list[Problem]
    """What the sampler's own diagnostics found."""
    per_gradient: float
    """Effective draws for each gradient."""
    per_second: float
    """Effective draws a second, once compiled."""


def trial(
    key: Array,
    target: Target | Callable[..., object],
    flow: Flow | None = None,
    *,
    model_args: Sequence[object] = (),
    num_samples: int = 1000,
    jumps: bool = False,
    progress_bar: bool = True,
    **options: Any,
) -> Trial:
    """Run `nuts`, or with a flow `neutra`, and measure how efficient it is.

    Args:
        key: A JAX key.
        target: A target, or a NumPyro model with a site "x".
        flow: The flow to sample through.
        model_args: The model's arguments.
        num_samples: The draws of each chain. The first 100 compile everything, and the rest are
            timed.
        jumps: Whether to add independence proposals from the flow's base to NeuTra as it was
            published. With no flow they come from a standard normal, which suits a model that is
            already written in the base.
        progress_bar: Whether to show one.
        **options: Passed on to the sampler.
    """
    rng = checks.generator(key)
    num_timed = checks.count("num_samples", num_samples, least=UNTIMED + 1) - UNTIMED
    if not isinstance(target, Target):
        target = Target.from_numpyro(target, model_args)
    if flow is None and jumps:
        flow = Affine(np.zeros(target.dim), 1.0)

    options |= {"num_samples": UNTIMED, "progress_bar": progress_bar}
    if flow is None:
        result = nuts(checks.new_key(rng), target, **options)
    else:
        result = neutra(checks.new_key(rng), target, flow, jumps=jumps, **options)
    if "x" not in result.samples:
        raise ValueError(f'The model has no site "x" to score; it has {list(result.samples)}.')

    start = time.perf_counter()
    result = result.extend(checks.new_key(rng), num_timed, progress_bar=progress_bar)
    # The effective sample size is of all the draws, so the time is scaled up to all of them.
    seconds = (time.perf_counter() - start) * num_samples / num_timed

    ess = float(np.nan_to_num(result.ess["x"]).min())
    return Trial(
        x=result.samples["x"],
        ess=ess,
        r_hat=float(result.r_hat["x"].max()),
        divergences=result.num_divergences,
        problems=result.problems,
        per_gradient=ess / int(result.stats["n_steps"].sum()),
        per_second=ess / seconds,
    )
