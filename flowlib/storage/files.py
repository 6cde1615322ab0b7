"""Writing a file so that a crash leaves either the old one or the new one."""

import contextlib
import os
import secrets
import shutil
import sys
from pathlib import Path
from typing import BinaryIO

DRAFTS = "." + "[0-9a-f]" * 16 + ".part"


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write beside `path`, flush to disk, then rename over it.

    A process that is killed part-way leaves its draft, which the next write to that folder removes.
    """
    path = Path(path).resolve()  # through a symbolic link, not over it
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it first.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the path of a file.")
    _remove_abandoned(path.parent)
    while not _try_writing(path, content):
        continue


def _try_writing(path: Path, content: bytes) -> bool:
    """False if another writer took the draft for an abandoned one, while it was still free."""
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            _claim(file)
            if path.is_file():
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (FileNotFoundError, BlockingIOError):
        if not path.parent.is_dir():
            raise
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True


def _remove_abandoned(folder: Path) -> None:
    for draft in folder.glob(DRAFTS):
        with contextlib.suppress(OSError):  # its writer is alive
            with draft.open("rb") as file:
                if not _claim(file):
                    continue
            draft.unlink()


def _claim(file: BinaryIO) -> bool:
    """Hold a file until it is closed, or this process dies. False if the disk has no locks."""
    if sys.platform == "win32":  # there a file that is open cannot be removed
        return True
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True
