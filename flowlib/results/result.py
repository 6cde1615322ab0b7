"""What every sampler returns.

A *site* is a named quantity of a model, such as "theta", and an *entry* is one of its numbers, such
as "theta[3]". A plain `Target` has one site, "x".

If swapping labels or signs leaves the posterior unchanged, each mode has several equal *copies*.
The draws cover them all. But a mean over all copies says nothing, so the checks, tables and plots
use the *folded* draws, which have all been moved into one copy.
"""

import dataclasses
import functools
import importlib
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowlib.flows import Flow
from flowlib.results import clusters, interop, modes
from flowlib.results.entries import Labels
from flowlib.results.modes import Mode
from flowlib.results.problems import RARE_DIVERGENCES, Problem, chain_problems, rounding_problems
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

MAX_CHAINS = 1024  # that any sampler runs
WORKING_SPACE = 2000  # numbers that a sampler holds for each coordinate of each chain
SMALL_SITE = 32  # entries, up to which a site's own values are examined for modes
# For each method, the module whose `extend` makes more draws. Samplers build results, and so they
# cannot be imported here.
SAMPLERS = {
    "NUTS": "flowlib.sampling.hamiltonian",
    "NeuTra": "flowlib.sampling.hamiltonian",
    "infer": "flowlib.inference.outcome",
}

