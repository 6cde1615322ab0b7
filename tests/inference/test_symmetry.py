"""Labels and signs that make equal copies of every mode."""

import math

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from pytest import approx
from scipy import stats

from tests.running import codes, infer

pytestmark = pytest.mark.slow

CENTRES = np.array([-15.0, -9, -3, 3, 9, 15])
CLUSTERS = np.random.default_rng(0).normal(CENTRES[:, None], 0.5, (6, 10))


def mixture(prior_means):
    with plate("label", 6):
        centre = sample("centre", dist.Normal(prior_means, 10))
    with plate("row", CLUSTERS.size):
        parts = dist.Categorical(np.full(6, 1 / 6)), dist.Normal(centre, 0.5)
        sample("y", dist.MixtureSameFamily(*parts), obs=CLUSTERS.ravel())


@pytest.fixture(scope="module")
def labelled():
    return infer(mixture, 0.0)


def test_six_labels_count_720_times_in_the_evidence(labelled):
    one = stats.multivariate_normal(np.zeros(10), 0.25 * np.eye(10) + 100).logpdf(CLUSTERS).sum()
    assert labelled.log_evidence == approx(
        one - 60 * np.log(6) + np.log(math.factorial(6)), abs=0.05
    )
    assert not codes(labelled)


def test_the_draws_cover_every_labelling_and_the_modes_fold_them(labelled):
    ranks = np.concatenate(labelled.samples["centre"]).argsort(1)
    assert len(np.unique(ranks, axis=0)) > 700
    (mode,) = labelled.modes
    assert np.sort(mode.samples["centre"].mean(0)) == approx(CLUSTERS.mean(1), abs=0.03)
    assert "720 equal copies" in labelled.summary()


def test_labels_with_priors_of_their_own_are_not_exchanged():
    def model():
        with plate("label", 2):
            centre = sample("centre", dist.Normal(np.array([-1.0, 1.0]), 3))
        with plate("row", 20):
            parts = dist.Categorical(np.full(2, 0.5)), dist.Normal(centre, 0.5)
            sample("y", dist.MixtureSameFamily(*parts), obs=CLUSTERS[2:4].ravel())

    result = infer(model)
    low, high = CLUSTERS[2:4].mean(1)
    odds = np.exp(2 * (high - low) / (9 + 0.025))
    assert result.copies == 1
    assert (np.diff(result.samples["centre"]) > 0).mean() == approx(odds / (1 + odds), abs=0.04)


def test_signs_that_flip_together():
    def model():
        a, b = sample("a", dist.Normal()), sample("b", dist.Normal())
        sample("product", dist.Normal(a * b, 0.1), obs=4.0)

    result = infer(model)
    assert result.copies == 2
    assert (result.samples["a"] > 0).mean() == approx(0.5, abs=0.03)
    assert (result.samples["a"] * result.samples["b"] > 3).all()
