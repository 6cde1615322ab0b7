import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import flowlib
from flowlib.simulation import tasks
from flowlib.storage.checkpoints import Checkpoint

pytestmark = pytest.mark.slow

KEY = jax.random.key(2)
X = np.array([-0.3, 0.2])


def on_the_moons(draws):
    """The share of draws where the exact posterior has 95%, and the share on one of its moons."""
    draws, target = np.asarray(draws), tasks.two_moons.target(X)
    level = np.quantile(target.log_density(tasks.two_moons.reference(KEY, X, 2000)), 0.05)
    return np.mean(target.log_density(draws) > level), np.mean(draws.sum(1) > 0)


def test_flow_matching_finds_both_moons(fit, moons):
    flow = fit(*moons, bounds=(-1, 1), width=64, depth=2, num_steps=2500).flow
    inside, upper = on_the_moons(flow.sample(KEY, 2000, X))
    assert inside > 0.8
    assert 0.4 < upper < 0.6


def test_score_matching_finds_both_moons(fit, moons):
    flow = fit(*moons, objective="score_matching", bounds=(-1, 1), num_steps=2500).flow
    inside, upper = on_the_moons(flow.sample(KEY, 2000, X))
    assert inside > 0.8
    assert 0.4 < upper < 0.6


def test_log_prob_matches_the_closed_form_on_the_gaussian_linear_task_in_float64(fit):
    task = tasks.gaussian_linear
    theta, x = task.simulations(KEY, 20_200)
    with jax.enable_x64(True):
        flow = fit(theta[200:], x[200:], width=16).flow
        log_q = np.asarray(flow.log_prob(theta[:200], x[:200]))
    exact = stats.norm.logpdf(theta[:200], x[:200] / 2, 0.05**0.5).sum(1)
    assert log_q.dtype == np.float64
    assert np.abs(log_q - exact).mean() < 0.2


def test_units_from_a_millionth_to_a_million_and_outliers_train_well(fit, moons):
    units, origin = np.array([1e-6, 1e6]), np.array([0.0, 3e6])
    theta, x = origin + moons[0] * units, moons[1] * units[::-1]
    theta[:10], x[10:60] = 1e9 * units, x[10:60] * 1e12
    flow = fit(pd.DataFrame(theta), pd.DataFrame(x), bounds=(-np.inf, np.inf), num_steps=2500).flow
    inside, upper = on_the_moons((flow.sample(KEY, 2000, X * units[::-1]) - origin) / units)
    assert inside > 0.7
    assert 0.4 < upper < 0.6
    assert flow.is_unfamiliar([0.0, 1e-5])  # the outliers do not widen what is familiar


def test_constant_columns_do_no_harm(fit):
    theta = np.random.default_rng(0).standard_normal((5000, 2))
    x = np.column_stack([theta.sum(1), np.full(5000, 7.0)])
    theta[:, 1] = 0.3
    with pytest.warns(UserWarning, match="Column 1 of theta is constant"):
        flow = fit(theta, x, bounds=(-np.inf, np.inf)).flow
    draws = np.asarray(flow.sample(KEY, 2000, [1.0, 7.0]))
    np.testing.assert_allclose([draws[:, 0].mean(), draws[:, 0].var()], 0.5, atol=0.08)
    np.testing.assert_allclose(draws[:, 1], 0.3, rtol=1e-5)
    assert flow.is_unfamiliar([[1.0, 7.0], [1.0, 8.0]]).tolist() == [False, True]


def test_an_observation_that_breaks_a_correlation_is_flagged(fit, moons):
    x = moons[0][:, :1] + 0.01 * moons[1]
    flow = fit(moons[0], x, num_steps=1).flow
    assert flow.is_unfamiliar([[0.5, 0.5], [0.5, -0.5]]).tolist() == [False, True]


def test_failed_simulations_are_left_out_and_counted(fit, moons):
    theta, x = (array[:500].copy() for array in moons)
    x[3, 0], x[7, 1], theta[9, 0] = np.nan, np.inf, np.nan
    with pytest.warns(UserWarning, match=r"3 of 500 simulations .*row 3"):
        found = fit(theta, x, num_steps=20)
    clean = fit(*(np.delete(array, [3, 7, 9], 0) for array in (theta, x)), num_steps=20)
    assert eqx.tree_equal(found.flow, clean.flow)


def test_with_no_context_it_learns_a_distribution_in_one_dimension(fit):
    theta = np.random.default_rng(0).exponential(2.0, 5000)
    flow = fit(theta, bounds=(0, np.inf), width=16).flow
    draws = np.asarray(flow.sample(KEY, 2000))
    assert draws.shape == (2000, 1)
    assert stats.kstest(draws[:, 0], stats.expon(scale=2).cdf).statistic < 0.06
    with pytest.raises(ValueError, match="without a context"):
        flow.given([1.0])


@pytest.fixture(scope="module")
def overfit(fit, moons):
    """Too few simulations for the steps, so that training stops early."""
    options = {"num_steps": 3000, "patience": 3, "weight_decay": 0, "validation_fraction": 0.3}
    return lambda **more: fit(moons[0][:100], moons[1][:100], **options | more)


