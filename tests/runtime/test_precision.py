import subprocess
import sys

import jax
import numpy as np

from flowlib.models import conversions

BOTH_WAYS = """
import jax, numpy as np, flowlib
data = np.arange(3.0)
shifted = jax.jit(lambda x: x - data)
shifted(np.ones(3))
with jax.enable_x64(True):
    shifted(np.ones(3))
"""


def test_importing_flowlib_leaves_jax_confusing_the_two_precisions():
    # When this fails, JAX has the fix, and both `traced._trace` and `conversions` can drop it.
    run = subprocess.run([sys.executable, "-c", BOTH_WAYS], capture_output=True, text=True)
    assert "compatible types" in run.stderr


READS_A_GLOBAL = """
import jax, jax.numpy as jnp, numpy as np, flowlib
from jax._src import dtypes

def refuse(*args):
    raise AssertionError("JAX's handler for NumPy arrays was replaced")

dtypes.register_canonicalize_value_handler = refuse
handlers = dtypes.canonicalize_value_handlers
before = dict(handlers) if isinstance(handlers, dict) else None

def cases():
    centre, rows = np.array([1e8 + 0.25, 2.0]), np.arange(2)
    plain = lambda x: -((x[rows] - centre) ** 2).sum()
    helper = jax.jit(lambda x: x - centre)
    yield plain
    yield jax.jit(plain)
    yield lambda x: -(helper(x) ** 2).sum()
    yield lambda x: jax.lax.scan(lambda total, _: (plain(x), None), x[0], length=2)[0]

kept = []
for used_before in (False, True):
    for index in range(4):
        function = list(cases())[index]
        if used_before:
            kept.append(jax.jit(function))
            kept[-1](np.zeros(2))
        target = flowlib.Target(function, 2)
        for is_float64 in (False, True, False):
            with jax.enable_x64(is_float64):
                found = float(target.log_density([1e8, 0.0]))
            assert found == (-4.0625 if is_float64 else -4), (used_before, index, found)
        assert jax.jit(lambda x: function(x))(np.array([1e8, 0.0])) == -4  # the caller's own code
milliseconds = np.array([1_700_000_000_000])
timed = jax.jit(lambda x: jnp.sum(x[0] * milliseconds) / 1e12)
timed(np.ones(1))
target = flowlib.Target(timed, 1)
with jax.enable_x64(True):
    assert np.isclose(target.log_density([1.0]), 1.7)

# The caller's own float32 trace of a target or a flow leaves their float64 data whole.
shifted = flowlib.Target(lambda x, centre: -((x - centre) ** 2).sum(), 1, (1e8 + 0.25,))
example = flowlib.targets.gaussian_mixture([[1e8 + 0.25]], 1.0)
flow = flowlib.flows.Affine([1e8 + 0.25], 1.0)
for function in (shifted.log_density, example.log_density, flow.log_prob):
    kept.append(jax.jit(function))
    kept[-1](np.zeros(1))
    with jax.enable_x64(True):
        assert np.diff(function(np.array([[1e8], [1e8 + 0.5]]))) == 0
assert before is None or before == handlers
"""


def test_a_target_reads_a_numpy_global_in_both_precisions_and_leaves_jax_as_it_is():
    subprocess.run([sys.executable, "-c", READS_A_GLOBAL], check=True)


def test_an_array_that_is_used_twice_is_still_one_constant():
    conversions.keep_conversions_apart()
    data = np.arange(3.0)
    assert len(jax.make_jaxpr(lambda x: (x - data) * data)(np.ones(3)).consts) == 1
