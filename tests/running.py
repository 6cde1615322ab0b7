"""What the tests of whole runs share."""

import jax
import numpy as np
from scipy.special import softmax

import flowlib

KEY = jax.random.key(0)


def infer(model, *args, **options):
    return flowlib.infer(KEY, model, args, progress_bar=False, **options)


def codes(result):
    return {problem.code for problem in result.problems}


def mean(draws):
    return np.mean(draws, axis=(0, 1))


def grid_mean(values, log_density):
    """The mean of some values on an even grid, under a log density there."""
    return softmax(log_density) @ values
