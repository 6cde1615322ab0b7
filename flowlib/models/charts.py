"""Coordinates for a latent site, other than NumPyro's own unconstrained ones.

A chart says how a site's coordinates u become its value. Its arrays are arguments of the compiled
density, so they can be fitted with no new compilation. Any chart leaves the posterior unchanged.
"""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.nn import log_sigmoid
from jax.scipy.linalg import solve_triangular
from jax.scipy.stats import norm
from numpyro.distributions.transforms import biject_to

from flowlib.flows.parts import Part

LOCATION_SCALE = (dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic)
CORRELATED = (dist.MultivariateNormal, dist.MultivariateStudentT)
WINDOW_EDGE = 0.04  # of a circle's period


class Chart(Part):
    """NumPyro's own coordinates, which the other charts change."""

    def forward(self, fn: Any, u: Array) -> tuple[Array, Array]:
        """The site's value under the prior `fn`, and the log-Jacobian of each of its draws."""
        transform = biject_to(fn.support)
        value = transform(u)
        return value, per_draw(fn, transform.log_abs_det_jacobian(u, value), value)

    def inverse(self, fn: Any, value: Array) -> Array:
        """The coordinates of a value."""
        return biject_to(fn.support).inv(value)

    def log_prior(self, fn: Any, u: Array) -> Array | None:
        """The prior's log density at the site's value, if u gives it better than the value does."""
        return None

    def log_weight(self, u: Array) -> Any:
        """The log density of any part of u that the site's value does not determine."""
        return 0.0


class Conditional(Chart):
    """A site in units of its spread given its parents, if its data were a normal observation.

    The prior is taken as normal, with a location and a scale that the model computes from earlier
    sites. The rest of the model is taken as exp(pull·θ − precision·θ²/2) for each entry θ. With no
    precision this is the non-centred form (Papaspiliopoulos, Roberts and Sköld 2007), and with much
    it is the centred one. So each entry is as centred as its own data call for (compare Gorinova,
    Moore and Hoffman 2020), and a normal hierarchy has no funnel left at all.
    """

    precision: Any
    pull: Any

    def forward(self, fn: Any, u: Array) -> tuple[Array, Array]:
        free, log_det = self.unconstrained(fn, u)
        value, more = super().forward(fn, free)
        return value, log_det + more

    def unconstrained(self, fn: Any, u: Array) -> tuple[Array, Array]:
        """The site in NumPyro's own coordinates, and the log-Jacobian."""
        prior = unwrapped(fn)
        if isinstance(prior, CORRELATED):
            white, factor, root = self._whitened(prior, u)
            log_det = jnp.log(_diagonal(factor) / _diagonal(root))
            return prior.loc + _times(factor, white), per_draw(fn, log_det, u)
        if isinstance(prior, dist.GaussianRandomWalk):
            memory, shift, spread = self._walk(prior)
            return _recur(memory, shift + spread * u), per_draw(fn, jnp.log(spread), u)
        mean, spread = self._independent(prior)
        return mean + spread * u, per_draw(fn, jnp.log(spread), u)

    def log_prior(self, fn: Any, u: Array) -> Array | None:
        """The prior's log density at the site's value, for a prior with a location and a scale.

        It is found from u. Once the scale is 10⁻¹⁶ of the location, the value has rounded to the
        location, and its density would be the same for every u.
        """
        prior = unwrapped(fn)
        if isinstance(prior, dist.MultivariateNormal):
            white, factor, _ = self._whitened(prior, u)
            return per_draw(fn, norm.logpdf(white) - jnp.log(_diagonal(factor)), u)
        if not isinstance(prior, LOCATION_SCALE):
            return None
        shrinkage = 1 / (1 + self.precision * prior.scale**2)
        force = prior.scale * (self.pull - self.precision * prior.loc)
        standard = copy.copy(prior)
        standard.loc, standard.scale = 0.0, 1.0
        terms = standard.log_prob(shrinkage * force + jnp.sqrt(shrinkage) * u)
        return per_draw(fn, terms - jnp.log(prior.scale), u)

    def inverse(self, fn: Any, value: Array) -> Array:
        free, prior = super().inverse(fn, value), unwrapped(fn)
        if isinstance(prior, CORRELATED):
            mean, factor, root = self._whitened(prior, jnp.zeros_like(free))
            white = solve_triangular(factor, (free - prior.loc)[..., None], lower=True)[..., 0]
            return _times(root.mT, white - mean)
        if isinstance(prior, dist.GaussianRandomWalk):
            memory, shift, spread = self._walk(prior)
            before = jnp.concatenate([jnp.zeros_like(free[..., :1]), free[..., :-1]], axis=-1)
            return (free - memory * before - shift) / spread
        mean, spread = self._independent(prior)
        return (free - mean) / spread

    def _independent(self, prior: Any) -> tuple[Array, Array]:
        location, scale = location_and_scale(prior)
        shrinkage = 1 / (1 + self.precision * scale**2)
        return shrinkage * (location + scale**2 * self.pull), scale * jnp.sqrt(shrinkage)

    def _whitened(self, prior: Any, u: Array) -> tuple[Array, Array, Array]:
        """L⁻¹(θ − location), the prior's factor L, and Cholesky's factor of I + Lᵀ precision L."""
        size = self.pull.shape[-1]
        factor = jnp.broadcast_to(prior.scale_tril, (*self.pull.shape, size))
        root = jnp.linalg.cholesky(jnp.eye(size) + factor.mT @ (self.precision[..., None] * factor))
        force = _times(factor.mT, self.pull - self.precision * prior.loc)
        shifted = solve_triangular(root, force[..., None], lower=True) + u[..., None]
        return solve_triangular(root, shifted, lower=True, trans="T")[..., 0], factor, root

    def _walk(self, prior: Any) -> tuple[Array, Array, Array]:
        """θₜ = memory·θₜ₋₁ + shift + spread·uₜ, by a backward pass of the Kalman filter."""
        variance = jnp.broadcast_to(prior.scale**2, self.pull.shape[:-1])

        def step(later: tuple[Array, Array], own: tuple[Array, Array]) -> tuple[Any, Any]:
            precision, pull = later[0] + own[0], later[1] + own[1]
            memory = 1 / (1 + variance * precision)
            return (memory * precision, memory * pull), (memory, memory * variance * pull)

        by_time = jnp.moveaxis(self.precision, -1, 0), jnp.moveaxis(self.pull, -1, 0)
        _, found = jax.lax.scan(step, (jnp.zeros_like(variance),) * 2, by_time, reverse=True)
        memory, shift = (jnp.moveaxis(values, 0, -1) for values in found)
        return memory, shift, jnp.sqrt(memory * variance[..., None])


