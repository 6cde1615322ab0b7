"""The one Markov kernel: jumps proposed by a flow, then BlackJAX's NUTS on the pullback.

The flow is Φ(z) = outer(component(z)), and either part may be missing. Where there are several
components, the state includes one of them, drawn in proportion to its density there. NUTS runs
through that component alone, so each mode has its own geometry.

A jump proposes a fresh draw of the flow (Gabrié, Rotskoff and Vanden-Eijnden 2022,
arXiv:2105.12603). A swap keeps z and changes the component, which crosses between similar modes in
dimensions where no fresh draw is accepted. Every move has a Metropolis test, so the target is
invariant whatever the flow.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from flowlib.flows.base import Flow, forward_point, normal_log_prob
from flowlib.flows.mixture import Mixture
from flowlib.flows.parts import Part
from flowlib.runtime import jaxprs

HEAVY_FREEDOM = (
    3  # of the Student t from which some jumps draw z, to reach tails that the flow lacks
)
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


class Tuning(Part):
    """A chain's diagonal metric, and the state of dual averaging for its step size."""

    inverse_mass: Any
    log_step: Any
    mean_log_step: Any
    iteration: Any
    mean_error: Any
    anchor: Any


class State(NamedTuple):
    y: Array
    log_p: Array  # of the target, as a density of y
    log_q: Array  # of the proposal
    component: Array
    z: Array
    log_share: Array  # that component's share of q
    gradient: Array  # of the pullback at z, and last a 1 if that is not known yet: see `_verlet`
    entering: Array  # whether the density at y is still to be found, and a component to be drawn


class Info(NamedTuple):
    """What a transition did, under ArviZ's names where it has them."""

    lp: Any
    log_weight: Any  # log p − log q
    proposed: Any  # the log weight of the last jump's proposal
    jump_acceptance_rate: Any
    acceptance_rate: Any
    energy: Any
    step_size: Any
    n_steps: Any
    tree_depth: Any
    diverging: Any


