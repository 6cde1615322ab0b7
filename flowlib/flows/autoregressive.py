"""Inverse autoregressive flows and block neural autoregressive flows.

In both, output i of a layer depends only on inputs 1 to i. So the Jacobian is triangular, and its
determinant is the product of its diagonal. Both take one pass from z to x, and one pass per
coordinate from x to z. Each layer reverses its output, so that the next one takes the coordinates
in the opposite order.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowlib.flows import roots
from flowlib.flows.base import Flow
from flowlib.flows.compose import Stack, check_num_layers
from flowlib.flows.network import Network, check_hidden, check_size, count_weights, normal
from flowlib.runtime import checks
from flowlib.runtime.arrays import AnyArray

MAX_LOG_SCALE = 3.0  # of one IAF layer


def iaf(key: Array, dim: int, *, num_layers: int = 4, hidden: Sequence[int] | None = None) -> Flow:
    """An untrained inverse autoregressive flow (Kingma et al. 2016, arXiv:1606.04934).

    In each layer, xᵢ = mᵢ(z₁…zᵢ₋₁) + exp(sᵢ(z₁…zᵢ₋₁)) zᵢ, where m and s are a network's outputs.

        flow = flows.iaf(key, 2, num_layers=8, hidden=(16, 16))

    Args:
        key: For the starting weights.
        dim: The number of coordinates.
        num_layers: The number of autoregressive layers.
        hidden: The widths of each network's hidden layers; by default two of max(32, dim).
    """
    rng = checks.generator(key)
    dim = checks.dimension(dim)
    num_layers = check_num_layers(num_layers)
    if hidden is None:
        hidden = (max(32, dim),) * 2
    sizes = (dim, *check_hidden(hidden), 2 * dim)
    check_size(num_layers * (2 * dim**2 + count_weights(sizes)))

    def random_layer() -> IAFLayer:
        network = Network(rng, sizes, gain=0.1)
        return IAFLayer(network, skip=normal(rng, (dim, 2 * dim), 0.0))

    return Stack([random_layer() for _ in range(num_layers)])


def bnaf(key: Array, dim: int, *, num_layers: int = 2, hidden: Sequence[int] | None = None) -> Flow:
    """An untrained block neural autoregressive flow (De Cao et al. 2019, arXiv:1904.04676).

    In each layer, xᵢ = aᵢ zᵢ + fᵢ(z₁…zᵢ), where aᵢ > 0 and f is a bounded network whose output i
    increases in zᵢ. The linear term makes each layer onto ℝᵈ, with normal tails.

        flow = flows.bnaf(key, 2, num_layers=4, hidden=(16, 16))

    Args:
        key: For the starting weights.
        dim: The number of coordinates.
        num_layers: The number of autoregressive layers.
        hidden: The units per coordinate in each network's hidden layers; by default (8, 8), and
            fewer above 32 dimensions.
    """
    rng = checks.generator(key)
    dim = checks.dimension(dim)
    num_layers = check_num_layers(num_layers)
    if hidden is None:
        hidden = (int(np.clip(256 // dim, 1, 8)),) * 2
    sizes = (1, *check_hidden(hidden), 1)
    check_size(num_layers * dim**2 * count_weights(sizes))

    # Random biases make a layer asymmetric. With no other layer to correct that, a fit drops modes.
    first_bias_scale = 0.3 if num_layers == 1 else 1.0

    def random_block(num_inputs: int, num_outputs: int) -> dict[str, AnyArray]:
        if num_outputs == 1:
            bias_scale = 0.0
        elif num_inputs == 1:
            bias_scale = first_bias_scale
        else:
            bias_scale = first_bias_scale * 0.3

        kernel_scale = 0.3 / (dim * num_inputs) ** 0.5
        kernel = normal(rng, (dim * num_inputs, dim * num_outputs), kernel_scale)
        # Positive weights add up without cancelling, so they start near 1 / num_inputs.
        log_diagonal = normal(rng, (dim, num_inputs, num_outputs), 0.5)
        log_diagonal = log_diagonal - np.log(np.float32(num_inputs))
        bias = normal(rng, (dim * num_outputs,), bias_scale)
        return {"kernel": kernel, "log_diagonal": log_diagonal, "bias": bias}

    def random_layer() -> BNAFLayer:
        blocks = tuple(random_block(*shape) for shape in itertools.pairwise(sizes))
        return BNAFLayer(blocks, log_skip=np.full(dim, -0.7, np.float32))

    return Stack([random_layer() for _ in range(num_layers)])


class IAFLayer(Flow):
    """xᵢ = mᵢ(z₁…zᵢ₋₁) + exp(sᵢ(z₁…zᵢ₋₁)) zᵢ, and then x is reversed."""

    network: Network
    """From z to every m and then every s. It is masked when it is called."""
    skip: AnyArray
    """A matrix shaped (dim, 2 dim), likewise masked, that adds a linear term to those outputs."""

    @property
    def dim(self) -> int:
        return self.skip.shape[-2]

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        shift, log_scale = self._shift_and_log_scale(z)
        x = shift + jnp.exp(log_scale) * z
        return x[::-1], log_scale.sum()

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        def solve_coordinate(z: Array, index: Array) -> tuple[Array, Array]:
            """Fill in z[index], given the coordinates before it."""
            shifts, log_scales = self._shift_and_log_scale(z)
            shift = shifts[index]
            log_scale = log_scales[index]
            value = (x[-1 - index] - shift) * jnp.exp(-log_scale)  # x is reversed
            return z.at[index].set(value), log_scale

        z, log_scales = jax.lax.scan(solve_coordinate, jnp.zeros_like(x), jnp.arange(self.dim))
        return z, -log_scales.sum()

    def _shift_and_log_scale(self, z: Array) -> tuple[Array, Array]:
        # Each unit has a degree, and one of degree k may depend on the coordinates up to k. So a
        # weight is kept only if it leads to a unit of no lower degree (Germain et al. 2015, MADE).
        input_degrees = jnp.arange(self.dim)
        output_degrees = jnp.tile(input_degrees, 2) - 1
        widths = [layer["bias"].shape[-1] for layer in self.network.layers[:-1]]
        hidden_degrees = [jnp.arange(width) * (self.dim - 1) // width for width in widths]
        degrees = [input_degrees, *hidden_degrees, output_degrees]
        masks = [before[:, None] <= after for before, after in itertools.pairwise(degrees)]

        skip_mask = input_degrees[:, None] <= output_degrees
        linear = jnp.dot(z, self.skip * skip_mask, precision="highest")

        # Adam moves every weight about as far, so a sum over many of them is scaled down.
        outputs = self.network(z, masks) + linear / max(1, self.dim / 16)
        shift, raw_log_scale = jnp.split(outputs, 2)
        return shift, MAX_LOG_SCALE * jnp.tanh(raw_log_scale / MAX_LOG_SCALE)


class BNAFLayer(Flow):
    """xᵢ = exp(log_skipᵢ) zᵢ + fᵢ(z₁…zᵢ), and then x is reversed.

    f is a tanh network in which each coordinate has its own group of units. The weights within a
    group are positive, so fᵢ increases in zᵢ. Those from the groups of earlier coordinates are
    free, and those from later ones are zero.
    """

    blocks: tuple[dict[str, AnyArray], ...]
    """For each layer of f: the "kernel" between groups, shaped (dim · in, dim · out); the
    "log_diagonal" of the weights within groups, shaped (dim, in, out); and the "bias"."""
    log_skip: AnyArray
    """The log slope of each coordinate's linear term."""

    @property
    def dim(self) -> int:
        return self.log_skip.shape[-1]

    def forward_point(self, z: Array) -> tuple[Array, Array]:
        x, slopes = self._map_and_slopes(z)
        return x[::-1], jnp.log(slopes).sum()

    def inverse_point(self, x: Array) -> tuple[Array, Array]:
        x = x[::-1]
        low, high = self._bracket(x)

        def residual(z: Array) -> Array:
            image, _ = self._map_and_slopes(z)
            return image - x

        def solve_coordinate(index: Array, z: Array) -> Array:
            """Fill in z[index], given the coordinates before it."""

            def coordinate_residual(value: Array) -> Array:
                return residual(z.at[index].set(value))[index]

            root = roots.bracketed(coordinate_residual, low[index], high[index])
            return z.at[index].set(root)

        def solve() -> Array:
            return jax.lax.fori_loop(0, self.dim, solve_coordinate, jnp.zeros_like(x))

        z = roots.implicit(residual, x, solve)
        _, log_det = self.forward_point(z)
        return z, -log_det

    def _bracket(self, x: Array) -> tuple[Array, Array]:
        """Bounds on the z that maps to x.

        The last hidden units lie in (−1, 1). So f differs from its last bias by at most the sum
        of the sizes of its last weights, and the linear term makes up the rest of x.
        """
        last = self.blocks[-1]
        between_groups = jnp.abs(last["kernel"]).sum(0)
        within_groups = jnp.exp(last["log_diagonal"]).sum((1, 2))
        largest = between_groups + within_groups

        def z_at(offset: Array) -> Array:
            return (x - last["bias"] + offset) * jnp.exp(-self.log_skip)

        return z_at(-largest), z_at(largest)

    def _map_and_slopes(self, z: Array) -> tuple[Array, Array]:
        """x before it is reversed, and each ∂xᵢ/∂zᵢ.

        zᵢ reaches xᵢ only through group i. So the chain rule needs only the weights within groups,
        and the slopes are carried through the network beside the values.
        """
        hidden = z[:, None]  # shaped (dim, units in a group)
        slope = jnp.ones_like(z)[:, None]
        for index, block in enumerate(self.blocks):
            if index > 0:
                hidden = jnp.tanh(hidden)
                slope = slope * (1 - hidden**2)

            diagonal = jnp.exp(block["log_diagonal"])
            _, num_inputs, num_outputs = diagonal.shape
            input_groups = jnp.arange(self.dim * num_inputs) // num_inputs
            output_groups = jnp.arange(self.dim * num_outputs) // num_outputs
            kernel = block["kernel"] * (input_groups[:, None] < output_groups)
            from_earlier = jnp.dot(hidden.ravel(), kernel, precision="highest") + block["bias"]

            # One product takes both the values and the slopes through the weights within groups.
            both = jnp.stack([hidden, slope])
            both = jnp.einsum("kdi,dio->kdo", both, diagonal, precision="highest")
            hidden = both[0] + from_earlier.reshape(self.dim, -1)
            slope = both[1]

        skip = jnp.exp(self.log_skip)
        return skip * z + hidden[:, 0], skip + slope[:, 0]
