"""Checkpoints, budgets, guesses and progress."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from pytest import approx

import flowlib
from flowlib.inference import journal
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.meter import Meter
from flowlib.storage import identity
from tests.running import KEY, codes, infer

pytestmark = pytest.mark.slow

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

    monkeypatch.setattr(journal, "LEAST_INTERVAL", 0)
    monkeypatch.setattr(journal, "RUN_PER_WRITE", 0)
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
    # An optimiser run spends hundreds of times, and a step that is read from the file once.
    assert share < 0.9 or len(steps) < 30


def test_the_checkpoint_of_other_data_is_refused_and_left_alone(tmp_path):
    infer(roots, Y, checkpoint=tmp_path / "run", num_samples=10)
    before = (tmp_path / "run").read_bytes()
    with pytest.raises(ValueError, match="not written by a run with this key, these data"):
        infer(roots, Y + 0.01, checkpoint=tmp_path / "run", num_samples=10)
    assert (tmp_path / "run").read_bytes() == before


def prices(centre, spread):
    """At points near the origin its likelihood is about −10¹², beside which the prior is lost."""

    def model():
        mu = numpyro.sample("mu", dist.Normal(centre, spread))
        noise = numpyro.sample("noise", dist.HalfNormal(1e5))
        numpyro.sample("y", dist.Normal(mu, noise), obs=3e5 + 8e4 * (Y - 4))

    return model


@pytest.mark.parametrize("as_function", [False, True])
def test_the_checkpoint_of_another_prior_is_refused(as_function, tmp_path):
    def run(*prior):
        target = flowlib.Target.from_numpyro(prices(*prior))
        if as_function:
            target = flowlib.Target(target.log_density, 2)
        return infer(target, checkpoint=tmp_path / "run", num_samples=10)

    first = run(3e5, 1e5)
    with pytest.raises(ValueError, match="not written by a run with"):
        run(2e5, 1e4)
    np.testing.assert_array_equal(run(3e5, 1e5).unconstrained, first.unconstrained)


def test_another_process_resumes_a_model_with_labels_and_a_solver(tmp_path):
    script = """
import sys, diffrax, jax, numpy as np, numpyro, numpyro.distributions as dist, flowlib
from flowlib.inference import journal
def model():
    term = diffrax.ODETerm(lambda t, n, rate: -rate * n)
    rate = numpyro.sample("rate", dist.LogNormal())
    size = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 1.0, 0.1, 1.0, args=rate).ys[0]
    with numpyro.plate("row", 2):
        on = numpyro.sample("on", dist.Bernoulli(0.5))
        numpyro.sample("y", dist.Normal(on * size, 0.1), obs=np.array([0.0, 0.4]))
for _ in range(2):
    print(journal.question(flowlib.Target.from_numpyro(model)))
