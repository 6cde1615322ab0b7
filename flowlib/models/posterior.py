"""A model's posterior in one system of coordinates: its density, and its sites at any point."""

import functools
from collections.abc import Callable, Mapping
from typing import Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.models import density, discrete, guards, row_loop
from flowlib.models.density import Evaluation, Reparams
from flowlib.models.errors import ModelError
from flowlib.models.model import Model
from flowlib.models.program import Program, Programs, in_use, run, shape_of
from flowlib.models.reparams import Circle, Conditional, Reparam
from flowlib.models.sites import ArrayT, Layout
from flowlib.runtime import checks, operations, precision
from flowlib.runtime.arrays import AnyArray
from flowlib.targets.posterior import entry_name

Value = TypeVar("Value")


class Posterior(eqx.Module):
    """A model's density, traced once in each precision on its concrete data.

    Evaluating it then never runs NumPyro, so it is safe in any thread.
    """

    model: Model = eqx.field(static=True)
    """The model and its data."""
    programs: Programs
    """`density.evaluate` in float32 and in float64, or None in one that the model fails in."""
    reparams: dict[str, Reparam]
    """The reparameterisation of each site that is not in NumPyro's usual coordinates."""

    @classmethod
    def of(cls, model: Model, reparams: Reparams) -> Self:
        """Trace a model's posterior under these reparameterisations."""
        checks.dimension(model.layout.dim)
        if model.layout.having("discrete"):
            with model.precision():
                discrete.check_plates(model.run)

        in_float32 = _trace(model, reparams, float64=False, required=model.fixes_float32)
        in_float64 = None
        if not model.fixes_float32:
            in_float64 = _trace(model, reparams, float64=True, required=in_float32 is None)
        return cls(model, (in_float32, in_float64), dict(reparams))

    def with_reparams(self, reparams: Reparams) -> Self:
        """The same posterior in other coordinates."""
        # Reparameterisations of the same kinds differ only in their arrays, and need no new trace.
        structure: object = jax.tree.structure(dict(reparams))
        if structure == jax.tree.structure(self.reparams):
            return type(self)(self.model, self.programs, dict(reparams))
        return self.of(self.model, reparams)

    @property
    def layout(self) -> Layout:
        """The model's sites."""
        return self.model.layout

    @property
    def fixes_float32(self) -> bool:
        """Whether the model fixes float32 somewhere, and so runs in nothing else."""
        _, in_float64 = self.programs
        return in_float64 is None

    @property
    def width(self) -> int:
        """How many numbers one draw of every unobserved site holds."""
        return self.layout.size("latent", "discrete", "deterministic")

    @property
    def coordinate_names(self) -> list[str]:
        """A name for each coordinate. "_raw" marks those of a partially non-centred site."""
        names = []
        for site in self.layout.having("latent"):
            is_noncentred = isinstance(self.reparams.get(site.name), Conditional)
            stem = f"{site.name}_raw" if is_noncentred else site.name
            names += [entry_name(stem, index) for index in np.ndindex(site.unconstrained_shape)]
        return names

    @property
    def undrawable(self) -> np.ndarray:
        """Which coordinates have no prior that can be drawn from."""
        positions = self.layout.positions()
        is_undrawable = np.zeros(self.layout.dim, bool)
        for name in density.undrawable(self.model):
            is_undrawable[positions[name]] = True
        return is_undrawable

    def circles(self) -> tuple[np.ndarray, np.ndarray]:
        """Each coordinate's period, or 0 if it is no angle, and the centre of its window."""
        periods = np.zeros(self.layout.dim)
        centres = np.zeros(self.layout.dim)
        for name, reparam in self.reparams.items():
            if isinstance(reparam, Circle):
                positions = self.layout.positions()[name]
                periods[positions] = reparam.period * reparam.entries
                centres[positions] = reparam.centre
        return periods, centres

    def without_pointwise(self) -> list[str]:
        """The observed sites that have no pointwise log-likelihood."""
        pointwise = in_use(self.programs).code.results["pointwise"]
        assert isinstance(pointwise, dict)
        return [name for name in self.layout.names("observed") if name not in pointwise]

    def in_order(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """These sites in the order in which the model reaches them."""
        return {site.name: values[site.name] for site in self.layout.sites if site.name in values}

    # From points to sites.

    def at(self, wanted: tuple[str, ...], x: ArrayT) -> Evaluation[ArrayT]:
        """These entries of an `Evaluation`, at points shaped (..., dim).

        Each choice of entries is compiled separately. Outside a JAX trace they are NumPy arrays.
        """
        results = in_use(self.programs).code.results
        shapes = jax.tree.leaves([results[name] for name in wanted])
        width = sum(shape.size for shape in shapes)
        # Only `to_arviz` asks for the pointwise log-likelihood.
        remedy = "Pass log_likelihood=False." if "pointwise" in wanted else "Pass fewer points."
        checks.output(x.size // self.layout.dim, width, remedy)

        shared = self.programs, self.reparams
        return row_loop.map_points(_evaluator(wanted), shared, x, width=width)

    def sites_at(self, x: ArrayT) -> Evaluation[ArrayT]:
        """Every entry that needs no likelihood, so that one compilation serves most callers."""
        return self.at(("latents", "deterministic", "log_det", "rounded"), x)

    def latents_at(self, x: ArrayT) -> Evaluation[ArrayT]:
        """At least the "latents" and "log_det", at points that may be far from the posterior.

        A deterministic site can call a solver, which at such points may run for very long. So a
        model with loops gets a separate compilation that leaves those sites out.
        """
        may_loop = in_use(self.programs).code.primitives & operations.HAZARDS
        return self.at(("latents", "log_det"), x) if may_loop else self.sites_at(x)

    def constrain(self, x: AnyArray) -> Mapping[str, AnyArray]:
        """The latent sites at points shaped (..., dim), and the deterministic ones they decide."""
        found = self.sites_at(x)
        return self.in_order(found["latents"] | found["deterministic"])

    # From sites to points.

    def unconstrain(self, values: Mapping[str, object]) -> AnyArray:
        """The points at which the latents have these values."""
        arrays = checks.sites(values, self.layout.names("latent"))
        self._check_shapes(arrays)
        x = self.points_at(arrays)
        if not checks.is_traced(x) and np.isnan(x).any():
            *_, coordinate = np.argwhere(np.isnan(x))[0]
            name = self.coordinate_names[coordinate]
            raise ValueError(f"sites gives {name} a value outside its support.")
        return x

    def points_at(self, values: Mapping[str, AnyArray]) -> AnyArray:
        """`unconstrain` with no checks. A value outside its support gives NaN."""
        with jax.enable_x64(precision.is_float64() and not self.fixes_float32):
            program = self.model.traced(_trace_unconstrain, self.reparams)
            packed = self.layout.pack(values)
            return row_loop.map_points(_unconstrain, (program, self.reparams), packed)

    def _check_shapes(self, values: Mapping[str, AnyArray]) -> None:
        """Refuse values unless each has its site's shape, after the same leading axes."""
        latents = self.layout.having("latent")
        first = values[latents[0].name]
        num_batch_axes = max(first.ndim - len(latents[0].shape), 0)
        for site in latents:
            expected = first.shape[:num_batch_axes] + site.shape
            if values[site.name].shape != expected:
                raise ValueError(
                    f"sites[{site.name!r}] must have shape {expected}; "
                    f"got {values[site.name].shape}."
                )

    def draw_prior(self, rng: np.random.Generator, filler: np.ndarray) -> np.ndarray:
        """A prior draw for each row of `filler`, which supplies the `undrawable` coordinates."""
        with self.model.precision():
            program = self.model.traced(_trace_draw_prior, self.reparams)
            rows = checks.seeds(rng, len(filler)), filler
            draws = row_loop.map_rows(_draw_prior, (program, self.reparams), rows)
        return np.asarray(draws, float)


def log_density(x: Array, programs: Programs, reparams: Reparams) -> Array:
    """The log density at one point."""
    return run(programs, "total", x, reparams)


def tempered(x: Array, programs: Programs, reparams: Reparams, beta: Array) -> Array:
    """The log density with all but its drawable priors raised to the power β."""
    found = run(programs, ("prior", "total"), x, reparams)
    return beta * found["total"] + (1 - beta) * found["prior"]


def _trace(model: Model, reparams: Reparams, *, float64: bool, required: bool) -> Program | None:
    """`density.evaluate` in one precision. If that fails and is not `required`, None."""
    with jax.enable_x64(float64):
        try:
            return model.traced(_trace_density, dict(reparams))
        except Exception as error:
            if not required:
                return None
            if isinstance(error, ModelError):
                raise
            where = "on its arguments"
            if model.layout.having("discrete"):
                where = "with its discrete latents summed out"
            raise ModelError(checks.explain("The model", error, where)) from error


# `row_loop` compiles once for each function object, so these are not closures in the methods.


@functools.cache
def _evaluator(wanted: tuple[str, ...]) -> Callable[..., Evaluation]:
    def evaluate(shared: tuple[Programs, Reparams], x: Array) -> Evaluation[Array]:
        programs, reparams = shared
        return guards.with_guards(lambda x: run(programs, wanted, x, reparams))(x)

    return evaluate


def _trace_density(model: Model, reparams: Reparams) -> Program:
    point = shape_of([model.layout.dim])
    return Program(functools.partial(density.evaluate, model), point, reparams)


def _trace_unconstrain(model: Model, reparams: Reparams) -> Program:
    def point(packed: Array, reparams: Reparams) -> dict[str, Array]:
        return density.unconstrain(model, model.layout.unpack(packed), reparams)

    return Program(point, shape_of([model.layout.size("latent")]), dict(reparams))


def _unconstrain(shared: tuple[Program, Reparams], packed: Array) -> Array:
    program, reparams = shared
    return guards.with_guards(lambda packed: program("x", packed, reparams))(packed)


def _trace_draw_prior(model: Model, reparams: Reparams) -> Program:
    def draw(seed: Array, filler: Array, reparams: Reparams) -> dict[str, Array]:
        return density.draw_prior(model, checks.key(seed), filler, reparams)

    seed = shape_of([2], jnp.uint32)
    filler = shape_of([model.layout.dim])
    return Program(draw, seed, filler, dict(reparams))


def _draw_prior(shared: tuple[Program, Reparams], row: tuple[Array, Array]) -> Array:
    program, reparams = shared
    return guards.with_guards(lambda seed, filler: program("x", seed, filler, reparams))(*row)
