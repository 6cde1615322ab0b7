import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import flowlib
from flowlib.flows import AdditiveCoupling, Chain, FlowModel, Invert, Permutation, Planar, Radial

STILL = AdditiveCoupling(Planar, permute=False)


def test_a_permutation_counts_as_a_layer(key):
    model = FlowModel(2, [AdditiveCoupling(Planar)] * 2, key=key)
    flow = model.compile(key=key)
    assert [layer.num_params for layer in model.layers] == [3, 0, 3, 0]
    assert [layer.num_params for layer in flow.layers] == [3, 0, 3, 0]
    assert model.num_params == flow.num_params == 6
    assert model.layers[0].functions[0].num_params == flow.layers[0].functions[0].num_params == 3


@pytest.mark.parametrize(
    ("layer", "params", "x", "y"),
    [
        (STILL, [1, 2, 3], [1, 2], [1, 3 + np.tanh(5)]),
        (STILL, [0] * 6, [1, 2, 3], [1, 3, 5]),
        (
            AdditiveCoupling(Planar, partition_dim=2, permute=False),
            [0] * 5,
            [1, 2, 3, 4],
            [1, 2, 4, 6],
        ),
        (AdditiveCoupling(Radial, permute=False), [0, 1, 2, 0, 1, -2], [1, 3, 0], [1, 5, 1.5]),
    ],
)
def test_worked_couplings(layer, params, x, y):
    flow = FlowModel(len(x), [layer]).compile(params=params)
    np.testing.assert_allclose(flow.forward(x), y, rtol=1e-6)
    np.testing.assert_allclose(flow.inverse(y), x, atol=1e-6)
    np.testing.assert_array_equal(flow.params, params)


def test_worked_functions():
    np.testing.assert_array_equal(Permutation([1, 2, 0]).forward([10, 20, 30]), [20, 30, 10])
    np.testing.assert_allclose(Planar(1, 2, 3).forward(1), 1 + np.tanh(5), rtol=1e-6)
    np.testing.assert_allclose(Radial(0, 1, 2).forward(1), 2)


def test_permutations_compose_and_invert_as_their_matrices_do(key):
    p, q = Permutation([1, 2, 0, 3]), Permutation.random(key, 4)
    assert p.matrix[0, 1] == p.matrix[1, 2] == p.matrix[2, 0] == 1
    np.testing.assert_array_equal((p @ q).matrix, p.matrix @ q.matrix)
    np.testing.assert_array_equal(p.inverted().matrix, p.matrix.T)


def test_a_random_permutation_moves_the_first_coordinate_unless_told_otherwise(key):
    keys = jax.random.split(key, 40)
    assert {int(Permutation.random(k, 3).indices[0]) for k in keys} == {1, 2}
    free = [FlowModel(3, [Permutation(move_first=False)], key=k).layers[0] for k in keys]
    assert {int(p.indices[0]) for p in free} == {0, 1, 2}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_compile_keeps_the_dtype(dtype, x64):
    flow = FlowModel(2, [STILL]).compile(params=np.ones(3, dtype))
    assert flow.params.dtype == flow.forward(np.ones(2, np.float32)).dtype == dtype


def test_compile_is_differentiable_and_jittable():
    model = FlowModel(2, [STILL])
    gradient = jax.jit(
        jax.grad(lambda p: model.compile(params=p).forward(jnp.array([1.0, 2.0]))[1])
    )
    slope = 1 - np.tanh(0.5) ** 2
    np.testing.assert_allclose(
        gradient(jnp.array([2, 0.2, 0.3])), [np.tanh(0.5), 2 * slope, 2 * slope], rtol=1e-5
    )


def test_numpyro_can_put_a_prior_on_the_parameters(key):
    model = FlowModel(2, [AdditiveCoupling(Radial, permute=False)])
    assert model.positive.tolist() == [False, True, False]
    truth = np.array([0.5, 1.0, 2.0])
    data = np.asarray(model.compile(params=truth).sample(key, 500))

    def bayesian():
        raw = numpyro.sample("raw", dist.Normal().expand([3]).to_event(1))
        flow = model.compile(params=jnp.where(model.positive, jnp.exp(raw), raw))
        numpyro.sample("data", flow.to_distribution(), obs=data)

    target = flowlib.Target.from_numpyro(bayesian)
    assert target.log_density([0.5, 0.0, 2.0]) > target.log_density([0.0, 0.0, 0.0]) + 100


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FlowModel(2, [STILL]).compile(params=[1, 2]), "length 3"),
        (lambda: FlowModel(2, [STILL]).compile(params=[1, 2, np.nan]), "params holds NaN"),
        (lambda: FlowModel(2, [STILL]).compile(), "either key"),
        (lambda: FlowModel(1, [STILL]), "at least 2"),
        (lambda: FlowModel(2, [AdditiveCoupling(Planar)]), "Pass key="),
        (lambda: FlowModel(5, [AdditiveCoupling(Planar, partition_dim=2)]), "must divide"),
        (
            lambda: FlowModel(2, [AdditiveCoupling(Radial, permute=False)]).compile(
                params=[0, 0, 1]
            ),
            "alpha",
        ),
        (lambda: Radial(0, -1, 2), "alpha must be positive"),
        (lambda: Planar([1, 2], [1, 2, 3], 0), "same length"),
        (lambda: Permutation([0, 0, 2]), "not a permutation"),
        (lambda: Permutation([0.5, 1]), "not a permutation"),
        (lambda: Planar(-1, 2, 0).inverse([0.0]), "no inverse"),
        (lambda: Chain([Radial(0, 1, -2)]).log_prob([0.0]), "no inverse"),
        (lambda: Invert(Planar(-1, 2, 0)).forward([0.0]), "no inverse"),
        (lambda: Chain([Planar(1, 1, 0), Permutation([1, 0])]), "dimension 2"),
    ],
)
def test_a_bad_description_says_what_is_wrong(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
