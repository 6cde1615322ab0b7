"""Reparameterisations of a latent site.

A reparameterisation, or `Reparam` as NumPyro says, is a map from a site's unconstrained coordinates
u to its value. The density of u includes the map's Jacobian, so every one gives the same posterior
for the value. A good one makes that of u easier to sample.

Its fields are NumPy arrays. They are arguments of the compiled density, so they can be fitted with
no new compilation. Throughout, `fn` is a site's prior given its parents, as NumPyro names it.
"""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.nn import log_sigmoid
from jax.scipy.linalg import solve_triangular
from jax.scipy.stats import norm
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import biject_to

from flowlib.flows.parts import Part

LOCATION_SCALE = (dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic)
CORRELATED = (dist.MultivariateNormal, dist.MultivariateStudentT)
WINDOW_EDGE = 0.04  # the logistic scale of each edge of a `Circle`'s window, in periods


class Reparam(Part):
    """NumPyro's usual map onto a site's support, such as exp for a positive site."""

    def forward(self, fn: Distribution, u: Array) -> tuple[Array, Array]:
        """The site's value, and the log-Jacobian in the batch shape of `fn`."""
        transform = biject_to(fn.support)
        value = transform(u)
        log_det = transform.log_abs_det_jacobian(u, value)
        return value, _sum_over_event(fn, log_det, value)

    def inverse(self, fn: Distribution, value: Array) -> Array:
        """The coordinates u of a value."""
        return biject_to(fn.support).inv(value)

    def log_prior(self, fn: Distribution, u: Array) -> Array | None:
        """The log prior at the site's value, if u gives it more accurately than the value does."""
        return None

    def log_weight(self, u: Array) -> Array | float:
        """The log density of any part of u that the site's value does not determine."""
        return 0.0


class _Whitened(NamedTuple):
    """A site θ with a multivariate prior, under a `Conditional` reparameterisation."""

    value: Array
    """L⁻¹(θ − location)."""
    prior_factor: Array
    """L, the Cholesky factor of the prior's scale matrix."""
    precision_factor: Array
    """The Cholesky factor of I + Lᵀ precision L, which is the conditional precision of `value`."""


class _Walk(NamedTuple):
    """A random walk given its data: θₜ = persistenceₜ·θₜ₋₁ + shiftₜ + spreadₜ·uₜ."""

    persistence: Array
    """1 at a step with no data at or after it, and near 0 where the data decide the state."""
    shift: Array
    """What the data at this step and later ones add to the conditional mean."""
    spread: Array
    """The conditional standard deviation."""


