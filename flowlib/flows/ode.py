"""Continuous flows: a velocity field, followed by a fixed grid of Runge–Kutta steps.

The flow *is* the discrete map. Its log-determinant is that map's own, and its inverse is found
by root-finding, so densities, importance weights and MCMC through it are exact however coarse
the grid.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from numpy.typing import ArrayLike

from flowlib.flows import matrices, roots
from flowlib.flows.base import Flow, in_own_precision, promote
from flowlib.flows.modules import Module, ModuleField, is_plain_part
from flowlib.flows.network import Network, check_hidden
from flowlib.flows.parts import Part, added, frozen
from flowlib.runtime import batching, checks

MAX_DIM = 64  # each step forms a dense Jacobian
# Step counts are few, so that fits share compilations.
STEP_COUNTS = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
STAGES = np.array([[0, 1 / 6], [0.5, 1 / 3], [0.5, 1 / 3], [1, 1 / 6]])  # RK4's times and weights
FREQUENCIES = (2.0, 4.5, 10.0, 22.0)


def continuous(
    key: Array, dim: int, *, hidden: Sequence[int] | None = None, field: Module | None = None
) -> "ContinuousFlow":
    """An untrained continuous flow (Chen et al. 2018, arXiv:1806.07366).

    Args:
        key: For the starting weights.
        dim: The number of coordinates.
        hidden: The widths of the velocity network's layers; by default four of max(48, 2 dim).
        field: Your own Equinox or Flax module in that network's place. It is called as
            `field(t, x)` on one point, and returns the velocity there.
    """
    rng, dim = checks.generator(key), checks.dimension(dim, most=MAX_DIM)
    if field is None:
        return ContinuousFlow(VelocityField.random(rng, dim, hidden))
    if hidden is not None:
        raise ValueError("hidden is for flowlib's own network. With field, leave it out.")
    return ContinuousFlow(ModuleField.of(field, dim, checks.key(key)))


class VelocityField(Part):
    """v(t, x): the velocity that suits a standard normal target, plus a bounded correction.

    The network sees x squashed, so far from the data the field is linear and nothing escapes to
    infinity. Its Fourier features are of t·x: fine detail matters only late.

    A `straight` field is for paths that do not cross. On those a standard normal stands still, and
    a point's course is set from the start, so its features are of x itself.
    """

    network: Network
    frequencies: Any = frozen()
    straight: bool | None = added(static=True)

    @staticmethod
    def random(
        rng: np.random.Generator, dim: int, hidden: Sequence[int] | None, *, straight: bool = False
    ) -> "VelocityField":
        """An untrained field, whose flow is nearly the identity."""
        inputs = 4 + dim * (1 + 2 * len(FREQUENCIES))
        widths = check_hidden((max(48, 2 * dim),) * 4 if hidden is None else hidden)
        network = Network(rng, (inputs, *widths, dim), gain=0.1)
        return VelocityField(network, np.array(FREQUENCIES, np.float32), straight or None)

    @property
    def dim(self) -> int:
        return self.network.layers[-1]["bias"].shape[-1]

    def __call__(self, t: Array, x: Array) -> Array:
        seen = x / jnp.sqrt(1 + (x / 8) ** 2)
        detail = 1.0 if self.straight else t
        angles = (detail * seen[:, None] * self.frequencies).ravel()
        # A wave is as steep as its frequency, so faster waves start quieter.
        loudness = detail * jnp.tile(jnp.sqrt(self.frequencies[0] / self.frequencies), self.dim)
        times = 2 * jnp.stack([t, t**2, t**6, t**20]) - 1
        features = [times, seen, loudness * jnp.sin(angles), loudness * jnp.cos(angles)]
        correction = self.network(jnp.concatenate(features))
        if self.straight:
            return correction
        return (2 * t - 1) / (t**2 + (1 - t) ** 2) * x + correction


class ContinuousFlow(Flow):
    """The map that takes one RK4 step of dx/dt = field(t, x) between each pair of `times`.

    Args:
        field: Any Equinox or Flax module that is called as `field(t, x)` on one point. Unless it
            is a plain `Part`, the flow holds it as `flow.field.module`.
        times: Rising times, by default eight even steps from 0 to 1.
        dim: The number of coordinates, for a field that has no attribute `dim`.
    """

    field: Any
    times: Any = frozen()

    def __init__(
        self, field: Module, times: ArrayLike | None = None, *, dim: int | None = None
    ) -> None:
        if not is_plain_part(field) or not hasattr(field, "dim"):
            if (dim := getattr(field, "dim", None) if dim is None else dim) is None:
                raise TypeError(
                    "field has no attribute dim. Pass the number of coordinates as dim=."
                )
            field = ModuleField.of(field, checks.dimension(dim, most=MAX_DIM))
        self.field = field
        self.times = (
            np.linspace(0, 1, 9, dtype=np.float32)
            if times is None
            else checks.finite("times", times)
        )

    @property
    def dim(self) -> int:
        return self.field.dim

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        return (_solve_in_the_plane if self.dim <= 2 else _solve)(self, z)

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        def retreat(x: Array, span: Array) -> tuple[Array, None]:
            def gap(before: Array) -> Array:
                return _step(self.field, span, before) - x

            # Stepping backwards is not the inverse, only a close guess at it.
            return roots.implicit(
                gap, x, lambda: roots.newton(gap, _step(self.field, span[::-1], x))
            ), None

        z, _ = jax.lax.scan(retreat, x, self._spans(), reverse=True)
        return z, -self.forward_point(z)[1]

    def path_point(self, z: Array, times: Array) -> Array:
        """Where one point is at each of some increasing times, between 0 and 1."""
        import diffrax  # slow to import, and needed here alone

        first, last = self.times[0], self.times[-1]
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, x, field: field(jnp.asarray(t, x.dtype), x)),
            _solver(), first, last, None, z, self.field,
            saveat=diffrax.SaveAt(ts=jnp.minimum(first + times * (last - first), last)),
            stepsize_controller=diffrax.StepTo(self.times),
            adjoint=diffrax.ForwardMode(), max_steps=len(self.times), throw=False,
        ).ys  # fmt: skip

    def after_training(self, rng: np.random.Generator) -> "ContinuousFlow":
        probes = rng.standard_normal((2 * batching.BLOCK, self.dim)).astype(np.float32)
        probes[: len(probes) // 4] *= 1.6  # the tails too
        coarse = np.linspace(self.times[0], self.times[-1], STEP_COUNTS[0] + 1, dtype=np.float32)
        return ContinuousFlow(self.field, coarse).refined(probes)

    def refined(self, probes: np.ndarray, *, drift: float = 0.1) -> "ContinuousFlow":
        """The same field on a grid fine enough that no step folds and each can be undone.

        The worst step is halved until, for every probe from the base, each step keeps a positive
        determinant and a step backwards lands within `drift` of where it began.
        """
        times, block = list(np.asarray(self.times)), min(len(probes), batching.BLOCK)
        states = [probes]
        faults: list[float] = []
        while True:
            for span in itertools.pairwise(times[len(faults) :]):
                shared = self.field, np.array(span, np.float32), np.float32(drift)
                found = batching.map_points(_probe, shared, states[-1], block=block)
                after, fault = jax.device_get(found)
                states.append(after)
                faults.append(np.nan_to_num(fault, nan=np.inf).max())
            if max(faults) < 1 and len(faults) in STEP_COUNTS:
                return ContinuousFlow(self.field, np.array(times, np.float32))
            if len(faults) == STEP_COUNTS[-1]:
                raise FloatingPointError(
                    f"The velocity field still folds space with {len(faults)} steps. The draws may "
                    "be discrete or lie on a surface: add a little noise, or raise sigma_min."
                )
            worst = int(np.argmax(faults))
            times.insert(worst + 1, (times[worst] + times[worst + 1]) / 2)
            del states[worst + 1 :], faults[worst:]

    def check_loaded(self) -> None:
        if self.dim > MAX_DIM or not 2 <= len(self.times) <= STEP_COUNTS[-1] + 1:
            raise ValueError("a continuous flow is past its limit on dimension or steps")

    def _spans(self) -> Array:
        return jnp.stack([self.times[:-1], self.times[1:]], axis=1)


def is_continuous(flow: Flow) -> bool:
    """Whether `trajectories` takes this flow: a continuous one, alone or first in a chain."""
    return isinstance(_layers(flow)[0], ContinuousFlow)


def trajectories(flow: Flow, z: ArrayLike, times: ArrayLike | None = None) -> Array:
    """The paths of base points z through a continuous flow, shaped (..., times, dim).

    Times run from 0 to 1, by default in 41 even steps. Any later layers, such as the units of
    the data, are applied at every time, so each path ends at `flow.forward(z)`.
    """
    if not is_continuous(flow):
        raise TypeError("flow has no paths through time. Pass one from fit_flow_matching.")
    grid = np.linspace(0, 1, 41) if times is None else checks.finite("times", times).reshape(-1)
    if not checks.is_traced(grid) and (not grid.size or (np.diff([0, *grid, 1]) < 0).any()):
        raise ValueError("times must be one or more numbers that rise from 0 to at most 1.")
    points = checks.points("z", z, flow.dim)
    checks.draws("The number of times", grid.size, points.size)
    return in_own_precision(
        flow, (points, grid), lambda: batching.map_points(_path, (flow, grid), points, block=256)
    )


def _path(shared: tuple[Flow, Array], z: Array) -> Array:
    (flow, times), z = promote(shared, z)
    first, *rest = _layers(flow)
    path = first.path_point(z, times)
    for layer in rest:
        path = jax.vmap(layer.forward_point)(path)[0]
    return path


def _layers(flow: Any) -> list[Any]:
    if not hasattr(flow, "layers"):
        return [flow]
    return [*_layers(flow.layers[0]), *flow.layers[1:]]


@functools.cache
def _solver() -> Any:
    import diffrax

    class RK4(diffrax.AbstractERK):
        tableau = diffrax.ButcherTableau(
            a_lower=(np.array([0.5]), np.array([0, 0.5]), np.array([0, 0, 1.0])),
            b_sol=STAGES[:, 1],
            b_error=np.zeros(4),
            c=STAGES[1:, 0],
        )
        interpolation_cls = diffrax.ThirdOrderHermitePolynomialInterpolation.from_k

        def order(self, terms: Any) -> int:
            return 4

    return RK4()


def _solve(flow: ContinuousFlow, z: Array) -> tuple[Array, Array]:
    def advance(x: Array, span: Array) -> tuple[Array, Array]:
        x, jacobian = _step_and_jacobian(flow.field, span, x)
        # This is NaN where a step has folded space over, since it is then no bijection.
        return x, matrices.log_det(jacobian)

    x, log_dets = jax.lax.scan(advance, z, flow._spans())
    return x, log_dets.sum()


_solve_in_the_plane = jax.custom_jvp(_solve)


@functools.partial(_solve_in_the_plane.defjvp, symbolic_zeros=True)
def _derivative_by_forward_mode(
    primals: tuple[ContinuousFlow, Array], tangents: tuple[ContinuousFlow, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The derivative of `_solve`. With respect to z alone, it goes through the whole Jacobian.

    In one or two dimensions that Jacobian takes a sixth longer to evaluate than a reverse pass
    through the steps would, but a third as long to compile, which is most of a short NeuTra run.
    """
    flow, z = primals
    if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents[0])):
        return jax.jvp(_solve, primals, jax.tree.map(_as_array, tangents))
    jacobians, found = jax.jacfwd(lambda z: (_solve(flow, z),) * 2, has_aux=True)(z)
    return found, (jacobians[0] @ tangents[1], jacobians[1] @ tangents[1])


