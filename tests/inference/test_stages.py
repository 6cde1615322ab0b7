"""Each stage of `infer` alone, on two normal modes that hold a quarter and three quarters."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx
from scipy import stats

import flowlib
from flowlib.inference import tempering
from flowlib.inference.adaptation.stage import adapt
from flowlib.inference.config import Config
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.exploration import explore
from flowlib.inference.fitting import fit
from flowlib.inference.meter import Meter
from flowlib.inference.outcome import Records, new_result
from flowlib.inference.preparation import Undefined
from flowlib.inference.run import Run
from flowlib.inference.sampling import sample
from flowlib.inference.starts import Reference
from tests.running import KEY

LOG_EVIDENCE = 3.0


def two_modes(x):
    light = jnp.log(0.25) + jax.scipy.stats.norm.logpdf(x, -6, 1).sum()
    heavy = jnp.log(0.75) + jax.scipy.stats.norm.logpdf(x, 5, 0.2).sum()
    return jnp.logaddexp(light, heavy) + LOG_EVIDENCE


TARGET = flowlib.Target(two_modes, 2)


@pytest.fixture(scope="module", autouse=True)
def as_infer_runs_them():
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield


@pytest.fixture(scope="module")
def run():
    found, explored = explore(KEY, TARGET, Run())
    start, fitted = fit(KEY, found, Run())
    tuned, adapted = adapt(KEY, found, start, Run())
    chains, drawn, sampled = sample(KEY, found, tuned, Run())
    states = {"found": found, "start": start, "tuned": tuned, "chains": chains, "drawn": drawn}
    return states | {"stages": Records(explored, fitted, adapted, sampled)}


def test_a_stage_changes_none_of_its_arguments(run):
    found, start = run["found"], run["start"]
    arrays = jax.tree.leaves([found.maxima, found.particles, found.starts, start])
    before = [np.copy(array) for array in arrays]
    given = Run(spent=7)
    again, record = adapt(KEY, found, start, given)
    assert all(np.array_equal(old, new) for old, new in zip(before, arrays, strict=True))
    assert given.spent == 7 and record.gradients == run["stages"].adapt.gradients
    np.testing.assert_array_equal(again.x, run["tuned"].x)


@pytest.mark.slow
def test_explore_finds_each_maximum_with_its_mass(run):
    heavy, light = run["found"].maxima
    assert (*heavy.x, *light.x) == approx([5, 5, -6, -6], abs=1e-3)
    assert (*heavy.widths, *light.widths) == approx([0.2, 0.2, 1, 1], rel=0.01)
    assert np.exp([heavy.log_mass, light.log_mass]) == approx(
        np.array([0.75, 0.25]) * np.exp(3), rel=0.01
    )
    assert min(run["stages"].explore.search.times_reached) >= 3


def test_tempering_reaches_the_target_and_estimates_its_evidence(run):
    reference = Reference.of(TARGET)
    evaluator = Evaluator.of(TARGET, Config(), Meter(), reference)
    particles, _, record = tempering.temper(
        np.random.default_rng(0), evaluator, reference, run["found"].symmetry, 4000, Run()
    )
    assert record.betas[[0, -1]].tolist() == [0, 1]
    assert record.log_evidence == approx(LOG_EVIDENCE, abs=0.5)
    last = particles[:, -1]
    assert last[last[:, 0] > 0].std(0) == approx(0.2, rel=0.1)


def test_fit_gives_a_normalised_density_close_to_the_target(run):
    proposal = run["start"].proposal
    x = proposal.sample(np.random.default_rng(0), 4000)
    assert np.mean(proposal.log_prob(x) - TARGET.log_density(x) + LOG_EVIDENCE) == approx(
        0, abs=0.1
    )


def test_adapt_ends_with_jumps_that_are_accepted(run):
    assert run["tuned"].jump_rate > 0.7
    assert run["tuned"].log_evidence == approx(LOG_EVIDENCE, abs=0.05)
    assert not run["stages"].adapt.stopped_short


def test_adapt_mends_weights_that_were_fitted_wrongly_or_says_that_it_ran_out(run):
    start, weights = run["start"], run["start"].proposal.weights
    uneven = np.log(np.where(weights == weights.max(), 0.02, 0.98 / (len(weights) - 1)))
    wrong = dataclasses.replace(start.proposal.mixture, log_weights=uneven)
    start = dataclasses.replace(start, proposal=dataclasses.replace(start.proposal, mixture=wrong))
    assert adapt(KEY, run["found"], start, Run(Config(max_rounds=1)))[1].stopped_short
    tuned, adapted = adapt(KEY, run["found"], start, Run())
    assert (tuned.proposal.sample(np.random.default_rng(0), 4000)[:, 0] > 0).mean() == approx(
        0.75, abs=0.06
    )
    assert not adapted.stopped_short


def test_sample_draws_the_target(run):
    x = run["drawn"].x
    assert x.shape == (4, 1000, 2)

    def cdf(x):
        return 0.25 * stats.norm.cdf(x, -6) + 0.75 * stats.norm.cdf(x, 5, 0.2)

    assert stats.kstest(x[:, ::2, 0].ravel(), cdf).pvalue > 1e-3


def verdict(run, *, found=(), search=(), x=None, diverging=None, size=512, **explored):
    """The problems, with some of what the stages reported replaced."""
    record = run["stages"].explore
    search = dataclasses.replace(record.search, **dict(search))
    records = run["stages"]._replace(explore=dataclasses.replace(record, search=search, **explored))
    drawn = run["drawn"]._replace(x=run["drawn"].x if x is None else x)
    chains = run["chains"]
    if diverging is not None:  # and with weights too uneven for jumps to make up for that
        chains = dataclasses.replace(chains, proposed=np.arange(4000.0))
        drawn = drawn._replace(stats=drawn.stats | {"diverging": diverging})
    state = dataclasses.replace(run["found"], **dict(found))
    asked = Run(Config(num_particles=size))
    result = new_result(KEY, state, run["tuned"], chains, drawn, records, asked)
    return {problem.code: problem.message for problem in result.findings}


def test_diagnose_finds_nothing_in_a_sound_run(run):
    assert verdict(run) == {}


def test_a_small_search_and_a_spent_budget_are_problems(run):
    assert set(verdict(run, size=64)) == {"little_exploration"}
    assert "explore" in verdict(run, out_of_budget=True)["out_of_budget"]


def test_a_density_that_is_often_nan_is_a_problem(run):
    assert "'y'" in verdict(run, undefined=Undefined(0.3, "domain", "y"))["undefined_density"]


def test_a_mode_that_was_met_by_luck_is_a_problem(run):
    untempered = {"log_evidence": -np.inf}
    once = verdict(run, found=untempered, search={"times_reached": np.array([1, 40])})
    assert re.search("7[2-5]% of the mass", once["incomplete_search"])
    twice = {"times_reached": np.array([2, 40]), "stopped_short": True}
    assert "found 2 times" in verdict(run, found=untempered, search=twice)["incomplete_search"]


def test_draws_that_lack_a_known_mode_are_a_problem(run):
    x = run["drawn"].x
    found = verdict(run, x=np.where(x > 0, x, 5 + 0.2 * (x + 6)))
    assert "25% of the mass" in found["missed_mode"]
    assert "x[" in found["unsettled"]


def test_mass_that_tempering_saw_and_the_draws_lack_is_a_problem(run):
    assert set(verdict(run, found={"log_evidence": LOG_EVIDENCE + 8})) == {"lost_mass"}


def test_mass_at_a_point_that_the_search_set_aside_is_a_problem(run):
    more = LOG_EVIDENCE + 8
    assert set(verdict(run, search={"least_log_evidence": more})) == {"lost_mass"}
    assert set(verdict(run, search={"noisy_log_mass": more})) == {"noisy_density"}


def test_divergences_are_a_problem_that_says_where_they_lie(run):
    found = verdict(run, diverging=run["drawn"].x[..., 1] < -7)
    assert "x[1] is low" in found["divergences"]
