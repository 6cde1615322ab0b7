"""Flows as NumPyro transforms and distributions.

The weights are pytree leaves, so a model that takes one as an argument is compiled once for
every fit of the same architecture.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Normal, TransformedDistribution, constraints
from numpyro.distributions.transforms import Transform


class FlowTransform(Transform):
    """x = Φ(z), over any batch axes."""

    domain = constraints.real_vector
    codomain = constraints.real_vector

    def __init__(self, flow: Any) -> None:
        self.flow = flow

    def __call__(self, x: Any) -> Array:
        return self.flow.forward(x)

    def _inverse(self, y: Any) -> Array:
        return self.flow.inverse(y)

    def call_with_intermediates(self, x: Any) -> tuple[Array, Array]:
        return self.flow.forward_and_log_det(x)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return self.flow.forward_and_log_det(x)[1] if intermediates is None else intermediates

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.flow,), (("flow",), {})

    def eq(self, other: object, static: bool = False) -> bool:
        return isinstance(other, FlowTransform) and other.flow is self.flow


class FlowDistribution(TransformedDistribution):
    """The flow's density. As a `TransformedDistribution` it suits `TransformReparam`."""

    def __init__(self, flow: Any) -> None:
        super().__init__(Normal(jnp.zeros(flow.dim), 1.0).to_event(1), FlowTransform(flow))

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        if intermediates is not None:
            return super().log_prob(value, intermediates)
        transform: Any = self.transforms[0]
        return transform.flow.log_prob(value)  # one pass, where the parent takes two
