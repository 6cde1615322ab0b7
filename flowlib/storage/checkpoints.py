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


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Where a run is kept, and a checksum of the data and settings that decide its course."""

    path: Path
    identity: str = ""
    is_of_format_1: bool = False
    """Whether the run was begun under format 1, whose files have no mark of when they were."""

    @staticmethod
    def at(path: Any) -> "Checkpoint | None":
        """The checkpoint for a `checkpoint=` option."""
        if not isinstance(path, str | os.PathLike | None):
            raise TypeError("checkpoint must be the path of a file, such as 'run.checkpoint'.")
        if path is None:
            return None
        try:
            return Checkpoint(Path(path), is_of_format_1="begun" not in files.load_tree(path)[1])
        except (files.FileFormatError, OSError, TypeError):  # `read` says what is wrong with it
            return Checkpoint(Path(path))

    def of(self, settings: Any) -> "Checkpoint":
        """The checkpoint of a run that also has these arrays, numbers and strings."""
        return dataclasses.replace(self, identity=files.digest((self.identity, settings)))

    def resume(self, start: T) -> T:
        """The run as it was last written, or `start` if there is no file yet."""
        leaves, structure = jax.tree.flatten(start)
        if len(arrays := self.read(leaves)) != len(leaves):
            raise self._refusal()
        return jax.tree.unflatten(structure, arrays)

    def write(self, run: Any) -> None:
        """Replace the file. A crash part-way leaves the one before."""
        self.write_list(jax.tree.leaves(run))

    def read(self, start: list[Any]) -> list[Any]:
        """The list in the file, or `start` if there is no file yet."""
        if not self.path.exists():
            self.write_list(start)  # a path that cannot be written fails before any work
            return start
        try:
            _, saved = files.load_tree(self.path)
        except (files.FileFormatError, IsADirectoryError):
            raise self._refusal() from None
        match saved:
            case {"run": self.identity, "arrays": list(arrays)}:
                return arrays
        raise self._refusal()

    def write_list(self, values: list[Any]) -> None:
        mark = {} if self.is_of_format_1 else {"begun": files.FORMAT}
        files.save_tree(self.path, {"run": self.identity, "arrays": values, **mark})

    def _refusal(self) -> ValueError:
        return ValueError(
            f"checkpoint {self.path} was not written by a run with this key, these data and these "
            "options. Pass the same ones to resume it, or give another path."
        )


class Journal:
    """The results of a run's steps, in order. A resumed run reads those that were finished."""

    def __init__(self, checkpoint: Checkpoint | None = None) -> None:
        self.checkpoint, self.taken, self.due = checkpoint, 0, 0.0
        self.results = [] if checkpoint is None else checkpoint.read([])
        self.written = len(self.results)

    def once(self, step: Callable[[], T]) -> T:
        """The result of the next step, which must be something that a file can hold."""
        if self.checkpoint is None:
            return step()
        if self.taken == len(self.results):
            self.results.append(step())
            if time.monotonic() >= self.due:
                self.write()
        self.taken += 1
        return self.results[self.taken - 1]

    def write(self) -> None:
        """Write any results that are not in the file yet."""
        if self.checkpoint is not None and self.written < len(self.results):
            start = time.monotonic()
            self.checkpoint.write_list(self.results)
            seconds, self.written = time.monotonic() - start, len(self.results)
            self.due = time.monotonic() + max(LEAST_INTERVAL, RUN_PER_WRITE * seconds)
