"""Flows that a user or a contributor writes."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flowlib
from flowlib import flows
from flowlib.flows.parts import Part, kind_of
from tests.running import KEY

NORMAL = flowlib.Target(lambda x: -jnp.sum(x**2) / 2, 2)


class Sinh(flows.Flow):
    dim = 2

    def forward_point(self, z):
        return jnp.sinh(z), jnp.log(jnp.cosh(z)).sum()

    def inverse_point(self, x):
        return jnp.arcsinh(x), -jnp.log1p(x**2).sum() / 2


class WithoutLogDet(Sinh):
    def forward_point(self, z):
        return jnp.sinh(z), jnp.zeros(())


class Unsummed(Sinh):
    def forward_point(self, z):
        return jnp.sinh(z), jnp.log(jnp.cosh(z))


@pytest.mark.parametrize("call", [flowlib.neutra, flowlib.fit_variational])
@pytest.mark.parametrize(
    ("kind", "words"), [(WithoutLogDet, "where its Jacobian has"), (Unsummed, "Sum it")]
)
def test_a_wrong_log_determinant_is_refused(call, kind, words):
    with pytest.raises(ValueError, match=words):
        call(KEY, NORMAL, kind(), progress_bar=False)


def test_a_right_flow_can_be_chained_inside_jit():
    z = np.array([0.5, -1.0])
    twice = jax.jit(lambda z: flows.Chain([Sinh(), Sinh()]).forward(z))(z)
    np.testing.assert_allclose(twice, np.sinh(np.sinh(z)), rtol=1e-5)


def test_a_file_of_an_undefined_class_says_to_define_it(tmp_path, monkeypatch):
    flowlib.save(tmp_path / "flow.safetensors", Sinh())
    monkeypatch.delitem(Part.kinds, kind_of(Sinh))
    with pytest.raises(flowlib.FileFormatError, match="import its module"):
        flowlib.load(tmp_path / "flow.safetensors")


def test_a_new_process_can_load_every_family_of_the_library():
    code = "from flowlib.flows import Part; print(*Part.kinds)"
    known = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    families = {
        name for name, kind in Part.kinds.items() if kind.__module__.startswith("flowlib.flows.")
    }
    assert {"LowRank", "Mixture"} <= families <= set(known)
