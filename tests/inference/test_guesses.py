"""Models on which a guess of `infer`'s could decide the answer. Each has a truth of its own."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, plate, sample
from pytest import approx
from scipy import special, stats

import flowlib
from flowlib.inference.search import symmetries
from tests.running import codes, grid_mean, infer, mean

pytestmark = pytest.mark.slow


def test_a_narrow_mode_far_from_the_origin_is_no_rounding_error():
    origin = 2459000.5
    t = np.sort(np.random.default_rng(0).uniform(-500, 500, 30))
    y = np.cos(2 * np.pi * 11.3 * (t - 0.002))

    def model():
        epoch = sample("epoch", dist.Normal(origin, 0.005))
        frequency = sample("frequency", dist.Uniform(1, 30))
        phase = 2 * jnp.pi * frequency * (t + origin - epoch)
        sample("y", dist.Normal(jnp.cos(phase), 0.01), obs=y)

    result = infer(model)
    assert mean(result.samples["frequency"]) == approx(11.3, abs=1e-5)
    assert not codes(result)


def test_a_mode_beside_a_step_has_its_weight():
    design = np.linalg.qr(np.random.default_rng(0).normal(size=(40, 3)))[0] * np.sqrt(40)
    y = design @ np.full(3, 0.45)

    def model():
        is_on = sample("index", dist.Uniform()) > 0.5
        slopes = sample("slopes", dist.Normal(0, 10).expand([3]).to_event(1))
        sample("y", dist.Normal(jnp.where(is_on, design @ slopes, 0), 1), obs=y)

    with_slopes = stats.multivariate_normal(cov=np.eye(40) + 100 * design @ design.T).logpdf(y)
    exact = special.expit(with_slopes - stats.norm.logpdf(y).sum())
    result = infer(model)
    assert mean(result.samples["index"] > 0.5) == approx(exact, abs=0.06)
    assert not codes(result)


def nearly_exchangeable(constant):
    """Two centres near 3 and 7, either way round. The prior prefers one order by one nat."""
    centre = sample("centre", dist.Normal(np.array([4.5, 5.5]), 2).to_event(1))
    fit = dist.Normal(np.array([3.0, 7.0]), 0.01).log_prob(jnp.sort(centre)).sum()
    factor("fit", fit + constant)


def test_a_large_constant_does_not_hide_an_asymmetry():
    result = infer(nearly_exchangeable, np.array(1e10))
    assert mean(np.diff(result.samples["centre"]) > 0) == approx(special.expit(1), abs=0.04)


def test_a_symmetry_that_was_guessed_wrongly_costs_time_and_not_the_answer(monkeypatch):
    monkeypatch.setattr(symmetries, "is_same_height", lambda _, a, b: np.abs(a - b) < 3)
    result = infer(nearly_exchangeable, np.array(0.0))
    assert mean(np.diff(result.samples["centre"]) > 0) == approx(special.expit(1), abs=0.04)
    assert result.copies == 1 and not codes(result)
    assert result.num_gradients > sum(stage["gradients"] for stage in result.stages.values())


def test_the_labels_of_a_mixture_with_weights_are_folded():
    y = np.random.default_rng(0).normal(np.arange(100) % 2 * 6.0 - 3, 1)

    def model():
        weights = sample("weights", dist.Dirichlet(np.full(2, 2.0)))
        centres = sample("centres", dist.Normal(0, 6).expand([2]).to_event(1))
        parts = dist.Categorical(weights), dist.Normal(centres, 1)
        sample("y", dist.MixtureSameFamily(*parts), obs=y)

    result = infer(model, num_samples=300)
    assert (result.copies, len(result.modes)) == (2, 1)


def test_a_response_that_levels_off_is_no_angle():
    def model():
        sample("y", dist.Normal(jnp.exp(-(sample("v", dist.Uniform(-3, 3)) ** 2)), 0.02), obs=0.0)

    result = infer(model)
    assert result.description.periods == {}
    assert result.table().loc["v", "mean"] == approx(0, abs=0.3)


def test_ceilings_that_bound_their_data_are_found_with_no_guess_and_are_one_mode():
    """Each posterior is Pareto(largest value, 11), whose mean is 1.1 times that value."""
    rng = np.random.default_rng(0)
    y = rng.uniform(0, rng.uniform(20, 60, 6), (10, 6))

    def model():
        with plate("group", 6):
            ceiling = sample("ceiling", dist.Pareto(1.0, 1.0))
            with plate("row", 10):
                sample("y", dist.Uniform(0, ceiling), obs=y)

    result = infer(model)
    assert mean(result.samples["ceiling"] / y.max(0)) == approx(1.1, abs=0.02)
    assert len(result.modes) == 1 and not codes(result)


def test_an_imputed_value_that_matters_only_far_out_is_not_taken_for_unused():
    def model():
        dose = sample("dose", dist.Normal().mask(False))
        sample("prior", dist.Uniform(-10, 10), obs=dose)
        sample("y", dist.Normal(jax.nn.relu(dose - 5), 0.5), obs=3.0)

    dose = np.linspace(-10, 10, 4001)
    exact = grid_mean(dose, stats.norm.logpdf(3, np.maximum(dose - 5, 0), 0.5))
    assert mean(infer(model).samples["dose"]) == approx(exact, abs=0.1)


def test_a_mode_whose_loop_runs_longer_is_found():
    """The loop reaches k / (1 + k²), which is even in log k, as the prior is."""

    def model():
        k = jnp.exp(sample("log_k", dist.Normal(0, 4)))

        def step(state):
            return state[0] + 1, state[1] + 0.25 * (k / (1 + k**2) - state[1])

        _, level = jax.lax.while_loop(lambda s: s[0] < 4 * jnp.maximum(k, 20), step, (0, 0 * k))
        sample("reading", dist.Normal(level, 1e-4), obs=1e-3)

    result = infer(model)
    assert mean(result.samples["log_k"] > 0) == approx(0.5, abs=0.05)
    assert not codes(result)


@pytest.mark.filterwarnings("ignore:A callback raised")
def test_a_callback_that_raises_on_half_of_the_prior_is_a_problem():
    def outside(value):
        return np.asarray(value) if value >= 0 else {}["typo"]

    @jax.custom_jvp
    def same(value):
        return jax.pure_callback(outside, jax.ShapeDtypeStruct((), value.dtype), value)

    same.defjvp(lambda values, tangents: (same(*values), tangents[0]))

    def model():
        sample("y", dist.Normal(same(sample("a", dist.Normal(0, 2))) ** 2, 0.3), obs=4.0)

    assert "undefined_density" in codes(infer(model, num_samples=50, max_gradients=10_000))


def test_a_stiff_solver():
    def model():
        k = sample("k", dist.LogNormal())
        term = diffrax.ODETerm(lambda t, y, k: -k * y)
        controller = diffrax.PIDController(1e-5, 1e-7)
        path = diffrax.diffeqsolve(
            term, diffrax.Kvaerno3(), 0.0, 1.0, 0.1, jnp.ones(2), k, stepsize_controller=controller
        )
        sample("y", dist.Normal(path.ys[0, 0], 0.05), obs=np.exp(-1))

    with jax.enable_x64(True):
        found = flowlib.Target.from_numpyro(model).log_density(np.array([[0.3], [800.0]]))
    exact = stats.norm.logpdf(0.3) + stats.norm.logpdf(np.exp(-1), np.exp(-np.exp(0.3)), 0.05)
    assert found[0] == approx(exact, abs=1e-2) and not np.isfinite(found[1])


def test_overflow_far_outside_the_prior_of_a_beta_hierarchy_raises_no_alarm():
    hits = np.random.default_rng(0).binomial(45, 0.3, 12)

    def model():
        average = sample("average", dist.Uniform())
        size = sample("size", dist.Pareto(1, 1.5))
        with plate("player", len(hits)):
            skill = sample("skill", dist.Beta(average * size, (1 - average) * size))
            sample("hits", dist.Binomial(45, skill), obs=hits)

    result = infer(model)
    assert mean(result.samples["average"]) == approx(hits.mean() / 45, abs=0.03)
    assert not codes(result)
