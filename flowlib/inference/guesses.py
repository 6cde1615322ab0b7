"""Where a user has said to look: points of their own, or an earlier result.

They are further starts for the optimiser, and nothing else. The search is as large as without them.
"""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from flowlib.inference.starts import Reference
from flowlib.inference.symmetry import from_values, to_values
from flowlib.models.targets import posterior_of
from flowlib.results.result import Result
from flowlib.runtime import checks
from flowlib.targets.base import Target

Init: TypeAlias = Mapping[str, ArrayLike] | Result | None
Guesses: TypeAlias = dict[str, np.ndarray]
"""Values of some sites, each with a first axis over the points."""

MOST_POINTS = 4096


def read(target: Target, init: Init) -> Guesses:
    """The points that `init` stands for. One that does not fit the target is refused."""
    if init is None:
        return {}
    if isinstance(init, Result):
        init = _draws_of_each_mode(init, target)
    if not isinstance(init, Mapping):
        raise TypeError("init must be a dict of site values, or an earlier Result.")

    shapes = _shapes(target)
    rows = {}
    for name, given in init.items():
        if name not in shapes:
            raise ValueError(f"init names {name!r}, which is none of the latents {list(shapes)}.")
        value = np.asarray(checks.finite(f"init[{name!r}]", given), float)
        if shapes[name] not in (value.shape, value.shape[1:]):
            raise ValueError(
                f"init[{name!r}] must have shape {shapes[name]}, or one more axis in front for "
                f"several points; got {value.shape}."
            )
        rows[name] = value.reshape(-1, *shapes[name])

    counts = {len(value) for value in rows.values()} - {1}
    if len(counts) > 1 or not 1 <= max(counts, default=len(rows)) <= MOST_POINTS:
        raise ValueError(
            f"init must give its sites one value each, or as many, up to {MOST_POINTS}."
        )
    return rows


def points(rng: np.random.Generator, target: Target, guesses: Guesses) -> np.ndarray:
    """The guesses in a target's coordinates. Sites that they leave out come from the prior."""
    posterior = posterior_of(target)
    if posterior is None or not guesses:
        return guesses.get("x", np.zeros((0, target.dim)))

    count = max(map(len, guesses.values()))
    if len(guesses) < len(_shapes(target)) and count <= 64:
        count *= 8  # each is completed in several ways
    drawn = Reference.of(target).finite_draws(rng, target, count)
    values = posterior.layout.unpack(to_values(target, drawn))
    for name, rows in guesses.items():
        values[name] = rows[np.arange(count) % len(rows)]

    x = from_values(target, posterior.layout.pack(values))
    is_usable = np.isfinite(x).all(1)
    if not is_usable.any():
        name = target.coordinate_names[np.argmin(np.isfinite(x[0]))]
        raise ValueError(f"init gives {name} a value outside its support, or on its bound.")
    return x[is_usable]


def _draws_of_each_mode(result: Result, target: Target) -> Guesses:
    """The first, the middle and the last draw of each mode, at the sites that the target has."""
    shared = [name for name in _shapes(target) if name in result.samples]
    if not shared:
        raise ValueError(f"init is a result with none of the sites {list(_shapes(target))}.")

    guesses = {}
    for name in shared:
        by_mode = [mode.sites[name][mode.members] for mode in result.modes]
        guesses[name] = np.concatenate([draws[[0, len(draws) // 2, -1]] for draws in by_mode])
    return guesses


def _shapes(target: Target) -> dict[str, tuple[int, ...]]:
    posterior = posterior_of(target)
    if posterior is None:
        return {"x": (target.dim,)}
    return {site.name: site.shape for site in posterior.layout.having("latent")}
