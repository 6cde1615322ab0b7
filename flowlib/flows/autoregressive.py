"""Inverse autoregressive flows and block neural autoregressive flows.

Both are one pass from z to x, and one pass per coordinate from x to z. Each layer takes the
coordinates in the order opposite to the layer before.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.flows import roots
from flowlib.flows.base import Flow
from flowlib.flows.compose import Stack, check_depth
from flowlib.flows.network import Network, check_hidden, check_size, normal
from flowlib.runtime import checks

MAX_LOG_SCALE = 3.0


def iaf(key: Array, dim: int, *, num_layers: int = 4, hidden: Sequence[int] | None = None) -> Flow:
    """An inverse autoregressive flow: xᵢ = mᵢ(z₁…zᵢ₋₁) + exp(sᵢ(z₁…zᵢ₋₁)) zᵢ in each layer.

    Kingma et al. 2016, arXiv:1606.04934. `hidden` defaults to two layers of max(32, dim).

        flow = flows.iaf(key, 2, num_layers=8, hidden=(16, 16))
    """
    rng, dim, depth = checks.generator(key), checks.dimension(dim), check_depth(num_layers)
    sizes = (dim, *check_hidden((max(32, dim),) * 2 if hidden is None else hidden), 2 * dim)
    check_size(len(depth) * (2 * dim**2 + sum(a * b for a, b in itertools.pairwise(sizes))))
    return Stack(
        [IAFLayer(Network(rng, sizes, gain=0.1), normal(rng, (dim, 2 * dim), 0.0)) for _ in depth]
    )


def bnaf(key: Array, dim: int, *, num_layers: int = 2, hidden: Sequence[int] | None = None) -> Flow:
    """A block neural autoregressive flow: a monotone network with block-triangular weights.

    De Cao et al. 2019, arXiv:1904.04676. `hidden` counts units per coordinate; it defaults to
    (8, 8), and to fewer above 32 dimensions. A linear skip makes each layer onto ℝᵈ, with
    normal tails.

        flow = flows.bnaf(key, 2, num_layers=4, hidden=(16, 16))
    """
    rng, dim, depth = checks.generator(key), checks.dimension(dim), check_depth(num_layers)
    default = (int(np.clip(256 // dim, 1, 8)),) * 2
    blocks = list(itertools.pairwise((1, *check_hidden(default if hidden is None else hidden), 1)))
    check_size(len(depth) * dim**2 * sum(a * b for a, b in blocks))

    # Random biases make a layer lopsided. With no other layer to right it, a fit drops modes.
    lean = 0.3 if len(depth) == 1 else 1.0

    def block(rows: int, columns: int) -> dict[str, Any]:
        first, last = rows == 1, columns == 1
        return {
            "kernel": normal(rng, (dim * rows, dim * columns), 0.3 / (dim * rows) ** 0.5),
            "log_diagonal": normal(rng, (dim, rows, columns), 0.5) - np.log(np.float32(rows)),
            "bias": normal(rng, (dim * columns,), 0.0 if last else lean * (1 if first else 0.3)),
        }

    skip = np.full(dim, -0.7, np.float32)
    return Stack([BNAFLayer(tuple(block(*shape) for shape in blocks), skip) for _ in depth])


class IAFLayer(Flow):
    """One affine autoregressive layer, with a masked network and a masked linear skip."""

    network: Network
    skip: Any

    @property
    def dim(self) -> int:
        return self.skip.shape[-2]

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        shift, log_scale = self._coefficients(z)
        return (shift + jnp.exp(log_scale) * z)[::-1], log_scale.sum()

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        def settle(z: Array, index: Array) -> tuple[Array, Array]:
            shift, log_scale = (values[index] for values in self._coefficients(z))
            return z.at[index].set((x[-1 - index] - shift) * jnp.exp(-log_scale)), log_scale

        z, log_scales = jax.lax.scan(settle, jnp.zeros_like(x), jnp.arange(self.dim))
        return z, -log_scales.sum()

    def _coefficients(self, z: Array) -> tuple[Array, Array]:
        # A unit of degree k sees the coordinates up to k (Germain et al. 2015, MADE).
        inputs = jnp.arange(self.dim)
        outputs = jnp.tile(inputs, 2) - 1
        widths = [layer["bias"].shape[-1] for layer in self.network.layers[:-1]]
        degrees = [inputs, *(jnp.arange(n) * (self.dim - 1) // n for n in widths), outputs]
        masks = [a[:, None] <= b for a, b in itertools.pairwise(degrees)]
        skip = jnp.dot(z, self.skip * (inputs[:, None] <= outputs), precision="highest")
        # Adam moves every weight about as far, so a sum over many of them is scaled down.
        shift, raw = jnp.split(self.network(z, masks) + skip / max(1, self.dim / 16), 2)
        return shift, MAX_LOG_SCALE * jnp.tanh(raw / MAX_LOG_SCALE)


class BNAFLayer(Flow):
    """x = exp(log_skip) z + network(z), where the network increases in each own coordinate."""

    blocks: tuple[dict[str, Any], ...]
    log_skip: Any

    @property
    def dim(self) -> int:
        return self.log_skip.shape[-1]

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        x, slopes = self._monotone(z)
        return x[::-1], jnp.log(slopes).sum()

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        x = x[::-1]
        last = self.blocks[-1]
        # The last hidden layer lies in (−1, 1), which bounds the network and brackets the root.
        reach = jnp.abs(last["kernel"]).sum(0) + jnp.exp(last["log_diagonal"]).sum((1, 2))
        low, high = ((x - last["bias"] + r) * jnp.exp(-self.log_skip) for r in (-reach, reach))

        def settle(index: Array, z: Array) -> Array:
            def gap(value: Array) -> Array:
                return (self._monotone(z.at[index].set(value))[0] - x)[index]

            return z.at[index].set(roots.bracketed(gap, low[index], high[index]))

        z = roots.implicit(
            lambda z: self._monotone(z)[0] - x,
            x,
            lambda: jax.lax.fori_loop(0, self.dim, settle, jnp.zeros_like(x)),
        )
        return z, -self.forward_point(z)[1]

    def _monotone(self, z: Array) -> tuple[Array, Array]:
        """The map, and the diagonal of its Jacobian from the diagonal blocks alone."""
        hidden, slope = z[:, None], jnp.ones_like(z)[:, None]
        for index, block in enumerate(self.blocks):
            if index:
                hidden = jnp.tanh(hidden)
                slope = slope * (1 - hidden**2)
            diagonal = jnp.exp(block["log_diagonal"])
            rows, columns = (jnp.arange(self.dim * n) // n for n in diagonal.shape[1:])
            kernel = block["kernel"] * (rows[:, None] < columns)
            earlier = jnp.dot(hidden.ravel(), kernel, precision="highest") + block["bias"]
            own = jnp.einsum(
                "kdi,dio->kdo", jnp.stack([hidden, slope]), diagonal, precision="highest"
            )
            hidden, slope = own[0] + earlier.reshape(self.dim, -1), own[1]
        skip = jnp.exp(self.log_skip)
        return skip * z + hidden[:, 0], skip + slope[:, 0]
