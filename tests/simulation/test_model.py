import dataclasses
import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from scipy.integrate import solve_ivp
from scipy.stats import norm

import flowlib
from flowlib import flows
from flowlib.simulation import UnfamiliarObservation, tasks

pytestmark = pytest.mark.slow

KEY = jax.random.key(2)
X = np.array([[-0.3, 0.2], [0.0, -0.5], [0.1, 0.1]])


@pytest.fixture(scope="module")
def given(flow):
    return flow.given(X[0])


def test_log_prob_integrates_to_one(flow):
    # Half uniform and half near the draws, so that mass is found both on and off the crescents.
    rng, centres = np.random.default_rng(0), np.asarray(flow.sample(KEY, 300, X[0]))
    near = centres[rng.integers(300, size=6000)] + 0.02 * rng.standard_normal((6000, 2))
    points = np.concatenate([near, rng.uniform(-1, 1, (2000, 2))])
    proposal = 0.75 * norm.pdf(points[:, None], centres, 0.02).prod(-1).mean(1) + 0.25 / 4
    ratios = np.exp(flow.log_prob(points, X[0])) / proposal
    assert ratios.mean() == pytest.approx(1, abs=4 * ratios.std() / len(ratios) ** 0.5)
    assert ratios.std() < 1.2


def test_the_three_solves_agree(flow):
    draws, log_q = flow.sample_and_log_prob(KEY, 50, X)
    assert (draws.shape, log_q.shape) == ((3, 50, 2), (3, 50))
    np.testing.assert_allclose(flow.sample(KEY, 50, X), draws, atol=2e-3)
    np.testing.assert_allclose(flow.log_prob(draws, X), log_q, atol=0.03)
    np.testing.assert_allclose(flow.log_prob(draws[:, 0], X), log_q[:, 0], atol=0.03)


def test_a_tighter_tolerance_brings_the_solves_closer(flow):
    def gap(tolerance):
        draws, log_q = flow.sample_and_log_prob(KEY, 100, X[0], tolerance=tolerance)
        return np.abs(flow.log_prob(draws, X[0], tolerance=tolerance) - log_q).mean()

    assert gap(1e-6) < min(gap(1e-2) / 10, 1e-3)


def test_an_observations_result_does_not_depend_on_its_batch(flow):
    together, log_q = flow.sample_and_log_prob(KEY, 20, X)
    alone, log_q_alone = flow.sample_and_log_prob(KEY, 20, X[2])
    np.testing.assert_allclose(together[2], alone, atol=1e-4)
    np.testing.assert_allclose(log_q[2], log_q_alone, atol=2e-3)
    np.testing.assert_array_equal(flow.sample(KEY, 20, X)[::-1], flow.sample(KEY, 20, X[::-1]))


def test_copies_of_an_observation_get_independent_draws(flow):
    draws = np.asarray(flow.sample(KEY, 1, np.tile(X[0], (200, 1))))[:, 0]
    assert len(np.unique(draws, axis=0)) == 200
    assert 0.35 < np.mean(draws.sum(1) > 0) < 0.65


def test_hutchinsons_estimate_is_noisy_and_unbiased(flow):
    point = np.asarray(flow.sample(KEY, 1, X[0]))
    estimates = np.asarray(flow.log_prob(np.tile(point, (1000, 1)), X[0], hutchinson=True))
    assert estimates.std() > 1e-3
    exact = float(flow.log_prob(point[0], X[0]))
    assert estimates.mean() == pytest.approx(exact, abs=4 * float(estimates.std()) / 1000**0.5)


def test_nothing_lies_outside_the_bounds(flow, given):
    edge = tasks.two_moons.simulate(KEY, [0.99, -0.99])
    draws, log_q = flow.sample_and_log_prob(KEY, 1000, edge)
    assert np.abs(draws).max() < 1
    np.testing.assert_allclose(flow.log_prob(draws, edge), log_q, atol=0.03)  # none is clipped
    outside = np.array([[1.001, 0.0], [0.0, -7.0], [np.inf, 0.0]])
    assert (flow.log_prob(outside, edge) == -np.inf).all()
    assert (given.log_prob(outside) == -np.inf).all()


def test_another_solver_on_the_exposed_ode_gives_the_same_posterior(flow):
    z = np.asarray(flow.sample_noise(KEY, 1))[0]
    start = np.append(z, norm.logpdf(z).sum())
    end = solve_ivp(flow.joint_ode, flow.integration_range, start, args=(X[0],), rtol=1e-5).y[:, -1]
    theta, log_det = flow.to_theta(end[:2], X[0])
    assert float(flow.log_prob(theta, X[0]) + log_det) == pytest.approx(end[2], abs=0.02)
    assert flow.integration_range == (0, 1 - 1e-4)
    assert flow.sample_time(KEY, 4000).mean() == pytest.approx(4 / 5, abs=0.01)


def test_the_vector_field_takes_a_time_and_an_observation_for_each_row_under_jit(flow):
    t, y = np.array([0.1, 0.5, 0.9]), np.random.default_rng(0).standard_normal((3, 2))
    each = [flow.joint_ode(t[i], np.append(y[i], 0), X[i])[:2] for i in range(3)]
    np.testing.assert_allclose(jax.jit(flow.vector_field.__func__)(flow, t, y, X), each, atol=1e-3)


def test_given_is_a_fixed_map_with_nearly_the_same_density(flow, given):
    assert flows.is_continuous(given)
    draws, log_q = given.sample_and_log_prob(KEY, 3)
    np.testing.assert_allclose(given.log_prob(draws), log_q, atol=2e-3)
    np.testing.assert_allclose(flow.log_prob(draws, X[0]), log_q, atol=0.1)


