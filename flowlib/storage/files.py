"""Writing a file so that a crash leaves either the old one or the new one.

The content goes to a *draft*, a temporary file in the same folder, which is then renamed. A process
that is killed part-way leaves its draft behind, and the next write to that folder removes it. A
writer locks its draft, which is how a draft in use is told from an abandoned one.
"""

import contextlib
import os
import secrets
import shutil
import sys
from pathlib import Path
from typing import BinaryIO

DRAFTS = "." + "[0-9a-f]" * 16 + ".part"  # the pattern of their names


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write beside `path`, flush to disk, then rename over it."""
    path = Path(path).resolve()  # to write through a symbolic link, and not replace the link
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it first.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the path of a file.")

    _remove_abandoned(path.parent)
    while not _try_writing(path, content):
        continue


def _try_writing(path: Path, content: bytes) -> bool:
    """Whether the file was written.

    A draft is unlocked for a moment after it is created, and again before it is renamed. Another
    writer may then take it for an abandoned one and remove it.
    """
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            _lock(file)
            if path.is_file():
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (FileNotFoundError, BlockingIOError):
        if not path.parent.is_dir():  # the folder itself has gone, so trying again is no use
            raise
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True


def _remove_abandoned(folder: Path) -> None:
    for draft in folder.glob(DRAFTS):
        with contextlib.suppress(OSError):  # which `_lock` raises if the draft's writer is alive
            with draft.open("rb") as file:
                is_abandoned = _lock(file)
            if is_abandoned:
                draft.unlink()


def _lock(file: BinaryIO) -> bool:
    """Lock a file until it is closed, or this process dies. False if the disk has no locks.

    Raises BlockingIOError if another writer holds the lock.
    """
    if sys.platform == "win32":  # there a file that is open cannot be removed anyway
        return True
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True
