"""The verdict of `fit_sequential`: reasons to doubt its posterior, beyond its calibration."""

import numpy as np
from scipy.special import softmax

from flowlib.results.problems import Problem
from flowlib.simulation import truncation
from flowlib.simulation.model import ConditionalFlow
from flowlib.simulation.study import Study

# A smooth flow always spills a little over the edge of the region in which it was trained.
MOST_OUTSIDE = 0.1
NEIGHBOURS, LONELY = 2000, 1.25  # see `_is_lonely`

# For `distorted_parameter`.
PRIOR_DRAWS = 4000
WINDOW = 4.0  # posterior standard deviations on either side of the posterior mean
FALSE_ALARMS = 1e-3
MOST_SHIFT, MOST_RESCALING = 0.3, 0.15  # of the posterior, in its standard deviations


def diagnose(
    rng: np.random.Generator, study: Study, flow: ConditionalFlow, draws: np.ndarray
) -> list[Problem]:
    """The problems of a study's last fit, whose posterior has these draws."""
    found, features = [], flow.context.features
    simulated = features(study.runs.rows[study.usable()[:NEIGHBOURS]])
    observed = study.observed[None]
    if flow.context.is_unfamiliar(observed)[0] or _is_lonely(features(observed), simulated):
        message = (
            "No simulation came out like the observation, so the posterior is a guess. Check its "
            "units, and that the prior and the simulator can produce it."
        )
        found.append(Problem("unfamiliar_observation", message))
    if (outside := 1 - truncation.within(study.regions, draws).mean()) > MOST_OUTSIDE:
        message = (
            f"{outside:.0%} of the posterior lies where an earlier round had stopped simulating, "
            "so that round misled the others. Lower num_rounds, or raise num_simulations."
        )
        found.append(Problem("cut_too_soon", message))
    if study.runs.inherited:
        regions = study.training_regions()
        prior_draws = truncation.draw(rng, study.prior, regions, PRIOR_DRAWS)
        index = distorted_parameter(study.runs.theta[study.inside(regions)], prior_draws, draws)
        if index is not None:
            message = (
                f"Near the posterior, theta[{index}] of the simulations that were passed in does "
                "not follow the prior, so the posterior is that of another prior. Pass only runs "
                "that were drawn from this prior, or by fit_sequential for this observation."
            )
            found.append(Problem("not_from_prior", message))
    return found


def distorted_parameter(
    theta: np.ndarray, prior_draws: np.ndarray, posterior_draws: np.ndarray
) -> int | None:
    """The index of a parameter whose posterior would differ, had θ been drawn from the prior.

    A network learns the posterior under whatever distribution θ was drawn from. Only the part of
    that distribution near the posterior matters, so runs of a prior that has been cut down to
    there are as good as any. In a window about the posterior, θ is compared with the prior's draws
    along each parameter, and along each of the posterior's principal axes. If they differ by more
    than chance, the posterior is reweighted by the ratio of two normals fitted to them, to see
    whether the difference matters.
    """
    from scipy.stats import ks_2samp, norm  # slow to import

    dim = theta.shape[1]
    centre, spread = posterior_draws.mean(0), posterior_draws.std(0)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.corrcoef(posterior_draws.T)))
    directions = np.concatenate([np.eye(dim), (axes / np.sqrt(variances.clip(1e-12))).T])
    for direction in directions:
        index = int(np.abs(direction).argmax())
        standard = [
            (rows - centre) / spread @ direction for rows in (theta, prior_draws, posterior_draws)
        ]
        used, prior, posterior = (values[np.abs(values) < WINDOW] for values in standard)
        if min(len(used), len(prior)) < 3:
            continue
        if ks_2samp(used, prior).pvalue > FALSE_ALARMS / len(directions):
            continue
        if not used.std():  # all at one value
            return index
        log_prior, log_used = (norm.logpdf(posterior, a.mean(), a.std()) for a in (prior, used))
        weights = softmax(log_prior - log_used)
        mean = weights @ posterior
        rescaling = np.sqrt(weights @ (posterior - mean) ** 2) / posterior.std() - 1
        if abs(mean - posterior.mean()) > MOST_SHIFT or abs(rescaling) > MOST_RESCALING:
            return index
    return None


def _is_lonely(point: np.ndarray, rows: np.ndarray) -> bool:
    """Whether a point is clearly further from its nearest row than any row is from its own."""
    from scipy.spatial.distance import cdist  # slow to import

    nearest_other = np.partition(cdist(rows, rows), 1, axis=1)[:, 1]
    return bool(cdist(point, rows).min() > LONELY * nearest_other.max())