class Conditional(Reparam):
    """Partial non-centring: a site standardised by an approximation to its full conditional.

    The prior is approximated as normal, with a location m and a scale s that the model computes
    from the site's parents. The rest of the model is approximated as exp(pull·θ − precision·θ²/2)
    for each entry θ. Their product is normal, and u is θ standardised by it:

        θ = k·(m + s²·pull) + √k·s·u,  where the shrinkage is k = 1 / (1 + precision·s²).

    With no precision this is the non-centred form (Papaspiliopoulos, Roberts and Sköld 2007), and
    with much it is the centred one. So each entry is as centred as its data call for (compare
    Gorinova, Moore and Hoffman 2020), and a normal hierarchy has no funnel left at all.

    For a constrained site, θ is the value in NumPyro's unconstrained coordinates.
    """

    precision: np.ndarray
    """For each entry, the precision of the normal approximation to its likelihood."""
    pull: np.ndarray
    """For each entry, that precision times the approximation's mean."""

    def forward(self, fn: Distribution, u: Array) -> tuple[Array, Array]:
        theta, log_det = self.unconstrained(fn, u)
        value, constraint_log_det = super().forward(fn, theta)
        return value, log_det + constraint_log_det

    def unconstrained(self, fn: Distribution, u: Array) -> tuple[Array, Array]:
        """θ, and the log-Jacobian of the map from u to θ."""
        prior = unwrapped(fn)
        if isinstance(prior, CORRELATED):
            white = self._whitened(prior, u)
            log_det = jnp.log(_diagonal(white.prior_factor) / _diagonal(white.precision_factor))
            theta = prior.loc + _times(white.prior_factor, white.value)
        elif isinstance(prior, dist.GaussianRandomWalk):
            walk = self._walk(prior)
            theta = _autoregression(walk.persistence, walk.shift + walk.spread * u)
            log_det = jnp.log(walk.spread)
        else:
            mean, spread = self._mean_and_spread(prior)
            theta = mean + spread * u
            log_det = jnp.log(spread)
        return theta, _sum_over_event(fn, log_det, u)

    def log_prior(self, fn: Distribution, u: Array) -> Array | None:
        """The prior's log density at the site's value, for a prior with a location and a scale.

        It is found from u. Once the scale is 10⁻¹⁶ of the location, the value has rounded to the
        location, and its density would be the same for every u.
        """
        prior = unwrapped(fn)
        if isinstance(prior, dist.MultivariateNormal):
            white = self._whitened(prior, u)
            terms = norm.logpdf(white.value) - jnp.log(_diagonal(white.prior_factor))
            return _sum_over_event(fn, terms, u)
        if not isinstance(prior, LOCATION_SCALE):
            return None

        # (θ − m) / s, simplified so that nothing cancels in floating point.
        shrinkage = 1 / (1 + self.precision * prior.scale**2)
        slope = prior.scale * (self.pull - self.precision * prior.loc)
        standardised = shrinkage * slope + jnp.sqrt(shrinkage) * u

        standard_prior = copy.copy(prior)
        standard_prior.loc = 0.0
        standard_prior.scale = 1.0
        terms = standard_prior.log_prob(standardised) - jnp.log(prior.scale)
        return _sum_over_event(fn, terms, u)

    def inverse(self, fn: Distribution, value: Array) -> Array:
        theta = super().inverse(fn, value)
        prior = unwrapped(fn)
        if isinstance(prior, CORRELATED):
            at_mean = self._whitened(prior, jnp.zeros_like(theta))
            deviation = (theta - prior.loc)[..., None]
            white = solve_triangular(at_mean.prior_factor, deviation, lower=True)[..., 0]
            return _times(at_mean.precision_factor.mT, white - at_mean.value)

        if isinstance(prior, dist.GaussianRandomWalk):
            walk = self._walk(prior)
            previous = jnp.concatenate([jnp.zeros_like(theta[..., :1]), theta[..., :-1]], axis=-1)
            return (theta - walk.persistence * previous - walk.shift) / walk.spread

        mean, spread = self._mean_and_spread(prior)
        return (theta - mean) / spread

    def _mean_and_spread(self, prior: Distribution) -> tuple[Array, Array]:
        """Each entry's conditional mean and standard deviation, if they are independent."""
        location, scale = _location_and_scale(prior)
        shrinkage = 1 / (1 + self.precision * scale**2)
        mean = shrinkage * (location + scale**2 * self.pull)
        return mean, scale * jnp.sqrt(shrinkage)

    def _whitened(self, prior: Distribution, u: Array) -> _Whitened:
        """The formula of the class, with the matrix L in the place of the scale s."""
        size = self.pull.shape[-1]
        factor = jnp.broadcast_to(prior.scale_tril, (*self.pull.shape, size))
        precision = jnp.eye(size) + factor.mT @ (self.precision[..., None] * factor)
        root = jnp.linalg.cholesky(precision)

        # With that precision as R Rᵀ, the value is R⁻ᵀ (R⁻¹ slope + u).
        slope = _times(factor.mT, self.pull - self.precision * prior.loc)
        shifted = solve_triangular(root, slope[..., None], lower=True) + u[..., None]
        value = solve_triangular(root, shifted, lower=True, trans="T")[..., 0]
        return _Whitened(value, prior_factor=factor, precision_factor=root)

    def _walk(self, prior: dist.GaussianRandomWalk) -> _Walk:
        """Each state's distribution given the one before, by a backward information filter."""
        variance = jnp.broadcast_to(prior.scale**2, self.pull.shape[:-1])

        def step(
            from_later: tuple[Array, Array], from_this_step: tuple[Array, Array]
        ) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
            precision, pull = map(jnp.add, from_later, from_this_step)
            persistence = 1 / (1 + variance * precision)
            passed_back = persistence * precision, persistence * pull
            return passed_back, (persistence, persistence * variance * pull)

        by_time = jnp.moveaxis(self.precision, -1, 0), jnp.moveaxis(self.pull, -1, 0)
        zero = jnp.zeros_like(variance)
        _, filtered = jax.lax.scan(step, (zero, zero), by_time, reverse=True)

        persistence, shift = (jnp.moveaxis(array, 0, -1) for array in filtered)
        return _Walk(persistence, shift, spread=jnp.sqrt(persistence * variance[..., None]))


