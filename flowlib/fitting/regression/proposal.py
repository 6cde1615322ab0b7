"""The density that `infer` fits: a mixture of triangular maps, and one more flow after it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from flowlib.fitting.regression.marginals import identity_knots
from flowlib.flows import Chain, Flow, Permutation
from flowlib.flows.base import normal_log_prob
from flowlib.flows.compose import stack, unstack
from flowlib.flows.mixture import Mixture
from flowlib.flows.parts import Part
from flowlib.flows.triangular import Bends, Triangular

IMPOSSIBLE = -1e300  # stands for a log density of −inf or NaN, so that sums stay finite


class Sizes(NamedTuple):
    """What the components of a mixture are padded to, so that their arrays can be stacked."""

    features: int = 0
    """The number of nonlinear terms, in a map's `Bends`."""
    depth: int = 0
    """The number of passes that a draw takes through those terms."""
    knots: bool = False
    """Whether each coordinate has a spline."""

    @staticmethod
    def smallest_for(components: Sequence[Triangular]) -> "Sizes":
        """The smallest sizes that hold each of these maps."""
        nonlinear = [part.bends for part in components if part.bends is not None]
        return Sizes(
            features=max((len(terms.factors) for terms in nonlinear), default=0),
            depth=max((terms.depth for terms in nonlinear), default=0),
            knots=any(part.knots is not None for part in components),
        )


class Proposal(Part):
    """x = outer(y), where y is drawn from the mixture. Its methods take rows of NumPy points."""

    mixture: Mixture
    """The density of y."""
    outer: Any
    """A `Permutation`, or any flow whose point methods also take rows, as those of `LowRank` do."""

    @staticmethod
    def of(
        components: Sequence[Triangular],
        weights: ArrayLike = (1.0,),
        *,
        order: np.ndarray | None = None,
        outer: Flow | None = None,
    ) -> "Proposal":
        """The mixture of some triangular maps.

        Args:
            components: The maps, which may have different sizes.
            weights: One for each map. They need not sum to 1.
            order: The maps were fitted to `x[:, order]`. By default, to x itself.
            outer: In place of `order`, the flow in whose base space the maps were fitted.
        """
        if outer is None:
            indices = np.arange(components[0].dim) if order is None else np.argsort(order)
            outer = Permutation(indices)

        sizes = Sizes.smallest_for(components)
        stacked = stack([padded(part, sizes) for part in components])
        weights = np.asarray(weights)
        return Proposal(Mixture(stacked, np.log(weights / weights.sum())), outer)

    @property
    def components(self) -> tuple[Triangular, ...]:
        """The mixture's maps, one by one."""
        return unstack(self.mixture.components)

    @property
    def weights(self) -> np.ndarray:
        """The probability of each component."""
        return softmax(self.mixture.log_weights)

    @property
    def flow(self) -> Chain:
        """The same density as an ordinary flow."""
        return Chain([self.mixture, self.outer])

    def to_mixture(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """The points y of the mixture, and log |det ∂y/∂x|."""
        if isinstance(self.outer, Permutation):
            return x[..., np.argsort(self.outer.indices)], 0.0
        return self.outer.inverse_point(x)

    def from_mixture(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """The points x, and log |det ∂x/∂y|."""
        if isinstance(self.outer, Permutation):
            return y[..., self.outer.indices], 0.0
        return self.outer.forward_point(y)

    def log_terms(self, x: np.ndarray) -> np.ndarray:
        """The log density of each weighted component, shaped (components, n)."""
        y, outer_log_det = self.to_mixture(x)
        log_probs = []
        for component in self.components:
            z, log_det = component.inverse_point(y)
            log_probs.append(normal_log_prob(z) + log_det)

        terms = np.array(log_probs) + outer_log_det
        terms = np.nan_to_num(terms, nan=IMPOSSIBLE, neginf=IMPOSSIBLE)
        return terms + self.mixture.log_weights[:, None]

    def log_prob(self, x: np.ndarray) -> np.ndarray:
        """The log density at each row."""
        terms = self.log_terms(x)
        largest = terms.max(0)
        return largest + np.log(np.exp(terms - largest).sum(0))

    def sample(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """Independent draws, shaped (n, dim)."""
        counts = rng.multinomial(n, self.weights)
        blocks = []
        for component, count in zip(self.components, counts, strict=True):
            if count:
                y, _ = component.forward_point(rng.standard_normal((count, component.dim)))
                blocks.append(y)

        x, _ = self.from_mixture(rng.permutation(np.concatenate(blocks)))
        return x


def padded(part: Triangular, sizes: Sizes) -> Triangular:
    """The same map, with arrays of these sizes."""
    bends = _padded_terms(part, sizes) if sizes.features else None
    knots = part.knots
    if sizes.knots and knots is None:
        knots = np.tile(identity_knots().T, (part.dim, 1, 1))
    return dataclasses.replace(part, bends=bends, knots=knots)


def _padded_terms(part: Triangular, sizes: Sizes) -> Bends:
    """A map's nonlinear terms, followed by terms whose coefficients are zero."""
    factors = np.zeros((sizes.features, 2), np.int32)
    mean = np.zeros((part.dim, sizes.features))
    log_scale = np.zeros((part.dim, sizes.features))
    levels = np.zeros(part.dim, np.int32)

    if part.bends is not None:
        num_terms = len(part.bends.factors)
        factors[:num_terms] = part.bends.factors
        mean[:, :num_terms] = part.bends.mean
        log_scale[:, :num_terms] = part.bends.log_scale
        levels[:] = part.bends.levels
    return Bends(factors, mean, log_scale, levels, sizes.depth)
