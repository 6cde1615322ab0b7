"""Continuous flows: a velocity field, followed by a fixed grid of Runge–Kutta steps.

The flow *is* the discrete map, and not the differential equation that it approximates. Its
log-determinant comes from the Jacobians of the steps, and its inverse is found by root-finding. So
densities, importance weights and MCMC through it are exact however coarse the grid.

The grid need only be fine enough that each step is a bijection. A step that is too long *folds*:
its Jacobian determinant turns negative somewhere, and two points have the same image.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from numpy.typing import ArrayLike

from flowlib.flows import matrices, roots
from flowlib.flows.base import Flow, in_flow_precision, promote
from flowlib.flows.modules import Module, ModuleField, is_plain_part
from flowlib.flows.network import Network, check_hidden
from flowlib.flows.parts import Part, added, frozen
from flowlib.runtime import batching, checks
from flowlib.runtime.arrays import AnyArray

if TYPE_CHECKING:
    import diffrax

MAX_DIM = 64  # each step forms a dense Jacobian

# The sizes that a trained flow's grid may have. They are few, so that fits share compilations.
STEP_COUNTS = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
MAX_STEPS = STEP_COUNTS[-1]

# The four stages of the classical Runge–Kutta method, RK4. A row holds the fraction of the step at
# which the velocity is evaluated, and the weight of that velocity in the mean.
STAGES = np.array([[0, 1 / 6], [0.5, 1 / 3], [0.5, 1 / 3], [1, 1 / 6]])

FREQUENCIES = (2.0, 4.5, 10.0, 22.0)  # of the Fourier features of a `VelocityField`
NUM_TIME_FEATURES = 4


def continuous(
    key: Array, dim: int, *, hidden: Sequence[int] | None = None, field: Module | None = None
) -> "ContinuousFlow":
    """An untrained continuous flow (Chen et al. 2018, arXiv:1806.07366).

    x is where dx/dt = v(t, x) carries z between t = 0 and t = 1. The velocity v is a network.

    Args:
        key: For the starting weights.
        dim: The number of coordinates.
        hidden: The widths of the velocity network's layers; by default four of max(48, 2 dim).
        field: Your own Equinox or Flax module in that network's place. It is called as
            `field(t, x)` on one point, and returns the velocity there.
    """
    rng = checks.generator(key)
    dim = checks.dimension(dim, most=MAX_DIM)
    if field is None:
        return ContinuousFlow(VelocityField.random(rng, dim, hidden))
    if hidden is not None:
        raise ValueError("hidden is for flowlib's own network. With field, leave it out.")
    return ContinuousFlow(ModuleField.of(field, dim, checks.key(key)))


class Field(Protocol):
    """What a continuous flow needs of its velocity field, which must also be a pytree of arrays."""

    @property
    def dim(self) -> int:
        """The number of coordinates."""

    def __call__(self, t: Array, x: Array) -> Array:
        """The velocity at one time and one point."""


class VelocityField(Part):
    """v(t, x) = (2t − 1) / (t² + (1 − t)²) · x + network(t, x).

    The first term is the velocity that flow matching would learn if the target were a standard
    normal, so the network has only a correction to learn. The network's inputs are bounded, so far
    from the data the field is linear and nothing escapes to infinity. They include Fourier features
    of t·x, since fine detail matters only late.
    """

    network: Network
    frequencies: np.ndarray = frozen()
    """Of the Fourier features."""
    straight: bool | None = added(static=True)
    """True for training paths that do not cross, and otherwise None.

    On such paths a standard normal stands still, so the first term is dropped. And a point's course
    is set from the start, so the Fourier features are of x itself.
    """

    @staticmethod
    def random(
        rng: np.random.Generator, dim: int, hidden: Sequence[int] | None, *, straight: bool = False
    ) -> "VelocityField":
        """An untrained field, whose flow is nearly the identity."""
        if hidden is None:
            hidden = (max(48, 2 * dim),) * 4
        num_inputs = NUM_TIME_FEATURES + dim * (1 + 2 * len(FREQUENCIES))
        network = Network(rng, (num_inputs, *check_hidden(hidden), dim), gain=0.1)

        # None stands for False, as it does in a file that lacks the field.
        return VelocityField(network, np.array(FREQUENCIES, np.float32), straight or None)

    @property
    def dim(self) -> int:
        return self.network.layers[-1]["bias"].shape[-1]

    def __call__(self, t: Array, x: Array) -> Array:
        correction = self.network(self._features(t, x))
        if self.straight:
            return correction
        return (2 * t - 1) / (t**2 + (1 - t) ** 2) * x + correction

    def _features(self, t: Array, x: Array) -> Array:
        bounded = x / jnp.sqrt(1 + (x / 8) ** 2)  # nearly x in the bulk, and within ±8
        detail = 1.0 if self.straight else t
        angles = (detail * bounded[:, None] * self.frequencies).ravel()

        # A wave's slope grows with its frequency, so higher frequencies get smaller amplitudes.
        relative_amplitudes = jnp.sqrt(self.frequencies[0] / self.frequencies)
        amplitudes = detail * jnp.tile(relative_amplitudes, self.dim)

        # High powers resolve the times near 1, where the field changes fastest.
        time_features = 2 * jnp.stack([t, t**2, t**6, t**20]) - 1
        sines = amplitudes * jnp.sin(angles)
        cosines = amplitudes * jnp.cos(angles)
        return jnp.concatenate([time_features, bounded, sines, cosines])


class ContinuousFlow(Flow):
    """The map that takes one RK4 step of dx/dt = field(t, x) between each pair of `times`.

    Args:
        field: Any Equinox or Flax module that is called as `field(t, x)` on one point. Unless it
            is a plain `Part`, the flow holds it as `flow.field.module`.
        times: Rising times, by default eight even steps from 0 to 1.
        dim: The number of coordinates, for a field that has no attribute `dim`.
    """

    field: Field
    times: AnyArray = frozen()

    def __init__(
        self, field: Module, times: ArrayLike | None = None, *, dim: int | None = None
    ) -> None:
        self.field = _as_field(field, dim)
        if times is None:
            self.times = np.linspace(0, 1, 9, dtype=np.float32)
        else:
            self.times = _check_grid(times)

    @property
    def dim(self) -> int:
        return self.field.dim

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        if self.dim <= 2:
            return _solve_low_dimensional(self, z)
        return _solve(self, z)

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        def undo_step(after: Array, interval: Array) -> tuple[Array, None]:
            def residual(before: Array) -> Array:
                return _step(self.field, interval, before) - after

            def solve() -> Array:
                # Stepping backwards in time is not the inverse, only a close guess at it.
                guess = _step(self.field, interval[::-1], after)
                return roots.newton(residual, guess)

            return roots.implicit(residual, after, solve), None

        z, _ = jax.lax.scan(undo_step, x, self._intervals(), reverse=True)
        _, log_det = self.forward_point(z)
        return z, -log_det

    def path_point(self, z: Array, times: AnyArray) -> Array:
        """Where one point is at each of some rising times, interpolated between the steps.

        Those times run from 0 to 1, whatever the flow's first and last times are.
        """
        import diffrax  # slow to import, and needed for paths alone

        def velocity(t: ArrayLike, x: Array, field: Field) -> Array:
            return field(jnp.asarray(t, x.dtype), x)

        first = self.times[0]
        last = self.times[-1]
        saved_times = jnp.minimum(first + times * (last - first), last)  # rounding could overshoot
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(velocity),
            _diffrax_rk4(),
            t0=first,
            t1=last,
            dt0=None,
            y0=z,
            args=self.field,
            saveat=diffrax.SaveAt(ts=saved_times),
            stepsize_controller=diffrax.StepTo(jnp.asarray(self.times)),
            adjoint=diffrax.ForwardMode(),
            max_steps=len(self.times),
            throw=False,
        )
        return solution.ys

    def after_training(self, rng: np.random.Generator) -> "ContinuousFlow":
        """The trained field, on a grid that is chosen afresh for it."""
        probes = rng.standard_normal((2 * batching.BLOCK, self.dim)).astype(np.float32)
        probes[: len(probes) // 4] *= 1.6  # so that the tails are tested too

        coarsest = np.linspace(self.times[0], self.times[-1], STEP_COUNTS[0] + 1, dtype=np.float32)
        return ContinuousFlow(self.field, coarsest).refined(probes)

    def refined(self, probes: np.ndarray, *, drift: float = 0.1) -> "ContinuousFlow":
        """The same field on a grid fine enough that no step folds and each can be undone.

        The worst step is halved until every step is safe for every probe, and the number of steps
        is one of `STEP_COUNTS`.

        Args:
            probes: Base points at which to test the steps, shaped (n, dim).
            drift: How far a step and then a step backwards may land from where they began. That
                landing is the guess from which `inverse_point` starts Newton's method.
        """
        times = list(np.asarray(self.times))
        block = min(len(probes), batching.BLOCK)
        positions = [probes]  # at each time, as far as the steps have been tested
        errors: list[float] = []  # of each step that has been tested, at its worst probe

        while True:
            untested = itertools.pairwise(times[len(errors) :])
            for interval in untested:
                test = _StepTest(self.field, np.array(interval, np.float32), np.float32(drift))
                found = batching.map_points(_step_and_error, test, positions[-1], block=block)
                after, step_errors = jax.device_get(found)
                positions.append(after)
                errors.append(np.nan_to_num(step_errors, nan=np.inf).max())

            num_steps = len(errors)
            if max(errors) < 1 and num_steps in STEP_COUNTS:
                return ContinuousFlow(self.field, np.array(times, np.float32))
            if num_steps == MAX_STEPS:
                raise FloatingPointError(
                    f"The velocity field still folds space with {num_steps} steps. The draws may "
                    "be discrete or lie on a surface: add a little noise, or raise sigma_min."
                )

            # Halving a step moves the probes at every later time, so those are tested again.
            worst = int(np.argmax(errors))
            times.insert(worst + 1, (times[worst] + times[worst + 1]) / 2)
            del positions[worst + 1 :]
            del errors[worst:]

    def check_loaded(self) -> None:
        if self.dim > MAX_DIM or not 2 <= len(self.times) <= MAX_STEPS + 1:
            raise ValueError("a continuous flow is past its limit on dimension or steps")

    def _intervals(self) -> Array:
        """The start and the end of each step, shaped (step, 2)."""
        return jnp.stack([self.times[:-1], self.times[1:]], axis=1)


def _as_field(module: Module, dim: int | None) -> Field:
    """The module itself if it can be compiled and saved as it is, and otherwise a wrapper."""
    if is_plain_part(module) and hasattr(module, "dim"):
        return module  # type: ignore[return-value]

    if dim is None:
        dim = getattr(module, "dim", None)
    if dim is None:
        raise TypeError("field has no attribute dim. Pass the number of coordinates as dim=.")
    return ModuleField.of(module, checks.dimension(dim, most=MAX_DIM))


def is_continuous(flow: Flow) -> bool:
    """Whether `trajectories` takes this flow: a continuous one, alone or first in a chain.

    Args:
        flow: Any flow.
    """
    first, *_ = _layers(flow)
    return isinstance(first, ContinuousFlow)


def trajectories(flow: Flow, z: ArrayLike, times: ArrayLike | None = None) -> Array:
    """The paths of base points through a continuous flow, shaped (..., times, dim).

    Args:
        flow: A continuous flow, alone or first in a chain. Any later layers, such as the units of
            the data, are applied at every time, so each path ends at `flow.forward(z)`.
        z: Base points, shaped (..., dim).
        times: Rising times between 0 and 1; by default 41 evenly spaced ones.
    """
    if not is_continuous(flow):
        raise TypeError("flow has no paths through time. Pass one from fit_flow_matching.")
    grid = np.linspace(0, 1, 41) if times is None else _check_path_times(times)
    points = checks.points("z", z, flow.dim)
    checks.draws("The number of times", grid.size, points.size)

    return in_flow_precision(
        flow, (points, grid), lambda: batching.map_points(_path, (flow, grid), points, block=256)
    )


def _check_grid(times: ArrayLike) -> AnyArray:
    grid = checks.finite("times", times)
    if grid.ndim != 1 or not 2 <= len(grid) <= MAX_STEPS + 1:
        raise ValueError(f"times must list 2 to {MAX_STEPS + 1} numbers; got shape {grid.shape}.")
    return grid


def _check_path_times(times: ArrayLike) -> AnyArray:
    grid = checks.finite("times", times).reshape(-1)
    if not checks.is_traced(grid):
        increments = np.diff([0, *grid, 1])
        if not grid.size or (increments < 0).any():
            raise ValueError("times must be one or more numbers that rise from 0 to at most 1.")
    return grid


def _path(flow_and_times: tuple[Flow, Array], z: Array) -> Array:
    (flow, times), z = promote(flow_and_times, z)
    first, *later = _layers(flow)
    assert isinstance(first, ContinuousFlow)

    path = first.path_point(z, times)
    for layer in later:
        path, _ = jax.vmap(layer.forward_point)(path)
    return path


def _layers(flow: Flow) -> list[Flow]:
    """A flow as a list of layers, of which the first is not itself a chain."""
    if not hasattr(flow, "layers"):
        return [flow]
    first, *later = flow.layers
    return [*_layers(first), *later]


@functools.cache
def _diffrax_rk4() -> "diffrax.AbstractERK":
    """The method of `_step` as a Diffrax solver, which can interpolate between steps."""
    import diffrax

    fractions, weights = STAGES.T

    class RK4(diffrax.AbstractERK):
        tableau = diffrax.ButcherTableau(
            a_lower=(np.array([0.5]), np.array([0, 0.5]), np.array([0, 0, 1.0])),
            b_sol=weights,
            b_error=np.zeros(4),
            c=fractions[1:],
        )
        interpolation_cls = diffrax.ThirdOrderHermitePolynomialInterpolation.from_k

        def order(self, terms: object) -> int:
            return 4

    return RK4()


def _solve(flow: ContinuousFlow, z: Array) -> tuple[Array, Array]:
    """The point after every step, and the sum of the steps' log-determinants."""

    def advance(x: Array, interval: Array) -> tuple[Array, Array]:
        x, jacobian = _step_and_jacobian(flow.field, interval, x)
        # This is NaN where a step folds, since it is then no bijection.
        return x, matrices.log_det(jacobian)

    x, log_dets = jax.lax.scan(advance, z, flow._intervals())
    return x, log_dets.sum()


