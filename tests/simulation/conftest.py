import functools

import jax
import pytest

import flowlib
from flowlib.simulation import tasks


@pytest.fixture(scope="session")
def fit():
    """`fit_posterior` with a small network. Fits of one shape share their compilation."""
    small = {"width": 32, "depth": 1, "batch_size": 256, "num_steps": 300, "progress_bar": False}
    return functools.partial(flowlib.fit_posterior, jax.random.key(1), **small)


@pytest.fixture(scope="session")
def moons():
    return tasks.two_moons.simulations(jax.random.key(0), 10_000)


@pytest.fixture(scope="session")
def flow(fit, moons):
    return fit(*moons, bounds=(-1, 1), num_steps=2500).flow
