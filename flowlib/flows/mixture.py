"""A mixture of triangular maps, which is itself a flow. This is the family that `infer` fits.

Given the coordinates before it, each coordinate of such a mixture has a closed-form
distribution function. Sending it to the normal quantile of that function is a bijection
(Rosenblatt 1952), so the mixture keeps its exact, quick density and draws, and is a flow too.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_softmax, logsumexp
from jax.scipy.special import log_ndtr, ndtri

from flowlib.flows import roots
from flowlib.flows.base import Flow, normal_log_prob
from flowlib.flows.triangular import Triangular


class Mixture(Flow):
    """Triangular maps, stacked along a leading axis, and mixed with these log weights."""

    components: Triangular
    log_weights: Any

    @property
    def dim(self) -> int:
        return self.components.dim

    def component(self, index: Any) -> Triangular:
        """One of the maps. With only one, a batch of points shares its arrays."""
        index = 0 if len(self.log_weights) == 1 else index
        return jax.tree.map(lambda leaf: leaf[index], self.components)

    def log_prob_point(self, x: Array) -> Array:
        z, log_det = jax.vmap(lambda part: part.inverse_point(x))(self.components)
        return logsumexp(log_softmax(self.log_weights) + normal_log_prob(z) + log_det)

    def sample_point(self, key: Array, noise: Any) -> tuple[Array, Array]:
        first, second = jax.random.split(key)
        index = jax.random.categorical(first, self.log_weights.astype(noise))
        x, _ = self.component(index).sample_point(second, noise)
        return x, self.log_prob_point(x)

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        if len(self.log_weights) == 1:
            return self.component(0).inverse_point(x)
        each, log_slopes = jax.vmap(lambda part: part.inverse_by_coordinate(x))(self.components)
        terms = log_slopes - each**2 / 2
        before = jnp.cumsum(jnp.pad(terms[:, :-1], ((0, 0), (1, 0))), axis=1)
        shares = log_softmax(self.log_weights[:, None] + before, axis=0)
        below, above = (logsumexp(shares + log_ndtr(side * each), axis=0) for side in (1, -1))
        lower = below < above  # the smaller tail keeps its digits
        z = jnp.where(lower, 1, -1) * _normal_quantile(jnp.where(lower, below, above))
        return z, jnp.sum(logsumexp(shares + terms, axis=0) + z**2 / 2)

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        if len(self.log_weights) == 1:
            return self.component(0).forward_point(z)

        def settle(state: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], Array]:
            x, shares = state
            both = jax.vmap(lambda part: part.conditionals(x))(self.components)
            location, log_scale = (values[:, index] for values in both)
            side = jnp.where(z[index] < 0, 1, -1)

            def shape(values: Array, inverse: bool) -> list[Array]:
                found = jax.vmap(lambda part, v: part.shape(v, inverse=inverse, at=index[None]))(
                    self.components, values[:, None]
                )
                return [column[:, 0] for column in found]

            def standard(value: Array) -> list[Array]:
                return shape((value - location) * jnp.exp(-log_scale), True)

            def gap(value: Array) -> Array:
                tail = logsumexp(shares + log_ndtr(side * standard(value)[0]))
                return side * (tail - log_ndtr(side * z[index]))

            # The mixture's quantile lies among those of its components.
            ends = (
                location + jnp.exp(log_scale) * shape(jnp.full_like(location, z[index]), False)[0]
            )
            value = roots.implicit(
                gap, z[index], lambda: roots.bracketed(gap, ends.min(), ends.max())
            )
            each, log_slope = standard(value)
            joint = shares + log_slope - log_scale - each**2 / 2
            return (x.at[index].set(value), log_softmax(joint)), logsumexp(joint)

        start = jnp.zeros_like(z), log_softmax(self.log_weights)
        (x, _), terms = jax.lax.scan(settle, start, jnp.arange(self.dim))
        return x, -jnp.sum(terms + z**2 / 2)


def _normal_quantile(log_p: Array) -> Array:
    """Φ⁻¹(exp(log_p)) for p ≤ ½, also where p underflows."""
    guess = jnp.where(log_p > -60, ndtri(jnp.exp(log_p)), -jnp.sqrt(-2 * log_p))

    def newton(_: Array, z: Array) -> Array:
        value = log_ndtr(z)
        mills = jnp.where(z > -30, jnp.exp(value + z**2 / 2) * np.sqrt(2 * np.pi).item(), -1 / z)
        return z - (value - log_p) * mills

    return roots.implicit(
        lambda z: log_ndtr(z) - log_p, log_p, lambda: jax.lax.fori_loop(0, 5, newton, guess)
    )
