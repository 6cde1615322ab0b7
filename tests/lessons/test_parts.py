import importlib.resources
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import flowlib
from flowlib import flows, lessons, targets
from flowlib.lessons import listing, memory, trying, watching
from flowlib.results.problems import Problem
from flowlib.runtime import stopping, threads
from flowlib.widgets import Sketch, sketches

PACKAGED = "crescent = targets.crescent()"


def test_a_listing_holds_the_values_of_controls_and_nothing_else_changes():
    code = "f(steps.value, other.steps.value, jax.value_and_grad, kl.value)\nmo.show_code()"
    expected = "f('a', other.steps.value, jax.value_and_grad, kl.value)"
    assert listing.with_values(code, {"steps": "a", "jax": 1}) == expected


def test_a_negative_value_keeps_its_sign_under_a_power():
    assert eval(listing.with_values("s.value ** 2", {"s": -3})) == 9


def test_a_script_moves_no_cell_ahead_of_one_that_it_needs():
    exec(listing.script(["a = 1", "import math\nb = math.exp(a)"], {}, {}), names := {})
    assert names["b"] == np.e


def test_a_marker_in_a_comment_shows_no_code():
    assert listing.is_marked("x = 1\nmo.show_code()\n")
    assert not listing.is_marked("token = 'secret'\n# mo.show_code()")


def test_a_script_gets_a_hidden_cells_arrays_and_modules_but_not_its_text():
    given = {"np": np, "ink": np.eye(2), "token": "secret"}
    code, names = listing.script(["total = ink.sum() * n.value"], {"n": 3}, given), {}
    exec(code, names)
    assert names["total"] == 6 and "secret" not in code


def test_markup_and_fences_in_code_stay_code():
    shown = listing.block('x = """\n```\n<img src=x>\n"""').text
    assert "<img" not in shown and shown.count("<pre") == 1


def test_a_cells_key_follows_its_inputs_and_an_edited_cell_has_none():
    def key(code=PACKAGED, value=1, origin=None):
        return memory.key(code, {"x": value}, {"x": origin})

    assert key() == key() is not None
    assert len({key(), key(value=2), key(origin="a"), key(origin="b")}) == 4
    assert key(value=lambda: 1) is None and key(value=lambda: 1, origin="a") == key(origin="a")
    assert key(PACKAGED + "\ndata = np.load('mine.npy')") is None


def test_a_packaged_notebook_that_was_edited_in_place_no_longer_counts(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[2] / "notebooks", tmp_path / "notebooks")
    monkeypatch.setattr(importlib.resources, "files", lambda name: tmp_path / "notebooks")
    assert PACKAGED in memory._packaged_code.__wrapped__()
    with (tmp_path / "notebooks" / "crescent.py").open("a") as file:
        file.write("# mine")
    assert PACKAGED not in memory._packaged_code.__wrapped__()


def test_a_cell_that_is_recalled_has_the_same_variables_and_kinds_of_array():
    made = {"x": jax.numpy.arange(3.0), "y": np.arange(2), "words": {"a": (1, None)}}
    memory.recalled("0" * 64, {}, lambda: memory.Outcome(made, None))
    found, output = memory.recalled("0" * 64, {}, lambda: pytest.fail("It ran again."))
    assert isinstance(found["x"], jax.Array) and isinstance(found["y"], np.ndarray)
    assert (found["x"].tolist(), found["words"], output) == ([0, 1, 2], made["words"], None)


@pytest.mark.parametrize("in_parallel", [False, True])
def test_a_fit_that_is_no_longer_wanted_ends_at_its_next_call(key, in_parallel):
    steps = []

    def fit(_):
        flow, note = flows.planar(key, 2), lambda step, flow: steps.append(step)
        flowlib.fit_variational(key, targets.crescent(), flow, callback=note, progress_bar=False)

    with pytest.raises(stopping.Abandoned), stopping.when(lambda: bool(steps)):
        threads.parallel(fit, range(4 if in_parallel else 1))
    assert set(steps) == {100}


def test_watch_shows_a_flows_draws_and_in_a_script_does_nothing():
    flow, seen = flows.Affine([5.0, -5.0], 0.1), []
    lessons.watch(100, flow)
    token = watching.screen.set(lambda step, draws: seen.append((step, draws.mean(0))))
    lessons.watch(200, flow)
    watching.screen.reset(token)
    assert [step for step, _ in seen] == [200]
    np.testing.assert_allclose(seen[0][1], [5, -5], atol=0.02)


def test_a_tie_is_called_a_tie_and_advice_names_controls():
    assert "a tie" in lessons.comparison({"A": 1.0, "B": 1.1})
    assert "**B made 4.0 times" in lessons.comparison({"A": 1.0, "B": 4.0})
    advice = lessons.advice([Problem("divergences", "")], jumps=True, flow="*Steps*")
    assert advice == "Raise *Target acceptance*."


def test_a_range_whose_ends_read_alike_is_one_figure():
    assert lessons.span([0.06, 0.04, 0.05], ".0%") == "4% to 6%"
    assert lessons.span([0.1165, 0.1166], ".0%") == "12%"


def test_a_models_error_is_shown_as_text_and_a_sound_model_has_none():
    def model(y):
        numpyro.sample("<b>y", dist.Normal(numpyro.sample("mean", dist.Normal()), 1), obs=y)

    assert trying.model(model, (np.ones(3),)) is None
    shown = trying.model(model, (np.array([1.0, np.nan]),)).text
    assert "missing value" in shown and "<b>y" not in shown


def test_a_simulator_of_the_wrong_shape_is_found_in_two_runs():
    assert trying.simulator(lambda key, theta: theta, dist.Normal(), np.ones(1)) is None
    assert (
        "must return 2 rows"
        in trying.simulator(lambda key, theta: theta, dist.Normal(), np.ones(3)).text
    )


def test_two_calls_of_a_readers_simulator_never_overlap(key):
    def simulator(key, theta):
        np.random.seed(int(theta))
        time.sleep(0.01)
        return np.random.rand()

    alone = trying.one_at_a_time(simulator)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda seed: alone(key, seed), range(8)))
    assert found == [np.random.RandomState(seed).rand() for seed in range(8)]


def test_a_pad_takes_only_a_whole_picture_from_the_browser():
    pad = Sketch(sketches.preset("spiral"))
    before = pad.ink
    for sent in ({"_ink": b"short"}, {"_ink": "a" * 128**2}, {"_limits": [0, 0]}):
        pad.set_state(sent)
    np.testing.assert_array_equal(pad.ink, before)
    pad.set_state({"_ink": bytes([255]) + bytes(128**2 - 1)})
    assert pad.ink.sum() == pad.ink[0, 0] == 1
