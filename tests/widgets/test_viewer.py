import json
import sys
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flowlib
from flowlib import flows, targets
from flowlib.widgets import GradientViewer, exporting, host
from tests.widgets import cases

HMC = {"kind": "hmc", "at": [0.4, -1.0], "step": 0.3, "steps": 20, "seed": 7}


def ask(viewer, message):
    """The reply to a message, as it would cross the wire."""
    replies = []
    viewer.send = replies.append
    data = {"method": "custom", "content": message}
    viewer.comm.handle_msg({"content": {"data": data}, "buffers": []})
    (reply,) = replies
    return json.loads(json.dumps(reply, allow_nan=False))


@pytest.fixture
def board():
    return GradientViewer(targets.checkerboard(5.0), cases.TORN)


@pytest.fixture
def sliced():
    return GradientViewer(cases.model(), cases.SHUFFLED, result=cases.result(cases.model()))


def test_swapped_coordinates_swap_every_vector(board):
    board.coordinates = ["x[1]", "x[0]"]
    expected = cases.autodiff(targets.checkerboard(5.0), cases.TORN, [-0.2, 0.13])
    reply = ask(board, {"kind": "z", "at": [0.13, -0.2]})
    for name in ("x", "score", "pulled", "volume"):
        np.testing.assert_allclose(reply[name][::-1], expected[name], rtol=1e-8)
    back = ask(board, {"kind": "x", "at": reply["x"], "near": [0, 0]})
    np.testing.assert_allclose(back["z"], [0.13, -0.2], atol=1e-8)


def test_a_new_sharpness_or_flow_is_followed_without_tracing_again():
    traces = []

    def density(x, precision):
        traces.append(precision)
        return -precision * jnp.sum(x**2) / 2

    first, second = (flowlib.Target(density, 2, (value,)) for value in (1.0, 5.0))
    viewer = GradientViewer(first, flows.Affine([0, 0], 1), point=[1, 2])
    ask(viewer, {"kind": "z", "at": [1, 2]})
    traces.clear()
    viewer.update(target=second, flow=flows.Affine([0, 0], 2))
    assert ask(viewer, {"kind": "z", "at": viewer.point})["pulled"] == [-20, -40]
    assert viewer.x.tolist() == [2, 4]
    assert not traces


def test_a_flow_first_used_in_float32_is_still_read_in_float64():
    target, flow = targets.gaussian_mixture([[1e6 + 0.01]], 1e-4), flows.Affine(1e6 + 0.01, 1e-4)
    target.log_density(flow.forward([0.0]))
    viewer = GradientViewer(target, flow)
    assert viewer.get_state()["_drawn"]["x"]["half"][0] < 1e-3
    reply = ask(viewer, {"kind": "z", "at": [1.5, 0]})
    assert reply["x"][0] == pytest.approx(1e6 + 0.01015, abs=1e-8)
    assert reply["pulled"][0] == pytest.approx(-1.5, rel=1e-4)


def test_a_slice_moves_the_base_coordinates_that_feed_it(sliced):
    sliced.coordinates = ("far", "wide")
    reply = ask(sliced, {"kind": "x", "at": [1e6 + 1, -2], "near": [0, 0, 0]})
    np.testing.assert_allclose(reply["z"], [0.5, -1], atol=1e-6)
    np.testing.assert_allclose(reply["pulled"], [-0.5, 1], atol=1e-6)
    assert sliced.get_state()["_drawn"]["z"]["names"] == ["z[2]", "z[1]"]


def test_the_backdrop_is_the_density_on_the_slice_through_the_point(sliced):
    sliced.point = [0, 3, 0]  # z[1] feeds the hidden site
    state = sliced.get_state()
    backdrop, plane = state["_backdrop"], state["_drawn"]["x"]
    units = 2 * np.frombuffer(backdrop["nodes"], "<u2").reshape(-1, 2) / backdrop["side"] - 1
    standard = (plane["centre"] + plane["half"] * units - cases.SHIFT[:2]) / cases.SCALE[:2]
    expected = -(np.sum(standard**2, 1) + 9) / 2 - np.log(cases.SCALE * np.sqrt(2 * np.pi)).sum()
    found = np.frombuffer(backdrop["values"], "<f4") + backdrop["top"]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_every_divergence_survives_thinning_and_is_placed_in_the_base(sliced):
    drawn, result = sliced.get_state()["_drawn"], cases.result(cases.model())
    expected = ((result.unconstrained[result.stats["diverging"]] - cases.SHIFT) / cases.SCALE)[
        :, :2
    ]
    found = 3.5 * np.frombuffer(drawn["draws"]["z"]["divergent"], "<f4").reshape(-1, 2)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_trajectories_of_a_normal_match_the_leapfrog_matrix():
    target = targets.gaussian_mixture([[5.0, 0.0]], [[1e-4, 1e6]])
    reply = ask(GradientViewer(target, flows.Affine([5, 0], [1e-4, 1e6])), HMC)
    h, start = HMC["step"], np.array([HMC["at"], np.random.default_rng(7).standard_normal(2)])
    step = np.array([[1 - h**2 / 2, h], [h**3 / 4 - h, 1 - h**2 / 2]])
    states = np.array([np.linalg.matrix_power(step, n) @ start for n in range(21)])
    np.testing.assert_allclose(3.5 * np.array(reply["neutra"]["z"]), states[:, 0], atol=1e-8)
    error = (np.sum(states[-1] ** 2) - np.sum(start**2)) / 2
    assert reply["neutra"]["energyError"] == pytest.approx(error)
    # Plain HMC's mass is estimated from 1,024 draws, to 2%, and its phase drifts by that share.
    np.testing.assert_allclose(3.5 * np.array(reply["plain"]["z"]), states[:, 0], atol=0.3)


