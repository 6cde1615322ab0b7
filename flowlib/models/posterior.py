"""A model's posterior in one system of coordinates: its density, and its sites at any point."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.models import charts, density, discrete, guards, sequential, sites
from flowlib.models.density import Charts
from flowlib.models.errors import ModelError
from flowlib.models.model import Model
from flowlib.models.program import Program, Programs, in_use, run, shape_of
from flowlib.runtime import checks, precision
from flowlib.targets.posterior import entry_name


class Posterior(eqx.Module):
    """The model is traced once in each precision, on its concrete data.

    Evaluating it then never runs NumPyro, so it is safe in any thread.
    """

    model: Model = eqx.field(static=True)
    programs: Programs
    charts: dict[str, charts.Chart]

    @classmethod
    def of(cls, model: Model, charts: Charts) -> Self:
        """The posterior in NumPyro's own coordinates, but for the sites that have a chart."""
        checks.dimension(model.layout.dim)
        if model.layout.having("discrete"):
            with model.precision():
                discrete.check_plates(model.run)
        narrow = _trace(model, charts, wide=False, required=model.narrow)
        wide = None if model.narrow else _trace(model, charts, wide=True, required=narrow is None)
        return cls(model, (narrow, wide), dict(charts))

    def with_charts(self, charts: Charts) -> Self:
        """The same posterior in other coordinates. Charts of the same kinds need no new trace."""
        kinds: Any = jax.tree.structure(dict(charts))
        if kinds == jax.tree.structure(self.charts):
            return type(self)(self.model, self.programs, dict(charts))
        return self.of(self.model, charts)

    @property
    def layout(self) -> sites.Layout:
        """The model's sites."""
        return self.model.layout

    @property
    def narrow(self) -> bool:
        """Whether the model fixes float32 somewhere, and so runs in nothing else."""
        return self.programs[1] is None

    @property
    def width(self) -> int:
        """The numbers in one draw of every site."""
        return _size(self.layout.having("latent", "discrete", "deterministic"))

    @property
    def coordinate_names(self) -> list[str]:
        """A label for each coordinate. "_raw" marks those that are measured from their parents."""
        raw = {name for name, own in self.charts.items() if isinstance(own, charts.Conditional)}
        return [
            entry_name(site.name + "_raw" * (site.name in raw), index)
            for site in self.layout.having("latent")
            for index in np.ndindex(site.free_shape)
        ]

    @property
    def undrawable(self) -> np.ndarray:
        """Which coordinates have no prior that can be drawn from."""
        found, positions = np.zeros(self.layout.dim, bool), self.layout.positions()
        for name in density.undrawable(self.model):
            found[positions[name]] = True
        return found

    def circles(self) -> tuple[np.ndarray, np.ndarray]:
        """For each coordinate, its period or else 0, and the centre of its window."""
        periods, centres = np.zeros((2, self.layout.dim))
        for name, chart in self.charts.items():
            if isinstance(chart, charts.Circle):
                positions = self.layout.positions()[name]
                periods[positions], centres[positions] = chart.period * chart.entries, chart.centre
        return periods, centres

    def constrain(self, x: Any) -> dict[str, Any]:
        """The latent sites at points shaped (..., dim), and the deterministic ones they decide."""
        found = self.sites_at(x)
        return self.in_order(found["latents"] | found["deterministic"])

    def sites_at(self, x: Any) -> dict[str, Any]:
        """All that `density.evaluate` gives without the likelihood, from one compilation."""
        return self.at(("latents", "deterministic", "log_det", "rounded"), x)

    def latents_at(self, x: Any) -> dict[str, Any]:
        """The "latents" and "log_det", at points where a solver might run away."""
        has_loops = "while" in in_use(self.programs).code.primitives
        return self.at(("latents", "log_det"), x) if has_loops else self.sites_at(x)

    def without_pointwise(self) -> list[str]:
        """The observed sites that have no pointwise log-likelihood."""
        have = in_use(self.programs).code.results["pointwise"]
        return [site.name for site in self.layout.having("observed") if site.name not in have]

    def at(self, wanted: tuple[str, ...], x: Any) -> dict[str, Any]:
        """These results of `density.evaluate`, at points shaped (..., dim)."""
        results = in_use(self.programs).code.results
        width = sum(leaf.size for name in wanted for leaf in jax.tree.leaves(results[name]))
        remedy = "Pass fewer points; for to_arviz, pass log_likelihood=False."
        checks.output(x.size // self.layout.dim, width, remedy)
        shared = self.programs, self.charts
        return sequential.map_points(_reader(wanted), shared, x, width=width)

    def unconstrain(self, values: Mapping[str, Any]) -> Any:
        """The points at which the latents have these values."""
        latents = self.layout.having("latent")
        values = checks.sites(values, [site.name for site in latents])
        first = values[latents[0].name]
        batch = first.shape[: max(first.ndim - len(latents[0].shape), 0)]
        for site in latents:
            if values[site.name].shape != batch + site.shape:
                raise ValueError(
                    f"sites[{site.name!r}] must have shape {batch + site.shape}; "
                    f"got {values[site.name].shape}."
                )
        with jax.enable_x64(precision.is_float64() and not self.narrow):
            program = self.model.traced(_unconstrainer, self.charts)
            packed = self.layout.pack(values)
            x = sequential.map_points(_unconstrained, (program, self.charts), packed)
        if not checks.is_traced(x) and np.isnan(x).any():
            name = self.coordinate_names[np.argwhere(np.isnan(x))[0, -1]]
            raise ValueError(f"sites gives {name} a value outside its support.")
        return x

    def draw_prior(self, rng: np.random.Generator, filler: np.ndarray) -> np.ndarray:
        """A prior draw for each row of `filler`, which supplies the `undrawable` coordinates."""
        with self.model.precision():
            shared = self.model.traced(_prior_sampler, self.charts), self.charts
            rows = checks.seeds(rng, len(filler)), filler
            return np.asarray(sequential.map_rows(_prior_draw, shared, rows), float)

    def in_order(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """These sites in the order in which the model reaches them."""
        return {site.name: values[site.name] for site in self.layout.sites if site.name in values}


def log_density(x: Array, programs: Programs, charts: Charts) -> Array:
    """The log density at one point."""
    return run(programs, "total", x, charts)


def tempered(x: Array, programs: Programs, charts: Charts, beta: Array) -> Array:
    """The log density with all but its drawable priors raised to the power β."""
    found = run(programs, ("prior", "total"), x, charts)
    return beta * found["total"] + (1 - beta) * found["prior"]


def _trace(model: Model, charts: Charts, *, wide: bool, required: bool) -> Program | None:
    with jax.enable_x64(wide):
        try:
            point = shape_of([model.layout.dim])
            return Program(functools.partial(density.evaluate, model), point, dict(charts))
        except Exception as error:
            if not required:
                return None
            if isinstance(error, ModelError):
                raise
            summing = "with its discrete latents summed out"
            where = summing if model.layout.having("discrete") else "on its arguments"
            raise ModelError(checks.explain("The model", error, where)) from error


@functools.cache
def _reader(wanted: tuple[str, ...]) -> Callable[..., Any]:
    """One function for each choice, since the function is the key of its compilation."""

    def read(shared: tuple[Programs, Charts], x: Array) -> Any:
        return guards.contained(lambda x: run(shared[0], wanted, x, shared[1]))(x)

    return read


def _unconstrainer(model: Model, charts: Charts) -> Program:
    def point(packed: Array, charts: Charts) -> dict[str, Any]:
        return density.unconstrain(model, model.layout.unpack(packed), charts)

    return Program(point, shape_of([_size(model.layout.having("latent"))]), dict(charts))


def _unconstrained(shared: tuple[Program, Charts], packed: Array) -> Array:
    return guards.contained(lambda packed: shared[0]("x", packed, shared[1]))(packed)


def _prior_sampler(model: Model, charts: Charts) -> Program:
    def draw(seed: Array, filler: Array, charts: Charts) -> dict[str, Any]:
        return density.draw_prior(model, checks.key(seed), filler, charts)

    return Program(draw, shape_of([2], jnp.uint32), shape_of([model.layout.dim]), dict(charts))


def _prior_draw(shared: tuple[Program, Charts], row: tuple[Array, Array]) -> Array:
    return guards.contained(lambda *row: shared[0]("x", *row, shared[1]))(*row)


def _size(found: Sequence[sites.Site]) -> int:
    return sum(math.prod(site.shape) for site in found)
