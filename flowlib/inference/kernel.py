"""The kernel of `infer`: that of `flowlib.sampling.kernel`, for a flow that is a mixture.

The flow is Φ(z) = outer(component(z)), and either part may be missing. Where there are several
components, the state includes one of them, drawn in proportion to its density there. NUTS runs
through that component alone, so each mode has its own geometry.

A jump proposes a fresh draw of the flow (Gabrié, Rotskoff and Vanden-Eijnden 2022,
arXiv:2105.12603). A swap keeps z and changes the component, which crosses between similar modes in
dimensions where no fresh draw is accepted. Every move has a Metropolis test, so the target is
invariant whatever the flow.
"""

import dataclasses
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

HEAVY_FREEDOM = (
    3  # of the Student t from which some jumps draw z, to reach tails that the flow lacks
)
DEPTH = 10  # the most doublings of any tree
SHORTEST_STEP = 0.01  # as a share of the tuned step size


class Moves(Part):
    """What a transition does. None of it needs another compilation."""

    jumps: Any = 0
    swaps: Any = 0
    tree_period: Any = 1
    """One transition in this many builds a NUTS tree."""
    max_leapfrogs: Any = 2**20
    """A tree stops doubling at this many states, if its depth allows so many."""
    heavy_share: Any = 0.0
    """The share of jumps whose base is a Student t."""
    short_share: Any = 0.0
    """The share of trees that take shorter steps, for any neck that the flow has left."""
    target_accept: Any = 0.8
    adapt: Any = False
    """Whether the step size is being tuned."""

    def to_plain(self) -> dict[str, float]:
        """What a result keeps of the moves, once tuning is over."""
        names = "jumps", "swaps", "tree_period", "max_leapfrogs", "heavy_share", "short_share"
        return {name: getattr(self, name) for name in names}

    def typed(self) -> "Moves":
        """With one type for each field, however it was written, so that all share a compilation."""
        fields = dataclasses.fields(Moves)
        return Moves(*(np.asarray(getattr(self, f.name), type(f.default)) for f in fields))


class Kernel(NamedTuple):
    """A target, a flow for it and the moves to make. Chains are held as points y = component(z)."""

    density: Any  # the log density of one point x
    moves: Moves
    outer: Flow | None = None
    mixture: Mixture | None = None
    count: Any = 1  # of the mixture's components; any after those are padding
    region: Any = (
        None  # says whether a point x is allowed; NUTS may pass through those that are not
    )

    def transitions(self, dim: int) -> "Transitions":
        """The moves, as `chains.advance` asks for them inside its compiled code."""
        return Transitions(self, dim)


class State(NamedTuple):
    y: Array
    log_p: Array  # of the target, as a density of y
    log_q: Array  # of the proposal
    component: Array
    z: Array
    log_share: Array  # that component's share of q
    gradient: Array  # of the pullback at z
    has_gradient: Array
    entering: Array  # whether the density at y is still to be found, and a component to be drawn

    @property
    def position(self) -> Array:
        return self.y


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
            own, pulled_back, self._point(old), step_size, tuning.inverse_mass, depth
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
        state = select(taken, new, old)._replace(entering=jnp.asarray(self.kernel.count > 1))
        adapted = tuning.updated(tree.acceptance_rate, self.moves.target_accept)
        return state, select(self.moves.adapt & ~is_short, adapted, tuning), tree

    def _no_tree(self, key: Array, state: State, tuning: Tuning) -> tuple[State, Tuning, Tree]:
        return state, tuning, trees.no_tree(key, self._point(state), jnp.exp(tuning.log_step_size))

    def _point(self, state: State) -> Point:
        return Point(state.z, self._pulled(state), state.gradient, state.has_gradient)

    def _log_p(self, y: Array) -> Array:
        outer = self.kernel.outer
        x, log_det = (y, 0) if outer is None else forward_point(outer, y)
        return self.kernel.density(x) + log_det

    def _allowed(self, y: Array) -> Any:
        region, outer = self.kernel.region, self.kernel.outer
        return region is None or region(y if outer is None else forward_point(outer, y)[0])

    def _pulled(self, state: State) -> Array:
        """The log density of the pullback through the state's own component."""
        term = state.log_q + state.log_share - self._log_weight(state.component)
        return state.log_p + self._base_log_prob(state.z) - term

    def _locate(self, y: Array, log_p: Array, own: Array, uniform: Array) -> tuple[State, Array]:
        """The state at y, with a component drawn afresh, and the log share there of `own`."""
        mixture, unknown = self.kernel.mixture, (*_no_gradient(y), jnp.array(False))
        if mixture is None:
            whole = jnp.zeros(())
            return State(y, log_p, self._base_log_prob(y), jnp.int32(0), y, whole, *unknown), whole

        def visit(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            """Add a component to the sum, and choose it in proportion to its share so far."""
            total, chosen, own_term, uniform = carry
            z, log_det = mixture.component(index).inverse_point(y)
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
        count = jnp.asarray(self.kernel.count, jnp.int32)
        log_q, (index, z, term), own_term, _ = jax.lax.fori_loop(jnp.int32(0), count, visit, start)
        return State(y, log_p, log_q, index, z, term - log_q, *unknown), own_term - log_q

    def _component(self, index: Array) -> Callable[[Array], tuple[Array, Any]]:
        mixture = self.kernel.mixture
        return (lambda z: (z, 0)) if mixture is None else mixture.component(index).forward_point

    def _log_weight(self, index: Array) -> Any:
        return 0 if self.kernel.mixture is None else self.kernel.mixture.log_weights[index]

    def _choose(self, uniform: Array) -> Array:
        """A component, drawn by the mixture's weights."""

        def is_past(carry: tuple[Array, Array]) -> Array:
            return (carry[1] < uniform) & (carry[0] + 1 < self.kernel.count)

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

    def __init__(self, max_leapfrogs: Array) -> None:
        self.max_leapfrogs = max_leapfrogs

    def __index__(self) -> int:
        return DEPTH

    def __gt__(self, depth: Array) -> Array:
        return (depth == 0) | ((depth < DEPTH) & (1 << depth < self.max_leapfrogs))


def _no_gradient(y: Array) -> tuple[Array, Array]:
    return jnp.zeros_like(y), jnp.array(False)
