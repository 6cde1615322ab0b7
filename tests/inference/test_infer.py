import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import flowlib
from benchmarks import cases, hard, suites
from tests import examples

pytestmark = pytest.mark.slow

QUIET = {"progress_bar": False}
Y = np.array([0.3, 1.2, -0.4, 2.0])


def pooled(result):
    return {name: np.concatenate(draws) for name, draws in result.samples.items()}


def assert_sound(result, log_evidence):
    assert result.problems == []
    assert result.min_ess >= 400
    assert result.log_evidence == pytest.approx(
        log_evidence, abs=min(0.1, 5 * result.log_evidence_error + 1e-3)
    )


@pytest.mark.parametrize(
    "name", ["forty_gaussians", "funnel_10", "false_mode", "double_wells", "sign_ambiguity"]
)
def test_modes_and_funnels_get_their_true_weight_and_evidence(name, key):
    case = suites.load(name, None)
    result = flowlib.infer(key, case.model, case.args, **QUIET)
    assert case.judge(pooled(result)) < 1
    assert_sound(result, case.log_evidence())


def test_one_scalar_latent_and_all_that_follows(key, tmp_path, compilations):
    result = flowlib.infer(key, examples.conjugate, (Y,), **QUIET)
    assert_sound(result, stats.multivariate_normal(np.zeros(4), np.eye(4) + 4).logpdf(Y))
    posterior = stats.norm(Y.sum() / 4.25, 4.25**-0.5)
    assert stats.kstest(result.samples["mu"][:, ::4].ravel(), posterior.cdf).pvalue > 1e-3
    assert not jax.enable_x64.value

    other = jax.random.key(1)
    compilations.clear()
    again = flowlib.infer(key, examples.conjugate, (Y,), **QUIET)
    np.testing.assert_array_equal(again.samples["mu"], result.samples["mu"])
    moved = flowlib.infer(other, examples.conjugate, (Y + 3,), num_samples=700, **QUIET)
    assert moved.extend(other, 55, **QUIET).samples["mu"].shape == (4, 755)
    assert moved.samples["mu"].mean() == pytest.approx((Y + 3).sum() / 4.25, abs=0.05)
    assert compilations == []


def test_neutra_crosses_distant_modes_through_a_reloaded_flow(key, tmp_path):
    target = cases.plain(flowlib.targets.gaussian_mixture([[-9.0, 0], [9, 3]], [1, 0.3], [1, 3]))
    result = flowlib.infer(key, target, **QUIET)
    flowlib.save(tmp_path / "flow", result.flow)
    again = flowlib.neutra(key, result.target, flowlib.load(tmp_path / "flow"), **QUIET)
    assert (again.samples["x"][..., 0] > 0).mean() == pytest.approx(0.75, abs=0.06)


def test_constrained_sites_follow_their_priors(key):
    result = flowlib.infer(key, examples.constrained, **QUIET)
    assert_sound(result, 1.5)
    draws = pooled(result)
    np.testing.assert_allclose(draws["double"].mean(0), [0.4, 0.6, 1.0], atol=0.03)
    assert stats.kstest((draws["below"] / draws["top"])[::4], "uniform").pvalue > 1e-3
    assert draws["chol"][:, 1, 0].var() == pytest.approx(0.2, abs=0.02)
    assert "held at their initial values: size" in result.summary()


def test_an_improper_support_that_depends_on_another_site(key):
    result = flowlib.infer(key, examples.triangle, **QUIET)
    a, b = pooled(result).values()
    assert (a + b < 1).all()
    assert (a.mean(), b.mean()) == pytest.approx((1 / 3, 1 / 3), abs=0.025)
    assert result.problems == []
    assert result.log_evidence is None


def test_scan_has_its_gaussian_evidence(key):
    covariance = np.minimum.outer(np.arange(1, 5), np.arange(1, 5)) + np.eye(4)
    evidence = stats.multivariate_normal(np.zeros(4), covariance).logpdf(Y)
    assert_sound(flowlib.infer(key, examples.walk, (Y,), **QUIET), evidence)


