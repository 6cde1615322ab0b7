"""Checkpoints: the state of a long run in one file, which only that run may take up."""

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
    """Where a run is kept, and a checksum of the data and settings that decide its course."""

    path: Path
    identity: str = ""
    is_of_format_1: bool = False
    """Whether the run was begun under format 1, whose files have no mark of when they were."""
    code: str = ""
    """The version of the code, for a run that no other version can resume."""

    @staticmethod
    def at(path: Any) -> "Checkpoint | None":
        """The checkpoint for a `checkpoint=` option."""
        if (path := check_path(path)) is None:
            return None
        try:
            return Checkpoint(path, is_of_format_1="begun" not in files.load_tree(path).tree)
        except (files.FileFormatError, OSError, TypeError):  # `read` says what is wrong with it
            return Checkpoint(path)

    def of(self, settings: Any) -> "Checkpoint":
        """The checkpoint of a run that also has these arrays, numbers and strings."""
        return dataclasses.replace(self, identity=files.digest((self.identity, settings)))

    def read(self) -> list[Any]:
        """The list in the file, which is empty if no work has been kept yet.

        A checkpoint with nothing in it belongs to no run, and is taken over.
        """
        if self.path.exists():
            try:
                saved = files.load_tree(self.path, ("tree", "simulations")).tree
            except (files.FileFormatError, IsADirectoryError):
                raise self.refusal() from None
            match saved:
                case {"run": str(), "arrays": []}:
                    pass
                case {"plan": str(), "theta": theta} if not len(theta):  # one of fit_sequential
                    pass
                case {"run": self.identity, "arrays": list(arrays)}:
                    return arrays
                case _:
                    raise self.refusal()
        self.write([])  # a path that cannot be written fails before any work
        return []

    def write(self, values: list[Any]) -> None:
        """Replace the list in the file. A crash part-way leaves the one before."""
        mark = {} if self.is_of_format_1 else {"begun": files.FORMAT}
        files.save_tree(self.path, {"run": self.identity, "arrays": values, **mark}, code=self.code)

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
