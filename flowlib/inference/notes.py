"""The remarks that are printed under the summary of a result of `infer`."""

import numpy as np

from flowlib.inference.adaptation.stage import Adapted
from flowlib.inference.config import Config
from flowlib.inference.exploration import Exploration, Explored
from flowlib.inference.proposals.splitting import MAX_COMPONENTS
from flowlib.models.targets import posterior_of
from flowlib.targets.base import Target


def on_the_run(
    config: Config, found: Exploration, explored: Explored, adapted: Adapted
) -> tuple[str, ...]:
    """How hard `infer` looked, and whatever else more draws would not change."""
    search = explored.search
    notes = [
        f"The search for modes ran an optimiser from {search.num_starts:,} starting points, and "
        f"looked at the density in {search.num_screened:,} other places. It can still miss a mode "
        "that is very narrow and far from the rest."
    ]
    undefined = explored.undefined
    if undefined.cause == "solver" and undefined.share > config.diagnosis.most_undefined:
        notes.append(
            f"A solver in the model failed or was stopped for {undefined.share:.0%} of the prior. "
            "The draws assume that the posterior has no mass there."
        )
    if adapted.stopped_short:
        notes.append(
            f"The warm-up stopped after {len(adapted.rounds)} rounds, while it was still "
            "improving. That makes sampling slower, and the checks show whether it mattered."
        )
    if found.symmetry.order > MAX_COMPONENTS:
        notes.append("result.flow covers one of the symmetric copies.")
    return tuple(notes)


def on_jumps(acceptance_rates: np.ndarray) -> str:
    return (
        "infer fitted an approximation to the posterior (result.flow). The chains propose "
        f"independent draws of it, and accepted {acceptance_rates.mean():.0%} of those. "
        "Where they accept few, NUTS does the moving, which is slower and just as exact."
    )


def why_no_evidence(config: Config, target: Target, log_evidence: float, error: float) -> str:
    """The reason why a result has no log evidence, or "" if it has one."""
    posterior = posterior_of(target)
    if posterior is not None:
        # The masks of `obs_mask` leave a proper prior on every entry that matters.
        imputed = posterior.layout.imputed_latents()
        for site in posterior.layout.having("latent"):
            if site.prior in ("other", "masked") and site.name not in imputed:
                return f"The prior of {site.name} may be improper, so there is no evidence."
        if np.isnan(log_evidence):
            return "The prior of a discrete site may not sum to 1, so there is no evidence."
    if not error <= config.diagnosis.most_evidence_error:
        return "The flow fits too loosely to give the evidence. The draws do not depend on that."
    return ""
