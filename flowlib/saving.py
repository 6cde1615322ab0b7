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
        _save_result(path, flow)
    elif isinstance(flow, Part):
        _save_flow(path, flow)
    else:
        _save_simulations(path, flow)


def load(
    path: str | os.PathLike[str],
    embedding: object = None,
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
    label, tree, version = _read(path)
    kind = files.LABELS[label]
    if label == "tree":
        raise files.FileFormatError(f"{path} is {kind}, not a saved flow or result.")
    if target is not None and label != "result":
        raise ValueError(f"{path} is {kind}, not a result. Leave target out.")

    if label in ("flow", "result"):
        tree = _with_field(path, tree, field)
    with files.damage_reported(path, label):
        loaded = _from_tree(label, tree, version)

    if embedding is not None or getattr(loaded, "needs_embedding", False):
        if not hasattr(loaded, "with_embedding"):
            raise ValueError(
                f"{path} is {kind} with no context. Leave embedding out; for a result, pass its "
                "model as target=."
            )
        return loaded.with_embedding(embedding)
    return loaded if target is None else loaded.with_target(target)


def _save_result(path: str | os.PathLike[str], result: Result) -> None:
    tree = stored.to_tree(result)
    # The signature stands in for the model: by it, `load` knows the right one from any other.
    signature = result.without_target().signature
    files.save_tree(path, tree | {"signature": signature}, "result")


def _save_flow(path: str | os.PathLike[str], flow: Part) -> None:
    """Makes the checks that `load` will, so that a fault shows while the flow is still at hand."""
    arrays = filter(eqx.is_array, jax.tree.leaves(flow))
    if any(np.isnan(array).any() for array in arrays):
        raise ValueError("flow holds NaN, so it could not be loaded. Fit it again.")
    _check_shapes(flow)
    files.save_tree(path, flow, "flow")


def _save_simulations(path: str | os.PathLike[str], given: object) -> None:
    # Imported late, since saving a flow or a result does not need this package.
    from flowlib.simulation import SequentialFit, Simulations

    if isinstance(given, SequentialFit):
        files.save_tree(path, given.to_tree(), "sequential")
    elif isinstance(given, Simulations):
        files.save_tree(path, given._asdict(), "simulations")
    else:
        raise TypeError(
            f"flow must be a flow, a result or a sequential fit; got a {type(given).__name__}. "
            "Pass the path first; and of a Fit, pass its .flow."
        )


def _read(path: str | os.PathLike[str]) -> files.Contents:
    # This import also defines the classes of a conditional flow, which the file may name.
    from flowlib.simulation import runs

    contents = files.load_tree(path, tuple(files.LABELS), format_2.CLASSES)
    if contents.label == "tree":
        # In format 2, a checkpoint of `fit_sequential` has the same label as any other.
        simulations = runs.in_format_2(contents.tree)
        if simulations:
            return files.Contents("simulations", simulations._asdict(), contents.format)
    return contents


def _with_field(path: str | os.PathLike[str], tree: object, module: Module | None) -> object:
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

    flow = jax.tree.map(
        lambda node: node.with_code(module) if isinstance(node, ModuleField) else node,
        flow,
        is_leaf=lambda node: isinstance(node, ModuleField),
    )
    return tree | {"flow": flow} if isinstance(tree, dict) else flow


def _from_tree(label: str, tree: Any, version: int) -> Any:
    """The object that a file's tree stands for."""
    from flowlib.simulation import SequentialFit, Simulations

    if label == "result":
        if version == 2:
            tree = format_2.to_format_3(tree)
        return stored.from_tree(tree)
    if label == "simulations":
        return Simulations(tree["theta"], tree["x"])
    if label == "sequential":
        _check_shapes(tree["flow"])
        return SequentialFit.from_tree(tree)
    _check_shapes(tree)
    return tree


def _check_shapes(flow: object) -> None:
    """Trace the flow on shapes alone, which finds any mismatch and allocates nothing."""
    if not isinstance(flow, Part):
        raise ValueError("its description is not of a flow")
    if isinstance(flow, base.Flow):
        point = jax.ShapeDtypeStruct((checks.dimension(flow.dim),), np.float32)
        x, log_det = jax.eval_shape(base.forward_point, flow, point)
        if x.shape != point.shape or log_det.shape != ():
            raise ValueError("its arrays do not fit together")
