"""One transition of NUTS, by BlackJAX's kernel.

NUTS draws a momentum, and doubles a leapfrog trajectory until it turns back on itself. That
trajectory is called a *tree*. One of its states becomes the next draw.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from flowlib.runtime.arrays import AnyArray

if TYPE_CHECKING:
    from blackjax.mcmc.integrators import IntegratorState

LogDensity = Callable[[Array], Array]
Integrator = Callable[["IntegratorState", Array], "IntegratorState"]


class Point(NamedTuple):
    """Where a chain is."""

    position: Array
    log_density: Array
    gradient: Array
    has_gradient: Array
    """False if the chain came here by some other move, which needed no gradient."""

    @staticmethod
    def at(position: Array, log_density: Array) -> "Point":
        """A point whose gradient is not known yet."""
        return Point(position, log_density, jnp.zeros_like(position), jnp.array(False))


class Tree(NamedTuple):
    """The statistics of one tree, under ArviZ's names. All are floats."""

    acceptance_rate: Array
    """The mean Metropolis probability of its states, by which the step size is tuned."""
    energy: Array
    step_size: Array
    n_steps: Array
    """The gradients that it took."""
    tree_depth: Array
    """How many times it was doubled. Zero if the transition built no tree."""
    diverging: Array


def grow(
    key: Array,
    log_density: LogDensity,
    start: Point,
    step_size: Array,
    inverse_mass: AnyArray,
    max_depth: int,
    *,
    count_walls: bool = True,
) -> tuple[Point, Tree]:
    """The next point of a chain, and the tree that it came from.

    Args:
        key: For the momentum and the choices along the way.
        log_density: Of one position.
        start: The chain's present point.
        step_size: Of a leapfrog step.
        inverse_mass: The diagonal of the inverse mass matrix.
        max_depth: The most doublings.
        count_walls: Whether a trajectory that ends where the density is zero counts as divergent,
            as it does in Stan and NumPyro. Such a one has met no region that it failed to enter.
    """
    from blackjax.mcmc import hmc, nuts  # slow to import

    def integrator(log_density: LogDensity, kinetic_energy: LogDensity) -> Integrator:
        return _leapfrog_from(start, log_density, kinetic_energy)

    state = hmc.HMCState(start.position, start.log_density, start.gradient)
    kernel = nuts.build_kernel(integrator)
    state, info = kernel(key, state, log_density, step_size, inverse_mass, max_depth)

    def has_moved(position: Array) -> Array:
        return jnp.any(position != start.position)

    has_gradient = start.has_gradient | has_moved(state.position)
    end = Point(state.position, state.logdensity, state.logdensity_grad, has_gradient)
    # A missing gradient was found once for each direction in which the tree left the start.
    tips = info.trajectory_leftmost_state, info.trajectory_rightmost_state
    directions = sum(has_moved(tip.position).astype(int) for tip in tips)
    hit_wall = jnp.isneginf(jnp.array([tip.logdensity for tip in tips])).any()
    tree = Tree(
        acceptance_rate=info.acceptance_rate,
        energy=info.energy,
        step_size=step_size,
        n_steps=info.num_integration_steps + jnp.where(start.has_gradient, 0, directions),
        tree_depth=info.num_trajectory_expansions,
        diverging=info.is_divergent & (count_walls | ~hit_wall),
    )
    return end, _as_floats(tree)


def no_tree(key: Array, point: Point, step_size: Array) -> Tree:
    """The statistics of a transition that builds no tree. Its energy has a fresh momentum."""
    kinetic_energy = jnp.sum(jax.random.normal(key, point.position.shape) ** 2) / 2
    zero = jnp.zeros(())
    tree = Tree(
        acceptance_rate=jnp.full((), jnp.nan),
        energy=kinetic_energy - point.log_density,
        step_size=step_size,
        n_steps=zero,
        tree_depth=zero,
        diverging=zero,
    )
    return _as_floats(tree)


def _leapfrog_from(start: Point, log_density: LogDensity, kinetic_energy: LogDensity) -> Integrator:
    """BlackJAX's leapfrog step, which first finds the gradient at the start if that is missing.

    It does so by a step of length zero, in a loop with the real step. A `jax.grad` before the tree
    would be plainer, but XLA would then compile the density's gradient twice, and that is much of
    a run. docs/benchmarks.md has the measurement, under "What the core's machinery saves".
    """
    from blackjax.mcmc import integrators

    leapfrog = integrators.velocity_verlet(log_density, kinetic_energy)

    def step(state: "IntegratorState", step_size: Array) -> "IntegratorState":
        lacks_gradient = ~start.has_gradient & jnp.all(state.position == start.position)

        def one_pass(number: Array, state: "IntegratorState") -> "IntegratorState":
            return leapfrog(state, jnp.where(number == 0, 0, step_size))

        return jax.lax.fori_loop(jnp.where(lacks_gradient, 0, 1), 2, one_pass, state)

    return step


def _as_floats(tree: Tree) -> Tree:
    return Tree(*(jnp.asarray(value, float) for value in tree))
