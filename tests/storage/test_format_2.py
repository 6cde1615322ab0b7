"""What the release with format 2 wrote opens whole. `tests/saved/recipes.py` made those files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import flowlib
from flowlib.flows import Part
from tests.saved import recipes
from tests.saved.recipes import KEY, QUIET

SAVED = Path(recipes.__file__).parent / "format_2"
EXPECTED = json.loads((SAVED / "expected.json").read_text())

# For each model: a statistic of the draws, and its exact mean.
TAU = np.linspace(1e-4, 8, 4000)
TAU_WEIGHTS = np.exp(-(TAU**2) / 2 - 1.5 * np.log(1 + TAU**2) - 5.25 / (2 * (1 + TAU**2)))
PHASE = np.linspace(-np.pi, np.pi, 4000)
PHASE_WEIGHTS = np.exp(-((np.cos(PHASE) - 1) ** 2) / 0.02)
MU = np.linspace(-12, 12, 4001)
MU_WEIGHTS = np.exp(-(MU**2) / 18) * np.prod(
    [0.3 * np.exp(-((y - MU) ** 2) / 2) + 0.7 * np.exp(-((y + MU) ** 2) / 2) for y in (2.5, -2, 3)],
    axis=0,
)
TRUTHS = {
    recipes.hierarchy: (lambda s: s["tau"], np.average(TAU, weights=TAU_WEIGHTS)),
    recipes.labels: (lambda s: s["centre"].max(-1), 3.0),
    recipes.angle: (lambda s: np.cos(s["phase"]), np.average(np.cos(PHASE), weights=PHASE_WEIGHTS)),
    recipes.discrete: (lambda s: np.abs(s["mu"]), np.average(np.abs(MU), weights=MU_WEIGHTS)),
    recipes.imputed: (lambda s: s["mu"], 3 / (2 + 1 / 9)),
    recipes.wide_normal: (lambda s: s["x"][..., 0], 1.0),
}


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list):
        for own, its in zip(found, expected, strict=True):
            assert_same(own, its)
    else:
        assert found == (approx(expected, rel=1e-7) if isinstance(expected, float) else expected)


@pytest.mark.parametrize("name", recipes.RESULTS)
def test_a_result_has_what_it_had_and_keeps_it_when_saved_again(name, tmp_path):
    result = flowlib.load(SAVED / f"{name}.result")
    flowlib.save(tmp_path / "again", result)
    for own in (result, flowlib.load(tmp_path / "again")):
        assert_same(recipes.facts(own), EXPECTED[name])


def test_it_needs_none_of_the_samplers_classes(monkeypatch):
    flows = {k: v for k, v in Part.kinds.items() if v.__module__.startswith("flowlib.flows.")}
    monkeypatch.setattr(Part, "kinds", flows)
    for name in recipes.RESULTS:
        assert flowlib.load(SAVED / f"{name}.result").num_gradients == EXPECTED[name]["gradients"]


@pytest.mark.parametrize("name", recipes.RESULTS)
@pytest.mark.slow
def test_a_result_goes_on_sampling_its_posterior_and_predicts(name):
    result = flowlib.load(SAVED / f"{name}.result", target=recipes.target_of(name))
    longer = result.extend(KEY, 2000, **QUIET)
    np.testing.assert_array_equal(longer.unconstrained[:, :40], result.unconstrained)
    statistic, exact = TRUTHS[recipes.RESULTS[name][0]]
    draws = statistic(longer.samples)
    assert draws.mean() == approx(exact, abs=(0.3 if name == "nuts" else 0.12) * draws.std())
    if result.method == "infer":
        assert not longer.problems and len(longer.notes) == len(result.notes)
        assert longer.log_evidence == approx(result.log_evidence, abs=4 * result.log_evidence_error)
    if result.target.posterior is not None:
        assert result.predict(KEY)["y"].shape[:2] == (2, 40)


def test_a_result_that_was_saved_with_no_signature_still_refuses_another_model():
    with pytest.raises(ValueError, match="density differs"):
        flowlib.load(SAVED / "pickled.result", target=recipes.target_of("discrete"))


@pytest.mark.parametrize("name", recipes.WITH_FLOW_FILES)
def test_a_flow_gives_the_numbers_that_it_gave(name):
    assert_same(recipes.flow_numbers(flowlib.load(SAVED / f"{name}.flow")), EXPECTED[name]["flow"])


def test_a_conditional_flow_and_its_training_checkpoint(tmp_path):
    resumed = recipes.train(shutil.copy(SAVED / "training.checkpoint", tmp_path)).flow
    for flow in (flowlib.load(SAVED / "conditional.flow"), resumed):
        assert flow.log_prob([0.1, 0.3], [0.2, 0.4]) == approx(EXPECTED["conditional"], abs=1e-3)


@pytest.mark.slow
def test_the_simulations_in_a_checkpoint_are_read_and_resumed(tmp_path):
    path, runs = shutil.copy(SAVED / "simulations.checkpoint", tmp_path), []
    assert flowlib.load(path).theta.tolist() == EXPECTED["simulations"]
    question = recipes.simulator(runs), recipes.PRIOR, recipes.OBSERVED
    with pytest.raises(ValueError, match=r"simulations=flowlib\.load"):
        flowlib.fit_sequential(KEY, *question, checkpoint=path, **QUIET)
    fit = flowlib.fit_sequential(KEY, *question, checkpoint=path, **recipes.STUDY)
    assert fit.theta.tolist() == EXPECTED["simulations"] + runs
    assert len(np.unique(fit.theta, axis=0)) == 200
    assert fit.draws[-1].mean(0) == approx(recipes.OBSERVED, abs=0.2)
