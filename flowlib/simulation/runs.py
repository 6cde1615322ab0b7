"""The simulations that have been paid for: in memory, and in a checkpoint that outlives the run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from flowlib.runtime import checks
from flowlib.simulation.context import Layout
from flowlib.simulation.truncation import Prior
from flowlib.storage import format as files

COMPARED_RUNS = 64  # at whose θ a checkpoint's prior is compared with the one given

Data = Any  # many observations: an array, or a tuple or dict of arrays
Guess = tuple[np.ndarray, float]  # draws of a round's posterior, and how much it was widened


class Simulations(NamedTuple):
    """Finished runs of a simulator, which `fit_sequential` takes back as `simulations=`."""

    theta: np.ndarray
    """Each run's parameters, shaped (runs, dim)."""
    x: Data
    """Each run's data, with NaN where it failed."""


class Plan(NamedTuple):
    """The options that decide which θ a study draws, and in what order."""

    seed: np.ndarray
    num_simulations: int
    num_rounds: int
    batch_size: int


class Runs:
    """Every finished run for one prior and one observation, and the rounds' posteriors so far.

    With a `path`, they start as those in that checkpoint, which is rewritten after every change.
    """

    def __init__(
        self, prior: Prior, layout: Layout, observed: np.ndarray, plan: Plan, path: Path | None
    ) -> None:
        self.prior, self.layout, self.observed = prior, layout, observed
        self.plan, self.path = plan, path
        self.theta, self.rows = np.zeros((0, prior.dim)), np.zeros((0, layout.width))
        self.guesses: list[Guess] = []
        self.inherited = 0
        """How many of the first runs this plan did not draw: they were given, or another's."""
        if path is not None and path.exists():
            self._read(path)

    @property
    def simulations(self) -> Simulations:
        return Simulations(self.theta, self.layout.join(self.rows))

    def inherit(self, given: object) -> None:
        """Add runs from elsewhere, but for those that are here already."""
        theta, rows = self._checked(given)
        known = {row.tobytes() for row in np.hstack([self.theta, self.rows])}
        is_new = [row.tobytes() not in known for row in np.hstack([theta, rows])]
        if any(is_new):
            self.theta = np.concatenate([self.theta, theta[is_new]])
            self.rows = np.concatenate([self.rows, rows[is_new]])
            self.inherited, self.guesses = len(self.theta), []

    def add(self, theta: np.ndarray, rows: np.ndarray) -> None:
        """Keep a batch that has just been simulated."""
        self.theta = np.concatenate([self.theta, theta])
        self.rows = np.concatenate([self.rows, rows])
        self.write()

    def write(self) -> None:
        if self.path is None:
            return
        tree = {
            **self.simulations._asdict(),
            "observed": self.observed,
            "bounds": np.array(self.prior.bounds),
            "log_prior": self._log_prior(self.theta),
            "plan": files.digest(tuple(self.plan)),
            "inherited": self.inherited,
            "guesses": self.guesses,
        }
        files.save_tree(self.path, tree, "simulations")

    def _read(self, path: Path) -> None:
        try:
            label, tree, _ = files.load_tree(path, ("simulations", "tree"))
        except (files.FileFormatError, IsADirectoryError) as error:
            raise ValueError(f"checkpoint cannot be used: {error}") from None
        if not len(tree["theta" if label == "simulations" else "arrays"]):
            return  # a checkpoint with no work in it is taken over
        if label == "tree":
            return self._read_format_2(path, tree)
        if not np.array_equal(tree.get("observed"), self.observed):
            raise ValueError(_other(path, "this observation"))
        is_alike = np.array_equal(tree["bounds"], self.prior.bounds) and np.allclose(
            tree["log_prior"], self._log_prior(tree["theta"]), rtol=1e-5, atol=1e-5
        )
        if not is_alike:
            raise ValueError(_other(path, "this prior"))
        self.theta, self.rows = self._checked((tree["theta"], tree["x"]))
        if tree["plan"] == files.digest(tuple(self.plan)):
            self.inherited, self.guesses = tree["inherited"], tree["guesses"]
        else:
            self.inherited = len(self.theta)

    def _read_format_2(self, path: Path, tree: dict[str, Any]) -> None:
        """Format 2 kept one digest of the question and the plan, so neither can have changed."""
        prior_draws = self.prior.sample(np.random.default_rng(0), 8).astype(np.float32)
        seed, *sizes = self.plan
        found = in_format_2(tree)
        if found is None:
            raise ValueError(f"checkpoint {path} is not one of fit_sequential. Give another path.")
        if tree["run"] != files.digest(("", (seed, prior_draws, self.observed, *sizes))):
            raise ValueError(
                f"{_other(path, 'these same arguments')} If the prior and the observation are "
                "the same, keep its runs by passing simulations=flowlib.load(old_path)."
            )
        self.theta, self.rows = found
        self.guesses = [step for step in tree["arrays"] if not np.ndim(step[1])]

    def _log_prior(self, theta: np.ndarray) -> np.ndarray:
        return self.prior.log_prob(theta[:COMPARED_RUNS]) if len(theta) else np.zeros(0)

    def _checked(self, given: object) -> tuple[np.ndarray, np.ndarray]:
        """A user's θ and x, as two matrices."""
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise TypeError("simulations must be a pair (theta, x), such as fit.simulations.")
        theta = np.asarray(checks.finite("theta in simulations", given[0]), float)
        theta = theta[:, None] if theta.ndim == 1 and self.prior.dim == 1 else theta
        if theta.ndim != 2 or theta.shape[1] != self.prior.dim:
            raise ValueError(
                f"theta in simulations must have shape (runs, {self.prior.dim}), as the prior's "
                f"draws have; got {theta.shape}."
            )
        if not len(theta):
            return theta, np.zeros((0, self.layout.width))
        rows = self._rows_of(given[1])
        if len(rows) != len(theta):
            raise ValueError(f"simulations has {len(theta)} rows of theta, but {len(rows)} of x.")
        return theta, rows

    def _rows_of(self, x: ArrayLike) -> np.ndarray:
        is_flat = isinstance(x, np.ndarray) and x.shape[1:] == (self.layout.width,)
        return np.asarray(checks.floats("x", x), float) if is_flat else self.layout.read(x).rows


def read_observation(observed: Data) -> tuple[Layout, np.ndarray]:
    """How an observation is laid out, and its numbers."""

    def one_row(array: Any) -> np.ndarray:
        return np.asarray(checks.finite("observed", array))[None]

    if isinstance(observed, Mapping):
        batch: Any = {name: one_row(array) for name, array in observed.items()}
    else:
        batch = tuple(map(one_row, observed)) if isinstance(observed, tuple) else one_row(observed)
    layout = Layout.of(batch, 1)
    return layout, layout.read(batch).rows[0]


def in_format_2(tree: Any) -> Simulations | None:
    """The runs in a checkpoint of format 2, with each one's data as a flat row.

    It lists steps: a batch as its θ and x, and a round's posterior as its draws and a number.
    """
    steps = tree.get("arrays", ()) if isinstance(tree, dict) else ()
    pairs = [step for step in steps if isinstance(step, tuple) and len(step) == 2]
    batches = [pair for pair in pairs if all(getattr(own, "ndim", 0) == 2 for own in pair)]
    return Simulations(*map(np.concatenate, zip(*batches, strict=True))) if batches else None


def _other(path: Path, what: str) -> str:
    return f"checkpoint {path} was not written by a run with {what}. Give another path."
