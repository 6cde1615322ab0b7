"""`save` and `load`, for flows and results."""

import dataclasses
import os
from typing import Any

import equinox as eqx
import jax
import numpy as np

from flowlib.flows import base
from flowlib.flows.parts import Part
from flowlib.results.result import Result
from flowlib.runtime import checks
from flowlib.storage import format as files
from flowlib.storage import results
from flowlib.targets.base import Target, check_target


def save(path: str | os.PathLike[str], flow: Part | Result) -> None:
    """Write a flow or a result to one file. A crash part-way leaves whatever was there before.

    A result is kept whole, but for its model: no code is stored.
    """
    if isinstance(flow, Result):
        tree = results.to_tree(flow) | {"signature": results.signature(flow)}
        return files.save_tree(path, tree, "result")
    checks.instance("flow", flow, Part, "Pass the path first, then a result or a flow.")
    if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(flow) if eqx.is_array(leaf)):
        raise ValueError("flow holds NaN, so it could not be loaded. Fit it again.")
    _check_runs(flow)
    files.save_tree(path, flow, "flow")


def load(
    path: str | os.PathLike[str], embedding: Any = None, *, target: Target | None = None
) -> Any:
    """Read a flow or a result that `save` wrote.

    A result needs its `target` back to `extend` or `predict`. Another model, or other data, is
    refused. `embedding` is the user's own Flax network, for a conditional flow that was fitted with
    one. The file holds its weights but not its code.

        result = flowlib.load(path, target=flowlib.Target.from_numpyro(model, (x, y)))
    """
    label, tree = files.load_tree(path, ("flow", "result"))
    if label == "result":
        if embedding is not None:
            raise ValueError(f"{path} holds a result. Leave embedding out, and pass target=.")
        return _result(path, tree, target)
    if target is not None:
        raise ValueError(f"{path} holds a flow, not a result. Leave target out.")
    with files.damage_reported(path, label):
        _check_runs(tree)
    if embedding is None and not getattr(tree, "needs_embedding", False):
        return tree
    if not hasattr(tree, "with_embedding"):
        raise ValueError(f"{path} holds a flow with no context. Leave embedding out.")
    return tree.with_embedding(embedding)


def _result(path: str | os.PathLike[str], tree: Any, target: Target | None) -> Result:
    with files.damage_reported(path, "result"):
        bare = dataclasses.replace(results.from_tree(tree, None), signature=tree["signature"])
        batch = bare.unconstrained.shape[:2]
        if any(
            array.shape[:2] != batch for array in [*bare.samples.values(), *bare.stats.values()]
        ):
            raise ValueError("its arrays do not fit together")
    if target is None:
        return bare
    return results.from_tree(tree, results.matching(check_target(target), tree["signature"]))


def _check_runs(flow: Any) -> None:
    """Trace the flow on shapes alone, which finds any mismatch and allocates nothing."""
    if not isinstance(flow, Part):
        raise ValueError("its description is not of a flow")
    if isinstance(flow, base.Flow):
        point = jax.ShapeDtypeStruct((checks.dimension(flow.dim),), np.float32)
        x, log_det = jax.eval_shape(base.forward_point, flow, point)
        if x.shape != point.shape or log_det.shape != ():
            raise ValueError("its arrays do not fit together")
