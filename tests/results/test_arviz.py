import tracemalloc

import arviz
import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray

import flowlib
from tests import examples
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


def test_sites_and_plates_keep_their_place_whatever_they_are_called(tmp_path):
    def clashing(group, chain):
        numpyro.sample("draw", dist.Normal(0.3, 0.1))
        with numpyro.plate("group", 3):
            effect = numpyro.sample("effect", dist.Normal())
        with numpyro.plate("energy", 2), numpyro.plate("chain", 1):
            numpyro.sample("a/b", dist.Normal())
            numpyro.sample("a.b", dist.Normal(chain))
        numpyro.sample("y", dist.Normal(effect[group]), obs=np.full(6, 0.5))

    target = flowlib.Target.from_numpyro(clashing, (np.arange(6) % 3, 5.0))
    result = flowlib.nuts(KEY, target, num_samples=50, num_warmup=50, progress_bar=False)
    data = result.to_arviz(coords={"group": ["a", "b", "c"]})
    posterior = data["posterior"]
    assert set(posterior.data_vars) == {"draw_", "effect", "a.b", "a.b_"}
    np.testing.assert_array_equal(posterior["draw_"], result.samples["draw"])
    np.testing.assert_array_equal(
        posterior["effect"].sel(group="b"), result.samples["effect"][..., 1]
    )
    assert posterior["a.b"].dims == ("chain", "draw", "chain_dim", "energy")
    np.testing.assert_array_equal(data["constant_data"]["group"], np.arange(6) % 3)
    data.to_netcdf(str(tmp_path / "run.nc"))


def test_the_log_likelihood_is_held_once():
    result = infer(model, np.ones(2000), np.ones(2000))
    tracemalloc.start()
    size = result.to_arviz()["log_likelihood"]["line.y"].nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size < peak < 1.4 * size


def test_data_that_are_observed_in_a_scan_are_among_the_observed_data():
    y = np.array([1.0, 2.0, 4.0])
    target = flowlib.Target.from_numpyro(examples.walk, (y,))
    result = flowlib.nuts(KEY, target, num_samples=10, num_warmup=10, progress_bar=False)
    np.testing.assert_array_equal(result.to_arviz()["observed_data"]["y"], y)
