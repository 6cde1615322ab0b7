"""Checkpoints: the arrays of a training run in one file, which only that run may take up."""

import dataclasses
from pathlib import Path
from typing import Any, TypeVar

import jax

from flowlib import storage

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Where a run is kept, and a checksum of the data and settings that decide its course."""

    path: Path
    identity: str = ""

    def of(self, settings: Any) -> "Checkpoint":
        """The checkpoint of a run that also has these arrays, numbers and strings."""
        return Checkpoint(self.path, storage.digest((self.identity, settings)))

    def resume(self, start: T) -> T:
        """The run as it was last written, or `start` if there is no file yet."""
        if not self.path.exists():
            self.write(start)  # a path that cannot be written fails before any training
            return start
        refusal = (
            f"checkpoint {self.path} was not written by a run with this key, these data and these "
            "options. Pass the same ones to resume it, or give another path."
        )
        try:
            saved = storage.load_tree(self.path)
        except (storage.FileFormatError, IsADirectoryError):
            raise ValueError(refusal) from None
        leaves, structure = jax.tree.flatten(start)
        match saved:
            case {"run": self.identity, "arrays": list(arrays)} if len(arrays) == len(leaves):
                return jax.tree.unflatten(structure, arrays)
        raise ValueError(refusal)

    def write(self, run: Any) -> None:
        """Replace the file. A crash part-way leaves the one before."""
        storage.save_tree(self.path, {"run": self.identity, "arrays": jax.tree.leaves(run)})
