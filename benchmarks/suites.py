"""Every benchmark case, by its name and by the suite that it belongs to."""

from pathlib import Path

from benchmarks import applied, hard, held_out, large, models, posteriordb, science, tutorials
from benchmarks.cases import Case

SUITES = {
    "usual": [*models.BUILT, *posteriordb.MODELS],
    "hard": [*hard.CASES],
    "tutorials": [*tutorials.MODELS],
    "applied": [*applied.MODELS, "varying_slopes"],
    "large": [*large.CASES],
    "science": [*science.CASES],
    "held_out": [*held_out.CASES],
}
SMALL = [name for name in SUITES["usual"] + SUITES["hard"] if name != "varying_slopes"]
BUILDERS = models.BUILT | hard.CASES | large.CASES | science.CASES | held_out.CASES


def needs_data(name: str) -> bool:
    return name in posteriordb.MODELS or name in applied.MODELS


def load(name: str, data: Path | None) -> Case:
    """The case of this name. Those of posteriordb need the folder of reference data."""
    if name in BUILDERS:
        return BUILDERS[name]()
    if name in tutorials.MODELS:
        return tutorials.load(name)
    if not needs_data(name):
        raise SystemExit(f"There is no model {name}.")
    if data is None:
        raise SystemExit(f"{name} needs reference data. Pass --data FOLDER.")
    return (applied if name in applied.MODELS else posteriordb).load(name, data)
