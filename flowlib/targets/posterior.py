"""A NumPyro model's posterior as a target."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from numpyro import handlers

from flowlib import checks, compute
from flowlib.flows import Bounds, Flow
from flowlib.targets import sites
from flowlib.targets.base import Density, Target, explain, is_number_list, require_sites
from flowlib.targets.program import Program


class Source:
    """A model with its arguments, in the form that the model accepts them."""

    def __init__(self, model: Any, args: Any, kwargs: Any, *, predicting: bool = False) -> None:
        if not callable(model):
            raise TypeError(f"model must be a NumPyro model function; got {type(model).__name__}.")
        if not isinstance(args, tuple | list):
            raise TypeError("model_args must be a tuple. For one argument write model_args=(y,).")
        checks.instance("model_kwargs", {} if kwargs is None else kwargs, Mapping, "Pass a dict.")
        self.model = model
        given = tuple(args), dict(kwargs or {})
        errors = []
        # Columns and lists become arrays, unless the model itself uses their own methods.
        for convert in (_columns_to_arrays, _snapshot, _tables_to_arrays):
            self.arguments = jax.tree.map(convert, given, is_leaf=is_number_list)
            try:
                self.layout = sites.read_layout(self.run, predicting=predicting)
                return
            except sites.ModelError:
                raise
            except Exception as error:
                errors.append(error)
        raise sites.ModelError(explain("The model", errors[0], "its arguments")) from errors[0]

    def run(self) -> Any:
        """Call the model. In 64-bit mode its float32 data is widened, or sums would round."""
        args, kwargs = jax.tree.map(_widen, self.arguments)
        return self.model(*args, **kwargs)


class Posterior(Target):
    """What `Target.from_numpyro` returns.

    The model is traced once in each precision, on its concrete data. Evaluating the target then
    never runs NumPyro, so it is safe in any thread.
    """

    source: Source = eqx.field(static=True)

    def __init__(self, source: Source) -> None:
        self.source = source
        dim = checks.dimension(source.layout.dim)
        point = functools.partial(sites.evaluate, source.run, source.layout)
        programs = []
        for wide in (False, True):
            with jax.enable_x64(wide):
                try:
                    programs.append(Program(point, dim))
                except Exception as error:
                    if not wide:  # a model that fails in float64 alone is run in float32
                        message = explain("The model", error, "its arguments")
                        raise sites.ModelError(message) from error
        self.density, self.dim = Density(_total, tuple(programs), len(programs) == 1), dim
        self.log_normalizer = self.sampler = None
        self.name = getattr(source.model, "__name__", "model")

    @property
    def layout(self) -> sites.Layout:
        """The model's sites."""
        return self.source.layout

    @property
    def prior_and_total(self) -> Density:
        """The log density of the proper priors and of the target, from one run."""
        return Density(_prior_and_total, self.density.args, self.density.narrow)

    @property
    def improper(self) -> np.ndarray:
        """Which coordinates have no prior that can be drawn from."""
        latents = self.layout.having("latent")
        return np.concatenate([np.full(math.prod(s.free_shape), not s.proper) for s in latents])

    @property
    def coordinate_names(self) -> list[str]:
        return [
            entry_name(site.name + "_raw" * (site.name in self.layout.standardised), index)
            for site in self.layout.having("latent")
            for index in np.ndindex(site.free_shape)
        ]

    @property
    def notes(self) -> tuple[str, ...]:
        meanings = {"param": "held at their initial values", "discrete": "summed out"}
        moved = ("The target and the flow are in non-centred coordinates; the draws are not.",)
        return (
            super().notes
            + moved * self.layout.noncentred
            + tuple(
                f"These {role} sites were {meaning}: {', '.join(names)}."
                for role, meaning in meanings.items()
                if (names := [site.name for site in self.layout.having(role)])
            )
        )

    def noncentred(self) -> "Posterior | None":
        """The same posterior in non-centred coordinates, if it has any that differ."""
        layout = self.layout
        later = layout.having("latent")[1:]  # the first has nothing to depend on
        if layout.noncentred or layout.having("discrete") or not any(s.scalable for s in later):
            return None
        source = copy.copy(self.source)
        source.layout = dataclasses.replace(layout, noncentred=True)
        return Posterior(source)

    def check_flow(self, flow: Flow) -> None:
        super().check_flow(flow)
        layers = jax.tree.leaves(flow, is_leaf=lambda node: isinstance(node, Bounds))
        if any(isinstance(layer, Bounds) for layer in layers):
            raise ValueError(
                "flow has bounds, but a NumPyro target is unconstrained, so part of it would be "
                "cut off. Write a flowlib.Target on the bounded parameters themselves."
            )

    def diagnose(self) -> str:
        with self._precision():
            names = sites.non_finite(self.source.run, self.layout)
        if not names:
            return super().diagnose()
        return f"Check site {names[0]!r}: its data or parameters may be NaN or outside its support."

    def observations(self) -> dict[str, np.ndarray]:
        """The data of each observed site."""
        with self._precision():
            return sites.observations(self.source.run, self.layout)

    def constrain(self, x: ArrayLike) -> dict[str, Array]:
        """The latent and deterministic sites at points shaped (..., dim)."""
        return self._each(_sites, x)

    def pointwise_log_likelihood(self, x: ArrayLike) -> dict[str, Array]:
        """Each observation's log-likelihood at points shaped (..., dim)."""
        return self._each(_pointwise, x)

    def unconstrain(self, sites: Mapping[str, ArrayLike]) -> Array:
        latents = self.layout.having("latent")
        values = require_sites(sites, [site.name for site in latents])
        first = values[latents[0].name]
        batch = first.shape[: max(first.ndim - len(latents[0].shape), 0)]
        for site in latents:
            if values[site.name].shape != batch + site.shape:
                raise ValueError(
                    f"sites[{site.name!r}] must have shape {batch + site.shape}; "
                    f"got {values[site.name].shape}."
                )
        rows = {site.name: values[site.name].reshape(-1, *site.shape) for site in latents}
        with self._precision():
            x = _unconstrain(self.source, rows).reshape(*batch, self.dim)
        if not checks.is_traced(x) and np.isnan(x).any():
            name = self.coordinate_names[np.argwhere(np.isnan(x))[0, -1]]
            raise ValueError(f"sites gives {name} a value outside its support.")
        return x

    def prior_sampler(self) -> Callable[[Array, np.ndarray], np.ndarray]:
        """`draw(key, filler)`: a prior draw for each row, which supplies the improper entries."""

        def one(packed: Array) -> Array:
            key = jax.random.wrap_key_data(packed[:2].astype(jnp.uint32))
            return sites.draw_prior(self.source.run, self.layout, key, packed[2:])

        with self._precision():
            program = Program(one, self.dim + 2)

        def draw(key: Array, filler: np.ndarray) -> np.ndarray:
            # Words of 24 bits, which a float of either precision holds exactly.
            words = checks.generator(key).integers(2**24, size=(len(filler), 2))
            rows = np.concatenate([words, filler], axis=1)
            padded = np.resize(rows, (max(len(rows), 256), rows.shape[1]))  # one block size
            drawn = compute.map_rows(Program.__call__, program, padded, block=256)
            return np.array(drawn, float)[: len(rows)]

        return draw

    def predict(self, key: Array, draws: dict[str, np.ndarray], source: Source) -> dict[str, Any]:
        """Every site of a model other than these latents, for each of their rows."""
        for site in source.layout.having("latent"):
            if site.name in draws and draws[site.name].shape[1:] != site.shape:
                raise ValueError(
                    f"With these arguments site {site.name!r} has shape {site.shape}, but its "
                    f"draws have shape {draws[site.name].shape[1:]}. Keep its plate's size."
                )
        wanted = source.layout.having("latent", "discrete", "observed", "deterministic")

        def one(held: dict[str, Array], row: Array) -> dict[str, Array]:
            values = {name: value[row] for name, value in held.items()}
            model = handlers.substitute(_Unobserved(source.run), data=values)
            with sites.model_lock, handlers.block():
                trace = handlers.trace(
                    handlers.seed(model, jax.random.fold_in(key, row))
                ).get_trace()
            return {
                site.name: trace[site.name]["value"] for site in wanted if site.name not in held
            }

        rows = np.arange(len(next(iter(draws.values()))))
        with self._precision():
            return compute.to_host(compute.map_rows(one, jax.device_put(draws), rows))

    def _precision(self) -> Any:
        """The mode in which to run the model itself."""
        return jax.enable_x64(jax.enable_x64.value and not self.density.narrow)

    def _each(self, function: Callable[..., Any], x: ArrayLike) -> dict[str, Array]:
        points = checks.points("x", x, self.dim)
        values = compute.map_points(function, self.density.args, points, block=256)
        return {site.name: values[site.name] for site in self.layout.sites if site.name in values}


