import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers

import flowlib
from flowlib import flows, targets
from flowlib.cache.keys import Key, Unidentified
from flowlib.fitting.sweep import sweep
from flowlib.simulation import tasks
from flowlib.storage.identity import source_digest

KEY = jax.random.key(0)


def digest(value):
    return Key(flowlib.pullback, (value, None), {}).digest


def observing(y=1.0, prior=1.0, site="mu"):
    numpyro.sample("y", dist.Normal(numpyro.sample(site, dist.Normal(0, prior))), obs=y)


def on_a_class(n):
    class Settings:
        y = np.full(2, float(n))

    return lambda: observing(Settings.y)


def from_a_file(n, folder):
    np.save(folder / "y.npy", np.full(2, float(n)))
    return lambda: observing(np.load(folder / "y.npy"))


def by_category(n):
    column = pd.Series(pd.Categorical(["a", "b"], categories=list(["ab", "ba"][n])))
    return lambda: observing(1.0 * column.cat.codes.to_numpy())


def by_argnums(n):
    slope = jax.grad(lambda a, b: a * b**2, argnums=n)
    return lambda: numpyro.factor("f", slope(numpyro.sample("mu", dist.Normal()), 2.0))


MODELS = {
    "a prior": lambda n: functools.partial(observing, prior=1.0 + n),
    "data": lambda n: functools.partial(observing, np.array([0.5, n])),
    "a site's name": lambda n: functools.partial(observing, site="ab"[n]),
    "a scale": lambda n: handlers.scale(observing, 1.0 + n),
    "a mask": lambda n: handlers.mask(functools.partial(observing, np.ones(2)), np.arange(2) == n),
    "a class attribute": on_a_class,
    "the order of categories": by_category,
    "the argnums of a gradient": by_argnums,
}
VALUES = {
    "a type": lambda n: (1, 1.0)[n],
    "a nesting": lambda n: ([[1], 2], [[1, 2]])[n],
    "the order of a dict": lambda n: dict.fromkeys(("ab", "ba")[n]),
    "a key": jax.random.key,
    "one entry of a long array": lambda n: np.arange(10_000) == 5000 + n,
    "a shape": lambda n: np.zeros((2, 3) if n else (3, 2)),
    "a sharpness": lambda n: targets.checkerboard(20.0 + n),
    "a flow's weights": lambda n: flows.planar(jax.random.key(n), 2),
    "a method's flow": lambda n: flows.planar(jax.random.key(n), 2).sample,
    "a library function": lambda n: (flows.iaf, flows.bnaf)[n],
    "a density's last digits": lambda n: flowlib.Target(lambda x: jnp.sum(x * (1 + n * 1e-12)), 2),
}


@pytest.mark.parametrize("change", VALUES)
def test_the_digest_repeats_and_notices(change):
    make = VALUES[change]
    assert digest(make(0)) == digest(make(0)) != digest(make(1))


@pytest.mark.parametrize("change", [*MODELS, "a file"])
def test_a_model_counts_as_its_program_and_its_data(change, tmp_path):
    make = MODELS.get(change, functools.partial(from_a_file, folder=tmp_path))
    first, again, other = (Key(flowlib.infer, (KEY, make(n)), {}).digest for n in (0, 0, 1))
    assert first == again != other


def test_a_sweep_counts_as_the_flows_that_it_builds():
    def of(depth):
        def build(key, setting):
            return flows.planar(key, 2, num_layers=depth)

        return Key(sweep, (KEY, targets.crescent(), build, [0]), {}).digest

    assert of(1) == of(1) != of(2)


def with_a_callback(x):
    return jax.pure_callback(np.sum, jax.ShapeDtypeStruct((), x.dtype), x)


@pytest.mark.parametrize(
    "value",
    [
        lambda: observing,
        lambda: np.ma.masked_equal([1, 2], 1),
        lambda: pd.Series([1.0]),
        lambda: flowlib.Target(with_a_callback, 2),
    ],
)
def test_whatever_could_change_unseen_has_no_key(value):
    with pytest.raises(Unidentified):
        digest(value())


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


def test_a_prior_counts_as_its_program_and_a_users_simulator_has_no_key():
    def digest(prior, simulator=tasks.two_moons.simulate):
        arguments = jax.random.key(0), simulator, prior, np.zeros(2)
        return Key(flowlib.fit_sequential, arguments, {}).digest

    priors = dist.Normal(0, 1.0), dist.Normal(0, 1.0), dist.Normal(0, 1 + 1e-9), dist.Laplace(0, 1)
    first, *others = map(digest, priors)
    assert [first == other for other in others] == [True, False, False]
    with pytest.raises(Unidentified):
        digest(priors[0], lambda key, theta: theta)
