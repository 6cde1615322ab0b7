"""The density that `infer` fits: a mixture of triangular maps, and a linear flow after it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from flowlib.fitting.regression.marginals import straight_knots
from flowlib.flows import Chain, Permutation
from flowlib.flows.base import normal_log_prob
from flowlib.flows.compose import stack, unstack
from flowlib.flows.mixture import Mixture
from flowlib.flows.parts import Part
from flowlib.flows.triangular import Bends, Triangular

IMPOSSIBLE = -1e300  # stands for a log density of −inf or NaN, so that sums stay finite


class Sizes(NamedTuple):
    """What the components of a mixture are padded to, so that they stack."""

    features: int = 0
    depth: int = 0
    knots: bool = False

    @staticmethod
    def holding(components: Sequence[Triangular]) -> "Sizes":
        bends = [part.bends for part in components if part.bends is not None]
        return Sizes(
            max((len(own.factors) for own in bends), default=0),
            max((own.depth for own in bends), default=0),
            any(part.knots is not None for part in components),
        )


class Proposal(Part):
    """x = outer(y), where y is drawn from the mixture. Its methods take rows of NumPy points."""

    mixture: Mixture
    outer: Any  # a `Permutation` or a `LowRank`

    @staticmethod
    def of(
        components: Sequence[Triangular],
        weights: Any = (1.0,),
        *,
        order: Any = None,
        outer: Any = None,
    ) -> "Proposal":
        """The mixture of maps fitted to the columns `order` of x, or to `outer`'s base."""
        if outer is None:
            outer = Permutation(
                np.arange(components[0].dim) if order is None else np.argsort(order)
            )
        sizes = Sizes.holding(components)
        stacked = stack([padded(part, sizes) for part in components])
        return Proposal(Mixture(stacked, np.log(weights / np.sum(weights))), outer)

    @property
    def components(self) -> tuple[Triangular, ...]:
        return unstack(self.mixture.components)

    @property
    def weights(self) -> np.ndarray:
        return softmax(self.mixture.log_weights)

    @property
    def flow(self) -> Chain:
        """The same density as an ordinary flow."""
        return Chain([self.mixture, self.outer])

    def to_mixture(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        """The points y of the mixture, and log |det ∂y/∂x|."""
        if isinstance(self.outer, Permutation):
            return x[..., np.argsort(self.outer.indices)], 0.0
        return self.outer.inverse_point(x)

    def from_mixture(self, y: np.ndarray) -> tuple[np.ndarray, Any]:
        """The points x, and log |det ∂x/∂y|."""
        if isinstance(self.outer, Permutation):
            return y[..., self.outer.indices], 0.0
        return self.outer.forward_point(y)

    def log_terms(self, x: np.ndarray) -> np.ndarray:
        """The log density of each weighted component, shaped (components, n)."""
        y, log_det = self.to_mixture(x)
        inverses = (part.inverse_point(y) for part in self.components)
        terms = np.array([normal_log_prob(z) + own for z, own in inverses]) + log_det
        terms = np.nan_to_num(terms, nan=IMPOSSIBLE, neginf=IMPOSSIBLE)
        return terms + self.mixture.log_weights[:, None]

    def log_prob(self, x: np.ndarray) -> np.ndarray:
        terms = self.log_terms(x)
        top = terms.max(0)
        return top + np.log(np.exp(terms - top).sum(0))

    def sample(self, rng: np.random.Generator, n: int) -> np.ndarray:
        counts = rng.multinomial(n, self.weights)
        parts = [
            part.forward_point(rng.standard_normal((count, part.dim)))[0]
            for part, count in zip(self.components, counts, strict=True)
            if count
        ]
        return self.from_mixture(rng.permutation(np.concatenate(parts)))[0]


def padded(part: Triangular, sizes: Sizes) -> Triangular:
    """The same map, with arrays of these sizes."""
    bends, knots = None, part.knots
    if sizes.features:
        factors = np.zeros((sizes.features, 2), np.int32)
        mean, log_scale = np.zeros((2, part.dim, sizes.features))
        levels = np.zeros(part.dim, np.int32)
        if (own := part.bends) is not None:
            used = len(own.factors)
            factors[:used], levels[:] = own.factors, own.levels
            mean[:, :used], log_scale[:, :used] = own.mean, own.log_scale
        bends = Bends(factors, mean, log_scale, levels, sizes.depth)
    if sizes.knots and knots is None:
        knots = np.tile(straight_knots().T, (part.dim, 1, 1))
    return dataclasses.replace(part, bends=bends, knots=knots)
