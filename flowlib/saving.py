"""`save` and `load`, for flows, results and simulations."""

import os
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np

from flowlib.flows import base
from flowlib.flows.modules import Module, ModuleField
from flowlib.flows.parts import Part, parts_of
from flowlib.results import format_2, stored
from flowlib.results.result import Result
from flowlib.runtime import checks
from flowlib.storage import format as files
from flowlib.targets.base import Target

if TYPE_CHECKING:
    from flowlib.simulation import SequentialFit, Simulations


def save(path: str | os.PathLike[str], flow: "Part | Result | SequentialFit | Simulations") -> None:
    """Write one file. A crash part-way leaves whatever was there before.

    Args:
        path: The file.
        flow: A flow; a result, which is kept whole but for its model, since no code is stored; a
            sequential fit, with all of its simulations; or simulations alone.
    """
    if isinstance(flow, Result):
        tree = stored.to_tree(flow) | {"signature": flow.without_target().signature}
        return files.save_tree(path, tree, "result")
    if not isinstance(flow, Part):
        return _save_simulations(path, flow)
    if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(flow) if eqx.is_array(leaf)):
        raise ValueError("flow holds NaN, so it could not be loaded. Fit it again.")
    _check_runs(flow)
    files.save_tree(path, flow, "flow")


def load(
    path: str | os.PathLike[str],
    embedding: Any = None,
    *,
    field: Module | None = None,
    target: Target | None = None,
) -> Any:
    """Read what `save` wrote, or the simulations in a checkpoint of `fit_sequential`.

        result = flowlib.load(path, target=flowlib.Target.from_numpyro(model, (x, y)))

    Args:
        path: The file.
        embedding: The user's own Flax network, for a conditional flow that was fitted with one.
            The file holds its weights but not its code.
        field: Likewise, the user's own module that is the field of a continuous flow.
        target: The model of a result, which it needs to `extend` or `predict`. Another model, or
            other data, is refused.
    """
    from flowlib.simulation import runs  # which also defines the classes of a conditional flow

    contents = files.load_tree(path, tuple(files.LABELS), format_2.CLASSES)
    if contents.label == "tree" and (simulations := runs.in_format_2(contents.tree)):
        contents = files.Contents("simulations", simulations._asdict(), contents.format)
    kind = files.LABELS[contents.label]
    if contents.label == "tree":
        raise files.FileFormatError(f"{path} is {kind}, not a saved flow or result.")
    if target is not None and contents.label != "result":
        raise ValueError(f"{path} is {kind}, not a result. Leave target out.")
    if contents.label in ("flow", "result"):
        contents = contents._replace(tree=_with_field(path, contents.tree, field))
    with files.damage_reported(path, contents.label):
        found = _from_contents(contents)
    if embedding is not None or getattr(found, "needs_embedding", False):
        if not hasattr(found, "with_embedding"):
            raise ValueError(
                f"{path} is {kind} with no context. Leave embedding out; for a result, pass its "
                "model as target=."
            )
        return found.with_embedding(embedding)
    return found if target is None else found.with_target(target)


def _save_simulations(path: str | os.PathLike[str], given: object) -> None:
    from flowlib.simulation import SequentialFit, Simulations  # which no flow or result needs

    if isinstance(given, SequentialFit):
        files.save_tree(path, given.to_tree(), "sequential")
    elif isinstance(given, Simulations):
        files.save_tree(path, given._asdict(), "simulations")
    else:
        raise TypeError(
            f"flow must be a flow, a result or a sequential fit; got a {type(given).__name__}. "
            "Pass the path first; and of a Fit, pass its .flow."
        )


def _with_field(path: str | os.PathLike[str], tree: Any, module: Module | None) -> Any:
    """A file's flow or result, with the code of any field that is a module of the user's own."""
    flow = tree.get("flow") if isinstance(tree, dict) else tree
    if not parts_of(flow, ModuleField):
        if module is not None:
            raise ValueError(f"{path} holds no field of your own. Leave field out.")
        return tree
    if module is None:
        raise ValueError(
            f"The flow in {path} has a module of your own as its field, whose code a file cannot "
            "hold. Pass that module: flowlib.load(path, field=module)."
        )
    whole = jax.tree.map(
        lambda node: node.with_code(module) if isinstance(node, ModuleField) else node,
        flow,
        is_leaf=lambda node: isinstance(node, ModuleField),
    )
    return tree | {"flow": whole} if isinstance(tree, dict) else whole


def _from_contents(contents: files.Contents) -> Any:
    from flowlib.simulation import SequentialFit, Simulations

    label, tree, version = contents
    if label == "result":
        return stored.from_tree(format_2.to_format_3(tree) if version == 2 else tree)
    if label == "simulations":
        return Simulations(tree["theta"], tree["x"])
    if label == "sequential":
        _check_runs(tree["flow"])
        return SequentialFit.from_tree(tree)
    _check_runs(tree)
    return tree


def _check_runs(flow: Any) -> None:
    """Trace the flow on shapes alone, which finds any mismatch and allocates nothing."""
    if not isinstance(flow, Part):
        raise ValueError("its description is not of a flow")
    if isinstance(flow, base.Flow):
        point = jax.ShapeDtypeStruct((checks.dimension(flow.dim),), np.float32)
        x, log_det = jax.eval_shape(base.forward_point, flow, point)
        if x.shape != point.shape or log_det.shape != ():
            raise ValueError("its arrays do not fit together")