def _as_array(tangent: Array | SymbolicZero) -> Array | np.ndarray:
    return np.zeros(tangent.shape, tangent.dtype) if isinstance(tangent, SymbolicZero) else tangent


def _step(field: Callable[[Array, Array], Array], span: Array, x: Array) -> Array:
    """The step of `_solver`, written out for the map that samplers differentiate twice.

    Through Diffrax's general stage loop that gradient took twice as long to compile and to run.
    """
    size = span[1] - span[0]

    def stage(carry: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], None]:
        slope = field(span[0] + row[0] * size, x + row[0] * size * carry[0])
        return (slope, carry[1] + row[1] * slope), None

    (_, mean), _ = jax.lax.scan(stage, (jnp.zeros_like(x),) * 2, jnp.asarray(STAGES, x.dtype))
    return x + size * mean


def _step_and_jacobian(field: Any, span: Array, x: Array) -> tuple[Array, Array]:
    return roots.value_and_jacobian(lambda x: _step(field, span, x), x)


def _probe(shared: tuple[Any, Array, Array], x: Array) -> tuple[Array, Array]:
    """A step, and a score of how far it is from a safe one: below 1 is safe."""
    (field, span, allowed), x = promote(shared, x)
    after, jacobian = _step_and_jacobian(field, span, x)
    drift = jnp.abs(_step(field, span[::-1], after) - x).max()
    folded = ~jnp.isfinite(matrices.log_det(jacobian))
    return after, drift / allowed + folded
