"""Which base point each draw is paired with, in flow matching.

Any pairing of standard normal points with the draws teaches a flow the same distribution. What it
changes is how often the straight lines between pairs cross. Where they do not, the learned paths
are straight too, and a few Euler steps can follow them.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from flowlib.runtime import checks, threads

COUPLINGS = "independent", "optimal"
TRANSPORT_BATCH = 256  # points that are matched with each other; the cost grows as its cube
MAX_PAIRS = 2**17  # that are made before training, which then draws its batches from them


def optimal_pairs(
    rng: np.random.Generator, draws: np.ndarray, num_pairs: int
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of the draws and a base point for each, by optimal transport within minibatches.

    Each batch of draws is matched to as many normal points so that the sum of the squared distances
    is least (Tong et al. 2024, arXiv:2302.00482; Pooladian et al. 2023, arXiv:2304.14772).

    Args:
        rng: The source of the batches and of the base points.
        draws: Standardised draws, shaped (n, dim).
        num_pairs: How many pairs are wanted. It is capped, and rounded up to whole batches.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    num_batches = math.ceil(min(num_pairs, MAX_PAIRS) / TRANSPORT_BATCH)
    # Every row is used about equally often, so the pairs keep the draws' distribution.
    cycled_rows = np.resize(rng.permutation(len(draws)), num_batches * TRANSPORT_BATCH)
    rows = rng.permutation(cycled_rows)
    batches = draws[rows].reshape(num_batches, TRANSPORT_BATCH, draws.shape[1])
    noise = rng.standard_normal(batches.shape)

    def matched_noise(index: int) -> np.ndarray:
        # ‖x − z‖² = ‖x‖² + ‖z‖² − 2 x·z, and only the last term's sum depends on the matching.
        inner_products = batches[index] @ noise[index].T
        _, partners = linear_sum_assignment(inner_products, maximize=True)
        return noise[index][partners]

    matched = threads.parallel(matched_noise, range(num_batches))
    return np.concatenate(batches), np.concatenate(matched)


def check_noise(noise: ArrayLike, draws: np.ndarray) -> np.ndarray:
    """A user's base points, one for each draw. A flow always starts from a standard normal."""
    points = checks.samples("noise", noise)
    if points.shape != draws.shape:
        raise ValueError(
            f"noise must have one base point for each row of samples, shaped {draws.shape}; "
            f"got {points.shape}."
        )

    # Only a gross departure is refused: 0.1, and five standard errors on top of that.
    tolerance = 0.1 + 5 / np.sqrt(len(points))
    mean = points.mean(0)
    deviation = points.std(0)
    is_off = (np.abs(mean) > tolerance) | (np.abs(deviation - 1) > tolerance)
    if is_off.any():
        column = int(is_off.argmax())
        raise ValueError(
            f"noise must be draws of a standard normal, but its column {column} has the mean "
            f"{mean[column]:.3g} and the sd {deviation[column]:.3g}. For reflow, draw z "
            "from one, and pass samples=flow.forward(z), noise=z."
        )
    return points
