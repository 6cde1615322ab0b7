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

UNTIMED = 100  # draws a chain that are taken before the clock starts


class Trial(NamedTuple):
    """The draws of the site "x", their worst diagnostics, and their cost after warm-up."""

    x: np.ndarray
    """Shaped (chain, draw, dim)."""
    ess: float
    r_hat: float
    divergences: int
    problems: list[Problem]
    per_gradient: float
    """Effective draws for each gradient."""
    per_second: float
    """Effective draws a second, once compiled."""


def trial(
    key: Array,
    target: Target | Callable[..., Any],
    flow: Flow | None = None,
    *,
    model_args: Sequence[Any] = (),
    num_samples: int = 1000,
    jumps: bool = False,
    progress_bar: bool = True,
    **options: Any,
) -> Trial:
    """Run `nuts`, or with a flow `neutra`, on a target or on a NumPyro model with a site "x".

    NeuTra is run as published, unless `jumps` adds proposals from the base. With no flow they come
    from a standard normal, for a model that is written in the base. `options` go to the sampler.
    The first 100 draws compile everything, and the rest are timed.
    """
    rng = checks.generator(key)
    rest = checks.count("num_samples", num_samples, least=UNTIMED + 1) - UNTIMED
    seen = target if isinstance(target, Target) else Target.from_numpyro(target, model_args)
    options |= {"num_samples": UNTIMED, "progress_bar": progress_bar}
    first = checks.new_key(rng)
    if flow is None and jumps:
        flow = Affine(np.zeros(seen.dim), 1.0)
    result = (
        nuts(first, seen, **options)
        if flow is None
        else neutra(first, seen, flow, jumps=jumps, **options)
    )
    if "x" not in result.samples:
        raise ValueError(f'The model has no site "x" to score; it has {list(result.samples)}.')
    start = time.perf_counter()
    result = result.extend(checks.new_key(rng), rest, progress_bar=progress_bar)
    seconds = (time.perf_counter() - start) * num_samples / rest
    ess = float(np.nan_to_num(result.ess["x"]).min())
    return Trial(
        result.samples["x"],
        ess,
        float(result.r_hat["x"].max()),
        result.num_divergences,
        result.problems,
        ess / int(result.stats["n_steps"].sum()),
        ess / seconds,
    )
