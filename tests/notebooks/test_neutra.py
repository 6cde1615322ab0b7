import jax
import numpy as np
import pytest
from numpyro.infer.util import log_density

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def default(run_notebook):
    return run_notebook("neutra")


def test_at_the_defaults_both_samplers_pass_their_checks(default):
    assert default.plain.problems == default.right.problems == []
    assert "times as many" in default.page


def test_the_log_determinant_by_hand_is_that_of_the_whole_map(default):
    jacobians = jax.vmap(jax.jacfwd(lambda z: default.solve(z)[0]))(default.base)
    np.testing.assert_allclose(default.log_det, np.linalg.slogdet(jacobians)[1], atol=2e-3)
    assert default.gaps.max() > 0.01  # which the integral of the trace is not


def test_the_model_by_hand_is_a_normalised_density_as_the_board_is(default):
    def height(z):
        return log_density(default.neutra_model, (default.Push(),), {}, {"z": z})[0]

    line = np.arange(-5, 5, 0.02, np.float32)
    grid = np.stack(np.meshgrid(line, line), -1).reshape(-1, 2)
    heights = np.exp(jax.jit(jax.vmap(height))(grid))
    assert heights.sum() * 0.02**2 == pytest.approx(1, abs=0.01)


def test_neutra_has_the_exact_mass_and_the_mistake_has_too_much(default):
    right, wrong = default.right_score, default.wrong_score
    assert default.exact == pytest.approx(0.869, abs=5e-4)
    assert abs(right.mass - 0.869) < 4 * right.mass_error < 0.08
    assert wrong.mass - 0.869 > 4 * wrong.mass_error
    assert f"{wrong.mass:.1%}" in default.page


def test_the_visible_code_is_a_script_with_the_same_results(default):
    script = default.as_script()
    np.testing.assert_array_equal(script.own_x, default.own_x)
    np.testing.assert_array_equal(script.wrong.samples["x"], default.wrong.samples["x"])


def test_on_a_soft_board_a_failed_run_is_not_praised_and_the_figures_are_that_boards(run_notebook):
    controls = {
        "sharpness": 5, "seed": 0, "jumps": False, "chains": 4, "warmup": 100, "length": 200,
        "tree_depth": 2, "acceptance": 0.8,
    }  # fmt: skip
    page = run_notebook("neutra", controls).page
    assert "failed: " in page and "times as many" not in page
    assert "Turn <em>Jumps</em> on" in page
    assert "from 6.83% to 7.53%" in page and "drops by only 0.40" in page
