"""A NumPyro model together with its data, as people pass it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.infer.util import compute_log_probs

from flowlib.models import conversions, guards, reparams, row_loop, sites
from flowlib.models.arguments import Arguments, Path
from flowlib.models.errors import ModelError
from flowlib.models.program import Program, shape_of
from flowlib.models.sites import Role
from flowlib.runtime import precision

MAX_SINGLE_TRIALS = 16  # of converting, or restoring, one argument at a time

Built = TypeVar("Built")

Quantity = Literal["terms", "entries", "deterministic", "observed", "parameters"]
"""The name of a result of `Model.reference`."""

BySite = Callable[..., dict[str, Array]]
"""A traceable function that gives an array for each site."""

Rewrite = Callable[[BySite], BySite]
"""Changes what some of JAX's operations do inside a function, as `jaxprs.rewritten` does."""


class Model:
    """A model, its arguments and its sites.

    A model that runs in NumPyro need not run in float64, or with its data in any one form. So a
    `Model` finds by trial how to call it, and changes as little as it can.

    Args:
        function: The NumPyro model.
        arguments: What to call it with.
        predicting: Whether it is only to be run forward, and so needs no density to sample.

    Attributes:
        name: The function's name.
        layout: Its sites.
        given: The arguments as the user gave them.
        converted: The lists, columns and tables that the model could use only as arrays.
        arguments: The arguments after those conversions.
        on_device: Whether the model needs its NumPy arrays as JAX arrays.
        fixes_float32: Whether it sets the type float32 somewhere, and so fails in float64.
    """

    def __init__(
        self, function: Callable[..., object], arguments: Arguments, *, predicting: bool = False
    ) -> None:
        if not callable(function):
            kind = type(function).__name__
            raise TypeError(f"model must be a NumPyro model function; got {kind}.")
        conversions.keep_conversions_apart()

        self.function = function
        self.name = str(getattr(function, "__name__", "model"))
        self.given = arguments
        self.predicting = predicting
        self.converted: list[Path] = []
        self._traces: dict[Hashable, Any] = {}
        try:
            self._read(converted=[])
        except ModelError as error:
            self._read_with_conversions(error)
            self._undo_needless_conversions()

    def run(self) -> object:
        """Call the model."""
        return self._call(self.arguments, self.on_device)

    def named_arguments(self) -> Arguments:
        """The arguments as the user gave them, but by keyword, so that messages can name them."""
        return self.given.named(self.function)

    def precision(self) -> contextlib.AbstractContextManager[object]:
        """The mode in which to trace the model: float64, unless it fixes float32 somewhere."""
        return jax.enable_x64(not self.fixes_float32)

    def substituted(self, values: Mapping[str, Array]) -> sites.Run:
        """The model with these sites held at these values."""
        # NumPyro hands a scan its values in the order of its steps.
        in_step_order = {
            name: value[::-1] if self.layout[name].scan < 0 else value
            for name, value in values.items()
        }
        return handlers.substitute(self.run, data=in_step_order)

    def examples(self, *roles: Role) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes and types of the sites that have these roles, for tracing a function."""
        return {
            site.name: shape_of(site.shape, int if site.role == "discrete" else float)
            for site in self.layout.having(*roles)
        }

    def traced(self, build: Callable[..., Built], *args: object) -> Built:
        """`build(model, *args)`, which is made once for each precision and pytree structure."""
        key = build, precision.is_float64(), jax.tree.structure(args)
        if key not in self._traces:  # what is already there need not wait for the lock
            with sites.model_lock:
                if key not in self._traces:
                    self._traces[key] = build(self, *args)
        return self._traces[key]

    def read_again(self) -> "Model":
        """The same function and arguments, with nothing traced yet."""
        return Model(self.function, self.given, predicting=self.predicting)

    # The model as NumPyro itself evaluates it.

    @property
    def reference(self) -> Program:
        """The model as a function of the value of every latent, discrete or not.

        It has no reparameterisation and no enumeration, so flowlib's density is checked against it.
        Each of its results is a dict by site:

        - "terms": the site's term of the log joint density.
        - "entries": that term, before it is summed over the site's entries.
        - "deterministic": the value of a deterministic site.
        - "observed": the data of an observed site.
        - "parameters": the parameters of a latent's prior that a reparameterisation could use.
        """
        with self.precision():
            return self.traced(Model._trace_reference)

    def evaluate(
        self, wanted: Quantity, values: Mapping[str, np.ndarray], rewrite: Rewrite | None = None
    ) -> dict[str, np.ndarray]:
        """One result of `reference` for each row of the values, with sites in the model's order.

        Args:
            wanted: Which result.
            values: Every latent, with one row for each evaluation.
            rewrite: A change to make to the computation first.
        """
        shapes = self.reference.code.results[wanted]
        width = sum(shape.size for shape in jax.tree.leaves(shapes))
        with self.precision():
            function = _evaluator(wanted, rewrite)
            found = row_loop.map_rows(function, self.reference, dict(values), width=width)

        # JAX has sorted the names.
        in_order = {site.name: found[site.name] for site in self.layout.sites if site.name in found}
        return in_order | found

    def log_joint(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """NumPyro's log joint density for each row of the values."""
        terms = self.evaluate("terms", values)
        return np.sum(list(terms.values()), axis=0, dtype=float)

    def depending_on(self, wanted: Quantity, *roles: Role) -> set[str]:
        """The sites for which a result of `reference` depends on a site with one of these roles."""
        latents = self.layout.having("latent", "discrete")
        has_role = {site.name: site.role in roles for site in latents}
        depends = self.reference.dependent(wanted, has_role)
        return {name for name, flags in depends.items() if any(jax.tree.leaves(flags))}

    def observations(self) -> dict[str, np.ndarray]:
        """The data of each observed site, leaving out any that are computed from latents."""
        arbitrary_row = {
            name: np.ones((1, *example.shape), example.dtype)
            for name, example in self.examples("latent", "discrete").items()
        }
        computed = self.depending_on("observed", "latent", "discrete")
        observed = self.evaluate("observed", arbitrary_row)
        return {name: rows[0] for name, rows in observed.items() if name not in computed}

    def _trace_reference(self) -> Program:
        return Program(self._reference_results, self.examples("latent", "discrete"))

    def _reference_results(self, values: dict[str, Array]) -> dict[str, object]:
        with sites.model_lock, handlers.block():
            run = sites.prepared(self.substituted(values))
            entries, messages = compute_log_probs(run, (), {}, {}, sum_log_prob=False)

        observed = self.layout.names("observed")
        latents = self.layout.names("latent")
        return {
            "deterministic": sites.deterministic_values(messages),
            "terms": {name: jnp.sum(term).astype(float) for name, term in entries.items()},
            "entries": {name: jnp.asarray(term, float) for name, term in entries.items()},
            "observed": {name: messages[name]["value"] for name in observed},
            "parameters": {name: reparams.parameters(messages[name]["fn"]) for name in latents},
        }

    # Finding how to call the model.

    def _call(self, arguments: Arguments, on_device: bool) -> object:
        args, kwargs = arguments.for_tracing(on_device)
        return self.function(*args, **kwargs)

    def _read(self, converted: list[Path]) -> None:
        """Find the sites, with these arguments converted. If that fails, nothing changes."""
        arguments = self.given.converted(converted)
        errors = []
        for fixes_float32, on_device in itertools.product((False, True), repeat=2):
            run = functools.partial(self._call, arguments, on_device)
            try:
                with jax.enable_x64(not fixes_float32):
                    self.layout = sites.read_layout(run, predicting=self.predicting)
            except ModelError as error:
                errors.append(error)
                continue

            self.arguments = arguments
            self.converted = converted
            self.fixes_float32 = fixes_float32
            self.on_device = on_device
            return
        raise errors[0]

    def _read_with_conversions(self, original_error: ModelError) -> None:
        """For a model that fails on its arguments as given, try it with some of them as arrays."""
        values = self.given.values()
        convertible = tuple(self.given.convertible())
        all_but_tables = tuple(
            path for path in convertible if getattr(values[path], "ndim", 1) == 1
        )
        one_at_a_time = [(path,) for path in convertible[:MAX_SINGLE_TRIALS]]
        trials = dict.fromkeys([all_but_tables, convertible, *one_at_a_time])  # without repeats

        errors = []
        for paths in filter(None, trials):
            try:
                self._read(list(paths))
            except ModelError as error:
                errors.append(error)
            else:
                return

        if errors and str(errors[0]) != str(original_error):
            raise ModelError(
                f"{original_error} With lists and columns as arrays: {errors[0]}"
            ) from original_error
        raise original_error

    def _undo_needless_conversions(self) -> None:
        """Restore each converted argument that the model can use as it was given."""
        if len(self.converted) == 1:
            return
        for path in self.converted[:MAX_SINGLE_TRIALS]:
            with contextlib.suppress(ModelError):
                self._read([other for other in self.converted if other != path])


@functools.cache
def _evaluator(wanted: Quantity, rewrite: Rewrite | None) -> BySite:
    """The same function object for the same arguments, since it is the key of its compilation."""

    def evaluate(program: Program, values: dict[str, Array]) -> dict[str, Array]:
        function: BySite = guards.with_guards(lambda values: program(wanted, values))
        if rewrite is not None:
            function = rewrite(function)
        return function(values)

    return evaluate
