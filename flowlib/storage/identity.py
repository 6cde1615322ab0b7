"""Telling one version of flowlib from another, where a file is of use only to the same code."""

import functools
import hashlib
from pathlib import Path


@functools.cache
def of_code() -> str:
    """A digest of flowlib's own source."""
    return source_digest(Path(__file__).parent.parent)


def source_digest(package: Path) -> str:
    """A digest of the Python files under a folder."""
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        if path.relative_to(package).parts[0] != "notebooks":
            digest.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()