class Circle(Reparam):
    """Angles, whose density joins up at their bounds, unrolled onto the whole line.

    NumPyro's usual map would put the two bounds infinitely far apart, and cut a mode that lies
    across them in two. Here the value is u modulo the period, so a sampler passes smoothly from one
    bound to the other.

    A periodic density on the line is improper. So it is multiplied by a window, one period wide,
    around `centre`. The window's edges are logistic, so its heights at all the u that give the same
    value add up to exactly 1, and the value's distribution is unchanged.
    """

    entries: np.ndarray
    """Which of the site's entries are angles. The others keep NumPyro's usual map."""
    low: np.ndarray
    """Each entry's lower bound."""
    period: np.ndarray
    """The distance between its bounds."""
    centre: np.ndarray
    """The middle of its window."""
    windowed: np.ndarray
    """Whether its window applies. It does not in a search for maxima, which it would move."""

    def forward(self, fn: Distribution, u: Array) -> tuple[Array, Array]:
        transform = biject_to(fn.support)
        entrywise = getattr(transform, "base_transform", transform)
        usual_value = entrywise(u)
        log_det = jnp.where(self.entries, 0, entrywise.log_abs_det_jacobian(u, usual_value))

        wrapped = self.low + jnp.mod(u - self.low, self.period)
        value = jnp.where(self.entries, wrapped, usual_value)
        return value, _sum_over_event(fn, log_det, u)

    def inverse(self, fn: Distribution, value: Array) -> Array:
        window_start = self.centre - self.period / 2
        in_window = window_start + jnp.mod(value - window_start, self.period)
        return jnp.where(self.entries, in_window, super().inverse(fn, value))

    def log_weight(self, u: Array) -> Array:
        # The window is σ(a) − σ(b) = σ(a) σ(−b) (1 − e^(b − a)). The product keeps its digits
        # however far u is from the centre, and the difference would not.
        revolutions = (u - self.centre) / self.period
        rising = log_sigmoid((0.5 + revolutions) / WINDOW_EDGE)
        falling = log_sigmoid((0.5 - revolutions) / WINDOW_EDGE)
        log_window = rising + falling + jnp.log(-jnp.expm1(-1 / WINDOW_EDGE))
        return jnp.sum(jnp.where(self.entries & self.windowed, log_window, 0))


class Pinned(Reparam):
    """A masked site, some of whose entries nothing depends on. `obs_mask` leaves such entries.

    Their density is flat over the whole line, and so improper. A standard normal takes its place.
    """

    entries: np.ndarray
    """Which of the site's coordinates nothing depends on."""

    def forward(self, fn: Distribution, u: Array) -> tuple[Array, Array]:
        value, log_det = super().forward(fn, u)
        is_unused = self.entries.reshape(*log_det.shape, -1).all(-1)
        return value, jnp.where(is_unused, 0, log_det)

    def log_weight(self, u: Array) -> Array:
        return jnp.sum(jnp.where(self.entries, norm.logpdf(u), 0))


