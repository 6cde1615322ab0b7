import numpy as np
import pytest

from flowlib.sampling.modes import mode_weights, valleys


def test_modes_of_any_width_are_told_apart_and_weighed():
    rng = np.random.default_rng(0)
    draws = np.concatenate(
        [rng.normal(0, 1e-3, 400), rng.normal(5, 0.5, 2400), rng.normal(90, 5, 1200)]
    )
    np.testing.assert_allclose(mode_weights(draws, valleys(draws)), [0.1, 0.6, 0.3])


@pytest.mark.parametrize(
    "kind", ["standard_normal", "standard_cauchy", "standard_exponential", "random"]
)
def test_one_mode_has_no_valley(kind):
    assert len(valleys(getattr(np.random.default_rng(0), kind)(8000))) == 0
