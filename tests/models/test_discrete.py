"""Discrete latents come back from their exact conditionals."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from pytest import approx
from scipy import special, stats

import flowlib
from flowlib.models import labels
from tests.running import KEY, codes, infer

pytestmark = pytest.mark.slow

STICKY = jnp.array([[0.8, 0.2], [0.3, 0.7]])
Y = np.array([0.1, 1.3, 0.4, 0.9, -0.2])


def chain(gap):
    def step(state, y):
        state = sample("state", dist.Categorical(STICKY[state]))
        sample("y", dist.Normal(gap * state), obs=y)
        return state, None

    scan(step, 0, Y)


def two_chains(gap):
    def step(states, y):
        first = sample("first", dist.Categorical(STICKY[states[0]]))
        second = sample("second", dist.Categorical(STICKY[states[1]]))
        sample("y", dist.Normal(gap * (first - second), 0.5), obs=y)
        return (first, second), None

    scan(step, (0, 1), Y[:3])


def chains_in_a_plate(gap):
    def step(state, y):
        with plate("animal", 2):
            state = sample("state", dist.Categorical(STICKY[state]))
            sample("y", dist.Normal(gap * state), obs=y)
        return state, None

    scan(step, jnp.zeros(2, int), np.array([[0.1, 1.5], [1.2, 0.0], [0.3, 0.8]]))


def second_order(gap):
    def step(states, y):
        state = sample("state", dist.Bernoulli(0.2 + 0.6 * (states[0] == states[1])))
        sample("y", dist.Normal(gap * state), obs=y)
        return (states[1], state), None

    scan(step, (0, 0), Y, history=2)


def rows_then_a_global(gap):
    with plate("row", 3):
        label = sample("label", dist.Bernoulli(0.4))
    regime = sample("regime", dist.DiscreteUniform(1, 2))
    with plate("row", 3):
        sample("y", dist.Normal(gap * label * regime, 0.5), obs=Y[:3])


@pytest.mark.parametrize(
    "rest", [chain, two_chains, chains_in_a_plate, second_order, rows_then_a_global]
)
def test_labels_follow_their_joint_conditional(rest, x64):
    def model():
        rest(sample("gap", dist.Normal()))

    target = flowlib.Target.from_numpyro(model)
    read, count = target.posterior.model, 20_000
    drawn = labels.complete(read, {"gap": np.full((1, count), 1.2)}, seed=0)
    sites = read.layout.having("discrete")
    found = np.hstack([drawn[site.name].reshape(count, -1) for site in sites])

    lows = found.min(0)
    every = lows + np.array(list(itertools.product([0, 1], repeat=found.shape[1])))
    parts = np.split(every, np.cumsum([site.size for site in sites])[:-1], axis=1)
    values = {
        site.name: part.reshape(-1, *site.shape) for site, part in zip(sites, parts, strict=True)
    }
    joint = jax.vmap(lambda own: log_density(model, (), {}, own | {"gap": 1.2})[0])(values)
    assert target.log_density([1.2]) == approx(special.logsumexp(joint))
    shares = (found[:, None] == every).all(-1).mean(0)
    assert np.abs(shares - special.softmax(joint)).sum() / 2 < 0.025


def test_a_change_point_is_returned_with_what_depends_on_it():
    rng = np.random.default_rng(0)
    counts = np.r_[rng.poisson(6, 12), rng.poisson(2, 18)]

    def model(counts):
        early, late = sample("early", dist.Exponential(0.2)), sample("late", dist.Exponential(0.2))
        switch = sample("switch", dist.Categorical(logits=jnp.zeros(30)))
        numpyro.deterministic("date", 1900 + switch)
        with plate("year", 30):
            sample(
                "counts", dist.Poisson(jnp.where(jnp.arange(30) < switch, early, late)), obs=counts
            )

    def side(total, n):
        return special.gammaln(total + 1) - (total + 1) * np.log(n + 0.2)

    k, before = np.arange(30), np.r_[0, counts.cumsum()[:-1]]
    exact = special.softmax(side(before, k) + side(counts.sum() - before, 30 - k))
    result = infer(model, counts)
    switch = result.samples["switch"]
    assert np.bincount(switch.ravel(), minlength=30) / switch.size == approx(exact, abs=0.05)
    np.testing.assert_array_equal(result.samples["date"], 1900 + switch)
    np.testing.assert_array_equal(
        result.extend(KEY, 5, progress_bar=False).samples["switch"][:, :1000], switch
    )
    assert not codes(result)
    assert "counts share discrete latents" in result.summary()


def test_rows_outside_a_plate_are_refused():
    def model(y):
        label = sample("label", dist.Bernoulli(0.5))
        sample("y", dist.Normal(sample("m", dist.Normal()) + label, 1), obs=y)

    with pytest.raises(flowlib.ModelError, match=r"Missing a plate.*'y'"):
        infer(model, Y)


@pytest.mark.parametrize(
    ("rows", "read"),
    [
        (6, lambda centre: centre[..., np.repeat(np.arange(3), 2)]),
        (3, lambda centre: centre[..., ::-1]),
    ],
    ids=["another plate", "other rows"],
)
def test_labels_that_are_read_from_elsewhere_are_refused(rows, read):
    def model():
        with plate("group", 3):
            centre = 2 * sample("flag", dist.Bernoulli(0.5)) + sample("raw", dist.Normal())
        with plate("group" if rows == 3 else "row", rows):
            sample("y", dist.Normal(read(centre), 1), obs=np.linspace(-1, 3, rows))

    with pytest.raises(flowlib.ModelError, match="Enumeration cannot sum out 'flag'"):
        infer(model)


def test_pointwise_log_likelihood_under_labels_and_a_scale(x64):
    other = np.array([0.3, 0.1])

    def model():
        m = sample("m", dist.Normal())
        with plate("row", 5), handlers.scale(scale=2.0):
            sample("y", dist.Normal(m + sample("label", dist.Bernoulli(0.5)), 1), obs=Y)
        with plate("extra", 2):
            sample("other", dist.Normal(m, 1), obs=other)

    posterior = flowlib.Target.from_numpyro(model).posterior
    found = posterior.at(("pointwise",), np.array([0.4]))["pointwise"]
    assert found["other"] == approx(stats.norm.logpdf(other, 0.4))
    assert found["y"] == approx(2 * np.log((stats.norm.pdf(Y, 0.4) + stats.norm.pdf(Y, 1.4)) / 2))


@pytest.mark.parametrize("in_scan", [False, True])
def test_labels_that_a_mask_removes_add_nothing_to_the_evidence(in_scan):
    y, offsets = np.array([-2.1, 1.9, 2.2, 0, 0, 0, 0]), np.array([-2.0, 0, 2])

    def row(m, y, real):
        with numpyro.handlers.mask(mask=real):
            label = numpyro.sample("label", dist.Categorical(jnp.ones(3) / 3))
            numpyro.sample("y", dist.Normal(m + jnp.asarray(offsets)[label], 1), obs=y)

    def model(y, real):
        m = numpyro.sample("m", dist.Normal(0, 1))
        if in_scan:
            scan(lambda _, both: (0.0, row(m, *both)), 0.0, (y, real))
            return
        with numpyro.plate("row", len(y)):
            row(m, y, real)

    m = np.linspace(-8, 8, 4001)
    rows = stats.norm.pdf(y[:3, None, None], m + offsets[:, None]).mean(1)
    exact = np.log(np.trapezoid(stats.norm.pdf(m) * rows.prod(0), m))
    result = infer(model, y, np.arange(7) < 3)
    weighted = flowlib.importance_sample(KEY, result.target, result.flow, 4000)
    longer = result.extend(KEY, 10, progress_bar=False)
    assert [own.log_evidence for own in (result, weighted, longer)] == approx([exact] * 3, abs=0.05)


def test_there_is_no_evidence_where_the_labels_priors_do_not_sum_to_one():
    def model():
        chance = numpyro.sample("chance", dist.Beta(2, 2))
        with numpyro.handlers.scale(scale=0.5):
            label = numpyro.sample("label", dist.Bernoulli(chance))
        numpyro.sample("y", dist.Normal(label), obs=1.0)

    assert infer(model).log_evidence is None


def test_a_masked_label_whose_prior_is_a_factor_is_not_taken_for_padding():
    def model():
        sample("spare", dist.Normal())
        with plate("row", 4):
            label = sample("label", dist.Bernoulli(0.3).mask(False))
            numpyro.factor("prior", dist.Bernoulli(0.3).log_prob(label))

    result = infer(model)
    assert result.log_evidence is None
    weighted = flowlib.importance_sample(KEY, result.target, result.flow, 4000)
    assert weighted.log_evidence == approx(0, abs=0.03)
