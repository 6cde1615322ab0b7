import jax
import numpy as np
import pytest

from flowlib import flows

pytestmark = pytest.mark.slow

SMALL = {
    "steps": 1000, "particles": 32, "rate": 0.01, "family": "planar", "depth": 32, "seed": 1,
    "families": ["planar", "radial"], "seeds": 5,
}  # fmt: skip


@pytest.fixture(scope="module")
def small(run_notebook):
    return run_notebook("crescent", SMALL)


def kl_by_quadrature(notebook, flow):
    """Over a grid in z, with the published normaliser."""
    z = np.stack(np.meshgrid(*[np.arange(-5, 5, 0.04, np.float32) + 0.02] * 2), -1).reshape(-1, 2)
    log_base = -(z**2).sum(1) / 2 - np.log(2 * np.pi)
    x, log_det = flow.forward_and_log_det(z)
    gaps = log_base - np.asarray(log_det) - np.asarray(notebook.crescent.log_density(x))
    return np.sum(np.exp(log_base) * gaps) * 0.04**2 + 1.8775


def test_the_divergences_shown_agree_with_quadrature(small):
    assert small.kl == pytest.approx(kl_by_quadrature(small, small.fit.flow), abs=0.04)
    for run, kl in zip(small.runs["planar", 8], small.kls["planar", 8], strict=True):
        assert kl == pytest.approx(kl_by_quadrature(small, run.fit.flow), abs=0.05)
    exact = kl_by_quadrature(small, flows.Chain(small.layers))
    assert abs(small.built_kl.value - exact) < 4 * small.built_kl.error


def test_the_findings_are_those_of_the_runs(small):
    assert [runs[0].num_params for runs in small.runs.values()] == [40, 160, 64]
    left = [np.mean(run.draws[:, 0] < 0) for runs in small.runs.values() for run in runs]
    lost = sum(not 0.25 <= share <= 0.75 for share in left)
    assert f"{lost} of 15 fits collapsed" in small.page
    assert f"probability {small.collapse_p:.2f}" in small.page


def test_a_streak_through_both_crescents_does_not_keep_both_modes(small):
    streak = flows.Affine([0.0, 0.0], [2.0, 1e-10])
    draws = streak.sample(jax.random.key(0), 4000)
    assert small.fate(draws, kl_by_quadrature(small, streak)) == "has not fitted the target"


def test_the_planar_layer_by_hand_never_folds_and_has_its_own_log_determinant(small):
    for u in ([0.5, 1.0], [-9.0, -3.0]):
        layer, z = {"u": np.array(u), "w": np.array([1.0, 0.5]), "b": 0.1}, np.array([0.2, -0.4])
        sign, log_det = np.linalg.slogdet(jax.jacfwd(small.planar, has_aux=True)(z, layer)[0])
        assert sign == 1 and small.planar(z, layer)[1] == pytest.approx(log_det, abs=1e-3)


def test_the_elbo_by_hand_of_the_identity_is_the_quadrature_of_the_base(small):
    still = {"u": np.zeros((1, 2)), "w": np.ones((1, 2)), "b": np.zeros(1)}
    z = np.random.default_rng(0).standard_normal((200_000, 2), np.float32)
    exact = kl_by_quadrature(small, flows.Affine([0.0, 0.0], 1.0))
    assert 1.8775 - small.elbo(still, z) == pytest.approx(exact, abs=0.05)


def test_the_visible_code_is_a_script_with_the_same_results(small):
    script = small.as_script()
    np.testing.assert_array_equal(script.own_draws, small.own_draws)
    assert [run.loss for run in script.runs["radial", 16]] == [
        run.loss for run in small.runs["radial", 16]
    ]


def test_the_weakest_coupling_hardly_moves_a_point(small):
    z = np.array([1.0, 0.5], np.float32)
    expected = [1.0, 0.5 + 0.1 * np.tanh(2)]
    np.testing.assert_allclose(small.layer("coupling", 0.1, 0).forward(z), expected, atol=1e-5)


def test_every_family_and_every_kind_of_layer_can_be_built(small):
    for family, depths in small.depths.items():
        sizes = [small.build(jax.random.key(0), (family, k)).num_params for k in (*depths, 64)]
        assert sizes == sorted(set(sizes))
    z = np.array([0.3, -1.2], np.float32)
    for kind in ("planar", "radial", "coupling", "swap", "scale"):
        layer = small.layer(kind, 2.0, 45)
        assert np.abs(layer.forward(z) - z).max() > 0.1
        np.testing.assert_allclose(layer.inverse(layer.forward(z)), z, atol=1e-4)
