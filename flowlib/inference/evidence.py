"""The log evidence, by optimal bridge sampling between the flow and the chains."""

import numpy as np
from scipy.special import expit

from flowlib.results.statistics import mean_ess


def bridge(proposed: np.ndarray, visited: np.ndarray) -> tuple[float, float]:
    """log Z and its standard error, from log p̃/q at the flow's draws and at the chains' draws.

    `visited` is shaped (chain, draw). The estimate is Meng and Wong's (1996), and its error
    Frühwirth-Schnatter's (2004). Unlike plain importance sampling it has a finite variance
    whichever of the two densities has the heavier tails.
    """
    proposed = np.nan_to_num(proposed, nan=-np.inf, neginf=-np.inf)
    effective = float(mean_ess(visited)) if visited.shape[1] >= 8 else len(visited)
    odds = np.log(min(effective, visited.size) / len(proposed))
    finite = np.concatenate([proposed[np.isfinite(proposed)], visited.ravel()])
    low, high = finite.min() - 50, finite.max() + 50
    log_z = float(np.median(visited))
    for _ in range(100):
        from_flow, from_chains = expit(proposed - log_z + odds), expit(log_z - odds - visited)
        gap = np.log(from_flow.mean() + 1e-300) - np.log(from_chains.mean() + 1e-300) - odds
        if abs(gap) < 1e-7:
            break
        # The fixed-point step, kept inside a bracket for when the two barely overlap.
        low, high = (log_z, high) if gap > 0 else (low, log_z)
        log_z = log_z + gap if low < log_z + gap < high else (low + high) / 2
    if min(from_flow.mean(), from_chains.mean()) < 1e-100:
        return log_z, np.inf
    from_flow, from_chains = from_flow / from_flow.mean(), from_chains / from_chains.mean()
    if visited.shape[1] >= 8:
        effective = float(mean_ess(from_chains))
    return log_z, float(np.sqrt(from_flow.var() / len(proposed) + from_chains.var() / effective))