_solve_low_dimensional = jax.custom_jvp(_solve)


@functools.partial(_solve_low_dimensional.defjvp, symbolic_zeros=True)
def _derivative_by_forward_mode(
    primals: tuple[ContinuousFlow, Array], tangents: tuple[ContinuousFlow, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The derivative of `_solve`. With respect to z alone, it goes through the whole Jacobian.

    In one or two dimensions that Jacobian takes a sixth longer to evaluate than a reverse pass
    through the steps would, but a third as long to compile, which is most of a short NeuTra run.
    """
    flow, z = primals
    flow_tangent, z_tangent = tangents
    is_flow_constant = all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(flow_tangent))
    if not is_flow_constant:
        return jax.jvp(_solve, primals, jax.tree.map(_as_array, tangents))

    outputs, jacobians = roots.value_and_jacobian(lambda z: _solve(flow, z), z)
    x_jacobian, log_det_gradient = jacobians
    return outputs, (x_jacobian @ z_tangent, log_det_gradient @ z_tangent)


def _as_array(tangent: Array | SymbolicZero) -> AnyArray:
    if isinstance(tangent, SymbolicZero):
        return np.zeros(tangent.shape, tangent.dtype)
    return tangent


class _Velocities(NamedTuple):
    """The state of an RK4 step between two of its stages."""

    latest: Array
    """The previous stage's velocity, along which the next stage looks ahead."""
    mean: Array
    """The weighted sum of the stages' velocities so far."""


def _step(field: Field, interval: AnyArray, x: Array) -> Array:
    """One RK4 step from x, between the two times in `interval`.

    It is written out because samplers differentiate it twice. Through Diffrax's general loop over
    stages, that gradient takes twice as long to compile and to run.
    """
    step_size = interval[1] - interval[0]

    def stage(velocities: _Velocities, row: Array) -> tuple[_Velocities, None]:
        fraction, weight = row
        time = interval[0] + fraction * step_size
        velocity = field(time, x + fraction * step_size * velocities.latest)
        return _Velocities(velocity, velocities.mean + weight * velocity), None

    zeros = jnp.zeros_like(x)
    velocities, _ = jax.lax.scan(stage, _Velocities(zeros, zeros), jnp.asarray(STAGES, x.dtype))
    return x + step_size * velocities.mean


def _step_and_jacobian(field: Field, interval: AnyArray, x: Array) -> tuple[Array, Array]:
    return roots.value_and_jacobian(lambda x: _step(field, interval, x), x)


class _StepTest(NamedTuple):
    """One step of a grid that is being refined."""

    field: Field
    interval: AnyArray
    max_drift: np.float32


def _step_and_error(test: _StepTest, x: Array) -> tuple[Array, Array]:
    """The point after a step, and an error that is below 1 if the step is safe there."""
    test, x = promote(test, x)
    after, jacobian = _step_and_jacobian(test.field, test.interval, x)

    back = _step(test.field, test.interval[::-1], after)
    drift = jnp.abs(back - x).max()
    folds = ~jnp.isfinite(matrices.log_det(jacobian))
    return after, drift / test.max_drift + folds
