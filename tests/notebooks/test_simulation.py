import pytest

SIZES = {
    "training": {"width": 32, "depth": 1, "batch_size": 256, "num_steps": 400},
    "draws": 300,
    "weighted": 1024,
    "checks": 20,
    "ranked": 10,
}


@pytest.fixture(scope="module")
def notebook(run_notebook):
    return run_notebook("simulation", sizes=SIZES)


def test_both_objectives_are_trained_on_the_chosen_budget(notebook):
    assert notebook.x.shape == (3000, 2)
    paths = [type(fit.flow.path).__name__ for fit in notebook.fits.values()]
    assert paths == ["FlowMatching", "ScoreMatching"]


def test_the_corrected_posteriors_have_the_exact_evidence(notebook):
    # The likelihood integrates to 1 over each of two mirror images, and the prior is 1/4.
    for draws in notebook.weighted.values():
        assert draws.log_evidence == pytest.approx(-0.693, abs=4 * draws.log_evidence_error)


def test_the_prose_quotes_this_runs_figures(notebook):
    assert f"puts {notebook.inside(notebook.learned['flow matching']):.0%} of" in notebook.page
    for report in notebook.reports.values():
        assert f"in {report.coverage(0.9):.0%} of 20 simulations" in notebook.page
