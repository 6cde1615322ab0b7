"""Flow matching with the user's own field, pairs and callback."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from pytest import approx
from scipy import stats

import flowlib
from flowlib import flows
from flowlib.fitting import couplings
from tests.running import KEY

RNG = np.random.default_rng(0)
DRAWS = 100 + 10 * RNG.normal(RNG.choice([-2.0, 2.0], (20_000, 1)), 0.5)
Z = RNG.standard_normal((20_000, 1))
BRIEF = {"num_steps": 1000, "progress_bar": False}


def cdf(x):
    return (stats.norm.cdf(x, 80, 5) + stats.norm.cdf(x, 120, 5)) / 2


class WithEquinox(eqx.Module):
    network: eqx.nn.MLP

    def __call__(self, t, x):
        return self.network(jnp.append(x, t))


class WithAFrozenArray(flows.Part):
    network: eqx.nn.MLP
    gain: jax.Array = flows.frozen()
    dim: int = eqx.field(static=True, default=1)

    def __call__(self, t, x):
        return self.network(self.gain * jnp.append(x, t))


class WithLinen(linen.Module):
    @linen.compact
    def __call__(self, t, x):
        hidden = linen.silu(linen.Dense(32)(jnp.append(x, t)))
        return linen.Dense(len(x))(linen.silu(linen.Dense(32)(hidden)))


class WithNnx(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = nnx.Linear(2, 32, rngs=rngs), nnx.Linear(32, 32, rngs=rngs)
        self.last = nnx.Linear(32, 1, rngs=rngs)

    def __call__(self, t, x):
        return self.last(nnx.silu(self.second(nnx.silu(self.first(jnp.append(x, t))))))


def perceptron(seed):
    return eqx.nn.MLP(2, 1, 32, 2, activation=jax.nn.silu, key=jax.random.key(seed))


FIELDS = {
    "Equinox": lambda seed: WithEquinox(perceptron(seed)),
    "a part": lambda seed: WithAFrozenArray(perceptron(seed), jnp.array(2.0 + seed)),
    "Linen": lambda seed: WithLinen(),
    "NNX": lambda seed: WithNnx(nnx.Rngs(seed)),
}


@pytest.mark.parametrize("kind", FIELDS)
@pytest.mark.slow
def test_a_module_learns_the_distribution_and_is_loaded_into_another_of_its_kind(kind, tmp_path):
    start = flows.continuous(KEY, 1, field=FIELDS[kind](0))
    flow = flowlib.fit_flow_matching(KEY, DRAWS, start, **BRIEF).flow
    x, log_prob = flow.sample_and_log_prob(KEY, 4000)
    assert stats.kstest(x[:, 0], cdf).statistic < 0.04
    np.testing.assert_allclose(flow.log_prob(x[:9]), log_prob[:9], atol=1e-4)

    flowlib.save(tmp_path / "flow", flow)
    with pytest.raises(ValueError, match="field=module"):
        flowlib.load(tmp_path / "flow")
    loaded = flowlib.load(tmp_path / "flow", field=FIELDS[kind](1))
    np.testing.assert_array_equal(loaded.sample(KEY, 9), flow.sample(KEY, 9))
    if kind == "a part":
        assert loaded.layers[0].field.module.gain == 2


@pytest.mark.slow
def test_a_part_that_holds_a_function_and_a_bound_linen_module_are_fields_as_they_are():
    t, x, times = jnp.array(0.5), jnp.ones(1), np.linspace(0, 1, 5)
    part, bound = FIELDS["a part"](0), WithLinen().bind(WithLinen().init(KEY, t, x))
    for module, flow in (
        (part, flows.ContinuousFlow(part, times)),
        (bound, flows.ContinuousFlow(bound, times, dim=1)),
    ):
        np.testing.assert_allclose(flow.field(t, x), module(t, x), rtol=1e-5)
        assert flows.trajectories(flow, Z[:2])[:, -1] == approx(flow.forward(Z[:2]), abs=1e-4)


def one_euler_step(flow, z):
    velocity = jax.vmap(flow.layers[0].field, (None, 0))(jnp.zeros(()), jnp.asarray(z))
    return np.asarray(flows.Chain(flow.layers[1:]).forward(z + velocity))


@pytest.mark.slow
def test_optimal_pairs_and_reflow_give_the_distribution_in_one_step_and_independent_pairs_do_not():
    plain = flowlib.fit_flow_matching(KEY, DRAWS, **BRIEF).flow
    optimal = flowlib.fit_flow_matching(KEY, DRAWS, coupling="optimal", **BRIEF).flow
    reflowed = flowlib.fit_flow_matching(KEY, plain.forward(Z), noise=Z, **BRIEF).flow
    # With independent pairs the first velocity points at the mean, from wherever it is.
    assert one_euler_step(plain, Z).std() < 0.2 * DRAWS.std()
    for flow in (optimal, reflowed):
        assert stats.kstest(flow.forward(Z)[:, 0], cdf).statistic < 0.03
        assert stats.kstest(one_euler_step(flow, Z)[:, 0], cdf).statistic < 0.05


def test_in_one_dimension_optimal_pairs_are_in_the_same_order():
    draws, noise = couplings.optimal_pairs(np.random.default_rng(0), DRAWS, 256)
    assert stats.spearmanr(draws, noise).statistic == approx(1)


@pytest.mark.slow
def test_an_earlier_fit_goes_on_in_its_own_units():
    first = flowlib.fit_flow_matching(KEY, DRAWS, **BRIEF)
    options = {"num_steps": 100, "learning_rate": 1e-4, "progress_bar": False}
    second = flowlib.fit_flow_matching(KEY, DRAWS[:5000], first.flow, **options)
    assert second.losses.mean() == approx(first.losses[-100:].mean(), rel=0.05)
    assert eqx.tree_equal(second.flow.layers[1:], first.flow.layers[1:])


FITS = {
    "matching": lambda **options: flowlib.fit_flow_matching(KEY, DRAWS, **options),
    "likelihood": lambda **options: flowlib.fit_max_likelihood(KEY, DRAWS, **options),
    "variational": lambda **options: flowlib.fit_variational(
        KEY, flowlib.targets.gaussian_mixture([[100.0]], 20.0), **options
    ),
    "posterior": lambda **options: flowlib.fit_posterior(KEY, DRAWS, width=8, depth=1, **options),
}


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.slow
def test_a_callback_sees_the_flow_in_the_datas_units_and_can_stop_the_fit(fit):
    seen = {}

    def watch(step, flow):
        seen[step] = np.asarray(flow.sample(KEY, 500))
        if step == 200:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        FITS[fit](num_steps=1000, callback=watch, progress_bar=False)
    assert list(seen) == [100, 200] and not np.array_equal(*seen.values())
    assert (seen[200].mean(), seen[200].std()) == approx((100, 20), abs=6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FITS["matching"](coupling="ot"), "coupling must be one of"),
        (lambda: FITS["matching"](noise=Z[:5]), "one base point for each row"),
        (lambda: FITS["matching"](noise=DRAWS), "standard normal"),
        (lambda: FITS["matching"](noise=Z, coupling="optimal"), "Leave coupling out"),
        (lambda: FITS["matching"](flow=flows.iaf(KEY, 1)), "must be a ContinuousFlow"),
        (lambda: FITS["matching"](flow=flows.continuous(KEY, 1), hidden=(4,)), "leave it out"),
        (lambda: FITS["matching"](callback=3), "callback must be a function"),
        (lambda: flows.continuous(KEY, 1, field=perceptron(0)), r"jnp.append\(x, t\)"),
        (lambda: flows.continuous(KEY, 2, field=FIELDS["NNX"](0)), r"x of shape \(2,\)"),
        (lambda: flows.continuous(KEY, 1, field=lambda t, x: x), "must be an instance"),
        (lambda: flows.ContinuousFlow(FIELDS["Equinox"](0)), "dim="),
        (lambda: flows.ContinuousFlow(WithLinen(), dim=1), "with no weights"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