def test_discrete_latents_are_summed_out(key):
    y = np.array([2.5, -2.0, 3.0])
    mu = np.linspace(-12, 12, 4801)[:, None]
    density = (0.3 * stats.norm.pdf(y - mu) + 0.7 * stats.norm.pdf(y + mu)).prod(1) * stats.norm(
        0, 3
    ).pdf(mu[:, 0])
    result = flowlib.infer(key, examples.enumerated, (y,), **QUIET)
    assert_sound(result, np.log(density.sum() * 0.005))
    assert (result.samples["mu"] > 0).mean() == pytest.approx(
        density[2401:].sum() / density.sum(), abs=0.04
    )


def test_walls_heavy_tails_and_wild_scales_in_one_model(key):
    def model():
        tiny = numpyro.sample("tiny", dist.Normal(5, 1e-4))
        numpyro.sample("huge", dist.Normal(0, 1e6))
        numpyro.sample("heavy", dist.Cauchy())
        numpyro.factor("wall", jnp.where(tiny > 5, 0, -jnp.inf))

    result = flowlib.infer(key, model, **QUIET)
    assert_sound(result, np.log(0.5))
    truths = {"tiny": stats.halfnorm(5, 1e-4), "huge": stats.norm(0, 1e6), "heavy": stats.cauchy()}
    for name, truth in truths.items():
        assert stats.kstest(pooled(result)[name][::4], truth.cdf).pvalue > 1e-3


def test_a_starved_search_says_so(key):
    case = suites.load("forty_gaussians", None)
    result = flowlib.infer(key, case.model, num_particles=16, max_rounds=1, **QUIET)
    assert "little_exploration" in {problem.code for problem in result.problems}


def test_more_modes_than_the_flow_can_hold_is_a_problem(key):
    result = flowlib.infer(
        key, hard.three_hundred_modes().model, max_rounds=1, num_samples=100, **QUIET
    )
    assert "incomplete_search" in {problem.code for problem in result.problems}


def test_a_model_that_is_nowhere_finite_names_the_site(key):
    with pytest.raises(ValueError, match=r"not finite at any point.*Site 'y'"):
        flowlib.infer(key, examples.conjugate, (np.array([1.0, np.nan, 0, 0]),), **QUIET)


def test_a_model_that_insists_on_float32_is_sampled_in_float32(key):
    prior = dist.MultivariateNormal(jnp.zeros(2), scale_tril=jnp.eye(2))

    def model(y):
        def step(total, value):
            return total + value, None

        total, _ = jax.lax.scan(step, jnp.float32(0), numpyro.sample("w", prior))
        numpyro.sample("y", dist.Normal(total, 1), obs=y)

    result = flowlib.infer(key, model, (1.5,), **QUIET)
    assert_sound(result, stats.norm(0, np.sqrt(3)).logpdf(1.5))
    assert "evaluated in float32" in result.summary()
    assert result.predict(key)["y"].mean() == pytest.approx(1, abs=0.1)


def test_a_posterior_that_piles_up_against_a_wall(key):
    target = flowlib.Target(lambda x: jnp.where(x[0] > 7, -2 * x[0], -jnp.inf), 1)
    result = flowlib.infer(key, target, **QUIET)
    assert_sound(result, -14 - np.log(2))
    assert result.stats["jump_acceptance_rate"].mean() > 0.5


def test_seeds_that_choose_different_families_share_one_kernel(compilations):
    case, keys = suites.load("crescent", None), [jax.random.key(seed) for seed in range(3)]
    flowlib.infer(keys[0], case.model, num_samples=100, **QUIET)
    compilations.clear()
    for key in keys[1:]:
        flowlib.infer(key, case.model, num_samples=100, **QUIET)
    assert compilations == []


def test_a_centred_hierarchy_stays_well_mixed_in_a_long_run(key):
    def model(y):
        tau = numpyro.sample("tau", dist.HalfNormal(2))
        with numpyro.plate("group", 4):
            theta = numpyro.sample("theta", dist.Normal(0, tau))
            numpyro.sample("y", dist.Normal(theta, 3), obs=y)

    tau = np.linspace(0, 15, 30_001)[1:]
    density = stats.halfnorm(0, 2).pdf(tau) * stats.norm(0, np.hypot(tau, 3)[:, None]).pdf(Y).prod(
        1
    )
    result = flowlib.infer(key, model, (Y,), num_samples=10_000, **QUIET)
    assert_sound(result, np.log(density.sum() * 5e-4))
    assert result.min_ess > 10_000
    neck = density[tau < 0.05].sum() / density.sum()
    assert (result.samples["tau"] < 0.05).mean() == pytest.approx(neck, rel=0.25)
