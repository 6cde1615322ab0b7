"""The multilayer perceptron behind conditioners and velocity fields."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import linen
from jax import Array

from flowlib.flows.parts import Part
from flowlib.runtime import checks

MAX_WEIGHTS = 200_000_000


class Network(Part):
    """Flax dense layers with SiLU between them. The sizes are those of the weights."""

    layers: tuple[dict[str, Any], ...]

    def __init__(self, rng: np.random.Generator, sizes: Sequence[int], *, gain: float) -> None:
        """`gain` scales the last layer's starting weights: near 0, the output starts near 0."""
        shapes = list(itertools.pairwise(sizes))
        check_size(sum(rows * columns for rows, columns in shapes))
        self.layers = tuple(
            {
                "kernel": normal(rng, shape, (gain if last else 1.0) / max(shape[0], 1) ** 0.5),
                "bias": normal(rng, shape[1:], 0.0 if last else 0.3),
            }
            for shape, last in zip(shapes, [*[False] * (len(shapes) - 1), True], strict=True)
        )

    def __call__(self, x: Array, masks: Sequence[Array] | None = None) -> Array:
        for index, layer in enumerate(self.layers):
            if masks is not None:
                layer = {**layer, "kernel": layer["kernel"] * masks[index]}
            dense = linen.Dense(layer["bias"].shape[-1], precision="highest")
            x = dense.apply({"params": layer}, jax.nn.silu(x) if index else x)  # type: ignore[assignment]
        return x


def normal(rng: np.random.Generator, shape: Sequence[int], scale: float) -> Any:
    """Starting weights. They are float32, and are widened when a flow meets wider points."""
    return np.asarray(scale * rng.standard_normal(shape), np.float32)


def check_hidden(hidden: Any) -> tuple[int, ...]:
    """Widths of hidden layers."""
    return checks.counts("hidden", hidden, most=16_384)


def check_size(weights: int, remedy: str = "Lower num_layers, hidden or dim.") -> None:
    """Refuse a flow too large to train, before any of it is allocated."""
    if weights > MAX_WEIGHTS:
        raise ValueError(
            f"This flow would have {weights:,} weights, past the limit of {MAX_WEIGHTS:,}. {remedy}"
        )
