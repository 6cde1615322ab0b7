"""Every threshold by which `infer` decides something, and a switch for each mechanism.

Lengths are in standard deviations, and heights in nats. Costs are in multiplications, as
`runtime.operations.cost` estimates them: nothing depends on a clock, so that results repeat.
"""

import dataclasses
import math
from typing import NamedTuple


@dataclasses.dataclass(frozen=True)
class Switches:
    """Mechanisms that a run can do without. docs/benchmarks.md says what each one buys."""

    screening_space: bool = True
    screening_lines: bool = True
    basin_hopping: bool = True
    search_in_many_dimensions: bool = True
    angles: bool = True
    exchanges: bool = True
    sign_flips: bool = True
    orders: bool = True
    """Whether triangular maps try other orders of the coordinates than the model's own."""
    thinning: bool = True
    padding: bool = True
    """Whether flows are padded to a few shapes, which share compilations of the kernel."""


@dataclasses.dataclass(frozen=True)
class Budget:
    """How `max_gradients` is divided. Each share is what may be spent by the end of that step."""

    least: int = 5000
    usual: int = 200_000
    """Under this, every stage shrinks in proportion."""
    coordinates: float = 0.15
    search: float = 0.3
    tempering: float = 0.55
    adaptation: float = 0.75


@dataclasses.dataclass(frozen=True)
class Preparation:
    """Reading the model, and choosing its coordinates."""

    num_checked: int = 6
    """Points at which the model is checked against NumPyro."""
    prior_draws: tuple[int, int] = (32, 512)
    """The fewest and the most at which the density is tried."""
    prior_work: float = 2e8
    """What those may cost."""
    fewest_iterations: int = 128
    headroom: int = 16
    """A loop in the density may run this many times as long as it was seen to need."""
    most_angles: int = 512
    """Entries of one site that are tested for being angles."""
    centring_rounds: int = 6
    centring_settled: float = 0.2
    """The mean change in log precision between two rounds, at which they stop."""
    curvature_probes: int = 48


@dataclasses.dataclass(frozen=True)
class Search:
    """The search for modes."""

    num_starts: int = 128
    """Optimiser runs in the first round. With the screened points, that keeps a nearly normal
    posterior within about as many gradients as NUTS would take."""
    num_screened: int = 16_384
    """Points in the first round, for each dimension from 2 up to 8."""
    cheap: float = 3000.0
    """The cost of a density up to which the search has its full size."""
    least_share: float = 1 / 8
    """Of that size, for the costliest densities."""
    most_gradients: float = 1e6
    most_work: float = 5e10
    """Past either of these, no further round begins."""
    most_dimensions: int = 256
    """Above this, a maximum gets no dense covariance, and `search.scouting` takes over."""

    wrong_units: float = 10.0
    """Nats for each coordinate with no prior, by which a reference that is moved over the maxima
    must be denser there than the first one, to take its place."""

    confirmations: int = 3
    """Independent optimiser runs that must reach the heaviest maximum."""
    most_unseen: float = 0.01
    """The share of the mass in maxima that are new, or that only one run has reached."""
    rugged: float = 0.1
    """The share of runs that end at a height of their own, where there are very many maxima."""
    rugged_effort: float = 1 / 8
    """The share of its limit that the search then spends at least."""
    later_screening: int = 6
    """Times as many points as in the first round. Where there are two maxima, more are likely."""
    hoppers: int = 6
    most_hops: int = 6
    hop_points: int = 32
    """Screened for one hop, for each optimiser run of the round."""
    most_candidates: int = 48
    """Optimiser runs that one screening may start."""

    negligible: float = 2e-4
    """A share of the mass."""
    too_low: tuple[float, float] = (10, 5)
    """Nats, and nats for each dimension, by which a point must be lower than every maximum that
    matters to go unmeasured. It would need e⁵ times their width in every direction."""
    remote: float = 30.0
    """Spreads of the prior, beyond which a high point is suspected of being a numerical error."""
    barrier: float = 0.5
    """The dip in height between two points that are in different basins."""
    alike: float = 2.0
    """The excess in height, log mass or log volume that makes a point a maximum of its own, even if
    no barrier parts it from a known one."""
    most_repeats: int = 8
    """Ends in a row that are measured and turn out to be nothing new, before the rest are left."""
    symmetric_gap: float = 3.0
    """Standard deviations by which a symmetry must move a maximum, to give another mode."""


