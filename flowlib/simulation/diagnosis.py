"""The verdict of `fit_sequential`: reasons to doubt its posterior, beyond its calibration."""

import numpy as np
from scipy.special import softmax

from flowlib.results.problems import Problem
from flowlib.simulation import truncation
from flowlib.simulation.context import Context
from flowlib.simulation.model import ConditionalFlow
from flowlib.simulation.study import Study

# A smooth flow always spills a little over the edge of the region in which it was trained.
MAX_SHARE_OUTSIDE = 0.1

# For `_is_isolated`.
MAX_NEIGHBOURS = 2000  # simulations between which all distances are computed
ISOLATION_FACTOR = 1.25

# For `distorted_parameter`.
NUM_PRIOR_DRAWS = 4000
WINDOW = 4.0  # posterior standard deviations on either side of the posterior mean
FALSE_ALARM_RATE = 1e-3
MAX_SHIFT = 0.3  # of the posterior mean, in posterior standard deviations
MAX_RESCALING = 0.15  # the relative change in the posterior standard deviation


def diagnose(
    rng: np.random.Generator, study: Study, flow: ConditionalFlow, draws: np.ndarray
) -> list[Problem]:
    """The problems of a study's last fit, whose posterior has these draws."""
    problems = []

    observed = study.observed[None]
    simulated = study.runs.rows[study.usable()[:MAX_NEIGHBOURS]]
    if flow.context.is_unfamiliar(observed)[0] or _is_isolated(flow.context, observed, simulated):
        message = (
            "No simulation came out like the observation, so the posterior is a guess. Check its "
            "units, and that the prior and the simulator can produce it."
        )
        problems.append(Problem("unfamiliar_observation", message))

    share_outside = 1 - truncation.within(study.regions, draws).mean()
    if share_outside > MAX_SHARE_OUTSIDE:
        message = (
            f"{share_outside:.0%} of the posterior lies where an earlier round had stopped "
            "simulating, so that round misled the others. Lower num_rounds, or raise "
            "num_simulations."
        )
        problems.append(Problem("cut_too_soon", message))

    if study.runs.num_inherited:
        regions = study.training_regions()
        theta = study.runs.theta[study.inside(regions)]
        prior_draws = truncation.draw(rng, study.prior, regions, NUM_PRIOR_DRAWS)
        index = distorted_parameter(theta, prior_draws, draws)
        if index is not None:
            message = (
                f"Near the posterior, theta[{index}] of the simulations that were passed in does "
                "not follow the prior, so the posterior is that of another prior. Pass only runs "
                "that were drawn from this prior, or by fit_sequential for this observation."
            )
            problems.append(Problem("not_from_prior", message))
    return problems


def distorted_parameter(
    theta: np.ndarray, prior_draws: np.ndarray, posterior_draws: np.ndarray
) -> int | None:
    """The index of a parameter whose posterior would differ, had θ been drawn from the prior.

    A network learns the posterior under whatever distribution θ was drawn from. Only the part of
    that distribution near the posterior matters, so runs of a prior that has been truncated to
    there are as good as any. In a window about the posterior, θ is compared with the prior's draws
    along each parameter, and along each of the posterior's principal axes. A difference counts if
    it is both significant and large enough to change the posterior.
    """
    from scipy.stats import ks_2samp  # slow to import

    centre = posterior_draws.mean(0)
    deviation = posterior_draws.std(0)

    # Along each of these directions, the standardised posterior has unit variance.
    variances, axes = np.linalg.eigh(np.atleast_2d(np.corrcoef(posterior_draws.T)))
    principal_axes = (axes / np.sqrt(variances.clip(1e-12))).T
    directions = np.concatenate([np.eye(theta.shape[1]), principal_axes])

    def in_window(rows: np.ndarray, direction: np.ndarray) -> np.ndarray:
        projected = (rows - centre) / deviation @ direction
        return projected[np.abs(projected) < WINDOW]

    for direction in directions:
        simulated = in_window(theta, direction)
        prior = in_window(prior_draws, direction)
        if min(len(simulated), len(prior)) < 3:
            continue
        if ks_2samp(simulated, prior).pvalue > FALSE_ALARM_RATE / len(directions):  # Bonferroni
            continue
        if _changes_posterior(simulated, prior, in_window(posterior_draws, direction)):
            return int(np.abs(direction).argmax())
    return None


def _changes_posterior(simulated: np.ndarray, prior: np.ndarray, posterior: np.ndarray) -> bool:
    """Whether the posterior's mean or width would change much with `prior` for `simulated`.

    All three are draws along one direction. The posterior is reweighted by the ratio of two normal
    densities, fitted to the other two.
    """
    from scipy.stats import norm  # slow to import

    if not simulated.std():  # all at one value
        return True

    log_prior = norm.logpdf(posterior, prior.mean(), prior.std())
    log_simulated = norm.logpdf(posterior, simulated.mean(), simulated.std())
    weights = softmax(log_prior - log_simulated)
    mean = weights @ posterior
    deviation = np.sqrt(weights @ (posterior - mean) ** 2)

    shift = mean - posterior.mean()
    rescaling = deviation / posterior.std() - 1
    return abs(shift) > MAX_SHIFT or abs(rescaling) > MAX_RESCALING


def _is_isolated(context: Context, observed: np.ndarray, simulated: np.ndarray) -> bool:
    """Whether the observation is clearly further from its nearest neighbour than any simulation is.

    This finds an observation in a hole of the simulated data, which their range would not show.
    """
    from scipy.spatial.distance import cdist  # slow to import

    features = context.features(simulated)
    # A row's smallest distance is to itself, so its nearest neighbour has the second smallest.
    neighbour_distances = np.partition(cdist(features, features), 1, axis=1)[:, 1]
    distance = cdist(context.features(observed), features).min()
    return bool(distance > ISOLATION_FACTOR * neighbour_distances.max())
