"""Finding the sites that need coordinates of their own: angles, and entries that nothing uses."""

import dataclasses

import numpy as np

from flowlib.inference.evaluation import Evaluator
from flowlib.inference.search.maxima import Maximum
from flowlib.models.posterior import Posterior
from flowlib.models.reparams import Circle, Pinned, Reparam
from flowlib.models.targets import posterior_of

Reparams = dict[str, Reparam]

# The places at which a bounded entry is tried, as shares of its range. The step across the bounds,
# from the last to the first, is as long as that from the first to the second.
SEAM = 1e-5
PLACES = np.array([SEAM, 3 * SEAM, 1000 * SEAM, 1 - SEAM])


def model_of(evaluator: Evaluator) -> Posterior:
    """The model behind an evaluator that is known to have one."""
    posterior = posterior_of(evaluator.target)
    assert posterior is not None
    return posterior


def reparams_of(evaluator: Evaluator) -> Reparams:
    """The reparameterisations that an evaluator's target is in."""
    posterior = posterior_of(evaluator.target)
    return {} if posterior is None else posterior.reparams


def unused_entries(evaluator: Evaluator, x: np.ndarray) -> Reparams:
    """The masked sites with entries on which the density does not depend.

    An entry may matter only far from the rows of x, or only through its bounds. So it counts as
    unused only if the density stays the same while it is moved over several orders of magnitude.
    """
    layout = model_of(evaluator).layout
    masked = [site.name for site in layout.having("latent") if site.prior == "masked"]
    if not masked:
        return {}

    slopes = layout.split(evaluator.gradients(x)[1])
    distances = np.outer([1, -1], np.geomspace(0.3, 300, 13)).reshape(-1, 1)
    rows = np.resize(x, (len(distances), x.shape[1]))
    heights = evaluator.log_joint(rows)

    found: Reparams = {}
    for name in masked:
        # The Jacobian of a positive site adds a slope of exactly 1.
        entries = (slopes[name] == 0).all(0) | (slopes[name] == 1).all(0)
        moved = rows.copy()
        moved[:, layout.positions()[name][entries]] = distances
        if entries.any() and np.allclose(
            evaluator.log_joint(moved), heights, rtol=1e-12, atol=1e-3
        ):
            found[name] = Pinned(entries)
    return found


def angles(evaluator: Evaluator, x: np.ndarray) -> Reparams:
    """The sites with entries in which the density is periodic, at the first rows of x.

    A wrong guess does no harm to the draws, since a `Circle` is exact for any density.
    """
    posterior = model_of(evaluator)
    found: Reparams = {}
    for site in posterior.layout.having("latent"):
        if site.name in posterior.reparams or site.scan < 0:
            continue
        positions = posterior.layout.positions()[site.name]
        if site.support == "interval" and site.size <= evaluator.config.preparation.most_angles:
            if not evaluator.allows_values(2 * len(PLACES) * site.size):
                continue
            entries, low, period = _joins_up(evaluator, x[:2], site.name, positions)
        elif site.support == "real" and site.prior in ("other", "masked"):
            entries = np.full(site.shape, _repeats(evaluator, x, positions))
            low = np.full(site.shape, -np.pi)
            period = np.full(site.shape, 2 * np.pi)
        else:
            continue
        if entries.any():
            windowed = np.zeros(site.shape, bool)
            found[site.name] = Circle(entries, low, period, low + period / 2, windowed)
    return found


def with_windows(evaluator: Evaluator, maxima: list[Maximum]) -> Reparams:
    """The reparameterisations with each angle's window on, and its edges far from the maxima."""
    reparams = dict(reparams_of(evaluator))
    for name, circle in reparams.items():
        if not isinstance(circle, Circle):
            continue
        edges = circle.low + np.multiply.outer(np.arange(64) / 64, circle.period)

        # The mass near each candidate edge, under a von Mises kernel.
        mass = np.zeros(edges.shape)
        for maximum in maxima:
            draws = model_of(evaluator).layout.split(maximum.draws)[name][:, None]
            nearness = np.exp(8 * np.cos(2 * np.pi * (draws - edges) / circle.period))
            mass += np.exp(maximum.log_mass - maxima[0].log_mass) * nearness.mean(0)

        edge = np.take_along_axis(edges, mass.argmin(0)[None], axis=0)[0]
        reparams[name] = dataclasses.replace(
            circle, centre=edge + circle.period / 2, windowed=np.ones_like(circle.entries)
        )
    return reparams


def _joins_up(
    evaluator: Evaluator, x: np.ndarray, name: str, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which entries of a bounded site have a density that runs on smoothly from its upper bound
    into its lower one; and each entry's lower bound and range."""
    count = positions.size
    tried = np.tile(x[None, :, None], (len(PLACES), 1, count, 1))  # (place, row, entry, dim)
    logits = np.log(PLACES / (1 - PLACES))
    tried[:, :, np.arange(count), positions.ravel()] = logits[:, None, None]
    rows = tried.reshape(-1, x.shape[1])
    first, second, further, last = evaluator.log_joint(rows).reshape(tried.shape[:-1])

    # If the ends join, the two equal steps rise alike. At a turning point both are next to 0.
    across = first - last
    along = second - first
    rounding = 16 * np.spacing(np.abs(first))
    slack = 2e-4 * np.abs(further - first)
    is_smooth = np.abs(across - along) <= 0.3 * np.abs(along) + slack + rounding
    # Where the density is flat at both ends, they would seem to join whatever it is.
    is_flat = np.abs(further - first) <= 1000 * rounding

    values = model_of(evaluator).latents_at(rows)["latents"][name]
    values = np.diagonal(values.reshape(*tried.shape[:-1], count), 0, -2, -1)
    period = (values[-1] - values[0]) / (1 - 2 * SEAM)
    low = values[0] - SEAM * period
    bounds_move = np.ptp(low, axis=0) + np.ptp(period, axis=0) > SEAM * period[0]

    joins = is_smooth.all(0) & ~is_flat.all(0) & ~bounds_move
    shape = positions.shape
    return joins.reshape(shape), low[0].reshape(shape), period[0].reshape(shape)


def _repeats(evaluator: Evaluator, x: np.ndarray, positions: np.ndarray) -> bool:
    """Whether an unbounded site's density repeats after 2π, as under `CircularReparam`."""
    shift = np.zeros(x.shape[1])
    shift[positions.ravel()] = 1 + np.arange(positions.size) % 3  # differences alone would not do
    heights = evaluator.values(np.concatenate([x, x + 2 * np.pi * shift, x + shift]))
    here, *others = heights.reshape(3, -1)
    after_revolutions, between = (np.allclose(here, own, 1e-13, 1e-6) for own in others)
    return after_revolutions and not between