@dataclasses.dataclass(frozen=True)
class Tempering:
    """Whether to move particles from the prior to the posterior, and how."""

    looks_normal: float = 0.5
    """The importance efficiency of a lone maximum's Gaussian, above which few particles will do."""
    share_if_normal: float = 1 / 8
    few_dimensions: int = 24
    most_work: float = 2e7
    """Particles cost more than a few chains as the dimension grows. Past `few_dimensions` they are
    used only for several maxima, or if cost × dim^1.5 is under this."""
    particles_per_dimension: int = 4
    effective: float = 0.5
    """The share of the particles that each rise in β leaves effective."""
    least_rises: tuple[tuple[float, float], ...] = ((100, 1.02), (200, 1.3), (math.inf, 100))
    """Up to each number of stages, the least factor by which β rises. Precision gives way to
    arriving."""
    most_moves: int = 5
    mixed: float = 0.5
    """The rank correlation with the likelihoods before those moves, at which they stop."""
    settling_moves: int = 6


@dataclasses.dataclass(frozen=True)
class Fitting:
    """Fitting a flow to particles."""

    held_out: int = 5
    """One in this many draws."""
    margin: float = 0.03
    """Nats by which a richer family must win."""
    worst_miss: float = 50.0
    """Nats that one draw can count for, so that a single stray cannot decide."""
    too_few: float = 0.25
    """The share of the particles that its mass calls for, under which a maximum is given more."""
    uncovered: float = 2.0
    """Nats by which the weights at a maximum exceed the usual ones, if the flow lacks it."""
    least_covered: float = 5e-4
    """The share of the mass for which such a maximum gets a component."""
    least_efficiency: float = 0.03
    """Of a maximum's Gaussian, above which chains do better to start from it than from no fit."""


