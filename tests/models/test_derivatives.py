"""A target's derivatives are JAX's own, also where flowlib has rewritten its linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import flowlib

Y, MATRIX = np.array([1.0, 2.0]), np.array([[2.0, 0.5], [0.1, 1.0]])
SUMMARIES = {
    "solve": lambda matrix: Y @ jnp.linalg.solve(matrix, Y),
    "inv": lambda matrix: jnp.linalg.inv(matrix)[0, 1],
    "slogdet": lambda matrix: jnp.linalg.slogdet(matrix)[1],
    "cholesky": lambda matrix: jnp.linalg.cholesky(matrix)[1, 1],
}


@pytest.mark.parametrize("name", SUMMARIES)
def test_a_models_second_derivative_and_that_of_its_deterministic_site(name, x64):
    def summary(x):
        return SUMMARIES[name](MATRIX + jnp.exp(x[0]) * jnp.eye(2))

    def model():
        level = numpyro.sample("level", dist.Normal())
        numpyro.factor("fit", numpyro.deterministic("summary", summary(level[None])))

    target = flowlib.Target.from_numpyro(model)

    def derivatives(log_density, site):
        return jax.jit(lambda x: (jax.hessian(log_density)(x)[0], jax.grad(site)(x)))(np.ones(1))

    found = derivatives(target.log_density, lambda x: target.constrain(x)["summary"])
    expected = derivatives(lambda x: summary(x) - x[0] ** 2 / 2, summary)
    np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_a_plain_targets_derivative_in_its_data(x64):
    def log_density(x, ridge):
        matrices = (MATRIX + ridge * jnp.eye(2)) * jnp.array([1.0, 2.0])[:, None, None]
        return -(x[0] ** 2) * jnp.linalg.solve(matrices, jnp.stack([Y, Y])[..., None]).sum()

    x = np.array([0.3])
    found = jax.grad(lambda ridge: flowlib.Target(log_density, 1, (ridge,)).log_density(x))
    np.testing.assert_allclose(jax.jit(found)(1.0), jax.grad(log_density, 1)(x, 1.0), rtol=1e-9)
