import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import flowlib
from flowlib.targets.models import EXAMPLES

pytestmark = pytest.mark.slow


def test_a_readers_own_model_is_sampled_and_its_names_stay_text(run_notebook):
    name = "<img src=x>$"

    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample(name, dist.Normal(0.5, 2)) ** 2, 0.1), obs=y)

    run = run_notebook("your_model", my_model=model, my_args=(4.0,))
    heights = stats.norm(0.5, 2).pdf([2, -2])
    share = (run.result.samples[name] > 0).mean()
    assert share == pytest.approx(heights[0] / heights.sum(), abs=0.03)
    assert f"{share:.1%}" in run.mode_table.markup
    assert np.isfinite(run.result.log_evidence)
    assert "infer: no check failed" in run.page
    assert "<img src=x>" not in run.page


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "Two planets"])
def test_an_example_passes_its_checks_at_the_pages_seed(name):
    model, args, _ = EXAMPLES[name]
    assert flowlib.infer(jax.random.key(0), model, args, progress_bar=False).problems == []
