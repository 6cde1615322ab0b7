"""Unnormalised log densities on ℝᵈ, and their pullback through a flow."""

import functools
from collections.abc import Callable, Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.flows.base import Flow, check_flow, forward_point, inverse_point
from flowlib.flows.bounds import Bounds
from flowlib.flows.parts import assemble, parts_of
from flowlib.runtime import batching, checks, operations
from flowlib.runtime.arrays import AnyArray
from flowlib.targets.density import Arguments, Density, Formula, from_leaves, to_leaves
from flowlib.targets.posterior import Coordinates, Description, Posterior, Sites
from flowlib.targets.traced import Traced

CHECKED_POINTS = 8  # at which a model's density is compared with NumPyro's own
MUCH_WORK_ON_DATA = 1e5  # multiplications; see `_guarded_if_needed`


class Target(eqx.Module):
    """An unnormalised log density on ℝᵈ.

    A target keeps the data that its function read when the target was made, globals included. For
    other data, make it again.

        target = flowlib.Target(lambda x, s: -0.5 * jnp.sum((x / s) ** 2), 3, args=(2.0,))

    Args:
        log_density: Called as `log_density(x, *args)` on one point of shape (dim,). It returns a
            scalar, and is written with `jax.numpy`.
        dim: The number of coordinates.
        args: Its data. Other arrays and floats of the same shapes need no new compilation.
        log_normalizer: The logarithm of the density's integral, if that is known.
        sampler: Called as `sampler(key, *args)` to make one exact draw, if there is a way to.
        name: What summaries call the target.
    """

    density: Density
    dim: int = eqx.field(static=True)
    log_normalizer: float | None
    sampler: Density | None
    name: str = eqx.field(static=True)
    posterior: Posterior | None
    """The model whose posterior this is. A *plain* target, made from a function, has none."""

    __getattribute__ = object.__getattribute__  # plain methods, as a flow has, so `jit` takes them

    def __init__(
        self,
        log_density: Callable[..., Array],
        dim: int,
        args: Sequence[object] = (),
        *,
        log_normalizer: float | None = None,
        sampler: Callable[..., Array] | None = None,
        name: str = "target",
    ) -> None:
        if not callable(log_density):
            raise TypeError("log_density must be a function of one point, (dim,) -> scalar.")
        if not isinstance(args, tuple | list):
            raise TypeError("args must be a tuple. For one argument write args=(value,).")
        if log_normalizer is not None:
            checks.finite("log_normalizer", log_normalizer)
        if sampler is not None and not callable(sampler):
            raise TypeError("sampler must be a function (key, *args) that makes one draw.")
        self.dim = checks.dimension(dim)
        data = to_leaves(args)
        self.density = _guarded_if_needed(_traced_density(log_density, self.dim, data))
        self.sampler = None if sampler is None else _traced_sampler(sampler, self.dim, data)
        self.log_normalizer = log_normalizer
        self.name = str(name)
        self.posterior = None

    @staticmethod
    def from_numpyro(
        model: Callable[..., object],
        model_args: Sequence[object] = (),
        model_kwargs: Mapping[str, object] | None = None,
    ) -> "Target":
        """A NumPyro model's posterior over its latent sites, unconstrained and in model order.

        Discrete latents are summed out, and `param` sites stay at their initial values.

        Args:
            model: The model function.
            model_args: Its positional arguments.
            model_kwargs: Its keyword arguments.

        Raises:
            ModelError: If the model cannot be sampled. The message names the site and the remedy.
        """
        from flowlib.models.interface import NumPyroPosterior

        return Target.of_posterior(NumPyroPosterior.read(model, model_args, model_kwargs))

    @staticmethod
    def of_posterior(posterior: Posterior) -> "Target":
        """A model's posterior as a target."""
        dim = len(posterior.coordinate_names)
        return Target.of_density(posterior.density(), dim, posterior.name, posterior=posterior)

    @staticmethod
    def of_density(
        density: Density,
        dim: int,
        name: str,
        *,
        log_normalizer: float | None = None,
        sampler: Density | None = None,
        posterior: Posterior | None = None,
    ) -> "Target":
        """A target with exactly these fields, which are neither traced nor checked."""
        return assemble(
            Target,
            density=density,
            dim=dim,
            log_normalizer=log_normalizer,
            sampler=sampler,
            name=name,
            posterior=posterior,
        )

    @property
    def args(self) -> Arguments:
        """The arguments that follow the point."""
        return self.density.arguments

    @property
    def coordinate_names(self) -> list[str]:
        """A label for each coordinate."""
        if self.posterior is not None:
            return self.posterior.coordinate_names
        return [f"x[{index}]" for index in range(self.dim)]

    @property
    def width(self) -> int:
        """The numbers in one draw of every site."""
        return self.dim if self.posterior is None else self.posterior.width

    def log_density(self, x: ArrayLike) -> Array:
        """log p̃ at points x shaped (..., dim)."""
        return self.density.at(checks.points("x", x, self.dim))

    def sample(self, key: Array, n: int) -> Array:
        """n exact draws from a JAX key, shaped (n, dim)."""
        if self.sampler is None:
            raise NotImplementedError("This target has no exact draws. Use flowlib.infer.")
        numbers = np.arange(checks.draws("n", n, self.dim), dtype=np.uint32)
        return batching.map_points(_draw, (self.sampler, checks.default_key(key)), numbers[:, None])

    def constrain(self, x: ArrayLike) -> dict[str, AnyArray]:
        """The named sites at points x shaped (..., dim). A plain target has the one site "x"."""
        points = checks.points("x", x, self.dim)
        if self.posterior is None:
            return {"x": points}
        sites = self.posterior.constrain(points)
        return {name: jax.device_put(values) for name, values in sites.items()}

    def unconstrain(self, sites: Mapping[str, ArrayLike]) -> AnyArray:
        """The points at which `constrain` gives these sites."""
        if self.posterior is None:
            x = checks.sites(sites, ["x"])["x"]
            return checks.points("sites['x']", x, self.dim)
        return jax.device_put(self.posterior.unconstrain(sites))

    def noncentred(self) -> "Target | None":
        """A model's posterior in non-centred coordinates, if it has any that differ.

        Each latent whose prior has a location and a scale is held as (value − location) / scale.
        """
        other = self.posterior and self.posterior.noncentred()
        return None if other is None else Target.of_posterior(other)

    def in_coordinates(self, coordinates: Coordinates) -> "Target":
        """A model's posterior in coordinates that were saved. A plain target has no others."""
        if self.posterior is None:
            return self
        return Target.of_posterior(self.posterior.in_coordinates(coordinates))

    def with_max_iterations(self, limit: int) -> "Target":
        """The target with its density NaN wherever a `while_loop` would run for longer."""
        fields = vars(self) | {"density": self.density.with_max_iterations(limit)}
        return assemble(Target, **fields)

    def sites(self, x: np.ndarray, seed: int) -> Sites:
        """The sites at points x shaped (chain, draw, dim). `seed` is for any discrete ones."""
        return Sites({"x": x}, {}) if self.posterior is None else self.posterior.sites(x, seed)

    def describe(self) -> Description:
        """What a result needs to know of its target, in order to summarise the draws."""
        if self.posterior is None:
            found = Description(self.name, (), ("x",), (), {}, {}, np.zeros(self.dim))
        else:
            found = self.posterior.describe()
        if not self.density.is_float32:
            return found
        note = "The density fixes float32 somewhere, so it was evaluated in float32."
        return found._replace(notes=(note, *found.notes))

    def check_flow(self, flow: Flow) -> None:
        """Refuse a flow through which this target cannot be sampled exactly."""
        check_flow(flow, self.dim)
        flow.require(inverse=True)
        flow.require(inverse=False)
        if self.posterior is not None and parts_of(flow, Bounds):
            raise ValueError(
                "flow has bounds, but a NumPyro target is unconstrained, so part of it would be "
                "cut off. Write a flowlib.Target on the bounded parameters themselves."
            )

    def why_not_finite(self) -> str | None:
        """The site and the row of a model that leave it with no finite density, if any do."""
        return None if self.posterior is None else self.posterior.why_not_finite()


