import arviz
import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray

from tests.running import KEY, infer

X = np.linspace(-1, 1, 8)


def model(x, y):
    with numpyro.handlers.scope(prefix="line"):
        slope = numpyro.sample("slope", dist.Normal())
        with numpyro.plate("row", len(x)):
            numpyro.sample("y", dist.Normal(slope * x, 0.5), obs=y)


@pytest.fixture(scope="module")
def result():
    return infer(model, X, 2 * X)


@pytest.fixture(scope="module")
def data(result):
    return result.to_arviz(posterior_predictive=KEY)


def test_scoped_names_reach_netcdf_with_the_constant_data(result, data, tmp_path):
    data.to_netcdf(str(tmp_path / "run.nc"))
    stored = xarray.load_datatree(tmp_path / "run.nc")
    np.testing.assert_array_equal(stored["posterior"]["line.slope"], result.samples["line/slope"])
    np.testing.assert_array_equal(stored["constant_data"]["x"], X)
    assert stored["posterior_predictive"]["line.y"].shape == (4, 1000, 8)


def test_the_plots_of_energy_and_of_predictions_work(data):
    matplotlib.use("agg")
    plot_ppc = arviz.plot_ppc if arviz.__version__.startswith("0.") else arviz.plot_ppc_dist
    assert arviz.plot_energy(data) is not None
    assert plot_ppc(data.isel(draw=slice(20))) is not None
    # The energy of a normal in one dimension is half a chi-square with two degrees of freedom.
    assert float(data["sample_stats"]["energy"].std()) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("option", [{"coords": {"rows": X}}, {"dims": {"slop": ["row"]}}])
def test_an_unknown_name_is_an_error(result, option):
    with pytest.raises(ValueError, match="which is none of"):
        result.to_arviz(**option)
