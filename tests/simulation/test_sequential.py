import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import flowlib
from flowlib.simulation import diagnosis, study, truncation
from flowlib.simulation.runs import RoundPosterior

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
PRIOR, OBSERVED = dist.Uniform(np.full(2, -10.0), 10.0), np.array([3.0, -4.0])


class Simulator:
    """x ~ N(θ, 0.3²) in plain NumPy. It fails in part of the prior, and counts its runs."""

    def __init__(self, dies_after=np.inf):
        self.runs, self.dies_after = 0, dies_after

    def __call__(self, key, theta):
        if self.runs >= self.dies_after:
            raise KeyboardInterrupt
        self.runs += len(theta)
        x = np.random.default_rng(jax.random.key_data(key).tolist()).normal(theta, 0.3)
        return np.where(theta[:, :1] < -8, np.nan, x)


def run(simulator, observed=OBSERVED, prior=PRIOR, **options):
    options = {"num_simulations": 401, "num_rounds": 2, "progress_bar": False} | options
    return flowlib.fit_sequential(KEY, simulator, prior, observed, **options)


@pytest.fixture(scope="module")
def unbroken():
    return run(simulator := Simulator()), simulator


def test_the_posterior_is_the_exact_one():
    """From a few hundred runs it is widened by about a quarter, and so this takes more."""
    fit = run(Simulator(), num_simulations=1500, num_rounds=3)
    draws = np.asarray(fit.flow.sample(KEY, 1000))
    np.testing.assert_allclose(draws.mean(0), OBSERVED, atol=0.12)
    np.testing.assert_allclose(draws.std(0), 0.3, rtol=0.25)
    assert not fit.problems and "No check failed" in repr(fit)


def test_the_budget_is_kept_spent_near_the_observation_and_failures_are_counted(unbroken):
    fit, simulator = unbroken
    assert simulator.runs == len(fit.theta) == len(fit.x) == 401
    assert fit.num_failed == np.sum(fit.theta[:, 0] < -8) > 0
    assert np.abs(fit.theta[fit.rounds == 1] - OBSERVED).max() < 3


def test_a_kill_loses_no_finished_batch(unbroken, tmp_path):
    first, second = Simulator(dies_after=280), Simulator()
    with pytest.raises(KeyboardInterrupt) as killed:
        run(first, checkpoint=tmp_path / "run")
    for theta, x in (killed.value.simulations, flowlib.load(tmp_path / "run")):
        np.testing.assert_array_equal(theta, unbroken[0].theta[: first.runs])
        np.testing.assert_array_equal(x, unbroken[0].x[: first.runs])
    resumed = run(second, checkpoint=tmp_path / "run")
    assert first.runs + second.runs == 401
    np.testing.assert_array_equal(resumed.x, unbroken[0].x)
    np.testing.assert_array_equal(resumed.draws, unbroken[0].draws)
    with pytest.raises(ValueError, match="was not written by a run with this observation"):
        run(second, OBSERVED + 1, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="was not written by a run with this prior"):
        run(
            second,
            prior=dist.TruncatedNormal(np.zeros(2), 50, low=-10.0, high=10.0),
            checkpoint=tmp_path / "run",
        )


def test_a_fit_is_saved_with_its_simulations(unbroken, tmp_path):
    fit, _ = unbroken
    flowlib.save(tmp_path / "fit", fit)
    loaded = flowlib.load(tmp_path / "fit")
    assert repr(loaded) == repr(fit)
    for name in ("theta", "x", "rounds", "draws"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(fit, name))
    assert loaded.flow.log_prob(OBSERVED) == fit.flow.log_prob(OBSERVED)
    assert loaded.calibration.coverage(0.9) == fit.calibration.coverage(0.9)


def test_runs_that_are_passed_back_count_towards_a_larger_budget(unbroken):
    (before, _), simulator = unbroken, Simulator()
    fit = run(simulator, num_simulations=600, simulations=(before.theta, before.x))
    assert simulator.runs == 199 and len(np.unique(fit.theta, axis=0)) == 600
    np.testing.assert_array_equal(fit.x[:401], before.x)
    assert np.abs(fit.theta[401:] - OBSERVED).max() < 3
    np.testing.assert_allclose(fit.draws[-1].mean(0), OBSERVED, atol=0.12)
    np.testing.assert_allclose(fit.draws[-1].std(0), 0.3, rtol=0.25)
    assert not fit.problems


@pytest.mark.parametrize("options", [{"num_simulations": 3000}, {"batch_size": 7}])
def test_a_checkpoint_keeps_its_runs_when_the_options_change(options, tmp_path):
    found = []
    for changed, runs in (({}, 80), (options, 20)):
        with pytest.raises(KeyboardInterrupt) as killed:
            run(Simulator(dies_after=runs), checkpoint=tmp_path / "run", **changed)
        found.append(killed.value.simulations)
    first, second = found
    np.testing.assert_array_equal(second.x[: len(first.x)], first.x)
    assert len(first.theta) < len(second.theta) == len(np.unique(second.theta, axis=0))
    noise = (second.x - second.theta).round(9)[second.theta[:, 0] > -8]
    assert len(np.unique(noise, axis=0)) == len(noise)  # so no key was used twice


