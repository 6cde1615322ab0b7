"""The Markov kernel of `infer`: that of `flowlib.sampling.kernel`, for a flow that is a mixture.

The flow is x = outer(y), where y = component(z) for one of the mixture's components and z is
standard normal. A chain's state is y together with a component, which is drawn in proportion to its
share of the flow's density q at y. One transition makes up to three kinds of move:

1. *Swaps* keep z and change the component. They cross between modes of similar shape, in
   dimensions where no fresh draw would be accepted.
2. *Jumps* propose a fresh draw of the flow (Gabrié, Rotskoff and Vanden-Eijnden 2022,
   arXiv:2105.12603). Both are accepted with probability min(1, w′ / w), where w = p / q.
3. A *tree* of NUTS runs in z, through the state's own component, so that each mode has its own
   geometry.

Every move has a Metropolis test, so the target is invariant however badly the flow fits.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.flows.base import Flow, forward_point, normal_log_prob
from flowlib.flows.mixture import Mixture
from flowlib.flows.parts import Part
from flowlib.models import jaxprs
from flowlib.runtime.arrays import select
from flowlib.sampling import trees
from flowlib.sampling.kernel import Info
from flowlib.sampling.trees import Point, Tree
from flowlib.sampling.tuning import Tuning

HEAVY_FREEDOM = 3  # of the Student t from which some jumps draw z
DEPTH = 10  # the most doublings of any tree
SHORTEST_STEP = 0.01  # as a share of the tuned step size


class Moves(Part):
    """What a transition does. In compiled code the fields are arrays, so any values share it."""

    jumps: int = 0
    swaps: int = 0
    tree_period: int = 1
    """One transition in this many builds a NUTS tree."""
    max_leapfrogs: int = 2**20
    """A tree stops doubling at this many states, if its depth allows so many."""
    heavy_share: float = 0.0
    """The share of jumps whose base is a Student t."""
    short_share: float = 0.0
    """The share of trees that take shorter steps, for any neck that the flow has left."""
    target_accept: float = 0.8
    adapt: bool = False
    """Whether the step size is being tuned."""

    def to_plain(self) -> dict[str, float]:
        """What a result keeps of the moves, once tuning is over."""
        names = "jumps", "swaps", "tree_period", "max_leapfrogs", "heavy_share", "short_share"
        return {name: getattr(self, name) for name in names}

    def typed(self) -> "Moves":
        """With one type for each field, however it was written, so that all share a compilation."""
        return jax.tree.map(lambda own, usual: np.asarray(own, type(usual)), self, Moves())


class Kernel(NamedTuple):
    """A target, a flow for it and the moves to make. Chains are held as points y = component(z)."""

    density: Callable[[Array], Array]
    """The target's log density at one point x."""
    moves: Moves
    outer: Flow
    mixture: Mixture
    num_components: np.int32
    """Of the mixture. Any after those are padding."""
    region: Callable[[Array], Array] | None
    """Says whether a point x is allowed. A tree may pass through those that are not."""

    def transitions(self, dim: int) -> "Transitions":
        """The moves, as `chains.advance` asks for them inside its compiled code."""
        return Transitions(self, dim)


class State(NamedTuple):
    """Where one chain is."""

    y: Array
    log_p: Array
    """Of the target, as a density of y."""
    log_q: Array
    """Of the mixture."""
    component: Array
    z: Array
    """The point that this component maps to y."""
    log_share: Array
    """This component's share of q."""
    gradient: Array
    """Of the pullback at z, if `has_gradient`. A jump does not need it, and so does not find it."""
    has_gradient: Array
    entering: Array
    """Whether the density at y is still to be found, and a component to be drawn afresh."""

    @property
    def position(self) -> Array:
        return self.y


# Over some components: their total density, the one that is chosen so far (its index, z and term),
# the term of the chain's own component, and a uniform number.
_Visited = tuple[Array, tuple[Array, Array, Array], Array, Array]