class Transitions:
    """A kernel's moves, as functions to be traced. `depth` is the most doublings of a tree."""

    def __init__(self, kernel: Kernel, depth: int, dim: int) -> None:
        self.kernel, self.moves, self.depth, self.dim = kernel, kernel.moves, depth, dim
        self.log_p = jaxprs.hoisted(self._log_p, jnp.zeros(dim))

    def step(
        self, key: Array, index: Array, state: State, tuning: Tuning
    ) -> tuple[State, Tuning, Info]:
        """Transition number `index`. A state from `entering` is weighed first."""
        jumping, growing = jax.random.split(key)
        state, proposed, rate = self._jumps(jumping, state)
        state, tuning, tree = jax.lax.cond(
            index % self.moves.tree_period == 0, self._tree, self._no_tree, growing, state, tuning
        )
        weight = state.log_p - state.log_q
        return state, tuning, Info(state.log_p, weight, proposed, rate, *tree)

    def entering(self, y: Array) -> State:
        """The state of a chain at y, of which nothing else is known yet."""
        unknown = jnp.full((), jnp.nan)
        return State(
            y, unknown, unknown, jnp.int32(0), y, unknown, _no_gradient(y), jnp.array(True)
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
            new = _either(index < 0, drawn, proposal)
            weight = new.log_p - new.log_q
            gain = jnp.where(jnp.isfinite(weight), weight - old.log_p + old.log_q, -jnp.inf)
            state = _either((index < 0) | (jnp.log(uniforms[3]) < gain), new, old)
            chance = jnp.where(is_jump, jnp.exp(jnp.minimum(gain, 0)), 0)
            return state, jnp.where(is_jump, weight, proposed), accepted + chance

        first = jnp.where(state.entering, -1, 0)
        start = state, jnp.full((), -jnp.inf), jnp.zeros(())
        state, proposed, total = jax.lax.fori_loop(first, moves.swaps + moves.jumps, attempt, start)
        return state, proposed, total / jnp.maximum(moves.jumps, 1)

    def _tree(self, key: Array, old: State, tuning: Tuning) -> tuple[State, Tuning, Any]:
        from blackjax.mcmc import hmc, nuts  # slow to import

        component = self._component(old.component)

        def pulled_back(position: Array) -> Array:
            y, log_det = component(position[:-1])
            return self.log_p(y) + log_det

        own, drawing = jax.random.split(key)
        short, shortness, choosing, testing = jax.random.uniform(drawing, (4,))
        is_short = short < self.moves.short_share
        step_size = jnp.exp(tuning.log_step) * jnp.where(is_short, SHORTEST_STEP**shortness, 1)
        start = hmc.HMCState(jnp.append(old.z, 0), self._pulled(old), old.gradient)
        metric = _metric_with_clock(tuning.inverse_mass, self.moves.max_leapfrogs)
        end, info = nuts.build_kernel(_verlet)(
            own, start, pulled_back, step_size, metric, self.depth
        )

        z, gradient = end.position[:-1], end.logdensity_grad
        y, log_det = component(z)
        new, log_share = self._locate(y, end.logdensity - log_det, old.component, choosing)
        new = new._replace(component=old.component, z=z, log_share=log_share, gradient=gradient)
        # The tree has kept the target invariant. This test does the same for the component's share
        # of it, and entering again then draws the component afresh.
        taken = (jnp.log(testing) < log_share - old.log_share) & self._allowed(y)
        state = _either(taken, new, old)._replace(entering=jnp.asarray(self.kernel.count > 1))
        adapting = self.moves.adapt & ~is_short
        tuning = _either(adapting, self._adapted(tuning, info.acceptance_rate), tuning)
        ends = info.trajectory_leftmost_state, info.trajectory_rightmost_state
        gradients = info.num_integration_steps + sum(
            old.gradient[-1] - own.logdensity_grad[-1] for own in ends
        )
        return state, tuning, _as_floats(
            info.acceptance_rate, info.energy, step_size, gradients,
            info.num_trajectory_expansions, info.is_divergent,
        )  # fmt: skip

    def _no_tree(self, key: Array, state: State, tuning: Tuning) -> tuple[State, Tuning, Any]:
        kinetic = jnp.sum(jax.random.normal(key, (self.dim,)) ** 2) / 2
        energy = kinetic - self._pulled(state)
        return state, tuning, _as_floats(jnp.nan, energy, jnp.exp(tuning.log_step), 0, 0, False)

    def _adapted(self, tuning: Tuning, acceptance_rate: Array) -> Tuning:
        from blackjax.adaptation import step_size

        inverse_mass, *averaging = jax.tree.leaves(tuning)
        _, update, _ = step_size.dual_averaging_adaptation(self.moves.target_accept)
        state = step_size.DualAveragingAdaptationState(*averaging)
        return Tuning(inverse_mass, *update(state, acceptance_rate))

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
        mixture, unknown = self.kernel.mixture, (_no_gradient(y), jnp.array(False))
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
            chosen = _either(taken, (index, z, term), chosen)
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


def _metric_with_clock(inverse_mass: Array, max_states: Array) -> Any:
    """A diagonal metric, with one more coordinate whose momentum is always 1 and moves nothing.

    Its sum along a trajectory counts the states. So a tree can be cut short at a length that is
    data, where BlackJAX's own limit would need a compilation for each value.
    """
    from blackjax.mcmc import metrics

    plain = metrics.default_metric(inverse_mass)

    def sample_momentum(key: Array, position: Array) -> Array:
        return jnp.append(plain.sample_momentum(key, position[:-1]), 1)

    def kinetic_energy(momentum: Array, position: Any = None) -> Array:
        return plain.kinetic_energy(momentum[:-1])

    def check_turning(left: Array, right: Array, total: Array, *_: Any, **__: Any) -> Array:
        return plain.check_turning(left[:-1], right[:-1], total[:-1]) | (total[-1] >= max_states)

    return metrics.Metric(sample_momentum, kinetic_energy, check_turning, plain.scale)


def _no_gradient(y: Array) -> Array:
    return jnp.append(jnp.zeros_like(y), 1)


def _verlet(log_density: Callable[[Array], Array], kinetic_energy: Any) -> Callable[..., Any]:
    """BlackJAX's integrator, which first takes a step of length zero if the gradient is unknown.

    After a jump it is. Finding it apart would compile the density's gradient a second time.
    """
    from blackjax.mcmc import integrators

    one_step = integrators.velocity_verlet(log_density, kinetic_energy)

    def step(state: Any, step_size: Array) -> Any:
        first = jnp.where(state.logdensity_grad[-1] == 1, 0, 1)
        return jax.lax.fori_loop(first, 2, lambda i, own: one_step(own, i * step_size), state)

    return step


def _either(condition: Any, first: Any, second: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)


def _as_floats(*values: Any) -> tuple[Array, ...]:
    return tuple(jnp.asarray(value, float) for value in values)
