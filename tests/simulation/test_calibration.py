import equinox as eqx
import jax
import numpy as np
import pytest

import flowlib
from flowlib.plots import calibration as plots
from flowlib.simulation import Calibration

KEY = jax.random.key(2)


def simulations(n, seed):
    """θ | x ~ N(x/2, I/2)."""
    theta, noise = np.random.default_rng(seed).standard_normal((2, n, 2))
    return theta, theta + noise


@pytest.fixture(scope="module")
def normal(fit):
    return fit(*simulations(20_000, 0), bounds=(-np.inf, np.inf), num_steps=100).flow


def check(flow):
    return flowlib.calibrate(KEY, flow, *simulations(300, 1), num_samples=30)


@pytest.mark.slow
def test_a_right_posterior_passes(normal):
    report = check(normal)
    assert report.ranks.shape == (300, 2)
    assert report.problems == []
    np.testing.assert_allclose(report.coverage([0, 0.5, 0.9, 1]), [0, 0.5, 0.9, 1], atol=0.08)


@pytest.mark.parametrize(("factor", "code"), [(0.6, "overconfident"), (1.6, "underconfident")])
@pytest.mark.slow
def test_a_posterior_of_the_wrong_width_is_caught(normal, factor, code):
    report = check(eqx.tree_at(lambda f: f.frame.scale, normal, factor * normal.frame.scale))
    assert code in [problem.code for problem in report.problems]
    # The squared distance of a 2-D normal is exponential, which gives the coverage.
    assert report.coverage(0.5) == pytest.approx(1 - 0.5 ** (factor**2), abs=0.08)


def test_a_biased_parameter_is_named(normal):
    moved = eqx.tree_at(lambda f: f.frame.intercept, normal, normal.frame.intercept + np.eye(2)[1])
    assert "theta[1]" in str(check(moved).problems[0])


def test_uniform_ranks_raise_few_false_alarms():
    ranks = np.random.default_rng(0).integers(31, size=(200, 100, 4))
    assert sum(bool(Calibration(r[:, :3], r[:, 3], 30).problems) for r in ranks) <= 6


def test_the_plots_show_a_title_as_text(normal):
    report = check(normal)
    for plot in (plots.ranks, plots.coverage):
        for reports in (report, {"flow matching": report, "score matching": report}):
            markup = plot(reports, "<b>title").markup
            assert "&lt;b&gt;title" in markup
            assert "data:image/png" in markup
        with pytest.raises(TypeError, match="calibrate"):
            plot(normal)


def test_bad_input_gets_an_error_that_names_it(normal):
    theta, x = simulations(20, 0)
    for arguments, message in [
        ((None, theta, x), "flow must be"),
        ((normal, theta[:, :1], x), "theta must have shape"),
        ((normal, theta, x[:, :1]), "x must have shape"),
        ((normal, theta, x[:5]), "20 rows"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            flowlib.calibrate(KEY, *arguments)
