import subprocess
import sys

import jax
import numpy as np
import pytest

import flowlib
from flowlib.runtime import precision

BOTH_WAYS = """
import jax, numpy as np, flowlib
data = np.arange(3.0)
shifted = jax.jit(lambda x: x - data)
shifted(np.ones(3))
with jax.enable_x64(True):
    shifted(np.ones(3))
"""


def test_importing_flowlib_leaves_jax_confusing_the_two_precisions():
    # When this fails, JAX has the fix, and `keep_conversions_apart` can go.
    run = subprocess.run([sys.executable, "-c", BOTH_WAYS], capture_output=True, text=True)
    assert "compatible types" in run.stderr


def test_a_target_may_close_over_a_numpy_array_in_both_precisions():
    centre = np.array([1e8 + 0.25, 2.0])
    target = flowlib.Target(jax.jit(lambda x: -((x - centre) ** 2).sum()), 2)
    for wide in (False, True, False):
        with jax.enable_x64(wide):
            assert target.log_density([1e8, 0.0]) == pytest.approx(-4.0625 if wide else -4)


def test_an_array_that_is_used_twice_is_still_one_constant():
    precision.keep_conversions_apart()
    data = np.arange(3.0)
    assert len(jax.make_jaxpr(lambda x: (x - data) * data)(np.ones(3)).consts) == 1
