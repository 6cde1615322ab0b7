import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import cond, scan
from pytest import approx

import flowlib
from tests.running import KEY, infer, mean

pytestmark = pytest.mark.slow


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
        walk = sample("walk", dist.ZeroSumNormal(1.0, (n,)))
        sample("y", dist.Normal(walk[0]), obs=jnp.zeros(()))

    with pytest.raises(flowlib.ModelError, match="'walk' has grown"):
        fitted(model, 3).predict(KEY, (5,))


@pytest.mark.parametrize("groups", [2, 3])
def test_a_gaussian_random_walk_goes_on_from_where_it_ended(groups):
    def model(groups, n, y=None):
        with plate("group", groups):
            x = sample("x", dist.GaussianRandomWalk(0.5, n))
            sample("y", dist.Normal(x, 0.3).to_event(1), obs=y)

    result = fitted(model, 2, 5, np.arange(10.0).reshape(2, 5))
    x = result.predict(KEY, (groups, 8))["x"]
    np.testing.assert_array_equal(x[..., :2, :5], result.samples["x"])
    steps = np.diff(x, prepend=0).reshape(-1, groups, 8)
    new = np.hstack([*steps[:, :2, 5:].swapaxes(0, 1), *steps[:, 2:].swapaxes(0, 1)])
    assert np.cov(new.T) == approx(0.25 * np.eye(new.shape[1]), abs=0.03)
    assert new.mean(0) == approx(0, abs=0.04)


TIES = {
    "a factor": lambda x: numpyro.factor("tie", dist.Normal(0, 0.1).log_prob(jnp.diff(x)).sum()),
    "observed steps": lambda x: sample("tie", dist.Normal(0, 0.1), obs=jnp.diff(x)),
    "observed zeros": lambda x: sample("tie", dist.Normal(x.sum(), 0.1), obs=0.0),
}


def tied(tie):
    def model(n, y):
        with plate("time", n):
            x = sample("x", dist.Normal(0, 3))
        tie(x)
        sample("y", dist.Normal(x[: len(y)], 0.3).to_event(1), obs=y)

    return model


@pytest.mark.parametrize("tie", TIES)
def test_new_entries_that_another_term_ties_down_are_refused(tie):
    y = np.array([0.1, -0.1, 0.2])
    result = fitted(tied(TIES[tie]), 3, y)
    assert result.predict(KEY, (3, y))["y"].shape == (4, 500, 3)
    with pytest.raises(flowlib.ModelError, match=r"'tie' adds a term.*not fitted"):
        result.predict(KEY, (4, y))


def test_a_factor_on_the_fitted_entries_alone_does_not_stop_a_forecast():
    y = np.array([0.1, -0.1, 0.2])
    result = fitted(tied(lambda x: TIES["a factor"](x[:3])), 3, y)
    assert result.predict(KEY, (4, y))["x"][..., 3].std() == approx(3, rel=0.06)


def test_a_latent_of_each_fitted_row_is_not_given_to_other_rows():
    def model(x, y=None):
        with plate("row", len(x)):
            sample("y", dist.Normal(x + sample("error", dist.Normal()), 0.1), obs=y)

    result = fitted(model, np.array([1.0, 2.0]), np.array([3.0, 0.0]))
    assert mean(result.predict(KEY, (np.array([1.0, 2, 7]),))["y"]) == approx([3, 0, 7], abs=0.1)
    with pytest.raises(ValueError, match=r"'error'.*do not begin with those rows"):
        result.predict(KEY, (np.array([7.0, 8, 9]),))


def test_an_entry_that_a_mask_hid_from_the_fit_is_drawn_from_its_prior():
    def model(real, y=None):
        with plate("group", 2), handlers.mask(mask=real):
            sample("y", dist.Normal(sample("effect", dist.Normal(50, 4)), 0.1), obs=y)

    result = infer(model, np.array([True, False]), np.array([45.0, 0.0]))
    y = result.predict(KEY, (np.array([True, True]),))["y"]
    assert (*mean(y), y[..., 1].std()) == approx([45, 50, 4], abs=0.25)


def test_a_name_does_not_change_what_a_site_means():
    def model(x, y=None):
        slope = sample("effect_unobserved", dist.Normal(0, 10))
        with plate("row", len(x)):
            sample("y", dist.Normal(slope * x, 0.1), obs=y)

    result = fitted(model, np.array([1.0, 2]), np.array([3.0, 6]))
    assert result.predict(KEY, (np.array([5.0]),))["y"].mean() == approx(15, abs=0.1)