def pullback(target: Target, flow: Flow) -> Target:
    """The target as seen from the flow's base: log p̃(Φ(z)) + log |det J(z)|.

    It is a standard normal exactly when the flow fits the target
    (Hoffman et al. 2019, arXiv:1903.03704).

    Args:
        target: A density on x.
        flow: The map x = Φ(z), of the same dimension.
    """
    check_target(target).check_flow(flow)
    sampler = None if target.sampler is None else Formula(_pulled_draw, (target.sampler, flow))
    return Target.of_density(
        Pullback(target.density, flow),
        target.dim,
        f"pullback of {target.name}",
        log_normalizer=target.log_normalizer,
        sampler=sampler,
    )


class Pullback(Density):
    """A density on x, as a density on the z of x = Φ(z)."""

    density: Density
    flow: Flow

    def __call__(self, z: Array) -> Array:
        return pulled_back(z, self.density, self.flow)

    @property
    def arguments(self) -> Arguments:
        return from_leaves((self.density, self.flow))

    def for_a_loop(self, dim: int) -> Callable[[Array], Array]:
        log_density = self.density.for_a_loop(dim)
        return functools.partial(pulled_back, log_density=log_density, flow=self.flow)


def pulled_back(z: Array, log_density: Callable[[Array], Array], flow: Flow) -> Array:
    """The pullback's log density at one point."""
    x, log_det = forward_point(flow, z)
    return log_density(x) + log_det


