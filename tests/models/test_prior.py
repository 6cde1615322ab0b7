"""`prior_predictive`, against closed forms."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from pytest import approx

import flowlib
from tests import examples
from tests.running import KEY


@pytest.mark.parametrize("form", ["model", "target", "list"])
def test_observed_sites_are_drawn_whatever_their_data(form):
    y = np.array([50.0, 60.0, 70.0])
    given = {
        "model": (examples.conjugate, (y,)),
        "target": (flowlib.Target.from_numpyro(examples.conjugate, (y,)),),
        "list": (examples.conjugate, (), {"y": y.tolist()}),
    }
    draws = flowlib.prior_predictive(KEY, *given[form], num_samples=8000)
    assert list(draws) == ["mu", "y"] and draws["y"].shape == (8000, 3)
    assert draws["y"].mean(0) == approx(0, abs=0.1)
    assert np.cov(draws["y"].T) == approx(4 + np.eye(3), abs=0.25)


@pytest.mark.parametrize("conditioned", [False, True])
def test_each_step_of_a_series_follows_the_draw_before_it_and_not_the_data(conditioned):
    def model(y):
        def step(last, seen):
            return sample("y", dist.Poisson(1 + last / 2), obs=seen), None

        if conditioned:
            with handlers.condition(data={"y": y}):
                scan(step, 0.0, None, length=len(y))
        else:
            scan(step, 0.0, y)

    y = flowlib.prior_predictive(KEY, model, (np.full(3, 40.0),), num_samples=8000)["y"]
    assert y.mean(0) == approx([1, 1.5, 1.75], abs=0.06)


def test_an_improper_prior_in_a_scan_is_refused():
    def step(carry, _):
        return sample("x", dist.ImproperUniform(dist.constraints.real, (), ())), None

    with pytest.raises(flowlib.ModelError, match="NotImplemented"):
        flowlib.prior_predictive(KEY, lambda: scan(step, 0.0, None, length=2))


def test_discrete_and_deterministic_sites_and_imputed_rows():
    def model(y, seen):
        count = sample("count", dist.Poisson(3.0))
        with plate("row", 2):
            sample(
                "y", dist.Normal(numpyro.deterministic("twice", 2 * count)), obs=y, obs_mask=seen
            )

    draws = flowlib.prior_predictive(KEY, model, (np.zeros(2), np.array([True, False])))
    np.testing.assert_array_equal(draws["twice"], 2 * draws["count"])
    assert (draws["y"] - draws["twice"][:, None]).std(0) == approx(1, abs=0.08)


def test_later_sites_follow_the_draw_that_is_returned_for_an_imputed_row():
    def model(x, seen):
        with plate("row", 2):
            x = sample("x", dist.Normal(), obs=x, obs_mask=seen)
            sample("y", dist.Normal(x, 0.01))

    draws = flowlib.prior_predictive(KEY, model, (np.ones(2), np.array([True, False])))
    assert draws["y"] == approx(draws["x"], abs=0.06)
    assert draws["x"].std(0) == approx(1, abs=0.08)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (lambda x: numpyro.factor("tie", -(x**2)), "'tie' adds a term"),
        (lambda x: sample("tie", dist.Normal(), obs=x - 1), "'tie' adds a term"),
        (lambda x: sample("tie", dist.Normal(x, 0.1), obs=0.0), "'tie' adds a term"),
        (lambda x: sample("z", dist.ImproperUniform(dist.constraints.real, (), ())), "improper"),
        (lambda x: sample("z", dist.Normal().mask(False)), "masked out"),
        (handlers.scale(lambda x: sample("z", dist.Normal()), 2.0), "scaled"),
        (lambda x: sample("y", dist.Normal((x + jnp.ones(2))[np.array([2])]), obs=0.5), "index"),
    ],
)
def test_a_prior_that_cannot_be_drawn_forward_is_refused(statement, message):
    with pytest.raises(flowlib.ModelError, match=message):
        flowlib.prior_predictive(KEY, lambda: statement(sample("x", dist.Normal())))