class _Unobserved(handlers.Messenger):
    """Draw observed sites afresh, in the shape of their data."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["is_observed"] and not msg["infer"].get("is_auxiliary"):
            fn, shape = msg["fn"], jnp.shape(msg["value"])
            batch = jnp.broadcast_shapes(fn.batch_shape, shape[: len(shape) - fn.event_dim])
            msg.update(fn=fn.expand(batch), value=None, is_observed=False)


def entry_name(site: str, index: tuple[int, ...]) -> str:
    """The label of one entry of a site, such as "theta[3]"."""
    return f"{site}[{', '.join(map(str, index))}]" if index else site


@functools.partial(jax.jit, static_argnums=0)
def _unconstrain(source: Source, rows: dict[str, Any]) -> Array:
    return jax.vmap(functools.partial(sites.unconstrain, source.run, source.layout))(rows)


def _run(programs: Sequence[Program], x: Array) -> dict[str, Any]:
    return programs[-1 if jax.enable_x64.value else 0](x)


def _total(x: Array, *programs: Program) -> Array:
    return _run(programs, x)["total"]


def _prior_and_total(x: Array, *programs: Program) -> tuple[Array, Array]:
    found = _run(programs, x)
    return found["prior"], found["total"]


def _sites(programs: Sequence[Program], x: Array) -> dict[str, Array]:
    return _run(programs, x)["sites"]


def _pointwise(programs: Sequence[Program], x: Array) -> dict[str, Array]:
    return _run(programs, x)["pointwise"]


def _snapshot(value: Any) -> Any:
    """A copy of mutable data, so that editing it later cannot change a target."""
    mutable = hasattr(value, "to_numpy") or isinstance(value, np.ndarray | list)
    return copy.deepcopy(value) if mutable else value


def _columns_to_arrays(value: Any) -> Any:
    column = hasattr(value, "to_numpy") and getattr(value, "ndim", 0) == 1
    return np.array(value) if column or isinstance(value, list) else _snapshot(value)


def _tables_to_arrays(value: Any) -> Any:
    return np.array(value) if hasattr(value, "to_numpy") else _columns_to_arrays(value)


def _widen(value: Any) -> Any:
    if not jax.enable_x64.value or getattr(value, "dtype", None) != np.float32:
        return value
    with jax.ensure_compile_time_eval():
        return value.astype(np.float64)
