"""Reading and checking the simulations and the bounds that a user passes."""

import warnings
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from flowlib.flows.ode import MAX_DIM
from flowlib.runtime import checks
from flowlib.simulation.context import Layout

MIN_SIMULATIONS = 20
FLOAT32_ROUNDING = 2e-7  # by which, relatively, a draw that was made in float32 may pass a bound


class Pairs(NamedTuple):
    """Simulations as two float64 matrices, with a row for each."""

    theta: np.ndarray
    rows: np.ndarray
    """Each simulation's x, flattened."""
    layout: Layout
    """How a row is divided into x's arrays."""


class Box(NamedTuple):
    """The bounds of each parameter, which may be infinite."""

    low: np.ndarray
    high: np.ndarray


def read_simulations(theta: ArrayLike, x: object, *, least: int) -> Pairs:
    """The simulations that did not fail, of which there must be at `least` so many."""
    draws = np.asarray(checks.floats("theta", theta), np.float64)
    if draws.ndim == 1:
        draws = draws[:, None]
    if draws.ndim != 2 or not 1 <= draws.shape[1] <= MAX_DIM:
        raise ValueError(
            f"theta must have shape (simulations, dim), with dim from 1 to {MAX_DIM}; "
            f"got {draws.shape}."
        )
    size, dim = draws.shape
    if size < least:
        raise ValueError(f"theta has {size} rows, and at least {least} are needed.")

    layout = Layout.of(x, size)
    if size * (layout.width + dim) > checks.MAX_VALUES:
        raise ValueError(
            f"theta and x are past the limit of {checks.MAX_VALUES:,} numbers. "
            "Summarise x, or pass fewer simulations."
        )
    rows = np.zeros((size, 1)) if x is None else np.asarray(layout.read(x).rows)

    is_finite = np.isfinite(draws).all(axis=1) & np.isfinite(rows).all(axis=1)
    if is_finite.all():
        return Pairs(draws, rows, layout)

    failures = (
        f"{np.sum(~is_finite)} of {size} simulations hold NaN or inf in theta or x "
        f"(first: row {is_finite.argmin()})"
    )
    if is_finite.sum() < least:
        raise ValueError(f"{failures}, and at least {least} good ones are needed. Simulate more.")
    warnings.warn(f"{failures}, and were left out.", stacklevel=3)
    return Pairs(draws[is_finite], rows[is_finite], layout)


def read_bounds(bounds: tuple[ArrayLike, ArrayLike] | None, theta: np.ndarray) -> Box | None:
    """The `bounds` option, once it is seen to hold every row of θ."""
    if bounds is None:
        return None

    dim = theta.shape[1]
    advice = f"bounds must be (low, high), each a number or {dim} numbers, with ±inf for none"
    if not np.iterable(bounds) or len(bounds) != 2:
        raise ValueError(f"{advice}.")
    low, high = (np.asarray(checks.floats("bounds", side), np.float64) for side in bounds)
    if not {low.shape, high.shape} <= {(), (dim,)}:
        raise ValueError(f"{advice}; got shapes {low.shape} and {high.shape}.")

    low = np.broadcast_to(low, dim)
    high = np.broadcast_to(high, dim)
    if not (low < high).all():
        raise ValueError(f"{advice}, and low below high; got {low} and {high}.")

    is_below = theta < low - FLOAT32_ROUNDING * np.abs(low)
    is_above = theta > high + FLOAT32_ROUNDING * np.abs(high)
    outside = theta[(is_below | is_above).any(axis=1)]
    if len(outside):
        raise ValueError(
            f"theta has {len(outside)} rows outside bounds (first: {outside[0]}). "
            "Give the bounds of the prior that it was drawn from, as (low, high)."
        )
    return Box(low, high)