@dataclasses.dataclass(frozen=True)
class Adaptation:
    """The warm-up. The rates are those at which jumps are accepted."""

    great_rate: float = 0.7
    """No refit would much improve on this for the first flow, whose draws are the fewest,"""
    good_rate: float = 0.55
    """nor on this for a later one."""
    useful_rate: float = 0.25
    """Above this, jumps do most of the mixing, and trees can be short."""
    poor_rate: float = 0.15
    """Below this, one round with no gain is not yet the end."""
    useless_rate: float = 0.02
    """Below this, a curved flow only gets in the way of the trees."""
    neglected: float = 0.005
    """The share of the mass that a good flow may seldom reach."""
    gain: float = 1.2
    """The factor by which a round must beat the best so far, to count as a gain."""
    rising: float = 0.03
    """Nats of evidence gained in a round, while particles still find more mass down a neck."""

    least_particles: int = 48
    steps: int = 12
    """Transitions of each particle in a round,"""
    kept_steps: int = 8
    """and the last of them, to which the flow is refitted."""

    most_chains: int = 8
    windows: tuple[tuple[int, int], ...] = (
        (6, 16),
        (8, 32),
        (12, 64),
        (20, 128),
        (32, 256),
        (48, 512),
        (72, 1024),
        (108, 1024),
    )
    """Each window's transitions, and the most leapfrog steps of its trees."""
    diagonal_windows: int = 2
    least_windows: int = 4
    last_window: int = 40
    """Transitions that tune the step size to the final flow."""
    short_trees: int = 20
    """Leapfrog steps, at which a better flow would save less than another window costs."""

    heavy_share: float = 0.08
    """The share of jumps with heavy tails, which reach what the flow lacks."""
    short_share: float = 0.12
    """The share of trees with short steps, which enter any neck that the flow has left."""


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The final chains. A pair has one value for a cheap density, and one for a costly one."""

    cheap: float = 2e4
    """The cost below which sampling takes less time than compiling."""
    all_rejected: tuple[float, float] = (0.03, 0.3)
    """The chance that none of a transition's jumps is accepted."""
    most_jumps: int = 12
    swaps: int = 2
    tree_period: int = 4
    """Where jumps reach all of the posterior, one transition in this many builds a tree."""
    short_tree: int = 16
    most_halvings: int = 2
    """Of the step size, while trees diverge."""
    many_divergent: float = 0.25
    """A share of the trees."""
    wanted_efficiency: tuple[float, float] = (0.4, 0.125)
    """Effective draws for each draw, below which the chains are thinned."""
    ample_work: int = 100
    """Gradients for each draw, past which chains that pass the checks are thinned no further,"""
    most_work: tuple[int, int] = (4000, 600)
    """and the same for chains that do not."""
    least_gain: float = 1.25
    """The factor by which doubling the thinning must raise the effective draws."""


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """When something is a problem."""

    least_particles: int = 128
    """With a smaller search, an empty list of problems would mean little."""
    most_unseen: float = 0.03
    """The share of the mass in modes that were reached only once."""
    most_missed: float = 0.01
    """The share of the mass in maxima that the draws lack."""
    lacking: float = 0.1
    """The share of the draws that its mass calls for, under which they lack a maximum."""
    lost: float = 5.0
    """Nats. An unbiased estimate exceeds e⁵ times its mean less than once in 148 runs."""
    false_alarms: float = 1e-4
    """The chance that right chains and right particles are found to disagree."""
    most_undefined: float = 0.02
    """The share of the prior in which the density may be NaN by mistake."""
    most_failed: float = 0.05
    """The share of jumps at which it may be NaN for any reason. Some have heavy tails, and land
    where a right model's solver fails."""
    most_asymmetric: float = 0.005
    """The share of the draws at which a symmetry may fail, as it can by rounding at a bound."""
    most_evidence_error: float = 0.3
    """Past this, the flow and the posterior barely overlap, and the error itself is a guess."""


class Effort(NamedTuple):
    """The size of a search on a given model."""

    num_starts: int
    num_screened: int
    num_particles: int
    most_gradients: int


@dataclasses.dataclass(frozen=True)
class Config:
    """The options of `infer`, and all that it does not let a caller choose."""

    num_chains: int = 4
    num_samples: int = 1000
    num_particles: int = 512
    max_rounds: int = 8
    target_accept_prob: float = 0.8
    max_gradients: float = math.inf

    use: Switches = Switches()
    budget: Budget = Budget()
    preparation: Preparation = Preparation()
    search: Search = Search()
    tempering: Tempering = Tempering()
    fitting: Fitting = Fitting()
    adaptation: Adaptation = Adaptation()
    sampling: Sampling = Sampling()
    diagnosis: Diagnosis = Diagnosis()

    @property
    def search_size(self) -> int:
        """`num_particles`, or fewer if the budget is small."""
        return round(self.num_particles * min(1, self.max_gradients / self.budget.usual))

    def without(self, *mechanisms: str) -> "Config":
        """The same configuration, with these switches off."""
        switches = dataclasses.replace(self.use, **dict.fromkeys(mechanisms, False))
        return dataclasses.replace(self, use=switches)

    def effort(self, cost: float, dim: int) -> Effort:
        """The size of the search, for a density that takes `cost` multiplications."""
        search = self.search
        scale = self.search_size / Config.num_particles
        share = min(1, max(search.least_share, math.sqrt(search.cheap / cost)))
        screened = search.num_screened * min(8, max(2, dim)) * share**2
        affordable = max(search.most_work / cost, self.budget.usual / 8)
        return Effort(
            num_starts=max(4, round(scale * share * search.num_starts)),
            num_screened=max(256, round(scale * screened)),
            num_particles=max(16, round(share * self.search_size)),
            most_gradients=int(scale * min(search.most_gradients, affordable)),
        )
