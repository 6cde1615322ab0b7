"""Unnormalised log densities on ℝᵈ, and their pullback through a flow."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.flows.base import Flow, check_flow, forward_point, inverse_point
from flowlib.flows.bounds import Bounds
from flowlib.flows.parts import assemble, parts_of
from flowlib.models import guards, mistakes, posterior
from flowlib.models.arguments import Arguments
from flowlib.models.model import Model
from flowlib.models.posterior import Posterior
from flowlib.models.sites import model_lock
from flowlib.runtime import checks, compute
from flowlib.targets.density import Density

CHECKED_POINTS = 8  # at which a model's density is compared with NumPyro's own


class Target(eqx.Module):
    """An unnormalised log density on ℝᵈ.

    `log_density(x, *args)` takes one point of shape (dim,) and returns a scalar. Arrays and
    floats in `args` are pytree leaves, so changing them needs no new compilation. Where they
    are known, give the `log_normalizer`, and a `sampler(key, *args)` that makes one exact draw.

    A target keeps the data that its function read when the target was made, globals included. For
    other data, make it again.

        target = flowlib.Target(lambda x, s: -0.5 * jnp.sum((x / s) ** 2), 3, args=(2.0,))
    """

    density: Density
    dim: int = eqx.field(static=True)
    log_normalizer: Any
    sampler: Density | None
    """One exact draw from a key, if there is a way to make one."""
    name: str = eqx.field(static=True)
    posterior: Posterior | None
    """The NumPyro model whose posterior this is, and its coordinates."""

    __getattribute__ = object.__getattribute__  # plain methods, as a flow has, so `jit` takes them

    def __init__(
        self,
        log_density: Callable[..., Any],
        dim: int,
        args: Sequence[Any] = (),
        *,
        log_normalizer: float | None = None,
        sampler: Callable[..., Array] | None = None,
        name: str = "target",
    ) -> None:
        if not callable(log_density):
            raise TypeError("log_density must be a function of one point, (dim,) -> scalar.")
        if not isinstance(args, tuple | list):
            raise TypeError("args must be a tuple. For one argument write args=(value,).")
        self.dim = checks.dimension(dim)
        if log_normalizer is not None:
            checks.finite("log_normalizer", log_normalizer)
        if sampler is not None and not callable(sampler):
            raise TypeError("sampler must be a function (key, *args) that makes one draw.")
        self.density, self.posterior = Density.of(log_density, self.dim, args), None
        self.sampler = None if sampler is None else self.density.with_sampler(sampler, self.dim)
        self.log_normalizer, self.name = log_normalizer, str(name)

    @staticmethod
    def from_numpyro(
        model: Callable[..., Any],
        model_args: Sequence[Any] = (),
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> "Target":
        """A NumPyro model's posterior over its latent sites, unconstrained and in model order.

        Discrete latents are summed out, and `param` sites stay at their initial values.
        """
        with model_lock:  # once for all the traces, so that no other thread's work comes between
            read = Model(model, Arguments.of(model_args, model_kwargs))
            mistakes.check_shapes(read)
            target = Target.of(Posterior.of(read, {}))
            _ = read.reference  # traced now, before any global that the model reads can change
        return target

    @staticmethod
    def of(own: Posterior, max_turns: Any = guards.MAX_TURNS) -> "Target":
        """A model's posterior as a target."""
        args, turns = (own.programs, own.charts), np.int32(max_turns)
        return assemble(
            Target,
            density=Density(posterior.log_density, args, max_turns=turns),
            dim=own.layout.dim,
            log_normalizer=None,
            sampler=None,
            name=own.model.name,
            posterior=own,
        )

    @property
    def args(self) -> tuple[Any, ...]:
        """The arguments that follow the point."""
        return self.density.arguments()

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

    @property
    def narrow(self) -> bool:
        """Whether the density fixes float32 somewhere, and so is evaluated in it."""
        return self.density.narrow if self.posterior is None else self.posterior.narrow

    def log_density(self, x: ArrayLike) -> Array:
        """log p̃ at points shaped (..., dim)."""
        mapping = compute.map_points if self.posterior is None else compute.map_model
        return jnp.asarray(mapping(_log_density, self.density, checks.points("x", x, self.dim)))

    def sample(self, key: Array, n: int) -> Array:
        """n exact draws, shaped (n, dim)."""
        if self.sampler is None:
            raise NotImplementedError("This target has no exact draws. Use flowlib.infer.")
        n = checks.draws("n", n, self.dim)
        return compute.map_keys(Density.unguarded, self.sampler, checks.usual_key(key), n)

    def constrain(self, x: ArrayLike) -> dict[str, Array]:
        """The named sites at points shaped (..., dim). A plain target has the one site "x"."""
        points = checks.points("x", x, self.dim)
        if self.posterior is None:
            return {"x": points}
        return {k: jax.device_put(v) for k, v in self.posterior.constrain(points).items()}

    def unconstrain(self, sites: Mapping[str, ArrayLike]) -> Array:
        """The points at which `constrain` gives these sites."""
        if self.posterior is None:
            return checks.points("sites['x']", _require_sites(sites, ["x"])["x"], self.dim)
        names = [site.name for site in self.posterior.layout.having("latent")]
        x = self.posterior.unconstrain(_require_sites(sites, names))
        if not checks.is_traced(x) and np.isnan(x).any():
            name = self.coordinate_names[np.argwhere(np.isnan(x))[0, -1]]
            raise ValueError(f"sites gives {name} a value outside its support.")
        return jax.device_put(x)

    def noncentred(self) -> "Target | None":
        """A model's posterior in non-centred coordinates, if it has any that differ.

        Each latent whose prior has a location and a scale is held as (value − location) / scale.
        """
        if self.posterior is None:
            return None
        mistakes.check_unchanged(self.posterior)
        other = self.posterior.noncentred()
        return None if other is None else Target.of(other)

    def in_charts(self, charts: Mapping[str, Any]) -> "Target":
        """A model's posterior in these coordinates. A plain target has no others."""
        if self.posterior is None or not (charts or self.posterior.charts):
            return self
        return Target.of(self.posterior.with_charts(charts))

    def with_max_turns(self, max_turns: int) -> "Target":
        """The target with its density NaN wherever one of its loops would take more turns."""
        if self.density.max_turns is None:
            return self
        return eqx.tree_at(lambda target: target.density.max_turns, self, np.int32(max_turns))

    def check_flow(self, flow: Flow) -> None:
        """Refuse a flow through which this target cannot be sampled exactly."""
        check_flow(flow, self.dim).require(inverse=True)
        flow.require(inverse=False)
        if self.posterior is not None and parts_of(flow, Bounds):
            raise ValueError(
                "flow has bounds, but a NumPyro target is unconstrained, so part of it would be "
                "cut off. Write a flowlib.Target on the bounded parameters themselves."
            )


