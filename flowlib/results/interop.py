"""A result as ArviZ holds it: `InferenceData` before ArviZ 1, and a `DataTree` since.

Most of the work is in the names. xarray and netCDF forbid some that NumPyro allows: a name with a
slash, a site called "chain" or "draw", and a plate that has the same name as a site.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from flowlib.results.entries import Plates

if TYPE_CHECKING:
    import xarray

Groups = dict[str, dict[str, np.ndarray]]
"""For each of ArviZ's groups, such as "posterior", its arrays by name."""

SAMPLE_DIMS = ("chain", "draw")
DATA_GROUPS = ("observed_data", "constant_data")  # whose arrays have no chain or draw
NON_SITE_GROUPS = (
    "sample_stats",
    "constant_data",
)  # whose arrays are not sites, and have no plates


def to_arviz(
    groups: Groups,
    plates: Plates,
    coords: Mapping[str, ArrayLike],
    dims: Mapping[str, Sequence[str]],
) -> Any:
    """See `Result.to_arviz`. The type that is returned depends on the version of ArviZ."""
    import arviz  # optional, and slow to import
    import xarray

    datasets: dict[str, Any] = _with_coords(_datasets(groups, plates, dims), coords)
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xarray.DataTree.from_dict(datasets)


def _datasets(
    groups: Groups, plates: Plates, dims: Mapping[str, Sequence[str]]
) -> dict[str, "xarray.Dataset"]:
    """Each group that has any arrays, with a name for every dimension."""
    import xarray

    names = _variable_names(groups)
    for name in dims:
        if name not in names and name not in names.values():
            raise ValueError(f"dims names {name!r}, which is none of {sorted(names.values())}.")

    site_names: set[str] = set()
    for group, arrays in groups.items():
        if group not in NON_SITE_GROUPS:
            site_names.update(names[name] for name in arrays)

    datasets = {}
    for group, arrays in groups.items():
        leading = () if group in DATA_GROUPS else SAMPLE_DIMS
        taken = {*SAMPLE_DIMS, *site_names, *(names[name] for name in arrays)}
        variables = {}
        for name, array in arrays.items():
            variable = names[name]
            by_plate = () if group in NON_SITE_GROUPS else plates.get(name, ())
            given = dims.get(name) or dims.get(variable) or by_plate
            trailing = _dimension_names(variable, given, array.ndim - len(leading), taken)
            variables[variable] = [*leading, *trailing], array
        if variables:
            datasets[group] = xarray.Dataset(variables, attrs={"inference_library": "flowlib"})
    return datasets


def _variable_names(groups: Groups) -> dict[str, str]:
    """The name under which ArviZ holds each array: the same one, if that is allowed."""
    given: list[str] = []
    for arrays in groups.values():
        given += arrays

    # Names that are allowed are assigned first, so that none is displaced by a changed one.
    names = {name: name for name in given if name == _no_slash(name) and name not in SAMPLE_DIMS}
    for name in given:
        if name in names:
            continue
        changed = _no_slash(name)
        while changed in SAMPLE_DIMS or changed in names.values():
            changed += "_"
        names[name] = changed
    return names


def _dimension_names(
    variable: str, given: Sequence[str | None], count: int, taken: set[str]
) -> list[str]:
    """A name for each of `count` axes: the given one or ArviZ's default, and none that is taken."""
    names = []
    for axis in range(count):
        chosen = given[axis] if axis < len(given) else None
        name = _no_slash(chosen or f"{variable}_dim_{axis}")
        names.append(f"{name}_dim" if name in taken else name)
    return names


def _with_coords(
    datasets: dict[str, "xarray.Dataset"], coords: Mapping[str, ArrayLike]
) -> dict[str, "xarray.Dataset"]:
    """The datasets, with the user's labels along each dimension, or else 0, 1, 2 and so on."""
    dimensions: set[str] = set()
    for dataset in datasets.values():
        dimensions.update(map(str, dataset.sizes))

    labels = {}
    for name, values in coords.items():
        dimension = _no_slash(name)
        if f"{dimension}_dim" in dimensions:  # a plate that had the name of a site
            dimension += "_dim"
        if dimension not in dimensions:
            raise ValueError(f"coords names {name!r}, which is none of {sorted(dimensions)}.")
        labels[dimension] = values

    labelled = {}
    for group, dataset in datasets.items():
        along = {dim: labels.get(str(dim), np.arange(size)) for dim, size in dataset.sizes.items()}
        labelled[group] = dataset.assign_coords(along)
    return labelled


def _no_slash(name: str) -> str:
    """In netCDF a slash separates groups, and `handlers.scope` puts one in every name."""
    return name.replace("/", ".")
