import jax
import numpy as np
import pytest

from flowlib import flows
from flowlib.simulation.frame import Correlate

LOW, HIGH = np.array([-1.0, 0.0, -np.inf, -np.inf]), np.array([0.5, np.inf, 2.0, np.inf])
BOUNDS = flows.Bounds(LOW, HIGH, 0.5)
ROOT = np.tril(np.random.default_rng(0).uniform(0.2, 1, (4, 4)))


@pytest.mark.parametrize("layer", [BOUNDS, Correlate(ROOT)], ids=["bounds", "correlate"])
def test_a_layer_inverts_and_has_its_jacobians_log_determinant(layer):
    z = np.random.default_rng(1).uniform(-6, 6, (32, 4))
    z[0] = [-1.0, 0.0, 2.0, 4.0]  # where the formulas change
    with jax.enable_x64(True):
        x, log_det = map(np.asarray, layer.forward_and_log_det(z))
        back, inverse_log_det = map(np.asarray, layer.inverse_and_log_det(x))
        jacobian = np.asarray(layer.jacobian(z))
    np.testing.assert_allclose(back, z, atol=1e-7)
    np.testing.assert_allclose(log_det, np.linalg.slogdet(jacobian)[1], atol=1e-7)
    np.testing.assert_allclose(inverse_log_det, -log_det, atol=1e-7)


def test_rounding_never_puts_a_point_on_or_past_a_bound():
    z = np.outer([-1e30, -1e3, -30, 30, 1e3, 1e30], np.ones(4)).astype(np.float32)
    for low, high in [(LOW, HIGH), (np.full(4, 0.1), np.full(4, 0.3))]:
        x = np.asarray(flows.Bounds(low, high, 0.01).forward(z), np.float64)
        assert ((x > low) & (x < high)).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 0, 0.1), "below"),
        ((np.nan, 1, 0.1), "NaN"),
        ((0, 1, 0), "margin"),
        (([0, 0], [1, 1, 1], 0.1), "one length"),
        (([], [], 0.1), "one length"),
    ],
)
def test_bad_bounds_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        flows.Bounds(*arguments)
