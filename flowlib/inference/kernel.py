"""The exact Markov kernel: global jumps proposed by the flow, then a local HMC move.

The jumps are independence Metropolis steps (Gabrié, Rotskoff and Vanden-Eijnden 2022,
arXiv:2105.12603). The local move picks the component that a point belongs to and runs HMC on the
pullback through that component alone, so each mode has its own geometry. Both leave the target
invariant whatever the flow. All randomness is drawn on the host, which keeps the program small.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import softmax

from flowlib import compute
from flowlib.flows import Chain
from flowlib.flows.base import normal_log_prob
from flowlib.flows.mixture import Mixture
from flowlib.targets.base import Density, pull

JUMPS = 4  # proposals in each transition
CHUNK = 1024  # transitions in one call, over all lanes
WIDE_SHARE, WIDE_FREEDOM = 0.08, 3.0  # this share of proposals has a Student t for its base


class Trace(NamedTuple):
    """Transitions, each array shaped (steps, lanes, ...)."""

    x: np.ndarray
    log_p: np.ndarray
    log_weight: np.ndarray  # log p − log q, with q the proposal's density
    proposed: np.ndarray  # the log weights of the proposals; NaN where a start took the place
    jump_rate: np.ndarray
    local_rate: np.ndarray  # NaN where the path ran into a wall, which no step size would cure
    diverging: np.ndarray
    leapfrogs: np.ndarray
    step_size: np.ndarray


class _Plan(NamedTuple):
    restart: np.ndarray
    starts: np.ndarray
    components: np.ndarray
    bases: np.ndarray
    uniforms: np.ndarray
    momenta: np.ndarray
    step_sizes: np.ndarray
    leapfrogs: np.ndarray


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A frozen kernel. Its flow is a mixture, a permutation and an affine layer."""

    density: Density
    flow: Chain
    step_size: float
    max_leapfrogs: int

    def run(self, rng: np.random.Generator, x: np.ndarray, steps: int, lanes: int) -> Trace:
        """`steps` transitions from each row of x, `lanes` rows at a time.

        Groups of rows take turns within one call, so a crowd of short runs and a few long
        chains use the same compiled program.
        """
        length = max(CHUNK // lanes, 16)
        if steps > length:
            parts = [self.run(rng, x, length, lanes)]
            for done in range(length, steps, length):
                parts.append(self.run(rng, parts[-1].x[-1], min(length, steps - done), lanes))
            return Trace(*map(np.concatenate, zip(*parts, strict=True)))
        turns = length // steps
        calls = math.ceil(len(x) / (turns * lanes))
        starts = np.resize(x, (calls, turns, lanes, x.shape[1]))
        density, flow = jax.device_put((self.density, self.flow))

        def call(job: tuple[np.random.Generator, np.ndarray]) -> Trace:
            return compute.to_host(_run(density, flow, self._plan(*job, steps, length)))

        def unfold(*parts: np.ndarray) -> np.ndarray:
            used = np.array(parts)[:, : turns * steps]
            used = used.reshape(calls * turns, steps, *used.shape[2:]).swapaxes(0, 1)
            return used.reshape(steps, -1, *used.shape[3:])[:, : len(x)]

        jobs = list(zip(rng.spawn(calls), starts, strict=True))
        return jax.tree.map(unfold, call(jobs[0]), *compute.parallel(call, jobs[1:]))

    def _plan(self, rng: np.random.Generator, x: np.ndarray, steps: int, length: int) -> _Plan:
        turns, lanes, dim = x.shape
        time = np.arange(length)
        used = time < turns * steps
        shape = (length, lanes, JUMPS)
        weights = softmax(np.asarray(self.flow.layers[0].log_weights))  # type: ignore[attr-defined]
        stretch = np.sqrt(WIDE_FREEDOM / rng.chisquare(WIDE_FREEDOM, shape))
        stretch[rng.random(shape) > WIDE_SHARE] = 1
        # A quarter turn decorrelates a standard normal. Some steps are far shorter than the
        # rest, for any neck that the flow has not straightened.
        duration = rng.uniform(0.7, 2.3, length)
        shrink = np.where(rng.random((length, lanes)) < 0.12, -2.0, -0.2)
        return _Plan(
            used & (time % steps == 0),
            x[np.minimum(time // steps, turns - 1)],
            rng.choice(len(weights), shape, p=weights),
            rng.standard_normal((*shape, dim), np.float32) * stretch[..., None],
            rng.random((length, lanes, JUMPS + 2)),
            rng.standard_normal((length, lanes, dim), np.float32),
            self.step_size * 10 ** (shrink * rng.random((length, lanes))),
            np.ceil(duration / self.step_size).clip(1, self.max_leapfrogs).astype(int) * used,
        )


class _State(NamedTuple):
    y: Array  # the point, before the flow's last two layers
    log_p: Array
    log_q: Array


def _memberships(mixture: Mixture, y: Array) -> tuple[Array, Array, Array]:
    """The proposal's log density, each component's log share of it, and each one's z."""
    z, log_det = jax.vmap(lambda part: part.inverse_point(y))(mixture.components)
    nu, dim = WIDE_FREEDOM, len(y)
    constant = math.lgamma((nu + dim) / 2) - math.lgamma(nu / 2) - dim / 2 * math.log(nu * math.pi)
    wide = constant - (nu + dim) / 2 * jnp.log1p(jnp.sum(z**2, axis=1) / nu)
    base = jnp.logaddexp(math.log(1 - WIDE_SHARE) + normal_log_prob(z), math.log(WIDE_SHARE) + wide)
    terms = mixture.log_weights + base + log_det
    terms = jnp.where(jnp.isnan(terms), -jnp.inf, terms)
    log_q = jax.nn.logsumexp(terms)
    return log_q, terms - log_q, z


def _pick(condition: Array, new: _State, old: _State) -> _State:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def _transitions(density: Density, flow: Chain, plan: _Plan) -> Trace:
    mixture: Mixture = flow.layers[0]  # type: ignore[assignment]
    outer = Chain(flow.layers[1:])
    log_unit = outer.forward_point(jnp.zeros(flow.dim))[1]

    def target(y: Array) -> Array:
        return pull(density, outer, y)[0]

    def propose(row: tuple[Array, ...]) -> _State:
        forced, start, index, z = row
        y = jnp.where(
            forced, outer.inverse_point(start)[0], mixture.component(index).forward_point(z)[0]
        )
        log_p = target(y)
        return _State(
            y, jnp.where(jnp.isfinite(log_p), log_p, -jnp.inf), _memberships(mixture, y)[0]
        )

    def local(state: _State, u: Array, momentum: Array, size: Array, count: Array) -> tuple:
        _, shares, each = _memberships(mixture, state.y)
        index = jnp.minimum(jnp.sum(jnp.cumsum(jnp.exp(shares)) < u[0]), len(shares) - 1)
        part = mixture.component(index)

        def pulled(z: Array) -> tuple[Array, tuple[Array, Array]]:
            y, log_det = part.forward_point(z)
            log_p = target(y)
            return log_p + log_det, (y, log_p)

        # The first pass only finds the starting force, so the model is compiled in one place.
        def leapfrog(step: Array, carry: tuple) -> tuple:
            z, momentum, force, first = carry[:4]
            length = jnp.where(step == 0, 0, size)
            momentum = momentum + length / 2 * force
            z = z + length * momentum
            (value, where), force = jax.value_and_grad(pulled, has_aux=True)(z)
            force = jnp.where(jnp.isfinite(force), force, 0)
            return (
                z,
                momentum + length / 2 * force,
                force,
                jnp.where(step == 0, value, first),
                value,
                where,
            )

        start = (each[index], momentum, 0 * momentum, 0.0, 0.0, (state.y, state.log_p))
        _, final, _, first, last, (y, log_p) = jax.lax.fori_loop(
            0, count + (count > 0), leapfrog, start
        )
        kinetic = jnp.sum(final**2) / 2
        gain = last - first + jnp.sum(momentum**2) / 2 - kinetic
        walled = ~jnp.isfinite(last) & (kinetic < 5 * len(y) + 50)
        gain = jnp.where(jnp.isfinite(gain), gain, -jnp.inf)
        log_q, new_shares, _ = _memberships(mixture, y)
        taken = jnp.log(u[1]) < gain + new_shares[index] - shares[index]
        rate = jnp.where(walled, jnp.nan, jnp.exp(jnp.minimum(gain, 0)))
        return _pick(taken, _State(y, log_p, log_q), state), rate, (gain < -1000) & ~walled

    def lane(state: _State, offers: _State, restart: Array, u: Array, *move: Array) -> tuple:
        rate = 0.0
        for slot in range(JUMPS):
            offer = jax.tree.map(lambda leaf: leaf[slot], offers)  # noqa: B023
            gain = offer.log_p - offer.log_q - state.log_p + state.log_q
            gain = jnp.where(jnp.isfinite(offer.log_q) & ~jnp.isnan(gain), gain, -jnp.inf)
            state = _pick((jnp.log(u[slot]) < gain) | (restart & (slot == 0)), offer, state)
            rate += (slot > 0) * jnp.exp(jnp.minimum(gain, 0)) / (JUMPS - 1)
        state, *stats = local(state, u[JUMPS:], *move)
        return state, (state, rate, *stats)

    length, lanes, _, dim = plan.bases.shape
    forced = jnp.broadcast_to(
        plan.restart[:, None, None] & (jnp.arange(JUMPS) == 0), (length, lanes, JUMPS)
    )
    starts = jnp.broadcast_to(plan.starts[:, :, None], plan.bases.shape)
    rows = compute.spread((forced, starts, plan.components, plan.bases), axis=1)
    # Proposals do not depend on the chains, so they are weighed first, in batches.
    group = math.gcd(length, max(16 // lanes, 1))
    rows = jax.tree.map(lambda a: a.reshape(length // group, group, *a.shape[1:]), rows)
    offers = jax.lax.map(jax.vmap(jax.vmap(jax.vmap(propose))), rows)
    offers = jax.tree.map(lambda a: a.reshape(length, *a.shape[2:]), offers)

    moves = compute.spread((plan.uniforms, plan.momenta.astype(float), plan.step_sizes), axis=1)
    state = _State(jnp.zeros((lanes, dim)), jnp.zeros(lanes), jnp.zeros(lanes))
    step = jax.vmap(lane, (0, 0, None, 0, 0, 0, None))
    _, (states, jump_rate, local_rate, diverging) = jax.lax.scan(
        lambda state, row: step(state, *row), state, (offers, plan.restart, *moves, plan.leapfrogs)
    )
    proposed = jnp.where(jnp.isfinite(offers.log_q), offers.log_p - offers.log_q, -jnp.inf)
    trace = Trace(
        jax.vmap(jax.vmap(outer.forward_point))(states.y)[0], states.log_p - log_unit,
        states.log_p - states.log_q, jnp.where(forced, jnp.nan, proposed), jump_rate, local_rate,
        diverging, jnp.broadcast_to(plan.leapfrogs[:, None], (length, lanes)), plan.step_sizes,
    )  # fmt: skip
    return compute.gather(trace)


_run = compute.compiled(_transitions)
