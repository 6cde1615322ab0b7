import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import flowlib
from flowlib import flows, targets
from flowlib.fingerprint import Fingerprint, source_digest

KEY = jax.random.key(0)


def digest(value):
    return Fingerprint(value).digest


def defined(source, **scope):
    """The function `f` of some source, as a notebook's cell would define it."""
    exec(source, scope)
    return scope["f"]


def posterior(prior=1.0, y=(0.5, 1.0), site="mu"):
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample(site, dist.Normal(0, prior))), obs=y)

    return flowlib.Target.from_numpyro(model, (np.array(y),))


def module(scale):
    own = types.ModuleType("my_helpers")
    exec(f"def scaled(x): return {scale} * x", vars(own))
    return own


CHANGES = {
    "a type": lambda n: (1, 1.0)[n],
    "a nesting": lambda n: ([[1], 2], [[1, 2]])[n],
    "a key": jax.random.key,
    "one entry of a long array": lambda n: np.arange(10_000) == 5000 + n,
    "a shape": lambda n: np.zeros((2, 3) if n else (3, 2)),
    "a column's name": lambda n: pd.DataFrame({"ab"[n]: [1.0]}),
    "a sharpness": lambda n: targets.checkerboard(20.0 + n),
    "a flow's weights": lambda n: flows.planar(jax.random.key(n), 2),
    "a method's flow": lambda n: flows.planar(jax.random.key(n), 2).sample,
    "a partial's option": lambda n: functools.partial(flows.iaf, num_layers=1 + n),
    "a library function": lambda n: (flows.iaf, flows.bnaf)[n],
    "a function's text": lambda n: defined(f"def f(x): return x {'+-'[n]} 1"),
    "a default": lambda n: defined(f"def f(x={n}): return x"),
    "a global": lambda n: defined("def f(): return [a for _ in 'x']", a=np.ones(2) * n),
    "a closure": lambda n: lambda: n,
    "a helper": lambda n: defined("def f(): return g()", g=defined(f"def f(): return {n}")),
    "a jitted helper": lambda n: jax.jit(defined(f"def f(): return {n}")),
    "a recursive function": lambda n: defined(f"def f(x): return x and f(x - 1) + {n}"),
    "a user's module": lambda n: defined("def f(): return own.scaled(1)", own=module(n)),
    "a density's constant": lambda n: flowlib.Target(lambda x: jnp.sum(x * (1 + n * 1e-6)), 2),
    "a model's prior": lambda n: posterior(prior=1.0 + n),
    "a model's data": lambda n: posterior(y=(0.5, float(n))),
    "a site's name": lambda n: posterior(site="ab"[n]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_digest_repeats_and_notices(change):
    make = CHANGES[change]
    assert digest(make(0)) == digest(make(0)) != digest(make(1))


def test_a_global_that_only_shares_its_name_with_an_attribute_is_left_out():
    source = "def f(fit): return fit.flow"
    assert digest(defined(source, flow=object())) == digest(defined(source))


def test_the_digest_notices_the_precision():
    with jax.enable_x64(not jax.enable_x64.value):
        other = digest(1)
    assert other != digest(1)


def test_the_source_digest_notices_an_edit_at_any_depth(tmp_path):
    (file := tmp_path / "flows" / "base.py").parent.mkdir()
    file.write_text("a = 1")
    before = source_digest(tmp_path)
    file.write_text("a = 2")
    assert source_digest(tmp_path) != before