def test_a_checkpoint_with_no_runs_in_it_blocks_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(Simulator(dies_after=0), checkpoint=tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        run(Simulator(dies_after=1), OBSERVED + 1, checkpoint=tmp_path / "run")
    assert len(flowlib.load(tmp_path / "run").theta) == 41


def test_runs_of_another_prior_are_a_problem():
    theta = np.random.default_rng(1).normal(OBSERVED + 0.5, 0.4, (300, 2))
    options = {"num_simulations": 300, "num_rounds": 1}
    fit = run(Simulator(dies_after=0), simulations=(theta, Simulator()(KEY, theta)), **options)
    assert "not_from_prior" in [problem.code for problem in fit.problems]


@pytest.mark.parametrize(
    ("draw", "is_distorted"),
    [
        (lambda rng: rng.uniform(-20, 20, 600), False),
        (lambda rng: np.append(rng.uniform(-20, 20, 200), rng.uniform(-4, 4, 400)), False),
        (lambda rng: rng.normal(0, 8, 600), False),
        (lambda rng: rng.normal(0, 1.2, 600), True),
        (lambda rng: rng.normal(4, 2.5, 600), True),
        (lambda rng: rng.uniform(-20, 0, 600), True),
    ],
    ids=["prior", "cut prior", "level nearby", "narrow", "sloping", "ends at the posterior"],
)
def test_runs_are_doubted_only_if_they_differ_from_the_prior_near_the_posterior(draw, is_distorted):
    for rng in np.random.default_rng(0).spawn(5):
        prior, posterior = rng.uniform(-20, 20, (4000, 1)), rng.normal(0, 1, (4000, 1))
        found = diagnosis.distorted_parameter(draw(rng)[:, None], prior, posterior)
        assert (found is not None) == is_distorted


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"prior": dist.Normal(np.zeros(65), 1)}, "past the limit of 64"),
        ({"prior": dist.ImproperUniform(dist.constraints.real, (2,), ())}, "proper"),
        ({"prior": dist.Normal(np.array([0, 1e30]), 1)}, r"theta\[1\] a single value"),
        ({"observed": np.zeros(900_000), "num_simulations": 100}, "summary"),
        (
            {"observed": np.zeros(300_000), "num_simulations": 1000, "checkpoint": "no/file"},
            "2 GiB",
        ),
        ({"checkpoint": "no/such/folder"}, "does not exist"),
        ({"simulations": np.zeros((5, 2))}, "a pair"),
        ({"simulations": (np.zeros((5, 3)), np.zeros((5, 2)))}, "theta in simulations"),
        ({"simulations": (np.zeros((5, 2)), np.zeros((4, 2)))}, "5 rows of theta"),
    ],
)
def test_every_limit_is_checked_before_the_first_simulation(arguments, words):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=words):
        run(simulator := Simulator(), **arguments)
    assert simulator.runs == 0


def test_an_observation_that_the_simulator_cannot_make_is_a_problem():
    fit = run(Simulator(), np.array([40.0, 0.0]), num_simulations=100, num_rounds=1)
    assert "unfamiliar_observation" in [problem.code for problem in fit.problems]


def test_a_round_that_cuts_off_the_posterior_is_a_problem(monkeypatch):
    def misled(self, rng):
        draws = rng.normal(OBSERVED + 0.9, 0.2, (study.NUM_POSTERIOR_DRAWS, 2))
        return RoundPosterior(draws, widened=1.0)

    monkeypatch.setattr(study.Study, "posterior_so_far", misled)
    codes = {problem.code for problem in run(Simulator()).problems}
    assert codes & {"cut_too_soon", "unfamiliar_observation"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"simulator": lambda key, theta: theta[0]}, "must return 41 rows"),
        ({"simulator": lambda key, theta: theta[:, :1]}, "shaped as observed"),
        ({"simulator": lambda key, theta: theta * np.nan}, "gave NaN or inf"),
        ({"simulator": 3}, "must be a function"),
        ({"prior": dist.Dirichlet(np.ones(3))}, "inside the simulator"),
        ({"prior": dist.Poisson(3.0)}, "continuous"),
        ({"prior": (0, 1)}, "dist.Uniform"),
        ({"observed": [np.nan, 1]}, "observed"),
        ({"num_simulations": 10}, "num_simulations"),
    ],
)
def test_bad_input_names_its_cause(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        run(**{"simulator": Simulator()} | arguments)


def test_a_cut_prior_keeps_its_shape_within_the_region():
    rng, prior = np.random.default_rng(0), truncation.Prior(dist.Exponential(1.0))
    region = truncation.Region.around(rng, rng.uniform(1, 3, (4000, 1)))
    drawn = truncation.draw(rng, prior, [region], 2000)[:, 0]
    assert 0.7 < drawn.min() < 1.02 and 2.95 < drawn.max() < 3.3
    exact = stats.truncexpon(2, loc=1)
    assert stats.kstest(drawn[(drawn > 1) & (drawn < 3)], exact.cdf).pvalue > 1e-3


def test_runs_that_differ_from_the_prior_only_in_their_correlation_are_doubted():
    rng = np.random.default_rng(0)
    theta = rng.multivariate_normal([0, 0], [[1, 0.95], [0.95, 1]], 600)
    learned = rng.multivariate_normal([0, 0], [[0.3, 0.26], [0.26, 0.3]], 4000)
    assert diagnosis.distorted_parameter(theta, rng.normal(size=(4000, 2)), learned) is not None
