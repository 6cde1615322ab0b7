"""The multilayer perceptron behind coupling layers, autoregressive layers and velocity fields."""

import itertools
from collections.abc import Sequence

import jax
import numpy as np
from flax import linen
from jax import Array

from flowlib.flows.parts import Part
from flowlib.runtime import checks
from flowlib.runtime.arrays import AnyArray

MAX_WEIGHTS = 200_000_000
MAX_WIDTH = 16_384


class Network(Part):
    """Flax dense layers with SiLU between them.

    Args:
        rng: For the starting weights.
        sizes: The number of inputs, the width of each hidden layer, and the number of outputs.
        gain: Scales the last layer's starting weights. Near 0, the output starts near 0, and so a
            flow starts near the identity.
    """

    layers: tuple[dict[str, AnyArray], ...]
    """For each layer a "kernel", which is its weight matrix shaped (in, out), and a "bias"."""

    def __init__(self, rng: np.random.Generator, sizes: Sequence[int], *, gain: float) -> None:
        check_size(count_weights(sizes))
        *hidden_shapes, last_shape = itertools.pairwise(sizes)
        hidden = [_random_layer(rng, shape, gain=1.0, bias_scale=0.3) for shape in hidden_shapes]
        last = _random_layer(rng, last_shape, gain=gain, bias_scale=0.0)
        self.layers = (*hidden, last)

    def __call__(self, x: Array, masks: Sequence[Array] | None = None) -> Array:
        """The output for one input. Where a layer's mask is False, its weight counts as zero."""
        for index, layer in enumerate(self.layers):
            if masks is not None:
                layer = {**layer, "kernel": layer["kernel"] * masks[index]}
            if index > 0:
                x = jax.nn.silu(x)
            dense = linen.Dense(layer["bias"].shape[-1], precision="highest")
            x = dense.apply({"params": layer}, x)  # type: ignore[assignment]
        return x


def normal(rng: np.random.Generator, shape: Sequence[int], scale: float) -> np.ndarray:
    """Starting weights, drawn from N(0, scale²).

    They are float32, and are promoted when a flow meets float64 points.
    """
    return np.asarray(scale * rng.standard_normal(shape), np.float32)


def count_weights(sizes: Sequence[int]) -> int:
    """The entries in the weight matrices between layers of these sizes."""
    return sum(rows * columns for rows, columns in itertools.pairwise(sizes))


def check_hidden(hidden: object) -> tuple[int, ...]:
    """The widths of hidden layers."""
    return checks.counts("hidden", hidden, most=MAX_WIDTH)


def check_size(weights: int, remedy: str = "Lower num_layers, hidden or dim.") -> None:
    """Refuse a flow too large to train, before any of it is allocated."""
    if weights > MAX_WEIGHTS:
        raise ValueError(
            f"This flow would have {weights:,} weights, past the limit of {MAX_WEIGHTS:,}. {remedy}"
        )


def _random_layer(
    rng: np.random.Generator, shape: tuple[int, int], *, gain: float, bias_scale: float
) -> dict[str, AnyArray]:
    """A dense layer that scales inputs of unit variance by about `gain`."""
    num_inputs, num_outputs = shape
    kernel = normal(rng, shape, gain / max(num_inputs, 1) ** 0.5)
    bias = normal(rng, (num_outputs,), bias_scale)
    return {"kernel": kernel, "bias": bias}
