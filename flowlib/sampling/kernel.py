"""The Markov kernel of `nuts` and `neutra`.

A chain moves in the flow's base space z, where it samples the pullback p(z) of the target. With no
flow, z is the target's own space. One transition is:

1. A *jump*, if jumps are on. This is an independence proposal: z′ is a fresh draw of the standard
   normal base q, and is accepted with probability min(1, w(z′) / w(z)), where w = p / q. If the
   flow fits, w is constant and every jump is accepted. A jump can cross between modes, which NUTS
   cannot (Gabrié, Rotskoff and Vanden-Eijnden 2022, arXiv:2105.12603).
2. A NUTS tree, in one transition out of every `tree_period`. It reaches what the flow has missed.

Each of the two leaves p invariant, so the draws are right however badly the flow fits. It need
only be a bijection, with its true log-determinant.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.flows.base import Flow, normal_log_prob
from flowlib.runtime.arrays import select
from flowlib.sampling import trees
from flowlib.sampling.trees import Point, Tree
from flowlib.sampling.tuning import Tuning
from flowlib.targets.base import Pullback
from flowlib.targets.density import Density

Column = TypeVar("Column", Array, np.ndarray)
"""One number in compiled code, and afterwards a NumPy array shaped (chain, step)."""


class Info(NamedTuple, Generic[Column]):
    """What a transition did, under ArviZ's names where it has them. The last six are a `Tree`'s."""

    lp: Column
    """The log density at the new draw."""
    log_weight: Column
    """log w at the new draw."""
    proposed: Column
    """log w at the jump's proposal, whether or not that was accepted."""
    jump_acceptance_rate: Column
    """The probability with which the jump was to be accepted."""
    acceptance_rate: Column
    energy: Column
    step_size: Column
    n_steps: Column
    tree_depth: Column
    diverging: Column


class Kernel(eqx.Module):
    """A target, a flow and the moves to make. Only a static field needs a new compilation."""

    density: Density
    flow: Flow | None
    max_tree_depth: int = eqx.field(static=True)
    jumps: bool = eqx.field(static=True)
    tree_period: int = 1
    """One transition in this many builds a tree."""
    target_accept: float = 0.8
    is_adapting: bool = False
    """Whether each tree updates the step size, as it does in warm-up."""

    def transitions(self, dim: int) -> "Transitions":
        """The moves, as `chains.advance` asks for them inside its compiled code."""
        density = self.density if self.flow is None else Pullback(self.density, self.flow)
        log_density = density.for_a_loop(dim)
        traced_once = jax.jit(lambda z: log_density(z))
        return Transitions(self, traced_once)


class Transitions(NamedTuple):
    """A kernel's moves for one chain."""

    kernel: Kernel
    log_density: Callable[[Array], Array]
    """Of the pullback, at one point z."""

    def start(self, z: Array) -> Point:
        """The state of a chain at z."""
        return Point.at(z, self.log_density(z))

    def step(
        self, key: Array, index: Array, point: Point, tuning: Tuning
    ) -> tuple[Point, Tuning, Info]:
        """The chain's transition number `index`."""
        jump_key, tree_key = jax.random.split(key)
        proposed = jnp.array(-jnp.inf)
        probability = jnp.array(0.0)
        if self.kernel.jumps:
            point, proposed, probability = self._jump(jump_key, point)

        builds_tree = index % self.kernel.tree_period == 0
        point, tuning, tree = jax.lax.cond(
            builds_tree, self._tree, self._no_tree, tree_key, point, tuning
        )
        info = Info(
            lp=point.log_density,
            log_weight=_log_weight(point),
            proposed=proposed,
            jump_acceptance_rate=probability,
            **tree._asdict(),
        )
        return point, tuning, info

    def _jump(self, key: Array, point: Point) -> tuple[Point, Array, Array]:
        """The point after a jump, the proposal's log weight, and its probability of acceptance."""
        proposal_key, acceptance_key = jax.random.split(key)
        proposal = self.start(jax.random.normal(proposal_key, point.position.shape))

        log_weight = _log_weight(proposal)
        ratio = jnp.exp(log_weight - _log_weight(point))
        probability = jnp.where(jnp.isfinite(log_weight), jnp.minimum(ratio, 1), 0)
        is_accepted = jax.random.uniform(acceptance_key) < probability
        return select(is_accepted, proposal, point), log_weight, probability

    def _tree(self, key: Array, point: Point, tuning: Tuning) -> tuple[Point, Tuning, Tree]:
        kernel = self.kernel
        step_size = jnp.exp(tuning.log_step_size)
        point, tree = trees.grow(
            key, self.log_density, point, step_size, tuning.inverse_mass, kernel.max_tree_depth
        )
        adapted = tuning.updated(tree.acceptance_rate, kernel.target_accept)
        return point, select(kernel.is_adapting, adapted, tuning), tree

    def _no_tree(self, key: Array, point: Point, tuning: Tuning) -> tuple[Point, Tuning, Tree]:
        return point, tuning, trees.no_tree(key, point, jnp.exp(tuning.log_step_size))


def _log_weight(point: Point) -> Array:
    """log w = log p − log q: the importance weight of a point, as a draw of the base."""
    return point.log_density - normal_log_prob(point.position)
