"""A result's table and its corner plot."""

import io

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from pytest import approx
from scipy import stats

import flowlib
from flowlib.results import corner
from flowlib.results.statistics import constant_value, is_constant
from tests.running import infer

RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def result():
    def model():
        factor = sample("L", dist.LKJCholesky(2, 2.0))
        numpyro.deterministic("Omega", factor @ factor.T)
        sample("e", dist.Beta(3, 1))
        sample("mass", dist.LogNormal(0, 3))
        with plate("group", 12):
            effect = sample("effect", dist.Normal())
        numpyro.deterministic("total", (effect - effect.mean()).sum())

    return infer(model)


@pytest.fixture(scope="module")
def aliases():
    """Three narrow modes far apart, of which the last holds a twentieth."""
    target = flowlib.targets.gaussian_mixture(
        [[1.0, 0], [3, 0], [9, 1]], [[0.002, 1], [0.01, 1], [0.05, 1]], [0.65, 0.3, 0.05]
    )
    return infer(target, init={"x": [[1.0, 0], [3, 0], [9, 1]]})


def labels_of(figure):
    return [axes.get_xlabel() for axes in figure.axes if axes.get_xlabel()]


@pytest.mark.slow
def test_the_table_has_every_entry_with_its_quantiles(result):
    table = result.table()
    assert len(table) == 4 + 4 + 2 + 12 + 1
    exact = stats.beta(3, 1)
    expected = [exact.mean(), exact.std(), *exact.ppf([0.05, 0.5, 0.95])]
    assert table.loc["e", "mean":"95%"].tolist() == approx(expected, abs=0.02)
    assert table.loc["effect[11]", "r_hat"] == result.r_hat["effect"][11]


@pytest.mark.slow
def test_labels_name_sites_entries_plates_and_both_axes_of_a_matrix(result):
    both = ["intercept", "slope"]
    labels = {"group": list("abcdefghijkl"), "Omega": [both, both], "e": "ε", "L[1,0]": "rho"}
    named = {"effect[c]", "Omega[intercept, slope]", "ε", "rho"}
    assert named <= set(result.table(labels).index)
    assert all(name in result.summary(labels) for name in named)
    assert labels_of(result.plot(["effect[c]", "e"], labels)) == ["effect[c]", "ε"]


def test_constants_are_shown_as_constants_and_are_not_plotted_by_default(result):
    table = result.table()
    for name, value in {"Omega[1, 1]": 1, "L[0, 1]": 0, "total": 0}.items():
        assert table.loc[name, "mean":"95%"].tolist() == [value, 0, value, value, value]
        row = next(line for line in str(result).splitlines() if line.startswith(name))
        assert row.removeprefix(name).split() == [str(value), "0", str(value), str(value)]
    assert labels_of(result.plot()) == ["L[1, 0]", "e", "mass", "effect[0]"]


@pytest.mark.parametrize(
    ("draws", "value"),
    [
        (1 + RNG.integers(-2, 3, 100) * 2.0**-52, 1),
        (1 + RNG.integers(-2, 3, 100) * 2.0**-24 * 2, 1),
        (RNG.integers(-9, 9, 100) * 2.0**-53, 0),
        (RNG.normal(0, 1e-30, 100), None),
        (RNG.normal(0, 1e-9, 100).astype("f"), None),
        (RNG.normal(2459000.5, 1e-5, 100), None),
        (RNG.integers(0, 2, 100), None),
        (10**7 + RNG.integers(0, 2, 100), None),
    ],
)
def test_rounding_error_is_told_from_a_small_spread(draws, value):
    assert is_constant(draws) == (value is not None)
    assert value is None or constant_value(draws) == value


def test_bins_end_at_a_bound_and_the_last_is_the_highest(result):
    x, height = result.plot("e").axes[0].patches[0].get_xy().T
    assert 0.995 < x.max() <= 1
    assert height[x == x.max()].max() > 0.85


def test_titles_truths_log_axes_and_entries_without_a_space(result):
    figure = result.plot(["Omega[0,1]", "mass"], ["ρ", "$M$"], {"mass": 1e6}, log="mass")
    first, pair, last = figure.axes
    assert labels_of(figure) == ["ρ", "$M$"]
    assert (first.get_xscale(), pair.get_yscale(), last.get_xscale()) == ("linear", "log", "log")
    assert last.lines[0].get_xdata()[0] == 1e6 < last.get_xlim()[1]
    low, median, high = np.quantile(result.samples["Omega"][..., 0, 1], [0.16, 0.5, 0.84])
    assert f"{median:z.2f}^{{+{high - median:.2f}}}_{{-{median - low:.2f}}}" in first.get_title()
    figure.savefig(io.BytesIO(), format="pdf")


@pytest.mark.parametrize(
    "points",
    [
        RNG.multivariate_normal([1e9, 0], [[1, 0.999], [0.999, 1]], 8000),
        np.column_stack([RNG.exponential(size=8000), RNG.beta(3, 1, 8000)]),
    ],
    ids=["a thin ridge", "against two bounds"],
)
def test_contours_hold_their_share_of_fresh_draws(points):
    fitted, fresh = np.split(points, 2)
    x, y, density, levels = corner.smoothed(fitted)
    across = np.abs(x[:, 0] - fresh[:, :1]).argmin(1)
    up = np.abs(y[across] - fresh[:, 1:]).argmin(1)
    assert [np.mean(density[across, up] > level) for level in levels] == approx(
        [0.95, 0.68], abs=0.03
    )
    assert fitted[:, 0].min() <= x.min() and x.max() <= fitted[:, 0].max()


@pytest.mark.slow
def test_each_narrow_mode_gets_room_and_height_enough_to_be_seen(aliases):
    axes = aliases.plot("x[0]").axes[0]
    shapes = [patch.get_xy() for patch in axes.patches if np.ndim(patch.get_xy()) == 2]
    assert len(shapes) == len(aliases.modes) == 3
    for outline in shapes:
        on_panel = axes.transAxes.inverted().transform(axes.transData.transform(outline))
        assert (np.ptp(on_panel, axis=0) > [0.2, 0.8]).all()
    assert aliases.modes[2].table().loc["x[0]", "sd"] == approx(0.05, rel=0.2)
    assert aliases.modes[2].plot("x[0]").axes[0].get_xlim() == approx((8.85, 9.15), abs=0.08)


def test_a_sites_own_name_is_never_read_as_a_formula():
    result = infer(lambda: sample(r"cost $\oops$", dist.Normal(jnp.zeros(()))))
    result.plot().savefig(io.BytesIO())
    assert labels_of(result.plot()) == [r"cost $\oops$"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": ["effect[12]"]}, r"no entry of .*effect of shape \(12,\)"),
        ({"sites": ["effect", "Omega", "e"]}, "takes 1 to 16"),
        ({"sites": "e", "labels": ["a", "b"]}, "one item for each"),
        ({"truths": {"effect": [1, 2]}}, r"must have shape \(12,\)"),
        ({"sites": "effect[0]", "log": "effect"}, "not positive"),
        ({"labels": {"grop": [1]}}, "which is none of"),
    ],
)
def test_bad_options_are_named(result, options, message):
    with pytest.raises(ValueError, match=message):
        result.plot(**options)