def test_training_stops_early_once_the_held_out_loss_rises(overfit):
    found = overfit()
    assert len(found.losses) < 1500
    assert found.validation_losses.min() < found.validation_losses[-3]


def test_a_run_that_is_killed_again_and_again_ends_with_the_same_weights(
    overfit, tmp_path, monkeypatch
):
    unbroken, write, kills = overfit(), Checkpoint.write, []

    def write_and_die(checkpoint, leaves):
        write(checkpoint, leaves)
        if leaves:  # the first write only tries the path
            *_, losses, _, _ = leaves
            kills.append(len(losses))
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "write", write_and_die)
    for _ in range(len(unbroken.validation_losses)):
        with pytest.raises(KeyboardInterrupt):
            overfit(checkpoint=tmp_path / "run")
    resumed = overfit(checkpoint=tmp_path / "run")
    assert kills == [*range(100, len(unbroken.losses), 100), len(unbroken.losses)]
    assert eqx.tree_equal(resumed.flow, unbroken.flow)
    np.testing.assert_array_equal(resumed.losses, unbroken.losses)


def test_a_file_that_is_not_this_runs_checkpoint_is_left_alone(fit, moons, tmp_path):
    (theta, x), path = (array[:100] for array in moons), tmp_path / "run"
    fit(theta, x, num_steps=5, checkpoint=path)
    before = path.read_bytes()
    for data, options in [(x + 1, {}), (x, {"learning_rate": 0.1}), (x, {"sigma_min": 0.1})]:
        with pytest.raises(ValueError, match="not written by a run with"):
            fit(theta, data, num_steps=5, checkpoint=path, **options)
    assert path.read_bytes() == before
    path.write_text("my thesis, in full")
    with pytest.raises(ValueError, match="another path"):
        fit(theta, x, num_steps=5, checkpoint=path)
    assert path.read_text() == "my thesis, in full"


GOOD = np.random.default_rng(0).uniform(size=(50, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"key": 0}, "key must be"),
        ({"x": GOOD[:40]}, r"theta has 50 rows but x has shape \(40, 2\)"),
        ({"x": (GOOD, GOOD[:3])}, r"x\[1\] has shape"),
        ({"x": [GOOD, GOOD]}, "as a tuple or a dict"),
        ({"x": ()}, "x=None"),
        ({"x": np.zeros((50, 0))}, "length zero"),
        ({"x": np.broadcast_to(0.0, (50, 2000, 2000))}, "past the limit"),
        ({"x": GOOD * np.nan}, "50 of 50 simulations"),
        ({"theta": GOOD[:1], "x": GOOD[:1]}, "at least 20"),
        ({"theta": []}, "at least 20"),
        ({"theta": np.zeros((50, 65))}, "dim from 1 to 64"),
        ({"objective": "nuts"}, "objective must be"),
        ({"beta_max": 10}, "beta_max has no effect"),
        ({"objective": "score_matching", "beta_max": 1}, "biased"),
        ({"objective": "score_matching", "weighting": "even"}, "weighting must be"),
        ({"epsilon": 0}, "epsilon"),
        ({"time_prior_exponent": -1}, "time_prior_exponent"),
        ({"bounds": (0, 0.5)}, "rows outside bounds"),
        ({"bounds": (1, 0)}, "low below high"),
        ({"bounds": 1}, "bounds must be"),
        ({"bounds": ([0, 0, 0], 1)}, "bounds must be"),
        ({"num_steps": 0}, "num_steps"),
        ({"width": 16_384}, "past the limit"),
        ({"checkpoint": True}, "checkpoint must be"),
        ({"embedding": np.tanh}, "Flax module"),
    ],
)
def test_bad_input_gets_an_error_that_names_it(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        flowlib.fit_posterior(**{"key": KEY, "theta": GOOD, "x": GOOD} | arguments)


def test_a_table_is_read_by_its_column_names_also_after_loading(fit, moons, key, tmp_path):
    table = pd.DataFrame(np.asarray(moons[1]), columns=["a", "b"])
    flowlib.save(tmp_path / "flow", fit(moons[0], table, bounds=(-1, 1)).flow)
    flow = flowlib.load(tmp_path / "flow")
    expected = flow.sample(key, 5, table.to_numpy()[0], progress_bar=False)
    np.testing.assert_array_equal(
        flow.sample(key, 5, table[["b", "a"]].iloc[0], progress_bar=False), expected
    )
    with pytest.raises(ValueError, match="columns"):
        flow.given(table.rename(columns={"b": "c"}).iloc[0])


def test_a_tiny_spread_far_from_zero_survives_without_64_bit_mode(fit, moons, key):
    theta = 1e6 + 1e-3 * np.asarray(moons[0], float)
    x = fit(theta, moons[1]).flow.sample(key, 200, moons[1][0], progress_bar=False)
    assert np.median(np.diff(np.sort(x[:, 0]))) > 0  # in float32 they would all be one number
    assert np.abs(x - 1e6).max() < 5e-3