class Transitions:
    """A kernel's moves, as functions to be traced."""

    def __init__(self, kernel: Kernel, dim: int) -> None:
        self.kernel, self.moves, self.dim = kernel, kernel.moves, dim
        self.log_p = jaxprs.hoisted(self._log_p, jnp.zeros(dim))

    def step(
        self, key: Array, index: Array, state: State, tuning: Tuning
    ) -> tuple[State, Tuning, Info]:
        """Transition number `index`. A state from `start` is weighed first."""
        jumping, growing = jax.random.split(key)
        state, proposed, rate = self._jumps(jumping, state)
        state, tuning, tree = jax.lax.cond(
            index % self.moves.tree_period == 0, self._tree, self._no_tree, growing, state, tuning
        )
        weight = state.log_p - state.log_q
        return state, tuning, Info(state.log_p, weight, proposed, rate, *tree)

    def start(self, y: Array) -> State:
        """The state of a chain at y, of which nothing else is known yet."""
        unknown = jnp.full((), jnp.nan)
        return State(
            y, unknown, unknown, jnp.int32(0), y, unknown, *_no_gradient(y), jnp.array(True)
        )

    def _jumps(self, key: Array, state: State) -> tuple[State, Array, Array]:
        """The state after all swaps and jumps, the last proposal's log weight, and their rate."""
        moves = self.moves

        def attempt(index: Array, carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
            old, proposed, accepted = carry
            noise, uniforms = self._random(jax.random.fold_in(key, index + 1))
            is_jump = index >= moves.swaps
            z = jnp.where(is_jump, self._base_draw(noise, uniforms[0]), old.z)
            chosen = self._choose(uniforms[1])
            # A chain enters as a proposal that is always accepted, so that the density is compiled
            # once for both.
            y = jnp.where(index < 0, old.y, self._component(chosen)(z)[0])
            log_p = jnp.where(self._allowed(y), self.log_p(y), -jnp.inf)
            drawn, log_share = self._locate(y, log_p, chosen, uniforms[2])
            proposal = drawn._replace(component=chosen, z=z, log_share=log_share)
            new = select(index < 0, drawn, proposal)
            weight = new.log_p - new.log_q
            gain = jnp.where(jnp.isfinite(weight), weight - old.log_p + old.log_q, -jnp.inf)
            state = select((index < 0) | (jnp.log(uniforms[3]) < gain), new, old)
            chance = jnp.where(is_jump, jnp.exp(jnp.minimum(gain, 0)), 0)
            return state, jnp.where(is_jump, weight, proposed), accepted + chance

        first = jnp.where(state.entering, -1, 0)
        start = state, jnp.full((), -jnp.inf), jnp.zeros(())
        state, proposed, total = jax.lax.fori_loop(first, moves.swaps + moves.jumps, attempt, start)
        return state, proposed, total / jnp.maximum(moves.jumps, 1)

    def _tree(self, key: Array, old: State, tuning: Tuning) -> tuple[State, Tuning, Tree]:
        component = self._component(old.component)

        def pulled_back(z: Array) -> Array:
            y, log_det = component(z)
            return self.log_p(y) + log_det

        own, drawing = jax.random.split(key)
        short, shortness, choosing, testing = jax.random.uniform(drawing, (4,))
        is_short = short < self.moves.short_share
        step_size = jnp.exp(tuning.log_step_size) * jnp.where(is_short, SHORTEST_STEP**shortness, 1)
        depth: Any = _DepthLimit(self.moves.max_leapfrogs)
        end, tree = trees.grow(
            own,
            pulled_back,
            self._point(old),
            step_size,
            tuning.inverse_mass,
            depth,
            count_walls=False,
        )

        y, log_det = component(end.position)
        new, log_share = self._locate(y, end.log_density - log_det, old.component, choosing)
        new = new._replace(
            component=old.component,
            z=end.position,
            log_share=log_share,
            gradient=end.gradient,
            has_gradient=end.has_gradient,
        )
        # The tree has kept the target invariant. This test does the same for the component's share
        # of it, and entering again then draws the component afresh.
        taken = (jnp.log(testing) < log_share - old.log_share) & self._allowed(y)
        state = select(taken, new, old)._replace(
            entering=jnp.asarray(self.kernel.num_components > 1)
        )
        adapted = tuning.updated(tree.acceptance_rate, self.moves.target_accept)
        return state, select(self.moves.adapt & ~is_short, adapted, tuning), tree

    def _no_tree(self, key: Array, state: State, tuning: Tuning) -> tuple[State, Tuning, Tree]:
        return state, tuning, trees.no_tree(key, self._point(state), jnp.exp(tuning.log_step_size))

    def _point(self, state: State) -> Point:
        return Point(state.z, self._pulled(state), state.gradient, state.has_gradient)

    def _log_p(self, y: Array) -> Array:
        x, log_det = forward_point(self.kernel.outer, y)
        return self.kernel.density(x) + log_det

    def _allowed(self, y: Array) -> Array | bool:
        region = self.kernel.region
        return region is None or region(forward_point(self.kernel.outer, y)[0])

    def _pulled(self, state: State) -> Array:
        """The log density of the pullback through the state's own component."""
        term = state.log_q + state.log_share - self._log_weight(state.component)
        return state.log_p + self._base_log_prob(state.z) - term

    def _locate(self, y: Array, log_p: Array, own: Array, uniform: Array) -> tuple[State, Array]:
        """The state at y, with a component drawn afresh, and the log share there of `own`."""

        def visit(index: Array, carry: _Visited) -> _Visited:
            """Add a component to the sum, and choose it in proportion to its share so far."""
            total, chosen, own_term, uniform = carry
            z, log_det = self.kernel.mixture.component(index).inverse_point(y)
            term = self._log_weight(index) + self._base_log_prob(z) + log_det
            term = jnp.where(term > -1e300, term, -1e300)  # also where it is NaN
            total = jnp.logaddexp(total, term)
            share = jnp.exp(term - total)
            taken = uniform < share
            # What is left of a uniform number, rescaled, is uniform again.
            uniform = jnp.where(taken, uniform / share, (uniform - share) / (1 - share))
            chosen = select(taken, (index, z, term), chosen)
            return total, chosen, jnp.where(index == own, term, own_term), uniform

        none = jnp.full((), -jnp.inf)
        start = none, (jnp.int32(0), y, none), none, uniform
        count = jnp.asarray(self.kernel.num_components, jnp.int32)
        log_q, (index, z, term), own_term, _ = jax.lax.fori_loop(jnp.int32(0), count, visit, start)
        state = State(y, log_p, log_q, index, z, term - log_q, *_no_gradient(y), jnp.array(False))
        return state, own_term - log_q

    def _component(self, index: Array) -> Callable[[Array], tuple[Array, Array]]:
        return self.kernel.mixture.component(index).forward_point

    def _log_weight(self, index: Array) -> Array:
        return jnp.asarray(self.kernel.mixture.log_weights)[index]

    def _choose(self, uniform: Array) -> Array:
        """A component, drawn by the mixture's weights."""

        def is_past(carry: tuple[Array, Array]) -> Array:
            return (carry[1] < uniform) & (carry[0] + 1 < self.kernel.num_components)

        def advance(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            return carry[0] + 1, carry[1] + jnp.exp(self._log_weight(carry[0] + 1))

        return jax.lax.while_loop(is_past, advance, (jnp.int32(-1), jnp.full((), -1e-300)))[0]

    def _random(self, key: Array) -> tuple[Array, Array]:
        """The normal and the uniform numbers of one jump, from one call of the generator."""
        count = self.dim + HEAVY_FREEDOM
        uniforms = jax.random.uniform(key, (count + 4,), minval=2.0**-53)
        return math.sqrt(2) * jax.lax.erf_inv(2 * uniforms[:count] - 1), uniforms[count:]

    def _base_draw(self, noise: Array, uniform: Array) -> Array:
        z, extra = noise[: self.dim], noise[self.dim :]
        return jnp.where(uniform < self.moves.heavy_share, z / jnp.sqrt(jnp.mean(extra**2)), z)

    def _base_log_prob(self, z: Array) -> Array:
        nu, dim, share = HEAVY_FREEDOM, self.dim, self.moves.heavy_share
        constant = math.lgamma((nu + dim) / 2) - math.lgamma(nu / 2)
        constant -= dim / 2 * math.log(nu * math.pi)
        heavy = constant - (nu + dim) / 2 * jnp.log1p(jnp.sum(z**2) / nu)
        return jnp.logaddexp(jnp.log1p(-share) + normal_log_prob(z), jnp.log(share) + heavy)


class _DepthLimit:
    """A limit on a tree's doublings that is data, so that each value needs no compilation.

    BlackJAX uses its limit in two ways: as the length of a buffer, and in the test `depth < limit`.
    """

    def __init__(self, max_leapfrogs: int) -> None:
        self.max_leapfrogs = max_leapfrogs

    def __index__(self) -> int:
        return DEPTH

    def __gt__(self, depth: Array) -> Array:
        return (depth == 0) | ((depth < DEPTH) & (1 << depth < self.max_leapfrogs))


def _no_gradient(y: Array) -> tuple[Array, Array]:
    return jnp.zeros_like(y), jnp.array(False)
