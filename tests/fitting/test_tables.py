"""A flow that is fitted to a table goes by the names of its columns."""

import numpy as np
import pandas as pd
import pytest

import flowlib
from tests.running import KEY

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"mass": RNG.normal(200, 20, 300), "radius": RNG.normal(9, 1, 300)})
SWAPPED = TABLE[["radius", "mass"]]
BRIEF = {"num_steps": 10, "progress_bar": False}


def posterior():
    x = TABLE["mass"].to_numpy() + RNG.normal(size=300)
    return flowlib.fit_posterior(KEY, TABLE, x, num_networks=1, width=8, depth=1, **BRIEF).flow


FITS = {
    "likelihood": lambda: flowlib.fit_max_likelihood(KEY, TABLE, **BRIEF).flow,
    "matching": lambda: flowlib.fit_flow_matching(KEY, TABLE, hidden=(8,), **BRIEF).flow,
    "posterior": lambda: posterior().given(200.0),
}


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.slow
def test_a_table_is_read_by_name_also_after_saving(fit, tmp_path):
    flowlib.save(tmp_path / "flow", FITS[fit]())
    flow = flowlib.load(tmp_path / "flow")
    assert flow.columns == ("mass", "radius")
    expected = flow.log_prob(TABLE[:3].to_numpy())
    np.testing.assert_array_equal(flow.log_prob(SWAPPED[:3].assign(name="star")), expected)
    assert flow.log_prob(SWAPPED.iloc[0]) == pytest.approx(expected[0], rel=1e-5)
    with pytest.raises(ValueError, match="it has no 'radius'"):
        flow.inverse(TABLE.rename(columns={"radius": "size"}))


@pytest.mark.slow
def test_fitting_again_and_a_posteriors_own_density_go_by_name_too():
    flow = FITS["likelihood"]()
    fits = [flowlib.fit_max_likelihood(KEY, own, flow, **BRIEF) for own in (TABLE, SWAPPED)]
    np.testing.assert_array_equal(fits[0].losses, fits[1].losses)
    assert fits[1].flow.columns == flow.columns
    given = posterior()
    np.testing.assert_array_equal(
        given.log_prob(SWAPPED[:3], 200.0), given.log_prob(TABLE[:3], 200.0)
    )
