"""A NumPyro model together with its data, as people pass it."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer.util import compute_log_probs

from flowlib.models import charts, conversions, guards, sequential, sites
from flowlib.models.arguments import Arguments, Path
from flowlib.models.errors import ModelError
from flowlib.models.program import Program, shape_of
from flowlib.runtime import precision

T = TypeVar("T")
MAX_RESTORED = 16  # converted arguments that are tried again, one by one, as they were given


class Model:
    """A model, its arguments and its sites."""

    def __init__(self, function: Any, arguments: Arguments, *, predicting: bool = False) -> None:
        if not callable(function):
            kind = type(function).__name__
            raise TypeError(f"model must be a NumPyro model function; got {kind}.")
        conversions.keep_conversions_apart()
        self.function, self.given, self.predicting = function, arguments, predicting
        self.name = str(getattr(function, "__name__", "model"))
        self.converted: list[Path] = []
        """The lists, columns and tables that the model could use only as arrays."""
        self._traces: dict[Any, Any] = {}
        try:
            self._read([])
        except ModelError as error:
            self._read_converted(error)

    def run(self) -> Any:
        """Call the model."""
        args, kwargs = self.arguments.for_tracing(self.on_device)
        return self.function(*args, **kwargs)

    def precision(self) -> Any:
        """The mode in which to trace the model: float64, unless it fixes float32 somewhere."""
        return jax.enable_x64(not self.narrow)

    def substituted(self, values: Mapping[str, Any]) -> sites.Run:
        """The model with these sites held at these values."""
        # NumPyro hands a scan its values in the order of its steps.
        ordered = {k: v[::-1] if self.layout[k].scan < 0 else v for k, v in values.items()}
        return handlers.substitute(self.run, data=ordered)

    def examples(self, *roles: str) -> dict[str, Any]:
        """The shapes of the values of the sites that have these roles."""
        return {
            site.name: shape_of(site.shape, int if site.role == "discrete" else float)
            for site in self.layout.having(*roles)
        }

    def traced(self, build: Callable[..., T], *args: Any) -> T:
        """`build(model, *args)`, which is made once for each precision and kind of arguments."""
        key = build, precision.is_float64(), jax.tree.structure(args)
        if key not in self._traces:  # what is already there need not wait for the lock
            with sites.model_lock:
                if key not in self._traces:
                    self._traces[key] = build(self, *args)
        return self._traces[key]

    @property
    def reference(self) -> Program:
        """NumPyro's own reading of the model, given a value for every latent, discrete or not.

        It gives the log density's "terms" by site and those terms' "entries", the "deterministic"
        sites, the "observed" data, and the "parameters" that a chart could use.
        """
        with self.precision():
            return self.traced(Model._trace_reference)

    def read_again(self) -> "Model":
        """The same function and arguments, with nothing traced yet."""
        return Model(self.function, self.given, predicting=self.predicting)

    def evaluate(self, wanted: str, values: Mapping[str, np.ndarray], rules: Any = None) -> Any:
        """One result of `reference` for each row of the values, under any rewriting `rules`."""
        width = sum(leaf.size for leaf in jax.tree.leaves(self.reference.code.results[wanted]))
        with self.precision():
            function = _evaluator(wanted, rules)
            found = sequential.map_rows(function, self.reference, dict(values), width=width)
        order = [site.name for site in self.layout.sites if site.name in found]
        return {name: found[name] for name in dict.fromkeys([*order, *found])}

    def log_joint(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """NumPyro's own log density for each row of the values."""
        return np.sum(list(self.evaluate("terms", values).values()), axis=0, dtype=float)

    def depending_on(self, wanted: str, *roles: str) -> set[str]:
        """The sites for which a result of `reference` depends on a site with one of these roles."""
        flags = {s.name: s.role in roles for s in self.layout.having("latent", "discrete")}
        found = self.reference.dependent(wanted, flags)
        return {name for name, depends in found.items() if any(jax.tree.leaves(depends))}

    def observations(self) -> dict[str, np.ndarray]:
        """The data of each observed site, leaving out any that are computed from latents."""
        examples = self.examples("latent", "discrete")
        values = {name: np.ones((1, *e.shape), e.dtype) for name, e in examples.items()}
        computed = self.depending_on("observed", "latent", "discrete")
        found = self.evaluate("observed", values)
        return {name: data[0] for name, data in found.items() if name not in computed}

    def _trace_reference(self) -> Program:
        return Program(self._as_numpyro, self.examples("latent", "discrete"))

    def _as_numpyro(self, values: dict[str, Any]) -> dict[str, Any]:
        with sites.model_lock, handlers.block():
            run = sites.prepared(self.substituted(values))
            entries, messages = compute_log_probs(run, (), {}, {}, sum_log_prob=False)
        having = self.layout.having
        deterministic: dict[str, Any] = {}
        for message in messages.values():
            if message["type"] == "deterministic":
                deterministic |= sites.arrays(message)
        return {
            "terms": {name: jnp.sum(term).astype(float) for name, term in entries.items()},
            "entries": {name: jnp.asarray(term, float) for name, term in entries.items()},
            "deterministic": deterministic,
            "observed": {site.name: messages[site.name]["value"] for site in having("observed")},
            "parameters": {
                site.name: charts.parameters(messages[site.name]["fn"]) for site in having("latent")
            },
        }

    def _read(self, converted: list[Path]) -> None:
        """Find the sites, with these arguments converted. If that fails, nothing changes."""
        arguments, errors = self.given.converted(converted), []

        def run(on_device: bool) -> Any:
            args, kwargs = arguments.for_tracing(on_device)
            return self.function(*args, **kwargs)

        for narrow, on_device in itertools.product((False, True), repeat=2):
            try:
                with jax.enable_x64(not narrow):
                    own = functools.partial(run, on_device)
                    self.layout = sites.read_layout(own, predicting=self.predicting)
            except ModelError as error:
                errors.append(error)
            else:
                self.arguments, self.converted = arguments, converted
                self.narrow, self.on_device = narrow, on_device
                return
        raise errors[0]

    def _read_converted(self, error: ModelError) -> None:
        """For a model that fails on its arguments as given: convert as few as will do."""
        every = self.given.convertible()
        values = self.given.values()
        columns = [path for path in every if getattr(values[path], "ndim", 1) == 1]
        attempts = [columns, every, *([path] for path in every[:MAX_RESTORED])]
        errors = [error]
        for attempt in dict.fromkeys(tuple(paths) for paths in attempts if paths):
            try:
                self._read(list(attempt))
                break
            except ModelError as later:
                errors.append(later)
        else:
            if len(errors) > 1 and str(errors[1]) != str(error):
                raise ModelError(
                    f"{error} With lists and columns as arrays: {errors[1]}"
                ) from error
            raise error
        for path in self.converted[:MAX_RESTORED] if len(self.converted) > 1 else ():
            try:
                self._read([other for other in self.converted if other != path])
            except ModelError:
                continue


@functools.cache
def _evaluator(wanted: str, rules: Any) -> Callable[..., Any]:
    """One function for each result, since the function is the key of its compilation."""

    def evaluate(program: Program, values: Any) -> Any:
        run = guards.contained(lambda values: program(wanted, values))
        return run(values) if rules is None else rules(run)(values)

    return evaluate
