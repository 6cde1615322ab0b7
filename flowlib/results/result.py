"""What every sampler returns."""

import dataclasses
import functools
import importlib
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from flowlib.flows import Flow
from flowlib.results import clusters, interop, modes
from flowlib.results.entries import Labels
from flowlib.results.modes import Mode
from flowlib.results.problems import Problem, chain_problems, rounding_problems
from flowlib.results.statistics import Convergence, convergence
from flowlib.results.summary import ROWS_PER_SITE, Summary, data_frame, site_table
from flowlib.runtime import checks
from flowlib.targets import signature
from flowlib.targets.base import Target, check_target
from flowlib.targets.posterior import Description, Sites
from flowlib.targets.signature import Signature

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

    from flowlib.results.plotting import Names, Truths

MAX_CHAINS = 1024
WORKING_SPACE = 2000  # numbers that a sampler holds for each coordinate of each chain
# For each method, the module whose `extend` makes more draws. Samplers build results, and so they
# cannot be imported here.
SAMPLERS = {
    "NUTS": "flowlib.sampling.hamiltonian",
    "NeuTra": "flowlib.sampling.hamiltonian",
    "infer": "flowlib.inference.outcome",
}

PlainData = dict[str, Any]  # arrays, flows, numbers and text, in dicts and tuples


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result:
    """Draws, the checks on them, and what they cost. Every array is NumPy's.

    It prints as a table, in a terminal and in a notebook. `flowlib.save` keeps it.
    """

    method: str
    target: Any
    """The `Target` whose points the draws are. None if the result was loaded without it."""
    flow: Flow | None
    unconstrained: np.ndarray
    """The draws as points of the target, shaped (chain, draw, dim)."""
    stats: dict[str, np.ndarray]
    """The sampler's statistics, each shaped (chain, draw), under ArviZ's names."""
    num_gradients: int
    """Gradients of the target, with warm-up and any search. Three plain densities count as one."""
    chains: PlainData
    """Where the chains are and how they move, from which `extend` goes on."""
    description: Description
    seed: int
    """Of the draws of any discrete sites."""
    findings: tuple[Problem, ...] = ()
    """The problems that the sampler itself found. Read `problems`, which has them all."""
    notes: tuple[str, ...] = ()
    log_evidence: float | None = None
    log_evidence_error: float | None = None
    stages: PlainData = dataclasses.field(default_factory=dict)
    """A record of each of `infer`'s stages. What it holds can differ between versions."""
    copies: int = 1
    """How many times the model's symmetries repeat each mode."""
    folded: "Result | None" = None
    """If there are several copies, the same draws all moved into one of them."""
    stored: Sites | None = None
    """The sites as they were saved, which stand in for the model."""
    signature: Signature | None = None
    """How to know the target again, if the result is without it."""

    @staticmethod
    def empty(
        rng: np.random.Generator,
        method: str,
        target: Target,
        flow: Flow | None,
        num_chains: int,
        num_gradients: int,
        notes: tuple[str, ...],
    ) -> "Result":
        """A result with no draws yet."""
        x, seed = np.zeros((num_chains, 0, target.dim)), int(rng.integers(2**32))
        description = target.describe()
        return Result(method, target, flow, x, {}, num_gradients, {}, description, seed, (), notes)

    def lengthened(
        self, x: np.ndarray, stats: Mapping[str, np.ndarray], **changes: Any
    ) -> "Result":
        """This result with more draws at the end of each chain."""
        joined = {
            name: np.concatenate([self.stats.get(name, new[:, :0]), new], axis=1)
            for name, new in stats.items()
        }
        x = np.concatenate([self.unconstrained, x], axis=1) if self.unconstrained.size else x
        return dataclasses.replace(self, unconstrained=x, stats=joined, stored=None, **changes)

    def refolded(self, x: np.ndarray, sites: Sites | None = None) -> "Result":
        """This result with x as its draws, which are its own moved into one symmetric copy."""
        return dataclasses.replace(self, unconstrained=x, stored=sites, folded=None, copies=1)

    @property
    def samples(self) -> dict[str, np.ndarray]:
        """Each site's draws, constrained and shaped (chain, draw, *site shape)."""
        return self.sites.values

    @functools.cached_property
    def sites(self) -> Sites:
        """The values behind `samples`, which are computed when first asked for."""
        if self.stored is not None:
            return self.stored
        return self.target.sites(self.unconstrained, self.seed)

    @functools.cached_property
    def diagnostics(self) -> dict[str, Convergence]:
        """R-hat and the bulk and tail effective sample sizes of each site."""
        return {name: self._convergence(name) for name in self.samples}

    @property
    def r_hat(self) -> dict[str, np.ndarray]:
        """Rank-normalised split R-hat of each site; NaN for a constant entry."""
        return {name: found.r_hat for name, found in self.diagnostics.items()}

    @property
    def ess(self) -> dict[str, np.ndarray]:
        """Bulk effective sample size of each site; NaN for a constant entry."""
        return {name: found.ess_bulk for name, found in self.diagnostics.items()}

    @property
    def min_ess(self) -> float:
        """The least bulk effective sample size of any continuous entry, or 0 if none varies.

        Symmetric copies are folded together, since moving between them is free.
        """
        checked = (self.folded or self)._checked
        every = np.concatenate([found.ess_bulk.ravel() for found in checked.values()])
        return 0.0 if np.isnan(every).all() else float(np.nanmin(every))

    @property
    def num_divergences(self) -> int:
        """How many transitions diverged after warm-up."""
        return int(self.stats["diverging"].sum())

    @functools.cached_property
    def problems(self) -> list[Problem]:
        """Every check that failed. Empty means that none did."""
        own = self.folded or self
        found = [*self.findings, *chain_problems(own.samples, own._checked, own.unconstrained)]
        return found + (rounding_problems(own.sites.rounded) if own.sites.rounded else [])

    @functools.cached_property
    def modes(self) -> list[Mode]:
        """The modes, heaviest first, found in all coordinates jointly."""
        own = self.folded or self
        chains, draws, _ = own.unconstrained.shape
        x = clusters.cut_at_gaps(
            np.concatenate(own.unconstrained), self.description.coordinate_periods
        )
        groups = self.stats.get("component", np.repeat(np.arange(chains), draws))
        found = clusters.label_modes(x, groups.ravel()).reshape(chains, draws)
        return modes.from_labels(found, self.copies, own.samples, self.description)

    def points_of(self, target: Target) -> np.ndarray:
        """The draws as points of `target`, which may be this model in other coordinates."""
        if target is self.target or target.posterior is None:
            return self.unconstrained
        with jax.enable_x64(True):
            return np.asarray(target.unconstrain(self.samples))

    def summary(
        self, labels: Labels | None = None, *, max_entries: int | None = ROWS_PER_SITE
    ) -> Summary:
        """The verdict, the modes and the sites: text that also shows as HTML in a notebook.

        Args:
            labels: As for `table`.
            max_entries: How many entries of each site to show. None shows them all.
        """
        own = self.folded or self
        most = None if max_entries is None else checks.count("max_entries", max_entries)
        tables = [site_table(own._rows, self.description, own.diagnostics, labels, most)]
        if len(self.modes) > 1:
            tables.insert(0, modes.mode_table(self.modes, labels))
        return Summary.of(self._title(), list(map(str, self.problems)), tables, self._footnotes())

    def table(self, labels: Labels | None = None) -> "pandas.DataFrame":
        """Every entry's mean, deviation, quantiles and diagnostics, as a pandas `DataFrame`.

        It is over all modes together. Each of `modes` has a `table` of its own.

            result.table({"county": names, "sigma": "noise"}).to_latex()

        Args:
            labels: A dict. For a site or an entry, a string is the name to show. For a plate, a
                list names the entries along it. For a site, a list names those along its first
                axis, and a list of lists those along each axis.
        """
        own = self.folded or self
        return data_frame(own._rows, self.description, own.diagnostics, labels)

    def plot(
        self,
        sites: "Names | None" = None,
        labels: Labels | Sequence[str] | None = None,
        truths: "Truths | None" = None,
        log: "Names" = (),
    ) -> "Figure":
        """A corner plot in the model's own units, as a Matplotlib `Figure`.

        Each mode has its own colour, its own 68% and 95% contours, and its median and 68% interval
        over each histogram. An axis is broken where modes are narrow and far apart.

            result.plot(["period", "e"], labels={"e": "$e$"}, truths={"period": 12.3}, log="period")

        Args:
            sites: Sites, or entries such as "theta[3]". By default, the smallest latent sites.
            labels: As for `table`, where a name may hold $formulas$; or one name for each entry
                that is shown.
            truths: Values to mark: a dict by site or by entry, or one for each entry that is shown.
            log: The sites or entries that get logarithmic axes.
        """
        from flowlib.results.plotting import figure_of  # Matplotlib is slow to import

        members = {f"mode {n}: {m.share}": m.members.ravel() for n, m in enumerate(self.modes)}
        rows = (self.folded or self)._rows
        return figure_of(rows, self.description, members, sites, labels, truths, log)

    def extend(self, key: Array, num_samples: int, *, progress_bar: bool = True) -> "Result":
        """A new result with `num_samples` more draws in each chain, and no new fit."""
        chains, have, _ = self.unconstrained.shape
        num_samples = checks.count("num_samples", num_samples)
        checks.draws(
            "num_samples", have + num_samples, chains * self.require_target("extend").width
        )
        # The same key, used again on the longer result, must not bring the same proposals.
        rng = checks.generator(key, have)
        with jax.enable_x64(True):
            sampler = importlib.import_module(SAMPLERS[self.method])
            return sampler.extend(rng, self, num_samples, progress_bar)

    def predict(
        self,
        key: Array,
        model_args: Sequence[Any] = (),
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, np.ndarray]:
        """Posterior predictive draws, each shaped (chain, draw, *site shape).

        The model is run on the given arguments. With none, or with keywords alone, the others stay
        as they were fitted. Observed sites are drawn afresh, but later sites see their data. A
        longer plate or scan draws its new entries given their fitted parents.
        """
        if (posterior := self.require_target("predict").posterior) is None:
            raise TypeError("predict needs a NumPyro model, and this result is of a plain Target.")
        rng, batch = checks.generator(key), self.unconstrained.shape[:2]
        last_draws = self.unconstrained[:, -1]
        drawn = posterior.predict(rng, last_draws, self._rows, model_args, model_kwargs)
        if broken := [name for name, value in drawn.items() if np.isnan(value).any()]:
            message = f"Some predictions of {broken[0]} are NaN. Check model_args for NaN."
            warnings.warn(message, stacklevel=2)
        return {name: value.reshape(batch + value.shape[1:]) for name, value in drawn.items()}

    def to_arviz(
        self,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        *,
        log_likelihood: bool = True,
        posterior_predictive: Array | None = None,
    ) -> Any:
        """The draws, statistics, pointwise log-likelihood and data, as ArviZ holds them.

        Dimensions are named after plates, unless `dims` names them. The log-likelihood has a number
        for every draw and observation; with many of both, pass `log_likelihood=False`. With a key
        for `posterior_predictive`, it also holds replicates of the observed sites.
        """
        groups = {"posterior": self.samples, "sample_stats": self.stats}
        predicted = {} if posterior_predictive is None else self.predict(posterior_predictive)
        if self.target is not None and (posterior := self.target.posterior) is not None:
            groups |= posterior.arviz_groups(self.unconstrained, predicted, log_likelihood)
        return interop.to_arviz(groups, self.description.plates, coords or {}, dims or {})

    def require_target(self, action: str) -> Target:
        """The target, for something that cannot be done without it."""
        if self.target is None:
            raise ValueError(
                f"{action} needs the model, which a saved or pickled result does not hold. Give it "
                "back: target = flowlib.Target.from_numpyro(model, args), and then "
                "result.with_target(target) or flowlib.load(path, target=target)."
            )
        return self.target

    def without_target(self) -> "Result":
        """The same result with no reference to the model, and so with no code in it."""
        if self.target is None:
            return self
        known_by = signature.of(self.target, self.unconstrained)
        return dataclasses.replace(self.holding(None), signature=known_by)

    def with_target(self, target: Target) -> "Result":
        """The result with its model again, as after it has come from a file or another process.

        Another model, or other data, is refused.

            result = future.result().with_target(flowlib.Target.from_numpyro(model, (x, y)))
        """
        known_by = self.without_target().signature
        assert known_by is not None
        return self.holding(signature.matching(check_target(target), known_by))

    def holding(self, target: Target | None) -> "Result":
        """The result with a target that is known to be its own, and is in its coordinates."""
        folded = self.folded and self.folded.holding(target)
        return dataclasses.replace(self, target=target, stored=self.sites, folded=folded)

    @property
    def _rows(self) -> dict[str, np.ndarray]:
        """Each site's draws with the chains end to end."""
        return {
            name: own.reshape(own.shape[0] * own.shape[1], *own.shape[2:])
            for name, own in self.samples.items()
        }

    @functools.cached_property
    def _computed(self) -> dict[str, Convergence]:
        return {}

    def _convergence(self, name: str) -> Convergence:
        if name not in self._computed:
            self._computed[name] = convergence(self.samples[name])
        return self._computed[name]

    @property
    def _checked(self) -> dict[str, Convergence]:
        names = [name for name in self.samples if name not in self.description.unchecked]
        return {name: self._convergence(name) for name in names}

    def _title(self) -> str:
        chains, draws, _ = self.unconstrained.shape
        count, found = len(self.problems), len(self.modes)
        verdict = f"{count} problem{'s' * (count > 1)}:" if count else "No check failed."
        spread = f", in {found} modes" if found > 1 else ""
        run = f"{chains} chains of {draws:,} draws{spread}"
        return f"{self.method} on {self.description.name}: {run}. {verdict}"

    def _footnotes(self) -> list[str]:
        notes = [f"{self.num_gradients:,} gradients, {self.num_divergences:,} divergences."]
        if self.num_divergences and "divergences" not in {p.code for p in self.problems}:
            notes.append(
                "Those divergences do not bias the draws: they are too few, or lie where the "
                "flow's own proposals reach."
            )
        if self.log_evidence is not None:
            notes.append(f"Log evidence {self.log_evidence:.3f} ± {self.log_evidence_error:.2g}.")
        if self.copies > 1:
            notes.append(
                f"Swapping labels or signs gives each mode {self.copies:,} equal copies. The draws "
                "cover them all; the tables and result.modes fold them into one."
            )
        return [*notes, *self.notes, *self.description.notes]

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().markup

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle, as between processes, holds all but the target, whose code cannot be kept."""
        bare = self.without_target()
        return Result, tuple(getattr(bare, field.name) for field in dataclasses.fields(bare))

    def __copy__(self) -> "Result":
        return self

    def __deepcopy__(self, memo: Any) -> "Result":
        return self


def check_sizes(target: Target, num_chains: Any, num_samples: Any) -> tuple[int, int]:
    """Numbers of chains and of draws that fit in memory, with a sampler's own working space."""
    most = min(MAX_CHAINS, checks.MAX_VALUES // (WORKING_SPACE * target.dim))
    num_chains = checks.count("num_chains", num_chains, most=most)
    return num_chains, checks.draws("num_samples", num_samples, num_chains * target.width)
