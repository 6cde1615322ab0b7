"""Whether `infer` gives the same verdict on a model that has only been written another way.

    python -m benchmarks.disguises [--data FOLDER] [--table] [model ...]

Each small accuracy model is run as it is, and then in each disguise. The draws are turned back into
the model's own terms, and judged as usual.
"""

import argparse
import copy
import dataclasses
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import AffineTransform

import flowlib
from benchmarks import accuracy, stored, suites
from benchmarks.cases import Case
from flowlib.models.reparams import LOCATION_SCALE


@dataclasses.dataclass(frozen=True)
class Disguise:
    """Each parameter θ becomes scale · θ + shift, as far as its prior allows."""

    shift: float = 0.0
    scale: float = 1.0
    constant: float = 0.0
    """Is added to the log density."""
    reordered: bool = False
    """Whether the sites get other names, and come in reverse order where they can."""
    float32: bool = False
    """Whether the data are rounded to float32."""


DISGUISES = {
    "as it is": Disguise(),
    "+ 10⁹": Disguise(shift=1e9),
    "× 10⁹": Disguise(scale=1e9),
    "× 10⁻⁹": Disguise(scale=1e-9),
    "log density + 10¹⁰": Disguise(constant=1e10),
    "reordered": Disguise(reordered=True),
    "float32 data": Disguise(float32=True),
}


def disguised(case: Case, how: Disguise) -> Case:
    """The same posterior, written another way."""
    if isinstance(case.model, flowlib.Target):
        model, undo = _target(case.model, how)
        args = ()
    else:
        model, undo = _model(case.model, case.args, how), dict
        args = _rounded(case.args) if how.float32 else case.args

    def log_evidence() -> float:
        return case.log_evidence() + how.constant

    return Case(model, lambda d: case.judge(undo(d)), args, case.log_evidence and log_evidence)


def _rounded(args: tuple) -> tuple:
    def rounded(leaf: object) -> object:
        is_float = isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"
        return leaf.astype(np.float32) if is_float else leaf

    return jax.tree.map(rounded, args)


def _target(target: flowlib.Target, how: Disguise) -> tuple[flowlib.Target, Callable]:
    order = slice(None, None, -1 if how.reordered else 1)
    offset = how.constant - target.dim * np.log(how.scale)

    def original(x: np.ndarray) -> np.ndarray:
        return (x[..., order] - how.shift) / how.scale

    def log_density(x: jax.Array, *args: object) -> jax.Array:
        return target.density.function(original(x), *args) + offset

    args = _rounded(target.args) if how.float32 else target.args
    return flowlib.Target(log_density, target.dim, args), lambda d: {"x": original(d["x"])}


def _moved(prior: Distribution, how: Disguise) -> tuple[Distribution, float, float]:
    """A prior in the new units, as its author would write it; and the shift and the scale used."""
    if isinstance(prior, dist.Independent | dist.ExpandedDistribution):
        wrapper = copy.copy(prior)
        wrapper.base_dist, shift, scale = _moved(prior.base_dist, how)
        return wrapper, shift, scale
    if isinstance(prior, dist.Uniform):
        bounds = (how.scale * bound + how.shift for bound in (prior.low, prior.high))
        return dist.Uniform(*bounds), how.shift, how.scale
    if isinstance(prior, LOCATION_SCALE):
        moved = copy.copy(prior)
        moved.loc = how.scale * prior.loc + how.shift
        moved.scale = how.scale * prior.scale
        return moved, how.shift, how.scale
    if prior.support is dist.constraints.positive and how.scale != 1:
        rescaling = AffineTransform(0, how.scale, domain=prior.support)
        return dist.TransformedDistribution(prior, rescaling), 0, how.scale
    return prior, 0, 1


class _InDisguise(numpyro.primitives.Messenger):
    """Gives each latent site the value of a new site in other units, and hides the old one."""

    def __init__(self, how: Disguise, early: dict[str, Distribution]) -> None:
        super().__init__()
        self.how = how
        self.is_drawing = False
        self.values = {name: self.draw(name, prior) for name, prior in early.items()}

    def draw(self, name: str, prior: Distribution) -> jax.Array:
        moved, shift, scale = _moved(prior, self.how)
        self.is_drawing = True
        value = numpyro.sample(f"{name[::-1]}_", moved)
        self.is_drawing = False
        return (value - shift) / scale

    def process_message(self, message: dict) -> None:
        if message["type"] != "sample" or message["is_observed"] or self.is_drawing:
            return
        name = message["name"]
        if name not in self.values:
            self.values[name] = self.draw(name, message["fn"])
        message["value"] = self.values[name]
        message["stop"] = True


def _model(model: Callable, args: tuple, how: Disguise) -> Callable:
    """The model in disguise, with its own latents as deterministic sites."""
    early = _independent_priors(model, args) if how.reordered else {}

    def in_disguise(*args: object) -> None:
        handler = _InDisguise(how, dict(reversed(early.items())))
        with handler:
            model(*args)
        for name, value in handler.values.items():
            numpyro.deterministic(name, value)
        numpyro.factor("constant", how.constant)

    return in_disguise


def _independent_priors(model: Callable, args: tuple) -> dict[str, Distribution]:
    """The priors that are the same in two runs, and so depend on no other site."""

    def trace(seed: int) -> dict:
        start = numpyro.infer.init_to_uniform
        run = handlers.substitute(handlers.seed(model, seed), substitute_fn=start)
        with jax.enable_x64(True):
            return handlers.trace(run).get_trace(*args)

    first, second = trace(0), trace(1)
    priors = {}
    for name, site in first.items():
        if site["type"] == "sample" and not site["is_observed"]:
            pairs = zip(
                jax.tree.leaves(site["fn"]), jax.tree.leaves(second[name]["fn"]), strict=True
            )
            if all(np.array_equal(*pair) for pair in pairs):
                priors[name] = jax.tree.map(np.asarray, site["fn"]).to_event()
    return priors


def verdict(case: Case, how: Disguise) -> str:
    try:
        run = accuracy.score(disguised(case, how), seed=0)
    except Exception as error:
        return f"raised {type(error).__name__}"
    return ("right" if run["right"] else "wrong") + ", flagged" * bool(run["problems"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=suites.SMALL, metavar="model")
    parser.add_argument("--data", type=Path, help="the folder that holds posteriordb/")
    for flag in ("smoke", "table"):
        parser.add_argument(f"--{flag}", action="store_true")
    options = parser.parse_args()
    names = ["false_mode"] if options.smoke else options.names
    names = [name for name in names if options.data or options.table or not suites.needs_data(name)]
    labels = ["reordered"] if options.smoke else list(DISGUISES)

    for name in () if options.table else names:
        case = suites.load(name, options.data)
        verdicts = [verdict(case, DISGUISES[label]) for label in labels]
        stored.write(f"disguises_{name}", verdicts, options.smoke)
    rows = {name: stored.read(f"disguises_{name}", options.smoke) for name in names}
    stored.print_table(["model", *labels], [[name, *row] for name, row in rows.items() if row])


if __name__ == "__main__":
    main()
