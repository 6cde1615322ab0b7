"""Checkpoints: the state of a long run in one file, which only that run may take up."""

import dataclasses
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax

from flowlib.storage import format as files

T = TypeVar("T")

# A journal is written at most this often, and never so often that writing takes a tenth of the run.
LEAST_INTERVAL, RUN_PER_WRITE = 2.0, 10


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

    def resume(self, start: T) -> T:
        """The run as it was last written, or `start` if there is no file yet."""
        leaves, structure = jax.tree.flatten(start)
        if len(arrays := self.read() or leaves) != len(leaves):
            raise self._refusal()
        return jax.tree.unflatten(structure, arrays)

    def write(self, run: Any) -> None:
        """Replace the file. A crash part-way leaves the one before."""
        self.write_list(jax.tree.leaves(run))

    def read(self) -> list[Any]:
        """The list in the file, which is empty if no work has been kept yet.

        A checkpoint with nothing in it belongs to no run, and is taken over.
        """
        if self.path.exists():
            try:
                saved = files.load_tree(self.path, ("tree", "simulations")).tree
            except (files.FileFormatError, IsADirectoryError):
                raise self._refusal() from None
            match saved:
                case {"run": str(), "arrays": []}:
                    pass
                case {"plan": str(), "theta": theta} if not len(theta):  # one of fit_sequential
                    pass
                case {"run": self.identity, "arrays": list(arrays)}:
                    return arrays
                case _:
                    raise self._refusal()
        self.write_list([])  # a path that cannot be written fails before any work
        return []

    def write_list(self, values: list[Any]) -> None:
        mark = {} if self.is_of_format_1 else {"begun": files.FORMAT}
        files.save_tree(self.path, {"run": self.identity, "arrays": values, **mark}, code=self.code)

    def _refusal(self) -> ValueError:
        if self.code and files.written_by(self.path) not in (None, self.code):
            return ValueError(
                f"checkpoint {self.path} was written by another version of flowlib or JAX, and "
                "only that version can resume it. Finish the run there, or give another path."
            )
        return ValueError(
            f"checkpoint {self.path} was not written by a run with this key, these data, this "
            "model and these options. Pass the same ones to resume it, or give another path."
        )


class Journal:
    """The results of a run's steps, in order. A resumed run reads those that were finished.

    A long step can have steps of its own inside it. They are kept until it ends, and then its own
    result takes their place.

    Args:
        checkpoint: Where the results are kept. With none, steps are simply run.
        free_steps: How many of the first steps are not worth a file that would block another run.
    """

    def __init__(self, checkpoint: Checkpoint | None = None, free_steps: int = 0) -> None:
        self.checkpoint, self.free_steps = checkpoint, free_steps
        self.entries: list[tuple[int, Any]] = [] if checkpoint is None else checkpoint.read()
        """How deep each step lies among other steps, and its result."""
        self.position, self.depth = 0, 0
        self.is_written, self.due = True, 0.0

    def once(self, step: Callable[[], T]) -> T:
        """The result of the next step, which must be something that a file can hold."""
        if self.checkpoint is None:
            return step()
        start = self.position
        is_finished = start < len(self.entries) and self.entries[start][0] == self.depth
        if not is_finished:
            self.depth += 1
            result = step()
            self.depth -= 1
            self.entries[start:] = [(self.depth, result)]
            self.is_written = False
            if time.monotonic() >= self.due:
                self.write()
        self.position = start + 1
        return self.entries[start][1]

    def write(self) -> None:
        """Write any results that are not in the file yet."""
        if self.checkpoint is None or self.is_written or len(self.entries) <= self.free_steps:
            return
        start = time.monotonic()
        self.checkpoint.write_list(self.entries)
        seconds, self.is_written = time.monotonic() - start, True
        self.due = time.monotonic() + max(LEAST_INTERVAL, RUN_PER_WRITE * seconds)
