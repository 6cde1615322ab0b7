"""Checkpoints, budgets, guesses and progress."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from pytest import approx

import flowlib
from flowlib.inference.meter import Meter
from flowlib.storage import checkpoints
from tests.running import KEY, codes, infer

Y = np.random.default_rng(0).normal(4, 1, 40)


def roots(y):
    """Two modes, near 2 and −2, of unequal weight."""
    root = numpyro.sample("root", dist.Normal(0.5, 2))
    noise = numpyro.sample("noise", dist.HalfNormal(2))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(root**2, noise), obs=y)


@pytest.fixture(scope="module")
def unbroken():
    return infer(roots, Y)


@pytest.mark.parametrize("share", [0.3, 0.7, 0.97])
def test_a_killed_run_resumes_with_the_same_draws(share, unbroken, tmp_path, monkeypatch):
    spend = Meter.spend
    steps = []

    def die(meter, gradients):
        spend(meter, gradients)
        if meter.spent > share * unbroken.num_gradients:
            raise KeyboardInterrupt

    def count(meter, gradients):
        spend(meter, gradients)
        steps.append(gradients)

    monkeypatch.setattr(checkpoints, "LEAST_INTERVAL", 0)
    monkeypatch.setattr(checkpoints, "RUN_PER_WRITE", 0)
    monkeypatch.setattr(Meter, "spend", die)
    with pytest.raises(KeyboardInterrupt):
        infer(roots, Y, checkpoint=tmp_path / "run")
    monkeypatch.setattr(Meter, "spend", count)
    resumed = infer(roots, Y, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(resumed.unconstrained, unbroken.unconstrained)
    assert (resumed.log_evidence, resumed.num_gradients) == (
        unbroken.log_evidence,
        unbroken.num_gradients,
    )
    # A climb spends hundreds of times, and a step that is read from the file once.
    assert share < 0.9 or len(steps) < 30


def test_the_checkpoint_of_other_data_is_refused_and_left_alone(tmp_path):
    infer(roots, Y, checkpoint=tmp_path / "run", num_samples=10)
    before = (tmp_path / "run").read_bytes()
    with pytest.raises(ValueError, match="not written by a run with this key, these data"):
        infer(roots, Y + 0.01, checkpoint=tmp_path / "run", num_samples=10)
    assert (tmp_path / "run").read_bytes() == before


@pytest.mark.parametrize("budget", [5000, 20_000])
def test_a_small_budget_is_kept_and_is_a_problem(budget):
    result = infer(roots, Y, max_gradients=budget)
    assert result.num_gradients <= budget
    assert codes(result) & {"out_of_budget", "little_exploration"}


def test_an_ample_budget_changes_nothing(unbroken):
    np.testing.assert_array_equal(
        infer(roots, Y, max_gradients=10**9).unconstrained, unbroken.unconstrained
    )


def test_an_earlier_result_saves_two_thirds_of_a_run_on_similar_data(unbroken):
    y = Y + 0.1 * np.random.default_rng(1).normal(size=len(Y))
    cold, warm = infer(roots, y), infer(roots, y, init=unbroken)
    assert warm.num_gradients < cold.num_gradients / 3
    assert warm.log_evidence == approx(cold.log_evidence, abs=0.05)
    assert (warm.samples["root"] > 0).mean() == approx(1 / (1 + np.exp(-0.5)), abs=0.04)
    assert not codes(warm)


def test_a_guess_adds_to_the_search_and_does_not_replace_it():
    def needle_and_haystack(x):
        return jnp.logaddexp(
            dist.Normal(40, 1e-3).log_prob(x).sum(), dist.Normal().log_prob(x).sum()
        )

    result = infer(flowlib.Target(needle_and_haystack, 3), init={"x": [40.001, 40, 39.998]})
    assert (result.samples["x"][..., 0] > 20).mean() == approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("init", "message"),
    [
        ({"rot": 1.0}, "none of the latents"),
        ({"root": np.ones((2, 2))}, "must have shape"),
        ({"noise": -1.0}, "noise a value outside its support"),
    ],
)
def test_a_bad_guess_is_named(init, message):
    with pytest.raises(ValueError, match=message):
        infer(roots, Y, init=init)


def test_progress_shows_the_stage_the_gradients_and_what_is_left(capsys):
    flowlib.infer(KEY, roots, (Y,))
    shown = capsys.readouterr().err
    assert all(
        text in shown for text in ["climbing: ", "sampling: ", " gradients, about ", " to go"]
    )