def pullback(target: Target, flow: Flow) -> Target:
    """The target as seen from the flow's base: log p̃(Φ(z)) + log |det J(z)|.

    It is a standard normal exactly when the flow fits the target
    (Hoffman et al. 2019, arXiv:1903.03704).
    """
    check_target(target).check_flow(flow)
    exact = None if target.sampler is None else Density(_pulled_draw, (target.sampler, flow))
    return assemble(
        Target,
        density=Density(_pulled_back, (target.density, flow)),
        dim=target.dim,
        log_normalizer=target.log_normalizer,
        sampler=exact,
        name=f"pullback of {target.name}",
        posterior=None,
    )


def pull(density: Callable[[Array], Array], flow: Flow, z: Array) -> tuple[Array, Array]:
    """The pullback's log density at one point, and x = Φ(z)."""
    x, log_det = forward_point(flow, z)
    return density(x) + log_det, x


def check_target(target: Any) -> Target:
    """Refuse anything but a target."""
    remedy = "Wrap a function in flowlib.Target, or a model in flowlib.Target.from_numpyro."
    checks.instance("target", target, Target, remedy)
    return target


def check_no_arguments(args: Any, kwargs: Any) -> None:
    """Refuse a model's arguments where a target was given in the model's place."""
    if kwargs or not isinstance(args, tuple | list) or len(args):
        raise TypeError("model_args and model_kwargs go with a model. A Target has its own args.")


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
        mistakes.check_meaning(target.posterior, x[usable], log_densities[usable])


def check_somewhere_finite(target: Target) -> None:
    """After a run has failed: raise the error of `check_start` if a site of the model is why."""
    if target.posterior is not None and mistakes.why_not_finite(target.posterior):
        raise nowhere_finite(target)


def nowhere_finite(target: Target) -> ValueError:
    """The error for a target whose log density is finite at no point that a sampler has tried."""
    cause = None if target.posterior is None else mistakes.why_not_finite(target.posterior)
    advice = cause or "Check its formula and its arguments for NaN."
    return ValueError(
        f"The log density of {target.name} is not finite at any point tried. {advice}"
    )


def _require_sites(sites: Any, names: Sequence[str]) -> dict[str, Any]:
    checks.instance("sites", sites, Mapping, "Give one array for each site name.")
    if missing := [name for name in names if name not in sites]:
        raise ValueError(f"sites lacks {missing[0]!r}. Give a value for each of {list(names)}.")
    return {name: checks.floats(f"sites[{name!r}]", sites[name]) for name in names}


def _log_density(density: Density, x: Array) -> Array:
    return jnp.where(jnp.isinf(x).any(), -jnp.inf, density(x))


def _pulled_back(z: Array, density: Density, flow: Flow) -> Array:
    return pull(density, flow, z)[0]


def _pulled_draw(key: Array, sampler: Density, flow: Flow) -> Array:
    return inverse_point(flow, sampler(key))[0]