class Circle(Chart):
    """Entries whose density joins up at their bounds, unrolled onto the whole line.

    The value is u modulo the period. To give u a proper density, each turn is weighted by a window
    of one period around `centre`. Its edges are logistic, so the weights of all the turns add up to
    exactly 1, and a sampler crosses the seam smoothly.
    """

    entries: Any  # which of the site's entries are on a circle
    low: Any
    period: Any
    centre: Any
    windowed: Any  # false during a search for maxima, which a window would move

    def forward(self, fn: Any, u: Array) -> tuple[Array, Array]:
        transform = biject_to(fn.support)
        transform = getattr(transform, "base_transform", transform)
        value = transform(u)
        log_det = jnp.where(self.entries, 0, transform.log_abs_det_jacobian(u, value))
        wrapped = self.low + jnp.mod(u - self.low, self.period)
        return jnp.where(self.entries, wrapped, value), per_draw(fn, log_det, u)

    def inverse(self, fn: Any, value: Array) -> Array:
        start = self.centre - self.period / 2
        nearest = start + jnp.mod(value - start, self.period)
        return jnp.where(self.entries, nearest, super().inverse(fn, value))

    def log_weight(self, u: Array) -> Array:
        # σ(a) − σ(b) = σ(a) σ(−b) (1 − e^(b − a)), which keeps its digits however far u is.
        turns = (u - self.centre) / self.period
        edges = log_sigmoid((0.5 + turns) / WINDOW_EDGE) + log_sigmoid((0.5 - turns) / WINDOW_EDGE)
        window = edges + jnp.log(-jnp.expm1(-1 / WINDOW_EDGE))
        return jnp.sum(jnp.where(self.entries & self.windowed, window, 0))


