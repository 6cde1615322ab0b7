"""Mistakes in a model are named, and right models raise no false alarm."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan

import flowlib
from flowlib.inference.config import Config
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.meter import Meter
from flowlib.inference.preparation import first_coordinates, prepare, undefined
from flowlib.models.reparams import Conditional
from tests.running import KEY, codes, infer

pytestmark = pytest.mark.slow

X = np.linspace(-1, 1, 6)


@pytest.fixture
def checked(x64):
    def check(model, *args):
        target = flowlib.Target.from_numpyro(model, args)
        with np.errstate(all="ignore"):
            evaluator = Evaluator.of(first_coordinates(target), Config(), Meter())
            rng = np.random.default_rng(0)
            prepared = prepare(rng, evaluator, {})
            return prepared, undefined(rng, evaluator, prepared)

    return check


def effects():
    with plate("group", 3):
        return sample("effect", dist.Normal(0, 10))


def by_gather(group):
    sample("y", dist.Normal(effects()[group]), obs=X)


def by_scan(group):
    effect = effects()
    scan(
        lambda _, row: (None, sample("y", dist.Normal(effect[row[0]]), obs=row[1])),
        None,
        (group, X),
    )


@pytest.mark.parametrize("model", [by_gather, by_scan])
def test_group_ids_counted_from_one(model, checked):
    checked(model, np.repeat([0, 1, 2], 2))
    with pytest.raises(flowlib.ModelError, match=r"'y' depends on an index past.*from 0"):
        checked(model, np.repeat([1, 2, 3], 2))


def test_nuts_checks_indices_too():
    with pytest.raises(flowlib.ModelError, match="index past"):
        flowlib.nuts(KEY, flowlib.Target.from_numpyro(by_gather, (np.arange(6),)))


@pytest.mark.parametrize("by_handler", [True, False])
def test_padded_indices_under_a_mask_are_no_mistake(by_handler, checked):
    group = np.array([0, 1, 2, 2, 99, 99])

    def model():
        mean = effects()[group]
        with plate("row", 6), handlers.mask(mask=(group < 3) | (not by_handler)):
            sample("y", dist.Normal(mean if by_handler else mean * (group < 3)), obs=X)

    assert checked(model)[1].share == 0


def line(x, y):
    slope = sample("slope", dist.Normal())
    with plate("row", 6):
        sample("y", dist.Normal(slope * x), obs=y)


@pytest.mark.parametrize("arguments", [(X, X[:, None]), (X[:, None], X)])
def test_data_in_a_column_that_meet_a_row(arguments):
    with pytest.raises(flowlib.ModelError, match=r"'y' observes data of shape.*ravel"):
        flowlib.Target.from_numpyro(line, arguments)


@pytest.mark.parametrize("y", [0.5, np.ones((6, 6)), np.ones((4, 6))])
def test_a_scalar_in_a_plate_and_replicates_are_no_mistake(y):
    assert flowlib.Target.from_numpyro(line, (X, y)).dim == 1


def test_a_density_that_is_nan_over_half_of_the_prior():
    def model():
        sample("y", dist.Normal(jnp.sqrt(sample("m", dist.Normal())), 5), obs=0.0)

    (problem,) = infer(model).problems
    assert problem.code == "undefined_density"
    assert "'y' is NaN for 4" in str(problem) or "'y' is NaN for 5" in str(problem)


def test_overflow_under_a_vague_prior_is_no_mistake(checked):
    def model():
        slope, precision = (
            sample("slope", dist.Normal(0, 1000)),
            sample("p", dist.Gamma(1e-3, 1e-3)),
        )
        sample("y", dist.Poisson(jnp.exp(slope * X)), obs=np.ones(6, int))
        sample("z", dist.Normal(0, precision**-0.5), obs=X)

    assert checked(model)[1].share == 0


def test_a_model_that_changes_between_runs_is_refused(checked):
    rng = np.random.default_rng(0)
    with pytest.raises(flowlib.ModelError, match="another density when it was run again"):
        checked(lambda: sample("m", dist.Normal(rng.normal())))


def test_coordinates_that_disagree_with_numpyro_are_not_used(checked, monkeypatch):
    def model():
        sample("theta", dist.Normal(0, sample("tau", dist.HalfNormal())).expand([3]))

    assert list(checked(model)[0].reparams) == ["theta"]
    monkeypatch.setattr(Conditional, "log_prior", lambda self, fn, u: -(u**2))
    assert checked(model)[0].reparams == {}


def test_mass_that_rounds_to_a_bound():
    result = infer(
        lambda: sample("k", dist.Binomial(20, sample("p", dist.Beta(0.01, 0.01))), obs=20)
    )
    assert "rounded_to_bound" in codes(result)


def test_infinite_draws_keep_their_diagnostics_and_nan_is_a_problem():
    def model():
        x = sample("x", dist.Normal())
        numpyro.deterministic("ratio", jnp.where(x > 2.5, jnp.inf, x))
        numpyro.deterministic("root", jnp.sqrt(x))

    result = infer(model)
    assert result.r_hat["ratio"] == pytest.approx(result.r_hat["x"], abs=0.002)
    assert codes(result) == {"not_finite"}
