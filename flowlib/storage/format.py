"""The file format: one safetensors file, described by JSON in its header.

A safetensors file is eight bytes that give the length of the header, the header, and then named
arrays. What is saved here is a *tree*: nested containers of parts, arrays, numbers and strings. Its
arrays become the file's, and the rest becomes its *description*:

    an array              {"tensor": its name in the file}
    a tuple               [...]
    a list                {"list": [...]}
    a dict                {"dict": {...}}
    a `Part`              {"kind": its class, "fields": {...}}
    NaN or an infinity    {"float": "nan"}, since JSON has no spelling for these
    any other scalar      itself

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
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
import safetensors
import safetensors.numpy

from flowlib.flows.parts import Part, assemble, kind_of
from flowlib.runtime import checks
from flowlib.storage.files import write_atomically

Tensors: TypeAlias = dict[str, np.ndarray]
"""A file's arrays, by their names."""

FORMAT = 3
MAX_BYTES = 2**31
MAX_HEADER_BYTES = 2**23
MAX_DEPTH = 100

# A description is kept in the header under one of these labels. Messages use the words beside it.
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
    """One of `LABELS`."""
    tree: Any
    """What was saved."""
    format: int
    """The version of the format that it was saved in."""


def save_tree(
    path: str | os.PathLike[str], tree: object, label: str = "tree", code: str = ""
) -> None:
    """Write a tree. A crash part-way leaves whatever was there before.

    Args:
        path: The file.
        tree: Nested dicts, lists and tuples of parts, arrays, numbers and strings.
        label: What it is: one of `LABELS`.
        code: The version of the code that wrote it, for a tree that no other version can use.
    """
    tensors: Tensors = {}
    description = json.dumps(_encode(tree, tensors), separators=(",", ":"), allow_nan=False)
    metadata = {"flowlib": str(FORMAT), label: description, "sha256": _digest(description, tensors)}
    if code:
        metadata["code"] = code

    size = sum(tensor.nbytes for tensor in tensors.values())
    header_size = 2 * len(description)  # with room to escape it, as a string inside JSON
    _check_size(f"This {label}", size, header_size)
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def load_tree(
    path: str | os.PathLike[str], labels: Sequence[str] = ("tree",), as_dicts: Collection[str] = ()
) -> Contents:
    """What `save_tree` wrote. Arrays come back as NumPy's, and named tuples as tuples.

    Args:
        path: The file.
        labels: The labels to accept. A message names the first as the one that was wanted.
        as_dicts: Names of classes that need no longer exist. A part of one of them comes back as a
            dict of its fields, except in a file that holds a flow alone.
    """
    metadata, tensors = _read(Path(path))
    wanted = labels[0]
    label = next((label for label in LABELS if label in metadata), wanted)
    if label not in labels:
        raise FileFormatError(f"{path} is {LABELS[label]}, not {LABELS[wanted]}.")

    with damage_reported(path, label):
        if label not in metadata or metadata.get("sha256") != _digest(metadata[label], tensors):
            raise ValueError("its checksum does not match its contents")
        description = json.loads(metadata[label])

        if label == "flow":
            _check_flow_contents(description, tensors)
            decoder = _Decoder(tensors, as_dicts=())
        else:
            # Indexing by () turns an array with no axes into a scalar, and leaves any other alone.
            decoder = _Decoder({name: tensor[()] for name, tensor in tensors.items()}, as_dicts)
        return Contents(label, decoder.decode(description), int(metadata["flowlib"]))


def written_by(path: str | os.PathLike[str]) -> str | None:
    """The `code` of a checkpoint, or its format if that is an earlier one. Otherwise None."""
    try:
        metadata, _ = _read(Path(path))
    except (FileFormatError, OSError):
        return None

    if "tree" not in metadata:
        return None
    if "code" in metadata:
        return metadata["code"]
    version = metadata["flowlib"]
    return version if int(version) < FORMAT else None


class _UnknownClass(Exception):
    """A file names a class that this process has not defined. The file may well be sound."""


@contextlib.contextmanager
def damage_reported(path: str | os.PathLike[str], label: str) -> Iterator[None]:
    """Report any error as damage to the file, since a false description can provoke any."""
    try:
        yield
    except _UnknownClass as error:
        raise FileFormatError(
            f"{path} holds a flow of the class {error}, which is not defined here. Define that "
            "class, or import its module, before you load the file."
        ) from None
    except Exception as error:
        cause = checks.first_line(error)
        raise FileFormatError(f"{path} is damaged: {cause}. Save the {label} again.") from None


def digest(tree: object) -> str:
    """A checksum of anything that `save_tree` takes."""
    tensors: Tensors = {}
    description = json.dumps(_encode(tree, tensors))
    return _digest(description, tensors)


def _read(path: Path) -> tuple[dict[str, str], Tensors]:
    """The metadata and the arrays of a file that this version of flowlib can read."""
    foreign = FileFormatError(f"{path} is not a flowlib file. Load one that flowlib.save wrote.")
    truncated = FileFormatError(f"{path} is cut short. Copy or save it again.")

    # The first nine bytes, the header's length and its opening brace, are checked before
    # safetensors sees the file. That gives plainer errors, and keeps it from reading a huge one.
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        brace = file.read(1)
    if not brace and header_size < MAX_HEADER_BYTES:
        raise truncated
    if brace != b"{":
        raise foreign

    size = path.stat().st_size
    _check_size(str(path), size, header_size)
    if size < 8 + header_size:
        raise truncated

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
            raise truncated from None
        raise FileFormatError(f"{path} is damaged: {error}. Save the flow again.") from None


