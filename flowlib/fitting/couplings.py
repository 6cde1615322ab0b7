"""Which base point each draw is paired with, in flow matching.

Any pairing of standard normal points with the draws teaches a flow the same distribution. What it
changes is how often the straight lines between pairs cross. Where they do not, the learned paths
are straight too, and a few Euler steps can follow them.
"""

import numpy as np
from numpy.typing import ArrayLike

from flowlib.runtime import checks, threads

COUPLINGS = "independent", "optimal"
TRANSPORT_BATCH = 256  # points that are matched with each other; the cost grows as its cube
MOST_PAIRS = 2**17  # that are made before training, which then draws its batches from them
# Given base points are refused if a coordinate's mean or deviation is off by this much, and by as
# many standard errors.
NOISE_TOLERANCE, NOISE_ERRORS = 0.1, 5


def optimal_pairs(
    rng: np.random.Generator, draws: np.ndarray, wanted: int
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of the draws and a base point for each, by optimal transport within minibatches.

    Each batch of draws is matched to as many normal points so that the sum of the squared distances
    is least (Tong et al. 2024, arXiv:2302.00482; Pooladian et al. 2023, arXiv:2304.14772).
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    batches, dim = -(-min(wanted, MOST_PAIRS) // TRANSPORT_BATCH), draws.shape[1]
    # Every row is used about equally often, so the pairs keep the draws' distribution.
    rows = rng.permutation(np.resize(rng.permutation(len(draws)), batches * TRANSPORT_BATCH))
    chosen = draws[rows].reshape(batches, TRANSPORT_BATCH, dim)
    noise = rng.standard_normal(chosen.shape)

    def matched(batch: int) -> np.ndarray:
        # Whatever the matching, the squared lengths add up the same. Only the products differ.
        _, partners = linear_sum_assignment(chosen[batch] @ noise[batch].T, maximize=True)
        return noise[batch][partners]

    return np.concatenate(chosen), np.concatenate(threads.parallel(matched, range(batches)))


def check_noise(noise: ArrayLike, draws: np.ndarray) -> np.ndarray:
    """A user's base points, one for each draw. A flow always starts from a standard normal."""
    points = checks.samples("noise", noise)
    if points.shape != draws.shape:
        raise ValueError(
            f"noise must have one base point for each row of samples, shaped {draws.shape}; "
            f"got {points.shape}."
        )
    allowed = NOISE_TOLERANCE + NOISE_ERRORS / np.sqrt(len(points))
    mean, deviation = points.mean(0), points.std(0)
    if (is_off := (np.abs(mean) > allowed) | (np.abs(deviation - 1) > allowed)).any():
        column = int(is_off.argmax())
        raise ValueError(
            f"noise must be draws of a standard normal, but its column {column} has the mean "
            f"{mean[column]:.3g} and the deviation {deviation[column]:.3g}. For reflow, draw z "
            "from one, and pass samples=flow.forward(z), noise=z."
        )
    return points
