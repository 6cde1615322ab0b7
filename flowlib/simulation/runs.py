"""The finished simulations of `fit_sequential`: in memory, and in a checkpoint.

A *run* is one simulation: a θ, and the x that the simulator gave for it. Runs may be costly, so
none is ever thrown away.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flowlib.runtime import checks
from flowlib.simulation.context import Data, Layout
from flowlib.simulation.truncation import Prior
from flowlib.storage import format as files

# A file cannot hold a prior. It holds the prior's bounds, and its density at this many of the runs.
NUM_COMPARED_RUNS = 64


class Simulations(NamedTuple):
    """Finished runs of a simulator, which `fit_sequential` takes back as `simulations=`."""

    theta: np.ndarray
    """Each run's parameters, shaped (runs, dim)."""
    x: Data
    """Each run's data, with NaN where it failed."""


class Plan(NamedTuple):
    """The options that decide which θ a study draws, and in what order."""

    seed: np.ndarray
    """Derived from the user's key."""
    num_simulations: int
    num_rounds: int
    batch_size: int
    """The most runs in one call of the simulator."""


class RoundPosterior(NamedTuple):
    """The posterior after a round that is not the last, from which the next region is made."""

    draws: np.ndarray
    widened: float
    """The factor by which its fit was widened, which is `Committee.spread`."""


class Runs:
    """Every finished run for one prior and one observation, and the rounds' posteriors so far.

    With a `path`, they start as those in that checkpoint, which is rewritten after every batch.
    """

    theta: np.ndarray
    """Each run's parameters, shaped (runs, dim)."""
    rows: np.ndarray
    """Each run's data, flattened."""
    posteriors: list[RoundPosterior]
    """One for each finished round, so that a resumed study need not train them again."""
    num_inherited: int
    """How many of the first runs were passed in by the user, or drawn under another plan."""

    def __init__(
        self, prior: Prior, layout: Layout, observed: np.ndarray, plan: Plan, path: Path | None
    ) -> None:
        self.prior = prior
        self.layout = layout
        self.observed = observed
        self.plan = plan
        self.path = path

        self.theta = np.zeros((0, prior.dim))
        self.rows = np.zeros((0, layout.width))
        self.posteriors = []
        self.num_inherited = 0
        if path is not None and path.exists():
            self._read(path)

    @property
    def simulations(self) -> Simulations:
        return Simulations(self.theta, self.layout.join(self.rows))

    def inherit(self, given: object) -> None:
        """Add the runs of a `simulations` argument, except those that are here already."""
        theta, rows = self._as_matrices(given)
        known = {run.tobytes() for run in np.hstack([self.theta, self.rows])}
        is_new = [run.tobytes() not in known for run in np.hstack([theta, rows])]
        if any(is_new):
            self._append(theta[is_new], rows[is_new])
            self.num_inherited = len(self.theta)
            self.posteriors = []  # they were fitted without the new runs

    def add(self, theta: np.ndarray, rows: np.ndarray) -> None:
        """Keep a batch that has just been simulated."""
        self._append(theta, rows)
        self.write()

    def write(self) -> None:
        """Replace the checkpoint, if there is one. These keys are its format."""
        if self.path is None:
            return
        tree = {
            **self.simulations._asdict(),
            "observed": self.observed,
            "bounds": np.array(self.prior.bounds),
            "log_prior": self._log_prior(self.theta),
            "plan": files.digest(self.plan),
            "inherited": self.num_inherited,
            "guesses": self.posteriors,
        }
        files.save_tree(self.path, tree, "simulations")

    def _append(self, theta: np.ndarray, rows: np.ndarray) -> None:
        self.theta = np.concatenate([self.theta, theta])
        self.rows = np.concatenate([self.rows, rows])

    def _read(self, path: Path) -> None:
        try:
            contents = files.load_tree(path, ("simulations", "tree"))
        except (files.FileFormatError, IsADirectoryError) as error:
            raise ValueError(f"checkpoint cannot be used: {error}") from None

        # A checkpoint with no work in it belongs to no study, and is taken over.
        tree = contents.tree
        if contents.label == "tree":
            if len(tree["arrays"]):
                self._read_format_2(path, tree)
            return
        if not len(tree["theta"]):
            return

        if not np.array_equal(tree.get("observed"), self.observed):
            raise ValueError(_refusal(path, "this observation"))
        has_same_prior = np.array_equal(tree["bounds"], self.prior.bounds) and np.allclose(
            tree["log_prior"], self._log_prior(tree["theta"]), rtol=1e-5, atol=1e-5
        )
        if not has_same_prior:
            raise ValueError(_refusal(path, "this prior"))

        self.theta, self.rows = self._as_matrices((tree["theta"], tree["x"]))
        if tree["plan"] == files.digest(self.plan):
            self.num_inherited = tree["inherited"]
            self.posteriors = [RoundPosterior(*saved) for saved in tree["guesses"]]
        else:
            self.num_inherited = len(self.theta)

    def _read_format_2(self, path: Path, tree: dict[str, Any]) -> None:
        """Format 2 has one digest of the prior, the observation and the plan, so all must match."""
        simulations = in_format_2(tree)
        if simulations is None:
            raise ValueError(f"checkpoint {path} is not one of fit_sequential. Give another path.")

        prior_draws = self.prior.sample(np.random.default_rng(0), 8).astype(np.float32)
        seed, *sizes = self.plan
        settings = (seed, prior_draws, self.observed, *sizes)
        if tree["run"] != files.digest(("", settings)):
            raise ValueError(
                f"{_refusal(path, 'these same arguments')} If the prior and the observation are "
                "the same, keep its runs by passing simulations=flowlib.load(old_path)."
            )

        self.theta = simulations.theta
        self.rows = np.asarray(simulations.x)
        self.posteriors = [
            RoundPosterior(theta, second) for theta, second in tree["arrays"] if not np.ndim(second)
        ]

    def _log_prior(self, theta: np.ndarray) -> np.ndarray:
        if not len(theta):
            return np.zeros(0)
        return self.prior.log_prob(theta[:NUM_COMPARED_RUNS])

    def _as_matrices(self, given: object) -> tuple[np.ndarray, np.ndarray]:
        """A pair (θ, x) as two matrices, after checking it."""
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise TypeError("simulations must be a pair (theta, x), such as fit.simulations.")
        given_theta, x = given

        dim = self.prior.dim
        theta = np.asarray(checks.finite("theta in simulations", given_theta), float)
        if theta.ndim == 1 and dim == 1:
            theta = theta[:, None]
        if theta.ndim != 2 or theta.shape[1] != dim:
            raise ValueError(
                f"theta in simulations must have shape (runs, {dim}), as the prior's draws have; "
                f"got {theta.shape}."
            )
        if not len(theta):
            return theta, np.zeros((0, self.layout.width))

        # The runs that are loaded from a checkpoint of format 2 come flattened.
        if isinstance(x, np.ndarray) and x.shape[1:] == (self.layout.width,):
            rows = np.asarray(checks.floats("x", x), float)
        else:
            rows = np.asarray(self.layout.read(x).rows)
        if len(rows) != len(theta):
            raise ValueError(f"simulations has {len(theta)} rows of theta, but {len(rows)} of x.")
        return theta, rows