def test_a_global_that_has_changed_since_the_fit_is_refused():
    outside = {"x": np.ones(3), "shift": 0.0}

    def model(y=None):
        slope = sample("slope", dist.Normal(0, 5))
        numpyro.deterministic("shifted", slope + outside["shift"])
        sample("y", dist.Normal(slope * outside["x"], 0.1).to_event(1), obs=y)

    result = fitted(model, np.full(3, 2.0))
    for change in ({"x": np.full(3, 5.0)}, {"x": np.ones(4)}, {"shift": 1.0}):
        outside |= change
        for use in (
            lambda: result.predict(KEY),
            lambda: result.predict(KEY, (None,)),
            lambda: infer(result.target),
        ):
            with pytest.raises(flowlib.ModelError, match="such as a global variable"):
                use()
        outside |= {"x": np.ones(3), "shift": 0.0}
    assert result.predict(KEY)["y"].mean() == approx(2, abs=0.02)


def by_group(codes_of):
    def model(data, y=None):
        with plate("group", 3):
            effect = sample("effect", dist.Normal(0, 10))
        sample("y", dist.Normal(effect[codes_of(data)], 0.1).to_event(1), obs=y)

    return model


def categories(codes):
    return pd.Series(pd.Categorical.from_codes(codes, ["a", "b", "c"]))


# How codes are passed, and how the model takes them out again.
CODES = {
    "array": (np.array, lambda data: data),
    "floats in a matrix": (
        lambda c: np.column_stack([c, np.full(len(c), 0.5)]),
        lambda data: data[:, 0].astype(int),
    ),
    "table": (lambda c: pd.DataFrame({"g": c, "other": 9}), lambda data: data["g"].to_numpy()),
    "categories": (categories, lambda data: data.cat.codes.to_numpy()),
}


@pytest.mark.parametrize("form", CODES)
def test_a_category_that_pandas_codes_as_minus_one_is_refused(form):
    given, model = CODES[form][0], by_group(CODES[form][1])
    with pytest.raises(flowlib.ModelError, match=r"'y' uses data.* as an index.*row 3 is −1"):
        fitted(model, given([0, 1, 2, -1]), np.arange(4.0))
    result = fitted(model, given([0, 1, 2]), np.arange(3.0))
    with pytest.raises(flowlib.ModelError, match=r"'y' uses data.* as an index.*row 1 is −1"):
        result.predict(KEY, (given([0, -1]),))


@pytest.mark.parametrize(
    ("codes_of", "codes"),
    [
        (lambda lag: lag + 1, [-1, 0, 1]),
        (lambda sign: np.abs(sign), [-1, 0, 1]),
        (lambda code: code, [-1, 0, 1]),  # no group has the last entry, so −1 is its only name
    ],
    ids=["an offset", "an even function", "a spare entry"],
)
def test_a_minus_one_that_is_meant_is_accepted(codes_of, codes):
    y = codes_of(np.array(codes)) % 3.0
    result = fitted(by_group(codes_of), np.array(codes), y)
    assert mean(result.predict(KEY)["y"]) == approx(y, abs=0.02)


@pytest.mark.parametrize("padding", [-1, 99])
def test_padding_that_a_mask_discards_is_accepted(padding):
    def model(group, real, y=None):
        with plate("group", 2):
            effect = sample("effect", dist.Normal(0, 10))
        with plate("row", len(group)), handlers.mask(mask=real):
            sample("y", dist.Normal(numpyro.deterministic("mean", effect[group]), 0.1), obs=y)

    group, real = np.array([0, 1, padding]), np.array([True, True, False])
    result = fitted(model, group, real, np.array([3.0, 5.0, 0.0]))
    for arguments in ((), (group, real)):
        assert mean(result.predict(KEY, arguments)["y"])[:2] == approx([3, 5], abs=0.02)
    with pytest.raises(flowlib.ModelError, match="index"):
        result.predict(KEY, (group, np.ones(3, bool)))


@pytest.mark.parametrize("scoped", ["inside", "outside"])
def test_replicates_in_a_scan_within_a_scope(scoped):
    def model(y):
        level = sample("level", dist.Normal(1, 0.01))
        scope = functools.partial(handlers.scope, prefix="a")

        def step(carry, seen):
            sample("y", dist.LogNormal(level, 0.5), obs=seen)
            return carry, None

        if scoped == "inside":
            scan(scope(step), 0.0, y)
        else:
            scope(lambda: scan(step, 0.0, y))()

    logs = np.log(fitted(model, np.full(3, 2.7)).predict(KEY)["a/y"]).reshape(-1, 3)
    assert np.cov(logs.T) == approx(0.25 * np.eye(3), abs=0.03)


@pytest.mark.parametrize("inner", ["cond", "scan"])
def test_replicates_have_their_own_noise_in_control_flow_within_a_scan(inner):
    def model(y):
        level = sample("level", dist.Normal(1, 0.01))

        def observe(seen):
            return sample("y", dist.Normal(level, 1), obs=seen)

        def step(carry, row):
            if inner == "cond":
                cond(row[0] > 0, observe, observe, row[0])
            else:
                scan(lambda _, seen: (0.0, observe(seen)), 0.0, row)
            return carry, None

        scan(step, 0.0, y)

    y = np.ones((3, 2))
    for draws in (
        fitted(model, y).predict(KEY),
        flowlib.prior_predictive(KEY, model, (y,), None, 2000),
    ):
        rows = draws["y"].reshape(2000, -1)
        assert np.cov(rows.T) == approx(np.eye(rows.shape[1]), abs=0.12)


