import jax
import numpy as np
import pytest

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
    exact = kl_by_quadrature(small, small.built)
    assert abs(small.built_kl.value - exact) < 4 * small.built_kl.error


def test_the_findings_are_those_of_the_runs(small):
    assert small.sizes == {("planar", 8): 40, ("planar", 32): 160, ("radial", 16): 64}
    left = [np.mean(run.draws[:, 0] < 0) for runs in small.runs.values() for run in runs]
    lost = sum(not 0.25 <= share <= 0.75 for share in left)
    assert f"{lost} of 15 fits lost a mode" in small.page
    assert f"probability {small.collapse_p:.2f}" in small.page


def test_one_fit_is_the_picture_of_the_same_seed_in_its_strip(small):
    np.testing.assert_array_equal(small.one.draws, small.runs["planar", 32][0].draws)


def test_the_weakest_coupling_hardly_moves_a_point(small):
    z = np.array([1.0, 0.5], np.float32)
    expected = [1.0, 0.5 + 0.1 * np.tanh(2)]
    np.testing.assert_allclose(small.layer("coupling", 0.1, 0).forward(z), expected, atol=1e-5)


def test_every_family_and_every_kind_of_layer_can_be_built(small):
    for family, depths in small.DEPTHS.items():
        sizes = [small.build(jax.random.key(0), (family, k)).num_params for k in (*depths, 64)]
        assert sizes == sorted(set(sizes))
    z = np.array([0.3, -1.2], np.float32)
    for kind in ("planar", "radial", "coupling", "swap", "scale"):
        layer = small.layer(kind, 2.0, 45)
        assert np.abs(layer.forward(z) - z).max() > 0.1
        np.testing.assert_allclose(layer.inverse(layer.forward(z)), z, atol=1e-4)
