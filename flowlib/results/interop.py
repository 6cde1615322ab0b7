"""A result as ArviZ holds it: `InferenceData` before ArviZ 1, and a `DataTree` since."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Groups = dict[str, dict[str, np.ndarray]]
UNDRAWN = ("observed_data", "constant_data")  # the groups with no chain or draw
NOT_SITES = ("sample_stats", "constant_data")
LEADING = ("chain", "draw")


def to_arviz(
    groups: Groups,
    plates: Mapping[str, Sequence[str | None]],
    coords: Mapping[str, Any],
    dims: Mapping[str, Sequence[str]],
) -> Any:
    """See `Result.to_arviz`."""
    import arviz
    import xarray

    names = _variable_names(groups)
    if unknown := [name for name in dims if name not in {*names, *names.values()}]:
        raise ValueError(f"dims names {unknown[0]!r}, which is none of {sorted(names.values())}.")
    sites = {names[name] for group in groups if group not in NOT_SITES for name in groups[group]}
    sets = {}
    for group, values in groups.items():
        lead = [] if group in UNDRAWN else list(LEADING)
        # A dimension may not share its name with a variable beside it, as a plate can with a site.
        taken = {*LEADING, *sites, *(names[name] for name in values)}
        arrays = {}
        for name, value in values.items():
            by_plate = () if group in NOT_SITES else plates.get(name, ())
            own = dims.get(name) or dims.get(names[name]) or by_plate
            axes = _axes(names[name], own, value.ndim - len(lead))
            arrays[names[name]] = [*lead, *(a + "_dim" * (a in taken) for a in axes)], value
        if arrays:
            sets[group] = xarray.Dataset(arrays, attrs={"inference_library": "flowlib"})
    labelled: dict[str, Any] = _labelled(sets, coords)
    is_old = arviz.__version__.startswith("0.")
    return arviz.InferenceData(**labelled) if is_old else xarray.DataTree.from_dict(labelled)


def _variable_names(groups: Groups) -> dict[str, str]:
    """The name under which ArviZ holds each array: its own, if ArviZ and netCDF allow that."""
    given = dict.fromkeys(name for values in groups.values() for name in values)
    names = {name: name for name in given if name == _legal(name) and name not in LEADING}
    for name in [name for name in given if name not in names]:
        allowed = _legal(name)
        while allowed in LEADING or allowed in names.values():
            allowed += "_"
        names[name] = allowed
    return names


def _axes(name: str, given: Sequence[str | None], count: int) -> list[str]:
    padded = [*given, *[None] * count][:count]
    return [_legal(axis or f"{name}_dim_{index}") for index, axis in enumerate(padded)]


def _labelled(sets: dict[str, Any], coords: Mapping[str, Any]) -> dict[str, Any]:
    axes = {str(axis) for data in sets.values() for axis in data.sizes}
    labels = {}
    for name, values in coords.items():
        axis = next((a for a in (f"{_legal(name)}_dim", _legal(name)) if a in axes), None)
        if axis is None:
            raise ValueError(f"coords names {name!r}, which is none of {sorted(axes)}.")
        labels[axis] = values
    return {
        group: data.assign_coords({a: labels.get(a, np.arange(n)) for a, n in data.sizes.items()})
        for group, data in sets.items()
    }


def _legal(name: str) -> str:
    """In netCDF a slash separates groups, and `handlers.scope` puts one in every name."""
    return name.replace("/", ".")