def test_plain_hmc_diverges_on_a_ridge_that_the_flow_straightens():
    class Shear(flows.Affine):
        def forward_point(self, z):
            return jnp.stack([z[0], z[0] + 0.01 * z[1]]), jnp.log(0.01)

        def inverse_point(self, x):
            return jnp.stack([x[0], 100 * (x[1] - x[0])]), jnp.log(100.0)

    ridge = flowlib.Target(lambda x: -(x[0] ** 2 + (100 * (x[1] - x[0])) ** 2) / 2, 2)
    reply = ask(GradientViewer(ridge, Shear([0, 0], 1)), HMC)
    assert reply["plain"]["diverged"] and len(reply["plain"]["x"]) < 21
    assert not reply["neutra"]["diverged"]


def test_a_continuous_flow_gives_the_path_through_time():
    viewer = GradientViewer(targets.checkerboard(), cases.TURNING)
    plane = viewer.get_state()["_drawn"]["x"]
    path = plane["centre"] + plane["half"] * np.array(ask(viewer, HMC | {"kind": "z"})["path"])
    expected = (0.4 - 1j) * np.exp(1j * np.linspace(0, np.pi / 2, len(path)))
    np.testing.assert_allclose(path @ [1, 1j], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("text", "kind"),
        ({"kind": ["z"]}, "kind"),
        ({"kind": "z"}, "at must be"),
        ({"kind": "z", "at": [1, 2, 3]}, "two numbers"),
        ({"kind": "z", "at": ["1", "2"]}, "real numbers"),
        ({"kind": "z", "at": [float("nan"), 0]}, "NaN"),
        ({"kind": "x", "at": [0, 0], "near": [0]}, "near"),
        (HMC | {"steps": 10**9}, "limit of 100"),
        (HMC | {"step": -1}, "step must be"),
        (HMC | {"seed": "a"}, "seed"),
    ],
)
def test_a_bad_message_gets_an_error_and_the_next_an_answer(board, message, cause):
    assert cause in ask(board, message)["error"]
    assert ask(board, {"id": "a", "kind": "z", "at": [1, 0]})["z"] == [1, 0]


@pytest.mark.parametrize("state", [{"point": [1]}, {"coordinates": [0, 9]}, {"_drawn": {}}])
def test_the_browser_can_set_nothing_invalid(board, state):
    before = board.get_state()
    board.set_state(state)
    assert board.get_state() == before


def test_a_target_that_cannot_be_drawn_shows_why_and_can_be_replaced():
    def opaque(x):
        return jax.pure_callback(np.sum, jax.ShapeDtypeStruct((), x.dtype), x)

    viewer = GradientViewer(flowlib.Target(opaque, 2), cases.TORN)
    assert "JVP" in viewer.get_state()["_drawn"]["error"]
    viewer.update(target=targets.checkerboard())
    assert "error" not in viewer.get_state()["_drawn"] | ask(viewer, HMC | {"kind": "z"})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"target": len}, "target must be a Target"),
        ({"flow": cases.SHUFFLED}, "flow has dimension 3"),
        ({"result": np.zeros((4, 2))}, "result must be a Result"),
        ({"result": cases.result(None)}, "result has dimension 3"),
        ({"coordinates": (0, 0)}, "2 different"),
        ({"coordinates": ("tau", "x[0]")}, r"'tau', which is not one of: x\[0\]"),
        ({"point": [0, np.inf]}, "point holds NaN or inf"),
        ({"point": [[0, 0]]}, "one point"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        GradientViewer(**{"target": targets.checkerboard(), "flow": cases.TORN} | arguments)


def test_a_script_is_not_an_export():
    assert not exporting()


def test_a_live_session_is_no_export_while_it_handles_a_message(monkeypatch):
    meta = types.SimpleNamespace(request=None)
    marimo = types.SimpleNamespace(running_in_notebook=lambda: True, app_meta=lambda: meta)
    monkeypatch.setitem(sys.modules, "marimo", marimo)
    monkeypatch.setattr(host, "_browser_seen", threading.Event())
    seen = []
    for meta.request in (None, "a browser's", None):
        seen.append(exporting())
    assert seen == [True, False, False]
