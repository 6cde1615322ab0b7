"""Telling one version of flowlib from another, where a file is of use only to the same code.

A version number would not do, since it stays the same while the source is edited.
"""

import functools
import hashlib
from pathlib import Path


@functools.cache
def of_code() -> str:
    """A digest of flowlib's own source."""
    return source_digest(Path(__file__).parent.parent)


def source_digest(package: Path) -> str:
    """A digest of the names and the contents of the Python files under a folder."""
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        name = path.relative_to(package)
        if name.parts[0] != "notebooks":  # they only call the library
            digest.update(name.as_posix().encode())
            digest.update(path.read_bytes())
    return digest.hexdigest()
