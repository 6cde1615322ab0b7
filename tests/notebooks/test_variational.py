import jax
import numpy as np
import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def default(run_notebook):
    return run_notebook("variational")


def test_the_guide_by_hand_has_its_own_log_determinant(default):
    rng = np.random.default_rng(0)
    shapes = {"w": (3, 16), "b": (3, 16), "out": (3, 16, 2)}
    layers = {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}
    z = np.array([0.3, -1.2], np.float32)
    jacobian = jax.jacfwd(lambda z: default.push(layers, z)[0])(z)
    assert default.push(layers, z)[1] == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-4)


def test_its_loss_falls_to_a_divergence_which_cannot_be_negative(default):
    assert 0 < default.own_losses[-100:].mean() < default.own_losses[:20].mean() / 2


def test_annealing_passes_through_the_softer_boards_and_keeps_every_cell(default):
    assert default.stages == [2, 5, 10]
    assert len(default.fit.stages) == 4
    assert default.found([min(default.annealed, key=lambda run: run.loss)]) == [8]


def test_neutra_through_the_iaf_of_lowest_loss_passes_its_checks(default):
    assert default.best.loss == min(run.loss for run in default.iafs[4])
    assert default.through_iaf.problems == []
    assert abs(default.iaf_score.mass - 0.869) < 4 * default.iaf_score.mass_error


def test_neutra_wins_on_the_funnel(default):
    assert default.rates["NeuTra"] > 10 * default.rates["NUTS"]
    assert np.std(default.by_neutra[0].samples["x"][..., 0]) == pytest.approx(3, rel=0.1)


def test_the_visible_code_is_a_script_with_the_same_results(default):
    script = default.as_script()
    np.testing.assert_array_equal(script.own_draws, default.own_draws)
    np.testing.assert_array_equal(script.through_iaf.samples["x"], default.through_iaf.samples["x"])


def test_neutra_misses_a_distant_mode_though_its_chains_agree(default, run_notebook):
    run = run_notebook("variational", {"name": "distant modes"})
    missed = [own for own in run.by_neutra if own.samples["x"][..., 0].max() < 5]
    assert missed and all(own.r_hat["x"].max() < 1.01 for own in missed)
    assert f"<strong>{len(missed)} of NeuTra" in run.page
