"""Arguments reach a model as they were given."""

import collections
import enum

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import plate, sample
from scipy import stats

from flowlib import Target

Arm = enum.Enum("Arm", "treated control")
Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize(
    ("argument", "read", "expected"),
    [
        ({"weight": 3.0, "age": 1.0}, lambda given: next(iter(given.values())), 3),
        ({Arm.treated: 2.0, Arm.control: 5.0}, lambda given: given[Arm.control], 5),
        (pd.Series([1.0, 2.0, 3.0]), lambda given: float(given.std()), 1),
        ([1.0, 2.0], lambda given: jnp.array(given + given).size, 4),
        (Pair(np.ones(2), "abc"), lambda given: given.first.sum() + len(given.second), 5),
        (collections.defaultdict(lambda: 7.0), lambda given: given["unseen"], 7),
    ],
)
def test_containers_keep_their_order_their_type_and_their_methods(argument, read, expected):
    target = Target.from_numpyro(lambda given: sample("m", dist.Normal(read(given))), (argument,))
    assert target.log_density([0.0]) == pytest.approx(stats.norm.logpdf(expected))


def test_only_the_argument_that_needs_it_is_converted():
    def model(x, spread):
        sample("y", dist.Normal(sample("m", dist.Normal()) * x, spread.std()), obs=0.0)

    target = Target.from_numpyro(model, ([1.0], pd.Series([1.0, 3.0])))
    assert target.posterior.model.converted == [(0,)]
    expected = stats.norm.logpdf(1) + stats.norm(1, np.sqrt(2)).logpdf(0)
    assert target.log_density([1.0]) == pytest.approx(expected)


def test_a_label_may_index_a_numpy_array():
    def model(centres):
        shift = sample("shift", dist.Normal())
        with plate("row", 1):
            sample("y", dist.Normal(shift + centres[sample("k", dist.Bernoulli(0.5))]), obs=0.0)

    expected = stats.norm.logpdf(0) + np.log(stats.norm.pdf([1, 2]).mean())
    target = Target.from_numpyro(model, (np.array([1.0, 2.0]),))
    assert target.log_density([0.0]) == pytest.approx(expected)


def test_a_plain_targets_dict_keeps_its_order():
    target = Target(lambda x, given: x[0] * next(iter(given.values())), 1, ({"b": 2.0, "a": 5.0},))
    assert target.log_density([1.0]) == 2


def test_a_note_calls_a_converted_argument_by_the_models_name_for_it():
    def model(data, scale):
        sample("y", dist.Normal(sample("a", dist.Normal()) * data["x"].T, scale))

    target = Target.from_numpyro(model, ({"x": [1.0, 2.0]}, 1.0))
    assert any(note.endswith("NumPy arrays: data.x.") for note in target.describe().notes)