def check_target(target: object) -> Target:
    """Refuse anything but a target."""
    remedy = "Wrap a function in flowlib.Target, or a model in flowlib.Target.from_numpyro."
    checks.instance("target", target, Target, remedy)
    assert isinstance(target, Target)
    return target


def check_start(target: Target, x: np.ndarray, log_densities: np.ndarray) -> None:
    """The check that every sampler makes, on the first points that it tries.

    Raises:
        ValueError: If the density is finite at none of them. For a model, the message names the
            site and the row.
        ModelError: If a model would be sampled wrongly, as with an index out of range.
    """
    usable = np.flatnonzero(np.isfinite(log_densities))[:CHECKED_POINTS]
    if not len(usable):
        raise nowhere_finite(target)
    if target.posterior is not None:
        target.posterior.check(x[usable], log_densities[usable])


def nowhere_finite(target: Target) -> ValueError:
    """The error for a target whose log density is finite at no point that a sampler has tried."""
    advice = target.why_not_finite() or "Check its formula and its arguments for NaN."
    return ValueError(
        f"The log density of {target.name} is not finite at any point tried. {advice}"
    )


def _traced_density(function: Callable[..., Array], dim: int, args: Arguments) -> Traced:
    try:
        traced = Traced.of(function, dim, args)
    except Exception as error:
        where = f"on a point of shape ({dim},)"
        raise ValueError(checks.explain("log_density", error, where)) from error
    (output,) = traced.trace.code.jaxpr.out_avals
    if output.shape != ():
        raise ValueError(
            f"log_density must return a scalar for one point; got shape {output.shape}. "
            "Sum its terms."
        )
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise ValueError(f"log_density must return a real float; got {output.dtype}.")
    return traced


def _traced_sampler(function: Callable[..., Array], dim: int, args: Arguments) -> Traced:
    try:
        traced = Traced.of(function, None, args)
    except Exception as error:
        raise ValueError(checks.explain("sampler", error, "on a key")) from error
    (output,) = traced.trace.code.jaxpr.out_avals
    if output.shape != (dim,):
        raise ValueError(f"sampler must return shape ({dim},); got {output.shape}.")
    return traced


def _guarded_if_needed(density: Traced) -> Density:
    """The density as it is, unless JAX alone could hang, fail or crawl on it.

    A solver's `while_loop` may never end at a far point and has no reverse-mode gradient, a
    callback may raise, and a batch of factorisations can deadlock. Work on the data alone, such as
    factorising a large covariance, would be done again at every step. Only a density with one of
    these is run as a model is.
    """
    jaxpr = density.trace.code.jaxpr
    if not (
        operations.primitives(jaxpr) & operations.HAZARDS
        or operations.factorises_a_batch(jaxpr)
        or operations.cost_on_data(jaxpr) > MUCH_WORK_ON_DATA
    ):
        return density
    from flowlib.models.interface import Guarded

    return Guarded(density)


def _draw(shared: tuple[Density, Array], number: Array) -> Array:
    sampler, key = shared
    return sampler(jax.random.fold_in(key, number[0]))


def _pulled_draw(key: Array, sampler: Density, flow: Flow) -> Array:
    return inverse_point(flow, sampler(key))[0]
