"""The numerical parts of `infer` that need no compiled kernel."""

import numpy as np
import pytest
from pytest import approx
from scipy import optimize, stats

from flowlib.flows.low_rank import LowRank
from flowlib.inference.evidence import bridge
from flowlib.inference.meter import Meter
from flowlib.inference.proposals import windows
from flowlib.inference.search.optimiser import optimise


@pytest.fixture
def rng():
    with np.errstate(all="ignore"):
        yield np.random.default_rng(0)


def test_the_optimiser_follows_a_curved_valley_to_its_top(rng):
    def objective(x):
        return -optimize.rosen(x.T), -np.array([optimize.rosen_der(row) for row in x])

    ends = optimise(objective, rng.uniform(-2, 2, (20, 2)), np.full((20, 2), 0.1))
    assert ends.converged.all()
    assert ends.x == approx(1, abs=0.02)


def test_the_units_of_the_coordinates_do_not_matter_to_the_optimiser(rng):
    widths = np.array([1e-6, 1, 1e6])

    def objective(x):
        return -np.sum((x / widths - 3) ** 2, axis=1) / 2, -(x / widths - 3) / widths

    ends = optimise(objective, rng.uniform(-2, 2, (10, 3)), np.full((10, 3), 0.1))
    assert ends.x / widths == approx(3, abs=0.02)


@pytest.mark.parametrize("spread", [0.5, 2.0])
def test_the_bridge_and_its_error_are_right_whichever_tails_are_heavier(spread, rng):
    def log_weight(x):
        return 7 + stats.norm.logpdf(x) - stats.norm.logpdf(x, 0.5, spread)

    runs = [
        bridge(log_weight(rng.normal(0.5, spread, 2000)), log_weight(rng.normal(size=(4, 500))))
        for _ in range(100)
    ]
    scores = np.array([(estimate - 7) / error for estimate, error in runs])
    assert scores.mean() == approx(0, abs=0.3)
    assert scores.std() == approx(1, abs=0.25)


def test_a_stage_may_spend_its_share_of_the_budget_and_no_more():
    reports = []
    meter = Meter(1000, 50, lambda *report: reports.append(report))
    meter.begin("searching", 0.3)
    meter.spend(200)
    assert meter.allows(50) and not meter.ran_out
    assert not meter.allows(51) and meter.ran_out
    assert reports == [("searching", 250)]


@pytest.mark.parametrize("height", [1e20, np.inf])
def test_modes_that_rounding_error_leaves_with_no_usable_weight_are_all_kept(height):
    noise = np.random.default_rng(0).normal(size=(2, 40, 2))
    x = noise + np.array([0, 50])[:, None, None]
    window = windows.Window(x, np.full((2, 40), height), -noise)
    flow = LowRank(np.zeros(2), np.ones(2), np.zeros((0, 2)), np.ones(0))
    with np.errstate(all="ignore"):
        proposal, kept = windows.fit_window(window, flow, 1.0, oblique=False)
    assert list(kept) == [0, 1] and proposal.weights == pytest.approx([0.5, 0.5])
