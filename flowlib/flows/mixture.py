"""A mixture of triangular maps, which is itself a flow. This is the family that `infer` fits.

Given the coordinates before it, each coordinate of such a mixture has a closed-form
distribution function. Sending it to the normal quantile of that function is a bijection
(Rosenblatt 1952), so the mixture keeps its exact, quick density and draws, and is a flow too.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_softmax, logsumexp
from jax.scipy.special import log_ndtr, ndtri

from flowlib.flows import roots
from flowlib.flows.base import Flow, normal_log_prob
from flowlib.flows.triangular import Triangular


class _Progress(NamedTuple):
    """The state of `Mixture.forward_point` between two coordinates."""

    x: Array
    """The coordinates that have been solved for, and then zeros."""
    log_responsibilities: Array
    """The log probability of each component, given those coordinates."""


class Mixture(Flow):
    """The Rosenblatt map of the density Σₖ wₖ qₖ(x), where each qₖ is a triangular map's.

    With F the standard normal distribution function,

        F(zᵢ) = Σₖ rₖᵢ F(zₖᵢ).

    Here zₖ is the inverse of x under component k. The *responsibility* rₖᵢ is the probability of
    component k given x₁…xᵢ₋₁. So z is in closed form, and x needs one root for each coordinate.
    """

    components: Triangular
    """The maps, stacked along a leading axis."""
    log_weights: np.ndarray
    """log wₖ, up to a constant."""

    @property
    def dim(self) -> int:
        return self.components.dim

    def component(self, index: int | Array) -> Triangular:
        """One of the maps."""
        if len(self.log_weights) == 1:
            index = 0  # a constant, so that the points of a batch do not each copy the arrays
        return jax.tree.map(lambda leaf: leaf[index], self.components)

    def log_prob_point(self, x: Array) -> Array:
        z, log_det = jax.vmap(lambda component: component.inverse_point(x))(self.components)
        return logsumexp(log_softmax(self.log_weights) + normal_log_prob(z) + log_det)

    def sample_point(self, key: Array, noise_dtype: np.dtype) -> tuple[Array, Array]:
        choice_key, draw_key = jax.random.split(key)
        index = jax.random.categorical(choice_key, self.log_weights.astype(noise_dtype))
        x, _ = self.component(index).sample_point(draw_key, noise_dtype)
        return x, self.log_prob_point(x)

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        if len(self.log_weights) == 1:
            return self.component(0).inverse_point(x)

        # These arrays are shaped (component, dim). Log densities leave out log √2π, which cancels.
        invert = jax.vmap(lambda component: component.inverse_by_coordinate(x))
        component_z, log_slopes = invert(self.components)
        log_conditionals = log_slopes - component_z**2 / 2
        shifted = jnp.pad(log_conditionals[:, :-1], ((0, 0), (1, 0)))
        log_earlier = jnp.cumsum(shifted, axis=1)  # of the coordinates before each
        log_responsibilities = log_softmax(self.log_weights[:, None] + log_earlier, axis=0)

        def log_tail(side: int) -> Array:
            return logsumexp(log_responsibilities + log_ndtr(side * component_z), axis=0)

        # A probability near 1 has lost its digits, so the quantile comes from the smaller tail.
        log_below = log_tail(1)
        log_above = log_tail(-1)
        is_lower = log_below < log_above
        side = jnp.where(is_lower, 1, -1)
        z = side * _normal_quantile(jnp.where(is_lower, log_below, log_above))

        # ∂zᵢ/∂xᵢ is the conditional density of xᵢ over the normal density of zᵢ.
        log_densities = logsumexp(log_responsibilities + log_conditionals, axis=0)
        return z, jnp.sum(log_densities + z**2 / 2)

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        if len(self.log_weights) == 1:
            return self.component(0).forward_point(z)

        start = _Progress(jnp.zeros_like(z), log_softmax(self.log_weights))
        end, log_densities = jax.lax.scan(
            lambda progress, index: self._solve_coordinate(z, progress, index),
            start,
            jnp.arange(self.dim),
        )
        return end.x, -jnp.sum(log_densities + z**2 / 2)

    def _solve_coordinate(
        self, z: Array, progress: _Progress, index: Array
    ) -> tuple[_Progress, Array]:
        """Fill in x[index]. Also return its conditional log density, without the log √2π."""
        x, log_responsibilities = progress
        conditionals = jax.vmap(lambda component: component.conditionals(x))
        locations, log_scales = conditionals(self.components)
        location = locations[:, index]  # one for each component
        log_scale = log_scales[:, index]
        side = jnp.where(z[index] < 0, 1, -1)  # picks the smaller tail, as in `inverse_point`

        def to_component_z(value: Array) -> tuple[Array, Array]:
            standardised = (value - location) * jnp.exp(-log_scale)
            return self._splines(standardised, index, inverse=True)

        def residual(value: Array) -> Array:
            component_z, _ = to_component_z(value)
            log_tail = logsumexp(log_responsibilities + log_ndtr(side * component_z))
            return side * (log_tail - log_ndtr(side * z[index]))

        # The mixture's quantile lies between the least and the greatest of its components'.
        scale = jnp.exp(log_scale)
        standardised, _ = self._splines(jnp.full_like(location, z[index]), index, inverse=False)
        quantiles = location + scale * standardised
        value = roots.implicit(
            residual, z[index], lambda: roots.bracketed(residual, quantiles.min(), quantiles.max())
        )

        # Bayes' rule updates the responsibilities with the new coordinate.
        component_z, log_slope = to_component_z(value)
        log_joint = log_responsibilities + log_slope - log_scale - component_z**2 / 2
        progress = _Progress(x.at[index].set(value), log_softmax(log_joint))
        return progress, logsumexp(log_joint)

    def _splines(self, values: Array, index: Array, *, inverse: bool) -> tuple[Array, Array]:
        """Each component's spline for one coordinate, at one value each, and its log slope."""

        def apply(component: Triangular, value: Array) -> tuple[Array, Array]:
            return component.apply_splines(value, inverse=inverse, at=index[None])

        images, log_slopes = jax.vmap(apply)(self.components, values[:, None])
        return images[:, 0], log_slopes[:, 0]


def _normal_quantile(log_p: Array) -> Array:
    """The z with log F(z) = log_p, for p ≤ ½, also where p itself underflows."""
    # Far in the tail, log F(z) is about −z²/2.
    guess = jnp.where(log_p > -60, ndtri(jnp.exp(log_p)), -jnp.sqrt(-2 * log_p))

    def newton_step(_: Array, z: Array) -> Array:
        # The slope of log F is one over Mills' ratio F(z) / F′(z), which tends to −1/z.
        log_cdf = log_ndtr(z)
        mills_ratio = jnp.where(
            z > -30, jnp.exp(log_cdf + z**2 / 2) * math.sqrt(2 * math.pi), -1 / z
        )
        return z - (log_cdf - log_p) * mills_ratio

    def residual(z: Array) -> Array:
        return log_ndtr(z) - log_p

    return roots.implicit(residual, log_p, lambda: jax.lax.fori_loop(0, 5, newton_step, guess))
