"""Flows as NumPyro transforms and distributions.

The weights are pytree leaves, so a model that takes one as an argument is compiled once for
every fit of the same architecture.

The arguments here have NumPyro's names: its x is a flow's z, and its y is a flow's x.
"""

from typing import Protocol

import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike
from numpyro.distributions import Normal, TransformedDistribution, constraints
from numpyro.distributions.transforms import Transform


class Flow(Protocol):
    """What is used here of `base.Flow`, whose module imports this one."""

    @property
    def dim(self) -> int: ...
    def forward(self, z: ArrayLike) -> Array: ...
    def inverse(self, x: ArrayLike) -> Array: ...
    def forward_and_log_det(self, z: ArrayLike) -> tuple[Array, Array]: ...
    def log_prob(self, x: ArrayLike) -> Array: ...


class FlowTransform(Transform):
    """The map Φ, over any batch axes."""

    domain = constraints.real_vector
    codomain = constraints.real_vector

    def __init__(self, flow: Flow) -> None:
        self.flow = flow

    def __call__(self, x: ArrayLike) -> Array:
        return self.flow.forward(x)

    def _inverse(self, y: ArrayLike) -> Array:
        return self.flow.inverse(y)

    def call_with_intermediates(self, x: ArrayLike) -> tuple[Array, Array]:
        """NumPyro keeps the second output, and hands it to `log_abs_det_jacobian`."""
        return self.flow.forward_and_log_det(x)

    def log_abs_det_jacobian(
        self, x: ArrayLike, y: ArrayLike, intermediates: Array | None = None
    ) -> Array:
        if intermediates is not None:
            return intermediates
        _, log_det = self.flow.forward_and_log_det(x)
        return log_det

    def tree_flatten(self) -> tuple[tuple[Flow], tuple[tuple[str], dict[str, object]]]:
        """NumPyro's layout: the attributes that hold arrays, their names, and static ones."""
        return (self.flow,), (("flow",), {})

    def eq(self, other: object, static: bool = False) -> bool:
        return isinstance(other, FlowTransform) and other.flow is self.flow


class FlowDistribution(TransformedDistribution):
    """The flow's density. As a `TransformedDistribution` it suits `TransformReparam`."""

    def __init__(self, flow: Flow) -> None:
        base = Normal(jnp.zeros(flow.dim), 1.0).to_event(1)
        super().__init__(base, FlowTransform(flow))

    def log_prob(self, value: ArrayLike, intermediates: list[list[Array]] | None = None) -> Array:
        if intermediates is not None:
            return super().log_prob(value, intermediates)

        # NumPyro's method would invert the flow, and then run it forward for the determinant.
        (transform,) = self.transforms
        assert isinstance(transform, FlowTransform)
        return transform.flow.log_prob(value)