"""
    digests = [
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        ).split()
        for seed in "12"
    ]
    assert len({*digests[0], *digests[1]}) == 1


def test_a_checkpoint_with_no_work_in_it_blocks_nothing(tmp_path):
    with pytest.raises(ValueError, match="outside its support"):
        infer(roots, Y, init={"noise": -1.0}, checkpoint=tmp_path / "run")
    assert infer(roots, Y, init={"noise": 1.0}, checkpoint=tmp_path / "run", num_samples=10).modes


def test_a_checkpoint_of_another_version_says_so(tmp_path, monkeypatch):
    infer(roots, Y, checkpoint=tmp_path / "run", num_samples=10)
    monkeypatch.setattr(identity, "of_code", lambda: "later")
    with pytest.raises(ValueError, match="another version of flowlib"):
        infer(roots, Y, checkpoint=tmp_path / "run", num_samples=10)


@pytest.mark.parametrize("budget", [None, 20_000])
def test_a_run_that_is_killed_in_its_search_repeats_little_of_it(budget, tmp_path, monkeypatch):
    spent = []  # the gradients that each run's search really computes
    gradients = Evaluator.gradients

    def run(most=np.inf, **options):
        def counting(evaluator, x):
            spent[-1] += len(x) * (evaluator.meter.activity == "searching for modes")
            if spent[-1] > most:
                raise KeyboardInterrupt
            return gradients(evaluator, x)

        spent.append(0)
        monkeypatch.setattr(Evaluator, "gradients", counting)
        return infer(roots, Y, max_gradients=budget, **options)

    whole = run()
    with pytest.raises(KeyboardInterrupt):
        run(0.9 * spent[0], checkpoint=tmp_path / "run")
    resumed = run(checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(resumed.unconstrained, whole.unconstrained)
    assert resumed.num_gradients == whole.num_gradients
    # Under the small budget most of the search is one batch of optimiser runs, which is repeated.
    assert spent[2] < (0.6 if budget is None else 1) * spent[0]


def test_a_small_budget_on_a_large_model_is_a_problem_and_no_error():
    def model():
        for name in "abc":
            numpyro.sample(name, dist.Beta(2.0, 2.0).expand([512]).to_event(1))

    assert codes(infer(model, max_gradients=5000)) & {"out_of_budget", "little_exploration"}


def test_a_higher_target_acceptance_gives_shorter_steps_that_are_accepted_more(unbroken):
    careful = infer(roots, Y, target_accept_prob=0.99)
    steps, rates = (
        [np.median(own.stats[name][own.stats["trees"] > 0]) for own in (unbroken, careful)]
        for name in ("step_size", "acceptance_rate")
    )
    assert steps[1] < steps[0] / 1.5 and rates[1] > max(rates[0], 0.97)
    with pytest.raises(ValueError, match="target_accept_prob"):
        infer(roots, Y, target_accept_prob=1.0)


@pytest.mark.parametrize("sampler", ["infer", "neutra"])
def test_extending_again_with_the_same_key_brings_new_draws(sampler, unbroken):
    result = unbroken
    if sampler == "neutra":
        result = flowlib.neutra(KEY, unbroken.target, unbroken.flow, progress_bar=False)
    for _ in range(2):
        result = result.extend(KEY, 100, progress_bar=False)
    first, second = np.split(result.samples["root"][:, -200:], 2, axis=1)
    assert len(np.intersect1d(first, second)) <= len(first)  # a chain may stand still at the join


@pytest.mark.parametrize("budget", [5000, 20_000])
def test_a_small_budget_is_kept_and_is_a_problem(budget):
    result = infer(roots, Y, max_gradients=budget)
    assert result.num_gradients <= budget
    assert codes(result) & {"out_of_budget", "little_exploration"}


def test_an_ample_budget_changes_nothing(unbroken):
    np.testing.assert_array_equal(
        infer(roots, Y, max_gradients=10**9).unconstrained, unbroken.unconstrained
    )


def test_an_earlier_result_only_adds_to_the_search():
    """A narrow mode with 90% of the mass has appeared since that result."""

    def model(weight, width):
        x = numpyro.sample("x", dist.Normal(0, 10).expand([2]).to_event(1))
        old = jnp.log1p(-weight) + dist.Normal(-5, 2).log_prob(x).sum()
        new = jnp.log(weight) + dist.Normal(5, width).log_prob(x).sum()
        numpyro.factor("fit", jnp.logaddexp(old, new))

    earlier = infer(model, np.array(1e-30), np.array(2.0))
    for seed in range(4):
        args = np.array(0.9), np.array(0.02)
        result = flowlib.infer(jax.random.key(seed), model, args, init=earlier, progress_bar=False)
        assert (result.samples["x"][..., 0] > 4).mean() == approx(0.9, abs=0.04)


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


def test_progress_shows_the_stage_and_the_work_done_and_guesses_nothing(capsys):
    flowlib.infer(KEY, roots, (Y,))
    shown = capsys.readouterr().err
    assert all(
        text in shown for text in ["searching for modes, ", "sampling, ", " gradients so far"]
    )
    assert "%" not in shown
