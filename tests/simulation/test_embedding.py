import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import flowlib
from flowlib.simulation.embedding import Embedding

pytestmark = pytest.mark.slow

KEY = jax.random.key(2)
calls = []


class SetEmbedding(linen.Module):
    width: int = 8

    @linen.compact
    def __call__(self, trials, offset):
        calls.append(trials.shape)
        pooled = linen.gelu(linen.Dense(self.width)(trials)).mean(axis=1)
        return jnp.concatenate([pooled, offset[:, None]], axis=1)


def observation(value):
    return {"trials": np.linspace(value - 1, value + 1, 9)[:, None], "offset": 1.0}


@pytest.fixture(scope="module")
def embedded(fit):
    """θ ~ N(0, 1), with nine trials from N(θ + offset, 1)."""
    rng = np.random.default_rng(0)
    theta, offset = rng.standard_normal((2, 10_000))
    trials = (theta + offset)[:, None, None] + rng.standard_normal((10_000, 9, 1))
    x = {"trials": trials, "offset": offset}
    return fit(theta, x, embedding=SetEmbedding(), width=16, num_steps=800).flow


def test_an_embedding_of_several_arrays_learns_the_conjugate_posterior(embedded):
    draws = np.asarray(embedded.sample(KEY, 2000, observation(2.0)))
    assert draws.mean() == pytest.approx(0.9, abs=0.08)
    assert draws.std() == pytest.approx(0.1**0.5, rel=0.15)


def test_standardising_keeps_the_embeddings_symmetry(embedded):
    x = observation(0.5)
    shuffled = {"offset": 1.0, "trials": x["trials"][::-1]}
    first, second = (embedded.vector_field(0.9, [0.3], given) for given in (x, shuffled))
    np.testing.assert_allclose(first, second, atol=1e-5)


def test_the_embedding_is_no_part_of_the_ode(embedded, tmp_path):
    flowlib.save(tmp_path / "flow", embedded.given(observation(0.0)))
    calls.clear()
    assert np.isfinite(flowlib.load(tmp_path / "flow").sample(KEY, 1)).all()
    assert not calls


def test_load_takes_the_embedding_back(embedded, tmp_path):
    flowlib.save(path := tmp_path / "flow", embedded)
    loaded, x = flowlib.load(path, embedding=SetEmbedding()), observation(0.0)
    np.testing.assert_array_equal(loaded.sample(KEY, 9, x), embedded.sample(KEY, 9, x))
    with pytest.raises(ValueError, match="embedding=network"):
        flowlib.load(path)
    with pytest.raises(ValueError, match="other names or shapes"):
        flowlib.load(path, embedding=SetEmbedding(width=5))


def test_several_arrays_must_come_as_in_training(embedded):
    with pytest.raises(ValueError, match="dict with the keys"):
        embedded.given({"trials": np.zeros((9, 1))})
    with pytest.raises(ValueError, match="same number of rows"):
        embedded.sample(KEY, 1, {"trials": np.zeros((2, 9, 1)), "offset": np.zeros(3)})


def test_an_nnx_module_keeps_its_weights_and_takes_saved_ones():
    first, second = (nnx.Linear(3, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    embedding, size = Embedding.of(KEY, first, [(3,)])
    x = np.arange(3, dtype=np.float32)
    assert [list(weight) for weight in embedding.weights] == [["bias"], ["kernel"]]
    np.testing.assert_allclose(embedding.with_code(second, [(3,)], size)([x]), first(x), rtol=1e-5)


def test_an_unsuitable_embedding_is_refused():
    with pytest.raises(TypeError, match="LayerNorm"):
        Embedding.of(KEY, linen.BatchNorm(use_running_average=False), [(3,)])
    with pytest.raises(ValueError, match=r"embedding raised TypeError on a batch shaped \(1, 3\)"):
        Embedding.of(KEY, SetEmbedding(), [(3,)])
