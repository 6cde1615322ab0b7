import numpy as np

from flowlib.widgets import mesh


def test_a_peak_between_the_first_nodes_is_found():
    def needle(units):
        return -np.sum((units - [0.3131, -0.5577]) ** 2, 1, keepdims=True) / (2 * 0.002**2)

    found = mesh.sample(needle, budget=6000, line=False)
    assert np.frombuffer(found["values"], "<f4").max() + found["top"] > -0.5


def test_noise_stops_at_the_budget_and_a_plane_needs_none_of_it():
    noise = np.random.default_rng(0).standard_normal
    rough = mesh.sample(lambda units: noise((len(units), 1)), budget=6000, line=False)
    flat = mesh.sample(lambda units: units[:, :1], budget=6000, line=False)
    assert 5900 < len(rough["values"]) / 4 <= 6000
    assert len(flat["values"]) / 4 == (2 * mesh.CELLS + 1) ** 2