def _check_size(what: str, size: int, header_size: int) -> None:
    if size > MAX_BYTES or header_size > MAX_HEADER_BYTES:
        raise FileFormatError(
            f"{what} is past the limit for a saved file: {MAX_BYTES // 2**30} GiB, with "
            f"{MAX_HEADER_BYTES // 2**20} MiB of description. Use a smaller flow, or fewer draws."
        )


def _check_flow_contents(description: object, tensors: Tensors) -> None:
    # If a list with strings in it is ever taken for an array, NumPy pads every entry to the length
    # of the longest. A small file could exhaust the memory in that way.
    leaves = jax.tree.leaves(description)
    longest = max((len(leaf) for leaf in leaves if isinstance(leaf, str)), default=0)
    if len(leaves) * longest > 2**23:
        raise ValueError("its text is too long")

    if any(np.isnan(tensor).any() for tensor in tensors.values()):
        raise ValueError("an array holds NaN")


def _digest(description: str, tensors: Tensors) -> str:
    digest = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{tensor.shape}".encode())
        digest.update(np.ascontiguousarray(tensor).data)
    return digest.hexdigest()


def _encode(node: object, tensors: Tensors, depth: int = 0) -> object:
    """The description of a tree. Its arrays are added to `tensors`."""
    if depth > MAX_DEPTH:
        raise ValueError("flow is nested too deeply to save. Put its layers in one flat Chain.")

    if isinstance(node, jax.Array | np.ndarray | np.generic):
        name = str(len(tensors))
        tensors[name] = np.asarray(node, order="C")
        return {"tensor": name}
    if isinstance(node, float) and not math.isfinite(node):
        return {"float": str(node)}
    if node is None or isinstance(node, bool | int | float | str):
        return node

    if isinstance(node, tuple | list):
        items = [_encode(item, tensors, depth + 1) for item in node]
        return items if isinstance(node, tuple) else {"list": items}
    if isinstance(node, Mapping) and all(isinstance(name, str) for name in node):
        return {"dict": {name: _encode(item, tensors, depth + 1) for name, item in node.items()}}
    if isinstance(node, Part):
        names = _saved_fields(type(node))
        fields = {name: _encode(getattr(node, name), tensors, depth + 1) for name in names}
        return {"kind": kind_of(type(node)), "fields": fields}

    raise TypeError(
        f"flow holds a {type(node).__name__}, which cannot be saved. "
        "A flow's fields may hold arrays, numbers, strings, tuples, dicts and other parts."
    )


class _Decoder(NamedTuple):
    """Turns a description back into a tree, trusting nothing that it says."""

    tensors: Tensors
    """The arrays that have not been used yet."""
    as_dicts: Collection[str]
    """As in `load_tree`."""

    def decode(self, node: object, depth: int = 0) -> object:
        if depth > MAX_DEPTH:
            raise ValueError("it is nested too deeply")

        match node:
            case list():
                return tuple(self.decode(item, depth + 1) for item in node)
            case {"list": list(items)}:
                return [self.decode(item, depth + 1) for item in items]
            case {"tensor": str(name)} if name in self.tensors:
                return self._tensor(name)
            case {"float": "nan" | "inf" | "-inf" as text}:
                return float(text)
            case {"dict": dict(entries)}:
                return self._dict(entries, depth)
            case {"kind": str(kind), "fields": dict(fields)} if kind in self.as_dicts:
                return self._dict(fields, depth)
            case {"kind": str(kind), "fields": dict(fields)}:
                return self._part(kind, fields, depth)
            case dict():
                raise ValueError("its description is not of a flow")
        return node

    def _tensor(self, name: str) -> np.ndarray:
        # Each array is used only once, so that a small file cannot describe a large flow.
        tensor = self.tensors.pop(name)
        # An empty array takes no room in the file, however long its other axes claim to be.
        if max(tensor.shape, default=0) > max(tensor.size, checks.MAX_DIM):
            raise ValueError("an array has an impossible shape")
        return tensor

    def _dict(self, entries: Mapping[str, object], depth: int) -> dict[str, object]:
        return {name: self.decode(item, depth + 1) for name, item in entries.items()}

    def _part(self, kind: str, fields: Mapping[str, object], depth: int) -> Part:
        if kind not in Part.kinds:
            raise _UnknownClass(repr(kind[:80]))
        cls = Part.kinds[kind]
        declared = dataclasses.fields(cls)

        # An older file may have fields that the class has retired, and lack any added since.
        fields = {name: value for name, value in fields.items() if name not in cls.retired}
        added = {field.name for field in declared if field.metadata.get("added")}
        if set(fields) | added != set(_saved_fields(cls)):
            raise ValueError(f"its {kind} has the wrong fields")

        absent = dict.fromkeys(field.name for field in declared)
        values = absent | self._dict(fields, depth)
        part = assemble(cls, **values)
        part.check_loaded()
        return part


def _saved_fields(cls: type[Part]) -> list[str]:
    """The fields that go in a file. One that holds a user's code does not, and loads as None."""
    return [field.name for field in dataclasses.fields(cls) if not field.metadata.get("code")]
