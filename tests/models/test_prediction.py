import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from pytest import approx

import flowlib
from tests.running import KEY, mean


def fitted(model, *args, **kwargs):
    target = flowlib.Target.from_numpyro(model, args, kwargs)
    return flowlib.nuts(KEY, target, num_warmup=200, num_samples=500, progress_bar=False)


def test_a_param_with_a_random_start_is_one_value():
    def model(y=None):
        shift = numpyro.param("shift", lambda key: jax.random.normal(key))
        sample("y", dist.Normal(sample("m", dist.Normal(0, 10)) + shift, 0.01), obs=y)

    y = fitted(model, 3.0).predict(KEY, (None,))["y"]
    assert (y.mean(), y.std()) == approx((3, 0.0141), abs=0.002)


def test_a_global_label_is_the_posteriors_and_labels_of_new_rows_are_fresh():
    def model(x, y=None):
        shift = sample("shift", dist.Normal(0, 0.1))
        regime = sample("regime", dist.Bernoulli(0.5))
        with plate("row", len(x)):
            label = sample("label", dist.Bernoulli(0.5))
            sample("y", dist.Normal(shift + x + 100 * regime + 10 * label, 1), obs=y)

    x = np.zeros(3)
    result = fitted(model, x, np.array([110.0, 100, 110]))
    assert mean(result.predict(KEY)["y"]) == approx([110, 100, 110], abs=0.2)
    assert mean(result.predict(KEY, (np.zeros(4),))["y"]) == approx([110, 100, 110, 105], abs=0.5)
    assert mean(result.predict(KEY, (x + 1,))["y"]) == approx([106] * 3, abs=0.5)


def test_an_observed_input_is_replicated_but_its_children_get_its_data():
    def model(x, y=None, noise=0.01):
        slope = sample("slope", dist.Normal(0, 10))
        with plate("row", len(x)):
            x = sample("x", dist.Normal(0, 1), obs=x)
            sample("y", dist.Normal(slope * x, noise), obs=y)

    x = np.random.default_rng(0).normal(size=20)
    result = fitted(model, x, 2 * x)
    ahead = result.predict(KEY, (np.array([50.0, 100.0]),))
    assert mean(ahead["y"]) == approx([100, 200], abs=1)
    assert mean(ahead["x"]) == approx([0, 0], abs=0.1)
    noisy = result.predict(KEY, model_kwargs={"noise": 3.0})["y"]
    assert np.std(noisy - 2 * x) == approx(3, abs=0.1)
    assert mean(result.predict(KEY, model_kwargs={"x": np.ones(2)})["y"]) == approx(
        [2, 2], abs=0.02
    )


def test_a_longer_scan_is_a_forecast_whose_steps_follow_each_other():
    def model(y, future=0):
        drift = sample("drift", dist.Normal(0, 5))

        def step(last, _):
            level = sample("level", dist.Normal(last + drift, 0.1))
            return sample("y", dist.Normal(level, 0.1)), None

        with handlers.condition(data={"y": y}):
            scan(step, 0.0, None, length=len(y) + future)

    y = np.arange(1.0, 11.0)
    result = fitted(model, y)
    ahead = result.predict(KEY, (y, 3))
    np.testing.assert_array_equal(ahead["level"][..., :10], result.samples["level"])
    assert mean(ahead["y"])[-3:] == approx([11, 12, 13], abs=0.1)
    steps = ahead["y"][..., -1] - ahead["y"][..., -2] - result.samples["drift"]
    assert steps.std() == approx(np.hypot(0.1, 0.1), rel=0.1)
    assert ahead["y"][..., 0].std() > 0.1


def grouped(group, groups, y=None):
    centre = sample("centre", dist.Normal(0, 10))
    with plate("group", groups):
        effect = sample("effect", dist.Normal(centre, 2))
    sample("y", dist.Normal(effect[group], 0.1).to_event(1), obs=y)


@pytest.fixture(scope="module")
def three_groups():
    return fitted(grouped, np.arange(3), 3, np.array([4.0, 5.0, 9.0]))


def test_a_new_group_is_drawn_given_its_fitted_parents(three_groups):
    effect = three_groups.predict(KEY, (np.array([2, 3]), 4))["effect"]
    np.testing.assert_array_equal(effect[..., :3], three_groups.samples["effect"])
    new = effect[..., 3] - three_groups.samples["centre"]
    assert (new.mean(), new.std()) == approx((0, 2), abs=0.15)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((np.array([3]), 3), "'y' depends on an index past the end"), ((np.arange(2), 2), "shape")],
)
def test_a_group_that_the_plate_lacks_is_an_error(three_groups, arguments, message):
    with pytest.raises(ValueError, match=message):
        three_groups.predict(KEY, arguments)


def test_a_longer_draw_of_one_joint_distribution_is_refused():
    def model(n):
        walk = sample("walk", dist.GaussianRandomWalk(1.0, n))
        sample("y", dist.Normal(walk[0]), obs=jnp.zeros(()))

    with pytest.raises(flowlib.ModelError, match="'walk' has grown"):
        fitted(model, 3).predict(KEY, (5,))