def test_zeros_among_the_new_arguments_neither_hide_a_constraint_nor_make_one():
    def model(table, groups, constrained):
        with plate("group", groups):
            effect = sample("effect", dist.Normal())
        if constrained:
            sample("tie", dist.Normal(effect.sum(), 0.1), obs=0.0)
        sample("y", dist.Normal(effect[table["g"].to_numpy()]), obs=table["y"].to_numpy())

    old, new = pd.DataFrame({"g": [0, 1], "y": [1.0, -1]}), pd.DataFrame({"g": [2], "y": 0.0})
    y = fitted(model, old, 2, False).predict(KEY, (new, 3, False))["y"]
    assert y.var() == approx(2, abs=0.2)
    with pytest.raises(flowlib.ModelError, match="'tie' adds a term"):
        fitted(model, old, 2, True).predict(KEY, (new, 3, True))


NUMBERINGS = {
    "categories": (
        lambda names: pd.Series(names, dtype="category"),
        lambda g: g.cat.codes.to_numpy(),
    ),
    "unique": (np.array, lambda g: np.unique(g, return_inverse=True)[1]),
    "unique ids": (
        lambda names: np.array([ord(n) for n in names]),
        lambda g: np.unique(g, return_inverse=True)[1],
    ),
    "factorize": (
        lambda names: pd.DataFrame({"g": names}),
        lambda data: pd.factorize(data["g"])[0],
    ),
}


@pytest.mark.parametrize("form", NUMBERINGS)
def test_groups_that_the_model_would_number_differently_are_refused(form):
    given, codes_of = NUMBERINGS[form]
    result = fitted(by_group(codes_of), given(list("bcd")), np.array([-5.0, 0, 5]))
    for names in ("d", "abc", "xyz"):
        with pytest.raises(flowlib.ModelError, match=r"numbers the groups in data.*gets the code"):
            result.predict(KEY, (given(list(names)),))
    assert mean(result.predict(KEY, (given(list("bcb")),))["y"]) == approx([-5, 0, -5], abs=0.02)
    if form != "factorize":
        assert mean(result.predict(KEY, (given(list("dbc")),))["y"]) == approx([5, -5, 0], abs=0.02)


@pytest.mark.parametrize(
    ("given", "codes_of", "expected"),
    [
        (pd.Series, lambda g: g.map({"b": 0, "c": 1, "d": 2}).to_numpy(), 5),
        (
            lambda names: categories(["bcd".index(n) for n in names]),
            lambda g: g.cat.codes.to_numpy(),
            5,
        ),
        (np.array, lambda g: np.arange(len(g)), -5),
    ],
    ids=["looked up by name", "the fitted categories", "only counted"],
)
def test_a_single_group_is_predicted_where_its_code_cannot_change(given, codes_of, expected):
    result = fitted(by_group(codes_of), given(list("bcd")), np.array([-5.0, 0, 5]))
    assert result.predict(KEY, (given(["d"]),))["y"].mean() == approx(expected, abs=0.02)


def test_a_latent_that_follows_an_input_is_not_kept_when_that_input_changes():
    def model(size, shift, y=None):
        slope = sample("slope", dist.Normal(0, 10 / size.std()))
        with plate("group", 3):
            effect = sample("effect", dist.Normal(slope * size, 0.3))
            sample("y", dist.Normal(effect + shift, 0.1), obs=y)

    size = np.array([1.0, 2, 3])
    result = fitted(model, size, np.zeros(3), 2 * size)
    assert mean(result.predict(KEY, (size, np.ones(3)))["y"]) == approx(2 * size + 1, abs=0.05)
    with pytest.raises(flowlib.ModelError, match="'effect' depends on size"):
        result.predict(KEY, (-size, np.zeros(3)))


def test_fewer_rows_get_fresh_labels():
    def model(rows, y=None):
        gap = sample("gap", dist.Normal(10, 0.01))
        with plate("row", rows):
            sample("y", dist.Normal(gap * sample("label", dist.Bernoulli(0.5))), obs=y)

    assert mean(fitted(model, 3, np.zeros(3)).predict(KEY, (2,))["y"]) == approx(5, abs=0.4)


def test_a_state_with_heavy_tails_is_forecast():
    def model(y, future=0):
        def step(last, _):
            level = sample("level", dist.StudentT(5, last, 1))
            sample("y", dist.Normal(level, 0.1))
            return level, None

        with handlers.condition(data={"y": y}):
            scan(step, 0.0, None, length=len(y) + future)

    level = fitted(model, np.ones(3)).predict(KEY, (np.ones(3), 1))["level"]
    assert np.quantile(level[..., 3] - level[..., 2], 0.9) == approx(1.476, abs=0.15)
