import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import numpyro
import pytest
import safetensors

import flowlib
from flowlib.flows import Part
from tests import examples
from tests.running import KEY, infer

Y = np.array([2.5, -2.0, 3.0])
QUIET = {"progress_bar": False}
RUNS = {
    "infer": lambda target: infer(target),
    "nuts": lambda target: flowlib.nuts(KEY, target, **QUIET),
    "neutra": lambda target: flowlib.neutra(KEY, target, flowlib.flows.Affine(0.0, 3.0), **QUIET),
}


def target(y=Y, model=examples.enumerated):
    return flowlib.Target.from_numpyro(model, (y,))


@pytest.fixture(scope="module", params=RUNS)
def kept(request, tmp_path_factory):
    result, path = RUNS[request.param](target()), tmp_path_factory.mktemp("kept") / "result"
    flowlib.save(path, result)
    return result, path


@pytest.mark.slow
def test_a_result_is_whole_in_a_new_process_with_no_model(kept):
    result, path = kept
    script = "import sys, flowlib; print(flowlib.load(sys.argv[1]))"
    shown = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert shown.stdout.strip() == str(result).strip(), shown.stderr
    loaded = flowlib.load(path)
    for name in ("mu", "side"):
        np.testing.assert_array_equal(loaded.samples[name], result.samples[name])
    assert list(loaded.to_arviz()["posterior"].data_vars) == ["mu", "side"]


@pytest.mark.slow
def test_with_its_target_it_goes_on_as_if_it_had_never_been_saved(kept):
    result, path = kept
    loaded = flowlib.load(path, target=target())
    ours, theirs = (own.extend(KEY, 50, **QUIET) for own in (loaded, result))
    np.testing.assert_array_equal(ours.samples["mu"], theirs.samples["mu"])
    np.testing.assert_array_equal(ours.samples["side"], theirs.samples["side"])
    np.testing.assert_array_equal(loaded.predict(KEY)["y"], result.predict(KEY)["y"])
    assert ours.num_gradients < 1.1 * result.num_gradients


def test_another_model_or_other_data_is_refused(kept):
    with pytest.raises(ValueError, match="observed data differ"):
        flowlib.load(kept[1], target=target(Y + 0.001))
    with pytest.raises(ValueError, match="density differs"):
        flowlib.load(
            kept[1], target=target(model=numpyro.handlers.scale(examples.enumerated, 1.001))
        )


def test_without_its_target_it_says_what_it_needs(kept):
    with pytest.raises(ValueError, match=r"extend needs the model.*target="):
        flowlib.load(kept[1]).extend(KEY, 10)


def test_a_loaded_result_can_be_saved_again(kept, tmp_path):
    flowlib.save(tmp_path / "again", flowlib.load(kept[1]))
    assert str(flowlib.load(tmp_path / "again", target=target())) == str(kept[0])


def test_a_result_from_another_process_can_be_given_its_model_again(kept, tmp_path):
    passed = pickle.loads(pickle.dumps(kept[0]))
    assert str(passed) == str(kept[0])
    flowlib.save(tmp_path / "passed", passed)
    for whole in (passed.with_target(target()), flowlib.load(tmp_path / "passed", target=target())):
        np.testing.assert_array_equal(whole.predict(KEY)["y"], kept[0].predict(KEY)["y"])
    with pytest.raises(ValueError, match="observed data differ"):
        passed.with_target(target(Y + 0.001))


def test_a_file_names_no_class_but_those_of_flows(kept):
    with safetensors.safe_open(kept[1], "numpy") as opened:
        kinds = set(re.findall(r'"kind":"(\w+)","fields"', opened.metadata()["result"]))
    assert all(Part.kinds[kind].__module__.startswith("flowlib.flows.") for kind in kinds)


@pytest.mark.slow
def test_a_result_of_format_2_opens_and_goes_on():
    path = Path(__file__).parent.parent / "saved" / "result.safetensors"
    result = flowlib.load(path, target=flowlib.Target.from_numpyro(examples.structured))
    assert result.samples["centre"].shape == (2, 30, 2)
    assert result.copies == 2
    longer = result.extend(KEY, 500, **QUIET)
    assert np.sort(longer.samples["centre"]).mean((0, 1)) == pytest.approx([-3, 3], abs=0.1)
