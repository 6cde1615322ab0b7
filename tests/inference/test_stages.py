"""Each stage of `infer` alone, on two normal modes that hold a quarter and three quarters."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx
from scipy import stats

import flowlib
from flowlib.inference import tempering
from flowlib.inference.adaptation import adapt
from flowlib.inference.diagnosis import Landmarks, of_draws, of_search
from flowlib.inference.exploration import explore
from flowlib.inference.fitting import fit
from flowlib.inference.meter import Meter
from flowlib.inference.reference import Reference
from flowlib.inference.sampling import sample
from flowlib.inference.settings import Settings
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
    settings = Settings()
    found, explored = explore(KEY, TARGET, settings)
    start, fitted = fit(KEY, TARGET, found, settings)
    tuned, adapted = adapt(KEY, TARGET, found, start, settings)
    (chains, drawn), sampled = sample(KEY, TARGET, found, tuned, settings)
    stages = {"explore": explored, "fit": fitted, "adapt": adapted, "sample": sampled}
    assert sum(stage.gradients for stage in stages.values()) == settings.meter.spent
    states = {"found": found, "start": start, "tuned": tuned, "chains": chains, "drawn": drawn}
    return states | {"stages": stages}


@pytest.mark.slow
def test_explore_finds_each_maximum_with_its_mass(run):
    heavy, light = run["found"].maxima
    assert (*heavy.x, *light.x) == approx([5, 5, -6, -6], abs=1e-3)
    assert (*heavy.widths, *light.widths) == approx([0.2, 0.2, 1, 1], rel=0.01)
    assert np.exp([heavy.log_mass, light.log_mass]) == approx(
        np.array([0.75, 0.25]) * np.exp(3), rel=0.01
    )
    assert min(run["stages"]["explore"].searched.times_found) >= 3


def test_tempering_reaches_the_target_and_estimates_its_evidence(run):
    reference = Reference.of(TARGET)
    found = dataclasses.replace(run["found"], reference=reference)
    particles, cooled = tempering.temper(
        np.random.default_rng(0),
        found.evaluator(TARGET, Meter()),
        reference,
        found.symmetry,
        4000,
        Settings(),
    )
    assert cooled.betas[[0, -1]].tolist() == [0, 1]
    assert cooled.log_evidence == approx(LOG_EVIDENCE, abs=0.5)
    last = particles.history[:, -1]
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
    assert not run["stages"]["adapt"].ran_out


def test_adapt_mends_weights_that_were_fitted_wrongly_or_says_that_it_ran_out(run):
    start, weights = run["start"], run["start"].proposal.weights
    uneven = np.log(np.where(weights == weights.max(), 0.02, 0.98 / (len(weights) - 1)))
    wrong = dataclasses.replace(start.proposal.mixture, log_weights=uneven)
    start = dataclasses.replace(start, proposal=dataclasses.replace(start.proposal, mixture=wrong))
    assert adapt(KEY, TARGET, run["found"], start, Settings(max_rounds=1))[1].ran_out
    tuned, adapted = adapt(KEY, TARGET, run["found"], start, Settings())
    assert (tuned.proposal.sample(np.random.default_rng(0), 4000)[:, 0] > 0).mean() == approx(
        0.75, abs=0.06
    )
    assert not adapted.ran_out


def test_sample_draws_the_target(run):
    x = run["drawn"].x
    assert x.shape == (4, 1000, 2)

    def cdf(x):
        return 0.25 * stats.norm.cdf(x, -6) + 0.75 * stats.norm.cdf(x, 5, 0.2)

    assert stats.kstest(x[:, ::2, 0].ravel(), cdf).pvalue > 1e-3


def verdict(run, *, found=None, searched=None, x=None, diverging=None, **explored):
    """The problem codes, with some of what the stages reported replaced."""
    record = run["stages"]["explore"]
    record = dataclasses.replace(
        record, searched=dataclasses.replace(record.searched, **searched or {}), **explored
    )
    drawn, chains = run["drawn"], run["chains"]
    drawn = drawn._replace(x=drawn.x if x is None else x)
    if diverging is not None:  # and with weights too uneven for jumps to make up for that
        drawn = drawn._replace(stats=drawn.stats | {"diverging": diverging})
        chains = dataclasses.replace(chains, proposed=np.arange(4000.0))
    state, stages = (
        dataclasses.replace(run["found"], **found or {}),
        run["stages"] | {"explore": record},
    )
    landmarks = Landmarks(state.maxima, state.log_evidence, run["tuned"].x)
    problems = of_search(TARGET, state, run["tuned"], stages, chains.proposed, LOG_EVIDENCE)
    problems += of_draws(TARGET, landmarks, drawn, chains.proposed, (LOG_EVIDENCE, 0.01))
    return {problem.code: problem.message for problem in problems}


def test_diagnose_finds_nothing_in_a_sound_run(run):
    assert verdict(run) == {}


def test_a_small_search_and_a_spent_budget_are_problems(run):
    assert set(verdict(run, num_particles=64)) == {"little_exploration"}
    assert "explore" in verdict(run, out_of_budget=True)["out_of_budget"]


def test_a_density_that_is_often_nan_is_a_problem(run):
    assert "'y'" in verdict(run, undefined=("y", 0.3))["undefined_density"]


def test_a_mode_that_was_met_by_luck_is_a_problem(run):
    untempered = {"log_evidence": -np.inf}
    once = verdict(run, found=untempered, searched={"times_found": np.array([1, 40])})
    assert "75% of the mass" in once["incomplete_search"]
    twice = {"times_found": np.array([2, 40]), "ran_out": True}
    assert "only 2 times" in verdict(run, found=untempered, searched=twice)["incomplete_search"]


def test_draws_that_lack_a_known_mode_are_a_problem(run):
    x = run["drawn"].x
    found = verdict(run, x=np.where(x > 0, x, 5 + 0.2 * (x + 6)))
    assert "25% of the mass" in found["missed_mode"]
    assert "x[" in found["unsettled"]


def test_mass_that_tempering_saw_and_the_draws_lack_is_a_problem(run):
    assert set(verdict(run, found={"log_evidence": LOG_EVIDENCE + 8})) == {"lost_mass"}


def test_divergences_are_a_problem_that_says_where_they_lie(run):
    assert "x[1] is low" in verdict(run, diverging=run["drawn"].x[..., 1] < -7)["divergences"]