def read_observation(observed: Data) -> tuple[Layout, np.ndarray]:
    """How an observation is laid out, and its numbers as one vector."""

    def with_batch_axis(array: object) -> np.ndarray:
        return np.asarray(checks.finite("observed", array))[None]

    batch: Data
    if isinstance(observed, Mapping):
        batch = {name: with_batch_axis(array) for name, array in observed.items()}
    elif isinstance(observed, tuple):
        batch = tuple(with_batch_axis(array) for array in observed)
    else:
        batch = with_batch_axis(observed)

    layout = Layout.of(batch, num_rows=1)
    rows = np.asarray(layout.read(batch).rows)
    return layout, rows[0]


def in_format_2(tree: object) -> Simulations | None:
    """The runs in a checkpoint of format 2, with each one's data flattened. None if it has none.

    Such a file lists pairs in the order in which they were made. A batch of runs is a pair of
    matrices, θ and x. A round's posterior is a pair of its draws and a number.
    """
    if not isinstance(tree, dict):
        return None

    batches = []
    for entry in tree.get("arrays", ()):
        match entry:
            case tuple((np.ndarray(ndim=2), np.ndarray(ndim=2))):
                batches.append(entry)
    if not batches:
        return None

    theta, x = zip(*batches, strict=True)
    return Simulations(np.concatenate(theta), np.concatenate(x))


def _refusal(path: Path, what: str) -> str:
    return f"checkpoint {path} was not written by a run with {what}. Give another path."
