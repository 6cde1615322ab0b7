"""Saving and loading flows: one safetensors file, described by JSON in its header.

Loading imports nothing and runs nothing from the file. A description can only name classes of
`Part` that are already defined, and every size comes from an array that the file really holds.
"""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from flowlib import checks
from flowlib.files import write_atomically
from flowlib.flows import base
from flowlib.flows.parts import Part, assemble, kind_of

FORMAT = 1
MAX_BYTES = 2**31
MAX_HEADER_BYTES = 2**23
MAX_DEPTH = 100


class FileFormatError(ValueError):
    """A file that `load` cannot read, for a reason that the message names."""


def save(path: str | os.PathLike[str], flow: Part) -> None:
    """Write a flow to one file. A crash part-way leaves whatever was there before."""
    checks.instance("flow", flow, Part, "Pass the path first, then a flow such as fit.flow.")
    tensors: dict[str, np.ndarray] = {}
    description = json.dumps(_encode(flow, tensors, 0), separators=(",", ":"), allow_nan=False)
    metadata = {
        "flowlib": str(FORMAT),
        "flow": description,
        "sha256": _digest(description, tensors),
    }
    content = safetensors.numpy.save(tensors, metadata)
    _check_size("This flow", len(content), int.from_bytes(content[:8], "little"))
    write_atomically(path, content)


def load(path: str | os.PathLike[str], embedding: Any = None) -> Any:
    """Read a flow that `save` wrote.

    `embedding` is the user's own Flax network, for a conditional flow that was fitted with one.
    """
    path = Path(path)
    metadata, tensors = _read(path)
    try:
        if metadata["sha256"] != _digest(metadata["flow"], tensors):
            raise ValueError("its checksum does not match its contents")
        flow = _decode(json.loads(metadata["flow"]), tensors, 0)
        _check_runs(flow)
    except Exception as error:  # whatever a made-up description can provoke
        cause = str(error).strip().partition("\n")[0]
        raise FileFormatError(f"{path} is damaged: {cause}. Save the flow again.") from None
    return flow


def _read(path: Path) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    with path.open("rb") as file:
        start = file.read(9)
    size, header = path.stat().st_size, int.from_bytes(start[:8], "little")
    foreign = FileFormatError(f"{path} is not a flowlib file. Load one that flowlib.save wrote.")
    cut = FileFormatError(f"{path} is cut short. Copy or save it again.")
    if start[8:] != b"{":
        raise cut if len(start) < 9 and header < MAX_HEADER_BYTES else foreign
    _check_size(str(path), size, header)
    if size < 8 + header:
        raise cut
    try:
        with safetensors.safe_open(path, "numpy") as opened:
            metadata = opened.metadata() or {}
            version = metadata.get("flowlib", "")
            if not version.isdecimal() or len(version) > 9 or int(version) < 1:
                raise foreign
            if int(version) > FORMAT:
                raise FileFormatError(
                    f"{path} is from a newer version of flowlib (format {version}; this one reads "
                    f"up to {FORMAT}). Upgrade flowlib."
                )
            names = opened.keys()
            return metadata, {name: opened.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        if "incomplete" in str(error).lower():
            raise cut from None
        raise FileFormatError(f"{path} is damaged: {error}. Save the flow again.") from None


def _check_size(what: str, size: int, header: int) -> None:
    if size > MAX_BYTES or header > MAX_HEADER_BYTES:
        raise FileFormatError(
            f"{what} is past the limit for a saved flow: {MAX_BYTES >> 30} GiB, with "
            f"{MAX_HEADER_BYTES >> 20} MiB of description. Use a smaller flow."
        )


def _digest(description: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
        digest.update(tensor.tobytes())
    return digest.hexdigest()


def _encode(node: Any, tensors: dict[str, np.ndarray], depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError("flow is nested too deeply to save. Put its layers in one flat Chain.")
    if (
        node is None
        or (isinstance(node, bool | int | float | str)
        and not isinstance(node, np.generic))
    ):
        return node
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        name = str(len(tensors))
        tensors[name] = np.array(node, order="C")
        return {"tensor": name}
    if isinstance(node, tuple | list):
        items = [_encode(item, tensors, depth + 1) for item in node]
        return items if isinstance(node, tuple) else {"list": items}
    if isinstance(node, Mapping) and all(isinstance(name, str) for name in node):
        return {"dict": {name: _encode(item, tensors, depth + 1) for name, item in node.items()}}
    if isinstance(node, Part):
        names = [field.name for field in dataclasses.fields(node)]
        fields = {name: _encode(getattr(node, name), tensors, depth + 1) for name in names}
        return {"kind": kind_of(type(node)), "fields": fields}
    raise TypeError(
        f"flow holds a {type(node).__name__}, which cannot be saved. "
        "A flow's fields may hold arrays, numbers, strings, tuples, dicts and other parts."
    )


def _decode(node: Any, tensors: dict[str, np.ndarray], depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    match node:
        case list():
            return tuple(_decode(item, tensors, depth + 1) for item in node)
        case {"list": list(items)}:
            return [_decode(item, tensors, depth + 1) for item in items]
        case {"tensor": str(name)} if name in tensors:
            # Each is used once, so a small file cannot describe a large flow.
            tensor = tensors.pop(name)
            if np.isnan(tensor).any() or max(tensor.shape, default=0) > max(
                tensor.size, checks.MAX_DIM
            ):
                raise ValueError("an array holds NaN or has an impossible shape")
            return tensor
        case {"dict": dict(items)}:
            return {name: _decode(item, tensors, depth + 1) for name, item in items.items()}
        case {"kind": str(kind), "fields": dict(fields)}:
            if kind not in Part.kinds:
                raise ValueError(f"it names a class {kind[:80]!r} that is not defined here")
            if set(fields) != {field.name for field in dataclasses.fields(Part.kinds[kind])}:
                raise ValueError(f"its {kind} has the wrong fields")
            part = assemble(Part.kinds[kind], **_decode({"dict": fields}, tensors, depth))
            part.check_loaded()
            return part
        case dict():
            raise ValueError("its description is not of a flow")
    return node


def _check_runs(flow: Any) -> None:
    """Trace the flow on shapes alone, which finds any mismatch and allocates nothing."""
    if not isinstance(flow, Part):
        raise ValueError("its description is not of a flow")
    if isinstance(flow, base.Flow):
        point = jax.ShapeDtypeStruct((checks.dimension(flow.dim),), np.float32)
        x, log_det = jax.eval_shape(base.forward_point, flow, point)
        if x.shape != point.shape or log_det.shape != ():
            raise ValueError("its arrays do not fit together")