KINDS: dict[str, type[Reparam]] = {"conditional": Conditional, "circle": Circle, "pinned": Pinned}
"""The name by which a saved result knows each reparameterisation."""

PlainReparams = dict[str, dict[str, Any]]
"""For each site, the name of a "kind" and the arrays that are its fields."""


def to_plain(reparams: Mapping[str, Reparam]) -> PlainReparams:
    """Each site's reparameterisation, in the form that a result keeps."""
    names = {kind: name for name, kind in KINDS.items()}
    plain = {}
    for site, reparam in reparams.items():
        arrays = {field.name: getattr(reparam, field.name) for field in dataclasses.fields(reparam)}
        plain[site] = {"kind": names[type(reparam)], **arrays}
    return plain


def from_plain(plain: PlainReparams) -> dict[str, Reparam]:
    """The inverse of `to_plain`."""
    reparams = {}
    for site, fields in plain.items():
        arrays = dict(fields)
        kind = KINDS[arrays.pop("kind")]
        reparams[site] = kind(**arrays)
    return reparams


def parameters(fn: Distribution) -> tuple[Array, ...]:
    """What `Conditional` reads from a prior. Nothing, if it cannot use that prior."""
    prior = unwrapped(fn)
    if isinstance(prior, CORRELATED):
        return prior.loc, prior.scale_tril
    if isinstance(prior, dist.GaussianRandomWalk):
        return (prior.scale,)
    return _location_and_scale(prior)


def unwrapped(fn: Distribution) -> Distribution:
    """A distribution without the wrappers that only change its shape."""
    while isinstance(fn, dist.Independent | dist.ExpandedDistribution):
        fn = fn.base_dist
    return fn


def _location_and_scale(prior: Distribution) -> tuple[Array, ...]:
    """A prior's rough location and scale when unconstrained, or nothing if they are not known.

    They need not be exact. An error makes sampling less efficient, and leaves the draws right.
    """
    if isinstance(prior, (*LOCATION_SCALE, dist.LogNormal)):
        return prior.loc, prior.scale
    if type(prior) is dist.Gamma:  # on the log scale
        location = jnp.log(prior.concentration / prior.rate)
        return location, jnp.sqrt(_trigamma(prior.concentration))
    if type(prior) is dist.Beta:  # on the logit scale
        alpha, beta = prior.concentration1, prior.concentration0
        return jnp.log(alpha / beta), jnp.sqrt(_trigamma(alpha) + _trigamma(beta))
    return ()


def _sum_over_event(fn: Distribution, terms: Array, value: Array) -> Array:
    """Terms with a value's leading axes, summed over whichever event axes of `fn` they have."""
    num_batch_axes = value.ndim - fn.event_dim
    return jnp.sum(terms, tuple(range(num_batch_axes, jnp.ndim(terms))))


def _trigamma(shape: Array) -> Array:
    """The variance of the log of a gamma variable, to within a fifth."""
    return 1 / shape + 1 / (shape**2 * (1 + shape))


def _times(matrix: Array, vector: Array) -> Array:
    """The product of a matrix and a vector, where both can have batch axes."""
    return jnp.sum(matrix * vector[..., None, :], axis=-1)


def _diagonal(matrix: Array) -> Array:
    return jnp.diagonal(matrix, 0, -2, -1)


def _autoregression(coefficients: Array, innovations: Array) -> Array:
    """θₜ = coefficientₜ·θₜ₋₁ + innovationₜ along the last axis, starting from zero."""

    def step(previous: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        coefficient, innovation = inputs
        state = coefficient * previous + innovation
        return state, state

    by_time = jnp.moveaxis(coefficients, -1, 0), jnp.moveaxis(innovations, -1, 0)
    _, states = jax.lax.scan(step, jnp.zeros_like(innovations[..., 0]), by_time)
    return jnp.moveaxis(states, 0, -1)