class Pinned(Chart):
    """A masked site, some of whose entries nothing depends on: `obs_mask` leaves such entries.

    Their density is flat over the whole line, so it is replaced by a standard normal.
    """

    entries: Any

    def forward(self, fn: Any, u: Array) -> tuple[Array, Array]:
        value, log_det = super().forward(fn, u)
        unused = self.entries.reshape(*log_det.shape, -1).all(-1)
        return value, jnp.where(unused, 0, log_det)

    def log_weight(self, u: Array) -> Array:
        return jnp.sum(jnp.where(self.entries, norm.logpdf(u), 0))


# A saved result names each chart by its kind, beside the chart's arrays.
KINDS: dict[str, type[Chart]] = {"conditional": Conditional, "circle": Circle, "pinned": Pinned}
PlainCharts = dict[str, dict[str, Any]]


def to_plain(charts: Mapping[str, Chart]) -> PlainCharts:
    """Each site's chart as a dict of its kind and its arrays."""
    names = {kind: name for name, kind in KINDS.items()}
    return {
        site: {"kind": names[type(chart)]}
        | {field.name: getattr(chart, field.name) for field in dataclasses.fields(chart)}
        for site, chart in charts.items()
    }


def from_plain(plain: PlainCharts) -> dict[str, Chart]:
    """The inverse of `to_plain`."""
    return {
        site: KINDS[fields["kind"]](**{k: v for k, v in fields.items() if k != "kind"})
        for site, fields in plain.items()
    }


def parameters(fn: Any) -> tuple[Array, ...]:
    """What a `Conditional` chart reads from a prior. Nothing, if it cannot use that prior."""
    prior = unwrapped(fn)
    if isinstance(prior, CORRELATED):
        return prior.loc, prior.scale_tril
    if isinstance(prior, dist.GaussianRandomWalk):
        return (prior.scale,)
    return location_and_scale(prior)


def location_and_scale(prior: Any) -> Any:
    """About where a prior lies and how wide it is, when unconstrained."""
    if isinstance(prior, (*LOCATION_SCALE, dist.LogNormal)):
        return prior.loc, prior.scale
    if type(prior) is dist.Gamma:
        return jnp.log(prior.concentration / prior.rate), jnp.sqrt(_trigamma(prior.concentration))
    if type(prior) is dist.Beta:
        ones, zeros = prior.concentration1, prior.concentration0
        return jnp.log(ones / zeros), jnp.sqrt(_trigamma(ones) + _trigamma(zeros))
    return ()


def unwrapped(fn: Any) -> Any:
    """A distribution without the wrappers that only change its shape."""
    while isinstance(fn, dist.Independent | dist.ExpandedDistribution):
        fn = fn.base_dist
    return fn


def per_draw(fn: Any, terms: Array, value: Array) -> Array:
    """Terms with a value's leading axes, summed over each draw of `fn`."""
    return jnp.sum(terms, tuple(range(value.ndim - fn.event_dim, jnp.ndim(terms))))


def _trigamma(shape: Array) -> Array:
    """The variance of the log of a gamma variable, to within a fifth."""
    return 1 / shape + 1 / (shape**2 * (1 + shape))


def _times(matrix: Array, vector: Array) -> Array:
    return jnp.sum(matrix * vector[..., None, :], axis=-1)


def _diagonal(matrix: Array) -> Array:
    return jnp.diagonal(matrix, 0, -2, -1)


def _recur(memory: Array, added: Array) -> Array:
    """θₜ = memoryₜ·θₜ₋₁ + addedₜ along the last axis, from zero."""

    def step(before: Array, own: tuple[Array, Array]) -> tuple[Array, Array]:
        return (own[0] * before + own[1],) * 2

    by_time = jnp.moveaxis(memory, -1, 0), jnp.moveaxis(added, -1, 0)
    return jnp.moveaxis(jax.lax.scan(step, jnp.zeros_like(added[..., 0]), by_time)[1], 0, -1)
