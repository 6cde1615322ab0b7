"""A package's public names, imported when they are first used.

JAX and its kin take seconds to import. A notebook can show its text and controls before that.
"""

import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Mapping, Sequence

# Held around slow imports in threads. Two that enter a package at different places can each see it
# half made.
importing = threading.RLock()


def loader(package: str, homes: Mapping[str, Sequence[str]]) -> Callable[[str], object]:
    """A package's `__getattr__` (PEP 562), for its submodules and the names that `homes` lists.

    Args:
        package: The package's name.
        homes: For some of its modules, the names that the package takes from them.
    """
    home_of = {name: f"{package}.{home}" for home, names in homes.items() for name in names}

    def load(name: str) -> object:
        if name in home_of:
            value = getattr(importlib.import_module(home_of[name]), name)
            setattr(sys.modules[package], name, value)
            return value
        if not name.startswith("_") and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return load
