"""Non-centring a model: holding a latent in units of its own prior's location and scale.

Where the data says little about the members of a group, this takes the funnel out of a hierarchy
exactly (Papaspiliopoulos, Roberts and Sköld 2007).
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions.transforms import AffineTransform

SCALAR = (dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic)
VECTOR = (dist.MultivariateNormal, dist.MultivariateStudentT)


class NonCentre(handlers.Messenger):
    """Give these sites the value location + scale · raw, and add up the log-Jacobian."""

    def __init__(self, run: Callable[[], Any], raw: dict[str, Any]) -> None:
        super().__init__(run)
        self.raw = raw
        self.log_det: Any = 0.0

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] in self.raw:
            transform, raw = prior_scaling(msg["fn"]), self.raw[msg["name"]]
            msg["value"] = transform(raw)
            self.log_det += jnp.sum(transform.log_abs_det_jacobian(raw, msg["value"]))


def is_scalable(fn: Any) -> bool:
    """Whether a distribution is a location and a scale applied to a fixed one."""
    return isinstance(_unwrapped(fn), SCALAR + VECTOR)


def prior_scaling(fn: Any) -> Any:
    """The transform that applies a scalable distribution's location and scale."""
    fn = _unwrapped(fn)
    if isinstance(fn, SCALAR):
        return AffineTransform(fn.loc, fn.scale)
    return _BatchedCholeskyAffine(fn.loc, fn.scale_tril)


class _BatchedCholeskyAffine:
    """NumPyro's `LowerCholeskyAffine` takes one matrix; a plate gives a batch of them."""

    def __init__(self, loc: Any, factor: Any) -> None:
        self.loc, self.factor = loc, factor

    def __call__(self, raw: Any) -> Any:
        return self.loc + jnp.sum(self.factor * raw[..., None, :], axis=-1)

    def inv(self, value: Any) -> Any:
        return jnp.sum(jnp.linalg.inv(self.factor) * (value - self.loc)[..., None, :], axis=-1)

    def log_abs_det_jacobian(self, raw: Any, value: Any) -> Any:
        return jnp.broadcast_to(jnp.log(jnp.diagonal(self.factor, 0, -2, -1)), raw.shape)


def _unwrapped(fn: Any) -> Any:
    while isinstance(fn, dist.Independent | dist.ExpandedDistribution):
        fn = fn.base_dist
    return fn
