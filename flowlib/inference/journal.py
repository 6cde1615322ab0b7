"""The checkpoint of `infer`: the results of its steps, and the question that they answer."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from flowlib.models.program import Program, digest_of
from flowlib.models.targets import posterior_of
from flowlib.storage import format as files
from flowlib.storage.checkpoints import Checkpoint
from flowlib.targets import signature
from flowlib.targets.base import Target
from flowlib.targets.traced import Traced

T = TypeVar("T")

# A journal is written at most this often, and never so often that writing takes a tenth of the run.
LEAST_INTERVAL, RUN_PER_WRITE = 2.0, 10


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
        self.checkpoint.write(self.entries)
        seconds, self.is_written = time.monotonic() - start, True
        self.due = time.monotonic() + max(LEAST_INTERVAL, RUN_PER_WRITE * seconds)


def question(target: Target) -> str:
    """A digest of all that decides a target's density, for the checkpoint of a run on it.

    Unlike a signature it needs no draws. The density at arbitrary points would not do alone: where
    the likelihood is −10¹², a change to the prior is lost in rounding. So the digest also has the
    traced equations and their data, which are the same only under the same version of JAX.
    """
    posterior = posterior_of(target)
    traced = (
        target.density if posterior is None else [posterior.model.reference, posterior.reparams]
    )
    nodes = jax.tree.leaves(traced, is_leaf=lambda node: isinstance(node, Program | Traced))
    with jax.enable_x64(True):
        parts = [_fingerprint(node) for node in nodes]

    # The equations do not show what a callback computes, but the density does.
    points = np.random.default_rng(0).uniform(-2, 2, (signature.PROBES, target.dim))
    digits = round(-np.log10(signature.tolerance_of(target))) - 1
    rounded = [f"{value:.{digits}e}" for value in signature.log_densities(target, points)]
    return files.digest((parts, rounded))


def _fingerprint(node: object) -> object:
    if isinstance(node, Program):
        return node.fingerprint()
    if isinstance(node, Traced):
        data = jax.tree.leaves((node.trace.constants, node.args))
        return [node.trace.code.digest, *map(digest_of, data)]
    return digest_of(node)
