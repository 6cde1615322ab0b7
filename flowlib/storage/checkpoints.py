"""Checkpoints: the state of a long run in one file, from which only the same run may resume.

A run is known by a checksum of its key, data and settings. Resuming under any others would give a
result that no uninterrupted call could, so that is refused.
"""

import dataclasses
import os
from pathlib import Path
from typing import Any

from flowlib.storage import format as files


def check_path(path: object) -> Path | None:
    """The path in a `checkpoint=` option."""
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError("checkpoint must be the path of a file, such as 'run.checkpoint'.")
    return None if path is None else Path(path)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Where a run is kept, and which run it is."""

    path: Path
    """The file, which need not exist yet."""
    identity: str = ""
    """A checksum of the data and settings that decide the run's course."""
    is_of_format_1: bool = False
    """Whether the run was begun under format 1. Later formats record theirs, under "begun"."""
    code: str = ""
    """The version of the code, for a run that no other version can resume."""

    @staticmethod
    def at(path: object) -> "Checkpoint | None":
        """The checkpoint for a `checkpoint=` option."""
        file = check_path(path)
        if file is None:
            return None
        try:
            saved = files.load_tree(file).tree
            return Checkpoint(file, is_of_format_1="begun" not in saved)
        except (files.FileFormatError, OSError, TypeError):
            return Checkpoint(file)  # there is no file yet, or `read` will say what is wrong

    def of(self, settings: object) -> "Checkpoint":
        """The checkpoint of a run that also has these arrays, numbers and strings."""
        return dataclasses.replace(self, identity=files.digest((self.identity, settings)))

    def read(self) -> list[Any]:
        """The list in the file, which is empty if no work has been kept yet."""
        if self.path.exists():
            try:
                saved = files.load_tree(self.path, ("tree", "simulations")).tree
            except (files.FileFormatError, IsADirectoryError):
                raise self.refusal() from None

            match saved:
                # A checkpoint with no work in it belongs to no run, and is taken over.
                case {"run": str(), "arrays": []}:
                    pass
                # So is one of `fit_sequential` that holds no simulations.
                case {"plan": str(), "theta": theta} if not len(theta):
                    pass
                case {"run": self.identity, "arrays": list(arrays)}:
                    return arrays
                case _:
                    raise self.refusal()

        self.write([])  # so that a path that cannot be written fails before any work is done
        return []

    def write(self, values: list[Any]) -> None:
        """Replace the list in the file. A crash part-way leaves the one before."""
        tree: dict[str, object] = {"run": self.identity, "arrays": values}
        if not self.is_of_format_1:
            tree["begun"] = files.FORMAT
        files.save_tree(self.path, tree, code=self.code)

    def refusal(self) -> ValueError:
        """The error for a file that holds some other run."""
        if self.code and files.written_by(self.path) not in (None, self.code):
            return ValueError(
                f"checkpoint {self.path} was written by another version of flowlib or JAX, and "
                "only that version can resume it. Finish the run there, or give another path."
            )
        return ValueError(
            f"checkpoint {self.path} was not written by a run with this key, these data, this "
            "model and these options. Pass the same ones to resume it, or give another path."
        )
