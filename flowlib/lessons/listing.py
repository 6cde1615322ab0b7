"""A cell's code as a reader sees it: with each control's value in the place of the control.

So `num_steps=steps.value` is shown as `num_steps=5000`, and can be pasted into a script.
"""

import ast
import functools
import re
import types
from collections.abc import Mapping, Sequence

import marimo as mo

MARKER = "mo.show_code()"  # as a cell's last line, it asks for that cell to be shown
_CONTROL = re.compile(r"(?<![\w.])(\w+)\.value\b")
_PLAIN = bool, int, float, str, list, tuple, type(None)


def is_marked(code: str) -> bool:
    """Whether a cell asks to be shown. One that has put the marker in a comment does not."""
    return code.strip().rpartition("\n")[2] == MARKER


def with_values(code: str, controls: Mapping[str, object]) -> str:
    """The code with `name.value` replaced, for each control that has a plain value."""

    def written(use: re.Match[str]) -> str:
        value = controls.get(use[1], use)
        if not isinstance(value, _PLAIN):
            return use[0]
        return f"({value!r})" if repr(value).startswith("-") else repr(value)  # as in (-1) ** 2

    shown = code.strip().removesuffix(MARKER) if is_marked(code) else code
    return _CONTROL.sub(written, shown.strip())


def script(
    cells: Sequence[str], controls: Mapping[str, object], given: Mapping[str, object]
) -> str:
    """A lesson's visible code as one Python file.

    Args:
        cells: The code of each cell, in an order in which they can run.
        controls: The value of each control.
        given: What else the cells read from the page, such as a drawing.
    """
    parts = [with_values(code, controls) for code in cells]
    imports = [part for part in parts if _only_imports(part)]
    data = [_definition(name, value) for name, value in given.items()]
    data.sort(key=lambda line: not line.startswith("import "))
    return "\n\n".join([*imports, *data, *(part for part in parts if part not in imports)]) + "\n"


def _only_imports(code: str) -> bool:
    return all(isinstance(line, ast.Import | ast.ImportFrom) for line in ast.parse(code).body)


def _definition(name: str, value: object) -> str:
    if isinstance(value, types.ModuleType):
        return f"import {value.__name__} as {name}"
    if hasattr(value, "tolist"):
        return f"{name} = np.array({value.tolist()})"
    if isinstance(value, list):
        return f"{name} = {value!r}"
    return f"{name} = ...  # from a hidden cell"  # which might be a password


@functools.lru_cache(maxsize=256)
def block(code: str) -> mo.Html:
    """Highlighted code, with marimo's button to copy it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    highlighted = mo.md(f"{fence}python\n{code}\n{fence}")
    return mo.Html(f'<div class="flowlib-code">{highlighted.text}</div>')
