import arviz
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray
from scipy import special, stats

import flowlib
from flowlib import flows, targets
from flowlib.results.statistics import convergence, mean_ess
from flowlib.sampling.weights import pareto_k
from tests import examples
from tests.families import FAMILIES, shaken

QUIET = {"progress_bar": False}


def codes(result):
    return {problem.code for problem in result.problems}


@pytest.fixture(scope="module")
def grouped():
    return flowlib.nuts(jax.random.key(0), flowlib.Target.from_numpyro(examples.nested), **QUIET)


@pytest.mark.parametrize("jumps", [False, True])
def test_neutra_through_a_poor_flow_still_samples_the_target(jumps, key):
    flow = shaken(FAMILIES["planar"](key, 2), 0)
    result = flowlib.neutra(
        key, targets.checkerboard(20.0), flow, num_samples=20_000, jumps=jumps, **QUIET
    )
    cells = np.floor(result.samples["x"] + 2)[:, :, None] == np.argwhere(targets.examples.FILLED)
    inside = cells.all(-1)
    for found, truth in [(inside, 0.1086), (inside.any(-1), 0.869)]:
        error = np.sqrt(truth * (1 - truth) / mean_ess(found))
        assert (np.abs(found.mean((0, 1)) - truth) < 4 * error).all()
        assert (error < 0.02).all()
    assert "did not search for modes" in result.summary()


def test_nuts_matches_a_conjugate_posterior(grouped):
    mu = grouped.samples["mu"]
    assert (mu.shape, mu.dtype, type(mu)) == ((4, 1000, 3, 1), np.float64, np.ndarray)
    np.testing.assert_allclose(mu.mean((0, 1))[:, 0], examples.GROUPED.sum(1) / 5.25, atol=0.04)
    np.testing.assert_allclose(mu.std((0, 1)), 5.25**-0.5, rtol=0.06)
    assert grouped.problems == []
    assert grouped.num_gradients > grouped.stats["n_steps"].sum() > 4000
    assert not jax.enable_x64.value


def test_chains_in_different_modes_are_a_problem(key):
    apart = targets.gaussian_mixture([[-1.0], [1.0]], 0.02)
    assert "r_hat" in codes(
        flowlib.nuts(key, apart, num_chains=12, num_samples=200, num_warmup=100, **QUIET)
    )


def test_nuts_on_a_funnel_is_a_problem(key):
    assert codes(flowlib.nuts(key, targets.funnel(10), **QUIET)) & {"divergences", "low_bfmi"}


def test_extend_and_a_new_seed_compile_nothing_and_repeat_exactly(grouped, key, compilations):
    other = jax.random.key(5)
    grouped.problems  # noqa: B018
    compilations.clear()
    longer = grouped.extend(other, 321, **QUIET)
    again = flowlib.nuts(key, flowlib.Target.from_numpyro(examples.nested), **QUIET)
    assert longer.samples["mu"].shape == (4, 1321, 3, 1)
    assert compilations == []
    np.testing.assert_array_equal(longer.samples["mu"][:, :1000], again.samples["mu"])


def test_arviz_gets_plates_likelihood_and_data_and_can_store_them(grouped, tmp_path):
    data = grouped.to_arviz(coords={"group": list("abc")})
    assert data["log_likelihood"]["y"].dims == ("chain", "draw", "group", "row")
    assert data["posterior"]["mu"].sel(group="c").mean() > 1
    np.testing.assert_array_equal(data["observed_data"]["y"], examples.GROUPED)
    expected = stats.norm(grouped.samples["mu"], 1).logpdf(examples.GROUPED)
    np.testing.assert_allclose(data["log_likelihood"]["y"], expected)
    assert len(arviz.compare({"one": data, "two": data})) == 2
    data.to_netcdf(str(tmp_path / "run.nc"))
    np.testing.assert_array_equal(
        arviz.from_netcdf(tmp_path / "run.nc")["posterior"]["mu"], grouped.samples["mu"]
    )


def test_predict_draws_new_observations_with_or_without_data(grouped, key):
    for arguments in [(), ((None,),)]:
        y = grouped.predict(key, *arguments)["y"]
        assert y.shape == (4, 1000, 3, 5)
        assert np.std(y - grouped.samples["mu"]) == pytest.approx(1, abs=0.02)