def test_importance_sampling_through_given_finds_the_evidence(given):
    target = tasks.two_moons.target(X[0])
    weighted = flowlib.importance_sample(KEY, target, given, 4096)
    # The likelihood integrates to 1 over each of two mirror images, and the prior is 1/4.
    assert weighted.log_evidence == pytest.approx(np.log(0.5), abs=4 * weighted.log_evidence_error)
    assert weighted.efficiency > 0.6


def test_the_pullback_through_given_has_a_gradient(given):
    pulled = flowlib.pullback(flowlib.Target(lambda x: -jnp.sum(x**2), 2), given)
    assert np.isfinite(jax.jit(jax.grad(pulled.log_density))(jnp.ones(2))).all()


def test_both_kinds_of_flow_survive_a_file(flow, given, tmp_path):
    for saved in (given, flow):
        flowlib.save(tmp_path / "flow", saved)
        loaded = flowlib.load(tmp_path / "flow")
        assert eqx.tree_equal(loaded, saved)
    np.testing.assert_array_equal(loaded.sample(KEY, 5, X), flow.sample(KEY, 5, X))
    with pytest.raises(ValueError, match="no embedding"):
        flowlib.load(tmp_path / "flow", embedding=object())


def test_a_file_whose_frame_has_a_spread_gives_the_draws_and_densities_that_it_gave():
    path = Path(__file__).parents[1] / "saved" / "format_2" / "conditional.flow"
    with safetensors.safe_open(path, "numpy") as file:
        description = json.loads(file.metadata()["flow"])
    assert "spread" in description["fields"]["frame"]["fields"]

    flow = flowlib.load(path)
    assert flow.trunk.spread > 1.05  # so that leaving it out, or applying it twice, would show
    draws, log_q = flow.sample_and_log_prob(KEY, 2, [0.2, 0.4])
    np.testing.assert_allclose(draws, [[0.269165, 0.468969], [0.436888, 0.598350]], atol=1e-4)
    np.testing.assert_allclose(log_q, [2.158793, -1.854877], atol=1e-3)
    np.testing.assert_allclose(flow.given([0.2, 0.4]).log_prob(draws), log_q, atol=0.02)


def test_a_file_whose_parts_do_not_fit_is_refused(flow, tmp_path):
    huge = dataclasses.replace(flow.context.layout, shapes=((10**6, 10**6),))
    for broken in (
        dataclasses.replace(flow, context=dataclasses.replace(flow.context, layout=huge)),
        dataclasses.replace(flow, trunk=flow.encoder),
        eqx.tree_at(lambda f: f.trunk.spread, flow, np.ones(2, np.float32)),
        eqx.tree_at(lambda f: f.frame.slope, flow, np.ones((3, 2))),
        eqx.tree_at(lambda f: f.encoder.first.layers[0]["kernel"], flow, np.ones((5, 32))),
    ):
        flowlib.save(tmp_path / "flow", broken)
        with pytest.raises(flowlib.FileFormatError, match="damaged"):
            flowlib.load(tmp_path / "flow")


def test_a_far_observation_is_flagged_and_simulated_ones_are_not(flow):
    assert not flow.is_unfamiliar(tasks.two_moons.simulations(KEY, 5000)[1]).any()
    with pytest.warns(UnfamiliarObservation, match="1 of 2; first: 1") as caught:
        draws = flow.sample(KEY, 5, [X[0], [1e30, 0.0]])
    assert np.isfinite(draws).all()
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda f: f.sample(KEY, 5, [[0.0, 0.0], [np.nan, 0.0]]),
            "NaN or inf .first: observation 1",
        ),
        (lambda f: f.given([np.inf, 0.0]), "NaN or inf"),
        (lambda f: f.given([0.0, 0.0, 0.0]), r"x must have shape \(2,\)"),
        (lambda f: f.given(X), "given takes one"),
        (lambda f: f.given(), "with a context"),
        (lambda f: f.given("x"), "x must be real numbers"),
        (lambda f: f.sample(KEY, 5, np.zeros((0, 2))), "no rows"),
        (lambda f: f.sample(0, 5, X), "key must be"),
        (lambda f: f.sample(KEY, 0, X), "n must be at least 1"),
        (lambda f: f.sample(KEY, 10**9, X), "past the limit"),
        (lambda f: f.sample(KEY, 5, X, tolerance=0), "tolerance"),
        (lambda f: f.log_prob(np.zeros((2, 2)), X), "3 observations"),
        (lambda f: f.log_prob(np.zeros((3, 5)), X), "theta must have shape"),
        (lambda f: f.log_prob([np.nan, 0.0], X[0]), "theta holds NaN"),
        (lambda f: f.vector_field(2.0, [0.0, 0.0], X[0]), "between 0 and 1"),
        (lambda f: f.vector_field([0.1, 0.2], X, X), "t must be"),
        (lambda f: jax.jit(lambda t: f.log_prob(t, X[0]))(X), "flow.given"),
        (lambda f: jax.jit(lambda x: f.sample(KEY, 1, x))(X), "flow.given"),
    ],
)
def test_bad_input_gets_an_error_that_names_it(flow, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(flow)


def test_lists_legacy_keys_and_no_points_are_taken(flow):
    expected = flow.sample(KEY, 4, np.zeros(2))
    np.testing.assert_array_equal(flow.sample(jax.random.PRNGKey(2), 4, [0, 0]), expected)
    assert flow.log_prob(np.zeros((0, 2)), X[0]).shape == (0,)
