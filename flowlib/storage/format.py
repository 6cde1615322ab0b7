"""The file format: one safetensors file, described by JSON in its header.

Loading imports nothing and runs nothing from the file. A description can only name classes of
`Part` that are already defined, and every size comes from an array that the file really holds.
"""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy

from flowlib.flows.parts import Part, assemble, kind_of
from flowlib.runtime import checks
from flowlib.storage.files import write_atomically

FORMAT = 3
MAX_BYTES = 2**31
MAX_HEADER_BYTES = 2**23
MAX_DEPTH = 100
LABELS = {
    "flow": "a saved flow",
    "result": "a saved result",
    "sequential": "a saved sequential fit",
    "simulations": "a file of simulations",
    "tree": "a checkpoint or a cache entry",
}


class FileFormatError(ValueError):
    """A file that `load` cannot read, for a reason that the message names."""


class Contents(NamedTuple):
    """What a file holds."""

    label: str
    tree: Any
    format: int


def save_tree(path: str | os.PathLike[str], tree: Any, label: str = "tree", code: str = "") -> None:
    """Write nested dicts, lists and tuples of parts, arrays, numbers and strings, atomically.

    `code` names the version that wrote the tree, for one that no other version can use.
    """
    tensors: dict[str, np.ndarray] = {}
    description = json.dumps(_encode(tree, tensors, 0), separators=(",", ":"), allow_nan=False)
    metadata = {"flowlib": str(FORMAT), label: description, "sha256": _digest(description, tensors)}
    if code:
        metadata["code"] = code
    _check_size(f"This {label}", sum(t.nbytes for t in tensors.values()), 2 * len(description))
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def load_tree(
    path: str | os.PathLike[str], labels: Sequence[str] = ("tree",), as_dicts: Collection[str] = ()
) -> Contents:
    """What `save_tree` wrote under one of these labels.

    Arrays come back as NumPy's, and named tuples as tuples. A part of one of the classes `as_dicts`
    comes back as a dict of its fields, so those classes need no longer exist.
    """
    metadata, tensors = _read(Path(path))
    label = next((label for label in LABELS if label in metadata), labels[0])
    if label not in labels:
        raise FileFormatError(f"{path} is {LABELS[label]}, not {LABELS[labels[0]]}.")
    with damage_reported(path, label):
        if label not in metadata or metadata.get("sha256") != _digest(metadata[label], tensors):
            raise ValueError("its checksum does not match its contents")
        description = json.loads(metadata[label])
        if label == "flow":
            _check_text(description)
            if any(np.isnan(tensor).any() for tensor in tensors.values()):
                raise ValueError("an array holds NaN")
        else:
            tensors = {name: tensor[()] for name, tensor in tensors.items()}
        tree = _decode(description, tensors, 0, () if label == "flow" else as_dicts)
        return Contents(label, tree, int(metadata["flowlib"]))


def written_by(path: str | os.PathLike[str]) -> str | None:
    """The `code` of a checkpoint, or its format if that is an earlier one. Otherwise None."""
    try:
        metadata, _ = _read(Path(path))
    except (FileFormatError, OSError):
        return None
    earlier = metadata["flowlib"] if int(metadata["flowlib"]) < FORMAT else None
    return metadata.get("code", earlier) if "tree" in metadata else None


@contextlib.contextmanager
def damage_reported(path: str | os.PathLike[str], label: str) -> Iterator[None]:
    """Report any error as damage to the file, whatever a made-up description has provoked."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise FileFormatError(f"{path} is damaged: {cause}. Save the {label} again.") from None


def digest(tree: Any) -> str:
    """A checksum of anything that `save_tree` takes."""
    tensors: dict[str, np.ndarray] = {}
    return _digest(json.dumps(_encode(tree, tensors, 0)), tensors)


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
            f"{what} is past the limit for a saved file: {MAX_BYTES >> 30} GiB, with "
            f"{MAX_HEADER_BYTES >> 20} MiB of description. Use a smaller flow, or fewer draws."
        )


def _digest(description: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
        digest.update(np.ascontiguousarray(tensor).data)
    return digest.hexdigest()


def _encode(node: Any, tensors: dict[str, np.ndarray], depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError("flow is nested too deeply to save. Put its layers in one flat Chain.")
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        name = str(len(tensors))
        tensors[name] = np.asarray(node, order="C")
        return {"tensor": name}
    if isinstance(node, float) and not math.isfinite(node):
        return {"float": str(node)}  # JSON has no spelling for these
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if isinstance(node, tuple | list):
        items = [_encode(item, tensors, depth + 1) for item in node]
        return items if isinstance(node, tuple) else {"list": items}
    if isinstance(node, Mapping) and all(isinstance(name, str) for name in node):
        return {"dict": {name: _encode(item, tensors, depth + 1) for name, item in node.items()}}
    if isinstance(node, Part):
        fields = {name: _encode(getattr(node, name), tensors, depth + 1) for name in _saved(node)}
        return {"kind": kind_of(type(node)), "fields": fields}
    raise TypeError(
        f"flow holds a {type(node).__name__}, which cannot be saved. "
        "A flow's fields may hold arrays, numbers, strings, tuples, dicts and other parts."
    )


def _decode(
    node: Any, tensors: dict[str, np.ndarray], depth: int, as_dicts: Collection[str]
) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    match node:
        case list():
            return tuple(_decode(item, tensors, depth + 1, as_dicts) for item in node)
        case {"list": list(items)}:
            return [_decode(item, tensors, depth + 1, as_dicts) for item in items]
        case {"tensor": str(name)} if name in tensors:
            # Each is used once, so a small file cannot describe a large flow.
            tensor = tensors.pop(name)
            if max(tensor.shape, default=0) > max(tensor.size, checks.MAX_DIM):
                raise ValueError("an array has an impossible shape")
            return tensor
        case {"float": "nan" | "inf" | "-inf" as text}:
            return float(text)
        case {"dict": dict(items)}:
            return {
                name: _decode(item, tensors, depth + 1, as_dicts) for name, item in items.items()
            }
        case {"kind": str(kind), "fields": dict(fields)} if kind in as_dicts:
            return _decode({"dict": fields}, tensors, depth, as_dicts)
        case {"kind": str(kind), "fields": dict(fields)}:
            if kind not in Part.kinds:
                raise ValueError(f"it names a class {kind[:80]!r} that is not defined here")
            cls = Part.kinds[kind]
            fields = {name: value for name, value in fields.items() if name not in cls.retired}
            later = {own.name for own in dataclasses.fields(cls) if own.metadata.get("added")}
            if set(fields) | later != set(_saved(cls)):
                raise ValueError(f"its {kind} has the wrong fields")
            empty = dict.fromkeys(field.name for field in dataclasses.fields(cls))
            part = assemble(cls, **empty | _decode({"dict": fields}, tensors, depth, as_dicts))
            part.check_loaded()
            return part
        case dict():
            raise ValueError("its description is not of a flow")
    return node


def _saved(part: Any) -> list[str]:
    """The fields that go in a file. One that holds a user's code does not, and loads as None."""
    return [field.name for field in dataclasses.fields(part) if not field.metadata.get("code")]


def _check_text(description: Any) -> None:
    """Where a list stands for an array, NumPy pads each entry to the length of the longest."""
    leaves = jax.tree.leaves(description)
    longest = max((len(leaf) for leaf in leaves if isinstance(leaf, str)), default=0)
    if len(leaves) * longest > 2**23:
        raise ValueError("its text is too long")