def test_a_name_holding_html_shows_as_text(key):
    named = flowlib.Target(lambda x: -(x @ x), 1, name="<script>alert(1)</script>")
    markup = flowlib.nuts(key, named, num_warmup=10, num_samples=10, **QUIET)._repr_html_()
    assert "<script>" not in markup
    assert "&lt;script&gt;" in markup


def test_diagnostics_agree_with_arviz():
    noise = np.random.default_rng(0).standard_t(3, (4, 1000))
    draws = (
        np.array([np.convolve(row, 0.8 ** np.arange(40), "same") for row in noise])
        + 0.3 * np.arange(4)[:, None]
    )
    found = convergence(draws)
    data = {"x": (("chain", "draw"), draws)}
    data = xarray.Dataset(data)
    assert found.r_hat == pytest.approx(float(arviz.rhat(data)["x"]), abs=1e-3)
    assert found.ess_bulk == pytest.approx(float(arviz.ess(data, method="bulk")["x"]), rel=0.05)
    assert found.ess_tail == pytest.approx(
        float(arviz.ess(data, method="tail", prob=(0.05, 0.95))["x"]), rel=0.05
    )


@pytest.mark.parametrize("shape", [0.3, 0.9])
def test_pareto_k_recovers_a_known_tail(shape):
    weights = stats.genpareto(shape).rvs(400_000, random_state=0)
    assert pareto_k(np.log(weights)) == pytest.approx(shape, abs=0.12)


def test_importance_sampling_finds_the_evidence_with_the_closed_form_efficiency(key):
    target = flowlib.Target(lambda x: -(x @ x) / 2, 1)
    draws = flowlib.importance_sample(key, target, flows.Affine(0.0, 2.0), 20_000)
    assert draws.efficiency == pytest.approx(np.sqrt(7) / 4, abs=0.01)
    assert draws.log_evidence == pytest.approx(
        np.log(2 * np.pi) / 2, abs=4 * draws.log_evidence_error
    )
    assert draws.resample(key, 5000).std() == pytest.approx(1, abs=0.04)
    assert draws.problems == []
    assert flowlib.importance_sample(key, target, flows.Affine(5.0, 0.5), 20_000).problems


def test_jumps_and_starts_are_weighed_with_the_density_itself(key):
    target = targets.gaussian_mixture([[1.0, -1.0]], [[2.0, 0.5]])
    perfect = flows.Affine([1.0, -1.0], [2.0, 0.5])
    result = flowlib.neutra(key, target, perfect, num_warmup=0, num_samples=200, **QUIET)
    expected = stats.norm([1, -1], [2, 0.5]).logpdf(result.samples["x"]).sum(-1)
    np.testing.assert_allclose(result.stats["lp"], expected, atol=1e-6)
    np.testing.assert_allclose(result.stats["jump_acceptance_rate"], 1, atol=1e-6)
    assert result.num_divergences == 0


def test_good_jumps_stand_in_for_long_trees_and_the_draws_stay_right(key):
    def rippled(x):
        return -(x @ x) / 2 + 0.25 * jax.numpy.cos(200 * x).sum()

    result = flowlib.neutra(key, flowlib.Target(rippled, 1), flows.Affine(0.0, 1.0), **QUIET)
    x = result.samples["x"]
    assert 0 < (result.stats["tree_depth"] > 0).mean() <= 0.5
    assert stats.kstest(x[:, ::2].ravel(), "norm").pvalue > 1e-3
    assert np.cos(200 * x).mean() == pytest.approx(special.i1(0.25) / special.i0(0.25), abs=0.05)


def test_predicting_again_compiles_nothing(grouped, key, compilations):
    other = jax.random.key(1)
    first = grouped.predict(key, (examples.GROUPED,))["y"]
    compilations.clear()
    assert (grouped.predict(other, (examples.GROUPED + 1,))["y"] != first).all()
    assert compilations == []


def test_draws_can_be_had_as_points_of_the_model_in_other_coordinates(key):
    def model():
        numpyro.sample("b", dist.Normal(numpyro.sample("a", dist.Normal()), 3))

    target = flowlib.Target.from_numpyro(model)
    result = flowlib.nuts(key, target, num_warmup=20, num_samples=10, **QUIET)
    raw = (result.samples["b"] - result.samples["a"]) / 3
    np.testing.assert_allclose(result.points_of(target.noncentred())[..., 1], raw)