PlainData = dict[str, Any]
"""What a file can hold: arrays, flows, numbers and text, in dicts and tuples."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result:
    """Draws, the checks on them, and what they cost. Every array is NumPy's.

    Start with `samples`, `problems` and `modes`. It prints as a table, in a terminal and in a
    notebook. `flowlib.save` keeps it.
    """

    method: str
    """The sampler that made it: "infer", "NUTS" or "NeuTra"."""
    target: Any
    """The `Target` whose points the draws are. None if the result was loaded without it."""
    flow: Flow | None
    """The flow that the sampler used, in the coordinates of `target`. None for plain NUTS."""
    unconstrained: np.ndarray
    """The draws as points of the target, shaped (chain, draw, dim)."""
    stats: dict[str, np.ndarray]
    """The sampler's statistics, each shaped (chain, draw), under ArviZ's names."""
    num_gradients: int
    """Gradients of the target, with warm-up and any search. Three plain densities count as one."""
    chains: PlainData
    """The chains' last positions and their tuned kernel, from which `extend` goes on."""
    description: Description
    """What is needed to present the sites without the model, such as their plates."""
    seed: int
    """The seed with which any discrete sites are drawn, given the continuous ones."""
    findings: tuple[Problem, ...] = ()
    """The problems that the sampler itself found. Read `problems`, which has them all."""
    notes: tuple[str, ...] = ()
    """The sampler's remarks, which are printed under the summary."""
    log_evidence: float | None = None
    """The log of the marginal likelihood, if the sampler has estimated it."""
    log_evidence_error: float | None = None
    """The Monte Carlo standard error of that estimate."""
    stages: PlainData = dataclasses.field(default_factory=dict)
    """A record of each of `infer`'s stages. What it holds can differ between versions."""
    copies: int = 1
    """How many times the model's symmetries repeat each mode."""
    folded: "Result | None" = None
    """If there are several copies, the same draws all moved into one of them."""
    stored: Sites | None = None
    """The sites as they were saved, so that `samples` needs no model."""
    signature: Signature | None = None
    """How to recognise the target, if the result is without it."""

    # The draws, and the checks on them.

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
        checked = self._checked_diagnostics
        return {
            site: checked[site] if site in checked else convergence(draws)
            for site, draws in self.samples.items()
        }

    @property
    def r_hat(self) -> dict[str, np.ndarray]:
        """Rank-normalised split R-hat of each site; NaN for a constant entry."""
        return {site: values.r_hat for site, values in self.diagnostics.items()}

    @property
    def ess(self) -> dict[str, np.ndarray]:
        """Bulk effective sample size of each site; NaN for a constant entry."""
        return {site: values.ess_bulk for site, values in self.diagnostics.items()}

    @property
    def min_ess(self) -> float:
        """The least bulk effective sample size of any continuous entry, or 0 if none varies.

        It is that of the folded draws. Moving between symmetric copies costs nothing, and would
        make any chain look well mixed.
        """
        diagnostics = self._in_one_copy._checked_diagnostics
        sizes = np.concatenate([values.ess_bulk.ravel() for values in diagnostics.values()])
        if np.isnan(sizes).all():
            return 0.0
        return float(np.nanmin(sizes))

    @property
    def num_divergences(self) -> int:
        """How many transitions diverged after warm-up."""
        return int(self.stats["diverging"].sum())

    @functools.cached_property
    def problems(self) -> list[Problem]:
        """Every check that failed. Empty means that none did."""
        folded = self._in_one_copy
        return [
            *self.findings,
            *chain_problems(folded.samples, folded._checked_diagnostics, folded.unconstrained),
            *rounding_problems(folded.sites.rounded),
        ]

    @functools.cached_property
    def modes(self) -> list[Mode]:
        """The modes, heaviest first, found by clustering the draws in all coordinates jointly."""
        folded = self._in_one_copy
        num_chains, num_draws, _ = folded.unconstrained.shape
        x = np.concatenate(folded.unconstrained)
        x = clusters.cut_at_gaps(x, self.description.coordinate_periods)

        # Clustering starts from each draw's component of the flow's mixture, or else its chain.
        chain_of_draw = np.repeat(np.arange(num_chains), num_draws)
        groups = self.stats.get("component", chain_of_draw).ravel()
        values = folded._values_of_small_sites()
        labels = clusters.label_modes(x, groups, values).reshape(num_chains, num_draws)
        return modes.from_labels(labels, self.copies, folded.samples, self.description)

    def points_of(self, target: Target) -> np.ndarray:
        """The draws as points of a target, shaped (chain, draw, dim).

        Args:
            target: This result's model, which may be in other coordinates than `self.target`.
        """
        if target is self.target or target.posterior is None:
            return self.unconstrained
        with jax.enable_x64(True):
            return np.asarray(target.unconstrain(self.samples))

    # Tables and plots.

    def summary(
        self, labels: Labels | None = None, *, max_entries: int | None = ROWS_PER_SITE
    ) -> Summary:
        """The problems, the modes and the sites: text that also shows as HTML in a notebook.

        Args:
            labels: Names to show for sites and entries, as for `table`.
            max_entries: How many entries of each site to show. None shows them all.
        """

        folded = self._in_one_copy
        samples = folded._pooled_samples
        tables = [site_table(samples, self.description, folded.diagnostics, labels, max_entries)]
        if len(self.modes) > 1:
            tables.insert(0, modes.mode_table(self.modes, labels))

        messages = [problem.message for problem in self.problems]
        return Summary.of(self._title(), messages, tables, self._footnotes())

    def table(self, labels: Labels | None = None) -> "pandas.DataFrame":
        """Every entry's mean, sd, quantiles and diagnostics, as a pandas `DataFrame`.

        It is over all modes together. Each of `modes` has a `table` of its own.

            result.table({"county": names, "sigma": "noise"}).to_latex()

        Args:
            labels: A dict. For a site or an entry, a string is the name to show. For a plate, a
                list names the entries along it. For a site, a list names those along its first
                axis, and a list of lists those along each axis.
        """
        folded = self._in_one_copy
        return data_frame(folded._pooled_samples, self.description, folded.diagnostics, labels)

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

        members = {
            f"mode {number}: {mode.share}": mode.members.ravel()
            for number, mode in enumerate(self.modes)
        }
        samples = self._in_one_copy._pooled_samples
        return figure_of(samples, self.description, members, sites, labels, truths, log)

    # Further draws, and other libraries.

    def extend(self, key: Array, num_samples: int, *, progress_bar: bool = True) -> "Result":
        """A new result whose chains are longer, with no new warm-up and no new fit.

        Args:
            key: A JAX random key. It may be one that has been used before.
            num_samples: How many draws to add to each chain.
            progress_bar: Whether to show progress.
        """
        num_chains, num_draws, _ = self.unconstrained.shape
        num_samples = checks.count("num_samples", num_samples)
        target = self.require_target("extend")
        checks.draws("num_samples", num_draws + num_samples, num_chains * target.width)

        # The length is mixed into the seed, so that the same key, used again on the longer result,
        # does not bring the same proposals.
        rng = checks.generator(key, num_draws)
        with jax.enable_x64(True):
            sampler = importlib.import_module(SAMPLERS[self.method])
            return sampler.extend(rng, self, num_samples, progress_bar)

    def predict(
        self,
        key: Array,
        model_args: Sequence[object] = (),
        model_kwargs: Mapping[str, object] | None = None,
    ) -> dict[str, np.ndarray]:
        """Posterior predictive draws, each shaped (chain, draw, *site shape).

        Observed sites are drawn afresh, but later sites see their data. A longer plate or scan
        draws its new entries given their fitted parents.

        Args:
            key: A JAX random key.
            model_args: The positional arguments on which to run the model, such as new covariates.
                With none, they stay as they were fitted.
            model_kwargs: Its keyword arguments. If these alone are given, all other arguments stay
                as they were fitted.
        """
        posterior = self.require_target("predict").posterior
        if posterior is None:
            raise TypeError("predict needs a NumPyro model, and this result is of a plain Target.")

        rng = checks.generator(key)
        last_draws = self.unconstrained[:, -1]
        pooled = posterior.predict(rng, last_draws, self._pooled_samples, model_args, model_kwargs)

        sites_with_nan = [site for site, draws in pooled.items() if np.isnan(draws).any()]
        if sites_with_nan:
            message = f"Some predictions of {sites_with_nan[0]} are NaN. Check model_args for NaN."
            warnings.warn(message, stacklevel=2)

        leading = self.unconstrained.shape[:2]
        return {site: draws.reshape(leading + draws.shape[1:]) for site, draws in pooled.items()}

    def to_arviz(
        self,
        coords: Mapping[str, ArrayLike] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        *,
        log_likelihood: bool = True,
        posterior_predictive: Array | None = None,
    ) -> Any:
        """The draws, statistics, pointwise log-likelihood and data, as ArviZ holds them.

        That is an `InferenceData` before ArviZ 1, and an `xarray.DataTree` since.

        Args:
            coords: The labels along each dimension, by its name.
            dims: The names of each site's dimensions. By default they are named after its plates.
            log_likelihood: Whether to include it. It has a number for every draw and observation,
                so leave it out if there are many of both.
            posterior_predictive: A JAX random key, to include replicates of the observed sites.
        """
        groups = {"posterior": self.samples, "sample_stats": self.stats}
        predicted = {} if posterior_predictive is None else self.predict(posterior_predictive)
        posterior = None if self.target is None else self.target.posterior
        if posterior is not None:
            groups |= posterior.arviz_groups(self.unconstrained, predicted, log_likelihood)
        return interop.to_arviz(groups, self.description.plates, coords or {}, dims or {})

    # With and without the model, whose code neither a file nor a pickle can hold.

    def require_target(self, action: str) -> Target:
        """The target, or an error that says how to give it back.

        Args:
            action: What needs the target, as the error is to name it.
        """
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
        target_signature = signature.of(self.target, self.unconstrained)
        return dataclasses.replace(self.with_unchecked_target(None), signature=target_signature)

    def with_target(self, target: Target) -> "Result":
        """The result with its model again, as after it has come from a file or another process.

            result = future.result().with_target(flowlib.Target.from_numpyro(model, (x, y)))

        Args:
            target: The model and the data that were sampled. Any other is refused.
        """
        target_signature = self.without_target().signature
        assert target_signature is not None
        return self.with_unchecked_target(
            signature.matching(check_target(target), target_signature)
        )

    def with_unchecked_target(self, target: Target | None) -> "Result":
        """`with_target` with no check: for a target known to be right, and in these coordinates."""
        folded = None if self.folded is None else self.folded.with_unchecked_target(target)
        return dataclasses.replace(self, target=target, stored=self.sites, folded=folded)

    # How samplers build a result.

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
        """A result with no draws yet, to which a sampler adds them with `with_more_draws`."""
        return Result(
            method=method,
            target=target,
            flow=flow,
            unconstrained=np.zeros((num_chains, 0, target.dim)),
            stats={},
            num_gradients=num_gradients,
            chains={},
            seed=int(rng.integers(2**32)),
            description=target.describe(),
            notes=notes,
        )

    def with_more_draws(
        self, x: np.ndarray, stats: Mapping[str, np.ndarray], **changes: Any
    ) -> "Result":
        """This result with more draws at the end of each chain.

        Args:
            x: The new draws, shaped (chain, draw, dim).
            stats: Their statistics, each shaped (chain, draw).
            changes: New values for any other fields.
        """
        all_stats = {}
        for name, later in stats.items():
            earlier = self.stats.get(name, later[:, :0])
            all_stats[name] = np.concatenate([earlier, later], axis=1)
        if self.unconstrained.size:
            x = np.concatenate([self.unconstrained, x], axis=1)
        return dataclasses.replace(self, unconstrained=x, stats=all_stats, stored=None, **changes)

    def refolded(self, x: np.ndarray, sites: Sites | None = None) -> "Result":
        """The result to keep as `folded`.

        Args:
            x: This result's draws, moved into one symmetric copy.
            sites: The sites at x, if they are already known.
        """
        return dataclasses.replace(self, unconstrained=x, stored=sites, folded=None, copies=1)

    @property
    def _in_one_copy(self) -> "Result":
        """The folded result, which is this one if the model has no symmetries."""
        return self.folded or self

    @property
    def _pooled_samples(self) -> dict[str, np.ndarray]:
        """Each site's draws with the chains end to end, shaped (draw, *site shape)."""
        pooled = {}
        for site, draws in self.samples.items():
            num_chains, num_draws, *site_shape = draws.shape
            pooled[site] = draws.reshape(num_chains * num_draws, *site_shape)
        return pooled

    @functools.cached_property
    def _checked_diagnostics(self) -> dict[str, Convergence]:
        """The diagnostics that `problems` needs. Sites that are drawn exactly are left out."""
        return {
            site: convergence(draws)
            for site, draws in self.samples.items()
            if site not in self.description.unchecked
        }

    def _values_of_small_sites(self) -> np.ndarray | None:
        """The pooled draws of the small continuous latents with no angles, side by side, if any."""
        description = self.description
        columns = [
            draws.reshape(len(draws), -1)
            for site, draws in self._pooled_samples.items()
            if site in description.latents and draws[0].size <= SMALL_SITE
            if site not in description.periods and site not in description.unchecked
        ]
        return np.hstack(columns) if columns else None

    def _title(self) -> str:
        num_chains, num_draws, _ = self.unconstrained.shape
        run = f"{num_chains} chains of {num_draws:,} draws"
        if len(self.modes) > 1:
            run += f", in {len(self.modes)} modes"

        if not self.problems:
            verdict = "No check failed."
        elif len(self.problems) == 1:
            verdict = "1 problem:"
        else:
            verdict = f"{len(self.problems)} problems:"
        return f"{self.method} on {self.description.name}: {run}. {verdict}"

    def _footnotes(self) -> list[str]:
        notes = [
            f"The run took {self.num_gradients:,} gradients of the log density, and had "
            f"{self.num_divergences:,} divergences."
        ]

        is_reported = any(problem.code == "divergences" for problem in self.problems)
        if self.num_divergences and not is_reported:
            notes.append(self._why_divergences_are_harmless())
        if self.log_evidence is not None:
            notes.append(
                f"Log evidence {self.log_evidence:.3f} ± {self.log_evidence_error:.2g}: the log "
                "marginal likelihood, with its Monte Carlo error."
            )
        if len(self.modes) > 1:
            notes.append(
                "In the table of modes, ± is the Monte Carlo error of a weight, and the posterior "
                "standard deviation of anything else."
            )
        if self.copies > 1:
            notes.append(
                f"Swapping labels or signs gives each mode {self.copies:,} equal copies. The draws "
                "cover them all; the tables and result.modes fold them into one."
            )
        return [*notes, *self.notes, *self.description.notes]

    def _why_divergences_are_harmless(self) -> str:
        """Which of the two reasons in `sampling.findings.divergences` applies."""
        if "trees" in self.stats:
            num_trajectories = int(self.stats["trees"].sum())
        else:
            num_trajectories = self.stats["diverging"].size

        count = f"{self.num_divergences:,} of {num_trajectories:,} NUTS trajectories diverged."
        if self.num_divergences <= RARE_DIVERGENCES * num_trajectories:
            return f"{count} That is too few to bias the draws."
        return (
            f"{count} That does not bias the draws: the flow fits so evenly that its independent "
            "draws reach the regions that trajectories cannot enter."
        )

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().markup

    def __reduce__(self) -> tuple[type["Result"], tuple[object, ...]]:
        """A pickle, as between processes, holds all but the target, whose code cannot be kept."""
        bare = self.without_target()
        return Result, tuple(getattr(bare, field.name) for field in dataclasses.fields(bare))

    # A result never changes, so it is its own copy. Python's default would go through `__reduce__`,
    # and lose the target.

    def __copy__(self) -> "Result":
        return self

    def __deepcopy__(self, memo: object) -> "Result":
        return self


def check_sizes(target: Target, num_chains: object, num_samples: object) -> tuple[int, int]:
    """Numbers of chains and of draws that fit in memory, with a sampler's own working space."""
    most_chains = min(MAX_CHAINS, checks.MAX_VALUES // (WORKING_SPACE * target.dim))
    chains = checks.count("num_chains", num_chains, most=most_chains)
    draws = checks.draws("num_samples", num_samples, chains * target.width)
    return chains, draws
